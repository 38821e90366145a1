//! The cached keys of some plain commands. A `GET` that misses takes the key's lease, or is held for
//! whoever has it.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use redonce_core::cache::{Decision, Grant};
use redonce_engine::{
    cache::{lookups::Lookups, want::Want},
    clock,
    error::Cause,
};

use super::caller::CacheCaller;
use crate::protocol::{Answer, NoReply};

/// A pool hands the connection that got the nil to other callers, while a lone caller may well ask
/// again before it loads. Only company tells them apart. So behind its own lease a connection is
/// held if this many others wait, or if one comes within `GRACE`.
const CROWD: usize = 3;
const GRACE: Duration = Duration::from_millis(20);

/// Keys that are read together. Only [`FinishedReads`] has their values, so nobody is told of a miss
/// that the cache has not noted.
///
/// The [`hold`](Self::hold) may be left out, or dropped halfway: what is open then counts as missing.
pub(crate) struct CacheReads<'a> {
    caller: &'a CacheCaller,
    /// One for each distinct key.
    lookups: Lookups<'a>,
    places: HashMap<&'a [u8], usize>,
    began: Instant,
}

impl<'a> CacheReads<'a> {
    /// Reads those of `keys` that the caller [covers](CacheCaller::covers).
    pub(crate) async fn begin(
        caller: &'a CacheCaller,
        keys: impl IntoIterator<Item = &'a [u8]>,
    ) -> Self {
        let (began, mut places, mut wants) = (clock::now(), HashMap::new(), Vec::new());
        for key in keys {
            let Some(prefix) = caller.prefix(key) else { continue };
            places.entry(key).or_insert_with(|| {
                wants.push(caller.want(prefix, key, caller.terms(prefix, began)));
                wants.len() - 1
            });
        }
        let mut lookups = Lookups::together(caller.access(), wants);
        lookups.read().await;
        lookups.wants.iter().for_each(Want::count);
        Self { caller, lookups, places, began }
    }

    /// Whether any key is missing, or due for a refresh.
    pub(crate) fn is_open(&self) -> bool {
        self.lookups.is_open()
    }

    /// See [`Lookups::patience`].
    pub(crate) fn patience(&self) -> Duration {
        self.lookups.patience()
    }

    /// Reads the missing keys from Redis, once that has accepted the login.
    pub(crate) async fn lift_bar(&mut self) {
        self.lookups.lift_bar().await;
    }

    /// Returns when each missing key has a value or the caller is to load it, or after `max_wait`.
    /// A connection that sends one command at a time is `alone`. `earlier` is the name of the leases
    /// that an earlier part of its pipeline took.
    pub(crate) async fn hold(&mut self, alone: bool, earlier: Option<Bytes>) {
        let (caller, mut seats, mut wait) = (self.caller, Vec::new(), Duration::MAX);
        for want in self.lookups.wants.iter_mut().filter(|want| want.is_open()) {
            let max_wait = caller.prefix(&want.key).map(|prefix| prefix.settings.max_wait);
            if let Some(max_wait) = max_wait.filter(|max_wait| !max_wait.is_zero()) {
                seats.push(want.note(caller.access()).seat());
                wait = wait.min(max_wait);
            }
            // The pipeline is one load, which has its place.
            want.caller().is_nested |= earlier.is_some();
        }
        self.lookups.name.clone_from(&earlier);
        let last = clock::after(self.began, caller.longest_read(wait));
        let end = self.pass_own_leases(alone, clock::after(clock::now(), wait).min(last)).await;
        for want in self.lookups.wants.iter_mut().filter(|want| want.is_open()) {
            if want.caller().lease.is_some() {
                want.caller().waits_until = end;
            }
        }
        clock::until(end, self.wait(earlier.is_some())).await;
        for want in self.lookups.wants.iter().filter(|want| want.is_open()) {
            want.cache.counts.wait_timeouts.add(1);
        }
        self.lookups.stop_waiting(|_| true);
    }

    async fn wait(&mut self, has_leases: bool) {
        loop {
            self.lookups.advance().await;
            // Two callers can each win some of the same keys: in a cluster, or with a pipeline that
            // runs in parts. So that they don't wait for each other, one that has leases waits only
            // for older ones.
            let name = if has_leases { self.lookups.name.clone() } else { self.lease_name() };
            if let Some(name) = name {
                self.go_on(|want| want.awaited().is_some_and(|awaited| awaited > name));
            }
            if !self.is_open() {
                return;
            }
            self.lookups.sleep().await;
        }
    }

    /// The name of the leases that it has taken.
    pub(crate) fn lease_name(&self) -> Option<Bytes> {
        let is_leased = |want: &Want| matches!(want.decision(), Some(Decision::Load(it)) if Grant::of(it) != Grant::Nothing);
        self.lookups.name.clone().filter(|_| self.lookups.wants.iter().any(is_leased))
    }

    /// Has the caller load the open keys that are `meant` now, since others may be waiting for it.
    fn go_on(&mut self, is_meant: impl Fn(&Want) -> bool) {
        for want in self.lookups.wants.iter_mut().filter(|want| want.is_open() && is_meant(want)) {
            let caller = want.caller();
            (caller.blocks_loads, caller.is_nested) = (true, true);
        }
        self.lookups.stop_waiting(is_meant);
    }

    /// Gives nil for the keys whose lease this very connection has, unless it seems to be a pool's.
    /// Says when the wait is to `end` then.
    async fn pass_own_leases(&mut self, alone: bool, mut end: Instant) -> Instant {
        let (caller, mut grace, mut own) = (self.caller, Some(GRACE), Vec::new());
        for want in self.lookups.wants.iter_mut().filter(|want| want.is_open()) {
            let note = want.note(caller.access());
            let Some(lease) = note.lease_of(caller.number) else { continue };
            // If the pool has run out of connections, the loader needs this one for its `SET`.
            let needed = lease.until - want.cache.rules.lease / 2;
            let (may_wait, (seated, arrivals)) =
                (alone && clock::now() < needed && !note.is_unheld(), note.crowd());
            if let Some(grace) = grace.take_if(|_| may_wait && seated <= CROWD) {
                tokio::time::sleep(grace).await;
            }
            match note.lease_of(caller.number) {
                None => {}
                Some(_) if may_wait && (seated > CROWD || note.crowd().1 > arrivals) => {
                    end = end.min(needed)
                }
                Some(_) => own.push(want.key.clone()),
            }
        }
        own.sort_unstable();
        self.go_on(|want| own.binary_search(&want.key).is_ok());
        end
    }

    /// Notes that the caller is told nil for each key that it has no value for, and so will load it.
    pub(crate) fn hand_over(mut self) -> FinishedReads<'a> {
        self.go_on(|_| true);
        for want in &mut self.lookups.wants {
            if let Some(load) = want.take_load() {
                self.caller.loads(load);
            }
        }
        FinishedReads(self)
    }
}

/// What some [`CacheReads`] have come to.
pub(crate) struct FinishedReads<'a>(CacheReads<'a>);

impl FinishedReads<'_> {
    /// The answer to a `GET` of `key`, unless that is nil.
    pub(super) fn found(&self, key: &[u8]) -> Option<Answer> {
        answer(&self.0.lookups.wants[*self.0.places.get(key)?])
    }
}

/// The value or the error that `want` has come to, if it has.
pub(super) fn answer(want: &Want) -> Option<Answer> {
    match want.decision() {
        None => Some(want.failure.clone()?.map_err(NoReply::from)),
        Some(Decision::Serve | Decision::ServeCopy) => Some(Ok(want.value.as_ref()?.bytes.clone())),
        Some(Decision::NoPlace) => Some(Err(NoReply::not_executed(
            Cause::PoolTimeout,
            "the key is missing, and as many loads are running as `max_loads` allows",
        ))),
        Some(_) => None,
    }
}
