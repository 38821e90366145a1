//! Servers that refuse the ledger, or the user's commands.

use redonce::{Cause, Outcome};
use redonce_testkit::{Fault, Relay, Server};

use crate::support::*;

#[tokio::test]
async fn without_a_permission_writes_fall_back_with_a_warning_that_names_it() {
    for (rules, refused) in [
        ("~* +@all -@scripting", "`eval`"),
        ("~* +@all -evalsha", "`evalsha`"),
        ("~* +@all -hdel", "`hdel`"),
        ("~* +@all -hincrby", "`hincrby`"),
        ("~* +@all -hset", "`hset`"),
        ("~shop:* +@all", "`eval`"),
    ] {
        let server = Server::builder().config(format!("user shop on >pw {rules}")).start();
        let relay = Relay::to(&server).await;
        let (logs, _guard) = capture_logs();
        let client = client(format!("redis://shop:pw@{}", relay.addr()), patient);

        for n in 1..=3 {
            assert_eq!(query::<i64>(&client, "INCR shop:n").await.unwrap(), n, "{rules}");
        }
        relay.inject(Fault::CutReply, "INCR");
        assert_eq!(Outcome::of(&failure(&client, "INCR shop:n").await), Outcome::Unknown);
        assert!(client.stats().unprotected >= 3 && relay.faults() == 1);

        let logs = logs();
        let warnings: Vec<_> = logs.lines().filter(|line| line.contains("at-most-once")).collect();
        assert!(
            matches!(warnings[..], [line] if line.contains(refused) && line.contains("~redonce:*")),
            "{logs}"
        );

        if refused != "`evalsha`" {
            assert_ended(
                &failure(&client.idempotent("id"), "INCR shop:n").await,
                Outcome::NotExecuted,
                Cause::Refused,
            );
        }
        assert_eq!(server.get("shop:n"), 4);
    }
}

#[tokio::test]
async fn a_permission_taken_from_a_running_client_is_named_by_its_second_write() {
    for command in ["hincrby", "hset"] {
        let (logs, _guard) = capture_logs();
        let (server, _relay, client) = setup(patient).await;
        server.run(&format!("ACL SETUSER default -{command}"));

        for n in 1..=2 {
            assert_eq!(query::<i64>(&client, "INCR n").await.unwrap(), n, "{command}");
        }
        let (logs, refused) = (logs(), format!("`{command}`"));
        let warns = |line: &str| line.contains("at-most-once") && line.contains(&refused);
        assert!(logs.lines().any(warns), "{logs}");
        assert!(client.stats().unprotected >= 1);
    }
}

#[tokio::test]
async fn a_server_without_scripts_still_takes_writes() {
    let server = Server::builder().config(r#"rename-command EVAL """#).start();
    let client = client(server.url(), patient);
    assert_eq!(
        (query::<i64>(&client, "INCR n").await.unwrap(), client.stats().unprotected),
        (1, 1)
    );
}

#[tokio::test]
async fn the_documented_permissions_are_enough() {
    let rules = "~shop:* ~redonce:* +incr +eval +evalsha +hincrby +hset +hmget +hdel +pexpire";
    let server = Server::builder().config(format!("user shop on >pw {rules}")).start();
    let relay = Relay::to(&server).await;
    let client =
        redonce::Client::connect(format!("redis://shop:pw@{}", relay.addr())).await.unwrap();

    relay.inject(Fault::CutReply, "shop:n");
    assert_eq!(query::<i64>(&client, "INCR shop:n").await.unwrap(), 1);
    relay.inject(Fault::CutReply, "shop:n");
    assert_eq!(
        query::<i64>(&client, "EVAL return(redis.call('incr',KEYS[1])) 1 shop:n").await.unwrap(),
        2
    );

    assert_eq!((server.get("shop:n"), relay.faults(), client.stats().recovered), (2, 2, 2));
}

#[tokio::test]
async fn a_server_that_evicts_every_ledger_still_lets_its_users_delete() {
    let (server, _relay, client) = setup(patient).await;
    server.run("SET k v");
    server.run("CONFIG SET maxmemory-policy volatile-lru");
    server.run("CONFIG SET maxmemory 1");

    assert_eq!(query::<i64>(&client, "DEL k").await.unwrap(), 1);
    assert_eq!(client.stats().unprotected, 1);
}
