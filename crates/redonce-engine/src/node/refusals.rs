//! What a server has refused lately, so that it is not asked with every call.

use std::{
    sync::atomic::{AtomicU8, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use redonce_core::ledger::Refusal;

use crate::clock;

/// What a server may refuse, by its ACL or by what it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Means {
    Lua,
    Native,
    Witness,
    /// A batch inside a user's `WATCH` transaction.
    WatchedBatch,
    Tracking,
    /// `PTTL` before a pop.
    Ttls,
    /// `XREVRANGE` before an `XREAD` of new entries.
    StreamEnds,
}

impl Means {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Lua => "Lua",
            Self::Native => "the native guard",
            Self::Witness => "witnesses",
            Self::WatchedBatch => "Lua in WATCH transactions",
            Self::Tracking => "tracking",
            Self::Ttls => "the TTLs of queues",
            Self::StreamEnds => "resending an XREAD of new entries",
        }
    }
}

/// The means that are suspended at some moment.
#[derive(Clone, Copy)]
pub(crate) struct Suspended(u8);

impl Suspended {
    pub(crate) fn has(self, means: Means) -> bool {
        self.0 & (1 << means as u8) != 0
    }

    pub(crate) fn allow_witnesses(self) -> bool {
        !self.has(Means::Lua) && !self.has(Means::Witness)
    }
}

#[derive(Default)]
pub(crate) struct Refusals {
    /// A bit for each that may be in force, so that a call takes no lock to find that none is.
    any: AtomicU8,
    /// The last refusal of each, and until when it stands.
    last: Mutex<[Option<(Refusal, Instant)>; 7]>,
}

impl Refusals {
    #[inline]
    pub(crate) fn now(&self) -> Suspended {
        Suspended(if self.any.load(Relaxed) == 0 { 0 } else { self.in_force() })
    }

    fn in_force(&self) -> u8 {
        let (last, now) = (self.last.lock(), clock::now());
        let stands = |it: &Option<(_, Instant)>| it.as_ref().is_some_and(|(_, end)| now < *end);
        let bits = last.iter().rev().fold(0, |bits, it| bits << 1 | u8::from(stands(it)));
        self.any.store(bits, Relaxed);
        bits
    }

    /// Why `means` is suspended, if it is.
    pub(crate) fn of(&self, means: Means) -> Option<Refusal> {
        let last = self.now().has(means).then(|| self.last.lock()[means as usize].clone());
        last.flatten().map(|(refusal, _)| refusal)
    }

    /// Suspends `means` for some `time`, and says whether the refusal differs from the last. `None`
    /// if it was suspended already.
    pub(super) fn suspend(&self, means: Means, refusal: &Refusal, time: Duration) -> Option<bool> {
        let (mut last, now) = (self.last.lock(), clock::now());
        let before = last[means as usize].replace((refusal.clone(), now + time));
        self.any.fetch_or(1 << means as u8, Relaxed);
        match before {
            Some((_, end)) if now < end => None,
            before => Some(before.is_none_or(|(before, _)| before.command != refusal.command)),
        }
    }
}
