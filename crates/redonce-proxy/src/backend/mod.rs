//! What one client holds on the way to Redis, and the steps that need it.
//!
//! [`Backend::perform`] does each step. Those of a transaction, `EXEC` among them, stand apart in
//! `transaction.rs`.

mod admission;
pub(crate) mod calls;
mod feeds;
mod info;
mod push_connection;
mod setup;
mod stock;
mod terms;
mod tracking;
mod transaction;
mod upstream;
mod verdicts;
mod watch;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use admission::AdmittedLogin;
use bytes::Bytes;
use feeds::Feeds;
use redonce_core::command::{Class, Command};
use redonce_engine::{Handle, Login, error::Outcome};
use terms::Work;
use watch::Watcher;

use crate::{
    cache::{CacheCaller, CacheWrites, Grouping, NewTtls, note_passing_writes},
    client::{ClientState, LoginChange, Peer, Profile, Roster, Step},
    meters,
    protocol::{
        Answer, Denial, NoReply, StepResult,
        frame::{self, OK},
    },
    settings::ListenerSettings,
};

pub(crate) use setup::Setup;
pub(crate) use upstream::{LoginHandle, Upstream};

const RELOCATE_AGAIN: Duration = Duration::from_secs(5);

pub(crate) struct Backend {
    setup: Arc<Setup>,
    listener: Arc<ListenerSettings>,
    roster: Arc<Roster>,
    peer: Arc<Peer>,
    admission: Option<Box<AdmittedLogin>>,
    /// From when on its admission is to be replaced by one under the present settings.
    relocation: Option<Instant>,
    watcher: Option<Box<Watcher>>,
    pub(crate) feeds: Feeds,
}

impl Backend {
    pub(crate) fn new(
        setup: Arc<Setup>,
        listener: Arc<ListenerSettings>,
        roster: Arc<Roster>,
        peer: Arc<Peer>,
    ) -> Self {
        let feeds = Feeds::new(roster.clone(), peer.clone());
        Self {
            setup,
            listener,
            roster,
            peer,
            admission: None,
            relocation: None,
            watcher: None,
            feeds,
        }
    }

    // Logins.

    /// Has the server judge the present login.
    pub(crate) async fn admit(&mut self, state: &mut ClientState) -> Result<(), Denial> {
        let admission = self.judge(state.login(), false).await?;
        self.adopt(admission, state).await
    }

    async fn log_in(
        &mut self,
        change: &LoginChange,
        state: &mut ClientState,
    ) -> Result<Bytes, Denial> {
        let mut admission = self.judge(&change.login, change.afresh).await?;
        let reply = if change.greets {
            admission.greeting(self.peer.id, self.listener.present_as).await?
        } else {
            OK
        };
        self.adopt(admission, state).await.map(|()| reply)
    }

    async fn judge(&mut self, login: &Login, afresh: bool) -> Result<AdmittedLogin, Denial> {
        // Feeds and a watch would follow the client to connections of the new login.
        let holds_nothing = self.feeds.is_empty() && self.watcher.is_none();
        let (terms, present) = ((&*self.setup, &*self.listener), self.admission.as_deref());
        AdmittedLogin::judge(terms, present, login, afresh, holds_nothing).await
    }

    /// Takes the client's feeds along to `admission`. Nothing changes if that fails.
    async fn adopt(
        &mut self,
        admission: AdmittedLogin,
        state: &mut ClientState,
    ) -> Result<(), Denial> {
        if self.admission.as_ref().is_none_or(|old| !Arc::ptr_eq(&old.access, &admission.access)) {
            admission.take_along(&mut self.feeds).await?;
        }
        admission.admit(state);
        admission.bar_cache();
        self.admission = Some(admission.into());
        Ok(())
    }

    pub(crate) fn is_unjudged(&self) -> bool {
        self.admission.as_ref().is_some_and(|admission| admission.is_unjudged())
    }

    /// Waits for the verdict on an unjudged login as a call would. [`redis`](Self::redis) tells
    /// what came of it.
    pub(crate) async fn await_verdict(&mut self) {
        if let Some(admission) = self.admission.as_mut().filter(|it| it.is_unjudged()) {
            Box::pin(admission.ask_again(None)).await;
        }
    }

    /// Looks briefly for that verdict. It fails if the client may not even stay unjudged.
    pub(crate) async fn check_verdict(&mut self) -> Result<(), Denial> {
        let Some(admission) = &mut self.admission else { return Ok(()) };
        admission.check_verdict().await
    }

    /// Waits for that verdict through any outage. It fails if that is a no.
    pub(crate) async fn until_judged(&mut self) -> Result<(), Denial> {
        let Some(admission) = &mut self.admission else { return Ok(()) };
        admission.until_judged().await
    }

    /// Whether the server could not be asked for its last verdict on the login.
    pub(crate) fn has_verdict_failed(&self) -> bool {
        self.admission.as_ref().is_some_and(|admission| admission.access.verdicts.has_failed())
    }

    /// Takes up the settings of a reload. Its way to Redis follows with [`relocate`](Self::relocate),
    /// once that costs the client none of the leases which it has now.
    pub(crate) fn follow(&mut self, setup: Arc<Setup>, listener: Arc<ListenerSettings>) {
        if !Arc::ptr_eq(&self.setup.upstream, &setup.upstream)
            || self.listener.pool != listener.pool
        {
            let leased = self.cache().and_then(|cache| cache.loading_until());
            self.relocation.get_or_insert(leased.unwrap_or_else(Instant::now));
        }
        (self.setup, self.listener) = (setup, listener);
    }

    pub(crate) fn is_due_to_relocate(&self) -> bool {
        self.relocation.is_some_and(|from| from <= Instant::now())
    }

    /// If the server won't have the login any more, the client keeps the way that it has, as it
    /// would keep a direct connection.
    pub(crate) async fn relocate(&mut self, state: &ClientState) {
        self.relocation = None;
        if !self.is_admitted() {
            return;
        }
        let result = match self.judge(state.login(), false).await {
            Ok(admission) => admission.take_along(&mut self.feeds).await.map(|()| admission),
            Err(denial) => Err(denial),
        };
        match result {
            Ok(admission) => {
                if let (Some(new), Some(old)) = (&admission.cache, self.cache()) {
                    new.take_over(old);
                }
                admission.bar_cache();
                self.admission = Some(admission.into());
            }
            Err(Denial::Failed(_)) => self.relocation = Some(Instant::now() + RELOCATE_AGAIN),
            Err(Denial::Rejected(_)) => {}
        }
    }

    /// The way to Redis, once the login is accepted.
    pub(crate) fn redis(&self) -> Result<&Handle, NoReply> {
        self.admission()?.redis()
    }

    fn admission(&self) -> Result<&AdmittedLogin, NoReply> {
        debug_assert!(self.admission.is_some(), "the state asks for a verdict before any call");
        self.admission.as_deref().ok_or_else(|| frame::refusal("the client is not logged in"))
    }

    pub(crate) fn is_admitted(&self) -> bool {
        self.admission.is_some()
    }

    /// The client's part in `[[proxy.cached]]`, if the proxy has any.
    pub(crate) fn cache(&self) -> Option<&Arc<CacheCaller>> {
        self.admission.as_ref()?.cache.as_ref()
    }

    /// The same, for its lease commands.
    pub(crate) fn requester(&self) -> Option<&Arc<CacheCaller>> {
        self.admission.as_ref()?.requester.as_ref()
    }

    /// Call it before `commands` are sent, and drop it when they are answered.
    fn writes<'a>(&self, commands: &[Command<'a>], grouping: Grouping) -> Option<CacheWrites<'a>> {
        self.cache().map(|cache| CacheWrites::begin(cache, commands, grouping))
    }

    /// Call it when `commands` have ended, before their answers are passed on.
    #[inline]
    pub(crate) fn ran(&self, commands: &[Command<'_>]) {
        if let Some(requester) = self.requester() {
            note_passing_writes(requester, commands);
        }
    }

    /// Whether plain commands can go straight to the [`redis`](Self::redis).
    pub(crate) fn is_direct(&self) -> bool {
        self.feeds.tracking.is_none() && self.watcher.is_none()
    }

    /// Makes what `CLIENT LIST` shows of this client true.
    pub(crate) fn publish(&self, state: &ClientState) {
        let tracks_for =
            self.feeds.tracking.as_ref().map(|tracking| tracking.redirect.unwrap_or(0));
        self.peer.activity.lock().profile =
            Profile { monitors: self.feeds.monitors(), tracks_for, ..state.profile() };
    }

    // Steps.

    /// Does what `step` asks for `command`, and tells `state` what came of it.
    pub(crate) async fn perform(
        &mut self,
        step: Step,
        command: &Command<'_>,
        request: &Bytes,
        state: &mut ClientState,
    ) -> Result<StepResult, Denial> {
        let answer = match step {
            Step::Answer(answer) => answer,
            Step::Quit => return Ok(self.feeds.after_leaving(OK, state).await),
            Step::Reset => {
                let report =
                    self.feeds.after_leaving(Bytes::from_static(b"+RESET\r\n"), state).await;
                (self.admission, self.watcher) = (None, None);
                self.feeds.clear();
                state.reset();
                return Ok(report);
            }
            Step::LogIn(change) => match self.log_in(&change, state).await {
                Ok(reply) => {
                    state.logged_in(change);
                    Ok(reply)
                }
                Err(denial) => state.not_logged_in(change, denial),
            },
            Step::Admit | Step::Call | Step::Block | Step::Lease => {
                debug_assert!(matches!(step, Step::Call), "the handler takes the others");
                let commands = std::slice::from_ref(command);
                let answer = self.call(commands).await.remove(0);
                self.ran(commands);
                return Ok(StepResult::of_call(command, answer));
            }
            Step::CallOnTerms => return self.call_on_terms(command).await,
            Step::Metrics if command.args().len() > 1 => Ok(frame::wrong_arity("redonce.metrics")),
            Step::Metrics => match meters::render() {
                Some(metrics) => self.redis().map(|_| frame::bulk(metrics.as_bytes())),
                None => Err(frame::refusal("the proxy keeps metrics only with --admin")),
            },
            Step::Info => info::answer(self.redis()?, command, self.listener.present_as).await,
            Step::AskSlot => calls::about_slot(self.redis()?, command).await,
            Step::Vet => {
                let verdict = self.vet(command, state.login()).await;
                Ok(state.vetted(command, request, verdict))
            }
            Step::Watch => state.watched(request, self.watch(command, state.login()).await),
            Step::Unwatch(answer) => {
                self.unwatch().await;
                answer
            }
            Step::Exec(transaction) => return Ok(self.exec(transaction, state).await),
            Step::Subscribe(topics) => {
                return Ok(self
                    .feeds
                    .subscribe(&self.redis()?.for_same_caller(), topics, state)
                    .await);
            }
            Step::Unsubscribe(kind, topics) => {
                return Ok(self.feeds.unsubscribe(kind, &topics, state).await);
            }
            Step::Pong(reply) => return Ok(self.feeds.after_messages(reply, state).await),
            Step::Monitor => return self.feeds.monitor(&self.redis()?.for_same_caller()).await,
            Step::Tracking => match self.track(command).await {
                Err(Denial::Failed(failure)) if command.spec().class == Class::State => {
                    state.stray(None, failure)
                }
                result => result.map_or_else(frame::denial, Ok),
            },
            Step::Roster => Ok(self.ask_roster(command, state).await?),
        };
        Ok(answer.into())
    }

    async fn track(&mut self, command: &Command<'_>) -> Result<Bytes, Denial> {
        self.feeds.track(&self.redis()?.for_same_caller(), command).await
    }

    /// Runs as many of the plain `commands` as go the same way, and gives their answers.
    pub(crate) async fn call(&mut self, commands: &[Command<'_>]) -> Vec<Answer> {
        let ttls = NewTtls::of(self.cache().map(|cache| &**cache), commands);
        let retimed = ttls.applied_to(commands);
        let commands = retimed.as_deref().unwrap_or(commands);
        let writes = self.writes(commands, Grouping::Singly);
        self.await_verdict().await;
        let may_go = match (self.redis(), &writes) {
            (Ok(_), Some(writes)) => writes.void_leases().await,
            (redis, _) => redis.map(drop),
        };
        let for_fills = writes.as_ref().and_then(|writes| writes.handle_for_fills(commands.len()));
        let mut answers = match (may_go, for_fills.filter(|_| self.feeds.tracking.is_none())) {
            (Ok(()), Some(hasty)) => calls::pipeline(&hasty, commands).await,
            (Ok(()), None) => self.send(commands).await.unwrap_or_else(|it| vec![Err(it)]),
            (Err(failure), _) => vec![Err(failure); commands.len()],
        };
        if let Some(writes) = writes {
            writes.end(&mut answers).await;
        }
        answers
    }

    async fn send(&mut self, commands: &[Command<'_>]) -> Result<Vec<Answer>, NoReply> {
        // A transaction that is built on a replica's lagging value would lose an update.
        let redis = self.redis()?;
        let redis =
            if self.watcher.is_some() { redis.on_primary() } else { redis.for_same_caller() };
        match &mut self.feeds.tracking {
            Some(tracking) => tracking.call(&redis, commands).await,
            None => Ok(calls::pipeline(&redis, commands).await),
        }
    }

    async fn call_on_terms(&mut self, command: &Command<'_>) -> Result<StepResult, Denial> {
        match terms::of_call(self.redis()?, command)? {
            (redis, Work::Command(command)) => {
                Ok(StepResult::of_call(&command, self.call_on(&redis, &command).await))
            }
            (redis, Work::Deduct(order)) => {
                let words = order.words(&redis);
                let command = Command::new(words.iter().map(Vec::as_slice));
                let answer = self.call_on(&redis, &command).await;
                Ok(StepResult::of_call(&command, answer.map(|reply| stock::reply(&order, reply))))
            }
        }
    }

    async fn call_on(&mut self, redis: &Handle, command: &Command<'_>) -> Answer {
        let commands = std::slice::from_ref(command);
        let answer =
            as_one(self.writes(commands, Grouping::Together), calls::command(redis, command)).await;
        self.ran(commands);
        self.feeds.after_untracked(commands).await;
        answer
    }

    /// The server's ACL decides who may see or end others: it is asked to do the same to nobody.
    async fn ask_roster(
        &mut self,
        command: &Command<'_>,
        state: &ClientState,
    ) -> Result<Bytes, Denial> {
        let (args, nobody) = (command.args(), self.peer.id.to_string());
        let trial = match &args[1].to_ascii_lowercase()[..] {
            b"info" => None,
            b"unblock" => Some(vec![args[0], args[1], nobody.as_bytes()]),
            _ => Some(vec![args[0], args[1], b"ID", nobody.as_bytes()]),
        };
        if let Some(trial) = trial {
            let verdict = calls::command(self.redis()?, &Command::new(trial)).await;
            let verdict =
                verdict.map_err(|failure| NoReply { outcome: Outcome::NotExecuted, ..failure })?;
            frame::accepted(verdict)?;
        }
        self.publish(state);
        self.peer.activity.lock().last_command = command.spec().name;
        self.roster.answer(&self.peer, args, state.login().resp3)
    }
}

/// Runs `work`, whose `writes` have one answer together.
async fn as_one(writes: Option<CacheWrites<'_>>, work: impl Future<Output = Answer>) -> Answer {
    match writes {
        Some(writes) => writes.around(work).await,
        None => work.await,
    }
}
