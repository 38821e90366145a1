//! The proxy's copies are never older than the user has allowed, and cost the server little.

use std::time::Duration;

use redonce_testkit::{Fault, Relay, Server, eventually};

use crate::{
    proxy_cached::{NIL, STEADY, caching},
    proxy_leases::lease,
    sidecar::Sidecar,
};

/// A pause soon counts as an outage, and a miss in it is soon answered.
const BRISK: &str = "local_after = '50ms'\nmax_wait = '0s'";

fn brisk(url: &str, rule: &str) -> Sidecar {
    Sidecar::start(
        url,
        &format!("timeouts.deadline = '2s'\n[[proxy.cached]]\nprefix = 'c:'\n{BRISK}\n{rule}"),
    )
}

#[tokio::test]
async fn a_pause_does_not_bring_back_what_was_loaded_here_and_changed_elsewhere() {
    for (near, change) in [(true, "DEL c:k"), (true, "SET c:k new"), (false, "DEL c:k")] {
        let server = Server::start();
        let proxy = brisk(&server.url(), &format!("near = {near}"));
        let mut client = proxy.client();
        client.ask("GET c:k");
        client.ask("SET c:k old");
        // A machine that is busy may have taken that load for an outage's.
        eventually("nothing is owed", || proxy.metric("redonce_cache_deletes_owed") == 0).await;
        let told = proxy.metric("redonce_cache_invalidations");

        server.run(change);
        eventually("it is told", || proxy.metric("redonce_cache_invalidations") > told).await;
        server.freeze();

        assert_eq!(client.ask("GET c:k"), NIL, "{change}");
    }
}

#[tokio::test]
async fn in_an_outage_a_copy_ends_with_its_ttl_or_its_age() {
    for (store, rule) in [("SET c:k old PX 1500", ""), ("SET c:k old", "outage_age = '1500ms'")] {
        let server = Server::start();
        let proxy = caching(&server.url(), &format!("{STEADY}\n{rule}"));
        let mut client = proxy.client();
        assert_eq!([client.ask(store), client.ask("GET c:k")], ["+OK", "$3 old"]);

        server.kill();
        tokio::time::sleep(Duration::from_millis(1500)).await;

        assert_eq!(client.ask("GET c:k"), NIL, "{store}");
    }
}

#[tokio::test]
async fn a_copy_that_the_server_has_not_vouched_for_ends_when_that_answers_again() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let proxy = brisk(&relay.url(), "outage_age = '1h'");
    let mut client = proxy.client();
    server.run("SET c:k old");
    eventually("there is a copy", || {
        client.ask("GET c:k") == "$3 old" && proxy.metric("redonce_cache_near_hits") > 0
    })
    .await;

    let pings = server.calls("ping");
    relay.reset_open().await;
    server.run("DEL c:k");
    eventually("the server is asked", || server.calls("ping") > pings).await;
    let beats = server.calls("hello");
    eventually("its answer has come", || server.calls("hello") > beats).await;
    server.freeze();

    assert_eq!((&*client.ask("GET c:k"), relay.faults() > 0), (NIL, true));
}

#[test]
fn where_tracking_is_refused_only_what_is_loaded_in_an_outage_answers_in_it() {
    let server = Server::builder().config("user default on nopass ~* +@all -client").start();
    let proxy = caching(&server.url(), STEADY);
    let mut client = proxy.client();
    assert_eq!([client.ask("SET c:k old"), client.ask("GET c:k")], ["+OK", "$3 old"]);

    server.kill();

    let replies = ["GET c:k", "SET c:k new", "GET c:k"].map(|command| client.ask(command));
    assert_eq!(replies, [NIL, "+OK", "$3 new"]);
}

#[tokio::test]
async fn a_read_that_takes_long_while_the_server_talks_is_no_outage() {
    let server = Server::start();
    let fill = "for i = 1, 30000 do redis.call('set', 'c:' .. i, 'row') end";
    redis::cmd("EVAL").arg(fill).arg(0).exec(&mut server.connection().unwrap()).unwrap();
    let relay = Relay::to(&server).await;
    // The replies take longer than the deadline, and than twice `max_wait`.
    relay.throttle(400_000);
    let rule = "timeouts.deadline = '2s'\n[[proxy.cached]]\nprefix = 'c:'\nmax_wait = '1s'\nlease = '500ms'";
    let proxy = Sidecar::start(&relay.url(), rule);

    let keys: Vec<_> = (1..=30_000).map(|key| format!("c:{key}")).collect();
    let reply = proxy.client().ask(&format!("MGET {}", keys.join(" ")));

    assert_eq!(reply.matches("$3 row").count(), 30_000);
}

#[test]
fn a_miss_costs_the_server_six_commands() {
    let server = Server::start();
    let proxy = caching(&server.url(), STEADY);
    let mut client = proxy.client();
    client.ask("GET c:warm; SET other 1");
    let commands = || {
        let total: u64 = server.info("total_commands_processed").unwrap().parse().unwrap();
        total - server.calls("hello") - server.calls("info")
    };

    let before = commands();
    for key in 0..200 {
        assert_eq!(client.ask(&format!("GET c:{key}")), NIL);
        lease(&mut client, &format!("c:leased:{key}"));
    }

    assert_eq!((commands() - before) / 400, 6);
}

#[tokio::test]
async fn the_server_hears_of_near_hits_and_so_does_not_take_a_hot_key_for_cold() {
    let server = Server::builder().config("maxmemory-policy allkeys-lfu").start();
    let proxy = caching(&server.url(), STEADY);
    let mut client = proxy.client();
    server.run("MSET c:hot row c:cold row");
    client.ask("GET c:hot; GET c:cold");

    let frequency = |key| server.query::<u32>(&format!("OBJECT FREQ {key}"));
    eventually("it looks hotter", || {
        client.ask(&["GET c:hot"; 20].join("; "));
        frequency("c:hot") > frequency("c:cold") + 1
    })
    .await;

    assert_eq!(server.calls("get"), 2);
}

#[tokio::test]
async fn under_on_request_a_plain_write_ends_the_copy_before_the_server_tells_of_it() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let proxy = caching(&relay.url(), &format!("{STEADY}\non_request = true"));
    let mut client = proxy.client();
    for (unanswered, write) in [
        (None, "DEL c:k"),
        (None, "PING; UNLINK c:k"),
        (None, "MULTI; DEL c:k; EXEC"),
        (None, "FLUSHDB"),
        (Some("CLIENT REPLY SKIP; DEL c:k"), "PING"),
    ] {
        server.run("SET c:k old");
        let hits = proxy.metric("redonce_cache_near_hits");
        eventually("there is a near copy", || {
            client.ask("REDONCE.GET c:k") == "$3 old"
                && proxy.metric("redonce_cache_near_hits") > hits
        })
        .await;
        // What comes on the tracking connection, invalidations too, waits behind this reply.
        let faults = relay.faults();
        relay.inject(Fault::DelayReply(Duration::from_millis(300)), "*1\r\n$5\r\nHELLO");
        relay.faults_reach(faults + 1).await;

        if let Some(unanswered) = unanswered {
            client.send(unanswered);
        }
        client.ask(write);

        assert_eq!(client.ask("REDONCE.GET c:k"), NIL, "{write}");
    }
}
