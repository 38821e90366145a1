//! The settings of a pool.

use std::time::Duration;

use redonce_core::{
    backoff::{Backoff, Jitter, Strategy},
    breaker::BreakerPolicy,
    names,
};

use super::{
    ConfigBuilder, ConfigError,
    section::{check, positive, share},
};
use crate::{choices, section, setters};

/// What is promised for a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Writes {
    /// It goes through the ledger, and a lost reply is recovered.
    ExactlyOnce,
    /// It is sent bare, and is `Unknown` when its reply is lost.
    AtMostOnce,
}

/// What becomes of a write that can't be protected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// It is sent as it is, at most once.
    Bare,
    /// It is not sent, and fails as `NotExecuted`.
    Refuse,
}

/// Where reads go, under Sentinel or Cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReadFrom {
    /// The primary, so a read sees every acknowledged write.
    Primary,
    /// A replica where there is one, so a read may lag.
    Replica,
}

names!(Writes: ExactlyOnce = "exactly-once", AtMostOnce = "at-most-once");
names!(Fallback: Bare = "bare", Refuse = "refuse");
names!(ReadFrom: Primary = "primary", Replica = "replica");
choices!(Writes, Fallback, ReadFrom, Strategy, Jitter);

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

macro_rules! pool_settings {
    ($($settings:tt)*) => {
        section! {
            /// The settings of a named pool. What is not set is inherited from the top level.
            pub struct PoolOptions;
            /// The settings that apply to a pool.
            pub struct PoolSettings { $($settings)* }
        }
        setters!(PoolOptions { $($settings)* });
        setters!(ConfigBuilder [defaults] { $($settings)* });
    };
}

pool_settings! {
    /// What is promised for a write.
    "writes" => writes: Writes = Writes::ExactlyOnce;
    /// What becomes of a write that can't be protected.
    "fallback" => fallback: Fallback = Fallback::Bare;
    /// How many replicas must have a write before it is answered.
    "replicas" => replicas: u32 = 0;
    /// The time for DNS, TCP, TLS and the handshake.
    "timeouts.connect" => connect_timeout: Duration = ms(1000), positive;
    /// How long a connection may be silent before it is asked whether the server is busy or gone.
    "timeouts.command" => command_timeout: Duration = ms(1000), positive;
    /// The time to wait for a permit or a dedicated connection.
    "timeouts.pool" => pool_timeout: Duration = ms(500);
    /// The time for the whole call: waits, attempts and backoff.
    "timeouts.deadline" => deadline: Duration = ms(3000), positive;
    /// The most attempts after the first.
    "retry.max_retries" => max_retries: u32 = 3;
    /// Retries allowed per call, on top of ten a second. Infinity turns the budget off.
    "retry.budget" => retry_budget: f64 = 0.2;
    /// How the delay between attempts grows.
    "backoff.strategy" => backoff_strategy: Strategy = Strategy::Exponential;
    /// The first delay.
    "backoff.base" => backoff_base: Duration = ms(100);
    /// The longest delay.
    "backoff.max" => backoff_max: Duration = ms(2000);
    /// How delays are spread.
    "backoff.jitter" => backoff_jitter: Jitter = Jitter::Equal;
    /// Whether the circuit breaker can open.
    "breaker.enabled" => breaker_enabled: bool = true;
    /// The consecutive failures that open the breaker. Zero turns this rule off.
    "breaker.threshold" => breaker_threshold: u32 = 5;
    /// The breaker stays open for between half of this and all of it.
    "breaker.cooldown" => breaker_cooldown: Duration = ms(2000), positive;
    /// How long calls wait for a server that is away, or can't serve yet. By default the deadline.
    "breaker.patience" => breaker_patience: Duration = ms(3000);
    /// The probes that must succeed to close the breaker.
    "breaker.probes" => breaker_probes: u32 = 3, positive;
    /// How many of the latest results the two rates are judged on.
    "breaker.window" => breaker_window: usize = 100, positive;
    /// The share of failures that also opens the breaker.
    "breaker.failure_rate" => breaker_failure_rate: Option<f64> = None, |rate: &Option<_>| share(rate.as_ref()?);
    /// The latency from which the breaker counts an attempt as slow.
    "breaker.slow_call" => breaker_slow_call: Option<Duration> = None;
    /// The share of slow attempts that opens the breaker.
    "breaker.slow_rate" => breaker_slow_rate: f64 = 0.5, share;
    /// The most calls queued or sent, for each node.
    "max_in_flight" => max_in_flight: u32 = 4096, positive;
    /// The most bytes of request in those calls. A larger call goes alone.
    "max_in_flight_bytes" => max_in_flight_bytes: usize = 64 << 20, positive;
    /// The most calls that wait for a permit or a dedicated connection, and the most that wait for a job. More fail at once.
    "max_waiting" => max_waiting: usize = 16_384;
    /// The most dedicated connections, for each node.
    "max_connections" => max_connections: u32 = 16, positive;
    /// The idle dedicated connections to keep ready.
    "min_idle" => min_idle: u32 = 0;
    /// The most idle dedicated connections.
    "max_idle" => max_idle: u32 = 8;
    /// Whether to `PING` an idle connection before lending it.
    "test_on_borrow" => test_on_borrow: bool = false;
    /// Whether to `PING` idle connections, subscribers too, every `idle_check`.
    "test_while_idle" => test_while_idle: bool = true;
    /// How often idle connections are tested and topped up.
    "idle_check" => idle_check: Duration = ms(15_000), positive;
    /// Whether the pool's connections run on a thread of their own.
    "own_runtime" => own_runtime: bool = false;
    /// The size of the largest reply that a ledger keeps. A larger one can't be recovered.
    "max_receipt_bytes" => max_receipt_bytes: usize = 1 << 20;
    /// Whether an `EVALSHA`, sent alone, of an unseen source gets `NOSCRIPT`, so that the caller loads it.
    "learn_scripts" => learn_scripts: bool = true;
    /// How long an idempotency key is remembered.
    "idempotency_ttl" => idempotency_ttl: Duration = ms(24 * 3_600_000), positive;
    /// Whether an idempotency key is accepted where the server may evict its record, so that a repeat can run again.
    "evictable_ids" => evictable_ids: bool = false;
    /// The latency that raises an alert if it lasts. By default half the command timeout.
    "alert.latency" => alert_latency: Duration = ms(500), positive;
    /// How long a tenth of the calls must be that slow.
    "alert.after" => alert_after: Duration = ms(3000), positive;
    /// Where reads go, under Sentinel or Cluster.
    "read_from" => read_from: ReadFrom = ReadFrom::Primary;
    /// With replica reads, how long a read waits before it also goes to the primary.
    "hedge_after" => hedge_after: Option<Duration> = None;
}

impl PoolOptions {
    /// A default gives way to what was set. Two settings that contradict each other are an error.
    pub(super) fn resolve(&self, parent: &Self, prefix: &str) -> Result<PoolSettings, ConfigError> {
        let mut all = self.fill(parent, prefix)?;
        macro_rules! given {
            ($field:ident) => {
                self.$field.is_some() || parent.$field.is_some()
            };
        }
        // Blames the key that this table sets, so that the error has a line.
        macro_rules! at_most {
            ($low:ident $low_key:literal, $high:ident $high_key:literal) => {
                let (low, high) = (all.$low, all.$high);
                let problem = format!(
                    "`{}` is {low:?}, more than `{}`, which is {high:?}: lower the first or raise the second",
                    $low_key, $high_key,
                );
                let key = if self.$high.is_some() { $high_key } else { $low_key };
                check(prefix, key, (low > high).then_some(&problem))?;
            };
        }

        // Either way there is time left to settle after a timeout.
        if all.command_timeout >= all.deadline {
            if !given!(deadline) {
                all.deadline = all.command_timeout * 3;
            } else if !given!(command_timeout) {
                all.command_timeout = all.deadline / 2;
            }
        }
        if !given!(backoff_max) {
            all.backoff_max = all.backoff_max.max(all.backoff_base);
        } else if !given!(backoff_base) {
            all.backoff_base = all.backoff_base.min(all.backoff_max);
        }
        if !given!(max_connections) {
            all.max_connections = all.max_connections.max(all.min_idle);
        }
        if !given!(max_idle) {
            all.max_idle = all.max_idle.max(all.min_idle);
        }
        all.max_idle = all.max_idle.min(all.max_connections);
        if !given!(breaker_patience) {
            all.breaker_patience = all.deadline;
        }
        if !given!(alert_latency) {
            all.alert_latency = all.command_timeout / 2;
        }

        at_most!(command_timeout "timeouts.command", deadline "timeouts.deadline");
        at_most!(backoff_base "backoff.base", backoff_max "backoff.max");
        at_most!(min_idle "min_idle", max_connections "max_connections");
        at_most!(min_idle "min_idle", max_idle "max_idle");
        let idle_hedge = self.hedge_after.is_some() && all.read_from == ReadFrom::Primary;
        let remedy = r#"a hedge needs replicas: set `read_from = "replica"`, or remove it"#;
        check(prefix, "hedge_after", idle_hedge.then_some(remedy))?;
        Ok(all)
    }
}

impl PoolSettings {
    /// The delays between a call's attempts.
    pub fn backoff(&self) -> Backoff {
        let backoff = Backoff::new(self.backoff_strategy, self.backoff_base);
        backoff.cap(self.backoff_max).jitter(self.backoff_jitter)
    }

    pub(crate) fn breaker(&self) -> BreakerPolicy {
        if !self.breaker_enabled {
            return BreakerPolicy::new().threshold(0);
        }
        let mut policy = BreakerPolicy::new()
            .threshold(self.breaker_threshold)
            .cooldown(self.breaker_cooldown)
            .probes(self.breaker_probes)
            .window(self.breaker_window);
        if let Some(rate) = self.breaker_failure_rate {
            policy = policy.failure_rate(rate);
        }
        if let Some(latency) = self.breaker_slow_call {
            policy = policy.slow_calls(latency, self.breaker_slow_rate);
        }
        policy
    }

    /// How long an outage holds calls. With the breaker off, only their deadlines end the wait.
    pub(crate) fn patience(&self) -> Duration {
        if self.breaker_enabled || self.breaker_patience.is_zero() {
            self.breaker_patience
        } else {
            Duration::MAX
        }
    }

    /// Whether no write to data may go bare.
    pub(crate) fn insists(&self) -> bool {
        self.writes == Writes::ExactlyOnce && self.fallback == Fallback::Refuse
    }

    /// Far longer than any call can wait to be settled.
    pub(crate) fn ledger_ttl(&self) -> Duration {
        (self.deadline * 20).max(Duration::from_secs(120))
    }
}
