//! Work that goes on when its caller stops waiting.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tracing::Instrument;

/// Runs `work` as part of the caller, so that it has the caller's task-locals and its panic is the
/// caller's. If this is dropped first, the work moves to a task of its own.
pub(super) fn outlive(work: impl Future<Output = ()> + Send + 'static) -> impl Future<Output = ()> {
    Outlive(Some(Box::pin(work.in_current_span())))
}

struct Outlive(Option<BoxFuture<'static, ()>>);

impl Future for Outlive {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        // Taken out while it runs, so that work which has panicked is not spawned by our drop.
        let Some(mut work) = self.0.take() else { return Poll::Ready(()) };
        let poll = work.as_mut().poll(cx);
        self.0 = poll.is_pending().then_some(work);
        poll
    }
}

impl Drop for Outlive {
    fn drop(&mut self) {
        if let (Some(work), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
            runtime.spawn(work);
        }
    }
}
