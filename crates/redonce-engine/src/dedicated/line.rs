//! A dedicated connection on which the server also speaks unasked.

use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use tokio::time::Sleep;

use crate::{
    clock,
    error::{CallError, Cause, Reason},
    handle::Handle,
    link::BoundLink,
    node::Borrowed,
};

/// How often a quiet connection looks whether its server was replaced.
const TICK: Duration = Duration::from_millis(500);

/// It ends when it breaks, when it leaves a request unanswered, and when its server is replaced.
/// Only its owner can tell a reply from a push, so the owner calls [`answered`](Self::answered).
pub(super) struct Line<T> {
    link: Box<BoundLink>,
    /// Keeps the connection's place in its pool.
    pub(super) borrowed: Borrowed,
    pub(super) client: Handle,
    /// The requests that wait for their reply. `None` is one whose reply nobody wants.
    asked: VecDeque<Option<T>>,
    /// When it last had a frame.
    heard: Instant,
    /// Whether it is pinged when quiet.
    pub(super) pings: bool,
    tick: Pin<Box<Sleep>>,
}

impl<T> Line<T> {
    /// Borrows a connection to the primary that has `key`, or to any. A request on it may meet
    /// silence for as long as `patience`.
    pub(super) async fn open(
        client: Handle,
        key: Option<Bytes>,
        patience: Duration,
    ) -> Result<Self, Box<CallError>> {
        let mut borrowed = client.call().borrow(key.as_deref()).await?;
        let mut link = borrowed.take_link().expect("it was borrowed just now");
        link.listen(patience);
        Ok(Self {
            link,
            borrowed,
            asked: VecDeque::new(),
            heard: clock::now(),
            pings: client.pool.env.settings.test_while_idle,
            tick: Box::pin(tokio::time::sleep(tick(&client))),
            client,
        })
    }

    /// Queues a request, which is written when the line is next polled.
    pub(super) fn ask(&mut self, args: &[&[u8]], purpose: Option<T>) {
        self.asked.push_back(purpose);
        self.link.submit_listening(args);
    }

    pub(super) fn is_answered(&self) -> bool {
        self.asked.is_empty()
    }

    /// What the next reply is for.
    pub(super) fn awaited(&self) -> Option<&T> {
        self.asked.front()?.as_ref()
    }

    /// What each reply that is still to come is for.
    pub(super) fn unanswered(&self) -> impl Iterator<Item = &T> {
        self.asked.iter().flatten()
    }

    /// Notes that the last frame was a reply, and says what for.
    pub(super) fn answered(&mut self) -> Option<T> {
        self.link.handle_answer();
        self.asked.pop_front().flatten()
    }

    /// The next frame. After an error the line is of no more use.
    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes, Reason>> {
        loop {
            if self.client.pool.is_closed() {
                return Poll::Ready(Err(Cause::Closed.into()));
            }
            // Before each frame, since a replaced primary may go on publishing.
            if !self.borrowed.is_current() {
                let reason = Reason::new(Cause::ConnectionLost, "its server was replaced");
                return Poll::Ready(Err(reason));
            }
            // In RESP2 the server takes no `AUTH` from a subscriber.
            if self.client.pool.env.connector.resp3
                && let Some(login) = self.link.conn().and_then(|conn| conn.renewal(cx))
            {
                self.ask(&login.auth(), None);
                continue;
            }
            if let Poll::Ready(frame) = self.link.poll_frame(cx) {
                self.heard = clock::now();
                return Poll::Ready(frame);
            }
            ready!(self.tick.as_mut().poll(cx));
            let (now, idle_check) = (clock::now(), self.client.pool.env.settings.idle_check);
            self.tick.as_mut().reset((now + tick(&self.client)).into());
            if self.pings && self.asked.is_empty() && now - self.heard >= idle_check {
                self.ask(&[b"PING"], None);
            }
        }
    }
}

pub(super) fn tick(client: &Handle) -> Duration {
    TICK.min(client.options.timeout).min(client.pool.env.settings.idle_check)
}
