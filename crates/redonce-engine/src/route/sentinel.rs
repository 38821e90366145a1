//! Finds the primary through sentinels, and follows it through failovers.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use redonce_core::resp;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

use super::{fixed::Fixed, reports};
use crate::{
    clock,
    config::{Address, ReadFrom},
    env::{Env, Upkeep},
    error::{Cause, Reason},
    link::{LedgerRoute, Link},
    net::Conn,
    node::{Locator, Node, Server},
};

/// The longest that a first look-up waits for more sentinels, once it knows of a primary.
const MAJORITY_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Sentinel {
    env: Arc<Env>,
    listed: Vec<Address>,
    /// The primary or why none is named, once the first look-up has ended.
    primary: watch::Sender<Option<Result<Address, Reason>>>,
    pub(super) node: OnceLock<Weak<Node>>,
    replicas: Mutex<Vec<Arc<Node>>>,
    upkeep: Upkeep,
}

/// A sentinel that is being listened to.
struct SentinelListener {
    /// How the latest try at asking it went.
    latest: Option<Result<(), Reason>>,
    _task: AbortOnDropHandle<()>,
}

impl Sentinel {
    pub(super) fn new(env: &Arc<Env>) -> Arc<Self> {
        let listed = env.config.server.sentinels.iter().filter_map(|node| Address::parse(node));
        Arc::new(Self {
            env: env.clone(),
            listed: listed.collect(),
            primary: watch::Sender::new(None),
            node: OnceLock::new(),
            replicas: Mutex::default(),
            upkeep: Upkeep::default(),
        })
    }

    fn primary(&self) -> Option<Address> {
        self.primary.borrow().as_ref()?.as_ref().ok().cloned()
    }

    pub(super) fn replicas(&self) -> Vec<Arc<Node>> {
        self.replicas.lock().clone()
    }

    /// A connection to the server that the sentinels name, once it has agreed that it is the primary.
    async fn connect_to_primary(self: &Arc<Self>) -> Result<Conn, Reason> {
        self.upkeep.ensure(&self.env, || self.clone().follow());
        let mut changes = self.primary.subscribe();
        let found = changes.wait_for(Option::is_some).await.ok().and_then(|found| found.clone());
        let address = found.unwrap_or(Err(Cause::Closed.into()))?;

        let mut conn = self.env.connector.connect_announced(&address).await?;
        let reply = conn.request(&[b"ROLE"]).await?;
        let is_primary = match resp::elements(&reply).and_then(|mut parts| parts.next()) {
            Some(role) => resp::blob(&role) == Some(b"master"),
            // An ACL may forbid ROLE, but not HELLO.
            None => !conn.replica,
        };
        if !is_primary {
            return Err(Reason::new(Cause::Unavailable, "ROLE says that it is not the primary"));
        }
        Ok(conn)
    }

    /// Listens to every sentinel. Their reports go into a tally that all logins and pools share, so
    /// that none can be led to a primary which another knows to be deposed.
    async fn follow(self: Arc<Self>) {
        let (known, settings) = (&self.env.connector.known, &self.env.settings);
        let wait = MAJORITY_WAIT.min(settings.connect_timeout.min(settings.deadline) / 4);
        let (sender, mut news) = mpsc::channel(1);
        let (mut listeners, started, mut wait_ends) = (HashMap::new(), clock::now(), None);
        loop {
            let tally = known.lock().sentinels.clone();
            self.listen_to(tally.sentinels(&self.listed), &mut listeners, &sender);

            // The first sentinel to answer may be one that lags, so a first look-up waits for more.
            let all_tried = listeners.values().all(|listener| listener.latest.is_some());
            let mut wake_at = clock::after(clock::now(), Duration::MAX);
            if let Some(primary) = tally.primary() {
                let end = *wait_ends.get_or_insert(clock::now() + wait);
                if all_tried || tally.is_confirmed(&self.listed, started) || clock::now() >= end {
                    wait_ends = Some(started);
                    self.adopt(primary, &tally.replicas());
                } else {
                    wake_at = end;
                }
            } else if all_tried {
                self.primary.send_replace(Some(Err(most_telling_failure(&listeners))));
            }

            if let Some(Some((from, result))) = clock::until(wake_at, news.recv()).await {
                let note =
                    |report| known.lock().sentinels.handle_report(&self.listed, &from, report);
                let latest = Some(result.map(note));
                listeners.entry(from).and_modify(|listener| listener.latest = latest);
            }
        }
    }

    fn listen_to(
        &self,
        sentinels: Vec<Address>,
        listeners: &mut HashMap<Address, SentinelListener>,
        news: &mpsc::Sender<reports::News>,
    ) {
        listeners.retain(|address, _| sentinels.contains(address));
        for address in sentinels {
            listeners.entry(address).or_insert_with_key(|address| {
                let source = reports::ReportSource {
                    env: self.env.clone(),
                    address: address.clone(),
                    announced: !self.listed.contains(address),
                    news: news.clone(),
                };
                let task = self.env.spawn(source.listen());
                SentinelListener { latest: None, _task: AbortOnDropHandle::new(task) }
            });
        }
    }

    fn adopt(&self, primary: &Address, replicas: &[Address]) {
        if self.env.settings.read_from == ReadFrom::Replica {
            let mut nodes = self.replicas.lock();
            let node = |address: &Address| {
                let is_at =
                    |node: &&Arc<Node>| node.server.locator.address().as_ref() == Some(address);
                let new = || Node::new(&self.env, Fixed::announced(address.clone()), true);
                nodes.iter().find(is_at).cloned().unwrap_or_else(new)
            };
            *nodes = replicas.iter().map(node).collect();
        }

        let before = self.primary.send_replace(Some(Ok(primary.clone())));
        let switched = matches!(before, Some(Ok(before)) if before != *primary);
        if switched && let Some(node) = self.node.get().and_then(Weak::upgrade) {
            node.server.replaced();
            node.supersede();
        }
    }
}

/// Why no sentinel has named the primary. A refused login says more than a sentinel that is down.
fn most_telling_failure(listeners: &HashMap<Address, SentinelListener>) -> Reason {
    let failures =
        listeners.iter().filter_map(|(at, it)| Some((at, it.latest.as_ref()?.as_ref().err()?)));
    let Some((at, reason)) = failures.max_by_key(|(_, reason)| reason.cause.is_final()) else {
        return Cause::ConnectFailed.into();
    };
    let detail = reason.detail.as_deref().unwrap_or("no answer");
    Reason::new(reason.cause, format_args!("sentinel {at}: {detail}"))
}

/// The way to a ledger: the link itself redials whichever server the sentinels name.
struct ToThePrimary(Arc<Link>);

impl LedgerRoute for ToThePrimary {
    fn next(&mut self) -> (Arc<Link>, bool) {
        (self.0.clone(), false)
    }

    fn is_vouched_for(&self) -> bool {
        true
    }
}

impl Locator for Arc<Sentinel> {
    fn connect<'a>(&'a self, _: &'a Server) -> BoxFuture<'a, Result<Conn, Reason>> {
        Box::pin(self.connect_to_primary())
    }

    fn address(&self) -> Option<Address> {
        self.primary()
    }

    fn label(&self) -> String {
        self.env.config.server.master.clone().unwrap_or_default()
    }

    fn ledger_route(&self, _: Arc<Server>, link: &Arc<Link>, _: &[u8]) -> Box<dyn LedgerRoute> {
        Box::new(ToThePrimary(link.clone()))
    }

    fn connect_timeout(&self) -> Reason {
        let advice = if self.env.config.endpoint.tls {
            ". If the sentinels don't use TLS, set `sentinel.tls = false`"
        } else {
            ""
        };
        match self.primary() {
            Some(primary) => {
                self.env.connector.as_announced(&primary, Cause::ConnectTimeout.into())
            }
            None => Reason::new(
                Cause::ConnectTimeout,
                format!("no sentinel has named the primary{advice}"),
            ),
        }
    }
}
