//! The one dialler of a link, and its pace.

use std::{
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;

use crate::{Backoff, Jitter, error::Fault, net::Conn, pool::Site};

/// Its own pace and not the pool's, whose delays may be too long to settle within a deadline.
const PACE: Backoff = Backoff::exponential(Duration::from_millis(50)).jitter(Jitter::Equal);
const CAP_FOR_CALLERS: Duration = Duration::from_millis(500);
/// When only a fence is waiting.
const CAP_UNATTENDED: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Dialler {
    dialling: Option<BoxFuture<'static, Result<Conn, Fault>>>,
    /// Dials since a connection last served a call.
    futile: u32,
    /// The earliest next dial for a caller, and for a fence alone.
    not_before: Option<(Instant, Instant)>,
}

impl Dialler {
    pub(super) fn is_dialling(&self) -> bool {
        self.dialling.is_some()
    }

    /// Starts a dial, or says when it may.
    pub(super) fn start(
        &mut self,
        site: &Arc<Site>,
        for_callers: bool,
        now: Instant,
    ) -> Option<Instant> {
        let earliest = self.not_before.map(|(soon, late)| if for_callers { soon } else { late });
        let later = earliest.filter(|&earliest| now < earliest);
        if later.is_none() {
            let site = site.clone();
            self.dialling = Some(Box::pin(async move { site.dial().await }));
        }
        later
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Conn, Fault>> {
        let Some(dialling) = &mut self.dialling else { return Poll::Pending };
        let result = ready!(dialling.as_mut().poll(cx));
        self.dialling = None;
        Poll::Ready(result)
    }

    /// After a dial that failed, or whose connection was lost before it served a call.
    pub(super) fn slow_down(&mut self, now: Instant) {
        let step = self.futile.min(16) as usize;
        let after = |cap| now + PACE.cap(cap).nth(step).unwrap_or(cap);
        self.not_before = Some((after(CAP_FOR_CALLERS), after(CAP_UNATTENDED)));
        self.futile = self.futile.saturating_add(1);
    }
}
