//! Other clients of the proxy, whose plain requests travel with the conversation's and must not fail.

use std::{path::Path, time::Duration};

use crate::{
    client::Client,
    conversation::Command,
    reply::Reply,
    strain::{OUTPUT_LIMIT, Strain},
};

/// Their keys look like redonce's own, so that the conversation's `KEYS` and data leave them out.
const LARGE: &str = "redonce:cache:large";

pub(crate) struct Bystanders {
    clients: Vec<Client>,
    /// Each with the error that the strain gives it on a direct connection too.
    requests: Vec<(Command, Option<&'static str>)>,
}

impl Bystanders {
    pub(crate) fn connect(socket: &Path, locked: bool, strain: Strain, patience: Duration) -> Self {
        // One reply is well within the limit, and all of them together are over it.
        let (count, size) = match strain {
            Strain::OutputLimit => (8, OUTPUT_LIMIT / 4),
            _ => (1, 2000),
        };
        let refusal = match strain {
            Strain::MaxMemory => Some("-OOM"),
            Strain::Replica => Some("-READONLY"),
            _ => None,
        };
        let set = |key: &str, size| Command::parse(&format!("set {key} {}", "v".repeat(size)));
        let mut clients: Vec<_> = (0..count).map(|_| Client::connect(socket, patience)).collect();
        for client in &mut clients {
            client.ask(&Command::parse(if locked { "auth secret" } else { "ping" }));
        }
        clients[0].ask(&set(LARGE, size));
        // A login's shared connection opens with its first small command.
        clients[0].ask(&Command::parse(&format!("exists {LARGE}")));
        let requests = vec![
            (Command::parse(&format!("get {LARGE}")), None),
            (Command::parse("incr redonce:cache:count"), refusal),
            (set("redonce:cache:value", 2000), refusal),
        ];
        Self { clients, requests }
    }

    pub(crate) fn send(&mut self) {
        let mut bytes = Vec::new();
        for (command, _) in &self.requests {
            command.write(&mut bytes, false);
        }
        for client in &mut self.clients {
            client.write(&bytes);
        }
    }

    /// Reads the replies, and gives the first failure among them.
    pub(crate) fn receive(&mut self, is_strained: bool) -> Option<(Command, Reply)> {
        let mut failure = None;
        for client in &mut self.clients {
            for (command, refusal) in &self.requests {
                let reply = client.reply(command);
                let is_right = match refusal.filter(|_| is_strained) {
                    Some(refusal) => reply.starts_with(refusal),
                    None => matches!(reply, Reply::Frames(_)) && !reply.starts_with("-"),
                };
                if !is_right {
                    failure.get_or_insert((command.clone(), reply));
                }
            }
        }
        failure
    }
}
