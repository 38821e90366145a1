//! Connections that one caller has to itself: for blocking commands, `WATCH` and pub/sub.

mod connection;
pub(crate) mod feed;
mod line;
pub(crate) mod own_keys;
mod shelf;
mod subscriber;
pub(crate) mod topics;

pub use connection::Dedicated;
pub(crate) use connection::Session;
pub(crate) use shelf::{Borrowed, Shelf};
pub use subscriber::{Notice, Subscriber};
