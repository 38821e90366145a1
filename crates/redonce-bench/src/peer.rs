//! The clients, each used the way its own documentation shows, and the calls that they make.

use std::sync::Arc;

use crate::load::Work;

pub(crate) const KEYS: u64 = 1000;

pub(crate) trait Peer: Clone + Send + Sync + 'static {
    fn read(&mut self, key: &str) -> impl Future<Output = String> + Send;
    fn write(&mut self, key: &str, value: &str) -> impl Future<Output = ()> + Send;
    fn count(&mut self, key: &str) -> impl Future<Output = i64> + Send;
}

/// redonce, or any connection of redis-rs.
#[derive(Clone)]
pub(crate) struct Rs<C>(pub(crate) C);

impl<C: redis::aio::ConnectionLike + Clone + Send + Sync + 'static> Peer for Rs<C> {
    async fn read(&mut self, key: &str) -> String {
        redis::AsyncCommands::get(&mut self.0, key).await.expect("GET")
    }

    async fn write(&mut self, key: &str, value: &str) {
        redis::AsyncCommands::set(&mut self.0, key, value).await.expect("SET")
    }

    /// Its `incr` method would send `INCRBY`, unlike the others'.
    async fn count(&mut self, key: &str) -> i64 {
        redis::cmd("INCR").arg(key).query_async(&mut self.0).await.expect("INCR")
    }
}

impl Peer for fred::clients::Client {
    async fn read(&mut self, key: &str) -> String {
        fred::interfaces::KeysInterface::get(self, key).await.expect("GET")
    }

    async fn write(&mut self, key: &str, value: &str) {
        fred::interfaces::KeysInterface::set(self, key, value, None, None, false)
            .await
            .expect("SET")
    }

    async fn count(&mut self, key: &str) -> i64 {
        fred::interfaces::KeysInterface::incr(self, key).await.expect("INCR")
    }
}

impl Peer for rustis::client::Client {
    async fn read(&mut self, key: &str) -> String {
        rustis::commands::StringCommands::get(&*self, key).await.expect("GET")
    }

    async fn write(&mut self, key: &str, value: &str) {
        rustis::commands::StringCommands::set(&*self, key, value).await.expect("SET")
    }

    async fn count(&mut self, key: &str) -> i64 {
        rustis::commands::StringCommands::incr(&*self, key).await.expect("INCR")
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mix {
    Get,
    Set,
    Incr,
    /// Nine `GET`s to one `INCR`.
    NineToOne,
}

/// What the calls are made on.
pub(crate) struct Data {
    mix: Mix,
    /// A string's key, and a counter's.
    keys: Vec<(String, String)>,
    value: String,
}

impl Data {
    pub(crate) async fn store(mut peer: impl Peer, mix: Mix, size: usize) -> Arc<Self> {
        let data = Self {
            mix,
            keys: (0..KEYS).map(|n| (format!("value:{n}"), format!("count:{n}"))).collect(),
            value: "x".repeat(size),
        };
        for (key, _) in &data.keys {
            peer.write(key, &data.value).await;
        }
        data.into()
    }
}

#[derive(Clone)]
pub(crate) struct Calls<P>(pub(crate) P, pub(crate) Arc<Data>);

impl<P: Peer> Work for Calls<P> {
    async fn call(&mut self, number: u64) {
        let Self(peer, data) = self;
        let (string, counter) = &data.keys[(number % KEYS) as usize];
        match data.mix {
            Mix::Set => peer.write(string, &data.value).await,
            Mix::Incr => assert!(peer.count(counter).await > 0),
            Mix::NineToOne if number.is_multiple_of(10) => assert!(peer.count(counter).await > 0),
            _ => assert_eq!(peer.read(string).await.len(), data.value.len()),
        }
    }
}
