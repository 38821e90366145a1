//! What shows whether a server has the writes that a connection was told had run.
//!
//! A ledger is replicated with its writes. So where a failover or a restart has lost some, its count
//! is lower than that of the last batch that was acknowledged.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;

use super::{BatchId, Guard, IdRequest, Ledger, ServerId};
use crate::{command::whole_number, resp};

/// A batch that has run, for callers who will ask whether another server has it.
#[derive(Debug)]
pub struct RanBatch {
    /// Its ledger.
    pub ledger: Ledger,
    /// Its place there.
    pub batch: BatchId,
    /// What shows whether a server has it.
    pub proof: Arc<Proof>,
}

impl RanBatch {
    /// That `batch` of `ledger`.
    pub fn new(ledger: &Ledger, batch: BatchId) -> Self {
        let proof = Proof::new(ledger, Some(batch), ledger.refreshed).into();
        Self { ledger: ledger.clone(), batch, proof }
    }
}

/// The count that a ledger must have reached.
#[derive(Clone, Debug)]
pub struct Proof {
    key: Vec<u8>,
    guard: Guard,
    /// Zero until a batch was acknowledged.
    count: u64,
    /// The process that acknowledged them, if that has said who it is.
    server: Option<ServerId>,
    /// Its writes had all been sent by then.
    pub until: Instant,
}

impl Proof {
    /// The proof of what `ledger` had `acknowledged` by `until`.
    pub fn new(ledger: &Ledger, acknowledged: Option<BatchId>, until: Instant) -> Self {
        let guard = if ledger.transaction().is_some() { Guard::Native } else { Guard::Lua };
        let (count, server) = (acknowledged.map_or(0, |it| it.n), ledger.server().cloned());
        Self { key: ledger.key().into(), guard, count, server, until }
    }

    /// Appends the write of a token under a `key` that was never used, and gives its proof. It stands
    /// for the writes before it on its connection, which have no ledger.
    pub fn token(out: &mut Vec<u8>, key: Vec<u8>, ttl: Duration, now: Instant) -> Self {
        super::native::write_count(out, &key, 1, ttl.as_millis().max(1));
        Self { key, guard: Guard::Native, count: 1, server: None, until: now }
    }

    /// Takes in what was acknowledged late.
    pub fn raise(&mut self, acknowledged: Option<BatchId>, until: Instant) {
        (self.count, self.until) = (acknowledged.map_or(self.count, |it| it.n), until);
    }

    /// Whether it is about no write at all.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The name of its ledger.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// Appends the read of the count.
    pub fn write_audit(&self, out: &mut Vec<u8>) {
        match self.guard {
            Guard::Lua => resp::write_command(out, &[b"HMGET", &self.key, b"live", b"high"]),
            // With no option it leaves the key untouched, and so fences nothing.
            Guard::Native => resp::write_command(out, &[b"GETEX", &self.key]),
        }
    }

    /// How to ask a server who it is, if its answer can tell anything.
    pub fn id_request(&self) -> Option<IdRequest> {
        self.server.as_ref().map(|server| server.request)
    }

    /// Whether that reply is from the process that acknowledged the writes. If its ledger is gone
    /// there, it was flushed or evicted, and nothing was lost on the way to another server.
    pub fn was_acknowledged_by(&self, reply: &Bytes) -> bool {
        self.server.as_ref().is_some_and(|it| it.request.read(reply).as_ref() == Some(it))
    }

    /// Whether the server has the writes, by its reply to the audit or to a fence. An error says neither.
    pub fn holds(&self, reply: &Bytes) -> Option<bool> {
        resp::error_text(reply).is_none().then(|| Self::count_in(reply).unwrap_or(0) >= self.count)
    }

    /// Whether that reply shows a ledger that ends before the writes. A count starts at 1.
    pub fn is_lacking_in(&self, reply: &Bytes) -> bool {
        Self::count_in(reply).is_some_and(|count| (1..self.count).contains(&count))
    }

    /// The ledger's count in such a reply, if the server has the ledger.
    pub fn count_in(reply: &Bytes) -> Option<u64> {
        let count =
            |frame: Bytes| whole_number(resp::blob(&frame)?.split(|&it| it == b'\n').next()?);
        match resp::elements(reply) {
            Some(fields) => fields.filter_map(count).max(),
            None => count(reply.clone()),
        }
    }
}
