//! `MULTI` is gathered here and runs as one exactly-once call. `WATCH` takes a dedicated connection.

use bytes::Bytes;
use redonce::{
    Client,
    internal::{self, Own},
};
use redonce_core::{
    command::{Class, Command},
    resp,
};

use super::{local, session::Session};

#[derive(Default)]
pub(super) struct Multi {
    requests: Vec<Bytes>,
    bytes: usize,
    /// Whether a command was refused, so that `EXEC` must be.
    spoiled: bool,
}

impl Multi {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}

fn bare(name: &'static str) -> Command<'static> {
    Command::new([name.as_bytes()])
}

impl Session {
    pub(super) async fn outside_multi(&mut self, client: &Client, command: &Command<'_>) {
        match command.spec().name {
            "multi" => {
                self.multi = Some(Multi::default());
                self.ok();
            }
            "watch" => {
                let reply = self.watch(client, command).await.unwrap_or_else(|error| error);
                self.reply(reply);
            }
            "unwatch" => {
                self.unwatch().await;
                self.ok();
            }
            name => self.error(&format!("ERR {} without MULTI", name.to_uppercase())),
        }
    }

    /// Once a `WATCH` has held, its connection is kept even if it breaks, so that `EXEC` fails.
    async fn watch(&mut self, client: &Client, command: &Command<'_>) -> Result<Bytes, Bytes> {
        if let Some(objection) = internal::objection(
            client,
            &Command::new([&b"sinter"[..]].into_iter().chain(command.keys())),
        ) {
            return Err(objection);
        }
        if let Some(own) = &mut self.watch {
            return Ok(as_one_server(own.run(std::slice::from_ref(command)).await));
        }
        // A redirect corrects the slot map, so one more try goes to the right node.
        let mut reply = Bytes::new();
        for _ in 0..2 {
            let mut own = Own::open(client, command.keys().next()).await?;
            reply = own.run(std::slice::from_ref(command)).await;
            if !reply.starts_with(b"-MOVED ") {
                self.watch = reply.starts_with(b"+").then(|| own.into());
                break;
            }
        }
        Ok(as_one_server(reply))
    }

    /// Tells the server, so that the connection can be lent again.
    async fn unwatch(&mut self) {
        if let Some(mut own) = self.watch.take() {
            own.run(&[bare("UNWATCH")]).await;
        }
    }

    pub(super) fn spoil_multi(&mut self) {
        self.multi.iter_mut().for_each(|multi| multi.spoiled = true);
    }

    pub(super) async fn in_multi(
        &mut self,
        client: &Client,
        command: &Command<'_>,
        request: &Bytes,
    ) {
        match command.spec().name {
            "exec" => return self.exec(client).await,
            "discard" => {
                self.multi = None;
                self.unwatch().await;
                return self.ok();
            }
            "multi" => return self.error("ERR MULTI calls can not be nested"),
            "watch" => return self.error("ERR WATCH inside MULTI is not allowed"),
            _ => {}
        }
        if !command.arity_holds() {
            // It can't run, so the server may as well word the error.
            let error = internal::command(client, command).await;
            self.reply(error);
        } else if command.spec().class == Class::State
            || local::is_once(command)
            || internal::objection(client, command).is_some()
        {
            self.refuse(client, command);
        } else if let Some(multi) = &mut self.multi {
            // Copied, or it would keep a whole read buffer alive.
            multi.requests.push(Bytes::copy_from_slice(request));
            multi.bytes += request.len() + size_of::<Bytes>();
            return self.reply(b"+QUEUED\r\n");
        }
        self.spoil_multi();
    }

    async fn exec(&mut self, client: &Client) {
        let Multi { requests, spoiled, .. } = self.multi.take().unwrap_or_default();
        if spoiled {
            self.unwatch().await;
            return self.error("EXECABORT Transaction discarded because of previous errors.");
        }
        let commands = requests.iter().map(|request| Command::new(resp::words(request)));
        let reply = match self.watch.take() {
            None => internal::transaction(client, &commands.collect::<Vec<_>>()).await,
            Some(mut own) => {
                let all: Vec<_> =
                    [bare("MULTI")].into_iter().chain(commands).chain([bare("EXEC")]).collect();
                as_one_server(own.run(&all).await)
            }
        };
        self.reply(reply);
    }
}

/// The application knows of no other nodes, so a redirect is only a command that did not run.
fn as_one_server(reply: Bytes) -> Bytes {
    match reply.starts_with(b"-MOVED ") || reply.starts_with(b"-ASK ") {
        true => internal::error(
            "NOTEXECUTED server unavailable: the watched keys are on another node, or are moving",
        ),
        false => reply,
    }
}
