//! `WAIT` and `WAITAOF`, which the server answers for the writes of their own connection alone.
//!
//! They run on a dedicated connection, behind a marker write. That covers all that the server had
//! before. The ledgers are read there too, to show that it had the caller's writes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use redonce_core::{
    command::Command,
    judge,
    ledger::Proof,
    resp::{self, ErrorClass},
    session::BoundRequest,
    unanswered::{Fate, Price},
};

use super::{Call, attempt, wait};
use crate::{
    clock,
    error::{Cause, Reason, Unanswered},
    node::{Borrowed, Node},
    slot,
};

/// How often the replicas' offsets are read, where the server takes no marker.
const POLL: Duration = Duration::from_millis(20);

/// An attempt at `WAIT` or `WAITAOF`.
pub(super) async fn run(
    call: &mut Call<'_>,
    node: &Arc<Node>,
    command: &Command<'_>,
) -> Result<Bytes, Unanswered> {
    refuse_lost_writes(call)?;
    let mut borrowed = attempt::borrow_from(call, node).await?;
    let (started, blocks) = (clock::now(), command.blocks_for().unwrap_or_default());
    let result = confirm_on(call, &mut borrowed, node, command, blocks).await;
    call.spent_blocked(started, blocks);
    let reply = result?;
    refuse_lost_writes(call)?;
    if confirms(command, &reply) {
        call.options.writer.was_told();
    }
    Ok(reply)
}

/// Whether each count in `reply` is as high as `command` asked for.
fn confirms(command: &Command<'_>, reply: &Bytes) -> bool {
    let counts = resp::elements(reply).unwrap_or(resp::Frames(reply.clone()));
    let mut pairs = counts.zip(&command.args()[1..]);
    pairs.all(|(count, wanted)| resp::integer(&count).is_some_and(|it| Some(it) >= number(wanted)))
}

fn refuse_lost_writes(call: &Call<'_>) -> Result<(), Fate<Reason>> {
    let env = &call.pool.env;
    if env.lost_writes.concern(&call.options.writer, env.settings.deadline) {
        call.options.writer.was_told();
        let text = "the server has changed, and may lack writes that were acknowledged before";
        return Err(Fate::Unknown(Reason::new(Cause::WritesLost, text)));
    }
    Ok(())
}

async fn confirm_on(
    call: &Call<'_>,
    borrowed: &mut Borrowed,
    node: &Node,
    command: &Command<'_>,
    blocks: Duration,
) -> Result<Bytes, Fate<Reason>> {
    let (env, proofs, mut request) = (&call.pool.env, node.proofs(), Vec::new());
    let tag = node.server.locator.ledger_tag().unwrap_or_else(|| slot::tag(0));
    node.server.write_marker(&mut request, &tag);
    for proof in &proofs {
        proof.write_audit(&mut request);
    }
    let replies = borrowed.exchange(&call.exchange(&request, 1 + proofs.len())).await?;
    let passing = judge::passing_error(&replies[0], node.server.routed);
    match passing.clone() {
        Some(error) if ErrorClass::of(&error).is_redirect() => return Err(Fate::Displaced),
        // A replica has an error of its own for the command.
        Some(error) if node.server.was_primary() && !call.accepts_replica() => {
            return Err(Fate::Deferred(error));
        }
        _ => {}
    }
    // A ledger that has been given up meanwhile was audited by its own connection.
    let remaining = node.proofs();
    let remains = |proof: &Proof| remaining.iter().any(|it| it.key() == proof.key());
    for (proof, reply) in proofs.iter().zip(&replies[1..]) {
        if proof.holds(reply) != Some(false) || !remains(proof) {
            continue;
        }
        if let Some(who) = proof.id_request() {
            let mut request = Vec::new();
            who.write(&mut request, proof.key());
            let id = borrowed.exchange(&call.exchange(&request, 1)).await?;
            if proof.was_acknowledged_by(&id[0]) {
                continue;
            }
        }
        env.lost_writes.note(proof.until);
        refuse_lost_writes(call)?;
    }

    let (end, is_marked) = (clock::after(clock::now(), blocks), replies[0].starts_with(b"+"));
    if !is_marked && passing.is_none() {
        // With no marker, the server would count replicas that have nothing of ours.
        let count = count_by_offsets(call, borrowed, command, end).await?;
        return Ok(count.map_or(replies[0].clone(), |count| format!(":{count}\r\n").into()));
    }
    let result = wait::exchange_blocking(call, borrowed, command, false).await;
    match &result {
        Ok(_) => {}
        // Its caller has left, which says nothing of the server.
        Err(Fate::NotRun(reason, _)) if reason.cause == Cause::Closed => {}
        Err(_) => node.server.disconnected(),
    }
    result
}

/// What `WAIT` would say, from the offsets in `ROLE`, unless the server refuses that too.
async fn count_by_offsets(
    call: &Call<'_>,
    borrowed: &mut Borrowed,
    command: &Command<'_>,
    end: Instant,
) -> Result<Option<usize>, Fate<Reason>> {
    let ("wait", [_, wanted, _]) = (command.spec().name, command.args()) else {
        return Ok(None);
    };
    let (Some(wanted), env) = (number(wanted), &call.pool.env) else { return Ok(None) };
    let mut written = None;
    loop {
        let deadline = clock::after(clock::now(), call.options.deadline);
        let role = BoundRequest { deadline, ..call.exchange(b"*1\r\n$4\r\nROLE\r\n", 1) };
        let Some((primary, replicas)) = offsets(&borrowed.exchange(&role).await?[0]) else {
            return Ok(None);
        };
        let written = *written.get_or_insert(primary);
        let count = replicas.iter().filter(|&&offset| offset >= written).count();
        if count as i64 >= wanted || clock::now() >= end {
            return Ok(Some(count));
        } else if env.closing.is_cancelled() || call.given_up().is_cancelled() {
            return Err(Fate::NotRun(Cause::Closed.into(), Price::Never));
        }
        tokio::time::sleep_until(end.min(clock::now() + POLL).into()).await;
    }
}

/// The offset of a primary, and those that its replicas have acknowledged.
fn offsets(role: &Bytes) -> Option<(i64, Vec<i64>)> {
    let mut parts = resp::elements(role)?.skip(1);
    let primary = resp::integer(&parts.next()?)?;
    let offset = |replica: Bytes| number(resp::blob(&resp::elements(&replica)?.nth(2)?)?);
    Some((primary, resp::elements(&parts.next()?)?.filter_map(offset).collect()))
}

fn number(text: &[u8]) -> Option<i64> {
    str::from_utf8(text).ok()?.parse().ok()
}
