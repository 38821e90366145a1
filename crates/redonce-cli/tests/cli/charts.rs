//! `backoff`, `simulate` and `tune`, and what all commands have in common.

use redonce_testkit::Server;
use serde_json::json;

use crate::redonce;

#[test]
fn backoff_prints_the_schedule() {
    let delays =
        |flags: &str| redonce(&format!("backoff --json {flags}")).json()["delays_ms"].clone();
    assert_eq!(
        delays("--strategy linear --base 10s --jitter none --retries 3"),
        json!([10_000, 20_000, 30_000])
    );
    assert_eq!(
        delays("--strategy exponential --base 10s --max 60s --jitter none --retries 5"),
        json!([10_000, 20_000, 40_000, 60_000, 60_000])
    );
    assert_eq!((delays("--retries 0"), &delays("--retries 200")[199].is_u64()), (json!([]), &true));

    let text = redonce("backoff --strategy linear,exponential").out;
    assert!(
        ["50 ms to 100 ms", "200 ms to 400 ms", "350 ms to 700 ms", "█░"]
            .iter()
            .all(|part| text.contains(part)),
        "{text}"
    );
    let bad = redonce("backoff --jitter some");
    assert!(bad.code == 2 && bad.err.contains("none, full, equal, decorrelated"));
}

#[test]
fn contention_is_within_a_tenth_of_the_published_simulators_calls() {
    for (clients, jitter, expected) in [
        (50, "none", 623.0),
        (50, "equal", 346.0),
        (50, "full", 331.0),
        (10, "none", 50.0),
        (10, "equal", 42.0),
        (10, "full", 39.0),
    ] {
        let json = redonce(&format!(
            "simulate contention --json --clients {clients} --base 10ms --max 2s --jitter {jitter}"
        ))
        .json();
        let calls = json["calls"].as_f64().unwrap();
        assert!(
            (calls / expected - 1.0).abs() < 0.1,
            "{clients} clients, jitter {jitter}: {calls}"
        );
    }
}

#[test]
fn in_a_herd_jitter_lowers_the_peak_and_the_budget_lowers_the_calls() {
    let json = redonce("simulate herd --json").json();
    let [fixed, linear, exponential, jittered, guarded] =
        [0, 1, 2, 3, 4].map(|at| &json["comparison"][at]);
    let figure = |run: &serde_json::Value, key| run[key].as_f64().unwrap();
    assert_eq!([fixed, linear, exponential].map(|run| figure(run, "peak")), [200.0; 3]);
    assert!(figure(jittered, "peak") < 100.0);
    assert!(
        figure(jittered, "calls") < figure(exponential, "calls")
            && figure(jittered, "time_ms") < figure(exponential, "time_ms")
    );
    assert!(
        figure(guarded, "calls") < figure(jittered, "calls")
            && figure(guarded, "peak") < figure(jittered, "peak")
    );
    assert_eq!(json["calls"], jittered["calls"]);

    assert_eq!(redonce("simulate herd --json").json(), json);
    assert_ne!(redonce("simulate herd --json --seed 2").json(), json);
}

#[test]
fn charts_are_written_as_svg_even_for_odd_input() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("chart.svg");
    for (args, text) in [
        ("backoff --strategy linear,exponential", "exponential"),
        ("backoff --retries 0", "retry"),
        ("backoff --base 0s --retries 1", "retry"),
        ("backoff --retries 300", "retry"),
        ("simulate herd --clients 1", "budget and breaker"),
        ("simulate contention --clients 3", "jitter full"),
    ] {
        let output = redonce(&format!("{args} --svg {}", file.display()));
        let svg = std::fs::read_to_string(&file).unwrap();
        assert!(
            output.code == 0 && svg.starts_with("<svg") && svg.contains(text),
            "{args}: {}",
            output.err
        );
    }
}

#[test]
fn tune_proposes_a_file_that_passes_check_and_changes_nothing() {
    let server = Server::builder().password("hunter2").start();
    let url = format!("redis://:hunter2@{}", server.addr());
    let file = server.folder().join("tuned.toml");
    let output = redonce(&format!("tune --url {url} --budget 1s --json"));
    let json = output.json();
    assert_eq!(json["settings"]["command_timeout_ms"], 2000);
    assert!(
        json["measurements"]["read"]["p99_ms"].as_f64().unwrap() > 0.0
            && !output.out.contains("hunter2")
    );

    std::fs::write(&file, redonce(&format!("tune --url {url}")).out).unwrap();
    let checked = redonce(&format!("check --strict {}", file.display()));
    assert_eq!((checked.code, server.query::<i64>("DBSIZE")), (0, 0), "{}", checked.out);
}

#[test]
fn every_command_has_examples_and_completions_and_piped_output_is_plain() {
    let completions = redonce("completions bash").out;
    for name in ["drill", "proxy", "check", "tune", "backoff", "simulate"] {
        let help = redonce(&format!("{name} --help")).out;
        assert!(
            help.contains(&format!("Examples:\n  redonce {name}"))
                && !help.contains('\x1b')
                && completions.contains(name),
            "{help}"
        );
    }
}
