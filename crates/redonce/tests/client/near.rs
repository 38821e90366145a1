//! Near copies, waiters that the server wakes, and clearing a cache.

use std::{collections::HashMap, convert::Infallible, future::ready};

use redonce::{Cache, CacheOptions, Source};
use redonce_testkit::{Cluster, Fault, Relay, Server, eventually, eventually_async};

use crate::{
    cache::{Database, KEY, process, read, store, value},
    observe::Scrape,
    support::*,
};

/// Only the server's word ends its copies.
fn near(cache: CacheOptions) -> CacheOptions {
    cache.near(true).near_silence(AGES).near_age(AGES)
}

async fn becomes_near(cache: &Cache<String>, key: &str, row: &'static str) {
    let is_near = async || read(cache, key, row).await == (row.into(), Source::Near);
    eventually_async("there is a near copy", is_near).await;
}

#[tokio::test]
async fn a_near_hit_asks_nothing_until_the_server_says_that_the_key_changed() {
    for protocol in ["resp2", "resp3"] {
        let server = Server::start();
        let url = format!("{}?protocol={protocol}", server.url());
        let (scrape, cache) = Scrape::of(|| process(url, near));
        store(&server, KEY, true, r#""old""#);
        assert_eq!(read(&cache, "k", "unused").await, ("old".into(), Source::Fresh));

        let reads = server.calls("hmget");
        assert_eq!(read(&cache, "k", "unused").await, ("old".into(), Source::Near));
        let rows = cache.get_many(["k"], |_| ready(Err::<HashMap<_, _>, _>("unused"))).await;
        assert_eq!((&*rows.unwrap()["k"], server.calls("hmget")), ("old", reads));

        store(&server, KEY, true, r#""new""#);
        eventually("the server has spoken", || cache.stats().invalidations == 1).await;
        assert_eq!(read(&cache, "k", "unused").await, ("new".into(), Source::Fresh));
        scrape.assert(&[
            ("redonce_cache_near_hits rows", 2),
            ("redonce_cache_invalidations rows", 1),
        ]);

        server.run("FLUSHALL");
        becomes_near(&cache, "k", "loaded").await;
    }
}

#[tokio::test]
async fn a_caller_sees_its_own_change_before_the_server_tells_of_it() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let cache = process(relay.url(), near);
    becomes_near(&cache, "k", "old").await;
    becomes_near(&cache, "other", "old").await;
    // From its next heartbeat on, the tracking connection brings nothing.
    relay.inject(Fault::SilenceReply, "*1\r\n$5\r\nHELLO");
    relay.faults_reach(1).await;

    cache.set("k", &"new".into()).await.unwrap();
    let unheard = tokio::time::timeout(ms(200), read(&cache, "k", "unused")).await;
    assert!(unheard.is_err() || unheard.is_ok_and(|(row, _)| row == "new"));
    assert_eq!(read(&cache, "other", "unused").await, ("old".into(), Source::Near));
}

#[tokio::test]
async fn copies_end_with_their_connection_and_tracking_is_renewed() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let cache = process(relay.url(), near);
    becomes_near(&cache, "k", "old").await;

    relay.reset_open().await;
    for row in ["missed", "told"] {
        store(&server, KEY, true, &format!("{row:?}"));
        becomes_near(&cache, "k", row).await;
    }
    assert!(relay.faults() > 0);
}

#[tokio::test]
async fn a_silent_connections_copies_end_after_near_silence() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let cache = process(relay.url(), |cache| near(cache).near_silence(ms(200)).local_after(ms(20)));
    becomes_near(&cache, "k", "old").await;

    relay.silence_new();
    relay.silence_open();
    tokio::time::sleep(ms(200)).await;

    assert_eq!(read(&cache, "k", "unused").await, ("old".into(), Source::Local));
    assert!(relay.faults() > 0);
}

#[tokio::test]
async fn a_copy_ends_with_its_keys_ttl_though_the_server_has_not_expired_it() {
    let server = Server::builder().config("hz 1").start();
    let cache = process(server.url(), near);
    // Among many keys with a TTL, the server is unlikely to come upon ours.
    let fill = "for i = 1, 50000 do redis.call('setex', i, 600, '') end";
    redis::cmd("EVAL").arg(fill).arg(0).exec(&mut server.connection().unwrap()).unwrap();
    store(&server, KEY, true, r#""old""#);
    server.run(&format!("PEXPIRE {KEY} 500"));
    read(&cache, "k", "unused").await;

    tokio::time::sleep(ms(510)).await;

    assert_ne!(read(&cache, "k", "new").await.1, Source::Near);
}

#[tokio::test]
async fn what_the_server_says_nothing_of_is_seen_after_near_age() {
    let server = Server::start();
    let cache = process(server.url(), |cache| near(cache).near_age(ms(300)));
    becomes_near(&cache, "k", "old").await;

    server.run("SWAPDB 0 1");
    tokio::time::sleep(ms(300)).await;

    assert_eq!(read(&cache, "k", "new").await.0, "new");
}

#[tokio::test]
async fn a_near_copy_is_refreshed_early_and_is_never_served_past_its_ttl() {
    let server = Server::start();
    let eager = process(server.url(), |cache| near(cache).ttl(AGES).early_refresh(1000.0));
    let slow = || async {
        tokio::time::sleep(ms(10)).await;
        Ok::<_, Infallible>(Some("old".to_owned()))
    };
    eager.get_or_load("early", slow).await.unwrap();
    becomes_near(&eager, "early", "new").await;

    store(&server, KEY, false, r#""old""#);
    let (cache, database) = (process(server.url(), near), Database::new());
    for _ in 0..3 {
        assert_eq!(value(database.get(&cache, "k", Ok("never"))).await, "old");
    }
    assert_eq!((cache.stats().stale, cache.stats().near_hits), (3, 0));
    database.started(1).await;
}

#[tokio::test]
async fn where_tracking_is_refused_answers_are_right_and_there_is_one_warning() {
    for refusal in ["-client", "-pttl"] {
        let (logs, _guard) = capture_logs();
        let server =
            Server::builder().config(format!("user default on nopass ~* +@all {refusal}")).start();
        let cache = process(server.url(), near);
        for row in ["a", "b", "c"] {
            store(&server, KEY, true, &format!("{row:?}"));
            for _ in 0..3 {
                assert_eq!(read(&cache, "k", "unused").await, (row.into(), Source::Fresh));
            }
        }
        let logs = logs();
        let warnings: Vec<_> = logs.lines().filter(|line| line.contains("WARN")).collect();
        assert!(matches!(warnings[..], [line] if line.contains("near copies are off")), "{logs}");
    }
}

#[tokio::test]
async fn a_waiter_is_woken_by_the_store_and_polls_only_where_tracking_is_refused() {
    for (acl, polls) in [("+@all", false), ("+@all -client", true)] {
        let server = Server::builder().config(format!("user default on nopass ~* {acl}")).start();
        let (relay, database) = (Relay::to(&server).await, Database::new());
        let (here, there) = (process(server.url(), |it| it), process(relay.url(), |it| it));
        let _loader = database.get(&here, "k", Ok("row"));
        database.started(1).await;
        let waiter = database.get(&there, "k", Ok("unused"));
        eventually("it waits", || there.stats().shared_waits == 1).await;

        let reads = server.calls("hmget");
        tokio::time::sleep(ms(300)).await;
        match polls {
            true => eventually("it polls", || server.calls("hmget") > reads + 3).await,
            false => assert!(server.calls("hmget") <= reads + 1),
        }
        database.finish.add_permits(1);

        // Its own timer would not wake it for a fifth of the lease.
        assert_eq!(tokio::time::timeout(AGES / 6, value(waiter)).await.unwrap(), "row");
    }
}

#[tokio::test]
async fn clear_removes_one_caches_values_everywhere_and_voids_its_loads() {
    let (server, database) = (Server::start(), Database::new());
    let (cache, elsewhere) = (process(server.url(), near), process(server.url(), near));
    let keys: Vec<_> = (0..2500).map(|key| key.to_string()).collect();
    let rows = |keys: Vec<String>| {
        ready(Ok::<_, Infallible>(keys.into_iter().map(|it| (it, "old".into())).collect()))
    };
    cache.get_many(&keys, rows).await.unwrap();
    becomes_near(&cache, "7", "old").await;
    becomes_near(&elsewhere, "7", "old").await;
    let slow = database.get(&elsewhere, "k", Ok("old"));
    database.started(1).await;
    server.run("MSET theirs 1 redonce:cache:rows2:k 1");

    cache.clear().await.unwrap();

    database.finish.add_permits(1);
    assert_eq!(value(slow).await, "old");
    assert_eq!(server.query::<Vec<String>>("KEYS *cache:*"), ["redonce:cache:rows2:k"]);
    assert_eq!(read(&cache, "7", "new").await.0, "new");
    becomes_near(&elsewhere, "7", "new").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn clear_takes_names_as_text_and_reaches_every_node() {
    let cluster = Cluster::start(3, 0);
    for prefix in ["[a]*:", ""] {
        let client = client(cluster.url(), |config| patient(config).key_prefix(prefix));
        let [starred, other] = ["r*", "rows"].map(|name| client.cache::<String>(name).unwrap());
        for key in 0..30 {
            read(&starred, &key.to_string(), "old").await;
        }
        read(&other, "k", "kept").await;

        starred.clear().await.unwrap();

        for key in 0..30 {
            assert_eq!(read(&starred, &key.to_string(), "new").await.0, "new", "{prefix}");
        }
        assert_eq!(read(&other, "k", "unused").await.0, "kept");
    }
}
