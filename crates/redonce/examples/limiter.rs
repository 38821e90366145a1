//! A rate limiter that counts each request once.
//!
//! With other clients, a resent `INCR` counts a request twice, so a user is turned away below the
//! limit just when the network is bad.
//!
//! Run `cargo run -p redonce --example limiter`. It starts a throwaway server, and cuts replies.

use redis::{RedisResult, Script};
use redonce::Client;
use redonce_testkit::{Fault, Relay, Server};

const LIMIT: usize = 300;
const WINDOW_SECONDS: u32 = 600;
const COUNT: &str = "
    local count = redis.call('INCR', KEYS[1])
    if count == 1 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end
    return count";

/// Whether this request is within the user's limit for the present window.
async fn allow(redis: &mut Client, user: &str) -> RedisResult<bool> {
    let (script, key) = (Script::new(COUNT), format!("requests:{user}"));
    let count: usize = script.key(key).arg(WINDOW_SECONDS).invoke_async(redis).await?;
    Ok(count <= LIMIT)
}

#[tokio::main]
pub(crate) async fn main() -> RedisResult<()> {
    let server = Server::start();
    let network = Relay::to(&server).await;
    network.inject_randomly(&[Fault::CutReply], "requests:", 0.02, 1);
    let mut redis = Client::connect(network.url()).await?;

    let mut allowed = 0;
    for _ in 0..500 {
        allowed += usize::from(allow(&mut redis, "ann").await?);
    }

    let recovered = redis.stats().recovered;
    println!(
        "{allowed} of 500 requests passed a limit of {LIMIT}, with {recovered} lost replies recovered"
    );
    assert!(allowed == LIMIT && server.get("requests:ann") == 500 && recovered > 0);
    Ok(())
}
