//! Rows for commands that the table lacks, from what a server says of them.

use std::sync::{Mutex, PoisonError};

use bytes::Bytes;

use super::{Class, Flags, Spec, keys::Keys, table::UNLISTED};
use crate::resp;

/// A row lives for ever, so there are only so many kinds. Real servers have a dozen.
const MOST_KINDS: usize = 256;

impl Spec {
    /// The row for the command that `reply` to `COMMAND INFO name` describes. Whatever it leaves
    /// open stays as for any unknown command: a write, whose first argument is its key.
    pub fn described(reply: &Bytes) -> &'static Self {
        describe(reply).map_or(&UNLISTED, |(class, keys, flags)| intern(class, keys, flags))
    }

    /// The same row, for a command that Lua has refused.
    pub fn without_lua(&self) -> &'static Self {
        let class = if self.class == Class::Read { Class::Read } else { Class::Bare };
        intern(class, self.keys, self.flags.or(Flags::NO_LUA))
    }
}

fn describe(reply: &Bytes) -> Option<(Class, Keys, Flags)> {
    let mut fields = resp::elements(&resp::elements(reply)?.next()?)?.skip(2);
    let words: Vec<_> = resp::elements(&fields.next()?)?.collect();
    let has = |flag: &str| words.iter().any(|word| resp::blob(word) == Some(flag.as_bytes()));
    let mut number = || resp::integer(&fields.next()?);
    let (first, last, step) = (number()?, number()?, number()?);
    let keys = match (usize::try_from(first).ok()?, usize::try_from(step).ok()?) {
        // A command with subcommands has no flags, and its keys are theirs to say.
        (0, _) if has("movablekeys") || words.is_empty() => Keys::FIRST,
        (0, _) => Keys::None,
        (first, step) => Keys::Range { first, last: last.try_into().ok()?, step: step.max(1) },
    };
    let (reads, no_lua) = (has("readonly") && !has("write"), has("noscript"));
    let class = match (reads, no_lua) {
        (true, _) => Class::Read,
        (false, true) => Class::Bare,
        (false, false) => Class::Write,
    };
    let add = |flags: Flags, (is, flag)| if is { flags.or(flag) } else { flags };
    let flags =
        [(no_lua, Flags::NO_LUA), (reads, Flags::APART)].into_iter().fold(UNLISTED.flags, add);
    Some((class, keys, flags))
}

fn intern(class: Class, keys: Keys, flags: Flags) -> &'static Spec {
    static KINDS: Mutex<Vec<&Spec>> = Mutex::new(Vec::new());
    let mut kinds = KINDS.lock().unwrap_or_else(PoisonError::into_inner);
    match kinds.iter().find(|row| (row.class, row.keys, row.flags) == (class, keys, flags)) {
        Some(row) => row,
        None if kinds.len() == MOST_KINDS => &UNLISTED,
        None => kinds.push_mut(Box::leak(Box::new(Spec { class, keys, flags, ..UNLISTED }))),
    }
}
