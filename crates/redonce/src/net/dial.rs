//! Makes a connection that is ready for commands.

use std::{io, time::Duration};

use bytes::Bytes;
use redonce_core::{ledger::plain_text, resp};
use socket2::TcpKeepalive;
use tokio::net::TcpStream;

use super::{Address, Conn, conn::Stream};
use crate::{
    Cause, Config, ConfigError,
    config::{Secret, ServerSettings},
    error::{Fault, is_transient},
};

/// Finds a dead peer behind a blocked command, and keeps address translations alive.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));

/// Who we are to a server, restored on every new connection.
#[derive(Clone)]
pub(crate) struct Connector {
    pub(crate) username: Option<String>,
    pub(crate) password: Option<Secret>,
    pub(crate) db: i64,
    pub(crate) resp3: bool,
    /// Whether to use a cluster's node as if it stood alone.
    pub(crate) lone: bool,
    client_name: Option<String>,
    #[cfg(feature = "tls")]
    tls: Option<super::tls::Tls>,
}

impl Connector {
    pub(crate) fn new(config: &Config) -> Result<Self, ConfigError> {
        let Config { endpoint, server, .. } = config;
        Ok(Self {
            username: endpoint.username.clone(),
            password: server.outside_password()?.or(endpoint.password.clone()),
            db: endpoint.db,
            resp3: endpoint.resp3,
            lone: false,
            client_name: server.client_name.clone(),
            #[cfg(feature = "tls")]
            tls: endpoint.tls.then(|| super::tls::Tls::new(server)).transpose()?,
        })
    }

    /// Sentinels have credentials of their own, and no databases.
    pub(crate) fn for_sentinels(&self, settings: &ServerSettings) -> Self {
        let (username, password) =
            (settings.sentinel_username.clone(), settings.sentinel_password.clone());
        Self { username, password, db: 0, resp3: false, ..self.clone() }
    }

    /// The caller bounds the time.
    pub(crate) async fn connect(&self, address: &Address) -> Result<Conn, Fault> {
        let failed = |error| Fault::new(Cause::ConnectFailed, error);
        let mut conn = Conn::new(self.open(address).await.map_err(failed)?);

        // Always at least HELLO: a listener that accepts and stays silent is not a connection.
        let db = self.db.to_string();
        let mut steps: Vec<Vec<&str>> = Vec::new();
        if let Some(password) = &self.password {
            steps.push(
                ["AUTH"].into_iter().chain(self.username.as_deref()).chain([&**password]).collect(),
            );
        }
        steps.push(vec!["HELLO", if self.resp3 { "3" } else { "2" }]);
        steps.extend((self.db != 0).then(|| vec!["SELECT", &db]));
        steps.extend(self.client_name.as_ref().map(|name| vec!["CLIENT", "SETNAME", name]));
        for step in &steps {
            let args: Vec<_> = step.iter().map(|word| word.as_bytes()).collect();
            resp::write_command(&mut conn.out, &args);
        }
        for step in &steps {
            let reply = conn.reply().await.map_err(failed)?;
            match resp::error_text(&reply) {
                Some(text) => self.judge(step[0], text)?,
                None if step[0] == "HELLO" => conn.clustered = says_cluster(&reply) && !self.lone,
                None => {}
            }
        }
        Ok(conn)
    }

    async fn open(&self, address: &Address) -> io::Result<Box<dyn Stream>> {
        let (host, port) = match address {
            Address::Tcp(host, port) => (host, port),
            #[cfg(unix)]
            Address::Unix(path) => {
                return Ok(Box::new(tokio::net::UnixStream::connect(path).await?));
            }
            #[cfg(not(unix))]
            Address::Unix(_) => return Err(io::ErrorKind::Unsupported.into()),
        };
        let stream = TcpStream::connect((&**host, *port)).await?;
        stream.set_nodelay(true)?;
        stream.socket().set_tcp_keepalive(&KEEPALIVE)?;
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            return tls.wrap(host, stream).await;
        }
        Ok(Box::new(stream))
    }

    /// Decides what an error in the handshake means.
    fn judge(&self, command: &str, error: &[u8]) -> Result<(), Fault> {
        let text = plain_text(error);
        let cause = if is_transient(error) {
            Cause::Unavailable
        } else if text.starts_with("ERR max number of clients") || text.starts_with("DENIED") {
            Cause::ConnectFailed
        } else if text.starts_with("NOAUTH") {
            let advice = "NOAUTH the server wants a password: put it in `url` or `password`";
            return Err(Fault::new(Cause::Authentication, advice));
        } else if command == "AUTH" {
            Cause::Authentication
        } else if command == "HELLO" && !self.resp3 {
            // Some proxies don't know it, and RESP2 needs nothing from it.
            return Ok(());
        } else {
            return Err(Fault::refused(format_args!("the handshake's {command} got: {text}")));
        };
        Err(Fault::new(cause, text))
    }
}

fn says_cluster(hello: &Bytes) -> bool {
    let mut fields = resp::elements(hello).into_iter().flatten();
    fields.any(|field| resp::blob(&field) == Some(b"mode"))
        && fields.next().is_some_and(|mode| resp::blob(&mode) == Some(b"cluster"))
}
