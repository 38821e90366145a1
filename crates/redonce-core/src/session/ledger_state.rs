//! A connection's ledger from its opening to its end, and what each batch's answer means for it.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{
    Common, Kind, NewKey, SessionEvent, Ticket,
    attempts::{Slot, Stage},
    doubt::FailedBatch,
    write_check::WriteCheck,
};
use crate::{
    ledger::{
        self, BatchId, BatchReply, Guard, Identity, Ledger, Opening, Proof, Refusal,
        native::{self, Landing},
    },
    resp::Frames,
    unanswered::{Fate, Symptom},
};

/// Past this, the server is evicting each ledger as soon as it is opened.
const MAX_STILLBORN: u32 = 8;
/// How long a server that has refused to open a ledger is spared the next opening, with its probes.
const RESPITE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LedgerPhase {
    Opening,
    Live,
    /// It was only a trial, refused a batch, or was flushed. It is replaced once its batches are answered.
    Spent,
}

#[derive(Default)]
pub(super) struct LedgerState {
    ledger: Option<(Ledger, LedgerPhase)>,
    /// The slot that its ledger was made for, if any.
    slot: Option<u16>,
    /// The latest batch of that ledger whose callers were told that it ran.
    pub(super) acknowledged: Option<BatchId>,
    /// What a late reply is read by, once its ledger has gone to be settled.
    handed_over: Option<Ledger>,
    /// Attempts of refused batches, which go first under the next ledger.
    pub(super) reissue: Vec<Ticket>,
    /// How many ledgers in a row were gone before their first batch.
    stillborn: u32,
    /// Why the last opening was refused, and until when that stands for the next.
    refusal: Option<(Refusal, Instant)>,
    /// Whether the last opening on its connection succeeded.
    passed_trial: bool,
    identity: Identity,
    /// Whether its connection has shown that one server holds all the keys that it is sent.
    tested: bool,
    /// Whether its server says that it is a cluster's node, which may still have shards behind it.
    clustered: bool,
    write_check: WriteCheck,
    /// Whether its connection sends nothing more.
    retired: bool,
}

// Its ledger's life.
impl LedgerState {
    pub(super) fn new(clustered: bool) -> Self {
        Self { clustered, ..Self::default() }
    }

    pub(super) fn has_ledger(&self) -> bool {
        self.ledger.is_some()
    }

    pub(super) fn is_opening(&self) -> bool {
        matches!(self.ledger, Some((_, LedgerPhase::Opening)))
            || self.write_check == WriteCheck::Awaited
    }

    /// Whether its ledger can take a batch now.
    pub(super) fn has_room(&self) -> bool {
        matches!(&self.ledger, Some((ledger, LedgerPhase::Live)) if ledger.has_room())
            && self.write_check != WriteCheck::Awaited
    }

    /// Whether its ledger takes no more batches, and has answered all.
    pub(super) fn is_spent(&self) -> bool {
        matches!(&self.ledger, Some((ledger, LedgerPhase::Spent)) if ledger.is_idle())
    }

    /// Whether a write has to wait for replies before it can go in a batch.
    pub(super) fn is_busy(&self) -> bool {
        self.has_ledger() && !self.has_room() && !self.is_spent()
    }

    /// Whether its ledger is idle, and too old for a batch or in another slot than `slot`.
    pub(super) fn is_unfit(&self, slot: Option<u16>, now: Instant) -> bool {
        let Some((ledger, LedgerPhase::Live)) = &self.ledger else { return false };
        ledger.is_idle() && (ledger.is_fading(now) || slot != self.slot)
    }

    /// Appends the opening of a ledger, and says how many replies that gets.
    pub(super) fn open(
        &mut self,
        settings: &ledger::LedgerSettings,
        new_key: NewKey<'_>,
        slot: Option<u16>,
        out: &mut Vec<u8>,
        now: Instant,
    ) -> Result<usize, Refusal> {
        self.heed_refusal(now)?;
        let tests = self.passed_trial && self.needs_shard_test(settings, slot);
        let opening = match self.passed_trial {
            false => Opening::Trial,
            true if tests && !self.clustered => Opening::WithShardTest,
            true => Opening::Plain,
        };
        let (ledger, mut replies) =
            Ledger::open(out, new_key(slot)?, settings, opening, self.identity.request(), now);
        if tests && self.clustered {
            replies += ledger.write_cluster_test(out, || new_key(None).ok());
        }
        (self.ledger, self.slot) = (Some((ledger, LedgerPhase::Opening)), slot);
        self.acknowledged = None;
        Ok(replies)
    }

    /// Appends the check that goes ahead of a batch on Redis 6, if one is due, and says whether it has.
    pub(super) fn check_writes(
        &mut self,
        out: &mut Vec<u8>,
        now: Instant,
    ) -> Result<bool, Refusal> {
        let Some((ledger, LedgerPhase::Live)) = &self.ledger else { return Ok(false) };
        if ledger.lua_asks_the_acl() || ledger.transaction().is_some() {
            return Ok(false);
        }
        self.heed_refusal(now)?;
        Ok(self.write_check.write(out, ledger.key(), now))
    }

    fn heed_refusal(&self, now: Instant) -> Result<(), Refusal> {
        match &self.refusal {
            Some((refusal, until)) if now < *until => Err(refusal.clone()),
            _ => Ok(()),
        }
    }

    fn needs_shard_test(&self, settings: &ledger::LedgerSettings, slot: Option<u16>) -> bool {
        // A native transaction that stays in one slot stays on one shard.
        let crosses_slots = slot.is_none() && (!self.clustered || settings.guard == Guard::Lua);
        !self.tested && crosses_slots && settings.probe_prefix.is_some()
    }

    /// Its ledger, to write a batch with.
    pub(super) fn live(&mut self) -> Option<&mut Ledger> {
        let (ledger, phase) = self.ledger.as_mut()?;
        // An opening or arming that arrived after the fence would undo it.
        debug_assert_eq!(*phase, LedgerPhase::Live, "no batch goes before their answer");
        Some(ledger)
    }

    /// The proof of what its ledger had `answered` by then, unless that may have expired.
    pub(super) fn proof(&self, answered: Instant, now: Instant) -> Option<Proof> {
        let (ledger, _) = self.ledger.as_ref().filter(|(ledger, _)| !ledger.is_fading(now))?;
        Some(Proof::new(ledger, self.acknowledged, answered))
    }

    /// Has its ledger outlive a deletion by `time`, so that a caller can still be shown what it holds.
    pub(super) fn keep_for(&self, time: Duration) {
        if let Some((ledger, _)) = &self.ledger {
            ledger.tally().keep_for(time);
        }
    }

    /// Notes a command that takes an open ledger away.
    pub(super) fn flushed(&mut self) {
        if let Some((_, phase @ LedgerPhase::Live)) = &mut self.ledger {
            (*phase, self.acknowledged) = (LedgerPhase::Spent, None);
        }
    }

    pub(super) fn take(&mut self) -> Option<Ledger> {
        self.ledger.take().map(|(ledger, _)| ledger)
    }

    /// Gives its ledger up to be settled. Late answers still land here.
    pub(super) fn retire(&mut self) -> Option<Ledger> {
        let ledger = self.take();
        self.handed_over.clone_from(&ledger);
        self.retired = true;
        ledger
    }
}

// Answers.
impl LedgerState {
    pub(super) fn land_opening<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        frames: &Bytes,
        common: &mut Common<C, R>,
        now: Instant,
    ) {
        let Some((mut ledger, _)) = self.ledger.take() else { return };
        let Err(refusal) = ledger.opened(frames) else {
            return self.take_opened(ledger, common, now);
        };
        self.passed_trial = false;
        // It may have been made, and so is deleted. The native guard's may be armed too.
        if refusal.is_about_shards() || refusal.is_about_lua() || ledger.transaction().is_some() {
            self.ledger = Some((ledger, LedgerPhase::Spent));
        }
        // The others have a pace of their own: a suspension, a backoff or a new slot.
        if !refusal.is_lasting()
            && !refusal.is_transient()
            && !refusal.is_about_slots()
            && !refusal.class().is_redirect()
        {
            self.refusal = Some((refusal.clone(), now + RESPITE));
        }
        refuse_queued(refusal, self.slot, common);
    }

    pub(super) fn land_write_check<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        reply: &Bytes,
        common: &mut Common<C, R>,
        now: Instant,
    ) {
        if !self.write_check.land(reply, now)
            && !self.retired
            && let Some(refusal) = Refusal::of(reply, "hdel")
        {
            self.refusal = Some((refusal.clone(), now + RESPITE));
            refuse_queued(refusal, self.slot, common);
        }
    }

    /// Uses a ledger that was opened, unless there is more to find out with the next opening.
    fn take_opened<C, R>(&mut self, mut ledger: Ledger, common: &mut Common<C, R>, now: Instant) {
        self.tested |= self.passed_trial && self.slot.is_none();
        self.passed_trial = true;
        self.identity.learn(&mut ledger);
        if self.slot.is_some() {
            ledger.stay_in_slot();
        }
        let opens_again = self.identity.request().is_some()
            || self.needs_shard_test(&common.settings.ledger, self.slot);
        if !opens_again {
            let proof = Proof::new(&ledger, None, now);
            common.events.push_back(SessionEvent::Opened(proof.into(), ledger.tally().clone()));
        }
        self.ledger =
            Some((ledger, if opens_again { LedgerPhase::Spent } else { LedgerPhase::Live }));
    }

    /// Has a batch settled whose answer was an `error` that does not say whether it ran.
    pub(super) fn doubt<C, R>(
        &mut self,
        id: BatchId,
        tickets: &[Ticket],
        error: Refusal,
        common: &mut Common<C, R>,
    ) {
        let Some((ledger, phase)) = &mut self.ledger else { return };
        let batch = (id, tickets.to_vec());
        common.failed.push(FailedBatch { ledger: ledger.share(), batch, error });
        ledger.answered(id);
        *phase = LedgerPhase::Spent;
    }

    /// Fails if the answer is not clear, with the error that it is, if any. Then nothing has changed.
    pub(super) fn land_batch<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        (id, sent): (BatchId, Instant),
        tickets: &[Ticket],
        answer: &Bytes,
        common: &mut Common<C, R>,
    ) -> Result<(), Option<Refusal>> {
        match BatchReply::of(answer) {
            BatchReply::Unclear => return Err(Refusal::of(answer, "evalsha")),
            BatchReply::Ran(replies) => self.deliver((id, sent), tickets, replies, common),
            BatchReply::Refused(refusal) => {
                self.turn_away(tickets, refused(refusal, self.slot, common), common)
            }
            BatchReply::Stale => self.reissue(tickets, common),
        }
        if let Some((ledger, _)) = &mut self.ledger {
            ledger.answered(id);
            ledger.note_answer(id, answer.len());
        }
        Ok(())
    }

    /// The same for a native transaction, and the arming after it.
    pub(super) fn land_transaction<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        (id, sent): (BatchId, Instant),
        tickets: &[Ticket],
        frames: &Bytes,
        common: &mut Common<C, R>,
    ) -> Result<(), Option<Refusal>> {
        let Some(transaction) = self.answering().and_then(Ledger::transaction) else {
            return Err(None);
        };
        let mut replies = Frames(frames.clone());
        match transaction.land(&mut replies) {
            Landing::Unclear => return Err(None),
            Landing::Failed(error) => return Err(Some(error)),
            Landing::Ran(replies, unseen) => {
                common.events.extend(unseen.map(SessionEvent::NoWitness));
                self.deliver((id, sent), tickets, replies.into_iter(), common)
            }
            Landing::Stale => self.reissue(tickets, common),
            Landing::Refused(refusal) => {
                self.turn_away(tickets, refused(refusal, self.slot, common), common)
            }
            Landing::Unwitnessed(refusal) => {
                common.events.push_back(SessionEvent::NoWitness(refusal));
                self.turn_away(tickets, Fate::Displaced, common)
            }
            Landing::Aborted(at_fault) => {
                for (&ticket, replies) in tickets.iter().zip(at_fault) {
                    replies.map(|it| common.attempts.end(ticket, Err(Fate::Aborted(it))));
                }
                // The count has not risen, so the others can go under the next number.
                self.queue_again(tickets, common);
                common.attempts.requeue(&mut self.reissue);
            }
        }
        self.ledger.iter_mut().for_each(|(ledger, _)| ledger.answered(id));
        if native::armed(&mut replies).is_err() {
            self.spend_ledger();
        }
        Ok(())
    }

    /// The ledger whose batches are being answered.
    fn answering(&self) -> Option<&Ledger> {
        self.ledger.as_ref().map(|(ledger, _)| ledger).or(self.handed_over.as_ref())
    }

    fn deliver<C: Clone, R: From<Symptom>>(
        &mut self,
        (id, sent): (BatchId, Instant),
        tickets: &[Ticket],
        mut replies: impl Iterator<Item = Bytes>,
        common: &mut Common<C, R>,
    ) {
        (self.stillborn, self.acknowledged) = (0, Some(id));
        let (attempts, mut ran, mut writes) = (&mut common.attempts, None, 0);
        let Some(ledger) = self.answering() else { return };
        for &ticket in tickets {
            if let Some(reply) = replies.next() {
                writes += attempts.answer(ticket, reply, (ledger, id), &mut ran).unwrap_or(0);
            } else {
                attempts.end(ticket, Err(Fate::Unknown(Symptom::ReplyNotKept.into())));
            }
        }
        ledger.tally().ran(id.number(), sent, writes);
    }

    /// Says whether that is news.
    fn spend_ledger(&mut self) -> bool {
        let phase =
            self.ledger.as_mut().map(|(_, phase)| std::mem::replace(phase, LedgerPhase::Spent));
        phase.is_some_and(|phase| phase != LedgerPhase::Spent)
    }

    fn turn_away<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        tickets: &[Ticket],
        fate: Fate<R>,
        common: &mut Common<C, R>,
    ) {
        self.spend_ledger();
        tickets.iter().for_each(|&ticket| _ = common.attempts.end(ticket, Err(fate.clone())));
    }

    /// Has the attempts of a batch that found its ledger gone go first under the next.
    fn reissue<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        tickets: &[Ticket],
        common: &mut Common<C, R>,
    ) {
        if self.stillborn >= MAX_STILLBORN && !self.retired {
            let refusal = Refusal::plain("the server evicts each ledger at once");
            return self.turn_away(tickets, Fate::Refused(refusal), common);
        }
        self.stillborn += u32::from(self.spend_ledger());
        self.queue_again(tickets, common);
    }

    fn queue_again<C: Clone, R: Clone + From<Symptom>>(
        &mut self,
        tickets: &[Ticket],
        common: &mut Common<C, R>,
    ) {
        if self.retired {
            return self.turn_away(tickets, Fate::Displaced, common);
        }
        for &ticket in tickets {
            common.attempts.waiting(ticket).into_iter().for_each(|it| it.stage = Stage::Queued);
        }
        self.reissue.extend(tickets);
    }
}

/// Ends the writes that wait for a ledger for `slot`, which can't be had.
pub(super) fn refuse_queued<C: Clone, R: Clone + From<Symptom>>(
    refusal: Refusal,
    slot: Option<u16>,
    common: &mut Common<C, R>,
) {
    let fate = refused(refusal, slot, common);
    let waits = |it: &Slot<C, R>| {
        (it.stage, it.terms.kind, it.payload.slot) == (Stage::Queued, Kind::Protected, slot)
    };
    common.attempts.sweep(|it| waits(it).then(|| fate.clone()));
}

fn refused<C, R>(refusal: Refusal, slot: Option<u16>, common: &mut Common<C, R>) -> Fate<R> {
    if refusal.is_about_slots() && slot.is_none() && common.settings.ledger.guard == Guard::Native {
        common.events.push_back(SessionEvent::KeepsSlotsApart);
        return Fate::Displaced;
    } else if refusal.is_lasting() {
        common.events.push_back(SessionEvent::NoLedger(refusal.clone()));
    }
    Fate::Refused(refusal)
}
