//! The client's path as RESP bytes, for the `redonce` program. It is no part of the public API,
//! and may change in any release.

#![allow(missing_docs)]

use std::{net::SocketAddr, sync::Arc};

use bytes::Bytes;
use redis::RedisResult;
use redonce_core::{command::Command, resp::write_header};

pub use crate::dedicated::topics::{Delivery, TopicKind};
use crate::{
    Cause, Client, Config, ConfigError, PoolSettings,
    call::{self, Answer, Committed},
    config::{Address, Secret},
    dedicated::{Session, topics::Topics},
    error::Failure,
    net::Connector,
};

/// Who a client of the sidecar is to the server.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Login {
    /// The user and the password. With neither these nor `lent`, it has no credentials.
    pub credentials: Option<(String, String)>,
    /// Whether it has the configured credentials.
    pub lent: bool,
    pub db: i64,
    pub resp3: bool,
}

/// Why a login failed.
pub enum Denial {
    /// The server's own error, as a frame.
    Refused(Bytes),
    /// The server could not be asked: the error frame to answer with.
    Unreachable(Bytes),
}

/// Reads a file for the sidecar, whose clients need more dedicated connections than one program's.
pub fn sidecar_config(text: &str) -> Result<Config, ConfigError> {
    Config::from_toml_over(text, Some(1024))
}

/// The line on which the file set `key`, such as `pools.stock.timeouts.pool`.
pub fn line_of(config: &Config, key: &str) -> Option<usize> {
    config.lines.get(key).copied()
}

/// The value that a pool has for `key`, as TOML.
pub fn setting(pool: &PoolSettings, key: &str) -> Option<String> {
    pool.entries().into_iter().find_map(|(known, value)| (known == key).then_some(value))
}

pub fn db(client: &Client) -> i64 {
    client.pool.env.connector.db
}

pub fn is_cluster(client: &Client) -> bool {
    client.pool.router.is_cluster()
}

/// A client like `base` with connections of its own, on which requests gather. A named user's keys
/// get a prefix of their own.
pub fn log_in(base: &Client, login: &Login) -> RedisResult<Client> {
    let (mut config, mut connector) = (base.config().clone(), base.pool.env.connector.clone());
    (connector.db, connector.resp3, config.gathers) = (login.db, login.resp3, true);
    if !login.lent {
        let (user, password) = login.credentials.clone().unzip();
        (connector.username, connector.password) =
            (user.filter(|user| !user.is_empty()), password.map(Secret));
    }
    if let Some(user) = connector.username.as_deref().filter(|&user| user != "default") {
        config.server.key_prefix += &format!("user:{}:", crate::escape_name(user));
    }
    Client::with_connector(Arc::new(config), connector)
}

/// Has the server judge the client's credentials, on a new connection.
pub async fn verify(client: &Client) -> Result<(), Denial> {
    client.call().verify().await.map_err(|failure| {
        match (failure.last.cause, failure.last.detail.as_deref()) {
            (Cause::Authentication, Some(text)) if text.starts_with("NOAUTH") => {
                Denial::Refused(error("NOAUTH Authentication required."))
            }
            (Cause::Authentication, Some(text)) => Denial::Refused(error(text)),
            (Cause::Refused, Some(text)) => {
                Denial::Refused(error(text.split_once(" got: ").map_or(text, |(_, error)| error)))
            }
            _ => Denial::Unreachable(frame(Err(failure))),
        }
    })
}

/// The server's reply to `HELLO` in the client's own protocol, which changes nothing.
pub async fn hello(client: &Client) -> Bytes {
    frame(client.call().inquire(None, &[Command::new([&b"HELLO"[..]])], None).await)
}

/// The error for a command that can't be run at all, so that it need not fail its neighbours.
pub fn objection(client: &Client, command: &Command<'_>) -> Option<Bytes> {
    call::check(&client.pool, command).err().map(|fault| error(&format!("NOTEXECUTED {fault}")))
}

#[inline]
pub async fn command(client: &Client, command: &Command<'_>) -> Bytes {
    frame(client.call().command(|| command.clone()).await)
}

pub async fn pipeline(
    client: &Client,
    commands: &[Command<'_>],
) -> impl Iterator<Item = Bytes> + use<> {
    client.call().pipeline(commands).await.into_iter().map(frame)
}

/// The reply to `EXEC`.
pub async fn transaction(client: &Client, commands: &[Command<'_>]) -> Bytes {
    frame(client.call().transaction(commands).await.map(|committed| match committed {
        Committed::Transcript(mut frames) => frames.pop().unwrap_or_default(),
        Committed::Replies(replies) => {
            let mut out = Vec::new();
            write_header(&mut out, b'*', replies.len());
            replies.iter().for_each(|reply| out.extend_from_slice(reply));
            out.into()
        }
    }))
}

/// A dedicated connection.
pub struct Own(Session);

impl Own {
    pub async fn open(client: &Client, key: Option<&[u8]>) -> Result<Self, Bytes> {
        Session::open(client, key).await.map(Self).map_err(|failure| frame(Err(failure)))
    }

    /// The reply to the last of `commands`.
    pub async fn run(&mut self, commands: &[Command<'_>]) -> Bytes {
        frame(self.0.run(commands).await.map(|mut replies| replies.pop().unwrap_or_default()))
    }
}

/// A client's subscriptions. Errors are frames.
pub struct Subscriptions(Topics);

impl Subscriptions {
    pub fn new(client: &Client) -> Self {
        Self(Topics::new(client.clone()))
    }

    pub fn topics(&self) -> impl Iterator<Item = &(TopicKind, Bytes)> {
        self.0.topics()
    }

    pub async fn subscribe(&mut self, kind: TopicKind, name: Bytes) -> Result<(), Bytes> {
        self.0.subscribe((kind, name)).await.map_err(|failure| frame(Err(failure)))?
    }

    pub fn unsubscribe(&mut self, kind: TopicKind, name: Bytes) {
        self.0.unsubscribe(&(kind, name));
    }

    pub async fn next(&mut self) -> Result<Delivery, Bytes> {
        self.0.next().await.map_err(|failure| frame(Err(failure)))?
    }
}

/// Where one of the client's primaries listens: a host and port, or a socket's path.
pub fn primary_address(client: &Client) -> Option<Result<(String, u16), std::path::PathBuf>> {
    Some(match client.pool.router.primary_now(None)?.site.place.address()? {
        Address::Tcp(host, port) => Ok((host, port)),
        Address::Unix(path) => Err(path),
    })
}

/// A client with the settings of `base` that talks only to `relay`, which leads to `host`.
pub fn through(base: &Client, relay: SocketAddr, host: Option<String>) -> RedisResult<Client> {
    let mut config = base.config().clone();
    config.endpoint.address = Address::Tcp(relay.ip().to_string(), relay.port());
    config.server.server_name = config.server.server_name.or(host);
    (config.server.master, config.server.seeds) = (None, Vec::new());
    let mut connector = Connector::new(&config)?;
    connector.lone = true;
    Client::with_connector(Arc::new(config), connector)
}

#[inline]
fn frame(answer: Answer) -> Bytes {
    answer.unwrap_or_else(|failure: Box<Failure>| {
        error(&format!("{} {failure}", if failure.unknown { "UNKNOWN" } else { "NOTEXECUTED" }))
    })
}

/// An error frame. Line ends in `text` become spaces, so that it can't be read as more.
pub fn error(text: &str) -> Bytes {
    format!("-{}\r\n", text.replace(['\r', '\n'], " ")).into()
}
