//! The one loop that makes every attempt, and what it remembers between them.
//!
//! After a failed attempt, [`patience`] says whether the call waits for an outage to end. If not,
//! [`Call::go_on`] asks the core's [`judge`] whether to retry, and pays for that from the budget.

use std::{borrow::Cow, sync::Arc, time::Instant};

use futures_util::future::BoxFuture;
use redonce_core::{
    judge::{self, Circumstances, History, Next},
    ledger::Refusal,
    unanswered::{Fate, Price},
};

use super::{
    Call, own_request,
    patience::{self, Course},
    work::{Counted, Destination, Target, Work},
};
use crate::{
    clock,
    error::{CallError, Cause, Reason, Unanswered},
    node::{Means, Node, ProbeTurn, Server},
};

/// How many attempts a call has made. Only this file can change that.
#[derive(Default)]
pub(super) struct AttemptCount(u32);

impl AttemptCount {
    pub(super) fn made(&self) -> u32 {
        self.0
    }
}

/// What a call has met. A call that meets nothing never makes one.
pub(super) struct Past {
    history: History,
    first: Option<Reason>,
    /// Where an `ASK` has sent the next attempt.
    ask: Option<Arc<Node>>,
    /// The words with which a guard last refused it.
    refusal: Option<Arc<str>>,
    /// Set while it is first in the line of an outage, so that its attempts are the probes.
    turn: Option<ProbeTurn>,
    /// Whether it takes its server for a replica: it goes bare, and `READONLY` is its answer.
    accepts_replica: bool,
}

type Ended<T> = Result<T, Box<CallError>>;

impl<'a> Call<'a> {
    /// Makes attempts until `work` is done, or the call must end.
    pub(super) async fn run(&mut self, work: &mut impl Work) -> Ended<()> {
        while let Some(destination) = work.destination(&self.pool.router) {
            let Some(target) = self.known_target(destination) else {
                self.await_map(destination).await?;
                continue;
            };
            let may_wait = target.node.server.outages.any() || self.turn().is_some();
            if may_wait && patience::sit_out(self, work.need(), &target).await? {
                continue;
            }
            self.count_attempt();
            let started = self.latest;
            match work.attempt(self, &target).await {
                Ok(counted) => self.answered(counted),
                Err(unanswered) => self.recover(work, unanswered, &target, started).await?,
            }
        }
        Ok(())
    }

    /// The same after a `first` attempt at `target`, which was made outside the loop.
    pub(super) async fn run_after(
        &mut self,
        work: &mut impl Work,
        target: &Target<'_>,
        first: Result<Counted, Unanswered>,
    ) -> Ended<()> {
        match first {
            Ok(counted) => self.answered(counted),
            Err(unanswered) => self.recover(work, unanswered, target, self.started).await?,
        }
        self.run(work).await
    }

    pub(super) fn count_attempt(&mut self) {
        self.attempts.0 += 1;
    }

    fn answered(&mut self, counted: Counted) {
        if matches!(counted, Counted::No) {
            self.attempts.0 -= 1;
        }
        drop(self.take_turn());
    }

    /// Runs a request of redonce's own. If it succeeds, its attempts are not the call's.
    pub(super) async fn run_uncounted(&mut self, work: &mut impl Work) -> Ended<()> {
        let before = self.attempts.0;
        self.run(work).await?;
        self.attempts.0 = before;
        Ok(())
    }

    #[inline(always)]
    fn known_target(&mut self, destination: Destination<'_>) -> Option<Target<'a>> {
        let ask = self.past.as_mut().and_then(|past| past.ask.take());
        let asking = ask.is_some();
        let node = match (ask, destination) {
            (Some(node), _) => Cow::Owned(node),
            (None, Destination::Node(node, slot)) if slot.is_none() || self.is_primary(node) => {
                Cow::Owned(node.clone())
            }
            (None, Destination::Slot(slot) | Destination::Node(_, slot)) => {
                self.pool.router.primary_now(slot)?
            }
        };
        Some(Target { node, asking })
    }

    fn is_primary(&self, node: &Arc<Node>) -> bool {
        self.pool.router.primaries().iter().any(|primary| Arc::ptr_eq(primary, node))
    }

    /// Waits for a slot map that names the node.
    pub(super) fn await_map<'f>(&'f mut self, to: Destination<'_>) -> BoxFuture<'f, Ended<()>> {
        let (Destination::Slot(slot) | Destination::Node(_, slot)) = to;
        Box::pin(async move {
            let router = &self.pool.router;
            loop {
                let fate = match clock::until(self.deadline, router.primary(slot)).await {
                    Some(Ok(_)) => {
                        self.latest = clock::now();
                        return Ok(());
                    }
                    Some(Err(reason)) => Fate::NotRun(reason, Price::Backoff),
                    None => Fate::NotRun(Cause::Deadline.into(), Price::Never),
                };
                self.count_attempt();
                self.go_on(fate, router.home()).await?;
            }
        })
    }

    /// Deals with an attempt that left commands unanswered.
    fn recover<'f>(
        &'f mut self,
        work: &'f mut impl Work,
        mut unanswered: Unanswered,
        target: &'f Target<'f>,
        started: Instant,
    ) -> BoxFuture<'f, Ended<()>> {
        Box::pin(async move {
            let (router, server) = (&self.pool.router, &*target.node.server);
            if let Fate::Refused(refusal) = &unanswered.fate
                && server.routed
                && judge::may_hide_a_move(refusal)
            {
                // A redirect here is about the ledger's slot, so ask where the keys are.
                router.redirect(refusal.error.as_bytes(), server);
                match own_request::locate(self, target, &work.keys()).await {
                    Ok(()) => self.stay(target),
                    Err(elsewhere) => unanswered = elsewhere,
                }
            }
            if let (Some(met), Fate::Unknown(_) | Fate::NotRun(_, Price::Never)) =
                (&unanswered.met, &unanswered.fate)
            {
                self.past().first.get_or_insert(met.cause.into());
            }
            if let Fate::NotRunOn(_, successor) = &unanswered.fate {
                work.rest_on(successor);
            }
            let course =
                patience::meet_outage(self, work.need(), &unanswered.fate, &target.node, started);
            if course.is_some() {
                server.locator.suspect();
            }
            let may_go_bare = work.may_go_bare() && !self.pool.env.settings.insists();
            let fate = match course {
                None => unanswered.fate,
                Some(Course::Wait) => {
                    router.detect();
                    return Ok(());
                }
                Some(Course::AcceptReplica(_)) if may_go_bare && !self.accepts_replica() => {
                    self.past().accepts_replica = true;
                    return Ok(());
                }
                Some(Course::AcceptReplica(reason) | Course::Fail(reason)) => {
                    Fate::NotRun(reason, Price::Never)
                }
            };
            let next = self.go_on(fate, server).await;
            if next.is_err() {
                drop(self.take_turn());
            }
            if let Some(refusal) = next? {
                if refusal.is_about_undeclared_keys() {
                    server.suspend(Means::Lua, &refusal);
                }
                self.note_refusal(&refusal.error);
                work.fall_back(self, refusal);
            }
            Ok(())
        })
    }

    /// Has `fate` judged and acts on that: it returns when the next attempt is due, with the
    /// refusal that takes its guard away, or else ends the call.
    async fn go_on(&mut self, mut fate: Fate<Reason>, server: &Server) -> Ended<Option<Refusal>> {
        let (pool, mut redirect) = (self.pool, None);
        match &mut fate {
            Fate::NotRun(reason, price) if reason.cause.is_final() => *price = Price::Never,
            // The server may have turned out to be a cluster's, here or to another login.
            Fate::NotRun(..) | Fate::Displaced if !server.routed => pool.router.detect(),
            Fate::Deferred(error) => {
                redirect = pool.router.redirect(error.as_bytes(), server);
                if redirect.is_none() {
                    // The node can't serve and names no other, so the topology may be old.
                    server.locator.suspect();
                }
            }
            Fate::Refused(it) if it.is_transient() => server.locator.suspect(),
            _ => {}
        }
        if matches!(fate, Fate::Displaced) {
            // Nothing failed it: its connection or its node was replaced.
            self.attempts.0 = self.attempts.0.saturating_sub(1);
        }
        self.latest = clock::now();
        let circumstances = Circumstances {
            max_retries: self.options.max_retries,
            time_left: self.deadline.saturating_duration_since(self.latest),
            clustered: server.routed,
            redirected: redirect.is_some(),
        };
        match self.past().history.judge(fate, circumstances) {
            Next::Detour => {
                if let Some((node, true)) = redirect {
                    self.past().ask = Some(node);
                }
            }
            Next::FallBack(refusal) => return Ok(Some(refusal)),
            Next::Unknown(reason) => return Err(self.end(reason, true, server)),
            Next::NotExecuted(reason, barred_by) => {
                self.past().first.get_or_insert_with(|| reason.clone());
                let barred_by = barred_by.filter(|_| reason.servers_error().is_none());
                return Err(self.end(barred_by.unwrap_or(reason), false, server));
            }
            Next::Retry(reason, delay, price) => {
                let first = self.past().first.get_or_insert_with(|| reason.clone()).cause;
                if price == Price::Budget && !pool.pay_for_retry() {
                    pool.env.observer.retries_denied.add(1);
                    let error = self.end(reason, false, server);
                    return Err(Box::new(CallError { out_of_budget: true, ..*error }));
                }
                let (node, attempt) = (server.name(), self.attempts.0 + 1);
                pool.env.observer.retrying(&node, attempt, first, reason.cause, delay);
                if !delay.is_zero() {
                    tokio::time::sleep(delay).await;
                    self.latest = clock::now();
                }
            }
        }
        Ok(None)
    }

    fn past(&mut self) -> &mut Past {
        self.past.get_or_insert_with(|| {
            let history = History::new(self.pool.env.settings.backoff());
            let (first, ask, refusal, turn, accepts_replica) = Default::default();
            Box::new(Past { history, first, ask, refusal, turn, accepts_replica })
        })
    }

    /// Keeps `reason` for the call's error, if it is the first thing that went wrong.
    pub(super) fn note_failure(&mut self, reason: Reason) {
        self.past().first.get_or_insert(reason);
    }

    #[inline]
    pub(super) fn turn(&self) -> Option<&ProbeTurn> {
        self.past.as_ref()?.turn.as_ref()
    }

    #[inline]
    pub(super) fn take_turn(&mut self) -> Option<ProbeTurn> {
        self.past.as_mut()?.turn.take()
    }

    pub(super) fn keep_turn(&mut self, turn: ProbeTurn) {
        self.past().turn = Some(turn);
    }

    #[inline]
    pub(super) fn accepts_replica(&self) -> bool {
        self.past.as_ref().is_some_and(|past| past.accepts_replica)
    }

    pub(super) fn note_refusal(&mut self, words: &str) {
        self.past().refusal = Some(words.into());
    }

    pub(super) fn last_refusal(&self) -> Option<Arc<str>> {
        self.past.as_ref()?.refusal.clone()
    }

    pub(super) fn retries_left(&self) -> u32 {
        self.options
            .max_retries
            .saturating_sub(self.past.as_ref().map_or(0, |it| it.history.retries))
    }

    pub(super) fn progressed(&mut self) {
        if let Some(past) = &mut self.past {
            past.history.progressed();
        }
    }

    /// Sends the next attempt where `target` was sent, if an `ASK` led there.
    pub(super) fn stay(&mut self, target: &Target<'_>) {
        if target.asking {
            self.past().ask = Some(Arc::clone(&target.node));
        }
    }

    pub(super) fn end(&self, reason: Reason, unknown: bool, server: &Server) -> Box<CallError> {
        let first = self.past.as_ref().and_then(|past| past.first.clone());
        let error = CallError::new(reason, self.attempts.0, server.name());
        Box::new(CallError { unknown, first, passes_on: self.options.patient, ..error })
    }
}
