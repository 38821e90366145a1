//! What reaches a client unasked: messages, notifications, invalidations and `MONITOR`.

use std::collections::BTreeSet;

use redonce_testkit::{Cluster, Fault, Relay, Sentinels, Server, eventually};

use crate::{
    proxy::PATIENT,
    sidecar::{Raw, Sidecar},
};

const K_CHANGED: &str = ">2 $10 invalidate *1 $1 k";
const ALL_CHANGED: &str = ">2 $10 invalidate _";

/// The frames before the first that contains `text`.
fn read_until(client: &mut Raw, text: &str) -> Vec<String> {
    let frames =
        std::iter::repeat_with(|| client.read()).inspect(|frame| assert_ne!(frame, "closed"));
    frames.take_while(|frame| !frame.contains(text)).collect()
}

#[test]
fn forty_thousand_channels_are_joined_and_left() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let channels: Vec<_> = (0..40_000).map(|number| format!("c{number}")).collect();
    let mut client = proxy.client();

    client.send(&format!("SUBSCRIBE {}", channels.join(" ")));
    assert_eq!(read_until(&mut client, ":40000").len(), 39_999);
    assert_eq!(server.query::<i64>("PUBLISH c39999 x"), 1);

    client.send(&format!("UNSUBSCRIBE {}", channels.join(" ")));
    assert_eq!(client.read(), "*3 $7 message $6 c39999 $1 x");
    assert_eq!(read_until(&mut client, ":0").len(), 39_999);
    assert_eq!(server.query::<i64>("PUBLISH c39999 x"), 0);
}

#[tokio::test]
async fn the_librarys_subscriber_joins_and_leaves_twenty_thousand_channels() {
    let server = Server::start();
    let config = redonce::Config::from_toml(&format!("url = '{}'\n{PATIENT}", server.url()));
    let mut subscriber = redonce::Client::new(config.unwrap()).unwrap().subscriber();
    for number in 0..20_000 {
        subscriber.subscribe(format!("c{number}")).await.unwrap();
    }

    (0..20_000).for_each(|number| {
        if number != 7 {
            subscriber.unsubscribe(format!("c{number}"))
        }
    });
    subscriber.subscribe("last").await.unwrap();

    assert_eq!(server.info("pubsub_channels").unwrap(), "2");
}

#[test]
fn a_subscriber_that_is_far_behind_loses_no_message_by_a_ping() {
    let server = Server::builder().config("client-output-buffer-limit pubsub 0 0 0").start();
    let limits = "[proxy]\nmax_request_bytes = 1000\nmax_buffered_bytes = 50_000_000";
    let proxy = Sidecar::start(&server.url(), &format!("{PATIENT}{limits}"));
    let mut client = proxy.client();
    client.ask("SUBSCRIBE news");
    Raw::to(server.addr())
        .ask(&vec![format!("PUBLISH news {}", "x".repeat(500)); 50_000].join("; "));
    server.run("PUBLISH news last");

    client.send("PING");

    let frames = read_until(&mut client, "last");
    assert_eq!(frames.iter().filter(|frame| frame.contains("news")).count(), 50_000);
}

#[test]
fn the_server_has_ended_the_subscriptions_when_a_reset_or_quit_is_answered() {
    for (end, reply) in [("RESET", "+RESET"), ("QUIT", "+OK")] {
        let server = Server::start();
        let proxy = Sidecar::start(&server.url(), PATIENT);
        let mut subscriber = proxy.client();
        subscriber.ask("SUBSCRIBE news; PSUBSCRIBE n*");

        assert_eq!(subscriber.ask(end), reply);

        assert_eq!(server.query::<i64>("PUBLISH news late"), 0);
        // A close of the proxy's connection would end them too, but perhaps after the answer.
        assert_eq!((server.calls("unsubscribe"), server.calls("punsubscribe")), (1, 1));
    }
}

#[test]
fn a_subscribe_that_the_acl_forbids_in_part_subscribes_to_nothing() {
    let server = Server::builder().config("user ann on >a resetchannels &open +@all").start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let [direct, ours] = [server.addr(), proxy.addr()]
        .map(|addr| Raw::to(addr).ask("AUTH ann a; SUBSCRIBE open closed; PING"));
    assert_eq!(ours, direct);
}

#[test]
fn a_subscriber_in_resp3_gets_messages_while_it_blocks_and_may_change_its_database() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let mut client = proxy.client();
    assert!(client.ask("HELLO 3; SUBSCRIBE news; SELECT 1").ends_with("+OK"));

    client.send("BLPOP jobs 0");
    server.run("PUBLISH news x");

    assert_eq!(client.read(), ">3 $7 message $4 news $1 x");
}

#[test]
fn keyspace_notifications_leave_out_redonces_keys_unless_the_pattern_names_them() {
    let server = Server::builder()
        .config("notify-keyspace-events KEA")
        .config("user ann on >a ~* +@all")
        .start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let [mut all, mut curious] = [(); 2].map(|()| proxy.client());
    all.ask("PSUBSCRIBE __key*");
    curious.ask("PSUBSCRIBE __keyspace@0__:redonce:*");

    proxy.client().ask("INCR a; AUTH ann a; REDONCE.ONCE id INCR b; WAIT 0 1; INCR last");

    let seen = read_until(&mut all, "last");
    assert_eq!(seen.len(), 4, "{seen:#?}");
    assert!(curious.read().contains("redonce:ledger:"));
}

#[test]
fn a_clusters_keyspace_notifications_come_from_every_primary_and_its_messages_once() {
    let cluster = Cluster::start(3, 0);
    let proxy = Sidecar::start(&cluster.url(), PATIENT);
    let [mut writer, mut expiries, mut everything] = [(); 3].map(|()| proxy.client());
    assert_eq!(writer.ask("CONFIG SET notify-keyspace-events Ex"), "+OK");
    expiries.ask("SUBSCRIBE __keyevent@0__:expired");
    everything.ask("PSUBSCRIBE *");

    writer.ask("PUBLISH news x");
    assert!(everything.read().contains("news"));
    (0..30).for_each(|number| assert_eq!(writer.ask(&format!("SET k{number} v PX 1")), "+OK"));

    for client in [&mut expiries, &mut everything] {
        let events: BTreeSet<_> = (0..30).map(|_| client.read()).collect();
        assert_eq!(events.iter().filter(|event| event.contains(":expired")).count(), 30);
    }
}

#[tokio::test]
async fn a_clusters_keyspace_notifications_follow_a_planned_failover() {
    let cluster = Cluster::start_with(Server::builder().config("notify-keyspace-events E$"), 3, 1);
    let proxy = Sidecar::start(&cluster.url(), PATIENT);
    let [mut writer, mut subscriber] = [(); 2].map(|()| proxy.client());
    subscriber.ask("SUBSCRIBE __keyevent@0__:set");
    let old = cluster.server_of("k");
    let subscribers = |server: &Server| server.info("pubsub_channels").unwrap();

    // One at a time, since an election that collides with another is not repeated.
    for replica in &cluster.members()[3..] {
        replica.server.run("CLUSTER FAILOVER");
        eventually("it has taken over", || replica.is_primary()).await;
        cluster.settle();
    }
    // Each new primary that the proxy finds is a gap, which closes whoever is subscribed then.
    eventually("it reads from the new primaries", || {
        (0..30).for_each(|number| _ = writer.ask(&format!("GET k{number}")));
        let scans = || cluster.members()[3..].iter().map(|new| new.server.calls("dbsize"));
        let before: Vec<_> = scans().collect();
        writer.ask("DBSIZE");
        scans().zip(before).all(|(now, before)| now > before)
    })
    .await;
    while subscriber.frame().is_some() {}
    let mut subscriber = proxy.client();
    subscriber.ask("SUBSCRIBE __keyevent@0__:set");
    eventually("it has left the old primaries for the new", || {
        subscribers(old) == "0"
            && cluster.members()[3..].iter().all(|new| subscribers(&new.server) == "1")
    })
    .await;

    assert_eq!(writer.ask("SET k 1"), "+OK");
    assert_eq!(
        [subscriber.read(), subscriber.ask("PING")],
        ["*3 $7 message $18 __keyevent@0__:set $1 k", "*2 $4 pong $0"]
    );
}

#[tokio::test]
async fn monitor_shows_commands_until_its_connection_is_lost() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let proxy = Sidecar::start(&relay.url(), PATIENT);
    let mut monitor = proxy.client();
    assert_eq!(monitor.ask("MONITOR"), "+OK");
    server.run("GET first");
    read_until(&mut monitor, r#""GET" "first""#);

    relay.reset_open().await;
    while monitor.frame().is_some() {}

    let mut monitor = proxy.client();
    assert_eq!(monitor.ask("MONITOR"), "+OK");
    server.run("GET second");
    read_until(&mut monitor, r#""GET" "second""#);
}

#[test]
fn a_cluster_refuses_monitor_and_tracking_and_says_why() {
    let cluster = Cluster::start(3, 0);
    let proxy = Sidecar::start(&cluster.url(), PATIENT);
    for command in ["MONITOR", "CLIENT TRACKING ON"] {
        let reply = proxy.client().ask(command);
        assert!(reply.starts_with("-NOTEXECUTED refused") && reply.contains("cluster"), "{reply}");
    }
}

#[tokio::test]
async fn a_tracking_client_is_told_of_changes_and_its_writes_still_run_once() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let proxy = Sidecar::start(&relay.url(), PATIENT);
    let mut client = proxy.client();
    assert!(client.ask("HELLO 3; CLIENT TRACKING ON; GET k").ends_with("+OK; _"));
    server.run("SET k 1");
    assert_eq!(client.read(), K_CHANGED);

    assert_eq!(client.ask("GET k"), "$1 1");
    relay.inject(Fault::CutReply, b"\xa4INCR");
    assert_eq!([client.ask("INCR k"), client.read()], [":2", K_CHANGED]);
    assert_eq!(relay.faults(), 1);

    // What changes while the connection is gone is told to nobody, so every copy ends.
    relay.reset_open().await;
    assert_eq!([client.read(), client.read()], [ALL_CHANGED; 2]);
    assert_eq!(client.ask("GET k"), "$1 2");
    server.run("SET k 3");
    assert_eq!(client.read(), K_CHANGED);
}

#[test]
fn each_mode_of_tracking_says_what_it_says_directly() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    for commands in [
        "CLIENT TRACKING ON OPTIN; GET j; CLIENT CACHING YES; MULTI; PTTL k; GET k; EXEC",
        "CLIENT TRACKING ON OPTOUT; CLIENT CACHING NO; GET j; GET k; CLIENT GETREDIR",
        "CLIENT TRACKING ON NOLOOP; GET j; SET j 1; GET k; CLIENT TRACKINGINFO",
        "CLIENT TRACKING ON BCAST PREFIX x; CLIENT TRACKING ON BCAST PREFIX k; CLIENT CACHING YES",
        "CLIENT TRACKING ON PREFIX x; CLIENT TRACKING ON; CLIENT TRACKING OFF; GET j; CLIENT TRACKING ON; GET k",
    ] {
        let [direct, ours] = [server.addr(), proxy.addr()].map(|addr| {
            server.run("DEL j k");
            let mut client = Raw::to(addr);
            client.ask("HELLO 3");
            let replies = client.ask(commands);
            server.run("MSET j 2 k 2");
            (replies, client.read())
        });
        assert_eq!((&ours, &*ours.1), (&direct, K_CHANGED), "{commands}");
    }
}

#[test]
fn invalidations_can_be_redirected_to_a_subscriber_and_leave_out_redonces_keys() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let [mut reader, mut listener] = [(); 2].map(|()| proxy.client());
    let id = listener.ask("CLIENT ID");
    listener.ask("SUBSCRIBE __redis__:invalidate");

    assert!(reader.ask("CLIENT TRACKING ON REDIRECT 1").contains("does not exist"));
    let replies = reader
        .ask(&format!("CLIENT TRACKING ON BCAST REDIRECT {}; CLIENT GETREDIR; INCR k", &id[1..]));

    assert_eq!(replies, format!("+OK; {id}; :1"));
    assert_eq!(listener.read(), "*3 $7 message $20 __redis__:invalidate *1 $1 k");
}

#[tokio::test]
async fn subscribers_monitors_and_trackers_leave_a_replaced_primary_that_keeps_talking() {
    let set_up = Sentinels::start();
    let [old, new] = [0, 1].map(|at| &set_up.members()[at].server);
    let sentinels = format!("[sentinel]\nmaster = 'main'\nnodes = {:?}", set_up.nodes());
    let proxy = Sidecar::start("redis://unused", &format!("{PATIENT}{sentinels}"));
    let [mut subscriber, mut monitor, mut tracker] = [(); 3].map(|()| proxy.client());
    subscriber.ask("SUBSCRIBE news");
    assert_eq!(monitor.ask("MONITOR"), "+OK");
    assert!(tracker.ask("HELLO 3; CLIENT TRACKING ON BCAST").ends_with("+OK"));

    set_up.sentinels()[0].run("SENTINEL FAILOVER main");
    eventually("the tracker has moved", || {
        // A sentinel closes the connections of a server that it reconfigures, a probe's too.
        old.try_query::<()>("PUBLISH news stale").is_ok()
            && new.info("tracking_clients").as_deref() == Some("1")
    })
    .await;

    for (client, command) in [(&mut subscriber, "SUBSCRIBE news"), (&mut monitor, "MONITOR")] {
        while client.frame().is_some() {}
        *client = proxy.client();
        client.ask(command);
    }
    new.run("PUBLISH news fresh");
    new.run("SET k 1");
    read_until(&mut subscriber, "fresh");
    read_until(&mut monitor, "fresh");
    assert!(read_until(&mut tracker, K_CHANGED).contains(&ALL_CHANGED.into()));
}
