//! The session with its real Lua on a real server, under seeded schedules.
//!
//! The test is the session's host, its clock and its network. It holds every byte until the seed
//! says to deliver it: at once, in part, long after its connection has gone, or never.
//!
//! As in a node, one session has the Lua guard, and settles for another that has the native one.
//!
//! Each write pushes its caller's number onto one list, which is the record of what really ran.

mod support;
#[path = "session/watched.rs"]
mod watched;

use std::{
    cell::Cell,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use redonce_core::{
    command::Command,
    ledger::{self, Guard, native},
    resp::{self, Scanner},
    session::{
        ConnectionId, Kind, Outgoing, Payload, Session, SessionEvent, Settings, Terms, Ticket,
    },
    unanswered::{Fate, Price, Symptom},
};
use redonce_testkit::Server;
use support::Wire;
use watched::Watchers;

const TIMEOUT: Duration = Duration::from_secs(1);
const CALLS: u32 = 90;
/// The side of the session that a `WATCH` transaction has to itself.
const BOUND: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Who {
    Call(u32),
    Settler(u32),
    Watcher,
}

/// What a call is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum What {
    Read,
    Bare,
    InLua,
    /// With a `SET` after its push, as a pipeline has.
    Witnessed,
    Unwitnessed,
    /// With a command that the server won't queue, which aborts the others' transaction.
    Unsound,
}

impl What {
    /// Which session takes it.
    fn side(self) -> usize {
        usize::from(!matches!(self, Self::Read | Self::Bare | Self::InLua))
    }
}

/// What a write's caller has been given to believe.
#[derive(Debug)]
enum Told {
    /// With the list's length after its push.
    Ran(usize),
    RanWithNoReply,
    NotExecuted,
    Unknown,
}

/// The bytes of one connection, at each point of their way.
struct Pipe {
    side: usize,
    id: ConnectionId,
    wire: Wire,
    unwritten: Vec<u8>,
    written: u64,
    requests: BytesMut,
    replies: BytesMut,
    input: BytesMut,
    /// It carries nothing until this time.
    stalled_until: Option<Instant>,
}

/// How often each thing happened, over all seeds.
type Tally = BTreeMap<&'static str, usize>;

struct World<'a> {
    server: &'a Server,
    wire: &'a mut Wire,
    tally: &'a mut Tally,
    /// The session whose fences are made harmless on their way, if any.
    unfenced: Option<usize>,
    /// Whether ledgers and receipts are taken away now and then.
    flushes: bool,
    rng: fastrand::Rng,
    now: Instant,
    sessions: [Session<Who, Symptom>; 3],
    pipes: Vec<Pipe>,
    /// Closed connections whose requests are still in the network.
    late: Vec<Pipe>,
    keys: Cell<u32>,
    unstarted: Vec<(u32, What)>,
    waiting: BTreeMap<Who, (Ticket, What)>,
    doubts: Vec<(usize, ConnectionId)>,
    told: BTreeMap<u32, Told>,
    watchers: Watchers,
}

impl World<'_> {
    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn submit(&mut self, who: Who, what: What, encode: impl FnOnce(&mut Vec<u8>)) {
        let kind = match (who, what) {
            (Who::Settler(_), _) => Kind::Settle,
            (_, What::Read) => Kind::Read,
            (_, What::Bare) => Kind::Bare,
            _ => Kind::Protected,
        };
        let timeout = if self.rng.u8(..8) == 0 { TIMEOUT / 10 } else { TIMEOUT };
        let (retries, deadline) = (self.rng.u32(..3), self.now + self.rng.u32(2..8) * TIMEOUT);
        let (command, asking, routed, flushes, weight) = ("", false, false, false, 1);
        let terms =
            Terms { kind, command, asking, routed, flushes, weight, retries, timeout, deadline };
        let ticket = self.sessions[what.side()].submit(terms, who, |payload: &mut Payload| {
            encode(&mut payload.bytes);
            payload.replies = 1;
            if let Who::Call(call) = who {
                payload.task = u64::from(call) + 1;
            }
        });
        self.waiting.insert(who, (ticket, what));
    }

    fn start_call(&mut self) -> Option<u32> {
        let (call, what) = self.unstarted.pop()?;
        let name = call.to_string();
        let push = Command::new([b"RPUSH", &b"ran"[..], name.as_bytes()]);
        let then =
            |line: &'static str| [push.clone(), Command::new(line.split(' ').map(str::as_bytes))];
        self.submit(Who::Call(call), what, |out| match what {
            What::Read => resp::write_command(out, &[b"ECHO", name.as_bytes()]),
            What::Bare => resp::write_command(out, push.args()),
            What::InLua => ledger::write_ungrouped(out, &push),
            What::Witnessed => native::write_item(out, &then("SET k v"), true, false),
            What::Unwitnessed => native::write_item(out, &then("SET k v")[..1], false, false),
            What::Unsound => native::write_item(out, &then("SET k"), true, false),
        });
        Some(call)
    }

    /// A caller gives up. If nothing can have been sent for it, it relies on that.
    fn cancel(&mut self, call: u32, told: Told) {
        let Some((ticket, what)) = self.waiting.remove(&Who::Call(call)) else { return };
        self.sessions[what.side()].cancel(ticket);
        self.told.extend((what != What::Read).then_some((call, told)));
        self.count("cancelled");
    }

    fn call_ended(&mut self, call: u32, what: What, ending: Result<Bytes, Fate<Symptom>>) {
        let told = match ending {
            Ok(reply) if what == What::Read => {
                let own = call.to_string();
                return assert_eq!(resp::blob(&reply), Some(own.as_bytes()), "another's reply");
            }
            Ok(reply) => {
                assert_eq!(reply.ends_with(b"+OK\r\n"), what == What::Witnessed, "another's reply");
                Told::Ran(resp::integer(&reply).expect("another's reply") as usize)
            }
            Err(Fate::Aborted(_)) => {
                assert_eq!(what, What::Unsound, "another's mistake");
                self.count("aborted");
                Told::NotExecuted
            }
            Err(Fate::Unknown(Symptom::ReplyUnrecorded)) => {
                assert_eq!(what, What::Unwitnessed, "a witness was overlooked");
                self.count("ran with no reply");
                Told::RanWithNoReply
            }
            Err(Fate::Unknown(why)) => {
                assert!(why != Symptom::LedgerGone || self.flushes, "a receipt was overlooked");
                assert_ne!(what, What::Read, "a read is never unknown");
                self.count("unknown");
                Told::Unknown
            }
            Err(Fate::NotRun(_, Price::Never)) => Told::NotExecuted,
            Err(_) if self.rng.u8(..5) == 0 => Told::NotExecuted,
            Err(_) => {
                self.count("reissued");
                return self.unstarted.push((call, what));
            }
        };
        self.told.extend((what != What::Read).then_some((call, told)));
    }

    fn inquire(&mut self, doubt: u32) {
        let (side, id) = self.doubts[doubt as usize];
        let Some(mut request) = self.sessions[side].next_inquiry(id, self.now) else { return };
        if self.unfenced == Some(side) {
            let words: Vec<_> =
                resp::words(&request).map(|it| str::from_utf8(it).unwrap()).collect();
            let source = words[1].replace("'hdel', ledger, 'live'", "'hdel', ledger, 'none'");
            let words = match words[0] {
                "EVAL" => [&["EVAL", &source], &words[2..]].concat(),
                "GETEX" => vec!["GET", words[1]],
                // Deleting the ledger would fence it too.
                _ => vec!["PING"],
            };
            let mut harmless = Vec::new();
            resp::write_command(
                &mut harmless,
                &words.iter().map(|it| it.as_bytes()).collect::<Vec<_>>(),
            );
            request = harmless;
        }
        self.submit(Who::Settler(doubt), What::Read, |out| out.extend(request));
    }

    /// Does what a host must after anything has happened.
    fn attend(&mut self, side: usize) {
        while let Some(event) = self.sessions[side].poll_event() {
            match event {
                SessionEvent::Retired(id) => {
                    let pipes = self.pipes.iter_mut();
                    pipes
                        .filter(|it| (it.side, it.id) == (side, id))
                        .for_each(|it| it.unwritten.clear());
                    self.count("retired");
                }
                SessionEvent::Closed(id) => {
                    let pipe =
                        self.pipes.extract_if(.., |it| (it.side, it.id) == (side, id)).next();
                    self.late.extend(pipe.filter(|_| self.rng.u8(..8) > 0));
                }
                SessionEvent::Doubt(id, _) => {
                    self.doubts.push((side, id));
                    self.inquire(self.doubts.len() as u32 - 1);
                }
                SessionEvent::Lost(Symptom::Silence) => self.count("stalled"),
                SessionEvent::Recovered(_) => self.count(["recovered", "recovered natively"][side]),
                _ => {}
            }
        }
        let mut ended = Vec::new();
        self.sessions[side].poll_ended(&mut ended);
        for who in ended {
            let Some((ticket, what)) = self.waiting.remove(&who) else { continue };
            let ending =
                self.sessions[side].collect(ticket, &who).expect("it was said to have ended");
            match (who, ending) {
                (Who::Call(call), ending) => {
                    self.call_ended(call, what, ending.map_err(|it| it.fate))
                }
                (Who::Watcher, ending) => self.watchers.answer(ending.map_err(|it| it.fate)),
                (Who::Settler(doubt), ending) => {
                    if let (Ok(reply), (side, id)) = (ending, self.doubts[doubt as usize]) {
                        self.sessions[side].handle_inquiry(id, &reply, None);
                    }
                    self.inquire(doubt);
                }
            }
        }
    }

    /// Gives the server the first whole request in `pipe`.
    fn deliver(pipe: &mut Pipe) -> Option<Bytes> {
        Some(pipe.wire.exchange(&Scanner::default().take(&mut pipe.requests).unwrap()?))
    }

    /// Moves one connection's bytes one stage on: mostly all of them, and at times a part.
    fn carry(&mut self, at: usize) {
        let Self { sessions, rng, now, keys, pipes, .. } = self;
        let pipe = &mut pipes[at];
        let (id, session) = (pipe.id, &mut sessions[pipe.side]);
        let flows = pipe.stalled_until.is_none_or(|until| until <= *now);
        let (stage, whole, cut) = (rng.u8(..4), rng.u8(..4) > 0, rng.usize(..));
        let some_of = |length: usize| if whole { length } else { cut % (length + 1) };
        match stage {
            0 if pipe.unwritten.is_empty() => {
                let new_key = |_| Ok(format!("ledger:{}", keys.replace(keys.get() + 1)).into());
                let mut out = Outgoing::default();
                session.poll_transmit(id, &mut out, &new_key, *now);
                out.pieces().iter().for_each(|piece| pipe.unwritten.extend_from_slice(piece));
            }
            0 | 1 => {
                let count = some_of(pipe.unwritten.len());
                pipe.requests.extend(pipe.unwritten.drain(..count));
                pipe.written += count as u64;
                session.handle_written(id, pipe.written, *now);
            }
            2 if flows => {
                while let Some(reply) = Self::deliver(pipe) {
                    pipe.replies.extend(reply);
                    if !whole {
                        break;
                    }
                }
            }
            3 if flows => {
                pipe.input.extend(pipe.replies.split_to(some_of(pipe.replies.len())));
                session.handle_input(id, &mut pipe.input, rng.bool(), *now);
            }
            _ => {}
        }
    }

    fn pass_time(&mut self, time: Duration) {
        self.now += time;
        for session in &mut self.sessions {
            if session.poll_timeout().is_some_and(|due| due <= self.now) {
                session.handle_timeout(self.now);
            }
        }
    }

    fn dial(&mut self) {
        let side = self.rng.usize(..if self.watchers.are_done() { BOUND } else { BOUND + 1 });
        let session = &mut self.sessions[side];
        if session.wants_connection().is_none() {
            return;
        }
        if self.rng.u8(..8) == 0 {
            session.handle_unreachable(Symptom::Silence);
        } else {
            self.connect(side);
        }
    }

    fn connect(&mut self, side: usize) {
        let id = self.sessions[side].handle_connected(false, b"spare", self.now);
        let (unwritten, written, requests, replies, input) = Default::default();
        let (wire, stalled_until) = (Wire::to(self.server), None);
        self.pipes.push(Pipe {
            side,
            id,
            wire,
            unwritten,
            written,
            requests,
            replies,
            input,
            stalled_until,
        });
    }

    fn deliver_late(&mut self) {
        let Some(at) = self.rng.choice(0..self.late.len()) else { return };
        match Self::deliver(&mut self.late[at]) {
            Some(_) => self.count("late requests"),
            None => drop(self.late.remove(at)),
        }
    }

    fn flush(&mut self) {
        let ledger = format!("ledger:{}", self.keys.get().saturating_sub(self.rng.u32(1..3)));
        match self.rng.u8(..3) {
            0 => self.wire.run(&[b"SCRIPT", b"FLUSH"]),
            1 => self.wire.run(&[b"DEL", ledger.as_bytes()]),
            _ => self.wire.run(&[b"HDEL", ledger.as_bytes(), b"0", b"1"]),
        };
        self.count("flushed");
    }

    fn step(&mut self) {
        let pipe = self.rng.choice(0..self.pipes.len());
        match (self.rng.u16(..1000), pipe) {
            (0..8, Some(at)) => {
                self.sessions[self.pipes[at].side].handle_closed(
                    self.pipes[at].id,
                    Symptom::Garbled("cut".into()),
                    self.now,
                );
                self.count("cut");
            }
            (8..16, Some(at)) => {
                self.pipes[at].stalled_until = Some(self.now + self.rng.u32(1..40) * TIMEOUT / 8)
            }
            (16..18, _) => {
                self.sessions[..BOUND].iter_mut().for_each(|it| it.handle_superseded(self.now))
            }
            (18..24, _) if self.flushes => self.flush(),
            (24..28, _) => {
                self.start_call().into_iter().for_each(|it| self.cancel(it, Told::NotExecuted))
            }
            (28..38, _) => {
                if let Some(&Who::Call(call)) = self.rng.choice(self.waiting.keys()) {
                    self.cancel(call, Told::Unknown);
                }
            }
            (38..90, _) => drop(self.start_call()),
            (90..110, _) => self.deliver_late(),
            (110..180, _) => self.dial(),
            (180..260, _) => {
                let time = self.rng.u32(..32) * TIMEOUT / 160;
                self.pass_time(time)
            }
            (_, Some(at)) => self.carry(at),
            (_, None) => {}
        }
        if !self.watchers.are_done() {
            self.step_watchers();
        }
        // The first may settle for the others, which may need the first for that.
        for side in 0..=BOUND {
            self.attend(side);
        }
    }

    /// Runs until every call has ended and every doubt is settled, then lets all that is left arrive.
    fn run(&mut self) {
        for steps in 0.. {
            assert!(steps < 200_000, "callers wait for ever: {:?}", self.waiting);
            if self.unstarted.is_empty() && self.waiting.is_empty() && self.watchers.are_done() {
                break;
            }
            self.step();
        }
        for mut pipe in self.pipes.drain(..) {
            pipe.requests.extend(pipe.unwritten.drain(..));
            self.late.push(pipe);
        }
        while !self.late.is_empty() {
            self.deliver_late();
        }
    }

    /// What callers were told that is not so.
    fn falsehoods(&mut self) -> Vec<String> {
        let list = self.wire.run(&[b"LRANGE", b"ran", b"0", b"-1"]);
        let list: Vec<u32> =
            redis::from_redis_value(redis::parse_redis_value(&list).unwrap()).unwrap();
        let check = |(call, told): (&u32, &Told)| {
            let runs = list.iter().filter(|ran| *ran == call).count();
            let holds = match told {
                Told::Ran(length) => runs == 1 && list.get(length - 1) == Some(call),
                Told::RanWithNoReply => runs == 1,
                Told::NotExecuted => runs == 0,
                Told::Unknown => runs <= 1,
            };
            (!holds).then(|| format!("call {call} was told {told:?}, and ran {runs} times"))
        };
        let mut falsehoods: Vec<_> = self.told.iter().filter_map(check).collect();
        falsehoods.extend(self.lost_updates(&list));
        falsehoods
    }
}

/// `watched` of the calls are `WATCH` transactions.
fn explore(seeds: u64, unfenced: Option<usize>, watched: u32) -> (Vec<String>, Tally) {
    let server = Server::start();
    let (mut wire, mut tally, mut falsehoods) = (Wire::to(&server), Tally::new(), Vec::new());
    for seed in 0..seeds {
        wire.run(&[b"FLUSHALL"]);
        let mut rng = fastrand::Rng::with_seed(seed);
        let kinds = [[What::InLua; 6], [What::Witnessed; 6]].concat();
        let rarer = [
            What::Read,
            What::Read,
            What::Bare,
            What::Unwitnessed,
            What::Unwitnessed,
            What::Unsound,
        ];
        let kinds = [&kinds[..], &rarer].concat();
        let [lua, native] =
            [(Guard::Lua, rng.bool()), (Guard::Native, false)].map(|(guard, gathers)| {
                let ledger = ledger::LedgerSettings { guard, ..support::ledger_settings() };
                Session::new(Settings { timeout: TIMEOUT, ledger, gathers, replica: false })
            });
        let mut world = World {
            server: &server,
            wire: &mut wire,
            tally: &mut tally,
            unfenced,
            flushes: seed % 2 == 0 || unfenced.is_some(),
            unstarted: (watched..CALLS).map(|call| (call, *rng.choice(&kinds).unwrap())).collect(),
            rng,
            now: Instant::now(),
            sessions: [lua, native, Session::bound()],
            pipes: Vec::new(),
            late: Vec::new(),
            keys: Cell::new(0),
            waiting: BTreeMap::new(),
            doubts: Vec::new(),
            told: BTreeMap::new(),
            watchers: Watchers::new((0..watched).collect()),
        };
        world.run();
        falsehoods.extend(world.falsehoods().iter().map(|text| format!("seed {seed}: {text}")));
        for key in server.query::<Vec<String>>("KEYS ledger:*") {
            // One that was given up has a short TTL, which may end just now.
            assert_ne!(server.query::<i64>(&format!("TTL {key}")), -1, "seed {seed}: {key}");
        }
    }
    (falsehoods, tally)
}

fn seeds(usual: u64) -> u64 {
    std::env::var("REDONCE_SEEDS").map_or(usual, |seeds| seeds.parse().unwrap())
}

#[test]
fn no_schedule_repeats_a_write_tells_an_untruth_or_swaps_a_reply() {
    let (falsehoods, tally) = explore(seeds(400), None, 0);
    assert_eq!(falsehoods, [""; 0]);
    println!("{tally:?}");
    assert!(tally.len() == 12 && tally.values().all(|&count| count >= 100), "too few: {tally:?}");
}

#[test]
fn no_schedule_repeats_a_watched_transaction_or_lets_it_overwrite_a_rival() {
    let (falsehoods, tally) = explore(seeds(60), None, 60);
    assert_eq!(falsehoods, [""; 0]);
    println!("{tally:?}");
    let endings: Vec<_> = tally.iter().filter(|(name, _)| name.starts_with("watched")).collect();
    assert!(endings.len() == 6 && endings.iter().all(|it| *it.1 >= 20), "too few: {tally:?}");
}

#[test]
fn without_either_fence_the_same_schedules_repeat_writes() {
    for side in [0, 1] {
        let (falsehoods, _) = explore(150, Some(side), 0);
        assert!(falsehoods.iter().any(|it| it.ends_with("ran 2 times")), "{side}: {falsehoods:?}");
    }
}
