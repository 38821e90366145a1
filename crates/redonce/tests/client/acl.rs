//! Servers that refuse the ledger, or the user's commands.

use redonce::{Cause, Outcome};
use redonce_testkit::{Cluster, Fault, Relay, Server, ServerBuilder};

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
        let server = Server::builder().config(format!("user shop on >pw {rules} -getex")).start();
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
        server.run(&format!("ACL SETUSER default -getex -{command}"));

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
async fn a_server_without_scripts_or_transactions_still_takes_writes() {
    let server = Server::builder().config(r#"rename-command EVAL """#);
    let server = server.config(r#"rename-command MULTI """#).start();
    let client = client(server.url(), patient);
    assert_eq!(
        (query::<i64>(&client, "INCR n").await.unwrap(), client.stats().unprotected),
        (1, 1)
    );
}

/// A user with its own commands, and the first `count` lists of permissions in the manual.
fn as_the_manual_says(own: &str, count: usize) -> ServerBuilder {
    let page = crate::manual::page("promise.md");
    let (_, section) = page.split_once("\n## Permissions\n").unwrap();
    let listed = section.split('`').filter(|code| code.starts_with('+')).take(count);
    let listed = listed.collect::<Vec<_>>().join(" ");
    // The page's table escapes the bar.
    let listed = listed.replace("\\|", "|");
    Server::builder().config(format!("user shop on >pw ~shop:* ~redonce:* {own} {listed}"))
}

async fn recovers_commands_and_scripts(server: &Server, relay: &Relay) {
    let client = client(format!("redis://shop:pw@{}", relay.addr()), patient);
    for (n, line) in [(1, "INCR shop:n"), (2, "EVAL return(redis.call('incr',KEYS[1])) 1 shop:n")] {
        relay.inject(Fault::CutReply, "shop:n");
        assert_eq!(query::<i64>(&client, line).await.unwrap(), n);
    }
    let mut pipe = redis::pipe();
    pipe.atomic()
        .incr("shop:n", 1)
        .incr("shop:n", 1)
        .exec_async(&mut client.clone())
        .await
        .unwrap();

    let stats = client.stats();
    assert_eq!((server.get("shop:n"), relay.faults()), (4, 2));
    assert_eq!((stats.recovered, stats.unprotected), (2, 0));
}

#[tokio::test]
async fn the_permissions_in_the_manual_are_enough_on_a_server_and_in_a_cluster() {
    let own = "+incr +incrby +multi +exec +discard";
    let server = as_the_manual_says(own, 1).start();
    recovers_commands_and_scripts(&server, &Relay::to(&server).await).await;

    let cluster = Cluster::start_with(as_the_manual_says(&format!("{own} +cluster"), 1), 3, 0);
    let member = &cluster.members()[cluster.owner(cluster.slot("shop:n"))];
    recovers_commands_and_scripts(&member.server, &member.relay).await;
}

#[tokio::test]
async fn large_values_and_pops_need_no_more_than_the_manual_lists_and_work_with_less() {
    for (lists, bare) in [(usize::MAX, 0), (1, 1)] {
        let server = as_the_manual_says("+set +rpush +blpop", lists).start();
        let relay = Relay::to(&server).await;
        let client = client(format!("redis://shop:pw@{}", relay.addr()), patient);
        let value = "v".repeat(10_000);
        for (line, reply) in
            [("SET shop:k", redis::Value::Okay), ("RPUSH shop:q", redis::Value::Int(1))]
        {
            relay.inject(Fault::CutReply, "mark");
            assert_eq!(query(&client, &format!("{line} {value}mark")).await, Ok(reply));
        }
        let () = query(&client, "BLPOP shop:none 0.2").await.unwrap();

        assert_eq!((client.stats().recovered, client.stats().unprotected), (2, bare));
        assert_eq!(server.calls("llen") + server.calls("pttl") > 0, bare == 0);
    }
}

#[tokio::test]
async fn the_permissions_that_the_release_asked_for_still_get_a_ledger() {
    let rules = "~shop:* ~redonce:* +incr +eval +evalsha +hincrby +hset +hmget +hdel +pexpire";
    let server = Server::builder().config(format!("user shop on >pw {rules}")).start();
    let relay = Relay::to(&server).await;
    let client = redonce::Client::connect(format!("redis://shop:pw@{}", relay.addr())).await;
    let client = client.unwrap();

    for (n, line) in [(1, "INCR shop:n"), (2, "EVAL return(redis.call('incr',KEYS[1])) 1 shop:n")] {
        relay.inject(Fault::CutReply, "shop:n");
        assert_eq!(query::<i64>(&client, line).await.unwrap(), n);
    }
    assert_eq!((server.get("shop:n"), relay.faults(), client.stats().recovered), (2, 2, 2));
}

#[tokio::test]
async fn a_transaction_runs_once_when_multi_is_forbidden_under_a_running_client() {
    let (server, _relay, mut client) = setup(patient).await;
    let mut pipe = redis::pipe();
    // Redis 6 has every transaction checked by a real `MULTI`, and later ones those with this option.
    pipe.atomic().incr("n", 1);
    if server.version() >= (7, 2) {
        pipe.add_command(cmd("ZRANK z a WITHSCORE"));
    }
    pipe.exec_async(&mut client).await.unwrap();

    server.run("ACL SETUSER default -multi");
    let _ = pipe.exec_async(&mut client).await;

    assert_eq!(server.get("n"), 2);
}

#[tokio::test]
async fn a_user_who_may_not_ping_or_ask_about_commands_is_served() {
    let rules = "~* &* +@all -ping -command -readonly -info -script -client";
    let server = Server::builder().config(format!("user shop on >pw {rules}")).start();
    let client = redonce::Client::connect(format!("redis://shop:pw@{}", server.addr())).await;
    let client = client.unwrap();

    let script = "EVAL return(redis.call('incr',KEYS[1])) 1 n";
    assert_eq!(query::<i64>(&client, script).await.unwrap(), 1);
    let () = query(&client, "BLPOP none 0.01").await.unwrap();
    assert!(failure(&client, "NOSUCH k").await.to_string().contains("unknown command"));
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
