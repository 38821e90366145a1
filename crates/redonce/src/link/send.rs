//! Takes a slice of the queue, and turns it into bytes for the socket.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use redonce_core::{
    ledger::{Batch, Ledger, Program},
    resp,
};

use super::{
    Kind, Miss,
    pace::{self, PROTECTED_WEIGHT, SLICE, SLICE_BYTES},
    table::{Slot, Stage, Table, Ticket},
    wire::{Cargo, Outbox, Phase, Wire},
};
use crate::{clock, pool::Site};

/// The batch being gathered. Its buffers are kept from one to the next.
#[derive(Default)]
pub(super) struct Draft {
    batch: Batch,
    tickets: Vec<Ticket>,
    program: Option<Arc<Program>>,
    /// The shortest command timeout among its writes.
    timeout: Option<Duration>,
    /// Reads that were queued between its writes. They follow it, so that it can be large.
    behind: Vec<Ticket>,
    /// Writes that this slice leaves to the next, so that the two need one batch.
    aside: Vec<Ticket>,
    /// Whether the last slice left any. They wait no longer.
    overdue: bool,
}

impl Draft {
    /// Adds a write, unless its program and the batch's exclude each other.
    #[inline]
    fn add(&mut self, ticket: Ticket, slot: &Slot) -> bool {
        match (&slot.payload.program, &self.program) {
            (None, _) => {}
            (Some(needs), Some(has)) if has.covers(needs) => {}
            (Some(needs), Some(has)) if !needs.covers(has) => return false,
            (Some(needs), _) => self.program = Some(needs.clone()),
        }
        self.batch.push(&slot.payload.bytes);
        self.tickets.push(ticket);
        let timeout = slot.job.timeout;
        self.timeout = Some(self.timeout.map_or(timeout, |shortest| shortest.min(timeout)));
        true
    }
}

/// When the attempts of one slice time out. They mostly share a timeout, so the last sum is kept.
struct Expiry {
    now: Instant,
    last: (Duration, Instant),
}

impl Expiry {
    fn new(now: Instant) -> Self {
        Self { now, last: (Duration::ZERO, now) }
    }

    #[inline]
    fn after(&mut self, timeout: Duration) -> Instant {
        if self.last.0 != timeout {
            self.last = (timeout, clock::after(self.now, timeout));
        }
        self.last.1
    }
}

impl Wire {
    /// Fills the connection's empty buffer. What it takes counts as sent from here on.
    pub(super) fn fill(
        &mut self,
        table: &mut Table,
        draft: &mut Draft,
        site: &Site,
        outbox: &mut Outbox,
        now: Instant,
    ) {
        if self
            .ledger
            .as_ref()
            .is_some_and(|(ledger, phase)| *phase == Phase::Spent && ledger.is_idle())
        {
            table.requeue(&mut self.reissue);
            self.delete_ledger(site, now);
        }
        let (mut taken, mut bytes, mut expiry) = (0, 0, Expiry::new(now));
        let to_batch = pace::to_batch(table.len());
        // The callers that this turn wakes will fill the next slice at once.
        let mut may_wait = !draft.overdue && outbox.wakers.len() >= pace::LEAST;
        while taken < SLICE && bytes < SLICE_BYTES && draft.tickets.len() < to_batch {
            let Some((ticket, slot)) = table.front() else { break };
            let batching = !draft.tickets.is_empty();
            if self.conn.clustered && !slot.job.routed {
                outbox.results.push((ticket, Err(Miss::Reroute.into())));
                table.pop_front();
                continue;
            }
            // `ASKING` holds for a whole batch, so such a write is a batch of its own.
            let alone = slot.job.asking;
            match &slot.job.kind {
                _ if batching && alone => break,
                Kind::Protected if std::mem::take(&mut may_wait) => {
                    table.set_writes_aside(&mut draft.aside);
                    continue;
                }
                Kind::Protected => {
                    if !(batching || self.ledger_is_ready(site, outbox, now))
                        || !draft.add(ticket, slot)
                    {
                        break;
                    }
                    if alone {
                        self.chore(&[b"ASKING"], site, now);
                    }
                }
                Kind::Read if batching => draft.behind.push(ticket),
                _ if batching => break,
                _ => self.send_bare(ticket, slot, site, &mut expiry),
            }
            slot.stage = Stage::Sent;
            let weight = slot.job.weight as usize;
            taken += match slot.job.kind {
                _ if alone => SLICE,
                Kind::Protected => weight.saturating_mul(PROTECTED_WEIGHT),
                _ => weight,
            };
            bytes += slot.payload.bytes.len();
            table.pop_front();
        }
        draft.overdue = !draft.aside.is_empty();
        table.requeue(&mut draft.aside);

        if let (Some(timeout), Some((ledger, _))) = (draft.timeout.take(), &mut self.ledger) {
            let program = draft.program.take();
            let program = program.as_deref();
            let id = ledger.write_batch(&mut self.conn.out, program, &mut draft.batch, now);
            self.launch(
                Cargo::Batch(id, draft.tickets.drain(..).collect()),
                expiry.after(timeout),
                self.conn.queued(),
            );
        }
        for ticket in draft.behind.drain(..) {
            if let Some(slot) = table.waiting(ticket) {
                self.send_bare(ticket, slot, site, &mut expiry);
            }
        }
    }

    /// Whether a slice would go now.
    pub(super) fn can_send(&self, table: &mut Table) -> bool {
        let ledger_waits = self.ledger.as_ref().is_some_and(|(ledger, phase)| match phase {
            Phase::Opening => true,
            Phase::Live => !ledger.has_room(),
            Phase::Spent => !ledger.is_idle(),
        });
        let goes =
            |(_, slot): (_, &mut Slot)| !(ledger_waits && matches!(slot.job.kind, Kind::Protected));
        self.conn.is_flushed() && !self.gathers(table) && table.front().is_some_and(goes)
    }

    #[inline(always)]
    fn send_bare(&mut self, ticket: Ticket, slot: &Slot, site: &Site, expiry: &mut Expiry) {
        if slot.job.asking {
            self.chore(&[b"ASKING"], site, expiry.now);
        }
        // A batch sent to a ledger that is gone would be Unknown if its refusal were lost.
        if let (true, Some((_, phase @ Phase::Live))) = (slot.job.flushes, &mut self.ledger) {
            *phase = Phase::Spent;
        }
        let start = self.conn.queued();
        self.conn.out.extend_from_slice(&slot.payload.bytes);
        let runs_from = if slot.payload.replies == 1 { self.conn.queued() } else { start + 1 };
        self.launch(
            Cargo::Call(ticket, slot.payload.replies),
            expiry.after(slot.job.timeout),
            runs_from,
        );
    }

    /// Whether a batch can be sent now. Where there is no ledger, it opens one.
    fn ledger_is_ready(&mut self, site: &Site, outbox: &mut Outbox, now: Instant) -> bool {
        match &self.ledger {
            Some((ledger, Phase::Live)) if ledger.is_idle() && ledger.is_fading(now) => {
                self.delete_ledger(site, now)
            }
            Some((ledger, phase)) => return *phase == Phase::Live && ledger.has_room(),
            None => {}
        }
        match site.new_ledger_key() {
            Ok(key) => {
                let settings = &site.env.settings;
                let (ttl, cap) = (settings.ledger_ttl(), settings.max_receipt_bytes);
                self.ledger =
                    Some((Ledger::open(&mut self.conn.out, key, ttl, cap, now), Phase::Opening));
                self.launch_own(Cargo::Opening, site, now);
            }
            Err(why) => outbox.no_ledger = Some(Miss::refused(why)),
        }
        false
    }

    /// Only for a ledger with no batch in flight.
    pub(super) fn delete_ledger(&mut self, site: &Site, now: Instant) {
        if let Some((ledger, _)) = self.ledger.take() {
            self.delete(&ledger, site, now);
        }
    }

    pub(super) fn delete(&mut self, ledger: &Ledger, site: &Site, now: Instant) {
        ledger.write_delete(&mut self.conn.out);
        self.launch_own(Cargo::Chore, site, now);
    }

    #[cold]
    fn chore(&mut self, args: &[&[u8]], site: &Site, now: Instant) {
        resp::write_command(&mut self.conn.out, args);
        self.launch_own(Cargo::Chore, site, now);
    }

    fn launch_own(&mut self, cargo: Cargo, site: &Site, now: Instant) {
        self.launch(cargo, now + site.env.settings.command_timeout, self.conn.queued());
    }
}
