//! Serves one client: takes requests from its connection, asks its state what each needs, has its
//! backend do that, and passes the answers on. Requests run in order, as many together as can.

mod cached;

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::pin,
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use redonce_core::{command::Command, resp};
use redonce_engine::error::{Cause, Outcome};
use tokio::time::timeout;

use super::{
    call_width::{self, CallWidth},
    connection::{ClientConnection, ConnectionEnd},
    listening::{Listening, Updates},
    request::Fatal,
    stream::ClientStream,
};
use crate::{
    admin::top,
    backend::{Backend, calls},
    cache::gets,
    client::{ClientState, Step},
    meters,
    protocol::{
        Answer, Denial, NoReply, Notice, OneNode, StepResult, frame, kinds, may_have_written,
    },
    settings::{OnFailure, PresentAs},
};

/// How many bytes of messages are gathered for one write.
const NOTICE_BYTES: usize = 64 * 1024;
/// A server frees a blocked client that has closed its side, but first serves it if it can. This
/// is how long a blocking command has to reach it for that, from its start.
const FIRST_TRY: Duration = Duration::from_millis(50);
/// How long a client that may have missed something is still served, if it never pauses.
const AFTER_GAP: Duration = Duration::from_secs(1);
/// How long a lease command waits for the verdict on its login. Others wait behind it.
const LEASE_WAIT: Duration = Duration::from_secs(3);

pub(super) struct Handler {
    connection: ClientConnection,
    state: ClientState,
    backend: Backend,
    listening: Arc<Listening>,
    updates: Updates,
    /// When a reload took its listener away.
    dismissed: Option<Instant>,
    width: CallWidth,
    /// Of the commands that are being answered.
    replies: top::ReplySizes,
}

impl Handler {
    pub(super) fn new(
        stream: Box<dyn ClientStream>,
        addresses: [String; 2],
        listening: Arc<Listening>,
        updates: Updates,
    ) -> Self {
        let Listening { front, setup, listener, .. } = &*listening;
        let node = match listener.present_as {
            PresentAs::Server => None,
            PresentAs::Cluster => addresses[1].parse().ok().map(OneNode::at),
        };
        let member = front.roster.join(addresses);
        let peer = member.peer.clone();
        Self {
            connection: ClientConnection::new(
                stream,
                member,
                setup.settings.proxy.max_request_bytes as usize,
            ),
            state: ClientState::new(
                peer.id,
                listening.first_login(),
                listener.password.clone(),
                node,
            ),
            backend: Backend::new(setup.clone(), listener.clone(), front.roster.clone(), peer),
            listening,
            updates,
            dismissed: None,
            width: CallWidth::new(),
            replies: top::ReplySizes::default(),
        }
    }

    pub(super) async fn serve(mut self) {
        let Err(ending) = self.converse().await;
        drop((self.state, self.backend, self.listening, self.updates));
        let mut connection = self.connection;
        match ending {
            ConnectionEnd::Close => {}
            // A client that has not read its replies would not read this either.
            ConnectionEnd::Evicted if connection.unsent() == 0 => {
                let limit = connection.member.roster.max_buffered_bytes();
                let text =
                    format!("this client holds the most of `proxy.max_buffered_bytes`, {limit}");
                connection.send(frame::failure(&NoReply::not_executed(Cause::QueueFull, text)));
            }
            ConnectionEnd::Evicted | ConnectionEnd::Drop => return,
        }
        let _ = Box::pin(connection.close()).await;
    }

    async fn converse(&mut self) -> Result<Infallible, ConnectionEnd> {
        let mut requests = Vec::new();
        loop {
            self.follow_reload();
            if self.backend.is_due_to_relocate() {
                let relocation = Box::pin(self.backend.relocate(&self.state));
                self.connection.during(pin!(relocation)).await?;
            }
            let fatal = match self.connection.take(&mut requests, call_width::WIDEST) {
                Ok(()) => None,
                Err(Fatal::Error(reason, error)) => Some((reason, error)),
                Err(Fatal::Http) => {
                    meters::count_refusal("http");
                    return Err(ConnectionEnd::Drop);
                }
            };
            if !requests.is_empty() {
                // Boxed, so that an idle client does not hold the room for a call.
                Box::pin(self.run(&requests)).await?;
                requests.clear();
            } else if fatal.is_none() {
                poll_fn(|cx| self.poll_idle(cx)).await?;
            }
            if let Some((reason, error)) = fatal {
                meters::count_refusal(reason);
                self.connection.send(frame::error(error));
                return Err(ConnectionEnd::Close);
            }
        }
    }

    /// Takes up a reload, if there was one. A client whose listener is gone, or would not let it
    /// in as it came, is dismissed.
    fn follow_reload(&mut self) {
        match self.updates.has_changed() {
            Ok(false) => return,
            _ if self.dismissed.is_some() => return,
            Ok(true) => {
                let new = self.updates.borrow_and_update().clone();
                if new.admits_as(&self.listening) {
                    self.state.set_terms(new.first_login(), new.listener.password.clone());
                    self.backend.follow(new.setup.clone(), new.listener.clone());
                    self.listening = new;
                    return;
                }
            }
            Err(_) => {}
        }
        self.dismissed = Some(Instant::now());
        self.state.close_when_answered();
    }

    /// Whether no more of its requests are to be started.
    fn is_out_of_time(&self) -> bool {
        let drain = || self.listening.setup.settings.proxy.drain;
        self.connection.member.roster.stopping.load(SeqCst)
            || self.dismissed.is_some_and(|since| since.elapsed() >= drain())
            || self.backend.feeds.interrupted.is_some_and(|since| since.elapsed() >= AFTER_GAP)
    }

    /// Waits for more input or a reload, with no request under way.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), ConnectionEnd>> {
        loop {
            // First, so that a reload or a drain which comes after this look wakes the task.
            self.connection.member.peer.listen(cx);
            self.follow_reload();
            let Self { connection, state, .. } = self;
            let is_due = state.is_closing() || connection.member.roster.draining.load(SeqCst);
            let may_go_on = is_due && connection.poll_pause(cx).is_pending();
            let arrived = if may_go_on {
                connection.exchange_but_last(cx)?
            } else {
                connection.exchange(cx, true)?
            };
            if arrived || self.backend.is_due_to_relocate() {
                return Poll::Ready(Ok(()));
            }
            let connection = &mut self.connection;
            if !connection.has_input() && connection.unsent() == 0 {
                connection.burst.answered();
            }
            if connection.has_ended()
                || connection.member.roster.stopping.load(SeqCst)
                || (is_due && !may_go_on && !connection.has_input() && !connection.burst.wrote)
            {
                return Poll::Ready(Err(ConnectionEnd::Close));
            } else if !self.pass_notices(cx)? {
                return Poll::Pending;
            }
        }
    }

    /// Passes on what has reached the client unasked, and says whether there was anything. A
    /// client that does not read gets nothing, which holds the server back.
    fn pass_notices(&mut self, cx: &mut Context<'_>) -> Result<bool, ConnectionEnd> {
        let most = (self.connection.unsent() + NOTICE_BYTES).min(self.connection.backlog_limit());
        let mut any = false;
        while self.connection.unsent() < most
            && let Poll::Ready(notice) = self.backend.feeds.poll_notice(cx, &self.state)
        {
            self.notify(notice)?;
            any = true;
        }
        Ok(any)
    }

    async fn run(&mut self, requests: &[Bytes]) -> Result<(), ConnectionEnd> {
        let commands: Vec<_> =
            requests.iter().map(|request| Command::new(resp::words(request))).collect();
        // One failed login stands for these requests, or each would wait out an outage in turn.
        let (mut done, mut changed, mut denial, mut leased) = (0, false, None, None);
        let keeps_top = self.listening.front.top.is_some();
        let mut now = None;
        while done < commands.len() {
            let backlog = self.connection.backlog_limit();
            if self.connection.unsent() > backlog {
                self.connection.flush_to(backlog).await?;
                now = None;
            }
            if self.is_out_of_time() {
                return Err(ConnectionEnd::Close);
            }
            self.check_verdict().await?;
            let rest = &commands[done..];
            let started = keeps_top.then(|| now.unwrap_or_else(Instant::now));
            let count = match self.plain(rest) {
                0 => {
                    changed = true;
                    self.step(rest, &requests[done], &mut denial).await?
                }
                count => self.call(&rest[..count], &rest[count..], &mut leased).await?,
            };
            now = started.map(|started| self.note(&rest[..count], &requests[done..], started));
            done += count;
            poll_fn(|cx| Poll::Ready(self.pass_notices(cx))).await?;
        }
        if changed {
            self.backend.publish(&self.state);
        }
        if let Some(last) = commands.last() {
            let activity = &mut *self.connection.member.peer.activity.lock();
            (activity.last_command, activity.last_active) =
                (last.spec().name, now.unwrap_or_else(Instant::now));
        }
        // Requests that need no call would otherwise keep the thread from every other client.
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    /// Ends a client that was let in unjudged, if it may no longer stay so.
    async fn check_verdict(&mut self) -> Result<(), ConnectionEnd> {
        if self.backend.is_unjudged() {
            let check = Box::pin(self.backend.check_verdict());
            let verdict = self.connection.during(pin!(check)).await?;
            if let Err(denial) = verdict {
                self.notify(Notice::Ended(frame::denial(denial)))?;
            }
        }
        Ok(())
    }

    /// Tells `redonce top` of commands that were just answered, and gives the time.
    fn note(&mut self, commands: &[Command<'_>], requests: &[Bytes], started: Instant) -> Instant {
        let (now, replies) = (Instant::now(), std::mem::take(&mut self.replies));
        if let Some(top) = &self.listening.front.top
            && self.backend.is_admitted()
        {
            let turn = top::AnsweredCommands { commands, requests, replies, took: now - started };
            top.note(&turn, || match self.state.name() {
                b"" => self.connection.member.peer.origin().into(),
                name => name.into(),
            });
        }
        now
    }

    /// How many of `commands` can share a call. In a cluster, one that can't run goes alone. So
    /// does one caller's unseen `EVALSHA`, since only then is it told to bring the source.
    fn plain(&self, commands: &[Command<'_>]) -> usize {
        let commands = self.width.admit(commands);
        let plain = &commands[..self.state.plain(commands)];
        if plain.len() <= 1 {
            return plain.len();
        }
        let Ok(redis) = self.backend.redis() else { return plain.len() };
        let (is_cluster, multiplexed) = (redis.is_cluster(), self.listening.listener.multiplexed);
        let goes_alone = |command: &Command<'_>| {
            (is_cluster && !redis.accepts(command))
                || (multiplexed
                    && command.spec().name == "evalsha"
                    && redis.call().needs_source(std::slice::from_ref(command)))
        };
        plain.iter().position(goes_alone).map_or(plain.len(), |at| at.max(1))
    }

    /// Runs some of the plain `commands`, which have others `behind` them, and says how many.
    async fn call(
        &mut self,
        commands: &[Command<'_>],
        behind: &[Command<'_>],
        leased: &mut Option<Bytes>,
    ) -> Result<usize, ConnectionEnd> {
        let Self { connection, backend, .. } = self;
        let answers = match (backend.redis(), commands) {
            // A client that watches or tracks keys must read them from the server itself.
            _ if let Some(cache) = backend.cache().filter(|_| backend.is_direct()) => {
                match gets::near_hits(cache, commands, connection.backlog_limit()) {
                    hits if hits.is_empty() => {
                        let cache = cache.clone();
                        let replies =
                            Box::pin(self.call_cached(&cache, commands, behind, leased)).await?;
                        return Box::pin(self.deliver_cached(commands, replies)).await;
                    }
                    hits => hits,
                }
            }
            (Ok(redis), [only]) if backend.is_direct() => {
                let answer = connection.during(pin!(calls::command(redis, only))).await?;
                return self.deliver(commands, [answer]).await;
            }
            (Ok(redis), _) if backend.is_direct() => {
                connection.during(Box::pin(calls::pipeline(redis, commands)).as_mut()).await?
            }
            _ => connection.during(Box::pin(backend.call(commands)).as_mut()).await?,
        };
        self.deliver(commands, answers).await
    }

    /// Passes on the answers to the first of `commands`, and says how many.
    async fn deliver(
        &mut self,
        commands: &[Command<'_>],
        answers: impl AsRef<[Answer]> + IntoIterator<Item = Answer>,
    ) -> Result<usize, ConnectionEnd> {
        let all = answers.as_ref();
        let count = all.len();
        self.backend.ran(&commands[..count.min(commands.len())]);
        self.width.adjust(commands, all);
        // All are looked at before any is passed on: in a cluster, a later one may have run.
        self.connection.burst.wrote |=
            commands.iter().zip(all).any(|(command, answer)| may_have_written(command, answer));
        self.hear_out(all).await?;
        for answer in answers {
            self.answer(answer)?;
        }
        Ok(count)
    }

    /// Call it before `answers` are passed on. A close may be about to stand for one of them, and
    /// that must not cut a pipeline whose earlier piece has written.
    async fn hear_out(&mut self, answers: &[Answer]) -> Result<(), ConnectionEnd> {
        let closes = |answer: &Answer| answer.as_ref().is_err_and(|it| self.closes_for(it));
        if answers.iter().any(closes) && self.connection.burst.is_in_doubt() {
            Box::pin(self.connection.decide_burst()).await?;
        }
        Ok(())
    }

    /// Deals with the first of `commands`, which is not plain, and says how many it has answered.
    async fn step(
        &mut self,
        commands: &[Command<'_>],
        request: &Bytes,
        denial: &mut Option<Denial>,
    ) -> Result<usize, ConnectionEnd> {
        let (Self { connection, state, backend, .. }, command) = (&mut *self, &commands[0]);
        let step = state.step(command, request);
        let quits = matches!(step, Step::Quit);
        if backend.is_unjudged() && step.needs_verdict() {
            connection.during(pin!(backend.await_verdict())).await?;
        } else if backend.is_unjudged() && kinds::changes_cached_keys(command) {
            let _ = connection.during(pin!(timeout(LEASE_WAIT, backend.await_verdict()))).await?;
        }
        let StepResult { notices, answer, wrote } = match step {
            Step::Answer(answer) => answer.into(),
            Step::Admit => {
                let verdict = match denial.take() {
                    Some(denial @ Denial::Failed(_)) => Err(denial),
                    _ => connection.during(Box::pin(backend.admit(state)).as_mut()).await?,
                };
                let Err(refusal) = verdict else { return Ok(0) };
                state.not_admitted(command, request, denial.insert(refusal).clone()).into()
            }
            Step::Lease => {
                let count = self.lease(commands).await?;
                self.state.done();
                return Ok(count);
            }
            Step::Block => Box::pin(self.block(command)).await?,
            step => {
                let mut work = Box::pin(backend.perform(step, command, request, state));
                connection
                    .during(work.as_mut())
                    .await?
                    .unwrap_or_else(|denial| frame::denial(denial).into())
            }
        };
        self.connection.burst.wrote |= wrote;
        self.connection.held_elsewhere = self.state.bytes();
        for notice in notices {
            self.notify(notice)?;
        }
        if let Some(answer) = answer {
            match &answer {
                Err(failure) if failure.may_pass() && kinds::starts_listening(command) => {
                    Box::pin(self.fail_to_listen(failure)).await?;
                }
                _ => self.hear_out(std::slice::from_ref(&answer)).await?,
            }
            self.answer(answer)?;
        }
        self.state.done();
        // A client that has killed itself gets its reply first.
        let killed = self.connection.member.peer.killed.load(SeqCst);
        if quits || killed { Err(ConnectionEnd::Close) } else { Ok(1) }
    }

    /// After a close, clients subscribe again by themselves, and most only log an error in reply to
    /// that. They would stay connected and hear nothing. So they are closed until it works, as by a
    /// server that is down. A limit of the proxy's is named first.
    async fn fail_to_listen(&mut self, failure: &NoReply) -> Result<(), ConnectionEnd> {
        self.state.close_when_answered();
        if self.connection.burst.is_in_doubt() {
            self.connection.decide_burst().await?;
        }
        let is_limit = matches!(failure.cause, Cause::PoolTimeout | Cause::QueueFull);
        if is_limit || self.connection.burst.wrote { Ok(()) } else { Err(disconnect()) }
    }

    /// Runs a blocking command, once the replies before it are sent.
    async fn block(&mut self, command: &Command<'_>) -> Result<StepResult, ConnectionEnd> {
        self.connection.flush_to(0).await?;
        if self.connection.is_broken() {
            return Err(ConnectionEnd::Drop);
        }
        let (redis, wanted) = match self.backend.redis() {
            Ok(redis) => redis.on_primary().until_dropped(),
            Err(failure) => return Ok(Err(failure).into()),
        };
        let (redis, job) = redis.holding_jobs();
        self.backend.publish(&self.state);
        let peer = self.connection.member.peer.clone();
        let mark = |blocked| {
            let activity = &mut *peer.activity.lock();
            (activity.blocked, activity.last_command) = (blocked, command.spec().name);
            activity.last_active = Instant::now();
        };

        mark(true);
        let mut call = pin!(calls::blocking(&redis, command));
        let (mut first_try, mut wanted) = (pin!(tokio::time::sleep(FIRST_TRY)), Some(wanted));
        let answer = poll_fn(|cx| {
            if let Poll::Ready(answer) = call.as_mut().poll(cx) {
                // A close may have come with the job, which then goes back.
                if !job.is_empty() && first_try.deadline() <= tokio::time::Instant::now() {
                    while self.connection.exchange(cx, true).map_err(|_| ConnectionEnd::Drop)? {}
                    if self.connection.has_ended() {
                        return Poll::Ready(Err(ConnectionEnd::Close));
                    }
                }
                return Poll::Ready(Ok(answer));
            }
            // All input is read, or a close behind it would go unseen and the next job be lost.
            while self.connection.exchange(cx, true).map_err(|_| ConnectionEnd::Drop)?
                || self.pass_notices(cx)?
            {}
            self.follow_reload();
            // It is told to end and not dropped, since a job may be on its way.
            let is_over = (self.state.is_closing() && !self.connection.burst.wrote)
                || self.backend.feeds.interrupted.is_some();
            if is_over || self.connection.has_ended() {
                wanted = None;
            }
            if self.connection.has_ended() && first_try.as_mut().poll(cx).is_ready() {
                return Poll::Ready(Err(ConnectionEnd::Close));
            }
            Poll::Pending
        })
        .await;
        mark(false);

        // After a write, a close alone would tell the client that it may send that again.
        let may_close = self.connection.has_ended() || !self.connection.burst.wrote;
        match answer? {
            // To a worker that waits for a job, a lost server must look as it does directly. Asking
            // again is what it would do next in any case.
            Err(failure) if failure.cause == Cause::Closed && wanted.is_none() && may_close => {
                Err(ConnectionEnd::Close)
            }
            Err(failure) if self.closes_for(&failure) => Err(disconnect()),
            answer => {
                let popped = !answer.as_ref().is_ok_and(|reply| frame::is_nil(reply));
                let commands = std::slice::from_ref(command);
                self.connection.during(pin!(self.backend.feeds.after_untracked(commands))).await?;
                if self.state.is_muted() {
                    job.delivered();
                } else if !job.is_empty() {
                    self.connection.announce(job);
                }
                Ok(StepResult {
                    wrote: popped && may_have_written(command, &answer),
                    ..answer.into()
                })
            }
        }
    }

    /// Whether a closed connection is to stand for `failure`. The client may then send its whole
    /// burst again, so none of that may have written. A proxy that stops closes as a server does.
    fn closes_for(&self, failure: &NoReply) -> bool {
        let wanted = self.listening.listener.on_failure == OnFailure::Disconnect
            || failure.cause == Cause::Closed;
        wanted && failure.may_pass() && !self.connection.burst.wrote
    }

    fn answer(&mut self, answer: Answer) -> Result<(), ConnectionEnd> {
        let reply = match answer {
            Ok(reply) => reply,
            // Nobody would read the error, and a lost command must not go unnoticed.
            Err(_) if self.state.is_muted() || self.connection.is_broken() => {
                return Err(disconnect());
            }
            Err(failure)
                if failure.outcome == Outcome::NotExecuted && self.closes_for(&failure) =>
            {
                return Err(disconnect());
            }
            Err(failure) => frame::failure(&failure),
        };
        self.replies.add(reply.len());
        if !self.state.is_muted() {
            self.connection.send(reply);
        }
        Ok(())
    }

    fn notify(&mut self, notice: Notice) -> Result<(), ConnectionEnd> {
        match notice {
            Notice::Push(push) => self.connection.send(push),
            // Only a close tells every client library that it has missed something.
            Notice::Interrupted => {
                meters::count_gap();
                if self.listening.front.may_complain() {
                    tracing::warn!(
                        client = self.connection.member.peer.origin(),
                        "closing a client that may have missed messages: its connection to Redis \
                         was lost, or it read too slowly"
                    );
                }
                self.state.close_when_answered();
            }
            Notice::TrackingLost if self.listening.listener.on_failure == OnFailure::Disconnect => {
                meters::count_disconnect();
                self.state.close_when_answered();
            }
            Notice::TrackingLost => {}
            Notice::Ended(Err(NoReply { cause: Cause::Closed, .. })) => {
                return Err(ConnectionEnd::Close);
            }
            Notice::Ended(answer) => {
                self.connection.send(answer.unwrap_or_else(|failure| frame::failure(&failure)));
                return Err(ConnectionEnd::Close);
            }
        }
        Ok(())
    }
}

fn disconnect() -> ConnectionEnd {
    meters::count_disconnect();
    ConnectionEnd::Close
}
