//! Decides how a call's commands travel, from what they are and what their node allows.

use std::sync::Arc;

use crate::{
    command::{Class, Command, Flags},
    ledger::{self, Mode, Program, Script},
};

/// A long pipeline goes in groups of this size, so that no one script holds the server for long.
const GROUP_COMMANDS: usize = 1024;
const GROUP_BYTES: usize = 1 << 20;

/// What a node allows.
#[derive(Clone, Copy)]
pub struct Allowed<'a> {
    /// Whether its writes go through a ledger.
    pub ledger: bool,
    /// Whether its connection speaks RESP3.
    pub resp3: bool,
    /// Whether it is one of a cluster's.
    pub clustered: bool,
    /// The scripts whose sources are known.
    pub scripts: &'a dyn Scripts,
}

/// Knows the sources of scripts.
pub trait Scripts: Sync {
    /// The script that an `EVAL` or `EVALSHA` runs.
    fn find(&self, command: &Command<'_>) -> Option<Arc<Script>>;
}

/// How commands travel. It fits two registers, since every call has one.
#[derive(Clone, Debug)]
pub enum Way {
    /// As they are, and again if need be.
    Read,
    /// As they are, at most once.
    Bare,
    /// One command, on a dedicated connection, where the server may hold it or no write can.
    Wait,
    /// One write in a batch, with no group around it.
    Ungrouped,
    /// As a group in a batch.
    Group(Box<Group>),
}

impl Way {
    /// As they are.
    pub fn bare(commands: &[Command<'_>]) -> Self {
        if commands.iter().any(Command::is_write) { Self::Bare } else { Self::Read }
    }
}

/// What a group needs to run.
#[derive(Clone, Debug)]
pub struct Group {
    /// The program that can run it.
    pub program: Arc<Program>,
    /// The scripts that this program does not hold, each with its command's place.
    pub inline: Vec<(usize, Arc<Script>)>,
    /// How its commands belong together.
    pub mode: Mode,
}

/// Why a write that was to be protected goes bare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fallback {
    /// The server won't have a ledger.
    NoLedger,
    /// The endpoint is a router in front of shards.
    Shards,
    /// Lua can't hold the command.
    Command,
    /// The script would not do in a batch what it does alone.
    Script,
    /// The script's source was never seen.
    UnseenScript,
    /// The server refused it inside Lua.
    Refused,
}

/// How many of a pipeline's `commands` the next attempt takes, and how.
///
/// A pipeline's reads go into the batch with its writes: if their replies were lost, reading again
/// afterwards would see the later writes.
#[inline]
pub fn next(commands: &[Command<'_>], allowed: &Allowed<'_>) -> (usize, Way) {
    let reads = commands.iter().take_while(|c| !c.is_write() && c.blocks_for().is_none()).count();
    match commands {
        _ if reads == commands.len() => (reads, Way::Read),
        [write] if allowed.ledger && is_ungrouped(write, allowed) => (1, Way::Ungrouped),
        _ => next_of_mixed(commands, reads, allowed),
    }
}

fn is_ungrouped(command: &Command<'_>, allowed: &Allowed<'_>) -> bool {
    command.class() == Class::Write && ledger::needs_no_group(command, allowed.resp3)
}

/// The same where the first `reads` commands are followed by one that writes or waits.
fn next_of_mixed(commands: &[Command<'_>], reads: usize, allowed: &Allowed<'_>) -> (usize, Way) {
    let waits = |it: &Command<'_>| it.blocks_for().is_some() || it.spec().has(Flags::URGENT);
    let unblocked = commands.iter().take_while(|command| !waits(command));
    if waits(&commands[0]) {
        return (1, Way::Wait);
    } else if !allowed.ledger {
        let count = unblocked.count();
        return (count, Way::bare(&commands[..count]));
    }

    let (mut group, mut count, mut bytes) = (Group::new(Mode::Pipeline), 0, 0);
    for command in commands.iter().take(GROUP_COMMANDS) {
        let Some(Ok(script)) = (!command.spec().has(Flags::APART)).then(|| fit(command, allowed))
        else {
            break;
        };
        // Another program's script starts the next group, which spares it the compiling.
        let own = script.as_ref().and_then(|script| script.program());
        let inline = script.as_ref().filter(|_| own.is_none());
        bytes += command.size() + inline.map_or(0, |script| script.source().len());
        if count > 0 && (bytes > GROUP_BYTES || own.is_some_and(|own| !own.covers(&group.program)))
        {
            break;
        }
        group.add(count, script);
        count += 1;
    }
    match &commands[..count] {
        [write] if is_ungrouped(write, allowed) => (1, Way::Ungrouped),
        _ if count > reads => (count, Way::Group(group.into())),
        _ if reads > 0 => (reads, Way::Read),
        _ => {
            let unfit =
                |command: &&Command<'_>| command.is_write() && fit(command, allowed).is_err();
            (unblocked.take_while(unfit).count(), Way::Bare)
        }
    }
}

/// The one group that runs `commands` whole or not at all, or else the place of the first command
/// that rules it out.
pub fn atomic(commands: &[Command<'_>], allowed: &Allowed<'_>) -> Result<Group, usize> {
    // One command has no other that its refusal could leave half done.
    let alone = commands.len() == 1;
    let mut group = Group::new(Mode::Atomic);
    for (at, command) in commands.iter().enumerate() {
        // Only a real `MULTI` knows whether the server will take a command that we don't know.
        let sure = command.arity_holds() && (alone || !command.spec().has(Flags::UNLISTED));
        group.add(at, fit(command, allowed).ok().filter(|_| sure).ok_or(at)?);
    }
    Ok(group)
}

/// Whether the promise is meant to cover `command`. Administration and blocking pops are at most
/// once by their kind, and a command with a wrong arity does nothing.
pub fn is_meant_to_be_protected(command: &Command<'_>) -> bool {
    let spec = command.spec();
    let is_data = match spec.class {
        Class::Write | Class::Script => command.is_write(),
        Class::Bare => spec.takes_keys() || spec.name == "migrate",
        Class::Read | Class::State => false,
    };
    is_data
        && !spec.has(Flags::CONTAINER)
        && command.arity_holds()
        && command.blocks_for().is_none()
}

/// Whether `command` does in a batch what it does bare, and its script if it has one.
pub fn fit(command: &Command<'_>, allowed: &Allowed<'_>) -> Result<Option<Arc<Script>>, Fallback> {
    match command.class() {
        Class::Read
            if command.fits_lua() && !(allowed.clustered && command.is_for_every_node()) =>
        {
            Ok(None)
        }
        Class::Write => Ok(None),
        Class::Script if command.script_args().is_some() => match allowed.scripts.find(command) {
            Some(script) if script.fits_batch() => Ok(Some(script)),
            Some(_) => Err(Fallback::Script),
            None => Err(Fallback::UnseenScript),
        },
        _ => Err(Fallback::Command),
    }
}

impl Group {
    fn new(mode: Mode) -> Self {
        Self { program: Program::groups(), inline: Vec::new(), mode }
    }

    /// A program holds one script. Any other travels inline.
    fn add(&mut self, at: usize, script: Option<Arc<Script>>) {
        let Some(script) = script else { return };
        match script.program().filter(|own| own.covers(&self.program)) {
            Some(own) => self.program = own.clone(),
            None => {
                if !self.program.covers(&Program::inline()) {
                    self.program = Program::inline();
                }
                self.inline.push((at, script));
            }
        }
    }
}
