//! How much the driver does in one turn.
//!
//! If all callers' requests went in one write, client and server would wait for each other in
//! turns. So callers are spread over several slices, each at another point of the round trip.

/// A slice has up to about this many commands, and bytes.
pub(super) const SLICE: usize = 384;
pub(super) const SLICE_BYTES: usize = 64 * 1024;
/// The server is slower with protected commands, so each counts as several.
pub(super) const PROTECTED_WEIGHT: usize = 3;
/// A turn sends only one batch, so it stops reading once this many writes have their replies.
pub(super) const BATCHED_IN_A_TURN: usize = SLICE / PROTECTED_WEIGHT / 2;
/// Fewer callers do not pay for the system calls of a slice of their own.
pub(super) const LEAST: usize = 16;
/// Fewer writes cost the server less than their batch does. Among reads, they wait for one turn.
pub(super) const FEW_WRITES: usize = 16;

/// How many of a link's callers a turn wakes. Their next requests are written before more wake.
pub(super) fn to_wake(callers: usize) -> usize {
    callers.div_ceil(4).clamp(LEAST, SLICE)
}

/// How many of them a batch takes. Each batch has its price on the server, so two share them.
pub(super) fn to_batch(callers: usize) -> usize {
    callers.div_ceil(2).max(LEAST)
}
