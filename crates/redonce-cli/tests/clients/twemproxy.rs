//! The proxy in front of twemproxy, which spreads keys over two servers.

use std::{
    net::{SocketAddr, TcpStream},
    process::Command,
};

use redonce_testkit::{Server, eventually, free_port};

use crate::{
    program::Program,
    sidecar::{Raw, Sidecar},
};

const USERS: usize = 100;

#[tokio::test]
async fn behind_twemproxy_every_acknowledged_write_reads_back_and_a_warning_says_at_most_once() {
    let servers = [Server::start(), Server::start()];
    let addr = SocketAddr::from(([127, 0, 0, 1], free_port().unwrap()));
    let settings = servers[0].folder().join("twemproxy.yml");
    let [one, two] = servers.each_ref().map(Server::addr);
    let pool = format!(
        "shop:\n  listen: {addr}\n  redis: true\n  hash: murmur\n  distribution: modula\n  servers:\n   - {one}:1\n   - {two}:1\n"
    );
    std::fs::write(&settings, pool).unwrap();
    let _twemproxy = Program::start(
        Command::new("nutcracker")
            .args(["--stats-addr", "127.0.0.1", "--stats-port", &free_port().unwrap().to_string()])
            .args(["--output", "/dev/null", "--conf-file"])
            .arg(settings),
    );
    eventually("twemproxy listens", || TcpStream::connect(addr).is_ok()).await;
    let proxy = Sidecar::start(&format!("redis://{addr}"), "");
    let mut client = proxy.client();

    // One at a time, and then as a pipeline.
    (0..USERS).for_each(|n| assert_eq!(client.ask(&format!("SET user:{n} {n}")), "+OK"));
    let pipeline: Vec<_> = (0..USERS).map(|n| format!("INCRBY user:{n} 1000")).collect();
    let sums: Vec<_> = (0..USERS).map(|n| format!(":{}", n + 1000)).collect();
    assert_eq!(client.ask(&pipeline.join("; ")), sums.join("; "));

    for mut reader in [client, Raw::to(addr)] {
        for n in 0..USERS {
            assert_eq!(reader.ask(&format!("GET user:{n}")), format!("$4 {}", n + 1000));
        }
    }
    let held = servers.each_ref().map(|server| server.query::<Vec<String>>("KEYS user:*").len());
    assert!(held[0] > 0 && held[1] > 0 && held[0] + held[1] == USERS, "{held:?}");
    eventually("the proxy warns that writes are at-most-once", || {
        let log = proxy.log();
        log.split("\"level\":")
            .any(|event| event.starts_with("\"WARN\"") && event.contains("at-most-once"))
    })
    .await;
}
