//! Three primaries: redonce beside redis-rs's async cluster client, on keys in random slots.

use redonce::Client;
use redonce_testkit::Cluster;

use crate::{
    Args,
    measure::{Contender, compare, runtime, verdict},
    peer::{Calls, Data, Mix, Rs},
};

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    println!("\n## Cluster of three primaries");
    let (cluster, runtime) = (Cluster::start(3, 0), runtime(1)?);
    cluster.bypass_relays();
    let servers: Vec<_> = cluster.members().iter().map(|member| &member.server).collect();
    let ours = runtime.block_on(Client::connect(servers[0].url()))?;
    let theirs = runtime
        .block_on(redis::cluster::ClusterClient::new([servers[0].url()])?.get_async_connection())?;

    for (name, mix, target) in
        [("GET, 256 tasks", Mix::Get, 1.0), ("INCR, 256 tasks", Mix::Incr, 0.7)]
    {
        let data = runtime.block_on(Data::store(Rs(ours.clone()), mix, 16));
        let contenders = [
            Contender::new(
                "redonce",
                &runtime,
                &servers,
                256,
                Calls(Rs(ours.clone()), data.clone()),
            ),
            Contender::new("redis-rs", &runtime, &servers, 256, Calls(Rs(theirs.clone()), data)),
        ];
        let results = compare(args, name, &contenders);
        verdict("rate over redis-rs's", results.rate_over("redonce", "redis-rs"), target..);
    }
    Ok(())
}
