//! Other languages' real clients through the proxy, with faults behind it. Run `scripts/test-clients`.

mod cached;
mod cues;
mod dashboard;
mod go;
mod hop;
mod java;
mod jobs;
mod manual;
mod outage;
mod program;
mod sale;
#[path = "../cli/sidecar.rs"]
mod sidecar;
mod twemproxy;

use std::{
    io::Write,
    process::{Command, Stdio},
};

use sale::{STOCK, Sale};

/// Runs a program that gets the proxy's port, tries each feature, and sells all the stock.
fn sells_out(run: impl FnOnce(&str) -> std::io::Result<bool>) {
    let sale = Sale::open();
    let passed =
        run(&sale.stage.port()).expect("the client is not set up: run scripts/test-clients");
    assert!(passed, "the client failed; the proxy said: {}", sale.stage.proxy_log());
    sale.assert_sold_out();
}

fn script(program: &str, args: &[&str]) {
    sells_out(|port| Ok(program::client(program, args, port).status()?.success()));
}

#[test]
fn redis_py_in_resp2() {
    script("python3", &["python/shop.py", "2"]);
}

#[test]
fn redis_py_in_resp3() {
    script("python3", &["python/shop.py", "3"]);
}

#[test]
fn ioredis() {
    script("node", &["node/dist/ioredis.js"]);
}

#[test]
fn node_redis() {
    script("node", &["node/dist/node-redis.js"]);
}

#[test]
fn redis_cli() {
    sells_out(|port| {
        let cli = || {
            let mut command = Command::new("redis-cli");
            command.args(["-p", port]).stdin(Stdio::piped()).stdout(Stdio::piped());
            command
        };
        let feed = |command: &mut Command, input: &str| {
            let mut child = command.spawn()?;
            child.stdin.take().unwrap().write_all(input.as_bytes())?;
            std::io::Result::Ok(String::from_utf8(child.wait_with_output()?.stdout).unwrap())
        };
        let session = "SET lock me NX PX 9000\nMULTI\nINCR n\nEXEC\nEVAL 'return 7' 0\nRPUSH q job\nBLPOP q 1\n";
        assert_eq!(feed(&mut cli(), session)?, "OK\nOK\nQUEUED\n1\n7\n1\nq\njob\n");
        assert!(
            feed(cli().arg("--pipe"), &"INCR piped\r\n".repeat(1000))?
                .contains("errors: 0, replies: 1000")
        );

        let mut subscriber = cli().args(["SUBSCRIBE", "news"]).spawn()?;
        let mut heard =
            std::io::BufRead::lines(std::io::BufReader::new(subscriber.stdout.take().unwrap()))
                .map(Result::unwrap);
        assert_eq!(heard.nth(2).unwrap(), "1");
        feed(cli().args(["PUBLISH", "news", "hello"]), "")?;
        assert_eq!(heard.nth(2).unwrap(), "hello");
        subscriber.kill().and_then(|()| subscriber.wait())?;

        let sold = feed(cli().args(["-r", &STOCK.to_string(), "DECR", "stock"]), "")?;
        Ok(sold.lines().eq((0..STOCK).rev().map(|left| left.to_string())))
    });
}
