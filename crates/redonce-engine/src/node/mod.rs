//! One server, as one pool uses it.

mod abandoned;
mod borrowed;
mod connection_pool;
mod handshake;
mod health;
mod invalidations;
mod lanes;
mod limiter;
mod outage;
mod pop_limit;
mod presence;
mod refusals;
mod replicas;
mod role;
mod server;
mod transaction_rules;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use abandoned::AbandonedWrites;
pub(crate) use borrowed::Borrowed;
use connection_pool::ConnectionPool;
use invalidations::InvalidationListener;
pub(crate) use lanes::LaneUse;
use lanes::Lanes;
pub(crate) use limiter::{Limiter, Permit};
pub(crate) use outage::{Outage, OutageSign, ProbeTurn};
pub(crate) use pop_limit::PopLimit;
use redonce_core::{
    judge::outage::Scope,
    ledger::{Guard, Proof},
    session::{self, Kind},
};
pub(crate) use refusals::Means;
pub(crate) use replicas::Finding;
use replicas::Replicas;
pub(crate) use server::{Locator, Server};

use crate::{
    clock,
    env::{Env, Upkeep},
    error::Unanswered,
    link::Link,
    net::says,
    task,
};

/// The least time between two looks for a new primary: while writes wait for one, and otherwise.
const SEEK_SOON: Duration = Duration::from_millis(100);
const SEEK_SELDOM: Duration = Duration::from_secs(2);

/// Permits are per node, so that a frozen one can't hold them all.
pub(crate) struct Node {
    pub(crate) server: Arc<Server>,
    /// For reads, and all writes but those of the native guard.
    pub(crate) link: Arc<Link>,
    pub(crate) lanes: Lanes,
    pub(crate) invalidations: InvalidationListener,
    pub(crate) abandoned: AbandonedWrites,
    pub(crate) limiter: Limiter,
    /// A request takes one more permit for each this many bytes, so one limiter bounds calls and bytes.
    pub(crate) bytes_per_permit: usize,
    pub(crate) pop_limit: PopLimit,
    pub(crate) dedicated: Arc<ConnectionPool>,
    pub(crate) replicas: Arc<Replicas>,
    seeking: Upkeep,
}

impl Node {
    pub(crate) fn new(env: &Arc<Env>, locator: impl Locator + 'static, replica: bool) -> Arc<Self> {
        let Env { config, settings, .. } = &**env;
        let server = Arc::new(Server::new(env.clone(), Box::new(locator), replica));
        let session = |guard| session::Settings {
            timeout: settings.command_timeout,
            ledger: server.ledger_settings(guard),
            gathers: config.gathers && guard == Guard::Lua,
            replica,
        };
        let link = Link::new(server.clone(), session(Guard::Lua));
        server.losses.ask_through(&link);
        let (calls, bytes) = (settings.max_in_flight, settings.max_in_flight_bytes);
        Arc::new(Self {
            lanes: Lanes::new(&server, &link, &session(Guard::Native)),
            invalidations: InvalidationListener::new(&server, session(Guard::Lua)),
            link,
            abandoned: AbandonedWrites::default(),
            limiter: Limiter::new(calls, "`max_in_flight` or `max_in_flight_bytes`"),
            bytes_per_permit: (bytes / calls as usize).max(1),
            pop_limit: PopLimit::new(calls, settings.max_waiting),
            dedicated: ConnectionPool::new(server.clone()),
            replicas: Replicas::new(server.clone()),
            seeking: Upkeep::default(),
            server,
        })
    }

    /// Whether a write of this task could pass one of its earlier calls, if it went on a lane now.
    pub(crate) fn lane_would_pass(&self) -> bool {
        let task = task::current();
        self.link.has_attempt_of(task) || (self.server.has_slots() && self.lanes.carry(task))
    }

    /// A dedicated connection.
    pub(crate) async fn borrow(
        self: &Arc<Self>,
        deadline: Instant,
    ) -> Result<Borrowed, Unanswered> {
        let borrowed = self.dedicated.borrow(&self.link, deadline).await;
        if borrowed.is_err() && self.server.health.is_down() {
            // While the breaker is open only the link dials, and so only it sees the server return.
            self.link.rouse();
        }
        let (conn, generation, checkout) = borrowed?;
        Ok(Borrowed::new(conn, generation, checkout, Arc::downgrade(self)))
    }

    /// Moves every connection, since another server has taken this one's place.
    pub(crate) fn supersede(&self) {
        self.server.next_generation();
        self.invalidations.distrust();
        for link in self.links() {
            link.supersede();
        }
        self.server.disconnected();
        self.server.losses.superseded(|| self.server.name());
        if self.server.routed {
            // Its ledgers are not followed to their new node, so nothing shows what they held.
            self.server.env.lost_writes.note(clock::now());
        }
        self.server.outages.end(Scope::All);
        self.server.outages.end(Scope::Writes);
    }

    /// Whether the server says so, on the main connection.
    pub(crate) async fn is_replica(&self) -> bool {
        let hello = self.link.ask(Kind::Read, false, b"*1\r\n$5\r\nHELLO\r\n").await;
        hello.is_ok_and(|hello| says(&hello, "role", "replica"))
    }

    /// Leaves a replica once the node's address leads to a primary. Until then, a replica is better
    /// than nothing.
    pub(crate) async fn move_to_primary(&self) {
        if self.is_replica().await && self.server.dial().await.is_ok_and(|conn| conn.primary) {
            self.server.replaced();
            self.supersede();
        }
    }

    /// The same in the background, unless it was tried just now.
    pub(crate) fn seek_primary(self: &Arc<Self>, is_urgent: bool) {
        let node = self.clone();
        self.seeking.ensure(&self.server.env, || async move {
            node.move_to_primary().await;
            drop(node);
            tokio::time::sleep(if is_urgent { SEEK_SOON } else { SEEK_SELDOM }).await;
        });
    }

    /// Has calls fail at once, until a connection can be made again.
    pub(crate) fn shed_calls(&self) {
        self.server.breaker.trip();
        self.link.rouse();
    }

    /// What shows whether a server has the writes that this node has acknowledged.
    pub(crate) fn proofs(&self) -> Vec<Proof> {
        self.links().flat_map(|link| link.proofs()).collect()
    }

    /// Its shared connections. Each dials when it is first needed.
    pub(crate) fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.lanes.links().chain([&self.invalidations.link, &self.link])
    }

    /// Has its connections close once they have nothing left to do.
    pub(crate) fn close(&self) {
        self.invalidations.close();
        for link in self.links() {
            link.close();
        }
        self.dedicated.close();
        self.replicas.close();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.close();
    }
}
