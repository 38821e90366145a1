//! What a pool knows about one server: where it is, what it allows, and how it is doing.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use redonce_core::{ledger::Refusal, plan::Fallback, resp, session::Event};
use tokio::sync::watch;

use super::Place;
use crate::{
    breaker::Breaker,
    clock,
    config::BehindUrl,
    env::Env,
    error::{Cause, Reason},
    link::{Host, Link, Trail},
    net::Conn,
    own_keys,
};

/// How long writes go bare after the server has refused the ledger, before it is asked again.
const SUSPENSION: Duration = Duration::from_secs(30);

pub(crate) struct Site {
    pub(crate) env: Arc<Env>,
    pub(crate) place: Box<dyn Place>,
    /// [`Place::is_routed`], which every attempt needs.
    pub(crate) routed: bool,
    pub(crate) replica: bool,
    pub(crate) breaker: Breaker,
    /// Whether a connection was ever made. Only then do the next two mean anything.
    pub(crate) met: AtomicBool,
    /// Whether the server has said that it is part of a cluster.
    pub(crate) clustered: AtomicBool,
    /// Whether it is a proxy that hangs up on commands it doesn't know, so that we add none.
    pub(crate) hangs_up: AtomicBool,
    /// Whether its Lua can't ask the ACL, so that a transaction needs a rehearsal.
    pub(crate) rehearses: AtomicBool,
    /// Whether the last rehearsal found `MULTI` allowed.
    pub(crate) takes_multi: AtomicBool,
    /// Rises when the primary changes. Connections from before are given up.
    pub(super) generation: watch::Sender<u64>,
    /// Whether a connection was lost since a call was last answered.
    shaky: AtomicBool,
    /// Whether the last dial failed, with no call answered since.
    down: AtomicBool,
    /// Whether `refusal` is in force, so that a write takes no lock to find that it is not.
    suspended: AtomicBool,
    /// Why the server last refused the ledger, and until when it is not asked again.
    refusal: Mutex<Option<(Refusal, Instant)>>,
}

impl Site {
    pub(super) fn new(env: Arc<Env>, place: Box<dyn Place>, replica: bool) -> Self {
        let on_change = env.observer.watch_breaker(place.label());
        Self {
            breaker: Breaker::observed(env.settings.breaker(), on_change),
            env,
            routed: place.is_routed(),
            place,
            replica,
            met: false.into(),
            clustered: false.into(),
            hangs_up: false.into(),
            rehearses: false.into(),
            takes_multi: false.into(),
            generation: watch::Sender::new(0),
            shaky: false.into(),
            down: false.into(),
            suspended: false.into(),
            refusal: Mutex::new(None),
        }
    }

    pub(crate) fn name(&self) -> String {
        self.place.address().map_or_else(|| self.place.label(), |address| address.to_string())
    }

    /// A new connection, within the connect timeout.
    pub(crate) async fn dial(&self) -> Result<Conn, Reason> {
        let started = clock::now();
        let connect = self.place.connect(self);
        let conn = clock::until(started + self.env.settings.connect_timeout, connect).await;
        let conn = conn.unwrap_or_else(|| Err(self.place.connect_timeout()));
        let was_down = self.down.swap(conn.is_err(), Relaxed);
        match &conn {
            Ok(conn) => {
                self.clustered.store(conn.clustered, Relaxed);
                self.hangs_up.store(conn.hello_unanswered, Relaxed);
                self.met.store(true, Relaxed);
                self.env.observer.create_time.record(clock::now() - started);
                was_down.then(|| self.breaker.end_cooldown());
            }
            Err(reason) => self.env.observer.timed_out(reason.cause),
        }
        conn
    }

    /// Whether the server answers a keyed command on a new connection. If it does while another
    /// connection is silent, that one is dead, and if not the server is busy.
    pub(super) async fn answers(&self) -> bool {
        let key = format!("{}probe:", self.env.config.key_prefix());
        let Ok(mut conn) = self.dial().await else { return false };
        let reply = conn.request(&[b"HMGET", key.as_bytes(), b"live"]).await;
        reply.is_ok_and(|reply| !resp::error_text(&reply).is_some_and(resp::is_busy))
    }

    /// Notes a failed dial. It counts for the breaker if it failed calls and the server said nothing.
    pub(super) fn unreachable(&self, reason: &Reason, failed_calls: bool) {
        self.place.suspect();
        if failed_calls && reason.cause != Cause::Unavailable && !reason.cause.is_final() {
            self.breaker.failure();
        }
    }

    pub(super) fn next_generation(&self) {
        self.generation.send_modify(|generation| *generation += 1);
    }

    /// Notes that the server turned out not to be the primary.
    pub(super) fn demoted(&self) {
        self.next_generation();
        self.place.suspect();
    }

    /// Forgets the health of a server that was replaced.
    pub(crate) fn replaced(&self) {
        self.env.observer.primary_changed(self.name());
        self.served();
        self.breaker.close();
    }

    pub(crate) fn is_down(&self) -> bool {
        self.down.load(Relaxed)
    }

    pub(crate) fn is_healthy(&self) -> bool {
        !self.is_down() && !self.shaky.load(Relaxed)
    }

    /// Why writes go without a ledger for now, if they do.
    pub(crate) fn no_ledger(&self) -> Option<Fallback> {
        if !self.suspended.load(Relaxed) {
            return None;
        }
        let refusal = self.refusal.lock();
        let refusal = refusal.as_ref().filter(|(_, until)| clock::now() < *until);
        self.suspended.store(refusal.is_some(), Relaxed);
        refusal.map(
            |(why, _)| if why.is_about_shards() { Fallback::Shards } else { Fallback::NoLedger },
        )
    }

    fn suspend_ledger(&self, refusal: Refusal) {
        let before = self.refusal.lock().replace((refusal.clone(), clock::now() + SUSPENSION));
        if !self.suspended.swap(true, Relaxed) {
            let is_news = before.is_none_or(|(before, _)| before.command != refusal.command);
            let prefix = self.env.config.key_prefix();
            self.env.observer.no_ledger(self.name(), is_news.then_some(&refusal), prefix);
        }
    }
}

impl Host for Site {
    fn env(&self) -> &Env {
        &self.env
    }

    fn connect(self: Arc<Self>) -> BoxFuture<'static, Result<Conn, Reason>> {
        Box::pin(async move { self.dial().await })
    }

    /// An open breaker keeps away the calls that would otherwise dial.
    fn awaits_connection(&self) -> bool {
        self.is_down() && self.breaker.is_cooling()
    }

    fn new_key(&self) -> Result<Vec<u8>, Refusal> {
        match self.env.config.server.behind_url {
            BehindUrl::Shards => return Err(Refusal::shards()),
            // It would hang up on the test, and such proxies exist to shard.
            BehindUrl::Detect if self.hangs_up.load(Relaxed) => return Err(Refusal::shards()),
            _ => {}
        }
        let name = own_keys::random_name();
        let name = name.ok_or_else(|| Refusal::plain("the system gives no random numbers"))?;
        let tag = self.place.ledger_tag();
        let tag = tag.ok_or_else(|| Refusal::plain("the node owns no slot for a ledger"))?;
        Ok(format!("{}ledger:{tag}{name}", self.env.config.key_prefix()).into())
    }

    fn trail(self: Arc<Self>, origin: &Arc<Link>, ledger: &[u8]) -> Option<Box<dyn Trail>> {
        self.place.trail(self.clone(), origin, ledger)
    }

    fn served(&self) {
        if !self.is_healthy() {
            self.shaky.store(false, Relaxed);
            self.down.store(false, Relaxed);
        }
    }

    fn reconnected(&self) {
        self.env.observer.reconnected(self.name());
    }

    fn report(&self, event: Event<Reason>) {
        match event {
            Event::Lost(reason) => {
                self.shaky.store(true, Relaxed);
                self.env.observer.lost(self.name(), &reason);
                self.breaker.failure();
                self.place.suspect();
            }
            Event::Unreachable { reason, failed_attempts } => {
                self.unreachable(&reason, failed_attempts)
            }
            Event::Demoted => self.demoted(),
            Event::NoLedger(refusal) => self.suspend_ledger(refusal),
            Event::Recovered(replies) => {
                self.served();
                self.env.observer.recovered.add(replies);
            }
            _ => {}
        }
    }
}
