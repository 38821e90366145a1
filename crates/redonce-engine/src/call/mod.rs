//! One call, from its deadline to its answers.
//!
//! One loop, `Call::run`, routes, plans, attempts and judges. A command or a pipeline is a `Sequence`
//! for that loop, and a transaction an `Atomic`. Most lone commands are answered at their first
//! attempt, and never enter it. The library and the proxy share this path, which carries RESP bytes.
//!
//! `Call`'s methods stand in two files: its interface and its terms here, and the loop in `run.rs`.
//! Each other file does one job, in functions that take the call.

mod atomic;
mod attempt;
mod confirm;
mod lone;
mod options;
mod own_request;
mod patience;
mod pop;
mod prepare;
mod put_back;
mod record;
mod replicate;
mod run;
mod scan;
mod scatter;
mod sequence;
mod stream;
mod sweep;
#[cfg(feature = "cache")]
mod tracked;
mod undelivered;
mod wait;
mod watched;
mod work;

use std::time::{Duration, Instant};

pub use atomic::Committed;
use attempt::Request;
pub(crate) use attempt::count_writes;
use bytes::Bytes;
use futures_util::future::BoxFuture;
pub(crate) use options::Options;
pub(crate) use own_request::Watch;
pub(crate) use prepare::check;
use redonce_core::{
    command::{Command, Flags},
    plan::{self, Allowed, FallbackReason, KnownScripts, Way},
    resp,
    session::{BoundRequest, Effect, Kind, Terms},
    stream::StreamRead,
    unanswered::{Fate, Price},
};
pub(crate) use replicate::{has_changed, is_executed};
use run::{AttemptCount, Past};
pub(crate) use sweep::sweep;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
#[cfg(feature = "cache")]
pub(crate) use tracked::read_tracked;
pub use undelivered::Undelivered;
pub(crate) use watched::{commit_watched, exchange_dedicated};
use work::{Destination, Need, Target};

use crate::{
    clock,
    config::Writes,
    error::{CallError, Cause, Reason, Unanswered},
    node::{Borrowed, Means, Node, Server},
    observe::{self, Operation},
    pool::Pool,
    slot,
};

/// A command's reply, or why it has none. `unknown` then speaks of that command alone.
pub type CommandResult = Result<Bytes, Box<CallError>>;

/// One command, pipeline or transaction, under one deadline.
pub struct Call<'a> {
    pool: &'a Pool,
    options: &'a Options,
    /// Its `db.operation.name`.
    operation: &'static str,
    started: Instant,
    deadline: Instant,
    /// The time as last read, by us or by the link.
    latest: Instant,
    /// Whether it has blocked on purpose.
    blocked: bool,
    /// Whether it may leave its last commands unanswered.
    divisible: bool,
    attempts: AttemptCount,
    past: Option<Box<Past>>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(pool: &'a Pool, options: &'a Options) -> Self {
        let started = clock::now();
        let deadline = clock::after(started, options.deadline);
        Self {
            pool,
            options,
            operation: "",
            started,
            deadline,
            latest: started,
            blocked: false,
            divisible: false,
            attempts: AttemptCount::default(),
            past: None,
        }
    }

    /// Runs one command.
    pub async fn command(&mut self, command: &Command<'_>) -> CommandResult {
        self.operation = command.spec().name;
        let Some(_running) = self.pool.start_call() else { return Err(self.closed()) };
        let answer = match lone::plan(self, command) {
            Some((node, way)) => {
                let request = Request::of(std::slice::from_ref(command), &way);
                let ending = if replicate::is_wanted(self, &request) {
                    replicate::send(self, &node, request).await
                } else {
                    attempt::send(self, &node, &request).await
                };
                match ending {
                    Ok(reply) if sequence::is_answer(&request, &reply) => Ok(reply),
                    ending => lone::resume(self, &node, &request, ending).await,
                }
            }
            None => lone::run(self, command).await,
        };
        self.returned(answer.as_ref().err().map(|error| &**error), error_type([&answer]));
        answer
    }

    /// Runs a read that has no key, or a `WAIT`, on the primary for `slot` and no other.
    pub async fn on_primary_of(mut self, slot: u16, command: &Command<'_>) -> CommandResult {
        self.operation = command.spec().name;
        let Some(_running) = self.pool.start_call() else { return Err(self.closed()) };
        let answer =
            Box::pin(sequence::run_at(&mut self, Destination::Slot(Some(slot)), command)).await;
        self.returned(answer.as_ref().err().map(|error| &**error), error_type([&answer]));
        answer
    }

    /// Asks each primary that is up something that is harmless to repeat. It is not counted as a call.
    pub async fn on_live_primaries(self, command: &Command<'_>) -> Vec<CommandResult> {
        Box::pin(scatter::on_those_that_are_up(&self, &self.pool.router.primaries(), command)).await
    }

    /// Runs commands in order, each on its own.
    pub async fn pipeline(mut self, commands: &[Command<'_>]) -> Vec<CommandResult> {
        self.operation = "pipeline";
        let Some(_running) = self.pool.start_call() else {
            return vec![Err(self.closed()); commands.len()];
        };
        let mut answers = vec![None; commands.len()];
        self.in_span(self.operation, commands, &mut answers).await;
        while self.divisible && answers.len() > 1 && answers.pop_if(|it| it.is_none()).is_some() {}
        let answer = |it: Option<_>| it.unwrap_or_else(|| Err(self.fail(Cause::Closed)));
        let answers: Vec<_> = answers.into_iter().map(answer).collect();
        self.returned(overall(commands, &answers).as_ref(), error_type(&answers));
        answers
    }

    /// The same, but of reads whose replies turn out large it answers only the first few.
    pub async fn pipeline_in_parts(self, commands: &[Command<'_>]) -> Vec<CommandResult> {
        let divisible = !commands.iter().any(Command::is_write);
        Self { divisible, ..self }.pipeline(commands).await
    }

    /// `commands` as they would be planned. None of them is run.
    pub async fn described<'c>(
        mut self,
        commands: &[Command<'c>],
    ) -> Result<Vec<Command<'c>>, Box<CallError>> {
        Ok(prepare::prepare(&mut self, commands).await?.into_owned())
    }

    /// Runs commands as `MULTI` and `EXEC` would.
    pub async fn transaction(
        mut self,
        commands: &[Command<'_>],
    ) -> Result<Committed, Box<CallError>> {
        self.operation = "multi";
        let Some(_running) = self.pool.start_call() else { return Err(self.closed()) };
        let span = self.span(self.operation);
        let run = async {
            let commands = prepare::prepare(&mut self, commands).await?;
            atomic::run(&mut self, &commands, true).await
        };
        let result = run.instrument(span.clone()).await;
        let failure = match &result {
            Ok(Committed::Replies(replies) | Committed::Transcript(replies)) => {
                replies.iter().find_map(|reply| observe::server_error(reply))
            }
            Err(error) => Some(error.last.cause.label()),
        };
        span.record("error.type", failure);
        self.returned(result.as_ref().err().map(|error| &**error), failure);
        result
    }

    /// Whether the call is one `EVALSHA` that must be told `NOSCRIPT`, so that its caller sends us
    /// the source.
    pub fn needs_source(&self, commands: &[Command<'_>]) -> bool {
        let [command] = commands else { return false };
        command.spec().name == "evalsha"
            && (self.options.idempotency_key.is_some() || prepare::learns_scripts(self))
            && command.script_args().is_some()
            && self.pool.scripts.find(command).is_none()
    }

    /// Asks the primary for `slot` something that is harmless to repeat.
    pub fn inquire<'f>(
        &'f mut self,
        slot: Option<u16>,
        words: &[&[u8]],
    ) -> BoxFuture<'f, CommandResult> {
        own_request::read(self, slot, words, false)
    }

    /// Returns once a server has answered, whatever it said. It is not counted as a call.
    pub(crate) async fn greet(&mut self) -> Result<(), Box<CallError>> {
        self.inquire(None, &[b"PING"]).await?;
        // A cluster with one node down still serves the rest, so these may fail.
        for node in self.pool.router.primaries().into_iter().skip(1) {
            let _ = own_request::ask(self, &Target::at(&node), &[b"PING"], false).await;
        }
        Ok(())
    }

    /// Makes a new connection and drops it, which shows that the credentials hold now.
    pub async fn verify(mut self) -> Result<(), Box<CallError>> {
        own_request::run(&mut self, None, Some(Need::Handshake), |call, target| {
            Box::pin(async move {
                let dialled = clock::until(call.deadline, target.node.server.dial()).await;
                let dialled = dialled.ok_or(Fate::NotRun(Cause::Deadline.into(), Price::Never))?;
                let Err(reason) = dialled else { return Ok(()) };
                let failure = Fate::NotRun(reason, Price::Backoff).into();
                Err(attempt::dial_failed(call, &target.node, failure).await)
            })
        })
        .await?;
        self.pool.router.detect();
        Ok(())
    }

    /// Borrows a dedicated connection to the node that has `key`.
    pub(crate) async fn borrow(mut self, key: Option<&[u8]>) -> Result<Borrowed, Box<CallError>> {
        let Some(_running) = self.pool.start_call() else { return Err(self.closed()) };
        // Outside a cluster the slot is ignored, and the first dial may show that this is one.
        let slot = key.map(slot::slot);
        let borrowed = own_request::run(&mut self, slot, Some(Need::Connection), |call, target| {
            Box::pin(attempt::borrow_from(call, &target.node))
        });
        let borrowed = borrowed.await;
        if let Err(error) = &borrowed {
            self.pool.env.observer.failed(error);
        }
        borrowed
    }

    /// Borrows a dedicated connection and sends `watch` on it. Nothing is watched before that, so it
    /// follows redirects and is retried like a read.
    pub(crate) async fn watch(mut self, watch: &Command<'_>) -> Result<Watch, Box<CallError>> {
        self.operation = "watch";
        let Some(_running) = self.pool.start_call() else { return Err(self.closed()) };
        let mut request = b"*1\r\n$6\r\nASKING\r\n".to_vec();
        let after_asking = request.len();
        resp::write_command(&mut request, watch.args());
        let (request, slot) = (Bytes::from(request), watch.keys().next().map(slot::slot));
        let result =
            own_request::run(&mut self, slot, Some(Need::Connection), move |call, target| {
                let asking = target.asking;
                let request = request.slice(if asking { 0 } else { after_asking }..);
                Box::pin(async move {
                    let mut borrowed = attempt::borrow_from(call, &target.node).await?;
                    borrowed.clean = false;
                    let exchange = call.exchange(&request, 1 + usize::from(asking));
                    let reply = borrowed.exchange(&exchange).await?.pop().unwrap_or_default();
                    let reply = attempt::unless_deferred(reply, target.node.server.routed)?;
                    Ok(Watch { borrowed, reply, asking })
                })
            });
        let result = result.await;
        self.latest = clock::now();
        match &result {
            Ok(watch) => self.returned(None, observe::server_error(&watch.reply)),
            Err(error) => self.returned(Some(error), Some(error.last.cause.label())),
        }
        result
    }

    /// Runs `commands` in a tracing span.
    fn in_span<'f>(
        &'f mut self,
        operation: &str,
        commands: &'f [Command<'f>],
        answers: &'f mut [Option<CommandResult>],
    ) -> BoxFuture<'f, ()> {
        let span = self.span(operation);
        Box::pin(async move {
            self.answer(commands, answers).instrument(span.clone()).await;
            if !span.is_disabled() {
                span.record("error.type", error_type(answers.iter().flatten()));
            }
        })
    }

    /// Gives each of `commands` its answer.
    async fn answer(&mut self, commands: &[Command<'_>], answers: &mut [Option<CommandResult>]) {
        let commands = match prepare::prepare(self, commands).await {
            Ok(commands) => commands,
            Err(error) => return answers.fill(Some(Err(error))),
        };
        if self.options.idempotency_key.is_some() && commands.iter().any(Command::is_write) {
            return Box::pin(atomic::run_idempotent(self, &commands, answers)).await;
        } else if self.needs_source(&commands) {
            return answers.fill(Some(Box::pin(prepare::no_script(self, &commands[0])).await));
        }
        if !self.pool.router.is_cluster() {
            sequence::run(self, &commands, answers, None).await;
        }
        // A sequence leaves all unanswered when its server turns out to be part of a cluster.
        if answers.first().is_some_and(Option::is_none) {
            Box::pin(scatter::run(self, &commands, answers)).await;
        }
    }

    fn span(&self, operation: &str) -> tracing::Span {
        // Named from our table, so that nothing a user wrote can get into it.
        tracing::debug_span!(
            "redis",
            db.system.name = "redis",
            db.operation.name = if operation.is_empty() { "other" } else { operation },
            error.type = tracing::field::Empty,
            pool = &*self.pool.env.observer.pool,
        )
    }

    /// Records the finished call in the metrics. `error` is what redonce ended it with, and `kind` is
    /// the `error.type` of that or of the server's error.
    fn returned(&self, error: Option<&CallError>, kind: Option<&'static str>) {
        let observer = &self.pool.env.observer;
        let now = if error.is_some() { clock::now() } else { self.latest };
        let operation = Operation { name: self.operation, error: kind };
        observer.returned(operation, self.started, now, self.blocked);
        if let Some(error) = error {
            observer.failed(error);
        }
    }

    fn closed(&self) -> Box<CallError> {
        let error = self.fail(Cause::Closed);
        self.returned(Some(&error), Some(Cause::Closed.label()));
        error
    }

    fn fail(&self, reason: impl Into<Reason>) -> Box<CallError> {
        self.end(reason.into(), false, self.pool.router.home())
    }

    /// An attempt at a command that the server may hold. Most are loops of further calls.
    fn wait<'f>(
        &'f mut self,
        target: &'f Target<'f>,
        command: &'f Command<'f>,
    ) -> BoxFuture<'f, Result<Bytes, Unanswered>> {
        if command.spec().has(Flags::WAITS) {
            Box::pin(confirm::run(self, &target.node, command))
        } else if let Some(read) = StreamRead::of(command) {
            Box::pin(stream::read(self, target, command, read))
        } else {
            Box::pin(wait::run(self, target, command))
        }
    }

    /// A part of this call that runs beside the others.
    fn fork(&self) -> Self {
        Self { divisible: false, attempts: AttemptCount::default(), past: None, ..*self }
    }

    /// Whether its writes are to go behind a guard.
    #[inline(always)]
    fn protects(&self) -> bool {
        self.pool.env.settings.writes == Writes::ExactlyOnce
            && !self.options.unguarded
            && !self.accepts_replica()
    }

    /// What the planner may count on at `server`.
    #[inline(always)]
    pub(crate) fn allowed(&self, server: &Server) -> Allowed<'a> {
        let (env, suspended) = (&self.pool.env, server.refusals.now());
        let protects = self.protects();
        Allowed {
            lua: protects && !env.config.shuns_lua && !suspended.has(Means::Lua),
            native: protects && !suspended.has(Means::Native) && !server.role.is_replica(),
            witnesses: suspended.allow_witnesses(),
            spares_lua: true,
            slots: server.has_slots().then_some(slot::slot),
            insists: env.settings.insists() && !self.options.unguarded,
            resp3: env.connector.resp3,
            clustered: server.routed,
            scripts: &*self.pool.scripts,
        }
    }

    /// Counts the writes among `commands` that go bare though they were to be protected, or ends
    /// the attempt if none may.
    pub(crate) fn go_bare(
        &self,
        server: &Server,
        commands: &[Command<'_>],
        why: FallbackReason,
    ) -> Result<(), Unanswered> {
        let env = &self.pool.env;
        if !self.protects() {
            return Ok(());
        }
        for command in commands.iter().filter(|it| plan::is_meant_to_be_protected(it)) {
            let refusal = server.refusals.of(Means::Lua);
            let why = match &refusal {
                Some(refusal) if refusal.is_about_shards() => FallbackReason::Shards,
                Some(_) => FallbackReason::NoLedger,
                None if matches!(why, FallbackReason::Pop | FallbackReason::Dedicated) => why,
                None => plan::fit(command, &self.allowed(server)).err().unwrap_or(why),
            };
            if env.settings.insists() {
                let means =
                    if why == FallbackReason::Pop { Means::Tracking } else { Means::Native };
                let lasting =
                    refusal.or_else(|| server.refusals.of(means)).map(|it| it.error.into());
                let words =
                    self.last_refusal().or(lasting).filter(|_| why != FallbackReason::Shards);
                let words = words.map(|words| format!(" ({words})"));
                return Err(attempt::not_sent(Reason::refused(format_args!(
                    "the write can't be protected, and `fallback` is \"refuse\": {}{}",
                    observe::explain(why),
                    words.unwrap_or_default(),
                ))));
            }
            env.observer.fell_back(why, command.spec().name);
        }
        Ok(())
    }

    #[inline(always)]
    fn terms(&self, node: &Node, request: &Request<'_>) -> Terms {
        let kind = match request.way {
            Way::Read => Kind::Read,
            Way::Bare | Way::Wait => Kind::Bare,
            Way::Ungrouped | Way::Group(_) | Way::Native => Kind::Protected,
        };
        let empties =
            |it: &Command<'_>| matches!(it.spec().name, "flushall" | "flushdb" | "swapdb");
        // Of a pipeline, a script is the likeliest to be slow.
        let named = match request.commands {
            [only] => Some(only),
            [.., pop] if self.options.recall.is_some() => Some(pop),
            all => all.iter().find(|it| it.runs_users_code()).or(all.first()),
        };
        Terms {
            kind,
            command: named.map_or("", |it| it.spec().name),
            asking: request.asking,
            routed: node.server.routed,
            flushes: kind == Kind::Bare && request.commands.iter().any(empties),
            weight: request.commands.len().try_into().unwrap_or(u32::MAX),
            retries: self.retries_left().max(self.options.silences),
            timeout: self.options.timeout,
            deadline: self.options.recall.as_ref().map_or(self.deadline, |recall| recall.end),
        }
    }

    /// The usual terms for a request on a dedicated connection, which changes no data.
    fn exchange<'r>(&self, request: &'r [u8], replies: usize) -> BoundRequest<'r> {
        BoundRequest {
            bytes: request,
            replies,
            effect: Effect::None,
            blocks: Duration::ZERO,
            scripted: false,
            timeout: self.options.timeout,
            retries: self.retries_left().max(self.options.silences),
            deadline: self.deadline,
        }
    }

    /// Cancelled when its caller gives up a wait. For a caller that can't, it is the pool's closing.
    fn given_up(&self) -> &CancellationToken {
        self.options.given_up.as_ref().unwrap_or(&self.pool.env.closing)
    }

    /// Puts off the deadline by the time that a command has blocked since `started`, up to `most`.
    /// Returns that time.
    fn spent_blocked(&mut self, started: Instant, most: Duration) -> Duration {
        (self.blocked, self.latest) = (true, clock::now());
        let spent = most.min(self.latest - started);
        self.deadline = clock::after(self.deadline, spent);
        spent
    }
}

/// The `error.type` of the first of `answers` that has one.
#[inline]
fn error_type<'a>(answers: impl IntoIterator<Item = &'a CommandResult>) -> Option<&'static str> {
    answers.into_iter().find_map(|answer| match answer {
        Ok(reply) => observe::server_error(reply),
        Err(error) => Some(error.last.cause.label()),
    })
}

/// What a pipeline's errors add up to. It is `NotExecuted` only if none of its writes ran.
pub fn overall(commands: &[Command<'_>], answers: &[CommandResult]) -> Option<CallError> {
    let errors = answers.iter().filter_map(|answer| answer.as_ref().err());
    let worst = errors.min_by_key(|error| !error.unknown)?;
    let wrote =
        commands.iter().zip(answers).any(|(command, answer)| answer.is_ok() && command.is_write());
    Some(CallError { unknown: worst.unknown || wrote, ..(**worst).clone() })
}
