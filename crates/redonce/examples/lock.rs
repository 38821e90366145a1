//! A lock whose owner always knows that it has it.
//!
//! With other clients, a lost reply to `SET NX` leaves a lock that nobody knows to own, and a
//! resent one is told "taken" by its own first try. Here each gets its real reply.
//!
//! Run `cargo run -p redonce --example lock`. It starts a throwaway server, and cuts replies.

use std::time::Duration;

use redis::{AsyncCommands, ExistenceCheck, RedisResult, Script, SetExpiry, SetOptions};
use redonce::Client;
use redonce_testkit::{Fault, Relay, Server};

/// Frees the lock if its owner dies. Work must end well within it.
const LEASE_MILLIS: u64 = 30_000;
const UNLOCK: &str =
    "return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1]) or 0";

/// Waits for the lock, and gives the token that frees it.
async fn lock(redis: &mut Client, name: &str) -> RedisResult<u128> {
    let token = fastrand::u128(..);
    let options = SetOptions::default().conditional_set(ExistenceCheck::NX);
    let options = options.with_expiration(SetExpiry::PX(LEASE_MILLIS));
    while !redis.set_options(name, token.to_string(), options.clone()).await? {
        tokio::time::sleep(Duration::from_millis(fastrand::u64(1..5))).await;
    }
    Ok(token)
}

/// Says whether the lock was still ours. If not, its lease ran out during the work.
async fn unlock(redis: &mut Client, name: &str, token: u128) -> RedisResult<bool> {
    Script::new(UNLOCK).key(name).arg(token.to_string()).invoke_async(redis).await
}

/// Adds to a balance by reading and writing it, which is right only under a lock.
async fn deposit(mut redis: Client, times: u32) -> RedisResult<()> {
    for _ in 0..times {
        let token = lock(&mut redis, "lock:balance").await?;
        let balance: Option<i64> = redis.get("balance").await?;
        let () = redis.set("balance", balance.unwrap_or(0) + 1).await?;
        assert!(unlock(&mut redis, "lock:balance", token).await?);
    }
    Ok(())
}

#[tokio::main]
pub(crate) async fn main() -> RedisResult<()> {
    let server = Server::start();
    let network = Relay::to(&server).await;
    network.inject_randomly(&[Fault::CutReply], "lock:balance", 0.02, 1);
    let redis = Client::connect(network.url()).await?;

    futures_util::future::try_join_all((0..4).map(|_| deposit(redis.clone(), 100))).await?;

    let (balance, recovered) = (server.get("balance"), redis.stats().recovered);
    println!("400 deposits made a balance of {balance}, with {recovered} lost replies recovered");
    assert!(balance == 400 && recovered > 0);
    Ok(())
}
