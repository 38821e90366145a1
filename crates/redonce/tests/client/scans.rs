//! A scan whose server is replaced halfway. The new one has the same keys in another order.

use std::collections::BTreeSet;

use redonce::Client;
use redonce_testkit::{Cluster, Fault, Relay, Server, eventually};

use crate::support::*;

const SCANS: [&str; 4] = ["SCAN", "SSCAN {a}set", "HSCAN {a}hash", "ZSCAN {a}sorted"];
const NAMES: usize = 1000;

fn fill(server: &Server) {
    let mut pipe = redis::pipe();
    for name in (0..NAMES).map(|n| format!("{{a}}name:{n}")) {
        pipe.set(&name, 1).sadd("{a}set", &name).hset("{a}hash", &name, 1).zadd(
            "{a}sorted",
            &name,
            1,
        );
    }
    pipe.exec(&mut server.connection().unwrap()).unwrap();
}

async fn restart(server: &Server, relay: &Relay) {
    server.run("SAVE");
    server.restart();
    eventually("it has loaded", || server.try_query::<()>("GET n").is_ok()).await;
    relay.reset_open().await;
}

/// Runs `scans` side by side with `change` halfway. For each: the names found, and how many differ.
async fn around(client: &Client, scans: &[&str], change: impl Future) -> Vec<(usize, usize)> {
    let page = async |scan: &str, cursor: &mut u64, names: &mut Vec<String>| {
        let line = format!("{scan} {cursor} MATCH *name:* COUNT 50");
        let (next, found): (u64, Vec<String>) = query(client, &line).await.unwrap();
        names.extend(found.into_iter().filter(|it| it.contains("name:")));
        *cursor = next;
    };
    let mut walks = Vec::from_iter(scans.iter().map(|scan| (scan, 0, Vec::new())));
    for (scan, cursor, names) in &mut walks {
        while names.len() < NAMES / 2 {
            page(scan, cursor, names).await;
        }
    }
    change.await;
    for (scan, cursor, names) in &mut walks {
        while *cursor != 0 {
            page(scan, cursor, names).await;
        }
    }
    walks.iter().map(|(.., names)| (names.len(), BTreeSet::from_iter(names).len())).collect()
}

#[tokio::test]
async fn no_scan_skips_anything_when_the_server_restarts() {
    let (server, relay, client) = setup(patient).await;
    fill(&server);

    let counts = around(&client, &SCANS, restart(&server, &relay)).await;

    assert!(counts.iter().all(|(_, different)| *different == NAMES), "{counts:?}");
}

#[tokio::test]
async fn a_scan_starts_again_after_a_restart_though_its_next_page_was_cancelled_once() {
    let (server, relay, client) = setup(patient).await;
    fill(&server);
    let (cursor, _): (u64, Vec<String>) = query(&client, "SCAN 0 COUNT 500").await.unwrap();
    let the_rest = format!("SCAN {cursor} MATCH *name:* COUNT 100000");
    restart(&server, &relay).await;

    let faults = relay.faults();
    relay.inject(Fault::SilenceReply, "INFO\r\n$6\r\nserver");
    tokio::select! {
        _ = query::<()>(&client, &the_rest) => panic!("it did not ask who the server is"),
        () = relay.faults_reach(faults + 1) => relay.reset_open().await,
    }
    let (_, found): (u64, Vec<String>) = query(&client, &the_rest).await.unwrap();

    assert_eq!(found.len(), NAMES);
}

#[tokio::test]
async fn a_scan_goes_on_where_it_was_when_only_the_connection_breaks() {
    for rules in ["", "-info"] {
        let server = Server::builder().config(format!("user ann on >pw ~* +@all {rules}")).start();
        let relay = Relay::to(&server).await;
        let client = client(format!("redis://ann:pw@{}", relay.addr()), patient);
        fill(&server);

        let counts = around(&client, &SCANS, relay.reset_open()).await;

        assert!(
            counts.iter().all(|&(found, it)| it == NAMES && found < NAMES * 5 / 4),
            "{counts:?}"
        );
        assert_eq!(relay.accepted(), 2);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_scan_of_a_key_skips_anything_when_its_slot_moves() {
    let cluster = Cluster::start(2, 0);
    let client = client(cluster.url(), patient);
    let server = cluster.server_of("a");
    fill(server);
    // The testkit moves keys one at a time.
    server.run(&format!("DEL {}", server.query::<Vec<String>>("KEYS *name:*").join(" ")));
    let moved = async { meanwhile(|| cluster.move_slot(cluster.slot("a"))) };

    let counts = around(&client, &SCANS[1..], moved).await;

    assert!(counts.iter().all(|(_, different)| *different == NAMES), "{counts:?}");
}
