//! Batches with no reply, until their ledger has said what became of them.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;

use super::{
    ConnectionId, Ticket,
    attempts::{Attempts, Gap, Stage},
};
use crate::{
    ledger::{BatchId, LEFT_OUT, Ledger, Part, Refusal, Reply, Settlement, native::UNRECORDED},
    resp,
    unanswered::{Fate, Price, Symptom},
};

/// A batch that was answered with an error which does not say whether it ran, as a service's own.
pub(super) struct FailedBatch {
    pub(super) ledger: Ledger,
    pub(super) batch: (BatchId, Vec<Ticket>),
    pub(super) error: Refusal,
}

pub(super) struct Doubt<R> {
    pub(super) id: ConnectionId,
    /// `None` once its deletion was asked for.
    ledger: Option<Ledger>,
    /// Those with no reply and no settlement yet, in order.
    batches: Vec<(BatchId, Vec<Ticket>)>,
    /// The batches that the last fence asked about. Late replies may have answered the first since.
    asked: Vec<BatchId>,
    /// Attempts that the ledger lacks, for which it matters who its server now is.
    unproven: Vec<Ticket>,
    /// When that was last asked.
    asked_who: Option<Instant>,
    /// Whether the server that answered the fence is known to be ours, or to have taken over from it.
    pub(super) vouched_for: bool,
    /// The node that answered the fence, if it took over from ours.
    successor: Option<Arc<str>>,
    /// Why the connection was lost, and what a retry costs for that.
    reason: R,
    price: Price,
    /// Set where no connection was lost: see [`FailedBatch`].
    error: Option<Refusal>,
    /// Set once a request was lost, whose reply may have been too large.
    part: Option<Part>,
}

impl<R: Clone + From<Symptom>> Doubt<R> {
    pub(super) fn new(
        id: ConnectionId,
        ledger: Ledger,
        batches: Vec<(BatchId, Vec<Ticket>)>,
        reason: R,
        price: Price,
    ) -> Self {
        let (asked, unproven, successor, error) = Default::default();
        Self {
            id,
            ledger: Some(ledger),
            batches,
            asked,
            unproven,
            asked_who: None,
            vouched_for: false,
            successor,
            reason,
            price,
            error,
            part: None,
        }
    }

    pub(super) fn about(id: ConnectionId, failed: FailedBatch) -> Self {
        let FailedBatch { ledger, batch, error } = failed;
        let reason = Symptom::Garbled(format!("a batch failed: {}", error.error)).into();
        Self { error: Some(error), ..Self::new(id, ledger, vec![batch], reason, Price::Budget) }
    }

    /// Late replies have come, in order, for all but the `unanswered` batches.
    pub(super) fn keep(&mut self, unanswered: &[BatchId]) {
        self.batches.drain(..self.batches.len().saturating_sub(unanswered.len()));
        debug_assert!(unanswered.ends_with(&self.ids()), "a batch would never be settled");
    }

    /// The fence is asked for after the callers' deadlines too, so that no write arrives later
    /// than the server's return. A ledger that has expired is fenced by that.
    pub(super) fn next_request<C: Clone>(
        &mut self,
        attempts: &mut Attempts<C, R>,
        now: Instant,
    ) -> Option<Vec<u8>> {
        let (ledger, mut request) = (self.ledger.as_ref()?, Vec::new());
        self.unproven.retain(|&ticket| attempts.waiting(ticket).is_some());
        if !self.unproven.is_empty() {
            self.asked_who = Some(now);
            ledger.write_id_request(&mut request);
        } else if self.batches.is_empty() || ledger.has_expired(now) {
            self.batches.clear();
            self.ledger.take()?.write_delete(&mut request);
        } else {
            self.asked = self.ids();
            if let Some(part) = &mut self.part {
                let is_open = |&ticket: &Ticket| {
                    attempts.waiting(ticket).is_some_and(|slot| slot.stage == Stage::Sent)
                };
                let first = &self.batches[0].1;
                part.skip = first.iter().position(is_open).unwrap_or(first.len());
            }
            ledger.write_settle_for(&mut request, &self.asked, self.part);
        }
        Some(request)
    }

    /// The connection broke with the last request on it.
    pub(super) fn request_lost(&mut self) {
        let part = self.part.get_or_insert(Part { skip: 0, losses: 0, losses_in_a_row: 0 });
        part.losses = part.losses.saturating_add(1);
        part.losses_in_a_row = part.losses_in_a_row.saturating_add(1);
    }

    /// Ends attempts by the reply to the last request, and says how many got their replies. While
    /// their connection is `still_read`, those that would get none wait for the late one.
    pub(super) fn settle<C: Clone>(
        &mut self,
        reply: &Bytes,
        successor: Option<Arc<str>>,
        still_read: bool,
        attempts: &mut Attempts<C, R>,
    ) -> u64 {
        let Some(ledger) = &self.ledger else { return 0 };
        if !self.unproven.is_empty() {
            if resp::error_text(reply).is_none() {
                let is_same_server = ledger.was_opened_by(reply);
                let is_heir = self.asked_who.is_some_and(|at| ledger.was_inherited_by(reply, at));
                for ticket in std::mem::take(&mut self.unproven) {
                    let publishes = attempts.waiting(ticket).is_some_and(|it| it.payload.publishes);
                    if is_same_server || (is_heir && !publishes) {
                        self.never_ran(ticket, attempts);
                    } else {
                        self.no_reply(ticket, Gap::OtherServer, still_read, attempts);
                    }
                }
            }
            return 0;
        }
        let Some(settlements) = ledger.settlements(reply, &self.asked) else { return 0 };
        let (is_native, knows_server) = (ledger.transaction().is_some(), ledger.server().is_some());
        let may_be_elsewhere =
            !self.vouched_for && ledger.server().is_some_and(|it| it.is_reliable);
        let settlements =
            settlements.into_iter().skip(self.asked.len().saturating_sub(self.batches.len()));
        self.successor = successor;
        let mut recovered = 0;
        if let Some(part) = &mut self.part {
            part.losses_in_a_row = 0;
        }
        let (mut batches, mut settled) = (std::mem::take(&mut self.batches), 0);
        'batches: for ((id, tickets), settlement) in batches.iter().zip(settlements) {
            let mut ran = None;
            for (at, &ticket) in tickets.iter().enumerate() {
                let publishes = attempts.waiting(ticket).is_some_and(|it| it.payload.publishes);
                let gap = match &settlement {
                    Settlement::NeverRan if !publishes && !may_be_elsewhere => {
                        self.never_ran(ticket, attempts);
                        continue;
                    }
                    Settlement::NeverRan if knows_server => {
                        self.unproven.push(ticket);
                        continue;
                    }
                    Settlement::NeverRan => Gap::OtherServer,
                    Settlement::Unknown => Gap::LedgerGone,
                    Settlement::Ran(replies) => match replies.get(at) {
                        Some(reply) if reply == LEFT_OUT && !is_native => break 'batches,
                        Some(reply)
                            if is_native
                                && reply.chunks(UNRECORDED.len()).all(|it| it == UNRECORDED) =>
                        {
                            Gap::Unrecorded
                        }
                        Some(reply) if !Reply::is_lost(reply) => {
                            if let Some(writes) =
                                attempts.answer(ticket, reply.clone(), (ledger, *id), &mut ran)
                            {
                                ledger.tally().acknowledge(id.number(), writes);
                                recovered += 1;
                            }
                            continue;
                        }
                        _ => Gap::NotKept,
                    },
                };
                self.no_reply(ticket, gap, still_read, attempts);
            }
            settled += 1;
        }
        self.batches = batches.split_off(settled);
        recovered
    }

    fn never_ran<C: Clone>(&self, ticket: Ticket, attempts: &mut Attempts<C, R>) {
        let Some(slot) = attempts.waiting(ticket) else { return };
        let fate = match (&self.successor, &self.error) {
            (Some(node), _) => Fate::NotRunOn(self.reason.clone(), node.clone()),
            (None, None) => Fate::NotRun(self.reason.clone(), self.price),
            (None, Some(error)) if slot.payload.alone => Fate::Refused(error.clone()),
            // The error may have been another call's, or a passing one.
            (None, Some(_)) => {
                (slot.stage, slot.payload.alone) = (Stage::Queued, true);
                return attempts.requeue(&mut vec![ticket]);
            }
        };
        attempts.end(ticket, Err(fate));
    }

    fn no_reply<C: Clone>(
        &self,
        ticket: Ticket,
        gap: Gap,
        still_read: bool,
        attempts: &mut Attempts<C, R>,
    ) {
        let Some(slot) = attempts.waiting(ticket) else { return };
        slot.stage = Stage::Settled(gap);
        if !still_read {
            let fate = slot.cut(self.reason.clone());
            attempts.end(ticket, Err(fate));
        }
    }

    fn ids(&self) -> Vec<BatchId> {
        self.batches.iter().map(|(id, _)| *id).collect()
    }
}
