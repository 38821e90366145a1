//! One attempt: a permit, the breaker's leave, and a connection.

use std::{pin::pin, time::Duration};

use bytes::Bytes;
use futures_util::future::{BoxFuture, Either, select};
use redonce_core::{
    command::{Command, Flags},
    judge,
    ledger::{self, Record},
    plan::{self, Allowed, Fallback, Way},
    resp,
    session::{Kind, Payload, Terms},
    unanswered::{Fate, Price},
};

use super::{Call, Options, run::Target};
use crate::{
    clock,
    config::Writes,
    error::{Cause, Reason, Unanswered},
    link::own_waker,
    node::{Exchange, Node, Permit},
    route,
};

/// A batch's lengths are 32 bits wide, and servers refuse far less.
const MAX_REQUEST: usize = 1 << 31;

/// What one attempt sends.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub(super) commands: &'a [Command<'a>],
    pub(super) way: &'a Way,
    pub(super) asking: bool,
    /// See [`Payload::divisible`].
    pub(super) divisible: bool,
    pub(super) extras: Option<&'a Extras<'a>>,
}

/// What only transactions and idempotent calls need.
#[derive(Default)]
pub(super) struct Extras<'a> {
    /// Puts `MULTI` before bare commands, and these after them.
    pub(super) closed_by: &'a [&'a [u8]],
    pub(super) record: Option<&'a Record>,
    pub(super) local_keys: &'a [&'a [u8]],
}

impl<'a> Request<'a> {
    pub(super) fn new(commands: &'a [Command<'a>], way: &'a Way, target: &Target<'_>) -> Self {
        Self { commands, way, asking: target.asking, divisible: false, extras: None }
    }

    #[inline(always)]
    fn encode(&self, payload: &mut Payload, node: &Node) {
        let out = &mut payload.bytes;
        payload.replies = match (self.way, self.commands) {
            (Way::Ungrouped, [command]) => {
                ledger::write_ungrouped(out, command);
                1
            }
            (Way::Group(group), commands) => {
                let plan::Group { program, inline, mode } = &**group;
                let connector = &node.site.env.connector;
                let group = ledger::Group {
                    commands,
                    inline,
                    mode: *mode,
                    record: self.extras.and_then(|extras| extras.record),
                    local_keys: self.extras.map_or(&[], |extras| extras.local_keys),
                    clustered: node.site.routed,
                    resp3: connector.resp3,
                    db: connector.db,
                };
                group.write(out);
                payload.program = Some(program.clone());
                1
            }
            (_, commands) => {
                payload.scripted = commands.iter().any(Command::runs_users_code);
                payload.divisible = self.divisible;
                let closers = self.extras.map_or(&[][..], |extras| extras.closed_by);
                closers.first().inspect(|_| resp::write_command(out, &[b"MULTI"]));
                commands.iter().for_each(|command| resp::write_command(out, command.args()));
                closers.iter().for_each(|closer| resp::write_command(out, &[closer]));
                commands.len() + closers.len() + closers.len().min(1)
            }
        };
    }
}

fn not_sent(reason: impl Into<Reason>) -> Unanswered {
    Fate::NotRun(reason.into(), Price::Never).into()
}

impl<'a> Call<'a> {
    /// What the planner may count on at `node`.
    pub(super) fn allowed(&self, node: &Node) -> Allowed<'a> {
        let env = &self.pool.env;
        Allowed {
            ledger: env.settings.writes == Writes::ExactlyOnce && node.site.no_ledger().is_none(),
            resp3: env.connector.resp3,
            clustered: node.site.routed,
            scripts: &*self.pool.scripts,
        }
    }

    /// Counts the writes among `commands` that go bare though they were to be protected.
    pub(super) fn count_fallbacks(&self, node: &Node, commands: &[Command<'_>], why: Fallback) {
        let (env, allowed) = (&self.pool.env, self.allowed(node));
        let counts = |command: &&Command<'_>| {
            env.settings.writes == Writes::ExactlyOnce && plan::is_meant_to_be_protected(command)
        };
        for command in commands.iter().filter(counts) {
            let why = node.site.no_ledger().or(plan::fit(command, &allowed).err()).unwrap_or(why);
            env.observer.fell_back(why, command.spec().name);
        }
    }

    /// An attempt on the node's shared connection.
    pub(super) async fn send(
        &mut self,
        node: &Node,
        it: &Request<'_>,
    ) -> Result<Bytes, Unanswered> {
        let permits = match it.commands.iter().map(Command::size).sum() {
            size if size < node.bytes_per_permit => 1,
            MAX_REQUEST.. => return Err(not_sent(Reason::refused("the request is 2 GiB or more"))),
            size => 1 + (size / node.bytes_per_permit) as u32,
        };
        let _permit = match node.gate.try_enter(permits) {
            Some(permit) => permit,
            None => self.wait_for_permit(node, permits).await?,
        };
        if self.latest >= self.deadline {
            return Err(not_sent(Cause::Deadline));
        }
        let mut pass =
            node.site.breaker.admit_at(self.latest).ok_or_else(|| not_sent(Cause::BreakerOpen))?;

        let waker = own_waker().await;
        let attempt = node.link.submit(self.terms(node, it), waker, |out| it.encode(out, node))?;
        let (ending, now) = attempt.await;
        self.latest = now;
        // Failures are reported by the link, once for each connection.
        if ending.as_ref().err().is_none_or(|it| matches!(it.fate, Fate::Refused(_))) {
            pass.succeed();
        }
        ending
    }

    #[inline(always)]
    fn terms(&self, node: &Node, request: &Request<'_>) -> Terms {
        let kind = match request.way {
            Way::Read => Kind::Read,
            Way::Bare | Way::Wait => Kind::Bare,
            Way::Ungrouped | Way::Group(_) => Kind::Protected,
        };
        let empties =
            |it: &Command<'_>| matches!(it.spec().name, "flushall" | "flushdb" | "swapdb");
        Terms {
            kind,
            asking: request.asking,
            routed: node.site.routed,
            flushes: kind == Kind::Bare && request.commands.iter().any(empties),
            weight: request.commands.len().try_into().unwrap_or(u32::MAX),
            retries: self.retries_left(),
            timeout: self.options.timeout,
            deadline: self.deadline,
        }
    }

    fn wait_for_permit<'f, 'n: 'f>(
        &'f mut self,
        node: &'n Node,
        permits: u32,
    ) -> BoxFuture<'f, Result<Permit<'n>, Unanswered>> {
        Box::pin(async move {
            // The pass is not kept, since a probe must not spend its place in a queue.
            drop(node.site.breaker.admit().ok_or_else(|| not_sent(Cause::BreakerOpen))?);
            let permit = node.gate.enter(permits, &node.site, self.deadline).await;
            self.latest = clock::now();
            permit.map_err(not_sent)
        })
    }

    /// Only a call's first attempt, so that a pipeline sees its own writes. A cursor is valid on
    /// one server only, and a command with no key is about the server itself.
    pub(super) fn may_use_replica(&self, request: &Request<'_>) -> bool {
        let suits = |command: &Command<'_>| {
            let spec = command.spec();
            command.keys().next().is_some()
                && !spec.name.ends_with("scan")
                && !spec.has(Flags::NO_LUA)
        };
        self.options.replicas
            && self.attempts == 1
            && matches!(request.way, Way::Read)
            && request.commands.iter().all(suits)
    }

    /// Asks a replica, and the primary too if that fails or is slow.
    pub(super) fn read_from_replica<'f>(
        &'f mut self,
        primary: &'f Node,
        request: Request<'f>,
    ) -> BoxFuture<'f, Result<Bytes, Unanswered>> {
        Box::pin(async move {
            let (pool, mut twin) = (self.pool, self.fork());
            let slot = pool.router.slot_of(&request.commands[..1]).unwrap_or(None);
            let Some(replica) = pool.router.replica(slot) else {
                return self.send(primary, &request).await;
            };
            // The primary is a better use of the time than waiting for a busy replica.
            let hasty = Options { max_retries: 0, ..self.options.clone() };
            let mut part = Call { options: &hasty, ..self.fork() };
            let mut from_replica = pin!(async {
                let frames = part.send(&replica, &request).await.ok()?;
                let unserved = |frame: Bytes| judge::passing_error(&frame, true).is_some();
                (!resp::Frames(frames.clone()).any(unserved)).then_some(frames)
            });
            let patience = pool.env.settings.hedge_after.unwrap_or(Duration::MAX);
            let answer =
                match clock::until(clock::after(clock::now(), patience), &mut from_replica).await {
                    Some(answer) => answer,
                    None if !pool.pay_for_retry() => from_replica.await,
                    None => {
                        pool.env.observer.retries.add(1);
                        let result =
                            match select(from_replica, pin!(twin.send(primary, &request))).await {
                                Either::Left((Some(frames), _))
                                | Either::Right((Ok(frames), _)) => Ok(frames),
                                Either::Left((None, primary)) => primary.await,
                                Either::Right((Err(unanswered), replica)) => {
                                    replica.await.ok_or(unanswered)
                                }
                            };
                        self.latest = clock::now();
                        return result;
                    }
                };
            self.latest = clock::now();
            match answer {
                Some(frames) => Ok(frames),
                None => self.send(primary, &request).await,
            }
        })
    }

    /// An attempt at a blocking command, on a dedicated connection that closes if the call is dropped.
    pub(super) fn wait<'f>(
        &'f mut self,
        target: &'f Target<'f>,
        command: &'f Command<'f>,
    ) -> BoxFuture<'f, Result<Bytes, Unanswered>> {
        Box::pin(async move {
            let (node, marks) = (&target.node, command.spec().has(Flags::WAITS));
            let blocks = command.blocks_for().unwrap_or_default();
            let mut borrowed = node.borrow(self.deadline).await?;
            let mut request = Vec::new();
            if marks {
                // `WAIT` covers what was written before its own connection's last write, so make one.
                let tag = node.site.place.ledger_tag().unwrap_or_else(|| route::tag(0));
                let key = format!("{}wait:{tag}", self.pool.env.config.key_prefix());
                resp::write_command(&mut request, &[b"SET", key.as_bytes(), b"", b"PX", b"1000"]);
            }
            target.asking.then(|| resp::write_command(&mut request, &[b"ASKING"]));
            resp::write_command(&mut request, command.args());

            let started = clock::now();
            let exchange = Exchange {
                request: &request,
                replies: usize::from(marks) + usize::from(target.asking) + 1,
                writes: command.is_write(),
                blocks,
                movable: true,
                scripted: false,
                given_up: self.options.given_up.as_ref(),
                timeout: self.options.timeout,
                retries: self.retries_left(),
                deadline: clock::after(self.deadline, blocks),
            };
            let result = borrowed.exchange(&exchange).await;
            // Time spent blocked on purpose is not the deadline's, for each such command anew.
            (self.blocked, self.latest) = (true, clock::now());
            self.deadline = clock::after(self.deadline, blocks.min(self.latest - started));

            let mut replies = result?;
            // Without its write, `WAIT` would count replicas that have nothing of ours.
            match resp::error_text(&replies[0]).filter(|_| marks).map(resp::is_redirect) {
                Some(true) => Err(Fate::Displaced.into()),
                Some(false) => Ok(replies.swap_remove(0)),
                None => Ok(replies.swap_remove(exchange.replies - 1)),
            }
        })
    }
}
