//! How much a session does in one turn.
//!
//! If all callers' requests went in one write, client and server would wait for each other in
//! turns. So callers are spread over several slices, each at another point of the round trip.

use std::time::Duration;

/// A slice has up to about this many commands, and bytes.
pub(super) const SLICE: usize = 384;
pub(super) const SLICE_BYTES: usize = 64 * 1024;
/// A native transaction has up to about this many commands, and bytes. Each costs its lane a
/// round trip of silence, so smaller ones measure slower.
pub(super) const TRANSACTION: usize = 1024;
pub(super) const TRANSACTION_BYTES: usize = 2 << 20;
/// From this size on, copying a request costs more than sharing it.
pub(super) const SHARED: usize = 16 * 1024;
/// The server is slower with protected commands, so each counts as several.
pub(super) const PROTECTED_WEIGHT: usize = 3;
/// A turn sends only one batch, so it stops reading once this many writes have their replies.
pub(super) const BATCHED_IN_A_TURN: usize = SLICE / PROTECTED_WEIGHT / 2;
/// Fewer callers do not pay for the system calls of a slice of their own.
pub(super) const LEAST: usize = 16;
/// Fewer writes cost the server less than their batch does. Among reads, they wait for one turn.
pub(super) const FEW_WRITES: usize = 16;
/// From this much idleness on, the server may have closed the connection unnoticed.
pub(super) const IDLE: Duration = Duration::from_micros(250);

/// How many of a session's callers a turn wakes. Their next requests are written before more wake.
pub(super) fn to_wake(callers: usize) -> usize {
    callers.div_ceil(4).clamp(LEAST, SLICE)
}

/// How many of them a batch takes. Each batch has its price on the server, so two share them.
pub(super) fn to_batch(callers: usize) -> usize {
    callers.div_ceil(2).max(LEAST)
}

// The proxy's clients wake one by one, so its slices would hold a few commands each, and every
// slice costs both sides a read and a write. So a trickle gathers behind the requests that are
// unanswered. The server answers in order, so that loses one round trip at most.

/// The longest round trip that a request may lose by gathering.
pub(super) const NEAR: Duration = Duration::from_micros(100);
/// So few callers leave both sides time to spare, and a wait would only slow them.
pub(super) const FEW_CALLERS: usize = 8;
/// So many commands are worth a slice at once, and keep the server busy meanwhile.
pub(super) const ENOUGH: usize = 64;
