//! What a write will answer, where that can be told without running it in Lua.
//!
//! A native transaction's count proves that its writes ran, and keeps none of their replies.

use std::{borrow::Cow, collections::BTreeSet};

use crate::command::{Command, whole_number};

/// A witness takes a hash's fields, so these bound what it costs.
const MOST_FIELDS: usize = 256;
const LONGEST_FIELD: usize = 512;
/// No server overflows on a time below this, in seconds or in milliseconds.
const LONGEST_TIME: u64 = 1 << 48;

/// How the reply to a write that ran can be known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forecast {
    /// It is `OK`, whatever the data.
    Ok,
    /// It follows from what `witness.lua` sees just before.
    Witnessed(Evidence),
}

/// What a witness looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// Whether the key exists.
    Presence {
        /// The reply if it does not.
        absent: Sign,
        /// The reply if it does.
        present: Sign,
    },
    /// The length of a list.
    List {
        /// Whether the write makes one that is missing.
        creates: bool,
    },
    /// The length of a string.
    Text,
    /// Which of the write's fields a hash has.
    Fields,
    /// Only whether the key is a hash.
    Hash,
}

/// A reply that says yes or no.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Sign {
    Ok,
    Nil,
    One,
    Zero,
}

impl Forecast {
    /// There is none for a command with a mistake in it, since only the server knows its error.
    pub fn of(command: &Command<'_>) -> Option<Self> {
        let presence = |absent, present| Self::Witnessed(Evidence::Presence { absent, present });
        let pairs = |words: &[&[u8]]| words.len().is_multiple_of(2);
        let few = |words: &[&[u8]]| {
            words.len() <= 2 * MOST_FIELDS
                && words.iter().step_by(2).all(|field| field.len() <= LONGEST_FIELD)
        };
        let args = command.args().get(1..).filter(|_| command.arity_holds())?;
        Some(match (command.spec().name, args) {
            ("set", [_, _, options @ ..]) => match condition(options)? {
                None => Self::Ok,
                Some(true) => presence(Sign::Nil, Sign::Ok),
                Some(false) => presence(Sign::Ok, Sign::Nil),
            },
            ("setex" | "psetex", [_, time, _]) if is_time(time) => Self::Ok,
            ("mset", _) if pairs(args) => Self::Ok,
            ("setnx", _) => presence(Sign::One, Sign::Zero),
            ("expire" | "pexpire" | "expireat" | "pexpireat", [_, time]) if is_time(time) => {
                presence(Sign::Zero, Sign::One)
            }
            ("del" | "unlink", [_]) => presence(Sign::Zero, Sign::One),
            ("lpush" | "rpush", _) => Self::Witnessed(Evidence::List { creates: true }),
            ("lpushx" | "rpushx", _) => Self::Witnessed(Evidence::List { creates: false }),
            ("append", _) => Self::Witnessed(Evidence::Text),
            ("hset" | "hsetnx", [_, rest @ ..]) if pairs(rest) && few(rest) => {
                Self::Witnessed(Evidence::Fields)
            }
            ("hmset", [_, rest @ ..]) if pairs(rest) => Self::Witnessed(Evidence::Hash),
            _ => return None,
        })
    }
}

impl Evidence {
    /// The witness's `ARGV`: what to measure, the reply if the key is missing, and then the reply if
    /// it exists, what the write adds to a length, or the fields. Replies are RESP lines.
    pub(super) fn arguments<'a>(self, command: &Command<'a>, resp3: bool) -> Vec<Cow<'a, [u8]>> {
        let rest = &command.args()[2..];
        let word = |text: &'static str| Cow::Borrowed(text.as_bytes());
        let reply = |count: usize| Cow::Owned(format!(":{count}").into());
        let number = |count: usize| Cow::Owned(count.to_string().into());
        let sign = |sign| match sign {
            Sign::Ok => word("+OK"),
            Sign::Nil => word(if resp3 { "_" } else { "$-1" }),
            Sign::One => word(":1"),
            Sign::Zero => word(":0"),
        };
        match self {
            Self::Presence { absent, present } => vec![word("exists"), sign(absent), sign(present)],
            Self::List { creates } => {
                vec![word("llen"), reply(if creates { rest.len() } else { 0 }), number(rest.len())]
            }
            Self::Text => vec![word("strlen"), reply(rest[0].len()), number(rest[0].len())],
            Self::Hash => vec![word("hlen"), sign(Sign::Ok)],
            Self::Fields => {
                let fields: BTreeSet<_> = rest.iter().copied().step_by(2).collect();
                let head = [word("hlen"), reply(fields.len())];
                head.into_iter().chain(fields.into_iter().map(Cow::Borrowed)).collect()
            }
        }
    }
}

fn is_time(word: &[u8]) -> bool {
    whole_number(word).is_some_and(|time| (1..LONGEST_TIME).contains(&time))
}

/// Whether a `SET` with these options needs its key to exist, or not to, if they are all sound.
fn condition(mut options: &[&[u8]]) -> Option<Option<bool>> {
    let (mut condition, mut timed) = (None, false);
    while let Some(option) = options.split_off_first() {
        let is = |names: &[&str]| names.iter().any(|it| option.eq_ignore_ascii_case(it.as_bytes()));
        if is(&["nx", "xx"]) && condition.is_none() {
            condition = Some(is(&["xx"]));
            continue;
        }
        let sound = is(&["keepttl"])
            || (is(&["ex", "px", "exat", "pxat"]) && is_time(options.split_off_first()?));
        if !sound || std::mem::replace(&mut timed, true) {
            return None;
        }
    }
    Some(condition)
}
