//! One attempt: it takes a permit, asks the breaker, and is sent on a connection.

use std::{
    pin::pin,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::{BoxFuture, Either, select};
use redonce_core::{
    command::{Command, Flags},
    judge::{
        self,
        outage::{self, Scope},
    },
    ledger::{self, RanBatch, Record, native},
    plan::{self, Way},
    resp,
    session::Payload,
    unanswered::{Fate, Price},
};

use super::{Call, Options, work::Target};
use crate::{
    breaker::Pass,
    clock,
    error::{Cause, Reason, Unanswered},
    link::{Link, own_waker},
    node::{Borrowed, LaneUse, Means, Node, Permit, Server},
    task,
};

/// A batch's lengths are 32 bits wide, and servers refuse far less.
const MAX_REQUEST: usize = 1 << 31;

/// What one attempt sends.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub(super) commands: &'a [Command<'a>],
    pub(super) way: &'a Way,
    pub(super) asking: bool,
    /// Whether it is a read whose keys the server is to track.
    pub(super) tracked: bool,
    /// See [`Payload::divisible`].
    pub(super) divisible: bool,
    pub(super) extras: Option<&'a Extras<'a>>,
}

/// What only transactions, idempotent calls, pops and calls that wait for replicas need.
#[derive(Clone, Copy, Default)]
pub(super) struct Extras<'a> {
    /// Puts `MULTI` before bare commands, and these after them.
    pub(super) closed_by: &'a [&'a [u8]],
    pub(super) record: Option<&'a Record>,
    pub(super) local_keys: &'a [&'a [u8]],
    /// See [`Payload::ran_in`].
    pub(super) ran_in: Option<&'a Arc<OnceLock<Arc<RanBatch>>>>,
    /// See [`Payload::waits_for_replicas`].
    pub(super) waits_for_replicas: bool,
    /// One more request behind bare commands, as RESP.
    pub(super) trailer: &'a [u8],
}

impl<'a> Request<'a> {
    pub(super) fn new(commands: &'a [Command<'a>], way: &'a Way, target: &Target<'_>) -> Self {
        Self { asking: target.asking, ..Self::of(commands, way) }
    }

    pub(super) fn of(commands: &'a [Command<'a>], way: &'a Way) -> Self {
        Self { commands, way, asking: false, tracked: false, divisible: false, extras: None }
    }

    #[inline(always)]
    fn encode(&self, payload: &mut Payload, node: &Node, scripts: &dyn plan::KnownScripts) {
        let out = &mut payload.bytes;
        payload.replies = match (self.way, self.commands) {
            (Way::Ungrouped, [command]) => {
                ledger::write_ungrouped(out, command);
                payload.writes = changes_data(command).into();
                payload.publishes = command.spec().has(Flags::PUBLISHES);
                1
            }
            (Way::Group(planned), commands) => {
                let record = self.extras.and_then(|extras| extras.record);
                let local_keys = self.extras.map_or(&[][..], |extras| extras.local_keys);
                ledger::GroupItem { record, local_keys, ..group(planned, commands, &node.server) }
                    .write(out);
                payload.program = Some(planned.program.clone());
                payload.writes = count_writes(commands);
                payload.publishes = planned.effects.has(Flags::PUBLISHES);
                1
            }
            (Way::Native, commands) => {
                let server = &node.server;
                native::write_item(
                    out,
                    commands,
                    server.refusals.now().allow_witnesses(),
                    server.env.connector.resp3,
                );
                payload.slot = server.slot_of(commands);
                payload.writes = count_writes(commands);
                payload.scripted = commands.iter().any(Command::runs_users_code);
                payload.publishes = publishes(commands, scripts);
                1
            }
            (_, commands) => {
                payload.scripted = commands.iter().any(Command::runs_users_code);
                payload.divisible = self.divisible;
                let closers = self.extras.map_or(&[][..], |extras| extras.closed_by);
                if !closers.is_empty() {
                    resp::write_command(out, &[b"MULTI"]);
                }
                for command in commands {
                    resp::write_command(out, command.args());
                }
                for closer in closers {
                    resp::write_command(out, &[closer]);
                }
                commands.len() + closers.len() + closers.len().min(1)
            }
        };
        if let Some(Extras { ran_in, waits_for_replicas, trailer, .. }) = self.extras {
            payload.ran_in = ran_in.cloned();
            payload.waits_for_replicas = *waits_for_replicas;
            payload.bytes.extend_from_slice(trailer);
            payload.replies += usize::from(!trailer.is_empty());
        }
    }
}

/// What `commands` need to run at `server` as the `planned` group, with no record and no keys to check.
pub(super) fn group<'a>(
    planned: &'a plan::Group,
    commands: &'a [Command<'a>],
    server: &Server,
) -> ledger::GroupItem<'a> {
    ledger::GroupItem {
        commands,
        inline: &planned.inline,
        mode: planned.mode,
        pops: planned.effects.has(Flags::POPS),
        record: None,
        local_keys: &[],
        clustered: server.routed,
        resp3: server.env.connector.resp3,
        db: server.env.connector.db,
    }
}

/// Whether any of `commands` may publish a message.
pub(super) fn publishes(commands: &[Command<'_>], scripts: &dyn plan::KnownScripts) -> bool {
    commands.iter().any(|command| plan::effects(command, scripts).has(Flags::PUBLISHES))
}

/// Why a connection could not be made, if that is what happened while `node` has its main one.
pub(super) fn failed_dial(unanswered: &Unanswered, node: &Node) -> Option<Reason> {
    match &unanswered.fate {
        Fate::NotRun(reason, Price::Backoff) if node.link.is_connected() => Some(reason.clone()),
        _ => None,
    }
}

/// How many of `commands` a failover could undo.
pub(crate) fn count_writes(commands: &[Command<'_>]) -> u32 {
    commands.iter().filter(|command| changes_data(command)).count() as u32
}

#[inline]
pub(super) fn changes_data(command: &Command<'_>) -> bool {
    let spec = command.spec();
    command.is_write()
        && (spec.takes_keys() || matches!(spec.name, "flushall" | "flushdb" | "swapdb"))
}

/// Ends the outages that these `replies` disprove.
fn note_served(server: &Server, request: &Request<'_>, replies: &Bytes) {
    let (scope, is_about_data) = match request.way {
        Way::Ungrouped | Way::Group(_) | Way::Native => return server.serves(Scope::Writes),
        // A replica runs a script that does not write.
        _ if request.commands.iter().any(|it| changes_data(it) && !it.runs_users_code()) => {
            (Scope::Writes, true)
        }
        _ => (Scope::All, request.commands.iter().any(outage::waits)),
    };
    let is_refused = |reply: Bytes| judge::passing_error(&reply, false).is_some();
    if is_about_data && !resp::Frames(replies.clone()).any(is_refused) {
        server.serves(scope);
    }
}

/// The reply, unless it says "not here" or "not now".
pub(super) fn unless_deferred(reply: Bytes, routed: bool) -> Result<Bytes, Unanswered> {
    match judge::passing_error(&reply, routed) {
        Some(error) => Err(Fate::Deferred(error).into()),
        None => Ok(reply),
    }
}

pub(super) fn not_sent(reason: impl Into<Reason>) -> Unanswered {
    Fate::NotRun(reason.into(), Price::Never).into()
}

/// An attempt on one of the node's shared connections.
pub(super) async fn send(
    call: &mut Call<'_>,
    node: &Node,
    it: &Request<'_>,
) -> Result<Bytes, Unanswered> {
    let permits = match it.commands.iter().map(Command::size).sum() {
        size if size < node.bytes_per_permit => 1,
        MAX_REQUEST.. => return Err(not_sent(Reason::refused("the request is 2 GiB or more"))),
        size => 1 + (size / node.bytes_per_permit) as u32,
    };
    let _permit = match node.limiter.try_enter(permits) {
        Some(permit) => permit,
        None => wait_for_permit(call, node, permits).await?,
    };
    if call.latest >= call.deadline {
        return Err(not_sent(Cause::Deadline));
    }
    let mut pass = admit(call, &node.server)?;

    let (waker, task) = (own_waker().await, task::current());
    let lane =
        matches!(it.way, Way::Native).then(|| node.lanes.enter(node.server.has_slots(), task));
    let link = match &lane {
        Some(lane) => lane.link(),
        None if it.tracked => &node.invalidations.link,
        None => &node.link,
    };
    let writes = !matches!(it.way, Way::Read);
    if writes && node.abandoned.any() {
        wait_for_abandoned(call, node, link, it.commands).await?;
    }
    // Noted before and after, since a connection may end before this task has seen the reply.
    let is_unrecorded = matches!(it.way, Way::Bare)
        && !call.options.unguarded
        && it.commands.iter().any(changes_data);
    if is_unrecorded {
        node.server.wrote_without_ledger(call.started);
    }
    let encode = |out: &mut Payload| {
        it.encode(out, node, &*call.pool.scripts);
        out.task = task;
    };
    let ahead = if lane.is_some() || it.tracked { None } else { node.lanes.follow(task) };
    let gate = ahead.as_ref().map(|lane| lane.gate);
    let attempt = link.submit_behind(gate, call.terms(node, it), waker, encode)?;
    if let Some(recall) = &call.options.recall {
        recall.follow(link, &attempt);
    }
    let in_flight = writes.then(|| node.abandoned.watch(link, it.commands));
    if let Some(lane) = ahead {
        open_gate(call, node, lane).await;
    }
    let (ending, now) = attempt.await;
    match (in_flight, &ending) {
        (_, Err(unanswered)) if matches!(unanswered.fate, Fate::Unknown(_)) => {}
        (Some(in_flight), _) => in_flight.ended(),
        (None, _) => {}
    }
    call.latest = now;
    // Failures are reported by the link, once for each connection.
    if ending.as_ref().err().is_none_or(|it| matches!(it.fate, Fate::Refused(_) | Fate::Aborted(_)))
    {
        pass.answered();
    }
    if writes && call.options.patient {
        call.pool.env.lost_writes.wrote(&call.options.writer, call.started);
    }
    match ending {
        Ok(replies) => {
            if is_unrecorded {
                node.server.wrote_without_ledger(call.started);
                node.server.losses.acknowledged(count_writes(it.commands), now);
            }
            if node.server.outages.any() {
                note_served(&node.server, it, &replies);
            }
            Ok(replies)
        }
        Err(unanswered) if lane.is_some() => {
            drop((lane, pass, _permit));
            Err(lane_failed(call, node, unanswered).await)
        }
        Err(unanswered) => Err(unanswered),
    }
}

/// The same, which also gives the batch that the request ran in, if it was protected.
pub(super) async fn send_and_trace(
    call: &mut Call<'_>,
    node: &Node,
    request: Request<'_>,
) -> Result<(Bytes, Option<Arc<RanBatch>>), Unanswered> {
    let ran_in = Arc::new(OnceLock::new());
    let extras = Extras {
        ran_in: Some(&ran_in),
        waits_for_replicas: call.options.replicas > 0,
        ..request.extras.copied().unwrap_or_default()
    };
    let replies = send(call, node, &Request { extras: Some(&extras), ..request }).await?;
    if let Some(recall) = &call.options.recall {
        recall.ran_in(ran_in.get().cloned());
    }
    Ok((replies, ran_in.get().cloned()))
}

/// Keeps `commands`, which go on `link`, from passing abandoned writes to their keys.
fn wait_for_abandoned<'f>(
    call: &'f mut Call<'_>,
    node: &'f Node,
    link: &'f Arc<Link>,
    commands: &'f [Command<'f>],
) -> BoxFuture<'f, Result<(), Unanswered>> {
    Box::pin(async move {
        for entry in node.abandoned.ahead_of(link, commands) {
            catch_up(call, node, &entry.link).await?;
            node.abandoned.forget(&entry);
        }
        Ok(())
    })
}

/// Lets this task's calls on the main link go, once the `lane` has answered its earlier writes.
///
/// Each of those calls does this, so none depends on a future that may be dropped or left unpolled.
fn open_gate<'f>(call: &'f mut Call<'_>, node: &'f Node, lane: LaneUse<'f>) -> BoxFuture<'f, ()> {
    Box::pin(async move {
        // If not, the attempt behind the gate is ending for the same reason.
        if catch_up(call, node, lane.link()).await.is_ok() {
            lane.caught_up();
            node.link.open(lane.gate);
        }
    })
}

/// Returns when all that is on `link` now has run, or never will. A link answers in order, and has a
/// lost connection's ledger fenced before it goes on.
async fn catch_up(call: &mut Call<'_>, node: &Node, link: &Arc<Link>) -> Result<(), Unanswered> {
    let ping = [Command::new([&b"PING"[..]])];
    let request = if Arc::ptr_eq(link, &node.link) {
        Request::of(&ping, &Way::Read)
    } else {
        // A lane takes only transactions, so it gets an empty one.
        Request::of(&[], &Way::Native)
    };
    let encode = |out: &mut Payload| request.encode(out, node, &*call.pool.scripts);
    let terms = call.terms(node, &request);
    // Any ending but the deadline shows that the connection has answered or is gone.
    let (_, now) = link.submit(terms, own_waker().await, encode)?.await;
    call.latest = now;
    if now >= terms.deadline { Err(not_sent(Cause::Deadline)) } else { Ok(()) }
}

/// Asks the breaker to let the attempt through. The probe of an outage always gets through.
#[inline(always)]
fn admit<'s>(call: &Call<'_>, server: &'s Server) -> Result<Pass<'s>, Unanswered> {
    match server.breaker.admit_at(call.latest) {
        Some(pass) => Ok(pass),
        None if call.turn().is_some() => Ok(server.breaker.admit_anyway(call.latest)),
        None => Err(not_sent(Cause::BreakerOpen)),
    }
}

/// A lane that can't connect to a server which answers costs its call nothing. The call goes on
/// a lane that is connected, or else behind the other guard.
fn lane_failed<'f>(
    call: &'f mut Call<'_>,
    node: &'f Node,
    it: Unanswered,
) -> BoxFuture<'f, Unanswered> {
    Box::pin(async move {
        let Some(reason) = failed_dial(&it, node) else { return it };
        if let Err(unanswered) = probe(call, node).await {
            return unanswered;
        }
        if node.lanes.are_unreachable() {
            node.server.suspend_briefly(Means::Native, &reason);
        }
        Fate::Displaced.into()
    })
}

/// Borrows a dedicated connection. See [`dial_failed`] for when none can be made.
pub(super) async fn borrow_from(
    call: &mut Call<'_>,
    node: &Arc<Node>,
) -> Result<Borrowed, Unanswered> {
    match node.borrow(call.deadline).await {
        Ok(borrowed) => Ok(borrowed),
        Err(unanswered) => Err(dial_failed(call, node, unanswered).await),
    }
}

/// Judges a failure to make a further connection. If the server still answers on the main one, that
/// is no outage, and a retry is paid from the budget.
pub(super) async fn dial_failed(call: &mut Call<'_>, node: &Node, it: Unanswered) -> Unanswered {
    let reason = failed_dial(&it, node).filter(|reason| !reason.cause.is_final());
    let Some(reason) = reason else { return it };
    match probe(call, node).await {
        Ok(()) => Fate::NotRun(reason, Price::Budget).into(),
        Err(unanswered) => unanswered,
    }
}

fn wait_for_permit<'f, 'n: 'f>(
    call: &'f mut Call<'_>,
    node: &'n Node,
    permits: u32,
) -> BoxFuture<'f, Result<Permit<'n>, Unanswered>> {
    Box::pin(async move {
        // The pass is not kept, since a probe must not spend its place in a queue.
        drop(admit(call, &node.server)?);
        let permit = node.limiter.enter(permits, &node.server, call.deadline).await;
        call.latest = clock::now();
        permit.map_err(not_sent)
    })
}

/// Whether a replica may answer `request`. Only a call's first attempt may go there, so that a
/// pipeline sees its own writes. Scans stay away, since a cursor is valid on one server only, and so
/// does a command with no key, which is about the server itself.
pub(super) fn may_use_replica(call: &Call<'_>, request: &Request<'_>) -> bool {
    let suits = |command: &Command<'_>| {
        let spec = command.spec();
        command.keys().next().is_some() && !spec.name.ends_with("scan") && !spec.has(Flags::NO_LUA)
    };
    call.options.reads_replicas
        && call.attempts.made() == 1
        && matches!(request.way, Way::Read)
        && request.commands.iter().all(suits)
}

/// Asks a replica, and the primary too if that fails or is slow.
pub(super) fn read_from_replica<'f>(
    call: &'f mut Call<'_>,
    primary: &'f Node,
    request: Request<'f>,
) -> BoxFuture<'f, Result<Bytes, Unanswered>> {
    Box::pin(async move {
        let (pool, mut twin) = (call.pool, call.fork());
        let slot = pool.router.slot_of(&request.commands[..1]).unwrap_or(None);
        let Some(replica) = pool.router.replica(slot) else {
            return send(call, primary, &request).await;
        };
        // The primary is a better use of the time than waiting for a busy replica.
        let hasty = Options { max_retries: 0, silences: 0, ..call.options.clone() };
        let mut part = Call { options: &hasty, ..call.fork() };
        let mut from_replica = pin!(async {
            let frames = send(&mut part, &replica, &request).await.ok()?;
            let unserved = |frame: Bytes| judge::passing_error(&frame, true).is_some();
            (!resp::Frames(frames.clone()).any(unserved)).then_some(frames)
        });
        let patience = pool.env.settings.hedge_after.unwrap_or(Duration::MAX);
        let answer = match clock::until(clock::after(clock::now(), patience), &mut from_replica)
            .await
        {
            Some(answer) => answer,
            None if !pool.pay_for_retry() => from_replica.await,
            None => {
                pool.env.observer.retries.add(1);
                let result = match select(from_replica, pin!(send(&mut twin, primary, &request)))
                    .await
                {
                    Either::Left((Some(frames), _)) | Either::Right((Ok(frames), _)) => Ok(frames),
                    Either::Left((None, primary)) => primary.await,
                    Either::Right((Err(unanswered), replica)) => replica.await.ok_or(unanswered),
                };
                call.latest = clock::now();
                return result;
            }
        };
        call.latest = clock::now();
        match answer {
            Some(frames) => Ok(frames),
            None => send(call, primary, &request).await,
        }
    })
}

/// Asks on the main connection whether the server serves. A key makes that a real question for
/// a proxy, and for a server that is loading.
pub(super) fn probe<'f>(
    call: &'f mut Call<'_>,
    node: &'f Node,
) -> BoxFuture<'f, Result<(), Unanswered>> {
    Box::pin(async move {
        let tag = node.server.locator.ledger_tag().unwrap_or_default();
        let key = format!("{}probe:{tag}", call.pool.env.config.key_prefix());
        let command = [Command::new([b"EXISTS", key.as_bytes()])];
        call.latest = clock::now();
        let reply = send(call, node, &Request::of(&command, &Way::Read)).await?;
        unless_deferred(reply, false).map(drop)
    })
}
