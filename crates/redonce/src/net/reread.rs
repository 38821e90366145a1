//! A value that is made from files, and follows them.

use std::{fs, path::PathBuf, sync::Arc};

use parking_lot::Mutex;

use crate::config::ConfigError;

type Make<T> = dyn Fn() -> Result<T, ConfigError> + Send + Sync;

/// It is made again when its files have changed. While they can't be used, as between the writing
/// of a certificate and of its key, the last good value stands.
#[derive(Clone)]
pub struct Reread<T>(Arc<Inner<T>>);

struct Inner<T> {
    files: Vec<PathBuf>,
    make: Box<Make<T>>,
    /// What the files last held. It stays locked while they are read, so no older value wins.
    seen: Mutex<Vec<Option<Vec<u8>>>>,
    value: Mutex<T>,
}

impl<T: Clone + Send + 'static> Reread<T> {
    /// `first` is what `make` gives now.
    pub fn new(
        first: T,
        files: impl IntoIterator<Item = PathBuf>,
        make: impl Fn() -> Result<T, ConfigError> + Send + Sync + 'static,
    ) -> Self {
        let (files, make) = (files.into_iter().collect(), Box::new(make));
        Self(Arc::new(Inner { files, make, seen: Mutex::default(), value: first.into() }))
    }

    /// The value as of now.
    pub async fn get(&self) -> T {
        if !self.0.files.is_empty() {
            let inner = self.0.clone();
            let _ = tokio::task::spawn_blocking(move || inner.refresh()).await;
        }
        self.0.value.lock().clone()
    }
}

impl<T> Inner<T> {
    fn refresh(&self) {
        let mut seen = self.seen.lock();
        let now: Vec<_> = self.files.iter().map(|path| fs::read(path).ok()).collect();
        if *seen == now {
            return;
        }
        match (self.make)() {
            Ok(value) => *self.value.lock() = value,
            Err(error) => tracing::warn!("keeping what was read before, since {error}"),
        }
        *seen = now;
    }
}
