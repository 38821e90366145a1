//! Blocking pops: each job is delivered once, and nobody sleeps beside one.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use redis::{Value, aio::ConnectionLike};
use redonce::{Cause, Client, Outcome};
use redonce_testkit::{Cluster, Fault, Relay, Server, eventually};

use crate::support::*;

/// A pop that waits for `TIME`, and what gives it the job `JOB`.
const KINDS: [(&str, &str); 10] = [
    ("BLPOP q TIME", "RPUSH q JOB"),
    ("BRPOP none q TIME", "LPUSH q JOB"),
    ("BRPOPLPUSH q taken TIME", "LPUSH q JOB"),
    ("BLMOVE q taken LEFT RIGHT TIME", "RPUSH q JOB"),
    ("BZPOPMIN q TIME", "ZADD q 1.5 JOB"),
    ("BZPOPMAX none q TIME", "ZADD q inf JOB"),
    ("XREADGROUP GROUP g c COUNT 1 BLOCK TIME000 STREAMS s >", "XADD s * job JOB"),
    ("BLMPOP TIME 2 none q LEFT", "RPUSH q JOB"),
    ("BZMPOP TIME 1 q MIN COUNT 2", "ZADD q 2 JOB"),
    ("BLMPOP TIME 1 q RIGHT COUNT 3", "RPUSH q JOB"),
];

fn kinds(server: &Server) -> &'static [(&'static str, &'static str)] {
    if server.version() >= (7, 0) { &KINDS } else { &KINDS[..7] }
}

fn pop(kind: &str, seconds: u32) -> String {
    kind.replace("TIME000", &(seconds * 1000).to_string()).replace("TIME", &seconds.to_string())
}

fn reset(server: &Server) {
    for line in ["DEL q s taken none", "XGROUP CREATE s g $ MKSTREAM"] {
        server.run(line);
    }
}

/// Starts a worker, and returns once the server has been asked to speak of its keys.
async fn sleeper(
    server: &Server,
    client: &Client,
    line: &str,
) -> tokio::task::JoinHandle<redis::RedisResult<Value>> {
    let (looks, before) = (server.calls("exists"), client.stats().waiting_for_jobs);
    let worker = spawn(client, line);
    let sleeps = || {
        client.stats().waiting_for_jobs > before && (before > 0 || server.calls("exists") > looks)
    };
    eventually("the worker sleeps", sleeps).await;
    worker
}

fn jobs_in(reply: &Value) -> Vec<u32> {
    let text = format!("{reply:?}");
    text.split("job-").skip(1).map(|rest| rest[..5].parse().unwrap()).collect()
}

#[tokio::test]
async fn each_kind_answers_as_it_does_bare_at_once_after_a_wait_and_at_its_timeout() {
    for protocol in ["resp2", "resp3"] {
        let server = Server::start();
        let url = format!("{}?protocol={protocol}", server.url());
        let (ours, direct) = (client(&url, patient), redis::Client::open(url).unwrap());
        let unhurried = redis::AsyncConnectionConfig::new().set_response_timeout(None);
        let mut direct =
            direct.get_multiplexed_async_connection_with_config(&unhurried).await.unwrap();
        for (kind, push) in kinds(&server) {
            let (line, push) = (pop(kind, 0), push.replace('*', "1-1"));
            let fill = || [reset(&server), server.run(&push)];
            fill();
            let expected = direct.req_packed_command(&cmd(&line)).await.unwrap();

            fill();
            assert_eq!(query(&ours, &line).await.as_ref(), Ok(&expected), "{line}");
            reset(&server);
            let worker = sleeper(&server, &ours, &line).await;
            server.run(&push);
            assert_eq!(worker.await.unwrap(), Ok(expected), "{line}");

            let brief = kind.replace("TIME000", "10").replace("TIME", "0.01");
            assert_eq!(query(&ours, &brief).await, Ok(Value::Nil), "{brief}");
            let mistakes = [
                kind.replace("TIME", "-1"),
                kind.replace("TIME", "inf"),
                line.replace("LEFT", "UP") + " x",
            ];
            for line in mistakes.into_iter().chain([line]) {
                server.run("MSET q text s text");
                let expected = direct.req_packed_command(&cmd(&line)).await.unwrap();
                assert!(matches!(expected, Value::ServerError(_)), "{line}");
                assert_eq!(
                    ours.clone().req_packed_command(&cmd(&line)).await,
                    Ok(expected),
                    "{line}"
                );
            }
        }
        assert_eq!(ours.stats().unprotected, 0);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_job_is_delivered_once_with_one_request_or_reply_in_fifty_cut() {
    let jobs: u32 = std::env::var("REDONCE_JOBS").map_or(1000, |jobs| jobs.parse().unwrap());
    let (server, relay, client) = setup(|config| patient(config).backoff_base(ms(2))).await;
    let cuts = [Fault::CutRequest, Fault::HalveRequest, Fault::CutReply, Fault::HalveReply];
    relay.inject_randomly(&cuts, "", 0.02, 1);
    for (kind, push) in kinds(&server) {
        reset(&server);
        let (taken, faults) = (Arc::new(Mutex::new(Vec::new())), relay.faults());
        let work = |_| {
            let (client, taken, line) = (client.clone(), taken.clone(), pop(kind, 0));
            tokio::spawn(async move {
                loop {
                    match query(&client, &line).await {
                        Ok(reply) => taken.lock().extend(jobs_in(&reply)),
                        Err(error) => {
                            assert_eq!(Outcome::of(&error), Outcome::NotExecuted, "{error}")
                        }
                    }
                }
            })
        };
        let workers: Vec<_> = (0..8).map(work).collect();

        // In bursts of every size, so that workers keep falling asleep.
        let (mut producer, mut sizes) = (server.connection().unwrap(), (1..20).cycle());
        let mut next = 0;
        while next < jobs {
            let end = jobs.min(next + sizes.next().unwrap());
            for job in std::mem::replace(&mut next, end)..end {
                cmd(&push.replace("JOB", &format!("job-{job:05}"))).exec(&mut producer).unwrap();
            }
            eventually(&format!("{kind} has taken {end} jobs"), || {
                taken.lock().len() >= end as usize
            })
            .await;
        }

        assert!(workers.iter().all(|worker| !worker.is_finished()), "{kind}");
        workers.iter().for_each(|worker| worker.abort());
        eventually("the workers have left", || client.stats().in_flight == 0).await;
        let taken = taken.lock();
        assert_eq!(
            (taken.len(), BTreeSet::from_iter(&*taken).len()),
            (jobs as usize, jobs as usize),
            "{kind}"
        );
        assert!(relay.faults() > faults, "{kind}");
        println!("{kind}: {jobs} jobs, {} cuts", relay.faults() - faults);
    }
    assert!(
        client.stats().recovered > 0 && client.stats().unprotected == 0,
        "{:?}",
        client.stats()
    );
}

#[tokio::test]
async fn waiters_are_served_oldest_first_and_one_push_can_serve_them_all() {
    let (server, _relay, client) = setup(patient).await;
    let mut workers = Vec::new();
    for _ in 0..40 {
        workers.push(sleeper(&server, &client, "BLPOP q 0").await);
    }

    for (job, worker) in workers.drain(..5).enumerate() {
        let looks = server.calls("exists");
        server.run(&format!("RPUSH q job-{job:05}"));
        eventually("the oldest has the job", || worker.is_finished()).await;
        assert_eq!(jobs_in(&worker.await.unwrap().unwrap()), [job as u32]);
        // Jobs in a row call several waiters at once, and the order among those is open.
        eventually("the next one has looked", || server.calls("exists") > looks).await;
    }
    server.run(&format!("RPUSH q{}", " job".repeat(36)));

    assert!(try_join_all(workers).await.unwrap().iter().all(Result::is_ok));
    assert_eq!((server.query("LLEN q"), client.stats().connections_used), (1, 0));
}

#[tokio::test]
async fn a_waiter_gets_its_job_whatever_happened_meanwhile() {
    let (server, relay, client) = setup(|config| config.command_timeout(ms(200))).await;
    let in_db_1 = |line| {
        redis::pipe()
            .add_command(cmd("SELECT 1"))
            .add_command(cmd(line))
            .exec(&mut server.connection().unwrap())
    };
    for event in ["cut", "silence", "flush", "swap", "wrong type", "stall", "cancel"] {
        let first = sleeper(&server, &client, "BLPOP q other 0").await;
        let second = sleeper(&server, &client, "BLPOP q other 0").await;
        match event {
            "cut" => relay.reset_open().await,
            "silence" => relay.silence_open(),
            "flush" => server.run("FLUSHALL"),
            "wrong type" => {
                // A pop that has only just begun would rightly fail.
                let looks = server.calls("exists");
                eventually("a heartbeat", || server.calls("exists") > looks).await;
                server.run("SET q text");
            }
            "stall" => {
                let timeouts = client.stats().connect_timeouts;
                server.freeze();
                eventually("a whole deadline has passed", || {
                    client.stats().connect_timeouts > timeouts + 2
                })
                .await;
                server.thaw();
            }
            "cancel" => first.abort(),
            _ => {}
        }
        match event {
            "swap" => [in_db_1("RPUSH other a b").unwrap(), server.run("SWAPDB 0 1")][0],
            _ => server.run("RPUSH other a b"),
        }

        assert!(second.await.unwrap().is_ok(), "{event}");
        assert!(first.await.map_or(event == "cancel", |job| job.is_ok()), "{event}");
        assert_eq!(server.query::<u8>("LLEN other"), u8::from(event == "cancel"), "{event}");
        server.run("DEL q other");
    }
    assert_eq!(relay.faults(), 2);
}

#[tokio::test]
async fn a_pop_that_was_sent_outlasts_a_stall_longer_than_the_deadline() {
    let (server, relay, client) = setup(|it| it.command_timeout(ms(100)).deadline(ms(200))).await;
    server.run("RPUSH q job-00001");

    server.freeze();
    let worker = spawn(&client, "BLPOP q 0");
    // Each look at whether the server is busy takes a connect timeout.
    eventually("several deadlines have passed", || client.stats().connect_timeouts > 0).await;
    server.thaw();

    assert_eq!(jobs_in(&worker.await.unwrap().unwrap()), [1]);
    assert!(relay.accepted() > 1);
}

#[tokio::test]
async fn an_idle_reader_of_a_stream_outlasts_a_server_that_takes_no_writes() {
    let (server, _relay, client) = setup(patient).await;
    reset(&server);
    let reader = sleeper(&server, &client, &pop(KINDS[6].0, 0)).await;

    server.run("CONFIG SET min-replicas-to-write 1");
    let looks = server.calls("exists");
    eventually("two heartbeats", || reader.is_finished() || server.calls("exists") > looks + 1)
        .await;
    for line in ["CONFIG SET min-replicas-to-write 0", "XADD s * job job-00002"] {
        server.run(line);
    }

    assert_eq!(jobs_in(&reader.await.unwrap().unwrap()), [2]);
}

#[tokio::test]
async fn workers_who_come_and_go_still_find_a_job_of_which_the_server_says_nothing() {
    let (server, _relay, client) = setup(patient).await;
    let (found, mut jobs) = tokio::sync::mpsc::unbounded_channel();
    for timeout in [0.6, 0.7, 0.9] {
        let (client, found) = (client.clone(), found.clone());
        tokio::spawn(async move {
            while query(&client, &format!("BLPOP q {timeout}")).await == Ok(Value::Nil) {}
            found.send(())
        });
    }
    eventually("the key is tracked", || server.calls("exists") > 0).await;

    let mut in_db_1 = server.connection().unwrap();
    for line in ["SELECT 1", "RPUSH q job", "SWAPDB 0 1"] {
        cmd(line).exec(&mut in_db_1).unwrap();
    }

    eventually("a worker has the job", || jobs.try_recv().is_ok()).await;
    assert_eq!(server.query::<u8>("LLEN q"), 0);
}

#[tokio::test]
async fn a_waiter_follows_an_empty_slot_to_another_node() {
    let cluster = Cluster::start(3, 0);
    let client = client(cluster.url(), patient);
    let worker = sleeper(cluster.server_of("b"), &client, "BLPOP b {b}2 0").await;

    cluster.move_slot(cluster.slot("b"));
    cluster.server_of("b").run("RPUSH b job-00007");

    assert_eq!(jobs_in(&worker.await.unwrap().unwrap()), [7]);
}

#[tokio::test]
async fn a_waiter_is_told_what_a_bare_one_is() {
    let (server, _relay, client) = setup(|config| config.max_waiting(1)).await;
    reset(&server);
    let reader = sleeper(&server, &client, &pop(KINDS[6].0, 0)).await;
    assert_ended(&failure(&client, "BLPOP q 0").await, Outcome::NotExecuted, Cause::QueueFull);
    server.run("XGROUP DESTROY s g");
    assert_eq!(reader.await.unwrap().unwrap_err().code(), Some("NOGROUP"));

    let mover = sleeper(&server, &client, "BRPOPLPUSH q taken 0").await;
    for line in ["SET taken text", "RPUSH q job"] {
        server.run(line);
    }
    assert_eq!(mover.await.unwrap().unwrap_err().code(), Some("WRONGTYPE"));

    let orphan = sleeper(&server, &client, "BLPOP none 0").await;
    server.kill();
    assert_eq!(Outcome::of(&orphan.await.unwrap().unwrap_err()), Outcome::NotExecuted);
}

#[tokio::test]
async fn a_user_who_lacks_what_a_protected_pop_needs_blocks_as_ever() {
    for rules in
        ["-@all +brpop", "+@all -client", "+@all -exists", "+@all -rpop", "+@all -@scripting"]
    {
        let server = Server::builder().config(format!("user shop on >pw ~* {rules}")).start();
        let relay = Relay::to(&server).await;
        let client = client(format!("redis://shop:pw@{}", relay.addr()), patient);
        let worker = spawn::<(String, String)>(&client, "BRPOP none q 60");
        eventually(rules, || server.info("blocked_clients").unwrap() == "1").await;

        server.run("RPUSH q job");

        assert_eq!((&*worker.await.unwrap().unwrap().1, client.stats().unprotected), ("job", 1));
    }
}

#[tokio::test]
async fn over_maxmemory_a_pop_of_several_keys_is_still_protected() {
    let (server, relay, client) = setup(patient).await;
    for line in ["RPUSH q a b", "CONFIG SET maxmemory 1"] {
        server.run(line);
    }
    relay.inject(Fault::CutReply, b"LPOP\xa1q");
    assert_eq!(query(&client, "BLPOP none q 0").await, Ok(("q".to_owned(), "a".to_owned())));
    assert_eq!((server.query("LLEN q"), relay.faults(), client.stats().unprotected), (1, 1, 0));
}
