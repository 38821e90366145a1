//! A writer raises version numbers directly on the servers, while readers read near copies and the
//! topology is abused. Each near hit is then held against the time at which its value was replaced.

use std::{
    convert::Infallible,
    future::ready,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use redonce::{Cache, CacheOptions, ConfigBuilder, Source};
use redonce_testkit::{
    Cluster, Fault, Member, Relay, Sentinels, Server, eventually, eventually_async,
};
use tokio::task::JoinHandle;

use crate::support::*;

const KEYS: usize = 12;
const SILENCE: Duration = ms(400);

fn key(at: usize) -> String {
    format!("redonce:cache:rows:{at}")
}

/// Stores `version` as an entry of format 1 that is fresh for ever. As `Cache::set` does, it ends
/// the lease, or a load that is under way would put an older version back.
fn store(connection: &mut redis::Connection, at: usize, version: u64) -> bool {
    let (far, json) = ((1u64 << 50).to_be_bytes(), version.to_string());
    let entry = [&[1, 1][..], &version.to_be_bytes(), &far, &far, &[0; 4], json.as_bytes()];
    let mut change = redis::pipe();
    change.atomic().hset(key(at), "entry", entry.concat()).hdel(key(at), "lease");
    change.exec(connection).is_ok()
}

/// The time before a read, its key, and the version that it gave.
type Hit = (Instant, usize, u64);

#[derive(Default)]
struct History {
    /// What a loader gets: each key's latest version.
    database: [AtomicU64; KEYS],
    /// For each key, the versions that a server has acknowledged, and when.
    written: Mutex<[Vec<(u64, Instant)>; KEYS]>,
    hits: Mutex<Vec<Hit>>,
    own_writes: AtomicU64,
    stop: AtomicBool,
}

struct Run {
    history: Arc<History>,
    readers: Vec<Cache<u64>>,
    tasks: Vec<JoinHandle<()>>,
}

impl Run {
    /// Two processes read, one in each protocol.
    fn start(url: &str, set: impl Fn(ConfigBuilder) -> ConfigBuilder) -> Self {
        let near = |cache: CacheOptions| {
            cache.near(true).near_silence(SILENCE).near_age(10 * AGES).early_refresh(0.0)
        };
        let reader = |protocol| {
            let config = |config| set(config).command_timeout(ms(500)).cache("rows", near);
            client(format!("{url}?protocol={protocol}"), config).cache("rows").unwrap()
        };
        let (history, readers) =
            (Arc::<History>::default(), ["resp2", "resp3"].map(reader).to_vec());
        let mut tasks = Vec::new();
        for (seed, cache) in (0..).zip(&readers) {
            tasks.push(tokio::spawn(read_on(history.clone(), cache.clone(), seed)));
            tasks.push(tokio::spawn(read_own_writes(history.clone(), cache.clone(), seed)));
        }
        Self { history, readers, tasks }
    }

    /// Raises every key's version on whichever of `servers` takes it.
    fn write(&self, servers: &[&Server]) -> Vec<redis::Connection> {
        let mut connections: Vec<_> = servers.iter().map(|it| it.connection().unwrap()).collect();
        for at in 0..KEYS {
            let version = self.history.database[at].fetch_add(1, SeqCst) + 1;
            if connections.iter_mut().any(|connection| store(connection, at, version)) {
                self.history.written.lock()[at].push((version, Instant::now()));
            }
        }
        connections
    }

    /// The same, and the replica of `servers[primary]` has it. A version that a failover loses would
    /// make the server's own value look stale.
    fn write_before_failover(&self, servers: &[&Server], primary: usize) {
        let mut wait = redis::cmd("WAIT");
        assert_eq!(wait.arg(1).arg(0).query(&mut self.write(servers)[primary]), Ok(1));
    }

    /// Goes on writing for longer than the bound, so that a copy which has missed a change shows.
    async fn write_for_a_while(&self, servers: &[&Server]) {
        let end = Instant::now() + SILENCE * 3 / 2;
        while Instant::now() < end {
            meanwhile(|| self.write(servers));
            tokio::time::sleep(ms(40)).await;
        }
    }

    /// Returns when every reader has a near copy of every key, and it is the server's value.
    async fn agree(&self) {
        for (cache, at) in self.readers.iter().flat_map(|it| (0..KEYS).map(move |at| (it, at))) {
            let latest = self.history.database[at].load(SeqCst);
            let agrees = async || {
                let found = cache
                    .lookup(&at.to_string(), move || ready(Ok::<_, Infallible>(Some(latest))))
                    .await;
                found.is_ok_and(|found| (found.value, found.source) == (Some(latest), Source::Near))
            };
            eventually_async("the readers agree with the server", agrees).await;
        }
    }

    async fn judge(self) {
        self.agree().await;
        let history = &self.history;
        eventually("there is enough to judge", || {
            history.hits.lock().len() > 2000 && history.own_writes.load(SeqCst) > 20
        })
        .await;
        history.stop.store(true, SeqCst);
        futures_util::future::try_join_all(self.tasks).await.unwrap();

        let (hits, written) = (history.hits.lock(), history.written.lock());
        let staleness = |&(asked, at, version): &Hit| {
            let replaced = written[at].iter().find(|(newer, _)| *newer > version)?.1;
            Some(asked.saturating_duration_since(replaced))
        };
        let worst = hits.iter().filter_map(staleness).max().unwrap();
        println!("{} near hits, the stalest by {worst:?}", hits.len());
        assert!(worst <= SILENCE, "a near copy was served {worst:?} after its key had changed");
    }
}

async fn read_on(history: Arc<History>, cache: Cache<u64>, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    while !history.stop.load(SeqCst) {
        // Each on a task of its own, so that one which waits for Redis hides no stale copy.
        let (history, cache, at) = (history.clone(), cache.clone(), rng.usize(..KEYS));
        tokio::spawn(async move {
            let (asked, database) = (Instant::now(), history.clone());
            let load = move || ready(Ok::<_, Infallible>(Some(database.database[at].load(SeqCst))));
            let found = cache.lookup(&at.to_string(), load).await.ok();
            let hit = found.filter(|found| found.source == Source::Near).and_then(|it| it.value);
            history.hits.lock().extend(hit.map(|version| (asked, at, version)));
        });
        tokio::time::sleep(ms(1)).await;
    }
}

async fn read_own_writes(history: Arc<History>, cache: Cache<u64>, seed: u64) {
    let key = format!("own:{seed}");
    for version in (1..).take_while(|_| !history.stop.load(SeqCst)) {
        let was_set = cache.set(&key, &version).await.is_ok();
        for _ in (0..3).filter(|_| was_set) {
            let found = cache.lookup(&key, move || ready(Ok::<_, Infallible>(Some(version)))).await;
            // A failover can lose the write, and then Redis itself gives the older value.
            let Ok(found) = found else { break };
            if found.value != Some(version) {
                assert_eq!(found.source, Source::Fresh, "a copy hid the caller's own write");
                break;
            }
            history.own_writes.fetch_add(1, SeqCst);
        }
        tokio::time::sleep(ms(10)).await;
    }
}

fn servers(members: &[Member], but: Option<usize>) -> Vec<&Server> {
    members
        .iter()
        .enumerate()
        .filter(|(at, _)| Some(*at) != but)
        .map(|(_, it)| &it.server)
        .collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_near_hit_is_staler_than_the_bound_through_cuts_stalls_expiry_and_eviction() {
    let server = Server::builder().config("maxmemory-policy allkeys-random").start();
    let relay = Relay::to(&server).await;
    let run = Run::start(&relay.url(), |config| config);
    let cuts = [Fault::CutRequest, Fault::CutReply, Fault::HalveReply, Fault::DelayReply(ms(30))];
    for trouble in 0..7 {
        run.write(&[&server]);
        run.agree().await;
        let faults = relay.faults();
        match trouble {
            0 => relay.inject_randomly(&cuts, "", 0.1, 1),
            1 => relay.reset_open().await,
            2 => relay.silence_open(),
            3 => relay.inject_randomly(&[Fault::DelayReply(2 * SILENCE)], "", 1.0, 1),
            // The keys go with no write that would be told of, and the next loads get new versions.
            _ => {
                run.history.database.iter().for_each(|version| _ = version.fetch_add(1, SeqCst));
                match trouble {
                    4 => (0..KEYS).for_each(|at| server.run(&format!("PEXPIRE {} 20", key(at)))),
                    5 => server.run("FLUSHALL"),
                    _ => {
                        server.run("CONFIG SET maxmemory 1");
                        let are_gone =
                            || server.query::<Vec<String>>("KEYS *rows:[0-9]*").is_empty();
                        eventually("the keys are evicted", are_gone).await;
                        server.run("CONFIG SET maxmemory 0");
                        assert_ne!(server.info("evicted_keys").unwrap(), "0");
                    }
                }
                run.agree().await;
            }
        }
        run.write_for_a_while(&[&server]).await;
        assert!(trouble > 3 || relay.faults() > faults, "trouble {trouble} did not strike");
        relay.heal();
    }
    run.judge().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_near_hit_is_staler_than_the_bound_through_slot_moves_and_cluster_failovers() {
    let cluster = Cluster::start(3, 1);
    let (members, run) = (cluster.members(), Run::start(&cluster.url(), |config| config));
    let all = servers(members, None);
    for kill in [true, false] {
        for at in 0..3 {
            run.write(&all);
            run.agree().await;
            meanwhile(|| cluster.move_slot(cluster.slot(&key(at))));
            run.write_for_a_while(&all).await;
        }
        let slot = cluster.slot(&key(0));
        let victim = cluster.owner(slot);
        meanwhile(|| run.write_before_failover(&all, victim));
        run.agree().await;
        if kill {
            members[victim].server.kill()
        } else {
            members[victim].server.freeze()
        }
        meanwhile(|| cluster.await_failover(slot, victim));
        run.write_for_a_while(&servers(members, Some(victim))).await;
        meanwhile(|| {
            if kill {
                members[victim].server.restart()
            } else {
                members[victim].server.thaw()
            }
            cluster.settle();
        });
    }
    run.write(&all);
    run.judge().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_near_hit_is_staler_than_the_bound_through_sentinel_failovers() {
    let set_up = Sentinels::start();
    let run =
        Run::start("redis://unused", |config| config.sentinel(Sentinels::MASTER, set_up.nodes()));
    for kill in [true, false] {
        meanwhile(|| set_up.settle());
        let victim = set_up.primary();
        let (old, new) = (&set_up.members()[victim].server, &set_up.members()[1 - victim]);
        meanwhile(|| run.write_before_failover(&[old], 0));
        run.agree().await;

        if kill {
            old.kill()
        } else {
            old.freeze()
        }
        meanwhile(|| set_up.await_failover(victim));
        run.write_for_a_while(&[&new.server]).await;
        run.agree().await;

        meanwhile(|| if kill { old.restart() } else { old.thaw() });
        old.run(&format!("REPLICAOF 127.0.0.1 {}", new.relay.addr().port()));
    }
    run.judge().await;
}
