//! What redonce's client and its proxy have in common: RESP commands in, RESP replies out.
//!
//! Applications use the `redonce` crate. This one serves redonce's own crates, and may change in any
//! release.
//!
//! A [`Handle`] names a pool and the limits of its calls. [`Handle::call`] starts a
//! [`Call`](call::Call), which runs one command, pipeline or transaction under one deadline. It gives
//! the server's bytes, or a [`CallError`](error::CallError) that says whether a write may have run.
//!
//! | To | Use |
//! |---|---|
//! | Read settings | [`config`] |
//! | Connect as another user, or with other settings | [`Login`], [`Handle::log_in`], [`Handle::succeed`] |
//! | Have a connection to oneself, for `WATCH`, pub/sub or `MONITOR` | [`dedicated`] |
//! | Build a cache | `cache`, [`tracking`] |

pub mod breaker;
#[cfg(feature = "cache")]
pub mod cache;
pub mod call;
mod catalog;
pub mod clock;
pub mod config;
mod cursors;
pub mod dedicated;
mod env;
pub mod error;
mod handle;
mod link;
mod login;
mod lost_writes;
mod net;
mod node;
pub mod observe;
pub mod own_keys;
mod pool;
mod records;
mod returns;
mod route;
mod scripts;
pub mod slot;
pub mod stock;
mod task;
pub mod tracking;
pub mod value;
mod waiters;

pub use env::Thread;
pub use handle::Handle;
pub use login::Login;
pub use net::Reread;
