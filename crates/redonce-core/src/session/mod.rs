//! The client's side of the protocol with one server: attempts in, bytes out; bytes in, replies out.
//!
//! A session has no socket, task or clock. Its host dials when [`Session::wants_connection`] says
//! so, moves bytes for each connection, tells it the time, and acts on its [`SessionEvent`]s.
//!
//! One connection at a time *serves*: it takes the queued attempts, with the writes in batches
//! behind a ledger. With the native guard it takes only writes, and each batch is a transaction.
//! When it breaks, the batches that it carried are a *doubt*, which settling ends.
//! When it falls silent, a new connection *asks* whether the server answers. If so the old one is
//! dead, and if not the server is busy, and a resend would only add to its work.
//!
//! A dedicated connection has a session of its own, which is *bound* to it: see `bound.rs`.

mod attempts;
mod audits;
mod bound;
mod connection;
mod doubt;
mod ledger_state;
mod outgoing;
mod pace;
mod silence;
mod slice;
mod stall;
mod transact;
mod window;
mod write_check;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use attempts::{Attempts, Stage};
pub use attempts::{Ending, Kind, Payload, Terms, Ticket};
use audits::Audits;
pub use bound::{BoundRequest, Effect};
use bytes::{Bytes, BytesMut};
use connection::{Connection, End, Finding, Role};
use doubt::{Doubt, FailedBatch};
pub use outgoing::Outgoing;
use silence::Silence;
use slice::Slicer;
pub use stall::{Stall, StallOutcome};
use window::Window;

use crate::{
    ledger::{self, BatchId, Guard, Ledger, Proof, Refusal, Tally},
    resp,
    unanswered::{Fate, Price, Symptom},
};

/// How long a lost connection's ledger outlives its deletion. The next server may be another, and the
/// host reads there how many writes it lacks.
const AUDIT_TIME: Duration = Duration::from_secs(1);

/// What stays the same for a session's life.
#[derive(Clone, Debug)]
pub struct Settings {
    /// How long a connection may be silent before it counts as stalled, whatever its callers allow.
    pub timeout: Duration,
    /// How its ledgers are made.
    pub ledger: ledger::LedgerSettings,
    /// Whether a trickle of requests gathers behind unanswered ones: see `pace.rs`.
    pub gathers: bool,
    /// Whether the server is known to be a replica, so that `READONLY` is no news.
    pub replica: bool,
}

/// Gives a key of ours on the session's server that was never used, in this slot or in any.
pub type NewKey<'a> = &'a dyn Fn(Option<u16>) -> Result<Vec<u8>, Refusal>;

/// Names one of a session's connections, and the doubt that it may leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId(u64);

/// What a session needs its host to know or do.
#[derive(Debug)]
pub enum SessionEvent<R> {
    /// The connection now takes the attempts.
    Serving(ConnectionId),
    /// Write nothing more to it, not even the rest of what was handed over, but go on reading.
    Retired(ConnectionId),
    /// Drop it, with whatever has not been sent.
    Closed(ConnectionId),
    /// The serving connection has ended.
    Ended {
        /// Whether it had answered any attempt.
        served: bool,
    },
    /// It broke or stalled with requests in flight. However many, this is one failure.
    Lost(R),
    /// A silence that outlasted a caller's timeout is over.
    Stalled(Box<Stall>, StallOutcome),
    /// The server refused a [new login](Session::handle_login), in these words. The old one stands.
    LoginRefused(String),
    /// A new connection could not be made, or got no answer.
    Unreachable {
        /// Why not.
        reason: R,
        /// Whether any attempt ended for that.
        failed_attempts: bool,
    },
    /// The server is no longer the primary.
    Demoted,
    /// The server won't have a ledger, and that will last.
    NoLedger(Refusal),
    /// The server won't run a native transaction's witnesses.
    NoWitness(Refusal),
    /// The server is no cluster's, and still takes only transactions that stay in one slot.
    KeepsSlotsApart,
    /// Batches are in doubt. Carry each [`Session::next_inquiry`] to the server that has this key.
    Doubt(ConnectionId, Vec<u8>),
    /// Settling gave this many callers their lost replies.
    Recovered(u64),
    /// A ledger takes batches from now on. The tally will hold their acknowledged writes.
    Opened(Box<Proof>, Tally),
    /// The server lacks writes that were acknowledged, or nothing shows that it has them. They were
    /// all sent by this time.
    WritesLost(Instant),
    /// The server pushed this frame, unasked.
    Push(Bytes),
}

/// A batch of one call, for [`Session::adopt`].
#[derive(Debug)]
pub struct LostBatch<R> {
    /// Its ledger.
    pub ledger: Ledger,
    /// Its place there.
    pub batch: BatchId,
    /// See [`Payload::publishes`].
    pub publishes: bool,
    /// Why it has no reply.
    pub reason: R,
}

/// How far [`Session::handle_input`] got.
#[derive(Clone, Copy, Debug, Default)]
pub struct Intake {
    /// Whether any attempt was answered.
    pub served: bool,
    /// Whether it stopped early, so that callers run before the rest is looked at.
    pub more: bool,
    /// How many more bytes the next reply is known to need.
    pub missing: usize,
}

/// Why a session wants a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DialNeed {
    /// Somebody waits.
    ForCallers,
    /// Only to fence a ledger, which is in no hurry.
    ForSettling,
}

/// What a session's connections work on together.
struct Common<C, R> {
    settings: Settings,
    attempts: Attempts<C, R>,
    events: VecDeque<SessionEvent<R>>,
    /// Those that a connection has just met, until they are doubts.
    failed: Vec<FailedBatch>,
    audits: Audits,
    window: Option<Window>,
}

impl<C, R> Common<C, R> {
    /// How many more attempts `connection` may be sent.
    fn room(&self, connection: &Connection) -> usize {
        self.window.map_or(usize::MAX, |it| it.size().saturating_sub(connection.in_flight()))
    }
}

/// See the [module](self). `C` stands for a waiting caller, and `R` for a reason.
pub struct Session<C, R> {
    common: Common<C, R>,
    /// The oldest first.
    connections: Vec<Connection>,
    doubts: Vec<Doubt<R>>,
    slicer: Slicer,
    /// The ledger of a lost connection with nothing in doubt, to delete through the next one.
    leftover: Option<Ledger>,
    /// Whether a connection was lost since an attempt was last answered.
    shaky: bool,
    closing: bool,
    /// Whether it ends with its first connection.
    is_bound: bool,
    /// Whether anything would come of knowing that a silent connection is dead.
    asks_about_silence: bool,
    last_id: u64,
}

impl<C: Clone, R: Clone + From<Symptom>> Session<C, R> {
    /// A session with no connection yet.
    pub fn new(settings: Settings) -> Self {
        let (events, failed, audits, window) = Default::default();
        Self {
            common: Common { settings, attempts: Attempts::new(), events, failed, audits, window },
            connections: Vec::new(),
            doubts: Vec::new(),
            slicer: Slicer::default(),
            leftover: None,
            shaky: false,
            closing: false,
            is_bound: false,
            asks_about_silence: true,
            last_id: 0,
        }
    }

    /// Queues an attempt, whose empty payload `encode` fills.
    #[inline(always)]
    pub fn submit(&mut self, terms: Terms, caller: C, encode: impl FnOnce(&mut Payload)) -> Ticket {
        self.common.attempts.insert(terms, caller, encode)
    }

    /// Keeps the attempt that was just submitted from being sent, until `gate` is [opened](Self::open).
    pub fn put_behind(&mut self, gate: u64, ticket: Ticket) {
        self.common.attempts.put_behind(gate, ticket);
    }

    /// Queues the attempts that stand behind `gate`, in the order in which they came.
    pub fn open(&mut self, gate: u64) {
        self.common.attempts.open(gate);
    }

    /// Whether an attempt of this [task](Payload::task) has yet to end.
    pub fn has_attempt_of(&self, task: u64) -> bool {
        self.common.attempts.has_any_of(task)
    }

    /// How the attempt ended, after which its ticket is spent. Until then it keeps `caller`.
    pub fn collect(&mut self, ticket: Ticket, caller: &C) -> Option<Ending<R>> {
        self.common.attempts.collect(ticket, caller)
    }

    /// Gives an attempt up. If it has not been sent, it never will be.
    pub fn cancel(&mut self, ticket: Ticket) {
        self.common.attempts.release(ticket);
    }

    /// Ends an attempt for `reason` if it has not been sent. Says whether nothing can come of it.
    pub fn recall(&mut self, ticket: Ticket, reason: R) -> bool {
        self.common.attempts.recall(ticket, reason)
    }

    /// Moves the callers whose attempts have ended to the empty `callers`.
    pub fn poll_ended(&mut self, callers: &mut Vec<C>) {
        debug_assert!(callers.is_empty());
        std::mem::swap(&mut self.common.attempts.ended, callers);
    }

    /// The next thing for the host to act on. Take them all before writing to any connection.
    pub fn poll_event(&mut self) -> Option<SessionEvent<R>> {
        self.common.events.pop_front()
    }

    /// Whether to dial, or to go on with a dial.
    pub fn wants_connection(&mut self) -> Option<DialNeed> {
        let Some(serving) = self.serving() else {
            let attempts = &mut self.common.attempts;
            let queued = attempts.front().is_some() || attempts.holds_any();
            if !queued {
                return None;
            }
            let has_callers = attempts.has_callers();
            return Some(if has_callers { DialNeed::ForCallers } else { DialNeed::ForSettling });
        };
        let asks = |role| self.connections.iter().any(|connection| connection.role == role);
        let about_silence =
            self.connections[serving].silence != Silence::None && self.asks_about_silence;
        let about_writes = self.common.attempts.holds_writes();
        ((about_silence && !asks(Role::Asking)) || (about_writes && !asks(Role::Paused)))
            .then_some(DialNeed::ForCallers)
    }

    /// Takes a new connection, whose handshake is done. `clustered` is what the server said of
    /// itself, and `spare_key` is a key of ours on it that does not exist.
    pub fn handle_connected(
        &mut self,
        clustered: bool,
        spare_key: &[u8],
        now: Instant,
    ) -> ConnectionId {
        self.last_id += 1;
        let mut new = Connection::new(ConnectionId(self.last_id), clustered, now);
        match self.serving().map(|at| &self.connections[at]) {
            None => new.serve(&mut self.common),
            Some(old) => {
                // A server under `CLIENT PAUSE WRITE` answers reads, so a write needs a write.
                let silent = old.silence != Silence::None;
                new.role = if silent { Role::Asking } else { Role::Paused };
                new.grace = silence::grace(now - old.silent_since().unwrap_or(now));
                new.ask(spare_key, !silent || old.awaits_write(), &self.common.settings, now);
            }
        }
        let id = new.id;
        self.connections.push(new);
        id
    }

    /// Takes word that the connection leads to a replica. It is kept when it gets `READONLY`.
    pub fn handle_replica(&mut self, id: ConnectionId) {
        if let Some(at) = self.index_of(id) {
            self.connections[at].replica = true;
        }
    }

    /// Takes a dial that failed.
    pub fn handle_unreachable(&mut self, reason: R) {
        // With nobody to ask, writes try their luck.
        if !self.connections.iter().any(|connection| connection.role == Role::Paused) {
            self.common.attempts.release_writes();
        }
        // One caller's suspicion is not the others' failure, while their connection takes requests.
        if self.serving().is_some_and(|at| self.connections[at].silence != Silence::Stalled) {
            return;
        }
        let mut failed_attempts = false;
        self.common.attempts.meet(&reason);
        self.common.attempts.sweep(|slot| {
            let fails = slot.stage == Stage::Queued && !slot.terms.kind.is_about_a_ledger();
            failed_attempts |= fails;
            fails.then(|| Fate::NotRun(reason.clone(), Price::Backoff))
        });
        self.common.events.push_back(SessionEvent::Unreachable { reason, failed_attempts });
    }

    /// Takes the whole replies off `input`, which is what the last call left and what came since.
    /// Unless it is to take `all`, it stops when enough callers have theirs for one turn.
    pub fn handle_input(
        &mut self,
        id: ConnectionId,
        input: &mut BytesMut,
        all: bool,
        now: Instant,
    ) -> Intake {
        let Some(at) = self.index_of(id) else { return Intake::default() };
        let connection = &mut self.connections[at];
        let (suspected, all) = (connection.silence, all || connection.role != Role::Serving);
        let before = self.common.window.map(|_| (connection.in_flight(), input.len()));
        let (intake, end) = connection.receive(input, all, &mut self.common, now);
        if let Some((in_flight, unread)) = before.filter(|_| connection.served) {
            let (replies, bytes) = (in_flight - connection.in_flight(), unread - input.len());
            self.common.window.take_if(|window| !window.handle_replies(replies, bytes, now));
        }
        self.shaky &= !intake.served;
        self.common.events.extend(connection.outlived_stall());
        for failed in self.common.failed.drain(..) {
            self.last_id += 1;
            let id = ConnectionId(self.last_id);
            self.common.events.push_back(SessionEvent::Doubt(id, failed.ledger.key().into()));
            self.doubts.push(Doubt::about(id, failed));
        }
        if connection.role == Role::Retired {
            if let Some(proof) = self.common.audits.of(id) {
                proof.raise(connection.ledger_state.acknowledged, connection.last_served);
            }
            let unanswered: Vec<_> = connection.batches().map(|(batch, _)| batch).collect();
            if let Some(doubt) = self.doubts.iter_mut().find(|it| it.id == id) {
                doubt.keep(&unanswered);
            }
        }
        match (end, connection.role) {
            (Some(end), _) => self.end(at, end, now),
            (None, Role::Serving) if suspected != connection.silence => self.stop_asking(now),
            (None, Role::Paused) if connection.is_idle() => self.resume_writes(at, now),
            (None, Role::Retired) if !connection.is_awaited(&mut self.common.attempts) => {
                self.end(at, End::Unwanted, now)
            }
            _ => {}
        }
        intake
    }

    /// Takes how many of a connection's bytes have left us in all. What lies beyond can't have run,
    /// so this must be up to date whenever anything else is handled.
    pub fn handle_written(&mut self, id: ConnectionId, total: u64, now: Instant) {
        let Some(at) = self.index_of(id) else { return };
        let suspected = self.connections[at].silence;
        self.connections[at].wrote(total, now);
        if suspected != self.connections[at].silence {
            self.stop_asking(now);
        }
    }

    /// Has a connection log in again with this `AUTH`, between its requests.
    pub fn handle_login(&mut self, id: ConnectionId, auth: &[&[u8]]) {
        if let Some(at) = self.index_of(id) {
            let request = self.connections[at].login.insert(Vec::new());
            resp::write_command(request, auth);
        }
    }

    /// Takes a connection that broke.
    pub fn handle_closed(&mut self, id: ConnectionId, reason: R, now: Instant) {
        if let Some(at) = self.index_of(id) {
            self.end(at, End::Broken(reason), now);
        }
    }

    /// Takes word that the server's role has moved elsewhere. What is in doubt is settled, and
    /// what is queued is routed again.
    pub fn handle_superseded(&mut self, now: Instant) {
        self.common.attempts.release_writes();
        while let Some(at) = self.connections.iter().position(|one| one.role != Role::Retired) {
            self.end(at, End::Superseded, now);
        }
        self.shaky = false;
        self.common.attempts.sweep(|slot| (slot.stage == Stage::Queued).then_some(Fate::Displaced));
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn poll_timeout(&self) -> Option<Instant> {
        let checks = self.connections.iter().filter_map(|connection| connection.next_check);
        checks.chain(self.common.attempts.next_deadline).min()
    }

    /// Ends what is late. Hand over all input first, since a reply beats any verdict.
    pub fn handle_timeout(&mut self, now: Instant) {
        let is_due = |one: &Connection| one.next_check.is_some_and(|check| check <= now);
        while let Some(at) = self.connections.iter().position(is_due) {
            match self.connections[at].check(&mut self.common, now) {
                Finding::Nothing => {}
                Finding::Answered if self.is_bound => self.leave_dead(at, now),
                Finding::Answered => self.replace_dead(at, now),
                Finding::Over(end) => self.end(at, end, now),
            }
        }
        if self.serving().is_some_and(|at| self.connections[at].silence == Silence::None) {
            self.stop_asking(now);
        }
        if self.common.attempts.next_deadline.is_some_and(|next| next <= now) {
            let late = || R::from(Symptom::Deadline);
            self.common
                .attempts
                .sweep(|slot| (slot.terms.deadline <= now).then(|| slot.cut(late())));
        }
    }

    /// Whether [`poll_transmit`](Self::poll_transmit) has something for the connection.
    pub fn can_transmit(&mut self, id: ConnectionId) -> bool {
        let Some(at) = self.index_of(id) else { return false };
        let connection = &self.connections[at];
        if connection.login.is_some() && connection.takes_requests() {
            return connection.may_log_in(&self.common.settings);
        }
        !connection.questions.is_empty()
            || (self.is_last_act(at) && connection.ledger_state.has_ledger())
            || slice::is_ready(connection, &mut self.common)
    }

    /// Whether the host should make sure that the connection is still open before it transmits.
    /// A bare write into a closed one would be unknown for nothing.
    pub fn is_wary(&mut self, id: ConnectionId, now: Instant) -> bool {
        let (at, front) = (self.index_of(id), self.common.attempts.front());
        at.map(|at| &self.connections[at]).zip(front).is_some_and(|(connection, (_, slot))| {
            connection.is_idle()
                && (slot.terms.kind == Kind::Bare || now - connection.last_sent >= pace::IDLE)
        })
    }

    /// Fills the empty `out` with what the connection sends next, which counts as sent from here
    /// on.
    pub fn poll_transmit(
        &mut self,
        id: ConnectionId,
        outgoing: &mut Outgoing,
        new_key: NewKey<'_>,
        now: Instant,
    ) {
        debug_assert!(outgoing.is_empty(), "flights are placed by the bytes before them");
        let Some(at) = self.index_of(id) else { return };
        let is_last_act = self.is_last_act(at);
        let (connection, common) = (&mut self.connections[at], &mut self.common);
        let out = &mut outgoing.bytes;
        out.append(&mut connection.questions);
        if connection.takes_requests() {
            if let Some(ledger) = self.leftover.take_if(|_| !common.attempts.holds_writes()) {
                debug_assert!(
                    !connection.ledger_state.has_ledger(),
                    "an armed connection would only queue it"
                );
                // A replica's word would not hold for the primary that comes after it.
                let audit = common.audits.open(now).find(|(_, proof)| proof.key() == ledger.key());
                if let Some((of, proof)) = audit.filter(|_| !connection.replica) {
                    connection.audit(*of, proof, out, now);
                }
                connection.delete(&ledger, out, now);
            }
            if is_last_act {
                connection.drop_ledger(out, now);
            }
            if connection.may_log_in(&common.settings) {
                connection.log_in(common, out, now);
            }
            match common.settings.ledger.guard {
                _ if connection.login.is_some() => {}
                Guard::Lua => self.slicer.fill(connection, common, out, new_key, now),
                Guard::Native => transact::fill(connection, common, outgoing, new_key, now),
            }
        }
        connection.transmitted(outgoing.len(), common.settings.timeout, now);
    }

    /// Takes a batch of one call that was lost on a connection outside the session, and settles it
    /// as one of its own.
    pub fn adopt(&mut self, lost: LostBatch<R>, terms: Terms, caller: C) -> Ticket {
        let LostBatch { ledger, batch, publishes, reason } = lost;
        let terms = Terms { kind: Kind::Protected, ..terms };
        let ticket = self.submit(terms, caller, |payload| payload.publishes = publishes);
        self.common.attempts.sent_elsewhere(ticket);
        self.last_id += 1;
        let (id, batches) = (ConnectionId(self.last_id), vec![(batch, vec![ticket])]);
        self.common.events.push_back(SessionEvent::Doubt(id, ledger.key().into()));
        self.doubts.push(Doubt::new(id, ledger, batches, reason, Price::Never));
        ticket
    }

    /// The next request that a doubt needs, to submit as [`Kind::Settle`]. First comes the fence,
    /// until [`handle_inquiry`](Self::handle_inquiry) has its answer, then the server's name if that
    /// matters, and last the ledger's deletion.
    pub fn next_inquiry(&mut self, id: ConnectionId, now: Instant) -> Option<Vec<u8>> {
        let at = self.doubts.iter().position(|doubt| doubt.id == id)?;
        let request = self.doubts[at].next_request(&mut self.common.attempts, now);
        if request.is_none() {
            self.doubts.remove(at);
            self.common.events.extend(self.common.audits.remove(id).map(SessionEvent::WritesLost));
        }
        request
    }

    /// Notes, before [`handle_inquiry`](Self::handle_inquiry), that sentinels or a cluster have named
    /// the server which answered. It then has the only copy of the data that will last.
    pub fn vouch_for_answer(&mut self, id: ConnectionId) {
        if let Some(doubt) = self.doubts.iter_mut().find(|doubt| doubt.id == id) {
            doubt.vouched_for = true;
        }
    }

    /// Takes the reply to an inquiry. `successor` names the server that gave it, if that took over
    /// from ours in a cluster's failover.
    pub fn handle_inquiry(&mut self, id: ConnectionId, reply: &Bytes, successor: Option<Arc<str>>) {
        let still_read = self.index_of(id).is_some();
        self.common
            .events
            .extend(self.common.audits.judge(id, reply).map(SessionEvent::WritesLost));
        let Some(doubt) = self.doubts.iter_mut().find(|doubt| doubt.id == id) else { return };
        let recovered = doubt.settle(reply, successor, still_read, &mut self.common.attempts);
        if recovered > 0 {
            self.shaky = false;
            self.common.events.push_back(SessionEvent::Recovered(recovered));
        }
    }

    /// Takes word that a connection broke with an inquiry on it. The next ones ask for less.
    pub fn handle_lost_inquiry(&mut self, id: ConnectionId) {
        if let Some(doubt) = self.doubts.iter_mut().find(|doubt| doubt.id == id) {
            doubt.request_lost();
        }
    }

    /// What shows whether a server has the writes that were acknowledged lately.
    pub fn proofs(&self, now: Instant) -> Vec<Proof> {
        let live = self.serving().and_then(|at| self.connections[at].proof(now));
        let left = self.common.audits.open(now).map(|(_, proof)| proof.clone());
        left.chain(live.filter(|proof| !proof.is_empty())).collect()
    }

    /// Has it delete its ledger once nothing is left to do.
    pub fn close(&mut self) {
        self.closing = true;
    }

    /// Whether it was closed, and has nothing left to do.
    pub fn is_finished(&self) -> bool {
        let serving = self.serving().map(|at| &self.connections[at]);
        self.is_drained()
            && serving.is_none_or(|one| one.is_idle() && !one.ledger_state.has_ledger())
    }

    /// Ends every attempt with what is true of it now, and forgets every connection and doubt.
    pub fn abandon(&mut self, reason: R) {
        self.common.attempts.release_writes();
        self.common.attempts.sweep(|slot| Some(slot.cut(reason.clone())));
        self.connections.clear();
        self.doubts.clear();
        self.common.events.clear();
    }

    /// Whether a connection serves.
    pub fn is_connected(&self) -> bool {
        self.serving().is_some()
    }

    fn is_drained(&self) -> bool {
        self.closing && self.doubts.is_empty() && !self.common.attempts.has_callers()
    }

    fn is_last_act(&self, at: usize) -> bool {
        self.is_drained() && self.connections[at].is_idle()
    }

    fn index_of(&self, id: ConnectionId) -> Option<usize> {
        self.connections.iter().position(|connection| connection.id == id)
    }

    fn serving(&self) -> Option<usize> {
        self.connections.iter().position(|connection| connection.role == Role::Serving)
    }

    fn stop_asking(&mut self, now: Instant) {
        while let Some(at) = self.connections.iter().position(|one| one.role == Role::Asking) {
            self.end(at, End::Unwanted, now);
        }
    }

    /// The connection at `new` was answered while the serving one stayed silent.
    fn replace_dead(&mut self, new: usize, now: Instant) {
        let mut new = self.connections.remove(new);
        debug_assert!(self.serving().is_some(), "asking ends with the serving connection");
        if let Some(old) = self.serving() {
            let verdict = if new.is_idle() { StallOutcome::Dead } else { StallOutcome::Paused };
            self.common.events.extend(self.connections[old].end_stall(verdict));
            self.end(old, End::Dead, now);
        }
        if new.is_idle() {
            new.serve(&mut self.common);
        } else {
            // Only its read was answered, so writes are paused. Reads get another connection, and
            // writes wait here, where they would not block it.
            new.role = Role::Paused;
            self.common.attempts.hold_writes();
        }
        self.connections.push(new);
    }

    /// The paused connection at `at` has had its write answered.
    fn resume_writes(&mut self, at: usize, now: Instant) {
        self.common.attempts.release_writes();
        match self.serving() {
            Some(_) => self.end(at, End::Unwanted, now),
            None => self.connections[at].serve(&mut self.common),
        }
    }

    /// Ends what the connection at `at` does now. A serving one that is still open is retired.
    fn end(&mut self, at: usize, end: End<R>, now: Instant) {
        let mut connection = self.connections.remove(at);
        let (id, role, reason) = (connection.id, connection.role, end.reason());
        if role == Role::Serving {
            self.retire(&mut connection, &end, now);
        }
        let attempts = &mut self.common.attempts;
        if role == Role::Serving
            && !self.is_bound
            && !matches!(end, End::Broken(_))
            && connection.is_awaited(attempts)
        {
            self.common.events.push_back(SessionEvent::Retired(id));
            self.connections.insert(at, connection);
        } else {
            connection.close(&reason, attempts);
            self.common.events.push_back(SessionEvent::Closed(id));
        }
        if role == Role::Serving && self.is_bound {
            attempts.sweep(|slot| Some(slot.cut(reason.clone())));
        }
        match (role, end) {
            (Role::Serving, _) => self.stop_asking(now),
            (Role::Asking, End::Broken(_) | End::Dead) => self.handle_unreachable(reason),
            // A server that says `BUSY` to the write, or hangs up on it, is not paused.
            (Role::Paused, End::Broken(_)) => self.common.attempts.release_writes(),
            _ => {}
        }
    }

    fn retire(&mut self, connection: &mut Connection, end: &End<R>, now: Instant) {
        let (Common { attempts, events, audits, window, .. }, reason) =
            (&mut self.common, end.reason());
        if matches!(end, End::Broken(_)) {
            *window = Window::after_loss(*window, connection.in_flight(), now);
        }
        if let Some(proof) = connection.proof(now) {
            connection.ledger_state.keep_for(AUDIT_TIME);
            audits.add(connection.id, proof);
        }
        let verdict =
            if matches!(end, End::Dead) { StallOutcome::Unanswered } else { StallOutcome::Closed };
        events.extend(connection.end_stall(verdict));
        let lost = matches!(end, End::Broken(_) | End::Dead) && connection.has_requests();
        // The size of a receipt says nothing against the server.
        let is_a_receipt = matches!(end, End::Broken(_)) && connection.only_settles();
        let lost = lost && !is_a_receipt;
        if lost && connection.silence != Silence::Stalled {
            events.push_back(SessionEvent::Lost(reason.clone()));
        }
        if matches!(end, End::Demoted) {
            events.push_back(SessionEvent::Demoted);
        }
        events.push_back(SessionEvent::Ended { served: connection.served });
        // Free only after good service, or a server that drops every request would get each twice.
        let price = if lost && self.shaky { Price::Budget } else { Price::Free };
        self.shaky |= lost;

        let Some(ledger) = connection.retire(end, price, attempts, now) else { return };
        let batches: Vec<_> = connection.batches().map(|(id, list)| (id, list.into())).collect();
        if batches.is_empty() {
            self.leftover = Some(ledger);
        } else {
            events.push_back(SessionEvent::Doubt(connection.id, ledger.key().into()));
            self.doubts.push(Doubt::new(connection.id, ledger, batches, reason, price));
        }
    }
}
