//! One connection of a session: what is in flight on it, and what its end means.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};

use super::{
    Common, ConnectionId, Intake, Kind, NewKey, Outgoing, SessionEvent, Settings, Stall,
    StallOutcome, Ticket,
    attempts::{Attempts, Item, Slot, Stage},
    ledger_state::LedgerState,
    pace,
    silence::{self, Silence},
};
use crate::{
    ledger::{Batch, BatchId, Guard, Ledger, Program, Proof, Refusal, native, plain_text},
    resp::{self, ErrorClass, Phrase, Scanner},
    unanswered::{Fate, Price, Symptom},
};

/// How often a retired connection checks whether anyone still wants its replies.
const DRAIN_CHECK: Duration = Duration::from_millis(100);
/// An input buffer that one large reply grew past this is let go afterwards.
const KEPT_CAPACITY: usize = 1 << 20;
/// A [divisible](super::Payload::divisible) attempt ends once its replies have this many bytes.
const ENOUGH_REPLIES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// It takes the attempts.
    Serving,
    /// It asks whether the server answers, since the serving one is silent.
    Asking,
    /// It waits for the answer to a write, from a server that answers only reads.
    Paused,
    /// It sends nothing more. It is still read, since a late reply is the best answer.
    Retired,
}

/// Why a connection stops doing what it did.
pub(super) enum End<R> {
    Broken(R),
    /// It is silent, and not worth waiting for.
    Dead,
    /// The server has said that it is no longer the primary.
    Demoted,
    /// Someone else has.
    Superseded,
    /// One request has made it useless, with this error. That says nothing against the server.
    Spoiled(String),
    Unwanted,
}

impl<R: Clone + From<Symptom>> End<R> {
    pub(super) fn reason(&self) -> R {
        match self {
            Self::Broken(reason) => reason.clone(),
            Self::Spoiled(error) => Symptom::Garbled(error.clone()).into(),
            Self::Dead | Self::Unwanted => Symptom::Silence.into(),
            _ => Symptom::Unavailable("the primary changed".into()).into(),
        }
    }
}

/// What a connection's timer has found.
pub(super) enum Finding<R> {
    Nothing,
    /// The question that it asked was answered, and the silent one has had its grace.
    Answered,
    Over(End<R>),
}

/// A request that was handed to the host. Replies come in the same order.
struct InFlight {
    cargo: Cargo,
    /// How many replies are still to come.
    replies: usize,
    sent: Instant,
    /// The server can't have run any of it before this many bytes have been written.
    runs_from: u64,
    /// It is all on its way once this many have.
    ends_at: u64,
}

enum Cargo {
    Attempt(Ticket, Kind),
    Batch(BatchId, Vec<Ticket>),
    Opening,
    /// See [`super::write_check`].
    WriteCheck,
    /// Only whether it is answered matters.
    Question,
    Login,
    /// The count of the ledger that this connection left.
    Audit(ConnectionId),
    /// Its reply is of no interest.
    Chore,
}

impl InFlight {
    fn tickets(&self) -> &[Ticket] {
        match &self.cargo {
            Cargo::Attempt(ticket, _) => std::slice::from_ref(ticket),
            Cargo::Batch(_, tickets) => tickets,
            _ => &[],
        }
    }
}

pub(super) struct Connection {
    pub(super) id: ConnectionId,
    pub(super) role: Role,
    pub(super) silence: Silence,
    pub(super) clustered: bool,
    /// Whether it was made to a replica, so that `READONLY` is no news.
    pub(super) replica: bool,
    /// Whether it has answered an attempt, and so was more than a handshake.
    pub(super) served: bool,
    /// Whether it has had a round trip so short that requests may gather behind its flights.
    pub(super) near: bool,
    pub(super) last_sent: Instant,
    /// When it last answered an attempt.
    pub(super) last_served: Instant,
    /// When [`check`](Self::check) is due.
    pub(super) next_check: Option<Instant>,
    /// What it asks, until the host takes that.
    pub(super) questions: Vec<u8>,
    /// An `AUTH` that is still to be sent.
    pub(super) login: Option<Vec<u8>>,
    stall: Option<Box<Stall>>,
    flights: VecDeque<InFlight>,
    /// How many bytes the host was handed, and how many of those have left us.
    transmitted: u64,
    written: u64,
    /// When a byte last moved in a way that shows the other side alive.
    heard: Instant,
    /// Until when the server may hold its request on purpose.
    blocked_until: Instant,
    /// Whether it passes every frame on as a push.
    pub(super) listens: bool,
    scanner: Scanner,
    /// How much input the last call left, so that the next sees whether any is new.
    unread: usize,
    /// The replies so far to the first flight, where it gets several.
    partial: BytesMut,
    pub(super) ledger_state: LedgerState,
    /// Whether the server has said that it is no longer the primary.
    demoted: bool,
    /// Whether its first question was answered.
    answered: bool,
    /// How long the silent one gets after that.
    pub(super) grace: Duration,
}

// What it is doing.
impl Connection {
    pub(super) fn new(id: ConnectionId, clustered: bool, now: Instant) -> Self {
        Self {
            id,
            role: Role::Asking,
            silence: Silence::None,
            clustered,
            replica: false,
            served: false,
            near: false,
            last_sent: now,
            last_served: now,
            next_check: None,
            questions: Vec::new(),
            login: None,
            stall: None,
            flights: VecDeque::new(),
            transmitted: 0,
            written: 0,
            heard: now,
            blocked_until: now,
            listens: false,
            scanner: Scanner::default(),
            unread: 0,
            partial: BytesMut::new(),
            ledger_state: LedgerState::new(clustered),
            demoted: false,
            answered: false,
            grace: Duration::ZERO,
        }
    }

    pub(super) fn serve<C, R>(&mut self, common: &mut Common<C, R>) {
        (self.role, self.next_check) = (Role::Serving, None);
        common.events.push_back(SessionEvent::Serving(self.id));
    }

    pub(super) fn takes_requests(&self) -> bool {
        self.role == Role::Serving && self.silence != Silence::Stalled
    }

    pub(super) fn is_idle(&self) -> bool {
        self.flights.is_empty()
    }

    pub(super) fn has_requests(&self) -> bool {
        let is_upkeep = |it: &InFlight| {
            matches!(
                it.cargo,
                Cargo::Login | Cargo::Audit(_) | Cargo::Attempt(_, Kind::Audit) | Cargo::Chore
            )
        };
        !self.flights.iter().all(is_upkeep)
    }

    /// Whether all that it has been sent is for settling.
    pub(super) fn only_settles(&self) -> bool {
        self.flights
            .iter()
            .all(|it| matches!(it.cargo, Cargo::Attempt(_, Kind::Settle | Kind::Audit)))
    }

    /// How many replies are awaited. A batch has one for each of its calls.
    pub(super) fn in_flight(&self) -> usize {
        self.flights.iter().map(|flight| flight.tickets().len().max(1)).sum()
    }

    /// Since when its oldest request has waited with no byte moving.
    pub(super) fn silent_since(&self) -> Option<Instant> {
        self.flights.front().map(|flight| flight.sent.max(self.heard))
    }

    /// What shows whether a server has the writes that it has acknowledged.
    pub(super) fn proof(&self, now: Instant) -> Option<Proof> {
        self.ledger_state.proof(self.last_served, now)
    }

    pub(super) fn awaits_write(&self) -> bool {
        self.flights
            .iter()
            .any(|flight| !matches!(flight.cargo, Cargo::Attempt(_, Kind::Read | Kind::Audit)))
    }

    /// Whether anyone still waits for one of its replies.
    pub(super) fn is_awaited<C: Clone, R: From<Symptom>>(&self, all: &mut Attempts<C, R>) -> bool {
        self.flights.iter().flat_map(InFlight::tickets).any(|&ticket| all.waiting(ticket).is_some())
    }

    pub(super) fn batches(&self) -> impl Iterator<Item = (BatchId, &[Ticket])> {
        self.flights.iter().filter_map(|flight| match &flight.cargo {
            Cargo::Batch(id, tickets) => Some((*id, &tickets[..])),
            _ => None,
        })
    }
}

// Sending. Each of these appends to the `out` of one `poll_transmit`.
impl Connection {
    /// Notes the request that stands in `out` from `start` on.
    #[inline(always)]
    fn launch(&mut self, cargo: Cargo, replies: usize, out: &[u8], start: usize, now: Instant) {
        let ends_at = self.transmitted + out.len() as u64;
        // The server runs a command only when it has all of it.
        let runs_from = if replies == 1 { ends_at } else { self.transmitted + start as u64 + 1 };
        self.flights.push_back(InFlight { cargo, replies, sent: now, runs_from, ends_at });
    }

    fn launch_command(&mut self, cargo: Cargo, args: &[&[u8]], out: &mut Vec<u8>, now: Instant) {
        resp::write_command(out, args);
        self.launch(cargo, 1, out, 0, now);
    }

    /// Asks with commands that have a key, since proxies and paused servers answer `PING` as ever.
    /// They change nothing, and a ledger's permissions allow them.
    pub(super) fn ask(&mut self, key: &[u8], write: bool, settings: &Settings, now: Instant) {
        let mut out = Vec::new();
        if self.role == Role::Asking {
            self.launch_command(Cargo::Question, &[b"HMGET", key, b"live"], &mut out, now);
        }
        if write {
            self.launch_command(Cargo::Question, &[b"PEXPIRE", key, b"1"], &mut out, now);
        }
        (self.questions, self.next_check) = (out, Some(silence::after(now, settings.timeout)));
    }

    /// Queues a command whose reply comes as a push, while it listens.
    pub(super) fn add_question(&mut self, args: &[&[u8]], now: Instant) {
        let mut out = std::mem::take(&mut self.questions);
        self.launch_command(Cargo::Question, args, &mut out, now);
        self.questions = out;
    }

    pub(super) fn answer_question(&mut self) {
        self.flights.pop_front();
    }

    /// Counts no silence before `until`, for the request that is about to be sent.
    pub(super) fn allow_blocking(&mut self, until: Instant, now: Instant) {
        (self.blocked_until, self.heard) = (until, now);
    }

    /// With the native guard it is armed between transactions, and would only queue an `AUTH`. So
    /// it starts none until it is idle, and can give up its ledger.
    pub(super) fn may_log_in(&self, settings: &Settings) -> bool {
        self.login.is_some() && (settings.ledger.guard == Guard::Lua || self.is_idle())
    }

    pub(super) fn log_in<C: Clone, R: From<Symptom>>(
        &mut self,
        common: &mut Common<C, R>,
        out: &mut Vec<u8>,
        now: Instant,
    ) {
        if common.settings.ledger.guard == Guard::Native {
            self.drop_spent_ledger(&mut common.attempts, out, now);
            self.drop_ledger(out, now);
        }
        out.extend(self.login.take().unwrap_or_default());
        self.launch(Cargo::Login, 1, out, 0, now);
    }

    pub(super) fn send_asking(&mut self, out: &mut Vec<u8>, now: Instant) {
        self.launch_command(Cargo::Chore, &[b"ASKING"], out, now);
    }

    #[inline(always)]
    pub(super) fn send_bare<C, R>(
        &mut self,
        ticket: Ticket,
        slot: &Slot<C, R>,
        out: &mut Vec<u8>,
        now: Instant,
    ) {
        // A batch sent to a ledger that is gone would be unknown if its refusal were lost.
        if slot.terms.flushes {
            self.ledger_state.flushed();
        }
        let start = out.len();
        out.extend_from_slice(&slot.payload.bytes);
        self.launch(Cargo::Attempt(ticket, slot.terms.kind), slot.payload.replies, out, start, now);
    }

    /// Only after [`prepare_ledger`](Self::prepare_ledger) has said yes.
    pub(super) fn send_batch(
        &mut self,
        batch: &mut Batch,
        program: Option<&Program>,
        tickets: Vec<Ticket>,
        out: &mut Vec<u8>,
        now: Instant,
    ) {
        let Some(ledger) = self.ledger_state.live() else { return };
        let id = ledger.write_batch(out, program, batch, now);
        self.launch(Cargo::Batch(id, tickets), 1, out, 0, now);
    }

    /// Only after [`prepare_ledger`](Self::prepare_ledger) has said yes to the `first`.
    pub(super) fn add_to_transaction(
        &mut self,
        item: Item<'_>,
        first: bool,
        out: &mut Outgoing,
        now: Instant,
    ) {
        let Some(ledger) = self.ledger_state.live() else { return };
        if first {
            ledger.begin_transaction(&mut out.bytes, now);
        }
        ledger.add_to_transaction(&item, |piece| match item {
            Item::Shared(whole) if piece.len() >= pace::SHARED => out.share(whole.slice_ref(piece)),
            _ => out.bytes.extend_from_slice(piece),
        });
    }

    /// The next arming is part of its flight, so that the ledger has room only once that is answered.
    pub(super) fn send_transaction(
        &mut self,
        tickets: Vec<Ticket>,
        out: &mut Outgoing,
        now: Instant,
    ) {
        let Some(ledger) = self.ledger_state.live() else { return };
        let id = ledger.end_transaction(&mut out.bytes);
        let (exec_ends, replies) = (out.len(), ledger.transaction().map_or(0, |it| it.replies()));
        native::write_arming(&mut out.bytes, ledger.key());
        let [runs_from, ends_at] = [exec_ends, out.len()].map(|it| self.transmitted + it as u64);
        let (cargo, replies) = (Cargo::Batch(id, tickets), replies + 2);
        self.flights.push_back(InFlight { cargo, replies, sent: now, runs_from, ends_at });
    }

    /// Drops a ledger that takes no more batches, once it has answered all. Nothing is ever sent
    /// twice under one ledger, so what it refused is queued again only now.
    pub(super) fn drop_spent_ledger<C: Clone, R: From<Symptom>>(
        &mut self,
        attempts: &mut Attempts<C, R>,
        out: &mut Vec<u8>,
        now: Instant,
    ) {
        if self.ledger_state.is_spent() {
            attempts.requeue(&mut self.ledger_state.reissue);
            self.drop_ledger(out, now);
        }
    }

    /// Frees the server of large receipts whose batches were answered.
    pub(super) fn drop_large_receipts(&mut self, out: &mut Vec<u8>, now: Instant) {
        if self.ledger_state.has_room()
            && self.ledger_state.live().is_some_and(|it| it.write_cleanup(out))
        {
            self.launch(Cargo::Chore, 1, out, 0, now);
        }
    }

    /// Whether a batch can be sent now. Where there is no ledger for `slot`, it opens one.
    pub(super) fn prepare_ledger(
        &mut self,
        settings: &Settings,
        new_key: NewKey<'_>,
        slot: Option<u16>,
        out: &mut Vec<u8>,
        now: Instant,
    ) -> Result<bool, Refusal> {
        if self.ledger_state.is_unfit(slot, now) {
            self.drop_ledger(out, now);
        } else if self.ledger_state.has_ledger() {
            let start = out.len();
            if self.ledger_state.check_writes(out, now)? {
                self.launch(Cargo::WriteCheck, 1, out, start, now);
            }
            return Ok(self.ledger_state.has_room());
        }
        let start = out.len();
        let replies = self.ledger_state.open(&settings.ledger, new_key, slot, out, now)?;
        self.launch(Cargo::Opening, replies, out, start, now);
        Ok(false)
    }

    pub(super) fn drop_ledger(&mut self, out: &mut Vec<u8>, now: Instant) {
        if let Some(ledger) = self.ledger_state.take() {
            debug_assert!(ledger.is_idle(), "its receipts may still be needed");
            if ledger.transaction().is_some() {
                // An empty transaction ends the arming.
                self.launch_command(Cargo::Chore, &[b"EXEC"], out, now);
            }
            self.delete(&ledger, out, now);
        }
    }

    pub(super) fn audit(
        &mut self,
        of: ConnectionId,
        proof: &Proof,
        out: &mut Vec<u8>,
        now: Instant,
    ) {
        proof.write_audit(out);
        self.launch(Cargo::Audit(of), 1, out, 0, now);
    }

    pub(super) fn delete(&mut self, ledger: &Ledger, out: &mut Vec<u8>, now: Instant) {
        if !ledger.is_shared() {
            ledger.write_delete(out);
            self.launch(Cargo::Chore, 1, out, 0, now);
        }
    }

    /// Has silence checked when a request sent `now` with this timeout could run into it.
    pub(super) fn watch(&mut self, timeout: Duration, now: Instant) {
        let check = silence::after(now, timeout);
        self.next_check = Some(self.next_check.map_or(check, |next| next.min(check)));
    }

    pub(super) fn transmitted(&mut self, bytes: usize, timeout: Duration, now: Instant) {
        if bytes > 0 {
            (self.transmitted, self.last_sent) = (self.transmitted + bytes as u64, now);
            self.watch(timeout, now);
        }
    }

    pub(super) fn wrote(&mut self, total: u64, now: Instant) {
        debug_assert!(total <= self.transmitted);
        debug_assert!(self.role != Role::Retired || total == self.written, "retired means mute");
        // The kernel takes later requests even from a dead connection. Only the one that is
        // waited for first shows, by moving, that the other side reads.
        if total > self.written && self.flights.front().is_some_and(|f| self.written < f.ends_at) {
            self.hear(now);
        }
        self.written = total;
    }

    fn hear(&mut self, now: Instant) {
        self.heard = now;
        if std::mem::replace(&mut self.silence, Silence::None) != Silence::None {
            self.next_check = Some(now);
        }
    }
}

// Receiving.
impl Connection {
    pub(super) fn receive<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        input: &mut BytesMut,
        all: bool,
        common: &mut Common<C, R>,
        now: Instant,
    ) -> (Intake, Option<End<R>>) {
        if input.len() > self.unread {
            self.hear(now);
        }
        let served = std::mem::take(&mut self.served);
        let result = self.take_replies(input, all, common, now);
        let intake = Intake {
            served: self.served,
            more: matches!(result, Ok(true)) && !input.is_empty(),
            missing: self.scanner.expects().saturating_sub(input.len()),
        };
        (self.served, self.unread) = (served || intake.served, input.len());
        if intake.served {
            self.last_served = now;
        }
        // Delays on either side only add to the way there and back, so one short time is proof.
        if intake.served && common.settings.gathers && !self.near && self.is_idle() {
            self.near = now - self.last_sent <= pace::NEAR;
        }
        (intake, result.err())
    }

    /// Says whether it stopped because the turn is full.
    fn take_replies<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        input: &mut BytesMut,
        all: bool,
        common: &mut Common<C, R>,
        now: Instant,
    ) -> Result<bool, End<R>> {
        let garbled = |text: String| End::Broken(Symptom::Garbled(text).into());
        let most = if all { usize::MAX } else { pace::share_of(common.attempts.len()) };
        let mut batched = 0;
        while common.attempts.ended.len() < most && (all || batched < pace::BATCHED_IN_A_TURN) {
            // Most replies are a string or a count for one attempt, and need none of the checks below.
            if let Some(&InFlight { cargo: Cargo::Attempt(ticket, kind), replies: 1, .. }) =
                self.flights.front()
                && self.partial.is_empty()
                && let Some(end) =
                    self.scanner.scan_short(input).filter(|&end| end <= KEPT_CAPACITY)
            {
                self.flights.pop_front();
                self.served |= kind != Kind::Audit;
                common.attempts.end(ticket, Ok(input.split_to(end).freeze()));
                continue;
            }
            // So do those with which a transaction's commands are queued.
            if let Some(InFlight { cargo: Cargo::Batch(..), replies: replies @ 2.., .. }) =
                self.flights.front_mut()
                && self.scanner.is_between_frames()
            {
                let queued = native::count_queued(input, *replies - 1);
                self.partial.extend_from_slice(&input.split_to(queued * native::QUEUED.len()));
                *replies -= queued;
            }
            let frame = self.scanner.take(input).map_err(|error| garbled(error.to_string()))?;
            let Some(frame) = frame else { return Ok(false) };
            if frame.len() > KEPT_CAPACITY {
                *input = BytesMut::from(&input[..]);
            }
            if frame.starts_with(b">") || self.listens {
                common.events.push_back(SessionEvent::Push(frame));
                continue;
            }
            let mut demoted = Refusal::of(&frame, "").is_some_and(|refusal| refusal.is_demotion());
            if ErrorClass::of_reply(&frame) == Some(ErrorClass::Protocol)
                && let Some(end) = self.land_protocol_error(&frame, common)
            {
                return Err(end);
            }
            let flight = self.flights.front_mut();
            let flight = flight.ok_or_else(|| garbled("a reply to no request".into()))?;
            let (mut wanted, mut divisible) = (true, false);
            match flight.cargo {
                Cargo::Batch(_, ref tickets) if flight.replies == 1 => batched += tickets.len(),
                Cargo::Attempt(ticket, _) => {
                    let payload = common.attempts.waiting(ticket).map(|slot| &slot.payload);
                    demoted = demoted
                        && (payload.is_some_and(|it| !it.scripted)
                            || Phrase::Replica.is_in(&frame));
                    (wanted, divisible) = payload.map_or((false, false), |it| (true, it.divisible));
                }
                _ => {}
            }
            if flight.replies > 1 {
                flight.replies -= 1;
                if wanted {
                    self.partial.extend_from_slice(&frame);
                } else {
                    self.partial = BytesMut::new();
                }
                if divisible && self.partial.len() > ENOUGH_REPLIES {
                    let frames = std::mem::take(&mut self.partial).freeze();
                    common.attempts.end(flight.tickets()[0], Ok(frames));
                }
            } else if self.partial.is_empty() {
                self.land(frame, common, now)?;
            } else {
                self.partial.extend_from_slice(&frame);
                let frames = std::mem::take(&mut self.partial).freeze();
                self.land(frames, common, now)?;
            }
            // A flight's other replies say which of its commands ran, so it is heard out first.
            self.demoted |= demoted && !common.settings.replica && !self.replica;
            if self.demoted && self.partial.is_empty() && self.role == Role::Serving {
                return Err(End::Demoted);
            }
        }
        Ok(true)
    }

    /// The server hangs up after this error, which is the first flight's alone.
    fn land_protocol_error<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        frame: &Bytes,
        common: &mut Common<C, R>,
    ) -> Option<End<R>> {
        let (flight, refusal) = (self.flights.front()?, Refusal::of(frame, "")?);
        let end = End::Spoiled(refusal.error.clone());
        match &flight.cargo {
            Cargo::Batch(id, tickets) if self.ledger_state.has_ledger() => {
                self.ledger_state.doubt(*id, tickets, refusal, common)
            }
            Cargo::Attempt(ticket, _) if flight.replies == 1 => {
                common.attempts.end(*ticket, Ok([&self.partial, &frame[..]].concat().into()));
            }
            _ => return None,
        }
        self.flights.pop_front();
        self.partial.clear();
        self.served = true;
        Some(end)
    }

    /// Ends the first flight with its replies.
    fn land<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        frames: Bytes,
        common: &mut Common<C, R>,
        now: Instant,
    ) -> Result<(), End<R>> {
        let Some(mut flight) = self.flights.pop_front() else { return Ok(()) };
        let error = || resp::error_text(&frames).unwrap_or_default();
        match &mut flight.cargo {
            Cargo::Attempt(ticket, kind) => {
                self.served |= *kind != Kind::Audit;
                common.attempts.end(*ticket, Ok(frames));
            }
            Cargo::Batch(id, tickets) => {
                let (guard, batch) = (common.settings.ledger.guard, (*id, flight.sent));
                let landed = match guard {
                    Guard::Lua => self.ledger_state.land_batch(batch, tickets, &frames, common),
                    Guard::Native => {
                        self.ledger_state.land_transaction(batch, tickets, &frames, common)
                    }
                };
                match landed {
                    Ok(()) => self.served = true,
                    Err(Some(refusal)) if self.ledger_state.has_ledger() => {
                        let end = End::Spoiled(refusal.error.clone());
                        self.ledger_state.doubt(*id, tickets, refusal, common);
                        self.served = true;
                        // Nothing shows whether its transaction is still open.
                        if guard == Guard::Native {
                            return Err(end);
                        }
                    }
                    Err(_) => {
                        // Left in flight, so that the ledger decides.
                        self.flights.push_front(flight);
                        let text = format!("a batch failed: {}", plain_text(error()));
                        return Err(End::Broken(Symptom::Garbled(text).into()));
                    }
                }
            }
            Cargo::Opening => self.ledger_state.land_opening(&frames, common, now),
            Cargo::WriteCheck => self.ledger_state.land_write_check(&frames, common, now),
            Cargo::Question if ErrorClass::of(error()) == ErrorClass::Busy => {
                return Err(End::Broken(Symptom::Unavailable(plain_text(error())).into()));
            }
            Cargo::Question if self.role == Role::Asking => {
                self.answered = true;
                self.watch(self.grace, now);
            }
            Cargo::Login if !error().is_empty() => {
                common.events.push_back(SessionEvent::LoginRefused(plain_text(error())))
            }
            Cargo::Audit(of) => common
                .events
                .extend(common.audits.judge(*of, &frames).map(SessionEvent::WritesLost)),
            Cargo::Question | Cargo::Login | Cargo::Chore => {}
        }
        Ok(())
    }
}

// Silence, and the end.
impl Connection {
    /// Does what is due, and sets the next check.
    pub(super) fn check<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        common: &mut Common<C, R>,
        now: Instant,
    ) -> Finding<R> {
        self.next_check = None;
        match self.role {
            Role::Serving => self.check_silence(common, now),
            Role::Asking if self.answered => {
                // In case its write goes unanswered.
                self.watch(common.settings.timeout, now);
                Finding::Answered
            }
            Role::Asking | Role::Paused => Finding::Over(End::Dead),
            Role::Retired if self.is_awaited(&mut common.attempts) => {
                self.watch(DRAIN_CHECK, now);
                Finding::Nothing
            }
            Role::Retired => Finding::Over(End::Unwanted),
        }
    }

    /// Looks at every flight, so it runs about once for each timeout and not for each request.
    fn check_silence<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        common: &mut Common<C, R>,
        now: Instant,
    ) -> Finding<R> {
        self.heard = self.heard.max(self.blocked_until);
        let (Common { attempts, events, settings, .. }, mut next) = (common, None);
        let mut has_passed = |time: Instant| {
            next = next.into_iter().chain((now < time).then_some(time)).min();
            time <= now
        };
        let (usual, mut noticed, mut given_up) = (settings.timeout, false, Vec::new());
        for flight in &self.flights {
            let (start, mut awaited) = (flight.sent.max(self.heard), false);
            for &ticket in flight.tickets() {
                let Some(slot) = attempts.waiting(ticket) else { continue };
                if silence::given_up(start, &slot.terms).is_some_and(&mut has_passed) {
                    given_up.push(ticket);
                    continue;
                }
                awaited = true;
                if has_passed(silence::noticed(start, slot.terms.timeout, usual)) {
                    noticed = true;
                    slot.met.get_or_insert_with(|| Symptom::Silence.into());
                }
            }
            noticed |= !awaited && has_passed(silence::after(start, usual));
        }
        // Whoever waits for a ledger has not been sent, and still waits for this connection.
        let holds_writes = |it: &&InFlight| matches!(it.cargo, Cargo::Opening | Cargo::WriteCheck);
        if let Some(opening) = self.flights.iter().find(holds_writes) {
            let start = opening.sent.max(self.heard);
            let timeout = attempts.queued().map(|slot| slot.terms.timeout).min();
            noticed |= timeout.is_some_and(|it| has_passed(silence::noticed(start, it, usual)));
        }
        let oldest = self.silent_since();
        let stalled = noticed && oldest.is_some_and(|it| has_passed(silence::after(it, usual)));
        self.next_check = next;
        if self.stall.is_none() && (noticed || !given_up.is_empty()) {
            self.stall = oldest.map(|since| self.describe_stall(since, attempts).into());
        }
        for ticket in given_up {
            attempts.end(ticket, Err(Fate::NotRun(Symptom::Silence.into(), Price::Never)));
        }

        if stalled && self.silence != Silence::Stalled {
            self.silence = Silence::Stalled;
            events.extend(self.has_requests().then(|| SessionEvent::Lost(Symptom::Silence.into())));
            attempts.meet(&Symptom::Silence.into());
        } else if self.silence != Silence::Stalled {
            self.silence = if noticed { Silence::Noticed } else { Silence::None };
        }
        if self.silence != Silence::Stalled {
            return Finding::Nothing;
        }
        // With nobody left to wait for a reply, there is nothing to ask about.
        self.watch(DRAIN_CHECK, now);
        let opens = self.ledger_state.is_opening() && attempts.has_callers();
        if opens || self.is_awaited(attempts) { Finding::Nothing } else { Finding::Over(End::Dead) }
    }

    fn describe_stall<C: Clone, R: From<Symptom>>(
        &self,
        since: Instant,
        attempts: &mut Attempts<C, R>,
    ) -> Stall {
        let mut stall = Stall::new(since, self.partial.len() + self.unread);
        let mut add = |it: &Slot<C, R>| {
            stall.add(it.terms.command, it.payload.len(), it.terms.weight as usize)
        };
        for &ticket in self.flights.iter().flat_map(InFlight::tickets) {
            if let Some(slot) = attempts.waiting(ticket) {
                add(slot);
            }
        }
        attempts.queued().for_each(add);
        stall
    }

    /// The news of its stall, if it has spoken since.
    #[inline]
    pub(super) fn outlived_stall<R>(&mut self) -> Option<SessionEvent<R>> {
        (self.stall.as_ref()?.since < self.heard).then(|| self.end_stall(StallOutcome::Busy))?
    }

    pub(super) fn end_stall<R>(&mut self, verdict: StallOutcome) -> Option<SessionEvent<R>> {
        Some(SessionEvent::Stalled(self.stall.take()?, verdict))
    }

    /// Stops sending for good, and gives up its ledger. Reads and what never left us end here.
    /// Writes that did leave wait for a late reply, and batches for settling too.
    pub(super) fn retire<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        end: &End<R>,
        price: Price,
        attempts: &mut Attempts<C, R>,
        now: Instant,
    ) -> Option<Ledger> {
        let (reason, written) = (end.reason(), self.written);
        let silent_from = self.silent_since().unwrap_or(now);
        attempts.requeue(&mut self.ledger_state.reissue);
        attempts.meet(&reason);
        for flight in &self.flights {
            let harmless =
                matches!(flight.cargo, Cargo::Attempt(_, Kind::Read | Kind::Settle | Kind::Audit));
            for &ticket in
                flight.tickets().iter().filter(|_| harmless || flight.runs_from > written)
            {
                let Some(slot) = attempts.waiting(ticket) else { continue };
                // One who would have waited longer loses no retry to another's verdict.
                let fate = match end {
                    End::Broken(_) => Fate::NotRun(reason.clone(), price),
                    End::Dead if now - silent_from >= slot.terms.timeout => {
                        Fate::NotRun(reason.clone(), price)
                    }
                    _ => Fate::Displaced,
                };
                attempts.end(ticket, Err(fate));
            }
        }
        self.flights.retain(|flight| flight.runs_from <= written);
        (self.role, self.next_check) = (Role::Retired, Some(now + DRAIN_CHECK));
        self.ledger_state.retire()
    }

    /// No reply can come any more. Only batches that have yet to be settled have any hope left.
    pub(super) fn close<C: Clone, R: Clone + From<Symptom>>(
        self,
        reason: &R,
        attempts: &mut Attempts<C, R>,
    ) {
        for &ticket in self.flights.iter().flat_map(InFlight::tickets) {
            let Some(slot) = attempts.waiting(ticket) else { continue };
            if (slot.stage, slot.terms.kind) != (Stage::Sent, Kind::Protected) {
                let fate = slot.cut(reason.clone());
                attempts.end(ticket, Err(fate));
            }
        }
    }
}
