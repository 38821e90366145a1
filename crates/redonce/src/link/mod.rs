//! A node's shared connection: many callers' attempts, pipelined, with writes in batches.
//!
//! A caller encodes its request into a slot of the [`Table`] and sleeps. One task, the driver,
//! owns the socket, the ledger and the only timer.

mod dialler;
mod driver;
mod gather;
mod miss;
mod pace;
mod receive;
mod send;
mod settle;
mod table;
mod wire;

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Instant,
};

pub(crate) use miss::{Miss, Price};
use parking_lot::Mutex;
pub(crate) use table::{Ending, Job, Kind, Payload};
use table::{Table, Ticket};

use crate::{Cause, pool::Site};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Life {
    #[default]
    Open,
    /// Finish what was started, delete the ledger, and stop.
    Closing,
    /// Stop now.
    Aborted,
}

#[derive(Default)]
struct State {
    table: Table,
    life: Life,
    /// Whether a driver task exists. It starts with the first attempt, on that caller's runtime.
    driven: bool,
    /// Set while the driver sleeps.
    driver: Option<Waker>,
    /// Set when the node's role has moved elsewhere.
    superseded: bool,
    settlers: usize,
    /// When the driver's latest turn began.
    turn: Option<Instant>,
}

pub(crate) struct Link {
    pub(crate) site: Arc<Site>,
    state: Mutex<State>,
}

impl Link {
    pub(crate) fn new(site: Arc<Site>) -> Arc<Self> {
        Arc::new(Self { site, state: Mutex::default() })
    }

    #[cold]
    fn start_driver(self: &Arc<Self>) {
        self.site.env.spawn(driver::Driver::new(self.clone()));
    }

    /// Drops the connection as after a failover: what is in doubt is settled, and what is queued
    /// is routed again.
    pub(crate) fn supersede(&self) {
        self.signal(|state| state.superseded = true);
    }

    /// Stops once nothing is in flight or in doubt.
    pub(crate) fn close(&self) {
        self.signal(|state| state.life = state.life.max(Life::Closing));
    }

    /// Stops now, and fails what is left.
    pub(crate) fn abort(&self) {
        self.signal(|state| state.life = Life::Aborted);
    }

    pub(crate) fn is_stopped(&self) -> bool {
        !self.state.lock().driven
    }

    fn signal(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let driver = state.driver.take();
        drop(state);
        driver.into_iter().for_each(Waker::wake);
    }
}

/// The waker of the task that awaits this.
#[inline]
pub(crate) fn own_waker() -> impl Future<Output = Waker> {
    poll_fn(|cx| Poll::Ready(cx.waker().clone()))
}

/// The reply to an attempt; several come back to back. Submit it, then await it at once, in the
/// same task. It frees its slot when dropped, so a cancelled attempt is never sent afterwards.
pub(crate) struct Attempt<'a> {
    link: &'a Arc<Link>,
    ticket: Option<Ticket>,
    polled: bool,
    /// When the driver handed the reply over, which spares the caller a look at the clock.
    pub(crate) answered_at: Option<Instant>,
}

impl<'a> Attempt<'a> {
    #[inline]
    pub(crate) fn new(link: &'a Arc<Link>) -> Self {
        Self { link, ticket: None, polled: false, answered_at: None }
    }

    /// Queues it for the task of `waker`, with the payload that `encode` fills.
    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        job: Job,
        waker: Waker,
        encode: impl FnOnce(&mut Payload),
    ) -> Result<(), Miss> {
        let mut state = self.link.state.lock();
        if state.life == Life::Aborted {
            return Err(Miss::ended(Cause::Closed, None));
        }
        self.ticket = Some(state.table.insert(job, waker, encode));
        let (driver, driven) = (state.driver.take(), std::mem::replace(&mut state.driven, true));
        drop(state);
        driver.into_iter().for_each(Waker::wake);
        if !driven {
            self.link.start_driver();
        }
        Ok(())
    }
}

impl Future for Attempt<'_> {
    type Output = Ending;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // The slot has this task's waker already, so the first poll needs no lock.
        let (true, Some(ticket)) = (std::mem::replace(&mut self.polled, true), self.ticket) else {
            return Poll::Pending;
        };
        let mut state = self.link.state.lock();
        let Some(result) = state.table.collect(ticket, cx.waker()) else { return Poll::Pending };
        (self.ticket, self.answered_at) = (None, state.turn);
        Poll::Ready(result)
    }
}

impl Drop for Attempt<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.link.state.lock().table.release(ticket);
        }
    }
}
