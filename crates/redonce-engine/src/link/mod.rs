//! A node's shared connection: it moves bytes and time between sockets and a [`Session`].
//!
//! A caller submits an attempt to the session and sleeps. One task, the driver, owns the sockets
//! and the only timer. A dedicated connection has a [`BoundLink`] instead.

mod bound;
mod dialler;
mod driver;
mod losses;
mod recall;
mod settle;
mod socket;

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Instant,
};

pub(crate) use bound::BoundLink;
use bytes::Bytes;
use futures_util::future::BoxFuture;
pub(crate) use losses::Losses;
use parking_lot::Mutex;
pub(crate) use recall::Recall;
use redonce_core::{
    ledger::{Proof, Refusal},
    session::{self, Kind, LostBatch, Payload, SessionEvent, Terms, Ticket},
    unanswered::{Fate, Price},
};
pub(crate) use settle::LedgerRoute;

use crate::{
    clock,
    env::Env,
    error::{Cause, Reason, Unanswered},
    net::Conn,
};

type Session = session::Session<Waker, Reason>;

/// What a link is handed: a way to dial, and a place to report to.
pub(crate) trait Host: Send + Sync {
    fn env(&self) -> &Env;

    /// A new connection, within the connect timeout.
    fn connect(self: Arc<Self>) -> BoxFuture<'static, Result<Conn, Reason>>;

    /// Whether to dial though nothing is queued.
    fn awaits_connection(&self) -> bool {
        false
    }

    /// A key of ours on this server that was never used, in `slot` or in any, unless it is to have
    /// no ledger.
    fn new_key(&self, slot: Option<u16>) -> Result<Vec<u8>, Refusal>;

    /// The way to a ledger of `origin`'s.
    fn ledger_route(self: Arc<Self>, origin: &Arc<Link>, _ledger: &[u8]) -> Box<dyn LedgerRoute> {
        Box::new(origin.clone())
    }

    /// Whether the server sends unasked, so that input on an idle connection is no sign of its end.
    fn gets_pushes(&self) -> bool {
        false
    }

    /// Some bytes have come from the server.
    fn heard(&self) {}

    fn served(&self) {}

    fn reconnected(&self) {}

    fn report(&self, event: SessionEvent<Reason>);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Life {
    Open,
    /// Finish what was started, delete the ledger, and stop.
    Closing,
    /// Stop now.
    Aborted,
}

struct State {
    session: Session,
    life: Life,
    /// Whether a driver task exists. It starts with the first attempt, on that caller's runtime.
    driven: bool,
    /// Set while the driver sleeps.
    driver: Option<Waker>,
    /// Left for the driver to pass on, since only it knows what has been written.
    superseded: bool,
    /// When the driver's latest turn began.
    turn: Instant,
}

pub(crate) struct Link {
    host: Arc<dyn Host>,
    state: Mutex<State>,
}

impl Link {
    pub(crate) fn new(host: Arc<dyn Host>, settings: session::Settings) -> Arc<Self> {
        let state = State {
            session: Session::new(settings),
            life: Life::Open,
            driven: false,
            driver: None,
            superseded: false,
            turn: clock::now(),
        };
        Arc::new(Self { host, state: Mutex::new(state) })
    }

    /// Queues an attempt for the task of `waker`, with the payload that `encode` fills. That task
    /// must await it at once.
    pub(crate) fn submit(
        self: &Arc<Self>,
        terms: Terms,
        waker: Waker,
        encode: impl FnOnce(&mut Payload),
    ) -> Result<Attempt<'_>, Unanswered> {
        self.submit_behind(None, terms, waker, encode)
    }

    /// The same, but with a `gate` it is sent only once that is [opened](Self::open), and may be
    /// awaited later.
    #[inline(always)]
    pub(crate) fn submit_behind(
        self: &Arc<Self>,
        gate: Option<u64>,
        terms: Terms,
        waker: Waker,
        encode: impl FnOnce(&mut Payload),
    ) -> Result<Attempt<'_>, Unanswered> {
        let mut state = self.state.lock();
        if state.life == Life::Aborted {
            return Err(Fate::NotRun(Cause::Closed.into(), Price::Never).into());
        }
        let ticket = state.session.submit(terms, waker, encode);
        if let Some(gate) = gate {
            state.session.put_behind(gate, ticket);
        }
        self.drive(state);
        Ok(Attempt { link: self, ticket: Some(ticket), polled: gate.is_some() })
    }

    pub(crate) fn open(&self, gate: u64) {
        self.signal(|state| state.session.open(gate));
    }

    pub(crate) fn has_attempt_of(&self, task: u64) -> bool {
        self.state.lock().session.has_attempt_of(task)
    }

    /// Queues a batch that was lost on another connection, which it settles.
    pub(crate) fn adopt(
        self: &Arc<Self>,
        lost: LostBatch<Reason>,
        terms: Terms,
        waker: Waker,
    ) -> Result<Attempt<'_>, Fate<Reason>> {
        let mut state = self.state.lock();
        if state.life == Life::Aborted {
            return Err(Fate::Unknown(lost.reason));
        }
        let ticket = Some(state.session.adopt(lost, terms, waker));
        self.drive(state);
        Ok(Attempt { link: self, ticket, polled: false })
    }

    /// One request of redonce's own, past the permits and the breaker.
    pub(crate) async fn ask(
        self: &Arc<Self>,
        kind: Kind,
        asking: bool,
        request: &[u8],
    ) -> Result<Bytes, Unanswered> {
        let settings = &self.host.env().settings;
        let timeout = settings.command_timeout;
        let deadline = clock::now() + settings.connect_timeout + 2 * timeout;
        let (command, routed, flushes, weight, retries) = ("(redonce's own)", true, false, 1, 1);
        let terms =
            Terms { kind, command, asking, routed, flushes, weight, retries, timeout, deadline };
        let encode = |payload: &mut Payload| {
            payload.bytes.extend_from_slice(request);
            payload.replies = 1;
        };
        self.submit(terms, own_waker().await, encode)?.await.0
    }

    /// Has it dial if its host awaits a connection.
    pub(crate) fn rouse(self: &Arc<Self>) {
        let state = self.state.lock();
        if state.life == Life::Open {
            self.drive(state);
        }
    }

    /// Drops the connection as after a failover.
    pub(crate) fn supersede(&self) {
        self.signal(|state| state.superseded = true);
    }

    /// Stops once nothing is in flight or in doubt.
    pub(crate) fn close(&self) {
        self.signal(|state| {
            state.life = state.life.max(Life::Closing);
            state.session.close();
        });
    }

    /// Stops now, and fails what is left.
    pub(crate) fn abort(&self) {
        self.signal(|state| state.life = Life::Aborted);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        !self.state.lock().driven
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.state.lock().session.is_connected()
    }

    pub(crate) fn proofs(&self) -> Vec<Proof> {
        self.state.lock().session.proofs(clock::now())
    }

    /// Wakes the driver, or starts one.
    #[inline(always)]
    fn drive(self: &Arc<Self>, mut state: parking_lot::MutexGuard<'_, State>) {
        let (driver, driven) = (state.driver.take(), std::mem::replace(&mut state.driven, true));
        drop(state);
        if let Some(driver) = driver {
            driver.wake();
        }
        if !driven {
            driver::start(self);
        }
    }

    fn signal<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let (result, driver) = (change(&mut state), state.driver.take());
        drop(state);
        if let Some(driver) = driver {
            driver.wake();
        }
        result
    }
}

/// The waker of the task that awaits this.
pub(crate) fn own_waker() -> impl Future<Output = Waker> {
    poll_fn(|cx| Poll::Ready(cx.waker().clone()))
}

/// How an attempt ends, and when, which spares its caller a look at the clock. Dropping it cancels
/// the attempt.
pub(crate) struct Attempt<'a> {
    link: &'a Link,
    ticket: Option<Ticket>,
    polled: bool,
}

impl Future for Attempt<'_> {
    type Output = (Result<Bytes, Unanswered>, Instant);

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // The session has this task's waker already, so the first poll needs no lock.
        let (true, Some(ticket)) = (std::mem::replace(&mut self.polled, true), self.ticket) else {
            return Poll::Pending;
        };
        let mut state = self.link.state.lock();
        let Some(ending) = state.session.collect(ticket, cx.waker()) else { return Poll::Pending };
        self.ticket = None;
        Poll::Ready((ending, state.turn))
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.link.state.lock().session.cancel(ticket);
        }
    }
}
