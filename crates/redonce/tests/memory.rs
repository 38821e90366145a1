//! Memory and allocations. It is a program of its own, since it counts the whole process's.

use std::time::Duration;

use redis::AsyncCommands;
use redonce::{Client, Config};
use redonce_testkit::{Fault, Relay, Server};

/// Counts what this thread allocates, which is all of the client's and none of the relay's.
fn measure<T>(
    runtime: &tokio::runtime::Runtime,
    work: impl Future<Output = T>,
) -> allocation_counter::AllocationInfo {
    allocation_counter::measure(|| drop(runtime.block_on(work)))
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// 200 workers make `calls` calls of every kind, and drop one in eight half way.
async fn churn(client: &Client, calls: usize, seed: u64) {
    let work = |worker| {
        let mut client = client.clone();
        tokio::spawn(async move {
            let mut rng = fastrand::Rng::with_seed(seed + worker);
            for _ in 0..calls / 200 {
                let (kind, key, cancel) =
                    (rng.u16(..1000), rng.u8(..).to_string(), rng.u8(..8) == 0);
                let call = async {
                    match kind {
                        0 => {
                            client
                                .idempotent(format!("id{key}"))
                                .incr::<_, _, ()>("data:once", 1)
                                .await
                        }
                        1 => {
                            redis::pipe()
                                .incr("data:n", 1)
                                .get("data:n")
                                .exec_async(&mut client)
                                .await
                        }
                        2..300 => client.incr("data:n", 1).await,
                        _ => client.get(key).await,
                    }
                };
                tokio::select! {
                    biased;
                    _ = call => {}
                    () = tokio::task::yield_now(), if cancel => {}
                }
            }
        })
    };
    futures_util::future::join_all((0..200).map(work)).await;
}

#[test]
fn memory_is_flat_over_a_million_calls_with_faults_and_cancellations_and_every_key_has_a_ttl() {
    let (server, runtime) = (Server::start(), runtime());
    let relay = Relay::start(&server).unwrap();
    let config = Config::builder(relay.url())
        .command_timeout(Duration::from_millis(250))
        .backoff_max(Duration::from_millis(5));
    let client = Client::new(config.breaker_enabled(false).build().unwrap()).unwrap();
    let cuts = [Fault::CutRequest, Fault::HalveRequest, Fault::CutReply, Fault::HalveReply];
    relay.inject_randomly(&[&cuts.repeat(8)[..], &[Fault::Silence]].concat(), "", 0.01, 1);

    runtime.block_on(churn(&client, 100_000, 0));
    let grown = measure(&runtime, churn(&client, 1_000_000, 1000)).bytes_current;

    let stats = client.stats();
    println!("{grown} bytes more after {} faults: {stats:?}", relay.faults());
    assert!(grown < 400_000, "grew by {grown} bytes");
    assert!(
        relay.faults() > 30
            && stats.recovered > 0
            && stats.calls < 1_050_000
            && stats.in_flight == 0
    );
    let ours: Vec<String> = server.query("KEYS redonce:*");
    assert!(
        ours.len() > 100
            && ours.iter().all(|key| server.query::<i64>(&format!("PTTL {key}")) != -1)
    );
}

#[test]
fn a_call_makes_few_allocations() {
    let (server, runtime) = (Server::start(), runtime());
    let client = runtime.block_on(Client::connect(server.url())).unwrap();
    server.run("SET k v");
    // One for the future that redis-rs's trait boxes, and one for a string reply.
    for (line, most) in [(["GET", "k"], 2.1), (["INCR", "n"], 1.1)] {
        let cmd = redis::Cmd::new().arg(&line).take();
        let worker = async |_| {
            let mut client = client.clone();
            for _ in 0..200 {
                redis::aio::ConnectionLike::req_packed_command(&mut client, &cmd).await.unwrap();
            }
        };
        let work = || futures_util::future::join_all((0..256).map(worker));
        runtime.block_on(work());
        let per_call = measure(&runtime, work()).count_total as f64 / (256.0 * 200.0);
        println!("{line:?}: {per_call:.3} allocations a call");
        assert!(per_call <= most, "{line:?} makes {per_call}");
    }
}

#[test]
#[cfg(feature = "cache")]
fn near_copies_stay_within_local_bytes_when_ten_times_as_many_are_read() {
    const LIMIT: usize = 1 << 20;
    for size in [10, 1000, 50_000] {
        let (server, runtime) = (Server::start(), runtime());
        let near = |cache: redonce::CacheOptions| cache.near(true).local_bytes(LIMIT);
        let config = Config::builder(server.url()).command_timeout(Duration::from_secs(30));
        let [writer, reader] = [config.clone(), config.cache("rows", near)]
            .map(|config| Client::new(config.build().unwrap()).unwrap().cache("rows").unwrap());
        let keys: Vec<_> = (0..10 * LIMIT / (size + 300)).map(|key| key.to_string()).collect();
        let read = async |cache: &redonce::Cache<String>, keys: &[String]| {
            let row = move |key| (key, "x".repeat(size));
            let rows = move |keys: Vec<_>| async move {
                Ok::<_, &str>(keys.into_iter().map(row).collect())
            };
            for keys in keys.chunks(100_000 / (size + 500)) {
                cache.get_many(keys, rows).await.unwrap();
            }
        };
        runtime.block_on(async {
            read(&writer, &keys).await;
            read(&reader, &keys[..1]).await;
        });

        let grown = measure(&runtime, read(&reader, &keys)).bytes_current as usize;

        println!("{grown} bytes for {} values of {size}", keys.len());
        // The rest is the buffers of its connection.
        assert!(
            (LIMIT / 2..LIMIT + 400_000).contains(&grown),
            "{grown} bytes for values of {size}"
        );
        assert_eq!(reader.stats().loads, 0);
    }
}
