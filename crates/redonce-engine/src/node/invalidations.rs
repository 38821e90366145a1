//! A node's connection with `CLIENT TRACKING`, on which the server says when a key that was read
//! there has changed. It speaks RESP3 whatever its pool does, since pushes need that.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use redonce_core::{
    judge,
    ledger::Refusal,
    resp,
    session::{self, Kind, SessionEvent},
};

use super::{Means, Server};
use crate::{
    clock,
    env::{Env, Upkeep},
    error::{Cause, Reason},
    link::{Host, Link},
    net::{Conn, says},
    tracking::Trust,
};

/// How long the heartbeat goes on after the last tracked read.
const LINGER: Duration = Duration::from_secs(60);
/// The least time between two heartbeats, however often the connection breaks.
const LEAST_PAUSE: Duration = Duration::from_millis(10);

pub(crate) struct InvalidationListener {
    pub(crate) link: Arc<Link>,
    host: Arc<ListenerHost>,
    heartbeat: Upkeep,
}

/// The listener as its link sees it.
struct ListenerHost {
    server: Arc<Server>,
    pulse: Mutex<Pulse>,
    /// Whether the server was a replica when the connection was made.
    replica: AtomicBool,
}

struct Pulse {
    /// That of the present connection, or else of the next.
    trust: Arc<Trust>,
    /// The shortest time between heartbeats that anyone has asked for.
    period: Duration,
    wanted_until: Instant,
    /// From when on the connection is not to be counted on, unless a heartbeat is answered.
    overdue: Option<Instant>,
    closed: bool,
}

impl InvalidationListener {
    pub(super) fn new(server: &Arc<Server>, settings: session::Settings) -> Self {
        let pulse = Pulse {
            trust: Trust::new(),
            period: LINGER,
            wanted_until: clock::now(),
            overdue: None,
            closed: false,
        };
        let host = Arc::new(ListenerHost {
            server: server.clone(),
            pulse: pulse.into(),
            replica: false.into(),
        });
        Self { link: Link::new(host.clone(), settings), host, heartbeat: Upkeep::default() }
    }

    /// Whether the server has not refused to track keys.
    pub(crate) fn is_allowed(&self) -> bool {
        !self.host.server.refusals.now().has(Means::Tracking)
    }

    /// The trust of a read that is sent now, which a heartbeat keeps up every `period`. With none,
    /// the read is better off on the usual connection, which deals with every kind of trouble.
    #[cfg_attr(not(feature = "cache"), allow(dead_code))]
    pub(crate) fn trust(&self, period: Duration, now: Instant) -> Option<Arc<Trust>> {
        let server = &self.host.server;
        let mut pulse = self.host.pulse.lock();
        if pulse.closed || !self.is_allowed() || !server.health.is_good() {
            return None;
        }
        (pulse.period, pulse.wanted_until) = (pulse.period.min(period), now + LINGER);
        self.heartbeat.ensure(&server.env, || {
            pulse.overdue = None;
            self.host.clone().beat(self.link.clone())
        });
        pulse.overdue.is_none_or(|overdue| now < overdue).then(|| pulse.trust.clone())
    }

    /// Ends the copies of what was read so far, since the server may no longer own those keys.
    pub(crate) fn distrust(&self) {
        self.host.distrust();
    }

    pub(crate) fn close(&self) {
        self.host.pulse.lock().closed = true;
        self.distrust();
    }
}

impl ListenerHost {
    fn distrust(&self) {
        let old = std::mem::replace(&mut self.pulse.lock().trust, Trust::new());
        old.end();
        self.server.presence.doubt();
    }

    /// Shows that the connection of `link` is alive, for as long as that is wanted.
    async fn beat(self: Arc<Self>, link: Arc<Link>) {
        while let Some((trust, period, sent)) = self.begin_beat() {
            // No ACL forbids `HELLO`, and it shows a primary that has become a replica.
            let hello = link.ask(Kind::Read, false, b"*1\r\n$5\r\nHELLO\r\n").await;
            self.pulse.lock().overdue = hello.is_err().then_some(sent);
            if hello.as_ref().is_ok_and(|hello| says(hello, "role", "replica"))
                && !self.replica.load(Relaxed)
            {
                self.distrust();
                link.supersede();
                self.server.locator.suspect();
            } else if hello.is_ok() {
                trust.hear(sent);
                if self.server.presence.is_doubted() {
                    self.ask_if_serving(&link).await;
                }
            }
            tokio::time::sleep(LEAST_PAUSE).await;
            clock::until(sent + period, trust.ended()).await;
        }
    }

    /// A server that is loading or busy answers `HELLO` too, and refuses `PING`.
    async fn ask_if_serving(&self, link: &Arc<Link>) {
        let sent = clock::now();
        let pong = link.ask(Kind::Read, false, b"*1\r\n$4\r\nPING\r\n").await;
        if pong.is_ok_and(|pong| judge::passing_error(&pong, true).is_none()) {
            self.server.presence.served(sent);
        }
    }

    fn begin_beat(&self) -> Option<(Arc<Trust>, Duration, Instant)> {
        let (server, now) = (&self.server, clock::now());
        let is_over =
            server.refusals.now().has(Means::Tracking) || server.env.closing.is_cancelled();
        let pulse = &mut *self.pulse.lock();
        if is_over || pulse.closed || pulse.wanted_until <= now {
            return None;
        }
        pulse.overdue.get_or_insert(now + 2 * pulse.period);
        Some((pulse.trust.clone(), pulse.period, now))
    }
}

impl Host for ListenerHost {
    fn env(&self) -> &Env {
        &self.server.env
    }

    fn connect(self: Arc<Self>) -> BoxFuture<'static, Result<Conn, Reason>> {
        Box::pin(async move {
            let server = &self.server;
            let refuse = |refusal: Refusal| {
                server.suspend(Means::Tracking, &refusal);
                Err(Reason::refused(refusal.error))
            };
            let mut conn = server.dial().await?;
            if conn.hello_unanswered {
                return refuse(Refusal::plain("the endpoint does not know HELLO"));
            }
            resp::write_command(&mut conn.out.bytes, &[b"HELLO", b"3"]);
            resp::write_command(&mut conn.out.bytes, &[b"CLIENT", b"TRACKING", b"ON"]);
            for command in ["hello", "client|tracking"] {
                let reply = tokio::time::timeout(server.env.settings.connect_timeout, conn.reply());
                let reply = reply.await.map_err(|_| Cause::ConnectTimeout)?;
                let reply = reply.map_err(|error| Reason::new(Cause::ConnectionLost, error))?;
                let Some(refusal) = Refusal::of(&reply, command) else { continue };
                if refusal.is_transient() {
                    return Err(Reason::new(Cause::Unavailable, refusal.error));
                }
                return refuse(refusal);
            }
            self.replica.store(conn.replica, Relaxed);
            Ok(conn)
        })
    }

    fn new_key(&self, slot: Option<u16>) -> Result<Vec<u8>, Refusal> {
        self.server.new_key(slot)
    }

    fn gets_pushes(&self) -> bool {
        true
    }

    fn heard(&self) {
        self.server.presence.heard();
    }

    fn report(&self, event: SessionEvent<Reason>) {
        let Env { waiters, listeners, .. } = &*self.server.env;
        match event {
            SessionEvent::Push(push) => {
                // A flush names no keys.
                let Some(keys) =
                    resp::elements(&push).and_then(|mut it| resp::elements(&it.nth(1)?))
                else {
                    waiters.forget_all();
                    return listeners.tell(None);
                };
                for key in keys {
                    let key = resp::blob(&key).unwrap_or_default();
                    waiters.changed(key);
                    listeners.tell(Some(key));
                }
            }
            SessionEvent::Ended { .. } => {
                self.distrust();
                waiters.forget_all();
            }
            SessionEvent::Lost(_) | SessionEvent::Unreachable { .. } => {
                self.server.locator.suspect()
            }
            _ => {}
        }
    }
}
