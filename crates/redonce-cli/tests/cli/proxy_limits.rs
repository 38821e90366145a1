//! Limits, and clients that misbehave.

use std::{io::Write, net::Shutdown, time::Duration};

use redonce_testkit::{Server, eventually};

use crate::{proxy::PATIENT, sidecar::Sidecar};

#[tokio::test]
async fn each_limit_has_an_error_that_names_it() {
    let server = Server::start();
    let proxy = Sidecar::start(
        &server.url(),
        &format!(
            "{PATIENT}[proxy]\nmax_clients = 3\nmax_request_bytes = 500_000\nmax_buffered_bytes = 600_000"
        ),
    );
    let mut bystander = proxy.client();
    for (input, error) in [
        ("*2\r\n$3\r\nGET\r\n$9999999999999\r\n".into(), "proxy.max_request_bytes"),
        ("*999999999999\r\n".into(), "proxy.max_request_bytes"),
        ("*1\r\n*1\r\n".into(), "nested"),
        ("*1\r\n:1\r\n".into(), "expected '$'"),
        ("*1\r\n$x\r\n".into(), "invalid length"),
        ("x".repeat(70_000), "too big inline request"),
    ] {
        let mut client = proxy.client();
        let reply = client.write(input.as_bytes()).read();
        assert!(reply.starts_with("-ERR Protocol error") && reply.contains(error), "{reply}");
        assert_eq!(client.read(), "closed");
        eventually("it is gone", || proxy.has_clients(1)).await;
    }

    let (mut hoarder, set) = (proxy.client(), format!("SET k {}", "x".repeat(50_000)));
    assert_eq!(hoarder.ask("MULTI"), "+OK");
    let _third = proxy.client();
    assert!(proxy.client().read().starts_with("-ERR max number of clients"));
    let refusal = (0..20).map(|_| hoarder.ask(&set)).find(|reply| reply != "+QUEUED").unwrap();
    assert!(refusal.contains("proxy.max_buffered_bytes"), "{refusal}");
    assert_eq!(bystander.ask(&format!("SET k {}", "x".repeat(400_000))), "+OK");
}

#[test]
fn too_many_logins_get_an_error_that_names_the_setting() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), &format!("{PATIENT}proxy.max_logins = 2"));
    let mut clients = [(); 3].map(|()| proxy.client());
    let replies = [0, 1, 2].map(|db| clients[db].ask(&format!("SELECT {db}")));
    assert!(replies[1] == "+OK" && replies[2].contains("`proxy.max_logins`, 2"), "{replies:?}");
}

#[test]
fn a_client_that_never_reads_is_held_back_then_dropped_and_harms_no_other() {
    let server = Server::start();
    let limits = "[proxy]\nmax_request_bytes = 1_000_000\nmax_buffered_bytes = 8_000_000";
    let proxy = Sidecar::start(&server.url(), &format!("{PATIENT}{limits}"));
    server.run("SETRANGE big 100000 x");

    let mut deaf = proxy.client();
    deaf.stream.set_write_timeout(Some(Duration::from_secs(30))).unwrap();
    let requests = "GET big\r\n".repeat(10_000);
    assert!((0..2000).any(|_| deaf.stream.write_all(requests.as_bytes()).is_err()));

    assert_eq!(proxy.metric("redonce_proxy_refusals"), 1);
    assert_eq!(proxy.client().ask("INCR n; STRLEN big"), ":1; :100001");
    assert!(server.calls("get") < 500, "{} replies were fetched for it", server.calls("get"));
}

#[tokio::test]
async fn unread_replies_count_towards_the_limit_and_the_worst_client_is_dropped() {
    let server = Server::start();
    let limits = "[proxy]\nmax_request_bytes = 1_000_000\nmax_buffered_bytes = 60_000_000";
    let proxy = Sidecar::start(&server.url(), &format!("{PATIENT}{limits}"));
    server.run("SETRANGE huge 50000000 x");
    server.run("SETRANGE large 30000000 x");
    let [mut worst, mut slow] = [(); 2].map(|()| proxy.client());

    worst.send("GET huge").stream.peek(&mut [0]).unwrap();
    slow.send("GET large");

    let named = || proxy.log().contains("holds the most of `proxy.max_buffered_bytes`");
    eventually("one is dropped", named).await;
    assert_eq!(slow.frame().unwrap().len(), 30_000_014);
    assert_eq!(worst.read(), "closed");
}

#[test]
fn large_values_are_not_fetched_far_ahead_of_a_client_that_does_not_read() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    server.run("SETRANGE large 20000000 x");
    let mut deaf = proxy.client();
    deaf.ask("HELLO 2; PING");

    deaf.send(&["GET large"; 16].join("; ")).stream.peek(&mut [0]).unwrap();

    assert_eq!(proxy.client().ask("INCR n"), ":1");
    assert!(server.calls("get") <= 2, "{} values were fetched", server.calls("get"));
    assert!((0..16).all(|_| deaf.frame().unwrap().len() == 20_000_014));
}

#[test]
fn a_large_pipeline_that_is_written_before_any_reply_is_read_completes() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let (mut client, value) = (proxy.client(), "x".repeat(5000));
    client.stream.set_write_timeout(Some(Duration::from_secs(30))).unwrap();

    client.send(&vec![format!("ECHO {value}; INCR n"); 10_000].join("; "));

    for count in 1..=10_000 {
        assert_eq!((client.frame().unwrap().len(), client.read()), (5009, format!(":{count}")));
    }
}

#[test]
fn seeded_random_and_truncated_input_never_panics_it() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let words: Vec<_> = "GET SET INCR MULTI EXEC DISCARD WATCH UNWATCH SUBSCRIBE UNSUBSCRIBE PSUBSCRIBE HELLO AUTH SELECT CLIENT SETNAME \
        RESET REDONCE.ONCE EVAL EVALSHA SCRIPT LOAD EXISTS XREAD STREAMS PING k 0 1 2 3 -1 99999999999999999999 \" ' \\x"
        .split(' ')
        .chain([""])
        .collect();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..600 {
        let mut input = Vec::new();
        for _ in 0..rng.usize(1..12) {
            let request: Vec<_> =
                (0..rng.usize(..5)).map(|_| rng.choice(&words).unwrap().as_bytes()).collect();
            match rng.u8(..8) {
                0 => input.extend([request.join(&b' '), b"\r\n".into()].concat()),
                _ => redonce_core::resp::write_command(&mut input, &request),
            }
        }
        let mut client = proxy.client();
        match rng.u8(..4) {
            0 => input.truncate(rng.usize(..input.len())),
            1 => (0..3).for_each(|_| {
                let at = rng.usize(..input.len());
                input[at] = rng.u8(..);
            }),
            // Left whole, it is run to its end.
            _ => {
                client.write(&input).send("QUIT");
                while client.frame().is_some() {}
                continue;
            }
        }
        let _ = client.write(&input).stream.shutdown(Shutdown::Write);
        while client.frame().is_some() {}
    }
    assert_eq!(proxy.client().ask("PING"), "+PONG");
    assert!(!proxy.log().contains("panicked"), "{}", proxy.log());
}

#[tokio::test]
async fn large_values_after_many_small_ones_are_not_all_held_at_once() {
    let server = Server::start();
    let proxy = Sidecar::start(
        &server.url(),
        &format!("{PATIENT}[proxy]\nmax_buffered_bytes = 32000000\nmax_request_bytes = 100000"),
    );
    server.run("SETRANGE large 4000000 x");
    let mut client = proxy.client();
    client.ask(&["GET none"; 400].join("; "));

    // Together they are twice the limit, so the client would be dropped.
    client.send(&["GET large"; 16].join("; ")).stream.peek(&mut [0]).unwrap();

    assert!((0..16).all(|_| client.frame().unwrap().len() == 4_000_013));
    assert_eq!((client.ask("INCR n"), proxy.metric("redonce_proxy_refusals")), (":1".into(), 0));
}
