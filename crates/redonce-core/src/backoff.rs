//! How long to wait before each retry.

use std::{ops::RangeInclusive, time::Duration};

use crate::names;

/// How the delay grows with the retry's number `n`, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// `base`
    Constant,
    /// `base × n`
    Linear,
    /// `base × 2^(n−1)`
    Exponential,
}

/// How a delay `d` is spread, so that clients that failed together don't return together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Jitter {
    /// Exactly `d`.
    None,
    /// From 0 to `d`.
    Full,
    /// From `d/2` to `d`.
    Equal,
    /// From `base` to three times the previous delay, whatever the strategy.
    Decorrelated,
}

names!(Strategy: Constant = "constant", Linear = "linear", Exponential = "exponential");
names!(Jitter: None = "none", Full = "full", Equal = "equal", Decorrelated = "decorrelated");

/// An endless schedule of delays. Bound it with [`Iterator::take`].
///
/// ```
/// # use redonce_core::backoff::Backoff;
/// # use std::time::Duration;
/// let schedule = Backoff::exponential(Duration::from_secs(10)).cap(Duration::from_secs(60));
/// let seconds: Vec<_> = schedule.take(5).map(|delay| delay.as_secs()).collect();
/// assert_eq!(seconds, [10, 20, 40, 60, 60]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Backoff {
    strategy: Strategy,
    base: Duration,
    cap: Duration,
    jitter: Jitter,
    /// Unset means the thread's generator, so that clones don't share a sequence.
    seed: Option<u64>,
    retry: u32,
    previous: Duration,
}

impl Default for Backoff {
    /// Exponential from 100 ms, capped at 2 s, with equal jitter.
    fn default() -> Self {
        Self::exponential(Duration::from_millis(100))
            .cap(Duration::from_secs(2))
            .jitter(Jitter::Equal)
    }
}

impl Backoff {
    /// A schedule with no cap and no jitter.
    pub const fn new(strategy: Strategy, base: Duration) -> Self {
        Self {
            strategy,
            base,
            cap: Duration::MAX,
            jitter: Jitter::None,
            seed: None,
            retry: 0,
            previous: base,
        }
    }

    /// Always `base`.
    pub const fn constant(base: Duration) -> Self {
        Self::new(Strategy::Constant, base)
    }

    /// `base × n`.
    pub const fn linear(base: Duration) -> Self {
        Self::new(Strategy::Linear, base)
    }

    /// `base × 2^(n−1)`.
    pub const fn exponential(base: Duration) -> Self {
        Self::new(Strategy::Exponential, base)
    }

    /// Sets the longest delay. Jitter applies after the cap, so delays at the cap still spread.
    pub const fn cap(mut self, cap: Duration) -> Self {
        self.cap = cap;
        self
    }

    /// Sets the jitter.
    pub const fn jitter(mut self, jitter: Jitter) -> Self {
        self.jitter = jitter;
        self
    }

    /// Makes the jitter repeatable.
    pub const fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// The delay before retry `n`, capped, without jitter. Zero when `n` is zero.
    pub fn delay(&self, n: u32) -> Duration {
        match (n, self.strategy) {
            (0, _) => Duration::ZERO,
            (_, Strategy::Constant) => self.scaled(1),
            (_, Strategy::Linear) => self.scaled(n.into()),
            (_, Strategy::Exponential) => self.scaled(2u128.saturating_pow(n - 1)),
        }
    }

    /// The shortest and longest delay that retry `n` can get.
    pub fn range(&self, n: u32) -> RangeInclusive<Duration> {
        let delay = self.delay(n);
        match self.jitter {
            Jitter::Decorrelated if n > 0 => {
                self.decorrelated(self.scaled(3u128.saturating_pow(n)))
            }
            Jitter::None | Jitter::Decorrelated => delay..=delay,
            Jitter::Full => Duration::ZERO..=delay,
            Jitter::Equal => delay / 2..=delay,
        }
    }

    fn scaled(&self, factor: u128) -> Duration {
        let nanos = self.base.as_nanos().saturating_mul(factor);
        Duration::from_nanos_u128(nanos.min(self.cap.as_nanos()))
    }

    /// The floor drops to half the cap where the base would leave no room to spread.
    fn decorrelated(&self, ceiling: Duration) -> RangeInclusive<Duration> {
        self.base.min(self.cap / 2)..=ceiling.min(self.cap)
    }

    fn draw(&mut self, range: RangeInclusive<Duration>) -> Duration {
        let nanos = range.start().as_nanos()..=range.end().as_nanos();
        Duration::from_nanos_u128(match &mut self.seed {
            None => fastrand::u128(nanos),
            Some(seed) => {
                let mut rng = fastrand::Rng::with_seed(*seed);
                let drawn = rng.u128(nanos);
                *seed = rng.get_seed();
                drawn
            }
        })
    }
}

impl Iterator for Backoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        self.retry = self.retry.saturating_add(1);
        let range = match self.jitter {
            Jitter::Decorrelated => self.decorrelated(self.previous.saturating_mul(3)),
            _ => self.range(self.retry),
        };
        self.previous = self.draw(range);
        Some(self.previous)
    }
}
