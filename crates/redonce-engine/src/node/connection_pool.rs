//! A node's dedicated connections: lent to one borrower at a time, and kept ready between.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Waker},
    time::Instant,
};

use parking_lot::Mutex;
use redonce_core::unanswered::{Fate, Price};
use tokio_util::task::AbortOnDropHandle;

use super::{Limiter, Server};
use crate::{
    clock,
    env::Upkeep,
    error::{Cause, Reason, Unanswered},
    link::{BoundLink, Link},
    net::Conn,
    observe::Held,
};

struct Idle {
    conn: Conn,
    generation: u64,
    _counted: Held,
}

pub(crate) struct ConnectionPool {
    server: Arc<Server>,
    limiter: Limiter,
    /// The most recently used last. `None` once closed.
    idle: Mutex<Option<VecDeque<Idle>>>,
    upkeep: Upkeep,
}

/// One of the node's `max_connections`, until it is dropped.
pub(super) struct Checkout(Arc<ConnectionPool>);

impl Checkout {
    pub(super) fn server(&self) -> &Arc<Server> {
        &self.0.server
    }

    pub(super) fn give_back(&self, conn: Conn, generation: u64) {
        self.0.put(conn, generation);
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        self.0.limiter.leave(1);
    }
}

impl ConnectionPool {
    pub(crate) fn new(server: Arc<Server>) -> Arc<Self> {
        let limiter = Limiter::new(server.env.settings.max_connections, "`max_connections`");
        Arc::new(Self {
            server,
            limiter,
            idle: Mutex::new(Some(VecDeque::new())),
            upkeep: Upkeep::default(),
        })
    }

    /// A connection with its generation. `shared` is the node's main link.
    pub(super) async fn borrow(
        self: &Arc<Self>,
        shared: &Link,
        deadline: Instant,
    ) -> Result<(Conn, u64, Checkout), Unanswered> {
        let (server, ended) = (&self.server, |reason| Fate::NotRun(reason, Price::Never));
        let admit = || server.breaker.admit().ok_or(ended(Cause::BreakerOpen.into()));
        self.start_upkeep();
        // Asked twice, so that a probe does not spend its place waiting for the pool.
        drop(admit()?);
        std::mem::forget(self.limiter.enter(1, server, deadline).await.map_err(ended)?);
        let (checkout, pass) = (Checkout(self.clone()), admit()?);

        // A probe is over before its command blocks, so it needs an answer of its own.
        let test = server.env.settings.test_on_borrow || pass.is_probe();
        let (generation, ready) = (*server.generation.borrow(), self.ready_conn(test));
        let (conn, answered) =
            match clock::until(deadline, ready).await.ok_or(ended(Cause::Deadline.into()))? {
                Ok(ready) => ready,
                Err(reason) => {
                    server.unreachable(&reason, !shared.is_connected());
                    return Err(Fate::NotRun(reason, Price::Backoff).into());
                }
            };
        if answered {
            pass.success();
        }
        if conn.clustered && !server.routed {
            return Err(Fate::Displaced.into());
        }
        Ok((conn, generation, checkout))
    }

    /// A connection, and whether the server has just answered on it. One under test is off the
    /// pool, so if this future is dropped it is closed.
    async fn ready_conn(&self, test: bool) -> Result<(Conn, bool), Reason> {
        while let Some(Idle { conn, .. }) = self.take(VecDeque::pop_back) {
            let ready = if test { self.ping(conn).await } else { Some(conn) };
            if let Some(conn) = ready {
                return Ok((conn, test));
            }
            // Its neighbours took the same path, and testing each would cost a timeout each.
            if let Some(idle) = self.idle.lock().as_mut() {
                idle.clear();
            }
        }
        Ok((self.dial().await?, true))
    }

    fn take(&self, mut pick: impl FnMut(&mut VecDeque<Idle>) -> Option<Idle>) -> Option<Idle> {
        loop {
            let mut idle = pick(self.idle.lock().as_mut()?)?;
            let is_current = idle.generation == *self.server.generation.borrow()
                && idle.conn.renewal(&mut Context::from_waker(Waker::noop())).is_none();
            if is_current && idle.conn.is_quiet() {
                return Some(idle);
            }
        }
    }

    fn put(&self, conn: Conn, generation: u64) {
        let env = &self.server.env;
        if let Some(idle) =
            self.idle.lock().as_mut().filter(|idle| idle.len() < env.settings.max_idle as usize)
        {
            idle.push_back(Idle { conn, generation, _counted: env.observer.idle.hold() });
        }
    }

    /// Gives the connection back if it answers.
    async fn ping(&self, conn: Conn) -> Option<Conn> {
        let timeout = self.server.env.settings.command_timeout;
        let mut link = BoundLink::new(conn, None);
        link.ask(b"*1\r\n$4\r\nPING\r\n", 1, timeout).await.ok()?;
        link.into_conn()
    }

    /// On the pool's runtime, which then watches the socket.
    async fn dial(&self) -> Result<Conn, Reason> {
        let server = self.server.clone();
        let task =
            AbortOnDropHandle::new(self.server.env.spawn(async move { server.dial().await }));
        task.await.unwrap_or_else(|_| Err(Cause::Closed.into()))
    }

    /// Dials until `min_idle` connections are ready, as far as `max_connections` allows.
    pub(crate) async fn top_up(self: &Arc<Self>) -> Result<(), Reason> {
        self.start_upkeep();
        let settings = &self.server.env.settings;
        for _ in 0..settings.min_idle {
            let Some(_permit) = self.limiter.try_enter(1) else { break };
            let idle = self.idle.lock().as_ref().map_or(usize::MAX, VecDeque::len);
            if idle >= settings.min_idle as usize
                || idle + self.limiter.in_use() > settings.max_connections as usize
            {
                break;
            }
            let generation = *self.server.generation.borrow();
            self.put(self.dial().await?, generation);
        }
        Ok(())
    }

    async fn test_idle(&self) {
        let count = self.idle.lock().as_ref().map_or(0, VecDeque::len);
        for _ in 0..count {
            let Some(_permit) = self.limiter.try_enter(1) else { return };

            let Some(Idle { conn, generation, .. }) = self.take(VecDeque::pop_front) else {
                return;
            };
            if let Some(conn) = self.ping(conn).await {
                self.put(conn, generation);
            }
        }
    }

    fn start_upkeep(self: &Arc<Self>) {
        let settings = &self.server.env.settings;
        if settings.test_while_idle || settings.min_idle > 0 {
            self.upkeep.ensure(&self.server.env, || {
                clock::every(settings.idle_check, Arc::downgrade(self), Self::maintain)
            });
        }
    }

    async fn maintain(self: Arc<Self>) {
        if self.server.env.settings.test_while_idle {
            self.test_idle().await;
        }
        // A failure shows at the next borrow, to someone who can act on it.
        let _ = self.top_up().await;
    }

    pub(crate) fn close(&self) {
        self.idle.lock().take();
    }
}
