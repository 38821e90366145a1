//! A client's socket, and the requests and replies that wait on either side of it.
//!
//! Reading never waits for writing. Many clients write a whole pipeline before they read, and
//! would otherwise wait for us while we wait for them.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    pin::{Pin, pin},
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use redonce_core::{command::Command, resp};
use redonce_engine::call::Undelivered;
use tokio::{
    io::{AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::Sleep,
};

use super::{
    burst::Burst,
    request::{Fatal, Parser},
    stream::ClientStream,
};
use crate::client::Membership;

/// What an idle client costs to read from.
const IDLE_BUFFER: usize = 2048;
/// How far a client is read ahead of its replies, while those are moving. Twice this is held
/// outside the shared limit, so that others' large requests never fail its ordinary ones.
const READ_AHEAD: usize = 64 * 1024;
/// A reply of this size is written from where it lies, and smaller ones are copied together.
const CHUNK: usize = 64 * 1024;
/// The part of `max_buffered_bytes` that a client's unread replies may fill before it has to wait.
const BACKLOG_SHARE: usize = 64;
/// A client that closes its side on the heels of its requests still wants them run. One that has
/// waited this long first has given up, and may be about to send newer writes elsewhere.
const GIVEN_UP: Duration = Duration::from_millis(200);
/// How long after its last reply a client may take to notice that we have closed.
const LINGER: Duration = Duration::from_secs(1);
/// How long one may go on sending after that.
const LONGEST_LINGER: Duration = Duration::from_secs(10);

/// How a connection is to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ConnectionEnd {
    /// After its replies have been delivered.
    Close,
    /// At once.
    Drop,
    /// For holding the most of `max_buffered_bytes`.
    Evicted,
}

#[derive(Default)]
struct Output {
    chunks: VecDeque<Bytes>,
    /// What follows the chunks.
    tail: Vec<u8>,
    /// How much is sent of the first chunk, or else of the tail. That stays in memory with the rest.
    sent: usize,
    /// How much is unsent.
    len: usize,
    /// A popped job, and how many unsent bytes come before it. If none of it is ever written, it
    /// goes back to its queue.
    job: Option<(Arc<Undelivered>, usize)>,
}

impl Output {
    fn push(&mut self, frame: Bytes) {
        self.len += frame.len();
        if !self.tail.is_empty() && (frame.len() >= CHUNK || self.tail.len() >= 4 * CHUNK) {
            self.chunks.push_back(std::mem::take(&mut self.tail).into());
        }
        match frame.len() {
            CHUNK.. => self.chunks.push_back(frame),
            _ => self.tail.extend_from_slice(&frame),
        }
    }

    fn front(&self) -> &[u8] {
        &self.chunks.front().map_or(&self.tail[..], |chunk| chunk)[self.sent..]
    }

    fn advance(&mut self, count: usize) {
        match &mut self.job {
            Some((_, ahead)) if count <= *ahead => *ahead -= count,
            Some((job, _)) => {
                job.delivered();
                self.job = None;
            }
            None => {}
        }
        self.len -= count;
        self.sent += count;
        if self.front().is_empty() {
            self.sent = 0;
            if self.chunks.pop_front().is_none() {
                self.tail.clear();
                self.tail.shrink_to(2 * IDLE_BUFFER);
            }
        }
    }
}

pub(super) struct ClientConnection {
    stream: Box<dyn ClientStream>,
    pub(super) member: Membership,
    input: BytesMut,
    /// The most that `input` has held. What was taken from it stays in memory with the rest.
    input_peak: usize,
    parser: Parser,
    output: Output,
    pub(super) burst: Burst,
    /// Wakes it when the client has paused for long enough.
    pause: Option<Pin<Box<Sleep>>>,
    /// What is held for this client elsewhere.
    pub(super) held_elsewhere: usize,
    /// Whether the client has sent all that it will.
    ended: bool,
    /// Whether it can no longer be written to. What it sent before still runs, as on a server.
    broken: bool,
    /// Whether the stream may hold back some of what it has taken, as TLS does.
    unflushed: bool,
    written_at: Option<Instant>,
}

impl ClientConnection {
    pub(super) fn new(
        stream: Box<dyn ClientStream>,
        member: Membership,
        max_request_bytes: usize,
    ) -> Self {
        Self {
            stream,
            member,
            input: BytesMut::new(),
            input_peak: 0,
            parser: Parser::new(max_request_bytes),
            output: Output::default(),
            burst: Burst::default(),
            pause: None,
            held_elsewhere: 0,
            ended: false,
            broken: false,
            unflushed: false,
            written_at: None,
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ended
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken
    }

    pub(super) fn has_input(&self) -> bool {
        !self.input.is_empty()
    }

    /// The bytes of replies that the socket has not taken yet.
    pub(super) fn unsent(&self) -> usize {
        self.output.len
    }

    /// How many may be unsent before nothing more is fetched for this client.
    pub(super) fn backlog_limit(&self) -> usize {
        (self.member.roster.max_buffered_bytes() / BACKLOG_SHARE).max(READ_AHEAD)
    }

    /// Moves whole requests to `requests`, until that has `most`.
    pub(super) fn take(&mut self, requests: &mut Vec<Bytes>, most: usize) -> Result<(), Fatal> {
        if self.input_peak > 2 * READ_AHEAD && self.input.len() < self.input_peak / 4 {
            self.input = BytesMut::from(&self.input[..]);
            self.input_peak = self.input.len();
        }
        while requests.len() < most
            && let Some(request) = self.parser.next(&mut self.input)?
        {
            requests.push(request);
        }
        Ok(())
    }

    /// Queues a frame, which is written when the connection is next polled.
    pub(super) fn send(&mut self, frame: Bytes) {
        if !self.broken {
            self.output.push(frame);
        }
    }

    /// Says that the next frame holds this `job`. All earlier ones must have been written.
    pub(super) fn announce(&mut self, job: Arc<Undelivered>) {
        debug_assert!(self.output.job.is_none());
        if !self.broken {
            self.output.job = Some((job, self.output.len));
        }
    }

    /// Reads once if `reads`, writes all that the socket takes, and says whether anything arrived.
    /// If so it must be called again, as no wake-up is arranged for more.
    pub(super) fn exchange(
        &mut self,
        cx: &mut Context<'_>,
        reads: bool,
    ) -> Result<bool, ConnectionEnd> {
        self.exchange_keeping(cx, reads, 0)
    }

    /// The same, but the last byte of the replies is kept back. A client that waits for them then
    /// pauses, and does not start its next pipeline.
    pub(super) fn exchange_but_last(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Result<bool, ConnectionEnd> {
        self.exchange_keeping(cx, true, 1)
    }

    fn exchange_keeping(
        &mut self,
        cx: &mut Context<'_>,
        reads: bool,
        kept: usize,
    ) -> Result<bool, ConnectionEnd> {
        // Reading comes first, so that nothing that it finds was sent in answer to this write.
        let arrived = reads && !self.ended && self.poll_read(cx) == Poll::Ready(true);
        let _ = self.poll_flush(cx, kept);
        self.member.hold(self.held());
        self.obey(cx).map(|()| arrived)
    }

    /// What it holds of `max_buffered_bytes`.
    fn held(&self) -> usize {
        let held = self.input_peak + self.output.sent + self.output.len + self.held_elsewhere;
        held.saturating_sub(2 * READ_AHEAD)
    }

    /// Counts a reply of `bytes` that is about to be built. False if it could never fit.
    pub(super) fn make_room(&mut self, bytes: usize) -> Result<bool, ConnectionEnd> {
        let held = self.held() + bytes;
        if held > self.member.roster.max_buffered_bytes() {
            return Ok(false);
        }
        self.member.hold(held);
        if self.member.peer.evicted.load(SeqCst) { Err(ConnectionEnd::Evicted) } else { Ok(true) }
    }

    /// Ready once closing the client can't cut a pipeline in which a write has run.
    pub(super) fn poll_pause(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(end) = self.burst.pause_ends().map(tokio::time::Instant::from_std) else {
            return Poll::Ready(());
        };
        let pause = self.pause.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(end)));
        if pause.deadline() != end {
            pause.as_mut().reset(end);
        }
        pause.as_mut().poll(cx)
    }

    /// With a request unanswered, finds out whether it is in one pipeline with the writes before it.
    pub(super) async fn decide_burst(&mut self) -> Result<(), ConnectionEnd> {
        poll_fn(|cx| {
            self.exchange(cx, !self.has_input()).map_err(|_| ConnectionEnd::Drop)?;
            if !self.has_input() && !self.ended {
                ready!(self.poll_pause(cx));
            }
            self.burst.decide(self.has_input());
            Poll::Ready(Ok(()))
        })
        .await
    }

    fn obey(&self, cx: &Context<'_>) -> Result<(), ConnectionEnd> {
        let peer = &self.member.peer;
        peer.listen(cx);
        if peer.killed.load(SeqCst) {
            return Err(ConnectionEnd::Drop);
        }
        if peer.evicted.load(SeqCst) { Err(ConnectionEnd::Evicted) } else { Ok(()) }
    }

    /// The buffer grows only with what arrives, never with what a request announces.
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        if self.input.capacity() - self.input.len() < IDLE_BUFFER / 2 {
            self.input.reserve(IDLE_BUFFER.max(self.input.len()));
        }
        let read = ready!(pin!(self.stream.read_buf(&mut self.input)).poll(cx));
        self.ended = !matches!(read, Ok(1..));
        if let Ok(count @ 1..) = read {
            self.burst.heard(count, Instant::now());
        }
        self.input_peak = self.input_peak.max(self.input.len());
        Poll::Ready(!self.ended)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>, kept: usize) -> Poll<()> {
        while self.output.len > kept {
            let front = self.output.front();
            let front = &front[..front.len().min(self.output.len - kept)];
            match ready!(Pin::new(&mut self.stream).poll_write(cx, front)) {
                Ok(count @ 1..) => self.output.advance(count),
                _ => (self.broken, self.output) = (true, Output::default()),
            }
            (self.unflushed, self.written_at) = (true, Some(Instant::now()));
        }
        if self.unflushed {
            self.broken |= ready!(Pin::new(&mut self.stream).poll_flush(cx)).is_err();
            self.unflushed = false;
        }
        Poll::Ready(())
    }

    /// Awaits `work`, and keeps bytes moving meanwhile. If the client gives up, `work` is dropped,
    /// which keeps its unsent commands from being sent.
    pub(super) async fn during<T>(
        &mut self,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, ConnectionEnd> {
        let mut waits_since = None;
        poll_fn(|cx| {
            if let Poll::Ready(done) = work.as_mut().poll(cx) {
                return Poll::Ready(Ok(done));
            }
            let had_ended = self.ended;
            // With a command under way, no error can be sent that would be true of it.
            while self
                .exchange(cx, self.input.len() < READ_AHEAD)
                .map_err(|_| ConnectionEnd::Drop)?
            {
                waits_since = None;
            }
            let since = *waits_since.get_or_insert_with(Instant::now);
            if self.ended && !had_ended && since.elapsed() >= GIVEN_UP {
                return Poll::Ready(Err(ConnectionEnd::Drop));
            }
            Poll::Pending
        })
        .await
    }

    /// Awaits `wait`, which may be cut short. It is, if the client closes, sends a command that
    /// `ends` it, or sends more than can be looked at; or if the proxy stops.
    pub(super) async fn unless<T>(
        &mut self,
        mut wait: Pin<&mut impl Future<Output = T>>,
        ends: impl Fn(&Command<'_>) -> bool,
    ) -> Result<Option<T>, ConnectionEnd> {
        let (mut seen, mut looked_at) = (0, 0);
        poll_fn(|cx| {
            while self
                .exchange(cx, self.input.len() < READ_AHEAD)
                .map_err(|_| ConnectionEnd::Drop)?
            {}
            let mut is_over = self.ended
                || self.input.len() >= READ_AHEAD
                || self.member.roster.stopping.load(SeqCst);
            if std::mem::replace(&mut looked_at, self.input.len()) < self.input.len() {
                for request in resp::Frames(Bytes::copy_from_slice(&self.input[seen..])) {
                    seen += request.len();
                    let mut words = resp::words(&request).peekable();
                    is_over |= words.peek().is_some() && ends(&Command::new(words));
                }
                // An inline command is not worth parsing twice.
                is_over |= self.input.get(seen).is_some_and(|&byte| byte != b'*');
            }
            if is_over { Poll::Ready(Ok(None)) } else { wait.as_mut().poll(cx).map(Some).map(Ok) }
        })
        .await
    }

    /// Waits until at most `left` bytes are unsent. Meanwhile it reads all that comes, since the
    /// client may not read before it has written everything.
    pub(super) async fn flush_to(&mut self, left: usize) -> Result<(), ConnectionEnd> {
        poll_fn(|cx| {
            self.exchange(cx, !self.has_input())?;
            while self.output.len > left && self.exchange(cx, true)? {}
            if self.output.len > left { Poll::Pending } else { Poll::Ready(Ok(())) }
        })
        .await
    }

    /// Delivers the replies, and closes. Input that is unread at a close makes the kernel reset
    /// the connection, which destroys replies on their way. So all of it is read and thrown away,
    /// until the client has closed too or is quiet.
    pub(super) async fn close(mut self) -> io::Result<()> {
        (self.input, self.input_peak, self.held_elsewhere) = (BytesMut::new(), 0, 0);
        let flushed = poll_fn(|cx| {
            while !self.ended && self.poll_read(cx).is_ready() {
                self.input.clear();
            }
            match self.poll_flush(cx, 0) {
                Poll::Pending if self.obey(cx).is_ok() => Poll::Pending,
                flushed => Poll::Ready(flushed.is_ready()),
            }
        });
        if !flushed.await {
            return Ok(());
        }
        self.member.hold(0);
        self.stream.shutdown().await?;

        let Some(mut active) = self.written_at else { return Ok(()) };
        let (end, mut scrap) = (Instant::now() + LONGEST_LINGER, vec![0; 8 * IDLE_BUFFER]);
        while Instant::now() < end {
            let quiet = (active + LINGER).into();
            match tokio::time::timeout_at(quiet, self.stream.read(&mut scrap)).await {
                Ok(Ok(1..)) => active = Instant::now(),
                _ => break,
            }
        }
        Ok(())
    }
}
