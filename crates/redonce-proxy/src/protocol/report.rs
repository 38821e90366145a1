//! What the backend has for a client, asked or unasked.

use bytes::Bytes;
use redonce_core::command::Command;
use redonce_engine::error::Outcome;

use super::{answer::Answer, frame, kinds::is_write};

/// What reaches a client unasked.
pub(crate) enum Notice {
    Push(Bytes),
    /// Messages are being missed.
    Interrupted,
    /// Invalidations are being missed. The client is told to drop all its copies.
    TrackingLost,
    /// The server has taken the user's leave away, and would close the connection too.
    Ended(Answer),
}

/// What came of a step.
#[derive(Default)]
pub(crate) struct StepResult {
    /// What goes before the answer. A subscription's confirmations stand in place of one.
    pub(crate) notices: Vec<Notice>,
    pub(crate) answer: Option<Answer>,
    /// Whether a write ran, or may have.
    pub(crate) wrote: bool,
}

impl StepResult {
    /// That of a call of `command`.
    pub(crate) fn of_call(command: &Command<'_>, answer: Answer) -> Self {
        Self { wrote: may_have_written(command, &answer), ..answer.into() }
    }
}

impl From<Answer> for StepResult {
    fn from(answer: Answer) -> Self {
        Self { answer: Some(answer), ..Self::default() }
    }
}

/// An answer that the cache has a part in. A few bytes of request can name a large value many
/// times, so its size is known before it takes any memory.
pub(crate) enum CachedReply {
    Whole(Answer),
    Array(Vec<Bytes>),
}

impl CachedReply {
    /// The bytes that it is made of, which may be shared with copies and with other replies.
    pub(crate) fn parts(&self) -> &[Bytes] {
        match self {
            Self::Whole(Ok(reply)) => std::slice::from_ref(reply),
            Self::Whole(Err(_)) => &[],
            Self::Array(items) => items,
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.parts().iter().map(Bytes::len).sum()
    }

    pub(crate) fn build(self) -> Answer {
        match self {
            Self::Whole(answer) => answer,
            Self::Array(items) => Ok(frame::array(&items)),
        }
    }
}

/// Whether `command` has changed data, or may have.
pub(crate) fn may_have_written(command: &Command<'_>, answer: &Answer) -> bool {
    is_write(command)
        && answer.as_ref().err().is_none_or(|failure| failure.outcome == Outcome::Unknown)
}
