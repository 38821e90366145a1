//! What a failed call did, why it failed, and how both travel in a `RedisError`.

use std::{error::Error, fmt, io, sync::Arc};

use redis::{ErrorKind, RedisError};
use redonce_core::{
    resp::ErrorClass,
    unanswered::{self, Fate, Price, Symptom},
};

const UNKNOWN: &str = "UNKNOWN";
const NOT_EXECUTED: &str = "not executed";

/// What a failed call did to the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// It changed nothing and never will, so it is safe to repeat. A failed read is this too.
    NotExecuted,
    /// The server answered with an error.
    Rejected,
    /// It may have run.
    Unknown,
}

impl Outcome {
    /// The outcome of the call that gave `error`. An error that redonce can't vouch for, such as
    /// a reply that failed to convert, is `Unknown`.
    pub fn of(error: &RedisError) -> Self {
        match error.kind() {
            _ if report(error).is_some() || is_refusal(error) => Self::NotExecuted,
            ErrorKind::Extension if error.code() == Some(UNKNOWN) => Self::Unknown,
            ErrorKind::Server(_) | ErrorKind::Extension => Self::Rejected,
            _ => Self::Unknown,
        }
    }
}

macro_rules! causes {
    ($($(#[$doc:meta])* $variant:ident = $text:literal, $label:literal, $kind:expr;)*) => {
        /// Why redonce ended a call.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Cause {
            $($(#[$doc])* $variant,)*
        }

        impl Cause {
            const ALL: &[Self] = &[$(Self::$variant),*];

            pub(crate) fn text(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }

            /// Its `error.type` in spans and metrics.
            pub(crate) fn label(self) -> &'static str {
                match self {
                    $(Self::$variant => $label,)*
                }
            }

            /// The I/O error that it is reported as, unless no retry can mend it.
            fn io_kind(self) -> Option<io::ErrorKind> {
                use io::ErrorKind::*;
                match self {
                    $(Self::$variant => $kind,)*
                }
            }
        }
    };
}

causes! {
    /// DNS, TCP, TLS and the handshake took too long.
    ConnectTimeout = "connect timeout", "connect_timeout", Some(TimedOut);
    /// An attempt got no reply in time.
    CommandTimeout = "command timeout", "command_timeout", Some(TimedOut);
    /// No permit or dedicated connection came free in time.
    PoolTimeout = "pool timeout", "pool_timeout", Some(TimedOut);
    /// The time for the whole call ran out.
    Deadline = "deadline", "deadline", Some(TimedOut);
    /// The pool had no room, and could take no more waiters.
    QueueFull = "queue full", "queue_full", Some(ResourceBusy);
    /// The circuit breaker is open.
    BreakerOpen = "breaker open", "breaker_open", Some(ResourceBusy);
    /// No connection could be made.
    ConnectFailed = "connect failed", "connect_failed", Some(ConnectionRefused);
    /// The connection broke.
    ConnectionLost = "connection lost", "connection_lost", Some(ConnectionReset);
    /// The server can't serve the call yet: it is loading, busy or failing over.
    Unavailable = "server unavailable", "unavailable", Some(ResourceBusy);
    /// The ledger or the receipt that held the reply is gone.
    ReceiptLost = "receipt lost", "receipt_lost", Some(Other);
    /// The server refused the credentials.
    Authentication = "authentication failed", "authentication", None;
    /// The idempotency key was used before, with other arguments.
    KeyReused = "idempotency key reused", "key_reused", None;
    /// The call can't be made this way. The text says what to do.
    Refused = "refused", "refused", None;
    /// The client was shut down.
    Closed = "client closed", "closed", None;
    /// The write ran, once. Its reply was lost, and was not one that the ledger could record.
    ReplyLost = "ran, but its reply was lost", "reply_lost", Some(Other);
    /// The caller's writes can't be confirmed: a failover or a restart may have lost them.
    WritesLost = "writes lost", "writes_lost", Some(Other);
    /// The write ran, but fewer than `replicas` replicas are known to have it. A failover may undo it.
    Unconfirmed = "ran, unconfirmed", "unconfirmed", Some(Other);
    /// A change of a cached key did not get through. redonce deletes that key when Redis is back.
    DeleteOwed = "delete owed", "delete_owed", Some(Other);
}

impl Cause {
    /// The cause of one of redonce's own errors. A server's error has none.
    pub fn of(error: &RedisError) -> Option<Self> {
        if let Some(report) = report(error) {
            return Some(report.cause);
        }
        // These kinds of `RedisError` hold only strings, which start with the cause.
        let ours = is_refusal(error) || error.code() == Some(UNKNOWN);
        let text = error.detail().filter(|_| ours)?;
        Self::ALL.iter().copied().find(|cause| text.starts_with(cause.text()))
    }

    /// The error of a call that ended for this cause and did not run, for your own unit tests.
    ///
    /// ```
    /// use redonce::{Cause, Outcome};
    ///
    /// let error = Cause::BreakerOpen.not_executed_error();
    /// assert_eq!(Outcome::of(&error), Outcome::NotExecuted);
    /// assert_eq!(Cause::of(&error), Some(Cause::BreakerOpen));
    /// ```
    pub fn not_executed_error(self) -> RedisError {
        CallError::new(self, 1, "test").into()
    }

    /// The same for a write that may have run.
    ///
    /// ```
    /// use redonce::{Cause, Outcome};
    ///
    /// let error = Cause::Deadline.unknown_error();
    /// assert_eq!(Outcome::of(&error), Outcome::Unknown);
    /// assert_eq!(Cause::of(&error), Some(Cause::Deadline));
    /// ```
    pub fn unknown_error(self) -> RedisError {
        CallError { unknown: true, ..CallError::new(self, 1, "test") }.into()
    }

    /// Whether no retry can mend it. For redonce's own crates.
    #[doc(hidden)]
    pub fn is_final(self) -> bool {
        self.io_kind().is_none()
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.text())
    }
}

/// One thing that went wrong: a cause, with its detail.
#[derive(Clone, Debug)]
pub struct Reason {
    /// Its kind.
    pub cause: Cause,
    /// What there is to say beyond that.
    pub detail: Option<Arc<str>>,
}

impl Reason {
    /// Why an attempt on a connection of its own has met this `fate`.
    pub(crate) fn of(fate: Fate<Self>) -> Self {
        match fate {
            Fate::NotRun(reason, _) | Fate::Unknown(reason) => reason,
            _ => Cause::ConnectionLost.into(),
        }
    }

    /// A cause with its detail.
    pub fn new(cause: Cause, detail: impl fmt::Display) -> Self {
        Self { cause, detail: Some(detail.to_string().into()) }
    }

    pub(crate) fn refused(advice: impl fmt::Display) -> Self {
        Self::new(Cause::Refused, advice)
    }

    /// This end of an exchange, as a failure to reach a server. Silence is called `timeout`.
    pub(crate) fn into_connect_failure(self, timeout: Cause) -> Self {
        match self.cause {
            Cause::CommandTimeout | Cause::Deadline => timeout.into(),
            _ => Self { cause: Cause::ConnectFailed, ..self },
        }
    }

    /// The server's own words, if it is that the server can't serve now. A cluster's errors are left
    /// out, since our callers know of only one server.
    pub fn servers_error(&self) -> Option<&str> {
        let text = self.detail.as_deref().filter(|_| self.cause == Cause::Unavailable)?;
        matches!(
            ErrorClass::of(text),
            ErrorClass::Busy | ErrorClass::MasterDown | ErrorClass::ReadOnly
        )
        .then_some(text)
    }
}

impl From<Cause> for Reason {
    fn from(cause: Cause) -> Self {
        Self { cause, detail: None }
    }
}

impl From<Symptom> for Reason {
    fn from(symptom: Symptom) -> Self {
        match symptom {
            Symptom::Silence => Cause::CommandTimeout.into(),
            Symptom::Deadline => Cause::Deadline.into(),
            Symptom::Garbled(text) => Self::new(Cause::ConnectionLost, text),
            Symptom::Unavailable(text) => Self::new(Cause::Unavailable, text),
            Symptom::HalfDone(text) => Self::refused(text),
            Symptom::ReplyNotKept => Self::new(
                Cause::ReceiptLost,
                "it ran, but its reply was not kept, as with one over `max_receipt_bytes` or \
                 a number over 2^53",
            ),
            Symptom::ReplyUnrecorded => Cause::ReplyLost.into(),
            Symptom::OtherServer => Self::new(
                Cause::ReceiptLost,
                "another server now has its ledger, and can't show that it had no effect, such as a \
                 published message or a write in another region",
            ),
            Symptom::LedgerGone => {
                Self::new(Cause::ReceiptLost, "its ledger is gone from the server")
            }
        }
    }
}

/// An attempt that ended without its reply.
pub(crate) type Unanswered = Box<unanswered::Unanswered<Reason>>;

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cause)?;
        self.detail.iter().try_for_each(|detail| write!(f, ": {detail}"))
    }
}

/// A call that ended without all of its replies.
#[derive(Clone, Debug)]
pub struct CallError {
    /// Whether a write of the call ran, or may have.
    pub unknown: bool,
    /// What ended it.
    pub last: Reason,
    pub(crate) first: Option<Reason>,
    pub(crate) attempts: u32,
    pub(crate) node: String,
    pub(crate) out_of_budget: bool,
    /// Whether its caller is to get the [server's error](Reason::servers_error), if there is one.
    pub(crate) passes_on: bool,
}

impl CallError {
    /// For a call that changed nothing.
    pub fn new(reason: impl Into<Reason>, attempts: u32, node: impl fmt::Display) -> Self {
        let (last, node) = (reason.into(), node.to_string());
        Self {
            unknown: false,
            last,
            first: None,
            attempts,
            node,
            out_of_budget: false,
            passes_on: false,
        }
    }

    /// The end of a call, as the end of an attempt that it was part of. It has had its retries.
    pub(crate) fn into_fate(self) -> Fate<Reason> {
        if self.unknown { Fate::Unknown(self.last) } else { Fate::NotRun(self.last, Price::Never) }
    }

    /// The same failure, of a change whose key is now to be deleted later.
    #[must_use]
    pub fn with_delete_owed(self) -> Self {
        let last = Reason::new(Cause::DeleteOwed, "the key will be deleted when Redis is back");
        Self { unknown: true, first: self.first.or(Some(self.last)), last, ..self }
    }

    /// What a direct connection would have answered, by which clients pick their error's class.
    pub fn servers_error(&self) -> Option<&str> {
        self.last.servers_error().filter(|_| self.passes_on && !self.unknown)
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { last, attempts, node, .. } = self;
        let first = self.first.as_ref().unwrap_or(last);
        write!(f, "{last} (first failure: ")?;
        if first.cause == last.cause {
            write!(f, "{}", first.cause)?
        } else {
            write!(f, "{first}")?
        }
        let plural = if *attempts == 1 { "" } else { "s" };
        let budget = if self.out_of_budget { ", retry budget spent" } else { "" };
        write!(f, "; {attempts} attempt{plural}{budget}; node {node})")
    }
}

impl From<CallError> for RedisError {
    fn from(error: CallError) -> Self {
        if let Some(text) = error.servers_error() {
            return crate::value::server_error(format!("-{text}\r\n").as_bytes());
        }
        let (cause, text) = (error.last.cause, error.to_string());
        match cause.io_kind() {
            _ if error.unknown => unknown(text),
            Some(kind) => io::Error::new(kind, IoPayload { cause, text }).into(),
            None if cause == Cause::Authentication => {
                refusal(ErrorKind::AuthenticationFailed, text)
            }
            None => refusal(ErrorKind::Client, text),
        }
    }
}

impl From<Box<CallError>> for RedisError {
    fn from(error: Box<CallError>) -> Self {
        (*error).into()
    }
}

/// Not an I/O error, or the caller's own retry loop would resend it. `text` starts with its cause.
pub fn unknown(text: String) -> RedisError {
    redis::make_extension_error(UNKNOWN.into(), Some(text))
}

/// The payload that marks an I/O error as ours.
#[derive(Debug)]
struct IoPayload {
    cause: Cause,
    text: String,
}

impl fmt::Display for IoPayload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{NOT_EXECUTED}: {}", self.text)
    }
}

impl Error for IoPayload {}

fn report(error: &RedisError) -> Option<&IoPayload> {
    let source = error.source()?;
    let io = match source.downcast_ref::<Arc<dyn Error + Send + Sync>>() {
        Some(shared) => shared.downcast_ref::<io::Error>(),
        None => source.downcast_ref(),
    };
    io?.get_ref()?.downcast_ref()
}

/// An error that is `NotExecuted`, and that no retry can mend. `text` starts with its cause.
pub fn refusal(kind: ErrorKind, text: String) -> RedisError {
    (kind, NOT_EXECUTED, text).into()
}

fn is_refusal(error: &RedisError) -> bool {
    use ErrorKind::{AuthenticationFailed, Client, InvalidClientConfig};
    matches!(error.kind(), Client | AuthenticationFailed | InvalidClientConfig)
        && error.to_string().starts_with(NOT_EXECUTED)
}
