//! Lets a trickle of requests gather behind those that the server has yet to answer.
//!
//! The proxy's clients wake one by one, so its slices would hold a few commands each, and every
//! slice costs both sides a read and a write. The server answers in order, so a request that waits
//! for those before it loses one round trip at most. It waits only where that is short.

use std::time::Duration;

use super::{Kind, pace::SLICE_BYTES, table::Table, wire::Wire};
use crate::clock;

/// The longest round trip that a request may lose.
const NEAR: Duration = Duration::from_micros(100);
/// So few callers leave both sides time to spare, and a wait would only slow them.
const FEW_CALLERS: usize = 8;
/// So many commands are worth a slice at once, and keep the server busy meanwhile.
const ENOUGH: usize = 64;

impl Wire {
    /// Times the last slice, once all is answered. Delays on either side only add to the way there
    /// and back, so one short time proves that the server is near.
    pub(super) fn time_round_trip(&mut self) {
        if !self.near && self.flights.is_empty() {
            self.near = clock::now() - self.last_sent <= NEAR;
        }
    }

    /// Whether the queue is to wait: until it has grown, or the flights are answered or lost.
    #[inline]
    pub(super) fn gathers(&self, table: &Table) -> bool {
        self.near && !self.flights.is_empty() && table.len() > FEW_CALLERS && is_trickle(table)
    }
}

fn is_trickle(table: &Table) -> bool {
    let (mut commands, mut bytes) = (0, 0);
    table.queued().all(|slot| {
        commands += slot.job.weight as usize;
        bytes += slot.payload.bytes.len();
        commands < ENOUGH && bytes < SLICE_BYTES && !matches!(slot.job.kind, Kind::Settle)
    })
}
