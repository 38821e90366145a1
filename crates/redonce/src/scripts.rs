//! The users' scripts that a client has seen, by SHA-1 and by source.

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
    /// Spares each `EVAL` the SHA-1 of its source, which would cost more than the rest of the call.
    by_source: HashMap<Arc<[u8]>, Script>,
    /// With their sizes, the oldest first.
    order: VecDeque<(Sha, Arc<[u8]>, usize)>,
    bytes: usize,
}

impl Scripts {
    pub(crate) fn by_sha(&self, sha: &[u8]) -> Option<Script> {
        let mut sha = Sha::try_from(sha).ok()?;
        sha.make_ascii_lowercase();
        self.0.read().by_sha.get(&sha).cloned()
    }

    pub(crate) fn by_source(&self, source: &[u8]) -> Option<Script> {
        self.0.read().by_source.get(source).cloned()
    }

    /// Learns one of redonce's own scripts. They are known to compile, so no server need vouch.
    pub(crate) fn trust(&self, source: &str) {
        if self.by_source(source.as_bytes()).is_none() {
            self.learn(source.as_bytes());
        }
    }

    /// Only for a source that the server has compiled on its own: see [`Program::wrap`].
    pub(crate) fn learn(&self, source: &[u8]) {
        let sha = ledger::sha(source);
        let program = Program::wrap(source);
        let size = source.len() + program.as_ref().map_or(0, Program::size);
        let script = program.map_or(Script::Bare, |program| Script::Wrapped(program.into()));

        let known = &mut *self.0.write();
        if known.by_sha.insert(sha, script.clone()).is_none() {
            while (known.order.len() >= MAX_SCRIPTS || known.bytes + size > MAX_BYTES)
                && let Some((sha, source, size)) = known.order.pop_front()
            {
                known.by_sha.remove(&sha);
                known.by_source.remove(&source);
                known.bytes -= size;
            }
            let source = Arc::<[u8]>::from(source);
            known.by_source.insert(source.clone(), script.clone());
            known.order.push_back((sha, source, size));
            known.bytes += size;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_script_is_forgotten_under_both_its_names() {
        let (scripts, source) = (Scripts::default(), |n| format!("#!lua\nreturn {n}").into_bytes());
        (0..=MAX_SCRIPTS).for_each(|n| scripts.learn(&source(n)));
        let known = |n| {
            let sha = ledger::sha(&source(n));
            (scripts.by_sha(&sha).is_some(), scripts.by_source(&source(n)).is_some())
        };
        assert_eq!([0, 1, MAX_SCRIPTS].map(known), [(false, false), (true, true), (true, true)]);
    }
}
