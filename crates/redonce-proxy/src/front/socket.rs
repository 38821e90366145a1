//! A listening socket, which a new proxy can take over with no moment in which nobody listens.

use std::io;

use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::stream::Accepted;
#[cfg(unix)]
use super::unix_socket::UnixSocket;
use crate::settings::Bind;

pub(super) enum ListenSocket {
    Tcp(TcpListener),
    #[cfg(unix)]
    Unix(UnixSocket),
}

impl ListenSocket {
    /// With `shared`, another process may listen there too.
    pub(super) async fn bind(bind: &Bind, shared: bool) -> io::Result<Self> {
        match bind {
            Bind::Tcp(address) => bind_tcp(address, shared).await.map(Self::Tcp),
            #[cfg(unix)]
            Bind::Unix(path) => UnixSocket::bind(path, shared).map(Self::Unix),
            #[cfg(not(unix))]
            Bind::Unix(_) => Err(unsupported("a Unix socket needs Unix: listen on a port")),
        }
    }

    /// Has new clients of a Unix socket come here. It is apart from binding, so that a proxy which
    /// fails to start takes nothing away.
    pub(super) fn take_over(&mut self) -> io::Result<()> {
        match self {
            Self::Tcp(_) => Ok(()),
            #[cfg(unix)]
            Self::Unix(socket) => socket.take_over(),
        }
    }

    pub(super) fn address(&self) -> io::Result<Bind> {
        Ok(match self {
            Self::Tcp(socket) => Bind::Tcp(socket.local_addr()?.to_string()),
            #[cfg(unix)]
            Self::Unix(socket) => Bind::Unix(socket.path().to_owned()),
        })
    }

    pub(super) fn is_local(&self) -> bool {
        !matches!(self, Self::Tcp(it) if it.local_addr().is_ok_and(|it| !it.ip().is_loopback()))
    }

    pub(super) async fn accept(&mut self) -> io::Result<Accepted> {
        match self {
            Self::Tcp(socket) => from_tcp(socket.accept().await?.0),
            #[cfg(unix)]
            Self::Unix(socket) => socket.accept().await,
        }
    }

    /// Stops listening, and gives the clients that were waiting. The kernel would reset those.
    pub(super) fn close(self) -> io::Result<Vec<Accepted>> {
        match self {
            Self::Tcp(socket) => {
                let waiting: Vec<_> = socket.into_std()?.incoming().map_while(Result::ok).collect();
                let adopt = |stream: std::net::TcpStream| {
                    stream.set_nonblocking(true)?;
                    from_tcp(TcpStream::from_std(stream)?)
                };
                Ok(waiting.into_iter().flat_map(adopt).collect())
            }
            #[cfg(unix)]
            Self::Unix(socket) => socket.close(),
        }
    }
}

fn from_tcp(stream: TcpStream) -> io::Result<Accepted> {
    stream.set_nodelay(true)?;
    let addresses = [stream.peer_addr()?, stream.local_addr()?].map(|end| end.to_string());
    Ok((Box::new(stream), addresses))
}

/// Whether a process listens there already.
pub(crate) async fn is_taken(bind: &Bind) -> bool {
    match bind {
        Bind::Tcp(address) => TcpStream::connect(address).await.is_ok(),
        #[cfg(unix)]
        Bind::Unix(path) => tokio::net::UnixStream::connect(path).await.is_ok(),
        #[cfg(not(unix))]
        Bind::Unix(_) => false,
    }
}

/// Listens on the first of a name's addresses that this host has.
pub(crate) async fn bind_tcp(name: &str, shared: bool) -> io::Result<TcpListener> {
    #[cfg(not(unix))]
    if shared {
        return Err(unsupported(
            "`proxy.reuse_port` needs Unix, where a new proxy can take a port over: remove it",
        ));
    }
    let bind = |address: std::net::SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // Windows needs no leave to use a port again. There it would let others bind ours.
        #[cfg(unix)]
        {
            socket.set_reuseaddr(true)?;
            // Or the system could pick a port that another proxy has.
            socket.set_reuseport(shared && address.port() != 0)?;
        }
        socket.bind(address)?;
        socket.listen(4096)
    };
    let mut result = Err(io::Error::other("it has no address"));
    for address in tokio::net::lookup_host(name).await? {
        result = bind(address);
        if !result.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::AddrInUse) {
            break;
        }
    }
    result
}

#[cfg(not(unix))]
fn unsupported(reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, reason)
}
