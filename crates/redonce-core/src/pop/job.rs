//! What a plain pop took, and the write that puts it back.

use std::time::Duration;

use bytes::Bytes;

use super::SCRIPT;
use crate::{command::Command, resp};

/// Puts items back, and gives a key that this makes anew its TTL.
pub const PUT_BACK: &str = include_str!("put_back.lua");

/// The most words of one write. Lua takes a few thousand, and a score must stay with its member.
const WORDS_AT_ONCE: usize = 4000;

/// The items that one pop took from one key.
pub struct Job {
    /// The key.
    pub key: Bytes,
    /// The command that adds them, without its key.
    adder: &'static [&'static [u8]],
    /// In the order for that command: the last item first, and a score before its member.
    words: Vec<Bytes>,
}

impl Job {
    /// Whether `command` is a plain pop that leaves what it takes nowhere in Redis.
    #[inline]
    pub fn is_taken_by(command: &Command<'_>) -> bool {
        let name = command.spec().name;
        matches!(name, "lpop" | "rpop" | "spop" | "zpopmin" | "zpopmax" | "lmpop" | "zmpop")
    }

    /// What the `reply` to a `plain` pop holds, if anything.
    pub fn of(plain: &Command<'_>, reply: &Bytes) -> Option<Self> {
        let (args, name) = (plain.args(), plain.spec().name);
        let end = match name {
            "eval" if *args.get(1)? == SCRIPT.as_bytes() => args.last()?,
            "lmpop" => args.get(2 + plain.keys().count())?,
            _ => name.as_bytes(),
        };
        let adder: &[&[u8]] = match &end.to_ascii_lowercase()[..] {
            b"lpop" | b"left" => &[b"LPUSH"],
            b"rpop" | b"right" => &[b"RPUSH"],
            b"zpopmin" | b"zpopmax" | b"zmpop" => &[b"ZADD", b"NX"],
            b"spop" => &[b"SADD"],
            _ => return None,
        };
        let mut words = Vec::new();
        collect_words(reply, &mut words);
        words.reverse();
        let key = match name {
            "eval" | "lmpop" | "zmpop" => words.pop()?,
            _ => Bytes::copy_from_slice(args.get(1)?),
        };
        (!words.is_empty()).then_some(Self { key, adder, words })
    }

    /// How many writes it takes to put it back.
    pub fn parts(&self) -> usize {
        self.words.len().div_ceil(WORDS_AT_ONCE)
    }

    /// The write for one of those parts. `ttl` is from [`ttl_word`](Self::ttl_word).
    pub fn put_back<'a>(&'a self, part: usize, ttl: &'a str) -> Command<'a> {
        let head = [b"EVAL", PUT_BACK.as_bytes(), b"1", &self.key, ttl.as_bytes()];
        let words = self.words.iter().skip(part * WORDS_AT_ONCE).take(WORDS_AT_ONCE);
        Command::new(
            head.into_iter().chain(self.adder.iter().copied()).chain(words.map(|word| &word[..])),
        )
    }

    /// The word for the time that its key has `left`, if that had a TTL.
    pub fn ttl_word(left: Option<Duration>) -> String {
        left.map(|left| left.as_millis().max(1).to_string()).unwrap_or_default()
    }
}

/// Adds the strings and scores in `frame`, however a protocol nests them.
fn collect_words(frame: &Bytes, words: &mut Vec<Bytes>) {
    if let Some(elements) = resp::elements(frame) {
        for element in elements {
            collect_words(&element, words);
        }
    } else if let Some(string) = resp::blob(frame) {
        words.push(frame.slice_ref(string));
    } else if let Some(score) = resp::header(frame).filter(|header| header.kind == b',') {
        words.push(frame.slice_ref(score.text));
    }
}
