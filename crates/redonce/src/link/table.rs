//! The attempts that callers have handed to a link, and the queue of those not yet sent.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

use bytes::Bytes;
use redonce_core::ledger::Program;

use super::{
    Miss,
    pace::{FEW_WRITES, SLICE},
};
use crate::{Cause, error::Fault};

/// A slot keeps a request buffer up to this size for its next attempt.
const KEPT_CAPACITY: usize = 2048;

/// What a request is, which decides what its loss means.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    /// RESP that is harmless to repeat.
    Read,
    /// RESP that must not be repeated.
    Bare,
    /// Part of a batch.
    Protected,
    /// RESP that fences a ledger. It goes first, and waits through failed dials.
    Settle,
}

/// One attempt, apart from its payload.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Job {
    pub(crate) kind: Kind,
    /// Whether `ASKING` goes before it.
    pub(crate) asking: bool,
    /// Whether it was routed by slot. If the server turns out to be in a cluster, it must be.
    pub(crate) routed: bool,
    /// Whether it takes the ledger away, as `FLUSHALL` does.
    pub(crate) flushes: bool,
    /// How many commands it holds.
    pub(crate) weight: u32,
    pub(crate) timeout: Duration,
    pub(crate) deadline: Instant,
}

/// What an attempt sends.
#[derive(Default)]
pub(crate) struct Payload {
    pub(crate) bytes: Vec<u8>,
    /// How many replies it gets.
    pub(crate) replies: usize,
    /// The program that it needs, if it is a group.
    pub(crate) program: Option<Arc<Program>>,
}

/// How an attempt ended. The box keeps the usual end, a reply, cheap to move.
pub(crate) type Ending = Result<Bytes, Box<Miss>>;

/// Names one attempt. It goes stale when the attempt ends, so nobody gets another's reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket {
    index: u32,
    generation: u32,
}

pub(super) enum Stage {
    Free,
    Queued,
    Sent,
    Done,
}

pub(super) struct Slot {
    generation: u32,
    pub(super) stage: Stage,
    pub(super) job: Job,
    pub(super) payload: Payload,
    /// What it has met so far, to name if the deadline ends it.
    pub(super) met: Option<Cause>,
    waker: Option<Waker>,
    /// Set from `Stage::Done` on.
    ending: Option<Ending>,
}

impl Slot {
    fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Queued | Stage::Sent)
    }

    /// Whether it still holds the attempt that `ticket` names, with no result yet.
    #[inline]
    fn waits_for(&self, ticket: Ticket) -> bool {
        self.generation == ticket.generation && self.is_waiting()
    }

    fn is_for_task_of(&self, other: &Self) -> bool {
        self.waker.as_ref().zip(other.waker.as_ref()).is_some_and(|(a, b)| a.will_wake(b))
    }

    /// What is true if it ends now, with no settling.
    pub(super) fn abandoned(&self, fault: Fault) -> Miss {
        match (&self.stage, &self.job.kind) {
            (Stage::Sent, Kind::Bare | Kind::Protected) => Miss::unknown(fault, self.met),
            _ => Miss::ended(fault, self.met),
        }
    }
}

#[derive(Default)]
pub(super) struct Table {
    slots: Vec<Slot>,
    free: Vec<u32>,
    /// May hold stale tickets, which are skipped: that is how a dropped call is never sent.
    queue: VecDeque<Ticket>,
    /// No waiting attempt has an earlier deadline.
    pub(super) next_deadline: Option<Instant>,
}

impl Table {
    /// `encode` fills an empty payload.
    #[inline(always)]
    pub(super) fn insert(
        &mut self,
        job: Job,
        waker: Waker,
        encode: impl FnOnce(&mut Payload),
    ) -> Ticket {
        let (first, deadline) = (matches!(job.kind, Kind::Settle), job.deadline);
        let index = self.free.pop().unwrap_or_else(|| self.grow(job));
        let slot = &mut self.slots[index as usize];
        slot.job = job;
        encode(&mut slot.payload);
        (slot.stage, slot.met, slot.waker) = (Stage::Queued, None, Some(waker));
        let ticket = Ticket { index, generation: slot.generation };

        if self.next_deadline.is_none_or(|next| deadline < next) {
            self.next_deadline = Some(deadline);
        }
        if self.queue.len() > 2 * self.slots.len() {
            let slots = &self.slots;
            self.queue
                .retain(|queued| slots[queued.index as usize].generation == queued.generation);
        }
        match first {
            true => self.queue.push_front(ticket),
            false => self.queue.push_back(ticket),
        }
        ticket
    }

    #[inline(always)]
    fn grow(&mut self, job: Job) -> u32 {
        let (stage, payload) = (Stage::Free, Payload::default());
        self.slots.push(Slot {
            generation: 0,
            stage,
            job,
            payload,
            met: None,
            waker: None,
            ending: None,
        });
        self.slots.len() as u32 - 1
    }

    /// The attempt's result, which frees its slot. Until there is one, `waker` is kept.
    #[inline]
    pub(super) fn collect(&mut self, ticket: Ticket, waker: &Waker) -> Option<Ending> {
        let slot = &mut self.slots[ticket.index as usize];
        if slot.is_waiting() {
            slot.waker = Some(waker.clone());
            return None;
        }
        self.release(ticket)
    }

    #[inline]
    pub(super) fn release(&mut self, ticket: Ticket) -> Option<Ending> {
        let slot = &mut self.slots[ticket.index as usize];
        slot.generation = slot.generation.wrapping_add(1);
        slot.waker = None;
        slot.payload.bytes.clear();
        if slot.payload.bytes.capacity() > KEPT_CAPACITY {
            slot.payload.bytes = Vec::new();
        }
        slot.payload.program = None;
        self.free.push(ticket.index);
        slot.stage = Stage::Free;
        slot.ending.take()
    }

    /// The slot, if its caller still waits.
    #[inline]
    pub(super) fn waiting(&mut self, ticket: Ticket) -> Option<&mut Slot> {
        let slot = &mut self.slots[ticket.index as usize];
        slot.waits_for(ticket).then_some(slot)
    }

    /// Gives an attempt its result, unless it has one or is gone. The first result wins.
    #[inline]
    pub(super) fn finish(&mut self, ticket: Ticket, result: Ending) -> Option<Waker> {
        let slot = self.waiting(ticket)?;
        (slot.stage, slot.ending) = (Stage::Done, Some(result));
        slot.waker.take()
    }

    /// The next attempt to send.
    #[inline]
    pub(super) fn front(&mut self) -> Option<(Ticket, &mut Slot)> {
        loop {
            let ticket = *self.queue.front()?;
            if self.waiting(ticket).is_some() {
                return Some((ticket, &mut self.slots[ticket.index as usize]));
            }
            self.queue.pop_front();
        }
    }

    /// The attempts to send, in their order.
    pub(super) fn queued(&self) -> impl Iterator<Item = &Slot> {
        self.queue.iter().filter_map(|ticket| {
            let slot = &self.slots[ticket.index as usize];
            slot.waits_for(*ticket).then_some(slot)
        })
    }

    #[inline]
    pub(super) fn pop_front(&mut self) {
        self.queue.pop_front();
    }

    /// If the queue is a slice of reads with a few writes among them, moves those to the empty
    /// `aside`. A task's read never passes that task's own write.
    pub(super) fn set_writes_aside(&mut self, aside: &mut Vec<Ticket>) {
        let Self { slots, queue, .. } = self;
        let (slot_of, mut reads) = (|ticket: &Ticket| &slots[ticket.index as usize], 0);
        let suits = |ticket: &Ticket| {
            let slot = slot_of(ticket);
            match slot.job.kind {
                _ if !slot.waits_for(*ticket) => true,
                Kind::Protected => {
                    aside.push(*ticket);
                    aside.len() < FEW_WRITES
                }
                Kind::Read => {
                    reads += 1;
                    !aside.iter().any(|write| slot.is_for_task_of(slot_of(write)))
                }
                Kind::Bare | Kind::Settle => false,
            }
        };
        if queue.len() > SLICE || !queue.iter().all(suits) || reads <= aside.len() {
            return aside.clear();
        }
        let mut writes = aside.iter().peekable();
        queue.retain(|ticket| writes.next_if_eq(&ticket).is_none());
    }

    /// Puts attempts that did not run back at the head of the queue, in their order.
    pub(super) fn requeue(&mut self, tickets: &mut Vec<Ticket>) {
        tickets.drain(..).rev().for_each(|ticket| self.queue.push_front(ticket));
    }

    /// Ends each waiting attempt for which `judge` has a verdict, and finds the next deadline.
    pub(super) fn sweep(
        &mut self,
        wakers: &mut Vec<Waker>,
        mut judge: impl FnMut(&mut Slot) -> Option<Miss>,
    ) {
        self.next_deadline = None;
        for slot in self.slots.iter_mut().filter(|slot| slot.is_waiting()) {
            if let Some(miss) = judge(slot) {
                (slot.stage, slot.ending) = (Stage::Done, Some(Err(miss.into())));
                wakers.extend(slot.waker.take());
            } else if self.next_deadline.is_none_or(|next| slot.job.deadline < next) {
                self.next_deadline = Some(slot.job.deadline);
            }
        }
    }

    /// How many attempts hold a slot.
    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// Whether anyone but a settler waits.
    pub(super) fn has_callers(&self) -> bool {
        self.slots.iter().any(|slot| slot.is_waiting() && !matches!(slot.job.kind, Kind::Settle))
    }
}
