//! Follows a ledger to where it is now, for settling.

use std::sync::Arc;

use super::slot::slot;
use crate::{link::Link, pool::Site};

/// Outside a cluster a link redials whoever is the primary, so the trail stays on it.
pub(crate) struct Trail {
    origin: Arc<Link>,
    slot: u16,
    last: Arc<Link>,
    ask: Option<Arc<Link>>,
}

impl Trail {
    pub(crate) fn new(origin: &Arc<Link>, ledger: &[u8]) -> Self {
        Self { origin: origin.clone(), slot: slot(ledger), last: origin.clone(), ask: None }
    }

    /// Where to ask next, and whether with `ASKING`.
    pub(crate) fn next(&mut self) -> (Arc<Link>, bool) {
        let owner = || {
            self.origin
                .site
                .place
                .cluster()?
                .with_shard(self.slot, |shard| shard.primary.link.clone())
        };
        let asking = self.ask.is_some();
        self.last = self.ask.take().or_else(owner).unwrap_or_else(|| self.origin.clone());
        (self.last.clone(), asking)
    }

    /// Takes in the error that the last request got.
    pub(crate) fn follow(&mut self, error: &[u8]) {
        let redirect = self
            .origin
            .site
            .place
            .cluster()
            .and_then(|cluster| cluster.redirect(error, &self.last.site));
        self.ask = redirect.filter(|(_, ask)| *ask).map(|(node, _)| node.link.clone());
    }

    /// The node that answered, if a failover led there. It may have missed a batch whose keys
    /// then migrated, so its "never ran" holds only for keys that it still owns.
    pub(crate) async fn successor(&self) -> Option<Arc<Site>> {
        let cluster =
            self.origin.site.place.cluster().filter(|_| !Arc::ptr_eq(&self.last, &self.origin))?;
        let listed = cluster.primaries().iter().any(|node| Arc::ptr_eq(&node.link, &self.origin));
        // The map may lag behind a failover, so only the node's own word shows that there was none.
        let only_migrated = listed && self.origin_is_primary().await.unwrap_or(false);
        (!only_migrated).then(|| self.last.site.clone())
    }

    async fn origin_is_primary(&self) -> Option<bool> {
        let site = &self.origin.site;
        let ask = async { site.dial().await.ok()?.request(&[b"ROLE"]).await.ok() };
        let reply = tokio::time::timeout(site.env.settings.command_timeout, ask).await.ok()??;
        super::says_primary(&reply)
    }
}
