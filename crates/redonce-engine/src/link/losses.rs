//! Counts the acknowledged writes that a failover or a restart has lost, and reports them.
//!
//! After a connection has ended, the next one asks who the server is. If that is another process,
//! each recent ledger is read there and held against its tally.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::Instant,
};

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use redonce_core::{
    ledger::{self, Proof, Shortfall, Tally},
    resp::{self, ErrorClass},
    session::Kind,
};

use super::{Link, settle::PACE};
use crate::{clock, lost_writes::MEMORY};

/// The most ledgers that are remembered once they have ended.
const MOST_ENDED: usize = 64;

/// The recent writes of one node.
#[derive(Default)]
pub(crate) struct Losses {
    /// The node's main link.
    link: OnceLock<Weak<Link>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ledgers: Vec<(Proof, Tally)>,
    /// The writes that have no ledger, or none that is remembered.
    others: Tally,
    /// When a connection ended, so that the server may be another since.
    suspected: Option<Instant>,
}

/// What has brought the node to a server again.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    Reconnected,
    /// The same after it was out of reach, which is all there is to go by where no ledger has named
    /// the server.
    CameBack,
    Superseded,
}

impl Losses {
    pub(crate) fn ask_through(&self, link: &Arc<Link>) {
        self.link.get_or_init(|| Arc::downgrade(link));
    }

    /// Remembers a ledger that was opened.
    pub(crate) fn opened(&self, proof: Proof, tally: Tally) {
        let State { ledgers, others, .. } = &mut *self.state.lock();
        let ended = ledgers.iter().filter(|(_, tally)| tally.is_final()).count();
        let oldest = ledgers.extract_if(.., |(_, tally)| tally.is_final());
        for (_, tally) in oldest.take(ended.saturating_sub(MOST_ENDED)) {
            if let Some(latest) = tally.latest() {
                others.ran_by(latest, tally.total().try_into().unwrap_or(u32::MAX));
            }
        }
        ledgers.push((proof, tally));
    }

    /// Notes `writes` with no ledger, which were acknowledged `now`.
    pub(crate) fn acknowledged(&self, writes: u32, now: Instant) {
        self.state.lock().others.ran_by(now, writes);
    }

    /// Notes that a connection has ended.
    pub(crate) fn suspect(&self) {
        self.state.lock().suspected.get_or_insert_with(clock::now);
    }

    /// Notes that a connection was made, to a server that `was_away` or not.
    pub(crate) fn connected(self: &Arc<Self>, node: impl FnOnce() -> String, was_away: bool) {
        self.check(node, if was_away { Occasion::CameBack } else { Occasion::Reconnected });
    }

    /// Notes that another server has taken this one's place.
    pub(crate) fn superseded(self: &Arc<Self>, node: impl FnOnce() -> String) {
        self.suspect();
        self.check(node, Occasion::Superseded);
    }

    /// Deletes the ledgers that were kept for an audit or for replicas, at a shutdown.
    pub(crate) async fn delete_kept_ledgers(&self) {
        let kept =
            self.state.lock().ledgers.clone().into_iter().filter(|(_, tally)| tally.let_go());
        let kept: Vec<_> = kept.map(|(proof, _)| proof).collect();
        let Some(link) = self.link.get().and_then(Weak::upgrade).filter(|it| it.is_connected())
        else {
            return;
        };
        let delete = async |proof: Proof| {
            let mut request = Vec::new();
            resp::write_command(&mut request, &[b"PEXPIRE", proof.key(), b"0"]);
            drop(link.ask(Kind::Settle, false, &request).await);
        };
        join_all(kept.into_iter().map(delete).collect::<Vec<_>>()).await;
    }

    fn check(self: &Arc<Self>, node: impl FnOnce() -> String, occasion: Occasion) {
        let Some(link) = self.link.get().and_then(Weak::upgrade) else { return };
        let mut state = self.state.lock();
        let Some(suspected) = state.suspected.take() else { return };
        let is_recent = |tally: &Tally| tally.latest().is_some_and(|it| suspected - it < MEMORY);
        // A ledger that is in use may yet get the late replies of a connection that was given up.
        let is_wanted = |(_, tally): &&(Proof, Tally)| is_recent(tally) || !tally.is_final();
        let ledgers: Vec<_> = state.ledgers.iter().filter(is_wanted).cloned().collect();
        let others = state.others.clone();
        drop(state);
        if is_recent(&others) || ledgers.iter().any(|(_, tally)| is_recent(tally)) {
            let audit =
                Audit { link: link.clone(), node: node(), suspected, occasion, ledgers, others };
            link.host.env().spawn_upkeep(audit.run(self.clone()));
        }
    }

    /// Forgets the writes of `audit`, so that a loss is reported once. Gives those that no other
    /// audit has taken, each with its ledger's count among the `counts`.
    fn take<'a>(
        &self,
        audit: &'a Audit,
        counts: Vec<Option<u64>>,
    ) -> Vec<(&'a Tally, Option<u64>)> {
        let state = &mut *self.state.lock();
        let mut taken = Vec::new();
        for ((proof, tally), count) in audit.ledgers.iter().zip(counts) {
            if let Some(at) = state.ledgers.iter().position(|(it, _)| it.key() == proof.key()) {
                state.ledgers.remove(at);
                taken.push((tally, count));
            }
        }
        if state.others.is_shared_with(&audit.others) {
            state.others = Tally::default();
            taken.push((&audit.others, None));
        }
        taken
    }
}

struct Audit {
    link: Arc<Link>,
    node: String,
    suspected: Instant,
    occasion: Occasion,
    ledgers: Vec<(Proof, Tally)>,
    others: Tally,
}

impl Audit {
    async fn run(mut self, losses: Arc<Losses>) {
        if self.occasion != Occasion::Superseded && !self.has_another_server().await {
            return;
        }
        let count_of = async |proof| Proof::count_in(&self.link.read_ledger(proof).await?);
        let reads: Vec<_> = self.ledgers.iter().map(|(proof, _)| count_of(proof)).collect();
        let counts = join_all(reads).await;
        let tallies = losses.take(&self, counts);
        let since = self.suspected.checked_sub(MEMORY);
        let shortfall = ledger::shortfall(tallies.into_iter(), since);
        if shortfall != Shortfall::default() {
            self.link.host.env().observer.writes_lost(self.node, shortfall);
        }
    }

    /// Asks who the server is, and keeps only the ledgers of other processes. Says whether there is
    /// anything left to audit.
    async fn has_another_server(&mut self) -> bool {
        let Some(who) = self.ledgers.iter().find_map(|(proof, _)| proof.id_request()) else {
            return self.occasion == Occasion::CameBack;
        };
        let (key, mut request) = (self.link.host.new_key(None).unwrap_or_default(), Vec::new());
        who.write(&mut request, &key);
        let Some(identity) = self.link.ask_holder(&key, &request).await else { return false };
        self.ledgers.retain(|(proof, _)| !proof.was_acknowledged_by(&identity));
        !self.ledgers.is_empty()
    }
}

impl Link {
    /// Whether the ledger of `proof` shows that its present server does not have those writes.
    pub(crate) async fn lacks(self: &Arc<Self>, proof: &Proof) -> bool {
        self.read_ledger(proof).await.is_some_and(|reply| proof.is_lacking_in(&reply))
    }

    async fn read_ledger(self: &Arc<Self>, proof: &Proof) -> Option<Bytes> {
        let mut request = Vec::new();
        proof.write_audit(&mut request);
        self.ask_holder(proof.key(), &request).await
    }

    /// Asks the server that has `key` now, until it says neither "not here" nor "not now". It gives
    /// up when the ledgers may have expired.
    async fn ask_holder(self: &Arc<Self>, key: &[u8], request: &[u8]) -> Option<Bytes> {
        let (env, end, mut pace) = (self.host.env(), clock::now() + MEMORY, PACE);
        let mut route = self.host.clone().ledger_route(self, key);
        while clock::now() < end && !env.closing.is_cancelled() {
            let (via, asking) = route.next();
            if let Ok(reply) = via.ask(Kind::Audit, asking, request).await {
                match resp::error_text(&reply) {
                    Some(error) if ErrorClass::of(error).is_transient_or_redirect() => {
                        route.follow(error)
                    }
                    _ => return Some(reply),
                }
            }
            tokio::time::sleep(pace.next().unwrap_or_default()).await;
        }
        None
    }
}
