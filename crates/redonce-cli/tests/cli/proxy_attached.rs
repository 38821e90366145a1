//! A proxy that belongs to the program which started it.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
};

use redonce_testkit::{Server, free_port};

use crate::{command, proxy::PATIENT, sidecar::Raw};

fn attach(settings: &str) -> Child {
    let mut proxy = command("proxy --attached");
    proxy.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = proxy.spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(settings.as_bytes()).unwrap();
    child
}

#[test]
fn it_serves_only_who_knows_its_password_and_ends_with_its_input_alone() {
    let (server, port) = (Server::builder().password("upstream").start(), free_port().unwrap());
    let mut child = attach(&format!(
        "url = 'redis://:upstream@{}/3'\n{PATIENT}[[proxy.listeners]]\nlisten = '{port}'\n\
        lend_credentials = true\npassword = 'sesame'\n\0",
        server.addr()
    ));
    let said = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(said, "ready");
    let client = || Raw::to(([127, 0, 0, 1], port).into());

    for stranger in ["", "AUTH upstream; ", "AUTH ann sesame; ", "AUTH sesame; RESET; "] {
        let replies =
            client().ask(&format!("{stranger}SELECT 1; HELLO 3; REDONCE.METRICS; INCR n"));
        assert_eq!(replies.matches("-NOAUTH").count(), 4, "{stranger}{replies}");
    }
    let kill = format!("kill -TERM {0}; kill -INT {0}; kill -HUP {0}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert_eq!(client().ask("AUTH sesame; SELECT 3; INCR n"), "+OK; +OK; :1");
    assert!(client().ask("HELLO 3 AUTH default sesame; INCR n").ends_with(":2"));
    assert!(client().ask("AUTH sesame; REDONCE.METRICS").contains("redonce_proxy_clients"));

    let output = child.wait_with_output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && log.contains("stopped"), "{log}");
    assert!(!log.contains("sesame") && !log.contains("upstream"), "{log}");
}

#[test]
fn settings_that_cannot_hold_are_refused_without_showing_a_secret() {
    let listener = "[[proxy.listeners]]\nlisten = '0'\n";
    for (settings, cause) in [
        ("url = 'redis://:4711@host'".into(), "a zero byte"),
        (format!("{listener}password = '4711'\0"), "needs `lend_credentials"),
        (format!("{listener}password = 4711\0"), "in quotes"),
        (format!("password = x4711\n{listener}\0"), "not valid TOML"),
        (format!("url = 'rediss://host'\ntls.ca = '4711'\n{listener}\0"), "tls.ca"),
    ] {
        let output = attach(&settings).wait_with_output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(log.contains(cause) && !log.contains("4711"), "{log}");
        assert_eq!(output.status.code(), Some(2));
    }
}
