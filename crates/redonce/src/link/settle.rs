//! Finds out what became of the batches of a lost connection.
//!
//! Settling is not a retry: no breaker, permit or budget stands in its way. It goes on after the
//! callers' deadlines too, until the fence is up or the ledger must have expired.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

use bytes::Bytes;
use redonce_core::{
    ledger::{self, BatchId, Ledger, Verdict},
    resp,
};

use super::{Attempt, Job, Kind, Link, Miss, Payload, Price, table::Ticket};
use crate::{Backoff, Cause, Jitter, clock, error::Fault, pool::Site, route::Trail};

/// The pace while the server answers with errors, as when it is loading.
const PACE: Backoff =
    Backoff::linear(Duration::from_millis(10)).cap(Duration::from_secs(2)).jitter(Jitter::Equal);

/// A ledger whose connection was lost.
pub(super) struct Doubt {
    pub(super) ledger: Ledger,
    pub(super) batches: Vec<(BatchId, Vec<Ticket>)>,
    /// Falls as late replies come in. At zero there is nothing left to fence.
    pub(super) unanswered: Arc<AtomicUsize>,
    pub(super) fault: Fault,
    pub(super) price: Price,
}

/// Keeps a closing link running while it lives.
struct Settler(Arc<Link>);

impl Drop for Settler {
    fn drop(&mut self) {
        self.0.signal(|state| state.settlers -= 1);
    }
}

pub(super) fn start(link: &Arc<Link>, doubt: Doubt) {
    link.state.lock().settlers += 1;
    link.site.env.spawn(Settler(link.clone()).run(doubt));
}

impl Settler {
    async fn run(self, doubt: Doubt) {
        let ids: Vec<_> = doubt.batches.iter().map(|(id, _)| *id).collect();
        let (mut trail, mut pace) = (Trail::new(&self.0, doubt.ledger.key()), PACE);
        while doubt.unanswered.load(Relaxed) > 0 && !doubt.ledger.has_expired(clock::now()) {
            let reply = match self.ask(&mut trail, |out| doubt.ledger.write_settle(out, &ids)).await
            {
                Ok(reply) => reply,
                Err(Miss::Ended { fault, .. }) if fault.cause == Cause::Closed => return,
                // The dialler sets the pace.
                Err(_) => continue,
            };
            if let Some(verdicts) = ledger::verdicts(&reply, &ids) {
                self.announce(&doubt, verdicts, trail.successor().await);
                break;
            }
            trail.follow(resp::error_text(&reply).unwrap_or_default());
            tokio::time::sleep(pace.next().unwrap_or_default()).await;
        }
        let _ = self.ask(&mut trail, |out| doubt.ledger.write_delete(out)).await;
    }

    async fn ask(
        &self,
        trail: &mut Trail,
        write: impl FnOnce(&mut Vec<u8>),
    ) -> Result<Bytes, Miss> {
        let (link, asking) = trail.next();
        let settings = &self.0.site.env.settings;
        let timeout = settings.command_timeout;
        let deadline = clock::now() + settings.connect_timeout + 2 * timeout;
        let job = Job {
            kind: Kind::Settle,
            asking,
            routed: true,
            flushes: false,
            weight: 1,
            timeout,
            deadline,
        };
        let encode = |payload: &mut Payload| {
            write(&mut payload.bytes);
            payload.replies = 1;
        };
        let mut attempt = Attempt::new(&link);
        attempt.submit(job, super::own_waker().await, encode)?;
        attempt.await.map_err(|miss| *miss)
    }

    fn announce(&self, doubt: &Doubt, verdicts: Vec<Verdict>, successor: Option<Arc<Site>>) {
        let never_ran = match successor {
            Some(site) => Miss::NotRunOn(doubt.fault.clone(), site),
            None => Miss::NotRun(doubt.fault.clone(), doubt.price),
        };
        let lost = Miss::unknown(Cause::ReceiptLost, Some(doubt.fault.cause));
        let (mut wakers, mut recovered) = (Vec::new(), 0);
        let mut state = self.0.state.lock();
        for ((_, tickets), mut verdict) in doubt.batches.iter().zip(verdicts) {
            for &ticket in tickets {
                let result = match &mut verdict {
                    Verdict::Ran(replies) => replies.next().ok_or_else(|| lost.clone()),
                    Verdict::NeverRan => Err(never_ran.clone()),
                    Verdict::Unknown => Err(lost.clone()),
                };
                let ran = result.is_ok();
                let waker = state.table.finish(ticket, result.map_err(Box::new));
                recovered += u64::from(ran && waker.is_some());
                wakers.extend(waker);
            }
        }
        drop(state);
        if recovered > 0 {
            self.0.site.served();
            self.0.site.env.observer.recovered.add(recovered);
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}
