//! A connection that has one user, with its bound session. It has no task: that user moves the bytes.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use redonce_core::{
    ledger::Refusal,
    session::{BoundRequest, ConnectionId, Effect, Ending, SessionEvent, StallOutcome, Ticket},
};
use tokio::time::Sleep;

use super::{
    Host, Session,
    dialler::Dialler,
    socket::{Socket, take_events},
};
use crate::{
    clock,
    error::{Cause, Reason},
    net::Conn,
};

pub(crate) struct BoundLink {
    /// Dials the connection that asks about silence. With none, silence just runs out.
    host: Option<Arc<dyn Host>>,
    session: Session,
    own: ConnectionId,
    /// Its own while that lasts, and one that asks about its silence.
    sockets: Vec<Socket>,
    /// Never locked. A dial is not `Sync`, and the types that hold a link are.
    dialler: Mutex<Dialler>,
    timer: Option<Pin<Box<Sleep>>>,
    /// What the session has said, until the user takes it.
    pub(crate) events: VecDeque<SessionEvent<Reason>>,
    /// Why its own connection broke.
    broke: Option<Reason>,
    /// Whether that was an orderly close by the server.
    pub(crate) hung_up: bool,
}

impl BoundLink {
    pub(crate) fn new(conn: Conn, host: Option<Arc<dyn Host>>) -> Self {
        let mut session = Session::bound();
        let socket = Socket::new(conn, &mut session, b"", clock::now());
        Self {
            host,
            session,
            own: socket.id,
            sockets: vec![socket],
            dialler: Mutex::default(),
            timer: None,
            events: VecDeque::new(),
            broke: None,
            hung_up: false,
        }
    }

    /// Its own connection, unless that has ended.
    pub(crate) fn conn(&mut self) -> Option<&mut Conn> {
        self.sockets.iter_mut().find(|it| it.id == self.own).map(|it| &mut it.conn)
    }

    pub(crate) fn into_conn(self) -> Option<Conn> {
        self.sockets.into_iter().find(|it| it.id == self.own).map(|it| it.conn)
    }

    /// Queues a request, unless the connection has ended or has something to say unasked.
    pub(crate) fn submit(&mut self, request: &BoundRequest<'_>) -> Option<Ticket> {
        self.conn().filter(|conn| conn.is_quiet())?;
        self.session.submit_bound(request, Waker::noop().clone(), clock::now())
    }

    /// The replies to reads of our own, which get `timeout` and no second chance.
    pub(crate) async fn ask(
        &mut self,
        bytes: &[u8],
        replies: usize,
        timeout: Duration,
    ) -> Result<Bytes, Reason> {
        let ticket = self.submit(&BoundRequest {
            bytes,
            replies,
            effect: Effect::None,
            scripted: false,
            blocks: Duration::ZERO,
            timeout,
            retries: 0,
            deadline: clock::after(clock::now(), timeout),
        });
        let ticket =
            ticket.ok_or_else(|| Reason::new(Cause::ConnectionLost, "closed by the other side"))?;
        poll_fn(|cx| self.poll_ending(ticket, cx)).await.map_err(|it| Reason::of(it.fate))
    }

    /// Moves bytes and time until the attempt ends.
    pub(crate) fn poll_ending(
        &mut self,
        ticket: Ticket,
        cx: &mut Context<'_>,
    ) -> Poll<Ending<Reason>> {
        loop {
            let turn = self.poll_turn(cx);
            // A push is for nobody here, and a long wait may see many.
            self.events.retain(|event| !matches!(event, SessionEvent::Push(_)));
            if let Some(ending) = self.collect(ticket) {
                return Poll::Ready(ending);
            }
            ready!(turn);
        }
    }

    /// Ends the attempt with what is true of it now, and the session with it. What was not sent
    /// yet never is.
    pub(crate) fn give_up(&mut self, ticket: Ticket, reason: Reason) -> Option<Ending<Reason>> {
        self.discard_unsent();
        self.session.abandon(reason);
        self.collect(ticket)
    }

    /// Makes the close a reset, so that what was not sent yet never is. A stall ends unanswered.
    pub(crate) fn discard_unsent(&mut self) {
        if let Some(stall) = self.session.take_stall() {
            self.events.push_back(SessionEvent::Stalled(stall, StallOutcome::Unanswered));
        }
        if let Some(conn) = self.conn() {
            conn.discard_unsent();
        }
    }

    /// See [`Session::listen`].
    pub(crate) fn listen(&mut self, timeout: Duration) {
        self.session.listen(timeout);
    }

    /// See [`Session::submit_listening`].
    pub(crate) fn submit_listening(&mut self, words: &[&[u8]]) {
        self.session.submit_listening(words, clock::now());
    }

    /// See [`Session::handle_answer`].
    pub(crate) fn handle_answer(&mut self) {
        self.session.handle_answer();
    }

    /// The next frame, while it listens. It reads no more until those that it has are taken.
    pub(crate) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes, Reason>> {
        let mut turn = Poll::Ready(());
        self.transmit(cx);
        loop {
            match self.events.pop_front() {
                Some(SessionEvent::Push(frame)) => return Poll::Ready(Ok(frame)),
                Some(SessionEvent::Lost(reason)) => self.broke = Some(reason),
                Some(_) => {}
                None if !self.session.is_connected() => {
                    let reason = self.broke.clone().unwrap_or(Cause::ConnectionLost.into());
                    return Poll::Ready(Err(reason));
                }
                None => {
                    ready!(turn);
                    turn = self.poll_turn(cx);
                }
            }
        }
    }

    fn collect(&mut self, ticket: Ticket) -> Option<Ending<Reason>> {
        let ending = self.session.collect(ticket, Waker::noop())?;
        self.session.poll_ended(&mut Vec::new());
        self.dialler = Mutex::default();
        Some(ending)
    }

    fn transmit(&mut self, cx: &mut Context<'_>) {
        let no_key = |_| Err(Refusal::plain("a bound session opens no ledger"));
        for socket in &mut self.sockets {
            socket.flush(cx);
            if socket.conn.out.is_empty() && self.session.can_transmit(socket.id) {
                self.session.poll_transmit(socket.id, &mut socket.conn.out, &no_key, clock::now());
                socket.flush(cx);
            }
        }
    }

    /// Writes, reads, and tells the session. It is ready if another turn is needed at once.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let now = clock::now();
        if let Poll::Ready(Ok(conn)) = self.dialler.get_mut().poll(cx)
            && let Some(host) = &self.host
            && self.session.wants_connection().is_some()
        {
            let key = format!("{}probe:", host.env().config.key_prefix());
            self.sockets.push(Socket::new(conn, &mut self.session, key.as_bytes(), now));
        }
        self.transmit(cx);
        let mut again = false;
        for socket in &mut self.sockets {
            again |= socket.read(cx);
            if let Some(error) = socket.error.as_ref().filter(|_| socket.id == self.own) {
                self.hung_up = error.kind() == io::ErrorKind::UnexpectedEof;
                self.broke = Some(Reason::new(Cause::ConnectionLost, error));
            }
            socket.tell(&mut self.session, true, now);
        }
        let (need, dialler) = (self.session.wants_connection(), self.dialler.get_mut());
        let next_dial = need.and_then(|it| dialler.start(self.host.as_ref()?, it, now, &mut again));

        // Before anything is declared late, every reply that has arrived is read.
        if !again
            && let Some(alarm) = self.session.poll_timeout().into_iter().chain(next_dial).min()
        {
            let sleep = || Box::pin(tokio::time::sleep_until(alarm.into()));
            let timer = self.timer.get_or_insert_with(sleep);
            timer.as_mut().reset(alarm.into());
            if timer.as_mut().poll(cx).is_ready() {
                self.session.handle_timeout(now);
                again = true;
            }
        }
        take_events(&mut self.session, &mut self.sockets, dialler, &mut self.events);
        if again { Poll::Ready(()) } else { Poll::Pending }
    }
}
