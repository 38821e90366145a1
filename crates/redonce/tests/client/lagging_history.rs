//! The history check with replicas that lag, while primaries are killed, frozen and cut off from them.
//!
//! `REDONCE_HISTORY=WRITES,FAILOVERS` makes the runs longer.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use redis::AsyncCommands;
use redonce::{Client, ConfigBuilder, EventKind, Outcome};
use redonce_testkit::{Cluster, Fault, Member, Sentinels, eventually, eventually_async};

use crate::{history::extent, support::*};

const LAG: Duration = ms(200);
const LISTS: u64 = 24;
/// A value of this size goes behind the native guard, also in a cluster.
const LARGE: usize = 40_000;

#[derive(Clone, Copy, Debug)]
enum Blow {
    Kill,
    Freeze,
    CutOff,
}

enum Topology {
    Sentinels(Box<Sentinels>),
    Cluster(Cluster),
}

impl Topology {
    fn members(&self) -> &[Member] {
        match self {
            Self::Sentinels(set_up) => set_up.members(),
            Self::Cluster(cluster) => cluster.members(),
        }
    }

    fn client(&self, set: impl FnOnce(ConfigBuilder) -> ConfigBuilder) -> Client {
        match self {
            Self::Sentinels(set_up) => client("redis://unused", |config| {
                set(config.sentinel(Sentinels::MASTER, set_up.nodes()))
            }),
            Self::Cluster(cluster) => client(cluster.url(), set),
        }
    }

    /// Has replication lag, and cuts some of the clients' requests and replies if it is `stormy`.
    fn set_weather(&self, stormy: bool) {
        let cuts = [Fault::CutRequest, Fault::HalveRequest, Fault::CutReply, Fault::HalveReply];
        for (seed, member) in (0..).zip(self.members()) {
            member.relay.heal();
            member.relay.lag_replicas(LAG);
            member.relay.inject_randomly(&cuts, "RPUSH", if stormy { 0.01 } else { 0.0 }, seed);
        }
    }

    /// Strikes the primary that has `key`, and returns it once its replica has taken over.
    async fn fail_over(&self, key: &str, blow: Blow) -> usize {
        let victim = match self {
            Self::Sentinels(set_up) => set_up.primary(),
            Self::Cluster(cluster) => cluster.owner(cluster.slot(key)),
        };
        let Member { server, relay, .. } = &self.members()[victim];
        let slot = server.try_query::<u16>(&format!("CLUSTER KEYSLOT {key}")).unwrap_or(0);
        // A sentinel may have it connect anew, long after a failover.
        let mut replica = String::new();
        eventually("it has a replica", || {
            replica = server.info("slave0").unwrap_or_default();
            replica.contains("state=online")
        })
        .await;
        let is_its_replica = |it: &&Member| {
            replica.contains(&format!("port={},", it.relay.addr().port()))
                || replica.contains(&format!("port={},", it.server.addr().port()))
        };
        let replica = self.members().iter().find(is_its_replica).unwrap();
        match blow {
            Blow::Kill => server.kill(),
            Blow::Freeze => server.freeze(),
            Blow::CutOff => {
                relay.cut_off_replicas();
                tokio::time::sleep(2 * LAG).await;
                match self {
                    Self::Sentinels(set_up) => set_up.sentinels()[2].run("SENTINEL FAILOVER main"),
                    Self::Cluster(_) => replica.server.run("CLUSTER FAILOVER FORCE"),
                }
            }
        }
        meanwhile(|| match self {
            Self::Sentinels(set_up) => set_up.await_failover(victim),
            Self::Cluster(cluster) => cluster.await_failover(slot, victim),
        });
        victim
    }

    /// Makes the `victim` a replica of its successor.
    async fn bring_back(&self, victim: usize, blow: Blow) {
        let server = &self.members()[victim].server;
        match blow {
            Blow::Kill => meanwhile(|| server.restart()),
            Blow::Freeze => server.thaw(),
            Blow::CutOff => {}
        }
        match self {
            Self::Sentinels(set_up) => {
                // As the sentinels would, some ten seconds later.
                let port = set_up.members()[1 - victim].relay.addr().port();
                let line = format!("REPLICAOF 127.0.0.1 {port}");
                eventually("it has loaded its data", || server.try_query::<()>(&line).is_ok())
                    .await;
                meanwhile(|| set_up.settle());
            }
            Self::Cluster(cluster) => meanwhile(|| cluster.settle()),
        }
    }
}

/// Workers that each push one new id after another.
#[derive(Default)]
struct Load {
    next: AtomicU64,
    stop: AtomicBool,
    has_large_writes: AtomicBool,
    told: Mutex<Vec<(u64, Result<(), Outcome>)>>,
    acknowledged: AtomicU64,
}

#[derive(Debug, Default, PartialEq)]
struct Harm {
    lost: u64,
    twice: u64,
    ran_though_not_executed: u64,
}

fn list(id: u64) -> String {
    format!("list:{}", id % LISTS)
}

impl Load {
    async fn work(self: Arc<Self>, mut client: Client) {
        while !self.stop.load(SeqCst) {
            let id = self.next.fetch_add(1, SeqCst);
            let is_large = id.is_multiple_of(307) && self.has_large_writes.load(SeqCst);
            let item = format!("{id}{}", " ".repeat(if is_large { LARGE } else { 0 }));
            let result = client.rpush(list(id), item).await.map_err(|it| Outcome::of(&it));
            self.told.lock().push((id, result));
            self.acknowledged.fetch_add(result.is_ok().into(), SeqCst);
            tokio::time::sleep(ms(fastrand::u64(10..30))).await;
        }
    }

    async fn acknowledges(&self, more: u64) {
        let goal = self.acknowledged.load(SeqCst) + more;
        eventually("writes are acknowledged", || self.acknowledged.load(SeqCst) >= goal).await;
    }

    /// Holds what the workers have been told so far against the lists.
    async fn harm(&self, auditor: &Client) -> Harm {
        let (told, mut runs, mut harm) =
            (self.told.lock().clone(), HashMap::new(), Harm::default());
        for id in 0..LISTS {
            let items: Vec<String> = auditor.clone().lrange(list(id), 0, -1).await.unwrap();
            for item in items {
                *runs.entry(item.trim_end().parse::<u64>().unwrap()).or_insert(0) += 1;
            }
        }
        for (id, result) in told {
            let runs = runs.get(&id).copied().unwrap_or(0);
            harm.twice += u64::from(runs > 1);
            harm.lost += u64::from(result.is_ok() && runs == 0);
            harm.ran_though_not_executed +=
                u64::from(result == Err(Outcome::NotExecuted) && runs > 0);
        }
        harm
    }
}

async fn endure(topology: Topology, replicas: u32) {
    let (writes, failovers) = extent();
    let client = topology.client(|config| config.replicas(replicas));
    let (auditor, load) = (topology.client(patient), Arc::new(Load::default()));
    // Each waits for the lag at every write, or does not.
    let workers = if replicas > 0 { 256 } else { 16 };
    let workers: Vec<_> =
        (0..workers).map(|_| tokio::spawn(load.clone().work(client.clone()))).collect();

    let (mut before, mut exact_reports) = ((0, 0, 0), 0);
    for round in 0..failovers.max(3) {
        let blow = [Blow::Kill, Blow::CutOff, Blow::Freeze][round % 3];
        // A cut leads to a new ledger, and so does a large write in a cluster. In a calm round, every
        // ledger has had time to reach the replica.
        let is_calm = replicas == 0 && round % 4 < 2;
        topology.set_weather(!is_calm);
        let is_cluster = matches!(topology, Topology::Cluster(_));
        load.has_large_writes.store(!(is_calm && is_cluster), SeqCst);
        load.acknowledges(800).await;

        let mut events = client.events();
        let victim = topology.fail_over(&list(round as u64), blow).await;
        let changed =
            async { while events.next().await.unwrap().kind != EventKind::PrimaryChanged {} };
        tokio::time::timeout(AGES, changed).await.expect("the client has left the old primary");
        topology.bring_back(victim, blow).await;
        load.acknowledges(100).await;

        let harm = load.harm(&auditor).await;
        let reported =
            || (client.stats().writes_lost - before.1, client.stats().writes_unproven - before.2);
        let truth = harm.lost - before.0;
        eventually_async("the loss is reported", async || reported().0 + reported().1 >= truth)
            .await;
        let (lost, unproven) = reported();
        println!("{blow:?}: {truth} lost, reported as {lost} lost and {unproven} unproven");
        assert!(lost <= truth, "{lost} were reported, and {truth} are lost");
        exact_reports += usize::from(truth > 0 && unproven == 0);
        before = (harm.lost, before.1 + lost, before.2 + unproven);
    }
    while load.acknowledged.load(SeqCst) < writes as u64 {
        load.acknowledges(100).await;
    }
    load.stop.store(true, SeqCst);
    futures_util::future::try_join_all(workers).await.unwrap();

    let (harm, stats) = (load.harm(&auditor).await, client.stats());
    println!("{harm:?} in {:?} acknowledged writes\n{stats:?}", load.acknowledged);
    assert!(stats.recovered > 0, "no reply was cut");
    if replicas > 0 {
        assert_eq!((harm, stats.writes_lost), (Harm::default(), 0));
    } else {
        assert_eq!(harm, Harm { lost: before.0, ..Harm::default() });
        assert!(exact_reports > 0, "no loss was reported to the write");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn under_sentinels_no_write_that_a_replica_has_confirmed_is_lost() {
    endure(Topology::Sentinels(Sentinels::start().into()), 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn in_a_cluster_no_write_that_a_replica_has_confirmed_is_lost() {
    endure(Topology::Cluster(Cluster::start(3, 1)), 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn under_sentinels_the_writes_that_a_failover_loses_are_counted() {
    endure(Topology::Sentinels(Sentinels::start().into()), 0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn in_a_cluster_the_writes_that_a_failover_loses_are_counted() {
    endure(Topology::Cluster(Cluster::start(3, 1)), 0).await;
}
