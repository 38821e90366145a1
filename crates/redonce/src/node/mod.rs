//! One server, as one pool uses it.

mod borrowed;
mod gate;
mod lanes;
mod lookout;
mod place;
mod refusals;
mod shelf;
mod site;

use std::{sync::Arc, time::Instant};

pub(crate) use borrowed::{Borrowed, Exchange};
pub(crate) use gate::{Gate, Permit};
use lanes::Lanes;
use lookout::Lookout;
pub(crate) use place::Place;
use redonce_core::{ledger::Guard, session};
pub(crate) use refusals::Means;
use shelf::Shelf;
pub(crate) use site::Site;

use crate::{env::Env, error::Unanswered, link::Link};

/// Permits are per node, so that a frozen one can't hold them all.
pub(crate) struct Node {
    pub(crate) site: Arc<Site>,
    /// For reads, and all writes but those of the native guard.
    pub(crate) link: Arc<Link>,
    pub(crate) lanes: Lanes,
    pub(crate) lookout: Lookout,
    pub(crate) gate: Gate,
    /// A request takes one more permit for each this many bytes, so one gate bounds calls and bytes.
    pub(crate) bytes_per_permit: usize,
    pub(crate) shelf: Arc<Shelf>,
}

impl Node {
    pub(crate) fn new(env: &Arc<Env>, place: impl Place + 'static, replica: bool) -> Arc<Self> {
        let Env { config, settings, .. } = &**env;
        let site = Arc::new(Site::new(env.clone(), Box::new(place), replica));
        let session = |guard| session::Settings {
            timeout: settings.command_timeout,
            ledger: site.ledger_settings(guard),
            gathers: config.gathers && guard == Guard::Lua,
            replica,
        };
        let link = Link::new(site.clone(), session(Guard::Lua));
        let (calls, bytes) = (settings.max_in_flight, settings.max_in_flight_bytes);
        Arc::new(Self {
            lanes: Lanes::new(&site, &link, &session(Guard::Native)),
            lookout: Lookout::new(&site, session(Guard::Lua)),
            link,
            gate: Gate::new(calls, "`max_in_flight` or `max_in_flight_bytes`"),
            bytes_per_permit: (bytes / calls as usize).max(1),
            shelf: Shelf::new(site.clone()),
            site,
        })
    }

    /// A dedicated connection.
    pub(crate) async fn borrow(
        self: &Arc<Self>,
        deadline: Instant,
    ) -> Result<Borrowed, Unanswered> {
        let borrowed = self.shelf.borrow(self, deadline).await;
        if borrowed.is_err() && self.site.is_down() {
            // While the breaker is open only the link dials, and so only it sees the server return.
            self.link.rouse();
        }
        borrowed
    }

    /// Moves every connection, since another server has taken this one's place.
    pub(crate) fn supersede(&self) {
        self.site.next_generation();
        self.lookout.distrust();
        self.links().for_each(|link| link.supersede());
    }

    /// Its shared connections. Each dials when it is first needed.
    pub(crate) fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.lanes.links().chain([&self.lookout.link, &self.link])
    }

    /// Has its connections close once they have nothing left to do.
    pub(crate) fn close(&self) {
        self.lookout.close();
        self.links().for_each(|link| link.close());
        self.shelf.close();
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.close();
    }
}
