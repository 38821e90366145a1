//! What a client's state asks of its handler and its backend, for one command.

use bytes::Bytes;
use redonce_core::{command::Command, resp};
use redonce_engine::dedicated::{Topic, TopicKind};

use super::login::LoginChange;
use crate::protocol::Answer;

/// What a command needs.
pub(crate) enum Step {
    /// Nothing: this is its answer.
    Answer(Answer),
    /// Nothing, and the connection ends after this reply.
    Quit,
    /// The server's verdict on the login. Report it, and ask again if it is good.
    Admit,
    /// The server's verdict on another login.
    LogIn(LoginChange),
    /// All that is held for this client is let go, and then its state is reset.
    Reset,
    /// A call.
    Call,
    /// A call that may wait for as long as it likes.
    Block,
    /// A call on terms of its own: `REDONCE.ONCE`, `REDONCE.DEDUCT` or `REDONCE.REPLICAS`.
    CallOnTerms,
    /// `REDONCE.METRICS`
    Metrics,
    /// `REDONCE.LEASE` and its kin.
    Lease,
    /// An `INFO` that must not give away what stands behind the proxy.
    Info,
    /// A call to the primary of the slot that the command names.
    AskSlot,
    /// The server's word on whether it knows the command, which must not run.
    Vet,
    Watch,
    /// The watch is let go, and this is the answer.
    Unwatch(Answer),
    Exec(QueuedTransaction),
    Subscribe(Vec<Topic>),
    Unsubscribe(TopicKind, Vec<Topic>),
    /// The messages that were published before it, and then this reply.
    Pong(Bytes),
    Monitor,
    /// `CLIENT TRACKING` and its kin.
    Tracking,
    /// `CLIENT LIST` and the others that speak of the proxy's clients.
    Roster,
}

impl Step {
    /// Whether only a login that the server has accepted may take it. Calls see to that themselves,
    /// since the cache may answer them.
    pub(crate) fn needs_verdict(&self) -> bool {
        use Step::*;
        match self {
            Answer(_) | Quit | Admit | LogIn(_) | Reset | Call | Lease | Unwatch(_)
            | Unsubscribe(..) | Pong(_) => false,
            Block | CallOnTerms | Metrics | Info | AskSlot | Vet | Watch | Exec(_)
            | Subscribe(_) | Monitor | Tracking | Roster => true,
        }
    }
}

/// What `EXEC` is to run.
pub(crate) struct QueuedTransaction {
    pub(super) requests: Vec<Bytes>,
}

impl QueuedTransaction {
    pub(crate) fn commands(&self) -> impl Iterator<Item = Command<'_>> {
        self.requests.iter().map(|request| Command::new(resp::words(request)))
    }
}
