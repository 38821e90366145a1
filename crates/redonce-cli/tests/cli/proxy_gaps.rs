//! A client that may have missed something which it was to be told of.

use redonce_testkit::{Relay, Server, eventually};

use crate::{
    proxy::PATIENT,
    sidecar::{Raw, Sidecar},
};

const K_CHANGED: &str = ">2 $10 invalidate *1 $1 k";

#[tokio::test]
async fn a_subscriber_that_pauses_until_the_server_drops_it_is_closed_after_an_unbroken_run() {
    let server = Server::builder().config("client-output-buffer-limit pubsub 2mb 0 0").start();
    let limits = "[proxy]\nmax_request_bytes = 1000\nmax_buffered_bytes = 50_000_000";
    let proxy = Sidecar::start(&server.url(), &format!("{PATIENT}{limits}"));
    let (mut subscriber, mut publisher) = (proxy.client(), Raw::to(server.addr()));
    subscriber.ask("SUBSCRIBE news");

    let (padding, mut published) = ("x".repeat(100_000), 0);
    while publisher.ask(&format!("PUBLISH news {published}:{padding}")) == ":1" {
        published += 1;
    }

    let mut heard = 0;
    while let Some(message) = subscriber.frame() {
        assert!(String::from_utf8_lossy(&message[..60]).contains(&format!("\n{heard}:")));
        heard += 1;
    }
    assert!(0 < heard && heard < published, "{heard} of {published}");
    assert_eq!(proxy.metric("redonce_proxy_gaps"), 1);
    eventually("the log says why", || proxy.log().contains("may have missed")).await;
}

#[tokio::test]
async fn who_subscribes_or_monitors_is_closed_when_its_connection_to_redis_is_lost() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let proxy = Sidecar::start(&relay.url(), PATIENT);
    for commands in ["SUBSCRIBE news", "HELLO 3; PSUBSCRIBE n*; INCR n", "MONITOR"] {
        let (mut client, mut bystander) = (proxy.client(), proxy.client());
        assert_eq!(bystander.ask("PING"), "+PONG");
        assert!(!client.ask(commands).contains("; -"), "{commands}");

        relay.reset_open().await;

        while client.frame().is_some() {}
        assert_eq!(bystander.ask("PING"), "+PONG");
    }
    assert_eq!(proxy.metric("redonce_proxy_gaps"), 3);
}

#[tokio::test]
async fn a_gap_answers_a_blocking_command_that_stands_behind_a_write() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let mut client = proxy.client();
    client.ask("HELLO 3; SUBSCRIBE news");
    assert_eq!(client.send("INCR n; BLPOP jobs 0").read(), ":1");
    eventually("it waits", || proxy.metric("redonce_waiters") == 1).await;

    assert_eq!(server.query::<i64>("CLIENT KILL TYPE pubsub"), 1);

    assert!(client.read().starts_with("-NOTEXECUTED"));
    assert_eq!(client.read(), "closed");
}

#[tokio::test]
async fn a_subscriber_that_never_stops_writing_is_closed_at_a_gap_too() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), &format!("{PATIENT}proxy.drain = '1h'"));
    let mut client = proxy.client();
    client.ask("HELLO 3; SUBSCRIBE news; INCR n");

    assert_eq!(server.query::<i64>("CLIENT KILL TYPE pubsub"), 1);

    // One request is always unanswered.
    let mut answered = 1;
    client.send("INCR n");
    eventually("it is closed", || {
        let reply = client.send("INCR n").read();
        answered += i64::from(reply != "closed");
        reply == "closed"
    })
    .await;
    assert_eq!(server.get("n"), answered);
}

/// Lettuce, ioredis and go-redis subscribe again by themselves after a close. They only log an
/// error in reply to that, and would then stay connected and hear nothing.
#[tokio::test]
async fn a_client_that_subscribes_again_in_an_outage_is_closed_until_that_works() {
    let server = Server::start();
    let settings = "timeouts.deadline = '500ms'\nbreaker.cooldown = '50ms'";
    let proxy = Sidecar::start(&server.url(), settings);
    let [mut subscriber, mut admitted, mut writer] = [(); 3].map(|()| proxy.client());
    eventually("it has subscribed", || subscriber.ask("SUBSCRIBE news").ends_with(":1")).await;
    eventually("they are let in", || admitted.ask("PING") == writer.ask("PING")).await;

    server.kill();

    assert_eq!(subscriber.read(), "closed");
    assert_eq!(admitted.ask("SUBSCRIBE news"), "closed");
    for command in ["SUBSCRIBE news", "PSUBSCRIBE n*", "MONITOR"] {
        assert_eq!(proxy.client().ask(command), "closed", "{command}");
    }
    assert!(writer.ask("INCR n").starts_with("-NOTEXECUTED"));
    server.restart();
    eventually("it is back", || proxy.client().ask("SUBSCRIBE news").ends_with(":1")).await;
}

#[test]
fn a_tracking_client_is_told_of_changes_to_what_a_script_or_a_modules_command_has_read() {
    // To the proxy, a renamed command is like a module's.
    let server = Server::builder().config("rename-command SINTER SET.COMMON").start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let script = "EVAL return(redis.call('exists',KEYS[1])) 1 k";
    for commands in [
        format!("CLIENT TRACKING ON; {script}"),
        format!("CLIENT TRACKING ON; INCR n; {script}; {script}"),
        format!("CLIENT TRACKING ON OPTIN; CLIENT CACHING YES; {script}"),
        "CLIENT TRACKING ON; SET.COMMON j k".into(),
    ] {
        server.run("DEL k");
        let mut client = proxy.client();
        client.ask("HELLO 3");
        assert!(!client.ask(&format!("{commands}; PING")).contains("invalidate"), "{commands}");

        server.run("SET k 1");

        assert_eq!(
            [client.ask("ECHO a"), client.ask("ECHO a")].join(" ").matches(K_CHANGED).count(),
            1,
            "{commands}"
        );
    }
}

#[test]
fn a_tracking_client_keeps_no_copy_of_what_was_read_where_it_cant_be_tracked() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let script = "EVAL return(redis.call('exists',KEYS[1])) 1 k";
    for commands in [
        format!("MULTI; {script}; EXEC"),
        format!("REDONCE.ONCE a {script}"),
        "REDONCE.ONCE b GET k".into(),
        "XREAD BLOCK 1 STREAMS k 0".into(),
    ] {
        let mut client = proxy.client();
        client.ask("HELLO 3; CLIENT TRACKING ON");

        client.ask(&commands);

        assert_eq!(client.ask("PING"), K_CHANGED, "{commands}");
    }
}
