//! Makes a connection that is ready for commands.

use std::{
    io,
    sync::{Arc, Once},
    time::Duration,
};

use bytes::Bytes;
use redonce_core::{
    ledger::plain_text,
    resp::{self, ErrorClass},
    sentinel::Tally,
};
use socket2::TcpKeepalive;
use tokio::net::lookup_host;

#[cfg(feature = "tls-no-provider")]
use super::tls::Tls;
use super::{
    Conn, Password,
    conn::Stream,
    credentials::Credential,
    hello::{self, Hello, Suspects},
    race,
};
use crate::{
    clock,
    config::{Address, AddressMap, Config, ConfigError, ServerSettings},
    error::{Cause, Reason},
};

/// Finds a dead peer behind a blocked command, and keeps address translations alive.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));

/// What any login or pool has last found out about the servers. Addresses are as announced.
#[derive(Clone, Default)]
pub(crate) struct KnownServers {
    pub(crate) cluster_members: Vec<Address>,
    pub(crate) sentinels: Tally<Address>,
}

/// Who we are to a server, restored on every new connection.
#[derive(Clone)]
pub(crate) struct Connector {
    pub(crate) username: Option<String>,
    pub(crate) password: Password,
    pub(crate) db: i64,
    pub(crate) resp3: bool,
    /// Whether to use a cluster's node as if it stood alone.
    pub(crate) standalone: bool,
    pub(crate) known: Arc<parking_lot::Mutex<KnownServers>>,
    address_map: AddressMap,
    client_name: Option<String>,
    /// Gives the warning that the server does not take the name.
    unnamed: Arc<Once>,
    /// The last credential whose refusal was logged.
    refused: Arc<parking_lot::Mutex<Option<Credential>>>,
    suspects: Arc<Suspects>,
    #[cfg(feature = "tls-no-provider")]
    tls: Option<Tls>,
    #[cfg(feature = "tls-no-provider")]
    sentinel_tls: Option<Tls>,
}

impl Connector {
    pub(crate) fn new(config: &Config) -> Result<Self, ConfigError> {
        let Config { endpoint, server, .. } = config;
        for warning in config.warnings() {
            tracing::warn!("{warning}");
        }
        #[cfg(feature = "tls-no-provider")]
        let tls = server.uses_tls(endpoint).then(|| Tls::new(server)).transpose()?;
        Ok(Self {
            username: endpoint.username.clone(),
            password: Password::of(config)?,
            db: endpoint.db,
            resp3: endpoint.resp3,
            standalone: false,
            known: Arc::default(),
            address_map: server.address_map.clone(),
            client_name: server.client_name.clone(),
            unnamed: Arc::new(Once::new()),
            refused: Arc::default(),
            suspects: Arc::default(),
            #[cfg(feature = "tls-no-provider")]
            sentinel_tls: tls.clone().filter(|_| server.sentinel_tls.unwrap_or(endpoint.tls)),
            #[cfg(feature = "tls-no-provider")]
            tls: tls.filter(|_| endpoint.tls),
        })
    }

    /// Sentinels have credentials and TLS of their own, and no databases.
    pub(crate) fn for_sentinels(&self, settings: &ServerSettings) -> Self {
        Self {
            username: settings.sentinel_username.clone(),
            password: Password::Fixed(settings.sentinel_password.clone()),
            db: 0,
            resp3: false,
            #[cfg(feature = "tls-no-provider")]
            tls: self.sentinel_tls.clone(),
            ..self.clone()
        }
    }

    /// Connects to a server that a cluster node or a sentinel has named. The caller bounds the time.
    pub(crate) async fn connect_announced(&self, announced: &Address) -> Result<Conn, Reason> {
        let result = self.connect(&self.address_map.resolve(announced)).await;
        result.map_err(|reason| self.as_announced(announced, reason))
    }

    /// Adds to a failure to connect that the address was announced, since no setting shows it.
    pub(crate) fn as_announced(&self, announced: &Address, reason: Reason) -> Reason {
        if !matches!(reason.cause, Cause::ConnectFailed | Cause::ConnectTimeout) {
            return reason;
        }
        let dialled = self.address_map.resolve(announced);
        let advice = if dialled == *announced {
            "if that address can't be reached from here, add it to `address_map`".into()
        } else {
            format!("`address_map` turns that into {dialled}")
        };
        let detail = reason.detail.as_deref().unwrap_or("no answer");
        Reason::new(
            reason.cause,
            format_args!("{detail}. The servers announced {announced}; {advice}"),
        )
    }

    /// The caller bounds the time.
    pub(crate) async fn connect(&self, address: &Address) -> Result<Conn, Reason> {
        let fetch = || self.password.fetch(self.username.as_deref());
        let is_refusal = |reason: &Reason| reason.cause == Cause::Authentication;
        let (mut login, mut renewals) = fetch().await?;
        let mut result = self.connect_as(login.as_ref(), address).await;
        if result.as_ref().is_err_and(is_refusal) && self.password.can_change() {
            // It may have been replaced and revoked between its reading and its use.
            let fresh = fetch().await?;
            if fresh.0 != login {
                (login, renewals) = fresh;
                result = self.connect_as(login.as_ref(), address).await;
            }
            if let Some(reason) = result.as_ref().err().filter(|it| is_refusal(it))
                && std::mem::replace(&mut *self.refused.lock(), login.clone()) != login
            {
                tracing::warn!(node = %address, "new connections fail with the present credentials: {reason}");
            }
        }
        result.map(|conn| conn.renewed_by(renewals))
    }

    async fn connect_as(
        &self,
        login: Option<&Credential>,
        address: &Address,
    ) -> Result<Conn, Reason> {
        let mut hello = self.suspects.approach(address, clock::now());
        if self.resp3 && hello == Hello::Skip {
            // Learnt by another login. RESP3 can't do without HELLO.
            hello = Hello::Test;
        }
        // Each turn takes a more careful approach than the last, or uses up a test.
        let mut tests = hello::TESTS;
        loop {
            let stream = self.open(address).await;
            let mut conn =
                Conn::new(stream.map_err(|error| Reason::new(Cause::ConnectFailed, error))?);
            hello = match (self.handshake(&mut conn, login, hello).await, hello) {
                (Ok(()), _) => {
                    if !conn.hello_unanswered {
                        self.suspects.note(address, Hello::Send, clock::now());
                    }
                    return Ok(conn);
                }
                (Err(Unready::Refused(reason)), _) => return Err(reason),
                // Whichever reply is missing: a close on HELLO can swallow that of AUTH too.
                (Err(Unready::Closed { .. }), Hello::Send) => Hello::Test,
                (Err(Unready::Closed { at: "HELLO", .. }), Hello::Test) if !self.resp3 => {
                    tests -= 1;
                    if tests == 0 { Hello::Skip } else { Hello::Test }
                }
                (Err(Unready::Closed { at, error }), _) => {
                    let advice = match at {
                        "HELLO" => {
                            " at HELLO 3: if it speaks only RESP2, remove `protocol` from `url`"
                        }
                        "SELECT" => {
                            " at SELECT: if it has only database 0, remove the number from `url`"
                        }
                        _ => "",
                    };
                    return Err(Reason::new(Cause::ConnectFailed, format_args!("{error}{advice}")));
                }
            };
            self.suspects.note(address, hello, clock::now());
        }
    }

    async fn handshake(
        &self,
        conn: &mut Conn,
        login: Option<&Credential>,
        hello: Hello,
    ) -> Result<(), Unready> {
        let db = self.db.to_string();
        let mut steps = Vec::from_iter(login.map(|login| ("AUTH", login.args())));
        // Always PING or HELLO: a listener that accepts and stays silent is not a connection.
        if hello != Hello::Send {
            steps.push(("PING", vec![]));
        }
        if hello != Hello::Skip {
            steps.push(("HELLO", vec![if self.resp3 { "3" } else { "2" }]));
        }
        if self.db != 0 {
            steps.push(("SELECT", vec![&*db]));
        }
        // What closes on HELLO closes on CLIENT too.
        let name = self.client_name.as_deref().filter(|_| hello != Hello::Skip);
        steps.extend(name.map(|name| ("CLIENT", vec!["SETNAME", name])));

        // One step at a time where a close is feared, so that it is known which step caused it.
        for flush in steps.chunks(if hello == Hello::Send { steps.len() } else { 1 }) {
            for (command, args) in flush {
                let words: Vec<_> =
                    [command].into_iter().chain(args).map(|word| word.as_bytes()).collect();
                resp::write_command(&mut conn.out.bytes, &words);
            }
            for &(command, _) in flush {
                let reply = conn.reply().await.map_err(|error| Unready::of(error, command))?;
                match resp::error_text(&reply) {
                    Some(text) => self.judge(command, text).map_err(Unready::Refused)?,
                    None if command == "HELLO" => {
                        conn.clustered = says(&reply, "mode", "cluster") && !self.standalone;
                        conn.primary = says(&reply, "role", "master");
                        conn.replica = says(&reply, "role", "replica");
                    }
                    None => {}
                }
            }
        }
        conn.hello_unanswered = hello == Hello::Skip;
        if conn.hello_unanswered && self.client_name.is_some() {
            self.warn_unnamed("it closes the connection on commands that it does not know");
        }
        Ok(())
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
        let stream = race::connect(lookup_host((&**host, *port)).await?).await?;
        stream.set_nodelay(true)?;
        stream.socket().set_tcp_keepalive(&KEEPALIVE)?;
        #[cfg(feature = "tls-no-provider")]
        if let Some(tls) = &self.tls {
            return tls.wrap(host, stream).await;
        }
        Ok(Box::new(stream))
    }

    /// Decides what an error in the handshake means.
    fn judge(&self, command: &str, error: &[u8]) -> Result<(), Reason> {
        let (text, class) = (plain_text(error), ErrorClass::of(error));
        // Any answer to PING shows that somebody listens, which is all that it is sent for.
        let cause = if class.is_transient() && command != "PING" {
            Cause::Unavailable
        } else if class == ErrorClass::ConnectionDenied {
            Cause::ConnectFailed
        } else if class == ErrorClass::NoAuth {
            let advice = "NOAUTH the server wants a password: put it in `url` after a colon, as in \
                redis://:PASSWORD@host, or in `password`";
            return Err(Reason::new(Cause::Authentication, advice));
        } else if command == "AUTH" {
            Cause::Authentication
        } else if command == "PING" || command == "HELLO" && !self.resp3 {
            // Some proxies don't know HELLO, and RESP2 needs nothing from it.
            return Ok(());
        } else if command == "CLIENT" {
            // The name only helps an operator to read CLIENT LIST, which is not worth an outage.
            self.warn_unnamed(&text);
            return Ok(());
        } else {
            return Err(Reason::refused(format_args!("the handshake's {command} got: {text}")));
        };
        Err(Reason::new(cause, text))
    }

    fn warn_unnamed(&self, reason: &str) {
        self.unnamed.call_once(|| {
            tracing::warn!(
                reason,
                "the server does not take `client_name`, so connections have no name"
            );
        });
    }
}

/// Why a handshake did not end in a connection.
enum Unready {
    /// The other side went away while the reply to the command `at` was due.
    Closed {
        at: &'static str,
        error: io::Error,
    },
    Refused(Reason),
}

impl Unready {
    fn of(error: io::Error, at: &'static str) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Closed { at, error },
            _ => Self::Refused(Reason::new(Cause::ConnectFailed, error)),
        }
    }
}

/// Whether the reply to `HELLO` has this `value` under `name`.
pub(crate) fn says(hello: &Bytes, name: &str, value: &str) -> bool {
    resp::field(hello, name).is_some_and(|field| resp::blob(&field) == Some(value.as_bytes()))
}
