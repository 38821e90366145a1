//! How a node is found, which is all that differs between one server, Sentinel and Cluster.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::Server;
use crate::{
    config::Address,
    error::{Cause, Reason},
    link::{LedgerRoute, Link},
    net::Conn,
};

pub(crate) trait Locator: Send + Sync {
    /// The caller bounds the time.
    fn connect<'a>(&'a self, server: &'a Server) -> BoxFuture<'a, Result<Conn, Reason>>;

    /// Where the node is now, if that is known.
    fn address(&self) -> Option<Address>;

    /// A name that lasts through failovers, for metrics.
    fn label(&self) -> String {
        self.address().map(|address| address.to_string()).unwrap_or_default()
    }

    /// What to say when connecting took too long.
    fn connect_timeout(&self) -> Reason {
        Cause::ConnectTimeout.into()
    }

    /// Called when the node fails, which may be the first sign of a failover.
    fn suspect(&self) {}

    /// Whether calls come here by their slot.
    fn is_routed(&self) -> bool {
        false
    }

    /// What a key of ours needs in its name, so that this node holds it.
    fn ledger_tag(&self) -> Option<String> {
        Some(String::new())
    }

    /// The way to a ledger of this node's. Unless that can move to another, it is the node's `link`.
    fn ledger_route(
        &self,
        _server: Arc<Server>,
        link: &Arc<Link>,
        _ledger: &[u8],
    ) -> Box<dyn LedgerRoute> {
        Box::new(link.clone())
    }
}
