//! What a command or a login comes to, when that is not the server's reply.

use std::fmt;

use bytes::Bytes;
use redonce_engine::error::{CallError, Cause, Outcome, Reason};

/// Why a command of the proxy's client has no reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct NoReply {
    /// `NotExecuted` or `Unknown`, of this command alone.
    pub(crate) outcome: Outcome,
    /// What ended it.
    pub(crate) cause: Cause,
    /// The cause in words, and its details.
    pub(crate) text: Box<str>,
    /// The error with which the server last refused it, if its client is to get that in its place.
    pub(crate) servers_error: Option<Box<str>>,
}

impl NoReply {
    /// A command that did not run.
    pub(crate) fn not_executed(cause: Cause, detail: impl fmt::Display) -> Self {
        let text = format!("{cause}: {detail}").into();
        Self { outcome: Outcome::NotExecuted, cause, text, servers_error: None }
    }

    /// A command to which the server has said "not here" or "not now".
    pub(crate) fn unavailable(error: &str) -> Self {
        let servers_error = Reason::new(Cause::Unavailable, error).servers_error().map(Box::from);
        Self { servers_error, ..Self::not_executed(Cause::Unavailable, error) }
    }

    /// The same failure, of a change whose key is now to be deleted later.
    pub(crate) fn with_delete_owed(self) -> Self {
        let cause = Cause::DeleteOwed;
        if self.cause == cause {
            return self;
        }
        let text = format!("{cause}: the key will be deleted when Redis is back ({})", self.text);
        Self { outcome: Outcome::Unknown, cause, text: text.into(), servers_error: None }
    }

    /// Whether the same command may succeed later.
    pub(crate) fn may_pass(&self) -> bool {
        !self.cause.is_final() || self.cause == Cause::Closed
    }

    pub(crate) fn of(error: &CallError) -> Self {
        let outcome = if error.unknown { Outcome::Unknown } else { Outcome::NotExecuted };
        let servers_error = error.servers_error().map(Box::from);
        Self { outcome, cause: error.last.cause, text: error.to_string().into(), servers_error }
    }
}

impl From<Box<CallError>> for NoReply {
    fn from(error: Box<CallError>) -> Self {
        Self::of(&error)
    }
}

/// The server's reply, which may be its error, or why there is none.
pub(crate) type Answer = Result<Bytes, NoReply>;

/// Why a login, or something else that a client asks for, did not come about.
#[derive(Clone, Debug)]
pub(crate) enum Denial {
    /// The server said no, or the proxy did as a server would: the text of the error.
    Rejected(String),
    /// The server could not be asked, or the proxy refuses what a server would do.
    Failed(NoReply),
}

impl From<NoReply> for Denial {
    fn from(error: NoReply) -> Self {
        Self::Failed(error)
    }
}

impl From<Box<CallError>> for Denial {
    fn from(error: Box<CallError>) -> Self {
        Self::Failed(error.into())
    }
}
