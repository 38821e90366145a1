//! One connection through the relay.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::{mpsc, oneshot},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{Fault, Shared, Upstream};

const CHUNK: usize = 64 * 1024;
/// The most chunks between a primary and a replica that lags.
const ON_THEIR_WAY: usize = 16_384;
/// How long the server has to close a connection after its client has.
const LAST_REPLIES: Duration = Duration::from_secs(1);

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// Why the two directions stopped being copied.
enum Stop {
    Closed,
    Silent,
    /// The client is a replica, and has asked for its stream.
    Replica,
    /// With a request that is still on its way.
    Held(Vec<u8>),
}

pub(super) async fn serve(mut client: TcpStream, shared: Arc<Shared>) {
    let (mut resets, mut silences) = (shared.resets.subscribe(), shared.silences.subscribe());
    let _ = client.set_nodelay(true);
    // So that closing sends a reset, as a broken path does.
    let _ = client.set_zero_linger();
    shared.open.fetch_add(1, SeqCst);
    let work = async {
        let (mute, reset) = {
            let plan = shared.plan.lock();
            (plan.mute_new, plan.reset_new)
        };
        if mute || reset {
            shared.fired();
            return if mute { swallow(&mut client).await } else { Ok(()) };
        }
        let mut server = dial(&shared).await?;
        let stop = tokio::select! {
            biased;
            _ = silences.changed() => Stop::Silent,
            stop = copy(&mut client, &mut server, &shared) => stop?,
        };
        match stop {
            Stop::Closed => return Ok(()),
            Stop::Silent => {}
            Stop::Replica => tokio::select! {
                biased;
                _ = silences.changed() => {}
                result = replicate(&mut client, &mut server, &shared) => return result,
            },
            Stop::Held(request) => hold(server, request, &shared),
        }
        swallow(&mut client).await
    };
    tokio::select! {
        biased;
        _ = resets.changed() => {}
        _ = work => {}
    }
    // A close sends nothing while a process that another thread is starting has a copy of the socket.
    #[cfg(target_os = "linux")]
    let _ = rustix::net::connect_unspec(&client);
    drop(client);
    shared.open.fetch_sub(1, SeqCst);
}

async fn dial(shared: &Shared) -> io::Result<Box<dyn Socket>> {
    let upstream = shared.upstream.lock().clone();
    Ok(match upstream {
        #[cfg(unix)]
        Upstream::Unix(path) => Box::new(tokio::net::UnixStream::connect(path).await?),
        #[cfg(not(unix))]
        Upstream::Unix(_) => return Err(io::ErrorKind::Unsupported.into()),
        Upstream::Tcp(host, port) => {
            let stream = TcpStream::connect((host, port)).await?;
            stream.set_nodelay(true)?;
            Box::new(stream)
        }
    })
}

async fn swallow(client: &mut TcpStream) -> io::Result<()> {
    tokio::io::copy(client, &mut tokio::io::sink()).await.map(drop)
}

async fn copy(
    client: &mut TcpStream,
    server: &mut dyn Socket,
    shared: &Shared,
) -> io::Result<Stop> {
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let (for_reply, half_closed) = (Mutex::new(None), AtomicBool::new(false));

    let requests = async {
        let mut buffer = vec![0; CHUNK];
        loop {
            let chunk = match from_client.read(&mut buffer).await? {
                // The client may have closed only its own side, and still want its replies.
                0 => {
                    half_closed.store(true, SeqCst);
                    to_server.shutdown().await?;
                    sleep(LAST_REPLIES).await;
                    return Ok(Stop::Closed);
                }
                length => &buffer[..length],
            };
            shared.requests.fetch_add(1, SeqCst);
            let fault = shared.plan.lock().fault_for(chunk);
            let (length, stop) = match fault {
                Some(Fault::CutRequest) => (0, Some(Stop::Closed)),
                Some(Fault::HalveRequest) => (chunk.len() / 2, Some(Stop::Closed)),
                Some(Fault::Silence) => (0, Some(Stop::Silent)),
                Some(Fault::HoldRequest) => (0, Some(Stop::Held(chunk.into()))),
                Some(Fault::DelayRequest(by)) => {
                    shared.fired();
                    sleep(by).await;
                    (chunk.len(), None)
                }
                later => {
                    let mut armed = for_reply.lock();
                    *armed = armed.or(later);
                    (chunk.len(), None)
                }
            };
            if let Some(Stop::Closed | Stop::Silent) = stop {
                shared.fired();
            }
            forward(&mut to_server, &chunk[..length], shared).await?;
            if let Some(stop) = stop {
                return Ok(stop);
            } else if chunk.starts_with(b"*3\r\n$5\r\nPSYNC\r\n") {
                return Ok(Stop::Replica);
            }
        }
    };

    let replies = async {
        let mut buffer = vec![0; CHUNK];
        loop {
            let chunk = match from_server.read(&mut buffer).await? {
                0 if half_closed.load(SeqCst) => {
                    return to_client.shutdown().await.map(|()| Stop::Closed);
                }
                0 => return Ok(Stop::Closed),
                length => &buffer[..length],
            };
            let fault = for_reply.lock().take();
            fault.inspect(|_| shared.fired());
            match fault {
                Some(Fault::CutReply) => return Ok(Stop::Closed),
                Some(Fault::SilenceReply) => return Ok(Stop::Silent),
                Some(Fault::HalveReply) => {
                    to_client.write_all(&chunk[..chunk.len() / 2]).await?;
                    return Ok(Stop::Closed);
                }
                Some(Fault::DelayReply(by)) => sleep(by).await,
                _ => {}
            }
            forward(&mut to_client, chunk, shared).await?;
        }
    };

    tokio::select! {
        stop = requests => stop,
        stop = replies => stop,
    }
}

/// Carries a primary's stream to a replica, and that one's acknowledgements back.
async fn replicate(
    replica: &mut TcpStream,
    primary: &mut dyn Socket,
    shared: &Shared,
) -> io::Result<()> {
    let (mut from_replica, mut to_replica) = replica.split();
    let (mut from_primary, mut to_primary) = tokio::io::split(primary);
    let (on_its_way, mut arriving) = mpsc::channel(ON_THEIR_WAY);
    let acknowledgements = async {
        let mut buffer = vec![0; CHUNK];
        while let length @ 1.. = from_replica.read(&mut buffer).await? {
            forward(&mut to_primary, &buffer[..length], shared).await?;
        }
        Ok(())
    };
    let departures = async {
        let mut buffer = vec![0; CHUNK];
        while let length @ 1.. = from_primary.read(&mut buffer).await? {
            let due = Instant::now() + shared.replication.borrow().lag;
            let _ = on_its_way.send((due, buffer[..length].to_vec())).await;
        }
        // A primary that lives has only finished, as with a snapshot, and the rest still arrives.
        // One that is dying can still accept a connection, so it has to answer.
        let mut probe = dial(shared).await?;
        probe.write_all(b"PING\r\n").await?;
        probe.read_u8().await?;
        drop((probe, on_its_way));
        std::future::pending().await
    };
    let arrivals = async {
        let mut replication = shared.replication.subscribe();
        while let Some((due, chunk)) = arriving.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            let _ = replication.wait_for(|it| !it.is_cut_off).await.map(drop);
            forward(&mut to_replica, &chunk, shared).await?;
        }
        Ok(())
    };
    tokio::select! {
        biased;
        result = arrivals => result,
        result = departures => result,
        result = acknowledgements => result,
    }
}

async fn forward(
    to: &mut (impl AsyncWrite + Unpin),
    bytes: &[u8],
    shared: &Shared,
) -> io::Result<()> {
    let transit = shared.plan.lock().transit(bytes.len());
    if !transit.is_zero() {
        sleep(transit).await;
    }
    to.write_all(bytes).await
}

fn hold(mut server: Box<dyn Socket>, request: Vec<u8>, shared: &Shared) {
    let (release, released) = oneshot::channel();
    let task = tokio::spawn(async move {
        let _ = released.await;
        let _ = server.write_all(&request).await;
        // An answer shows that the server has dealt with it. Half a request gets none.
        let _ = timeout(Duration::from_secs(5), server.read(&mut [0; 64])).await;
    });
    shared.held.lock().push((release, task));
    shared.fired();
}
