//! Decides how a call's commands travel, from what they are and what their node allows.

use std::sync::Arc;

use crate::{
    command::{Class, Command, Flags},
    ledger::{self, Forecast, Mode, Program, Script},
};

/// A long pipeline goes in groups of this size, so that no one script holds the server for long.
const GROUP_COMMANDS: usize = 1024;
const GROUP_BYTES: usize = 1 << 20;

// Lua copies and hashes each byte. These are rough sizes at which that costs the server as
// much as a command's place in a native transaction, as a witness, and as a round trip.
const WORTH_A_PLACE: usize = 256;
const WORTH_A_WITNESS: usize = 4096;
const WORTH_A_ROUND_TRIP: usize = 32 * 1024;
/// Each change of slot costs the native guard two round trips, so a pipeline may have this many.
const MOST_SLOTS: usize = 32;

/// What a node allows.
#[derive(Clone, Copy)]
pub struct Allowed<'a> {
    /// Whether it takes the Lua guard.
    pub lua: bool,
    /// Whether it takes the native guard.
    pub native: bool,
    /// Whether it runs that guard's witnesses.
    pub witnesses: bool,
    /// Whether that guard may be chosen for speed. It has connections of its own, so a write that it
    /// takes could pass an earlier call.
    pub spares_lua: bool,
    /// Finds a key's slot, if a transaction must stay in one.
    pub slots: Option<fn(&[u8]) -> u16>,
    /// Whether a slow guard is better than none, since no write may go bare.
    pub insists: bool,
    /// Whether its connection speaks RESP3.
    pub resp3: bool,
    /// Whether it is one of a cluster's.
    pub clustered: bool,
    /// The scripts whose sources are known.
    pub scripts: &'a dyn KnownScripts,
}

/// Knows the sources of scripts.
pub trait KnownScripts: Sync {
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
    /// As they are, in a native transaction.
    Native,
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
    /// The [`effects`] of its commands.
    pub effects: Flags,
}

/// Why a write that was to be protected goes bare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FallbackReason {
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
    /// The server refused it behind a guard.
    Refused,
    /// The server refused something that a blocking pop needs.
    Pop,
    /// It is on a dedicated connection, and no guard can go with it.
    Dedicated,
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
        [write] if allowed.lua && is_ungrouped(write, allowed) && write.size() <= WORTH_A_PLACE => {
            (1, Way::Ungrouped)
        }
        _ => next_of_mixed(commands, reads, allowed),
    }
}

fn is_ungrouped(command: &Command<'_>, allowed: &Allowed<'_>) -> bool {
    command.class() == Class::Write
        && ledger::needs_no_group(command, allowed.resp3)
        // As a pipeline of one, it leaves a large value out of its receipt.
        && !ledger::reads_and_prolongs(command)
}

/// The same where the first `reads` commands are followed by one that writes or waits.
fn next_of_mixed(commands: &[Command<'_>], reads: usize, allowed: &Allowed<'_>) -> (usize, Way) {
    if waits(&commands[0]) {
        return (1, Way::Wait);
    } else if !allowed.lua {
        return next_without_lua(commands, reads, allowed);
    }
    let (count, saved) = foreseen(commands, allowed);
    if saved > price(allowed, count < commands.len()) {
        return (count, Way::Native);
    }

    let (mut group, mut unweighed) = (Group::new(Mode::Pipeline), count);
    let (mut count, mut bytes) = (0, 0);
    for command in commands.iter().take(GROUP_COMMANDS) {
        if count >= unweighed && command.size() > WORTH_A_PLACE {
            let (length, saved) = foreseen(&commands[count..], allowed);
            if saved > price(allowed, true) {
                break;
            }
            unweighed = count + length;
        }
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
        group.add(count, command, script);
        count += 1;
    }
    match &commands[..count] {
        [write] if is_ungrouped(write, allowed) => (1, Way::Ungrouped),
        _ if count > reads => (count, Way::Group(group.into())),
        _ if reads > 0 => (reads, Way::Read),
        _ => {
            let unfit =
                |it: &&Command<'_>| it.is_write() && !waits(it) && fit(it, allowed).is_err();
            let count = commands.iter().take_while(unfit).count();
            next_without_lua(&commands[..count], 0, allowed)
        }
    }
}

fn waits(command: &Command<'_>) -> bool {
    command.blocks_for().is_some() || command.spec().has(Flags::URGENT)
}

fn next_without_lua(commands: &[Command<'_>], reads: usize, allowed: &Allowed<'_>) -> (usize, Way) {
    let commands = &commands[..commands.iter().take_while(|it| !waits(it)).count()];
    let scattered = |slot: fn(&[u8]) -> u16| {
        let slots: Vec<_> = commands.iter().filter_map(|it| it.keys().next()).map(slot).collect();
        slots.chunk_by(PartialEq::eq).nth(MOST_SLOTS).is_some()
    };
    if !allowed.insists && (!allowed.native || allowed.slots.is_some_and(scattered)) {
        return (commands.len(), Way::bare(commands));
    }
    let fits_native = |command: &Command<'_>| allowed.native && fits_native(command);
    match transaction(commands, allowed).take_while(|it| fits_native(it)).count() {
        count if count > reads => (count, Way::Native),
        _ if reads > 0 => (reads, Way::Read),
        _ => {
            let is_bare = |it: &&Command<'_>| it.is_write() && !fits_native(it);
            (commands.iter().take_while(is_bare).count().max(1), Way::Bare)
        }
    }
}

/// The first of `commands`, as far as one native transaction has room for them.
fn transaction<'s, 'c>(
    commands: &'s [Command<'c>],
    allowed: &Allowed<'_>,
) -> impl Iterator<Item = &'s Command<'c>> + use<'s, 'c> {
    let (slots, mut first, mut bytes, mut ended) = (allowed.slots, None, 0, false);
    commands.iter().take(GROUP_COMMANDS).take_while(move |command| {
        let has_room = bytes < GROUP_BYTES && !ended;
        // A slot's atomic migration can drop what follows a script: see `native.rs`.
        ended = slots.is_some() && command.runs_users_code();
        bytes += command.size();
        let stays = |slot: fn(&[u8]) -> u16| {
            command.keys().all(|key| *first.get_or_insert(slot(key)) == slot(key))
        };
        has_room && slots.is_none_or(stays)
    })
}

/// How many of `commands` the native guard can take with no reply at risk, and how many bytes'
/// worth of the server's work that saves.
fn foreseen(commands: &[Command<'_>], allowed: &Allowed<'_>) -> (usize, isize) {
    let all = transaction(commands, allowed).map_while(|command| saving(command, allowed));
    all.fold((0, 0), |(count, sum), saving| (count + 1, sum + saving))
}

fn saving(command: &Command<'_>, allowed: &Allowed<'_>) -> Option<isize> {
    match Forecast::of(command).filter(|_| allowed.native && allowed.spares_lua)? {
        Forecast::Ok => Some(command.size().saturating_sub(WORTH_A_PLACE) as isize),
        _ => allowed.witnesses.then(|| command.size() as isize - WORTH_A_WITNESS as isize),
    }
}

/// What the native guard must save. It may have to be armed for a slot, and to `split` a pipeline.
fn price(allowed: &Allowed<'_>, split: bool) -> isize {
    (WORTH_A_ROUND_TRIP * (usize::from(allowed.slots.is_some()) + usize::from(split))) as isize
}

/// Whether `command` is one for data, which does in a transaction what it does alone.
fn fits_native(command: &Command<'_>) -> bool {
    let spec = command.spec();
    match command.class() {
        Class::Read => !spec.has(Flags::NO_LUA.or(Flags::APART)) && !command.is_for_every_node(),
        // A module's command that Lua refuses may well block.
        Class::Bare if spec.has(Flags::UNLISTED) => false,
        _ => is_data(command) && !matches!(spec.name, "migrate" | "restore-asking" | "pfdebug"),
    }
}

/// Whether a transaction goes behind the native guard: because Lua can't have it, or to spare Lua.
pub fn is_native(commands: &[Command<'_>], in_lua: bool, allowed: &Allowed<'_>) -> bool {
    let one_slot = |slot: fn(&[u8]) -> u16| {
        let mut slots = commands.iter().flat_map(Command::keys).map(slot);
        slots.next().is_none_or(|first| slots.all(|slot| slot == first))
    };
    let saved = || commands.iter().map(|it| saving(it, allowed)).sum::<Option<isize>>();
    let suits = |it: &Command<'_>| {
        fits_native(it) || (it.arity_holds() && (!it.is_write() || it.spec().name == "select"))
    };
    allowed.native
        && allowed.slots.is_none_or(one_slot)
        && if in_lua {
            saved().is_some_and(|saved| saved > price(allowed, false))
        } else {
            commands.iter().all(suits)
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
        group.add(at, command, fit(command, allowed).ok().filter(|_| sure).ok_or(at)?);
    }
    Ok(group)
}

/// Whether the promise is meant to cover `command`. Administration is at most once by its kind, and
/// a command with a wrong arity or timeout does nothing.
pub fn is_meant_to_be_protected(command: &Command<'_>) -> bool {
    is_data(command) && command.blocks_for().is_none_or(|time| !time.is_zero())
}

fn is_data(command: &Command<'_>) -> bool {
    let spec = command.spec();
    let writes = match spec.class {
        Class::Write | Class::Script => command.is_write(),
        Class::Bare => spec.takes_keys() || spec.name == "migrate",
        Class::Read | Class::State => false,
    };
    writes && !spec.has(Flags::CONTAINER) && command.arity_holds()
}

/// Whether `command` does in a batch what it does bare, and its script if it has one.
pub fn fit(
    command: &Command<'_>,
    allowed: &Allowed<'_>,
) -> Result<Option<Arc<Script>>, FallbackReason> {
    match command.class() {
        Class::Read
            if command.fits_lua() && !(allowed.clustered && command.is_for_every_node()) =>
        {
            Ok(None)
        }
        Class::Write => Ok(None),
        Class::Script if command.script_args().is_some() => match allowed.scripts.find(command) {
            Some(script) if script.fits_batch() => Ok(Some(script)),
            Some(_) => Err(FallbackReason::Script),
            None => Err(FallbackReason::UnseenScript),
        },
        _ => Err(FallbackReason::Command),
    }
}

/// Those of [`Flags::POPS`] and [`Flags::PUBLISHES`] that may hold for `command`.
pub fn effects(command: &Command<'_>, scripts: &dyn KnownScripts) -> Flags {
    if !command.runs_users_code() || !command.is_write() {
        return command.spec().effects();
    }
    let is_script = command.spec().class == Class::Script;
    match is_script.then(|| scripts.find(command)).flatten() {
        Some(script) => script.effects(command),
        // Code that we have not seen may do anything.
        None => Flags::POPS.or(Flags::PUBLISHES),
    }
}

impl Group {
    fn new(mode: Mode) -> Self {
        Self { program: Program::groups(), inline: Vec::new(), mode, effects: Flags::default() }
    }

    /// A program holds one script. Any other travels inline.
    fn add(&mut self, at: usize, command: &Command<'_>, script: Option<Arc<Script>>) {
        self.effects = self.effects.or(command.spec().effects());
        let Some(script) = script else { return };
        self.effects = self.effects.or(script.effects(command));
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
