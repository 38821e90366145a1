//! Commands that run in order, in as few attempts as their kinds allow. What ran is never resent.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use redonce_core::{
    command::{Command, Flags},
    judge::{self, Ruling},
    ledger::{Refusal, Reply},
    plan::{self, FallbackReason, Way},
    resp::{self, ErrorClass, Frames},
    unanswered::{Fate, Price, Symptom},
};

use super::{
    Call, CommandResult,
    attempt::{self, Request},
    own_request, prepare, replicate,
    work::{self, Counted, Destination, Need, Target, Work, heed},
};
use crate::{
    error::{CallError, Cause, Reason, Unanswered},
    route::Router,
};

/// The most commands that one plan looks at, so that many short steps don't each scan them all.
const HORIZON: u16 = 16_384;

struct Sequence<'s, 'c> {
    /// Those from `next` on are open, in their order.
    commands: Cow<'s, [Command<'c>]>,
    next: usize,
    /// How many of them the last attempt took and left unanswered.
    sent: usize,
    answers: &'s mut [Option<CommandResult>],
    /// The one node that it is for, whatever its keys.
    only: Option<Destination<'s>>,
    /// Whether its commands are fit to be routed by slot, as when that was so before it began.
    by_slot: bool,
    /// Whether Lua has refused the next command.
    no_lua: bool,
    /// Whether the native guard has refused any, or is not wanted.
    no_native: bool,
    /// Whether the last attempt was a native one.
    was_native: bool,
    /// Whether it ends where Lua won't have a write.
    lua_only: bool,
    /// How many commands the next attempt may take.
    horizon: u16,
    marks: Option<Box<Marks>>,
}

/// What only a sequence with a troubled past needs, for each of its `commands`.
struct Marks {
    /// Its place among the answers, which is its own until later commands are answered before it.
    places: Vec<usize>,
    /// See [`Work::rest_on`].
    successors: Vec<Option<Arc<str>>>,
    /// Whether it is the read that is left of a write.
    half_done: Vec<bool>,
}

impl<'s, 'c> Sequence<'s, 'c> {
    fn new(
        call: &Call<'_>,
        commands: &'s [Command<'c>],
        answers: &'s mut [Option<CommandResult>],
    ) -> Self {
        debug_assert_eq!(commands.len(), answers.len());
        let (commands, by_slot) = (Cow::Borrowed(commands), call.pool.router.is_cluster());
        Self {
            commands,
            next: 0,
            sent: 0,
            answers,
            only: None,
            by_slot,
            no_lua: false,
            no_native: false,
            was_native: false,
            lua_only: false,
            horizon: HORIZON,
            marks: None,
        }
    }

    /// Gives the open commands the error that ended the call, each with what is true of it.
    fn fail(&mut self, error: &CallError) {
        for at in self.next..self.commands.len() {
            // Until a successor has taken a write, nothing shows that it still owns the keys.
            let in_doubt = (error.unknown && at < self.next + self.sent)
                || self.successor(at).is_some()
                || self.marks.as_ref().is_some_and(|it| it.half_done[at]);
            let has_effect = self.commands[at].is_write()
                || self.commands[at].spec().has(Flags::WAITS)
                    && error.last.cause == Cause::WritesLost;
            let unknown = in_doubt && has_effect;
            let is_about_writes =
                error.last.servers_error().map(ErrorClass::of) == Some(ErrorClass::ReadOnly);
            let passes_on =
                error.passes_on && (work::needs_primary(&self.commands[at]) || !is_about_writes);
            self.answer(at, Err(Box::new(CallError { unknown, passes_on, ..error.clone() })));
        }
    }

    #[inline(always)]
    fn answer(&mut self, at: usize, answer: CommandResult) {
        let place = self.marks.as_ref().map_or(at, |marks| marks.places[at]);
        debug_assert!(self.answers[place].is_none(), "what ran is never sent again");
        self.answers[place] = Some(answer);
    }

    fn successor(&self, at: usize) -> Option<&Arc<str>> {
        self.marks.as_ref()?.successors[at].as_ref()
    }

    fn marks(&mut self) -> &mut Marks {
        let count = self.commands.len();
        let new = || {
            Box::new(Marks {
                places: (0..count).collect(),
                successors: vec![None; count],
                half_done: vec![false; count],
            })
        };
        self.marks.get_or_insert_with(new)
    }

    /// How many of the open commands the next attempt takes, and how.
    #[inline(always)]
    fn plan(&mut self, call: &Call<'_>, target: &Target<'_>) -> Result<(usize, Way), Unanswered> {
        let (open, node) = (&self.commands[self.next..], &**target.node);
        let most =
            if self.no_lua || target.asking { 1 } else { open.len().min(self.horizon.into()) };
        let mut allowed = call.allowed(&node.server);
        allowed.lua &= !self.no_lua;
        // The ledger would have to be on both nodes of a slot that is migrating.
        allowed.native &= !self.no_native && !target.asking;
        let (mut count, mut way) = plan::next(&open[..most], &allowed);
        if matches!(way, Way::Native) && node.lane_would_pass() {
            allowed.spares_lua = false;
            (count, way) = plan::next(&open[..most], &allowed);
        }
        if count > 1 && node.server.routed && self.only.is_none() {
            // They were put together by an earlier map.
            let router = &call.pool.router;
            let is_here = |command: &&Command<'_>| {
                let slot = router.slot_of(std::slice::from_ref(*command)).unwrap_or(None);
                router.primary_now(slot).is_some_and(|owner| Arc::ptr_eq(&owner, &target.node))
            };
            let here = 1 + open[1..count].iter().take_while(is_here).count();
            if here < count {
                (count, way) = plan::next(&open[..here], &allowed);
            }
        }
        self.was_native = matches!(way, Way::Native);
        self.no_lua &= self.was_native;
        if matches!(way, Way::Bare) {
            self.sent = 0;
            if self.lua_only {
                let reason = Reason { cause: Cause::Refused, detail: call.last_refusal() };
                return Err(Fate::NotRun(reason, Price::Never).into());
            }
            call.go_bare(&node.server, &open[..count], FallbackReason::Refused)?;
        }
        Ok((count, way))
    }

    /// Takes how the last attempt has ended.
    async fn take(
        &mut self,
        call: &mut Call<'_>,
        target: &Target<'_>,
        way: &Way,
        ending: Result<Bytes, Unanswered>,
    ) -> Result<Counted, Unanswered> {
        match ending {
            Ok(replies) => self.rule(call, target, way, replies).await,
            Err(unanswered) => match unanswered.fate {
                Fate::Aborted(replies) => self.rule_aborted(call, target, replies).await,
                _ => Err(unanswered),
            },
        }
    }

    /// Takes the answers out of the replies to the last attempt.
    fn rule<'f>(
        &'f mut self,
        call: &'f mut Call<'_>,
        target: &'f Target<'_>,
        way: &'f Way,
        replies: Bytes,
    ) -> BoxFuture<'f, Result<Counted, Unanswered>> {
        Box::pin(async move {
            let (sent, server) = (std::mem::take(&mut self.sent), &target.node.server);
            let (commands, resp3) =
                (&self.commands[self.next..][..sent], server.env.connector.resp3);
            let (rulings, fate) = match way {
                Way::Ungrouped | Way::Group(_) => {
                    let list = matches!(way, Way::Group(_)).then(|| resp::elements(&replies));
                    let replies = list.flatten().unwrap_or(Frames(replies));
                    let (mut rulings, refusal) = judge::batch(commands, replies, resp3);
                    if rulings.contains(&Ruling::Lost) {
                        judge::read_again(commands, &mut rulings);
                        self.read_without_prolonging(&rulings);
                    }
                    (rulings, refusal.map(Fate::Refused))
                }
                Way::Native => (judge::native(replies), None),
                _ if !Frames(replies.clone()).any(|reply| reply.starts_with(b"-")) => {
                    (Frames(replies).map(Ruling::Answered).collect(), None)
                }
                _ => {
                    let mut read = Vec::with_capacity(sent);
                    for (command, reply) in commands.iter().zip(Frames(replies)) {
                        let error = believed_error(call, command, &reply, target).await;
                        read.push((reply, error));
                    }
                    let (rulings, error) = judge::bare(commands, read, server.routed);
                    (rulings, error.map(Fate::Deferred))
                }
            };
            if let Way::Group(group) = way {
                let ran = group.inline.iter().filter(|(at, _)| *at < rulings.len());
                for (_, script) in ran {
                    call.pool.scripts.ran_inline(script);
                }
            }

            if matches!(way, Way::Read) && rulings.len() < sent && fate.is_none() {
                self.commands.to_mut().truncate(self.next + rulings.len());
            }
            let commands = &self.commands[self.next..];
            // What a redirect leaves open is sent again, so the next attempts start small. Otherwise
            // a long pipeline on a migrating slot would take time that grows with its square.
            self.horizon = match &fate {
                Some(Fate::Deferred(error)) if ErrorClass::of(error) == ErrorClass::Ask => 1,
                _ => HORIZON.min(2 * self.horizon),
            };
            // In their order, since one may teach what the next asks about.
            let mut overheard = Vec::new();
            for (command, ruling) in commands.iter().zip(&rulings) {
                if let Ruling::Answered(reply) = ruling
                    && command.spec().has(Flags::OVERHEARD)
                {
                    overheard.push(prepare::overhear(call, command, reply.clone()).await);
                }
            }

            // From the last to the first, so that those which stay open close up in their order.
            let (first, mut next) = (self.next, self.next + rulings.len());
            for (at, ruling) in (first..next).zip(rulings).rev() {
                match ruling {
                    Ruling::Answered(reply) if self.commands[at].spec().has(Flags::OVERHEARD) => {
                        self.answer(at, overheard.pop().unwrap_or(Ok(reply)))
                    }
                    Ruling::Answered(reply) => self.answer(at, Ok(reply)),
                    Ruling::Lost => {
                        let symptom = match way {
                            Way::Native if self.commands[at].is_write() => Symptom::ReplyUnrecorded,
                            _ => Symptom::ReplyNotKept,
                        };
                        let mut error = call.end(symptom.into(), true, server);
                        error.unknown = self.commands[at].is_write();
                        self.answer(at, Err(error));
                    }
                    Ruling::Open => {
                        next -= 1;
                        self.swap(at, next);
                    }
                }
            }
            (self.next, self.no_lua) = (next, self.no_lua && next == first);
            if next > first {
                call.progressed();
            }
            fate.map_or(Ok(Counted::Yes), |fate| Err(fate.into()))
        })
    }

    /// Takes the `replies` with which a transaction would not queue the last attempt. The errors that
    /// they start with are what those commands get bare. Any others go in a shorter attempt.
    fn rule_aborted<'f>(
        &'f mut self,
        call: &'f mut Call<'_>,
        target: &'f Target<'_>,
        replies: Bytes,
    ) -> BoxFuture<'f, Result<Counted, Unanswered>> {
        let is_error = |reply: &Bytes| resp::error_text(reply).is_some();
        let errors: Vec<_> = Frames(replies.clone()).take_while(is_error).collect();
        self.sent = errors.len();
        if errors.is_empty() {
            self.horizon = Frames(replies).take_while(|it| !is_error(it)).count() as u16;
            return Box::pin(std::future::ready(Ok(Counted::No)));
        }
        self.rule(call, target, &Way::Bare, errors.concat().into())
    }

    /// A `GETEX` that is open by these `rulings` has set its TTL, so only its read is left.
    fn read_without_prolonging(&mut self, rulings: &[Ruling]) {
        for (at, ruling) in (self.next..).zip(rulings) {
            if *ruling == Ruling::Open && self.commands[at].is_write() {
                self.commands.to_mut()[at] = Command::new(self.commands[at].args()[..2].to_vec());
                self.marks().half_done[at] = true;
            }
        }
    }

    fn swap(&mut self, a: usize, b: usize) {
        if a != b {
            self.commands.to_mut().swap(a, b);
            self.marks().places.swap(a, b);
            self.marks().successors.swap(a, b);
            self.marks().half_done.swap(a, b);
        }
    }
}

impl Work for Sequence<'_, '_> {
    #[inline(always)]
    fn destination(&self, router: &Router) -> Option<Destination<'_>> {
        let command = self.commands.get(self.next)?;
        if self.only.is_some() {
            return self.only;
        } else if !router.is_cluster() {
            return Some(Destination::Slot(None));
        }
        // Commands that need splitting are left whole, unless some have run.
        let slot = router.slot_of(std::slice::from_ref(command));
        let splits = slot.is_err() || !self.by_slot;
        (!splits || self.next > 0).then(|| Destination::Slot(slot.unwrap_or(None)))
    }

    fn need(&self) -> Option<Need> {
        Need::of(&self.commands[self.next..])
    }

    fn may_go_bare(&self) -> bool {
        !self.lua_only
    }

    async fn attempt(
        &mut self,
        call: &mut Call<'_>,
        target: &Target<'_>,
    ) -> Result<Counted, Unanswered> {
        let (count, way) = self.plan(call, target)?;
        if let Some(marks) = &self.marks {
            self.sent = 0;
            let successors = &marks.successors[self.next..][..count];
            successors.iter().try_for_each(|successor| heed(successor.as_ref(), target))?;
        }
        self.sent = count;
        let request = Request::new(&self.commands[self.next..][..count], &way, target);
        // Only while the answers are in their order, so that those given are the first.
        let request = Request { divisible: call.divisible && self.marks.is_none(), ..request };
        let ending = match way {
            Way::Wait => call.wait(target, &request.commands[0]).await,
            _ if attempt::may_use_replica(call, &request) => {
                attempt::read_from_replica(call, &target.node, request).await
            }
            _ if replicate::is_wanted(call, &request) => {
                replicate::send(call, &target.node, request).await
            }
            _ => attempt::send(call, &target.node, &request).await,
        };
        match ending {
            Ok(reply) if is_answer(&request, &reply) => {
                self.answer(self.next, Ok(reply));
                (self.next, self.sent, self.horizon) = (self.next + 1, 0, self.horizon.max(2));
                self.no_lua = false;
                call.progressed();
                Ok(Counted::Yes)
            }
            ending => self.take(call, target, &way, ending).await,
        }
    }

    fn keys(&self) -> Vec<&[u8]> {
        self.commands[self.next].keys().collect()
    }

    fn fall_back(&mut self, call: &Call<'_>, refusal: Refusal) {
        if self.was_native {
            return self.no_native = true;
        }
        let command = &self.commands[self.next];
        if command.spec().has(Flags::UNLISTED) && refusal.is_about_the_command() {
            call.pool.catalog.learn(command, command.spec().without_lua());
        }
        self.no_lua = true;
    }

    fn rest_on(&mut self, successor: &Arc<str>) {
        let sent = self.next..self.next + self.sent;
        for mark in &mut self.marks().successors[sent] {
            mark.get_or_insert_with(|| successor.clone());
        }
    }
}

/// Whether `request` is one command, and `reply` is its answer as it stands.
#[inline(always)]
pub(super) fn is_answer(request: &Request<'_>, reply: &[u8]) -> bool {
    let [command] = request.commands else { return false };
    match request.way {
        Way::Ungrouped => Reply::is_exact(command.spec(), reply),
        Way::Group(_) => false,
        _ => !reply.starts_with(b"-") && !command.spec().has(Flags::OVERHEARD),
    }
}

/// Runs the commands of `first`, an attempt that was made outside the loop and has had this `ending`.
pub(super) async fn resume(
    call: &mut Call<'_>,
    target: &Target<'_>,
    first: &Request<'_>,
    ending: Result<Bytes, Unanswered>,
    answers: &mut [Option<CommandResult>],
) {
    let mut sequence = Sequence {
        sent: first.commands.len(),
        was_native: matches!(first.way, Way::Native),
        ..Sequence::new(call, first.commands, answers)
    };
    call.count_attempt();
    let result = sequence.take(call, target, first.way, ending).await;
    if let Err(error) = call.run_after(&mut sequence, target, result).await {
        sequence.fail(&error);
    }
}

/// Runs `commands` on `only`, or else wherever their keys are.
pub(super) async fn run(
    call: &mut Call<'_>,
    commands: &[Command<'_>],
    answers: &mut [Option<CommandResult>],
    only: Option<Destination<'_>>,
) {
    let mut sequence = Sequence { only, ..Sequence::new(call, commands, answers) };
    if let Err(error) = call.run(&mut sequence).await {
        sequence.fail(&error);
    }
}

/// Runs one command at `destination`, whatever its keys.
pub(super) async fn run_at(
    call: &mut Call<'_>,
    destination: Destination<'_>,
    command: &Command<'_>,
) -> CommandResult {
    let mut answer = [None];
    run(call, std::slice::from_ref(command), &mut answer, Some(destination)).await;
    answer[0].take().unwrap_or_else(|| Err(call.fail(Cause::Unavailable)))
}

/// Runs one write behind the Lua guard, or fails as [`Cause::Refused`].
pub(super) async fn in_lua(call: &mut Call<'_>, command: &Command<'_>) -> CommandResult {
    let mut answer = [None];
    all_in_lua(call, std::slice::from_ref(command), &mut answer).await;
    answer[0].take().unwrap_or_else(|| Err(call.fail(Cause::Refused)))
}

/// The same for commands whose keys are in one slot.
pub(super) async fn all_in_lua(
    call: &mut Call<'_>,
    commands: &[Command<'_>],
    answers: &mut [Option<CommandResult>],
) {
    // They need no splitting, so it goes on by slot if its server turns out to be part of a cluster.
    let mut sequence = Sequence {
        by_slot: true,
        no_native: true,
        lua_only: true,
        ..Sequence::new(call, commands, answers)
    };
    if let Err(error) = call.run(&mut sequence).await {
        sequence.fail(&error);
    }
}

/// The "not here" or "not now" in a bare command's reply. A script can return any error, even
/// after it has written, so its words count only if a read of its keys gets such an error too.
async fn believed_error(
    call: &mut Call<'_>,
    command: &Command<'_>,
    reply: &Bytes,
    target: &Target<'_>,
) -> Option<String> {
    let error = judge::passing_error(reply, target.node.server.routed)?;
    let class = ErrorClass::of(&error);
    if call.accepts_replica() && class.is_demotion() {
        return None;
    } else if !command.runs_users_code() {
        return Some(error);
    }
    let about_slots = class.is_redirect() || class == ErrorClass::TryAgain;
    let check = if about_slots && target.node.server.routed {
        own_request::locate(call, target, &command.keys().collect::<Vec<_>>()).await
    } else if command.is_write() {
        return None;
    } else {
        attempt::probe(call, &target.node).await
    };
    let is_confirmed = matches!(check.err()?.fate, Fate::Deferred(_)) || !command.is_write();
    is_confirmed.then_some(error)
}
