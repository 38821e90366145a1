//! Takes a slice of the queue for a connection with the native guard: it becomes one transaction.

use std::time::Instant;

use super::{
    Common, Kind, NewKey, Outgoing,
    attempts::Stage,
    connection::Connection,
    ledger_state,
    pace::{TRANSACTION, TRANSACTION_BYTES},
};
use crate::unanswered::{Fate, Symptom};

pub(super) fn fill<C: Clone, R: Clone + From<Symptom>>(
    connection: &mut Connection,
    common: &mut Common<C, R>,
    out: &mut Outgoing,
    new_key: NewKey<'_>,
    now: Instant,
) {
    let Common { attempts, settings, .. } = common;
    connection.drop_spent_ledger(attempts, &mut out.bytes, now);
    let (mut tickets, mut taken, mut bytes) = (Vec::new(), 0, 0);
    let (mut timeout, mut ledgers_slot) = (settings.timeout, None);
    while taken < TRANSACTION && bytes < TRANSACTION_BYTES {
        let Some((ticket, attempt)) = attempts.front() else { break };
        // Anything else would only be queued by a connection that is armed.
        debug_assert!(attempt.terms.kind == Kind::Protected && !attempt.terms.asking);
        if connection.clustered && !attempt.terms.routed {
            attempts.end(ticket, Err(Fate::Displaced));
            continue;
        }
        let slot = attempt.payload.slot;
        timeout = timeout.min(attempt.terms.timeout);
        if tickets.is_empty() {
            match connection.prepare_ledger(settings, new_key, slot, &mut out.bytes, now) {
                Ok(true) => ledgers_slot = slot,
                Ok(false) => break,
                Err(refusal) => return ledger_state::refuse_queued(refusal, slot, common),
            }
        } else if slot != ledgers_slot || attempt.payload.alone {
            break;
        }
        // A slot's atomic migration can drop what follows a script: see `ledger/native.rs`.
        let is_last = attempt.payload.alone || (attempt.payload.scripted && slot.is_some());
        if attempt.payload.waits_for_replicas {
            connection.ledger_state.keep_for(attempt.terms.deadline - now);
        }
        let item = attempt.payload.share();
        (taken, bytes) = (taken + attempt.terms.weight as usize, bytes + item.len());
        connection.add_to_transaction(item, tickets.is_empty(), out, now);
        attempt.stage = Stage::Sent;
        tickets.push(ticket);
        attempts.pop_front();
        if is_last {
            break;
        }
    }
    if !tickets.is_empty() {
        connection.send_transaction(tickets, out, now);
    }
    if timeout < settings.timeout {
        connection.watch(timeout, now);
    }
}
