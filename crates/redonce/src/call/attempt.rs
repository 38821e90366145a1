//! One attempt: a permit, the breaker's leave, and a connection.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::{Either, select};
use redonce_core::{
    command::{Command, Flags},
    ledger::{self, Group, Mode, Program, Record},
    resp,
};

use super::Call;
use crate::{
    Cause, Pass, clock,
    error::{Fault, is_transient},
    link::{Attempt, Ending, Job, Kind, Miss, Payload, own_waker},
    pool::{Node, Permit},
    route::{self, is_redirect},
};

/// A batch's lengths are 32 bits wide, and servers refuse far less.
const MAX_REQUEST: usize = 1 << 31;

/// How commands travel.
#[derive(Clone, Debug)]
pub(super) enum Way {
    /// As they are, and again if need be.
    Read,
    /// As they are, at most once.
    Bare,
    /// One command, on a dedicated connection, with this much more time.
    Blocking(Duration),
    /// One plain write, in a batch.
    Lone,
    /// As a group in a batch.
    Group(Arc<Program>, Mode),
}

/// What one attempt sends.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub(super) commands: &'a [Command<'a>],
    pub(super) way: &'a Way,
    pub(super) asking: bool,
    pub(super) extras: Option<&'a Extras<'a>>,
}

/// What only transactions and idempotent calls need.
#[derive(Default)]
pub(super) struct Extras<'a> {
    /// Puts `MULTI` before bare commands, and this after them.
    pub(super) closed_by: Option<&'a [u8]>,
    pub(super) record: Option<&'a Record>,
    pub(super) local_keys: &'a [&'a [u8]],
}

impl<'a> Request<'a> {
    #[inline]
    pub(super) fn new(commands: &'a [Command<'a>], way: &'a Way) -> Self {
        Self { commands, way, asking: false, extras: None }
    }

    /// Appends it, and returns how many replies it gets.
    #[inline]
    fn encode(&self, out: &mut Vec<u8>, node: &Node) -> usize {
        match (self.way, self.commands) {
            (Way::Lone, [command]) => {
                ledger::write_lone(out, command);
                1
            }
            (&Way::Group(_, mode), commands) => {
                let connector = &node.site.env.connector;
                let record = self.extras.and_then(|extras| extras.record);
                let local_keys = self.extras.map_or(&[][..], |extras| extras.local_keys);
                Group {
                    commands,
                    mode,
                    record,
                    local_keys,
                    clustered: node.site.place.is_routed(),
                    resp3: connector.resp3,
                    db: connector.db,
                }
                .write(out);
                1
            }
            (_, commands) => {
                let close = self.extras.and_then(|extras| extras.closed_by);
                close.inspect(|_| resp::write_command(out, &[b"MULTI"]));
                commands.iter().for_each(|command| resp::write_command(out, command.args()));
                close.inspect(|close| resp::write_command(out, &[close]));
                commands.len() + close.map_or(0, |_| 2)
            }
        }
    }
}

/// An attempt that may go ahead, with what it holds meanwhile.
pub(super) struct Admitted<'a> {
    attempt: Attempt<'a>,
    pass: Pass<'a>,
    _permit: Permit<'a>,
}

impl Admitted<'_> {
    /// See [`Attempt::answered_at`].
    #[inline]
    pub(super) fn answered_at(&self) -> Instant {
        self.attempt.answered_at.unwrap_or_else(clock::now)
    }
}

impl Future for Admitted<'_> {
    type Output = Ending;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(Pin::new(&mut self.attempt).poll(cx));
        // Failures are reported by the link, once for each connection.
        if result.as_ref().err().is_none_or(|miss| matches!(**miss, Miss::Refused(_))) {
            self.pass.succeed();
        }
        Poll::Ready(result)
    }
}

/// The permits that `commands` take on `node`, unless they are too large to send at all.
#[inline]
pub(super) fn permits(node: &Node, commands: &[Command<'_>]) -> Option<u32> {
    match commands.iter().map(Command::size).sum() {
        MAX_REQUEST.. => None,
        size if size < node.bytes_per_permit => Some(1),
        size => Some(1 + (size / node.bytes_per_permit) as u32),
    }
}

impl Call<'_> {
    /// An attempt on the node's shared connection.
    pub(super) async fn attempt(&self, node: &Node, request: Request<'_>) -> Result<Bytes, Miss> {
        let too_large =
            || Miss::ended(Fault::refused("the request is 2 GiB or more: split it"), None);
        let permits = permits(node, request.commands).ok_or_else(too_large)?;
        let permit = match node.gate.try_enter(permits) {
            Some(permit) => permit,
            None => {
                // The pass is not kept, since a probe must not spend its place in a queue.
                drop(node.site.breaker.admit().ok_or(Miss::ended(Cause::BreakerOpen, None))?);
                let permit = node.gate.enter(permits, &node.site, self.deadline).await;
                permit.map_err(|cause| Miss::ended(cause, None))?
            }
        };
        let mut admitted = self.admit(node, permit, clock::now())?;
        self.launch(&mut admitted, node, request, own_waker().await)?;
        admitted.await.map_err(|miss| *miss)
    }

    /// Asks the deadline and the breaker.
    #[inline(always)]
    pub(super) fn admit<'n>(
        &self,
        node: &'n Node,
        permit: Permit<'n>,
        now: Instant,
    ) -> Result<Admitted<'n>, Miss> {
        if now >= self.deadline {
            return Err(Miss::ended(Cause::Deadline, None));
        }
        let Some(pass) = node.site.breaker.admit_at(now) else {
            return Err(Miss::ended(Cause::BreakerOpen, None));
        };
        Ok(Admitted { attempt: Attempt::new(&node.link), pass, _permit: permit })
    }

    /// Hands the request to the link.
    #[inline(always)]
    pub(super) fn launch(
        &self,
        admitted: &mut Admitted<'_>,
        node: &Node,
        request: Request<'_>,
        waker: Waker,
    ) -> Result<(), Miss> {
        let kind = match request.way {
            Way::Read => Kind::Read,
            Way::Bare | Way::Blocking(_) => Kind::Bare,
            Way::Lone | Way::Group(..) => Kind::Protected,
        };
        let empties = |command: &Command<'_>| {
            matches!(command.spec().name, "flushall" | "flushdb" | "swapdb")
        };
        let job = Job {
            flushes: matches!(kind, Kind::Bare) && request.commands.iter().any(empties),
            kind,
            weight: request.commands.len().try_into().unwrap_or(u32::MAX),
            asking: request.asking,
            routed: node.site.place.is_routed(),
            timeout: self.options.timeout,
            deadline: self.deadline,
        };
        admitted.attempt.submit(job, waker, |payload: &mut Payload| {
            payload.replies = request.encode(&mut payload.bytes, node);
            if let Way::Group(program, _) = request.way {
                payload.program = Some(program.clone());
            }
        })
    }

    /// An attempt in whichever way the request needs.
    pub(super) async fn send(&mut self, node: &Node, request: Request<'_>) -> Result<Bytes, Miss> {
        self.attempts += 1;
        match *request.way {
            Way::Blocking(time) => self.block(node, request, time).await,
            Way::Read if !request.asking && self.may_use_replica(request.commands) => {
                self.read_from_replica(node, request).await
            }
            _ => self.attempt(node, request).await,
        }
    }

    /// Only a call's first attempt, so that a pipeline sees its own writes. A cursor is valid on
    /// one server only, and a command with no key is about the server itself.
    fn may_use_replica(&self, commands: &[Command<'_>]) -> bool {
        let suits = |command: &Command<'_>| {
            let spec = command.spec();
            command.keys().next().is_some()
                && !spec.name.ends_with("scan")
                && !spec.has(Flags::NO_LUA)
        };
        self.options.replicas && self.attempts == 1 && commands.iter().all(suits)
    }

    /// Asks a replica, and the primary too if that fails or is slow.
    async fn read_from_replica(&self, primary: &Node, request: Request<'_>) -> Result<Bytes, Miss> {
        let (router, env) = (&self.pool.router, &self.pool.env);
        let from_primary = async { self.attempt(primary, request).await };
        let Some(replica) = router.replica(router.slot_of(&request.commands[..1]).unwrap_or(None))
        else {
            return from_primary.await;
        };
        let mut from_replica = pin!(async {
            let frames = self.attempt(&replica, request).await.ok()?;
            let unserved = |frame: Bytes| {
                resp::error_text(&frame).is_some_and(|text| is_transient(text) || is_redirect(text))
            };
            (!resp::Frames(frames.clone()).any(unserved)).then_some(frames)
        });
        let answer = match env.settings.hedge_after {
            None => from_replica.await,
            Some(patience) => match tokio::time::timeout(patience, &mut from_replica).await {
                Ok(answer) => answer,
                Err(_) if !self.pool.pay_for_retry() => from_replica.await,
                Err(_) => {
                    env.observer.retries.add(1);
                    return match select(from_replica, pin!(from_primary)).await {
                        Either::Left((Some(frames), _)) | Either::Right((Ok(frames), _)) => {
                            Ok(frames)
                        }
                        Either::Left((None, primary)) => primary.await,
                        Either::Right((Err(miss), replica)) => replica.await.ok_or(miss),
                    };
                }
            },
        };
        match answer {
            Some(frames) => Ok(frames),
            None => from_primary.await,
        }
    }

    /// An attempt on a dedicated connection, which is closed if the call is dropped.
    async fn block(
        &mut self,
        node: &Node,
        request: Request<'_>,
        time: Duration,
    ) -> Result<Bytes, Miss> {
        let mut borrowed = node.shelf.borrow(self.deadline).await?;
        if !std::mem::replace(&mut self.blocked, true) {
            self.deadline = clock::after(self.deadline, time);
        }
        let mut out = Vec::new();
        let mut count = 0;
        let command = &request.commands[0];
        if command.spec().has(Flags::WAITS) {
            // `WAIT` covers what was written before its own connection's last write, so make one.
            let tag = node.site.place.ledger_tag().unwrap_or_else(|| route::tag(0));
            let key = format!("{}wait:{tag}", self.pool.env.config.key_prefix());
            resp::write_command(&mut out, &[b"SET", key.as_bytes(), b"", b"PX", b"1000"]);
            count += 1;
        }
        if request.asking {
            resp::write_command(&mut out, &[b"ASKING"]);
            count += 1;
        }
        count += request.encode(&mut out, node);

        let end = self
            .deadline
            .min(clock::after(clock::now(), time.saturating_add(self.options.timeout)));
        let mut replies = borrowed.exchange(&out, count, end, super::is_write(command)).await?;
        // Without its write, `WAIT` would count replicas that have nothing of ours.
        let failed_mark = command.spec().has(Flags::WAITS) && replies[0].starts_with(b"-");
        let reply = replies.swap_remove(if failed_mark { 0 } else { count - 1 });
        match resp::error_text(&reply) {
            Some(text) if failed_mark && is_redirect(text) => Err(Miss::Reroute),
            _ => Ok(reply),
        }
    }
}
