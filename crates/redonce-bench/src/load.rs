//! Tasks that call in closed loops, counted only while all of them are under way.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use cpu_time::ProcessTime;
use tokio::sync::Semaphore;

/// Reading the clock for every call would be a cost of its own.
const TIME_ONE_IN: u64 = 17;

/// One task's calls, numbered from a start of its own.
pub(crate) trait Work: Clone + Send + 'static {
    fn call(&mut self, number: u64) -> impl Future<Output = ()> + Send;
}

/// What one task did.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) all: u64,
    /// The calls that ended in the measured time.
    pub(crate) counted: u64,
    /// How long some of those took, in microseconds.
    pub(crate) times: Vec<f64>,
}

struct Signals {
    /// Each task adds a permit after its first call.
    started: Semaphore,
    counting: AtomicBool,
    stop: AtomicBool,
}

/// The measured time, this process's CPU time in it, and each task's tally. Run it as a task: what
/// is spawned from outside a busy runtime trickles in, one task in some 31 polls.
pub(crate) async fn closed_loops(
    work: impl Work,
    tasks: u32,
    length: Duration,
) -> (Duration, Duration, Vec<Tally>) {
    let signals = Arc::new(Signals {
        started: Semaphore::new(0),
        counting: false.into(),
        stop: false.into(),
    });
    let spawn = |task| tokio::spawn(call_on(work.clone(), u64::from(task) * 7919, signals.clone()));
    let loops = futures_util::future::try_join_all((0..tasks).map(spawn));
    let window = async {
        let _ = signals.started.acquire_many(tasks).await;
        let (cpu, started) = (ProcessTime::now(), Instant::now());
        signals.counting.store(true, Relaxed);
        tokio::time::sleep(length).await;
        signals.stop.store(true, Relaxed);
        Ok((started.elapsed(), cpu.elapsed()))
    };
    let ((took, cpu), tallies) = tokio::try_join!(window, loops).expect("no call fails");
    (took, cpu, tallies)
}

async fn call_on(mut work: impl Work, first: u64, signals: Arc<Signals>) -> Tally {
    let mut tally = Tally::default();
    loop {
        let number = first + tally.all;
        let started = number.is_multiple_of(TIME_ONE_IN).then(Instant::now);
        work.call(number).await;
        tally.all += 1;
        if signals.stop.load(Relaxed) {
            return tally;
        } else if signals.counting.load(Relaxed) {
            tally.counted += 1;
            tally.times.extend(started.map(|started| started.elapsed().as_secs_f64() * 1e6));
        } else if tally.all == 1 {
            signals.started.add_permits(1);
        }
    }
}
