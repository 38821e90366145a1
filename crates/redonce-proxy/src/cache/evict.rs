//! The changes that a client asks of the cache by name: to set a key, or to remove some.

use std::sync::Arc;

use bytes::Bytes;
use redonce_core::{cache::Debt, command::Command};
use redonce_engine::{Handle, cache::lease, error::Outcome};

use super::{
    caller::CacheCaller,
    layout::Strings,
    listing,
    stores::NewTtls,
    writes::{CacheWrites, Grouping},
};
use crate::protocol::{Answer, NoReply, frame};

/// Runs the write `command`, and ends the copies and leases that it outdates.
pub(super) async fn change(caller: &Arc<CacheCaller>, command: &Command<'_>) -> Answer {
    let commands = std::slice::from_ref(command);
    let ttls = NewTtls::of(Some(caller), commands);
    let retimed = ttls.applied_to(commands);
    let commands = retimed.as_deref().unwrap_or(commands);
    let writes = CacheWrites::begin(caller, commands, Grouping::Together);
    let work =
        async { Ok(caller.access().redis()?.for_change().call().command(&commands[0]).await?) };
    writes.around(work).await
}

/// Deletes the keys that match `pattern`, and replies with their number. It `may_block` the server.
pub(super) async fn clear(caller: &Arc<CacheCaller>, pattern: &[u8], may_block: bool) -> Answer {
    let (mut clearing, mut deleted) = (Clearing { caller, pattern, is_open: true }, 0);
    let forget = |keys: &[Bytes], count| {
        deleted += count;
        for (key, prefix) in keys.iter().filter_map(|key| Some((key, caller.prefix(key)?))) {
            prefix.cache.copies.forget(key);
        }
    };
    let cleared = match caller.access().redis().map(Handle::for_change) {
        Ok(handle) if may_block && let Some(start) = listing::start_of(pattern) => {
            listing::clear(&handle, start, forget).await
        }
        Ok(handle) => lease::clear(&handle, &Strings, pattern, forget).await,
        Err(error) => Err(Err(error)),
    };
    clearing.is_open = false;
    let failure = match cleared {
        Ok(()) => {
            clearing.delete_again();
            return Ok(frame::integer(deleted));
        }
        Err(failure) => failure.map_err(NoReply::from),
    };
    let is_owed = clearing.fail(failure.as_ref().is_err_and(|it| !it.cause.is_final()));
    failure.map_err(|failure| match deleted {
        _ if is_owed => failure.with_delete_owed(),
        0 => failure,
        _ => NoReply { outcome: Outcome::Unknown, ..failure },
    })
}

/// A `REDONCE.CLEAR` that is under way. One that its client gives up is owed.
struct Clearing<'a> {
    caller: &'a CacheCaller,
    pattern: &'a [u8],
    is_open: bool,
}

impl Clearing<'_> {
    fn debt(&self) -> Debt {
        Debt::Pattern(Bytes::copy_from_slice(self.pattern))
    }

    fn delete_again(&self) {
        if let Some(prefix) = self.caller.prefix(self.pattern) {
            self.caller.access().delete_again(&prefix.cache, || self.debt());
        }
    }

    /// Says whether it is owed now, which it can be if it `may_pass`.
    fn fail(&self, may_pass: bool) -> bool {
        let is_owed = may_pass && self.caller.access().owe(self.debt());
        if is_owed {
            self.delete_again();
        }
        // Which copies it would have ended is not known now.
        self.caller.login_cache.prefixes.forget_all();
        is_owed
    }
}

impl Drop for Clearing<'_> {
    fn drop(&mut self) {
        if self.is_open {
            self.fail(true);
        }
    }
}
