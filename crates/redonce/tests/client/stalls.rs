//! A timeout's log line says what was waited for, and why.

use redonce_testkit::eventually;

use crate::support::*;

/// Waits for the first line of a timeout, and finds each of `fields` in it.
async fn assert_logged(logs: impl Fn() -> String, fields: &[&str]) {
    let line = || logs().lines().find(|line| line.contains("command timeout: ")).map(String::from);
    eventually("the timeout is logged", || line().is_some()).await;
    let line = line().unwrap();
    fields.iter().for_each(|field| assert!(line.contains(field), "no {field} in {line}"));
    assert!(line.contains("waited_ms=") && !line.contains("private"), "{line}");
}

#[tokio::test]
async fn a_busy_server_is_named_with_the_command_its_size_and_those_behind_it() {
    let (logs, _guard) = capture_logs();
    let (server, relay, client) = setup(patient).await;
    let hasty = client.with_timeout(ms(50)).with_max_retries(10_000);
    server.freeze();

    let first = spawn::<()>(&hasty, &format!("HGET private {}", "x".repeat(5000)));
    let others =
        ["GET private", "GET private", "TTL private"].map(|line| spawn::<()>(&hasty, line));
    eventually("a new connection asks", || relay.accepted() == 2).await;
    server.thaw();
    futures_util::future::join_all(others.into_iter().chain([first])).await;

    let fields = [
        "command=\"hget\"",
        "request_bytes=50",
        "behind=3",
        "others=\"get ttl\"",
        "verdict=\"busy\"",
    ];
    assert_logged(logs, &fields).await;
}

#[tokio::test]
async fn a_dead_connection_is_told_from_a_busy_server() {
    let (logs, _guard) = capture_logs();
    let (server, relay, client) = setup(patient).await;
    relay.silence_open();

    assert_eq!(query::<i64>(&client.with_timeout(ms(50)), "INCR private").await.unwrap(), 1);

    assert_eq!(server.get("private"), 1);
    assert_logged(logs, &["command=\"incr\"", "behind=0", "verdict=\"dead\""]).await;
}

#[tokio::test]
async fn so_is_one_that_is_dedicated() {
    let (logs, _guard) = capture_logs();
    let (_server, relay, client) = setup(patient).await;
    let mut dedicated =
        client.with_timeout(ms(50)).with_max_retries(10_000).dedicated().await.unwrap();
    relay.silence_open();

    cmd("GET private").exec_async(&mut dedicated).await.unwrap_err();

    assert_logged(logs, &["command=\"get\"", "verdict=\"dead\""]).await;
}

#[tokio::test]
async fn a_connection_that_ends_in_its_silence_is_called_closed() {
    let (logs, _guard) = capture_logs();
    let (server, _relay, client) = setup(|it| patient(it).max_retries(0)).await;
    server.freeze();

    failure(&client.with_timeout(ms(50)), "GET private").await;
    server.kill();

    assert_logged(logs, &["command=\"get\"", "verdict=\"closed\""]).await;
}
