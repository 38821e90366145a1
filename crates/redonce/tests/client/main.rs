//! The client against real servers. A test whose name starts with a code, such as `w1`, is that
//! row of docs/scenarios.md.

mod acl;
mod blocking;
#[cfg(feature = "cache")]
mod cache;
mod cluster;
mod config;
mod connections;
mod dedicated;
mod drop_in;
mod fidelity;
mod history;
mod idempotency;
mod observe;
mod overload;
mod retry;
mod sentinel;
mod support;
#[cfg(feature = "tls")]
mod tls;
mod writes;
