//! A call of one command.
//!
//! Its future is boxed for each call, and has left the processor's cache by the time the reply comes.
//! So it holds only the first attempt. The loop, which few such calls need, has a box of its own.

use std::{borrow::Cow, slice, sync::Arc};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use redonce_core::{
    command::Command,
    plan::{self, Way},
};
use tracing::Level;

use super::{Call, CommandResult, attempt::Request, pop, prepare, sequence, work::Target};
use crate::{
    error::{Cause, Unanswered},
    node::Node,
};

/// Where and how `command` goes, if its first attempt is no more than sending it.
#[inline(always)]
pub(super) fn plan<'a>(
    call: &Call<'a>,
    command: &Command<'_>,
) -> Option<(Cow<'a, Arc<Node>>, Way)> {
    let (router, commands) = (&call.pool.router, slice::from_ref(command));
    if (call.options.reads_replicas && !command.is_write())
        || !prepare::is_ready(call, command)
        || pop::is_plain_pop(call, command)
        || tracing::span_enabled!(Level::DEBUG)
    {
        return None;
    }
    let node = router.primary_now(router.slot_of(commands).ok()?)?;
    match plan::next(commands, &call.allowed(&node.server)).1 {
        _ if node.server.outages.any() => None,
        Way::Wait => None,
        Way::Native if node.lane_would_pass() => None,
        // That is a fallback, which is counted or refused.
        Way::Bare if call.protects() => None,
        way => Some((node, way)),
    }
}

/// Goes on from a first attempt whose `ending` is not simply the answer.
pub(super) fn resume<'f>(
    call: &'f mut Call<'_>,
    node: &'f Arc<Node>,
    request: &'f Request<'f>,
    ending: Result<Bytes, Unanswered>,
) -> BoxFuture<'f, CommandResult> {
    Box::pin(async move {
        let mut answer = [None];
        sequence::resume(call, &Target::at(node), request, ending, &mut answer).await;
        match answer {
            [Some(answer)] => answer,
            // Its server has turned out to be part of a cluster, where it must be split.
            [None] => run(call, &request.commands[0]).await,
        }
    })
}

/// Runs a command that has no [`plan`].
pub(super) fn run<'f>(
    call: &'f mut Call<'_>,
    command: &'f Command<'f>,
) -> BoxFuture<'f, CommandResult> {
    if pop::is_plain_pop(call, command) {
        return pop::run_plain(call, command);
    }
    Box::pin(async move {
        let mut answer = [None];
        call.in_span(call.operation, slice::from_ref(command), &mut answer).await;
        answer[0].take().unwrap_or_else(|| Err(call.fail(Cause::Closed)))
    })
}
