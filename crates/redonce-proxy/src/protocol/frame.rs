//! The frames that the proxy makes itself.

use std::fmt::Display;

use bytes::Bytes;
use redonce_core::{command::Command, resp};
use redonce_engine::error::{Cause, Outcome};

use super::answer::{Answer, Denial, NoReply};

pub(crate) use redonce_core::resp::array;

pub(crate) const OK: Bytes = Bytes::from_static(b"+OK\r\n");
pub(crate) const NOT_A_NUMBER: &str = "ERR value is not an integer or out of range";

/// Line ends in `text` become spaces, so that it can't be read as more than one frame.
pub(crate) fn error(text: impl Display) -> Bytes {
    format!("-{}\r\n", text.to_string().replace(['\r', '\n'], " ")).into()
}

pub(crate) fn failure(failure: &NoReply) -> Bytes {
    match (failure.outcome, &failure.servers_error) {
        (Outcome::Unknown, _) => error(format_args!("UNKNOWN {}", failure.text)),
        (_, Some(text)) => error(text),
        (_, None) => error(format_args!("NOTEXECUTED {}", failure.text)),
    }
}

/// What the proxy won't do, however often it is asked.
pub(crate) fn refusal(reason: impl Display) -> NoReply {
    NoReply::not_executed(Cause::Refused, reason)
}

/// What a server would not do either, with the text of its error.
pub(crate) fn rejection(text: impl Display) -> Denial {
    Denial::Rejected(text.to_string())
}

pub(crate) fn denial(denial: Denial) -> Answer {
    match denial {
        Denial::Rejected(text) => Ok(error(text)),
        Denial::Failed(failure) => Err(failure),
    }
}

/// `reply`, unless it is the server's error.
pub(crate) fn accepted(reply: Bytes) -> Result<Bytes, Denial> {
    match resp::error_text(&reply) {
        Some(text) => Err(rejection(String::from_utf8_lossy(text))),
        None => Ok(reply),
    }
}

pub(crate) fn wrong_arity(name: &str) -> Bytes {
    error(wrong_arity_text(name))
}

pub(crate) fn wrong_arity_text(name: impl Display) -> String {
    format!("ERR wrong number of arguments for '{name}' command")
}

pub(crate) fn integer(number: impl Display) -> Bytes {
    format!(":{number}\r\n").into()
}

pub(crate) fn bulk(bytes: &[u8]) -> Bytes {
    let mut out = Vec::new();
    resp::write_bulk(&mut out, bytes);
    out.into()
}

pub(crate) fn nil(resp3: bool) -> Bytes {
    Bytes::from_static(if resp3 { b"_\r\n" } else { b"$-1\r\n" })
}

pub(crate) fn is_nil(frame: &[u8]) -> bool {
    matches!(frame, b"_\r\n" | b"$-1\r\n" | b"*-1\r\n")
}

/// Text for people to read, as `INFO` gives it.
pub(crate) fn text(text: &str, resp3: bool) -> Bytes {
    if resp3 {
        format!("={}\r\ntxt:{text}\r\n", text.len() + 4).into()
    } else {
        bulk(text.as_bytes())
    }
}

/// What the server sends unasked, which in RESP2 is an array like any other.
pub(crate) fn push(items: &[Bytes], resp3: bool) -> Bytes {
    resp::list(if resp3 { b'>' } else { b'*' }, items)
}

/// A map, or its RESP2 form, with the values that `change` gives in place of the server's.
pub(crate) fn with_fields(map: Bytes, change: impl Fn(&[u8]) -> Option<Bytes>) -> Bytes {
    let (Some(header), Some(mut fields)) = (resp::header(&map), resp::elements(&map)) else {
        return map;
    };
    let mut out = map[..map.len() - header.rest.len()].to_vec();
    while let (Some(key), Some(value)) = (fields.next(), fields.next()) {
        out.extend_from_slice(&key);
        out.extend_from_slice(&resp::blob(&key).and_then(&change).unwrap_or(value));
    }
    out.into()
}

/// A command of the proxy's own, whose words are separated by spaces.
pub(crate) fn command(line: &str) -> Command<'_> {
    Command::new(line.split(' ').map(str::as_bytes))
}

/// An argument as a number, which the server takes with no plus sign and no leading zero.
pub(crate) fn number(word: &[u8]) -> Option<i64> {
    let number: i64 = str::from_utf8(word).ok()?.parse().ok()?;
    (number.to_string().as_bytes() == word).then_some(number)
}

/// The same, or else the server's usual error.
pub(crate) fn require_number(word: &[u8]) -> Result<i64, Denial> {
    number(word).ok_or_else(|| rejection(NOT_A_NUMBER))
}

/// A client's word, fit to be shown in an error.
pub(crate) fn quoted(word: &[u8]) -> impl Display {
    word[..word.len().min(128)].escape_ascii()
}
