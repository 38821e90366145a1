//! Sockets: dialling, the handshake, and framed reading and writing.

mod conn;
mod dial;
mod hello;
mod race;
#[cfg(feature = "tls")]
mod tls;

pub(crate) use conn::Conn;
pub(crate) use dial::Connector;
