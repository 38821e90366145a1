//! Large and small writes take different connections, and still keep the order of a single one.

use std::pin::pin;

use futures_util::{future::join_all, poll};
use redonce::{Cause, Client, Outcome};
use redonce_testkit::{Cluster, Fault, Server, eventually};

use crate::support::*;

#[tokio::test]
async fn a_write_does_not_pass_a_dropped_one_that_took_another_connection() {
    let (large, small) = ("v".repeat(10_000), "v");
    for (old, new) in [(&*large, small), (small, &*large)] {
        let (server, relay, client) = setup(patient).await;
        let () = query(&client, &format!("SET warm {large}")).await.unwrap();

        relay.inject(Fault::DelayRequest(ms(300)), "-old");
        let first = format!("SET k {old}-old");
        tokio::select! {
            _ = query::<()>(&client, &first) => panic!("its request was delayed"),
            () = relay.faults_reach(1) => {}
        }
        let sets = server.calls("set");
        let () = query(&client, &format!("SET k {new}-new")).await.unwrap();

        // One of the two has a ledger that counts with `SET`.
        eventually("both have arrived", || server.calls("set") >= sets + 3).await;
        assert!(server.query::<String>("GET k").ends_with("-new"));
    }
}

/// Starts random reads and writes of one string together, and checks each reply against that order.
async fn run_together(client: &Client, seed: u64) {
    let (mut rng, mut length) = (fastrand::Rng::with_seed(seed), 0);
    let (mut lines, mut expected) = (vec![format!("SET k{seed} ")], vec![redis::Value::Okay]);
    for _ in 0..rng.usize(1..60) {
        let size = [1, 1000, 50_000][rng.usize(..3)];
        let (command, value) = (["SET", "APPEND", "STRLEN"][rng.usize(..3)], "v".repeat(size));
        length = match command {
            "SET" => size,
            "APPEND" => length + size,
            _ => length,
        };
        let argument = if command == "STRLEN" { String::new() } else { format!(" {value}") };
        lines.push(format!("{command} k{seed}{argument}"));
        expected.push(match command {
            "SET" => redis::Value::Okay,
            _ => redis::Value::Int(length as i64),
        });
    }
    if seed.is_multiple_of(2) {
        // A large write comes first.
        lines.insert(0, format!("SET k{seed} {}", "v".repeat(50_000)));
        expected.insert(0, redis::Value::Okay);
    }
    let replies = join_all(lines.iter().map(|line| query::<redis::Value>(client, line))).await;
    assert_eq!(
        replies.into_iter().map(Result::unwrap).collect::<Vec<_>>(),
        expected,
        "seed {seed}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_that_a_task_starts_together_run_in_that_order() {
    let (server, cluster) = (Server::start(), Cluster::start(3, 0));
    for url in [server.url(), cluster.url()] {
        let client = client(url, patient);
        client.warm_up().await.unwrap();
        let spawn = |seed| {
            let client = client.clone();
            tokio::spawn(async move { run_together(&client, seed).await })
        };
        for task in join_all((0..20).map(spawn)).await {
            task.unwrap();
        }
        for seed in 20..40 {
            run_together(&client, seed).await;
        }
    }
    assert!(server.calls("exec") > 0, "some writes took the native guard");
}

#[tokio::test]
async fn a_call_waits_for_its_tasks_large_write_though_nobody_polls_that() {
    let (server, relay, client) = setup(patient).await;
    let set = format!("SET k {}-late", "v".repeat(10_000));
    relay.inject(Fault::DelayRequest(ms(200)), "-late");
    let mut large = pin!(query::<()>(&client, &set));
    assert!(poll!(&mut large).is_pending());

    assert_eq!(query::<i64>(&client, "DEL k").await.unwrap(), 1);

    large.await.unwrap();
    assert_eq!((server.query::<i64>("EXISTS k"), relay.faults()), (0, 1));
}

#[tokio::test]
async fn a_call_that_runs_out_of_time_behind_a_large_write_never_runs_and_holds_no_other_task() {
    let (server, relay, client) = setup(patient).await;
    let set = format!("SET k {}-late", "v".repeat(10_000));
    relay.inject(Fault::HoldRequest, "-late");
    let mut large = pin!(query::<()>(&client, &set));
    assert!(poll!(&mut large).is_pending());
    relay.faults_reach(1).await;

    let error = failure(&client.with_deadline(ms(100)), "INCR n").await;

    assert_ended(&error, Outcome::NotExecuted, Cause::Deadline);
    assert_eq!(spawn::<i64>(&client, "INCR n").await.unwrap().unwrap(), 1);
    assert_eq!(server.get("n"), 1);
}
