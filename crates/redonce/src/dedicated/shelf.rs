//! A node's dedicated connections: lent to one borrower at a time, and kept ready between.

use std::{
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Instant,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Cause, clock,
    error::{Fault, is_read_only},
    link::{Miss, Price},
    net::Conn,
    observe::Held,
    pool::{Gate, Site, Upkeep},
};

struct Idle {
    conn: Conn,
    generation: u64,
    _counted: Held,
}

pub(crate) struct Shelf {
    site: Arc<Site>,
    gate: Gate,
    /// The most recently used last. `None` once closed.
    idle: Mutex<Option<Vec<Idle>>>,
    upkeep: Upkeep,
}

/// One of the node's `max_connections`, until it is dropped.
struct Permit(Arc<Shelf>);

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.gate.leave(1);
    }
}

/// A connection on loan. It goes back only if it is `clean`, so any future that uses it can be dropped.
pub(crate) struct Borrowed {
    conn: Option<Conn>,
    /// Whether it has no reply outstanding and no state of its borrower's.
    pub(crate) clean: bool,
    generation: u64,
    since: Instant,
    permit: Permit,
    _counted: Held,
}

impl Shelf {
    pub(crate) fn new(site: Arc<Site>) -> Arc<Self> {
        let gate = Gate::new(site.env.settings.max_connections);
        Arc::new(Self { site, gate, idle: Mutex::new(Some(Vec::new())), upkeep: Upkeep::default() })
    }

    pub(crate) async fn borrow(self: &Arc<Self>, deadline: Instant) -> Result<Borrowed, Miss> {
        let (site, ended) = (&self.site, |cause| Miss::ended(cause, None));
        self.start_upkeep();
        // Asked twice, so that a probe does not spend its place waiting for the pool.
        drop(site.breaker.admit().ok_or(ended(Cause::BreakerOpen))?);
        std::mem::forget(self.gate.enter(1, site, deadline).await.map_err(ended)?);
        let permit = Permit(self.clone());
        let pass = site.breaker.admit().ok_or(ended(Cause::BreakerOpen))?;

        // A probe is over before its command blocks, so it needs an answer of its own.
        let test = site.env.settings.test_on_borrow || pass.is_probe();
        let (generation, ready) = (site.generation.load(Relaxed), self.ready_conn(test));
        let (conn, answered) =
            match clock::until(deadline, ready).await.ok_or(ended(Cause::Deadline))? {
                Ok(ready) => ready,
                Err(fault) => {
                    site.unreachable(&fault, true);
                    return Err(Miss::NotRun(fault, Price::Backoff));
                }
            };
        if answered {
            pass.success();
        }
        if conn.clustered && !site.place.is_routed() {
            return Err(Miss::Reroute);
        }
        let _counted = site.env.observer.used.hold();
        Ok(Borrowed {
            conn: Some(conn),
            clean: true,
            generation,
            since: clock::now(),
            permit,
            _counted,
        })
    }

    /// A connection, and whether the server has just answered on it. One under test is off the
    /// shelf, so if this future is dropped it is closed.
    async fn ready_conn(&self, test: bool) -> Result<(Conn, bool), Fault> {
        while let Some(Idle { mut conn, .. }) = self.take(Vec::pop) {
            if !test || self.answers(&mut conn).await {
                return Ok((conn, test));
            }
            // Its neighbours took the same path, and testing each would cost a timeout each.
            self.idle.lock().iter_mut().for_each(Vec::clear);
        }
        Ok((self.dial().await?, true))
    }

    fn take(&self, mut pick: impl FnMut(&mut Vec<Idle>) -> Option<Idle>) -> Option<Idle> {
        loop {
            let idle = pick(self.idle.lock().as_mut()?)?;
            if idle.generation == self.site.generation.load(Relaxed) && idle.conn.is_quiet() {
                return Some(idle);
            }
        }
    }

    fn put(&self, conn: Conn, generation: u64) {
        let env = &self.site.env;
        if let Some(idle) =
            self.idle.lock().as_mut().filter(|idle| idle.len() < env.settings.max_idle as usize)
        {
            idle.push(Idle { conn, generation, _counted: env.observer.idle.hold() });
        }
    }

    async fn answers(&self, conn: &mut Conn) -> bool {
        let ping =
            tokio::time::timeout(self.site.env.settings.command_timeout, conn.request(&[b"PING"]));
        matches!(ping.await, Ok(Ok(_)))
    }

    /// On the pool's runtime, which then watches the socket.
    async fn dial(&self) -> Result<Conn, Fault> {
        let site = self.site.clone();
        let task = AbortOnDropHandle::new(self.site.env.spawn(async move { site.dial().await }));
        task.await.unwrap_or_else(|_| Err(Cause::Closed.into()))
    }

    /// Dials until `min_idle` connections are ready, as far as `max_connections` allows.
    pub(crate) async fn top_up(self: &Arc<Self>) -> Result<(), Fault> {
        self.start_upkeep();
        let settings = &self.site.env.settings;
        for _ in 0..settings.min_idle {
            let Some(_permit) = self.gate.try_enter(1) else { break };
            let idle = self.idle.lock().as_ref().map_or(usize::MAX, Vec::len);
            if idle >= settings.min_idle as usize
                || idle + self.gate.in_use() > settings.max_connections as usize
            {
                break;
            }
            let generation = self.site.generation.load(Relaxed);
            self.put(self.dial().await?, generation);
        }
        Ok(())
    }

    async fn test_idle(&self) {
        let count = self.idle.lock().as_ref().map_or(0, Vec::len);
        for _ in 0..count {
            let Some(_permit) = self.gate.try_enter(1) else { return };
            let oldest = |idle: &mut Vec<Idle>| (!idle.is_empty()).then(|| idle.remove(0));
            let Some(Idle { mut conn, generation, .. }) = self.take(oldest) else { return };
            if self.answers(&mut conn).await {
                self.put(conn, generation);
            }
        }
    }

    fn start_upkeep(self: &Arc<Self>) {
        let settings = &self.site.env.settings;
        if settings.test_while_idle || settings.min_idle > 0 {
            self.upkeep.ensure(&self.site.env, || keep(Arc::downgrade(self), settings.idle_check));
        }
    }

    pub(crate) fn close(&self) {
        self.idle.lock().take();
    }
}

async fn keep(shelf: Weak<Shelf>, period: std::time::Duration) {
    loop {
        tokio::time::sleep(period).await;
        let Some(shelf) = shelf.upgrade() else { return };
        if shelf.site.env.settings.test_while_idle {
            shelf.test_idle().await;
        }
        // A failure shows at the next borrow, to someone who can act on it.
        let _ = shelf.top_up().await;
    }
}

impl Borrowed {
    pub(crate) fn site(&self) -> &Arc<Site> {
        &self.permit.0.site
    }

    /// Whether its server is still the one that its node stands for.
    pub(crate) fn is_current(&self) -> bool {
        self.generation == self.site().generation.load(Relaxed)
    }

    /// For a borrower that reads and writes by itself. The connection is closed afterwards.
    pub(crate) fn raw(&mut self) -> Option<&mut Conn> {
        self.clean = false;
        self.conn.as_mut()
    }

    /// Sends `request` and reads `count` replies by `end`. After a failure, or if this future is
    /// dropped, the connection is closed and every later exchange fails.
    pub(crate) async fn exchange(
        &mut self,
        request: &[u8],
        count: usize,
        end: Instant,
        writes: bool,
    ) -> Result<Vec<Bytes>, Miss> {
        let Some(mut conn) = self.conn.take().filter(|conn| self.is_current() && conn.is_quiet())
        else {
            let fault = Fault::new(Cause::ConnectionLost, "the dedicated connection is closed");
            return Err(Miss::NotRun(fault, Price::Backoff));
        };
        let before = conn.written();
        conn.out.extend_from_slice(request);
        let read_all = async {
            let mut replies = Vec::with_capacity(count);
            while replies.len() < count {
                replies.push(conn.reply().await?);
            }
            std::io::Result::Ok(replies)
        };
        let site = self.permit.0.site.clone();
        let fault = match site.env.stop.run_until_cancelled(clock::until(end, read_all)).await {
            Some(Some(Ok(replies))) => {
                let demoted =
                    |reply: &Bytes| redonce_core::resp::error_text(reply).is_some_and(is_read_only);
                if replies.iter().any(demoted) {
                    site.demoted();
                }
                self.conn = Some(conn);
                return Ok(replies);
            }
            Some(Some(Err(error))) => Fault::new(Cause::ConnectionLost, error),
            Some(None) => {
                site.env.observer.timed_out(Cause::CommandTimeout);
                site.breaker.failure();
                Cause::CommandTimeout.into()
            }
            None => Cause::Closed.into(),
        };
        conn.discard_unsent();
        site.place.suspect();
        Err(if writes && conn.written() > before {
            Miss::unknown(fault, None)
        } else {
            Miss::NotRun(fault, Price::Budget)
        })
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let shelf = &self.permit.0;
        shelf.site.env.observer.use_time.record(clock::now() - self.since);
        if let Some(conn) = self.conn.take().filter(|_| self.clean) {
            shelf.put(conn, self.generation);
        }
    }
}
