//! What only a bound session does: one that is lent to a single user, with its first connection.
//!
//! That connection holds the user's state, such as a `WATCH` or subscriptions, so no other can
//! take its place. Silence is judged as in any session, and a new connection may *ask* about it.
//! But when the first one ends, every attempt ends with it, and the session takes no more.

use std::time::{Duration, Instant};

use super::{
    Kind, Session, SessionEvent, Settings, Stall, StallOutcome, Terms, Ticket, connection::End,
    silence,
};
use crate::{
    command::Command,
    ledger::{self, Guard},
    resp,
    unanswered::Symptom,
};

/// What a request on a bound session does to the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Nothing that matters if it is lost.
    None,
    /// It writes, and only its reply can tell of that. So it stays with a connection that is dead.
    Bare,
    /// It writes behind a ledger, which another session can [`adopt`](Session::adopt).
    Guarded,
}

/// What a bound session is to send, and how long it waits.
#[derive(Clone, Copy, Debug)]
pub struct BoundRequest<'a> {
    /// One or more commands, as RESP.
    pub bytes: &'a [u8],
    /// How many replies they get.
    pub replies: usize,
    /// What they do.
    pub effect: Effect,
    /// See [`Payload::scripted`](super::Payload::scripted).
    pub scripted: bool,
    /// How long the server may hold them on purpose. That is no silence.
    pub blocks: Duration,
    /// See [`Terms::timeout`].
    pub timeout: Duration,
    /// See [`Terms::retries`].
    pub retries: u32,
    /// See [`Terms::deadline`].
    pub deadline: Instant,
}

impl<C: Clone, R: Clone + From<Symptom>> Session<C, R> {
    /// A bound session, which is still to be [given](Self::handle_connected) its connection.
    pub fn bound() -> Self {
        // It opens no ledger, and each request brings its own timeout.
        let (guard, ttl, timeout) = (Guard::Lua, Duration::ZERO, Duration::MAX);
        let ledger = ledger::LedgerSettings { guard, ttl, receipt_cap: 0, probe_prefix: None };
        let settings = Settings { timeout, ledger, gathers: false, replica: false };
        Self { is_bound: true, ..Self::new(settings) }
    }

    /// Queues its one attempt at a time, unless its connection has ended.
    pub fn submit_bound(
        &mut self,
        it: &BoundRequest<'_>,
        caller: C,
        now: Instant,
    ) -> Option<Ticket> {
        let at = self.serving()?;
        self.connections[at].allow_blocking(silence::after(now, it.blocks), now);
        self.set_timeout(it.timeout);
        self.asks_about_silence = it.effect != Effect::Bare;
        let terms = Terms {
            kind: if it.effect == Effect::None { Kind::Read } else { Kind::Bare },
            command: Command::new(resp::words(it.bytes).take(2)).spec().name,
            asking: false,
            routed: true,
            flushes: false,
            weight: it.replies.try_into().unwrap_or(u32::MAX),
            retries: it.retries,
            timeout: it.timeout,
            deadline: it.deadline,
        };
        Some(self.submit(terms, caller, |payload| {
            payload.bytes.extend_from_slice(it.bytes);
            (payload.replies, payload.scripted) = (it.replies, it.scripted);
        }))
    }

    /// From now on every frame is a [`SessionEvent::Push`], since only a subscriber can tell its replies
    /// from its messages. The connection is dead once it owes a reply and is silent for `timeout`.
    pub fn listen(&mut self, timeout: Duration) {
        self.set_timeout(timeout);
        self.asks_about_silence = false;
        if let Some(at) = self.serving() {
            self.connections[at].listens = true;
        }
    }

    /// Queues a command while it [listens](Self::listen). Its reply is owed until
    /// [`handle_answer`](Self::handle_answer).
    pub fn submit_listening(&mut self, words: &[&[u8]], now: Instant) {
        if let Some(at) = self.serving() {
            self.connections[at].add_question(words, now);
        }
    }

    /// Takes word that the last push was the oldest reply that is owed.
    pub fn handle_answer(&mut self) {
        if let Some(at) = self.serving() {
            self.connections[at].answer_question();
        }
    }

    /// The silence that is still going on, for a host which gives up.
    pub fn take_stall(&mut self) -> Option<Box<Stall>> {
        let at = self.serving()?;
        match self.connections[at].end_stall::<R>(StallOutcome::Unanswered)? {
            SessionEvent::Stalled(stall, _) => Some(stall),
            _ => None,
        }
    }

    /// The connection at `asking` was answered while the bound one stayed silent. If only its read
    /// was, then writes are paused, and the bound one is not to blame.
    pub(super) fn leave_dead(&mut self, asking: usize, now: Instant) {
        if self.connections[asking].is_idle()
            && let Some(at) = self.serving()
        {
            self.common.events.extend(self.connections[at].end_stall(StallOutcome::Dead));
            self.end(at, End::Dead, now);
        }
    }

    fn set_timeout(&mut self, timeout: Duration) {
        // With none at all, a check would be due again as soon as it was made.
        self.common.settings.timeout = timeout.max(Duration::from_millis(1));
    }
}
