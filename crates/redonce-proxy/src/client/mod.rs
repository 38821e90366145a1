//! What the proxy knows of a client: the `state` that it has asked for, and its entry in the
//! `roster`. The front reads both, and the backend keeps them true.

mod login;
mod roster;
mod state;
mod step;
mod subscriptions;

pub(crate) use login::LoginChange;
pub(crate) use roster::{Membership, Peer, Roster};
pub(crate) use state::{ClientState, Profile};
pub(crate) use step::{QueuedTransaction, Step};
