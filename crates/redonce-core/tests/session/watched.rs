//! `WATCH` transactions under the same schedules, each on a bound session, against a rival writer.
//!
//! A transaction reads a counter and sets it to one more, and the rival increments it. So the
//! counter ends too low if any transaction runs though its watch was broken.

use std::{
    future::poll_fn,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use bytes::Bytes;
use redonce_core::{
    command::Command,
    ledger::{self, Guard, Ledger, Mode, Refusal, Script},
    plan::{Allowed, KnownScripts},
    resp::{self, Frames},
    session::{BoundRequest, Effect, Kind, LostBatch, Session, Terms},
    unanswered::{Fate, Price, Symptom},
    watch::{self, HostFuture, Learned, Refused, WatchHost},
};

use super::{BOUND, TIMEOUT, Told, What, Who, World, support};

/// What a transaction has asked of the world.
enum Order {
    Exchange(Vec<u8>, usize, Effect),
    Settle(Box<LostBatch<Symptom>>),
}

/// What passes between a transaction and the world.
struct Mail {
    now: Instant,
    keys: u32,
    order: Option<Order>,
    answer: Option<Result<Bytes, Fate<Symptom>>>,
    /// Requests that delete ledgers.
    deletions: Vec<Vec<u8>>,
}

struct TestHost {
    mail: Arc<Mutex<Mail>>,
    lua: bool,
    witnesses: bool,
    learned: Learned,
}

impl TestHost {
    async fn order(&self, order: Order) -> Result<Bytes, Fate<Symptom>> {
        self.mail.lock().unwrap().order = Some(order);
        poll_fn(|_| self.mail.lock().unwrap().answer.take().map_or(Poll::Pending, Poll::Ready))
            .await
    }

    /// What an application does. It gives the reply to `EXEC`.
    async fn add_one(mut self, call: u32, guardable: bool) -> Result<Bytes, Fate<Symptom>> {
        let mut request = Vec::new();
        resp::write_command(&mut request, &[b"WATCH", b"counter"]);
        resp::write_command(&mut request, &[b"GET", b"counter"]);
        let seen = self.exchange(&request, 2, Effect::None).await?;
        let (name, next) = (call.to_string(), (count(&seen[1]) + 1).to_string());
        let body = [
            Command::new([b"RPUSH", &b"ran"[..], name.as_bytes()]),
            Command::new([b"SET", &b"counter"[..], next.as_bytes()]),
        ];
        Ok(watch::commit(&mut self, &body, guardable).await?.pop().unwrap())
    }
}

fn count(reply: &[u8]) -> usize {
    resp::blob(reply).map_or(0, |digits| str::from_utf8(digits).unwrap().parse().unwrap())
}

impl KnownScripts for TestHost {
    fn find(&self, _: &Command<'_>) -> Option<Arc<Script>> {
        None
    }
}

impl WatchHost<Symptom> for TestHost {
    fn now(&self) -> Instant {
        self.mail.lock().unwrap().now
    }

    fn allowed(&self) -> Allowed<'_> {
        Allowed {
            spares_lua: true,
            lua: self.lua,
            native: true,
            witnesses: self.witnesses,
            slots: None,
            insists: false,
            resp3: false,
            clustered: false,
            scripts: self,
        }
    }

    fn refuses_batches(&self) -> bool {
        false
    }

    fn db(&self) -> i64 {
        0
    }

    fn learned(&mut self) -> &mut Learned {
        &mut self.learned
    }

    fn new_ledger(&mut self, guard: Guard) -> Option<(Vec<u8>, ledger::LedgerSettings)> {
        let mut mail = self.mail.lock().unwrap();
        mail.keys += 1;
        let settings = ledger::LedgerSettings { guard, ..support::ledger_settings() };
        Some((format!("ledger:{}", mail.keys - 1).into(), settings))
    }

    fn exchange<'a>(
        &'a mut self,
        request: &'a [u8],
        replies: usize,
        effect: Effect,
    ) -> HostFuture<'a, Vec<Bytes>, Symptom> {
        let order = Order::Exchange(request.into(), replies, effect);
        Box::pin(async move { Ok(Frames(self.order(order).await?).collect()) })
    }

    fn load_scripts(&mut self) -> HostFuture<'_, (), Symptom> {
        unreachable!("there is no script")
    }

    fn check(&mut self, _: bool) -> HostFuture<'_, Option<Mode>, Symptom> {
        Box::pin(async { Ok(Some(Mode::Rehearsed)) })
    }

    fn test_native_guard(&mut self) -> HostFuture<'_, bool, Symptom> {
        Box::pin(async { Ok(true) })
    }

    fn settle(&mut self, lost: LostBatch<Symptom>) -> HostFuture<'_, Bytes, Symptom> {
        Box::pin(self.order(Order::Settle(lost.into())))
    }

    fn discard(&mut self, ledger: &Ledger) {
        let mut request = Vec::new();
        ledger.write_delete(&mut request);
        self.mail.lock().unwrap().deletions.push(request);
    }

    fn refused(&mut self, what: Refused, refusal: &Refusal, lasts: bool) {
        assert!(!lasts, "{what:?}: {refusal:?}");
    }

    fn go_bare(&mut self) -> Result<(), Fate<Symptom>> {
        Ok(())
    }
}

/// The one transaction that is under way.
struct Running {
    call: u32,
    future: HostFuture<'static, Bytes, Symptom>,
    mail: Arc<Mutex<Mail>>,
    /// Whether a lost reply of its own can be had again.
    keeps_replies: bool,
    is_settling: bool,
    /// How many writes the rival had made when it began.
    rival_writes: usize,
}

/// The transactions of one schedule.
#[derive(Default)]
pub(super) struct Watchers {
    unstarted: Vec<u32>,
    calls: Vec<u32>,
    running: Option<Running>,
    rival_writes: usize,
    deletions: Vec<Vec<u8>>,
}

impl Watchers {
    pub(super) fn new(calls: Vec<u32>) -> Self {
        Self { unstarted: calls.clone(), calls, ..Self::default() }
    }

    pub(super) fn are_done(&self) -> bool {
        self.unstarted.is_empty() && self.running.is_none()
    }

    /// Takes the end of what the transaction has ordered.
    pub(super) fn answer(&mut self, ending: Result<Bytes, Fate<Symptom>>) {
        self.running.as_ref().unwrap().mail.lock().unwrap().answer = Some(ending);
    }
}

impl World<'_> {
    /// Lets the transaction and its rival take a step.
    pub(super) fn step_watchers(&mut self) {
        match self.rng.u16(..1000) {
            0..3 => {
                self.wire.run(&[b"INCR", b"counter"]);
                self.watchers.rival_writes += 1;
            }
            3..200 => {
                if let Some(request) = self.watchers.deletions.pop() {
                    self.wire.exchange(&request);
                }
            }
            _ => {}
        }
        let Some(mut running) = self.watchers.running.take().or_else(|| self.start_watcher())
        else {
            return;
        };
        let mail = running.mail.clone();
        mail.lock().unwrap().now = self.now;
        mail.lock().unwrap().keys = self.keys.get();
        let polled = running.future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        let mut mail = mail.lock().unwrap();
        self.keys.set(mail.keys);
        self.watchers.deletions.append(&mut mail.deletions);
        if let Poll::Ready(exec) = polled {
            return self.watcher_ended(&running, exec);
        }
        if let Some(order) = mail.order.take() {
            running.is_settling |= matches!(order, Order::Settle(_));
            mail.answer = self.carry_out(order).err().map(Err);
        }
        self.watchers.running = Some(running);
    }

    fn start_watcher(&mut self) -> Option<Running> {
        let call = self.watchers.unstarted.pop()?;
        self.late.extend(self.pipes.extract_if(.., |it| it.side == BOUND));
        self.sessions[BOUND] = Session::bound();
        self.connect(BOUND);
        let (order, answer, deletions) = Default::default();
        let mail = Arc::new(Mutex::new(Mail { now: self.now, keys: 0, order, answer, deletions }));
        let (lua, witnesses) = (self.rng.bool(), self.rng.u8(..4) > 0);
        let host = TestHost { mail: mail.clone(), lua, witnesses, learned: Learned::default() };
        Some(Running {
            call,
            future: Box::pin(host.add_one(call, self.rng.u8(..8) > 0)),
            mail,
            keeps_replies: lua || witnesses,
            is_settling: false,
            rival_writes: self.watchers.rival_writes,
        })
    }

    fn carry_out(&mut self, order: Order) -> Result<(), Fate<Symptom>> {
        let (timeout, retries) = (TIMEOUT, self.rng.u32(..3));
        let deadline = self.now + self.rng.u32(2..8) * TIMEOUT;
        let ticket = match order {
            Order::Exchange(bytes, replies, effect) => {
                let (bytes, scripted, blocks) = (&bytes[..], false, Duration::ZERO);
                let request = BoundRequest {
                    bytes,
                    replies,
                    effect,
                    scripted,
                    blocks,
                    timeout,
                    retries,
                    deadline,
                };
                let ticket = self.sessions[BOUND].submit_bound(&request, Who::Watcher, self.now);
                ticket.ok_or(Fate::NotRun(Symptom::Silence, Price::Never))?
            }
            Order::Settle(lost) => {
                let (kind, command, weight) = (Kind::Protected, "", 1);
                let (asking, routed, flushes) = (false, false, false);
                let terms = Terms {
                    kind,
                    command,
                    asking,
                    routed,
                    flushes,
                    weight,
                    retries,
                    timeout,
                    deadline,
                };
                self.sessions[0].adopt(*lost, terms, Who::Watcher)
            }
        };
        self.waiting.insert(Who::Watcher, (ticket, What::Bare));
        Ok(())
    }

    fn watcher_ended(&mut self, it: &Running, exec: Result<Bytes, Fate<Symptom>>) {
        let told = match exec {
            Ok(exec) if exec == b"*-1\r\n"[..] => {
                // A transaction of before that arrives late is a rival too, as is a flush.
                let is_doubtful = |call| matches!(self.told.get(call), Some(Told::Unknown));
                let had_rival = self.watchers.rival_writes > it.rival_writes
                    || self.flushes
                    || self.watchers.calls.iter().any(is_doubtful);
                assert!(had_rival, "a conflict with nobody");
                self.count("watched: conflict");
                Told::NotExecuted
            }
            Ok(exec) => {
                let replies: Vec<_> = resp::elements(&exec).expect("EXEC failed").collect();
                assert_eq!(replies[1..], ["+OK\r\n"], "another's reply");
                self.count(if it.is_settling { "watched: recovered" } else { "watched: ran" });
                Told::Ran(resp::integer(&replies[0]).expect("another's reply") as usize)
            }
            Err(Fate::Unknown(Symptom::ReplyUnrecorded)) => {
                assert!(!it.keeps_replies, "a witness was overlooked");
                Told::RanWithNoReply
            }
            Err(Fate::Unknown(why)) => {
                assert!(why != Symptom::LedgerGone || self.flushes, "a receipt was overlooked");
                self.count("watched: unknown");
                Told::Unknown
            }
            Err(_) => {
                self.count(if it.is_settling { "watched: fenced" } else { "watched: not sent" });
                Told::NotExecuted
            }
        };
        if matches!(told, Told::NotExecuted) && self.rng.bool() {
            self.watchers.unstarted.push(it.call);
        } else {
            self.told.insert(it.call, told);
        }
    }

    /// What is wrong with the counter, where `ran` has every write that ran.
    pub(super) fn lost_updates(&mut self, ran: &[u32]) -> Option<String> {
        let transactions = ran.iter().filter(|call| self.watchers.calls.contains(call)).count();
        let writes = transactions + self.watchers.rival_writes;
        let counter = count(&self.wire.run(&[b"GET", b"counter"]));
        (counter != writes).then(|| format!("{writes} increments have made {counter}"))
    }
}
