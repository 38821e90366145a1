//! What redonce asks of a server for its own purposes, with a call's deadline and retries.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use redonce_core::{
    command::Command,
    judge,
    plan::Way,
    unanswered::{Fate, Price},
};

use super::{
    Answer, Call,
    attempt::Request,
    run::{Destination, Target, Work},
};
use crate::{
    clock,
    error::{CallError, Cause, Unanswered},
    node::Borrowed,
    route::Router,
};

/// Work that is done by the first attempt to succeed.
struct Errand<T, F> {
    slot: Option<u16>,
    attempt: F,
    result: Option<T>,
}

type Attempted<'f, T> = BoxFuture<'f, Result<T, Unanswered>>;

impl<T: Send + Sync, F> Work for Errand<T, F>
where
    F: for<'f> Fn(&'f mut Call<'_>, &'f Target<'_>) -> Attempted<'f, T> + Send + Sync,
{
    fn destination(&self, _: &Router) -> Option<Destination<'_>> {
        self.result.is_none().then_some(Destination::Slot(self.slot))
    }

    async fn attempt(
        &mut self,
        call: &mut Call<'_>,
        target: &Target<'_>,
    ) -> Result<(), Unanswered> {
        self.result = Some((self.attempt)(call, target).await?);
        Ok(())
    }
}

impl Call<'_> {
    async fn errand<T: Send + Sync>(
        &mut self,
        slot: Option<u16>,
        attempt: impl for<'f> Fn(&'f mut Call<'_>, &'f Target<'_>) -> Attempted<'f, T> + Send + Sync,
    ) -> Result<T, Box<CallError>> {
        let (mut errand, before) = (Errand { slot, attempt, result: None }, self.attempts);
        self.run(&mut errand).await?;
        self.attempts = before;
        errand.result.ok_or_else(|| self.fail(Cause::Closed))
    }

    /// Returns once a server has answered, whatever it said. It is not counted as a call.
    pub(crate) async fn greet(&mut self) -> Result<(), Box<CallError>> {
        self.inquire(None, &[b"PING"]).await?;
        // A cluster with one node down still serves the rest, so these may fail.
        for node in self.pool.router.primaries().into_iter().skip(1) {
            let target = Target { node: std::borrow::Cow::Owned(node), asking: false };
            let _ = self.ask(&target, &[b"PING"], false).await;
        }
        Ok(())
    }

    /// Makes a new connection and drops it, which shows that the credentials hold now.
    pub(crate) async fn verify(mut self) -> Result<(), Box<CallError>> {
        self.errand(None, |call, target| {
            let deadline = call.deadline;
            Box::pin(async move {
                let dialled = clock::until(deadline, target.node.site.dial()).await;
                let dialled = dialled.ok_or(Fate::NotRun(Cause::Deadline.into(), Price::Never))?;
                dialled.map(drop).map_err(|reason| Fate::NotRun(reason, Price::Backoff).into())
            })
        })
        .await?;
        self.pool.router.detect();
        Ok(())
    }

    /// Borrows a dedicated connection to the node that has `key`.
    pub(crate) async fn borrow(mut self, key: Option<&[u8]>) -> Result<Borrowed, Box<CallError>> {
        let Some(_running) = self.pool.start_call() else { return Err(self.closed()) };
        // Outside a cluster the slot is ignored, and the first dial may show that this is one.
        let slot = key.map(crate::slot::slot);
        let borrowed =
            self.errand(slot, |call, target| Box::pin(target.node.borrow(call.deadline)));
        borrowed.await.inspect_err(|error| self.pool.env.observer.failed(error))
    }

    /// Asks the primary for `slot` something that is harmless to repeat.
    pub(crate) fn inquire<'f>(
        &'f mut self,
        slot: Option<u16>,
        words: &[&[u8]],
    ) -> BoxFuture<'f, Answer> {
        self.read(slot, words, false)
    }

    /// The same, and has the server say when the keys change.
    pub(super) fn track<'f>(
        &'f mut self,
        slot: Option<u16>,
        words: &[&[u8]],
    ) -> BoxFuture<'f, Answer> {
        self.read(slot, words, true)
    }

    fn read<'f>(
        &'f mut self,
        slot: Option<u16>,
        words: &[&[u8]],
        tracked: bool,
    ) -> BoxFuture<'f, Answer> {
        let words: Arc<[Vec<u8>]> = words.iter().map(|word| word.to_vec()).collect();
        Box::pin(self.errand(slot, move |call, target| {
            let words = words.clone();
            Box::pin(async move {
                let words: Vec<_> = words.iter().map(Vec::as_slice).collect();
                call.ask(target, &words, tracked).await
            })
        }))
    }

    /// Fails as a bare read of `keys` does, if they are not at `target` or can't be had now.
    pub(super) async fn locate(
        &mut self,
        target: &Target<'_>,
        keys: &[&[u8]],
    ) -> Result<(), Unanswered> {
        if keys.is_empty() {
            return Ok(());
        }
        self.ask(target, &[&[&b"EXISTS"[..]], keys].concat(), false).await.map(drop)
    }

    async fn ask(
        &mut self,
        target: &Target<'_>,
        words: &[&[u8]],
        tracked: bool,
    ) -> Result<Bytes, Unanswered> {
        let command = [Command::new(words.iter().copied())];
        let request = Request { tracked, ..Request::new(&command, &Way::Read, target) };
        let reply = self.send(&target.node, &request).await?;
        match judge::passing_error(&reply, target.node.site.routed) {
            Some(error) => Err(Fate::Deferred(error).into()),
            None => Ok(reply),
        }
    }
}
