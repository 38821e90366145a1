//! Puts a job that no caller got back where it was.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::future::join_all;
use redonce_core::{
    pop::{self, Job},
    resp::ErrorClass,
};
use tokio::runtime::Handle;

use super::{Call, CommandResult, Options, sequence};
use crate::{
    clock,
    error::Cause,
    node::Finding,
    pool::{Pool, Running},
    returns::{PutBackReport, Queue, Taken},
};

/// How long a job is held for a server that is full or away.
const LONGEST_HOLD: Duration = Duration::from_secs(3600);
/// So that one call ends well within its deadline, however large the jobs.
const JOBS_AT_ONCE: usize = 64;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The means to put back what one pop took. It counts as a running call, so a shutdown waits for it.
pub(super) struct PutBack {
    running: Running<Arc<Pool>>,
    runtime: Handle,
    /// Those of the pop, joined.
    keys: Vec<u8>,
    /// See [`Returns::next_number`](crate::returns::Returns::next_number).
    number: u64,
    /// That of the `keys`, which it uses until it is dropped.
    queue: Arc<Queue>,
}

/// A job that is being put back.
struct Open {
    taken: Taken,
    report: PutBackReport,
    /// How many of its parts are back.
    done: usize,
}

/// Why a write has not put its job back.
enum Obstacle {
    /// It did not run, and may do later.
    Passing(&'static str),
    Final(&'static str),
}

impl PutBack {
    pub(super) fn new(pool: &Arc<Pool>, runtime: Handle, keys: Vec<u8>, number: u64) -> Self {
        Self {
            running: Running::new(pool.clone()),
            runtime,
            queue: pool.returns.join(&keys),
            keys,
            number,
        }
    }

    /// Starts a task that waits for the job that the `pop` took, or for why that is unknown.
    pub(super) fn start(
        self,
        pop: impl Future<Output = Result<Option<Taken>, Cause>> + Send + 'static,
    ) {
        let (runtime, pool) = (self.runtime.clone(), self.running.pool());
        let (stop, mut report) =
            (pool.env.stop.clone(), PutBackReport::new(pool.env.observer.clone()));
        let awaited = self.queue.turn.clone().try_read_owned();
        runtime.spawn(stop.run_until_cancelled_owned(async move {
            match pop.await {
                Ok(Some(taken)) => {
                    self.add(taken, report);
                    drop(awaited);
                    return self.take_turn().await;
                }
                Ok(None) => report.result = Ok(false),
                Err(cause) => report.result = Err(cause.text()),
            }
            drop(report);
        }));
    }

    fn add(&self, taken: Taken, mut report: PutBackReport) {
        let settings = &self.running.pool().env.settings;
        if let Some(batch) = &taken.batch {
            // After a failover, the next try must still find it.
            batch.ledger.tally().keep_for(2 * LONGEST_PAUSE);
        }
        let mut jobs = self.queue.jobs.lock();
        if jobs.len() < settings.max_waiting.max(settings.max_in_flight as usize) {
            jobs.insert(self.number, (taken, report));
        } else {
            report.result = Err("too many wait to be put back");
        }
    }

    /// Puts back all that the queue has by then, and tries again for as long as that may help.
    async fn take_turn(&self) {
        let (pool, end) = (self.running.pool(), clock::after(clock::now(), LONGEST_HOLD));
        let _turn = self.queue.turn.write().await;
        let jobs = std::mem::take(&mut *self.queue.jobs.lock()).into_values().rev();
        let mut open: VecDeque<_> =
            jobs.map(|(taken, report)| Open { taken, report, done: 0 }).collect();
        let mut pause = FIRST_PAUSE;
        while !open.is_empty() {
            let Err(obstacle) = write_first(pool, &mut open).await else { continue };
            if clock::now() >= end {
                for job in &mut open {
                    job.report.result = Err(obstacle);
                }
                return;
            } else if pause == FIRST_PAUSE {
                pool.env.observer.job_held(obstacle);
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}

impl Drop for PutBack {
    fn drop(&mut self) {
        self.running.pool().returns.leave(&self.keys);
    }
}

/// Sends the next part of the first of the `open` jobs, as protected writes. Those that are back or
/// lost leave the list. It fails if any is to be tried again.
async fn write_first(pool: &Pool, open: &mut VecDeque<Open>) -> Result<(), &'static str> {
    let settings = &pool.env.settings;
    // As long as the ledger is sure to say whether they ran.
    let mut options = Options { deadline: settings.ledger_ttl() / 2, ..Options::of(settings) };
    if open.iter().any(|job| job.taken.is_unconfirmed) {
        options.replicas = 0;
    }
    // A failover may undo a pop, so its job goes to this primary or is looked into again.
    options.set_max_retries(0);
    options.set_impatient();
    let popped = drop_those_never_popped(pool, open).await?;
    // The next job must follow all parts of this one.
    let has_more = open.iter().position(|it| it.done + 1 < it.taken.job.parts());
    let count = has_more.map_or(open.len(), |at| at + 1).min(popped);
    if count == 0 {
        return Ok(());
    }
    let jobs: Vec<_> = open.drain(..count).collect();

    let left = |job: &Open| Some(job.taken.expiry?.saturating_duration_since(clock::now()));
    let ttls: Vec<_> = jobs.iter().map(|job| Job::ttl_word(left(job))).collect();
    let commands: Vec<_> =
        jobs.iter().zip(&ttls).map(|(it, ttl)| it.taken.job.put_back(it.done, ttl)).collect();
    let mut answers = vec![None; count];
    pool.scripts.trust(pop::PUT_BACK);
    sequence::all_in_lua(&mut Call::new(pool, &options), &commands, &mut answers).await;
    drop(commands);

    let mut result = Ok(());
    for (mut job, answer) in jobs.into_iter().zip(answers).rev() {
        match obstacle(answer) {
            None if job.done + 1 == job.taken.job.parts() => job.report.result = Ok(true),
            None => open.push_front(Open { done: job.done + 1, ..job }),
            Some(Obstacle::Final(reason)) => job.report.result = Err(reason),
            Some(Obstacle::Passing(reason)) => {
                result = Err(reason);
                open.push_front(job);
            }
        }
    }
    result
}

/// Takes out of the first `open` jobs those whose pop the present primary does not have, and says how
/// many of them are left. Where no ledger tells, a pop counts as there unless it was unconfirmed.
async fn drop_those_never_popped(
    pool: &Pool,
    open: &mut VecDeque<Open>,
) -> Result<usize, &'static str> {
    let end = clock::after(clock::now(), pool.env.settings.deadline);
    let find = async |job: &Open| {
        let Some(batch) = &job.taken.batch else { return Finding::Confirmed };
        let Some(node) = pool.router.primary_now(pool.router.slot_of_key(&job.taken.job.key))
        else {
            return Finding::Interrupted;
        };
        let finding = async {
            if job.taken.is_unconfirmed {
                node.replicas.ask(0, Some(batch.proof.clone())).await
            } else if node.link.lacks(&batch.proof).await {
                Finding::Lacking
            } else {
                Finding::Confirmed
            }
        };
        clock::until(end, finding).await.unwrap_or(Finding::Interrupted)
    };
    let jobs: Vec<_> = open.drain(..open.len().min(JOBS_AT_ONCE)).collect();
    let findings = join_all(jobs.iter().map(find).collect::<Vec<_>>()).await;
    let (mut result, mut kept) = (Ok(()), 0);
    for (mut job, finding) in jobs.into_iter().zip(findings).rev() {
        match finding {
            Finding::Confirmed => {
                kept += 1;
                open.push_front(job);
            }
            Finding::Lacking => job.report.result = Ok(false),
            Finding::Untold => {
                job.report.result = Err("the new primary can't tell if it was popped")
            }
            _ => {
                result = Err(Cause::Unavailable.text());
                open.push_front(job);
            }
        }
    }
    result.map(|()| kept)
}

fn obstacle(answer: Option<CommandResult>) -> Option<Obstacle> {
    Some(match answer {
        None => Obstacle::Passing(Cause::Unavailable.text()),
        Some(Ok(reply)) => match ErrorClass::of_reply(&reply)? {
            ErrorClass::OutOfMemory => Obstacle::Passing("the server is full"),
            ErrorClass::WrongType => Obstacle::Final("its key has another type now"),
            class if class.is_transient_or_redirect() => {
                Obstacle::Passing(Cause::Unavailable.text())
            }
            _ => Obstacle::Final("the server forbids LPUSH, RPUSH, ZADD or SADD on its key"),
        },
        Some(Err(error)) if error.last.cause == Cause::Unconfirmed => return None,
        Some(Err(error)) if error.unknown || error.last.cause == Cause::Closed => {
            Obstacle::Final(error.last.cause.text())
        }
        Some(Err(error)) => Obstacle::Passing(error.last.cause.text()),
    })
}
