//! A proxy's life: it starts, takes new settings, and drains.

use std::{
    fmt,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use redonce_engine::{
    Handle,
    config::{Difference, difference},
};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    admin::{Endpoints, top::Collector},
    backend::{LoginHandle, Setup, Upstream},
    client::Roster,
    error::ProxyError,
    front::{Front, OpenListeners, socket},
    meters,
    settings::{Bind, ProxySettings, Settings},
};

/// How long calls have to end when the proxy stops, and clients to take their last replies.
const GRACE: Duration = Duration::from_secs(1);

/// How long a client that has just connected is still served by a proxy that has a successor.
const HANDOVER: Duration = Duration::from_millis(100);

/// Starts a proxy on the present Tokio runtime, and returns once it listens. Redis need not be up.
pub async fn start(settings: Settings) -> Result<Proxy, ProxyError> {
    let ProxySettings { admin, reuse_port, top, max_buffered_bytes, .. } = settings.proxy.clone();
    if admin.is_some() {
        meters::record_metrics();
    }
    let upstream = Upstream::new(Handle::new(settings.config.clone())?, &settings).into();
    let setup = Arc::new(Setup { settings, upstream });
    if reuse_port {
        check_takeover(&setup).await?;
    }
    let stopped = CancellationToken::new();
    let latest = watch::Sender::new(setup.clone());
    let top =
        (top && admin.is_some()).then(|| Collector::start(latest.subscribe(), stopped.clone()));
    let mut proxy = Proxy {
        front: Front::new(top, Roster::new(max_buffered_bytes as usize)).into(),
        listeners: OpenListeners::default(),
        setup: latest,
        retired: Vec::new(),
        stopped,
    };

    // First, since the listeners may take a socket over from a proxy that runs.
    let mut admin_socket = None;
    if let Some(bind @ Bind::Tcp(address)) = &admin {
        let socket = socket::bind_tcp(address, reuse_port).await;
        admin_socket =
            Some((bind, socket.map_err(|error| ProxyError::Listen(bind.clone(), error))?));
    }
    proxy.listeners.apply(&proxy.front, &setup).await?;
    if let Some((bind, socket)) = admin_socket {
        let draining = proxy.front.draining.clone();
        // On a shared port, a probe is meant for the proxy that takes over.
        let end = if reuse_port { draining.clone() } else { proxy.stopped.clone() };
        let endpoints =
            Endpoints { setup: proxy.setup.subscribe(), top: proxy.front.top.clone(), draining };
        endpoints.serve(socket, end).map_err(|error| ProxyError::Listen(bind.clone(), error))?;
    }
    Ok(proxy)
}

/// A proxy that can't use Redis must take no clients from one that runs.
async fn check_takeover(setup: &Setup) -> Result<(), ProxyError> {
    for listener in &setup.settings.listeners {
        if socket::is_taken(&listener.listen).await {
            // Asked twice, since in a cluster the first answer may be about one dead node.
            if setup.ready().await.is_err() {
                setup.ready().await.map_err(ProxyError::NoTakeover)?;
            }
            break;
        }
    }
    Ok(())
}

/// A running proxy. End it with [`drain`](Self::drain). If it is dropped instead, it stops
/// listening, and closes each client once the call that is under way has been answered.
#[must_use = "a proxy stops when it is dropped"]
pub struct Proxy {
    front: Arc<Front>,
    listeners: OpenListeners,
    setup: watch::Sender<Arc<Setup>>,
    /// The logins from before reloads, which a client may still hold.
    retired: Vec<Weak<LoginHandle>>,
    /// Ends the admin port and `top`'s collector.
    stopped: CancellationToken,
}

impl Proxy {
    /// Where it listens, with the ports that the system has picked.
    pub fn addresses(&self) -> impl Iterator<Item = &Bind> {
        self.listeners.addresses()
    }

    /// Takes new settings, whole or not at all. Clients stay connected, unless their listener is
    /// gone or asks for other TLS. A change of `admin`, `reuse_port`, `threads` or `top` is left
    /// out, with a warning.
    pub async fn reload(&mut self, mut settings: Settings) -> Result<(), ProxyError> {
        let old = self.setup.borrow().clone();
        let unapplied = keep_fixed(&old.settings.proxy, &mut settings.proxy);
        let keeps_cache = settings.cached == old.settings.cached;
        let keeps_upstream = match difference(&old.settings.config, &settings.config) {
            Difference::Place(key) => return Err(ProxyError::NeedsRestart(key)),
            Difference::None => {
                keeps_cache && settings.proxy.max_logins == old.settings.proxy.max_logins
            }
            Difference::Settings => false,
        };
        let upstream = if keeps_upstream {
            old.upstream.clone()
        } else {
            old.upstream.succeed(&settings, keeps_cache)?.into()
        };
        let new = Arc::new(Setup { settings, upstream });
        if !keeps_upstream {
            // Asked twice, since in a cluster the first answer may be about one dead node.
            if new.ready().await.is_err() {
                match (old.ready().await, new.ready().await) {
                    (Ok(()), Err(reason)) => return Err(ProxyError::LosesRedis(reason)),
                    (_, Err(reason)) => {
                        tracing::warn!("the new settings apply untested, since {reason}")
                    }
                    _ => {}
                }
            }
            new.upstream.renew_verdicts(&old.upstream).await;
        }

        self.listeners.apply(&self.front, &new).await?;
        self.front.roster.set_max_buffered_bytes(new.settings.proxy.max_buffered_bytes as usize);
        self.setup.send_replace(new.clone());
        if !keeps_upstream {
            new.upstream.take_on_debts();
            self.retired.retain(|access| access.strong_count() > 0);
            self.retired.extend(old.upstream.accesses().iter().map(Arc::downgrade));
        }
        tracing::info!(settings = new.settings.config.to_string(), proxy = ?new.settings, "reloaded");
        for key in unapplied {
            tracing::warn!("`proxy.{key}` has changed, and that needs a restart");
        }
        Ok(())
    }

    /// Stops listening, and ends every client without losing a reply. Says whether they all finished
    /// within the time of the setting `drain`.
    pub async fn drain(self) -> bool {
        let Front { roster, draining, tasks, .. } = &*self.front;
        let setup = self.setup.borrow().clone();
        draining.cancel();
        tasks.close();
        if setup.settings.proxy.reuse_port {
            let _ = tokio::time::timeout(HANDOVER, tasks.wait()).await;
        }
        roster.announce(&roster.draining);
        // A client that waits for a job has no work to finish, and might wait for ever.
        let finished = async {
            while !roster.is_only_waiting() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let drained = tokio::time::timeout(setup.settings.proxy.drain, finished).await.is_ok();
        setup.upstream.debts.settle(Instant::now() + GRACE).await;
        roster.announce(&roster.stopping);
        // The calls that are left are ended, not dropped: each has its true outcome to pass on.
        let mut all = setup.upstream.accesses();
        all.extend(self.retired.iter().filter_map(Weak::upgrade));
        join_all(all.iter().map(|access| access.handle.shutdown(GRACE))).await;
        let _ = tokio::time::timeout(2 * GRACE, tasks.wait()).await;
        drained
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.front.draining.cancel();
        self.front.roster.announce(&self.front.roster.stopping);
        self.stopped.cancel();
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.addresses().collect();
        f.debug_struct("Proxy").field("addresses", &addresses).finish_non_exhaustive()
    }
}

/// Puts back the settings that a running proxy can't change, and names those that differed.
fn keep_fixed(old: &ProxySettings, new: &mut ProxySettings) -> Vec<&'static str> {
    fn keep<T: Clone + PartialEq>(old: &T, new: &mut T) -> bool {
        std::mem::replace(new, old.clone()) != *old
    }
    let changes = [
        ("admin", keep(&old.admin, &mut new.admin)),
        ("reuse_port", keep(&old.reuse_port, &mut new.reuse_port)),
        ("threads", keep(&old.threads, &mut new.threads)),
        ("top", keep(&old.top, &mut new.top)),
    ];
    changes.into_iter().filter_map(|(key, changed)| changed.then_some(key)).collect()
}
