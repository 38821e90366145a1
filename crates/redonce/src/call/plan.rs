//! Decides how commands travel.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use redonce_core::{
    command::{Class, Command, Flags},
    ledger::{self, Mode, Program},
    resp::{self, write_header},
};

use super::{Call, attempt::Way, is_write};
use crate::{
    Writes,
    error::{Failure, Fault},
    pool::{Node, Pool},
    scripts::Script,
};

/// A long pipeline goes in groups of this size, so that no one script holds the server for long.
const GROUP_COMMANDS: usize = 1024;
const GROUP_BYTES: usize = 1 << 20;

/// Reads whose replies we look at: see [`Call::overhear`].
const OVERHEARD: [&str; 2] = ["script|load", "script|exists"];

/// What one command can do inside a batch.
pub(super) enum Fit {
    /// It runs there as it would bare.
    Plain,
    Script(Arc<Program>),
    /// An `EVALSHA` whose source we have not seen.
    UnseenScript,
    Never,
}

/// Refuses what can't run on a shared connection, or on any one node.
pub(crate) fn check(pool: &Pool, command: &Command<'_>) -> Result<(), Fault> {
    let spec = command.spec();
    if command.args().is_empty() {
        return Err(Fault::refused("the command is empty"));
    } else if spec.class != Class::State {
        return match spec.has(Flags::SPLITS) {
            true => Ok(()),
            false => pool.router.slot_of(std::slice::from_ref(command)).map(drop),
        };
    }
    let advice = match spec.name {
        "select" => "put the database in the URL",
        "auth" => "put the user and password in the URL or the configuration",
        "hello" => "add ?protocol=resp3 to the URL",
        "client|setname" => "set `client_name`",
        "multi" | "exec" | "discard" => "use `redis::pipe().atomic()`",
        "watch" => "use `Client::transaction`",
        name if name.ends_with("subscribe") => "use `Client::subscriber`",
        _ => "use `Client::dedicated`",
    };
    let name = spec.name.replace('|', " ").to_uppercase();
    Err(Fault::refused(format_args!(
        "{name} would change a connection that other calls share: {advice}"
    )))
}

impl<'a> Call<'a> {
    /// The node and the way for a command that needs no planning.
    #[inline]
    pub(super) fn direct(&self, command: &Command<'_>) -> Option<(Cow<'a, Arc<Node>>, Way)> {
        let (class, router) = (command.class(), &self.pool.router);
        let plain = match class {
            Class::Read => {
                !self.options.replicas
                    && command.blocks_for().is_none()
                    && !command.spec().has(Flags::EVERY_NODE)
            }
            Class::Write => self.options.idempotency_key.is_none() && !command.args().is_empty(),
            _ => false,
        };
        if !plain || router.may_scatter(command) {
            return None;
        }
        let node = router.primary_now(router.slot_of(std::slice::from_ref(command)).ok()?)?;
        let way = match class {
            Class::Read => Way::Read,
            _ if self.pool.env.settings.writes == Writes::AtMostOnce => Way::Bare,
            _ if node.site.takes_ledger()
                && ledger::is_lone(command, self.pool.env.connector.resp3) =>
            {
                Way::Lone
            }
            _ => return None,
        };
        Some((node, way))
    }

    /// Refuses the whole call before anything runs, or learns the sources of its `EVAL`s.
    pub(super) async fn prepare(&mut self, commands: &[Command<'_>]) -> Result<(), Box<Failure>> {
        commands
            .iter()
            .try_for_each(|command| check(self.pool, command))
            .map_err(|fault| self.fail(fault))?;
        if self.pool.env.settings.writes == Writes::AtMostOnce
            && self.options.idempotency_key.is_none()
        {
            return Ok(());
        }
        for command in commands.iter().filter(|command| command.spec().name == "eval") {
            let Some(&source) = command.args().get(1) else { continue };
            if self.pool.scripts.by_source(source).is_some() {
                continue;
            }
            // The server must vouch that it compiles. If it does not, the bare `EVAL` will say why.
            let slot = self.pool.router.slot_of(std::slice::from_ref(command)).unwrap_or(None);
            let mut verdict = self
                .inquire(slot, &[Command::new([&b"SCRIPT"[..], b"LOAD", source])], None)
                .await?;
            if verdict.starts_with(b"-NOPERM") {
                let compile: [&[u8]; 4] = [b"EVAL", b"assert(loadstring(ARGV[1]))", b"0", source];
                verdict = self.inquire(slot, &[Command::new(compile)], None).await?;
            }
            if resp::error_text(&verdict).is_none() {
                self.pool.scripts.learn(source);
            }
        }
        Ok(())
    }

    pub(super) fn fit(&self, command: &Command<'_>) -> Fit {
        match (command.class(), command.args()) {
            (Class::Read, _) if command.fits_lua() && !self.pool.router.may_scatter(command) => {
                Fit::Plain
            }
            (Class::Write, _) => Fit::Plain,
            (Class::Script, &[_, named, ..]) if command.script_args().is_some() => {
                let by_sha = command.spec().name == "evalsha";
                let known = if by_sha {
                    self.pool.scripts.by_sha(named)
                } else {
                    self.pool.scripts.by_source(named)
                };
                match known {
                    Some(Script::Wrapped(program)) => Fit::Script(program),
                    None if by_sha => Fit::UnseenScript,
                    _ => Fit::Never,
                }
            }
            _ => Fit::Never,
        }
    }

    /// The longest start of `commands` that one program can run, with that program.
    pub(super) fn wrappable(&self, commands: &[Command<'_>]) -> (usize, Arc<Program>) {
        let mut program = Program::groups();
        let fits = |command: &&Command<'_>| match self.fit(command) {
            Fit::Plain => true,
            Fit::Script(needed) if needed.covers(&program) => {
                program = needed;
                true
            }
            _ => false,
        };
        (commands.iter().take_while(fits).count(), program)
    }

    /// Whether writes to `node` go through the ledger.
    pub(super) fn protects(&self, node: &Node) -> bool {
        self.pool.env.settings.writes == Writes::ExactlyOnce && node.site.takes_ledger()
    }

    /// How many of `commands` the next attempt takes, and how.
    ///
    /// A pipeline's reads go into the batch with its writes: if their replies were lost, reading
    /// again afterwards would see the later writes.
    pub(super) fn plan(&self, node: &Node, commands: &[Command<'_>]) -> (usize, Way) {
        if let Some(time) = commands[0].blocks_for() {
            return (1, Way::Blocking(time));
        }
        let unblocked = commands.iter().take_while(|command| command.blocks_for().is_none());
        if !self.protects(node) {
            let count = unblocked.count();
            return (count, bare_way(&commands[..count]));
        }

        let mut bytes = 0;
        let within_size = |command: &&Command<'_>| {
            bytes += command.size();
            bytes <= GROUP_BYTES
        };
        let most = commands.iter().take(GROUP_COMMANDS).take_while(within_size).count().max(1);
        let (count, program) = self.wrappable(&commands[..most]);
        match &commands[..count] {
            [lone] if is_write(lone) && ledger::is_lone(lone, self.pool.env.connector.resp3) => {
                (1, Way::Lone)
            }
            group if group.iter().any(is_write) => (count, Way::Group(program, Mode::Pipeline)),
            _ => match unblocked.take_while(|command| !is_write(command)).count() {
                0 => (1, Way::Bare),
                reads => (reads, Way::Read),
            },
        }
    }

    /// Whether a lone `EVALSHA` must be told `NOSCRIPT`, so that its caller sends us the source.
    pub(super) fn needs_source(&self, commands: &[Command<'_>]) -> bool {
        let wanted = self.options.idempotency_key.is_some() || self.learns_scripts();
        matches!(commands, [lone] if wanted && matches!(self.fit(lone), Fit::UnseenScript))
    }

    /// A `NOSCRIPT` in the server's own words, from asking it for a script that can't exist.
    pub(super) async fn no_script(&mut self) -> Result<Bytes, Box<Failure>> {
        self.inquire(None, &[Command::new([&b"EVALSHA"[..], &[b'0'; 40], b"0"])], None).await
    }

    fn learns_scripts(&self) -> bool {
        let settings = &self.pool.env.settings;
        settings.learn_scripts && settings.writes == Writes::ExactlyOnce
    }

    /// Learns from `SCRIPT LOAD`, and makes `SCRIPT EXISTS` deny the sources that we lack.
    pub(super) fn overhear(&self, command: &Command<'_>, reply: Bytes) -> Bytes {
        if !OVERHEARD.contains(&command.spec().name) || resp::error_text(&reply).is_some() {
            return reply;
        }
        let (scripts, args) = (&self.pool.scripts, &command.args()[2..]);
        let Some(found) = resp::elements(&reply) else {
            args.iter().for_each(|source| scripts.learn(source));
            return reply;
        };
        let mut masked = Vec::new();
        write_header(&mut masked, b'*', args.len());
        for (sha, found) in args.iter().zip(found) {
            let unseen = self.learns_scripts() && scripts.by_sha(sha).is_none();
            masked.extend_from_slice(if unseen { b":0\r\n" } else { &found });
        }
        masked.into()
    }
}

pub(super) fn bare_way(commands: &[Command<'_>]) -> Way {
    if commands.iter().any(is_write) { Way::Bare } else { Way::Read }
}
