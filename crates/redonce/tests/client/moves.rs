//! A failover in which the old primary stays up, and goes on answering those who stay.

use redonce::{Cause, ConfigBuilder, Outcome};
use redonce_testkit::{
    Cluster, Fault, Relay, Sentinels, Server, eventually, eventually_async, free_port,
};

use crate::{dedicated::payload, support::*};

/// A worker with protected pops and one with bare ones.
struct Workers([tokio::task::JoinHandle<redis::RedisResult<(String, String)>>; 2]);

impl Workers {
    async fn wait_on(
        server: &Server,
        url: &str,
        set: impl Fn(ConfigBuilder) -> ConfigBuilder,
    ) -> Self {
        let clients = [patient, at_most_once].map(|kind| client(url, |config| set(kind(config))));
        let workers = Self(clients.map(|client| spawn(&client, "BRPOP b 0")));
        eventually("the workers wait there", || Self::are_on(server)).await;
        workers
    }

    fn are_on(server: &Server) -> bool {
        ["blocked_clients", "tracking_clients"]
            .iter()
            .all(|it| server.info(it).as_deref() == Some("1"))
    }

    async fn get_jobs_from(self, server: &Server) {
        let has_failed = || self.0.iter().any(|worker| worker.is_finished());
        eventually("they move, or fail", || has_failed() || Self::are_on(server)).await;
        server.run("RPUSH b job job");
        for worker in self.0 {
            assert_eq!(worker.await.unwrap().unwrap().1, "job");
        }
    }
}

#[tokio::test]
async fn readers_workers_and_subscribers_follow_an_address_to_its_new_primary() {
    let [old, new] = [Server::start(), Server::start()];
    let relay = Relay::to(&old).await;
    let reader = client(relay.url(), |config| patient(config).idle_check(ms(200)));
    old.run("SET home 1");
    new.run("SET home 2");
    let mut subscriber = reader.subscriber();
    subscriber.subscribe("news").await.unwrap();
    assert_eq!(query::<i64>(&reader, "GET home").await.unwrap(), 1);
    let workers = Workers::wait_on(&old, &relay.url(), |config| config.idle_check(ms(200))).await;

    relay.retarget(&new);
    old.run(&format!("REPLICAOF 127.0.0.1 {}", free_port().unwrap()));

    eventually_async("reads move", async || query(&reader, "GET home").await == Ok(2)).await;
    workers.get_jobs_from(&new).await;
    assert_eq!(payload(&mut subscriber).await, "gap");
    new.run("PUBLISH news hello");
    assert_eq!(payload(&mut subscriber).await, "hello");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_worker_follows_the_sentinels_to_the_new_primary() {
    let set_up = Sentinels::start();
    let sentinels = |config: ConfigBuilder| config.sentinel(Sentinels::MASTER, set_up.nodes());
    let workers = Workers::wait_on(&set_up.members()[0].server, "redis://unused", sentinels).await;

    set_up.sentinels()[0].run(&format!("SENTINEL FAILOVER {}", Sentinels::MASTER));

    workers.get_jobs_from(&set_up.members()[1].server).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_worker_follows_a_clusters_planned_failover() {
    let cluster = Cluster::start(3, 1);
    let (old, new) = (&cluster.members()[0].server, &cluster.members()[3].server);
    let workers = Workers::wait_on(old, &cluster.url(), |config| config).await;

    new.run("CLUSTER FAILOVER");
    meanwhile(|| cluster.await_failover(cluster.slot("b"), 0));

    workers.get_jobs_from(new).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn after_a_failover_each_write_of_a_pipeline_is_judged_by_its_own_keys() {
    let cluster = Cluster::start(3, 1);
    let (first, replica) = (&cluster.members()[0], &cluster.members()[3]);
    let mut client = client(cluster.url(), patient);
    // Both keys are the first primary's, in two slots.
    let () = query(&client, "DEL b f").await.unwrap();
    assert_eq!(query::<i64>(&client, "WAIT 1 0").await.unwrap(), 1);
    first.relay.inject(Fault::Silence, "INCR");
    let call = tokio::spawn(async move {
        redis::pipe().incr("b", 1).incr("f", 1).exec_async(&mut client).await
    });
    first.relay.faults_reach(1).await;

    replica.server.run("CLUSTER FAILOVER");
    meanwhile(|| {
        cluster.await_failover(cluster.slot("b"), 0);
        cluster.settle();
        cluster.move_slot(cluster.slot("f"));
    });
    first.relay.reset_open().await;

    // The successor can't vouch for a slot that it no longer has, so that write is not sent again.
    assert_ended(&call.await.unwrap().unwrap_err(), Outcome::Unknown, Cause::ReceiptLost);
    assert_eq!(["b", "f"].map(|key| cluster.server_of(key).get(key)), [1, 0]);
}

#[tokio::test]
async fn a_long_pipeline_on_a_migrating_slot_is_not_sent_again_and_again() {
    let cluster = Cluster::start(3, 0);
    let mut client = client(cluster.url(), patient);
    let from = cluster.begin_migration(cluster.slot("b"), 1);
    let mut pipe = redis::pipe();
    (0..500).for_each(|n| _ = pipe.get(format!("{{b}}{n}")));

    let values: Vec<Option<i64>> = pipe.query_async(&mut client).await.unwrap();

    let asks = errors(&cluster.members()[from].server, "ASK");
    assert!(values == [None; 500] && (500..=2000).contains(&asks), "{asks}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn settling_follows_a_ledger_to_a_node_that_is_in_no_map() {
    let cluster = Cluster::start(3, 0);
    let (first, newcomer) = (&cluster.members()[0], &cluster.members()[2]);
    // A primary with no slots, as one that has just joined is.
    let slots: Vec<_> = (2 * 16384 / 3..16384).map(|slot| slot.to_string()).collect();
    eventually("nobody lists it", || {
        for member in cluster.members().iter().rev() {
            let _ = member.server.try_query::<()>(&format!("CLUSTER DELSLOTS {}", slots.join(" ")));
        }
        (0..3).all(|asked| cluster.owner_by(asked, 16383).is_none())
    })
    .await;
    let client = client(cluster.url(), |config| patient(config).cluster_refresh(ms(20)));
    let () = query(&client, "DEL b").await.unwrap();
    let ledger = ledgers(&first.server).remove(0);
    first.relay.inject(Fault::SilenceReply, "INCR");
    let call = spawn::<i64>(&client, "INCR b");
    first.relay.faults_reach(1).await;
    cluster.begin_migration(cluster.slot(&ledger), 2);
    cluster.migrate_key(&ledger, 0, 2);

    // Meanwhile the map is read many times.
    newcomer.relay.delay(ms(300));
    first.relay.reset_open().await;

    assert_eq!(call.await.unwrap().unwrap(), 1);
    assert_eq!(query::<i64>(&client, "INCR b").await.unwrap(), 2);
}
