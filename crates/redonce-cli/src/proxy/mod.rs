//! `redonce proxy`: a sidecar that speaks the Redis protocol, on the client's own path.
//!
//! Each client has one task, its `handler`, which joins three parts that don't know each other's
//! insides: the `connection` owns the socket, the `state` says what each command needs, and the
//! `backend` gets that from Redis. Clients share the `upstream` logins, and meet in the `roster`.

mod admin;
mod attached;
mod backend;
mod cached;
mod connection;
mod feeds;
mod frame;
mod handler;
mod kinds;
mod leases;
mod password;
mod report;
mod request;
mod roster;
mod settings;
mod state;
mod stock;
mod tap;
mod tracking;
mod upstream;
mod watch;
mod window;

use std::{
    net::SocketAddr, os::unix::fs::FileTypeExt, path::PathBuf, process::ExitCode, sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use handler::Handler;
use metrics_exporter_prometheus::PrometheusHandle;
use redonce::{Client, Config};
use roster::Roster;
use settings::{Bind, Listener, OnFailure, Settings};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpSocket, UnixListener},
    signal::unix::{SignalKind, signal},
    sync::Semaphore,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use upstream::Upstream;

/// Runs a sidecar that gives any Redis client timeouts, writes that run once, a breaker and pools.
/// Failures are answered as `-NOTEXECUTED cause` and `-UNKNOWN cause`.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  redonce proxy --url redis://db.internal:6379 --listen 6380
  redonce proxy --config redonce.toml --listen unix:/run/redonce.sock --admin 9121

Turn the application's own resending off, and set its timeout above the proxy's deadline.")]
pub(crate) struct Args {
    /// The server, with the default settings.
    #[arg(long, env = "REDONCE_URL", hide_env_values = true, required_unless_present_any = ["config", "attached"])]
    url: Option<String>,
    /// A TOML file with the server and the settings.
    #[arg(long, conflicts_with = "url")]
    config: Option<PathBuf>,
    /// For a program that starts its own proxy. It reads the TOML from standard input, up to a zero
    /// byte, prints `ready`, and runs until that input is closed, whatever signals it gets.
    #[arg(long, conflicts_with = "config")]
    attached: bool,
    /// Where to listen for the default pool: PORT (on loopback), HOST:PORT or unix:PATH.
    #[arg(long)]
    listen: Option<Bind>,
    /// Lets every client of --listen act with the configured credentials, without AUTH.
    #[arg(long, requires = "listen")]
    lend_credentials: bool,
    /// How a client of --listen learns that Redis could not be reached. Workers and caches that
    /// take only a broken connection for an outage need `disconnect`. [default: reply]
    #[arg(long, requires = "listen")]
    on_failure: Option<OnFailure>,
    /// Where to serve /metrics, /health and /ready: PORT (on loopback) or HOST:PORT.
    #[arg(long)]
    admin: Option<Bind>,
    /// The form of the log, which goes to standard error. RUST_LOG sets its level.
    #[arg(long, default_value = "text")]
    log: admin::LogFormat,
}

/// How long calls have to end when the proxy stops, and clients to take their last replies.
const GRACE: Duration = Duration::from_secs(1);

/// What all clients share.
struct Proxy {
    settings: Settings,
    upstream: Upstream,
    metrics: Option<PrometheusHandle>,
    clients: Arc<Semaphore>,
    roster: Arc<Roster>,
    /// Cancelled when the listeners are to close.
    draining: CancellationToken,
    tasks: TaskTracker,
}

impl Proxy {
    fn new(
        config: Config,
        settings: Settings,
        metrics: Option<PrometheusHandle>,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            upstream: Upstream::new(Client::new(config)?, &settings),
            clients: Arc::new(Semaphore::new(settings.max_clients)),
            roster: Roster::new(settings.max_buffered_bytes),
            draining: CancellationToken::new(),
            tasks: TaskTracker::new(),
            settings,
            metrics,
        }))
    }
}

/// Starts a proxy in this process, for the drill, with the keys under `prefix` cached. Gives its
/// port on loopback, and a future that stops it.
pub(crate) async fn start_caching(
    config: Config,
    prefix: &str,
) -> anyhow::Result<(u16, impl Future<Output = bool> + use<>)> {
    let prefix = toml::Value::from(prefix);
    let file =
        format!("[proxy]\nlisteners = [{{ listen = '0' }}]\ncached = [{{ prefix = {prefix} }}]");
    let settings = Settings::from_toml(&file, &config).map_err(|it| anyhow!(it.message))?;
    let proxy = Proxy::new(config, settings, None)?;
    let address = listen(&proxy, proxy.settings.listeners[0].clone().into()).await?;
    Ok((address.parse::<SocketAddr>()?.port(), async move { drain(&proxy).await }))
}

/// What the clients of one listener share.
struct Listening {
    proxy: Arc<Proxy>,
    listener: Arc<Listener>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, settings) = settings::load(&args)?;
    admin::start_logging(args.log, args.attached);
    crate::runtime(settings.threads)?.block_on(async {
        let metrics = admin::start_metrics(settings.admin.is_some() || args.attached)?;
        tracing::info!(settings = config.to_string(), proxy = ?settings, "starting");
        let proxy = Proxy::new(config, settings, metrics.clone())?;
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        for listener in &proxy.settings.listeners {
            listen(&proxy, listener.clone().into())
                .await
                .with_context(|| format!("can't listen on {}", listener.listen))?;
        }
        if let (Some(bind), Some(metrics)) = (&proxy.settings.admin, metrics) {
            admin::serve(&proxy, bind, metrics)
                .await
                .with_context(|| format!("can't listen on {bind}"))?;
        }

        tokio::select! {
            ended = attached::serve_parent(), if args.attached => ended?,
            _ = terminate.recv(), if !args.attached => {}
            _ = interrupt.recv(), if !args.attached => {}
        }
        tracing::info!("draining");
        let drained = drain(&proxy).await;
        tracing::info!(drained, "stopped");
        Ok(ExitCode::SUCCESS)
    })
}

/// Ends every client without losing a reply, and says whether they finished within `drain`.
async fn drain(Proxy { settings, upstream, roster, draining, tasks, .. }: &Proxy) -> bool {
    draining.cancel();
    tasks.close();
    roster.announce(&roster.draining);
    // A client that waits for a job has no work to finish, and might wait for ever.
    let finished = async {
        while !roster.is_only_waiting() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let drained = tokio::time::timeout(settings.drain, finished).await.is_ok();
    roster.announce(&roster.stopping);
    // The calls that are left are ended, not dropped: each has its true outcome to pass on.
    upstream.shut_down(GRACE).await;
    let _ = tokio::time::timeout(2 * GRACE, tasks.wait()).await;
    drained
}

/// Gives the address that it listens on.
async fn listen(proxy: &Arc<Proxy>, listener: Arc<Listener>) -> anyhow::Result<String> {
    let address = match listener.listen.clone() {
        Bind::Tcp(address) => {
            let address =
                tokio::net::lookup_host(address).await?.next().context("it has no address")?;
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.set_reuseport(proxy.settings.reuse_port)?;
            socket.bind(address)?;
            let socket = Arc::new(socket.listen(4096)?);
            if !address.ip().is_loopback() {
                tracing::warn!(%address, lends_credentials = listener.lend_credentials, "listening beyond loopback, without TLS");
            }
            let address = socket.local_addr()?.to_string();
            let accept = move || {
                let socket = socket.clone();
                async move {
                    let (stream, peer) = socket.accept().await?;
                    stream.set_nodelay(true)?;
                    let addresses = [peer, stream.local_addr()?].map(|end| end.to_string());
                    Ok((stream, addresses))
                }
            };
            proxy.tasks.spawn(serve(proxy.clone(), listener.clone(), accept));
            address
        }
        Bind::Unix(path) => {
            // A socket that a killed proxy left behind.
            if std::fs::metadata(&path).is_ok_and(|file| file.file_type().is_socket()) {
                if std::os::unix::net::UnixStream::connect(&path).is_ok() {
                    bail!("another process listens there");
                }
                std::fs::remove_file(&path)?;
            }
            let socket = Arc::new(UnixListener::bind(&path)?);
            let address = format!("{}:0", path.display());
            let accept = move || {
                let (socket, addresses) = (socket.clone(), [address.clone(), address.clone()]);
                async move { Ok((socket.accept().await?.0, addresses)) }
            };
            let serving = serve(proxy.clone(), listener.clone(), accept);
            proxy.tasks.spawn(async move {
                serving.await;
                let _ = std::fs::remove_file(path);
            });
            listener.listen.to_string()
        }
    };
    tracing::info!(address, pool = listener.pool, "listening");
    Ok(address)
}

/// `accept` gives a client's socket, with its address and ours.
async fn serve<S, F>(proxy: Arc<Proxy>, listener: Arc<Listener>, accept: impl Fn() -> F)
where
    F: Future<Output = std::io::Result<(S, [String; 2])>>,
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    let clients = metrics::gauge!("redonce.proxy.clients");
    let listening = Arc::new(Listening { proxy: proxy.clone(), listener });
    while let Some(accepted) = proxy.draining.run_until_cancelled(accept()).await {
        let (mut stream, addresses) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "can't accept a client");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let Ok(place) = proxy.clients.clone().try_acquire_owned() else {
            admin::count_refusal("max_clients");
            let _ = stream
                .write_all(b"-ERR max number of clients reached: raise `proxy.max_clients`\r\n")
                .await;
            continue;
        };
        let (handler, clients) =
            (Handler::new(stream, addresses, listening.clone()), clients.clone());
        proxy.tasks.spawn(async move {
            clients.increment(1);
            handler.serve().await;
            clients.decrement(1);
            drop(place);
        });
    }
}

/// Checks the `[proxy]` table of a file.
pub(crate) fn check_settings(
    text: &str,
    config: &Config,
) -> Result<Vec<settings::Risk>, settings::Problem> {
    Ok(Settings::from_toml(text, config)?
        .cached
        .iter()
        .filter_map(settings::Cached::risk)
        .collect())
}
