//! One client's connection: its requests are run in order, as many together as it has sent.

use std::{
    io,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::{Bytes, BytesMut};
use redonce::{
    Client,
    internal::{self, Login, Own, Subscriptions},
};
use redonce_core::{command::Command, resp};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{
    Proxy, admin, local, pubsub,
    request::{Fatal, Parser},
    settings::Listener,
    transaction::Multi,
    upstream::Access,
};

/// What an idle client costs to read from.
const IDLE_BUFFER: usize = 2048;
/// What a client may buffer without drawing on the shared limit, so that others' large requests
/// never fail its ordinary ones. It is also how far it is read ahead of its replies.
const ALLOWANCE: usize = 64 * 1024;
/// The requests taken at a time are chosen so that their replies come to about this.
const REPLY_BYTES: usize = 1 << 20;
const FIRST_TAKE: usize = 16;
const MOST_TAKEN: usize = 512;

pub(super) struct Session {
    pub(super) proxy: Arc<Proxy>,
    pub(super) listener: Arc<Listener>,
    pub(super) id: u64,
    pub(super) login: Login,
    /// Set once the server has accepted `login`: the listener's pool of its client.
    pub(super) admitted: Option<(Client, Arc<Access>)>,
    pub(super) name: Option<Vec<u8>>,
    pub(super) multi: Option<Multi>,
    pub(super) watch: Option<Box<Own>>,
    pub(super) subscriptions: Option<Box<Subscriptions>>,
    pub(super) out: Vec<u8>,
    pub(super) quit: bool,
}

/// A session's part of the shared limit on buffered bytes.
struct Share {
    proxy: Arc<Proxy>,
    bytes: usize,
}

impl Share {
    #[inline]
    fn resize(&mut self, buffered: usize) -> Result<(), Fatal> {
        let (before, limit) = (self.bytes, self.proxy.settings.max_buffered_bytes);
        self.bytes = buffered.saturating_sub(2 * ALLOWANCE);
        if self.bytes < before {
            self.proxy.buffered.fetch_sub(before - self.bytes, Relaxed);
        } else if self.bytes > before
            && self.proxy.buffered.fetch_add(self.bytes - before, Relaxed) + self.bytes - before
                > limit
        {
            let error = format!(
                "NOTEXECUTED queue full: requests fill `proxy.max_buffered_bytes`, {limit}"
            );
            return Err(Fatal::Error("max_buffered_bytes", error));
        }
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.proxy.buffered.fetch_sub(self.bytes, Relaxed);
    }
}

impl Session {
    pub(super) fn new(proxy: Arc<Proxy>, listener: Arc<Listener>) -> Self {
        // Far above the server's own, so that `CLIENT KILL ID` with ours can't hit one of its.
        static NEXT_ID: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1 << 40);
        Self {
            login: proxy.upstream.first_login(listener.lend_credentials),
            proxy,
            listener,
            id: NEXT_ID.fetch_add(1, Relaxed),
            admitted: None,
            name: None,
            multi: None,
            watch: None,
            subscriptions: None,
            out: Vec::new(),
            quit: false,
        }
    }

    pub(super) async fn serve(
        mut self,
        mut stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let proxy = self.proxy.clone();
        let (mut parser, mut input) =
            (Parser::new(proxy.settings.max_request_bytes), BytesMut::new());
        let mut share = Share { proxy: proxy.clone(), bytes: 0 };
        let (mut requests, mut take) = (Vec::new(), FIRST_TAKE);
        let mut draining = pin!(proxy.draining.cancelled());
        while !self.quit {
            let mut fatal =
                share.resize(input.len() + self.multi.as_ref().map_or(0, Multi::bytes)).err();
            while fatal.is_none() && requests.len() < take {
                match parser.next(&mut input) {
                    Ok(Some(request)) => requests.push(request),
                    Ok(None) => break,
                    Err(error) => fatal = Some(error),
                }
            }
            if fatal == Some(Fatal::Http) {
                admin::count_refusal("http");
                return Ok(());
            }

            if !requests.is_empty() {
                tokio::select! {
                    biased;
                    () = Box::pin(self.run(&requests)) => {}
                    // Dropping the calls is what keeps their unsent commands from being sent.
                    closed = read_until_closed(&mut stream, &mut input) => return closed,
                }
                take = (REPLY_BYTES * requests.len() / self.out.len().max(1))
                    .clamp(1, MOST_TAKEN.min(2 * take));
                if requests.iter().any(|request| request.len() > ALLOWANCE) {
                    input = BytesMut::from(&input[..]);
                }
                requests.clear();
            } else if fatal.is_none() {
                tokio::select! {
                    biased;
                    open = read(&mut stream, &mut input) => self.quit = !open?,
                    delivery = pubsub::next(&mut self.subscriptions) => self.deliver(delivery),
                    () = &mut draining => self.quit = true,
                }
            }
            if let Some(Fatal::Error(reason, error)) = fatal {
                admin::count_refusal(reason);
                self.error(&error);
                self.quit = true;
            }
            // A client that does not read stops here, and is not read from either.
            if !self.out.is_empty() {
                stream.write_all(&self.out).await?;
                self.out.clear();
                self.out.shrink_to(2 * IDLE_BUFFER);
                self.quit |=
                    input.is_empty() && self.multi.is_none() && proxy.draining.is_cancelled();
            }
        }
        Ok(())
    }

    async fn run(&mut self, requests: &[Bytes]) {
        let commands: Vec<_> =
            requests.iter().map(|request| Command::new(resp::words(request))).collect();
        let mut done = 0;
        while done < commands.len() && !self.quit {
            let rest = &commands[done..];
            let in_mode =
                self.multi.is_some() || (self.subscriptions.is_some() && !self.login.resp3);
            if let (Some((client, _)), false) = (&self.admitted, in_mode) {
                let forwarded =
                    rest.iter().take_while(|command| !local::handles(client, command)).count();
                match &rest[..forwarded] {
                    [] => {}
                    [lone] => self.out.extend_from_slice(&internal::command(client, lone).await),
                    all => Box::pin(internal::pipeline(client, all))
                        .await
                        .for_each(|reply| self.out.extend_from_slice(&reply)),
                }
                done += forwarded;
                if forwarded > 0 {
                    continue;
                }
            }
            done += usize::from(Box::pin(self.handle(&rest[0], &requests[done])).await);
        }
    }

    pub(super) fn reply(&mut self, frame: impl AsRef<[u8]>) {
        self.out.extend_from_slice(frame.as_ref());
    }

    pub(super) fn ok(&mut self) {
        self.reply(b"+OK\r\n");
    }

    pub(super) fn error(&mut self, text: &str) {
        self.reply(internal::error(text));
    }

    pub(super) fn bulk(&mut self, bytes: Option<&[u8]>) {
        match bytes {
            Some(bytes) => resp::write_bulk(&mut self.out, bytes),
            None => self.reply(if self.login.resp3 { "_\r\n" } else { "$-1\r\n" }),
        }
    }
}

/// Reads more, and says whether the client is still there. The buffer grows only with what
/// arrives, never with what a request announces.
#[inline]
async fn read(stream: &mut (impl AsyncRead + Unpin), input: &mut BytesMut) -> io::Result<bool> {
    if input.capacity() - input.len() < IDLE_BUFFER / 2 {
        input.reserve(IDLE_BUFFER.max(input.len()));
    }
    Ok(stream.read_buf(input).await? > 0)
}

async fn read_until_closed(
    stream: &mut (impl AsyncRead + Unpin),
    input: &mut BytesMut,
) -> io::Result<()> {
    while input.len() < ALLOWANCE {
        if !read(stream, input).await? {
            return Ok(());
        }
    }
    std::future::pending().await
}
