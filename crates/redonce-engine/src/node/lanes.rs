//! A node's connections for the native guard.
//!
//! Such a connection has one transaction in flight, and can carry nothing else. So there are a few,
//! and each dials only once those before it are busy.
//!
//! A task's calls keep their order, as on a single connection. Its further transactions take the lane
//! that it is on, and its calls on the main link stand behind a *gate* until that lane has answered.

use std::{
    collections::hash_map::Entry,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use foldhash::HashMap;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use redonce_core::{
    ledger::Refusal,
    session::{self, SessionEvent},
};

use super::{Means, Server};
use crate::{
    clock,
    env::Env,
    error::Reason,
    link::{Host, LedgerRoute, Link},
    net::Conn,
};

/// Enough for the client to fill one while the server runs another.
const LANES: usize = 3;
/// Where a transaction stays in one slot, most have one write and cost two round trips.
const LANES_FOR_SLOTS: usize = 8;

/// How long no further lane is opened after a dial has failed.
const RESPITE: Duration = Duration::from_secs(1);
/// So many failed dials in a row are no accident of the network.
const PERSISTENT: u32 = 3;

pub(crate) struct Lanes {
    all: [Lane; LANES_FOR_SLOTS],
    failures: Arc<Failures>,
    tasks: Mutex<Tasks>,
    /// Whether there are any, so that a small call takes no lock.
    has_tasks: AtomicBool,
}

/// The tasks that have attempts on a lane.
#[derive(Default)]
struct Tasks {
    by_number: HashMap<u64, TaskOnLane>,
    last_gate: u64,
}

struct TaskOnLane {
    lane: usize,
    gate: u64,
    uses: usize,
}

/// The dials that have failed since one succeeded.
#[derive(Default)]
struct Failures {
    count: AtomicU32,
    latest: Mutex<Option<Instant>>,
}

impl Failures {
    fn note(&self, failed: bool) {
        if failed {
            *self.latest.lock() = Some(clock::now());
            self.count.fetch_add(1, Relaxed);
        } else {
            self.count.store(0, Relaxed);
        }
    }

    fn are_recent(&self) -> bool {
        self.count.load(Relaxed) > 0
            && self.latest.lock().is_some_and(|at| clock::now() < at + RESPITE)
    }
}

struct Lane {
    link: Arc<Link>,
    attempts: AtomicUsize,
}

/// Counts an attempt on its lane until it is dropped.
pub(crate) struct LaneUse<'a> {
    lanes: &'a Lanes,
    lane: &'a Lane,
    task: u64,
    /// What its task's calls on the main link stand behind.
    pub(crate) gate: u64,
}

impl<'a> LaneUse<'a> {
    pub(crate) fn link(&self) -> &'a Arc<Link> {
        &self.lane.link
    }

    /// The lane has answered all that its task had sent, so no later call need stand behind the gate.
    pub(crate) fn caught_up(&self) {
        self.forget_task_if(|_| true);
    }

    fn forget_task_if(&self, is_done: impl FnOnce(&mut TaskOnLane) -> bool) {
        let tasks = &mut self.lanes.tasks.lock().by_number;
        if let Entry::Occupied(mut entry) = tasks.entry(self.task)
            && entry.get().gate == self.gate
            && is_done(entry.get_mut())
        {
            entry.remove();
            self.lanes.has_tasks.store(!tasks.is_empty(), Relaxed);
        }
    }
}

impl Drop for LaneUse<'_> {
    fn drop(&mut self) {
        self.lane.attempts.fetch_sub(1, Relaxed);
        self.forget_task_if(|task| {
            task.uses -= 1;
            task.uses == 0
        });
    }
}

impl Lanes {
    pub(super) fn new(
        server: &Arc<Server>,
        main: &Arc<Link>,
        settings: &session::Settings,
    ) -> Self {
        let failures = Arc::<Failures>::default();
        let all = std::array::from_fn(|at| {
            let (server, main, failures) = (server.clone(), main.clone(), failures.clone());
            let host = LaneHost { server, main, failures, is_first: at == 0 };
            Lane { link: Link::new(Arc::new(host), settings.clone()), attempts: 0.into() }
        });
        Self { all, failures, tasks: Mutex::default(), has_tasks: false.into() }
    }

    /// Whether none is connected, and the server keeps refusing new ones.
    pub(crate) fn are_unreachable(&self) -> bool {
        self.failures.count.load(Relaxed) >= PERSISTENT && !self.links().any(|it| it.is_connected())
    }

    /// The lane that `task` is on, or else the first of those with the fewest attempts. After a failed
    /// dial, the connected come first. Where each slot costs a round trip, one lane would be too slow.
    pub(crate) fn enter(&self, by_slot: bool, task: u64) -> LaneUse<'_> {
        let is_wary = self.failures.are_recent();
        let cost = |&at: &usize| {
            let lane = &self.all[at];
            (is_wary && !lane.link.is_connected(), lane.attempts.load(Relaxed))
        };
        let best = (0..if by_slot { LANES_FOR_SLOTS } else { LANES }).min_by_key(cost).unwrap_or(0);
        let Tasks { by_number, last_gate } = &mut *self.tasks.lock();
        let on = by_number.entry(task).or_insert_with(|| {
            *last_gate += 1;
            TaskOnLane { lane: best, gate: *last_gate, uses: 0 }
        });
        self.has_tasks.store(true, Relaxed);
        let is_unreachable = is_wary && !self.all[on.lane].link.is_connected();
        self.take(if by_slot || is_unreachable { best } else { on.lane }, task, on)
    }

    /// The lane that `task` is on, if any.
    #[inline]
    pub(crate) fn follow(&self, task: u64) -> Option<LaneUse<'_>> {
        if !self.has_tasks.load(Relaxed) {
            return None;
        }
        self.tasks.lock().by_number.get_mut(&task).map(|on| self.take(on.lane, task, on))
    }

    pub(super) fn carry(&self, task: u64) -> bool {
        self.tasks.lock().by_number.contains_key(&task)
    }

    fn take(&self, lane: usize, task: u64, on: &mut TaskOnLane) -> LaneUse<'_> {
        let lane = &self.all[lane];
        lane.attempts.fetch_add(1, Relaxed);
        on.uses += 1;
        LaneUse { lanes: self, lane, task, gate: on.gate }
    }

    pub(super) fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.all.iter().map(|lane| &lane.link)
    }
}

struct LaneHost {
    server: Arc<Server>,
    /// The main link settles the lanes' ledgers, since a lane would only queue that request.
    main: Arc<Link>,
    failures: Arc<Failures>,
    /// One blip in the network cuts them all, so only the first speaks to the breaker.
    is_first: bool,
}

impl Host for LaneHost {
    fn env(&self) -> &Env {
        &self.server.env
    }

    fn connect(self: Arc<Self>) -> BoxFuture<'static, Result<Conn, Reason>> {
        Box::pin(async move {
            let dialled = self.server.dial().await;
            self.failures.note(dialled.is_err());
            dialled
        })
    }

    fn new_key(&self, slot: Option<u16>) -> Result<Vec<u8>, Refusal> {
        // A function that only reads works there, and must not wait for a primary.
        if self.server.role.is_replica() {
            Err(Refusal::plain("the server is a replica"))
        } else {
            self.server.new_key(slot)
        }
    }

    fn ledger_route(self: Arc<Self>, _: &Arc<Link>, ledger: &[u8]) -> Box<dyn LedgerRoute> {
        self.server.clone().ledger_route(&self.main, ledger)
    }

    fn served(&self) {
        self.server.served();
    }

    fn report(&self, event: SessionEvent<Reason>) {
        match event {
            SessionEvent::NoLedger(refusal) => self.server.suspend(Means::Native, &refusal),
            SessionEvent::NoWitness(refusal) => self.server.suspend(Means::Witness, &refusal),
            SessionEvent::KeepsSlotsApart => self.server.transactions.require_one_slot(),
            SessionEvent::Lost(reason) if !self.is_first => self.server.lost(&reason),
            SessionEvent::Unreachable { reason, failed_attempts } => {
                let counts = self.is_first && !self.main.is_connected();
                self.server.unreachable(&reason, failed_attempts && counts);
                // While the breaker is open only that one dials.
                self.main.rouse();
            }
            event => self.server.report(event),
        }
    }
}
