//! What the backend has for a client, asked or unasked.

use bytes::Bytes;
use redonce::{Outcome, internal::Answer};
use redonce_core::command::Command;

use super::kinds::is_write;

/// What reaches a client unasked.
pub(super) enum Notice {
    Push(Bytes),
    /// Messages or invalidations are being missed.
    Interrupted,
    /// The server has taken the user's leave away, and would close the connection too.
    Ended(Answer),
}

/// What came of a step.
#[derive(Default)]
pub(super) struct Report {
    /// What goes before the answer. A subscription's confirmations stand in place of one.
    pub(super) notices: Vec<Notice>,
    pub(super) answer: Option<Answer>,
    /// Whether a write ran, or may have.
    pub(super) wrote: bool,
}

impl From<Answer> for Report {
    fn from(answer: Answer) -> Self {
        Self { answer: Some(answer), ..Self::default() }
    }
}

/// Whether `command` has changed data, or may have.
pub(super) fn may_have_written(command: &Command<'_>, answer: &Answer) -> bool {
    is_write(command)
        && answer.as_ref().err().is_none_or(|failure| failure.outcome == Outcome::Unknown)
}
