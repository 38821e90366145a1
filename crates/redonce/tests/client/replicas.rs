//! `replicas`, and the report of writes that a new primary lacks.

use redis::{AsyncCommands, Value};
use redonce::{Cause, Client, ConfigBuilder, EventKind, Outcome, Writes};
use redonce_testkit::{Fault, Relay, Server, eventually};

use crate::{confirmation::Service, support::*};

/// One write for each way in which a write can travel. Each leaves the key `done`.
const WAYS: [&str; 8] =
    ["small", "large", "pipeline", "transaction", "id", "watch", "dedicated", "bare"];

async fn write(client: &Client, way: &str) -> redis::RedisResult<()> {
    let mut client = client.clone();
    match way {
        "large" => client.set("done", "1".repeat(5000)).await,
        "pipeline" => redis::pipe().get("other").incr("done", 1).exec_async(&mut client).await,
        "transaction" => redis::pipe().atomic().incr("done", 1).exec_async(&mut client).await,
        "id" => client.idempotent("order-1").incr("done", 1).await,
        "watch" => {
            let mut watching = client.dedicated().await?;
            cmd("WATCH done").exec_async(&mut watching).await?;
            redis::pipe().atomic().incr("done", 1).exec_async(&mut watching).await
        }
        "dedicated" => client.dedicated().await?.incr("done", 1).await,
        _ => client.incr("done", 1).await,
    }
}

fn for_way(way: &str, config: ConfigBuilder) -> ConfigBuilder {
    config.writes(if way == "bare" { Writes::AtMostOnce } else { Writes::ExactlyOnce })
}

fn has(server: &Server, key: &str) -> bool {
    server.query(&format!("EXISTS {key}"))
}

async fn until_a_wait_blocks(server: &Server) {
    eventually("WAIT blocks", || server.info("blocked_clients").unwrap() == "1").await;
}

#[tokio::test]
async fn a_write_is_answered_only_once_the_replica_has_it() {
    for way in WAYS {
        let service = Service::start().await;
        let client = client(service.name.url(), |it| for_way(way, patient(it)).replicas(1));
        service.replication.cut_off_replicas();

        let writing = tokio::spawn({
            let client = client.clone();
            async move { write(&client, way).await }
        });
        eventually(way, || has(&service.primary, "done")).await;
        until_a_wait_blocks(&service.primary).await;
        assert!(query::<bool>(&client, "EXISTS done").await.unwrap(), "reads go on");
        assert!(!writing.is_finished() && !has(&service.successor, "done"), "{way}");

        service.replication.heal();
        writing.await.unwrap().unwrap();
        assert!(has(&service.successor, "done"), "{way}");
    }
}

#[tokio::test]
async fn with_no_replica_a_write_runs_once_and_is_unknown() {
    let server = Server::start();
    for way in WAYS {
        server.run("FLUSHALL");
        let client = client(server.url(), |it| for_way(way, it.deadline(ms(1000))));

        let error = write(&client.with_replicas(1), way).await.unwrap_err();

        assert_ended(&error, Outcome::Unknown, Cause::Unconfirmed);
        assert!(way == "large" || server.get("done") == 1, "{way}");
        assert_eq!(write(&client, way).await, Ok(()), "the pool's own writes don't wait");
    }
}

#[tokio::test]
async fn a_group_that_is_refused_before_it_starts_waits_for_no_replica() {
    let server = Server::start();
    let client = client(server.url(), patient);
    assert_eq!(query(&client.idempotent("order-1"), "INCRBY points 5").await, Ok(5));

    let error = failure(&client.with_replicas(1).idempotent("order-1"), "INCRBY points 6").await;

    assert_ended(&error, Outcome::NotExecuted, Cause::KeyReused);
    assert_eq!(server.get("points"), 5);
}

#[tokio::test]
async fn writes_that_wait_for_a_replica_leave_their_permits_to_reads() {
    let server = Server::start();
    let client = client(server.url(), |it| patient(it).replicas(1).max_in_flight(2).max_waiting(2));
    for count in 1..=4 {
        spawn::<()>(&client, "INCR n");
        eventually("it has run", || server.get("n") == count).await;
    }

    assert_eq!(query(&client, "GET n").await, Ok(4));
    assert_ended(&failure(&client, "INCR n").await, Outcome::NotExecuted, Cause::QueueFull);
}

#[tokio::test]
async fn callers_who_want_one_replica_are_not_held_by_those_who_want_two() {
    let service = Service::start().await;
    let client = client(service.name.url(), patient);
    let greedy = spawn::<()>(&client.with_replicas(2), "INCR two");
    eventually("it has run", || has(&service.primary, "two")).await;

    assert_eq!(query(&client.with_replicas(1), "INCR one").await, Ok(1));
    assert!(!greedy.is_finished());
}

#[tokio::test]
async fn a_recovered_reply_and_a_repeated_id_wait_too() {
    let service = Service::start().await;
    let client = client(service.name.url(), patient);
    service.replication.cut_off_replicas();
    let () = client.idempotent("order-1").incr("points", 5).await.unwrap();

    service.name.inject(Fault::CutReply, "stock");
    let recovered = spawn::<i64>(&client.with_replicas(1), "DECR stock");
    eventually("its reply is recovered", || client.stats().recovered == 1).await;
    let repeated = spawn::<i64>(&client.with_replicas(1).idempotent("order-1"), "INCRBY points 5");
    until_a_wait_blocks(&service.primary).await;
    assert!(!recovered.is_finished() && !repeated.is_finished());

    service.replication.heal();
    assert_eq!((recovered.await.unwrap(), repeated.await.unwrap()), (Ok(-1), Ok(5)));
    assert_eq!([service.successor.get("stock"), service.successor.get("points")], [-1, 5]);
}

#[tokio::test]
async fn a_write_that_dies_unconfirmed_with_its_primary_runs_on_the_new_one() {
    for way in ["small", "large", "pipeline", "transaction", "id"] {
        let service = Service::start().await;
        let client = client(service.name.url(), |it| patient(it).replicas(1));
        // So that the replica has each guard's ledger.
        let () = client.clone().set("warm", "1".repeat(5000)).await.unwrap();
        let () = query(&client, "DEL warm").await.unwrap();
        service.replication.cut_off_replicas();
        let writing = tokio::spawn({
            let client = client.clone();
            async move { write(&client, way).await }
        });
        eventually(way, || has(&service.primary, "done")).await;
        until_a_wait_blocks(&service.primary).await;

        service.fail_over();

        assert_eq!(writing.await.unwrap(), Ok(()), "{way}");
        assert!(if way == "large" {
            has(&service.successor, "done")
        } else {
            service.successor.get("done") == 1
        });
        assert_eq!(client.stats().writes_lost, 0, "nobody was told of it");
    }
}

#[tokio::test]
async fn a_new_primary_never_confirms_what_only_the_old_one_ran() {
    for way in ["small", "watch", "dedicated", "bare"] {
        let service = Service::start().await;
        let client = client(service.name.url(), |it| for_way(way, patient(it)).replicas(1));
        service.replication.cut_off_replicas();
        let writing = tokio::spawn(async move { write(&client, way).await });
        eventually(way, || has(&service.primary, "done")).await;
        until_a_wait_blocks(&service.primary).await;

        service.fail_over();

        assert_ended(&writing.await.unwrap().unwrap_err(), Outcome::Unknown, Cause::Unconfirmed);
    }
}

#[tokio::test]
async fn a_job_whose_pop_no_replica_confirms_goes_back_to_its_queue() {
    let server = Server::start();
    let client = client(server.url(), |config| config.replicas(1).deadline(ms(1000)));
    assert_eq!(
        query(&client, "LPOP jobs").await,
        Ok(Value::Nil),
        "an idle worker needs no replica"
    );
    assert_eq!(query(&client, "BLPOP jobs more 0.01").await, Ok(Value::Nil));
    server.run("RPUSH jobs first second");

    for (put_back, pop) in (1..).zip(["LPOP jobs", "BLPOP jobs 0", "BLPOP more jobs 0"]) {
        assert_ended(&failure(&client, pop).await, Outcome::Unknown, Cause::Unconfirmed);
        eventually(pop, || client.stats().jobs_put_back == put_back).await;
    }
    // A pipeline's job would not be put back, so it takes none.
    let error = redis::pipe().lpop("jobs", None).incr("n", 1).exec_async(&mut client.clone()).await;
    assert_eq!(Outcome::of(&error.unwrap_err()), Outcome::NotExecuted);

    assert_eq!(server.query::<Vec<String>>("LRANGE jobs 0 -1"), ["first", "second"]);
    assert_eq!(client.stats().jobs_lost, 0);
}

/// A `BLPOP` that the server holds, on a dedicated connection or because writes are not protected.
async fn bare_pop(mut client: Client, way: &str, seconds: f64) -> redis::RedisResult<Value> {
    match way {
        "dedicated" => client.dedicated().await?.blpop("jobs", seconds).await,
        _ => client.blpop("jobs", seconds).await,
    }
}

#[tokio::test]
async fn a_pop_that_the_server_has_held_waits_for_the_replica_too() {
    for way in ["dedicated", "bare"] {
        let service = Service::start().await;
        let client =
            client(service.name.url(), |it| for_way(way, it.deadline(ms(2000))).replicas(1));
        write(&client, "small").await.unwrap();
        let worker = tokio::spawn(bare_pop(client, way, 30.0));
        eventually("it blocks", || service.primary.info("blocked_clients").unwrap() == "1").await;
        // Whatever its connection has done so far is then acknowledged.
        service.primary.run("SET earlier 1");
        eventually("the replica has acknowledged all", || {
            let offset = service.primary.info("master_repl_offset").unwrap();
            service.primary.info("slave0").unwrap().contains(&format!("offset={offset},"))
        })
        .await;
        service.replication.cut_off_replicas();

        service.primary.run("RPUSH jobs only");

        assert_ended(&worker.await.unwrap().unwrap_err(), Outcome::Unknown, Cause::Unconfirmed);
    }
}

#[tokio::test]
async fn a_bare_pop_takes_no_job_while_the_replica_is_missing() {
    let server = Server::start();
    server.run("RPUSH jobs only");
    for way in ["dedicated", "bare"] {
        let client = client(server.url(), |it| for_way(way, it.deadline(ms(1000))).replicas(1));

        let error = bare_pop(client, way, 1.0).await.unwrap_err();

        assert_eq!((Outcome::of(&error), has(&server, "jobs")), (Outcome::NotExecuted, true));
    }
}

#[tokio::test]
async fn a_replica_that_lags_by_more_than_one_wait_still_confirms() {
    let service = Service::start().await;
    // The first `WAIT` blocks for a quarter of this timeout.
    let client = client(service.name.url(), |it| patient(it).command_timeout(ms(800)).replicas(1));
    service.replication.lag_replicas(ms(900));

    for way in ["small", "dedicated"] {
        write(&client, way).await.unwrap();
    }
    assert_eq!(service.successor.get("done"), 2);
}

#[tokio::test]
async fn a_worker_that_leaves_while_its_pop_waits_loses_no_job() {
    let service = Service::start().await;
    let client = client(service.name.url(), |config| patient(config).replicas(1));
    let () = query(&client, "RPUSH jobs only").await.unwrap();
    service.replication.cut_off_replicas();
    let worker = spawn::<String>(&client, "LPOP jobs");
    until_a_wait_blocks(&service.primary).await;

    worker.abort();
    assert!(worker.await.unwrap_err().is_cancelled());
    service.replication.heal();

    eventually("it is back", || client.stats().jobs_put_back == 1).await;
    assert_eq!(service.successor.query::<Vec<String>>("LRANGE jobs 0 -1"), ["only"]);
}

#[tokio::test]
async fn a_job_that_a_failover_has_returned_is_not_put_back_as_well() {
    let service = Service::start().await;
    let client = client(service.name.url(), |config| config.replicas(1).deadline(ms(2000)));
    let () = query(&client, "RPUSH jobs only").await.unwrap();
    service.replication.cut_off_replicas();
    let worker = spawn::<String>(&client, "LPOP jobs");
    until_a_wait_blocks(&service.primary).await;
    service.primary.kill();
    assert_ended(&worker.await.unwrap().unwrap_err(), Outcome::Unknown, Cause::Unconfirmed);

    service.successor.run("REPLICAOF NO ONE");
    service.name.retarget(&service.successor);

    eventually("the pop is looked into", || client.stats().in_flight == 0).await;
    assert_eq!(service.successor.query::<Vec<String>>("LRANGE jobs 0 -1"), ["only"]);
    assert_eq!((client.stats().jobs_put_back, client.stats().jobs_lost), (0, 0));
}

#[tokio::test]
async fn without_replicas_a_held_job_goes_to_the_new_primary_only_if_that_has_its_pop() {
    for is_replicated in [false, true] {
        let (logs, _guard) = capture_logs();
        let service = Service::start().await;
        let client = client(service.name.url(), patient);
        let () = query(&client.with_replicas(1), "RPUSH jobs only").await.unwrap();
        if !is_replicated {
            service.replication.cut_off_replicas();
        }
        // The primary is full, so the job is still held when it dies.
        service.primary.run("CONFIG SET maxmemory 1");
        service.name.inject(Fault::SilenceReply, "LPOP");
        let worker = spawn::<String>(&client, "LPOP jobs");
        service.name.faults_reach(1).await;
        worker.abort();
        assert!(worker.await.unwrap_err().is_cancelled());
        service.name.reset_open().await;
        eventually("the job is held", || logs().contains("could not be put back yet")).await;
        eventually("the replica follows", || has(&service.successor, "jobs") != is_replicated)
            .await;

        service.fail_over();

        eventually("the pop is looked into", || client.stats().in_flight == 0).await;
        assert_eq!(service.successor.query::<Vec<String>>("LRANGE jobs 0 -1"), ["only"]);
        let stats = client.stats();
        assert_eq!((stats.jobs_put_back, stats.jobs_lost), (is_replicated.into(), 0));
    }
}

#[tokio::test]
async fn where_wait_is_forbidden_a_write_is_refused_before_it_runs() {
    let server = Server::builder().config("user app on >secret ~* +@all -wait").start();
    let url = format!("redis://app:secret@{}", server.addr());
    let client = client(url, |config| patient(config).replicas(1));

    let error = failure(&client, "INCR n").await;

    assert_ended(&error, Outcome::NotExecuted, Cause::Refused);
    assert!(error.to_string().contains("refuses WAIT") && !has(&server, "n"), "{error}");
}

#[tokio::test]
async fn a_full_server_still_confirms_a_delete() {
    let service = Service::start().await;
    let client = client(service.name.url(), |config| patient(config).replicas(1));
    let () = query(&client, "SET old 1").await.unwrap();
    service.primary.run("CONFIG SET maxmemory 1");

    assert_eq!(query(&client, "DEL old").await, Ok(1));
    assert!(!has(&service.successor, "old") && errors(&service.primary, "OOM") > 0);
}

#[tokio::test]
async fn a_cache_loads_with_no_replica_and_its_invalidation_waits_for_one() {
    let server = Server::start();
    let client = client(server.url(), |config| config.replicas(1).deadline(ms(1000)));
    let cache = client.cache::<u32>("rows").unwrap();

    let loaded = cache.get_or_load("a", || async { Ok::<_, std::io::Error>(Some(7)) }).await;
    assert_eq!((loaded.unwrap(), client.stats().unknown, server.calls("wait")), (Some(7), 0, 0));
    assert!(cache.invalidate("a").await.is_err() && server.calls("wait") > 0);
}

/// The first report of lost writes among `events`.
async fn report(events: &mut redonce::Events) -> (u64, u64) {
    loop {
        if let EventKind::WritesLost { lost, unproven } =
            tokio::time::timeout(AGES, events.next()).await.unwrap().unwrap().kind
        {
            return (lost, unproven);
        }
    }
}

#[tokio::test]
async fn a_failover_reports_how_many_acknowledged_writes_it_has_lost() {
    let (logs, _guard) = capture_logs();
    let service = Service::start().await;
    let mut client = client(service.name.url(), patient);
    let (mut events, large) = (client.events(), "1".repeat(5000));
    let () = client.incr("n", 1).await.unwrap();
    let () = client.with_replicas(1).set("large", &large).await.unwrap();

    service.replication.cut_off_replicas();
    let () = client.incr("n", 1).await.unwrap();
    let () = client.set("large", &large).await.unwrap();
    redis::pipe().incr("n", 1).get("n").del("large").exec_async(&mut client).await.unwrap();
    service.fail_over();

    assert_eq!(client.get("n").await, Ok(1));
    assert_eq!((report(&mut events).await, client.stats().writes_lost), ((4, 0), 4));
    assert!(logs().contains("the server lacks 4 acknowledged writes"), "{}", logs());
}

#[tokio::test]
async fn a_restart_reports_what_its_snapshot_lacks_or_that_no_ledger_can_tell() {
    for (way, has_snapshot, expected) in
        [("small", true, (2, 0)), ("small", false, (0, 3)), ("watch", true, (0, 2))]
    {
        let server = Server::start();
        let client = client(server.url(), patient);
        let mut events = client.events();
        write(&client, "small").await.unwrap();
        if has_snapshot {
            server.run("SAVE");
        }
        for _ in 0..2 {
            write(&client, way).await.unwrap();
        }
        server.kill();
        server.restart();

        let _: Value = query(&client, "GET done").await.unwrap();
        assert_eq!(report(&mut events).await, expected, "{way}");
    }
}

#[tokio::test]
async fn a_pop_that_found_no_job_is_not_reported_as_a_write() {
    let server = Server::start();
    let client = client(server.url(), patient);
    let mut events = client.events();
    assert_eq!(bare_pop(client.clone(), "dedicated", 0.01).await, Ok(Value::Nil));
    write(&client, "small").await.unwrap();
    server.kill();
    server.restart();

    let _: Value = query(&client, "GET done").await.unwrap();
    assert_eq!(report(&mut events).await, (0, 1));
}

#[tokio::test]
async fn a_cut_a_flush_and_a_failover_that_loses_nothing_report_no_loss() {
    let service = Service::start().await;
    let relay = Relay::start(service.name.addr()).unwrap();
    let client = client(relay.url(), patient);
    let mut events = client.events();
    write(&client, "small").await.unwrap();
    service.primary.run("FLUSHALL");
    relay.reset_open().await;
    // A write that met the reset would be unknown, since its ledger is flushed.
    let _: Value = query(&client, "GET done").await.unwrap();
    write(&client.with_replicas(1), "small").await.unwrap();
    service.fail_over();
    write(&client, "small").await.unwrap();
    eventually("it has read the old ledgers", || service.successor.calls("hmget") > 0).await;

    // A loss that is certain, so that any earlier report has come before it.
    // It may be saving for its own replica just now.
    eventually("it has saved", || service.successor.try_query::<()>("SAVE").is_ok()).await;
    write(&client, "small").await.unwrap();
    service.successor.kill();
    service.successor.restart();
    service.successor.run("REPLICAOF NO ONE");
    let _: Value = query(&client, "GET done").await.unwrap();
    assert_eq!(report(&mut events).await, (1, 0));
}
