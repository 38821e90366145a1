//! A cache hit beside a bare `GET` with decoding, a near hit beside redis-rs's client-side cache, and
//! how soon a waiter elsewhere has a loaded value.

use std::{
    convert::Infallible,
    marker::PhantomData,
    sync::Arc,
    time::{Duration, Instant},
};

use redis::{AsyncCommands, AsyncConnectionConfig, caching::CacheConfig};
use redonce::{Cache, Client, Config};
use redonce_testkit::{Relay, Server};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::sync::oneshot;

use crate::{
    Args,
    load::Work,
    measure::{Contender, compare, quantile, runtime, verdict},
    peer::KEYS,
};

const LOAD: Duration = Duration::from_millis(80);
const LOADS_IN_A_ROUND: u64 = 5;

#[derive(Clone, Serialize, Deserialize)]
struct Product {
    id: u64,
    name: String,
    cents: u64,
    tags: Vec<String>,
}

/// A value that can tell which key it is for.
trait Row: Clone + Serialize + DeserializeOwned + Send + 'static {
    fn of(id: u64) -> Self;
    fn id(&self) -> u64;
}

impl Row for Product {
    fn of(id: u64) -> Self {
        let tags = vec!["kitchen".into(), "sale".into()];
        Self { id, name: format!("Product number {id}"), cents: 1999, tags }
    }

    fn id(&self) -> u64 {
        self.id
    }
}

impl Row for u64 {
    fn of(id: u64) -> Self {
        id
    }

    fn id(&self) -> u64 {
        *self
    }
}

#[derive(Clone)]
struct Hit<T>(Cache<T>, Arc<[String]>);

impl<T: Row> Work for Hit<T> {
    async fn call(&mut self, number: u64) {
        let found =
            self.0.get_or_load(&self.1[(number % KEYS) as usize], || async { Err("a miss") }).await;
        assert_eq!(found.expect("a hit").map(|row| row.id()), Some(number % KEYS));
    }
}

#[derive(Clone)]
struct Bare<C, T>(C, Arc<[String]>, PhantomData<T>);

impl<C: AsyncCommands + Clone + 'static, T: Row> Work for Bare<C, T> {
    async fn call(&mut self, number: u64) {
        let json: Vec<u8> = self.0.get(&self.1[(number % KEYS) as usize]).await.expect("GET");
        assert_eq!(serde_json::from_slice::<T>(&json).expect("JSON").id(), number % KEYS);
        // A hit in redis-rs's cache never yields, and a turn could not end.
        tokio::task::coop::consume_budget().await;
    }
}

pub(crate) fn run(args: &Args) -> anyhow::Result<()> {
    println!("\n## Cache");
    hits::<Product>(args, "a JSON record")?;
    hits::<u64>(args, "a number")?;

    let server = Server::builder().try_start()?;
    let relay = Relay::start(&server)?;
    relay.delay(Duration::from_millis(1));
    println!("\n### A waiter in another process\n");
    for (path, url) in [("on loopback", server.url()), ("far away", relay.url())] {
        let [trip, lag] = runtime(1)?.block_on(waiter(args, path, &url))?;
        println!("- {path}: a round trip takes {trip:.2} ms");
        verdict("median ms from the end of a load to the value", lag, ..=3.0 * trip + 1.0);
    }
    Ok(())
}

fn hits<T: Row>(args: &Args, kind: &str) -> anyhow::Result<()> {
    let (server, runtime) = (Server::builder().try_start()?, runtime(1)?);
    let (client, servers) = (runtime.block_on(Client::connect(server.url()))?, [&server]);
    let near = Config::builder(server.url()).cache("products", |cache| cache.near(true));
    let near = Client::new(near.build()?)?.cache::<T>("products")?;
    let (cache, keys): (_, Arc<[_]>) =
        (client.cache("products")?, (0..KEYS).map(|id| format!("product:{id}")).collect());
    for (id, key) in (0..).zip(&*keys) {
        runtime.block_on(cache.set(key, &T::of(id)))?;
        let () = runtime.block_on(client.clone().set(key, serde_json::to_vec(&T::of(id))?))?;
    }
    let theirs = redis::Client::open(format!("{}?protocol=resp3", server.url()))?;
    let caching = AsyncConnectionConfig::new().set_cache_config(CacheConfig::new());
    let theirs = runtime.block_on(theirs.get_multiplexed_async_connection_with_config(&caching))?;

    let bare = Bare(client, keys.clone(), PhantomData::<T>);
    let cached = Bare(theirs.clone(), keys.clone(), PhantomData::<T>);
    let contenders = [
        Contender::new("cache hit", &runtime, &servers, 256, Hit(cache, keys.clone())),
        Contender::new("GET and decode", &runtime, &servers, 256, bare),
        Contender::new("near hit", &runtime, &servers, 256, Hit(near, keys)),
        Contender::new("redis-rs's cache-aio", &runtime, &servers, 256, cached),
    ];
    let results = compare(args, &format!("Hits on {kind}, 256 tasks"), &contenders);
    let [hit, bare, near, peer] = contenders.each_ref().map(|it| it.name);
    let counts = theirs.get_cache_statistics().unwrap_or_default();
    anyhow::ensure!(counts.hit > 10 * counts.miss, "redis-rs's cache is not in use");
    verdict("a hit's rate over a bare GET's with decoding", results.rate_over(hit, bare), 0.8..);
    verdict("a near hit's rate over cache-aio's", results.rate_over(near, peer), 1.5..);
    verdict("a near hit's rate over a hit's", results.rate_over(near, hit), 4.0..);
    Ok(())
}

/// The medians, in milliseconds, of a round trip and of the time from the end of a load until a
/// waiter has the value.
async fn waiter(args: &Args, name: &str, url: &str) -> anyhow::Result<[f64; 2]> {
    // A client of its own shares nothing with the loader's but Redis, as in another process.
    let (mut here, there) = (Client::connect(url).await?, Client::connect(url).await?);
    let (loading, waiting) = (here.cache(name)?, there.cache(name)?);
    let (mut trips, mut lags) = (Vec::new(), Vec::new());
    for id in 0..u64::from(args.rounds) * LOADS_IN_A_ROUND {
        // After a pause, as the store comes after one, since a server that has slept answers later.
        tokio::time::sleep(LOAD / 4).await;
        let started = Instant::now();
        let _: bool = here.exists("none").await?;
        trips.push(started.elapsed().as_secs_f64() * 1000.0);
        lags.push(lag(&loading, &waiting, id).await?);
    }
    Ok([trips, lags].map(|times| quantile(times, 0.5)))
}

async fn lag(loading: &Cache<Product>, waiting: &Cache<Product>, id: u64) -> anyhow::Result<f64> {
    let (key, (began, has_begun), (ended, has_ended)) =
        (format!("cold:{id}"), oneshot::channel(), oneshot::channel());
    let load = loading.get_or_load(&key, move || async move {
        let _ = began.send(());
        // Of varying length, or a waiter's timer could fall at the same point of each.
        tokio::time::sleep(LOAD.mul_f64(1.0 + fastrand::f64() / 4.0)).await;
        let _ = ended.send(Instant::now());
        Ok::<_, Infallible>(Some(Product::of(id)))
    });
    let wait = async {
        has_begun.await?;
        waiting.get_or_load(&key, || async { Err("the waiter loaded") }).await?;
        anyhow::Ok(Instant::now())
    };
    let (loaded, received) = tokio::join!(load, wait);
    loaded?;
    Ok((received? - has_ended.await?).as_secs_f64() * 1000.0)
}
