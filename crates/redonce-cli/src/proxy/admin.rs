//! What operators see: logs, metrics, health and readiness.

use std::{sync::Arc, time::Duration};

use anyhow::bail;
use axum::{Router, extract::State, http::StatusCode, routing::get};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tracing_subscriber::EnvFilter;

use super::{Proxy, settings::Bind};

/// In seconds: from a call on loopback to one that runs into a deadline.
const BUCKETS: [f64; 14] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 3.0];

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

/// A parent that the proxy is `attached` to adds the time itself, and may be gone before the last line.
pub(super) fn start_logging(format: LogFormat, attached: bool) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info".into());
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(std::io::stderr);
    match format {
        LogFormat::Text if attached => logs.with_ansi(false).without_time().init(),
        LogFormat::Text => logs.with_ansi(crate::output::colour(&std::io::stderr())).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

/// Metrics are recorded only where something can scrape them.
pub(super) fn start_metrics(wanted: bool) -> anyhow::Result<Option<PrometheusHandle>> {
    if !wanted {
        return Ok(None);
    }
    let handle = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
    metrics::describe_gauge!("redonce.proxy.clients", "Connected clients");
    metrics::describe_counter!(
        "redonce.proxy.refusals",
        "Clients dropped at a limit, or for what they sent"
    );
    metrics::describe_counter!(
        "redonce.proxy.gaps",
        "Times that a subscriber may have missed messages"
    );
    metrics::describe_counter!(
        "redonce.proxy.disconnects",
        "Connections closed in place of an error reply"
    );
    // Samples pile up until they are folded into the buckets.
    let folding = handle.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_millis(200)).await;
            folding.run_upkeep();
        }
    });
    Ok(Some(handle))
}

pub(super) fn count_refusal(reason: &'static str) {
    metrics::counter!("redonce.proxy.refusals", "reason" => reason).increment(1);
}

pub(super) fn count_disconnect() {
    metrics::counter!("redonce.proxy.disconnects").increment(1);
}

pub(super) async fn serve(
    proxy: &Arc<Proxy>,
    bind: &Bind,
    metrics: PrometheusHandle,
) -> anyhow::Result<()> {
    let Bind::Tcp(address) = bind else { bail!("the admin endpoints need a TCP address") };
    let listener = tokio::net::TcpListener::bind(address).await?;
    tracing::info!(address = %listener.local_addr()?, "serving /metrics, /health and /ready");
    let routes = Router::new()
        .route("/metrics", get(async move || metrics.render()))
        .route("/health", get(async || "ok\n"))
        .route("/ready", get(ready))
        .with_state(proxy.clone());
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}

async fn ready(State(proxy): State<Arc<Proxy>>) -> (StatusCode, &'static str) {
    if proxy.draining.is_cancelled() {
        (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
    } else if proxy.upstream.answers().await {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "Redis does not answer\n")
    }
}
