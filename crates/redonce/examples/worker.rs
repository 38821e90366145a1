//! Job workers that lose no job with a reply.
//!
//! With other clients, a job whose pop loses its reply has left the queue and reached no worker.
//! Here the worker gets it. `BLMOVE` also keeps the job in a list until it is done, so that one
//! whose worker dies can be put back.
//!
//! Run `cargo run -p redonce --example worker`. It starts a throwaway server, and cuts replies.

use redis::{AsyncCommands, Direction, RedisResult};
use redonce::Client;
use redonce_testkit::{Fault, Relay, Server};

const JOBS: u32 = 500;

/// Does jobs until none has come for half a second.
async fn work(mut redis: Client, name: u32) -> RedisResult<()> {
    let taken = format!("jobs:taken:{name}");
    loop {
        let job: Option<u32> =
            redis.blmove("jobs", &taken, Direction::Right, Direction::Left, 0.5).await?;
        let Some(job) = job else { return Ok(()) };
        // The job's effect and its end go together.
        let mut done = redis::pipe();
        done.atomic()
            .hincr("jobs:runs", job, 1)
            .lrem(&taken, 1, job)
            .exec_async(&mut redis)
            .await?;
    }
}

#[tokio::main]
pub(crate) async fn main() -> RedisResult<()> {
    let server = Server::start();
    let network = Relay::to(&server).await;
    network.inject_randomly(&[Fault::CutReply], "jobs", 0.02, 1);
    let mut redis = Client::connect(network.url()).await?;

    for job in 0..JOBS {
        let () = redis.lpush("jobs", job).await?;
    }
    futures_util::future::try_join_all((0..4).map(|name| work(redis.clone(), name))).await?;

    let (runs, recovered): (Vec<u32>, _) =
        (redis.hvals("jobs:runs").await?, redis.stats().recovered);
    let once = runs.iter().filter(|&&runs| runs == 1).count();
    println!("{once} of {JOBS} jobs ran once, with {recovered} lost replies recovered");
    assert!(once == JOBS as usize && recovered > 0);
    Ok(())
}
