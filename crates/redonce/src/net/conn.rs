//! One connection, as requests out and frames in.

use std::{
    future::poll_fn,
    io,
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Bytes, BytesMut};
use redonce_core::resp::{self, Scanner};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};

const READ_SIZE: usize = 32 * 1024;
/// A buffer that one large value grew past this is let go afterwards.
const KEPT_CAPACITY: usize = 1 << 20;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {
    fn socket(&self) -> SockRef<'_>;
}

impl Stream for tokio::net::TcpStream {
    fn socket(&self) -> SockRef<'_> {
        self.into()
    }
}

#[cfg(unix)]
impl Stream for tokio::net::UnixStream {
    fn socket(&self) -> SockRef<'_> {
        self.into()
    }
}

/// All progress is kept here and not in futures, so each of those is safe to cancel.
pub(crate) struct Conn {
    stream: Box<dyn Stream>,
    input: BytesMut,
    scanner: Scanner,
    /// Requests that wait to be written, from `out_at` on.
    pub(crate) out: Vec<u8>,
    out_at: usize,
    written: u64,
    unflushed: bool,
    /// Whether the server said that it is part of a cluster.
    pub(crate) clustered: bool,
    /// Whether the endpoint closes the connection on `HELLO`, so that this one was made without.
    /// It is then a proxy such as twemproxy, which closes on every command that it does not know.
    pub(crate) hello_unanswered: bool,
}

impl Conn {
    pub(super) fn new(stream: Box<dyn Stream>) -> Self {
        Self {
            stream,
            input: BytesMut::new(),
            scanner: Scanner::default(),
            out: Vec::new(),
            out_at: 0,
            written: 0,
            unflushed: false,
            clustered: false,
            hello_unanswered: false,
        }
    }

    /// How many bytes have ever left us. What lies beyond can't have reached the server.
    pub(crate) fn written(&self) -> u64 {
        self.written
    }

    /// What `written` will be once `out` is empty.
    pub(crate) fn queued(&self) -> u64 {
        self.written + (self.out.len() - self.out_at) as u64
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.out.is_empty() && !self.unflushed
    }

    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.out_at < self.out.len() {
            let count =
                ready!(Pin::new(&mut *self.stream).poll_write(cx, &self.out[self.out_at..]))?;
            if count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.out_at += count;
            self.written += count as u64;
            self.unflushed = true;
        }
        self.out.clear();
        self.out.shrink_to(KEPT_CAPACITY);
        self.out_at = 0;
        if self.unflushed {
            ready!(Pin::new(&mut *self.stream).poll_flush(cx))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    /// The next frame, if it is a string, a nil, a count or `OK` that has been read already.
    #[inline(always)]
    pub(crate) fn short_frame(&mut self) -> Option<Bytes> {
        let end = self.scanner.scan_short(&self.input).filter(|&end| end <= KEPT_CAPACITY)?;
        Some(self.input.split_to(end).freeze())
    }

    /// The next frame, pushes included.
    pub(crate) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        loop {
            if let Some(frame) = self.scanner.take(&mut self.input).map_err(io::Error::other)? {
                if frame.len() > KEPT_CAPACITY {
                    self.input = BytesMut::from(&self.input[..]);
                }
                return Poll::Ready(Ok(frame));
            }
            let missing = self.scanner.expects().saturating_sub(self.input.len());
            if self.input.capacity() - self.input.len() < missing.max(READ_SIZE / 8) {
                self.input.reserve(missing + READ_SIZE);
            }
            let stream = Pin::new(&mut *self.stream);
            if ready!(tokio_util::io::poll_read_buf(stream, cx, &mut self.input))? == 0 {
                let closed =
                    io::Error::new(io::ErrorKind::UnexpectedEof, "closed by the other side");
                return Poll::Ready(Err(closed));
            }
        }
    }

    /// The next frame. Meanwhile it writes what is queued.
    pub(crate) fn poll_exchange(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        let _ = self.poll_flush(cx)?;
        self.poll_frame(cx)
    }

    pub(crate) async fn frame(&mut self) -> io::Result<Bytes> {
        poll_fn(|cx| self.poll_exchange(cx)).await
    }

    /// The next frame that is not a push.
    pub(crate) async fn reply(&mut self) -> io::Result<Bytes> {
        loop {
            let frame = self.frame().await?;
            if !frame.starts_with(b">") {
                return Ok(frame);
            }
        }
    }

    pub(crate) async fn request(&mut self, args: &[&[u8]]) -> io::Result<Bytes> {
        resp::write_command(&mut self.out, args);
        self.reply().await
    }

    /// Whether an idle connection is still open and has nothing to say. It asks the kernel, as the
    /// runtime may not have heard of a close yet.
    pub(crate) fn is_quiet(&self) -> bool {
        let peeked = self.stream.socket().peek(&mut [MaybeUninit::uninit()]);
        self.input.is_empty()
            && peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Makes the close a reset, so that the kernel drops what it has not sent yet.
    pub(crate) fn discard_unsent(&self) {
        let _ = self.stream.socket().set_linger(Some(std::time::Duration::ZERO));
    }
}
