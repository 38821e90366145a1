//! What a command got, and the parts of it on which two real servers disagree.

use std::fmt;

use bytes::Bytes;
use redonce_core::resp;

use crate::conversation::{Command, show};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Reply {
    Frames(Bytes),
    /// The reply to `EXEC`, with the command that each element answers.
    Executed(Vec<(Command, Bytes)>),
    /// None was due, because of `CLIENT REPLY`.
    Muted,
    Closed,
    /// It did not come in time.
    Missing,
    /// The other side stopped reading the request.
    NotRead,
}

impl Reply {
    pub(crate) fn bytes(&self) -> &[u8] {
        if let Self::Frames(bytes) = self { bytes } else { &[] }
    }

    pub(crate) fn starts_with(&self, start: &str) -> bool {
        self.bytes().starts_with(start.as_bytes())
    }

    /// Whether it is an error with these words in it.
    pub(crate) fn says(&self, words: &str) -> bool {
        resp::error_text(self.bytes()).is_some_and(|it| String::from_utf8_lossy(it).contains(words))
    }

    pub(crate) fn is_stuck(&self) -> bool {
        matches!(self, Self::Missing | Self::NotRead)
    }

    /// Its type, or an error's first words: what stays the same while a conversation shrinks.
    pub(crate) fn kind(&self) -> String {
        match (self, resp::error_text(self.bytes())) {
            (_, Some(text)) => {
                let text = String::from_utf8_lossy(text);
                let words = text.split(' ').take(3).take_while(|word| !word.contains(['\'', '`']));
                words.collect::<Vec<_>>().join(" ")
            }
            (Self::Frames(bytes), _) => show(&bytes[..1]),
            (Self::Executed(_), _) => "*".into(),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&match self {
            Self::Frames(bytes) => show(bytes),
            Self::Executed(all) => {
                format!("{:?}", all.iter().map(|(_, reply)| show(reply)).collect::<Vec<_>>())
            }
            Self::Muted => "no reply, as asked".into(),
            Self::Closed => "a closed connection".into(),
            Self::Missing => "no reply".into(),
            Self::NotRead => "a request that is not read".into(),
        })
    }
}

/// Whether two servers that were told the same could answer `command` with these two.
///
/// They differ in the order of their hash tables, in their clocks and in their clients' ids.
pub(crate) fn equivalent(command: &Command, one: &[u8], other: &[u8]) -> bool {
    let same = |view: fn(&[u8]) -> Vec<&[u8]>| view(one) == view(other);
    match (&*command.name, resp::integer(one).zip(resp::integer(other))) {
        _ if one == other => true,
        ("ttl", Some((one, other))) => one.min(other) > 0 && one.abs_diff(other) < 300,
        ("pttl", Some((one, other))) => one.min(other) > 0 && one.abs_diff(other) < 300_000,
        ("client", Some(_)) => command.is("client id"),
        ("client", None) if command.is("client info") => {
            one.first() == other.first() && same(identity)
        }
        ("hello", _) => same(without_id),
        ("unsubscribe" | "punsubscribe" | "sunsubscribe", _) => {
            command.words.len() == 1 && same(unordered)
        }
        (
            "smembers" | "sinter" | "sunion" | "sdiff" | "spop" | "srandmember" | "sscan" | "zscan"
            | "hscan" | "hrandfield" | "keys" | "scan",
            _,
        ) => same(unordered),
        _ => false,
    }
}

/// Each header, with its string if it has one.
pub(crate) fn tokens(mut frames: &[u8]) -> Vec<&[u8]> {
    let mut tokens = Vec::new();
    while let Some(header) = resp::header(frames) {
        let length =
            frames.len() - header.rest.len() + header.extent().map_or(0, |(bytes, _)| bytes);
        let (token, rest) = frames.split_at(length.min(frames.len()));
        tokens.push(token);
        frames = rest;
    }
    tokens
}

pub(crate) fn unordered(frames: &[u8]) -> Vec<&[u8]> {
    let mut tokens = tokens(frames);
    tokens.sort_unstable();
    tokens
}

fn without_id(greeting: &[u8]) -> Vec<&[u8]> {
    let mut tokens = tokens(greeting);
    if let Some(at) = tokens.windows(2).position(|pair| pair[0] == b"$2\r\nid\r\n") {
        tokens.remove(at + 1);
    }
    tokens
}

/// The fields of `CLIENT INFO` that say who the client is, and not how its buffers stand.
fn identity(info: &[u8]) -> Vec<&[u8]> {
    let wanted = |field: &&[u8]| {
        ["name=", "db=", "user=", "sub=", "psub="]
            .iter()
            .any(|key| field.starts_with(key.as_bytes()))
    };
    let mut fields: Vec<_> = info.split(u8::is_ascii_whitespace).filter(wanted).collect();
    fields.sort_unstable();
    fields
}
