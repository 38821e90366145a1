//! A connection of one's own.

use std::time::Duration;

use bytes::Bytes;
use redonce_core::{
    command::{Class, Command},
    plan::{self, FallbackReason},
    resp::{self, ErrorClass},
    session::{BoundRequest, Effect},
    unanswered::Fate,
};

use crate::{
    call::{self, Call, Watch, commit_watched, exchange_dedicated},
    clock,
    config::Writes,
    error::{CallError, Cause, Reason},
    handle::Handle,
    node::Borrowed,
    observe::{self, Operation},
    own_keys::{self, OwnKeys},
};

/// A dedicated connection that may hold state, such as `WATCH`. Once it fails, it always does.
pub struct Reservation {
    borrowed: Borrowed,
    client: Handle,
    watching: bool,
    in_multi: bool,
    /// The requests that the server has queued for `EXEC`. Only those that list keys are kept whole.
    queued: Vec<Vec<u8>>,
    /// Whether an error may have left state on it.
    changed: bool,
    /// Whether a command has made it unlike the pool's others, where its ledgers are settled.
    altered: bool,
    /// Whether a transaction's commands wait for the reply to its `MULTI`, guarded or not.
    pub multi_goes_ahead: bool,
    /// Whether a write may have run on it.
    wrote: bool,
    /// The watched keys, if they have migrated to its node ahead of their slot.
    migrated: Vec<Vec<u8>>,
}

impl Reservation {
    /// A connection to the primary that has `key`, or to any.
    pub async fn open(client: &Handle, key: Option<&[u8]>) -> Result<Self, Box<CallError>> {
        let borrowed = client.call().borrow(key).await?;
        Ok(Self::new(client, borrowed))
    }

    /// A connection on which `watch` was sent, and the reply to that.
    pub async fn watch(
        client: &Handle,
        watch: &Command<'_>,
    ) -> Result<(Self, Bytes), Box<CallError>> {
        let Watch { borrowed, reply, asking } = client.call().watch(watch).await?;
        let migrated = watch.keys().filter(|_| asking).map(Vec::from).collect();
        Ok((Self { watching: true, migrated, ..Self::new(client, borrowed) }, reply))
    }

    fn new(client: &Handle, borrowed: Borrowed) -> Self {
        Self {
            borrowed,
            client: client.for_same_caller(),
            watching: false,
            in_multi: false,
            queued: Vec::new(),
            changed: false,
            altered: false,
            multi_goes_ahead: false,
            wrote: false,
            migrated: Vec::new(),
        }
    }

    /// Whether `commands` need `ASKING`. With a migrated key among theirs, the server refuses them
    /// while any other is still on the old node.
    fn needs_asking(&self, commands: &[Command<'_>]) -> bool {
        let is_migrated = |key: &[u8]| self.migrated.iter().any(|it| it == key);
        let is_one_step = commands.len() == 1 || transaction_in(commands).is_some();
        is_one_step && !self.in_multi && commands.iter().flat_map(Command::keys).any(is_migrated)
    }

    /// Has its writes wait for as many replicas as those of `other` do.
    pub fn wait_for_replicas_as(&mut self, other: &Handle) {
        self.client.options.replicas = other.options.replicas;
    }

    /// Whether a write may have run on it.
    pub fn has_written(&self) -> bool {
        self.wrote
    }

    /// The address of its server.
    pub fn server_name(&self) -> String {
        self.borrowed.server().name()
    }

    /// Sends `commands` together, and gives their replies. A `MULTI` that goes ahead and is
    /// refused has the only one.
    pub async fn run(&mut self, commands: &[Command<'_>]) -> Result<Vec<Bytes>, Box<CallError>> {
        let (pool, server) = (self.client.pool.clone(), self.borrowed.server().clone());
        let options = self.client.options.clone();
        let fail = |reason: Reason, unknown| {
            let error = CallError { unknown, ..CallError::new(reason, 1, server.name()) };
            pool.env.observer.failed(&error);
            Box::new(error)
        };
        let Some(_running) = pool.start_call() else {
            return Err(fail(Cause::Closed.into(), false));
        };
        if self.client.options.idempotency_key.is_some() {
            return Err(fail(
                Reason::refused("a dedicated connection can't honour an idempotency key"),
                false,
            ));
        }
        let (mut request, mut blocks, mut writes) = (Vec::new(), Duration::ZERO, false);
        for command in commands {
            let name = command.spec().name;
            if command.args().is_empty()
                || name.ends_with("subscribe")
                || matches!(name, "monitor" | "client|reply")
            {
                let advice = "the command does not get exactly one reply: to subscribe, use `Client::subscriber`";
                return Err(fail(Reason::refused(advice), false));
            }
            resp::write_command(&mut request, command.args());
            blocks = blocks.saturating_add(command.blocks_for().unwrap_or_default());
        }
        let body = transaction_in(commands).filter(|_| !self.in_multi);
        // A ledger would have to be on both nodes of a slot that is migrating.
        let asking = self.needs_asking(commands);
        let (call, guardable) = (Call::new(&pool, &options), !self.altered && !asking);
        if body.is_none() && pool.env.settings.insists() {
            call.go_bare(&server, commands, FallbackReason::Dedicated)
                .map_err(|it| fail(Reason::of(it.fate), false))?;
        }
        for command in commands {
            writes |= self.note(command);
        }

        self.borrowed.clean = false;
        let (wrote_before, started) = (self.wrote, clock::now());
        self.wrote |= writes;
        if writes {
            pool.env.lost_writes.wrote(&self.client.options.writer, started);
            server.wrote_without_ledger(started);
        }
        let exchange = BoundRequest {
            bytes: &request,
            replies: commands.len(),
            effect: if writes { Effect::Bare } else { Effect::None },
            blocks,
            // What `EXEC` answers is inside an array, where it is not looked at.
            scripted: commands.iter().any(Command::runs_users_code),
            timeout: options.timeout,
            retries: options.max_retries,
            deadline: clock::after(started, blocks.saturating_add(options.deadline)),
        };
        if asking {
            let asking = BoundRequest {
                bytes: b"*1\r\n$6\r\nASKING\r\n",
                replies: 1,
                effect: Effect::None,
                ..exchange
            };
            self.borrowed.exchange(&asking).await.map_err(|fate| {
                self.wrote = wrote_before;
                fail(Reason::of(fate), false)
            })?;
        }
        let protects = pool.env.settings.writes == Writes::ExactlyOnce;
        let is_guarded = |body: &&[_]| protects && body.iter().any(plan::is_meant_to_be_protected);
        let result = match body.filter(|body| self.multi_goes_ahead || is_guarded(body)) {
            Some(body) => Box::pin(commit_watched(call, &mut self.borrowed, body, guardable)).await,
            None => {
                exchange_dedicated(call, &mut self.borrowed, commands, &exchange, self.in_multi)
                    .await
            }
        };
        let name = match commands {
            [only] => only.spec().name,
            _ if body.is_some() => "multi",
            _ => "pipeline",
        };
        let error = match &result {
            Ok(replies) => replies.iter().find_map(|reply| observe::server_error(reply)),
            Err(fate) => Some(Reason::of(fate.clone()).cause.label()),
        };
        pool.env.observer.returned(
            Operation { name, error },
            started,
            clock::now(),
            !blocks.is_zero(),
        );
        match result {
            Ok(mut replies) => {
                // An `EXEC` with no `MULTI` fails, and leaves the keys watched.
                let errors = replies.iter().filter_map(|reply| resp::error_text(reply));
                for error in errors {
                    self.changed |= ErrorClass::of(error) != ErrorClass::WrongType;
                    pool.router.redirect(error, &server);
                }
                if body.is_some() && !replies.last().is_some_and(call::is_executed) {
                    self.wrote = wrote_before;
                } else if writes && call::has_changed(commands, &replies) {
                    server.losses.acknowledged(call::count_writes(commands).max(1), clock::now());
                }
                self.borrowed.clean =
                    !(self.watching || self.in_multi || self.changed || self.altered);
                for (command, reply) in commands.iter().zip(&mut replies) {
                    self.hide_own_keys(command, reply);
                }
                Ok(replies)
            }
            Err(Fate::Unknown(reason)) => Err(fail(reason, true)),
            Err(fate) => {
                self.wrote = wrote_before;
                // A transaction may have been left open, with no way to tell its caller.
                if body.is_some() || writes {
                    self.borrowed.close();
                }
                Err(fail(Reason::of(fate), false))
            }
        }
    }

    fn hide_own_keys(&mut self, command: &Command<'_>, reply: &mut Bytes) {
        let own = OwnKeys::of(self.client.config());
        match command.spec().name {
            _ if *reply == b"+QUEUED\r\n"[..] => {
                let request = self.queued.push_mut(Vec::new());
                if own_keys::lists_keys(command) {
                    resp::write_command(request, command.args());
                }
            }
            "multi" if reply.starts_with(b"+") => self.queued.clear(),
            "exec" => {
                let queued = std::mem::take(&mut self.queued);
                let queued: Vec<_> =
                    queued.iter().map(|it| Command::new(resp::words(it))).collect();
                own.hide_in_exec(&queued, reply);
            }
            _ => own.hide(command, reply),
        }
    }

    /// Follows the connection's state, and says whether `command` can change data.
    fn note(&mut self, command: &Command<'_>) -> bool {
        match command.spec().name {
            "watch" => self.watching = true,
            "multi" => self.in_multi = true,
            "unwatch" => self.watching &= self.in_multi,
            name @ ("exec" | "discard") => {
                (self.watching, self.in_multi) = (false, false);
                return name == "exec";
            }
            _ => self.altered |= command.class() == Class::State,
        }
        !self.in_multi && !matches!(command.class(), Class::Read | Class::State)
    }
}

/// The commands between `MULTI` and `EXEC`, if `commands` are one transaction and no more.
fn transaction_in<'s, 'c>(commands: &'s [Command<'c>]) -> Option<&'s [Command<'c>]> {
    let [multi, body @ .., exec] = commands else { return None };
    let is = |command: &Command<'_>, name| command.spec().name == name && command.arity_holds();
    let ends_it = |it: &Command<'_>| matches!(it.spec().name, "exec" | "discard" | "reset");
    (is(multi, "multi") && is(exec, "exec") && !body.iter().any(ends_it)).then_some(body)
}
