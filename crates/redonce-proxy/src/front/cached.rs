//! `[[proxy.cached]]`: plain commands through the cache, while their client may go on sending.

use std::pin::pin;

use bytes::Bytes;
use redonce_core::command::Command;

use super::connection::{ClientConnection, ConnectionEnd};
use crate::{
    backend::Backend,
    cache::{CacheCaller, CacheReads, gets},
    client::ClientState,
    protocol::{Answer, CachedReply, kinds::is_write},
};

/// The client, for as long as some of its plain commands take.
pub(super) struct CachedCall<'a> {
    pub(super) connection: &'a mut ClientConnection,
    pub(super) backend: &'a mut Backend,
    pub(super) state: &'a ClientState,
    pub(super) cache: &'a CacheCaller,
    /// The name of the leases that the commands which came with these have taken.
    pub(super) leased: &'a mut Option<Bytes>,
}

impl CachedCall<'_> {
    /// Answers the first of `commands`, or more. The client has also sent those `behind` them.
    pub(super) async fn run(
        mut self,
        commands: &[Command<'_>],
        behind: &[Command<'_>],
    ) -> Result<Vec<CachedReply>, ConnectionEnd> {
        let served = &gets::served(self.cache, commands);
        let kind = |wanted| commands.iter().zip(served).filter(move |(_, is)| **is == wanted);
        let others: Vec<_> = kind(false).map(|(command, _)| command.clone()).collect();
        let mut others = self.call(&others).await?.into_iter();

        let cache = self.cache;
        let keys: Vec<_> = kind(true).flat_map(|(command, _)| command.keys()).collect();
        let mut reads = self.connection.during(pin!(CacheReads::begin(cache, keys))).await?;
        // Such a write may be the very one that a held read, here or elsewhere, waits for.
        let stores =
            |it: &Command<'_>| is_write(it) && it.args().iter().any(|word| cache.covers(word));
        if reads.is_open() && !behind.iter().any(stores) {
            let alone = commands.len() == 1 && behind.is_empty() && !self.connection.has_input();
            self.connection.unless(pin!(reads.hold(alone, self.leased.clone())), stores).await?;
            *self.leased = self.leased.take().or_else(|| reads.lease_name());
        }
        let reads = reads.hand_over();

        let mut answers = Vec::with_capacity(commands.len());
        for (command, &is_served) in commands.iter().zip(served) {
            let answer = if !is_served {
                // Of reads with large replies only the first are answered.
                others.next().map(CachedReply::Whole)
            } else if let Some(reply) = gets::reply(command, &reads, self.state.login().resp3) {
                Some(reply)
            } else {
                self.call(std::slice::from_ref(command)).await?.pop().map(CachedReply::Whole)
            };
            let Some(answer) = answer else { break };
            answers.push(answer);
        }
        Ok(answers)
    }

    async fn call(&mut self, commands: &[Command<'_>]) -> Result<Vec<Answer>, ConnectionEnd> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        self.connection.during(pin!(self.backend.call(commands))).await
    }
}
