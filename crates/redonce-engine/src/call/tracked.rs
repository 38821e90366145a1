//! Reads of which the server is to tell when they are out of date.

use bytes::Bytes;
use redonce_core::{
    command::Command,
    judge,
    plan::Way,
    resp::Frames,
    unanswered::{Fate, Price},
};

use super::{
    Call,
    attempt::{self, Request},
};
use crate::{error::CallError, node::Node};

/// Makes one attempt at `reads` on the invalidation listener of `node`. It gives `None` if that meets
/// a refusal, a redirect or a lost connection, which a usual call knows how to deal with.
pub(crate) async fn read_tracked(
    mut call: Call<'_>,
    node: &Node,
    reads: &[Command<'_>],
) -> Option<Result<Vec<Bytes>, Box<CallError>>> {
    call.operation = "pipeline";
    let _running = call.pool.start_call()?;
    let request = Request { tracked: true, ..Request::of(reads, &Way::Read) };
    match attempt::send(&mut call, node, &request).await.map_err(|it| it.fate) {
        Ok(replies) => {
            let replies: Vec<_> = Frames(replies).collect();
            let is_passing = |reply: &Bytes| judge::passing_error(reply, true).is_some();
            if replies.len() != reads.len() || replies.iter().any(is_passing) {
                return None;
            }
            call.returned(None, None);
            Some(Ok(replies))
        }
        // It has had its time, and a second try would only add to a busy server's work.
        Err(Fate::NotRun(reason, Price::Never)) if !reason.cause.is_final() => {
            call.count_attempt();
            let error = call.end(reason, false, &node.server);
            call.returned(Some(&error), None);
            Some(Err(error))
        }
        Err(_) => None,
    }
}
