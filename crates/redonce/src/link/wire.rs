//! One connection of a link: what is in flight on it, its ledger, and what its loss means.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::AtomicUsize},
    task::Waker,
    time::Instant,
};

use bytes::BytesMut;
use redonce_core::ledger::{BatchId, Ledger};

use super::{
    Kind, Miss, Price,
    settle::Doubt,
    table::{Ending, Table, Ticket},
};
use crate::{Cause, error::Fault, net::Conn};

/// A request that was handed to the socket. Replies come in the same order.
pub(super) struct Flight {
    pub(super) cargo: Cargo,
    /// When its command timeout ends.
    pub(super) expires: Instant,
    /// The server can't have run any of it before this many bytes have been written.
    pub(super) runs_from: u64,
}

pub(super) enum Cargo {
    /// With the replies still to come.
    Call(Ticket, usize),
    Batch(BatchId, Vec<Ticket>),
    Opening,
    /// Its reply is of no interest.
    Chore,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Opening,
    Live,
    /// It refused a batch, or was flushed. It is replaced once its batches are answered.
    Spent,
}

pub(super) struct Wire {
    pub(super) conn: Conn,
    pub(super) flights: VecDeque<Flight>,
    /// The replies so far to the first flight, where it gets several.
    pub(super) partial: BytesMut,
    pub(super) ledger: Option<(Ledger, Phase)>,
    /// Attempts of refused batches, which go first under the next ledger.
    pub(super) reissue: Vec<Ticket>,
    /// How many ledgers in a row were gone before their first batch.
    pub(super) stillborn: u32,
    /// No flight expires earlier.
    pub(super) next_expiry: Option<Instant>,
    pub(super) last_sent: Instant,
    /// Whether it has had a round trip so short that requests may gather behind its flights.
    pub(super) near: bool,
    /// Whether it has answered an attempt, and so was more than a handshake.
    pub(super) served: bool,
    /// Set once it is retired: how many of its batches have had no reply.
    pub(super) in_doubt: Option<Arc<AtomicUsize>>,
}

/// Results that wait for the table's lock, and wakers that wait for its release.
#[derive(Default)]
pub(super) struct Outbox {
    pub(super) results: Vec<(Ticket, Ending)>,
    /// Attempts that are known again not to have run.
    pub(super) unsent: Vec<Ticket>,
    /// Why no ledger can be opened, for all that wait for one.
    pub(super) no_ledger: Option<Miss>,
    pub(super) wakers: Vec<Waker>,
}

/// Why a wire takes no more requests.
pub(super) enum End {
    Broken(Fault),
    Stalled,
    /// The server is no longer the primary.
    Demoted,
}

impl End {
    pub(super) fn broken(error: std::io::Error) -> Self {
        Self::Broken(Fault::new(Cause::ConnectionLost, error))
    }

    pub(super) fn fault(&self) -> Fault {
        match self {
            Self::Broken(fault) => fault.clone(),
            Self::Stalled => Cause::CommandTimeout.into(),
            Self::Demoted => Fault::new(Cause::Unavailable, "the primary changed"),
        }
    }
}

impl Flight {
    fn tickets(&self) -> &[Ticket] {
        match &self.cargo {
            Cargo::Call(ticket, _) => std::slice::from_ref(ticket),
            Cargo::Batch(_, tickets) => tickets,
            Cargo::Opening | Cargo::Chore => &[],
        }
    }
}

impl Wire {
    pub(super) fn new(conn: Conn, now: Instant) -> Self {
        Self {
            conn,
            flights: VecDeque::new(),
            partial: BytesMut::new(),
            ledger: None,
            reissue: Vec::new(),
            stillborn: 0,
            next_expiry: None,
            last_sent: now,
            near: false,
            served: false,
            in_doubt: None,
        }
    }

    #[inline(always)]
    pub(super) fn launch(&mut self, cargo: Cargo, expires: Instant, runs_from: u64) {
        if self.next_expiry.is_none_or(|next| expires < next) {
            self.next_expiry = Some(expires);
        }
        self.flights.push_back(Flight { cargo, expires, runs_from });
    }

    /// Whether a flight has timed out. The scan runs about once per command timeout.
    pub(super) fn has_stalled(&mut self, now: Instant) -> bool {
        if self.next_expiry.is_some_and(|next| next <= now) {
            self.next_expiry = self.flights.iter().map(|flight| flight.expires).min();
        }
        self.next_expiry.is_some_and(|next| next <= now)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.flights.iter().any(|flight| !matches!(flight.cargo, Cargo::Chore))
    }

    /// Stops writing for good. What never left us is not executed; the batches that did are in doubt.
    pub(super) fn retire(
        &mut self,
        fault: &Fault,
        price: Price,
        table: &mut Table,
        outbox: &mut Outbox,
    ) -> Option<Doubt> {
        table.requeue(&mut self.reissue);
        let written = self.conn.written();
        while let Some(flight) = self.flights.pop_back_if(|flight| flight.runs_from > written) {
            let miss = || Err(Miss::NotRun(fault.clone(), price).into());
            outbox.results.extend(flight.tickets().iter().map(|&ticket| (ticket, miss())));
        }
        table.sweep(&mut outbox.wakers, |slot| {
            slot.met.get_or_insert(fault.cause);
            None
        });

        let batches = self.flights.iter().filter_map(|flight| match &flight.cargo {
            Cargo::Batch(id, tickets) => Some((*id, tickets.clone())),
            _ => None,
        });
        let batches: Vec<_> = batches.collect();
        let unanswered = self.in_doubt.insert(Arc::new(batches.len().into())).clone();
        let (ledger, _) = self.ledger.take()?;
        Some(Doubt { ledger, batches, unanswered, fault: fault.clone(), price })
    }

    /// On a retired wire, ends the reads that have timed out by `now`; with no time given, no
    /// reply can come, and bare writes end too. Says whether anyone still waits for a reply.
    pub(super) fn give_up(
        &mut self,
        now: Option<Instant>,
        fault: &Fault,
        price: Price,
        table: &mut Table,
        outbox: &mut Outbox,
    ) -> bool {
        let mut awaited = false;
        self.next_expiry = None;
        for flight in &self.flights {
            for &ticket in flight.tickets() {
                let Some(slot) = table.waiting(ticket) else { continue };
                let miss = match (&slot.job.kind, now) {
                    (Kind::Read | Kind::Settle, Some(now)) if now < flight.expires => {
                        self.next_expiry =
                            self.next_expiry.into_iter().chain([flight.expires]).min();
                        None
                    }
                    (Kind::Read | Kind::Settle, _) => Some(Miss::NotRun(fault.clone(), price)),
                    (Kind::Bare, None) => Some(Miss::unknown(fault.clone(), slot.met)),
                    (Kind::Bare | Kind::Protected, _) => None,
                };
                awaited |= miss.is_none();
                outbox.results.extend(miss.map(|miss| (ticket, Err(miss.into()))));
            }
        }
        awaited
    }
}
