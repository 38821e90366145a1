//! Runs commands in order, in as few attempts as their kinds allow. What ran is never resent.

use std::{collections::HashSet, sync::Arc};

use bytes::Bytes;
use redonce_core::{
    command::{Class, Command},
    ledger::Reply,
    resp::{self, Frames},
};

use super::{
    Answer, Call,
    attempt::{Request, Way},
    is_write,
    plan::bare_way,
    recover::{Next, Target, passing_error},
};
use crate::{Cause, Writes, error::Failure, link::Miss, pool::Node, route::is_redirect};

/// A first attempt with all the commands, which was made before the sequence began.
pub(super) type Tried = (Arc<Node>, Way, Result<Bytes, Miss>);

/// The commands that have no reply yet, in order.
struct Work<'c> {
    commands: Vec<Command<'c>>,
    /// For each, its place among the answers.
    places: Vec<usize>,
    /// Where they start in the two lists.
    next: usize,
    answers: Vec<Option<Answer>>,
}

impl<'c> Work<'c> {
    fn left(&self) -> &[Command<'c>] {
        &self.commands[self.next..]
    }

    /// Takes the answers to the first commands left. Those without one stay, in order.
    fn record(&mut self, answers: Vec<Option<Answer>>) {
        let mut next = self.next + answers.len();
        for (at, answer) in (self.next..next).zip(answers).rev() {
            if answer.is_some() {
                self.answers[self.places[at]] = answer;
            } else {
                next -= 1;
                self.commands.swap(at, next);
                self.places.swap(at, next);
            }
        }
        self.next = next;
    }

    /// Ends the work. Only the writes among the first `sent` commands can be in doubt.
    fn fail(&mut self, failure: &Failure, sent: usize) {
        let verdict = |(at, command)| {
            let unknown = failure.unknown && at < sent && is_write(command);
            Some(Err(Box::new(Failure { unknown, ..failure.clone() })))
        };
        self.record(self.left().iter().enumerate().map(verdict).collect());
    }
}

impl Call<'_> {
    /// Runs `commands` on `fixed`, or else wherever their keys are. It returns `None`, with
    /// nothing sent, when the server has just turned out to be part of a cluster.
    pub(super) async fn sequence(
        &mut self,
        commands: &[Command<'_>],
        fixed: Option<&Arc<Node>>,
        mut tried: Option<Box<Tried>>,
    ) -> Option<Vec<Answer>> {
        if fixed.is_none() && self.needs_source(commands) {
            return Some(vec![self.no_script().await]);
        }
        let answers = commands.iter().map(|_| None).collect();
        let mut work = Work {
            commands: commands.into(),
            places: (0..commands.len()).collect(),
            next: 0,
            answers,
        };
        let (mut go_bare, mut sent) = (false, 0);
        while !work.left().is_empty() {
            let (target, way, result) = match tried.take() {
                Some(tried) => {
                    sent = commands.len();
                    (Target { node: tried.0, asking: false }, tried.1, tried.2)
                }
                None => match self.step(work.left(), fixed, std::mem::take(&mut go_bare)).await {
                    Ok((target, way, count, result)) => {
                        sent = count;
                        (target, way, result)
                    }
                    Err(failure) => {
                        work.fail(&failure, sent);
                        break;
                    }
                },
            };
            let miss = match result {
                Err(miss) => miss,
                Ok(frames) => {
                    let (before, taken) = (work.next, &work.left()[..sent]);
                    let (answers, miss) = match way {
                        Way::Lone | Way::Group(..) => self.read_batch(taken, &way, frames, &target),
                        _ => self.read_bare(taken, frames, &target).await,
                    };
                    work.record(answers);
                    if work.next > before {
                        self.progressed();
                    }
                    sent = 0;
                    let Some(miss) = miss else { continue };
                    miss
                }
            };
            let keys: Vec<_> = work.left()[0].keys().collect();
            match self.recover(miss, &target, &keys).await {
                Err(failure) => work.fail(&failure, sent),
                Ok(Next::Bare(_)) => go_bare = true,
                Ok(Next::Again)
                    if work.next == 0
                        && self.pool.router.is_cluster()
                        && !target.node.site.place.is_routed() =>
                {
                    return None;
                }
                Ok(Next::Again) => {}
            }
        }
        Some(work.answers.into_iter().flatten().collect())
    }

    /// Sends as many of `commands` as go together, and says how many that were.
    async fn step(
        &mut self,
        commands: &[Command<'_>],
        fixed: Option<&Arc<Node>>,
        go_bare: bool,
    ) -> Result<(Target, Way, usize, Result<Bytes, Miss>), Box<Failure>> {
        let router = &self.pool.router;
        let slot_of = |command| router.slot_of(std::slice::from_ref(command)).unwrap_or(None);
        let target = match fixed {
            Some(node) => Target { node: node.clone(), asking: false },
            None => self.target(slot_of(&commands[0])).await?,
        };
        let goes_along = |command| {
            fixed.is_some()
                || router
                    .primary_now(slot_of(command))
                    .is_some_and(|node| Arc::ptr_eq(&node, &target.node))
        };
        let most = if go_bare || target.asking {
            1
        } else {
            1 + commands[1..].iter().take_while(|&command| goes_along(command)).count()
        };
        let (count, way) = if go_bare {
            (1, bare_way(&commands[..1]))
        } else {
            self.plan(&target.node, &commands[..most])
        };
        let commands = &commands[..count];
        if matches!(way, Way::Bare) && (go_bare || !self.protects(&target.node)) {
            self.count_unprotected(commands);
        }
        let request = Request { asking: target.asking, ..Request::new(commands, &way) };
        let result = self.send(&target.node, request).await;
        Ok((target, way, count, result))
    }

    /// Counts the writes that go bare though they were to be protected.
    pub(super) fn count_unprotected(&self, commands: &[Command<'_>]) {
        if self.pool.env.settings.writes == Writes::ExactlyOnce {
            let protectable = |command: &&Command<'_>| {
                matches!(command.class(), Class::Write | Class::Script) && command.arity_holds()
            };
            self.pool
                .env
                .observer
                .unprotected
                .add(commands.iter().filter(protectable).count() as u64);
        }
    }

    /// A batch's answers stop at the first command that Lua refused.
    fn read_batch(
        &self,
        commands: &[Command<'_>],
        way: &Way,
        frame: Bytes,
        target: &Target,
    ) -> (Vec<Option<Answer>>, Option<Miss>) {
        // A group whose replies were too large to keep has one note in place of its list.
        let frames = match way {
            Way::Group(..) => resp::elements(&frame).unwrap_or(Frames(Bytes::new())),
            _ => Frames(frame),
        };
        let mut answers = Vec::with_capacity(commands.len());
        for (command, frame) in commands.iter().zip(frames) {
            answers.push(Some(
                match Reply::restore(command, frame, self.pool.env.connector.resp3) {
                    Reply::Exact(reply) => Ok(reply),
                    Reply::Lost => Err(self.lost(target)),
                    Reply::Refused(reason) => return (answers, Some(Miss::refused(reason))),
                },
            ));
        }
        answers.resize_with(commands.len(), || Some(Err(self.lost(target))));
        (answers, None)
    }

    pub(super) fn lost(&self, target: &Target) -> Box<Failure> {
        self.end(Cause::ReceiptLost.into(), true, &target.node.site)
    }

    /// A command that was told "not here" or "not now" stays to be done, unless a later one that
    /// it must precede has run. Then that error is its answer.
    async fn read_bare(
        &self,
        commands: &[Command<'_>],
        frames: Bytes,
        target: &Target,
    ) -> (Vec<Option<Answer>>, Option<Miss>) {
        let mut answers: Vec<_> = Frames(frames).map(|frame| Some(Ok(frame))).collect();
        let errors =
            answers.iter().flatten().flatten().map(|frame| passing_error(frame, &target.node));
        let mut errors: Vec<_> = errors.collect();
        let mut first_error = None;
        if errors.iter().any(Option::is_some) {
            let by_key = target.node.site.place.is_routed();
            let (mut written, mut wrote) = (HashSet::new(), false);
            for (at, command) in commands.iter().enumerate().rev() {
                let overtaken =
                    if by_key { command.keys().any(|key| written.contains(key)) } else { wrote };
                match errors[at].take() {
                    Some(error)
                        if !overtaken && self.is_from_server(command, &error, target).await =>
                    {
                        (answers[at], first_error) = (None, Some(error));
                    }
                    _ if is_write(command) => {
                        wrote = true;
                        written.extend(command.keys());
                    }
                    _ => {}
                }
            }
            // A read behind a command that is still to be done must be done after it.
            let mut waiting = HashSet::new();
            for (command, answer) in commands.iter().zip(&mut answers) {
                let behind = if by_key {
                    command.keys().any(|key| waiting.contains(key))
                } else {
                    !waiting.is_empty()
                };
                answer.take_if(|_| behind && !is_write(command));
                if answer.is_none() {
                    waiting
                        .extend(command.keys().chain([&b""[..]].into_iter().filter(|_| !by_key)));
                }
            }
        }
        for (command, answer) in commands.iter().zip(&mut answers) {
            if let Some(Ok(reply)) = answer {
                *reply = self.overhear(command, std::mem::take(reply));
            }
        }
        (answers, first_error.map(Miss::Answered))
    }

    /// A script can return any error after it has written, so its words prove nothing. A redirect
    /// is believed if a read of its keys gets one too.
    async fn is_from_server(&self, command: &Command<'_>, error: &str, target: &Target) -> bool {
        if command.spec().class != Class::Script && command.spec().name != "fcall" {
            return true;
        }
        let keys: Vec<_> = command.keys().collect();
        let about_slots = is_redirect(error.as_bytes()) || error.starts_with("TRYAGAIN");
        about_slots
            && target.node.site.place.is_routed()
            && matches!(self.locate(target, &keys).await, Ok(Some(_)))
    }
}
