//! A cluster's nodes and slot map, and the task that keeps them current.

mod member;

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::join};
use member::Member;
use parking_lot::RwLock;
use redonce_core::{
    ledger::plain_text,
    resp::{self, ErrorClass},
    session::Kind,
};
use tokio::sync::{Notify, watch};

use super::map::{self, Redirect, Stretch};
use crate::{
    clock,
    config::{Address, ReadFrom},
    env::{Env, Upkeep},
    error::{Cause, Reason},
    link::BoundLink,
    net::first_success,
    node::{Node, Server},
    slot::SLOTS,
};

/// The least time between two readings, however many calls ask for one.
const GAP: Duration = Duration::from_millis(50);
/// How often the map is read while a primary is failing.
const WHILE_FAILING: Duration = Duration::from_millis(150);
/// How long a node has to answer before the next is asked as well.
const STAGGER: Duration = Duration::from_millis(100);
/// How often the primary for commands with no key is checked, while it is in use.
const KEYLESS_CHECK: Duration = Duration::from_secs(1);

const CLUSTER_SLOTS: &[u8] = b"*2\r\n$7\r\nCLUSTER\r\n$5\r\nSLOTS\r\n";

pub(super) struct Shard {
    pub(super) primary: Arc<Node>,
    pub(super) replicas: Vec<Arc<Node>>,
}

#[derive(Default)]
struct Map {
    /// For each slot, its place in `shards`. Empty until the first reading.
    owners: Vec<u16>,
    /// Includes nodes that own nothing yet, which a redirect has named.
    shards: Vec<Shard>,
    /// The primaries of the latest reading, whatever redirects have said since.
    listed: Vec<Address>,
    /// Those that the cluster does not know to have failed.
    replicas: Vec<Address>,
    /// Of the latest reading: see [`map::fingerprint`].
    fingerprint: u16,
}

impl Map {
    fn shard(&self, slot: u16) -> Option<&Shard> {
        self.shards.get(usize::from(*self.owners.get(usize::from(slot))?))
    }

    fn index_of(&self, address: &Address) -> Option<usize> {
        let is_at =
            |shard: &Shard| shard.primary.server.locator.address().as_ref() == Some(address);
        self.shards.iter().position(is_at)
    }

    /// The primaries that own a slot here, and not in `new`.
    fn losers_to(&self, new: &Self) -> Vec<Arc<Node>> {
        let owner = |map: &Self, slot| Some(Arc::as_ptr(&map.shard(slot)?.primary));
        self.owners_of(|slot| owner(self, slot) != owner(new, slot))
    }

    fn primaries(&self) -> Vec<Arc<Node>> {
        self.owners_of(|_| true)
    }

    /// The primaries that own a slot which `counts`.
    fn owners_of(&self, counts: impl Fn(u16) -> bool) -> Vec<Arc<Node>> {
        let mut owns = vec![false; self.shards.len()];
        for (slot, &owner) in (0..).zip(&self.owners) {
            if let Some(owns) = owns.get_mut(usize::from(owner)) {
                *owns |= counts(slot);
            }
        }
        self.shards
            .iter()
            .zip(owns)
            .filter(|(_, owns)| *owns)
            .map(|(shard, _)| shard.primary.clone())
            .collect()
    }
}

pub(crate) struct Cluster {
    this: Weak<Self>,
    pub(super) env: Arc<Env>,
    seeds: Vec<Address>,
    map: RwLock<Map>,
    wanted: Arc<Notify>,
    /// Whether [`any_primary`](Self::any_primary) was called since it was last checked.
    keyless_used: AtomicBool,
    /// How the latest reading went.
    readings: watch::Sender<Result<(), Reason>>,
    upkeep: Upkeep,
}

impl Cluster {
    pub(super) fn new(env: &Arc<Env>, seeds: Vec<Address>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            env: env.clone(),
            seeds,
            map: RwLock::default(),
            wanted: Arc::default(),
            keyless_used: false.into(),
            readings: watch::Sender::new(Ok(())),
            upkeep: Upkeep::default(),
        })
    }

    pub(super) fn with_shard<T>(&self, slot: u16, look: impl FnOnce(&Shard) -> T) -> Option<T> {
        self.map.read().shard(slot).map(look)
    }

    /// The nodes that own slots, in the order of their first slot.
    pub(super) fn primaries(&self) -> Vec<Arc<Node>> {
        self.map.read().primaries()
    }

    /// A node for each replica, for commands with no key. Each closes when dropped.
    pub(super) fn all_replicas(&self) -> Vec<Arc<Node>> {
        self.map.read().replicas.iter().map(|address| self.node(address, false)).collect()
    }

    pub(super) fn fingerprint(&self) -> u16 {
        self.map.read().fingerprint
    }

    /// Reads the map again, unless `node` has the same. The caller bounds the time.
    pub(super) async fn check_map_with(&self, node: &Node) {
        let reply = node.link.ask(Kind::Read, false, CLUSTER_SLOTS).await.ok();
        let theirs = reply.zip(node.server.locator.address());
        let theirs = theirs.and_then(|(reply, address)| map::stretches(&reply, &address));
        if theirs.is_none_or(|theirs| map::fingerprint(&theirs) != self.fingerprint()) {
            let _ = self.refresh().await;
        }
    }

    /// A primary for commands with no key: the first that is reachable. Every process picks the
    /// same one, which matters since a node counts only its own subscribers.
    pub(super) fn any_primary(&self) -> Option<Arc<Node>> {
        self.keyless_used.store(true, Relaxed);
        let map = self.map.read();
        let nodes = || map.shards.iter().map(|shard| &shard.primary);
        nodes().find(|node| !node.server.health.is_down()).or(nodes().next()).cloned()
    }

    pub(super) fn nodes(&self) -> Vec<Arc<Node>> {
        let map = self.map.read();
        map.shards
            .iter()
            .flat_map(|shard| shard.replicas.iter().chain([&shard.primary]))
            .cloned()
            .collect()
    }

    /// At random, so that a slot that has begun to migrate is not picked again and again.
    pub(super) fn random_slot_of(&self, address: &Address) -> Option<u16> {
        let map = self.map.read();
        let index = map.index_of(address)?;
        let is_owned = |slot: &u16| {
            map.owners.get(usize::from(*slot)).is_some_and(|&owner| usize::from(owner) == index)
        };
        // A few guesses nearly always hit, and spare a walk over every slot.
        let guess = (0..256).map(|_| fastrand::u16(..SLOTS as u16)).find(is_owned);
        guess.or_else(|| fastrand::choice((0..SLOTS as u16).filter(is_owned).collect::<Vec<_>>()))
    }

    /// Takes in a redirect that `from` gave. Returns the node that it names, and whether it is an `ASK`.
    pub(super) fn redirect(&self, error: &[u8], from: &Server) -> Option<(Arc<Node>, bool)> {
        let Redirect { ask, slot, to } = Redirect::parse(error, &from.locator.address()?)?;
        let mut map = self.map.write();
        let index = map.index_of(&to).unwrap_or_else(|| {
            map.shards.push(Shard { primary: self.node(&to, false), replicas: Vec::new() });
            map.shards.len() - 1
        });
        let node = map.shards[index].primary.clone();
        if let Some(owner) = map.owners.get_mut(usize::from(slot)).filter(|_| !ask) {
            let former = std::mem::replace(owner, index as u16);
            let former = map.shards.get(usize::from(former)).map(|shard| shard.primary.clone());
            drop(map);
            if let Some(former) = former
                && !Arc::ptr_eq(&former, &node)
            {
                former.invalidations.distrust();
                if !former.server.health.is_good() {
                    // A failover, which a `WAIT` on the new owner must know of before the next map.
                    self.env.lost_writes.note(clock::now());
                }
            }
            self.refresh_soon();
        }
        Some((node, ask))
    }

    pub(super) fn refresh_soon(&self) {
        self.upkeep.ensure(&self.env, || {
            join(
                keep_current(self.this.clone(), self.wanted.clone()),
                clock::every(KEYLESS_CHECK, self.this.clone(), check_keyless_primary),
            )
            .map(drop)
        });
        self.wanted.notify_one();
    }

    /// Waits for the next reading, which all who wait share.
    pub(super) async fn refresh(&self) -> Result<(), Reason> {
        let mut readings = self.readings.subscribe();
        self.refresh_soon();
        let _ = readings.changed().await;
        readings.borrow().clone()
    }

    fn node(&self, address: &Address, replica: bool) -> Arc<Node> {
        Node::new(
            &self.env,
            Member { address: address.clone(), cluster: self.this.clone() },
            replica,
        )
    }

    /// The first answer from any member, asking those first that have not failed us.
    async fn read(&self) -> Result<Vec<Stretch>, Reason> {
        let failing = self.nodes().into_iter().filter(|node| !node.server.health.is_good());
        let failing: Vec<_> = failing.filter_map(|node| node.server.locator.address()).collect();
        let mut members = self.env.connector.known.lock().cluster_members.clone();
        fastrand::shuffle(&mut members);
        let seeds: Vec<_> =
            self.seeds.iter().filter(|seed| !members.contains(seed)).cloned().collect();
        members.extend(seeds);
        members.sort_by_key(|member| failing.contains(member));

        let questions = members.iter().map(|member| self.ask(member)).collect();
        first_success(questions, STAGGER, Cause::ConnectFailed.into()).await
    }

    async fn ask(&self, member: &Address) -> Result<Vec<Stretch>, Reason> {
        let Env { connector, settings, .. } = &*self.env;
        let end = clock::now() + settings.connect_timeout;
        let conn = if self.seeds.contains(member) {
            clock::until(end, connector.connect(member)).await
        } else {
            clock::until(end, connector.connect_announced(member)).await
        };
        let reply = BoundLink::new(conn.ok_or(Cause::ConnectTimeout)??, None)
            .ask(CLUSTER_SLOTS, 1, end.saturating_duration_since(clock::now()))
            .await
            .map_err(|reason| reason.into_connect_failure(Cause::ConnectTimeout))?;
        if let Some(error) = resp::error_text(&reply) {
            let cause = if ErrorClass::of(error).is_transient() {
                Cause::Unavailable
            } else {
                Cause::Refused
            };
            return Err(Reason::new(
                cause,
                format_args!("CLUSTER SLOTS got: {}", plain_text(error)),
            ));
        }
        let stretches = map::stretches(&reply, member).filter(|stretches| !stretches.is_empty());
        stretches
            .ok_or_else(|| Reason::new(Cause::Unavailable, "the cluster has no slots assigned"))
    }

    fn install(&self, mut stretches: Vec<Stretch>) {
        stretches.sort_by_key(|stretch| *stretch.slots.start());
        let known: HashMap<_, _> = self
            .nodes()
            .into_iter()
            .map(|node| ((node.server.locator.address(), node.server.replica), node))
            .collect();
        let node = |address: &Address, replica| {
            known
                .get(&(Some(address.clone()), replica))
                .cloned()
                .unwrap_or_else(|| self.node(address, replica))
        };
        let reads_replicas = self.env.settings.read_from == ReadFrom::Replica;
        let fingerprint = map::fingerprint(&stretches);
        let mut new = Map { owners: vec![u16::MAX; SLOTS], fingerprint, ..Map::default() };
        for Stretch { slots, primary, replicas } in stretches {
            let index = new.index_of(&primary).unwrap_or_else(|| {
                let readable =
                    replicas.iter().filter(|_| reads_replicas).map(|replica| node(replica, true));
                new.shards
                    .push(Shard { primary: node(&primary, false), replicas: readable.collect() });
                new.listed.push(primary);
                new.replicas.extend(replicas);
                new.shards.len() - 1
            });
            new.owners.get_mut(slots).unwrap_or_default().fill(index as u16);
        }

        self.env.connector.known.lock().cluster_members = [&new.listed[..], &new.replicas].concat();
        let after = new.primaries();
        let old = std::mem::replace(&mut *self.map.write(), new);
        // A server need not tell of the keys in a slot that leaves it.
        for node in old.losers_to(&self.map.read()) {
            node.invalidations.distrust();
        }
        let before = old.primaries();
        let is_among = |node: &Arc<Node>, nodes: &[Arc<Node>]| {
            nodes.iter().any(|other| Arc::ptr_eq(node, other))
        };
        for node in known.values().filter(|node| !node.server.replica && !is_among(node, &after)) {
            if is_among(node, &before) || !node.server.health.is_good() {
                node.supersede();
            }
        }
        // A redirect may have put a promoted replica among the primaries already.
        let is_new = |node: &&Arc<Node>| {
            node.server.locator.address().is_some_and(|it| !old.listed.contains(&it))
        };
        for node in after.iter().filter(|_| !old.listed.is_empty()).filter(is_new) {
            self.env.observer.primary_changed(node.server.name());
        }
    }
}

async fn keep_current(cluster: Weak<Cluster>, wanted: Arc<Notify>) {
    let mut period = Duration::ZERO;
    loop {
        let _ = tokio::time::timeout(period, wanted.notified()).await;
        let Some(cluster) = cluster.upgrade() else { return };
        let result = cluster.read().await.map(|stretches| cluster.install(stretches));
        let failing = cluster.primaries().iter().any(|node| !node.server.health.is_good());
        period = if failing { WHILE_FAILING } else { cluster.env.config.server.refresh };
        cluster.readings.send_modify(|latest| *latest = result);
        drop(cluster);
        tokio::time::sleep(GAP).await;
    }
}

/// A command with no key gets no redirect, so nothing else would show that its node has become a
/// replica, or that an earlier primary is back.
async fn check_keyless_primary(cluster: Arc<Cluster>) {
    if !cluster.keyless_used.swap(false, Relaxed) {
        return;
    }
    for node in cluster.primaries() {
        if node.server.health.is_down() && node.server.dial().await.is_err() {
            continue;
        }
        if node.is_replica().await {
            cluster.refresh_soon();
        }
        break;
    }
}
