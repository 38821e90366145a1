//! `WATCH` transactions whose requests or replies are lost.

use redis::{Pipeline, RedisResult, Value};
use redonce::{Cause, Client, Outcome};
use redonce_testkit::{Cluster, Fault, Relay, Server, eventually};

use crate::support::*;

/// The command as a batch has it. Redis 6 is also sent a rehearsal, which is not to be struck.
const IN_BATCH: &[u8] = b"\xa6INCRBY";

/// Watches `n`, lets something happen, and commits `lines`.
async fn commit(
    client: &Client,
    lines: &[&str],
    meanwhile: impl FnOnce(),
) -> RedisResult<Option<Vec<Value>>> {
    let mut conn = client.dedicated_for("n").await.unwrap();
    cmd("WATCH n").exec_async(&mut conn).await.unwrap();
    meanwhile();
    let mut pipe = Pipeline::new();
    lines.iter().for_each(|line| _ = pipe.add_command(cmd(line)));
    pipe.atomic().query_async(&mut conn).await
}

async fn is_settled(client: &Client, server: &Server, relay: &Relay) {
    let body = ["INCRBY n 5", "GET n"];
    for (n, fault) in [(5, Fault::CutReply), (10, Fault::SilenceReply)] {
        let replies = commit(client, &body, || relay.inject(fault, IN_BATCH)).await.unwrap();
        assert_eq!(replies, Some(vec![Value::Int(n), Value::BulkString(n.to_string().into())]));
    }

    // A conflict whose reply is lost looks like a lost request, so neither is sent again.
    let conflict = || [server.run("INCR n"), relay.inject(Fault::CutReply, IN_BATCH)][0];
    let error = commit(client, &body, conflict).await.unwrap_err();
    assert_ended(&error, Outcome::NotExecuted, Cause::ConnectionLost);
    let error =
        commit(client, &body, || relay.inject(Fault::HoldRequest, IN_BATCH)).await.unwrap_err();
    assert_ended(&error, Outcome::NotExecuted, Cause::CommandTimeout);
    relay.deliver_held().await;

    assert_eq!(commit(client, &body, || server.run("INCR n")).await, Ok(None));
    assert_eq!((server.get("n"), relay.faults(), client.stats().unprotected), (12, 4, 0));
    eventually("no ledger is left", || ledgers(server).is_empty()).await;
}

fn watchful(config: redonce::ConfigBuilder) -> redonce::ConfigBuilder {
    patient(config).command_timeout(ms(400)).breaker_enabled(false)
}

#[tokio::test]
async fn a_lost_reply_is_recovered_and_what_never_ran_is_never_sent_again() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    is_settled(&client(relay.url(), watchful), &server, &relay).await;
}

#[tokio::test]
async fn in_a_cluster_too() {
    let cluster = Cluster::start(3, 0);
    let member = &cluster.members()[cluster.owner(cluster.slot("n"))];
    is_settled(&client(cluster.url(), watchful), &member.server, &member.relay).await;
}

#[tokio::test]
async fn what_lua_cannot_take_is_fenced() {
    for (rules, line) in [("-@scripting", "INCRBY n 1"), ("", "BITFIELD n INCRBY i64 0 1")] {
        let server =
            Server::builder().config(format!("user default on nopass ~* +@all {rules}")).start();
        let relay = Relay::to(&server).await;
        let client = client(relay.url(), watchful);
        let lose = async |fault| {
            commit(&client, &[line], || relay.inject(fault, "INCRBY")).await.unwrap_err()
        };

        assert_ended(&lose(Fault::HoldRequest).await, Outcome::NotExecuted, Cause::CommandTimeout);
        relay.deliver_held().await;
        assert_eq!(server.query::<u8>("EXISTS n"), 0, "{line}");
        assert_ended(&lose(Fault::CutReply).await, Outcome::Unknown, Cause::ReplyLost);
        assert_eq!(commit(&client, &[line], || server.run("DEL n")).await, Ok(None));
        assert!(commit(&client, &[line], || ()).await.unwrap().is_some());
        assert_eq!((relay.faults(), client.stats().unprotected), (2, 0));
    }
}

#[tokio::test]
async fn a_command_that_the_server_refuses_aborts_the_whole_in_its_own_words() {
    let server = Server::builder().config("user default on nopass ~* +@all -decr").start();
    let client = client(server.url(), patient);
    for (refused, words) in
        [("DECR n", "no permissions"), ("INCR", "wrong number"), ("NOSUCH n", "unknown command")]
    {
        let error = commit(&client, &["INCR n", refused], || ()).await.unwrap_err();
        assert_eq!((error.code(), server.get("n")), (Some("EXECABORT"), 0), "{refused}");
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[tokio::test]
async fn an_exec_that_is_forbidden_is_no_conflict() {
    let server = Server::builder().config("user default on nopass ~* +@all -exec").start();
    let error = commit(&client(server.url(), patient), &["INCR n"], || ()).await.unwrap_err();
    assert!(error.to_string().contains("NOPERM") && server.get("n") == 0, "{error}");
}

#[tokio::test]
async fn a_script_that_is_new_gets_its_reply_back() {
    let (server, relay, client) = setup(patient).await;
    let cut = || relay.inject(Fault::CutReply, b"\xa4mark");
    let replies = commit(&client, &["EVAL return(redis.call('incr',KEYS[1])) 1 n mark"], cut).await;
    assert_eq!((replies, server.get("n"), relay.faults()), (Ok(Some(vec![Value::Int(1)])), 1, 1));
}
