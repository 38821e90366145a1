//! The Lua programs that run batches.

use std::sync::{Arc, LazyLock};

/// A script's SHA-1, in lower-case hex.
pub type Sha = [u8; 40];

/// The name under which a server knows `source`.
pub fn sha(source: &[u8]) -> Sha {
    let mut hex = [0; 40];
    hex.copy_from_slice(sha1_smol::Sha1::from(source).digest().to_string().as_bytes());
    hex
}

// A program is one chunk of these parts, so each sees the locals of those before it.
const SINGLE_HEAD: &str = include_str!("single_head.lua");
const BATCH_HEAD: &str = include_str!("batch_head.lua");
const GUARD: &str = include_str!("guard.lua");
const MEND: &str = include_str!("mend.lua");
const SCRIPT: &str = include_str!("script.lua");
const GROUP: &str = include_str!("group.lua");
const SINGLE: &str = include_str!("single.lua");
const BATCH: &str = include_str!("batch.lua");
const RECEIPT: &str = include_str!("receipt.lua");

/// A batch runner. Lua builds every function anew on each run, so there are four sizes: for one
/// command, for lone commands, for groups too, and for groups with one user's script.
#[derive(Debug)]
pub struct Program {
    pub(super) source: Vec<u8>,
    pub(super) sha: Sha,
    script: Option<Sha>,
}

impl Program {
    fn new(source: Vec<u8>, script: Option<Sha>) -> Self {
        Self { sha: sha(&source), source, script }
    }

    fn of(parts: &[&str]) -> Self {
        Self::new(parts.concat().into(), None)
    }

    /// Runs one short command only.
    pub(super) fn single() -> &'static Program {
        static ONE: LazyLock<Program> =
            LazyLock::new(|| Program::of(&[SINGLE_HEAD, GUARD, MEND, SINGLE, RECEIPT]));
        &ONE
    }

    /// Runs lone commands only.
    pub(super) fn lone() -> &'static Program {
        static LONE: LazyLock<Program> =
            LazyLock::new(|| Program::of(&[BATCH_HEAD, GUARD, MEND, BATCH, RECEIPT]));
        &LONE
    }

    /// Runs everything but scripts.
    pub fn groups() -> Arc<Program> {
        static GROUPS: LazyLock<Arc<Program>> = LazyLock::new(|| {
            Arc::new(Program::of(&[BATCH_HEAD, GUARD, MEND, GROUP, BATCH, RECEIPT]))
        });
        GROUPS.clone()
    }

    /// Wraps a user's script, unless that would change what it does.
    ///
    /// The server must have compiled `source` on its own first. Only then is it a whole function
    /// body, which can't close the function around it and run outside the guard.
    pub fn wrap(source: &[u8]) -> Option<Program> {
        let mentions = |word: &str| memchr::memmem::find(source, word.as_bytes()).is_some();
        // Flags and these two settings hold for the whole run, the receipt included.
        if source.starts_with(b"#!") || mentions("setresp") || mentions("set_repl") {
            return None;
        }
        let name = sha(source);
        let runner = [BATCH_HEAD, GUARD, MEND, SCRIPT, GROUP, BATCH, RECEIPT].concat();
        let parts: [&[u8]; 6] = [
            // On the first line, so that errors keep their line numbers.
            b"local script = function(KEYS, ARGV, redis, ...) ",
            source,
            b"\nend\nlocal SHA = '",
            &name,
            b"'\n",
            runner.as_bytes(),
        ];
        Some(Self::new(parts.concat(), Some(name)))
    }

    /// The user's script in it.
    pub fn script(&self) -> Option<&Sha> {
        self.script.as_ref()
    }

    /// The length of its source.
    pub fn size(&self) -> usize {
        self.source.len()
    }

    /// Whether it can run all that `other` can.
    pub fn covers(&self, other: &Program) -> bool {
        other.script.is_none() || other.script == self.script
    }
}
