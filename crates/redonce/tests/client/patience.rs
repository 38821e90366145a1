//! Calls wait while their server is away, or can't serve yet.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use redis::{AsyncCommands, RedisError};
use redonce::{BreakerState, Cause, Client, ConfigBuilder, EventKind, Outcome};
use redonce_testkit::{Cluster, Fault, Relay, Sentinels, Server, eventually, free_port};
use tokio::task::JoinHandle;

use crate::support::*;

/// The defaults, but for a deadline that a slow machine does not reach.
fn long_deadline(config: ConfigBuilder) -> ConfigBuilder {
    config.deadline(AGES)
}

/// Workers that make every kind of call, until they are told to stop.
struct Load {
    stop: Arc<AtomicBool>,
    sold: Arc<AtomicI64>,
    workers: Vec<JoinHandle<Vec<RedisError>>>,
}

impl Load {
    async fn start(client: &Client) -> Self {
        let (stop, sold) = (Arc::<AtomicBool>::default(), Arc::<AtomicI64>::default());
        let large = format!("SET {{k}}large {}", "x".repeat(50_000));
        let lines = [
            "INCR {k}sold",
            "INCR {k}sold",
            "GET {k}sold",
            &large,
            "EVAL return(redis.call('incr',KEYS[1])) 1 {k}other",
            "BLPOP {k}jobs 0.05",
            "XREAD BLOCK 50 STREAMS {k}stream $",
            "DBSIZE",
        ];
        let work = |line: &str| {
            let (client, stop, sold, line) =
                (client.clone(), stop.clone(), sold.clone(), line.to_owned());
            tokio::spawn(async move {
                let mut errors = Vec::new();
                while !stop.load(Relaxed) {
                    match query::<()>(&client, &line).await {
                        Ok(()) if line.starts_with("INCR") => _ = sold.fetch_add(1, Relaxed),
                        Ok(()) => {}
                        Err(error) => errors.push(error),
                    }
                    tokio::time::sleep(ms(5)).await;
                }
                errors
            })
        };
        let workers = lines.map(work).into();
        let load = Self { stop, sold, workers };
        load.goes_on().await;
        load
    }

    async fn goes_on(&self) {
        let before = self.sold.load(Relaxed);
        eventually("more is sold", || self.sold.load(Relaxed) > before + 40).await;
    }

    /// How many sales were acknowledged. Only a write whose ledger did not survive may have failed.
    async fn finish(self) -> i64 {
        self.goes_on().await;
        self.stop.store(true, Relaxed);
        for error in join_all(self.workers).await.into_iter().flat_map(Result::unwrap) {
            assert_ended(&error, Outcome::Unknown, Cause::ReceiptLost);
        }
        self.sold.load(Relaxed)
    }
}

async fn breaker_opens(client: &Client) {
    eventually("the breaker has opened", || client.stats().breaker_openings > 0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_restart_fails_no_call() {
    let server = Server::builder().config("appendonly yes").config("appendfsync always").start();
    let client = client(server.url(), long_deadline);
    let load = Load::start(&client).await;

    server.kill();
    breaker_opens(&client).await;
    meanwhile(|| server.restart());

    assert_eq!(load.finish().await, server.get("{k}sold"));
    assert_eq!((client.stats().unprotected, client.stats().unknown), (0, 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_sentinel_failover_fails_no_call() {
    for upset in [Server::kill, Server::freeze] {
        let set_up = meanwhile(Sentinels::start);
        let client = client("redis://unused", |config| {
            long_deadline(config)
                .command_timeout(ms(200))
                .sentinel(Sentinels::MASTER, set_up.nodes())
        });
        let load = Load::start(&client).await;

        upset(&set_up.members()[0].server);
        meanwhile(|| set_up.await_failover(0));

        load.finish().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cluster_failover_fails_no_call() {
    for upset in [Server::kill, Server::freeze] {
        let cluster = meanwhile(|| Cluster::start(3, 1));
        // As by default, so that the other nodes say CLUSTERDOWN meanwhile.
        for member in cluster.members() {
            member.server.run("CONFIG SET cluster-require-full-coverage yes");
        }
        let client = client(cluster.url(), |config| long_deadline(config).command_timeout(ms(200)));
        let load = Load::start(&client).await;

        let slot = cluster.slot("k");
        let owner = cluster.owner(slot);
        let successor = &cluster.members()[owner + 3];
        upset(&cluster.members()[owner].server);
        eventually("its replica has taken over", || successor.is_primary()).await;

        load.finish().await;
    }
}

#[tokio::test]
async fn while_the_server_loads_one_call_asks_for_all_and_they_go_on_in_their_order() {
    let server = Server::builder().config("replica-serve-stale-data no").start();
    let client = client(server.url(), |config| long_deadline(config).retry_budget(0.0));
    let () = query(&client, "DEL list").await.unwrap();
    server.run(&format!("REPLICAOF 127.0.0.1 {}", free_port().unwrap()));
    let first = spawn::<()>(&client, "GET k");
    eventually("it waits", || client.stats().waiting == 1 || first.is_finished()).await;

    let pushes: Vec<_> =
        (0..500).map(|n| spawn::<()>(&client, &format!("RPUSH list {n}"))).collect();
    eventually("it has asked a few times", || errors(&server, "MASTERDOWN") >= 4).await;
    assert!(!first.is_finished());
    assert!(errors(&server, "MASTERDOWN") + errors(&server, "READONLY") < 50);
    server.run("REPLICAOF NO ONE");

    for call in pushes.into_iter().chain([first]) {
        call.await.unwrap().unwrap();
    }
    assert_eq!(server.query::<Vec<usize>>("LRANGE list 0 -1"), Vec::from_iter(0..500));
    assert_eq!((client.stats().retries, client.stats().waiting), (0, 0));
}

#[tokio::test]
async fn from_the_end_of_patience_calls_fail_at_once_until_one_is_served() {
    let (_server, relay, client) =
        setup(|config| long_deadline(config).breaker_patience(ms(300))).await;
    relay.reset_new();
    relay.reset_open().await;

    let waiting: Vec<_> = (0..20).map(|_| spawn::<()>(&client, "INCR n")).collect();
    for call in waiting {
        assert_eq!(Outcome::of(&call.await.unwrap().unwrap_err()), Outcome::NotExecuted);
    }

    // Through many failed dials, each call ends in its first poll.
    let dials = relay.accepted();
    while relay.accepted() < dials + 24 {
        let error = query::<()>(&client, "INCR n").now_or_never().unwrap().unwrap_err();
        assert_ended(&error, Outcome::NotExecuted, Cause::BreakerOpen);
        tokio::time::sleep(ms(5)).await;
    }

    relay.heal();
    while query::<()>(&client, "INCR n").await.is_err() {
        tokio::time::sleep(ms(5)).await;
    }
    relay.reset_new();
    relay.reset_open().await;
    let call = spawn::<()>(&client, "GET n");
    eventually("a new outage holds calls again", || client.stats().waiting == 1).await;
    call.abort();
}

#[tokio::test]
async fn no_more_than_max_waiting_calls_wait_and_a_dropped_one_leaves_its_place() {
    let (server, relay, client) = setup(|config| long_deadline(config).max_waiting(100)).await;
    relay.refuse_new().await;
    relay.reset_open().await;
    let first = spawn::<()>(&client, "INCR dropped");
    eventually("it waits", || client.stats().waiting == 1 || first.is_finished()).await;

    let calls: Vec<_> = (0..1000).map(|_| spawn::<()>(&client, "INCR n")).collect();
    eventually("the excess has failed", || client.stats().not_executed >= 900).await;
    first.abort();
    assert!(first.await.unwrap_err().is_cancelled());
    relay.heal();

    let results = join_all(calls).await.into_iter().map(Result::unwrap);
    let failed: Vec<_> = results.filter_map(Result::err).collect();
    for error in &failed {
        assert_ended(error, Outcome::NotExecuted, Cause::QueueFull);
    }
    assert!((900..=901).contains(&failed.len()));
    assert_eq!((server.get("n"), server.get("dropped")), (1000 - failed.len() as i64, 0));
}

#[tokio::test]
async fn a_server_that_has_never_answered_is_not_waited_for() {
    let client = client(format!("redis://127.0.0.1:{}", free_port().unwrap()), long_deadline);
    let error = failure(&client, "GET k").await;
    assert_ended(&error, Outcome::NotExecuted, Cause::ConnectFailed);
}

#[tokio::test]
async fn a_busy_script_holds_calls_but_not_the_command_that_ends_it() {
    let server = Server::builder().config("lua-time-limit 10").start();
    let client = client(server.url(), |config| patient(config).max_retries(0));
    let () = query(&client, "DEL n").await.unwrap();
    let mut culprit = server.connection().unwrap();
    let script = redis::cmd("EVAL").arg("while true do end").arg(0).get_packed_command();
    culprit.send_packed_command(&script).unwrap();
    eventually("it is busy", || server.try_query::<()>("GET k").is_err()).await;

    let call = spawn::<i64>(&client, "INCR n");
    eventually("it waits", || client.stats().waiting == 1 || call.is_finished()).await;
    assert_eq!(failure(&client, "PING").await.code(), Some("BUSY"));
    let () = query(&client, "SCRIPT KILL").await.unwrap();

    assert_eq!(call.await.unwrap().unwrap(), 1);
}

#[tokio::test]
async fn an_endless_script_that_only_reads_can_be_killed() {
    let server = Server::builder().config("lua-time-limit 10").start();
    let (culprit, operator) = (client(server.url(), patient), client(server.url(), patient));
    operator.warm_up().await.unwrap();
    let endless = redis::Script::new("while not redis.call('get', KEYS[1]) do end");
    let (mut conn, mut script) = (culprit.clone(), endless.prepare_invoke());
    let kill = async {
        eventually("it is busy", || server.try_query::<()>("GET k").is_err()).await;
        query::<()>(&operator, "SCRIPT KILL").await.unwrap();
    };

    let (result, ()) = tokio::join!(script.key("k").invoke_async::<()>(&mut conn), kill);

    assert!(result.unwrap_err().to_string().contains("killed"));
}

#[tokio::test]
async fn a_demoted_primary_holds_only_writes_until_its_name_leads_to_the_new_one() {
    let (old, relay, client) = setup(|config| patient(config).max_retries(0)).await;
    let new = Server::start();
    old.run("SET k 7");
    old.run(&format!("REPLICAOF 127.0.0.1 {}", free_port().unwrap()));

    let write = spawn::<i64>(&client, "INCR n");
    // Redis 6 does not count the errors inside a script.
    let is_refused = || match old.version() {
        (..7, _) => client.stats().waiting == 1,
        _ => errors(&old, "READONLY") >= 2,
    };
    eventually("it was refused", || is_refused() || write.is_finished()).await;
    assert_eq!(query::<i64>(&client, "GET k").await.unwrap(), 7);
    relay.retarget(&new);

    assert_eq!((write.await.unwrap().unwrap(), new.get("n")), (1, 1));
    assert_eq!(client.stats().unprotected, 0);
}

#[tokio::test]
async fn a_call_that_the_server_still_refuses_at_its_end_gets_the_servers_error() {
    let server = Server::builder().config("replica-serve-stale-data no").start();
    let clients = [
        client(server.url(), |config| config.deadline(ms(400)).command_timeout(ms(399))),
        client(server.url(), |config| patient(config).breaker_patience(ms(100))),
        client(server.url(), |config| patient(config).breaker_patience(Duration::ZERO)),
    ];
    for client in &clients {
        let () = query(client, "DEL n").await.unwrap();
    }
    server.run(&format!("REPLICAOF 127.0.0.1 {}", free_port().unwrap()));

    for (setting, line) in [("no", "GET n"), ("yes", "INCR n")] {
        server.run(&format!("CONFIG SET replica-serve-stale-data {setting}"));
        let direct = server.try_query::<()>(line).unwrap_err();
        for client in &clients {
            let error = failure(client, line).await;
            assert_eq!(
                (error.to_string(), Outcome::of(&error)),
                (direct.to_string(), Outcome::Rejected)
            );
        }
    }
}

#[tokio::test]
async fn a_script_that_only_reads_and_says_loading_is_answered_and_holds_nobody() {
    let server = Server::start();
    if server.version() < (7, 0) {
        return;
    }
    let mut client = client(server.url(), long_deadline);
    for words in ["LOADING soon", "BUSY now", "READONLY mine"] {
        let script = format!("return redis.error_reply('{words}')");
        let call = redis::cmd("EVAL_RO").arg(script).arg(0).exec_async(&mut client).await;
        assert_eq!(call.unwrap_err().code(), words.split(' ').next());
    }
    assert_eq!((server.calls("eval_ro"), client.stats().retries), (3, 0));
}

#[tokio::test]
async fn a_server_that_has_just_answered_late_is_tried() {
    for patience in [Duration::ZERO, AGES] {
        let server = Server::start();
        let relay = Relay::to(&server).await;
        let mut client = client(relay.url(), |config| {
            let config = long_deadline(config).breaker_patience(patience);
            config.command_timeout(ms(100)).breaker_threshold(1).breaker_cooldown(AGES)
        });
        let () = client.del("n").await.unwrap();
        let mut events = client.events();

        // Every connection stalls at a write, the one that asks about the first too.
        relay.inject_randomly(&[Fault::DelayReply(ms(600))], "redonce:", 1.0, 0);
        let late = spawn::<i64>(&client, "INCR n");
        while events.next().await.unwrap().kind != EventKind::Breaker(BreakerState::Open) {}
        relay.heal();
        assert_eq!(late.await.unwrap().unwrap(), 1);

        assert_eq!(client.get::<_, i64>("n").await.unwrap(), 1);
    }
}

#[tokio::test]
async fn a_shutdown_ends_the_calls_that_wait() {
    let (_server, relay, client) = setup(long_deadline).await;
    relay.refuse_new().await;
    relay.reset_open().await;
    let calls = ["INCR n", "GET n", "BLPOP jobs 0"].map(|line| spawn::<()>(&client, line));
    breaker_opens(&client).await;

    client.shutdown(ms(50)).await;

    for call in calls {
        assert_ended(&call.await.unwrap().unwrap_err(), Outcome::NotExecuted, Cause::Closed);
    }
}
