//! A node's shared connection: many callers' attempts, pipelined, with writes in batches.
//!
//! A caller encodes its request into a slot of the [`Table`] and sleeps. One task, the driver,
//! owns the socket, the ledger and the only timer.

mod dialler;
mod driver;
mod miss;
mod receive;
mod send;
mod settle;
mod table;
mod wire;

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
};

use bytes::Bytes;
pub(crate) use miss::{Miss, Price};
use parking_lot::Mutex;
pub(crate) use table::{Job, Kind};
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
}

pub(crate) struct Link {
    pub(crate) site: Arc<Site>,
    state: Mutex<State>,
}

impl Link {
    pub(crate) fn new(site: Arc<Site>) -> Arc<Self> {
        Arc::new(Self { site, state: Mutex::default() })
    }

    /// Makes one attempt. `encode` appends the request, and returns how many replies it gets or,
    /// for part of a batch, how many elements it adds. Several replies come back to back.
    #[inline]
    pub(crate) fn attempt(
        self: &Arc<Self>,
        job: Job,
        encode: impl FnOnce(&mut Vec<u8>) -> usize,
    ) -> impl Future<Output = Result<Bytes, Miss>> {
        let mut unsent = Some((job, encode));
        let mut claim = Claim { link: self, ticket: None };
        poll_fn(move |cx| {
            let claim = &mut claim;
            let mut state = claim.link.state.lock();
            if let Some((job, encode)) = unsent.take() {
                if state.life == Life::Aborted {
                    return Poll::Ready(Err(Miss::ended(Cause::Closed, None)));
                }
                claim.ticket = Some(state.table.insert(job, cx.waker(), encode));
                let (driver, driven) =
                    (state.driver.take(), std::mem::replace(&mut state.driven, true));
                drop(state);
                driver.into_iter().for_each(Waker::wake);
                if !driven {
                    claim.link.site.env.spawn(driver::Driver::new(claim.link.clone()));
                }
                return Poll::Pending;
            }
            let result = claim.ticket.and_then(|ticket| state.table.collect(ticket, cx.waker()));
            claim.ticket.take_if(|_| result.is_some());
            result.map_or(Poll::Pending, Poll::Ready)
        })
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

/// Frees its slot when dropped, so a cancelled attempt is never sent afterwards.
struct Claim<'a> {
    link: &'a Arc<Link>,
    ticket: Option<Ticket>,
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.link.state.lock().table.release(ticket);
        }
    }
}
