//! The jobs that are on their way back to their queues, and their order.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use parking_lot::Mutex;
use redonce_core::{ledger::RanBatch, pop::Job};
use tokio::sync::RwLock;

use crate::observe::Observer;

/// A job, and when its key was to expire.
pub(crate) struct Taken {
    pub(crate) job: Job,
    pub(crate) expiry: Option<Instant>,
    /// The batch of its pop. A failover that loses this has returned the job by itself.
    pub(crate) batch: Option<Arc<RanBatch>>,
    /// Whether its pop waited for replicas in vain.
    pub(crate) is_unconfirmed: bool,
}

/// Counts what became of one abandoned pop, when it is dropped. So each lost job is logged.
pub(crate) struct PutBackReport {
    observer: Arc<Observer>,
    /// Whether a job was put back, or why one may be lost.
    pub(crate) result: Result<bool, &'static str>,
}

impl PutBackReport {
    pub(crate) fn new(observer: Arc<Observer>) -> Self {
        Self { observer, result: Err("the client stopped") }
    }
}

impl Drop for PutBackReport {
    fn drop(&mut self) {
        match self.result {
            Ok(put_back) => self.observer.jobs_put_back.add(put_back.into()),
            Err(reason) => self.observer.job_lost(reason),
        }
    }
}

/// What is to go back to the keys of one kind of pop.
#[derive(Default)]
pub(crate) struct Queue {
    /// Each abandoned pop holds the read lock until its reply is there. The holder of the write lock
    /// puts all `jobs` back.
    /// So pops that were abandoned together are all in `jobs` before the first goes back.
    pub(crate) turn: Arc<RwLock<()>>,
    /// By the number of their pop. The last goes back first.
    pub(crate) jobs: Mutex<BTreeMap<u64, (Taken, PutBackReport)>>,
}

#[derive(Default)]
pub(crate) struct Returns {
    pops: AtomicU64,
    queues: Mutex<HashMap<Vec<u8>, InUse>>,
}

#[derive(Default)]
struct InUse {
    queue: Arc<Queue>,
    users: usize,
}

impl Returns {
    /// Numbers a pop that is about to be sent.
    pub(crate) fn next_number(&self) -> u64 {
        self.pops.fetch_add(1, Relaxed)
    }

    /// The queue for `keys`, which lasts until each user has called [`leave`](Self::leave).
    pub(crate) fn join(&self, keys: &[u8]) -> Arc<Queue> {
        let mut queues = self.queues.lock();
        let InUse { queue, users } = queues.entry(keys.into()).or_default();
        *users += 1;
        queue.clone()
    }

    pub(crate) fn leave(&self, keys: &[u8]) {
        let mut queues = self.queues.lock();
        let Some(InUse { users, .. }) = queues.get_mut(keys) else { return };
        *users -= 1;
        if *users == 0 {
            queues.remove(keys);
        }
    }
}
