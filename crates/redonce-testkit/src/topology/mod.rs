//! Several real servers, set up as a cluster or under sentinels.
//!
//! Every server announces the port of a relay in front of it, so clients that discover it pass
//! through that relay too. The methods block, and panic if the servers don't get there.

mod cluster;
mod sentinels;

use std::path::PathBuf;

pub use cluster::Cluster;
pub use sentinels::Sentinels;

use crate::{Relay, Server, ServerBuilder, Upstream, wait::block_until};

/// A server, and the relay at the address that it announces.
#[derive(Debug)]
#[non_exhaustive]
pub struct Member {
    /// For direct access, and to kill, freeze or restart it.
    pub server: Server,
    /// For faults on the way to it.
    pub relay: Relay,
}

impl Member {
    fn start(builder: ServerBuilder, announce: &str) -> Self {
        // The relay comes first, since Redis 6 reads the port to announce only at its start.
        let relay =
            Relay::start(Upstream::Unix(PathBuf::new())).expect("the relay could not start");
        let announced = format!("{announce} {}", relay.addr().port());
        let settings = [&announced, "repl-diskless-sync-delay 0", "repl-ping-replica-period 1"];
        let server = settings.into_iter().fold(builder, ServerBuilder::config).start();
        relay.retarget(&server);
        Self { server, relay }
    }

    /// Whether it says that it is a primary.
    pub fn is_primary(&self) -> bool {
        self.server.info("role").as_deref() == Some("master")
    }

    fn is_synced_replica(&self) -> bool {
        self.server.info("master_link_status").as_deref() == Some("up")
    }

    fn bus_port(&self) -> u16 {
        self.server.addr().port() + 10_000
    }

    fn port(&self) -> u16 {
        self.relay.addr().port()
    }
}

#[track_caller]
fn wait(what: &str, holds: impl FnMut() -> bool) {
    assert!(block_until(holds), "gave up waiting until {what}");
}
