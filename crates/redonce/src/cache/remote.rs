//! A cache's keys in Redis.

use std::time::Duration;

use bytes::Bytes;
use redis::RedisResult;
use redonce_core::{command::Command, resp};

use super::{
    Core,
    entry::{Entry, millis, unix_ms},
};
use crate::{call::Answer, client::Client, error::Outcome, value};

const SCRIPT: &str = include_str!("entry.lua");

/// What a read found.
#[derive(Clone, Default)]
pub(super) struct Look {
    pub(super) entry: Option<Bytes>,
    pub(super) lease: Option<Bytes>,
}

/// One change to one key. entry.lua explains the parts.
pub(super) struct Change<'a> {
    pub(super) key: &'a str,
    pub(super) action: &'static str,
    pub(super) time: Duration,
    pub(super) text: &'a [u8],
}

impl<'a> Change<'a> {
    pub(super) fn storing(key: &'a str, action: &'static str, entry: &'a Entry) -> Self {
        Self {
            key,
            action,
            time: Duration::from_millis(entry.stale_until.saturating_sub(unix_ms())),
            text: &entry.raw,
        }
    }
}

pub(super) enum Verdict {
    Done,
    /// There is a newer entry than the one that the claim was to replace.
    Entry(Bytes),
    /// Another loader has just failed, with this error.
    Failed(String),
    /// The lease is another's, or was invalidated.
    Denied,
}

impl Core {
    pub(super) fn redis_key(&self, key: &str) -> Vec<u8> {
        [self.state.prefix.as_bytes(), key.as_bytes()].concat()
    }

    /// Reads one key, in one round trip.
    pub(super) async fn look(&self, client: &Client, key: &str) -> RedisResult<Look> {
        let key = self.redis_key(key);
        look(client.call().command(&read(&key)).await)
    }

    /// Reads several, in one round trip to each node.
    pub(super) async fn look_all(&self, client: &Client, keys: &[&str]) -> Vec<RedisResult<Look>> {
        let keys: Vec<_> = keys.iter().map(|key| self.redis_key(key)).collect();
        let reads: Vec<_> = keys.iter().map(|key| read(key)).collect();
        client.call().pipeline(&reads).await.into_iter().map(look).collect()
    }

    /// Makes the changes under `token`, in one round trip to each node.
    pub(super) async fn change(
        &self,
        token: &str,
        changes: &[Change<'_>],
    ) -> Vec<RedisResult<Verdict>> {
        self.client.pool.scripts.trust(SCRIPT);
        let texts: Vec<_> = changes
            .iter()
            .map(|change| (self.redis_key(change.key), millis(change.time).to_string()))
            .collect();
        let commands =
            changes.iter().zip(&texts).map(|(Change { action, text, .. }, (key, ms))| {
                Command::new([
                    b"EVAL",
                    SCRIPT.as_bytes(),
                    b"1",
                    key,
                    action.as_bytes(),
                    token.as_bytes(),
                    ms.as_bytes(),
                    text,
                ])
            });
        let commands: Vec<_> = commands.collect();
        self.client.call().pipeline(&commands).await.into_iter().map(verdict).collect()
    }

    /// Claims leases. One whose outcome is unknown is claimed again: the token shows if it is ours.
    pub(super) async fn claim(
        &self,
        token: &str,
        claims: &[Change<'_>],
    ) -> Vec<RedisResult<Verdict>> {
        let verdicts = self.change(token, claims).await;
        let unknown = |verdict: &RedisResult<_>| {
            verdict.as_ref().is_err_and(|error| Outcome::of(error) == Outcome::Unknown)
        };
        if verdicts.iter().any(unknown) { self.change(token, claims).await } else { verdicts }
    }
}

fn read(key: &[u8]) -> Command<'_> {
    Command::new([b"HMGET", key, b"entry", b"lease"])
}

fn look(answer: Answer) -> RedisResult<Look> {
    let reply = answer?;
    match resp::error_text(&reply) {
        // Something else stands under our key: an entry that does not decode.
        Some(error) if error.starts_with(b"WRONGTYPE") => {
            Ok(Look { entry: Some(Bytes::new()), lease: None })
        }
        Some(_) => Err(value::server_error(&reply)),
        None => {
            let [entry, lease] = strings(&reply);
            Ok(Look { entry, lease })
        }
    }
}

fn verdict(answer: Answer) -> RedisResult<Verdict> {
    let reply = answer?;
    let [word, text] = strings(&reply);
    Ok(match (word.as_deref(), text) {
        (None, _) => return Err(value::server_error(&reply)),
        (Some(b"done"), _) => Verdict::Done,
        (Some(b"entry"), Some(entry)) => Verdict::Entry(entry),
        (Some(b"failed"), Some(text)) => Verdict::Failed(String::from_utf8_lossy(&text).into()),
        _ => Verdict::Denied,
    })
}

/// The first two elements of an array of strings and nils.
fn strings(reply: &Bytes) -> [Option<Bytes>; 2] {
    let mut rest = resp::header(reply)
        .filter(|header| header.kind == b'*')
        .map_or(&[][..], |header| header.rest);
    [(); 2].map(|()| {
        let header = resp::header(rest)?;
        let (string, after) = header.rest.split_at_checked(header.extent()?.0)?;
        rest = after;
        Some(reply.slice_ref(string.strip_suffix(b"\r\n")?))
    })
}
