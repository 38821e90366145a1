//! A plain pop that outlives its caller, so that a job which nobody got can be put back.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use redonce_core::{command::Command, ledger::Refusal, pop::Job, resp};
use tokio::runtime::Handle;
use tracing::Instrument;

use super::{Call, CommandResult, Options, error_type, prepare, put_back::PutBack, sequence};
use crate::{
    clock,
    error::Cause,
    link::Recall,
    node::{Means, Server},
    pool::Pool,
    returns::Taken,
};

/// A pop that its caller waits for. If that ends early, a task of its own waits for the reply.
struct PendingPop<'p> {
    pool: &'p Arc<Pool>,
    plain: &'p Command<'p>,
    runtime: Handle,
    number: u64,
    recall: Arc<Recall>,
    /// Until it has ended.
    work: Option<BoxFuture<'static, (CommandResult, Option<Taken>)>>,
}

impl PendingPop<'_> {
    fn put_back(&self) -> PutBack {
        let keys = self.plain.keys().collect::<Vec<_>>().concat();
        PutBack::new(self.pool, self.runtime.clone(), keys, self.number)
    }
}

impl Drop for PendingPop<'_> {
    fn drop(&mut self) {
        let Some(work) = self.work.take() else { return };
        if self.recall.recall(Cause::Closed) {
            return;
        }
        self.put_back().start(async {
            match work.await {
                (Err(error), None) if error.unknown => Err(error.last.cause),
                (_, taken) => Ok(taken),
            }
        });
    }
}

/// Whether `command` is a caller's own plain pop, whose job could be put back.
#[inline(always)]
pub(super) fn is_plain_pop(call: &Call<'_>, command: &Command<'_>) -> bool {
    Job::is_taken_by(command)
        && prepare::is_ready(call, command)
        && Handle::try_current().is_ok()
        && with_server(call.pool, command, |server| call.allowed(server).lua)
}

pub(super) fn run_plain<'f>(
    call: &'f mut Call<'_>,
    command: &'f Command<'f>,
) -> BoxFuture<'f, CommandResult> {
    let span = call.span(call.operation);
    Box::pin(async move {
        let answer = run(call, command, false).instrument(span.clone()).await;
        span.record("error.type", error_type([&answer]));
        call.latest = clock::now();
        answer
    })
}

/// Runs a `plain` pop, whose job goes back if this future is dropped or the deadline passes.
/// If it is `lua_only`, it goes as by [`in_lua`](sequence::in_lua).
pub(super) async fn run(call: &mut Call<'_>, plain: &Command<'_>, lua_only: bool) -> CommandResult {
    let (Some(pool), Ok(runtime)) = (call.pool.this.upgrade(), Handle::try_current()) else {
        return Err(call.fail(Cause::Closed));
    };
    let end = clock::after(call.deadline, pool.env.settings.ledger_ttl() / 2);
    let recall = Arc::new(Recall::new(end));
    let options = Options {
        recall: Some(recall.clone()),
        undelivered: None,
        reads_replicas: false,
        writer: call.options.writer.same(),
        ..call.options.clone()
    };
    let words = plain.args().iter().map(|word| word.to_vec()).collect();
    let work = Box::pin(run_detached(pool.clone(), options, call.deadline, words, lua_only));
    let number = pool.returns.next_number();
    let mut pending = PendingPop { pool: &pool, plain, runtime, number, recall, work: None };

    let work = pending.work.insert(work);
    let (answer, taken) = match clock::until(call.deadline, &mut *work).await {
        Some(ending) => ending,
        None if pending.recall.recall(Cause::Deadline) => work.await,
        None => {
            let cause = if pending.recall.waits_for_replicas() {
                Cause::Unconfirmed
            } else {
                Cause::Deadline
            };
            call.count_attempt();
            return Err(with_server(&pool, plain, |server| call.end(cause.into(), true, server)));
        }
    };
    pending.work = None;
    match (&call.options.undelivered, taken) {
        (_, Some(taken)) if answer.is_err() => pending.put_back().start(async { Ok(Some(taken)) }),
        (Some(undelivered), Some(taken)) => {
            let put_back = pending.put_back();
            undelivered.hold(move || put_back.start(async { Ok(Some(taken)) }));
        }
        _ => {}
    }
    answer
}

/// Looks at the server that has the keys of `command`, as far as that is known.
fn with_server<T>(pool: &Pool, command: &Command<'_>, look: impl FnOnce(&Server) -> T) -> T {
    let slot = command.keys().next().and_then(|key| pool.router.slot_of_key(key));
    match pool.router.primary_now(slot) {
        Some(node) => look(&node.server),
        None => look(pool.router.home()),
    }
}

/// Runs the pop with these `words`. Its batch first reads the TTLs, as a key goes with its last item.
async fn run_detached(
    pool: Arc<Pool>,
    options: Options,
    deadline: Instant,
    words: Vec<Vec<u8>>,
    lua_only: bool,
) -> (CommandResult, Option<Taken>) {
    let plain = Command::new(words.iter().map(Vec::as_slice));
    let hides_ttls = with_server(&pool, &plain, |server| server.refusals.now().has(Means::Ttls));
    let keys: Vec<_> = if hides_ttls { Vec::new() } else { plain.keys().collect() };
    let mut commands: Vec<_> = keys.iter().map(|&key| Command::new([b"PTTL", key])).collect();
    commands.push(plain.clone());

    let mut call = Call { deadline, ..Call::new(&pool, &options) };
    let mut answers = vec![None; commands.len()];
    if lua_only {
        sequence::all_in_lua(&mut call, &commands, &mut answers).await;
    } else {
        call.answer(&commands, &mut answers).await;
    }
    let answer = answers.pop().flatten().unwrap_or_else(|| Err(call.fail(Cause::Refused)));

    let job = answer.as_ref().ok().and_then(|reply| Job::of(&plain, reply));
    let mut expiry = None;
    for (key, ttl) in keys.into_iter().zip(answers) {
        let Some(Ok(ttl)) = ttl else { continue };
        if let Some(refusal) = refusal_of("pttl", &ttl) {
            with_server(&pool, &plain, |server| server.suspend(Means::Ttls, &refusal));
        } else if let Some(millis @ 0..) = resp::integer(&ttl)
            && job.as_ref().is_some_and(|job| job.key == key)
        {
            expiry = Some(clock::after(call.latest, Duration::from_millis(millis as u64)));
        }
    }
    let unconfirmed = options.recall.as_ref().and_then(|recall| recall.take_unconfirmed());
    let batch = options.recall.as_ref().and_then(|recall| recall.take_batch());
    let is_unconfirmed = unconfirmed.is_some();
    let answer = match unconfirmed {
        Some(reason) => Err(with_server(&pool, &plain, |server| call.end(reason, true, server))),
        None => answer,
    };
    (answer, job.map(|job| Taken { job, expiry, batch, is_unconfirmed }))
}

/// The server's objection to the command `name` itself, and not to its key.
pub(super) fn refusal_of(name: &str, reply: &[u8]) -> Option<Refusal> {
    Refusal::of(reply, name).filter(|it| it.error.to_lowercase().contains(name))
}
