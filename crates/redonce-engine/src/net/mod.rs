//! Sockets: dialling, the handshake, and framed reading and writing.

mod conn;
mod credentials;
mod dial;
mod hello;
mod race;
mod reread;
#[cfg(feature = "tls-no-provider")]
mod tls;

pub(crate) use conn::Conn;
pub(crate) use credentials::Password;
pub(crate) use dial::{Connector, says};
pub(crate) use race::first_success;
pub use reread::Reread;
