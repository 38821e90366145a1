//! Finds the primary through sentinels, and follows it through failovers.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use redonce_core::{backoff::Backoff, ledger::plain_text, resp};
use tokio::sync::watch;

use super::fixed::Fixed;
use crate::{
    clock,
    config::{Address, ReadFrom},
    env::{Env, Upkeep},
    error::{Cause, Reason},
    net::{Conn, Connector},
    node::{Node, Place, Site},
};

/// How often a sentinel that has announced nothing is asked again.
const POLL: Duration = Duration::from_secs(2);
/// How long a silent sentinel's word stands against the others'. It may have been the only one
/// to know of a failover.
const MEMORY: Duration = Duration::from_secs(15);

/// What one sentinel last said.
struct View {
    /// Rises with each failover. The highest wins, since a sentinel that lags names a server
    /// that still says it is the primary.
    epoch: u64,
    primary: Address,
    replicas: Vec<Address>,
    heard: Instant,
}

pub(crate) struct Sentinel {
    env: Arc<Env>,
    sentinels: Vec<Address>,
    /// For each sentinel, what it said or why it has said nothing.
    views: Mutex<Vec<Option<Result<View, Reason>>>>,
    primary: watch::Sender<Option<Address>>,
    pub(super) node: OnceLock<Weak<Node>>,
    replicas: Mutex<Vec<Arc<Node>>>,
    upkeep: Upkeep,
}

impl Sentinel {
    pub(super) fn new(env: &Arc<Env>) -> Arc<Self> {
        let sentinels: Vec<_> =
            env.config.server.sentinels.iter().filter_map(|node| Address::parse(node)).collect();
        Arc::new(Self {
            env: env.clone(),
            views: Mutex::new(sentinels.iter().map(|_| None).collect()),
            sentinels,
            primary: watch::Sender::new(None),
            node: OnceLock::new(),
            replicas: Mutex::default(),
            upkeep: Upkeep::default(),
        })
    }

    fn master(&self) -> &str {
        self.env.config.server.master.as_deref().unwrap_or_default()
    }

    fn primary(&self) -> Option<Address> {
        self.primary.borrow().clone()
    }

    pub(super) fn replicas(&self) -> Vec<Arc<Node>> {
        self.replicas.lock().clone()
    }

    /// A connection to the server that the sentinels name, once it has agreed that it is the primary.
    async fn connect_to_primary(self: &Arc<Self>) -> Result<Conn, Reason> {
        let this = self.clone();
        self.upkeep.ensure(&self.env, || async move {
            join_all((0..this.sentinels.len()).map(|index| this.follow(index))).await;
        });
        let mut changes = self.primary.subscribe();
        let address = loop {
            if let Some(address) = changes.borrow_and_update().clone() {
                break address;
            } else if self.views.lock().iter().all(Option::is_some) {
                return Err(self.silence().unwrap_or(Cause::ConnectFailed.into()));
            }
            let _ = changes.changed().await;
        };

        let mut conn = self.env.connector.connect(&address).await?;
        let reply = conn.request(&[b"ROLE"]).await;
        let reply = reply.map_err(|error| Reason::new(Cause::ConnectFailed, error))?;
        // An ACL may forbid ROLE. A replica then gives itself away by refusing the ledger.
        match resp::elements(&reply).and_then(|mut parts| text(&parts.next()?)).as_deref() {
            Some("master") | None => Ok(conn),
            Some(_) => Err(Reason::new(Cause::Unavailable, "ROLE says that it is not the primary")),
        }
    }

    /// The most telling reason why no sentinel has named the primary.
    fn silence(&self) -> Option<Reason> {
        let views = self.views.lock();
        let reasons = views
            .iter()
            .zip(&self.sentinels)
            .filter_map(|(view, at)| Some((view.as_ref()?.as_ref().err()?, at)));
        let (reason, at) = reasons.max_by_key(|(reason, _)| reason.cause.is_final())?;
        let detail = reason.detail.as_deref().unwrap_or("no answer");
        Some(Reason::new(reason.cause, format_args!("sentinel {at}: {detail}")))
    }

    async fn follow(&self, index: usize) {
        let connector = self.env.connector.for_sentinels(&self.env.config.server);
        let pace = Backoff::default().cap(Duration::from_secs(1));
        let mut delays = pace.clone();
        loop {
            let Err(reason) = self.listen(index, &connector, || delays = pace.clone()).await;
            self.note(index, Err(reason));
            tokio::time::sleep(delays.next().unwrap_or_default()).await;
        }
    }

    /// Asks a sentinel, then again whenever it announces a failover.
    async fn listen(
        &self,
        index: usize,
        connector: &Connector,
        mut heard: impl FnMut(),
    ) -> Result<std::convert::Infallible, Reason> {
        let (address, settings) = (&self.sentinels[index], &self.env.settings);
        let both =
            async { tokio::try_join!(connector.connect(address), connector.connect(address)) };
        let both = clock::until(clock::now() + settings.connect_timeout, both).await;
        let (mut asking, mut news) = both.ok_or(Cause::ConnectTimeout)??;
        // The failover's leader announces the switch last of all, and the promotion first.
        resp::write_command(
            &mut news.out.bytes,
            &[b"SUBSCRIBE", b"+switch-master", b"+promoted-slave"],
        );
        loop {
            let view =
                clock::until(clock::now() + settings.command_timeout, self.ask(&mut asking)).await;
            self.note(index, Ok(view.ok_or(Cause::CommandTimeout)??));
            heard();
            if let Ok(Err(error)) = tokio::time::timeout(POLL, news.frame()).await {
                return Err(Reason::new(Cause::ConnectFailed, error));
            }
        }
    }

    async fn ask(&self, conn: &mut Conn) -> Result<View, Reason> {
        let mut ask = async |what: &str| {
            let reply =
                conn.request(&[b"SENTINEL", what.as_bytes(), self.master().as_bytes()]).await;
            let reply = reply.map_err(|error| Reason::new(Cause::ConnectFailed, error))?;
            match resp::error_text(&reply) {
                Some(error) => Err(Reason::new(Cause::ConnectFailed, plain_text(error))),
                None => Ok(reply),
            }
        };
        // In this order, so that an epoch is never paired with an older address.
        let epoch =
            field(&ask("MASTER").await?, "config-epoch").and_then(|epoch| epoch.parse().ok());
        let named = ask("GET-MASTER-ADDR-BY-NAME").await?;
        let mut named = resp::elements(&named).into_iter().flatten().filter_map(|part| text(&part));
        let primary = address(named.next(), named.next());
        let primary =
            primary.ok_or_else(|| Reason::new(Cause::ConnectFailed, "it names no primary"))?;

        let mut replicas = Vec::new();
        if self.env.settings.read_from == ReadFrom::Replica {
            for replica in resp::elements(&ask("REPLICAS").await?).into_iter().flatten() {
                let is = |name, value| field(&replica, name).as_deref() == Some(value);
                if is("flags", "slave") && is("master-link-status", "ok") {
                    replicas.extend(address(field(&replica, "ip"), field(&replica, "port")));
                }
            }
        }
        Ok(View { epoch: epoch.unwrap_or(0), primary, replicas, heard: clock::now() })
    }

    fn note(&self, index: usize, view: Result<View, Reason>) {
        let mut views = self.views.lock();
        if view.is_ok() || !matches!(views[index], Some(Ok(_))) {
            views[index] = Some(view);
        }
        let (now, current) = (clock::now(), self.primary());
        let best = views.iter().flatten().flatten().filter(|view| now - view.heard < MEMORY);
        let best = best.max_by_key(|view| (view.epoch, Some(&view.primary) == current.as_ref()));
        let mut primary = best.map(|view| view.primary.clone()).or(current.clone());
        let mut known = self.env.connector.known.lock();
        match &primary {
            Some(primary) => *known = vec![primary.clone()],
            // No sentinel answers us, but one has answered another login or pool.
            None if views.iter().all(Option::is_some) => primary = known.first().cloned(),
            None => {}
        }
        drop(known);
        if let Some(view) = best {
            let mut replicas = self.replicas.lock();
            let known = |address: &Address| {
                replicas
                    .iter()
                    .find(|node| node.site.place.address().as_ref() == Some(address))
                    .cloned()
            };
            let node = |address: &Address| {
                known(address)
                    .unwrap_or_else(|| Node::new(&self.env, Fixed::new(address.clone()), true))
            };
            *replicas = view
                .replicas
                .iter()
                .filter(|&replica| *replica != view.primary)
                .map(node)
                .collect();
        }
        drop(views);

        // Also when nothing has changed, so that a dial learns that every sentinel has failed.
        let switched = current.is_some() && primary != current;
        self.primary.send_replace(primary);
        if let Some(node) = self.node.get().and_then(Weak::upgrade).filter(|_| switched) {
            node.site.replaced();
            node.supersede();
        }
    }
}

impl Place for Arc<Sentinel> {
    fn connect<'a>(&'a self, _: &'a Site) -> BoxFuture<'a, Result<Conn, Reason>> {
        Box::pin(self.connect_to_primary())
    }

    fn address(&self) -> Option<Address> {
        self.primary()
    }

    fn label(&self) -> String {
        self.master().into()
    }

    fn connect_timeout(&self) -> Reason {
        let advice = match self.env.config.endpoint.tls {
            true => ". If the sentinels don't use TLS, set `sentinel.tls = false`",
            false => "",
        };
        match self.primary() {
            Some(_) => Cause::ConnectTimeout.into(),
            None => Reason::new(
                Cause::ConnectTimeout,
                format!("no sentinel has named the primary{advice}"),
            ),
        }
    }
}

fn text(frame: &[u8]) -> Option<String> {
    Some(str::from_utf8(resp::blob(frame)?).ok()?.into())
}

fn field(fields: &Bytes, name: &str) -> Option<String> {
    text(&resp::field(fields, name)?)
}

fn address(host: Option<String>, port: Option<String>) -> Option<Address> {
    Some(Address::Tcp(host?, port?.parse().ok()?))
}
