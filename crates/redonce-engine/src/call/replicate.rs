//! Holds back the answer to a write until as many replicas have it as its caller wants.

use std::{borrow::Cow, sync::Arc, time::Instant};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use redonce_core::{
    command::{Command, Flags},
    ledger::{Proof, RanBatch, Reply, native::QUEUED},
    plan::{self, Way},
    resp::{self, Frames},
    session::{BoundRequest, LostBatch},
    unanswered::{Fate, Price},
};

use super::{
    Call,
    attempt::{self, Extras, Request, changes_data, not_sent},
};
use crate::{
    clock,
    error::{Cause, Reason, Unanswered},
    link::{Host, own_waker},
    node::{Borrowed, Finding, Node},
    slot,
};

const SHARDED: &str = "`replicas` is set, and the endpoint spreads keys over several servers";

/// Whether an attempt at `request` has to wait for replicas, or is a pop. A failover matters to a pop
/// in any case, since its job may have to be put back.
#[inline(always)]
pub(super) fn is_wanted(call: &Call<'_>, request: &Request<'_>) -> bool {
    (call.options.replicas > 0 || call.options.recall.is_some())
        && !matches!(request.way, Way::Read)
        && request.commands.iter().any(changes_data)
}

/// An attempt on one of the node's shared connections, which ends once replicas have its writes.
pub(super) fn send<'f>(
    call: &'f mut Call<'_>,
    node: &'f Arc<Node>,
    request: Request<'f>,
) -> BoxFuture<'f, Result<Bytes, Unanswered>> {
    Box::pin(async move {
        if !is_wanted(call, &request) {
            return attempt::send(call, node, &request).await;
        } else if call.options.replicas == 0 {
            return Ok(attempt::send_and_trace(call, node, request).await?.0);
        }
        prepare(call, node, request.commands).await?;
        if matches!(request.way, Way::Bare) {
            return Box::pin(send_bare(call, node, request)).await;
        }
        let (replies, ran) = attempt::send_and_trace(call, node, request).await?;
        let is_void =
            took_nothing(call, &request, &replies) || was_refused(call, &request, &replies);
        let Some(ran) = ran.filter(|_| !is_void) else {
            return Ok(replies);
        };
        if let Some(recall) = &call.options.recall {
            recall.has_run();
        }
        match (confirm_batch(call, node, request.commands, &ran).await, &call.options.recall) {
            (Ok(()), _) => {
                let writes = attempt::count_writes(request.commands);
                ran.ledger.tally().acknowledge(ran.batch.number(), writes);
            }
            // Its caller needs the job, to put it back.
            (Err(Fate::Unknown(reason)), Some(recall)) => recall.unconfirmed(reason),
            (Err(fate), _) => return Err(fate.into()),
        }
        Ok(replies)
    })
}

/// With no ledger, a token behind the commands shows which server has them.
async fn send_bare(
    call: &mut Call<'_>,
    node: &Arc<Node>,
    request: Request<'_>,
) -> Result<Bytes, Unanswered> {
    let key = node.server.new_key(None).map_err(|it| not_sent(Reason::refused(it.error)))?;
    let (mut token, now) = (Vec::new(), clock::now());
    let proof = Proof::token(&mut token, key, end_of(call) - now, now);
    let extras = Extras { trailer: &token, ..request.extras.copied().unwrap_or_default() };
    let all = attempt::send(call, node, &Request { extras: Some(&extras), ..request }).await?;

    let mut replies: Vec<_> = Frames(all.clone()).collect();
    let token = replies.pop().unwrap_or_default();
    let has_changed = match extras.closed_by {
        [] => has_changed(request.commands, &replies),
        _ => replies.last().is_some_and(is_executed),
    };
    if has_changed {
        confirm(call, node, request.commands, &proof.into()).await.map_err(Fate::Unknown)?;
    }
    Ok(all.slice(..all.len() - token.len()))
}

/// Fails before `commands` are sent, where it is plain that they would run and not be confirmed.
pub(super) async fn prepare(
    call: &mut Call<'_>,
    node: &Node,
    commands: &[Command<'_>],
) -> Result<(), Unanswered> {
    let settings = &call.pool.env.settings;
    if node.server.is_sharded() {
        return Err(not_sent(Reason::refused(SHARDED)));
    } else if node.replicas.waiting() >= settings.max_in_flight as usize + settings.max_waiting {
        let text = "`max_in_flight` and `max_waiting` calls wait for replicas";
        return Err(not_sent(Reason::new(Cause::QueueFull, text)));
    }
    // Only a pop that is alone has its job put back. Any other takes none while replicas are missing.
    let pops = |it: &Command<'_>| plan::effects(it, &*call.pool.scripts).has(Flags::POPS);
    let may_lose_jobs = call.options.recall.is_none() && commands.iter().any(pops);
    let wanted = if may_lose_jobs { call.options.replicas } else { 0 };
    if node.replicas.have_reached(wanted) || node.server.breaker.is_cooling() {
        return Ok(());
    }
    Box::pin(try_round(call, node, wanted)).await
}

async fn try_round(call: &mut Call<'_>, node: &Node, wanted: u32) -> Result<(), Unanswered> {
    let finding = clock::until(end_of(call), node.replicas.ask(wanted, None)).await;
    call.latest = clock::now();
    match finding {
        Some(Finding::Refused(reason)) => Err(not_sent(reason)),
        Some(Finding::Unreachable(reason)) => {
            Err(attempt::dial_failed(call, node, Fate::NotRun(reason, Price::Backoff).into()).await)
        }
        // The write itself gets the server's error, if there is one.
        Some(_) => Ok(()),
        None => Err(not_sent(Reason::new(Cause::Deadline, "too few replicas answer"))),
    }
}

/// Waits until replicas have the batch in which `commands` `ran` at `node`. Where another server has
/// taken over without it, the ledger there decides, as after a lost reply.
pub(super) async fn confirm_batch(
    call: &mut Call<'_>,
    node: &Arc<Node>,
    commands: &[Command<'_>],
    ran: &RanBatch,
) -> Result<(), Fate<Reason>> {
    match confirm(call, node, commands, &ran.proof).await {
        Ok(()) => Ok(()),
        Err(reason) if reason.cause == Cause::WritesLost => {
            Box::pin(settle_lost(call, node, commands, ran, reason)).await
        }
        Err(reason) => Err(Fate::Unknown(reason)),
    }
}

/// Has the ledger at the new primary say what became of a batch that it lacks.
async fn settle_lost(
    call: &mut Call<'_>,
    node: &Arc<Node>,
    commands: &[Command<'_>],
    ran: &RanBatch,
    reason: Reason,
) -> Result<(), Fate<Reason>> {
    let lost = LostBatch {
        ledger: ran.ledger.clone(),
        batch: ran.batch,
        publishes: attempt::publishes(commands, &*call.pool.scripts),
        reason: Reason::new(Cause::ConnectionLost, "the primary changed before replicas had it"),
    };
    let terms = call.terms(node, &Request::of(commands, &Way::Native));
    let (ending, now) = node.link.adopt(lost, terms, own_waker().await)?.await;
    call.latest = now;
    Err(match ending.map_err(|unanswered| unanswered.fate) {
        Err(Fate::NotRun(reason, _)) => Fate::NotRun(reason, Price::Free),
        Err(fate @ Fate::NotRunOn(..)) => fate,
        _ => Fate::Unknown(reason),
    })
}

/// Waits until replicas have what `proof` stands for, at `node` or at the one that takes over.
async fn confirm(
    call: &mut Call<'_>,
    node: &Arc<Node>,
    commands: &[Command<'_>],
    proof: &Arc<Proof>,
) -> Result<(), Reason> {
    let (pool, wanted) = (call.pool, call.options.replicas);
    if node.server.is_sharded() {
        return Err(unconfirmed(SHARDED));
    }
    let find = async {
        let mut asked = Cow::Borrowed(node);
        loop {
            match asked.replicas.ask(wanted, Some(proof.clone())).await {
                Finding::Confirmed => return Ok(()),
                Finding::Lacking => {
                    return Err(Reason::new(
                        Cause::WritesLost,
                        "it ran, and the new primary lacks it",
                    ));
                }
                Finding::Untold => return Err(unconfirmed("its ledger is gone from the server")),
                Finding::Refused(reason) => {
                    return Err(Reason { cause: Cause::Unconfirmed, ..reason });
                }
                Finding::Unreachable(_) | Finding::Interrupted => {}
            }
            if pool.env.stop.is_cancelled() {
                return Err(unconfirmed(Cause::Closed));
            }
            if !pool.router.primaries().iter().any(|primary| Arc::ptr_eq(primary, &asked)) {
                let key = commands.iter().flat_map(Command::keys).next().unwrap_or(proof.key());
                asked = pool.router.primary_now(Some(slot::slot(key))).unwrap_or(asked);
            }
        }
    };
    let result = clock::until(end_of(call), find).await;
    call.latest = clock::now();
    result.unwrap_or_else(|| Err(too_few(wanted)))
}

/// Waits until replicas have the `commands` that ran on a dedicated connection, for which its own
/// `WAIT` speaks.
pub(super) async fn confirm_own(
    call: &Call<'_>,
    borrowed: &mut Borrowed,
    commands: &[Command<'_>],
) -> Result<(), Fate<Reason>> {
    let (wanted, server) = (call.options.replicas, borrowed.server().clone());
    let deadline = call.deadline.min(clock::after(clock::now(), call.options.deadline));
    let failed = |fate| match fate {
        Fate::NotRun(Reason { cause: Cause::Deadline, .. }, _) => Fate::Unknown(too_few(wanted)),
        _ => Fate::Unknown(unconfirmed("WAIT failed on its connection")),
    };
    // Some servers don't count a pop that they have held as a write of its connection.
    if commands.iter().any(|command| command.blocks_for().is_some()) {
        let (Some(node), Some(tag)) = (borrowed.node(), server.locator.ledger_tag()) else {
            return Err(Fate::Unknown(unconfirmed("its server was replaced")));
        };
        let mut marker = Vec::new();
        node.replicas.write_marker(&mut marker, &tag);
        let request = BoundRequest { deadline, ..call.exchange(&marker, 1) };
        let replies = borrowed.exchange(&request).await.map_err(failed)?;
        if let Some(error) = replies.iter().find_map(|reply| resp::error_text(reply)) {
            let error = String::from_utf8_lossy(error);
            return Err(Fate::Unknown(unconfirmed(format_args!("a marker is refused: {error}"))));
        }
    }
    for repeats in 0.. {
        let mut wait = Vec::new();
        let blocks = server.write_wait(&mut wait, wanted, repeats);
        let mut request = BoundRequest { deadline, ..call.exchange(&wait, 1) };
        request.timeout = request.timeout.saturating_add(blocks);
        let replies = borrowed.exchange(&request).await.map_err(failed)?;
        match replies.first().and_then(|reply| resp::integer(reply)) {
            Some(count) if count >= wanted.into() => break,
            Some(_) => {}
            None => return Err(Fate::Unknown(unconfirmed("WAIT failed on its connection"))),
        }
    }
    Ok(())
}

/// Whether the `replies` to bare `commands` leave open that they have changed data.
pub(crate) fn has_changed(commands: &[Command<'_>], replies: &[Bytes]) -> bool {
    commands.iter().zip(replies).any(|(command, reply)| match command.spec() {
        spec if spec.name == "exec" => is_executed(reply),
        _ if resp::error_text(reply).is_some() || reply == QUEUED => false,
        spec => changes_data(command) && !(spec.has(Flags::POPS) && is_empty(reply)),
    })
}

/// Whether that reply to `EXEC` says that the transaction ran.
pub(crate) fn is_executed(reply: &Bytes) -> bool {
    resp::elements(reply).is_some()
}

/// Whether the only write of `request` is a pop that found no job. Idle workers then need no replica.
fn took_nothing(call: &Call<'_>, request: &Request<'_>, replies: &Bytes) -> bool {
    let Some((last, before)) = request.commands.split_last() else { return false };
    let is_pop = call.options.recall.is_some() || last.spec().has(Flags::POPS);
    // A request id's record is a write of its own.
    if !is_pop || before.iter().any(Command::is_write) || call.options.idempotency_key.is_some() {
        return false;
    }
    let list = matches!(request.way, Way::Group(_)).then(|| resp::elements(replies));
    list.flatten().unwrap_or(Frames(replies.clone())).last().is_some_and(|reply| is_empty(&reply))
}

/// Whether `request` is a group that was refused before its first command, and so changed nothing.
fn was_refused(call: &Call<'_>, request: &Request<'_>, replies: &Bytes) -> bool {
    let (Way::Group(_), [command, ..]) = (request.way, request.commands) else { return false };
    let Some(first) = resp::elements(replies).and_then(|mut list| list.next()) else {
        return false;
    };
    matches!(Reply::restore(command, first, call.pool.env.connector.resp3), Reply::Refused(_))
}

fn is_empty(reply: &Bytes) -> bool {
    matches!(&reply[..], b"$-1\r\n" | b"*-1\r\n" | b"_\r\n" | b"*0\r\n" | b"~0\r\n")
}

/// A blocking pop's own deadline may be far off, and its job is not to be held for that long.
fn end_of(call: &Call<'_>) -> Instant {
    call.deadline.min(clock::after(call.latest, call.options.deadline))
}

fn too_few(wanted: u32) -> Reason {
    unconfirmed(format_args!("`replicas` is {wanted}, and fewer had it by the deadline"))
}

fn unconfirmed(why: impl std::fmt::Display) -> Reason {
    Reason::new(Cause::Unconfirmed, why)
}
