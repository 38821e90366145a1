//! The attempts that callers have handed to a session, and the queue of those not yet sent.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::pace::{FEW_WRITES, SHARED, SLICE};
use crate::{
    ledger::{BatchId, Ledger, Program, RanBatch},
    unanswered::{Fate, Price, Symptom, Unanswered},
};

/// A slot keeps a request buffer up to this size for its next attempt.
const KEPT_CAPACITY: usize = 2048;

/// What a request is, which decides what its loss means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// RESP that is harmless to repeat.
    Read,
    /// RESP that must not be repeated.
    Bare,
    /// An item of a batch, for the session's guard.
    Protected,
    /// RESP that fences a ledger. It goes first, and waits through failed dials.
    Settle,
    /// RESP that reads a ledger. It goes as a fence does, and its reply says nothing of how well the
    /// server serves.
    Audit,
}

impl Kind {
    /// Whether it is redonce's own, so that no caller waits for it.
    pub(super) fn is_about_a_ledger(self) -> bool {
        matches!(self, Self::Settle | Self::Audit)
    }
}

/// The terms of one attempt.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// What its request is.
    pub kind: Kind,
    /// The name of its command, for the log.
    pub command: &'static str,
    /// Whether `ASKING` goes before it.
    pub asking: bool,
    /// Whether it was routed by slot. If the server turns out to be in a cluster, it must be.
    pub routed: bool,
    /// Whether it takes the ledger away, as `FLUSHALL` does.
    pub flushes: bool,
    /// How many commands it holds.
    pub weight: u32,
    /// How many retries its call has left. A read may wait one more timeout in place of each.
    pub retries: u32,
    /// How much silence its caller takes before the connection is suspected.
    pub timeout: Duration,
    /// When it ends, whatever has happened.
    pub deadline: Instant,
}

/// What an attempt sends.
#[derive(Default)]
pub struct Payload {
    /// RESP, or a batch's item.
    pub bytes: Vec<u8>,
    /// The task that sends it. One task's attempts keep their order. Zero is redonce itself.
    pub task: u64,
    /// How many replies the RESP gets.
    pub replies: usize,
    /// The program that the item needs, if it is a group.
    pub program: Option<Arc<Program>>,
    /// The slot of a native item's keys, where its ledger must be in the same.
    pub slot: Option<u16>,
    /// Whether a user's script words some of the replies, so that their errors prove nothing.
    pub scripted: bool,
    /// Whether it may publish a message, which a server that loses the write does not take back.
    pub publishes: bool,
    /// Whether it gets a batch of its own, since the last one that it was in failed as a whole.
    pub(super) alone: bool,
    /// Whether it is reads whose caller takes just the first replies, if those are large already.
    pub divisible: bool,
    /// How many of a guarded item's commands are writes.
    pub writes: u32,
    /// Set if its caller wants to learn in which batch it ran.
    pub ran_in: Option<Arc<OnceLock<Arc<RanBatch>>>>,
    /// Whether that caller goes on to wait for replicas. Its ledger is then kept until its deadline,
    /// and the caller counts its `writes` as acknowledged, where otherwise the session does.
    pub waits_for_replicas: bool,
    /// Where a large item's bytes have moved, once it was sent.
    shared: Option<Bytes>,
}

/// A payload's bytes, as they are sent. It keeps them, since they may have to go again.
#[derive(Clone, Copy)]
pub(super) enum Item<'a> {
    Small(&'a [u8]),
    Shared(&'a Bytes),
}

impl std::ops::Deref for Item<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Small(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

impl Payload {
    pub(super) fn len(&self) -> usize {
        self.shared.as_ref().map_or(self.bytes.len(), Bytes::len)
    }

    pub(super) fn share(&mut self) -> Item<'_> {
        if self.bytes.len() >= SHARED {
            self.shared = Some(std::mem::take(&mut self.bytes).into());
        }
        self.shared.as_ref().map_or(Item::Small(&self.bytes), Item::Shared)
    }
}

/// How an attempt ended. Several replies come back to back.
pub type Ending<R> = Result<Bytes, Box<Unanswered<R>>>;

/// Names one attempt. It goes stale when the attempt is collected or cancelled, so nobody gets
/// another's reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    index: u32,
    generation: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Queued,
    Sent,
    /// Settling brought no reply, so only the late one can.
    Settled(Gap),
    /// It has ended, or the slot is free.
    Over,
}

/// Why settling brought no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gap {
    LedgerGone,
    OtherServer,
    NotKept,
    Unrecorded,
}

pub(super) struct Slot<C, R> {
    generation: u32,
    pub(super) stage: Stage,
    pub(super) terms: Terms,
    pub(super) payload: Payload,
    /// See [`Unanswered::met`].
    pub(super) met: Option<R>,
    caller: Option<C>,
    ending: Option<Ending<R>>,
}

impl<C, R: From<Symptom>> Slot<C, R> {
    /// Whether it still holds the attempt that `ticket` names, with no ending yet.
    fn waits_for(&self, ticket: Ticket) -> bool {
        self.generation == ticket.generation && self.stage != Stage::Over
    }

    /// What is true if it is cut short now.
    pub(super) fn cut(&self, reason: R) -> Fate<R> {
        match (self.stage, self.terms.kind) {
            (Stage::Settled(Gap::NotKept), _) => Fate::Unknown(Symptom::ReplyNotKept.into()),
            (Stage::Settled(Gap::Unrecorded), _) => Fate::Unknown(Symptom::ReplyUnrecorded.into()),
            (Stage::Settled(Gap::LedgerGone), _) => Fate::Unknown(Symptom::LedgerGone.into()),
            (Stage::Settled(Gap::OtherServer), _) => Fate::Unknown(Symptom::OtherServer.into()),
            (Stage::Sent, Kind::Bare | Kind::Protected) => Fate::Unknown(reason),
            _ => Fate::NotRun(reason, Price::Never),
        }
    }

    #[inline(always)]
    fn end(&mut self, ending: Result<Bytes, Fate<R>>, ended: &mut Vec<C>) {
        let ending = ending.map_err(|fate| Box::new(Unanswered { fate, met: self.met.take() }));
        (self.stage, self.ending) = (Stage::Over, Some(ending));
        if let Some(caller) = self.caller.take() {
            ended.push(caller);
        }
    }
}

pub(super) struct Attempts<C, R> {
    slots: Vec<Slot<C, R>>,
    free: Vec<u32>,
    /// May hold stale tickets, which are skipped: that is how a cancelled attempt is never sent.
    queue: VecDeque<Ticket>,
    /// While the server takes no writes: those that reached the head of the queue, in order.
    held: Option<Vec<Ticket>>,
    /// Those that are not in the queue yet, in order, each with the gate that it stands behind.
    gated: Vec<(u64, Ticket)>,
    /// No waiting attempt has an earlier deadline.
    pub(super) next_deadline: Option<Instant>,
    /// The callers who have yet to be told that their attempts have ended.
    pub(super) ended: Vec<C>,
}

impl<C: Clone, R: From<Symptom>> Attempts<C, R> {
    pub(super) fn new() -> Self {
        let (slots, free, queue, gated, ended) = Default::default();
        Self { slots, free, queue, held: None, gated, next_deadline: None, ended }
    }

    #[inline(always)]
    pub(super) fn insert(
        &mut self,
        terms: Terms,
        caller: C,
        encode: impl FnOnce(&mut Payload),
    ) -> Ticket {
        let index = self.free.pop().unwrap_or_else(|| self.grow(terms));
        let slot = &mut self.slots[index as usize];
        debug_assert!(slot.stage == Stage::Over && slot.payload.bytes.is_empty());
        slot.terms = terms;
        encode(&mut slot.payload);
        (slot.stage, slot.caller) = (Stage::Queued, Some(caller));
        let ticket = Ticket { index, generation: slot.generation };

        if self.next_deadline.is_none_or(|next| terms.deadline < next) {
            self.next_deadline = Some(terms.deadline);
        }
        // While nothing is sent, callers who come and go would fill the queue with stale tickets.
        if self.queue.len() > 2 * self.slots.len() {
            self.queue.retain(|queued| self.slots[queued.index as usize].waits_for(*queued));
        }
        match terms.kind {
            Kind::Settle | Kind::Audit => self.queue.push_front(ticket),
            _ => self.queue.push_back(ticket),
        }
        ticket
    }

    fn grow(&mut self, terms: Terms) -> u32 {
        let (stage, payload) = (Stage::Over, Payload::default());
        let (met, caller, ending) = (None, None, None);
        self.slots.push(Slot { generation: 0, stage, terms, payload, met, caller, ending });
        self.slots.len() as u32 - 1
    }

    #[inline(always)]
    pub(super) fn collect(&mut self, ticket: Ticket, caller: &C) -> Option<Ending<R>> {
        match self.waiting(ticket) {
            Some(slot) => slot.caller = Some(caller.clone()),
            None => return self.release(ticket),
        }
        None
    }

    #[inline(always)]
    pub(super) fn release(&mut self, ticket: Ticket) -> Option<Ending<R>> {
        let slot = &mut self.slots[ticket.index as usize];
        debug_assert_eq!(slot.generation, ticket.generation, "a ticket is spent only once");
        slot.generation = slot.generation.wrapping_add(1);
        slot.payload.bytes.clear();
        if slot.payload.bytes.capacity() > KEPT_CAPACITY {
            slot.payload.bytes = Vec::new();
        }
        let Payload { program, slot: keys_slot, scripted, divisible, shared, .. } =
            &mut slot.payload;
        (*program, *keys_slot, *scripted, *divisible, *shared) = (None, None, false, false, None);
        (slot.payload.publishes, slot.payload.alone) = (false, false);
        (slot.payload.task, slot.payload.writes, slot.payload.ran_in) = (0, 0, None);
        slot.payload.waits_for_replicas = false;
        (slot.stage, slot.caller, slot.met) = (Stage::Over, None, None);
        self.free.push(ticket.index);
        slot.ending.take()
    }

    /// The slot, if its caller still waits.
    pub(super) fn waiting(&mut self, ticket: Ticket) -> Option<&mut Slot<C, R>> {
        Some(&mut self.slots[ticket.index as usize]).filter(|slot| slot.waits_for(ticket))
    }

    /// Ends an attempt, and says whether it was still waiting. The first ending wins.
    #[inline(always)]
    pub(super) fn end(&mut self, ticket: Ticket, ending: Result<Bytes, Fate<R>>) -> bool {
        let slot = &mut self.slots[ticket.index as usize];
        let waits = slot.waits_for(ticket);
        if waits {
            slot.end(ending, &mut self.ended);
        }
        waits
    }

    /// Ends an attempt with its `reply` from a batch, if it was still waiting. Gives the number of
    /// writes which that acknowledges. `ran` is shared by the batch's attempts.
    #[inline(always)]
    pub(super) fn answer(
        &mut self,
        ticket: Ticket,
        reply: Bytes,
        (ledger, batch): (&Ledger, BatchId),
        ran: &mut Option<Arc<RanBatch>>,
    ) -> Option<u32> {
        let slot = &mut self.slots[ticket.index as usize];
        if !slot.waits_for(ticket) {
            return None;
        }
        slot.end(Ok(reply), &mut self.ended);
        let Some(ran_in) = &slot.payload.ran_in else { return Some(slot.payload.writes) };
        let new = || Arc::new(RanBatch::new(ledger, batch));
        ran_in.get_or_init(|| ran.get_or_insert_with(new).clone());
        Some(if slot.payload.waits_for_replicas { 0 } else { slot.payload.writes })
    }

    pub(super) fn recall(&mut self, ticket: Ticket, reason: R) -> bool {
        let slot = &self.slots[ticket.index as usize];
        if slot.generation != ticket.generation {
            return true;
        }
        slot.stage == Stage::Queued && self.end(ticket, Err(Fate::NotRun(reason, Price::Never)))
    }

    /// Ends each waiting attempt that `judge` gives a fate, and finds the next deadline.
    pub(super) fn sweep(&mut self, mut judge: impl FnMut(&mut Slot<C, R>) -> Option<Fate<R>>) {
        self.next_deadline = None;
        for slot in self.slots.iter_mut().filter(|slot| slot.stage != Stage::Over) {
            if let Some(fate) = judge(slot) {
                slot.end(Err(fate), &mut self.ended);
            } else if self.next_deadline.is_none_or(|next| slot.terms.deadline < next) {
                self.next_deadline = Some(slot.terms.deadline);
            }
        }
    }

    /// Notes something that went wrong for all who wait.
    pub(super) fn meet(&mut self, reason: &R)
    where
        R: Clone,
    {
        for slot in self.slots.iter_mut().filter(|slot| slot.stage != Stage::Over) {
            slot.met.get_or_insert_with(|| reason.clone());
        }
    }

    /// The next attempt to send.
    #[inline(always)]
    pub(super) fn front(&mut self) -> Option<(Ticket, &mut Slot<C, R>)> {
        loop {
            let ticket = *self.queue.front()?;
            let slot = &self.slots[ticket.index as usize];
            match &mut self.held {
                _ if !slot.waits_for(ticket) => {}
                Some(held) if slot.terms.kind != Kind::Read => {
                    if held.len() > 2 * self.slots.len() {
                        held.retain(|held| self.slots[held.index as usize].waits_for(*held));
                    }
                    held.push(ticket);
                }
                _ => return Some((ticket, &mut self.slots[ticket.index as usize])),
            }
            self.queue.pop_front();
        }
    }

    pub(super) fn pop_front(&mut self) {
        self.queue.pop_front();
    }

    /// The attempts to send, in their order.
    pub(super) fn queued(&self) -> impl Iterator<Item = &Slot<C, R>> {
        self.queue.iter().filter_map(|&ticket| {
            Some(&self.slots[ticket.index as usize]).filter(|slot| slot.waits_for(ticket))
        })
    }

    /// Puts attempts that did not run back at the head of the queue, in their order.
    pub(super) fn requeue(&mut self, tickets: &mut Vec<Ticket>) {
        tickets.drain(..).rev().for_each(|ticket| self.queue.push_front(ticket));
    }

    /// Takes the newest attempt, which was sent by another way, out of the queue.
    pub(super) fn sent_elsewhere(&mut self, ticket: Ticket) {
        let newest = self.queue.pop_back();
        debug_assert_eq!(newest, Some(ticket));
        self.slots[ticket.index as usize].stage = Stage::Sent;
    }

    /// Takes the newest attempt out of the queue, until `gate` opens.
    pub(super) fn put_behind(&mut self, gate: u64, ticket: Ticket) {
        let Self { slots, queue, gated, .. } = self;
        let newest = queue.pop_back();
        debug_assert_eq!(newest, Some(ticket));
        // A gate never opens if all who stood behind it have given up.
        if gated.len() > 2 * slots.len() {
            gated.retain(|(_, it)| slots[it.index as usize].waits_for(*it));
        }
        gated.push((gate, ticket));
    }

    pub(super) fn open(&mut self, gate: u64) {
        let freed = self.gated.extract_if(.., |(behind, _)| *behind == gate);
        self.queue.extend(freed.map(|(_, ticket)| ticket));
    }

    pub(super) fn has_any_of(&self, task: u64) -> bool {
        let is_its = |slot: &Slot<C, R>| slot.stage != Stage::Over && slot.payload.task == task;
        self.len() > 0 && self.slots.iter().any(is_its)
    }

    /// From now on only reads reach the head of the queue.
    pub(super) fn hold_writes(&mut self) {
        self.held.get_or_insert_default();
    }

    pub(super) fn release_writes(&mut self) {
        if let Some(mut held) = self.held.take() {
            self.requeue(&mut held);
        }
    }

    pub(super) fn holds_writes(&self) -> bool {
        self.held.is_some()
    }

    /// Whether a write that somebody waits for is being held.
    pub(super) fn holds_any(&self) -> bool {
        self.held.iter().flatten().any(|&held| self.slots[held.index as usize].waits_for(held))
    }

    /// If the queue is a slice of reads with a few writes among them, moves those to the empty
    /// `aside`. A task's read never passes that task's own write.
    pub(super) fn set_writes_aside(&mut self, aside: &mut Vec<Ticket>) {
        let Self { slots, queue, .. } = self;
        let (slot_of, mut reads) = (|ticket: &Ticket| &slots[ticket.index as usize], 0);
        let suits = |ticket: &Ticket| {
            let slot = slot_of(ticket);
            match slot.terms.kind {
                _ if !slot.waits_for(*ticket) => true,
                Kind::Protected => {
                    aside.push(*ticket);
                    aside.len() < FEW_WRITES
                }
                Kind::Read => {
                    reads += 1;
                    aside.iter().all(|write| slot_of(write).payload.task != slot.payload.task)
                }
                Kind::Bare | Kind::Settle | Kind::Audit => false,
            }
        };
        if queue.len() > SLICE || !queue.iter().all(suits) || reads <= aside.len() {
            return aside.clear();
        }
        let mut writes = aside.iter().peekable();
        queue.retain(|ticket| writes.next_if_eq(&ticket).is_none());
    }

    /// How many attempts hold a slot.
    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Whether anyone waits, but for settling.
    pub(super) fn has_callers(&self) -> bool {
        self.slots
            .iter()
            .any(|slot| slot.stage != Stage::Over && !slot.terms.kind.is_about_a_ledger())
    }
}
