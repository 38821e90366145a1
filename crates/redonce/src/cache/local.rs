//! The copies that answer while Redis does not.

use std::{
    hash::BuildHasher,
    sync::atomic::{
        AtomicU64,
        Ordering::{Relaxed, SeqCst},
    },
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::entry::Entry;

const STRIPES: usize = 16_384;
/// About what moka spends on an entry beside its bytes.
const OVERHEAD: usize = 200;
/// How often a key that keeps being read tells moka so, in milliseconds.
const TOUCH_EVERY: u64 = 4096;

#[derive(Default)]
struct Stripe {
    /// Rises with each change to one of its keys, so that a value read before can't be kept after.
    epoch: AtomicU64,
    /// The key that was last kept here, and which entry at what time. With these a hit skips moka.
    key: AtomicU64,
    kept: AtomicU64,
}

pub(super) struct Local {
    copies: moka::sync::Cache<String, Entry>,
    stripes: Box<[Stripe]>,
    hasher: foldhash::fast::RandomState,
    /// Makes checking the epoch and changing a copy one step.
    writing: [Mutex<()>; 16],
    enabled: bool,
}

/// A key as of a moment before it was read or loaded.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    hash: u64,
    epoch: u64,
}

impl Local {
    pub(super) fn new(bytes: usize) -> Self {
        let weight = |key: &String, entry: &Entry| {
            (key.len() + entry.raw.len() + OVERHEAD).try_into().unwrap_or(u32::MAX)
        };
        Self {
            copies: moka::sync::Cache::builder().max_capacity(bytes as u64).weigher(weight).build(),
            stripes: (0..STRIPES).map(|_| Stripe::default()).collect(),
            hasher: Default::default(),
            writing: Default::default(),
            enabled: bytes > 0,
        }
    }

    fn stripe(&self, hash: u64) -> &Stripe {
        &self.stripes[hash as usize % STRIPES]
    }

    pub(super) fn mark(&self, key: &str) -> Mark {
        let hash = self.hasher.hash_one(key);
        Mark { hash, epoch: self.stripe(hash).epoch.load(SeqCst) }
    }

    /// Whether the key has not been changed here since `mark`.
    pub(super) fn is_unchanged(&self, mark: Mark) -> bool {
        self.stripe(mark.hash).epoch.load(SeqCst) == mark.epoch
    }

    /// Whether there probably is a copy.
    pub(super) fn may_have(&self, key: &str, mark: Mark) -> bool {
        self.enabled
            && (self.stripe(mark.hash).key.load(Relaxed) == mark.hash
                || self.copies.contains_key(key))
    }

    pub(super) fn get(&self, key: &str, now: u64) -> Option<Entry> {
        self.copies.get(key).filter(|entry| now < entry.stale_until)
    }

    /// Keeps a copy, unless the key was changed here since `mark`.
    pub(super) fn keep(&self, key: &str, mark: Mark, entry: &Entry, now: u64) {
        let (stripe, kept) = (self.stripe(mark.hash), entry.stamp ^ (now / TOUCH_EVERY));
        // A hot key is kept on every hit, and must not pay for the lock and for moka each time.
        if !self.enabled
            || (stripe.key.load(Relaxed) == mark.hash && stripe.kept.load(Relaxed) == kept)
        {
            return;
        }
        let _writing = self.writing[mark.hash as usize % 16].lock();
        if self.is_unchanged(mark) {
            if self.copies.get(key).is_none_or(|copy| copy.stamp != entry.stamp) {
                // Copied, or it would keep a whole read buffer alive.
                self.copies.insert(
                    key.into(),
                    Entry { raw: Bytes::copy_from_slice(&entry.raw), ..entry.clone() },
                );
            }
            stripe.key.store(mark.hash, Relaxed);
            stripe.kept.store(kept, Relaxed);
        }
    }

    /// Drops the copy of a key that Redis no longer has.
    pub(super) fn drop_copy(&self, key: &str, mark: Mark) {
        if self.copies.contains_key(key) {
            self.stripe(mark.hash).key.store(0, Relaxed);
            self.copies.invalidate(key);
        }
    }

    /// Drops the copy, and keeps every read and load that has begun from bringing it back.
    pub(super) fn forget(&self, key: &str) {
        let mark = self.mark(key);
        let _writing = self.writing[mark.hash as usize % 16].lock();
        self.stripe(mark.hash).epoch.fetch_add(1, SeqCst);
        self.drop_copy(key, mark);
    }
}
