//! A cache hit beside a bare `GET` with decoding, and how soon a waiter elsewhere has a loaded value.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use redis::AsyncCommands;
use redonce::{Cache, Client};
use redonce_testkit::Server;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::{
    Args,
    load::Work,
    measure::{Contender, compare, quantile, runtime, verdict},
    peer::KEYS,
};

#[derive(Clone, Serialize, Deserialize)]
struct Product {
    id: u64,
    name: String,
    cents: u64,
    tags: Vec<String>,
}

fn product(id: u64) -> Product {
    Product {
        id,
        name: format!("Product number {id}"),
        cents: 1999,
        tags: vec!["kitchen".into(), "sale".into()],
    }
}

#[derive(Clone)]
struct Hit(Cache<Product>, Arc<[String]>);

impl Work for Hit {
    async fn call(&mut self, number: u64) {
        let found =
            self.0.get_or_load(&self.1[(number % KEYS) as usize], || async { Err("a miss") }).await;
        assert_eq!(found.expect("a hit").map(|product| product.id), Some(number % KEYS));
    }
}

#[derive(Clone)]
struct Bare(Client, Arc<[String]>);

impl Work for Bare {
    async fn call(&mut self, number: u64) {
        let json: Vec<u8> = self.0.get(&self.1[(number % KEYS) as usize]).await.expect("GET");
        assert_eq!(serde_json::from_slice::<Product>(&json).expect("JSON").id, number % KEYS);
    }
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    println!("\n## Cache");
    let (server, runtime) = (Server::builder().try_start()?, runtime(1)?);
    let (client, servers) = (runtime.block_on(Client::connect(server.url()))?, [&server]);
    let (cache, keys): (_, Arc<[_]>) =
        (client.cache("products")?, (0..KEYS).map(|id| format!("product:{id}")).collect());
    for (id, key) in (0..).zip(&*keys) {
        runtime.block_on(cache.set(key, &product(id)))?;
        let () = runtime.block_on(client.clone().set(key, serde_json::to_vec(&product(id))?))?;
    }
    let contenders = [
        Contender::new("cache hit", &runtime, &servers, 256, Hit(cache.clone(), keys.clone())),
        Contender::new("GET and decode", &runtime, &servers, 256, Bare(client, keys)),
    ];
    let results = compare(args, "Hits, 256 tasks", &contenders);
    verdict(
        "a hit's rate over a bare GET's with decoding",
        results.rate("cache hit") / results.rate("GET and decode"),
        0.8..,
    );

    // A client of its own shares nothing with the loader's but Redis, as in another process.
    let elsewhere = runtime.block_on(Client::connect(server.url()))?.cache("products")?;
    let lags = runtime.block_on(futures_util::future::try_join_all(
        (0..101).map(|key| lag(&cache, &elsewhere, key)),
    ))?;
    verdict(
        "median ms from the end of a 300 ms load to a waiter elsewhere",
        quantile(lags, 0.5),
        ..=25.0,
    );
    Ok(())
}

async fn lag(loading: &Cache<Product>, waiting: &Cache<Product>, id: u64) -> anyhow::Result<f64> {
    let (key, (began, has_begun), (ended, has_ended)) =
        (format!("cold:{id}"), oneshot::channel(), oneshot::channel());
    tokio::time::sleep(Duration::from_millis(7 * id)).await;
    let load = loading.get_or_load(&key, move || async move {
        let _ = began.send(());
        tokio::time::sleep(Duration::from_millis(300)).await;
        let _ = ended.send(Instant::now());
        Ok::<_, Infallible>(Some(product(id)))
    });
    let wait = async {
        has_begun.await?;
        // At a random point early in the load, or every waiter's polls would fall alike.
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..40))).await;
        waiting.get_or_load(&key, || async { Err("the waiter loaded") }).await?;
        anyhow::Ok(Instant::now())
    };
    let (loaded, received) = tokio::join!(load, wait);
    loaded?;
    Ok((received? - has_ended.await?).as_secs_f64() * 1000.0)
}
