//! How long calls wait for a server that is away or can't serve yet, and when one of them probes it.

use std::time::{Duration, Instant};

use crate::{
    backoff::{Backoff, Jitter},
    command::{Command, Flags},
    resp::ErrorClass,
};

/// The longest pause between two probes. It bounds how long calls wait after the server is back.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
const PAUSES: Backoff =
    Backoff::exponential(Duration::from_millis(25)).cap(LONGEST_PAUSE).jitter(Jitter::Equal);
/// Stands for never, and can still be added to an instant.
const NEVER: Duration = Duration::from_secs(1 << 31);

/// Which calls a server can't serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Any.
    All,
    /// Writes, since it is a replica.
    Writes,
}

impl Scope {
    /// What an error says of the whole server, unless it is only about one command's slot.
    pub fn of(error: &str) -> Option<Self> {
        match ErrorClass::of(error) {
            ErrorClass::Busy | ErrorClass::MasterDown | ErrorClass::ClusterDown => Some(Self::All),
            ErrorClass::ReadOnly => Some(Self::Writes),
            _ => None,
        }
    }
}

/// Whether `command` waits through an outage. Administration does not, since it may be the cure,
/// and neither do `PING` and `INFO`, which ask how the server is now.
pub fn waits(command: &Command<'_>) -> bool {
    let spec = command.spec();
    spec.takes_keys()
        || spec.has(Flags::WAITS.or(Flags::UNLISTED).or(Flags::OVERHEARD))
        || matches!(spec.name, "publish" | "dbsize" | "command")
}

/// The clock of one outage.
#[derive(Clone, Debug)]
pub struct Clock {
    patience_ends: Instant,
    next_probe: Instant,
    pauses: Backoff,
}

impl Clock {
    /// For an outage that began at `since`, and has just failed its first attempt.
    pub fn new(since: Instant, patience: Duration, now: Instant) -> Self {
        let patience_ends = since + patience.min(NEVER);
        let mut clock = Self { patience_ends, next_probe: now, pauses: PAUSES };
        clock.handle_failed_probe(now);
        clock
    }

    /// From then on, calls no longer wait.
    pub fn patience_ends(&self) -> Instant {
        self.patience_ends
    }

    /// Puts off the next probe.
    pub fn handle_failed_probe(&mut self, now: Instant) {
        self.next_probe = now + self.pauses.next().unwrap_or(LONGEST_PAUSE);
    }

    /// When to ask again, unless a probe is due. A server that `needs_rest` gets one only just before
    /// the patience ends, or the first waiting call `gives_up`.
    pub fn poll_probe(&self, needs_rest: bool, gives_up: Instant, now: Instant) -> Option<Instant> {
        if now < self.next_probe {
            Some(self.next_probe)
        } else if needs_rest && now + LONGEST_PAUSE < gives_up.min(self.patience_ends) {
            Some(now + LONGEST_PAUSE / 4)
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of the probes in a three-second outage, in milliseconds.
    fn probes(needs_rest: bool, gives_up: u64) -> Vec<u128> {
        let start = Instant::now();
        let (mut clock, mut now) = (Clock::new(start, Duration::from_secs(3), start), start);
        let mut times = Vec::new();
        while now < clock.patience_ends() {
            match clock.poll_probe(needs_rest, start + Duration::from_millis(gives_up), now) {
                Some(later) => now = later,
                None => {
                    times.push((now - start).as_millis());
                    clock.handle_failed_probe(now);
                }
            }
        }
        times
    }

    #[test]
    fn probes_slow_down_to_a_few_a_second() {
        let times = probes(false, 3000);
        assert!(times[0] <= 25 && (15..=35).contains(&times.len()), "{times:?}");
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] <= 201), "{times:?}");
    }

    #[test]
    fn a_server_that_needs_rest_is_probed_only_before_the_calls_give_up() {
        let times = probes(true, 60_000);
        assert!(times[0] >= 2800 && times.len() <= 4, "{times:?}");
        let times = probes(true, 2000);
        assert!((1800..2000).contains(&times[0]), "{times:?}");
    }

    #[test]
    fn only_what_is_about_data_waits() {
        let waits = |line: &str| waits(&Command::new(line.split(' ').map(str::as_bytes)));
        for line in ["GET k", "EVAL s 0", "PUBLISH c m", "SCAN 0", "WAIT 1 0", "SCRIPT LOAD s"] {
            assert!(waits(line), "{line}");
        }
        for line in ["PING", "INFO", "SCRIPT KILL", "CONFIG GET x", "REPLICAOF NO ONE"] {
            assert!(!waits(line), "{line}");
        }
    }
}
