//! A listening Unix socket and its file, whose name a new proxy can take over.

use std::{
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::net::{UnixListener, UnixStream};

use super::stream::Accepted;

/// How often a quiet socket looks whether it still has its name.
const RECLAIM: Duration = Duration::from_millis(250);

pub(super) struct UnixSocket {
    /// It is dropped first, while the open socket keeps its inode from being used again.
    file: SocketFile,
    listener: UnixListener,
}

/// It is removed when dropped, unless another socket has taken its name.
struct SocketFile {
    path: PathBuf,
    inode: u64,
    shared: bool,
    /// As it was last seen.
    mode: Option<fs::Permissions>,
    /// The name that it is to take from a running proxy.
    successor_of: Option<PathBuf>,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl UnixSocket {
    pub(super) fn bind(name: &Path, shared: bool) -> io::Result<Self> {
        let (mut path, mut successor_of) = (name.to_owned(), None);
        let is_socket = |path: &Path| fs::metadata(path).is_ok_and(|it| it.file_type().is_socket());
        if is_socket(name) && std::os::unix::net::UnixStream::connect(name).is_ok() {
            if !shared {
                return Err(io::Error::other("another process listens there"));
            }
            path.set_file_name(format!(".{:06x}", fastrand::u32(..1 << 24)));
            successor_of = Some(name.to_owned());
        } else if is_socket(name) {
            // A killed proxy left it behind.
            fs::remove_file(name)?;
        }
        let listener = UnixListener::bind(&path)?;
        let inode = fs::metadata(&path)?.ino();
        Ok(Self { file: SocketFile { inode, shared, mode: None, path, successor_of }, listener })
    }

    pub(super) fn take_over(&mut self) -> io::Result<()> {
        if let Some(name) = self.file.successor_of.take() {
            fs::set_permissions(&self.file.path, fs::metadata(&name)?.permissions())?;
            fs::rename(&self.file.path, &name)?;
            self.file.path = name;
        }
        Ok(())
    }

    pub(super) fn path(&self) -> &Path {
        &self.file.path
    }

    pub(super) async fn accept(&mut self) -> io::Result<Accepted> {
        loop {
            if let Ok(accepted) = tokio::time::timeout(RECLAIM, self.listener.accept()).await {
                return Ok(from_unix(accepted?.0, self.path()));
            }
            self.reclaim_name();
        }
    }

    /// A successor that is stopped again leaves the name to nobody.
    fn reclaim_name(&mut self) {
        let file = &mut self.file;
        let found = fs::metadata(&file.path).ok();
        file.mode = found.as_ref().map(fs::Metadata::permissions).or(file.mode.take());
        if file.shared
            && found.is_none_or(|found| found.ino() != file.inode)
            && let Ok(mut again) = Self::bind(&file.path, false)
        {
            if let Some(mode) = file.mode.take() {
                let _ = fs::set_permissions(&file.path, mode);
            }
            again.file.shared = true;
            *self = again;
        }
    }

    pub(super) fn close(self) -> io::Result<Vec<Accepted>> {
        let (listener, path) = (self.listener.into_std()?, self.file.path.clone());
        drop(self.file);
        let adopt = |stream: std::os::unix::net::UnixStream| {
            stream.set_nonblocking(true)?;
            io::Result::Ok(from_unix(UnixStream::from_std(stream)?, &path))
        };
        Ok(listener.incoming().map_while(Result::ok).flat_map(adopt).collect())
    }
}

fn from_unix(stream: UnixStream, path: &Path) -> Accepted {
    (Box::new(stream), [(); 2].map(|()| format!("{}:0", path.display())))
}
