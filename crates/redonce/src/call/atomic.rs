//! Calls that run whole or not at all: transactions, and calls with an idempotency key.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use redonce_core::{
    command::{Class, Command, Flags},
    ledger::{self, Mode, Record, Reply},
    resp::{self, Frames},
};

use super::{
    Answer, Call,
    attempt::{Extras, Request, Way},
    is_write,
    plan::bare_way,
    recover::{Next, Target, passing_error},
};
use crate::{
    Cause,
    error::{Failure, Fault},
    link::Miss,
    route,
};

/// What group.lua says when the server's Lua can't ask the ACL, and when a key was used before.
const UNCHECKED: &str = "UNCHECKED";
const REUSED: &str = "REUSED";

/// A transaction that the server has answered.
pub(crate) enum Committed {
    /// It ran in a batch: one reply for each command.
    Replies(Vec<Bytes>),
    /// It went bare: the replies to `MULTI`, to each command and to `EXEC`.
    Transcript(Vec<Bytes>),
}

impl Call<'_> {
    /// Runs a command or a pipeline once for its key. Loading scripts is no part of that.
    pub(super) async fn idempotent(&mut self, commands: &[Command<'_>]) -> Vec<Answer> {
        let loads =
            commands.iter().take_while(|command| command.spec().name == "script|load").count();
        let (loads, commands) = commands.split_at(loads);
        let mut answers =
            if loads.is_empty() { Vec::new() } else { Box::pin(self.general(loads, None)).await };
        if answers.is_empty() && self.needs_source(commands) {
            return vec![self.no_script().await];
        }
        // A lone command has no other that its refusal could leave half done.
        let mode = if commands.len() == 1 { Mode::Rehearsed } else { Mode::Atomic };
        match self.atomic(commands, mode).await {
            Ok(Committed::Replies(replies) | Committed::Transcript(replies)) => {
                answers.extend(replies.into_iter().map(Ok))
            }
            Err(failure) => answers.extend(commands.iter().map(|_| Err(failure.clone()))),
        }
        answers
    }

    /// Runs commands as `MULTI` and `EXEC` would.
    pub(super) async fn multi(
        &mut self,
        commands: &[Command<'_>],
    ) -> Result<Committed, Box<Failure>> {
        self.prepare(commands).await?;
        self.atomic(commands, Mode::Atomic).await
    }

    async fn atomic(
        &mut self,
        commands: &[Command<'_>],
        mut mode: Mode,
    ) -> Result<Committed, Box<Failure>> {
        let id = self.options.idempotency_key.as_deref().filter(|_| commands.iter().any(is_write));
        let (fitting, program) = self.wrappable(commands);
        // Only a real `MULTI` knows whether the server will take a command that we don't know.
        let known =
            |command: &Command<'_>| commands.len() == 1 || !command.spec().has(Flags::UNLISTED);
        let unfit = commands
            .iter()
            .enumerate()
            .find(|&(at, command)| at >= fitting || !command.arity_holds() || !known(command));
        let mut go_bare = unfit.map(|(at, _)| {
            format!("command {} has a wrong arity, can't run in Lua, or is a script that was not loaded through this client", at + 1)
        });
        let varies = commands
            .iter()
            .any(|command| command.spec().has(Flags::ARITY_VARIES) && command.has_options());

        loop {
            if let (Some(_), Some(reason)) = (id, &go_bare) {
                return Err(self.fail(Fault::refused(format_args!(
                    "it has an idempotency key, and can't be protected: {reason}"
                ))));
            }
            let slot = self.pool.router.slot_of(commands).map_err(|fault| self.fail(fault))?;
            // A call with no key still needs one place for its record.
            let slot = slot.or_else(|| self.pool.router.slot_of_key(id?.as_bytes()));
            let target = self.target(slot).await?;
            let protected = go_bare.is_none()
                && (id.is_some() || (self.protects(&target.node) && commands.iter().any(is_write)));

            if protected
                && mode == Mode::Atomic
                && (varies || target.node.site.rehearses.load(Relaxed))
                && !target.asking
            {
                match self.rehearse(slot, commands).await? {
                    Ok(()) => mode = Mode::Rehearsed,
                    Err(reason) => go_bare = Some(reason),
                }
                continue;
            }

            let record = id.map(|id| self.record(id, slot, commands));
            let mut keys: Vec<_> =
                commands.iter().flat_map(Command::keys).filter(|_| slot.is_some()).collect();
            keys.extend(record.iter().filter(|_| slot.is_some()).map(|record| &record.key[..]));
            let absent = slot
                .filter(|_| !target.asking && may_delete_early(commands))
                .map(|slot| self.own_key("none", Some(slot), ""));
            let local_keys: Vec<_> = keys.iter().copied().chain(absent.as_deref()).collect();

            let way = if protected {
                Way::Group(program.clone(), if target.asking { Mode::Rehearsed } else { mode })
            } else {
                bare_way(commands)
            };
            if !protected && unfit.is_none() {
                self.count_unprotected(commands);
            }
            let extras = Extras {
                closed_by: Some(b"EXEC"),
                record: record.as_ref(),
                local_keys: &local_keys,
            };
            let request =
                Request { commands, way: &way, asking: target.asking, extras: Some(&extras) };
            let result =
                self.send(&target.node, request).await.and_then(|frames| match protected {
                    true => self.read_group(commands, &frames),
                    false => read_transcript(frames, &target),
                });
            match result {
                Ok(committed) => return Ok(committed),
                Err(Miss::Refused(refusal)) if refusal.error == REUSED => {
                    let fault =
                        Fault::new(Cause::KeyReused, "it was used for a call with other arguments");
                    return Err(self.end(fault, false, &target.node.site));
                }
                Err(Miss::Refused(refusal)) if refusal.error == UNCHECKED => {
                    self.attempts -= 1;
                    go_bare = self.start_rehearsing(slot, &target).await?.err();
                }
                Err(miss) => match self.recover(miss, &target, &keys).await? {
                    Next::Again => {}
                    Next::Bare(reason) => go_bare = Some(reason),
                },
            }
        }
    }

    /// Has a real `MULTI` check the commands, and discards them.
    async fn rehearse(
        &mut self,
        slot: Option<u16>,
        commands: &[Command<'_>],
    ) -> Result<Result<(), String>, Box<Failure>> {
        if let Err(reason) = self.may_rehearse(slot).await? {
            return Ok(Err(reason));
        }
        let frames = self.inquire(slot, commands, Some(b"DISCARD")).await?;
        Ok(first_error(Frames(frames)))
    }

    async fn start_rehearsing(
        &mut self,
        slot: Option<u16>,
        target: &Target,
    ) -> Result<Result<(), String>, Box<Failure>> {
        let allowed = self.may_rehearse(slot).await?;
        target.node.site.rehearses.store(allowed.is_ok(), Relaxed);
        Ok(allowed)
    }

    /// Were `MULTI` forbidden, a rehearsal would run the commands. The `EXEC` cleans up if `DISCARD` is.
    async fn may_rehearse(
        &mut self,
        slot: Option<u16>,
    ) -> Result<Result<(), String>, Box<Failure>> {
        if self.pool.router.primary_now(slot).is_some_and(|node| node.site.rehearses.load(Relaxed))
        {
            return Ok(Ok(()));
        }
        let frames = self.inquire(slot, &[Command::new([&b"DISCARD"[..]])], Some(b"EXEC")).await?;
        Ok(first_error(Frames(frames).take(2)))
    }

    fn record(&self, id: &str, slot: Option<u16>, commands: &[Command<'_>]) -> Record {
        let ttl_ms = (self.pool.env.settings.idempotency_ttl.as_millis() as u64).max(1);
        Record {
            key: self.own_key("once", slot, id),
            fingerprint: ledger::fingerprint(commands),
            ttl_ms,
        }
    }

    fn own_key(&self, kind: &str, slot: Option<u16>, name: &str) -> Vec<u8> {
        let tag = slot.map(|slot| route::tag(slot) + ":").unwrap_or_default();
        format!("{}{kind}:{tag}{name}", self.pool.env.config.key_prefix()).into()
    }

    fn read_group(&self, commands: &[Command<'_>], frame: &Bytes) -> Result<Committed, Miss> {
        let mut frames = resp::elements(frame).into_iter().flatten();
        let read = |(at, command)| match frames
            .next()
            .map(|frame| Reply::restore(command, frame, self.pool.env.connector.resp3))
        {
            Some(Reply::Exact(reply)) => Ok(reply),
            Some(Reply::Refused(reason)) if at == 0 => Err(Miss::refused(reason)),
            Some(Reply::Refused(reason)) => Err(Miss::unknown(
                Fault::refused(format_args!("only its first {at} commands ran: {reason}")),
                None,
            )),
            Some(Reply::Lost) | None => Err(Miss::unknown(Cause::ReceiptLost, None)),
        };
        commands.iter().enumerate().map(read).collect::<Result<_, _>>().map(Committed::Replies)
    }
}

/// In a slot that is migrating, Lua can't touch a key again once it is deleted. Such a group also
/// checks a key that never exists, which refuses it there before it starts.
fn may_delete_early(commands: &[Command<'_>]) -> bool {
    let may_delete = |command: &Command<'_>| {
        let moves = matches!(command.spec().name, "lmove" | "rpoplpush")
            || command.spec().name.ends_with("store");
        command.class() != Class::Read && (moves || !command.spec().has(Flags::GROWS))
    };
    commands.split_last().is_some_and(|(_, earlier)| earlier.iter().any(may_delete))
}

/// A transaction that was aborted by a passing error can be tried again.
fn read_transcript(frames: Bytes, target: &Target) -> Result<Committed, Miss> {
    let frames: Vec<_> = Frames(frames).collect();
    let opened = frames.first().is_some_and(|multi| multi.starts_with(b"+"));
    let all_refused = || {
        frames[..frames.len() - 1].iter().all(|frame| passing_error(frame, &target.node).is_some())
    };
    let aborted =
        frames.last().is_some_and(|exec| exec.starts_with(b"-")) && (opened || all_refused());
    let why = |frame: &Bytes| {
        let reason = frame.strip_prefix(b"-EXECABORT Transaction discarded because of: ");
        passing_error(
            &reason.map_or_else(|| frame.to_vec(), |reason| [b"-", reason].concat()),
            &target.node,
        )
    };
    match frames.iter().filter(|_| aborted).find_map(why) {
        Some(error) => Err(Miss::Answered(error)),
        None => Ok(Committed::Transcript(frames)),
    }
}

fn first_error(mut frames: impl Iterator<Item = Bytes>) -> Result<(), String> {
    frames.find_map(|frame| resp::error_text(&frame).map(ledger::plain_text)).map_or(Ok(()), Err)
}
