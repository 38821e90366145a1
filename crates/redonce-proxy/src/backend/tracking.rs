//! `CLIENT TRACKING`: a client keeps copies of what it reads, and is told when they end.
//!
//! The server remembers reads for the connection that made them, so this client's reads go over a
//! connection of its own. Its writes still go the shared way, and run once.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use redonce_core::{
    command::{Class, Command, Flags},
    plan, resp,
};
use redonce_engine::{
    Handle,
    error::{Cause, Outcome},
};

use super::{
    calls,
    push_connection::{OwnedCommand, PushConnection, PushEvent, PushSetup},
};
use crate::protocol::{Answer, Denial, NoReply, frame, kinds::is_write};

/// What `CLIENT TRACKING ON` asks for.
pub(super) struct TrackingOptions {
    /// The command, without its `REDIRECT`: the server does not know the proxy's clients.
    words: OwnedCommand,
    pub(super) redirect: Option<u64>,
    no_loop: bool,
}

impl TrackingOptions {
    /// What is not ours to read, the server judges.
    pub(super) fn parse(args: &[&[u8]]) -> Result<Self, Denial> {
        let mut options = Self { words: Vec::new(), redirect: None, no_loop: false };
        let mut rest = args;
        while let [word, after @ ..] = rest {
            let taken = match (&word.to_ascii_lowercase()[..], after) {
                (b"redirect", [id, after @ ..]) => {
                    let id = frame::require_number(id)?;
                    if options.redirect.replace(id as u64).is_some() {
                        return Err(frame::rejection(
                            "ERR A client can only redirect to a single other client",
                        ));
                    }
                    rest = after;
                    continue;
                }
                (b"prefix", [_, ..]) => 2,
                (word, _) => {
                    options.no_loop |= word == b"noloop";
                    1
                }
            };
            options.words.extend(rest[..taken].iter().map(|word| word.to_vec()));
            rest = &rest[taken..];
        }
        Ok(options)
    }
}

pub(super) enum Invalidation {
    /// An array of keys.
    Keys(Bytes),
    All,
    /// Every key, because the connection is lost.
    Interrupted,
    /// There will be no more.
    Denied(Denial),
}

/// How a command of a tracking client travels.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TrackingRoute {
    /// Over the tracking connection.
    Tracked,
    /// The shared way, as it may write, once its keys are [announced](Tracking::announce).
    Announced,
    Shared,
}

pub(super) struct Tracking {
    connection: PushConnection,
    /// The client that gets the invalidations, if not this one.
    pub(super) redirect: Option<u64>,
    /// The server tells a client's own writes by their connection, so they must use this one.
    no_loop: bool,
    /// The argument of a `CLIENT CACHING` that the next command is under. It is sent again with
    /// that command, as a new connection or a heartbeat in between would undo it.
    caching: Option<Vec<u8>>,
    disowned: Vec<Bytes>,
}

impl Tracking {
    pub(super) async fn start(redis: &Handle, options: TrackingOptions) -> Result<Self, Denial> {
        let TrackingOptions { words, redirect, no_loop } = options;
        let setup = PushSetup::new(redis, vec![words], redirect.is_some());
        Ok(Self {
            connection: PushConnection::open(setup).await?,
            redirect,
            no_loop,
            caching: None,
            disowned: Vec::new(),
        })
    }

    /// `CLIENT TRACKING ON` once more, which adds prefixes and replaces the other options.
    pub(super) async fn adjust(&mut self, options: TrackingOptions) -> Result<(), Denial> {
        let TrackingOptions { words, redirect, no_loop } = options;
        if redirect.is_some() == self.redirect.is_some() {
            self.connection.extend(words).await?;
        } else {
            let mut setup =
                PushSetup { redirects: redirect.is_some(), ..self.connection.setup().clone() };
            setup.commands.push(words);
            self.connection.reopen(setup).await?;
        }
        (self.redirect, self.no_loop) = (redirect, no_loop);
        Ok(())
    }

    /// Moves to another user, database or protocol. The client's copies end.
    pub(super) async fn continue_through(&mut self, redis: &Handle) -> Result<(), Denial> {
        let old = self.connection.setup();
        let setup = PushSetup::new(redis, old.commands.clone(), old.redirects);
        self.connection.reopen(setup).await
    }

    /// Answers `CLIENT CACHING`, `GETREDIR` or `TRACKINGINFO`.
    pub(super) async fn ask(&mut self, command: &Command<'_>) -> Answer {
        let reply = self.connection.run(std::slice::from_ref(command)).await?.remove(0);
        let redirect = frame::integer(self.redirect.unwrap_or(0));
        Ok(match command.args() {
            [_, _, mode] if reply == frame::OK => {
                self.caching = Some(mode.to_vec());
                reply
            }
            _ if reply.starts_with(b":") => redirect,
            _ => frame::with_fields(reply, |name| (name == b"redirect").then(|| redirect.clone())),
        })
    }

    /// Runs as many of the plain `commands` as go the same way, and gives their answers.
    pub(super) async fn call(
        &mut self,
        redis: &Handle,
        commands: &[Command<'_>],
    ) -> Result<Vec<Answer>, NoReply> {
        let commands = &redis.call().described(commands).await?[..];
        let route = self.route(&commands[0]);
        let count = commands.iter().take_while(|command| self.route(command) == route).count();
        if route != TrackingRoute::Tracked {
            if route == TrackingRoute::Announced {
                self.announce(&commands[..count]).await?;
            }
            let answers = calls::pipeline(redis, &commands[..count]).await;
            self.catch_up().await;
            return Ok(answers);
        }
        if redis.insists() && commands[..count].iter().any(plan::is_meant_to_be_protected) {
            return Err(frame::refusal(
                "a write under NOLOOP can't be protected, and `fallback` is \"refuse\"",
            ));
        }
        Ok(match self.run(&commands[..count]).await {
            Ok(replies) => replies.into_iter().map(Ok).collect(),
            Err(failure) => {
                let own = |command| {
                    let outcome =
                        if is_write(command) { failure.outcome } else { Outcome::NotExecuted };
                    Err(NoReply { outcome, ..failure.clone() })
                };
                commands[..count].iter().map(own).collect()
            }
        })
    }

    fn route(&self, command: &Command<'_>) -> TrackingRoute {
        if command.keys().next().is_none() {
            TrackingRoute::Shared
        } else if self.no_loop || command.class() == Class::Read {
            TrackingRoute::Tracked
        } else if may_be_kept(command) {
            TrackingRoute::Announced
        } else {
            TrackingRoute::Shared
        }
    }

    /// Has the server track the keys of `commands`, which are about to go the shared way. It must
    /// come first, or a change between the two would be told to nobody.
    async fn announce(&mut self, commands: &[Command<'_>]) -> Result<(), NoReply> {
        let mut reads = Vec::new();
        for command in commands {
            reads.push(Command::new([&b"EXISTS"[..]].into_iter().chain(command.keys())));
        }
        let replies = self.run(&reads).await;
        // Whatever became of these, `commands` have not been sent.
        let replies = replies.map_err(|it| NoReply { outcome: Outcome::NotExecuted, ..it })?;
        for (command, reply) in commands.iter().zip(replies) {
            if resp::error_text(&reply).is_some() {
                self.disown(std::slice::from_ref(command));
            }
        }
        Ok(())
    }

    /// Runs commands on the tracking connection.
    pub(super) async fn run(&mut self, commands: &[Command<'_>]) -> Result<Vec<Bytes>, NoReply> {
        let caching = self.caching.take();
        let before =
            caching.as_deref().map(|mode| Command::new([b"CLIENT", &b"CACHING"[..], mode]));
        let all: Vec<_> = before.into_iter().chain(commands.iter().cloned()).collect();
        let mut replies = match self.connection.run(&all).await {
            Err(failure)
                if failure.cause == Cause::ConnectionLost
                    && failure.outcome == Outcome::NotExecuted =>
            {
                self.connection.run(&all).await?
            }
            replies => replies?,
        };
        Ok(replies.split_off(all.len() - commands.len()))
    }

    /// After a call that went the shared way, fetches the invalidations that it caused. They then
    /// reach the client with the reply, so it never finds its own write missing from a copy.
    pub(super) async fn catch_up(&mut self) {
        self.caching = None;
        self.connection.catch_up().await;
    }

    /// Ends at once the copies of what `commands` read, since the server does not track them.
    pub(super) fn disown(&mut self, commands: &[Command<'_>]) {
        let keys = commands.iter().filter(|command| may_be_kept(command)).flat_map(Command::keys);
        self.disowned.extend(keys.map(frame::bulk));
    }

    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Invalidation> {
        if !self.disowned.is_empty() {
            return Poll::Ready(Invalidation::Keys(frame::array(&std::mem::take(
                &mut self.disowned,
            ))));
        }
        loop {
            let push = match ready!(self.connection.poll_next(cx)) {
                PushEvent::Push(push) => push,
                PushEvent::Lost => return Poll::Ready(Invalidation::Interrupted),
                PushEvent::Renewed => return Poll::Ready(Invalidation::All),
                PushEvent::Denied(denial) => return Poll::Ready(Invalidation::Denied(denial)),
            };
            // The keys come last, in a push and in a message alike.
            let Some(keys) = resp::elements(&push).and_then(Iterator::last) else { continue };
            if frame::is_nil(&keys) {
                return Poll::Ready(Invalidation::All);
            }
            let redis = &self.connection.setup().redis;
            let is_foreign = |key: &Bytes| resp::blob(key).is_some_and(|key| !redis.owns(key));
            let keys: Vec<_> =
                resp::elements(&keys).into_iter().flatten().filter(is_foreign).collect();
            if !keys.is_empty() {
                return Poll::Ready(Invalidation::Keys(frame::array(&keys)));
            }
        }
    }
}

/// Whether a client may keep a copy of the reply: it is a read, or nothing says what it does.
fn may_be_kept(command: &Command<'_>) -> bool {
    command.class() == Class::Read
        || command.runs_users_code()
        || command.spec().has(Flags::UNLISTED)
}
