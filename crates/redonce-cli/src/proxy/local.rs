//! The commands that the proxy answers itself, because they are about the connection.

use bytes::Bytes;
use redonce::{Client, internal};
use redonce_core::{
    command::{Class, Command, Flags},
    resp,
};

use super::session::Session;

const ONCE: &[u8] = b"redonce.once";
const NO_CLUSTER: &str = "ERR This instance has cluster support disabled";

/// Whether `command` must not simply be passed on.
#[inline]
pub(super) fn handles(client: &Client, command: &Command<'_>) -> bool {
    let spec = command.spec();
    match spec.class {
        Class::State => true,
        _ if is_once(command) => true,
        Class::Read
            if spec.has(Flags::NO_LUA)
                && matches!(spec.name, "unwatch" | "client|getname" | "client|id") =>
        {
            true
        }
        _ if internal::is_cluster(client) => {
            spec.name == "info"
                || spec.name.starts_with("cluster")
                || internal::objection(client, command).is_some()
        }
        _ => false,
    }
}

#[inline]
pub(super) fn is_once(command: &Command<'_>) -> bool {
    command.spec().has(Flags::UNLISTED) && command.args()[0].eq_ignore_ascii_case(ONCE)
}

impl Session {
    /// Deals with one command. Returns false if it is to be passed on after all.
    pub(super) async fn handle(&mut self, command: &Command<'_>, request: &Bytes) -> bool {
        let (name, args) = (command.spec().name, command.args());
        if command.spec().class == Class::State && !command.arity_holds() {
            self.spoil_multi();
            self.wrong_arity(name);
            return true;
        }
        let in_mode = self.multi.is_some() || (self.subscriptions.is_some() && !self.login.resp3);
        match name {
            "quit" => {
                self.ok();
                self.quit = true;
            }
            "reset" => self.reset(),
            "auth" if !in_mode => self.auth(&args[1..]).await,
            "hello" if !in_mode => self.hello(&args[1..]).await,
            _ => match self.client().await {
                Err(error) => self.reply(error),
                Ok(client) if self.multi.is_some() => {
                    self.in_multi(&client, command, request).await
                }
                Ok(client) if name.ends_with("subscribe") => {
                    self.subscription(&client, command).await
                }
                Ok(_) if in_mode => self.while_subscribed(command),
                Ok(client) if handles(&client, command) => self.answer(&client, command).await,
                Ok(_) => return false,
            },
        }
        true
    }

    async fn answer(&mut self, client: &Client, command: &Command<'_>) {
        match (command.spec().name, &command.args()[1..]) {
            ("select", [db]) => self.select(db).await,
            ("multi" | "exec" | "discard" | "watch" | "unwatch", _) => {
                self.outside_multi(client, command).await
            }
            ("client|setname", [_, name]) => match self.set_name(name) {
                Ok(()) => self.ok(),
                Err(error) => self.reply(error),
            },
            ("client|getname", _) => self.bulk(self.name.clone().as_deref()),
            ("client|id", _) => self.reply(format!(":{}\r\n", self.id)),
            // What a library says of itself can't be put on a connection that others share.
            ("client|setinfo" | "client|capa", _) => self.ok(),
            ("info", _) => {
                let info = internal::command(client, command).await;
                self.reply(as_standalone(info));
            }
            ("readonly" | "readwrite" | "asking", _) => self.error(NO_CLUSTER),
            (name, _) if name.starts_with("cluster") => self.error(NO_CLUSTER),
            (_, args) if is_once(command) => self.once(client, args).await,
            _ => self.refuse(client, command),
        }
    }

    pub(super) fn refuse(&mut self, client: &Client, command: &Command<'_>) {
        match internal::objection(client, command).filter(|_| command.spec().class != Class::State)
        {
            Some(objection) => self.reply(objection),
            None => {
                let name = if is_once(command) {
                    "redonce.once".into()
                } else {
                    command.spec().name.replace('|', " ")
                };
                let place = if self.multi.is_some() {
                    "inside MULTI through the proxy"
                } else {
                    "through the proxy, whose connections are shared"
                };
                self.error(&format!("NOTEXECUTED refused: '{name}' is not available {place}"));
            }
        }
    }

    /// `REDONCE.ONCE id command…`
    async fn once(&mut self, client: &Client, args: &[&[u8]]) {
        let [id, inner @ ..] = args else { return self.wrong_arity("redonce.once") };
        let command = Command::new(inner.iter().copied());
        match str::from_utf8(id) {
            _ if inner.is_empty() => self.wrong_arity("redonce.once"),
            _ if handles(client, &command) => self.refuse(client, &command),
            Ok(id) => {
                let reply = internal::command(&client.idempotent(id), &command).await;
                self.reply(reply);
            }
            Err(_) => self.error("NOTEXECUTED refused: the id must be UTF-8 text"),
        }
    }

    pub(super) fn wrong_arity(&mut self, name: &str) {
        self.error(&format!("ERR wrong number of arguments for '{name}' command"));
    }
}

/// `INFO` as one plain server would give it, so that no client starts looking for other nodes.
fn as_standalone(info: Bytes) -> Bytes {
    let Some(header) = resp::header(&info).filter(|header| b"$=".contains(&header.kind)) else {
        return info;
    };
    let text = String::from_utf8_lossy(&header.rest[..header.rest.len().saturating_sub(2)]);
    let text = text
        .replace("_mode:cluster", "_mode:standalone")
        .replace("cluster_enabled:1", "cluster_enabled:0");
    format!("{}{}\r\n{text}\r\n", char::from(header.kind), text.len()).into()
}
