//! One call's part of a batch.
//!
//! A batch is one flat MessagePack array: the previous batch's number, its own, its receipt's
//! field, a TTL to set or `false`, the receipt's size cap, and then its calls.
//!
//! - A lone command is its word count (plus 8192 if it can't grow the data), then its words. It
//!   is flat to spare the server a table for each command.
//! - A pipeline of such commands is minus the number of their elements, then those.
//! - Any other group is 0, then `[mode, record, keys to check, command…]`. A record is `false` or
//!   `[key, fingerprint, ttl]`. A command is `[kind, typing, word…]`, and a script is
//!   `[3, database, keys, arguments, clustered]`.

use rmp::encode;

use crate::command::{Class, Command, Flags, MAX_LUA_ARGS};

/// How a group's commands belong together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Each stands alone.
    Pipeline = 0,
    /// As under `MULTI`: if the server would refuse one, none runs.
    Atomic = 1,
    /// The same, and a real `MULTI` has accepted them.
    Rehearsed = 2,
}

/// Where a call with an idempotency key keeps its replies.
#[derive(Clone, Debug)]
pub struct Record {
    /// The record's key.
    pub key: Vec<u8>,
    /// See [`fingerprint`].
    pub fingerprint: String,
    /// How long it is kept, in milliseconds.
    pub ttl_ms: u64,
}

/// Tells calls apart by their commands and arguments. It is stored in records, so it can't change.
pub fn fingerprint(commands: &[Command<'_>]) -> String {
    let mut hash = sha1_smol::Sha1::new();
    for command in commands {
        let args = command.args();
        hash.update(&(args.len() as u64).to_le_bytes());
        // `EVAL` and `EVALSHA` of one script are one call.
        let head = match (command.spec().name, args) {
            ("eval", [_, source, ..]) => vec![b"evalsha".to_vec(), super::sha(source).to_vec()],
            ("evalsha", [_, sha, ..]) => vec![b"evalsha".to_vec(), sha.to_ascii_lowercase()],
            _ => args.iter().take(1).map(|name| name.to_ascii_lowercase()).collect(),
        };
        for word in head.iter().map(Vec::as_slice).chain(args[head.len()..].iter().copied()) {
            hash.update(&(word.len() as u64).to_le_bytes());
            hash.update(word);
        }
    }
    hash.digest().to_string()
}

/// Whether a command that fits Lua can travel without a group around it.
#[inline]
pub fn is_lone(command: &Command<'_>, resp3: bool) -> bool {
    let spec = command.spec();
    spec.class != Class::Script && !spec.has(Flags::UNLISTED) && !(resp3 && spec.has(Flags::TYPED))
}

/// Appends a lone write, and returns how many elements it adds to the batch.
#[inline]
pub fn write_lone(out: &mut Vec<u8>, command: &Command<'_>) -> usize {
    let args = command.args();
    number(out, args.len() + if command.spec().has(Flags::GROWS) { 0 } else { 8192 });
    args.iter().for_each(|arg| string(out, arg));
    args.len() + 1
}

/// One caller's commands, which run in order with nothing between them.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    /// Reads and writes that fit Lua, and calls of the program's script.
    pub commands: &'a [Command<'a>],
    /// How they belong together.
    pub mode: Mode,
    /// Set for a call with an idempotency key.
    pub record: Option<&'a Record>,
    /// In a cluster, keys that must all be on this node before any command runs.
    pub local_keys: &'a [&'a [u8]],
    /// Whether a script's keys may have migrated.
    pub clustered: bool,
    /// Whether the connection speaks RESP3.
    pub resp3: bool,
    /// The connection's database.
    pub db: i64,
}

impl Group<'_> {
    /// Appends the group, and returns how many elements it adds to the batch.
    pub fn write(&self, out: &mut Vec<u8>) -> usize {
        if self.mode == Mode::Pipeline
            && self.commands.iter().all(|command| is_lone(command, self.resp3))
        {
            let count: usize = self.commands.iter().map(|command| command.args().len() + 1).sum();
            let _ = encode::write_sint(out, -(count as i64));
            return 1 + self.commands.iter().map(|command| write_lone(out, command)).sum::<usize>();
        }
        number(out, 0);
        array(out, 3 + self.commands.len());
        number(out, self.mode as usize);
        match self.record {
            None => nothing(out),
            Some(Record { key, fingerprint, ttl_ms }) => {
                let mut ttl = itoa::Buffer::new();
                strings(out, &[key, fingerprint.as_bytes(), ttl.format(*ttl_ms).as_bytes()]);
            }
        }
        match self.local_keys {
            [] => nothing(out),
            keys => strings(out, &keys[..keys.len().min(MAX_LUA_ARGS)]),
        }
        self.commands.iter().for_each(|command| self.write_command(out, command));
        2
    }

    fn write_command(&self, out: &mut Vec<u8>, command: &Command<'_>) {
        let spec = command.spec();
        if spec.class == Class::Script {
            let (keys, args) = command.script_args().unwrap_or_default();
            array(out, 5);
            number(out, 3);
            string(out, itoa::Buffer::new().format(self.db).as_bytes());
            strings(out, keys);
            strings(out, args);
            let _ = encode::write_bool(out, self.clustered);
            return;
        }
        let grows = spec.has(Flags::GROWS);
        let typed = self.resp3 && spec.has(Flags::TYPED);
        array(out, 2 + command.args().len());
        number(out, if spec.has(Flags::UNLISTED) { 2 } else { grows.into() });
        number(out, if typed && spec.has(Flags::SPARSE) { 2 } else { typed.into() });
        command.args().iter().for_each(|arg| string(out, arg));
    }
}

// Writing to a `Vec` can't fail, and the client refuses a call whose lengths would not fit a `u32`.

#[inline]
pub(super) fn number(out: &mut Vec<u8>, value: usize) {
    let _ = encode::write_uint(out, value as u64);
}

#[inline]
pub(super) fn string(out: &mut Vec<u8>, bytes: &[u8]) {
    let _ = encode::write_str_len(out, bytes.len() as u32);
    out.extend_from_slice(bytes);
}

pub(super) fn array(out: &mut Vec<u8>, length: usize) {
    let _ = encode::write_array_len(out, length as u32);
}

pub(super) fn nothing(out: &mut Vec<u8>) {
    let _ = encode::write_bool(out, false);
}

fn strings(out: &mut Vec<u8>, all: &[&[u8]]) {
    array(out, all.len());
    all.iter().for_each(|bytes| string(out, bytes));
}
