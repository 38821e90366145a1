//! `redonce backoff`: what a schedule comes to.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use humantime::parse_duration;
use redonce::{Backoff, Jitter, Strategy};
use serde_json::json;

use crate::{
    chart::{self, Chart, Series},
    output::{self, time},
};

/// The flags that describe a backoff, apart from its strategy.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Delays {
    /// The first delay.
    #[arg(long, default_value = "100ms", value_parser = parse_duration)]
    pub(crate) base: Duration,
    /// The longest delay. `backoff` has no cap without it; `simulate` has 2s.
    #[arg(long, value_parser = parse_duration)]
    pub(crate) max: Option<Duration>,
    /// none, full, equal or decorrelated.
    #[arg(long, default_value = "equal")]
    pub(crate) jitter: Jitter,
    /// Makes the jitter repeatable.
    #[arg(long, default_value_t = 1)]
    pub(crate) seed: u64,
}

impl Delays {
    pub(crate) fn backoff(&self, strategy: Strategy) -> Backoff {
        Backoff::new(strategy, self.base)
            .cap(self.max.unwrap_or(Duration::MAX))
            .jitter(self.jitter)
            .seed(self.seed)
    }
}

/// Prints a backoff schedule: each retry's delay or range, and the total wait.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  redonce backoff --base 10s --max 60s --jitter none --retries 5
  redonce backoff --strategy linear,exponential --retries 6 --svg backoff.svg")]
pub(crate) struct Args {
    /// constant, linear or exponential. Several are set side by side.
    #[arg(long, default_value = "exponential", value_delimiter = ',')]
    strategy: Vec<Strategy>,
    #[command(flatten)]
    delays: Delays,
    /// The number of retries.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(..=10_000))]
    retries: u32,
    /// Also writes the chart to this file.
    #[arg(long)]
    svg: Option<PathBuf>,
    /// Prints JSON. `delays_ms` is one draw of the first strategy.
    #[arg(long)]
    json: bool,
}

/// Each retry's shortest and longest delay.
type Ranges = Vec<(Duration, Duration)>;

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let ranges = |&strategy| {
        (1..=args.retries).map(|n| args.delays.backoff(strategy).range(n).into_inner()).collect()
    };
    let all: Vec<Ranges> = args.strategy.iter().map(ranges).collect();
    if let Some(path) = &args.svg {
        let series = |(strategy, ranges): (&Strategy, &Ranges)| Series {
            name: strategy.to_string(),
            points: (1..)
                .zip(ranges)
                .map(|(n, (low, high))| (f64::from(n), low.as_secs_f64(), high.as_secs_f64()))
                .collect(),
        };
        let series = args.strategy.iter().zip(&all).map(series).collect();
        Chart { title: &title(&args.delays), x: "retry", y: "delay (s)", series, panels: false }
            .write_svg(path)?;
    }
    if !args.json {
        return output::print(render(&args, &all));
    }
    let whole = |delay: Duration| u64::try_from(delay.as_millis()).unwrap_or(u64::MAX);
    let schedule = |(&strategy, ranges): (&Strategy, &Ranges)| {
        let (low, high) = total(ranges);
        json!({
            "strategy": strategy.to_string(),
            "delays_ms": args.delays.backoff(strategy).take(ranges.len()).map(whole).collect::<Vec<_>>(),
            "ranges_ms": ranges.iter().map(|&(low, high)| [whole(low), whole(high)]).collect::<Vec<_>>(),
            "total_ms": [whole(low), whole(high)],
        })
    };
    let schedules: Vec<_> = args.strategy.iter().zip(&all).map(schedule).collect();
    output::json(&json!({ "delays_ms": schedules[0]["delays_ms"], "schedules": schedules }))
}

fn title(delays: &Delays) -> String {
    let cap = delays.max.map_or("no cap".into(), |max| format!("cap {}", time(max)));
    format!("Base {}, {cap}, jitter {}", time(delays.base), delays.jitter)
}

fn total(ranges: &Ranges) -> (Duration, Duration) {
    ranges.iter().fold(Default::default(), |(low, high), range| {
        (range.0.saturating_add(low), range.1.saturating_add(high))
    })
}

fn render(args: &Args, all: &[Ranges]) -> String {
    let span = |(low, high)| {
        if low == high { time(low) } else { format!("{} to {}", time(low), time(high)) }
    };
    let most = all.iter().flatten().map(|range| range.1.as_secs_f64()).fold(0.0, f64::max);
    let width = (40 / all.len()).max(8);
    let names: Vec<_> = args.strategy.iter().map(Strategy::to_string).collect();
    let header: Vec<_> =
        ["retry"].into_iter().chain(names.iter().flat_map(|name| [name, ""])).collect();

    let row = |n: usize| {
        let cells = all.iter().map(|ranges| ranges[n]).flat_map(|(low, high)| {
            [span((low, high)), chart::bar(low.as_secs_f64(), high.as_secs_f64(), most, width)]
        });
        [(n + 1).to_string()].into_iter().chain(cells).collect()
    };
    let totals = ["total".into()]
        .into_iter()
        .chain(all.iter().flat_map(|ranges| [span(total(ranges)), String::new()]))
        .collect();
    format!(
        "{}\n\n{}",
        title(&args.delays),
        output::table(&header, header.len(), (0..args.retries as usize).map(row).chain([totals]))
    )
}
