//! The batches of a lost connection, until their ledger has said what became of them.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;

use super::{
    Caller, ConnectionId, Ticket,
    attempts::{Attempts, Gap, Stage},
};
use crate::{
    ledger::{BatchId, Ledger, Reply, Verdict, native::UNRECORDED},
    unanswered::{Fate, Price, Symptom},
};

pub(super) struct Doubt<R> {
    pub(super) id: ConnectionId,
    /// `None` once its deletion was asked for.
    ledger: Option<Ledger>,
    /// Those with no reply and no verdict yet, in order.
    batches: Vec<(BatchId, Vec<Ticket>)>,
    /// The batches that the last fence asked about. Late replies may have answered the first since.
    asked: Vec<BatchId>,
    /// Why the connection was lost, and what a retry costs for that.
    reason: R,
    price: Price,
}

impl<R: Clone + From<Symptom>> Doubt<R> {
    pub(super) fn new(
        id: ConnectionId,
        ledger: Ledger,
        batches: Vec<(BatchId, Vec<Ticket>)>,
        reason: R,
        price: Price,
    ) -> Self {
        Self { id, ledger: Some(ledger), batches, asked: Vec::new(), reason, price }
    }

    /// Late replies have come, in order, for all but the `unanswered` batches.
    pub(super) fn keep(&mut self, unanswered: &[BatchId]) {
        self.batches.drain(..self.batches.len().saturating_sub(unanswered.len()));
        debug_assert!(unanswered.ends_with(&self.ids()), "a batch would never be settled");
    }

    /// The fence is asked for after the callers' deadlines too, so that no write arrives later
    /// than the server's return. A ledger that has expired is fenced by that.
    pub(super) fn next_request(&mut self, now: Instant) -> Option<Vec<u8>> {
        let (ledger, mut request) = (self.ledger.as_ref()?, Vec::new());
        if self.batches.is_empty() || ledger.has_expired(now) {
            self.batches.clear();
            self.ledger.take()?.write_delete(&mut request);
        } else {
            self.asked = self.ids();
            ledger.write_settle(&mut request, &self.asked);
        }
        Some(request)
    }

    /// Ends the attempts by the reply to the fence, and says how many got their replies. While
    /// their connection is `still_read`, those that would get none wait for the late one.
    pub(super) fn settle<C: Caller>(
        &mut self,
        reply: &Bytes,
        successor: Option<Arc<str>>,
        still_read: bool,
        attempts: &mut Attempts<C, R>,
    ) -> u64 {
        let Some(ledger) = &self.ledger else { return 0 };
        let Some(verdicts) = ledger.verdicts(reply, &self.asked) else { return 0 };
        let is_native = ledger.transaction().is_some();
        let verdicts =
            verdicts.into_iter().skip(self.asked.len().saturating_sub(self.batches.len()));
        let never_ran = match successor {
            Some(node) => Fate::NotRunOn(self.reason.clone(), node),
            None => Fate::NotRun(self.reason.clone(), self.price),
        };
        let mut recovered = 0;
        for ((_, tickets), verdict) in self.batches.drain(..).zip(verdicts) {
            for (at, ticket) in tickets.into_iter().enumerate() {
                let gap = match &verdict {
                    Verdict::NeverRan => {
                        attempts.end(ticket, Err(never_ran.clone()));
                        continue;
                    }
                    Verdict::Unknown => Gap::LedgerGone,
                    Verdict::Ran(replies) => match replies.get(at) {
                        Some(reply)
                            if is_native
                                && reply.chunks(UNRECORDED.len()).all(|it| it == UNRECORDED) =>
                        {
                            Gap::Unrecorded
                        }
                        Some(reply) if !Reply::is_lost(reply) => {
                            recovered += u64::from(attempts.end(ticket, Ok(reply.clone())));
                            continue;
                        }
                        _ => Gap::NotKept,
                    },
                };
                if let Some(slot) = attempts.waiting(ticket) {
                    slot.stage = Stage::Settled(gap);
                    if !still_read {
                        let fate = slot.cut(self.reason.clone());
                        attempts.end(ticket, Err(fate));
                    }
                }
            }
        }
        recovered
    }

    fn ids(&self) -> Vec<BatchId> {
        self.batches.iter().map(|(id, _)| *id).collect()
    }
}
