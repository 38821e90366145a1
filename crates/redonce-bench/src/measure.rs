//! Runs contenders in turns, and sums their rounds up.

use std::time::Duration;

use redonce_testkit::Server;
use tokio::runtime::{Builder, Runtime};

use crate::{
    Args,
    host::Turn,
    load::{Tally, Work, closed_loops},
};

pub(crate) fn runtime(threads: usize) -> anyhow::Result<Runtime> {
    let mut builder =
        if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    Ok(builder.worker_threads(threads).enable_all().build()?)
}

/// Times are in microseconds, and CPU times are for one call.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sample {
    pub(crate) rate: f64,
    pub(crate) p50: f64,
    pub(crate) p99: f64,
    pub(crate) client_cpu: f64,
    pub(crate) server_cpu: f64,
}

pub(crate) fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}

fn server_cpu(servers: &[&Server]) -> f64 {
    let seconds = |server: &Server, field| {
        server.info(field).and_then(|seconds| seconds.parse().ok()).unwrap_or(f64::NAN)
    };
    servers
        .iter()
        .map(|server| seconds(server, "used_cpu_sys") + seconds(server, "used_cpu_user"))
        .sum()
}

/// Something that can take a turn of a given length.
pub(crate) struct Contender<'a> {
    pub(crate) name: &'static str,
    pub(crate) turn: Box<dyn Fn(Duration) -> Sample + 'a>,
}

impl<'a> Contender<'a> {
    /// `tasks` copies of `work`, each calling in a closed loop.
    pub(crate) fn new(
        name: &'static str,
        runtime: &'a Runtime,
        servers: &'a [&'a Server],
        tasks: u32,
        work: impl Work,
    ) -> Self {
        let turn = move |length| {
            let server_before = server_cpu(servers);
            let turn = runtime.spawn(closed_loops(work.clone(), tasks, length));
            let (took, cpu, tallies) = runtime.block_on(turn).expect("no call fails");
            let sum = |pick: fn(&Tally) -> u64| tallies.iter().map(pick).sum::<u64>() as f64;
            let (all, counted) = (sum(|it| it.all), sum(|it| it.counted));
            let times: Vec<_> = tallies.into_iter().flat_map(|it| it.times).collect();
            Sample {
                rate: counted / took.as_secs_f64(),
                p50: quantile(times.clone(), 0.5),
                p99: quantile(times, 0.99),
                client_cpu: cpu.as_secs_f64() * 1e6 / counted,
                // The server can't be asked in the middle of a turn without a pause in the calls.
                server_cpu: (server_cpu(servers) - server_before) * 1e6 / all,
            }
        };
        Self { name, turn: Box::new(turn) }
    }
}

/// Each contender's sample from each round.
pub(crate) struct Results(Vec<(&'static str, Vec<Sample>)>);

impl Results {
    /// The median over the rounds of a figure of `name` over that of `other`. Their turns in one round
    /// lie close together, so the machine's drift cancels. Not a number if either was left out.
    pub(crate) fn ratio(&self, name: &str, other: &str, figure: fn(&Sample) -> f64) -> f64 {
        let samples = |name| self.0.iter().filter(move |it| it.0 == name).flat_map(|it| &it.1);
        let pairs = samples(name).zip(samples(other));
        quantile(pairs.map(|(one, other)| figure(one) / figure(other)).collect(), 0.5)
    }

    pub(crate) fn rate_over(&self, name: &str, other: &str) -> f64 {
        self.ratio(name, other, |sample| sample.rate)
    }
}

/// Gives the contenders their turns, starting each round with another, and prints a table.
pub(crate) fn compare(args: &Args, title: &str, contenders: &[Contender<'_>]) -> Results {
    contenders.iter().for_each(|contender| _ = (contender.turn)(args.turn() / 4));
    let (mut rounds, mut disturbed) = (vec![Vec::new(); contenders.len()], 0);
    for round in 0..args.rounds as usize {
        for at in (0..contenders.len()).map(|step| (round + step) % contenders.len()) {
            let turn = Turn::take(|| (contenders[at].turn)(args.turn()));
            disturbed += usize::from(turn.is_disturbed());
            rounds[at].push(turn.result);
        }
    }
    println!(
        "\n### {title}\n\n| | calls/s | P50 µs | P99 µs | client CPU µs | server CPU µs |\n|---|--:|--:|--:|--:|--:|"
    );
    for (contender, samples) in contenders.iter().zip(&rounds) {
        // The spread is half the distance between the quartiles.
        let cell = |pick: fn(&Sample) -> f64, decimals: usize| {
            let [low, median, high] =
                [0.25, 0.5, 0.75].map(|share| quantile(samples.iter().map(pick).collect(), share));
            if median > 0.0 {
                format!("{median:.decimals$} ±{:.0}%", 50.0 * (high - low) / median)
            } else {
                String::new()
            }
        };
        let cells = [
            cell(|it| it.rate, 0),
            cell(|it| it.p50, 0),
            cell(|it| it.p99, 0),
            cell(|it| it.client_cpu, 2),
            cell(|it| it.server_cpu, 2),
        ];
        println!("| {} | {} |", contender.name, cells.join(" | "));
    }
    println!();
    if disturbed > 0 {
        let turns = args.rounds as usize * contenders.len();
        println!("- the host took processor time away in {disturbed} of these {turns} turns");
    }
    Results(contenders.iter().map(|contender| contender.name).zip(rounds).collect())
}

/// Prints a figure beside its target.
pub(crate) fn verdict(
    what: &str,
    found: f64,
    target: impl std::ops::RangeBounds<f64> + std::fmt::Debug,
) {
    if !found.is_nan() {
        println!(
            "- {what}: **{found:.2}** (target {target:?}: {})",
            if target.contains(&found) { "met" } else { "MISSED" }
        );
    }
}
