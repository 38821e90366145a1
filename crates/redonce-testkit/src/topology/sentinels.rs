use std::collections::HashMap;

use super::{Member, wait};
use crate::Server;

/// A primary, one replica and three sentinels on loopback.
#[derive(Debug)]
pub struct Sentinels {
    members: [Member; 2],
    sentinels: [Server; 3],
}

impl Sentinels {
    /// The name under which the sentinels know the primary.
    pub const MASTER: &str = "main";

    /// Starts them, and waits until they could fail over.
    pub fn start() -> Self {
        Self::start_with_password(None)
    }

    /// [`start`](Self::start), with a password for the sentinels alone.
    pub fn start_with_password(password: Option<&str>) -> Self {
        let members = [(); 2].map(|()| Member::start(Server::builder(), "replica-announce-port"));
        members[1].server.run(&format!("REPLICAOF 127.0.0.1 {}", members[0].port()));
        wait("the replica is in step", || members[1].is_synced_replica());
        let sentinels = [(); 3].map(|()| {
            let builder = Server::builder()
                .sentinel()
                .config(format!(
                    "sentinel monitor {} 127.0.0.1 {} 2",
                    Self::MASTER,
                    members[0].port()
                ))
                .config(format!("sentinel down-after-milliseconds {} 1000", Self::MASTER))
                .config(format!("sentinel failover-timeout {} 2000", Self::MASTER));
            password
                .into_iter()
                .fold(builder, |builder, password| builder.password(password))
                .start()
        });
        let this = Self { members, sentinels };
        this.settle();
        this
    }

    /// The first primary, then its replica.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// The sentinels.
    pub fn sentinels(&self) -> &[Server] {
        &self.sentinels
    }

    /// The sentinels, as `host:port`.
    pub fn nodes(&self) -> Vec<String> {
        self.sentinels.iter().map(|sentinel| sentinel.addr().to_string()).collect()
    }

    /// The place among the members of the primary, by the last sentinel's word.
    pub fn primary(&self) -> usize {
        self.named_by(&self.sentinels[2]).expect("the sentinel names a member")
    }

    /// Waits until a sentinel names a primary other than the member at `failed`, and returns it.
    pub fn await_failover(&self, failed: usize) -> usize {
        wait("a sentinel names a new primary", || {
            self.sentinels.iter().any(|sentinel| self.named_by(sentinel) == Some(1 - failed))
        });
        1 - failed
    }

    /// Waits until the sentinels know each other, agree on the primary, and have a replica ready.
    pub fn settle(&self) {
        let ready = |sentinel: &Server| {
            let ask = |what| {
                sentinel
                    .try_query::<Vec<HashMap<String, String>>>(&format!(
                        "SENTINEL {what} {}",
                        Self::MASTER
                    ))
                    .unwrap_or_default()
            };
            let is = |peer: &HashMap<String, String>, field: &str, value| {
                peer.get(field).is_some_and(|found| found == value)
            };
            // Valkey keeps showing a vote that a peer cast in the last failover.
            let is_up = |peer: &&_| {
                is(peer, "flags", "sentinel") || is(peer, "flags", "sentinel,master_down")
            };
            ask("SENTINELS").iter().filter(is_up).count() == 2
                && ask("REPLICAS")
                    .iter()
                    .any(|peer| is(peer, "flags", "slave") && is(peer, "master-link-status", "ok"))
                && self.named_by(sentinel).is_some_and(|at| {
                    self.members[at].is_primary() && self.members[1 - at].is_synced_replica()
                })
        };
        wait("the sentinels are ready", || self.sentinels.iter().all(ready));
    }

    fn named_by(&self, sentinel: &Server) -> Option<usize> {
        let (_, port): (String, u16) = sentinel
            .try_query(&format!("SENTINEL GET-MASTER-ADDR-BY-NAME {}", Self::MASTER))
            .ok()?;
        self.members.iter().position(|member| member.port() == port)
    }
}
