//! The handler's part in `[[proxy.cached]]`: plain commands through the cache, and the lease
//! commands. It stands apart so that the path of every other command can be read without it.

use std::{collections::HashSet, pin::pin, time::Duration};

use bytes::Bytes;
use redonce_core::command::Command;

use super::Handler;
use crate::{
    backend::Backend,
    cache::{CacheCaller, CacheReads, commands as lease_commands, gets},
    front::connection::ConnectionEnd,
    protocol::{Answer, CachedReply, Denial, Notice, frame, kinds::is_write, may_have_written},
};

impl Handler {
    /// The replies to the first of the plain `commands`, or to more. The client has also sent those
    /// `behind` them. `leased` is the name of the leases that those before them have taken.
    pub(super) async fn call_cached(
        &mut self,
        cache: &CacheCaller,
        commands: &[Command<'_>],
        behind: &[Command<'_>],
        leased: &mut Option<Bytes>,
    ) -> Result<Vec<CachedReply>, ConnectionEnd> {
        let served = &gets::served(cache, commands);
        let kind = |wanted| commands.iter().zip(served).filter(move |(_, is)| **is == wanted);
        let others: Vec<_> = kind(false).map(|(command, _)| command.clone()).collect();
        let mut others = self.call_past_cache(&others).await?.into_iter();
        // Those have waited for the verdict on the login, which may be a no.
        if others.len() > 0 {
            self.check_verdict().await?;
        }

        let keys: Vec<_> = kind(true).flat_map(|(command, _)| command.keys()).collect();
        let mut reads = self.connection.during(pin!(CacheReads::begin(cache, keys))).await?;
        // Such a write may be the very one that a held read, here or elsewhere, waits for.
        let stores =
            |it: &Command<'_>| is_write(it) && it.args().iter().any(|word| cache.covers(word));
        if reads.is_open() && !behind.iter().any(stores) {
            let alone = commands.len() == 1 && behind.is_empty() && !self.connection.has_input();
            let hold = hold(&mut self.backend, &mut reads, alone, leased.clone());
            let ending = self.connection.unless(pin!(hold), stores).await?;
            if let Some(Err(denial)) = ending {
                self.notify(Notice::Ended(frame::denial(denial)))?;
            }
            *leased = leased.take().or_else(|| reads.lease_name());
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
                self.call_past_cache(std::slice::from_ref(command))
                    .await?
                    .pop()
                    .map(CachedReply::Whole)
            };
            let Some(answer) = answer else { break };
            answers.push(answer);
        }
        Ok(answers)
    }

    async fn call_past_cache(
        &mut self,
        commands: &[Command<'_>],
    ) -> Result<Vec<Answer>, ConnectionEnd> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        self.connection.during(pin!(self.backend.call(commands))).await
    }

    /// Answers the lease command that `commands` start with and any that can go with it, and says how
    /// many.
    pub(super) async fn lease(&mut self, commands: &[Command<'_>]) -> Result<usize, ConnectionEnd> {
        let commands =
            if self.state.is_muted() { &commands[..1] } else { self.width.admit(commands) };
        let hits = match self.backend.requester() {
            Some(it) => lease_commands::near_hits(it, commands, self.connection.backlog_limit()),
            None => Vec::new(),
        };
        if !hits.is_empty() {
            return self.deliver(commands, hits).await;
        }
        let work =
            lease_commands::answer(self.backend.requester(), commands, self.state.login().resp3);
        let replies = self.connection.during(Box::pin(work).as_mut()).await?;
        Box::pin(self.deliver_cached(commands, replies)).await
    }

    /// Passes on replies that are still to be built. Large ones are built as the client reads.
    pub(super) async fn deliver_cached(
        &mut self,
        commands: &[Command<'_>],
        replies: Vec<CachedReply>,
    ) -> Result<usize, ConnectionEnd> {
        let (backlog, count) = (self.connection.backlog_limit(), replies.len());
        if replies.iter().map(CachedReply::size).sum::<usize>() <= backlog {
            let answers: Vec<_> = replies.into_iter().map(CachedReply::build).collect();
            return self.deliver(commands, answers).await;
        }
        let mut seen = HashSet::new();
        for (command, reply) in commands.iter().zip(&replies) {
            if let CachedReply::Whole(answer) = reply {
                self.connection.burst.wrote |= may_have_written(command, answer);
            }
            let distinct = reply.parts().iter().filter(|part| seen.insert(part.as_ptr().addr()));
            self.connection.held_elsewhere += distinct.map(Bytes::len).sum::<usize>();
        }
        for (at, reply) in replies.into_iter().enumerate() {
            if at + 1 == count {
                self.connection.held_elsewhere = self.state.bytes();
            }
            // The next command may be a write that has run, so no error would be true of it.
            if self.connection.unsent() > backlog {
                self.connection.flush_to(backlog).await.map_err(|_| ConnectionEnd::Drop)?;
            }
            let answer = match reply {
                CachedReply::Array(_) if !self.connection.make_room(reply.size())? => {
                    let limit = self.connection.member.roster.max_buffered_bytes();
                    Err(frame::refusal(format_args!(
                        "a reply of {} bytes does not fit in `proxy.max_buffered_bytes`, {limit}",
                        reply.size()
                    )))
                }
                reply => reply.build(),
            };
            self.deliver(&commands[at..=at], [answer]).await?;
        }
        Ok(count)
    }
}

/// [Holds](CacheReads::hold) the `reads`. It fails if the server refuses the client's login meanwhile.
///
/// An unjudged client has read as if Redis were down, though that may only be slow to connect to. So
/// it loads no sooner than it would with a silent server, and it asks Redis as soon as it may.
async fn hold(
    backend: &mut Backend,
    reads: &mut CacheReads<'_>,
    alone: bool,
    earlier: Option<Bytes>,
) -> Result<(), Denial> {
    if backend.is_unjudged() {
        let patience = if backend.has_verdict_failed() { Duration::ZERO } else { reads.patience() };
        let without_redis = async {
            tokio::time::sleep(patience).await;
            reads.hold(alone, earlier.clone()).await;
        };
        tokio::select! {
            biased;
            verdict = Box::pin(backend.until_judged()) => verdict?,
            () = Box::pin(without_redis) => return Ok(()),
        }
        reads.lift_bar().await;
    }
    reads.hold(alone, earlier).await;
    Ok(())
}
