//! A node's connections for the native guard.
//!
//! Such a connection has one transaction in flight, and can carry nothing else. So there are a few,
//! and each dials only once those before it are busy.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::future::BoxFuture;
use redonce_core::{
    ledger::Refusal,
    session::{self, Event},
};

use super::{Means, Site};
use crate::{
    env::Env,
    error::Reason,
    link::{Host, Link, Trail},
    net::Conn,
};

/// Enough for the client to fill one while the server runs another.
const LANES: usize = 3;
/// Where a transaction stays in one slot, most have one write and cost two round trips.
const LANES_FOR_SLOTS: usize = 8;

pub(crate) struct Lanes([Lane; LANES_FOR_SLOTS]);

struct Lane {
    link: Arc<Link>,
    attempts: AtomicUsize,
}

/// Counts an attempt on its lane until it is dropped.
pub(crate) struct Traveller<'a>(&'a Lane);

impl<'a> Traveller<'a> {
    pub(crate) fn link(&self) -> &'a Arc<Link> {
        &self.0.link
    }
}

impl Drop for Traveller<'_> {
    fn drop(&mut self) {
        self.0.attempts.fetch_sub(1, Relaxed);
    }
}

impl Lanes {
    pub(super) fn new(site: &Arc<Site>, main: &Arc<Link>, settings: &session::Settings) -> Self {
        Self(std::array::from_fn(|at| {
            let host = LaneHost { site: site.clone(), main: main.clone(), is_first: at == 0 };
            Lane { link: Link::new(Arc::new(host), settings.clone()), attempts: 0.into() }
        }))
    }

    /// The first of those with the fewest attempts.
    pub(crate) fn enter(&self, by_slot: bool) -> Traveller<'_> {
        let lanes = &self.0[..if by_slot { LANES_FOR_SLOTS } else { LANES }];
        let lane =
            lanes.iter().min_by_key(|lane| lane.attempts.load(Relaxed)).unwrap_or(&self.0[0]);
        lane.attempts.fetch_add(1, Relaxed);
        Traveller(lane)
    }

    pub(super) fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.0.iter().map(|lane| &lane.link)
    }
}

struct LaneHost {
    site: Arc<Site>,
    /// It settles for them, since they would only queue the request.
    main: Arc<Link>,
    /// One blip in the network cuts them all, so only the first speaks to the breaker.
    is_first: bool,
}

impl Host for LaneHost {
    fn env(&self) -> &Env {
        &self.site.env
    }

    fn connect(self: Arc<Self>) -> BoxFuture<'static, Result<Conn, Reason>> {
        self.site.clone().connect()
    }

    fn new_key(&self, slot: Option<u16>) -> Result<Vec<u8>, Refusal> {
        // A function that only reads works there, and must not wait for a primary.
        match self.site.reads_only.load(Relaxed) {
            true => Err(Refusal::plain("the server is a replica")),
            false => self.site.new_key(slot),
        }
    }

    fn trail(self: Arc<Self>, _: &Arc<Link>, ledger: &[u8]) -> Box<dyn Trail> {
        self.site.clone().trail(&self.main, ledger)
    }

    fn served(&self) {
        self.site.served();
    }

    fn report(&self, event: Event<Reason>) {
        match event {
            Event::NoLedger(refusal) => self.site.suspend(Means::Native, &refusal),
            Event::NoWitness(refusal) => self.site.suspend(Means::Witness, &refusal),
            Event::KeepsSlotsApart => self.site.keeps_slots_apart.store(true, Relaxed),
            Event::Lost(reason) if !self.is_first => self.site.lost(&reason),
            Event::Unreachable { reason, failed_attempts } => {
                self.site.unreachable(&reason, failed_attempts && self.is_first);
                // While the breaker is open only that one dials.
                self.main.rouse();
            }
            event => self.site.report(event),
        }
    }
}
