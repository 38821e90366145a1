//! `redonce top`, on a proxy with known culprits.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use redonce_testkit::{Fault, Relay, Server};

use crate::{proxy::PATIENT, redonce, sidecar::Sidecar};

/// It keeps the server busy for some tenths of a second. It has no spaces, which would end the word.
const SLOW: &str = "for\ti=1,5e7\tdo\tend";

#[tokio::test]
async fn a_slow_script_and_a_huge_key_are_named_with_their_clients() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let proxy = Sidecar::start(&relay.url(), PATIENT);
    let [mut report, mut export, mut shop] = ["report", "export", "shop"].map(|name| {
        let mut client = proxy.client();
        client.ask(&format!("CLIENT SETNAME {name}"));
        client
    });
    server.run(&format!("SET catalog:all {}", "private".repeat(100_000)));
    relay.inject(Fault::CutReply, "stock:42");

    let sha = report.ask(&format!("SCRIPT LOAD {SLOW}")).split_off(4);
    report.send(&format!("EVALSHA {sha} 1 sales:2026 private"));
    for round in 0..1000 {
        shop.ask("REDONCE.ONCE id INCR stock:42");
        shop.ask(&format!("SET cart:{round} private"));
    }
    report.read();
    export.ask("GET catalog:all");
    export.ask("private; JSON.SET private private; PING");

    let top = redonce(&format!("top {} --json", proxy.admin)).json();
    let (slowest, largest) = (&top["slowest_commands"][0], &top["largest_keys"][0]);
    assert_eq!(slowest["command"], format!("EVALSHA {}", &sha[..12]), "{top:#}");
    assert_eq!([&slowest["client"], &slowest["key"]], ["report", "sales:2026"]);
    assert_eq!([&largest["client"], &largest["key"]], ["export", "catalog:all"]);
    assert!(
        slowest["worst_ms"].as_f64() >= Some(10.0) && largest["bytes"].as_u64() > Some(700_000)
    );
    assert_eq!(
        [&top["hottest_keys"][0]["name"], &top["busiest_clients"][0]["name"]],
        ["stock:42", "shop"]
    );
    assert!(top["clients"] == 3 && top["recovered_replies"].as_u64() > Some(0));
    assert_eq!(top["breakers"][0]["state"], "closed");
    assert!(top["commands_per_second"].as_u64() > Some(0) && top["p99_ms"].as_f64() > Some(0.0));

    let view = redonce(&format!("top {}", proxy.admin)).out;
    let has = |words: [&str; 3]| view.lines().any(|line| words.iter().all(|it| line.contains(it)));
    assert!(
        has([&sha[..12], "report", "sales:2026"]) && has(["700.01 kB", "export", "catalog:all"]),
        "{view}"
    );
    assert!(!format!("{top}{view}").to_lowercase().contains("private"));
}

#[test]
fn a_deduction_is_shown_by_its_stock_and_not_by_its_id() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let mut client = proxy.client();
    for _ in 0..1000 {
        client.ask("REDONCE.DEDUCT order-7 stock:42 1");
    }

    let json = proxy.get("/top");
    assert!(json.contains("stock:42") && !json.contains("order-7"), "{json}");
}

#[tokio::test]
async fn keys_stay_text_and_can_be_hidden() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let mut client = proxy.client();
    let key = [&b"\x1b[2J\r\n\xff"[..], "\u{202e}é".as_bytes(), &[b'k'; 500]].concat();
    let mut request = Vec::new();
    redonce_core::resp::write_command(&mut request, &[b"SET", &key, &[b'v'; 50_000]]);
    client.write(&request).read();
    client.ask("PING");

    let view = redonce(&format!("top {} --once", proxy.admin)).out;
    assert!(view.contains(r"\u{1b}[2J\r\n\xff\u{202e}ékkk") && view.contains("k…"), "{view}");

    proxy.reload(&format!("{PATIENT}proxy.top_keys = 'never'")).await;
    let (json, view) = (proxy.get("/top"), redonce(&format!("top {}", proxy.admin)).out);
    assert!(!json.contains("kkk") && json.contains(r#""command":"SET""#), "{json}");
    assert!(view.contains("Keys are hidden"), "{view}");
}

#[test]
fn keys_are_hidden_from_a_request_that_was_only_passed_on_over_loopback() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let mut client = proxy.client();
    client.ask(&format!("SET session:secret {}", "v".repeat(50_000)));
    client.ask("PING");

    for (headers, shows_keys) in [
        ("Host: localhost:9121", true),
        ("Host: [::1]:9121", true),
        ("Host: shop.example:9121", false),
        ("Host: 127.0.0.1:9121\r\nX-Forwarded-Proto: http", false),
    ] {
        let (mut stream, mut response) = (TcpStream::connect(&proxy.admin).unwrap(), String::new());
        write!(stream, "GET /top HTTP/1.0\r\n{headers}\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
        assert_eq!(response.contains("session:secret"), shows_keys, "{headers}: {response}");
    }
}

#[test]
fn it_says_what_to_do_where_no_proxy_answers() {
    let server = Server::start();
    let off = Sidecar::start(&server.url(), "proxy.top = false");
    for (address, remedy) in
        [(&*off.admin, "`proxy.top` is off"), (&off.addr().to_string(), "--admin")]
    {
        let run = redonce(&format!("top {address}"));
        assert!(run.code == 2 && run.err.contains(remedy), "{}", run.err);
    }
}
