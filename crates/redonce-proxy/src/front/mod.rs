//! The side that faces clients.
//!
//! The `listeners` give each client one task, its `handler`. That joins three parts which don't know
//! each other's insides: the `connection` owns the socket, the client's state says what each command
//! needs, and its backend gets that from Redis. A reload gives each listener a new `listening`, which
//! its handlers take up between requests.

mod burst;
mod call_width;
mod connection;
mod handler;
mod listeners;
mod listening;
mod request;
pub(crate) mod socket;
mod stream;
mod tls;
#[cfg(unix)]
mod unix_socket;

pub(crate) use listeners::OpenListeners;
pub(crate) use listening::Front;
