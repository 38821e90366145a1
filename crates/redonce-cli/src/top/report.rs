//! The JSON of `/top`, which the manual explains.

use regex_lite::Regex;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(super) commands_per_second: u64,
    pub(super) p50_ms: f64,
    pub(super) p99_ms: f64,
    pub(super) clients: u64,
    pub(super) timeouts: u64,
    pub(super) retries: u64,
    pub(super) recovered_replies: u64,
    pub(super) not_executed: u64,
    pub(super) unknown: u64,
    pub(super) breakers: Vec<Breaker>,
    pub(super) window_seconds: u64,
    pub(super) shows_keys: bool,
    pub(super) slowest_commands: Vec<Slow>,
    pub(super) hottest_keys: Vec<Busy>,
    pub(super) largest_keys: Vec<Large>,
    pub(super) busiest_clients: Vec<Busy>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Breaker {
    pub(super) pool: String,
    pub(super) node: String,
    pub(super) state: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Slow {
    pub(super) command: String,
    pub(super) calls: u64,
    pub(super) mean_ms: f64,
    pub(super) worst_ms: f64,
    /// Of the worst call.
    pub(super) client: String,
    pub(super) key: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Large {
    /// The command's first.
    pub(super) key: Option<String>,
    pub(super) other_keys: usize,
    pub(super) bytes: usize,
    pub(super) command: String,
    pub(super) client: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Busy {
    pub(super) name: String,
    pub(super) commands: u64,
}

impl Report {
    /// One with the figures that the proxy keeps as metrics, from their text for Prometheus.
    pub(super) fn from_metrics(text: &str) -> Self {
        let labels = Regex::new(r#"(\w+)="((?:[^"\\]|\\.)*)""#).expect("the pattern is valid");
        let mut report = Self::default();
        for line in text.lines() {
            let value = line.rsplit(' ').next().and_then(|it| it.parse().ok()).unwrap_or(0_u64);
            let label = |name: &str| {
                let found = labels.captures_iter(line).find(|it| &it[1] == name);
                found.map(|it| it[2].to_owned()).unwrap_or_default()
            };
            match line.split(['{', ' ']).next().unwrap_or_default() {
                "redonce_proxy_clients" => report.clients += value,
                "redonce_timeouts" => report.timeouts += value,
                "redonce_retries" => report.retries += value,
                "redonce_replies_recovered" => report.recovered_replies += value,
                "redonce_failures" if label("outcome") == "unknown" => report.unknown += value,
                "redonce_failures" => report.not_executed += value,
                "redonce_breaker_state" => report.breakers.push(Breaker {
                    pool: label("db_client_connection_pool_name"),
                    node: label("server_address"),
                    state: ["closed", "half-open", "open"][value.min(2) as usize].into(),
                }),
                _ => {}
            }
        }
        report.breakers.sort();
        report
    }
}
