//! Tells callers apart, so that the calls which one starts together keep their order.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

/// A number for the tokio task that runs this, or under `block_on` for its thread.
#[inline]
pub(crate) fn current() -> u64 {
    thread_local!(static THREAD: u64 = fastrand::u64(1..));
    match tokio::task::try_id() {
        Some(id) => FixedState::with_seed(0).hash_one(id),
        None => THREAD.with(|number| *number),
    }
}
