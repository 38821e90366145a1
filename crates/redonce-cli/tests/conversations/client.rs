//! A client that knows just enough of Redis to tell which frames answer which command.

use std::{
    collections::HashSet,
    io::{ErrorKind, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use redonce_core::resp::{self, Scanner};

use crate::{conversation::Command, reply::Reply};

pub(crate) struct Client {
    stream: UnixStream,
    chunk: Box<[u8]>,
    input: BytesMut,
    scanner: Scanner,
    /// A reply that arrived while only messages were wanted.
    early: Option<Bytes>,
    /// Once set, the answer to everything.
    ended: Option<Reply>,
    /// What the server pushed unasked.
    pub(crate) messages: Vec<Bytes>,
    queued: Vec<Command>,
    /// Each with the command that ends it.
    subscriptions: HashSet<(String, Bytes)>,
    /// Whether it has ever subscribed or asked for invalidations.
    pub(crate) listens: bool,
    /// How many more commands `CLIENT REPLY` leaves unanswered.
    muted: usize,
}

impl Client {
    pub(crate) fn connect(socket: &Path, patience: Duration) -> Self {
        let stream = UnixStream::connect(socket)
            .unwrap_or_else(|error| panic!("{}: {error}", socket.display()));
        stream.set_read_timeout(Some(patience)).unwrap();
        stream.set_write_timeout(Some(patience)).unwrap();
        Self {
            stream,
            chunk: vec![0; 16_384].into(),
            input: BytesMut::new(),
            scanner: Scanner::default(),
            early: None,
            ended: None,
            messages: Vec::new(),
            queued: Vec::new(),
            subscriptions: HashSet::new(),
            listens: false,
            muted: 0,
        }
    }

    /// Writes everything before it reads anything, as redis-py and Jedis do.
    pub(crate) fn write(&mut self, bytes: &[u8]) {
        // Any other error is a close, and the replies from before it can still be read.
        if self.stream.write_all(bytes).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            self.ended = Some(Reply::NotRead);
        }
    }

    /// The reply to a command that must succeed.
    pub(crate) fn ask(&mut self, command: &Command) -> Bytes {
        let mut bytes = Vec::new();
        command.write(&mut bytes, false);
        self.write(&bytes);
        match self.frame() {
            Ok(frame) if resp::error_text(&frame).is_none() => frame,
            other => panic!("{command}: {other:?}"),
        }
    }

    /// The reply to the next command of those that were written.
    pub(crate) fn reply(&mut self, command: &Command) -> Reply {
        if command.name == "client" && command.is("client reply") {
            self.muted = if command.has("off") { usize::MAX } else { 0 };
            self.muted |= 2 * usize::from(command.has("skip"));
        }
        if self.muted > 0 {
            self.muted -= 1;
            return Reply::Muted;
        }
        self.read_reply(command).unwrap_or_else(|ended| ended)
    }

    fn read_reply(&mut self, command: &Command) -> Result<Reply, Reply> {
        let frame = self.frame()?;
        if frame == b"+QUEUED\r\n"[..] {
            self.queued.push(command.clone());
            return Ok(Reply::Frames(frame));
        }
        match (&*command.name, frame[0]) {
            ("multi", b'+') => self.queued.clear(),
            ("reset", b'+') => self.subscriptions.clear(),
            ("client", b'+') => self.listens |= command.is("client tracking"),
            // Whatever comes between this and the close is a reply too many.
            ("quit", b'+') => match self.frame() {
                Err(Reply::Closed) => {}
                surplus => return Ok(Reply::Frames([frame, surplus?].concat().into())),
            },
            ("exec", b'*') => {
                let replies: Vec<_> = resp::elements(&frame).into_iter().flatten().collect();
                if !replies.is_empty() && replies.len() == self.queued.len() {
                    return Ok(Reply::Executed(self.queued.drain(..).zip(replies).collect()));
                }
            }
            (name, b'*' | b'>') if name.ends_with("subscribe") => {
                return self.confirmations(command, frame);
            }
            _ => {}
        }
        Ok(Reply::Frames(frame))
    }

    /// There is one for each channel that is named, or else for each that is left.
    fn confirmations(&mut self, command: &Command, first: Bytes) -> Result<Reply, Reply> {
        let leaving = command.name.ends_with("unsubscribe");
        let ending = command.name.replace("unsub", "sub").replace("sub", "unsub");
        let held = self.subscriptions.len();
        let named = &command.words[1..];
        for topic in named.iter().map(|topic| (ending.clone(), topic.clone())) {
            match leaving {
                true => self.subscriptions.remove(&topic),
                false => self.subscriptions.insert(topic),
            };
        }
        let mut count = named.len();
        if count == 0 {
            self.subscriptions.retain(|(kind, _)| *kind != ending);
            count = held - self.subscriptions.len();
        }
        self.listens = true;
        let mut frames = BytesMut::from(first);
        for _ in 1..count {
            frames.extend_from_slice(&self.frame()?);
        }
        Ok(Reply::Frames(frames.freeze()))
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended.is_some()
    }

    /// Takes in what has arrived, and says whether that is more than messages.
    pub(crate) fn has_reply(&mut self) -> bool {
        self.stream.set_nonblocking(true).unwrap();
        while self.early.is_none() && self.ended.is_none() && self.advance() {}
        self.stream.set_nonblocking(false).unwrap();
        self.early.is_some() || self.ended.is_some()
    }

    /// Waits until it has had `count` messages, and says whether they came.
    pub(crate) fn await_messages(&mut self, count: usize) -> bool {
        while self.messages.len() < count
            && self.early.is_none()
            && self.ended.is_none()
            && self.advance()
        {}
        self.messages.len() >= count
    }

    /// The next frame that is no message.
    fn frame(&mut self) -> Result<Bytes, Reply> {
        loop {
            if let Some(frame) = self.early.take() {
                return Ok(frame);
            }
            if let Some(ended) = &self.ended {
                return Err(ended.clone());
            }
            if !self.advance() {
                self.ended = Some(Reply::Missing);
            }
        }
    }

    /// Takes one frame or reads once. Returns false if nothing came in time.
    fn advance(&mut self) -> bool {
        match self.scanner.take(&mut self.input) {
            Ok(Some(frame)) if is_message(&frame) => self.messages.push(frame),
            Ok(Some(frame)) => self.early = Some(frame),
            Ok(None) => match self.stream.read(&mut self.chunk) {
                Ok(length @ 1..) => self.input.extend_from_slice(&self.chunk[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                _ => self.ended = Some(Reply::Closed),
            },
            Err(_) => self.ended = Some(Reply::Frames(self.input.split().freeze())),
        }
        true
    }
}

/// No generated value is one of these words, so RESP2's messages can be told from arrays.
fn is_message(frame: &Bytes) -> bool {
    let first = resp::header(frame).filter(|header| b"*>".contains(&header.kind));
    let first = first.and_then(|header| resp::blob(header.rest));
    matches!(first, Some(b"message" | b"pmessage" | b"smessage" | b"invalidate"))
}
