//! The ways in which an attempt ends without a reply.

use std::sync::Arc;

use redonce_core::ledger::Refusal;

use crate::{Cause, error::Fault, pool::Site};

/// What it costs to make another attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Price {
    /// A healthy connection broke. The next attempt is only sent once a new one works.
    Free,
    /// Nothing reached the server, so there is no load to pay for. It still backs off.
    Backoff,
    /// Backoff, and a retry from the budget.
    Budget,
}

#[derive(Clone, Debug)]
pub(crate) enum Miss {
    /// It did not run and never will. It may be retried.
    NotRun(Fault, Price),
    /// The same by the word of this cluster node, which took over from the one that was asked.
    NotRunOn(Fault, Arc<Site>),
    /// It did not run and never will, and the call is over.
    Ended { fault: Fault, first: Option<Cause> },
    /// It may have run.
    Unknown { fault: Fault, first: Option<Cause> },
    /// It did not run, because the ledger or Lua would not have it.
    Refused(Box<Refusal>),
    /// It did not run: the server answered with a passing error, or a redirect.
    Answered(String),
    /// It was not sent, because the topology changed.
    Reroute,
}

impl Miss {
    pub(crate) fn ended(fault: impl Into<Fault>, first: Option<Cause>) -> Self {
        Self::Ended { fault: fault.into(), first }
    }

    pub(crate) fn unknown(fault: impl Into<Fault>, first: Option<Cause>) -> Self {
        Self::Unknown { fault: fault.into(), first }
    }

    /// A refusal that names no command of the ledger's.
    pub(crate) fn refused(error: impl Into<String>) -> Self {
        Self::Refused(Box::new(Refusal { command: String::new(), error: error.into() }))
    }
}
