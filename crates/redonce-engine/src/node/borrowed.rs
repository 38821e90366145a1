//! A dedicated connection on checkout, and one exchange of requests and replies on it.

use std::{
    future::poll_fn,
    sync::{Arc, Weak},
    time::Instant,
};

use bytes::Bytes;
use redonce_core::{
    resp::Frames,
    session::{BoundRequest, Ending, SessionEvent, Ticket},
    unanswered::{Fate, Price},
    watch::Learned,
};
use tokio_util::sync::CancellationToken;

use super::{Node, Server, connection_pool::Checkout};
use crate::{
    clock,
    error::{Cause, Reason},
    link::BoundLink,
    net::Conn,
    observe::Held,
};

/// It goes back only if it is `clean`, so any future that uses it can be dropped.
pub(crate) struct Borrowed {
    link: Option<Box<BoundLink>>,
    /// It stays with the connection from one borrower to the next.
    pub(crate) learned: Learned,
    /// Whether it has no reply outstanding and no state of its borrower's.
    pub(crate) clean: bool,
    generation: u64,
    since: Instant,
    checkout: Checkout,
    node: Weak<Node>,
    _counted: Held,
}

impl Borrowed {
    pub(super) fn new(
        mut conn: Conn,
        generation: u64,
        checkout: Checkout,
        node: Weak<Node>,
    ) -> Self {
        let _counted = checkout.server().env.observer.used.hold();
        Self {
            learned: std::mem::take(&mut conn.learned),
            link: Some(BoundLink::new(conn, Some(checkout.server().clone())).into()),
            clean: true,
            generation,
            since: clock::now(),
            checkout,
            node,
            _counted,
        }
    }

    pub(crate) fn server(&self) -> &Arc<Server> {
        self.checkout.server()
    }

    pub(crate) fn node(&self) -> Option<Arc<Node>> {
        self.node.upgrade()
    }

    /// Every later exchange fails.
    pub(crate) fn close(&mut self) {
        self.link = None;
    }

    /// Whether its server is still the one that its node stands for.
    pub(crate) fn is_current(&self) -> bool {
        self.generation == *self.server().generation.borrow()
    }

    /// For a borrower that listens to the server. The connection does not go back to the pool.
    pub(crate) fn take_link(&mut self) -> Option<Box<BoundLink>> {
        self.link.take()
    }

    /// After a failure, or if this future is dropped, the connection is closed and every later
    /// exchange fails.
    pub(crate) async fn exchange(
        &mut self,
        it: &BoundRequest<'_>,
    ) -> Result<Vec<Bytes>, Fate<Reason>> {
        self.send(it, None).await
    }

    /// The same for one blocking command, which its call can send again. A failover ends its
    /// blocking as a shutdown does, and so does `given_up`.
    pub(crate) async fn block(
        &mut self,
        it: &BoundRequest<'_>,
        given_up: &CancellationToken,
    ) -> Result<Vec<Bytes>, Fate<Reason>> {
        self.send(it, Some(given_up)).await
    }

    async fn send(
        &mut self,
        it: &BoundRequest<'_>,
        given_up: Option<&CancellationToken>,
    ) -> Result<Vec<Bytes>, Fate<Reason>> {
        let closed = || {
            let reason = Reason::new(Cause::ConnectionLost, "the dedicated connection is closed");
            Fate::NotRun(reason, Price::Backoff)
        };
        let mut link = self.link.take().filter(|_| self.is_current()).ok_or_else(closed)?;
        if it.replies == 0 {
            self.link = Some(link);
            return Ok(Vec::new());
        }
        let ticket = link.submit(it).ok_or_else(closed)?;

        let (server, mut released) = (self.server().clone(), false);
        let mut generation = server.generation.subscribe();
        let moved = generation.wait_for(|&now| given_up.is_some() && now != self.generation);
        let (closing, given_up) = (&server.env.closing, given_up.unwrap_or(&server.env.closing));
        let interrupted = async {
            tokio::select! { () = closing.cancelled() => {}, () = given_up.cancelled() => {}, _ = moved => {} }
        };
        let waited = async {
            tokio::select! {
                biased;
                ending = wait(&server, &mut link, ticket) => return Ok(ending),
                () = interrupted, if !it.blocks.is_zero() => released = true,
            }
            // Closing only our side ends a blocking command, and a reply on its way still arrives.
            let last_words = async {
                if let Some(conn) = link.conn() {
                    // If this fails, so does the next read.
                    let _ = conn.shut_down().await;
                }
                wait(&server, &mut link, ticket).await
            };
            let end = clock::after(clock::now(), it.timeout);
            clock::until(end, last_words).await.ok_or(Cause::CommandTimeout)
        };
        let result = server.env.stop.run_until_cancelled(clock::until(it.deadline, waited)).await;
        let ending =
            match result.map_or(Err(Cause::Closed), |it| it.unwrap_or(Err(Cause::Deadline))) {
                Ok(ending) => ending,
                Err(cause) => {
                    let unknown = || Err(Fate::Unknown(cause.into()).into());
                    link.give_up(ticket, cause.into()).unwrap_or_else(unknown)
                }
            };
        let (mut reason, may_have_run) = match ending.map_err(|it| it.fate) {
            Ok(replies) => {
                if !released {
                    self.link = Some(link);
                }
                return Ok(if it.replies == 1 { vec![replies] } else { Frames(replies).collect() });
            }
            Err(Fate::Unknown(reason)) => (reason, true),
            Err(Fate::NotRun(reason, _)) => (reason, false),
            Err(_) => (Cause::CommandTimeout.into(), false),
        };
        link.discard_unsent();
        report(&server, &mut link);

        // A restart breaks every blocked connection at once, and none of them was a load.
        let was_idle = reason.cause == Cause::ConnectionLost && !it.blocks.is_zero();
        let price = if was_idle { Price::Backoff } else { Price::Budget };
        // A pop in the instant before the server saw our close is not answered. After a failover
        // that is on data which is thrown away, but at a shutdown it is a write that may have run.
        if (closing.is_cancelled() || given_up.is_cancelled()) && !it.blocks.is_zero() {
            reason = Cause::Closed.into();
        } else if released && link.hung_up {
            return Err(Fate::Displaced);
        }
        if reason.cause != Cause::Closed {
            server.locator.suspect();
        }
        Err(if may_have_run { Fate::Unknown(reason) } else { Fate::NotRun(reason, price) })
    }
}

async fn wait(server: &Server, link: &mut BoundLink, ticket: Ticket) -> Ending<Reason> {
    poll_fn(|cx| {
        let ending = link.poll_ending(ticket, cx);
        report(server, link);
        ending
    })
    .await
}

/// Passes on what the session has found out about the server. That a dedicated connection broke
/// says little about it.
fn report(server: &Server, link: &mut BoundLink) {
    for event in link.events.drain(..) {
        match event {
            SessionEvent::Lost(reason) if reason.cause == Cause::CommandTimeout => {
                server.env.observer.timed_out(reason.cause);
                server.breaker.failure();
            }
            SessionEvent::Stalled(stall, outcome) => {
                server.env.observer.stalled(&server.name(), &stall, outcome);
            }
            SessionEvent::Demoted => server.demoted(),
            _ => {}
        }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        self.server().env.observer.use_time.record(clock::now() - self.since);
        if self.clean
            && let Some(mut conn) = self.link.take().and_then(|link| link.into_conn())
        {
            conn.learned = std::mem::take(&mut self.learned);
            self.checkout.give_back(conn, self.generation);
        }
    }
}
