//! A server or a link that is slow, and must not be taken for dead.

use redis::AsyncCommands;
use redonce::{Cause, Client, ConfigBuilder, Outcome};
use redonce_testkit::{Fault, eventually, eventually_async};

use crate::support::*;

/// Only the command timeout can fire, and a read may wait through any number of them.
fn watchful(config: ConfigBuilder) -> ConfigBuilder {
    patient(config).command_timeout(ms(200)).max_retries(1000).breaker_enabled(false)
}

async fn a_timeout_has_passed(client: &Client, before: u64) {
    eventually("the silence is noticed", || client.stats().command_timeouts > before).await;
}

#[tokio::test]
async fn a_transfer_that_keeps_moving_may_take_longer_than_the_command_timeout() {
    let (server, relay, mut client) =
        setup(|config| patient(config).command_timeout(ms(1000)).max_retries(0)).await;
    let value = vec![b'v'; 24 << 20];
    relay.throttle(12 << 20);

    let () = client.set("large", &value).await.unwrap();
    let read: Vec<u8> = client.get("large").await.unwrap();

    assert!(read == value);
    assert_eq!((client.stats().command_timeouts, server.calls("get"), relay.accepted()), (0, 1, 2));
}

#[tokio::test]
async fn a_busy_server_gets_a_read_once_and_its_late_reply_is_used() {
    let (server, _relay, client) = setup(watchful).await;
    server.run("SET k 7");

    server.freeze();
    let read = spawn::<i64>(&client, "GET k");
    a_timeout_has_passed(&client, 0).await;
    server.thaw();

    assert_eq!((read.await.unwrap().unwrap(), server.calls("get")), (7, 1));
}

#[tokio::test]
async fn a_read_with_no_retries_left_still_fails_at_its_command_timeout() {
    let (server, _relay, client) = setup(watchful).await;
    server.freeze();
    let error = failure(&client.with_max_retries(0), "GET k").await;
    assert_ended(&error, Outcome::NotExecuted, Cause::CommandTimeout);
}

#[tokio::test]
async fn a_late_reply_wins_over_a_receipt_that_was_too_large_to_keep() {
    let (server, relay, client) = setup(|config| watchful(config).max_receipt_bytes(1000)).await;
    let item = "x".repeat(100_000);
    (0..40).for_each(|_| server.run(&format!("RPUSH jobs {item}")));

    relay.inject(Fault::DelayReply(ms(1200)), "LPOP");
    for pop in (0..40).map(|_| spawn::<String>(&client, "LPOP jobs")).collect::<Vec<_>>() {
        assert!(pop.await.unwrap().unwrap() == item);
    }

    assert_eq!((server.calls("lpop"), relay.faults()), (40, 1));
    assert!(client.stats().command_timeouts >= 1);
}

#[tokio::test]
async fn a_blocking_pop_delivers_its_job_after_a_stall() {
    for writes in [redonce::Writes::ExactlyOnce, redonce::Writes::AtMostOnce] {
        let (server, relay, client) = setup(|config| watchful(config).writes(writes)).await;
        server.run("RPUSH jobs job");

        relay.inject(Fault::DelayRequest(ms(800)), "RPOP");
        let (_, job): (String, String) = query(&client, "BRPOP jobs 0.1").await.unwrap();

        assert_eq!((&*job, relay.faults()), ("job", 1));
    }
}

#[tokio::test]
async fn a_handles_deadline_leaves_time_to_settle_in_any_pool() {
    let (server, relay, client) = setup(patient).await;
    let hurried = client.with_deadline(ms(3000));

    for (n, handle) in [(1, hurried.clone()), (2, hurried.pool("default").unwrap())] {
        relay.inject(Fault::SilenceReply, "INCR");
        assert_eq!(query::<i64>(&handle, "INCR n").await.unwrap(), n);
    }
    assert_eq!((server.get("n"), relay.faults()), (2, 2));
}

#[tokio::test]
async fn a_handles_deadline_ends_a_watch_transaction() {
    let (_server, relay, client) = setup(patient).await;
    relay.inject_randomly(&[Fault::Silence], "WATCH", 1.0, 0);

    let hurried = client.with_deadline(ms(500));
    let transaction = hurried.transaction(&["n"], |mut conn, mut pipe| async move {
        pipe.incr("n", 1).query_async::<Option<(i64,)>>(&mut conn).await
    });
    let error = tokio::time::timeout(AGES / 2, transaction).await.unwrap().unwrap_err();

    assert!(Outcome::of(&error) == Outcome::NotExecuted && relay.faults() >= 1, "{error}");
}

#[tokio::test]
async fn one_callers_impatience_costs_the_others_nothing() {
    let (server, _relay, client) = setup(patient).await;

    server.freeze();
    let others = ["INCR n", "EXISTS k"].map(|line| spawn::<i64>(&client, line));
    let error = failure(&client.with_timeout(ms(5)).with_max_retries(20), "GET k").await;
    server.thaw();

    assert_ended(&error, Outcome::NotExecuted, Cause::CommandTimeout);
    for other in others {
        other.await.unwrap().unwrap();
    }
    let stats = client.stats();
    assert_eq!((stats.reconnects, stats.retries, stats.recovered), (0, 0, 0));
}

#[tokio::test]
async fn a_breaker_that_opened_for_lack_of_a_connection_probes_once_there_is_one() {
    let set =
        |config| patient(config).max_retries(0).breaker_threshold(2).breaker_cooldown(AGES * 10);
    let (_server, relay, client) = setup(set).await;
    relay.refuse_new().await;
    relay.reset_open().await;
    while Cause::of(&failure(&client, "PING").await) != Some(Cause::BreakerOpen) {}

    relay.heal();

    eventually_async("calls are served", async || query::<()>(&client, "PING").await.is_ok()).await;
}

#[tokio::test]
async fn reads_are_answered_while_writes_are_paused() {
    let (server, _relay, client) = setup(watchful).await;
    server.run("SET k 7");
    server.run("CLIENT PAUSE 600000 WRITE");
    let first = spawn::<i64>(&client, "INCR n");
    eventually("the write is held", || server.info("blocked_clients").unwrap() != "0").await;

    assert_eq!(query::<i64>(&client, "GET k").await.unwrap(), 7);
    // Later writes wait apart, so later reads are not held up again.
    let (second, timeouts) = (spawn::<i64>(&client, "INCR n"), client.stats().command_timeouts);
    tokio::task::yield_now().await;
    assert_eq!(query::<i64>(&client, "GET k").await.unwrap(), 7);
    assert_eq!(client.stats().command_timeouts, timeouts);

    server.run("CLIENT UNPAUSE");
    let counts = first.await.unwrap().unwrap() + second.await.unwrap().unwrap();
    assert_eq!((counts, server.get("n")), (3, 2));
}

#[tokio::test]
async fn each_blocking_command_of_a_pipeline_has_its_own_time() {
    let (_server, _relay, mut client) = setup(|config| config.deadline(ms(1000))).await;
    let mut pops = redis::pipe();
    pops.blpop("a", 1.2).blpop("b", 1.2);

    let replies: [Option<Vec<String>>; 2] = pops.query_async(&mut client).await.unwrap();

    assert_eq!(replies, [None, None]);
}

#[tokio::test]
async fn waiting_for_work_is_no_latency_and_does_not_hold_up_a_shutdown() {
    let server = redonce_testkit::Server::start();
    let client = client(server.url(), patient);
    let () = query(&client, "BRPOP jobs 0.3").await.unwrap();
    assert!(client.stats().p99 < ms(300), "{:?}", client.stats());

    let worker = spawn::<()>(&client, "BRPOP jobs 0");
    eventually("it waits", || client.stats().waiting_for_jobs == 1).await;

    assert!(client.shutdown(AGES / 2).await);
    assert_eq!(Cause::of(&worker.await.unwrap().unwrap_err()), Some(Cause::Closed));
}

#[tokio::test]
async fn the_end_of_a_pause_does_not_queue_behind_a_paused_write() {
    let (server, _relay, client) = setup(patient).await;
    let () = query(&client, "CLIENT PAUSE 600000 WRITE").await.unwrap();
    let write = spawn::<i64>(&client, "INCR n");
    eventually("the write is held", || server.info("blocked_clients").unwrap() != "0").await;

    let () = query(&client, "CLIENT UNPAUSE").await.unwrap();

    assert_eq!(write.await.unwrap().unwrap(), 1);
}
