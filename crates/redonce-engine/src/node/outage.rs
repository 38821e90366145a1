//! A node's outages, and the lines of calls that wait for their end.
//!
//! The first call of a line probes the server for all. The others send nothing.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use redonce_core::judge::outage::{Clock, Scope};
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::{
    clock,
    env::Env,
    error::{Cause, Reason},
    observe::Held,
};

/// What an attempt has shown of its server.
#[derive(Clone)]
pub(crate) struct OutageSign {
    pub(crate) scope: Scope,
    pub(crate) reason: Reason,
    /// Whether the server could not be asked. Otherwise it has said that it can't serve.
    pub(crate) unreachable: bool,
}

/// One for each scope. Each lasts until the node has served a call of that scope, or is replaced.
pub(crate) struct Outages {
    /// Whether there is one, so that a healthy call takes no lock.
    any: AtomicBool,
    current: Mutex<[Option<Arc<Outage>>; 2]>,
    /// The places to wait in, which its outages share.
    places: Arc<Semaphore>,
}

pub(crate) struct Outage {
    pub(crate) patience_ends: Instant,
    clock: Mutex<Clock>,
    latest: Mutex<OutageSign>,
    /// Held by the first call. tokio's mutex is fair, so the others follow in their order.
    line: Arc<tokio::sync::Mutex<()>>,
    over: CancellationToken,
}

/// The first place in an outage's line.
pub(crate) struct ProbeTurn {
    pub(crate) outage: Arc<Outage>,
    _first: OwnedMutexGuard<()>,
    /// One of its node's `max_waiting` places.
    _place: OwnedSemaphorePermit,
    _counted: Held,
}

impl Outages {
    pub(super) fn new(max_waiting: usize) -> Self {
        Self {
            any: false.into(),
            current: Mutex::default(),
            places: Arc::new(Semaphore::new(max_waiting.min(Semaphore::MAX_PERMITS))),
        }
    }

    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.any.load(Relaxed)
    }

    pub(crate) fn of(&self, scope: Scope) -> Option<Arc<Outage>> {
        self.current.lock()[scope as usize].clone()
    }

    /// The outage that a call is to wait for now.
    pub(crate) fn holding(&self, writes: bool, now: Instant) -> Option<Arc<Outage>> {
        let holds = |scope| self.of(scope).filter(|outage| now < outage.patience_ends);
        holds(Scope::Writes).filter(|_| writes).or_else(|| holds(Scope::All))
    }

    /// The outage that `sign` belongs to. If that is a new one, it began at `since`.
    pub(crate) fn note(
        &self,
        sign: &OutageSign,
        since: Instant,
        patience: Duration,
    ) -> Arc<Outage> {
        let mut current = self.current.lock();
        self.any.store(true, Relaxed);
        let outage = current[sign.scope as usize].get_or_insert_with(|| {
            let clock = Clock::new(since, patience, clock::now());
            Arc::new(Outage {
                patience_ends: clock.patience_ends(),
                clock: clock.into(),
                latest: sign.clone().into(),
                line: Arc::default(),
                over: CancellationToken::new(),
            })
        });
        // An open breaker only repeats what an earlier attempt has found.
        if sign.reason.cause != Cause::BreakerOpen {
            *outage.latest.lock() = sign.clone();
        }
        outage.clone()
    }

    pub(crate) fn end(&self, scope: Scope) {
        let mut current = self.current.lock();
        if let Some(outage) = current[scope as usize].take() {
            outage.over.cancel();
        }
        self.any.store(current.iter().any(Option::is_some), Relaxed);
    }

    /// Waits until those who came before have gone on, unless there is no place to wait in.
    pub(crate) async fn line_up(&self, outage: &Arc<Outage>, env: &Env) -> Option<ProbeTurn> {
        let _place = self.places.clone().try_acquire_owned().ok()?;
        let _counted = env.observer.waiting.hold();
        let _first = outage.line.clone().lock_owned().await;
        Some(ProbeTurn { outage: outage.clone(), _first, _place, _counted })
    }
}

impl Outage {
    pub(crate) fn latest(&self) -> OutageSign {
        self.latest.lock().clone()
    }

    pub(crate) fn is_over(&self) -> bool {
        self.over.is_cancelled()
    }

    pub(crate) fn probe_failed(&self) {
        self.clock.lock().handle_failed_probe(clock::now());
    }

    /// When to ask again, unless a probe is due.
    pub(crate) fn poll_probe(&self, needs_rest: bool, gives_up: Instant) -> Option<Instant> {
        self.clock.lock().poll_probe(needs_rest, gives_up, clock::now())
    }

    /// Waits until `time`, or until the outage is over.
    pub(crate) async fn pause(&self, time: Instant) {
        clock::until(time, self.over.cancelled()).await;
    }
}
