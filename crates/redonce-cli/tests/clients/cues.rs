//! Programs that say where they want a fault. Each cue is a line, which an empty line answers.
//!
//! | Cue | What the test does |
//! |---|---|
//! | `lose TEXT` | Cuts the reply to the next request that has `TEXT` |
//! | `lost` | Waits until that has happened, and the proxy has recovered a write's reply |
//! | `waiting` | Waits until a blocking pop waits in the proxy |
//! | `cut KEY COUNT` | Lets writes to `KEY` through unanswered, and cuts when it has reached `COUNT` |
//! | `report FACT` | Keeps `FACT` |

use std::{
    cell::Cell,
    io::{BufRead, BufReader, Write},
    net::SocketAddr,
    process::{Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use redonce_testkit::{Fault, Relay, Server, eventually};

use crate::{program::Program, sidecar::Sidecar};

/// A program that is silent for this long waits for something that will not come.
const PATIENCE: Duration = Duration::from_secs(90);

/// A server, a relay that makes the faults, and perhaps the proxy on one side of it.
pub(crate) struct Stage {
    proxy: Option<Sidecar>,
    pub(crate) relay: Relay,
    pub(crate) server: Server,
    /// Where the program connects.
    port: u16,
    cued: Cell<usize>,
}

impl Stage {
    /// Faults between the proxy and the server.
    pub(crate) fn behind_the_proxy() -> Self {
        let server = Server::start();
        let relay = Relay::start(&server).unwrap();
        let proxy = Sidecar::start(&relay.url(), "");
        Self::new(proxy.addr(), Some(proxy), relay, server)
    }

    /// Faults between the program and the proxy.
    pub(crate) fn before_the_proxy() -> Self {
        let server = Server::start();
        let proxy = Sidecar::start(&server.url(), "");
        let relay = Relay::start(proxy.addr()).unwrap();
        Self::new(relay.addr(), Some(proxy), relay, server)
    }

    pub(crate) fn without_the_proxy() -> Self {
        let server = Server::start();
        let relay = Relay::start(&server).unwrap();
        Self::new(relay.addr(), None, relay, server)
    }

    fn new(front: SocketAddr, proxy: Option<Sidecar>, relay: Relay, server: Server) -> Self {
        Self { proxy, relay, server, port: front.port(), cued: Cell::new(0) }
    }

    /// How many replies were lost on cue.
    pub(crate) fn cued(&self) -> usize {
        self.cued.get()
    }

    pub(crate) fn port(&self) -> String {
        self.port.to_string()
    }

    pub(crate) fn proxy_log(&self) -> String {
        self.proxy.as_ref().map(Sidecar::log).unwrap_or_default()
    }

    fn metric(&self, name: &str) -> Option<u64> {
        self.proxy.as_ref().map(|proxy| proxy.metric(name))
    }

    /// Runs `program` to its successful end, and returns what it reported.
    pub(crate) async fn play(&self, mut program: Command) -> Vec<String> {
        program.arg(self.port()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut program = Program::start(&mut program);
        let mut answers = program.0.stdin.take().unwrap();
        let mut lines = BufReader::new(program.0.stdout.take().unwrap()).lines();
        let (heard, cues) = mpsc::channel();
        std::thread::spawn(move || lines.try_for_each(|line| heard.send(line.unwrap())));

        let recovered = || self.metric("redonce_replies_recovered");
        let (mut reports, mut last) = (Vec::new(), String::new());
        let mut before = (self.relay.faults(), recovered());
        loop {
            let cue = match cues.recv_timeout(PATIENCE) {
                Ok(cue) => cue,
                Err(RecvTimeoutError::Disconnected) => break,
                Err(_) => panic!("it hangs after `{last}`; the proxy said: {}", self.proxy_log()),
            };
            let mut answer = || writeln!(answers).unwrap();
            match *cue.split(' ').collect::<Vec<_>>() {
                ["lose", text] => {
                    before = (self.relay.faults(), recovered());
                    self.relay.inject(Fault::CutReply, text);
                    answer();
                }
                ["lost"] => {
                    eventually(&format!("`{last}` fires"), || self.relay.faults() > before.0).await;
                    eventually(&format!("the reply of `{last}` is recovered"), || {
                        self.proxy.is_none() || recovered() > before.1
                    })
                    .await;
                    self.cued.set(self.cued() + 1);
                    answer();
                }
                ["waiting"] => {
                    eventually("a worker waits", || self.metric("redonce_waiters") == Some(1))
                        .await;
                    answer();
                }
                ["cut", key, count] => self.cut(key, count.parse().unwrap(), answer).await,
                ["report", ref fact @ ..] => {
                    reports.push(fact.join(" "));
                    answer();
                }
                _ => panic!("no such cue: {cue}"),
            }
            last = cue;
        }

        let passed = program.0.wait().unwrap().success();
        assert!(passed, "it failed after `{last}`; the proxy said: {}", self.proxy_log());
        assert!(self.relay.faults() > 0, "it asked for no fault");
        assert_eq!(self.metric("redonce_writes_unprotected").unwrap_or(0), 0);
        reports
    }

    async fn cut(&self, key: &str, count: i64, start: impl FnOnce()) {
        let faults = self.relay.faults();
        // Unlike silence, a delay lets the writes through that follow the first reply.
        self.relay.inject(Fault::DelayReply(PATIENCE), key);
        start();
        eventually(&format!("{count} writes to {key} have run, and a reply is held"), || {
            self.server.get(key) >= count && self.relay.faults() > faults
        })
        .await;
        self.relay.reset_open().await;
    }
}
