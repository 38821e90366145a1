//! The Grafana dashboard's queries, on a real Prometheus that scrapes a proxy under faults.

use std::process::{Command, Stdio};

use redonce_testkit::{Fault, Relay, Server, eventually, free_port};
use serde_json::Value;

use crate::{program::Program, sidecar::Sidecar};

/// Each panel's queries, and those of the variables, as Grafana would send them.
fn queries() -> Vec<String> {
    let dashboard: Value =
        serde_json::from_str(include_str!("../../../../deploy/dashboard.json")).unwrap();
    let each = |list: &Value| list.as_array().unwrap().clone();
    let targets = each(&dashboard["panels"]).into_iter().flat_map(|panel| each(&panel["targets"]));
    let variables = each(&dashboard["templating"]["list"]).into_iter().filter_map(|variable| {
        let (series, label) =
            variable["query"].as_str()?.strip_prefix("label_values(")?.rsplit_once(", ")?;
        Some(format!("count by ({label} ({series})"))
    });
    let all = targets.map(|target| target["expr"].as_str().unwrap().to_owned()).chain(variables);
    all.map(|it| {
        it.replace("$job", "proxy").replace("$instance", ".+").replace("$__rate_interval", "1m")
    })
    .collect()
}

/// The highest number that `query` gives.
fn ask(port: u16, query: &str) -> Option<f64> {
    let query = percent_encoding::utf8_percent_encode(query, percent_encoding::NON_ALPHANUMERIC);
    let response =
        minreq::get(format!("http://127.0.0.1:{port}/api/v1/query?query={query}")).send().ok()?;
    assert_ne!(response.status_code, 400, "{:?}", response.as_str());
    let answer: Value = serde_json::from_slice(response.as_bytes()).ok()?;
    let numbers = answer["data"]["result"].as_array()?.iter();
    let numbers = numbers.filter_map(|series| series["value"][1].as_str()?.parse().ok());
    numbers.filter(|number: &f64| number.is_finite()).reduce(f64::max)
}

#[tokio::test]
async fn every_query_of_the_dashboard_has_data() {
    let (server, port) = (Server::start(), free_port().unwrap());
    let relay = Relay::to(&server).await;
    let proxy = Sidecar::start(
        &relay.url(),
        "timeouts.command = '200ms'\n[[proxy.cached]]\nprefix = 'page:'",
    );
    let file = server.folder().join("prometheus.yml");
    let job = format!(
        "{{ job_name: proxy, scrape_interval: 1s, static_configs: [{{ targets: ['{}'] }}] }}",
        proxy.admin
    );
    std::fs::write(&file, format!("scrape_configs: [{job}]")).unwrap();
    let _prometheus = Program::start(
        Command::new("prometheus")
            .arg(format!("--config.file={}", file.display()))
            .arg(format!("--storage.tsdb.path={}", server.folder().join("series").display()))
            .arg(format!("--web.listen-address=127.0.0.1:{port}"))
            .stderr(Stdio::null()),
    );
    eventually("it is scraped", || ask(port, "up") == Some(1.0)).await;

    let (mut client, mut open) = (proxy.client(), queries());
    assert!(open.len() > 20);
    let rises = [
        "redonce_replies_recovered",
        "redonce_failures",
        "redonce_timeouts",
        "error_type",
        "near_hits",
    ];
    for _ in 0..100 {
        for (fault, request) in [
            (Fault::CutReply, "INCR n"),
            (Fault::CutReply, "FLUSHALL"),
            (Fault::CutRequest, "GET n"),
        ] {
            relay.inject(fault, &request[..3]);
            client.ask(request);
        }
        relay.silence_open();
        for request in ["GET n", "SET page:1 text", "GET page:1", "GET page:1", "LLEN page:1"] {
            client.ask(request);
        }
        let least = |query: &str| {
            if rises.iter().any(|it| query.contains(it)) { f64::EPSILON } else { 0.0 }
        };
        open.retain(|query| ask(port, query) < Some(least(query)));
        if open.is_empty() {
            break;
        }
    }
    assert!(open.is_empty() && relay.faults() > 0, "{open:#?}");
}
