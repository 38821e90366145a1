//! What it costs to wait for a replica, and what protection adds to replication.

use redis::{
    AsyncConnectionConfig, Cmd,
    aio::{ConnectionLike, MultiplexedConnection},
};
use redonce::Client;
use redonce_testkit::{Server, eventually};

use crate::{
    Args,
    load::Work,
    measure::{Contender, compare, runtime, verdict},
    peer::{Calls, Data, KEYS, Mix, Rs},
};

const TASKS: u32 = 256;
const CALLS_FOR_BYTES: u32 = 100;

/// `INCR` and then `WAIT`, sent together.
#[derive(Clone)]
struct Waiting(MultiplexedConnection);

impl Work for Waiting {
    async fn call(&mut self, number: u64) {
        let mut pipeline = redis::pipe();
        pipeline.cmd("INCR").arg(format!("count:{}", number % KEYS)).cmd("WAIT").arg(1).arg(0);
        let (_, replicas): (i64, i64) =
            pipeline.query_async(&mut self.0).await.expect("INCR and WAIT");
        assert_eq!(replicas, 1);
    }
}

/// The same with a connection for each task, since `WAIT` blocks the one that it is on.
#[derive(Clone)]
struct WaitingApart(std::sync::Arc<[Waiting]>, Option<Waiting>);

impl Work for WaitingApart {
    async fn call(&mut self, number: u64) {
        // The tasks' first numbers differ by an odd step, so each picks another.
        let own = self.1.get_or_insert_with(|| self.0[number as usize % self.0.len()].clone());
        own.call(number).await;
    }
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    let builder = Server::builder().config("repl-diskless-sync-delay 0");
    let (primary, replica, runtime) =
        (builder.clone().try_start()?, builder.try_start()?, runtime(1)?);
    replica.run(&format!("REPLICAOF 127.0.0.1 {}", primary.addr().port()));
    let in_step = || replica.info("master_link_status").is_some_and(|it| it == "up");
    runtime.block_on(eventually("the replica is in step", in_step));
    println!("\n## A replica");

    let (peer, patient) = (
        redis::Client::open(primary.url())?,
        AsyncConnectionConfig::new().set_response_timeout(None),
    );
    let connect = || runtime.block_on(peer.get_multiplexed_async_connection_with_config(&patient));
    let (ours, direct) = (runtime.block_on(Client::connect(&primary.url()))?, connect()?);
    let apart = (0..TASKS).map(|_| connect().map(Waiting)).collect::<Result<_, _>>()?;
    let (data, servers) =
        (runtime.block_on(Data::store(Rs(direct.clone()), Mix::Incr, 16)), [&primary]);
    let (shared, own) = ("redis-rs with WAIT", "redis-rs with WAIT, a connection for each task");
    let contenders = [
        Contender::new(
            "replicas = 0",
            &runtime,
            &servers,
            TASKS,
            Calls(Rs(ours.clone()), data.clone()),
        ),
        Contender::new(
            "replicas = 1",
            &runtime,
            &servers,
            TASKS,
            Calls(Rs(ours.with_replicas(1)), data),
        ),
        Contender::new(shared, &runtime, &servers, TASKS, Waiting(direct.clone())),
        Contender::new(own, &runtime, &servers, TASKS, WaitingApart(apart, None)),
    ];
    let results = compare(args, "INCR, 256 tasks", &contenders);
    let over = |other| results.rate_over("replicas = 1", other);
    verdict("rate over that without waiting", over("replicas = 0"), 0.5..);
    verdict("rate over redis-rs's with WAIT, at its best", over(shared).min(over(own)), 5.0..);

    runtime.block_on(replicated_bytes(&primary, ours, direct))
}

async fn replicated_bytes(
    primary: &Server,
    mut ours: Client,
    mut direct: MultiplexedConnection,
) -> anyhow::Result<()> {
    Cmd::set("large", "x".repeat(100_000)).exec_async(&mut direct).await?;
    println!("\n### Replicated bytes for one call\n\n| | redonce | direct |\n|---|--:|--:|");
    let mut of_reads: f64 = 0.0;
    for call in [
        "INCR count:0",
        "SET value:0 0123456789abcdef",
        "GETEX large EX 3600",
        "GET large; EXPIRE large 3600",
    ] {
        let (protected, bare) = (
            bytes_of(primary, &mut ours, call).await?,
            bytes_of(primary, &mut direct, call).await?,
        );
        println!("| `{call}` | {protected:.0} | {bare:.0} |");
        if call.contains("large") {
            of_reads = of_reads.max(protected);
        }
    }
    println!();
    verdict("bytes for a read of 100 KB that sets its TTL", of_reads, ..1000.0);
    Ok(())
}

/// The mean for a `call` that is alone. Semicolons separate the commands of a pipeline.
async fn bytes_of(
    primary: &Server,
    client: &mut impl ConnectionLike,
    call: &str,
) -> anyhow::Result<f64> {
    let offset = || primary.info("master_repl_offset").unwrap_or_default().parse::<f64>();
    let mut pipeline = redis::pipe();
    for command in call.split("; ") {
        pipeline.add_command(Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).take());
    }
    pipeline.exec_async(client).await?;
    let before = offset()?;
    for _ in 0..CALLS_FOR_BYTES {
        pipeline.exec_async(client).await?;
    }
    Ok((offset()? - before) / f64::from(CALLS_FOR_BYTES))
}
