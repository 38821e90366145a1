//! One server, as one pool uses it.

mod borrowed;
mod gate;
mod place;
mod shelf;
mod site;

use std::{sync::Arc, time::Instant};

pub(crate) use borrowed::{Borrowed, Exchange};
pub(crate) use gate::{Gate, Permit};
pub(crate) use place::Place;
use redonce_core::{ledger, session};
use shelf::Shelf;
pub(crate) use site::Site;

use crate::{config::BehindUrl, env::Env, error::Unanswered, link::Link};

/// Permits are per node, so that a frozen one can't hold them all.
pub(crate) struct Node {
    pub(crate) site: Arc<Site>,
    pub(crate) link: Arc<Link>,
    pub(crate) gate: Gate,
    /// A request takes one more permit for each this many bytes, so one gate bounds calls and bytes.
    pub(crate) bytes_per_permit: usize,
    pub(crate) shelf: Arc<Shelf>,
}

impl Node {
    pub(crate) fn new(env: &Arc<Env>, place: impl Place + 'static, replica: bool) -> Arc<Self> {
        let Env { config, settings, .. } = &**env;
        // A hash tag in the prefix would lead every probe to the ledger's shard.
        let probes = format!("{}probe:", config.key_prefix().replace(['{', '}'], ""));
        let session = session::Settings {
            timeout: settings.command_timeout,
            ledger: ledger::Settings {
                ttl: settings.ledger_ttl(),
                receipt_cap: settings.max_receipt_bytes,
                probe_prefix: (config.server.behind_url == BehindUrl::Detect).then_some(probes),
            },
            gathers: config.gathers,
            replica,
        };
        let site = Arc::new(Site::new(env.clone(), Box::new(place), replica));
        let (calls, bytes) = (settings.max_in_flight, settings.max_in_flight_bytes);
        Arc::new(Self {
            link: Link::new(site.clone(), session),
            gate: Gate::new(calls, "`max_in_flight` or `max_in_flight_bytes`"),
            bytes_per_permit: (bytes / calls as usize).max(1),
            shelf: Shelf::new(site.clone()),
            site,
        })
    }

    /// A dedicated connection.
    pub(crate) async fn borrow(&self, deadline: Instant) -> Result<Borrowed, Unanswered> {
        let borrowed = self.shelf.borrow(deadline).await;
        if borrowed.is_err() && self.site.is_down() {
            // While the breaker is open only the link dials, and so only it sees the server return.
            self.link.rouse();
        }
        borrowed
    }

    /// Moves every connection, since another server has taken this one's place.
    pub(crate) fn supersede(&self) {
        self.site.next_generation();
        self.link.supersede();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.link.close();
        self.shelf.close();
    }
}
