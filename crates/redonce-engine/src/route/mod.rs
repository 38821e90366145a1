//! Decides which node a command goes to.

mod cluster;
mod cursor;
mod fixed;
mod map;
mod reports;
mod sentinel;

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
};

use cluster::Cluster;
pub(crate) use cursor::Cursor;
use fixed::Fixed;
use redonce_core::command::Command;
use sentinel::Sentinel;

use crate::{
    config::Address,
    env::Env,
    error::{Cause, Reason},
    node::{Node, Server},
    slot::slot,
};

pub(crate) struct Router {
    /// The one server, or the sentinels' primary. In a cluster it only finds out that there is one.
    home: Arc<Node>,
    sentinel: Option<Arc<Sentinel>>,
    cluster: OnceLock<Arc<Cluster>>,
}

impl Router {
    pub(crate) fn new(env: &Arc<Env>) -> Self {
        let config = &env.config;
        let sentinel = config.server.master.as_ref().map(|_| Sentinel::new(env));
        let seeds: Vec<_> =
            config.server.seeds.iter().filter_map(|seed| Address::parse(seed)).collect();
        let address = seeds.first().unwrap_or(&config.endpoint.address).clone();
        let fixed = Fixed::new(address);
        let (home, watched) = match &sentinel {
            Some(sentinel) => (Node::new(env, sentinel.clone(), false), &sentinel.node),
            None => (Node::new(env, fixed.clone(), false), &fixed.node),
        };
        watched.get_or_init(|| Arc::downgrade(&home));
        let cluster =
            if seeds.is_empty() { OnceLock::new() } else { Cluster::new(env, seeds).into() };
        Self { home, sentinel, cluster }
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.cluster.get().is_some()
    }

    /// Switches to routing by slot, if the server has said that it is in a cluster: to us, or to
    /// another login or pool.
    pub(crate) fn detect(&self) {
        let server = &self.home.server;
        let found_by_others = !server.env.connector.known.lock().cluster_members.is_empty();
        if server.handshake.is_clustered() || found_by_others {
            self.cluster.get_or_init(|| {
                Cluster::new(&server.env, server.locator.address().into_iter().collect())
            });
            self.home.close();
        }
    }

    /// The node to name in an error when no other was reached.
    pub(crate) fn home(&self) -> &Server {
        &self.home.server
    }

    /// The primary for `slot`, or any for none, if that is known without asking.
    #[inline]
    pub(crate) fn primary_now(&self, slot: Option<u16>) -> Option<Cow<'_, Arc<Node>>> {
        match (self.cluster.get(), slot) {
            (None, _) => Some(Cow::Borrowed(&self.home)),
            (Some(cluster), Some(slot)) => {
                cluster.with_shard(slot, |shard| Cow::Owned(shard.primary.clone()))
            }
            (Some(cluster), None) => cluster.any_primary().map(Cow::Owned),
        }
    }

    /// The primary for `slot`, or any for none. The caller bounds the time.
    pub(crate) async fn primary(&self, slot: Option<u16>) -> Result<Arc<Node>, Reason> {
        if let (None, Some(cluster)) = (self.primary_now(slot), self.cluster.get()) {
            cluster.refresh().await?;
        }
        let unserved = || Reason::new(Cause::Unavailable, "no node serves the slot");
        self.primary_now(slot).map(Cow::into_owned).ok_or_else(unserved)
    }

    /// A replica for `slot` that has not failed us, or one in a hundred times any, to notice a recovery.
    pub(crate) fn replica(&self, slot: Option<u16>) -> Option<Arc<Node>> {
        let mut replicas = match (&self.sentinel, self.cluster.get()) {
            (Some(sentinel), _) => sentinel.replicas(),
            (_, Some(cluster)) => cluster.with_shard(slot?, |shard| shard.replicas.clone())?,
            _ => return None,
        };
        replicas.retain(|node| node.server.health.is_good() || fastrand::u8(..100) == 0);
        fastrand::choice(replicas)
    }

    /// Every primary, as far as known.
    pub(crate) fn primaries(&self) -> Vec<Arc<Node>> {
        self.cluster.get().map_or_else(|| vec![self.home.clone()], |cluster| cluster.primaries())
    }

    /// Every replica of a cluster, for a command that changes a server's settings.
    pub(crate) fn all_replicas(&self) -> Vec<Arc<Node>> {
        self.cluster.get().map(|cluster| cluster.all_replicas()).unwrap_or_default()
    }

    /// A number that changes when a slot gets another primary.
    pub(crate) fn fingerprint(&self) -> u16 {
        self.cluster.get().map_or(0, |cluster| cluster.fingerprint())
    }

    /// Reads the slot map again, unless `node` has the same. The caller bounds the time.
    pub(crate) async fn check_map_with(&self, node: &Node) {
        if let Some(cluster) = self.cluster.get() {
            cluster.check_map_with(node).await;
        }
    }

    /// Every node that may have a connection.
    pub(crate) fn nodes(&self) -> Vec<Arc<Node>> {
        let mut nodes = vec![self.home.clone()];
        nodes.extend(self.sentinel.iter().flat_map(|sentinel| sentinel.replicas()));
        nodes.extend(self.cluster.get().iter().flat_map(|cluster| cluster.nodes()));
        nodes
    }

    /// Takes in an error that `from` gave. For a redirect, returns the node that it names and
    /// whether it is an `ASK`.
    pub(crate) fn redirect(&self, error: &[u8], from: &Server) -> Option<(Arc<Node>, bool)> {
        self.cluster.get()?.redirect(error, from)
    }

    /// The slot of a key, where slots matter.
    pub(crate) fn slot_of_key(&self, key: &[u8]) -> Option<u16> {
        self.is_cluster().then(|| slot(key))
    }

    /// The one slot of all the keys of `commands`, where slots matter and there are keys.
    #[inline(always)]
    pub(crate) fn slot_of(&self, commands: &[Command<'_>]) -> Result<Option<u16>, Reason> {
        if self.is_cluster() { common_slot(commands) } else { Ok(None) }
    }
}

fn common_slot(commands: &[Command<'_>]) -> Result<Option<u16>, Reason> {
    let mut slots = commands.iter().flat_map(Command::keys).map(slot);
    let first = slots.next();
    if slots.all(|slot| Some(slot) == first) {
        Ok(first)
    } else {
        Err(Reason::refused(
            "CROSSSLOT the keys are in different slots: give them one hash tag, as in \
             {user1}:name and {user1}:age",
        ))
    }
}
