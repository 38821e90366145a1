//! Workers, large values and `WATCH` through the proxy.

use std::time::{Duration, Instant};

use redonce_testkit::{Fault, Relay, Server, eventually};

use crate::sidecar::Sidecar;

const PATIENT: &str = "timeouts = { connect = '30s', command = '30s', deadline = '60s' }\n";

#[tokio::test]
async fn idle_workers_on_one_queue_cost_the_server_two_connections_and_few_commands() {
    // As many as a process may usually have sockets for, beside the other tests.
    let count: u64 = std::env::var("REDONCE_WORKERS").map_or(200, |it| it.parse().unwrap());
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let proxy = Sidecar::start(&relay.url(), PATIENT);
    let mut workers: Vec<_> = (0..count).map(|_| proxy.client()).collect();
    let mut patient = proxy.client();
    patient.send("BRPOP jobs 0");
    eventually("the key is tracked", || server.info("tracking_total_keys").unwrap() == "1").await;
    workers.iter_mut().for_each(|worker| _ = worker.ask("PING"));

    // Each asks again whenever its time is over, as Celery does.
    let (started, before) = (Instant::now(), relay.requests());
    let pops = server.calls("rpop");
    for _ in 0..3 {
        workers.iter_mut().for_each(|worker| _ = worker.send("BRPOP jobs 1"));
        assert!(workers.iter_mut().all(|worker| worker.read() == "*-1"));
    }
    let (requests, pops) = (relay.requests() - before, server.calls("rpop") - pops);
    println!("{count} workers: {requests} requests and {pops} pops in {:?}", started.elapsed());

    assert!(started.elapsed() >= Duration::from_secs(3) && pops < count / 4, "{pops} pops");
    assert_eq!(relay.open(), 2);
    server.run("LPUSH jobs job");
    assert_eq!(patient.read(), "*2 $4 jobs $3 job");
}

#[tokio::test]
async fn a_lost_reply_is_recovered_for_a_pop_a_large_value_and_a_watch() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let proxy = Sidecar::start(&relay.url(), PATIENT);
    let (mut client, large) = (proxy.client(), "v".repeat(10_000));
    server.run("RPUSH jobs a b");

    for (mark, commands, replies) in [
        ("LPOP", "BLPOP jobs 0", "*2 $4 jobs $1 a"),
        ("mark", &format!("RPUSH list {large}mark"), ":1"),
        ("INCRBY", "WATCH n; MULTI; INCRBY n 7; EXEC", "+OK; +OK; +QUEUED; *1 :7"),
        ("mark", "MULTI; SET k mark; SELECT 0; EXEC", "+OK; +QUEUED; +QUEUED; -UNKNOWN ran, but"),
    ] {
        relay.inject(Fault::CutReply, mark);
        let got = client.ask(commands);
        assert!(got.starts_with(replies), "{got}");
    }

    assert_eq!(
        (proxy.client().ask("LLEN jobs; LLEN list; GET n"), relay.faults()),
        (":1; :1; $1 7".into(), 4)
    );
}

#[tokio::test]
async fn under_refuse_nothing_goes_bare() {
    let server =
        Server::builder().config("user default on nopass ~* +@all -@scripting -getex").start();
    let proxy = Sidecar::start(&server.url(), &format!("{PATIENT}fallback = 'refuse'"));
    for commands in [
        "INCR n",
        "BLPOP n 1",
        "WATCH n; MULTI; INCR n; EXEC",
        "HELLO 3; CLIENT TRACKING ON NOLOOP; INCR n",
    ] {
        let replies = proxy.client().ask(commands);
        let last = replies.rsplit_once("-NOTEXECUTED refused").map_or("", |(_, last)| last);
        assert!(last.contains("`fallback`"), "{replies}");
    }
    assert_eq!(proxy.client().ask("GET n"), "$-1");
}
