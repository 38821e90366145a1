//! `redonce simulate`: the real backoff, budget and breaker, in virtual time.

mod contention;
mod herd;

use std::{
    cmp::Reverse, collections::BinaryHeap, path::PathBuf, process::ExitCode, time::Duration,
};

use anyhow::bail;
use redonce::Strategy;

use crate::backoff::Delays;

/// Runs many clients' retries in virtual time, to compare policies.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  redonce simulate herd --svg herd.svg
  redonce simulate contention --clients 50 --base 10ms --max 2s --jitter full --json")]
pub(crate) struct Args {
    model: Model,
    /// How many clients. The default is 200 for herd and 50 for contention.
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    clients: Option<u32>,
    /// constant, linear or exponential.
    #[arg(long, default_value = "exponential")]
    strategy: Strategy,
    #[command(flatten)]
    delays: Delays,
    /// For herd: the calls a second that the server can serve.
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    capacity: u32,
    /// Also writes the chart to this file.
    #[arg(long)]
    svg: Option<PathBuf>,
    /// Prints JSON. Its top level is for the policy that the flags give.
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Model {
    /// Clients fail together against a server of limited capacity, and retry until they are served.
    Herd,
    /// Clients each update one row once, and retry when another has changed it first.
    Contention,
}

pub(crate) fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    let max = *args.delays.max.get_or_insert(Duration::from_secs(2).max(args.delays.base));
    if max > Duration::from_secs(86_400) {
        bail!("--base and --max can be at most a day");
    }
    match args.model {
        Model::Herd => herd::run(&args),
        Model::Contention => contention::run(&args),
    }
}

/// Events in the order of their virtual time.
struct Agenda<E> {
    events: BinaryHeap<Reverse<(Duration, E)>>,
    /// How many more may be handled before the run counts as endless.
    fuel: u64,
}

impl<E: Ord> Agenda<E> {
    fn new() -> Self {
        Self { events: BinaryHeap::new(), fuel: 20_000_000 }
    }

    fn schedule(&mut self, at: Duration, event: E) {
        self.events.push(Reverse((at, event)));
    }

    fn next(&mut self) -> anyhow::Result<Option<(Duration, E)>> {
        let Some(fuel) = self.fuel.checked_sub(1) else {
            bail!(
                "the clients are still retrying after 20 million steps: use fewer --clients, or a longer --base or --max"
            );
        };
        self.fuel = fuel;
        Ok(self.events.pop().map(|Reverse(event)| event))
    }
}
