//! The users' scripts that a client has seen, by SHA-1.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::RwLock;
use redonce_core::ledger::{self, Program, Sha};

/// Past either limit the oldest script is forgotten, and is learnt again at its next use.
const MAX_SCRIPTS: usize = 4096;
const MAX_BYTES: usize = 64 << 20;

/// A script that the server has compiled.
#[derive(Clone)]
pub(crate) enum Script {
    Wrapped(Arc<Program>),
    /// It can't be wrapped faithfully.
    Bare,
}

#[derive(Default)]
pub(crate) struct Scripts(RwLock<Known>);

#[derive(Default)]
struct Known {
    by_sha: HashMap<Sha, Script>,
    /// With their sizes, the oldest first.
    order: VecDeque<(Sha, usize)>,
    bytes: usize,
}

impl Scripts {
    pub(crate) fn get(&self, sha: &[u8]) -> Option<Script> {
        let mut sha = Sha::try_from(sha).ok()?;
        sha.make_ascii_lowercase();
        self.0.read().by_sha.get(&sha).cloned()
    }

    /// Learns one of redonce's own scripts. They are known to compile, so no server need vouch.
    pub(crate) fn trust(&self, source: &str) {
        if self.get(&ledger::sha(source.as_bytes())).is_none() {
            self.learn(source.as_bytes());
        }
    }

    /// Only for a source that the server has compiled on its own: see [`Program::wrap`].
    pub(crate) fn learn(&self, source: &[u8]) -> Script {
        let sha = ledger::sha(source);
        let program = Program::wrap(source);
        let size = program.as_ref().map_or(0, Program::size);
        let script = program.map_or(Script::Bare, |program| Script::Wrapped(program.into()));

        let known = &mut *self.0.write();
        if known.by_sha.insert(sha, script.clone()).is_none() {
            while (known.order.len() >= MAX_SCRIPTS || known.bytes + size > MAX_BYTES)
                && let Some((oldest, size)) = known.order.pop_front()
            {
                known.by_sha.remove(&oldest);
                known.bytes -= size;
            }
            known.order.push_back((sha, size));
            known.bytes += size;
        }
        script
    }
}
