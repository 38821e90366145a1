//! Which server process has given out each cursor of a scan that is under way.
//!
//! Each process orders its keys in its own way, so with another's cursor it skips some. On a direct
//! connection the caller would see the connection break. Here it sees nothing, so the scan must
//! start again by itself.

use std::{
    collections::{HashMap, VecDeque},
    hash::{BuildHasher, RandomState},
};

use parking_lot::Mutex;

use crate::config::Address;

/// Callers need not finish a scan, so the oldest are forgotten.
const MAX_SCANS: usize = 1024;

/// Stands for one server process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process(u64);

#[derive(Default)]
pub(crate) struct Cursors {
    hasher: RandomState,
    /// The hash of each key and cursor, from the oldest.
    given: Mutex<VecDeque<(u64, Process)>>,
    /// The pool's count of reconnects, and the process at each address for as long as that stands.
    processes: Mutex<(u64, HashMap<Option<Address>, Process>)>,
}

impl Cursors {
    /// The process at `address`, unless it may have changed since it was noted.
    pub(crate) fn process(&self, address: &Option<Address>, reconnects: u64) -> Option<Process> {
        let (noted_at, processes) = &*self.processes.lock();
        processes.get(address).copied().filter(|_| *noted_at == reconnects)
    }

    /// Notes the `run_id` at `address`. Where the server won't tell, the address must do.
    pub(crate) fn note_process(
        &self,
        address: Option<Address>,
        run_id: Option<&[u8]>,
        reconnects: u64,
    ) -> Process {
        let process = Process(self.hasher.hash_one((&address, run_id)));
        let (noted_at, processes) = &mut *self.processes.lock();
        if std::mem::replace(noted_at, reconnects) != reconnects {
            processes.clear();
        }
        processes.insert(address, process);
        process
    }

    /// Notes that `process` has given out `cursor` for `key`, or for all keys.
    pub(crate) fn give(&self, key: Option<&[u8]>, cursor: &[u8], process: Process) {
        let mut given = self.given.lock();
        if given.len() == MAX_SCANS {
            given.pop_front();
        }
        given.push_back((self.hasher.hash_one((key, cursor)), process));
    }

    /// Who gave `cursor` out.
    pub(crate) fn giver(&self, key: Option<&[u8]>, cursor: &[u8]) -> Option<Process> {
        let wanted = self.hasher.hash_one((key, cursor));
        self.given.lock().iter().find(|(hash, _)| *hash == wanted).map(|(_, process)| *process)
    }

    /// Forgets a cursor whose page has been answered.
    pub(crate) fn forget(&self, key: Option<&[u8]>, cursor: &[u8]) {
        let (mut given, wanted) = (self.given.lock(), self.hasher.hash_one((key, cursor)));
        if let Some(at) = given.iter().position(|(hash, _)| *hash == wanted) {
            given.remove(at);
        }
    }
}
