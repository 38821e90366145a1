//! What a call does while its node is away or can't serve yet: it waits, and sends nothing.
//!
//! That uses no retry and no budget. It ends with the call's deadline, or when the outage has lasted
//! `breaker.patience`.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use redonce_core::{
    judge::outage::Scope,
    unanswered::{Fate, Price},
};

use super::{
    Call, attempt,
    work::{Need, Target},
};
use crate::{
    clock,
    error::{CallError, Cause, Reason},
    node::{Node, Outage, OutageSign, ProbeTurn, Server},
};

/// A call stops waiting up to this long before its deadline. A write that was sent later would be
/// Unknown for nothing.
const LAST_MOMENT: Duration = Duration::from_millis(50);

/// Whether `outage` keeps the server from meeting a `need`.
fn bars(outage: &Outage, need: Need) -> bool {
    let OutageSign { scope, unreachable, .. } = outage.latest();
    match need {
        Need::Writes => true,
        Need::Reads | Need::Connection => scope == Scope::All,
        Need::Handshake => unreachable,
    }
}

/// What follows an attempt that has met an outage.
pub(super) enum Course {
    Wait,
    /// The outage has outlasted the patience, so a retry would be in vain.
    Fail(Reason),
    /// The server is a replica, and no primary is to be expected in its place.
    AcceptReplica(Reason),
}

/// Says whether the call has waited, and so must be routed again. If not, its attempt is due.
pub(super) fn sit_out<'f>(
    call: &'f mut Call<'_>,
    need: Option<Need>,
    target: &'f Target<'_>,
) -> BoxFuture<'f, Result<bool, Box<CallError>>> {
    Box::pin(async move {
        let (server, turn) = (&*target.node.server, call.take_turn());
        let asks_replica = call.options.reads_replicas && call.attempts.made() == 0;
        let need = need.filter(|&need| need != Need::Reads || !asks_replica);
        let Some(need) = need.filter(|_| call.options.patient) else { return Ok(false) };
        let outage = server.outages.holding(need == Need::Writes, clock::now());
        let Some(outage) = outage.filter(|it| bars(it, need)) else { return Ok(false) };
        call.note_failure(outage.latest().reason);

        let turn = turn.filter(|turn| Arc::ptr_eq(&turn.outage, &outage));
        let needs_rest = server.breaker.is_cooling() && !server.health.is_down();
        let later = outage.poll_probe(needs_rest, last_moment(call));
        match turn {
            Some(turn) if later.is_none() && clock::now() < last_moment(call) => {
                call.keep_turn(turn);
                if matches!(need, Need::Reads | Need::Writes) {
                    return Ok(false);
                }
                let started = clock::now();
                if let Err(unanswered) = attempt::probe(call, &target.node).await {
                    outage.probe_failed();
                    note_outage(call, &unanswered.fate, &target.node, started);
                }
            }
            turn => {
                wait_in_line(call, &target.node, &outage, turn, later).await?;
                call.stay(target);
            }
        }
        Ok(true)
    })
}

fn last_moment(call: &Call<'_>) -> Instant {
    call.deadline - LAST_MOMENT.min(call.options.deadline / 8)
}

/// Waits for the call's turn, or with that `turn` until the probe may be due.
async fn wait_in_line(
    call: &mut Call<'_>,
    node: &Node,
    outage: &Arc<Outage>,
    turn: Option<ProbeTurn>,
    probe_at: Option<Instant>,
) -> Result<(), Box<CallError>> {
    let (server, env, last_moment) = (&*node.server, &call.pool.env, last_moment(call));
    let next = async {
        let Some(turn) = turn else {
            return server.outages.line_up(outage, env).await;
        };
        outage.pause(probe_at.unwrap_or(last_moment)).await;
        Some(turn)
    };
    let given_up = call.options.given_up.as_ref().unwrap_or(&env.stop);
    let end = last_moment.min(outage.patience_ends);
    let reason = tokio::select! {
        biased;
        () = env.stop.cancelled() => Cause::Closed.into(),
        () = given_up.cancelled() => Cause::Closed.into(),
        () = tokio::time::sleep_until(end.into()) => {
            let OutageSign { reason, unreachable, .. } = outage.latest();
            if end < last_moment {
                if unreachable && !outage.is_over() {
                    node.shed_calls();
                }
                call.latest = clock::now();
                return Ok(());
            }
            if reason.servers_error().is_some() { reason } else { Cause::Deadline.into() }
        }
        turn = next => match turn {
            Some(turn) => {
                call.keep_turn(turn);
                call.latest = clock::now();
                return Ok(());
            }
            None => Reason::new(Cause::QueueFull, "`max_waiting` calls wait for the server"),
        },
    };
    Err(call.end(reason, false, server))
}

/// What follows the attempt that began at `started`, if its `fate` shows an outage. Otherwise it
/// is retried as usual.
pub(super) fn meet_outage(
    call: &mut Call<'_>,
    need: Option<Need>,
    fate: &Fate<Reason>,
    node: &Arc<Node>,
    started: Instant,
) -> Option<Course> {
    let (OutageSign { scope, reason, unreachable }, outage) =
        note_outage(call, fate, node, started)?;
    let has_patience = clock::now() < outage.patience_ends;
    if scope == Scope::Writes && !node.server.routed {
        node.seek_primary(has_patience);
    }
    if call.pool.env.settings.patience().is_zero() && node.server.was_primary() {
        return None;
    } else if has_patience {
        let is_held = need.is_some_and(|need| bars(&outage, need));
        if !is_held || !call.options.patient {
            return None;
        }
        if let Some(turn) = call.turn() {
            turn.outage.probe_failed();
        }
        call.note_failure(reason);
        return Some(Course::Wait);
    }
    if unreachable && reason.cause != Cause::BreakerOpen {
        node.shed_calls();
    }
    match scope {
        Scope::Writes if !node.server.routed => Some(Course::AcceptReplica(reason)),
        _ if call.pool.env.settings.patience().is_zero() => None,
        _ => Some(Course::Fail(reason)),
    }
}

fn note_outage(
    call: &Call<'_>,
    fate: &Fate<Reason>,
    node: &Node,
    started: Instant,
) -> Option<(OutageSign, Arc<Outage>)> {
    let server = &*node.server;
    let sign = sign_of(fate, server).filter(|_| has_met(call, server))?;
    let patience = match sign.scope {
        Scope::Writes if !server.was_primary() => Duration::ZERO,
        _ => call.pool.env.settings.patience(),
    };
    let since = server.troubled_since(if call.blocked { clock::now() } else { started });
    let outage = server.outages.note(&sign, since, patience);
    Some((sign, outage))
}

/// Whether the server has answered before. In a cluster, any member's answer counts.
fn has_met(call: &Call<'_>, server: &Server) -> bool {
    let is_met_member = |node: &Arc<Node>| node.server.routed && node.server.handshake.is_done();
    server.handshake.is_done()
        || (server.routed && call.pool.router.nodes().iter().any(is_met_member))
}

fn sign_of(fate: &Fate<Reason>, server: &Server) -> Option<OutageSign> {
    let error = match fate {
        Fate::Deferred(error) => error,
        Fate::Refused(refusal) => &refusal.error,
        Fate::NotRun(reason, price) => {
            let unreachable = match reason.cause {
                Cause::BreakerOpen => !server.breaker.sheds(),
                Cause::ConnectionLost => *price == Price::Backoff && server.health.is_down(),
                cause => *price == Price::Backoff && !cause.is_final(),
            };
            let sign = OutageSign { scope: Scope::All, reason: reason.clone(), unreachable };
            return unreachable.then_some(sign);
        }
        _ => return None,
    };
    let reason = Reason::new(Cause::Unavailable, error);
    Some(OutageSign { scope: Scope::of(error)?, reason, unreachable: false })
}
