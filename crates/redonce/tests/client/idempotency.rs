//! Idempotency keys and stock deduction.

use redis::{AsyncCommands, Script};
use redonce::{Cause, Deduction, Outcome};
use redonce_testkit::{Fault, Server, eventually};

use crate::support::*;

#[tokio::test]
async fn a_command_pipeline_or_script_runs_once_for_its_key_across_clients() {
    let server = Server::start();
    let script = Script::new("return redis.call('incrby', KEYS[1], ARGV[1])");
    for protocol in ["resp2", "resp3", "resp2"] {
        let client = client(format!("{}?protocol={protocol}", server.url()), patient);
        server.run("SCRIPT FLUSH");

        assert_eq!(client.idempotent("a").incr::<_, _, i64>("a", 1).await.unwrap(), 1);
        let mut pipe = redis::pipe();
        pipe.incr("b", 1).zincr("z", "m", 1.5).get("b");
        for id in ["b", "b"] {
            assert_eq!(
                pipe.query_async::<(i64, f64, i64)>(&mut client.idempotent(id)).await.unwrap(),
                (1, 1.5, 1)
            );
            pipe.atomic();
        }
        assert_eq!(
            script.key("c").arg(5).invoke_async::<i64>(&mut client.idempotent("c")).await.unwrap(),
            5
        );
    }
    assert_eq!([server.get("a"), server.get("b"), server.get("c")], [1, 1, 5]);
    assert_eq!(
        server.query::<Vec<String>>("KEYS redonce:once:*").len(),
        3,
        "loading is not recorded"
    );
    assert!((86_000..=86_400).contains(&server.query::<i64>("TTL redonce:once:a")));
}

#[tokio::test]
async fn the_same_key_with_other_arguments_is_refused_for_good() {
    let (server, _relay, client) = setup(patient).await;
    let once = client.idempotent("order-1");
    assert_eq!(query::<i64>(&once, "INCRBY n 12").await.unwrap(), 12);
    assert_eq!(query::<i64>(&once, "incrby n 12").await.unwrap(), 12);

    for line in ["INCRBY n 13", "INCRBY n1 2", "DECRBY n 12"] {
        let error = failure(&once, line).await;
        assert_ended(&error, Outcome::NotExecuted, Cause::KeyReused);
        assert!(!error.is_io_error());
    }
    assert_eq!(query::<i64>(&once, "GET n").await.unwrap(), server.get("n"), "reads pass");
}

#[tokio::test]
async fn a_repeat_settles_a_call_that_was_unknown() {
    let (server, relay, client) = setup(patient).await;
    relay.refuse_new().await;
    relay.inject(Fault::CutReply, "order-1");
    let error = failure(&client.idempotent("order-1").with_deadline(ms(300)), "INCR n").await;
    assert_eq!((Outcome::of(&error), relay.faults()), (Outcome::Unknown, 2));

    let restarted = crate::support::client(server.url(), patient);
    assert_eq!(
        (query::<i64>(&restarted.idempotent("order-1"), "INCR n").await.unwrap(), server.get("n")),
        (1, 1)
    );
}

#[tokio::test]
async fn an_error_reply_is_replayed_but_a_refusal_is_not_recorded() {
    let (server, _relay, client) = setup(patient).await;
    server.run("SET k text");
    for _ in 0..2 {
        assert_eq!(failure(&client.idempotent("a"), "LPUSH k x").await.code(), Some("WRONGTYPE"));
        server.run("DEL k");
    }

    server.run("CONFIG SET maxmemory 1");
    assert_ended(
        &failure(&client.idempotent("b"), "INCR n").await,
        Outcome::NotExecuted,
        Cause::Refused,
    );
    server.run("CONFIG SET maxmemory 0");
    for line in ["BLPOP q 1", "FLUSHALL", "INCR", "NOPE n"] {
        assert_ended(
            &failure(&client.idempotent("b"), line).await,
            Outcome::NotExecuted,
            Cause::Refused,
        );
    }
    assert_eq!(query::<i64>(&client.idempotent("b"), "INCR n").await.unwrap(), 1);
}

#[tokio::test]
async fn a_key_is_honoured_in_at_most_once_mode_and_forgotten_after_its_ttl() {
    let (server, _relay, client) = setup(|config| {
        patient(config).writes(redonce::Writes::AtMostOnce).idempotency_ttl(ms(500))
    })
    .await;
    let once = client.idempotent("a");
    let (first, second) =
        tokio::join!(query::<i64>(&once, "INCR n"), query::<i64>(&once, "INCR n"));
    assert_eq!((first.unwrap(), second.unwrap()), (1, 1));

    eventually("the record expires", || !server.query::<bool>("EXISTS redonce:once:a")).await;
    assert_eq!(query::<i64>(&client.idempotent("a"), "INCR n").await.unwrap(), 2);
}

/// Stored records must open in every later release, so these bytes never change.
#[tokio::test]
async fn records_of_format_1_are_replayed() {
    let (server, _relay, client) = setup(patient).await;
    let mut direct = server.connection().unwrap();
    for (id, record) in [
        ("a", &b"1bf114d1cfd44f0ed99496f402b1ffc27a246a789\x91\x07"[..]),
        ("b", b"10ed46efa099556ad113e1902e2dc30ae6bc12a01\x91\x92\x01\xa19"),
    ] {
        redis::cmd("SET").arg(format!("redonce:once:{id}")).arg(record).exec(&mut direct).unwrap();
    }
    assert_eq!(query::<i64>(&client.idempotent("a"), "INCR n").await.unwrap(), 7);
    assert_eq!(client.deduct("stock", 1, "b").await.unwrap(), Deduction::Deducted { remaining: 9 });
}

#[tokio::test]
async fn two_processes_that_race_40_times_on_one_id_cause_one_execution_and_get_one_answer() {
    if let Some(url) = child_input() {
        let client = client(url, patient);
        for round in 0..40 {
            barrier(&client, &round.to_string(), 2).await;
            let answer = client.deduct("stock", 1, format!("order-{round}")).await.unwrap();
            let () = client
                .clone()
                .rpush(format!("answers:{round}"), format!("{answer:?}"))
                .await
                .unwrap();
        }
        return;
    }
    let server = Server::start();
    server.run("SET stock 100");
    let name = "idempotency::two_processes_that_race_40_times_on_one_id_cause_one_execution_and_get_one_answer";
    for child in [(); 2].map(|()| child_process(name, &server.url())) {
        child.succeeds().await;
    }
    assert_eq!((server.get("stock"), server.calls("decrby")), (60, 40));
    for round in 0..40 {
        let expected = format!("{:?}", Deduction::Deducted { remaining: 99 - round });
        assert_eq!(
            server.query::<Vec<String>>(&format!("LRANGE answers:{round} 0 -1")),
            [&*expected; 2]
        );
    }
}

#[tokio::test]
async fn stock_never_goes_below_zero_and_a_repeated_id_gets_its_first_answer() {
    let (server, _relay, client) = setup(patient).await;
    server.run("SET stock 10");

    assert_eq!(client.deduct("stock", 9, "a").await.unwrap(), Deduction::Deducted { remaining: 1 });
    assert_eq!(
        client.deduct("stock", 2, "b").await.unwrap(),
        Deduction::Insufficient { available: 1 }
    );
    assert_eq!(client.deduct("stock", 1, "c").await.unwrap(), Deduction::Deducted { remaining: 0 });
    server.run("SET stock 9223372036854775807");
    assert_eq!(client.deduct("stock", 9, "a").await.unwrap(), Deduction::Deducted { remaining: 1 });
    assert_eq!(
        client.deduct("stock", 2, "b").await.unwrap(),
        Deduction::Insufficient { available: 1 }
    );
    assert_eq!(
        client.deduct("stock", 1, "d").await.unwrap(),
        Deduction::Deducted { remaining: i64::MAX - 1 }
    );
    assert_eq!(
        client.deduct("stock", i64::MAX, "e").await.unwrap(),
        Deduction::Insufficient { available: i64::MAX - 1 }
    );
    assert_eq!(
        client.deduct("none", 1, "f").await.unwrap(),
        Deduction::Insufficient { available: 0 }
    );

    for amount in [0, -5] {
        assert_ended(
            &client.deduct("stock", amount, "g").await.unwrap_err(),
            Outcome::NotExecuted,
            Cause::Refused,
        );
    }
    server.run("SET text many");
    assert_eq!(Outcome::of(&client.deduct("text", 1, "h").await.unwrap_err()), Outcome::Rejected);
}

#[tokio::test]
async fn an_empty_key_is_refused() {
    let (server, _relay, client) = setup(patient).await;

    let error = failure(&client.idempotent(""), "INCR n").await;

    assert_ended(&error, Outcome::NotExecuted, Cause::Refused);
    assert!(client.deduct("n", 1, "").await.is_err());
    assert_eq!(server.get("n"), 0);
}

#[tokio::test]
async fn a_repeat_with_its_fields_in_another_order_is_told_that_the_first_has_run() {
    let (_server, _relay, client) = setup(patient).await;
    let () = query(&client.idempotent("id"), "HSET order a 1 b 2").await.unwrap();

    let error = failure(&client.idempotent("id"), "HSET order b 2 a 1").await.to_string();

    assert!(error.contains("a call with this id has run") && error.contains("order"), "{error}");
}
