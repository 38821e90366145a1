//! Permits, with a bounded line of waiters.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};

use tokio::sync::{Semaphore, SemaphorePermit};

use super::Site;
use crate::{Cause, clock};

pub(crate) struct Gate {
    permits: Semaphore,
    size: u32,
    waiting: AtomicUsize,
}

impl Gate {
    pub(crate) fn new(size: u32) -> Self {
        let size = (size as usize).min(Semaphore::MAX_PERMITS);
        Self { permits: Semaphore::new(size), size: size as u32, waiting: 0.into() }
    }

    #[inline]
    pub(crate) fn try_enter(&self, permits: u32) -> Option<SemaphorePermit<'_>> {
        self.permits.try_acquire_many(permits.min(self.size)).ok()
    }

    /// Waits in line. Nobody waits for a node that can't be reached.
    pub(crate) async fn enter(
        &self,
        permits: u32,
        site: &Site,
        deadline: Instant,
    ) -> Result<SemaphorePermit<'_>, Cause> {
        if let Some(permit) = self.try_enter(permits) {
            return Ok(permit);
        }
        let (settings, observer) = (&site.env.settings, &site.env.observer);
        let ahead = self.waiting.fetch_add(1, Relaxed);
        let _place = Place(&self.waiting);
        if ahead >= settings.max_waiting || site.is_down() {
            return Err(Cause::QueueFull);
        }
        let _pending = observer.waiting.hold();
        let started = clock::now();
        let end = deadline.min(started + settings.pool_timeout);
        let permit = clock::until(end, self.permits.acquire_many(permits.min(self.size))).await;
        observer.wait_time.record(clock::now() - started);
        let timeout = if end < deadline { Cause::PoolTimeout } else { Cause::Deadline };
        permit.ok_or(timeout)?.map_err(|_| Cause::Closed)
    }

    /// Returns a permit that was forgotten so that it could outlive its borrow.
    pub(crate) fn leave(&self) {
        self.permits.add_permits(1);
    }

    pub(crate) fn in_use(&self) -> usize {
        self.size as usize - self.permits.available_permits()
    }
}

struct Place<'a>(&'a AtomicUsize);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
