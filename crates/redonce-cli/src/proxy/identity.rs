//! Who a client is: its user, database, protocol and name. The server judges each change.

use bytes::Bytes;
use redonce::{
    Client,
    internal::{self, Login},
};
use redonce_core::resp;

use super::session::Session;

impl Session {
    /// The client for this session's login, once the server has accepted it.
    pub(super) async fn client(&mut self) -> Result<Client, Bytes> {
        match &self.admitted {
            Some((client, _)) => Ok(client.clone()),
            None => self.log_in(self.login.clone(), false).await,
        }
    }

    /// Nothing changes unless the server accepts `login`.
    async fn log_in(&mut self, login: Login, afresh: bool) -> Result<Client, Bytes> {
        if login != self.login && (self.watch.is_some() || self.subscriptions.is_some()) {
            return Err(internal::error(
                "NOTEXECUTED refused: the user, database and protocol can't change while keys are watched or channels subscribed",
            ));
        }
        let access = self.proxy.upstream.log_in(&login, afresh).await?;
        let client = access
            .client
            .pool(&self.listener.pool)
            .map_err(|error| internal::error(&format!("NOTEXECUTED {error}")))?;
        (self.login, self.admitted) = (login, Some((client.clone(), access)));
        Ok(client)
    }

    fn with_credentials(&self, user: &[u8], password: &[u8]) -> Result<Login, Bytes> {
        let text = |bytes: &[u8]| {
            String::from_utf8(bytes.into()).map_err(|_| {
                internal::error("NOTEXECUTED refused: the user and password must be UTF-8 text")
            })
        };
        Ok(Login {
            credentials: Some((text(user)?, text(password)?)),
            lent: false,
            ..self.login.clone()
        })
    }

    pub(super) async fn auth(&mut self, args: &[&[u8]]) {
        let login = match args {
            [password] => self.with_credentials(b"", password),
            [user, password] if !user.is_empty() => self.with_credentials(user, password),
            _ => Err(internal::error("ERR syntax error")),
        };
        let result = async { self.log_in(login?, true).await }.await;
        self.conclude(result);
    }

    pub(super) async fn select(&mut self, db: &[u8]) {
        let result = match str::from_utf8(db).ok().and_then(|db| db.parse().ok()) {
            Some(db) => self.log_in(Login { db, ..self.login.clone() }, false).await,
            None => Err(internal::error("ERR value is not an integer or out of range")),
        };
        self.conclude(result);
    }

    fn conclude(&mut self, result: Result<Client, Bytes>) {
        match result {
            Ok(_) => self.ok(),
            Err(error) => self.reply(error),
        }
    }

    pub(super) async fn hello(&mut self, args: &[&[u8]]) {
        let greeting = match self.negotiate(args).await {
            Ok(client) => internal::hello(&client).await,
            Err(error) => error,
        };
        let (Some(header), Some(mut fields)) = (resp::header(&greeting), resp::elements(&greeting))
        else {
            return self.reply(greeting);
        };
        self.reply(&greeting[..greeting.len() - header.rest.len()]);
        while let (Some(key), Some(value)) = (fields.next(), fields.next()) {
            self.reply(&key);
            match resp::blob(&key) {
                Some(b"id") => self.reply(format!(":{}\r\n", self.id)),
                Some(b"mode") => self.bulk(Some(b"standalone")),
                _ => self.reply(value),
            }
        }
    }

    /// `HELLO [protocol [AUTH user password] [SETNAME name]]`
    async fn negotiate(&mut self, args: &[&[u8]]) -> Result<Client, Bytes> {
        let (resp3, mut options) = match args {
            [] => (self.login.resp3, args),
            [version @ (b"2" | b"3"), options @ ..] => (*version == b"3", options),
            _ => return Err(internal::error("NOPROTO unsupported protocol version")),
        };
        let (mut login, mut afresh, mut name) = (self.login.clone(), false, None);
        loop {
            options = match options {
                [] => break,
                [option, user, password, rest @ ..] if option.eq_ignore_ascii_case(b"auth") => {
                    (login, afresh) = (self.with_credentials(user, password)?, true);
                    rest
                }
                [option, value, rest @ ..] if option.eq_ignore_ascii_case(b"setname") => {
                    name = Some(*value);
                    rest
                }
                _ => return Err(internal::error("ERR Syntax error in HELLO option")),
            };
        }
        let client = self.log_in(Login { resp3, ..login }, afresh).await?;
        name.map_or(Ok(()), |name| self.set_name(name))?;
        Ok(client)
    }

    pub(super) fn set_name(&mut self, name: &[u8]) -> Result<(), Bytes> {
        if name.len() > 1024 || !name.iter().all(u8::is_ascii_graphic) {
            return Err(internal::error(
                "ERR Client names cannot contain spaces, newlines or special characters.",
            ));
        }
        self.name = (!name.is_empty()).then(|| name.into());
        Ok(())
    }

    pub(super) fn reset(&mut self) {
        self.login = self.proxy.upstream.first_login(self.listener.lend_credentials);
        (self.admitted, self.name, self.multi, self.watch, self.subscriptions) =
            (None, None, None, None, None);
        self.reply(b"+RESET\r\n");
    }
}
