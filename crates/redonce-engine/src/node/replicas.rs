//! Finds out whether replicas have a node's writes, for all who wait at once.
//!
//! `WAIT` speaks only for its own connection, and blocks it. So each *round* has a connection to
//! itself, where it reads the waiters' ledgers, writes a marker, and sends `WAIT`. The ledgers show
//! that this server has their writes, and a replica that has the marker has all that came before it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use redonce_core::{
    ledger::{Proof, Refusal},
    resp::{self, ErrorClass, Frames},
};
use tokio::sync::oneshot;

use super::Server;
use crate::{
    clock,
    error::{Cause, Reason},
    link::BoundLink,
};

const MARKER: &str = include_str!("marker.lua");
/// The pause after a round that has failed on a new connection.
const PAUSE: Duration = Duration::from_millis(50);
/// Stands for the count of a server that may not answer `WAIT` at all.
const UNTRIED: i64 = -1;

/// What a round has found for one waiter.
#[derive(Clone, Debug)]
pub(crate) enum Finding {
    /// The server has its write, and so have as many replicas as it wants.
    Confirmed,
    /// The server's ledger ends before its write.
    Lacking,
    /// The server is not the one that ran its write, and has no such ledger.
    Untold,
    /// The server forbids what a round needs, in these words.
    Refused(Reason),
    /// No connection could be made.
    Unreachable(Reason),
    /// The round was cut short. Another may do.
    Interrupted,
}

struct Waiter {
    /// With none, it asks only about the replicas.
    proof: Option<Arc<Proof>>,
    tell: oneshot::Sender<Finding>,
}

pub(crate) struct Replicas {
    server: Arc<Server>,
    /// Those who wait for the next round, by how many replicas they want. Each entry has a task.
    queues: Mutex<BTreeMap<u32, Vec<Waiter>>>,
    waiting: AtomicUsize,
    /// The connections of past rounds, each with the server's generation.
    idle: Mutex<Vec<(u64, BoundLink)>>,
    /// What the latest `WAIT` said.
    count: AtomicI64,
    /// Whether the server has refused `SET` as a marker, as when it is full.
    marks_in_lua: AtomicBool,
}

/// Counts a waiter until it is dropped.
struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// The task that runs the rounds of one queue.
struct Rounds {
    replicas: Arc<Replicas>,
    wanted: u32,
    has_queue: bool,
}

impl Replicas {
    pub(super) fn new(server: Arc<Server>) -> Arc<Self> {
        let (queues, waiting, idle, marks_in_lua) = Default::default();
        Arc::new(Self { server, queues, waiting, idle, count: UNTRIED.into(), marks_in_lua })
    }

    /// Whether the latest round reached `wanted` replicas. With 0, whether rounds work here.
    pub(crate) fn have_reached(&self, wanted: u32) -> bool {
        self.count.load(Relaxed) >= wanted.into()
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    /// Waits for a round that begins after now. The caller bounds the time.
    pub(crate) async fn ask(self: &Arc<Self>, wanted: u32, proof: Option<Arc<Proof>>) -> Finding {
        let (tell, told) = oneshot::channel();
        let (waiting, _counted) = (self.waiting.fetch_add(1, Relaxed), Waiting(&self.waiting));
        let has_task = {
            let mut queues = self.queues.lock();
            let has_task = queues.contains_key(&wanted);
            let queue = queues.entry(wanted).or_default();
            if queue.len() > 2 * waiting {
                queue.retain(|waiter| !waiter.tell.is_closed());
            }
            queue.push(Waiter { proof, tell });
            has_task
        };
        if !has_task {
            let rounds = Rounds { replicas: self.clone(), wanted, has_queue: true };
            self.server.env.spawn_upkeep(rounds.run());
        }
        told.await.unwrap_or(Finding::Interrupted)
    }

    /// How many replicas confirm a write by `end`, or as soon as `wanted` have.
    pub(crate) async fn count(self: &Arc<Self>, wanted: u32, end: Instant) -> Result<u32, Reason> {
        loop {
            match clock::until(end, self.ask(wanted, None)).await {
                Some(Finding::Refused(reason) | Finding::Unreachable(reason)) => {
                    return Err(reason);
                }
                Some(Finding::Interrupted) => {}
                _ => {
                    return self.count.load(Relaxed).try_into().map_err(|_| Cause::Deadline.into());
                }
            }
        }
    }

    pub(super) fn close(&self) {
        self.idle.lock().clear();
    }

    /// One round, which takes out of `waiters` those whose own write it has a finding about. What it
    /// returns holds for the others.
    async fn round(&self, wanted: u32, waiters: &mut Vec<Waiter>, is_new: &mut bool) -> Finding {
        let mut generation = self.server.generation.subscribe();
        let began = *generation.borrow_and_update();
        let idle = self.idle.lock().pop().filter(|(made, _)| *made == began);
        *is_new = idle.is_none();
        let work = async {
            let mut link = match idle {
                Some((_, link)) => link,
                None => {
                    BoundLink::new(self.server.dial().await.map_err(Finding::Unreachable)?, None)
                }
            };
            self.confirm_on(&mut link, wanted, waiters, *is_new).await?;
            self.idle.lock().push((began, link));
            Ok(())
        };
        tokio::select! {
            result = work => result.err().unwrap_or(Finding::Confirmed),
            _ = generation.changed() => Finding::Interrupted,
        }
    }

    async fn confirm_on(
        &self,
        link: &mut BoundLink,
        wanted: u32,
        waiters: &mut Vec<Waiter>,
        is_new: bool,
    ) -> Result<(), Finding> {
        // The calls of a batch come together, and share their proof.
        let same_batch = |a: &Waiter, b: &Waiter| {
            a.proof.as_ref().map(Arc::as_ptr) == b.proof.as_ref().map(Arc::as_ptr)
        };
        let batches: Vec<_> =
            waiters.chunk_by(same_batch).map(|it| (it[0].proof.clone(), it.len())).collect();
        let (mut request, mut places) = (Vec::new(), HashMap::new());
        for proof in batches.iter().filter_map(|(proof, _)| proof.as_ref()) {
            let next = places.len();
            if *places.entry(proof.key()).or_insert(next) == next {
                proof.write_audit(&mut request);
            }
        }
        let tag = self.server.locator.ledger_tag().ok_or(Finding::Interrupted)?;
        let in_lua = self.marks_in_lua.load(Relaxed);
        let mut replies = self.mark_and_wait(link, &tag, wanted, request, places.len()).await;
        if matches!(replies, Err(Finding::Refused(_))) && self.marks_in_lua.load(Relaxed) != in_lua
        {
            // Only the marker was refused, so try the other kind before anyone is told.
            let other = self.mark_and_wait(link, &tag, 0, Vec::new(), 0).await;
            replies = other.and(Err(Finding::Interrupted));
        }
        let (replies, mut count) = replies?;

        let (mut identities, mut findings) = (Vec::new(), Vec::new());
        for (proof, calls) in &batches {
            let finding = match proof {
                Some(proof) => {
                    let audit = &replies[places[proof.key()]];
                    self.judge(link, &tag, (proof, audit), &mut identities).await?
                }
                None => None,
            };
            findings.extend(std::iter::repeat_n(finding, *calls));
        }
        if findings.iter().any(Option::is_some) {
            // An old connection may lead to a server that the writes no longer go to.
            if !is_new {
                return Err(Finding::Interrupted);
            }
            for (waiter, finding) in std::mem::take(waiters).into_iter().zip(findings) {
                match finding {
                    Some(finding) => drop(waiter.tell.send(finding)),
                    None => waiters.push(waiter),
                }
            }
        }

        let mut repeats = 0;
        while count < wanted.into() {
            waiters.retain(|waiter| !waiter.tell.is_closed());
            if waiters.is_empty() {
                break;
            }
            repeats += 1;
            let mut request = Vec::new();
            let blocks = self.server.write_wait(&mut request, wanted, repeats);
            count = self.take_count(&self.exchange(link, &request, 1, blocks).await?[0])?;
        }
        Ok(())
    }

    /// Appends a write that changes nothing of the user's. `tag` leads it to this server.
    pub(crate) fn write_marker(&self, out: &mut Vec<u8>, tag: &str) {
        if self.marks_in_lua.load(Relaxed) {
            let key = format!("{}mark:{tag}", self.server.env.config.key_prefix());
            resp::write_command(out, &[b"EVAL", MARKER.as_bytes(), b"1", key.as_bytes()]);
        } else {
            self.server.write_marker(out, tag);
        }
    }

    /// Sends a marker and `WAIT` behind a `request` that gets `replies`. Gives those, and the count.
    async fn mark_and_wait(
        &self,
        link: &mut BoundLink,
        tag: &str,
        wanted: u32,
        mut request: Vec<u8>,
        replies: usize,
    ) -> Result<(Vec<Bytes>, i64), Finding> {
        let in_lua = self.marks_in_lua.load(Relaxed);
        self.write_marker(&mut request, tag);
        let blocks = self.server.write_wait(&mut request, wanted, 0);
        let all = self.exchange(link, &request, replies + 2, blocks).await?;
        if let Err(finding) = accepted(&all[replies], "a marker write") {
            if matches!(finding, Finding::Refused(_)) {
                self.marks_in_lua.store(!in_lua, Relaxed);
            }
            return Err(finding);
        }
        let count = self.take_count(&all[replies + 1])?;
        Ok((all, count))
    }

    /// What the `audit` of a ledger says against a write, if anything. A ledger can be evicted,
    /// flushed or moved, but the process that ran a write has it all the same.
    async fn judge(
        &self,
        link: &mut BoundLink,
        tag: &str,
        (proof, audit): (&Proof, &Bytes),
        identities: &mut Vec<Bytes>,
    ) -> Result<Option<Finding>, Finding> {
        if proof.holds(audit) == Some(true) {
            return Ok(None);
        } else if proof.is_lacking_in(audit) {
            return Ok(Some(Finding::Lacking));
        }
        if identities.is_empty()
            && let Some(who) = proof.id_request()
        {
            let mut request = Vec::new();
            who.write(&mut request, self.server.marker_key(tag).as_bytes());
            *identities = self.exchange(link, &request, 1, Duration::ZERO).await?;
        }
        let is_same = identities.iter().any(|identity| proof.was_acknowledged_by(identity));
        Ok((!is_same).then_some(Finding::Untold))
    }

    fn take_count(&self, reply: &Bytes) -> Result<i64, Finding> {
        accepted(reply, "WAIT")?;
        let count = resp::integer(reply).ok_or(Finding::Interrupted)?;
        self.count.store(count, Relaxed);
        Ok(count)
    }

    async fn exchange(
        &self,
        link: &mut BoundLink,
        request: &[u8],
        replies: usize,
        blocks: Duration,
    ) -> Result<Vec<Bytes>, Finding> {
        let timeout = self.server.env.settings.command_timeout.saturating_add(blocks);
        let replies = link.ask(request, replies, timeout).await;
        Ok(Frames(replies.map_err(|_| Finding::Interrupted)?).collect())
    }
}

/// Fails if `reply`, which is to `what`, is an error.
fn accepted(reply: &Bytes, what: &str) -> Result<(), Finding> {
    match Refusal::of(reply, "") {
        None => Ok(()),
        Some(it) if it.is_lasting() || it.class() == ErrorClass::OutOfMemory => {
            let text = format!("`replicas` is set, and the server refuses {what}: {}", it.error);
            Err(Finding::Refused(Reason::new(Cause::Refused, text)))
        }
        Some(_) => Err(Finding::Interrupted),
    }
}

impl Rounds {
    async fn run(mut self) {
        while let Some(mut waiters) = self.next_waiters() {
            let (replicas, mut is_new) = (&self.replicas, false);
            let finding = replicas.round(self.wanted, &mut waiters, &mut is_new).await;
            if matches!(finding, Finding::Refused(_) | Finding::Unreachable(_)) {
                replicas.count.store(UNTRIED, Relaxed);
            }
            for waiter in waiters {
                drop(waiter.tell.send(finding.clone()));
            }
            if is_new && matches!(finding, Finding::Interrupted | Finding::Unreachable(_)) {
                replicas.server.locator.suspect();
                tokio::time::sleep(PAUSE).await;
            }
        }
    }

    fn next_waiters(&mut self) -> Option<Vec<Waiter>> {
        let mut queues = self.replicas.queues.lock();
        let waiters = std::mem::take(queues.get_mut(&self.wanted)?);
        if waiters.is_empty() {
            queues.remove(&self.wanted);
            self.has_queue = false;
        }
        self.has_queue.then_some(waiters)
    }
}

/// When its runtime goes away, nobody is left waiting.
impl Drop for Rounds {
    fn drop(&mut self) {
        if self.has_queue {
            self.replicas.queues.lock().remove(&self.wanted);
        }
    }
}
