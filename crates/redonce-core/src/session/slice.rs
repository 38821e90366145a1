//! Takes a slice of the queue for a connection: reads go bare, and the writes become one batch.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Common, Kind, NewKey, Ticket,
    attempts::{Attempts, Slot, Stage},
    connection::Connection,
    ledger_state,
    pace::{self, PROTECTED_WEIGHT, SLICE, SLICE_BYTES},
};
use crate::{
    ledger::{Batch, Program},
    unanswered::{Fate, Symptom},
};

/// Its buffers are kept from one slice to the next.
#[derive(Default)]
pub(super) struct Slicer {
    batch: Batch,
    tickets: Vec<Ticket>,
    program: Option<Arc<Program>>,
    /// Reads that were queued between the batch's writes. They follow it, so that it can be large.
    behind: Vec<Ticket>,
    /// The tasks of those.
    readers: Vec<u64>,
    /// Writes that this slice leaves to the next, so that the two need one batch.
    aside: Vec<Ticket>,
    /// Whether the last slice left any. They wait no longer.
    overdue: bool,
}

impl Slicer {
    pub(super) fn fill<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        connection: &mut Connection,
        common: &mut Common<C, R>,
        out: &mut Vec<u8>,
        new_key: NewKey<'_>,
        now: Instant,
    ) {
        let mut room = common.room(connection);
        let Common { attempts, settings, .. } = common;
        if gathers(connection, attempts) {
            return;
        }
        connection.drop_spent_ledger(attempts, out, now);
        connection.drop_large_receipts(out, now);
        let (mut taken, mut bytes, mut timeout, mut refusal) = (0, 0, settings.timeout, None);
        let to_batch = pace::share_of(attempts.len());
        // The callers that this turn wakes will fill the next slice at once.
        let mut may_wait = !self.overdue && attempts.ended.len() >= pace::LEAST;
        while room > 0 && taken < SLICE && bytes < SLICE_BYTES && self.tickets.len() < to_batch {
            let Some((ticket, slot)) = attempts.front() else { break };
            if connection.clustered && !slot.terms.routed {
                attempts.end(ticket, Err(Fate::Displaced));
                continue;
            }
            // `ASKING` holds for a whole batch, so such a write is a batch of its own.
            let (batching, asking) = (!self.tickets.is_empty(), slot.terms.asking);
            let alone = asking || slot.payload.alone;
            timeout = Duration::min(timeout, slot.terms.timeout);
            match slot.terms.kind {
                _ if batching && alone => break,
                Kind::Protected if std::mem::take(&mut may_wait) => {
                    attempts.set_writes_aside(&mut self.aside);
                    continue;
                }
                // In the batch it would pass a read of its own task.
                Kind::Protected if self.readers.contains(&slot.payload.task) => break,
                Kind::Protected => {
                    let ready = batching
                        || connection
                            .prepare_ledger(settings, new_key, None, out, now)
                            .unwrap_or_else(|why| refusal.replace(why).is_some());
                    if !ready || !self.add(ticket, slot) {
                        break;
                    }
                    if asking {
                        connection.send_asking(out, now);
                    }
                    if slot.payload.waits_for_replicas {
                        connection.ledger_state.keep_for(slot.terms.deadline - now);
                    }
                }
                Kind::Read if batching => {
                    self.behind.push(ticket);
                    self.readers.push(slot.payload.task);
                }
                _ if batching => break,
                _ => {
                    if asking {
                        connection.send_asking(out, now);
                    }
                    connection.send_bare(ticket, slot, out, now);
                }
            }
            slot.stage = Stage::Sent;
            room -= 1;
            taken += match slot.terms.kind {
                _ if alone => SLICE,
                Kind::Protected => (slot.terms.weight as usize).saturating_mul(PROTECTED_WEIGHT),
                _ => slot.terms.weight as usize,
            };
            bytes += slot.payload.bytes.len();
            attempts.pop_front();
        }
        self.overdue = !self.aside.is_empty();
        attempts.requeue(&mut self.aside);

        if !self.tickets.is_empty() {
            let (program, tickets) = (self.program.take(), self.tickets.drain(..).collect());
            connection.send_batch(&mut self.batch, program.as_deref(), tickets, out, now);
        }
        self.readers.clear();
        for ticket in self.behind.drain(..) {
            if let Some(slot) = attempts.waiting(ticket) {
                connection.send_bare(ticket, slot, out, now);
            }
        }
        if timeout < settings.timeout {
            connection.watch(timeout, now);
        }
        if let Some(refusal) = refusal {
            ledger_state::refuse_queued(refusal, None, common);
        }
    }

    /// Adds a write to the batch, unless its program and the batch's exclude each other.
    fn add<C, R>(&mut self, ticket: Ticket, slot: &Slot<C, R>) -> bool {
        match (&slot.payload.program, &self.program) {
            (None, _) => {}
            (Some(needs), Some(has)) if has.covers(needs) => {}
            (Some(needs), Some(has)) if !needs.covers(has) => return false,
            (Some(needs), _) => self.program = Some(needs.clone()),
        }
        self.batch.push(&slot.payload.bytes);
        self.tickets.push(ticket);
        true
    }
}

/// Whether a slice would go now. If not, a reply or a new attempt is what can change that.
#[inline(always)]
pub(super) fn is_ready<C: Clone, R: From<Symptom>>(
    connection: &Connection,
    common: &mut Common<C, R>,
) -> bool {
    let (room, attempts) = (common.room(connection), &mut common.attempts);
    connection.takes_requests()
        && !gathers(connection, attempts)
        && room > 0
        && attempts.front().is_some_and(|(_, slot)| {
            slot.terms.kind != Kind::Protected || !connection.ledger_state.is_busy()
        })
}

/// Whether the queue is a trickle that waits: until it has grown, or the flights have ended.
fn gathers<C: Clone, R: From<Symptom>>(connection: &Connection, all: &Attempts<C, R>) -> bool {
    let (mut commands, mut bytes) = (0, 0);
    let is_little = |slot: &Slot<C, R>| {
        commands += slot.terms.weight as usize;
        bytes += slot.payload.bytes.len();
        commands < pace::ENOUGH && bytes < SLICE_BYTES && !slot.terms.kind.is_about_a_ledger()
    };
    connection.near
        && !connection.is_idle()
        && all.len() > pace::FEW_CALLERS
        && all.queued().all(is_little)
}
