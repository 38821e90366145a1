//! What a pool knows about one server: where it is, and how it is doing.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use redonce_core::ledger::Refusal;

use super::Env;
use crate::{Breaker, Cause, clock, error::Fault, link::Price, net::Conn, route::Place};

/// How long writes go bare after the server has refused the ledger, before it is asked again.
const SUSPENSION: Duration = Duration::from_secs(30);

pub(crate) struct Site {
    pub(crate) env: Arc<Env>,
    pub(crate) place: Place,
    pub(crate) replica: bool,
    pub(crate) breaker: Breaker,
    /// Whether the server has said that it is part of a cluster.
    pub(crate) clustered: AtomicBool,
    /// Whether its Lua can't ask the ACL, so that a transaction needs a rehearsal.
    pub(crate) rehearses: AtomicBool,
    /// Rises when the primary changes. Connections from before are not lent again.
    pub(crate) generation: AtomicU64,
    /// Connections lost since a call was last answered.
    losses: AtomicU32,
    /// Whether the last dial failed.
    down: AtomicBool,
    suspended: AtomicBool,
    suspended_until: Mutex<Option<Instant>>,
}

impl Site {
    pub(super) fn new(env: Arc<Env>, place: Place, replica: bool) -> Self {
        let on_change = env.observer.watch_breaker(place.label());
        Self {
            breaker: Breaker::observed(env.settings.breaker(), on_change),
            env,
            place,
            replica,
            clustered: false.into(),
            rehearses: false.into(),
            generation: 0.into(),
            losses: 0.into(),
            down: false.into(),
            suspended: false.into(),
            suspended_until: Mutex::new(None),
        }
    }

    pub(crate) fn name(&self) -> String {
        self.place.to_string()
    }

    /// A new connection, within the connect timeout.
    pub(crate) async fn dial(&self) -> Result<Conn, Fault> {
        let started = clock::now();
        let connect = self.place.connect(&self.env, self.replica);
        let conn = clock::until(started + self.env.settings.connect_timeout, connect).await;
        let conn = conn.unwrap_or_else(|| Err(self.place.connect_timeout()));
        self.down.store(conn.is_err(), Relaxed);
        match &conn {
            Ok(conn) => {
                self.clustered.store(conn.clustered, Relaxed);
                self.env.observer.create_time.record(clock::now() - started);
            }
            Err(fault) => self.env.observer.timed_out(fault.cause),
        }
        conn
    }

    #[inline]
    pub(crate) fn served(&self) {
        if self.losses.load(Relaxed) != 0 {
            self.losses.store(0, Relaxed);
        }
    }

    /// Notes a connection that broke or stalled with requests in flight, and prices their retry.
    /// It is free only after good service, or a server that drops every request would get each twice.
    pub(crate) fn lost(&self, fault: &Fault) -> Price {
        self.env.observer.lost(self.name(), fault);
        self.breaker.failure();
        self.place.suspect();
        if self.losses.fetch_add(1, Relaxed) == 0 { Price::Free } else { Price::Budget }
    }

    /// Notes a failed dial. It counts for the breaker if it failed calls and the server said nothing.
    pub(crate) fn unreachable(&self, fault: &Fault, failed_calls: bool) {
        self.place.suspect();
        if failed_calls && matches!(fault.cause, Cause::ConnectFailed | Cause::ConnectTimeout) {
            self.breaker.failure();
        }
    }

    /// Notes that the server turned out not to be the primary.
    pub(crate) fn demoted(&self) {
        self.generation.fetch_add(1, Relaxed);
        self.place.suspect();
    }

    /// Forgets the health of a server that was replaced.
    pub(crate) fn replaced(&self) {
        self.generation.fetch_add(1, Relaxed);
        self.down.store(false, Relaxed);
        self.served();
        self.breaker.close();
    }

    pub(crate) fn is_down(&self) -> bool {
        self.down.load(Relaxed)
    }

    pub(crate) fn is_healthy(&self) -> bool {
        !self.is_down() && self.losses.load(Relaxed) == 0
    }

    pub(crate) fn new_ledger_key(&self) -> Result<Vec<u8>, &'static str> {
        let name = crate::random_name().ok_or("the system gives no random numbers")?;
        let tag = self.place.ledger_tag().ok_or("the node owns no slot for a ledger")?;
        Ok(format!("{}ledger:{tag}{name}", self.env.config.key_prefix()).into())
    }

    /// Lets writes go bare for a while, since the server won't have the ledger.
    pub(crate) fn suspend_ledger(&self, refusal: &Refusal) {
        *self.suspended_until.lock() = Some(clock::now() + SUSPENSION);
        if !self.suspended.swap(true, Relaxed) {
            self.env.observer.unprotected(self.name(), refusal, self.env.config.key_prefix());
        }
    }

    #[inline]
    pub(crate) fn takes_ledger(&self) -> bool {
        if !self.suspended.load(Relaxed) {
            return true;
        }
        let over = self.suspended_until.lock().is_none_or(|until| until <= clock::now());
        self.suspended.store(!over, Relaxed);
        over
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.place)
    }
}
