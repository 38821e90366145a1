//! Keeps the last minute of a proxy's commands, at little cost and in bounded memory.
//!
//! Most commands are only counted. A random sample is looked at, and stands for the others. Slow
//! and large ones are rare and are what is sought, so each of those is looked at.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use redonce_core::command::Command;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    label,
    ranking::{Ranking, Score},
    report::{self, TopReport},
};
use crate::{backend::Setup, protocol::kinds, settings::TopKeys};

const SLOW: Duration = Duration::from_millis(10);
const LARGE: usize = 32 * 1024;
/// How many commands are sampled in a second, and how many slow or large turns are looked at.
const LOOKS: u32 = 1000;
/// How many keys of one command are counted, and how many kinds of command in one pipeline timed.
const FEW: usize = 16;
/// The minute is kept in slices of this many seconds.
const SLICE_SECONDS: usize = 5;
const SLICES: usize = 12;
/// The length of each list.
const ROWS: usize = 10;

/// The sizes of a turn's replies.
#[derive(Clone, Copy, Default)]
pub(crate) struct ReplySizes {
    count: usize,
    /// Its size, and its place.
    largest: (usize, usize),
}

impl ReplySizes {
    pub(crate) fn add(&mut self, bytes: usize) {
        self.largest = self.largest.max((bytes, self.count));
        self.count += 1;
    }
}

/// Commands of one client that were answered together.
pub(crate) struct AnsweredCommands<'a> {
    pub(crate) commands: &'a [Command<'a>],
    /// Their bytes, and perhaps those of later ones.
    pub(crate) requests: &'a [Bytes],
    pub(crate) replies: ReplySizes,
    pub(crate) took: Duration,
}

#[derive(Clone)]
struct Timing {
    calls: u64,
    millis: f64,
    worst: Duration,
    /// Of the worst.
    client: Arc<[u8]>,
    key: Option<Vec<u8>>,
}

impl Score for Timing {
    /// Those that waited behind a slow command were as slow once, but not on average.
    fn rank(&self) -> f64 {
        self.millis / self.calls as f64
    }

    fn merge(&mut self, other: Self) {
        let (calls, millis) = (self.calls + other.calls, self.millis + other.millis);
        if other.worst > self.worst {
            *self = other;
        }
        (self.calls, self.millis) = (calls, millis);
    }
}

#[derive(Clone)]
struct Size {
    bytes: usize,
    command: Vec<u8>,
    other_keys: usize,
    client: Arc<[u8]>,
    key: Option<Vec<u8>>,
}

impl Score for Size {
    fn rank(&self) -> f64 {
        self.bytes as f64
    }

    fn merge(&mut self, other: Self) {
        if other.bytes > self.bytes {
            *self = other;
        }
    }
}

struct Slice {
    began: Instant,
    /// The count of commands then.
    before: u64,
    micros: Histogram<u64>,
    commands: Ranking<Timing>,
    keys: Ranking<u64>,
    sizes: Ranking<Size>,
    clients: Ranking<u64>,
}

impl Slice {
    fn new(before: u64) -> Self {
        Self {
            began: Instant::now(),
            before,
            micros: Histogram::new_with_max(3_600_000_000, 2).expect("the bounds are valid"),
            commands: Ranking::default(),
            keys: Ranking::default(),
            sizes: Ranking::default(),
            clients: Ranking::default(),
        }
    }
}

pub(crate) struct Collector {
    commands: AtomicU64,
    /// One turn in this many is sampled.
    period: AtomicU32,
    /// How many more slow or large turns are looked at in this second. The rest are only sampled.
    looks: AtomicU32,
    /// Its `top_keys` says whether keys are kept.
    setup: watch::Receiver<Arc<Setup>>,
    /// The newest first.
    slices: Mutex<VecDeque<Slice>>,
}

impl Collector {
    /// Its clock runs until `end` is cancelled.
    pub(crate) fn start(setup: watch::Receiver<Arc<Setup>>, end: CancellationToken) -> Arc<Self> {
        let this = Arc::new(Self {
            commands: 0.into(),
            period: 1.into(),
            looks: LOOKS.into(),
            setup,
            slices: Mutex::new([Slice::new(0)].into()),
        });
        tokio::spawn(end.run_until_cancelled_owned(this.clone().keep_time()));
        this
    }

    async fn keep_time(self: Arc<Self>) {
        let mut before = 0;
        for second in (1..=SLICE_SECONDS).cycle() {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let count = self.commands.load(Relaxed);
            let rate = u32::try_from(count - std::mem::replace(&mut before, count));
            // It falls slowly, so that load which comes in bursts is not looked at whole.
            let period = (rate.unwrap_or(u32::MAX) / LOOKS).max(self.period.load(Relaxed) / 2);
            self.period.store(period.max(1), Relaxed);
            self.looks.store(LOOKS, Relaxed);
            if second == SLICE_SECONDS {
                let mut slices = self.slices.lock();
                slices.truncate(SLICES - 1);
                slices.push_front(Slice::new(count));
            }
        }
    }

    #[inline]
    pub(crate) fn note(&self, turn: &AnsweredCommands<'_>, client: impl FnOnce() -> Vec<u8>) {
        self.commands.fetch_add(turn.commands.len() as u64, Relaxed);
        let requests = turn.requests[..turn.commands.len()].iter().map(Bytes::len).zip(0..);
        let largest = requests.fold(turn.replies.largest, Ord::max);
        let stands_out = (turn.took >= SLOW || largest.0 >= LARGE)
            && self.looks.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        let period = self.period.load(Relaxed);
        let sampled = if fastrand::u32(..period) == 0 { period.into() } else { 0 };
        if stands_out || sampled > 0 {
            let timed = if stands_out { 1 } else { sampled };
            self.look_at(turn, label::kept(&client()).into(), largest, (sampled, timed));
        }
    }

    /// The turn stands for `sampled` turns in the counts, and for `timed` in the times.
    #[cold]
    fn look_at(
        &self,
        turn: &AnsweredCommands<'_>,
        client: Arc<[u8]>,
        largest: (usize, usize),
        (sampled, timed): (u64, u64),
    ) {
        let command = |at: usize| {
            turn.commands.get(at).map(|it| kinds::inner(it).unwrap_or_else(|| it.clone()))
        };
        let commands = || (0..).map_while(command);
        let keeps_keys = self.setup.borrow().settings.proxy.top_keys != TopKeys::Never;
        let key = |it: &Command<'_>| label::keys(it).next().filter(|_| keeps_keys).map(Vec::from);
        let (count, mut slices) = (turn.commands.len() as u64, self.slices.lock());
        let Some(slice) = slices.front_mut().filter(|_| count > 0) else { return };

        if sampled > 0 {
            slice.clients.add(&client, sampled * count);
            for command in commands().filter(|_| keeps_keys) {
                for key in label::keys(&command).take(FEW) {
                    slice.keys.add(key, sampled);
                }
            }
        }
        if let Some(command) = command(largest.1)
            && let Some(other_keys) = label::keys(&command).count().checked_sub(1)
        {
            let (key, command, client) = (key(&command), label::name(&command), client.clone());
            let name = key.clone().unwrap_or_else(|| [&command, &*client].concat());
            slice.sizes.add(&name, Size { bytes: largest.0, command, other_keys, client, key });
        }
        // Waiting for work is no latency.
        if turn.commands[0].blocks_for().is_some() {
            return;
        }
        slice.micros.saturating_record_n(turn.took.as_micros() as u64, timed * count);
        let mut seen: Vec<(&str, Option<&[u8]>)> = Vec::new();
        for command in commands() {
            let script = command.args().get(1).copied().filter(|_| command.runs_users_code());
            if seen.len() < FEW && !seen.contains(&(command.spec().name, script)) {
                seen.push((command.spec().name, script));
                let (worst, client, key) = (turn.took, client.clone(), key(&command));
                let timing = Timing {
                    calls: timed,
                    millis: millis(worst) * timed as f64,
                    worst,
                    client,
                    key,
                };
                slice.commands.add(&label::name(&command), timing);
            }
        }
    }

    /// `metrics` is the proxy's text for Prometheus.
    pub(crate) fn report(&self, metrics: &str, shows_keys: bool) -> TopReport {
        let mut report = TopReport::from_metrics(metrics);
        let slices = self.slices.lock();
        let shown = |key: Option<Vec<u8>>| key.filter(|_| shows_keys).map(|key| label::text(&key));

        let mut recent = Slice::new(0);
        for slice in slices.iter().take(2) {
            let _ = recent.micros.add(&slice.micros);
            (recent.began, recent.before) = (slice.began, slice.before);
        }
        let commands = (self.commands.load(Relaxed) - recent.before) as f64;
        report.commands_per_second =
            (commands / recent.began.elapsed().as_secs_f64()).round() as u64;
        [report.p50_ms, report.p99_ms] =
            [0.5, 0.99].map(|it| recent.micros.value_at_quantile(it) as f64 / 1000.0);
        report.window_seconds = slices.back().map_or(0, |it| it.began.elapsed().as_secs());
        report.shows_keys = shows_keys;

        for (name, it) in Ranking::best(slices.iter().map(|it| &it.commands), ROWS) {
            report.slowest_commands.push(report::SlowRow {
                command: label::text(name),
                calls: it.calls,
                mean_ms: (it.rank() * 1000.0).round() / 1000.0,
                worst_ms: millis(it.worst),
                client: label::text(&it.client),
                key: shown(it.key),
            });
        }
        for (_, it) in Ranking::best(slices.iter().map(|it| &it.sizes), ROWS) {
            report.largest_keys.push(report::LargeRow {
                key: shown(it.key),
                other_keys: it.other_keys,
                bytes: it.bytes,
                command: label::text(&it.command),
                client: label::text(&it.client),
            });
        }
        let busiest = |ranking: fn(&Slice) -> &Ranking<u64>| {
            let best = Ranking::best(slices.iter().map(ranking), ROWS).into_iter();
            best.map(|(name, commands)| report::BusyRow { name: label::text(name), commands })
                .collect()
        };
        report.busiest_clients = busiest(|slice| &slice.clients);
        if shows_keys {
            report.hottest_keys = busiest(|slice| &slice.keys);
        }
        report
    }
}

fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}
