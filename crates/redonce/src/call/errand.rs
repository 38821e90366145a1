//! What redonce asks of a server for its own purposes, with a call's deadline and retries.

use bytes::Bytes;
use redonce_core::{command::Command, resp};

use super::{
    Call,
    attempt::{Extras, Request, Way},
    recover::passing_error,
};
use crate::{
    Cause, clock,
    dedicated::Borrowed,
    error::Failure,
    link::{Miss, Price},
};

impl Call<'_> {
    /// Returns once a server has answered, whatever it said. It is not counted as a call.
    pub(crate) async fn greet(mut self) -> Result<(), Box<Failure>> {
        let ping = [Command::new([&b"PING"[..]])];
        self.inquire(None, &ping, None).await?;
        // A cluster with one node down still serves the rest, so these may fail.
        for node in self.pool.router.primaries().iter().skip(1) {
            let _ = self.attempt(node, Request::new(&ping, &Way::Read)).await;
        }
        Ok(())
    }

    /// Makes a new connection and drops it, which shows that the credentials hold now.
    pub(crate) async fn verify(mut self) -> Result<(), Box<Failure>> {
        loop {
            let target = self.target(None).await?;
            self.attempts += 1;
            let miss = match clock::until(self.deadline, target.node.site.dial()).await {
                Some(Ok(_)) => {
                    self.pool.router.detect();
                    return Ok(());
                }
                Some(Err(fault)) => Miss::NotRun(fault, Price::Backoff),
                None => Miss::ended(Cause::Deadline, None),
            };
            self.recover(miss, &target, &[]).await?;
        }
    }

    /// Borrows a dedicated connection to the node that has `key`, with a call's retries.
    pub(crate) async fn borrow(mut self, key: Option<&[u8]>) -> Result<Borrowed, Box<Failure>> {
        let Some(_running) = self.pool.start_call() else { return Err(self.closed()) };
        let borrow = async {
            loop {
                let target =
                    self.target(key.and_then(|key| self.pool.router.slot_of_key(key))).await?;
                self.attempts += 1;
                match target.node.shelf.borrow(self.deadline).await {
                    Ok(borrowed) => return Ok(borrowed),
                    Err(miss) => self.recover(miss, &target, &[]).await?,
                };
            }
        };
        let result: Result<_, Box<Failure>> = borrow.await;
        result.inspect_err(|failure| self.pool.env.observer.failed(failure))
    }

    /// Asks the server something for our own purposes, with a read's retries.
    pub(crate) async fn inquire(
        &mut self,
        slot: Option<u16>,
        commands: &[Command<'_>],
        closed_by: Option<&[u8]>,
    ) -> Result<Bytes, Box<Failure>> {
        let extras = Extras { closed_by, ..Extras::default() };
        let before = self.attempts;
        loop {
            let target = self.target(slot).await?;
            let request =
                Request { commands, way: &Way::Read, asking: target.asking, extras: Some(&extras) };
            self.attempts += 1;
            let miss = match self.attempt(&target.node, request).await {
                Ok(frames) => match resp::Frames(frames.clone())
                    .find_map(|frame| passing_error(&frame, &target.node))
                {
                    Some(error) => Miss::Answered(error),
                    None => {
                        self.attempts = before;
                        self.stay(&target);
                        return Ok(frames);
                    }
                },
                Err(miss) => miss,
            };
            self.recover(miss, &target, &[]).await?;
        }
    }
}
