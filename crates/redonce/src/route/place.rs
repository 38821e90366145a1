//! How a node is found, which is all that differs between a lone server, Sentinel and Cluster.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use redonce_core::resp;

use super::{cluster::Cluster, sentinel::Sentinel, slot};
use crate::{Cause, config::Address, error::Fault, net::Conn, pool::Env};

pub(crate) enum Place {
    Fixed(Address),
    /// Whichever server the sentinels name as the primary.
    Watched(Arc<Sentinel>),
    Member(Address, Weak<Cluster>),
}

impl Place {
    pub(crate) async fn connect(&self, env: &Env, replica: bool) -> Result<Conn, Fault> {
        match self {
            Self::Fixed(address) => env.connector.connect(address).await,
            Self::Watched(sentinel) => sentinel.connect().await,
            Self::Member(address, _) => {
                let mut conn = env.connector.connect(address).await?;
                if replica {
                    let reply = conn.request(&[b"READONLY"]).await;
                    let reply = reply.map_err(|error| Fault::new(Cause::ConnectFailed, error))?;
                    if let Some(error) = resp::error_text(&reply) {
                        return Err(Fault::new(Cause::Unavailable, error.escape_ascii()));
                    }
                }
                Ok(conn)
            }
        }
    }

    pub(crate) fn connect_timeout(&self) -> Fault {
        match self {
            Self::Watched(sentinel) => sentinel.connect_timeout(),
            _ => Cause::ConnectTimeout.into(),
        }
    }

    /// Called when the node fails, which may be the first sign of a failover.
    pub(crate) fn suspect(&self) {
        self.cluster().inspect(|cluster| cluster.refresh_soon());
    }

    /// What a ledger's name needs, so that this node holds it.
    pub(crate) fn ledger_tag(&self) -> Option<String> {
        match self {
            Self::Member(address, cluster) => {
                Some(slot::tag(cluster.upgrade()?.random_slot_of(address)?) + ":")
            }
            _ => Some(String::new()),
        }
    }

    /// Whether calls come here by their slot.
    #[inline]
    pub(crate) fn is_routed(&self) -> bool {
        matches!(self, Self::Member(..))
    }

    /// A name that lasts through failovers, for metrics.
    pub(crate) fn label(&self) -> String {
        match self {
            Self::Watched(sentinel) => sentinel.master().into(),
            _ => self.to_string(),
        }
    }

    pub(super) fn cluster(&self) -> Option<Arc<Cluster>> {
        match self {
            Self::Member(_, cluster) => cluster.upgrade(),
            _ => None,
        }
    }

    pub(crate) fn address(&self) -> Option<Address> {
        match self {
            Self::Fixed(address) | Self::Member(address, _) => Some(address.clone()),
            Self::Watched(sentinel) => sentinel.primary(),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.address(), self) {
            (Some(address), _) => address.fmt(f),
            (None, _) => f.write_str(&self.label()),
        }
    }
}
