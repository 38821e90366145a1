//! Servers that refuse a part of the handshake, or close on it.

use redonce_testkit::{Fault, Relay, Server};

use crate::support::*;

/// As twemproxy does with a command that it does not know.
fn close_on(relay: &Relay, command: &str) {
    relay.inject_randomly(&[Fault::CutRequest], command, 1.0, 0);
}

#[tokio::test]
async fn a_server_that_closes_on_hello_is_dialled_without_it_from_then_on() {
    let server = Server::builder().password("pw").start();
    let relay = Relay::to(&server).await;
    close_on(&relay, "HELLO");
    let url = format!("redis://:pw@{}/2", relay.addr());
    let client = client(url, |config| config.client_name("shop").command_timeout(AGES));

    assert_eq!(query::<i64>(&client, "INCR n").await.unwrap(), 1);
    assert_eq!(relay.faults(), 5, "one close raises the suspicion, and four confirm it");
    assert!(server.info("db2").is_some() && server.info("db0").is_none());

    relay.reset_open().await;
    assert_eq!(query::<i64>(&client, "GET n").await.unwrap(), 1);
    assert_eq!(relay.faults(), 6, "the reset, and no further HELLO");
}

#[tokio::test]
async fn one_cut_handshake_does_not_cost_an_ordinary_server_its_hello() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    relay.inject(Fault::CutRequest, "HELLO");
    let client = client(relay.url(), patient);

    assert_eq!(query::<Option<i64>>(&client, "GET n").await.unwrap(), None);
    assert_eq!((relay.faults(), server.calls("hello")), (1, 1));

    relay.reset_open().await;
    assert_eq!(query::<Option<i64>>(&client, "GET n").await.unwrap(), None);
    assert_eq!(server.calls("hello"), 2);
}

#[tokio::test]
async fn a_step_that_is_needed_and_closes_the_connection_is_named() {
    let server = Server::start();
    for (command, path, advice) in
        [("HELLO", "?protocol=resp3", "remove `protocol`"), ("SELECT", "/3", "only database 0")]
    {
        let relay = Relay::to(&server).await;
        close_on(&relay, command);
        let client = client(relay.url() + path, |config| patient(config).max_retries(0));

        let error = failure(&client, "GET n").await;
        assert!(error.to_string().contains(advice) && relay.faults() > 0, "{error}");
    }
}

#[tokio::test]
async fn a_name_that_the_server_refuses_costs_one_warning_and_no_connection() {
    for rule in ["user default on nopass ~* +@all -client", r#"rename-command CLIENT """#] {
        let server = Server::builder().config(rule).start();
        let relay = Relay::to(&server).await;
        let (logs, _guard) = capture_logs();
        let client = client(relay.url(), |config| patient(config).client_name("shop"));

        assert_eq!(query::<i64>(&client, "INCR n").await.unwrap(), 1);
        relay.reset_open().await;
        assert_eq!(query::<i64>(&client, "GET n").await.unwrap(), 1);

        let logs = logs();
        assert_eq!((logs.matches("`client_name`").count(), relay.accepted()), (1, 2), "{logs}");
    }
}
