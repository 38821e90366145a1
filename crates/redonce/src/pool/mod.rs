//! A pool: its own nodes, permits, budget and counts.

mod env;
mod gate;
mod site;

use std::{
    io,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::{Duration, Instant},
};

pub(crate) use env::{Env, Thread, Upkeep};
pub(crate) use gate::{Gate, Permit};
use parking_lot::Mutex;
use redonce_core::budget::Budget;
pub(crate) use site::Site;

use crate::{
    Config, PoolSettings, clock,
    dedicated::Shelf,
    link::Link,
    net::Connector,
    observe::Observer,
    route::{Place, Router},
    scripts::Scripts,
};

const RETRIES_PER_SECOND: u32 = 10;

/// One server, as one pool uses it. Permits are per node, so that a frozen one can't hold them all.
pub(crate) struct Node {
    pub(crate) site: Arc<Site>,
    pub(crate) link: Arc<Link>,
    pub(crate) gate: Gate,
    /// A request takes one more permit for each this many bytes, so one gate bounds calls and bytes.
    pub(crate) bytes_per_permit: usize,
    pub(crate) shelf: Arc<Shelf>,
}

impl Node {
    pub(crate) fn new(env: &Arc<Env>, place: Place, replica: bool) -> Arc<Self> {
        let PoolSettings { max_in_flight, max_in_flight_bytes, .. } = env.settings;
        let site = Arc::new(Site::new(env.clone(), place, replica));
        Arc::new(Self {
            link: Link::new(site.clone()),
            gate: Gate::new(max_in_flight),
            bytes_per_permit: (max_in_flight_bytes / max_in_flight as usize).max(1),
            shelf: Shelf::new(site.clone()),
            site,
        })
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.link.close();
        self.shelf.close();
    }
}

pub(crate) struct Pool {
    pub(crate) env: Arc<Env>,
    pub(crate) router: Router,
    pub(crate) scripts: Arc<Scripts>,
    /// With the number of calls that it has been credited with.
    budget: Mutex<(Budget, u64)>,
    started: AtomicU64,
    ended: AtomicU64,
    closed: AtomicBool,
}

/// Counts a call as running until it is dropped.
pub(crate) struct Running<'a>(&'a Pool);

impl Drop for Running<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, SeqCst);
        self.0.env.observer.in_flight.decrement(1);
    }
}

impl Pool {
    pub(crate) fn new(
        config: Arc<Config>,
        settings: PoolSettings,
        connector: Connector,
        observer: Arc<Observer>,
        scripts: Arc<Scripts>,
    ) -> io::Result<Self> {
        let budget = Budget::new(settings.retry_budget, RETRIES_PER_SECOND);
        let env = Arc::new(Env::new(config, settings, connector, observer)?);
        Ok(Self {
            router: Router::new(&env),
            env,
            scripts,
            budget: Mutex::new((budget, 0)),
            started: 0.into(),
            ended: 0.into(),
            closed: false.into(),
        })
    }

    /// Admits a call, unless the pool is closed.
    #[inline]
    pub(crate) fn start_call(&self) -> Option<Running<'_>> {
        self.started.fetch_add(1, SeqCst);
        self.env.observer.in_flight.increment(1);
        Some(Running(self)).filter(|_| !self.closed.load(SeqCst))
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    pub(crate) fn calls_running(&self) -> u64 {
        let ended = self.ended.load(SeqCst);
        self.started.load(SeqCst) - ended
    }

    /// Pays for a retry. Calls are credited only now, to keep the lock off their path.
    pub(crate) fn pay_for_retry(&self) -> bool {
        let (budget, credited) = &mut *self.budget.lock();
        let started = self.started.load(Relaxed);
        budget.deposit(started - std::mem::replace(credited, started));
        budget.withdraw(clock::now())
    }

    /// Refuses new calls from now on.
    pub(crate) fn close(&self) {
        self.closed.store(true, SeqCst);
    }

    /// Lets running calls end, then closes the connections. Says whether all of that was done by `end`.
    pub(crate) async fn drain(&self, end: Instant) -> bool {
        async fn until(holds: impl Fn() -> bool) {
            while !holds() {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        }
        let gracefully = async {
            until(|| self.calls_running() == 0).await;
            let nodes = self.router.nodes();
            nodes.iter().for_each(|node| node.link.close());
            until(|| nodes.iter().all(|node| node.link.is_stopped())).await;
        };
        let in_time = clock::until(end, gracefully).await.is_some();
        self.env.stop.cancel();
        for node in self.router.nodes() {
            node.link.abort();
            node.shelf.close();
        }
        in_time
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.env.stop.cancel();
    }
}
