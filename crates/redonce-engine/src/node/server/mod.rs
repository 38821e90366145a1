//! What a pool knows about one server: where it is, what it allows, and how it is doing.

mod locator;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
pub(crate) use locator::Locator;
use parking_lot::Mutex;
use redonce_core::{
    command::Command,
    judge::outage::Scope,
    ledger::{self, Guard, Refusal},
    resp,
    session::SessionEvent,
};
use tokio::sync::watch;

use super::{
    Means, handshake::Handshake, health::Health, outage::Outages, presence::Presence,
    refusals::Refusals, role::ServerRole, transaction_rules::TransactionRules,
};
use crate::{
    breaker::Breaker,
    clock,
    config::BehindUrl,
    env::Env,
    error::{Cause, Reason},
    link::{Host, LedgerRoute, Link, Losses},
    net::Conn,
    own_keys, slot,
};

/// How long a refusal stands, before the server is asked again.
const SUSPENSION: Duration = Duration::from_secs(30);
/// How long the server is spared a kind of connection that it would not take.
const RESPITE: Duration = Duration::from_secs(1);

pub(crate) struct Server {
    pub(crate) env: Arc<Env>,
    pub(crate) locator: Box<dyn Locator>,
    /// [`Locator::is_routed`], which every attempt needs.
    pub(crate) routed: bool,
    /// Whether it was chosen for reads from replicas. What it has shown itself to be is its `role`.
    pub(crate) replica: bool,
    pub(crate) breaker: Breaker,
    pub(crate) outages: Outages,
    pub(crate) health: Health,
    pub(crate) presence: Presence,
    pub(crate) handshake: Handshake,
    pub(crate) role: ServerRole,
    pub(crate) transactions: TransactionRules,
    pub(crate) refusals: Refusals,
    pub(crate) losses: Arc<Losses>,
    /// When the latest write began of which no ledger has a record.
    unrecorded: Mutex<Option<Instant>>,
    /// Rises when the primary changes. Connections from before are given up.
    pub(super) generation: watch::Sender<u64>,
}

impl Server {
    pub(super) fn new(env: Arc<Env>, locator: Box<dyn Locator>, replica: bool) -> Self {
        let on_change = env.observer.watch_breaker(locator.label());
        Self {
            breaker: Breaker::observed(env.settings.breaker(), on_change),
            outages: Outages::new(env.settings.max_waiting),
            losses: Arc::default(),
            unrecorded: None.into(),
            env,
            routed: locator.is_routed(),
            locator,
            replica,
            health: Health::default(),
            presence: Presence::default(),
            handshake: Handshake::default(),
            role: ServerRole::default(),
            transactions: TransactionRules::default(),
            generation: watch::Sender::new(0),
            refusals: Refusals::default(),
        }
    }

    pub(crate) fn name(&self) -> String {
        self.locator.address().map_or_else(|| self.locator.label(), |address| address.to_string())
    }

    /// A new connection, within the connect timeout.
    pub(crate) async fn dial(&self) -> Result<Conn, Reason> {
        let started = clock::now();
        let connect = self.locator.connect(self);
        let conn = clock::until(started + self.env.settings.connect_timeout, connect).await;
        let conn = conn.unwrap_or_else(|| Err(self.locator.connect_timeout()));

        match &conn {
            Ok(conn) => {
                let was_down = self.health.dial_succeeded();
                self.role.note(conn.replica);
                self.handshake.note(conn);
                self.env.observer.create_time.record(clock::now() - started);
                self.losses.connected(|| self.name(), was_down);
                if was_down {
                    self.breaker.end_cooldown();
                }
            }
            Err(reason) => {
                self.health.dial_failed(reason.cause);
                self.env.observer.timed_out(reason.cause)
            }
        }
        conn
    }

    /// Notes a failed dial. It counts for the breaker if it failed calls and the server said nothing.
    pub(super) fn unreachable(&self, reason: &Reason, failed_calls: bool) {
        self.locator.suspect();
        if failed_calls && reason.cause != Cause::Unavailable && !reason.cause.is_final() {
            self.breaker.failure();
        }
        if self.outages.of(Scope::All).is_some() && !self.env.settings.patience().is_zero() {
            self.breaker.prolong_cooldown();
        }
    }

    /// Notes that it has served a call of that scope. One that serves writes serves all.
    pub(crate) fn serves(&self, scope: Scope) {
        self.outages.end(Scope::All);
        if scope == Scope::Writes {
            self.role.note(false);
            self.outages.end(Scope::Writes);
        }
    }

    /// When the trouble began that an attempt which `started` then has met.
    pub(crate) fn troubled_since(&self, started: Instant) -> Instant {
        let recent = 2 * self.env.settings.command_timeout;
        let troubled = self.health.lost_since().filter(|&since| started - since <= recent);
        troubled.map_or(started, |since| since.min(started))
    }

    pub(crate) fn wrote_without_ledger(&self, started: Instant) {
        let mut latest = self.unrecorded.lock();
        *latest = latest.max(Some(started));
    }

    /// Notes that the next connection may lead to another server, or to one that has restarted.
    pub(crate) fn disconnected(&self) {
        self.losses.suspect();
        if let Some(started) = self.unrecorded.lock().take() {
            self.env.lost_writes.note(started);
        }
    }

    /// Appends a write for a `WAIT` to speak for. `tag` leads it to this server.
    pub(crate) fn write_marker(&self, out: &mut Vec<u8>, tag: &str) {
        resp::write_command(out, &[b"SET", self.marker_key(tag).as_bytes(), b"", b"PX", b"1000"]);
    }

    pub(super) fn marker_key(&self, tag: &str) -> String {
        format!("{}wait:{tag}", self.env.config.key_prefix())
    }

    /// Appends a `WAIT` that has been sent `repeats` times before, and says how long it blocks. That
    /// is short at first, so that a dead connection is noticed. It doubles, since up to Redis 7.0 each
    /// `WAIT` asks for what was written just before it, which a lagging replica never has in time.
    pub(crate) fn write_wait(&self, out: &mut Vec<u8>, replicas: u32, repeats: u32) -> Duration {
        let first = (self.env.settings.command_timeout / 4).max(Duration::from_millis(1));
        let time = first.saturating_mul(1 << repeats.min(16));
        let (replicas, millis) = (replicas.to_string(), time.as_millis().to_string());
        resp::write_command(out, &[b"WAIT", replicas.as_bytes(), millis.as_bytes()]);
        time
    }

    /// Whether writes are to be expected to work here again. A cluster's node redirects them.
    pub(crate) fn was_primary(&self) -> bool {
        self.routed || self.role.was_primary()
    }

    pub(super) fn next_generation(&self) {
        self.generation.send_modify(|generation| *generation += 1);
    }

    /// Notes that the server turned out not to be the primary.
    pub(super) fn demoted(&self) {
        self.next_generation();
        self.locator.suspect();
    }

    /// Forgets the health of a server that was replaced.
    pub(crate) fn replaced(&self) {
        self.env.observer.primary_changed(self.name());
        self.served();
        self.breaker.close();
    }

    /// Whether the endpoint is known to spread keys over several servers.
    pub(crate) fn is_sharded(&self) -> bool {
        self.shards_untested()
            || self.refusals.of(Means::Lua).is_some_and(|it| it.is_about_shards())
    }

    fn shards_untested(&self) -> bool {
        match self.env.config.server.behind_url {
            BehindUrl::Shards => true,
            // It would hang up on the test, and such proxies exist to shard.
            BehindUrl::Detect => self.handshake.hangs_up(),
            _ => false,
        }
    }

    /// Whether a transaction must stay in one slot.
    pub(crate) fn has_slots(&self) -> bool {
        self.routed || self.transactions.needs_one_slot()
    }

    /// The slot that a ledger must be in to share a transaction with `commands`.
    pub(crate) fn slot_of(&self, commands: &[Command<'_>]) -> Option<u16> {
        let slot = self.has_slots().then(|| commands.iter().flat_map(Command::keys).next())?;
        // With no key any slot will do, and in a cluster that is one of this node's.
        slot.map(slot::slot).or((!self.routed).then_some(0))
    }

    pub(crate) fn ledger_settings(&self, guard: Guard) -> ledger::LedgerSettings {
        let Env { config, settings, .. } = &*self.env;
        // A hash tag in the prefix would lead every probe to the ledger's shard.
        let probes = || format!("{}probe:", config.key_prefix().replace(['{', '}'], ""));
        ledger::LedgerSettings {
            guard,
            ttl: settings.ledger_ttl(),
            receipt_cap: settings.max_receipt_bytes,
            probe_prefix: (config.server.behind_url == BehindUrl::Detect).then(probes),
        }
    }

    /// Does without `means` for a while, and says so in the log.
    pub(crate) fn suspend(&self, means: Means, refusal: &Refusal) {
        if means == Means::Lua && refusal.is_about_shards() {
            self.refusals.suspend(Means::Native, refusal, SUSPENSION);
        }
        let Some(is_news) = self.refusals.suspend(means, refusal, SUSPENSION) else { return };
        let (observer, news) = (&self.env.observer, is_news.then_some(refusal));
        if means == Means::Lua {
            observer.no_ledger(self.name(), news, self.env.config.key_prefix());
        } else if is_news {
            observer.does_without(self.name(), means.name(), refusal);
        }
    }

    /// Does without `means` for a moment, since no connection can be made for it.
    pub(crate) fn suspend_briefly(&self, means: Means, reason: &Reason) {
        let refusal = Refusal::plain(format!("it needs another connection: {reason}"));
        if self.refusals.suspend(means, &refusal, RESPITE) == Some(true) {
            self.env.observer.does_without(self.name(), means.name(), &refusal);
        }
    }

    /// Notes a connection that was lost with requests in flight.
    pub(super) fn lost(&self, reason: &Reason) {
        let silence = match reason.cause {
            Cause::CommandTimeout => self.env.settings.command_timeout,
            _ => Duration::ZERO,
        };
        let now = clock::now();
        self.health.connection_lost(now.checked_sub(silence).unwrap_or(now));
        self.env.observer.lost(self.name(), reason);
        self.locator.suspect();
    }
}

impl Host for Server {
    fn env(&self) -> &Env {
        &self.env
    }

    fn connect(self: Arc<Self>) -> BoxFuture<'static, Result<Conn, Reason>> {
        Box::pin(async move { self.dial().await })
    }

    /// An open breaker keeps away the calls that would otherwise dial.
    fn awaits_connection(&self) -> bool {
        self.health.is_down() && self.breaker.is_cooling()
    }

    fn new_key(&self, slot: Option<u16>) -> Result<Vec<u8>, Refusal> {
        if self.shards_untested() {
            return Err(Refusal::shards());
        }
        let name = own_keys::random_name();
        let name = name.ok_or_else(|| Refusal::plain("the system gives no random numbers"))?;
        let tag = slot.map_or_else(|| self.locator.ledger_tag(), |it| Some(slot::tag(it) + ":"));
        let tag = tag.ok_or_else(|| Refusal::plain("the node owns no slot for a ledger"))?;
        Ok(format!("{}ledger:{tag}{name}", self.env.config.key_prefix()).into())
    }

    fn ledger_route(self: Arc<Self>, origin: &Arc<Link>, ledger: &[u8]) -> Box<dyn LedgerRoute> {
        self.locator.ledger_route(self.clone(), origin, ledger)
    }

    fn heard(&self) {
        self.presence.heard();
    }

    fn served(&self) {
        self.health.answered();
    }

    fn reconnected(&self) {
        self.env.observer.reconnected(self.name());
    }

    fn report(&self, event: SessionEvent<Reason>) {
        match event {
            SessionEvent::Lost(reason) => {
                self.lost(&reason);
                self.breaker.failure();
            }
            SessionEvent::Unreachable { reason, failed_attempts } => {
                self.unreachable(&reason, failed_attempts)
            }
            SessionEvent::Stalled(stall, verdict) => {
                self.env.observer.stalled(&self.name(), &stall, verdict)
            }
            SessionEvent::LoginRefused(error) => {
                self.env.observer.login_refused(&self.name(), &error)
            }
            SessionEvent::Demoted => self.demoted(),
            SessionEvent::Ended { .. } => self.disconnected(),
            SessionEvent::Opened(proof, tally) => self.losses.opened(*proof, tally),
            SessionEvent::WritesLost(until) => self.env.lost_writes.note(until),
            SessionEvent::NoLedger(refusal) => self.suspend(Means::Lua, &refusal),
            SessionEvent::Recovered(replies) => {
                self.served();
                self.env.observer.recovered.add(replies);
            }
            _ => {}
        }
    }
}
