//! How much a session does in one turn.
//!
//! If all callers' requests went in one write, client and server would wait for each other in
//! turns. So callers are spread over two slices or more, each at another point of the round trip.
//! Smaller ones than that cost both sides more in system calls than they gain.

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
pub(super) const BATCHED_IN_A_TURN: usize = SLICE / PROTECTED_WEIGHT;
/// Fewer callers do not pay for the system calls of a slice of their own.
pub(super) const LEAST: usize = 16;
/// Fewer writes cost the server less than their batch does. Among reads, they wait for one turn.
pub(super) const FEW_WRITES: usize = 16;
/// From this much idleness on, the server may have closed the connection unnoticed.
pub(super) const IDLE: Duration = Duration::from_micros(250);

/// How many of a session's callers a turn wakes, and a batch takes. Their next requests are written
/// before more wake.
pub(super) fn share_of(callers: usize) -> usize {
    callers.div_ceil(2).clamp(LEAST, SLICE)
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
