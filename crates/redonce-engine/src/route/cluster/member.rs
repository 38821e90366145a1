//! One node of a cluster, and the way from it to a ledger that has moved.

use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use redonce_core::resp;

use super::Cluster;
use crate::{
    config::Address,
    error::{Cause, Reason},
    link::{LedgerRoute, Link},
    net::Conn,
    node::{Locator, Node, Server},
    slot,
};

pub(super) struct Member {
    pub(super) address: Address,
    pub(super) cluster: Weak<Cluster>,
}

impl Locator for Member {
    fn connect<'a>(&'a self, server: &'a Server) -> BoxFuture<'a, Result<Conn, Reason>> {
        Box::pin(async move {
            let mut conn = server.env.connector.connect_announced(&self.address).await?;
            if server.replica {
                let reply = conn.request(&[b"READONLY"]).await?;
                if let Some(error) = resp::error_text(&reply) {
                    return Err(Reason::new(Cause::Unavailable, error.escape_ascii()));
                }
            }
            Ok(conn)
        })
    }

    fn address(&self) -> Option<Address> {
        Some(self.address.clone())
    }

    fn connect_timeout(&self) -> Reason {
        let reason = Cause::ConnectTimeout.into();
        match self.cluster.upgrade() {
            Some(cluster) => cluster.env.connector.as_announced(&self.address, reason),
            None => reason,
        }
    }

    fn suspect(&self) {
        if let Some(cluster) = self.cluster.upgrade() {
            cluster.refresh_soon();
        }
    }

    fn is_routed(&self) -> bool {
        true
    }

    fn ledger_tag(&self) -> Option<String> {
        Some(slot::tag(self.cluster.upgrade()?.random_slot_of(&self.address)?) + ":")
    }

    fn ledger_route(
        &self,
        server: Arc<Server>,
        link: &Arc<Link>,
        ledger: &[u8],
    ) -> Box<dyn LedgerRoute> {
        let members = server.env.connector.known.lock().cluster_members.clone();
        Box::new(ClusterLedgerRoute {
            cluster: self.cluster.clone(),
            origin: server,
            origin_link: link.clone(),
            slot: slot::slot(ledger),
            members,
            ask: None,
            asked: None,
        })
    }
}

struct ClusterLedgerRoute {
    cluster: Weak<Cluster>,
    origin: Arc<Server>,
    origin_link: Arc<Link>,
    slot: u16,
    /// The cluster's members when the connection was lost.
    members: Vec<Address>,
    /// Where an `ASK` has sent the next request.
    ask: Option<Arc<Node>>,
    /// Who was asked last, if the cluster named a node. This keeps it open, as one that is taking
    /// over its first slot is in no map.
    asked: Option<Arc<Node>>,
}

impl ClusterLedgerRoute {
    fn last_asked(&self) -> &Arc<Server> {
        self.asked.as_ref().map_or(&self.origin, |node| &node.server)
    }
}

impl LedgerRoute for ClusterLedgerRoute {
    fn next(&mut self) -> (Arc<Link>, bool) {
        let owner = || self.cluster.upgrade()?.with_shard(self.slot, |shard| shard.primary.clone());
        let asking = self.ask.is_some();
        self.asked = self.ask.take().or_else(owner);
        (self.asked.as_ref().map_or(&self.origin_link, |node| &node.link).clone(), asking)
    }

    fn follow(&mut self, error: &[u8]) {
        let redirect =
            self.cluster.upgrade().and_then(|cluster| cluster.redirect(error, self.last_asked()));
        self.ask = redirect.and_then(|(node, ask)| ask.then_some(node));
    }

    /// A map with none of the old members came through a seed's name, and may be another cluster's.
    fn is_vouched_for(&self) -> bool {
        let known = self.origin.env.connector.known.lock();
        known.cluster_members.iter().any(|member| self.members.contains(member))
    }

    /// It may have missed a batch whose keys then migrated, so its "never ran" holds only for keys
    /// that it still owns.
    fn successor(&self) -> BoxFuture<'_, Option<Arc<str>>> {
        Box::pin(async move {
            let origin = &self.origin;
            let cluster =
                self.cluster.upgrade().filter(|_| !Arc::ptr_eq(self.last_asked(), origin))?;
            let listed = cluster.primaries().iter().any(|node| Arc::ptr_eq(&node.server, origin));
            // The map may lag behind a failover, so only the node's own word shows that there was none.
            let only_migrated = listed && origin.dial().await.is_ok_and(|conn| conn.primary);
            (!only_migrated).then(|| self.last_asked().name().into())
        })
    }
}
