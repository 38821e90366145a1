//! The steps of a transaction, from `WATCH` to `EXEC`. They stand apart from the backend's others,
//! since only they send anything through its `Watcher`.
//!
//! An `EXEC` goes to `commit`, which sends it as one protected call, or after a `WATCH` on the
//! watcher's connection.

use bytes::Bytes;
use redonce_core::{
    command::{Command, Flags},
    resp,
};
use redonce_engine::{
    Handle, Login,
    error::{Cause, Outcome},
};

use super::{Backend, as_one, calls, terms, watch::Watcher};
use crate::{
    cache::{Grouping, NewTtls},
    client::{ClientState, QueuedTransaction},
    protocol::{
        Answer, NoReply, StepResult,
        frame::{self, OK},
        kinds::{self, is_write},
    },
};

impl Backend {
    /// Asks the server whether it would take `command`. A yes is remembered.
    pub(super) async fn vet(
        &mut self,
        command: &Command<'_>,
        login: &Login,
    ) -> Result<Option<Bytes>, NoReply> {
        let (redis, access) = (self.redis()?, &self.admission()?.access);
        let words = if command.spec().has(Flags::CONTAINER) { 2 } else { 1 };
        let name = command.args().get(..words).filter(|_| command.arity_holds());
        let name = name.map(|name| name.join(&b' ').to_ascii_lowercase());
        if name.as_ref().is_some_and(|name| access.knows(name)) {
            return Ok(None);
        }
        let watcher = match Watcher::open(redis, login, command.keys().next()).await {
            Ok(watcher) => watcher,
            // With no connection to spare, the server's verdict comes at `EXEC`.
            Err(failure) if failure.cause == Cause::PoolTimeout => return Ok(None),
            Err(failure) if failure.cause == Cause::ConnectFailed && redis.is_served().await => {
                return Ok(None);
            }
            Err(failure) => return Err(failure),
        };
        let error = watcher.vet(command).await?;
        if let (Some(name), None) = (name, &error) {
            access.learn(name);
        }
        Ok(error)
    }

    pub(super) async fn watch(&mut self, command: &Command<'_>, login: &Login) -> Answer {
        let redis = self.redis()?.for_same_caller();
        self.check_one_slot(&redis, std::slice::from_ref(command))?;
        if let Some(watcher) = &mut self.watcher {
            return watcher.watch(login, command).await;
        }
        let (watcher, reply) = Watcher::start(&redis, login, command).await?;
        if reply == OK {
            self.watcher = Some(watcher.into());
        }
        Ok(reply)
    }

    pub(super) async fn unwatch(&mut self) {
        if let Some(watcher) = self.watcher.take() {
            watcher.release().await;
        }
    }

    pub(super) async fn exec(
        &mut self,
        transaction: QueuedTransaction,
        state: &mut ClientState,
    ) -> StepResult {
        let all: Vec<_> = transaction.commands().collect();
        let is_sent = |it: &&Command<'_>| !kinds::is_answered_here(it) && !kinds::sets_terms(it);
        let body: Vec<_> = all.iter().filter(is_sent).cloned().collect();
        // A repeat under the same id must have the same arguments.
        let has_id = all.iter().any(|it| kinds::transaction_id(it).is_some());
        let ttls = NewTtls::of(self.cache().map(|it| &**it).filter(|_| !has_id), &body);
        let body = ttls.applied_to(&body).unwrap_or(body);
        let grouping = if self.watcher.is_some() { Grouping::Watched } else { Grouping::Together };
        let writes = self.writes(&body, grouping);
        let mut answer = as_one(writes, self.commit(&body, &all, state.login())).await;
        self.ran(&body);
        self.unwatch().await;
        let ran = answer.as_ref().ok().and_then(resp::elements);
        let doubt = answer.as_ref().is_err_and(|failure| failure.outcome == Outcome::Unknown);
        let wrote = (ran.is_some() || doubt) && body.iter().any(is_write);

        // What the proxy answers itself gets its place among the server's replies.
        if let Some(mut replies) = ran.filter(|_| body.len() < all.len()) {
            let mut merged = Vec::new();
            for command in &all {
                merged.push(match state.about_itself(command) {
                    Some(reply) => reply,
                    None if kinds::sets_terms(command) => OK,
                    None if kinds::is_answered_here(command) => {
                        let answer = self.ask_roster(command, state).await.or_else(frame::denial);
                        answer.unwrap_or_else(|failure| frame::failure(&failure))
                    }
                    None => replies.next().unwrap_or_default(),
                });
            }
            answer = Ok(frame::array(&merged));
        }
        StepResult { wrote, ..state.executed(&transaction, answer).into() }
    }

    /// Runs a transaction in the best way that it allows: in a batch, it survives a lost reply. Its
    /// `body` is what goes to Redis of the `queued` commands.
    async fn commit(
        &mut self,
        body: &[Command<'_>],
        queued: &[Command<'_>],
        login: &Login,
    ) -> Answer {
        let dedicated =
            self.watcher.is_some() || body.iter().any(|command| command.spec().name == "select");
        let only_reads =
            body.iter().all(|command| !is_write(command) && command.blocks_for().is_none());
        if let Some(tracking) = &mut self.feeds.tracking
            && only_reads
            && !dedicated
        {
            let all = [&[frame::command("MULTI")], body, &[frame::command("EXEC")]].concat();
            return tracking.run(&all).await.map(|mut replies| replies.pop().unwrap_or_default());
        }

        let answer = async {
            let redis = terms::of_transaction(self.redis()?, queued, dedicated)?;
            self.check_one_slot(&redis, body)?;
            match self.watcher.take() {
                Some(watcher) => watcher.exec(&redis, login, body).await,
                None if dedicated => {
                    let key = body.iter().flat_map(Command::keys).next();
                    Watcher::open(&redis, login, key).await?.exec(&redis, login, body).await
                }
                None => calls::transaction(&redis, body).await,
            }
        };
        let answer = answer.await;
        self.feeds.after_untracked(body).await;
        answer
    }

    /// A watch holds on one node only, so its transaction must stay in the slot of the watched keys.
    fn check_one_slot(&self, redis: &Handle, commands: &[Command<'_>]) -> Result<(), NoReply> {
        if !redis.is_cluster() {
            return Ok(());
        }
        let watched = self.watcher.as_ref().and_then(|watcher| watcher.key.as_deref());
        let watch = watched.map(|key| Command::new([b"WATCH", key]));
        redis.check_one_slot(&[watch.as_slice(), commands].concat()).map_err(|reason| {
            NoReply::not_executed(reason.cause, reason.detail.as_deref().unwrap_or_default())
        })
    }
}
