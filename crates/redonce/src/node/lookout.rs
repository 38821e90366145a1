//! A node's connection with `CLIENT TRACKING`, on which the server says when a key that was read
//! there has changed. It speaks RESP3 whatever its pool does, since pushes need that.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use redonce_core::{ledger::Refusal, resp, session::Event};

use super::{Means, Site};
use crate::{
    env::Env,
    error::{Cause, Reason},
    link::Host,
    net::Conn,
};

pub(super) struct Lookout(pub(super) Arc<Site>);

impl Host for Lookout {
    fn env(&self) -> &Env {
        &self.0.env
    }

    fn connect(self: Arc<Self>) -> BoxFuture<'static, Result<Conn, Reason>> {
        Box::pin(async move {
            let site = &self.0;
            let mut conn = site.dial().await?;
            resp::write_command(&mut conn.out.bytes, &[b"HELLO", b"3"]);
            resp::write_command(&mut conn.out.bytes, &[b"CLIENT", b"TRACKING", b"ON"]);
            for command in ["hello", "client|tracking"] {
                let reply = tokio::time::timeout(site.env.settings.connect_timeout, conn.reply());
                let reply = reply.await.map_err(|_| Cause::ConnectTimeout)?;
                let reply = reply.map_err(|error| Reason::new(Cause::ConnectionLost, error))?;
                let Some(refusal) = Refusal::of(&reply, command) else { continue };
                if refusal.is_transient() {
                    return Err(Reason::new(Cause::Unavailable, refusal.error));
                }
                site.suspend(Means::Tracking, &refusal);
                return Err(Reason::refused(refusal.error));
            }
            Ok(conn)
        })
    }

    fn new_key(&self, slot: Option<u16>) -> Result<Vec<u8>, Refusal> {
        self.0.new_key(slot)
    }

    fn report(&self, event: Event<Reason>) {
        let waiters = &self.0.env.waiters;
        match event {
            Event::Push(push) => {
                match resp::elements(&push).and_then(|mut it| resp::elements(&it.nth(1)?)) {
                    Some(keys) => {
                        keys.for_each(|key| waiters.changed(resp::blob(&key).unwrap_or_default()))
                    }
                    // A flush names no keys.
                    None => waiters.forget_all(),
                }
            }
            Event::Ended { .. } => waiters.forget_all(),
            Event::Lost(_) | Event::Unreachable { .. } => self.0.place.suspect(),
            _ => {}
        }
    }
}
