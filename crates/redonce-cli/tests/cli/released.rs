//! Settings files of release 0.1.0 (commit 6fb3204) still open. Of those in `tests/released`, its
//! `tune` and `check --write-toml` wrote two, and its proxy ran with the third. They never change.

use redonce_testkit::Server;

use crate::{
    check::check,
    sidecar::{Raw, Sidecar},
};

#[test]
fn the_files_that_the_program_wrote_still_give_their_timeouts() {
    for (text, command_timeout) in [
        (include_str!("../released/tuned.toml"), 100),
        (include_str!("../released/from-spring.toml"), 533),
    ] {
        let report = check("r.toml", text);
        assert_eq!(report["settings"]["command_timeout_ms"], command_timeout, "{report}");
    }
}

#[test]
fn the_proxy_still_runs_with_a_file_that_has_every_key() {
    let server = Server::builder().password("from-env").start();
    let proxy = Sidecar::start(&server.url(), include_str!("../released/proxy.toml"));
    let mut lent = Raw::to(proxy.listeners[0].parse().unwrap());

    assert_eq!(lent.ask("INCR n"), ":1");
    let refusal = lent.ask(&format!("ECHO {}", "x".repeat(5000)));
    assert!(refusal.contains("max_request_bytes"), "{refusal}");
}
