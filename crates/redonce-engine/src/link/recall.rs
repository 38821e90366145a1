//! Lets the owner of a call stop what has not been sent, and learn whether anything has.

use std::{fmt, sync::Arc, time::Instant};

use parking_lot::Mutex;
use redonce_core::{ledger::RanBatch, session::Ticket};

use super::{Attempt, Link};
use crate::error::{Cause, Reason};

/// Follows the attempts of one call, which makes one at a time.
pub(crate) struct Recall {
    /// Until when an attempt waits for its reply, in place of the call's deadline.
    pub(crate) end: Instant,
    state: Mutex<RecallState>,
}

#[derive(Default)]
struct RecallState {
    latest: Option<(Arc<Link>, Ticket)>,
    recalled: Option<Cause>,
    /// Whether the latest attempt has run, and now waits for replicas.
    has_run: bool,
    /// The batch of the latest attempt that was answered.
    batch: Option<Arc<RanBatch>>,
    unconfirmed: Option<Reason>,
}

impl Recall {
    pub(crate) fn new(end: Instant) -> Self {
        Self { end, state: Mutex::default() }
    }

    /// Takes note of an `attempt` that was just submitted to `link`.
    pub(crate) fn follow(&self, link: &Arc<Link>, attempt: &Attempt<'_>) {
        let mut state = self.state.lock();
        state.latest = attempt.ticket.map(|ticket| (link.clone(), ticket));
        state.has_run = false;
        if let Some(cause) = state.recalled {
            drop(state);
            self.recall(cause);
        }
    }

    /// Notes the `batch` in which the latest attempt ran.
    pub(crate) fn ran_in(&self, batch: Option<Arc<RanBatch>>) {
        self.state.lock().batch = batch;
    }

    pub(crate) fn take_batch(&self) -> Option<Arc<RanBatch>> {
        self.state.lock().batch.take()
    }

    /// Notes that the latest attempt has its reply, which is held back until replicas have its writes.
    pub(crate) fn has_run(&self) {
        self.state.lock().has_run = true;
    }

    pub(crate) fn waits_for_replicas(&self) -> bool {
        self.state.lock().has_run
    }

    /// Notes why too few have.
    pub(crate) fn unconfirmed(&self, reason: Reason) {
        self.state.lock().unconfirmed = Some(reason);
    }

    pub(crate) fn take_unconfirmed(&self) -> Option<Reason> {
        self.state.lock().unconfirmed.take()
    }

    /// Ends an unsent attempt, and any later one, for `cause`. Says whether no reply is outstanding.
    pub(crate) fn recall(&self, cause: Cause) -> bool {
        let mut state = self.state.lock();
        state.recalled = Some(cause);
        if state.has_run {
            return false;
        }
        let Some((link, ticket)) = state.latest.clone() else { return true };
        drop(state);
        link.signal(|link| link.session.recall(ticket, cause.into()))
    }
}

impl fmt::Debug for Recall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recall").finish_non_exhaustive()
    }
}
