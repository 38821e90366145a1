//! `redonce proxy`: a sidecar that speaks the Redis protocol, on the client's own path.

mod admin;
mod identity;
mod local;
mod pubsub;
mod request;
mod session;
mod settings;
mod transaction;
mod upstream;

use std::{
    os::unix::fs::FileTypeExt,
    path::PathBuf,
    process::ExitCode,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use anyhow::{Context, bail};
use redonce::Client;
use session::Session;
use settings::{Bind, Listener, Settings};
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
    #[arg(long, env = "REDONCE_URL", hide_env_values = true, required_unless_present = "config")]
    url: Option<String>,
    /// A TOML file with the server and the settings.
    #[arg(long, conflicts_with = "url")]
    config: Option<PathBuf>,
    /// Where to listen for the default pool: PORT (on loopback), HOST:PORT or unix:PATH.
    #[arg(long)]
    listen: Option<Bind>,
    /// Lets every client of --listen act with the configured credentials, without AUTH.
    #[arg(long, requires = "listen")]
    lend_credentials: bool,
    /// Where to serve /metrics, /health and /ready: PORT (on loopback) or HOST:PORT.
    #[arg(long)]
    admin: Option<Bind>,
    /// The form of the log, which goes to standard error. RUST_LOG sets its level.
    #[arg(long, default_value = "text")]
    log: admin::LogFormat,
}

/// What all sessions share.
struct Proxy {
    settings: Settings,
    upstream: Upstream,
    clients: Arc<Semaphore>,
    /// The bytes of requests that sessions hold beyond their allowance.
    buffered: AtomicUsize,
    draining: CancellationToken,
    sessions: TaskTracker,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, settings) = settings::load(&args)?;
    admin::start_logging(args.log);
    crate::runtime(settings.threads)?.block_on(async {
        let metrics = admin::start_metrics(settings.admin.is_some())?;
        tracing::info!(settings = config.to_string(), proxy = ?settings, "starting");
        let proxy = Arc::new(Proxy {
            upstream: Upstream::new(Client::new(config)?),
            clients: Arc::new(Semaphore::new(settings.max_clients)),
            buffered: 0.into(),
            draining: CancellationToken::new(),
            sessions: TaskTracker::new(),
            settings,
        });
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
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("draining");
        proxy.draining.cancel();
        proxy.sessions.close();
        let drained =
            tokio::time::timeout(proxy.settings.drain, proxy.sessions.wait()).await.is_ok();
        // Calls that are left get their true outcome, and a moment in which to pass it on.
        let grace = Duration::from_secs(1);
        proxy.upstream.shut_down(if drained { grace } else { Duration::ZERO }).await;
        let _ = tokio::time::timeout(grace, proxy.sessions.wait()).await;
        tracing::info!(drained, "stopped");
        Ok(ExitCode::SUCCESS)
    })
}

async fn listen(proxy: &Arc<Proxy>, listener: Arc<Listener>) -> anyhow::Result<()> {
    let address = match listener.listen.clone() {
        Bind::Tcp(address) => {
            let address =
                tokio::net::lookup_host(address).await?.next().context("it has no address")?;
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = Arc::new(socket.listen(4096)?);
            if !address.ip().is_loopback() {
                tracing::warn!(%address, lends_credentials = listener.lend_credentials, "listening beyond loopback, without TLS");
            }
            let address = socket.local_addr()?.to_string();
            let accept = move || {
                let socket = socket.clone();
                async move {
                    socket
                        .accept()
                        .await
                        .and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream))
                }
            };
            proxy.sessions.spawn(serve(proxy.clone(), listener.clone(), accept));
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
            let accept = move || {
                let socket = socket.clone();
                async move { Ok(socket.accept().await?.0) }
            };
            let serving = serve(proxy.clone(), listener.clone(), accept);
            proxy.sessions.spawn(async move {
                serving.await;
                let _ = std::fs::remove_file(path);
            });
            listener.listen.to_string()
        }
    };
    tracing::info!(address, pool = listener.pool, "listening");
    Ok(())
}

async fn serve<S, F>(proxy: Arc<Proxy>, listener: Arc<Listener>, accept: impl Fn() -> F)
where
    F: Future<Output = std::io::Result<S>>,
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    let clients = metrics::gauge!("redonce.proxy.clients");
    while let Some(accepted) = proxy.draining.run_until_cancelled(accept()).await {
        let mut stream = match accepted {
            Ok(stream) => stream,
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
        let (session, clients) = (Session::new(proxy.clone(), listener.clone()), clients.clone());
        proxy.sessions.spawn(async move {
            clients.increment(1);
            let _ = session.serve(stream).await;
            clients.decrement(1);
            drop(place);
        });
    }
}

/// Checks the `[proxy]` table of a file.
pub(crate) fn check_settings(
    text: &str,
    config: &redonce::Config,
) -> Result<(), settings::Problem> {
    Settings::from_toml(text, config).map(drop)
}
