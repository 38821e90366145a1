//! What one client has asked its connection to be: its login, database, protocol, transaction and
//! subscriptions. There is no socket, task or clock here.
//!
//! [`ClientState::step`] says what a command needs. Where that is the server's word, the caller
//! gets it and reports back. A change that could not be made is remembered, so that no later
//! command runs in a state other than the one that its client asked for.

#[cfg(test)]
mod tests;

use bytes::Bytes;
use redonce_core::{
    command::{Class, Command},
    resp::{self, ErrorClass},
};
use redonce_engine::{Login, error::Outcome};

use super::{
    login::{self, LoginChange},
    step::{QueuedTransaction, Step},
    subscriptions::Subscriptions,
};
use crate::{
    protocol::{
        Answer, Denial, NoReply, OneNode,
        frame::{self, OK},
        kinds::{
            is_about_a_slot, is_about_leases, is_about_roster, is_about_tracking, is_doubtful,
            is_ours, is_plain, own_name, transaction_id, transaction_replicas,
        },
    },
    settings::ListenerPassword,
};

const QUEUED: Bytes = Bytes::from_static(b"+QUEUED\r\n");
const NO_CLUSTER: &str = "ERR This instance has cluster support disabled";
const HELLO_NOAUTH: &str = "NOAUTH HELLO must be called with the client already authenticated, \
    otherwise the HELLO <proto> AUTH <user> <pass> option can be used to authenticate the client and \
    select the RESP protocol version at the same time";

#[derive(Default)]
struct Multi {
    requests: Vec<Bytes>,
    bytes: usize,
    /// What `EXEC` must answer without running anything.
    doom: Option<Answer>,
}

enum Standing {
    /// The server has not accepted the login yet.
    Unjudged,
    Admitted {
        cluster: bool,
    },
    /// The client asked for a change that could not be made, and may count on it. Nothing runs
    /// until it repeats the change, if that was one of login, or connects again.
    Astray(Option<Login>),
}

/// What `CLIENT LIST` shows of the state, and of the feeds that the backend has for it.
#[derive(Clone, Default)]
pub(crate) struct Profile {
    pub(crate) name: Bytes,
    pub(crate) library: Bytes,
    pub(crate) library_version: Bytes,
    pub(crate) user: Bytes,
    pub(crate) db: i64,
    pub(crate) resp3: bool,
    /// How many channels, patterns and shard channels.
    pub(crate) subscriptions: [usize; 3],
    pub(crate) queued: Option<usize>,
    pub(crate) monitors: bool,
    /// If it tracks keys, the client that gets the invalidations. That is 0 for itself.
    pub(crate) tracks_for: Option<u64>,
}

pub(crate) struct ClientState {
    id: u64,
    /// The login of a new connection.
    first: Login,
    /// The listener's, which stands in for the server's.
    password: Option<ListenerPassword>,
    /// What the proxy is to this client, if not a plain server.
    node: Option<OneNode>,
    login: Login,
    standing: Standing,
    user: Bytes,
    name: Bytes,
    /// The client library's name and version.
    library: [Bytes; 2],
    multi: Option<Multi>,
    /// A `WATCH` that failed, with the request that would make up for it if one can.
    missed_watch: Option<(NoReply, Option<Bytes>)>,
    pub(crate) subscriptions: Subscriptions,
    replies_off: bool,
    /// How many commands, from the present one on, get no reply.
    skips: u8,
    closing: bool,
}

impl ClientState {
    pub(crate) fn new(
        id: u64,
        login: Login,
        password: Option<ListenerPassword>,
        node: Option<OneNode>,
    ) -> Self {
        Self {
            id,
            first: login.clone(),
            password,
            node,
            login,
            standing: Standing::Unjudged,
            user: Bytes::from_static(b"default"),
            name: Bytes::new(),
            library: Default::default(),
            multi: None,
            missed_watch: None,
            subscriptions: Subscriptions::default(),
            replies_off: false,
            skips: 0,
            closing: false,
        }
    }

    /// Takes a listener's new terms. They don't undo a login that was accepted.
    pub(crate) fn set_terms(&mut self, first: Login, password: Option<ListenerPassword>) {
        if matches!(self.standing, Standing::Unjudged) && self.login == self.first {
            self.login = first.clone();
        }
        (self.first, self.password) = (first, password);
    }

    pub(crate) fn name(&self) -> &[u8] {
        &self.name
    }

    pub(crate) fn login(&self) -> &Login {
        &self.login
    }

    pub(crate) fn is_subscribed(&self) -> bool {
        self.subscriptions.bytes() > 0
    }

    /// Whether the present command's reply is not wanted.
    pub(crate) fn is_muted(&self) -> bool {
        self.replies_off || self.skips > 0
    }

    /// Whether the connection ends once all that has arrived is answered.
    pub(crate) fn is_closing(&self) -> bool {
        self.closing
    }

    pub(crate) fn close_when_answered(&mut self) {
        self.closing = true;
    }

    /// The memory that the client has made it hold.
    pub(crate) fn bytes(&self) -> usize {
        let names = self.name.len() + self.library[0].len() + self.library[1].len();
        names + self.subscriptions.bytes() + self.multi.as_ref().map_or(0, |multi| multi.bytes)
    }

    pub(crate) fn profile(&self) -> Profile {
        let [library, library_version] = self.library.clone();
        Profile {
            name: self.name.clone(),
            library,
            library_version,
            user: self.user.clone(),
            db: self.login.db,
            resp3: self.login.resp3,
            subscriptions: self.subscriptions.counts(),
            queued: self.multi.as_ref().map(|multi| multi.requests.len()),
            ..Profile::default()
        }
    }

    /// How many of `commands` need only a call and change nothing here, so can go together.
    pub(crate) fn plain(&self, commands: &[Command<'_>]) -> usize {
        match self.standing {
            Standing::Admitted { cluster } if !self.is_modal() && self.skips == 0 => {
                let cluster = cluster || self.node.is_some();
                // A subscriber's `PING` waits for the messages before it.
                let pongs =
                    |command: &Command<'_>| self.is_subscribed() && command.spec().name == "ping";
                commands
                    .iter()
                    .take_while(|command| is_plain(command, cluster) && !pongs(command))
                    .count()
            }
            _ => 0,
        }
    }

    /// Whether commands mean something else now: in `MULTI`, or to a subscriber in RESP2.
    fn is_modal(&self) -> bool {
        self.multi.is_some() || (self.is_subscribed() && !self.login.resp3)
    }

    /// What `command` needs. `request` is its bytes. Call [`done`](Self::done) once it is answered.
    pub(crate) fn step(&mut self, command: &Command<'_>, request: &Bytes) -> Step {
        let (name, args) = (command.spec().name, command.args());
        if command.spec().class == Class::State && !command.arity_holds() {
            return self.wrong_arity(name);
        }
        match name {
            "quit" => return Step::Quit,
            "reset" => return Step::Reset,
            "auth" | "hello" | "select" if !self.is_modal() => {
                return self.change(name, &args[1..]);
            }
            _ => {}
        }
        match self.standing {
            Standing::Astray(_) => self.refuse_astray(),
            _ if self.multi.is_some() => self.in_multi(command, request),
            Standing::Unjudged if name == "unwatch" && self.missed_watch.is_some() => {
                self.unwatch(Ok(OK))
            }
            Standing::Unjudged => Step::Admit,
            _ if name.ends_with("subscribe") => self.subscriptions.step(name, &args[1..]),
            _ if self.is_modal() => self.while_subscribed(command),
            Standing::Admitted { cluster } => self.ordinarily(command, cluster),
        }
    }

    /// Makes it what it was on connecting. The client's library is the same one still.
    pub(crate) fn reset(&mut self) {
        let (library, closing) = (std::mem::take(&mut self.library), self.closing);
        *self = Self {
            library,
            closing,
            ..Self::new(self.id, self.first.clone(), self.password.take(), self.node)
        };
    }

    /// Ends the present command.
    pub(crate) fn done(&mut self) {
        self.skips = self.skips.saturating_sub(1);
    }

    fn ordinarily(&mut self, command: &Command<'_>, cluster: bool) -> Step {
        if let Some(reply) = self.about_itself(command) {
            return reply_with(reply);
        }
        if let Some(step) = self.as_node(command) {
            return step;
        }
        match command.spec().name {
            "multi" => {
                self.multi = Some(Multi::default());
                reply_with(OK)
            }
            "exec" => reply_with(frame::error("ERR EXEC without MULTI")),
            "discard" => reply_with(frame::error("ERR DISCARD without MULTI")),
            "watch" => Step::Watch,
            "unwatch" if command.arity_holds() => self.unwatch(Ok(OK)),
            "client|reply" => self.set_replies(command.args()[2]),
            "ping" if self.is_subscribed() && command.args().len() == 1 => {
                Step::Pong(Bytes::from_static(b"+PONG\r\n"))
            }
            "info" if cluster => Step::Info,
            "readonly" | "readwrite" | "asking" => reply_with(frame::error(NO_CLUSTER)),
            name if cluster && name.starts_with("cluster") => reply_with(frame::error(NO_CLUSTER)),
            name @ ("monitor" | "client|tracking") if cluster => Step::Answer(Err(unavailable(
                name,
                "in front of a cluster, whose nodes each have their own",
            ))),
            "monitor" => Step::Monitor,
            _ if is_about_tracking(command) => Step::Tracking,
            _ if is_about_roster(command) => Step::Roster,
            _ if let Some("once" | "deduct" | "replicas") = own_name(command) => Step::CallOnTerms,
            _ if own_name(command) == Some("metrics") => Step::Metrics,
            _ if own_name(command) == Some("wait") => Step::Block,
            _ if is_about_leases(command) => Step::Lease,
            name if command.spec().class == Class::State => Step::Answer(Err(unavailable(
                name,
                "through the proxy, whose connections are shared",
            ))),
            _ if command.blocks_for().is_some() => Step::Block,
            _ => Step::Call,
        }
    }

    /// What `command` needs where the proxy presents itself as a cluster, if that makes a difference.
    fn as_node(&self, command: &Command<'_>) -> Option<Step> {
        let node = self.node?;
        Some(match command.spec().name {
            "info" => Step::Info,
            // The pool's `read_from` decides where a read goes.
            "readonly" | "readwrite" | "asking" => reply_with(OK),
            _ if is_about_a_slot(command) => Step::AskSlot,
            name if name.starts_with("cluster") => {
                Step::Answer(node.answer(command, self.login.resp3))
            }
            _ => return None,
        })
    }

    /// Answers a command that only reads or sets what the client is called.
    pub(crate) fn about_itself(&mut self, command: &Command<'_>) -> Option<Bytes> {
        Some(match (command.spec().name, command.args()) {
            ("client|id", [_, _]) => frame::integer(self.id),
            ("client|getname", [_, _]) if self.name.is_empty() => frame::nil(self.login.resp3),
            ("client|getname", [_, _]) => frame::bulk(&self.name),
            ("client|setname", [_, _, name]) => match login::client_name(name) {
                Ok(name) => {
                    self.name = name;
                    OK
                }
                Err(text) => frame::error(text),
            },
            ("client|setinfo", [_, _, attribute, value]) => self.set_library(attribute, value),
            ("client|capa", _) => OK,
            // Clients try it as they connect. No such word of a vendor's server would reach them.
            ("client|maint_notifications", [_, name, ..]) => frame::error(format_args!(
                "ERR unknown subcommand '{}'. Try CLIENT HELP.",
                frame::quoted(name)
            )),
            _ => return None,
        })
    }

    fn set_library(&mut self, attribute: &[u8], value: &[u8]) -> Bytes {
        let known = [&b"lib-name"[..], b"lib-ver"]
            .iter()
            .position(|known| attribute.eq_ignore_ascii_case(known));
        let attribute = frame::quoted(attribute);
        match (known, login::client_name(value)) {
            (None, _) => frame::error(format_args!("ERR Unrecognized option '{attribute}'")),
            (_, Err(_)) => frame::error(format_args!(
                "ERR {attribute} cannot contain spaces, newlines or special characters."
            )),
            (Some(at), Ok(value)) => {
                self.library[at] = value;
                OK
            }
        }
    }

    fn set_replies(&mut self, mode: &[u8]) -> Step {
        match &mode.to_ascii_lowercase()[..] {
            b"on" => (self.replies_off, self.skips) = (false, 0),
            b"off" => self.replies_off = true,
            b"skip" => self.skips = 2,
            _ => return reply_with(frame::error("ERR syntax error")),
        }
        reply_with(OK)
    }

    fn wrong_arity(&mut self, name: &str) -> Step {
        if name == "exec" {
            self.multi = None;
            return self.unwatch(Ok(as_exec_abort(&frame::wrong_arity(name))));
        }
        self.spoil();
        reply_with(frame::wrong_arity(name))
    }

    // Logging in.

    fn change(&mut self, name: &str, args: &[&[u8]]) -> Step {
        let change = LoginChange::parse(name, args, &self.login);
        match (change.and_then(|it| it.past(self.password.as_ref())), &self.standing) {
            (Ok(change), Standing::Astray(Some(wanted))) if change.login == *wanted => {
                Step::LogIn(change)
            }
            (_, Standing::Astray(_)) => self.refuse_astray(),
            (Ok(change), _) => Step::LogIn(change),
            (Err(Denial::Rejected(text)), _) => reply_with(frame::error(text)),
            (Err(Denial::Failed(failure)), _) => Step::Answer(self.stray(None, failure)),
        }
    }

    /// The server has accepted the present login.
    pub(crate) fn admitted(&mut self, user: &str, cluster: bool) {
        self.user = Bytes::copy_from_slice(user.as_bytes());
        self.standing = Standing::Admitted { cluster };
    }

    /// The answer to `command`, for which the login was not accepted.
    pub(crate) fn not_admitted(
        &mut self,
        command: &Command<'_>,
        request: &Bytes,
        denial: Denial,
    ) -> Answer {
        let Denial::Failed(failure) = denial else {
            let is_exec = command.spec().name == "exec";
            return frame::denial(denial)
                .map(|error| if is_exec { as_exec_abort(&error) } else { error });
        };
        match command.spec().name {
            // Its body may be on its way, and must not be taken for plain commands.
            "multi" => {
                self.multi = Some(Multi { doom: Some(Err(failure)), ..Multi::default() });
                Ok(OK)
            }
            "watch" => self.watched(request, Err(failure)),
            "client|reply" | "client|tracking" => self.stray(None, failure),
            _ => Err(failure),
        }
    }

    /// The server has accepted `change`. [`admitted`](Self::admitted) follows.
    pub(crate) fn logged_in(&mut self, change: LoginChange) {
        self.login = change.login;
        if let Some(name) = change.name {
            self.name = name;
        }
    }

    /// The answer to a change that was not made.
    pub(crate) fn not_logged_in(&mut self, change: LoginChange, denial: Denial) -> Answer {
        match denial {
            Denial::Failed(failure) if change.login != self.login => {
                self.stray(Some(change.login), failure)
            }
            // Clients that try RESP3 first know this case by its words.
            Denial::Rejected(text)
                if change.greets && ErrorClass::of(&text) == ErrorClass::NoAuth =>
            {
                Ok(frame::error(HELLO_NOAUTH))
            }
            // A server that says no leaves a connection as it was, too.
            denial => frame::denial(denial),
        }
    }

    /// A change has failed for a reason that a server would not have had.
    pub(crate) fn stray(&mut self, wanted: Option<Login>, failure: NoReply) -> Answer {
        self.closing |= wanted.is_none();
        self.standing = Standing::Astray(wanted);
        Err(failure)
    }

    /// The client's pool can't know that this connection is of no use, so it is closed.
    fn refuse_astray(&mut self) -> Step {
        // What is refused may be a MULTI or a WATCH, so repeating the change mends nothing now.
        (self.standing, self.closing) = (Standing::Astray(None), true);
        Step::Answer(Err(frame::refusal(
            "an earlier command could not set this connection's user, database, protocol or mode: connect again",
        )))
    }

    // Transactions.

    fn in_multi(&mut self, command: &Command<'_>, request: &Bytes) -> Step {
        let spec = command.spec();
        let doomed = self.multi.as_ref().is_some_and(|multi| matches!(multi.doom, Some(Err(_))));
        // A real node would answer it, and name the others.
        let is_for_node = self.node.is_some() && spec.name.starts_with("cluster");
        match spec.name {
            "exec" => self.exec(),
            "discard" => {
                self.multi = None;
                self.unwatch(Ok(OK))
            }
            "multi" => reply_with(frame::error("ERR MULTI calls can not be nested")),
            "watch" => reply_with(frame::error("ERR WATCH inside MULTI is not allowed")),
            "select" | "client|setname" | "client|setinfo" => reply_with(self.queue(request)),
            _ if transaction_id(command).or(transaction_replicas(command)).is_some() => {
                reply_with(self.queue(request))
            }
            _ if spec.class == Class::State || is_ours(command) || is_for_node => {
                self.spoil();
                Step::Answer(Err(unavailable(&name_of(command), "inside MULTI through the proxy")))
            }
            _ if is_doubtful(command) && !doomed => Step::Vet,
            _ => reply_with(self.queue(request)),
        }
    }

    fn queue(&mut self, request: &Bytes) -> Bytes {
        debug_assert!(self.multi.is_some());
        if let Some(multi) = &mut self.multi {
            // Copied, or it would keep a whole read buffer alive.
            multi.requests.push(Bytes::copy_from_slice(request));
            multi.bytes += request.len() + size_of::<Bytes>();
        }
        QUEUED
    }

    fn spoil(&mut self) {
        if let Some(multi) = &mut self.multi {
            let abort = "EXECABORT Transaction discarded because of previous errors.";
            multi.doom.get_or_insert_with(|| Ok(frame::error(abort)));
        }
    }

    /// The answer to a command for which the server has, or has not, an error.
    pub(crate) fn vetted(
        &mut self,
        command: &Command<'_>,
        request: &Bytes,
        verdict: Result<Option<Bytes>, NoReply>,
    ) -> Bytes {
        match (verdict, &mut self.multi) {
            (Ok(Some(error)), _) => {
                self.spoil();
                error
            }
            (_, None) => not_while_subscribed(command),
            // Or each such command of the transaction would wait out the outage in turn.
            (Err(failure), Some(multi)) if failure.may_pass() => {
                multi.doom.get_or_insert(Err(failure));
                self.queue(request)
            }
            _ => self.queue(request),
        }
    }

    fn exec(&mut self) -> Step {
        let Multi { requests, doom, .. } = self.multi.take().unwrap_or_default();
        let transaction = QueuedTransaction { requests };
        match doom.or(self.missed_watch.take().map(|(failure, _)| Err(failure))) {
            Some(answer) => Step::Unwatch(self.executed(&transaction, answer)),
            None => Step::Exec(transaction),
        }
    }

    /// Takes in the answer to `EXEC`, which decides the database if the transaction selects one.
    pub(crate) fn executed(&mut self, transaction: &QueuedTransaction, answer: Answer) -> Answer {
        let mut replies = answer.as_ref().ok().and_then(resp::elements);
        for command in transaction.commands() {
            let reply = replies.as_mut().and_then(Iterator::next);
            let ("select", &[_, db]) = (command.spec().name, command.args()) else { continue };
            match (&answer, frame::number(db)) {
                (Err(failure), _) => return self.stray(None, failure.clone()),
                (_, Some(db)) if reply == Some(OK) => {
                    (self.login.db, self.standing) = (db, Standing::Unjudged);
                }
                _ => {}
            }
        }
        answer
    }

    /// Takes in the answer to `WATCH`. After a failure, `EXEC` must not run unguarded.
    pub(crate) fn watched(&mut self, request: &Bytes, answer: Answer) -> Answer {
        let repeats =
            self.missed_watch.as_ref().map(|(_, earlier)| earlier.as_ref() == Some(request));
        match &answer {
            Ok(reply) if *reply == OK && repeats == Some(true) => self.missed_watch = None,
            Ok(_) => {}
            Err(failure) => {
                debug_assert_eq!(failure.outcome, Outcome::NotExecuted);
                let remedy = (repeats != Some(false)).then(|| Bytes::copy_from_slice(request));
                let text = format!("{}, at this transaction's WATCH", failure.text).into();
                self.missed_watch = Some((NoReply { text, ..failure.clone() }, remedy));
            }
        }
        answer
    }

    fn unwatch(&mut self, answer: Answer) -> Step {
        self.missed_watch = None;
        Step::Unwatch(answer)
    }

    // Subscriptions.

    /// In RESP2, a subscriber may do nothing else but `PING`.
    fn while_subscribed(&mut self, command: &Command<'_>) -> Step {
        match (command.spec().name, command.args()) {
            ("ping", [_, text @ ..]) if text.len() <= 1 => {
                let text = frame::bulk(text.first().copied().unwrap_or_default());
                Step::Pong(frame::array(&[frame::bulk(b"pong"), text]))
            }
            ("ping", _) => reply_with(frame::wrong_arity("ping")),
            ("exec", _) => self.unwatch(Ok(as_exec_abort(&not_while_subscribed(command)))),
            // A server says first that it has no such command, or that the user may not run it.
            _ if command.spec().class != Class::State && !is_ours(command) => Step::Vet,
            _ => reply_with(not_while_subscribed(command)),
        }
    }
}

fn reply_with(reply: Bytes) -> Step {
    Step::Answer(Ok(reply))
}

/// How the server words any `error` with which it refuses an `EXEC`.
fn as_exec_abort(error: &[u8]) -> Bytes {
    let reason = error.strip_prefix(b"-ERR ").unwrap_or(&error[1..]);
    [b"-EXECABORT Transaction discarded because of: ", reason].concat().into()
}

/// What an error calls `command`, whether our table lists it or not.
fn name_of(command: &Command<'_>) -> String {
    match command.spec().name {
        "" => frame::quoted(command.args()[0]).to_string().to_lowercase(),
        listed => listed.into(),
    }
}

fn unavailable(name: &str, place: &str) -> NoReply {
    frame::refusal(format_args!("'{}' is not available {place}", name.replace('|', " ")))
}

fn not_while_subscribed(command: &Command<'_>) -> Bytes {
    let name = name_of(command);
    frame::error(format_args!(
        "ERR Can't execute '{name}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context"
    ))
}
