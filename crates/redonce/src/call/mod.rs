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
use futures_util::future::BoxFuture;
pub(crate) use plan::check;
use recover::Trouble;
use redonce_core::{
    command::{Class, Command, Spec},
    ledger::Reply,
    resp::Frames,
};
use tracing::Instrument;

use crate::{
    Cause, PoolSettings, clock,
    error::{Failure, Fault},
    link::own_waker,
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

    /// Runs one command. It is made again if it needs more than a plain first attempt, so that this
    /// future, which is copied into a box for every call, holds next to nothing.
    #[inline]
    pub(crate) async fn command<'c>(&mut self, command: impl Fn() -> Command<'c>) -> Answer {
        let Some(_running) = self.pool.start_call() else { return Err(self.closed()) };
        let mut tried = None;
        'direct: {
            if tracing::span_enabled!(tracing::Level::DEBUG) {
                break 'direct;
            }
            let (node, way, spec, mut admitted);
            {
                let (waker, command) = (own_waker().await, command());
                let Some(direct) = self.direct(&command) else { break 'direct };
                ((node, way), spec) = (direct, command.spec());
                let commands = std::slice::from_ref(&command);
                let permit = attempt::permits(&node, commands)
                    .and_then(|permits| node.gate.try_enter(permits));
                admitted = match permit.map(|permit| self.admit(&node, permit, self.started)) {
                    Some(Ok(admitted)) => admitted,
                    _ => break 'direct,
                };
                if self.launch(&mut admitted, &node, Request::new(commands, &way), waker).is_err() {
                    break 'direct;
                }
            }
            self.attempts = 1;
            match (&mut admitted).await {
                Ok(frame) if is_final(spec, &way, &frame) => {
                    self.pool.env.observer.returned(self.started, admitted.answered_at(), false);
                    return Ok(frame);
                }
                result => {
                    tried = Some(Box::new((Arc::clone(&node), way, result.map_err(|miss| *miss))))
                }
            }
        }
        self.command_in_full(command(), tried).await
    }

    #[cold]
    fn command_in_full<'f>(
        &'f mut self,
        command: Command<'f>,
        tried: Option<Box<sequence::Tried>>,
    ) -> BoxFuture<'f, Answer> {
        Box::pin(async move {
            let span = self.span(command.spec().name);
            let answer = self.general(&[command], tried).instrument(span).await.pop();
            let answer = answer.unwrap_or_else(|| Err(self.fail(Cause::Closed)));
            self.returned(answer.as_ref().err().map(|failure| &**failure));
            answer
        })
    }

    /// Runs commands in order, each on its own.
    pub(crate) async fn pipeline(mut self, commands: &[Command<'_>]) -> Vec<Answer> {
        let Some(_running) = self.pool.start_call() else {
            return vec![Err(self.closed()); commands.len()];
        };
        let span = self.span("pipeline");
        let answers = self.several(commands).instrument(span).await;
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
        let result = self.multi(commands).instrument(span).await;
        self.returned(result.as_ref().err().map(|failure| &**failure));
        result
    }

    /// Plain reads for one server need no planning either.
    async fn several(&mut self, commands: &[Command<'_>]) -> Vec<Answer> {
        let (router, mut tried) = (&self.pool.router, None);
        let is_plain_read = |command| matches!(self.direct(command), Some((_, Way::Read)));
        if let Some(node) = router.primary_now(None).filter(|_| {
            !router.is_cluster() && !commands.is_empty() && commands.iter().all(is_plain_read)
        }) {
            self.attempts = 1;
            let result = self.attempt(&node, Request::new(commands, &Way::Read)).await;
            if let Ok(frames) = &result {
                let mut answers = Vec::with_capacity(commands.len());
                answers.extend(
                    Frames(frames.clone()).take_while(|frame| !frame.starts_with(b"-")).map(Ok),
                );
                if answers.len() == commands.len() {
                    return answers;
                }
            }
            tried = Some(Box::new((node.into_owned(), Way::Read, result)));
        }
        Box::pin(self.general(commands, tried)).await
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
        observer.returned(self.started, clock::now(), self.blocked);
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
fn is_final(spec: &Spec, way: &Way, frame: &[u8]) -> bool {
    match way {
        Way::Lone => Reply::is_exact(spec, frame),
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
