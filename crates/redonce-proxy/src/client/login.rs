//! Reads the commands that change who a client is: `AUTH`, `HELLO` and `SELECT`.

use bytes::Bytes;
use redonce_engine::Login;

use crate::{
    protocol::{
        Denial,
        frame::{self, rejection},
    },
    settings::ListenerPassword,
};

const WRONGPASS: &str = "WRONGPASS invalid username-password pair or user is disabled.";

/// A login that a client asks for.
pub(crate) struct LoginChange {
    pub(crate) login: Login,
    /// Whether it brings a password, which no earlier verdict may stand for.
    pub(crate) afresh: bool,
    /// Whether the reply is the server's greeting.
    pub(crate) greets: bool,
    pub(super) name: Option<Bytes>,
}

impl LoginChange {
    pub(super) fn parse(command: &str, args: &[&[u8]], present: &Login) -> Result<Self, Denial> {
        let mut change =
            Self { login: present.clone(), afresh: false, greets: command == "hello", name: None };
        match (command, args) {
            ("auth", [password]) => change.set_credentials(None, password)?,
            ("auth", [user, password]) => change.set_credentials(Some(user), password)?,
            ("select", [db]) => change.login.db = frame::require_number(db)?,
            ("hello", []) => {}
            ("hello", [version, options @ ..]) => change.negotiate(version, options)?,
            _ => return Err(rejection("ERR syntax error")),
        }
        Ok(change)
    }

    /// The change on a listener that has its own `password`: only that one logs in.
    pub(super) fn past(mut self, password: Option<&ListenerPassword>) -> Result<Self, Denial> {
        let Some(password) = password.filter(|_| self.afresh) else { return Ok(self) };
        match self.login.credentials.take() {
            Some((user, given)) if matches!(&*user, "" | "default") && password.is(&given) => {
                (self.login.lent, self.afresh) = (true, false);
            }
            Some(_) => return Err(rejection(WRONGPASS)),
            None => {}
        }
        Ok(self)
    }

    /// `HELLO version [AUTH user password] [SETNAME name]`
    fn negotiate(&mut self, version: &[u8], mut options: &[&[u8]]) -> Result<(), Denial> {
        self.login.resp3 = match frame::number(version) {
            Some(version @ (2 | 3)) => version == 3,
            Some(_) => return Err(rejection("NOPROTO unsupported protocol version")),
            None => {
                return Err(rejection("ERR Protocol version is not an integer or out of range"));
            }
        };
        loop {
            options = match options {
                [] => return Ok(()),
                [option, user, password, rest @ ..] if option.eq_ignore_ascii_case(b"auth") => {
                    self.set_credentials(Some(user), password)?;
                    rest
                }
                [option, name, rest @ ..] if option.eq_ignore_ascii_case(b"setname") => {
                    self.name = Some(client_name(name).map_err(rejection)?);
                    rest
                }
                [option, ..] => {
                    let option = frame::quoted(option);
                    return Err(rejection(format_args!(
                        "ERR Syntax error in HELLO option '{option}'"
                    )));
                }
            };
        }
    }

    fn set_credentials(&mut self, user: Option<&[u8]>, password: &[u8]) -> Result<(), Denial> {
        // In a login an empty name stands for the default user, whom this does not name.
        if user.is_some_and(<[u8]>::is_empty) {
            return Err(rejection(WRONGPASS));
        }
        let text = |bytes: &[u8]| {
            String::from_utf8(bytes.into())
                .map_err(|_| frame::refusal("the user and password must be UTF-8 text"))
        };
        self.login.credentials = Some((text(user.unwrap_or_default())?, text(password)?));
        (self.login.lent, self.afresh) = (false, true);
        Ok(())
    }
}

/// A name that can stand in a line of `CLIENT LIST`, or else the server's error for it.
pub(super) fn client_name(name: &[u8]) -> Result<Bytes, &'static str> {
    if !name.iter().all(u8::is_ascii_graphic) {
        return Err("ERR Client names cannot contain spaces, newlines or special characters.");
    }
    Ok(Bytes::copy_from_slice(name))
}
