//! What release 0.1.0 (commit 6fb3204) wrote still opens.
//!
//! The files in `tests/released` are its output: the raw values of its keys, and settings as its
//! `Config` showed them. They are never made again. Its clock was set 200 years ahead, so that the
//! cache entries stay fresh.

use std::{fs, path::Path};

use redis::Value;
use redonce::{Cause, Config, Deduction, Outcome};
use redonce_testkit::Server;

use crate::support::*;

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(name)).unwrap()
}

/// Runs `line` with the fixture as its last argument.
fn restore(server: &Server, line: &str, name: &str) {
    cmd(line).arg(fixture(name)).exec(&mut server.connection().unwrap()).unwrap();
}

#[tokio::test]
async fn an_idempotency_record_still_answers_its_repeat_and_nothing_runs() {
    let server = Server::start();
    for id in ["plain", "pipeline", "deduct"] {
        restore(&server, &format!("SET redonce:once:{id}"), &format!("once-{id}.bin"));
    }
    let client = client(server.url(), patient);

    assert_eq!(query::<i64>(&client.idempotent("plain"), "INCRBY n 2").await.unwrap(), 42);
    let other = failure(&client.idempotent("plain"), "INCRBY n 3").await;
    assert_ended(&other, Outcome::NotExecuted, Cause::KeyReused);

    let mut pipeline = redis::pipe();
    let largest = format!("INCRBY big {}", i64::MAX);
    for line in ["SET a text", "LPOP jobs", &largest, "LPOP none", "LRANGE jobs 0 -1"] {
        pipeline.add_command(cmd(line));
    }
    let replies: Vec<Value> =
        pipeline.query_async(&mut client.idempotent("pipeline")).await.unwrap();
    let text = |text: &str| Value::BulkString(text.into());
    assert_eq!(
        replies,
        [
            Value::Okay,
            text("first"),
            Value::Int(i64::MAX),
            Value::Nil,
            Value::Array(vec![text("second")])
        ]
    );

    let deduction = client.deduct("stock", 3, "deduct").await.unwrap();
    assert_eq!(deduction, Deduction::Deducted { remaining: 7 });
    assert_eq!(server.query::<i64>("EXISTS n a big stock"), 0);
}

#[cfg(feature = "cache")]
#[tokio::test]
async fn a_cache_entry_is_still_a_hit() {
    let server = Server::start();
    restore(&server, "HSET redonce:cache:products:42 entry", "cache-row.bin");
    restore(&server, "HSET redonce:cache:products:43 entry", "cache-absent.bin");
    let cache = client(server.url(), patient).cache::<(String, u32)>("products").unwrap();

    for (key, row) in [("42", Some(("tea".into(), 350))), ("43", None)] {
        let found = cache.lookup(key, || async { Err("it was loaded again") }).await.unwrap();
        assert_eq!((found.value, found.source), (row, redonce::Source::Fresh));
    }
}

#[cfg(feature = "tls")]
#[test]
fn every_setting_still_has_its_key_and_its_value() {
    /// Each line, with the table that it stands in.
    fn lines(text: &str) -> Vec<(&str, &str)> {
        let tables = text.split("\n[").map(|table| table.split_once('\n').unwrap());
        tables.flat_map(|(head, body)| body.lines().map(move |line| (head, line))).collect()
    }
    for name in ["sentinel.toml", "cluster.toml", "socket.toml"] {
        let then = String::from_utf8(fixture(name)).unwrap();
        let config = Config::from_toml(&then).unwrap();
        let now = config.to_string();

        for line in lines(&then) {
            assert!(lines(&now).contains(&line), "{name} has lost {line:?}");
        }
        assert_eq!(config.warnings().count(), 0);
    }
}
