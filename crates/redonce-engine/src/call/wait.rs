//! Blocking commands. For `BRPOP`, redonce waits until the list has an item, then takes it with a
//! protected `RPOP`, and so for the other pops. Any other command blocks on a dedicated connection,
//! and so does a pop that the server won't let us protect.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use redonce_core::{
    command::Command,
    ledger,
    plan::FallbackReason,
    pop::{Pop, SCRIPT},
    resp::{self, ErrorClass},
    session::{BoundRequest, Effect},
    unanswered::Fate,
};
use tokio::sync::SemaphorePermit;

use super::{Call, attempt, own_request, pop, replicate, sequence, work::Target};
use crate::{
    clock,
    error::{CallError, Cause, Reason, Unanswered},
    node::{Borrowed, Means, PopLimit, Server},
    waiters::{HEARTBEAT, Seat, Turn},
};

/// A pop that waits this long need not try a key that is known to be empty: if a job came just
/// before, its invalidation has time to arrive. So idle workers that ask again and again cost nothing.
const PATIENT: Duration = Duration::from_millis(500);
/// An invalidation that arrives this soon after such a start may be for a change before it.
const JUST_BEGUN: Duration = Duration::from_millis(50);
/// How long a process that keeps losing the race for jobs leaves the next one to the others. Then it
/// only looks, which costs the server a fifth of a pop.
const HEAD_START_MS: std::ops::Range<u64> = 2..6;
/// The most often that a group is tried for entries to claim.
const FASTEST_POLL: Duration = Duration::from_millis(50);

/// Why a pop waits no longer.
enum WaitEnd {
    /// With a job, or the server's error.
    Answered(Bytes),
    /// The server won't have it protected, in these words. Nothing was taken.
    Refused(Option<Arc<str>>),
    Failed(Box<CallError>),
}

impl WaitEnd {
    fn is_wrong_type(&self) -> bool {
        let Self::Answered(reply) = self else { return false };
        ErrorClass::of_reply(reply) == Some(ErrorClass::WrongType)
    }

    fn refused_by(reply: &[u8]) -> Self {
        Self::Refused(resp::error_text(reply).map(|text| ledger::plain_text(text).into()))
    }
}

impl From<Box<CallError>> for WaitEnd {
    fn from(error: Box<CallError>) -> Self {
        let refused = error.last.cause == Cause::Refused && !error.unknown;
        if refused { Self::Refused(error.last.detail) } else { Self::Failed(error) }
    }
}

/// An attempt at a command that the server may hold.
pub(super) async fn run(
    call: &mut Call<'_>,
    target: &Target<'_>,
    command: &Command<'_>,
) -> Result<Bytes, Unanswered> {
    let (server, started) = (&target.node.server, clock::now());
    let Some(pop) = Pop::of(command) else { return block(call, target, command).await };
    let stop = if call.allowed(server).lua {
        Waiter::new(call, &pop, started).wait(&target.node.pop_limit).await
    } else {
        WaitEnd::Refused(None)
    };
    let spent = call.spent_blocked(started, pop.timeout);
    match stop {
        WaitEnd::Answered(reply) => Ok(reply),
        WaitEnd::Failed(error) => Err(error.into_fate().into()),
        WaitEnd::Refused(words) => {
            if let Some(words) = &words {
                call.note_refusal(words);
            }
            call.go_bare(server, std::slice::from_ref(command), FallbackReason::Pop)?;
            block(call, target, &pop.blocking(&pop.time_left(spent))).await
        }
    }
}

/// Sends `command` bare, on a dedicated connection that closes if the call is dropped.
async fn block(
    call: &mut Call<'_>,
    target: &Target<'_>,
    command: &Command<'_>,
) -> Result<Bytes, Unanswered> {
    let mut borrowed = attempt::borrow_from(call, &target.node).await?;
    block_on(call, &mut borrowed, target, command).await
}

/// The same on a connection that is `borrowed` already.
pub(super) async fn block_on(
    call: &mut Call<'_>,
    borrowed: &mut Borrowed,
    target: &Target<'_>,
    command: &Command<'_>,
) -> Result<Bytes, Unanswered> {
    let commands = std::slice::from_ref(command);
    let is_confirmed = call.options.replicas > 0 && attempt::changes_data(command);
    if is_confirmed {
        replicate::prepare(call, &target.node, commands).await?;
    }
    let started = clock::now();
    let result = exchange_blocking(call, borrowed, command, target.asking).await;
    call.spent_blocked(started, command.blocks_for().unwrap_or_default());
    let reply = result?;
    if replicate::has_changed(commands, std::slice::from_ref(&reply)) {
        if is_confirmed {
            replicate::confirm_own(call, borrowed, commands).await?;
        }
        target.node.server.losses.acknowledged(1, call.latest);
    }
    Ok(reply)
}

/// Sends a `command` that the server may hold, and waits for that long beyond the call's deadline.
pub(super) async fn exchange_blocking(
    call: &Call<'_>,
    borrowed: &mut Borrowed,
    command: &Command<'_>,
    asking: bool,
) -> Result<Bytes, Fate<Reason>> {
    let blocks = command.blocks_for().unwrap_or_default();
    let mut request = Vec::new();
    if asking {
        resp::write_command(&mut request, &[b"ASKING"]);
    }
    resp::write_command(&mut request, command.args());
    let exchange = BoundRequest {
        effect: if command.is_write() { Effect::Bare } else { Effect::None },
        blocks,
        deadline: clock::after(call.deadline, blocks),
        ..call.exchange(&request, usize::from(asking) + 1)
    };
    Ok(borrowed.block(&exchange, call.given_up()).await?.pop().unwrap_or_default())
}

struct Waiter<'w, 'a> {
    call: &'w Call<'a>,
    pop: &'w Pop<'w>,
    started: Instant,
    end: Instant,
    /// Whether the keys have been tried. Only the first try fails on a key of the wrong type.
    tried: bool,
    /// Why the last try failed, if it did. Then nothing shows that there was no job.
    failure: Option<Box<CallError>>,
}

impl<'w, 'a> Waiter<'w, 'a> {
    fn new(call: &'w Call<'a>, pop: &'w Pop<'w>, started: Instant) -> Self {
        let end = clock::after(started, pop.timeout);
        Self { call, pop, started, end, tried: false, failure: None }
    }

    async fn wait(mut self, limit: &PopLimit) -> WaitEnd {
        let (env, keys, kind) = (&self.call.pool.env, &self.pop.keys, self.pop.kind());
        let mut permit = match self.begin(&kind, limit).await {
            Ok(permit) => permit,
            Err(stop) => return stop,
        };
        let Some(seat) = env.waiters.join(keys, &kind, env.settings.max_waiting) else {
            return self.too_many();
        };
        let _counted = env.observer.waiters.hold();
        loop {
            // The first of a crowd keeps its permit, since what it finds spares the rest their try.
            let kept = permit.take().filter(|_| seat.has_turn());
            let next = async {
                let mut turn = seat.turn(self.heartbeat()).await;
                // A stream has to be tried to see whether it has a job, so a look would save nothing.
                if turn == Turn::Pop && seat.keeps_losing() && !self.pop.is_of_streams() {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(HEAD_START_MS))).await;
                    turn = Turn::Look;
                }
                (turn, if kept.is_some() { kept } else { limit.enter().await })
            };
            let (turn, _permit) = match self.unless_over(next).await {
                Ok((turn, Some(permit))) => (turn, permit),
                Ok((_, None)) => return self.too_many(),
                Err(stop) => return stop,
            };
            self.tried |= clock::now() - self.started > JUST_BEGUN;
            match self.take(turn, &seat).await {
                Ok(()) => self.failure = None,
                Err(WaitEnd::Failed(error)) if self.outlasts(&error) => self.failure = Some(error),
                Err(stop) => {
                    seat.leave_after(turn);
                    return stop;
                }
            }
        }
    }

    /// Tries the keys before any waiting, unless they seem to be empty.
    async fn begin<'l>(
        &mut self,
        kind: &[u8],
        limit: &'l PopLimit,
    ) -> Result<Option<SemaphorePermit<'l>>, WaitEnd> {
        let (env, keys) = (&self.call.pool.env, &self.pop.keys);
        let end = self.end;
        let skips = |from: Instant| end >= from + PATIENT && env.waiters.seem_empty(keys, kind);
        if skips(self.started) {
            return Ok(None);
        }
        // Its timeout does not end this, as nothing shows yet that there is no job.
        let entered = clock::until(clock::after(end, self.call.options.deadline), limit.enter());
        let permit = match entered.await {
            Some(Some(permit)) => permit,
            Some(None) => return Err(self.too_many()),
            None => return Err(WaitEnd::Failed(self.call.fail(Cause::Deadline))),
        };
        if !skips(clock::now()) {
            self.try_all().await?;
        }
        Ok(Some(permit))
    }

    fn too_many(&self) -> WaitEnd {
        let reason = Reason::new(Cause::QueueFull, "`max_waiting` callers wait for a job");
        WaitEnd::Failed(self.call.fail(reason))
    }

    /// The server says nothing when an entry has been idle for long enough to be claimed.
    fn heartbeat(&self) -> Duration {
        match self.pop.claims_after() {
            Some(idle) => (idle.min(self.pop.timeout) / 10).clamp(FASTEST_POLL, HEARTBEAT),
            None => HEARTBEAT,
        }
    }

    /// Waits for what can be given up at any time, and takes no job.
    async fn unless_over<T>(&self, work: impl Future<Output = T>) -> Result<T, WaitEnd> {
        let env = &self.call.pool.env;
        let closed = || Err(WaitEnd::Failed(self.call.fail(Cause::Closed)));
        tokio::select! {
            biased;
            () = env.closing.cancelled() => closed(),
            () = self.call.given_up().cancelled() => closed(),
            () = tokio::time::sleep_until(self.end.into()) => Err(match &self.failure {
                Some(error) => WaitEnd::Failed(error.clone()),
                None => WaitEnd::Answered(resp::nil_array(env.connector.resp3)),
            }),
            output = work => Ok(output),
        }
    }

    fn slot(&self) -> Option<u16> {
        self.call.pool.router.slot_of_key(self.pop.keys[0])
    }

    /// Whether the node that has the keys is known, and `holds` is true of it.
    fn at_server(&self, holds: impl FnOnce(&Server) -> bool) -> bool {
        self.call.pool.router.primary_now(self.slot()).is_some_and(|node| holds(&node.server))
    }

    /// A bare pop would sit out a slow server, and fail only with its connection.
    fn outlasts(&self, error: &CallError) -> bool {
        !error.unknown
            && !error.last.cause.is_final()
            && !self.at_server(|server| server.health.is_gone())
    }

    /// Ends with no job in the keys, or else with a reason to stop.
    async fn take(&mut self, turn: Turn, seat: &Seat<'_>) -> Result<(), WaitEnd> {
        if turn >= Turn::Pop {
            self.try_all().await?;
        }
        if turn == Turn::Pop {
            seat.lost_race();
        }
        // Tracking starts before the pop that finds nothing, so any later job brings an invalidation.
        let mark = seat.mark();
        let (exists, tracked) = self.unless_over(self.look()).await??;
        let may_have_jobs = exists || self.pop.is_of_streams();
        if may_have_jobs {
            // A stream is tried with no sign of a job, when a bare pop would not notice that the
            // server takes no writes just now.
            let is_idle = turn == Turn::Look && self.pop.is_of_streams();
            match self.try_all().await {
                Err(WaitEnd::Refused(_))
                    if is_idle && self.at_server(|it| self.call.allowed(it).lua) => {}
                result => result?,
            }
        }
        // Without tracking no wake-up will come, so keep polling at each heartbeat.
        if tracked {
            seat.rest(mark, !may_have_jobs);
        }
        Ok(())
    }

    /// A call of its own for one step, which has the usual retries, and `extra` time within the
    /// pop's own.
    fn step(&self, extra: Duration) -> Call<'a> {
        let latest = clock::now();
        let deadline = clock::after(self.end.min(latest + extra), self.call.options.deadline);
        Call { latest, deadline, ..self.call.fork() }
    }

    /// Whether any of the keys exists, and whether the server now tracks them.
    async fn look(&self) -> Result<(bool, bool), WaitEnd> {
        if self.at_server(|server| server.refusals.now().has(Means::Tracking)) {
            return Err(WaitEnd::Refused(None));
        }
        let words = [&[&b"EXISTS"[..]], &self.pop.keys[..]].concat();
        let (reply, tracked) = match own_request::read(
            &mut self.step(Duration::ZERO),
            self.slot(),
            &words,
            true,
        )
        .await
        {
            // The connection that we have may work where no new one can be made.
            Err(error) if !error.last.cause.is_final() => {
                (self.step(Duration::ZERO).inquire(self.slot(), &words).await?, false)
            }
            reply => (reply?, true),
        };
        Ok((resp::integer(&reply).ok_or_else(|| WaitEnd::refused_by(&reply))? > 0, tracked))
    }

    /// Ends without a reason to stop if there is no job.
    async fn try_all(&mut self) -> Result<(), WaitEnd> {
        let is_first = !std::mem::replace(&mut self.tried, true);
        let passes_over = |stop: &WaitEnd| !is_first && stop.is_wrong_type();
        match self.try_keys(None).await {
            Err(stop) if self.pop.is_of_streams() => Err(stop),
            Err(stop) if self.pop.moves() && passes_over(&stop) => {
                // With a job to move, the error is about where it was to go.
                let words = [b"LLEN", self.pop.keys[0]];
                let jobs = self.step(Duration::ZERO).inquire(self.slot(), &words).await?;
                if resp::integer(&jobs) > Some(0) { Err(stop) } else { Ok(()) }
            }
            // One by one, they need no script, which a full server refuses.
            Err(stop) if passes_over(&stop) || matches!(stop, WaitEnd::Refused(_)) => {
                if self.pop.keys.len() == 1 {
                    return if passes_over(&stop) { Ok(()) } else { Err(stop) };
                }
                for at in 0..self.pop.keys.len() {
                    self.try_keys(Some(at))
                        .await
                        .or_else(|it| if passes_over(&it) { Ok(()) } else { Err(it) })?;
                }
                Ok(())
            }
            result => result,
        }
    }

    /// One plain pop. Its timeout does not end it halfway, since it may have taken a job.
    async fn try_keys(&self, only: Option<usize>) -> Result<(), WaitEnd> {
        let (pool, plain) = (self.call.pool, self.pop.plain(only));
        if plain.runs_users_code() {
            pool.scripts.trust(SCRIPT);
        }
        // A bare pop would sit out a stall with its job. This does too, while its ledger is sure to last.
        let mut step = self.step(pool.env.settings.ledger_ttl() / 2);
        let reply = if self.pop.removes() {
            pop::run(&mut step, &plain, true).await?
        } else {
            sequence::in_lua(&mut step, &plain).await?
        };
        // The words of a script's other errors are not those that the pop would get.
        let error = ErrorClass::of_reply(&reply);
        if plain.runs_users_code() && error.is_some_and(|class| class != ErrorClass::WrongType) {
            return Err(WaitEnd::refused_by(&reply));
        }
        let reply = self.pop.reply(&plain, reply, pool.env.connector.resp3);
        reply.map_or(Ok(()), |reply| Err(WaitEnd::Answered(reply)))
    }
}
