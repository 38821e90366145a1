//! A real transaction on a connection of its own, for what a batch can't hold: `WATCH` and `SELECT`.

use bytes::Bytes;
use redonce_core::{
    command::Command,
    judge,
    ledger::plain_text,
    resp::{self, ErrorClass},
};
use redonce_engine::{Handle, Login, dedicated::Reservation};

use crate::protocol::{
    Answer, Denial, NoReply,
    frame::{self, OK, command},
};

/// It is kept even after it breaks, so that the transaction fails.
pub(super) struct Watcher {
    connection: Reservation,
    /// Who the connection is, which lags behind a client that has changed since its `WATCH`.
    login: Login,
    /// The first key that it watches, if it has sent a `WATCH`.
    pub(super) key: Option<Bytes>,
}

impl Watcher {
    fn new(mut connection: Reservation, login: &Login, key: Option<Bytes>) -> Self {
        // The proxy's client was told OK long ago. Were it refused now, its commands would run.
        connection.multi_goes_ahead = true;
        Self { connection, login: login.clone(), key }
    }

    /// One on the primary that has `key`, or on any.
    pub(super) async fn open(
        redis: &Handle,
        login: &Login,
        key: Option<&[u8]>,
    ) -> Result<Self, NoReply> {
        Ok(Self::new(Reservation::open(redis, key).await?, login, None))
    }

    /// One that has sent a client's first `watch`, and the reply to that.
    pub(super) async fn start(
        redis: &Handle,
        login: &Login,
        watch: &Command<'_>,
    ) -> Result<(Self, Bytes), NoReply> {
        let (connection, reply) = Reservation::watch(redis, watch).await?;
        Ok((Self::new(connection, login, Some(Bytes::copy_from_slice(watch.args()[1]))), reply))
    }

    pub(super) async fn watch(&mut self, login: &Login, watch: &Command<'_>) -> Answer {
        self.follow(login).await?;
        let reply = self.ask(watch.clone()).await?;
        match resp::error_text(&reply) {
            // Only what the server would say again is the server's to say.
            Some(text) if !ErrorClass::of(text).is_about_the_command() => {
                Err(NoReply::unavailable(&plain_text(text)))
            }
            _ => Ok(reply),
        }
    }

    /// Tells the server, so that the connection can be lent again.
    pub(super) async fn release(mut self) {
        let _ = self.ask(command("UNWATCH")).await;
    }

    /// Runs `body`, and gives the reply to `EXEC`, or to a `MULTI` that is refused.
    pub(super) async fn exec(
        mut self,
        redis: &Handle,
        login: &Login,
        body: &[Command<'_>],
    ) -> Answer {
        self.connection.wait_for_replicas_as(redis);
        self.follow(login).await?;
        let all = [&[command("MULTI")], body, &[command("EXEC")]].concat();
        let replies = self.connection.run(&all).await?;
        match judge::transcript(&replies, true) {
            // A key that migrates has changed as far as its old node can tell, and a new watch follows it.
            Some(error) if self.key.is_some() && ErrorClass::of(&error) == ErrorClass::Ask => {
                Ok(resp::nil_array(login.resp3))
            }
            Some(error) => Err(NoReply::unavailable(&error)),
            None => Ok(judge::exec_reply(replies)),
        }
    }

    /// The error with which the server would refuse to queue `doubtful`, if any. It does not run.
    pub(super) async fn vet(mut self, doubtful: &Command<'_>) -> Result<Option<Bytes>, NoReply> {
        if self.ask(command("MULTI")).await? != OK {
            return Err(frame::refusal("MULTI is not allowed"));
        }
        let reply = self.connection.run(&[doubtful.clone(), command("DISCARD")]).await?.remove(0);
        Ok(ErrorClass::of_reply(&reply)
            .is_some_and(ErrorClass::is_about_the_command)
            .then_some(reply))
    }

    async fn ask(&mut self, command: Command<'_>) -> Answer {
        Ok(self.connection.run(&[command]).await?.remove(0))
    }

    /// Repeats the client's changes here, as the watch would not survive a move.
    async fn follow(&mut self, login: &Login) -> Result<(), NoReply> {
        let (db, mut changes) = (login.db.to_string(), Vec::new());
        if let Some((user, password)) = &login.credentials
            && login.credentials != self.login.credentials
        {
            let user = Some(user.as_str()).filter(|user| !user.is_empty());
            let words = ["AUTH"].into_iter().chain(user).chain([password.as_str()]);
            changes.push(Command::new(words.map(str::as_bytes)));
        }
        if login.resp3 != self.login.resp3 {
            changes.push(command(if login.resp3 { "HELLO 3" } else { "HELLO 2" }));
        }
        if login.db != self.login.db {
            changes.push(Command::new([b"SELECT", db.as_bytes()]));
        }
        for change in changes {
            if let Err(Denial::Rejected(text)) = frame::accepted(self.ask(change).await?) {
                return Err(frame::refusal(text));
            }
        }
        self.login.clone_from(login);
        Ok(())
    }
}
