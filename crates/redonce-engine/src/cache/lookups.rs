//! Drives the lookups of some keys together: their reads, their claims and their waits.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use redonce_core::cache::{Claimed, Decision, Ending, Step};

use super::{Access, Cache, Place, claim, lease, load, read, want::Want};
use crate::{clock, observe::Held};

/// How often [`Lookups::advance`] reads and claims, if each claim finds that the key has changed.
const MOST_ROUNDS: usize = 3;
/// How long a waiter that is woken waits for more changes, for each thing that it watches.
const GATHER_FOR_EACH: Duration = Duration::from_micros(20);

/// Some lookups. When it is dropped, it gives up the leases that nobody has taken on.
pub struct Lookups<'a> {
    access: Access<'a>,
    /// The keys.
    pub wants: Vec<Want>,
    /// What their tokens are made of, once one needs a token.
    pub name: Option<Bytes>,
    /// Whether they are loaded together, and so take one place under a cap.
    is_one_load: bool,
    /// Its place in a cap's line, which it keeps while it looks at a key that has changed.
    line: Option<(Arc<Cache>, BoxFuture<'static, Place>, Held)>,
    began: Instant,
}

impl<'a> Lookups<'a> {
    /// The keys of one caller, who loads those that are missing together.
    pub fn together(access: Access<'a>, wants: Vec<Want>) -> Self {
        Self { access, wants, name: None, is_one_load: true, line: None, began: clock::now() }
    }

    /// The keys of as many callers.
    pub fn apart(access: Access<'a>, wants: Vec<Want>) -> Self {
        let mut lookups = Self::together(access, wants);
        lookups.is_one_load = false;
        lookups
    }

    /// Whether any has yet to end.
    pub fn is_open(&self) -> bool {
        self.wants.iter().any(Want::is_open)
    }

    fn at(&self, is_step: impl Fn(&Step) -> bool) -> Vec<usize> {
        (0..self.wants.len()).filter(|&at| self.wants[at].step().is_some_and(&is_step)).collect()
    }

    /// Reads the keys that are to be read.
    pub async fn read(&mut self) {
        let (access, mut places) = (self.access, self.at(|step| *step == Step::Read));
        places.retain(|&at| {
            let want = &mut self.wants[at];
            want.find_note(access);
            // To ask a server that is still away would take the time that the caller has to wait.
            let was_away = want.watch.is_some() && want.looked.is_none();
            if was_away && access.is_away(&want.cache.redis_key(&want.key)) {
                want.watch_here();
                want.take_outage(access);
                return false;
            }
            true
        });
        if places.is_empty() {
            return;
        }
        let asks: Vec<_> = places.iter().map(|&at| self.wants[at].ask()).collect();
        let readings = read::read(access, &asks).await;
        for (at, reading) in places.into_iter().zip(readings) {
            self.wants[at].take_reading(access, reading);
        }
    }

    /// How long the first of those that are open would wait for a silent server before it loads. That
    /// is no time if it has a value, or its server is known to be away.
    pub fn patience(&self) -> Duration {
        let access = Access { is_barred: false, ..self.access };
        let patience = |want: &Want| {
            let is_away = access.is_away(&want.cache.redis_key(&want.key));
            if is_away || want.refreshes() { Duration::ZERO } else { want.terms.patience }
        };
        let least = self.wants.iter().filter(|want| want.is_open()).map(patience).min();
        least.unwrap_or_default().min(self.access.handle.deadline())
    }

    /// Has those that are open read Redis, now that their login is no longer barred from it.
    pub async fn lift_bar(&mut self) {
        self.access.is_barred = false;
        for want in self.wants.iter_mut().filter(|want| want.is_open()) {
            want.lookup.handle_return();
            want.watch = None;
        }
        self.read().await;
    }

    /// Goes on until each has ended or has to wait.
    pub async fn advance(&mut self) {
        for _ in 0..MOST_ROUNDS {
            self.read().await;
            self.take_places();
            self.claim().await;
            self.take_places();
            if self.at(|step| *step == Step::Read).is_empty() {
                break;
            }
        }
        if self.at(|step| matches!(step, Step::Queue(_))).is_empty() {
            self.line = None;
        }
        for want in &mut self.wants {
            let waits = matches!(want.step(), Some(Step::Wait(_))) && !want.refreshes();
            if waits && !std::mem::replace(&mut want.has_waited, true) {
                want.cache.counts.shared_waits.add(1);
            }
        }
    }

    /// Ends the waiting of those that are `meant`, with no further word from Redis.
    pub fn stop_waiting(&mut self, is_meant: impl Fn(&Want) -> bool) {
        let (access, now) = (self.access, clock::now());
        for want in self.wants.iter_mut().filter(|want| want.is_open() && is_meant(want)) {
            want.caller().waits_until = now;
            want.decide(access, |lookup, _, _| lookup.handle_limit());
        }
        self.take_places();
    }

    fn take_places(&mut self) {
        let (access, mut shared) = (self.access, Vec::new());
        if self.is_one_load {
            for want in &self.wants {
                remember_place(&mut shared, want);
            }
        }
        for want in &mut self.wants {
            while let Some(&Step::TakePlace { spare }) = want.step() {
                want.lookup.set_name(self.name.get_or_insert_with(lease::new_token).clone());
                let caller = *want.caller();
                if let Some(cap) = want.cache.cap.as_ref().filter(|_| !caller.is_nested) {
                    let ours = shared.iter().find(|(cache, _)| Arc::ptr_eq(cache, &want.cache));
                    let ours = want.place.take().or_else(|| ours.map(|(_, place)| place.clone()));
                    let time = caller.lease.unwrap_or(want.cache.rules.lease);
                    want.place = ours.or_else(|| cap.try_enter(time, spare).map(Arc::new));
                }
                let has_place = want.place.is_some() || want.cache.cap.is_none();
                want.decide(access, |lookup, key, now| lookup.handle_place(has_place, key, now));
                if self.is_one_load {
                    remember_place(&mut shared, want);
                }
            }
        }
    }

    async fn claim(&mut self) {
        let places = self.at(|step| matches!(step, Step::Claim(_)));
        let (access, Some(name)) = (self.access, self.name.clone().filter(|_| !places.is_empty()))
        else {
            return;
        };
        for &at in &places {
            // It may succeed on the server after we are dropped.
            self.wants[at].claimed = Some(name.clone());
        }
        let wants: Vec<_> = places.iter().map(|&at| &self.wants[at]).collect();
        for (at, claimed, error) in claim::claim(access, &wants, &name).await {
            let want = &mut self.wants[places[at]];
            (want.claimed, want.shared_error) = (None, error);
            if matches!(claimed, Claimed::Away) {
                want.looked = None;
            }
            want.decide(access, |lookup, key, now| lookup.handle_claim(claimed, key, now));
        }
    }

    /// Sleeps until there is a reason to [`advance`](Self::advance).
    pub async fn sleep(&mut self) {
        let now = clock::now();
        let (next_poll, mut end) =
            (now + lease::poll_pause(now - self.began), clock::after(now, Duration::MAX));
        let (mut changes, mut breaks) = (FuturesUnordered::new(), FuturesUnordered::new());
        for want in self.wants.iter().filter(|want| want.is_open()) {
            end = end.min(want.wakes_at(now, next_poll));
            let Some(watch) = &want.watch else { continue };
            for mark in watch.marks() {
                changes.push(want.cache.copies.change_of(mark));
            }
            breaks.extend(watch.trust.as_ref().map(|trust| trust.ended()));
        }
        let queued = self.wants.iter().find(|want| matches!(want.step(), Some(Step::Queue(_))));
        if let (None, Some(Want { cache, terms, .. })) = (&self.line, queued)
            && let Some(cap) = cache.cap.clone()
        {
            let entering = cap.enter(terms.caller.lease.unwrap_or(cache.rules.lease)).boxed();
            self.line = Some((cache.clone(), entering, cache.counts.loads_waiting.hold()));
        }
        let entering = OptionFuture::from(self.line.as_mut().map(|(_, entering, _)| entering));
        let place = tokio::select! {
            biased;
            Some(place) = entering => Some(Arc::new(place)),
            () = std::future::ready(()), if end <= now => None,
            Some(()) = changes.next() => None,
            Some(()) = breaks.next() => None,
            () = tokio::time::sleep_until(end.into()) => None,
        };
        // Each wake goes through all the keys, so with many it waits for more of them to change.
        let gathering = GATHER_FOR_EACH * changes.len() as u32;
        drop((changes, breaks));
        if gathering >= Duration::from_millis(1) && place.is_none() {
            tokio::time::sleep_until(end.min(clock::now() + gathering).into()).await;
        }
        self.wake(place, next_poll);
    }

    /// Has those look again that have a reason to. One `place` that has come free serves all of its cache.
    fn wake(&mut self, place: Option<Arc<Place>>, next_poll: Instant) {
        let now = clock::now();
        let (access, cache) = (self.access, self.line.take_if(|_| place.is_some()).map(|it| it.0));
        for want in &mut self.wants {
            if matches!(want.step(), Some(Step::Queue(_))) {
                let is_first = !std::mem::replace(&mut want.has_queued, true);
                want.cache.counts.capped.add(is_first.into());
                if cache.as_ref().is_some_and(|cache| Arc::ptr_eq(cache, &want.cache)) {
                    want.place.clone_from(&place);
                }
            }
            let is_due = want.wakes_at(now, next_poll) <= now;
            if want.is_open() && (is_due || want.place.is_some() || want.is_stirred()) {
                let was_open = !matches!(want.step(), Some(Step::Queue(_)));
                want.decide(access, |lookup, _, now| lookup.handle_wake(now));
                if was_open && want.step() != Some(&Step::Read) && want.terms.caller.loads_at_limit
                {
                    want.cache.counts.wait_timeouts.add(1);
                }
            }
        }
    }

    /// Takes out those that have ended.
    pub fn take_ended(&mut self) -> Vec<Want> {
        let has_load = |want: &Want| matches!(want.decision(), Some(Decision::Load(_)));
        if self.wants.iter().any(has_load) {
            // A token stands for one load, so that nothing late can revive its lease.
            self.name = None;
        }
        self.wants.extract_if(.., |want| !want.is_open()).collect()
    }
}

impl Drop for Lookups<'_> {
    fn drop(&mut self) {
        let unwanted = self.wants.iter_mut().filter_map(|want| {
            let token = want.claimed.take()?;
            Some(want.load(token))
        });
        load::release_soon(self.access, unwanted.collect(), Ending::Passed);
    }
}

fn remember_place(shared: &mut Vec<(Arc<Cache>, Arc<Place>)>, want: &Want) {
    if let Some(place) = &want.place
        && !shared.iter().any(|(cache, _)| Arc::ptr_eq(cache, &want.cache))
    {
        shared.push((want.cache.clone(), place.clone()));
    }
}
