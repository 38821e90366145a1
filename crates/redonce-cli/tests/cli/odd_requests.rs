//! Requests that no client library writes.

use std::io::Write;

use redonce_testkit::Server;

use crate::sidecar::{Raw, Sidecar};

#[test]
fn an_empty_request_with_an_odd_zero_gets_the_servers_own_error() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), "");
    for zero in ["00", "-0", "+0"] {
        let [direct, proxied] = [server.addr(), proxy.addr()].map(|addr| {
            let mut client = Raw::to(addr);
            client.stream.write_all(format!("*{zero}\r\n").as_bytes()).unwrap();
            [client.read(), client.read()]
        });
        assert_eq!(proxied, direct, "{zero}");
    }
}
