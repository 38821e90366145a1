//! One call, from its deadline to its replies: deadline → route → permit → breaker → connection.
//!
//! The library and the sidecar share this path, which carries RESP bytes. A plain command makes
//! its first attempt right here; everything else goes through `sequence` or `atomic`.

mod atomic;
mod attempt;
mod errand;
mod plan;
mod recover;
mod scatter;
mod sequence;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use atomic::Committed;
use attempt::{Request, Way};
use bytes::Bytes;
pub(crate) use plan::check;
use recover::Trouble;
use redonce_core::{
    command::{Class, Command},
    ledger::Reply,
};
use tracing::Instrument;

use crate::{
    Cause, PoolSettings, clock,
    error::{Failure, Fault},
    pool::Pool,
};

/// A command's reply, or why it has none. `unknown` then speaks of that command alone.
pub(crate) type Answer = Result<Bytes, Box<Failure>>;

/// What a handle may change about its calls.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) timeout: Duration,
    pub(crate) deadline: Duration,
    pub(crate) max_retries: u32,
    pub(crate) idempotency_key: Option<Arc<str>>,
    /// Whether reads may go to replicas.
    pub(crate) replicas: bool,
}

impl Options {
    pub(crate) fn of(settings: &PoolSettings) -> Self {
        Self {
            timeout: settings.command_timeout,
            deadline: settings.deadline,
            max_retries: settings.max_retries,
            idempotency_key: None,
            replicas: settings.read_from == crate::ReadFrom::Replica,
        }
    }
}

pub(crate) struct Call<'a> {
    pool: &'a Pool,
    options: &'a Options,
    started: Instant,
    deadline: Instant,
    /// Whether it has blocked on purpose.
    blocked: bool,
    attempts: u32,
    trouble: Option<Box<Trouble>>,
}

impl<'a> Call<'a> {
    #[inline]
    pub(crate) fn new(pool: &'a Pool, options: &'a Options) -> Self {
        let started = clock::now();
        let deadline = clock::after(started, options.deadline);
        Self { pool, options, started, deadline, blocked: false, attempts: 0, trouble: None }
    }

    /// Runs one command.
    #[inline]
    pub(crate) async fn command(mut self, command: Command<'_>) -> Answer {
        let Some(_running) = self.pool.start_call() else { return Err(self.closed()) };
        let span = self.span(command.spec().name);
        let commands = std::slice::from_ref(&command);
        let run = async {
            let mut tried = None;
            if let Some((node, way)) = self.direct(&command) {
                self.attempts = 1;
                let result = self.attempt(&node, Request::new(commands, &way), self.started).await;
                match result {
                    Ok(frame) if is_final(&command, &way, &frame) => return Ok(frame),
                    result => tried = Some(Box::new((node.into_owned(), way, result))),
                }
            }
            let mut answers = Box::pin(self.general(commands, tried)).await;
            answers.pop().unwrap_or_else(|| Err(self.fail(Cause::Closed)))
        };
        let answer = run.instrument(span).await;
        self.returned(answer.as_ref().err().map(|failure| &**failure));
        answer
    }

    /// Runs commands in order, each on its own.
    pub(crate) async fn pipeline(mut self, commands: &[Command<'_>]) -> Vec<Answer> {
        let Some(_running) = self.pool.start_call() else {
            return vec![Err(self.closed()); commands.len()];
        };
        let span = self.span("pipeline");
        let answers = self.general(commands, None).instrument(span).await;
        self.returned(overall(commands, &answers).as_ref());
        answers
    }

    /// Runs commands as `MULTI` and `EXEC` would.
    pub(crate) async fn transaction(
        mut self,
        commands: &[Command<'_>],
    ) -> Result<Committed, Box<Failure>> {
        let Some(_running) = self.pool.start_call() else { return Err(self.closed()) };
        let span = self.span("multi");
        let result = self.atomic(commands, true).instrument(span).await;
        self.returned(result.as_ref().err().map(|failure| &**failure));
        result
    }

    async fn general(
        &mut self,
        commands: &[Command<'_>],
        mut tried: Option<Box<sequence::Tried>>,
    ) -> Vec<Answer> {
        if let Err(failure) = self.prepare(commands).await {
            return vec![Err(failure); commands.len()];
        }
        if self.options.idempotency_key.is_some() && commands.iter().any(is_write) {
            return self.idempotent(commands).await;
        }
        if (!self.pool.router.is_cluster() || tried.is_some())
            && let Some(answers) = self.sequence(commands, None, tried.take()).await
        {
            return answers;
        }
        Box::pin(self.scatter(commands)).await
    }

    #[inline]
    fn span(&self, operation: &str) -> tracing::Span {
        // Named from our table, so that nothing a user wrote can get into it.
        tracing::debug_span!(
            "redis",
            db.system.name = "redis",
            db.operation.name = if operation.is_empty() { "other" } else { operation },
            pool = &*self.pool.env.observer.pool,
        )
    }

    #[inline]
    fn returned(&self, failure: Option<&Failure>) {
        let observer = &self.pool.env.observer;
        observer.returned(self.started, self.blocked);
        failure.inspect(|failure| observer.failed(failure));
    }

    fn closed(&self) -> Box<Failure> {
        let failure = self.fail(Cause::Closed);
        self.returned(Some(&failure));
        failure
    }

    fn fail(&self, fault: impl Into<Fault>) -> Box<Failure> {
        Box::new(Failure::new(fault, self.attempts, self.pool.router.home().name()))
    }

    /// A part of this call that runs beside the others.
    fn fork(&self) -> Self {
        Self { attempts: 0, trouble: None, ..*self }
    }
}

fn is_write(command: &Command<'_>) -> bool {
    command.class() != Class::Read
}

/// Whether the first attempt's reply needs no closer look.
#[inline]
fn is_final(command: &Command<'_>, way: &Way, frame: &[u8]) -> bool {
    match way {
        Way::Lone => Reply::is_exact(command, frame),
        _ => !frame.starts_with(b"-"),
    }
}

/// What a pipeline's failures add up to. It is `NotExecuted` only if none of its writes ran.
pub(crate) fn overall(commands: &[Command<'_>], answers: &[Answer]) -> Option<Failure> {
    let failures = answers.iter().filter_map(|answer| answer.as_ref().err());
    let worst = failures.min_by_key(|failure| !failure.unknown)?;
    let wrote =
        commands.iter().zip(answers).any(|(command, answer)| answer.is_ok() && is_write(command));
    Some(Failure { unknown: worst.unknown || wrote, ..(**worst).clone() })
}
