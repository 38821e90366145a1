//! Calls that run whole or not at all: transactions, and calls with an idempotency key.

use std::sync::Arc;

use bytes::Bytes;
use redonce_core::{
    command::{Command, Flags},
    judge,
    ledger::{Mode, Refusal},
    plan::{self, FallbackReason, Group, Way},
    resp::Frames,
    unanswered::{Fate, Price},
};

use super::{
    Call, CommandResult,
    attempt::{self, Extras, Request},
    prepare, record, replicate,
    work::{Counted, Destination, Need, Target, Work, heed},
};
use crate::{
    error::{CallError, Cause, Reason, Unanswered},
    node::Server,
    own_keys::OwnKeys,
    route::Router,
};

/// What group.lua says when the server's Lua can't ask the ACL.
const UNCHECKED: &str = "UNCHECKED";

/// A transaction that the server has answered.
pub enum Committed {
    /// It ran in a batch: one reply for each command.
    Replies(Vec<Bytes>),
    /// It went bare: the replies to `MULTI`, to each command and to `EXEC`.
    Transcript(Vec<Bytes>),
}

struct Atomic<'a> {
    commands: &'a [Command<'a>],
    id: Option<&'a str>,
    /// How it runs in a batch, or why it can't.
    group: Result<Group, (String, FallbackReason)>,
    /// Whether only a real `MULTI` can say if the server takes all its commands.
    unchecked: bool,
    /// Whether it ends with its rehearsal.
    only_checks: bool,
    /// Whether the native guard has refused it, and whether the last attempt went that way.
    no_native: bool,
    was_native: bool,
    rehearsal: Rehearsal,
    /// See [`Work::rest_on`].
    successor: Option<Arc<str>>,
    /// Its commands' keys and its record's, where slots matter.
    keys: Vec<Vec<u8>>,
    committed: Option<Committed>,
}

/// A rehearsal has a real `MULTI` check the commands, and discards them. Were `MULTI` forbidden it
/// would run them, so an empty one goes first.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rehearsal {
    Untried,
    /// The empty one has passed.
    Allowed,
    /// Its replies were lost, so it is harmless only if `MULTI` is still allowed.
    Lost,
}

/// Runs a command or a pipeline once for its key. Loading scripts is no part of that.
pub(super) async fn run_idempotent(
    call: &mut Call<'_>,
    all: &[Command<'_>],
    answers: &mut [Option<CommandResult>],
) {
    let loads = all.iter().take_while(|command| command.spec().name == "script|load").count();
    let ((loads, commands), (loaded, answers)) = (all.split_at(loads), answers.split_at_mut(loads));
    if !loads.is_empty() {
        call.in_span("script|load", loads, loaded).await;
    } else if call.needs_source(commands) {
        return answers.fill(Some(prepare::no_script(call, &commands[0]).await));
    }
    let replies = match run(call, commands, commands.len() > 1).await {
        Ok(Committed::Replies(replies)) => replies,
        // Only a rehearsal whose `MULTI` was refused ends so: each command has run on its own.
        Ok(Committed::Transcript(replies)) => replies.into_iter().skip(1).collect(),
        Err(error) => return answers.fill(Some(Err(error))),
    };
    for (answer, reply) in answers.iter_mut().zip(replies) {
        *answer = Some(Ok(reply));
    }
}

/// Runs `commands` together. If they are `checked`, none runs when the server would refuse one.
pub(super) async fn run(
    call: &mut Call<'_>,
    commands: &[Command<'_>],
    checked: bool,
) -> Result<Committed, Box<CallError>> {
    let pool = call.pool;
    let mut atomic = Atomic::new(call, commands, checked);
    make_attempts(call, &mut atomic).await?;

    let mut committed = atomic.committed.ok_or_else(|| call.fail(Cause::Closed))?;
    match &mut committed {
        Committed::Replies(replies) => {
            for (command, reply) in commands.iter().zip(replies) {
                if command.spec().has(Flags::OVERHEARD) {
                    // The writes have run, so a request of our own that fails must not fail the call.
                    *reply = prepare::overhear(call, command, reply.clone())
                        .await
                        .unwrap_or(reply.clone());
                }
            }
        }
        Committed::Transcript(replies) => {
            let own = OwnKeys::of(&pool.env.config);
            if let Some(exec) = replies.last_mut() {
                own.hide_in_exec(commands, exec);
            }
        }
    }
    Ok(committed)
}

/// Runs the loop. A failure is Unknown if an earlier attempt may yet turn out to have run.
async fn make_attempts(call: &mut Call<'_>, atomic: &mut Atomic<'_>) -> Result<(), Box<CallError>> {
    let result = call.run(atomic).await;
    let in_doubt = atomic.successor.is_some() || atomic.rehearsal == Rehearsal::Lost;
    result.map_err(|error| CallError { unknown: error.unknown || in_doubt, ..*error }.into())
}

/// The mode in which `commands` can run as a group at `server`, which has just allowed `MULTI`,
/// after a rehearsal if they need one. There is none if the server would refuse one of them.
pub(super) async fn check_transaction(
    call: &mut Call<'_>,
    commands: &[Command<'_>],
    server: &Server,
) -> Result<Option<Mode>, Fate<Reason>> {
    let mut atomic = Atomic { only_checks: true, ..Atomic::new(call, commands, true) };
    if atomic.unchecked || server.transactions.needs_rehearsal() {
        server.transactions.note_multi(true);
        make_attempts(call, &mut atomic).await.map_err(|error| error.into_fate())?;
    }
    match atomic.committed {
        Some(_) => Err(Fate::Unknown(Reason::refused(
            "MULTI was forbidden while a transaction was checked",
        ))),
        None => Ok(atomic.group.ok().map(|group| group.mode)),
    }
}

impl<'a> Atomic<'a> {
    fn new<'c: 'a>(call: &Call<'c>, commands: &'a [Command<'a>], checked: bool) -> Self {
        let mut allowed = call.allowed(call.pool.router.home());
        allowed.clustered = call.pool.router.is_cluster();
        let unfit = |at: usize| {
            let text = "has a wrong arity, can't run in Lua, or is a script that was not loaded \
                through this client";
            let why = plan::fit(&commands[at], &allowed).err().unwrap_or(FallbackReason::Command);
            (format!("command {} {text}", at + 1), why)
        };
        let mode = if checked { Mode::Atomic } else { Mode::Rehearsed };
        let varies = |it: &Command<'_>| {
            it.spec().has(Flags::SUBCOMMANDS)
                || (it.spec().has(Flags::ARITY_VARIES) && it.has_options())
        };
        let id = call.options.idempotency_key.as_deref();
        Self {
            commands,
            id: id.filter(|_| commands.iter().any(Command::is_write)),
            group: plan::atomic(commands, &allowed).map(|it| Group { mode, ..it }).map_err(unfit),
            unchecked: commands.iter().any(varies),
            only_checks: false,
            no_native: false,
            was_native: false,
            rehearsal: Rehearsal::Untried,
            successor: None,
            keys: Vec::new(),
            committed: None,
        }
    }

    fn slot(&self, router: &Router) -> Result<Option<u16>, Reason> {
        // A call with no key still needs one place for its record.
        Ok(router.slot_of(self.commands)?.or_else(|| router.slot_of_key(self.id?.as_bytes())))
    }

    async fn rehearse(
        &mut self,
        call: &mut Call<'_>,
        target: &Target<'_>,
    ) -> Result<Counted, Unanswered> {
        let server = &target.node.server;
        let is_real = match self.rehearsal {
            // A repeat of an idempotent call has more to lose than the round trip.
            Rehearsal::Untried => server.transactions.allows_multi() && self.id.is_none(),
            rehearsal => rehearsal == Rehearsal::Allowed,
        };
        let commands = if is_real { self.commands } else { &[] };
        // If `DISCARD` is forbidden, that spoils the transaction, and `EXEC` cleans up.
        let extras = Extras { closed_by: &[b"DISCARD", b"EXEC"], ..Extras::default() };
        let request =
            Request { extras: Some(&extras), ..Request::new(commands, &Way::Read, target) };
        let result = attempt::send(call, &target.node, &request).await;
        if is_real && result.as_ref().is_err_and(|it| !was_never_sent(&it.fate)) {
            self.rehearsal = Rehearsal::Lost;
        }
        let mut replies: Vec<_> = Frames(result?).collect();
        let opened = replies[0].starts_with(b"+");
        server.transactions.note_multi(opened);
        if is_real && !opened {
            // The commands have run as they would on a direct connection, and must not run again.
            replies.remove(replies.len() - 2);
            return self.commit_bare(replies, target);
        }
        replies.pop();
        if let Some(error) = replies.iter().find_map(|it| judge::passing_error(it, server.routed)) {
            return Err(Fate::Deferred(error).into());
        }

        match (replies.iter().find_map(|reply| Refusal::of(reply, "")), &mut self.group) {
            (Some(Refusal { error, .. }), _) if self.rehearsal == Rehearsal::Lost => {
                let text = format!("MULTI was forbidden while a transaction was checked: {error}");
                return Err(Fate::Unknown(Reason::refused(text)).into());
            }
            (Some(refusal), group) => *group = Err((refusal.error, FallbackReason::Refused)),
            (None, Ok(group)) if is_real => group.mode = Mode::Rehearsed,
            (None, _) => self.rehearsal = Rehearsal::Allowed,
        }
        Ok(Counted::No)
    }

    fn commit_bare(
        &mut self,
        replies: Vec<Bytes>,
        target: &Target<'_>,
    ) -> Result<Counted, Unanswered> {
        match judge::transcript(&replies, target.node.server.routed) {
            Some(error) => return Err(Fate::Deferred(error).into()),
            None => self.committed = Some(Committed::Transcript(replies)),
        }
        Ok(Counted::Yes)
    }

    async fn run_bare(
        &mut self,
        call: &mut Call<'_>,
        target: &Target<'_>,
    ) -> Result<Counted, Unanswered> {
        // With a wrong arity in it, nothing runs.
        if self.commands.iter().all(Command::arity_holds) {
            let why = self.group.as_ref().err().map_or(FallbackReason::NoLedger, |(_, why)| *why);
            call.go_bare(&target.node.server, self.commands, why)?;
        }
        let (way, extras) =
            (Way::bare(self.commands), Extras { closed_by: &[b"EXEC"], ..Extras::default() });
        let request =
            Request { extras: Some(&extras), ..Request::new(self.commands, &way, target) };
        let replies = if attempt::may_use_replica(call, &request) {
            attempt::read_from_replica(call, &target.node, request).await?
        } else {
            replicate::send(call, &target.node, request).await?
        };
        self.commit_bare(Frames(replies).collect(), target)
    }

    async fn run_natively(
        &mut self,
        call: &mut Call<'_>,
        target: &Target<'_>,
    ) -> Result<Counted, Unanswered> {
        self.keys = self.commands.iter().flat_map(Command::keys).take(1).map(Vec::from).collect();
        match replicate::send(call, &target.node, Request::of(self.commands, &Way::Native)).await {
            Ok(replies) => self.committed = Some(Committed::Replies(judge::native_group(replies)?)),
            Err(unanswered) => {
                let Fate::Aborted(replies) = unanswered.fate else { return Err(unanswered) };
                return self.commit_bare(judge::aborted(Frames(replies)), target);
            }
        }
        Ok(Counted::Yes)
    }

    async fn run_in_batch(
        &mut self,
        call: &mut Call<'_>,
        target: &Target<'_>,
        slot: Option<u16>,
        mut group: Group,
    ) -> Result<Counted, Unanswered> {
        let (commands, env) = (self.commands, &call.pool.env);
        let record = match self.id {
            Some(id) => Some(record::of(call, &target.node, slot, id, commands).await?),
            None => None,
        };
        // A new index on the node that a slot is moving to would keep the old one from following.
        let own_keys = record.iter().flat_map(|it| [&it.key[..]].into_iter().chain(it.index()));
        let keys = commands.iter().flat_map(Command::keys).chain(own_keys);
        self.keys = keys.filter(|_| slot.is_some()).map(Vec::from).collect();
        let checks_absent = slot.is_some() && !target.asking && may_delete_early(commands);
        let absent = checks_absent.then(|| call.pool.own_key("none", slot, ""));
        let local_keys: Vec<_> = self.keys.iter().chain(&absent).map(Vec::as_slice).collect();
        if target.asking {
            group.mode = Mode::Rehearsed;
        }

        let (inline, way) = (group.inline.clone(), Way::Group(group.into()));
        let extras =
            Extras { record: record.as_ref(), local_keys: &local_keys, ..Extras::default() };
        let request = Request { extras: Some(&extras), ..Request::new(commands, &way, target) };
        let frame = replicate::send(call, &target.node, request).await?;
        match judge::group(commands, &frame, env.connector.resp3) {
            Ok(replies) => self.committed = Some(Committed::Replies(replies)),
            Err(Fate::Refused(refusal)) if refusal.error == UNCHECKED => {
                target.node.server.transactions.require_rehearsal();
                return Ok(Counted::No);
            }
            Err(Fate::Refused(refusal)) if let Some(record) = &record => {
                return Err(record::refused(record, refusal).into());
            }
            Err(fate) => return Err(fate.into()),
        }
        if record.is_some_and(|record| record.index().is_some()) {
            record::note_index(call, &target.node, slot, commands.len(), &frame);
        }
        // A repeat gets its replies from the record, and compiles nothing.
        if self.id.is_none() {
            for (_, script) in &inline {
                call.pool.scripts.ran_inline(script);
            }
        }
        Ok(Counted::Yes)
    }
}

impl Work for Atomic<'_> {
    fn destination(&self, router: &Router) -> Option<Destination<'_>> {
        let is_checked = self.group.as_ref().ok().is_none_or(|it| it.mode == Mode::Rehearsed);
        let is_done = self.committed.is_some() || (self.only_checks && is_checked);
        (!is_done).then(|| Destination::Slot(self.slot(router).unwrap_or(None)))
    }

    fn need(&self) -> Option<Need> {
        // Nothing blocks inside a transaction.
        Some(if self.commands.iter().any(Command::is_write) { Need::Writes } else { Need::Reads })
    }

    fn may_go_bare(&self) -> bool {
        self.id.is_none() && !self.only_checks
    }

    async fn attempt(
        &mut self,
        call: &mut Call<'_>,
        target: &Target<'_>,
    ) -> Result<Counted, Unanswered> {
        let (server, refuse) = (&target.node.server, |reason| Fate::NotRun(reason, Price::Never));
        let slot = self.slot(&call.pool.router).map_err(refuse)?;
        heed(self.successor.as_ref(), target)?;
        let (mut allowed, writes) =
            (call.allowed(server), self.commands.iter().any(Command::is_write));
        if plan::is_native(self.commands, true, &allowed) {
            allowed.spares_lua = !target.node.lane_would_pass();
        }
        let protects = allowed.lua && writes;
        let may_be_native = writes && self.id.is_none() && !self.no_native && !target.asking;
        self.was_native = false;
        match (&self.group, self.id) {
            (Err((why, _)), Some(_)) => {
                let text = format!("it has an idempotency key, and can't be protected: {why}");
                Err(refuse(Reason::refused(text)).into())
            }
            _ if self.only_checks || self.rehearsal == Rehearsal::Lost => {
                self.rehearse(call, target).await
            }
            (group, _)
                if may_be_native
                    && plan::is_native(self.commands, protects && group.is_ok(), &allowed) =>
            {
                self.was_native = true;
                self.run_natively(call, target).await
            }
            (Ok(group), id) if id.is_some() || protects => {
                let unchecked = self.unchecked || server.transactions.needs_rehearsal();
                if unchecked && group.mode == Mode::Atomic && !target.asking {
                    self.rehearse(call, target).await
                } else {
                    self.run_in_batch(call, target, slot, group.clone()).await
                }
            }
            _ => self.run_bare(call, target).await,
        }
    }

    fn keys(&self) -> Vec<&[u8]> {
        self.keys.iter().map(Vec::as_slice).collect()
    }

    fn fall_back(&mut self, _: &Call<'_>, refusal: Refusal) {
        if self.was_native {
            self.no_native = true
        } else {
            self.group = Err((refusal.error, FallbackReason::Refused))
        }
    }

    fn rest_on(&mut self, successor: &Arc<str>) {
        self.successor.get_or_insert_with(|| successor.clone());
    }
}

/// Whether the attempt ended before it had a connection to be written to.
fn was_never_sent(fate: &Fate<Reason>) -> bool {
    let Fate::NotRun(reason, price) = fate else { return false };
    *price == Price::Backoff
        || matches!(reason.cause, Cause::BreakerOpen | Cause::QueueFull | Cause::PoolTimeout)
}

/// In a slot that is migrating, Lua can't touch a key again once it is deleted. Such a group also
/// checks a key that never exists, which refuses it there before it starts.
fn may_delete_early(commands: &[Command<'_>]) -> bool {
    let may_delete = |command: &Command<'_>| {
        let moves = matches!(command.spec().name, "lmove" | "rpoplpush")
            || command.spec().name.ends_with("store");
        command.is_write() && (moves || !command.spec().has(Flags::GROWS))
    };
    commands.split_last().is_some_and(|(_, earlier)| earlier.iter().any(may_delete))
}
