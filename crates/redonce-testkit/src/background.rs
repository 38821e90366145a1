//! A runtime on a thread of its own, so that a server of ours keeps going while a test blocks.

use std::io;

use tokio::{runtime::Handle, sync::oneshot};

/// Dropping it ends the thread, and every task on it.
pub(crate) struct Background {
    pub(crate) runtime: Handle,
    _running: oneshot::Sender<()>,
}

impl Background {
    pub(crate) fn start(name: &str) -> io::Result<Self> {
        let (running, stopped) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new().name(name.into()).spawn(move || runtime.block_on(stopped))?;
        Ok(Self { runtime: handle, _running: running })
    }
}
