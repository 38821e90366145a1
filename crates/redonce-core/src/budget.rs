//! A limit on retries, as a share of the calls made.

use std::time::Instant;

/// The most retries that a healthy spell can save up for the next failure.
const MAX_EARNED: f64 = 500.0;

/// Allows `ratio` retries per call, plus `per_second` so that a quiet client can retry too.
///
/// ```
/// # use redonce_core::budget::Budget;
/// let now = std::time::Instant::now();
/// let mut budget = Budget::new(0.2, 0);
/// budget.deposit(10);
/// assert_eq!((0..10).filter(|_| budget.withdraw(now)).count(), 2);
/// ```
#[derive(Clone, Debug)]
pub struct Budget {
    ratio: f64,
    per_second: f64,
    earned: f64,
    /// Holds at most one second's allowance.
    reserve: f64,
    refilled: Option<Instant>,
}

impl Budget {
    /// A budget with nothing earned yet. An infinite `ratio` allows every retry.
    pub fn new(ratio: f64, per_second: u32) -> Self {
        Self {
            ratio: ratio.max(0.0),
            per_second: per_second.into(),
            earned: 0.0,
            reserve: per_second.into(),
            refilled: None,
        }
    }

    /// Credits calls that were started.
    pub fn deposit(&mut self, calls: u64) {
        self.earned = (self.earned + self.ratio * calls as f64).min(MAX_EARNED);
    }

    /// Pays for one retry, if the budget can.
    pub fn withdraw(&mut self, now: Instant) -> bool {
        if let Some(last) = self.refilled.replace(now) {
            let refill = now.saturating_duration_since(last).as_secs_f64() * self.per_second;
            self.reserve = (self.reserve + refill).min(self.per_second);
        }
        self.ratio.is_infinite() || take(&mut self.reserve) || take(&mut self.earned)
    }
}

fn take(tokens: &mut f64) -> bool {
    // Ten deposits of 0.1 add up to a hair under 1.
    let enough = *tokens >= 1.0 - 1e-9;
    if enough {
        *tokens -= 1.0;
    }
    enough
}
