//! One server: redonce with its default settings beside redis-rs, fred, rustis and redis-tower.

use fred::interfaces::ClientLike;
use redonce::{Client, Config, Writes};
use redonce_testkit::Server;

use crate::{
    Args, distance,
    measure::{Contender, Results, compare, runtime, verdict},
    peer::{Calls, Data, Mix, Rs},
    proxy::redis_benchmark,
};

const PEERS: [&str; 4] = ["redis-rs", "fred", "rustis", "redis-tower"];
const BARE: &str = "redonce, at-most-once";
/// Takes turns beside ten times as many tasks, since the machine's speed drifts between workloads.
const FEWER_TASKS: &str = "redonce, 256 tasks";

/// The name, the calls, the tasks, the threads, the value's size, and the target over the fastest peer.
type Workload = (&'static str, Mix, u32, usize, usize, Option<f64>);

const WORKLOADS: [Workload; 21] = [
    ("GET, 256 tasks", Mix::Get, 256, 1, 16, Some(1.45)),
    ("nine GETs to one INCR, 256 tasks", Mix::NineToOne, 256, 1, 16, Some(1.35)),
    ("INCR, 256 tasks", Mix::Incr, 256, 1, 16, Some(1.2)),
    ("SET, 256 tasks", Mix::Set, 256, 1, 16, Some(1.0)),
    ("SET with EX, 256 tasks", Mix::SetEx, 256, 1, 16, Some(1.0)),
    ("a shop's mix, 256 tasks", Mix::Shop, 256, 1, 16, Some(1.1)),
    ("INCR, 1 task, 0.5 ms away", Mix::Incr, 1, 1, 16, Some(0.95)),
    ("SET, 1 task, 0.5 ms away", Mix::Set, 1, 1, 16, Some(0.95)),
    ("GET, 1 task", Mix::Get, 1, 1, 16, Some(0.97)),
    ("INCR, 1 task", Mix::Incr, 1, 1, 16, Some(0.75)),
    ("GET, 64 tasks", Mix::Get, 64, 1, 16, None),
    ("INCR, 64 tasks", Mix::Incr, 64, 1, 16, None),
    ("GET, 2560 tasks", Mix::Get, 2560, 1, 16, None),
    ("INCR, 2560 tasks", Mix::Incr, 2560, 1, 16, None),
    ("GET, 256 tasks, 2 threads", Mix::Get, 256, 2, 16, None),
    ("INCR, 256 tasks, 2 threads", Mix::Incr, 256, 2, 16, None),
    ("GET of 1 KB, 256 tasks", Mix::Get, 256, 1, 1000, None),
    ("SET of 1 KB, 256 tasks", Mix::Set, 256, 1, 1000, Some(1.0)),
    ("SET of 1 KB, 1 task", Mix::Set, 1, 1, 1000, Some(0.9)),
    ("GET of 100 KB, 32 tasks", Mix::Get, 32, 1, 100_000, Some(1.0)),
    ("SET of 100 KB, 32 tasks", Mix::Set, 32, 1, 100_000, Some(0.9)),
];

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let server = Server::builder().try_start()?;
    println!("## Clients, on {}", server.info("redis_version").unwrap_or_default());
    for workload @ (name, .., target) in WORKLOADS
        .into_iter()
        .filter(|workload| args.workload.split('|').any(|it| workload.0.starts_with(it)))
    {
        let results = measure(args, &server, workload)?;
        let rate_over = |other| results.rate_over("redonce", other);
        let client_cpu_over = |other| results.ratio("redonce", other, |it| it.client_cpu);
        let server_cpu_over = |other| results.ratio("redonce", other, |it| it.server_cpu);
        let over_fastest = PEERS.map(rate_over).into_iter().fold(f64::NAN, f64::min);
        match target {
            Some(target) => verdict("rate over the fastest peer's", over_fastest, target..),
            None => println!("- rate over the fastest peer's: **{over_fastest:.2}**"),
        }
        match name {
            "GET, 256 tasks" => {
                verdict("rate over redis-rs's", rate_over("redis-rs"), 1.0..);
                verdict(
                    "client CPU over the best peer's",
                    PEERS.map(client_cpu_over).into_iter().fold(f64::NAN, f64::max),
                    ..=0.7,
                );
            }
            "INCR, 256 tasks" => {
                verdict("rate over redis-rs's", rate_over("redis-rs"), 0.8..);
                verdict(
                    "server CPU over a bare INCR's, at its lowest",
                    PEERS.map(server_cpu_over).into_iter().fold(server_cpu_over(BARE), f64::max),
                    ..=2.5,
                );
            }
            "SET, 256 tasks" | "SET with EX, 256 tasks" => {
                verdict("server CPU over a bare SET's", server_cpu_over(BARE), ..=1.2)
            }
            "SET of 1 KB, 256 tasks" | "SET of 100 KB, 32 tasks" => {
                verdict("server CPU over a bare SET's", server_cpu_over(BARE), ..=1.3)
            }
            _ => {}
        }
        verdict("rate over its own at 256 tasks", rate_over(FEWER_TASKS), 0.8..);
    }
    Ok(())
}

fn measure(
    args: &Args,
    server: &Server,
    (name, mix, tasks, threads, size, _): Workload,
) -> anyhow::Result<Results> {
    let address =
        if name.ends_with("away") { distance::relay(server.addr())? } else { server.addr() };
    let (runtime, url, servers) = (runtime(threads)?, format!("redis://{address}"), [server]);
    let (ours, bare, manager, fred, rustis, tower) = runtime.block_on(async {
        let fred = fred::types::Builder::from_config(fred::types::config::Config::from_url(&url)?)
            .build()?;
        fred.init().await?;
        anyhow::Ok((
            Client::connect(&url).await?,
            Client::new(Config::builder(&url).writes(Writes::AtMostOnce).build()?)?,
            redis::Client::open(&*url)?.get_connection_manager().await?,
            fred,
            rustis::client::Client::connect(&*url).await?,
            redis_tower::MultiplexedClient::connect(&address.to_string()).await?,
        ))
    })?;
    let data = runtime.block_on(Data::store(Rs(manager.clone()), mix, size));

    let ours = Calls(Rs(ours), data.clone());
    let mut contenders = vec![
        Contender::new("redonce", &runtime, &servers, tasks, ours.clone()),
        Contender::new("redis-rs", &runtime, &servers, tasks, Calls(Rs(manager), data.clone())),
        Contender::new("fred", &runtime, &servers, tasks, Calls(fred, data.clone())),
        Contender::new("rustis", &runtime, &servers, tasks, Calls(rustis, data.clone())),
        Contender::new("redis-tower", &runtime, &servers, tasks, Calls(tower, data.clone())),
    ];
    if !matches!(mix, Mix::Get | Mix::NineToOne) {
        contenders
            .insert(1, Contender::new(BARE, &runtime, &servers, tasks, Calls(Rs(bare), data)));
    }
    if tasks == 2560 {
        contenders.push(Contender::new(FEWER_TASKS, &runtime, &servers, 256, ours));
    }
    if let "GET, 256 tasks" | "INCR, 256 tasks" = name {
        contenders.push(redis_benchmark(
            "redis-benchmark -c 1 -P 128",
            server.addr().port(),
            if mix == Mix::Get { "get" } else { "incr" },
            1,
            128,
        )?);
    }
    contenders.retain(|contender| args.client.is_empty() || contender.name == args.client);
    Ok(compare(args, name, &contenders))
}
