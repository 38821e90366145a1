//! The session with its real Lua on a real server, under seeded schedules.
//!
//! The test is the session's host, its clock and its network. It holds every byte until the seed
//! says to deliver it: at once, in part, long after its connection has gone, or never.
//!
//! Each write pushes its caller's number onto one list, which is the record of what really ran.

mod support;

use std::{
    cell::Cell,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use redonce_core::{
    command::Command,
    ledger,
    resp::{self, Scanner},
    session::{Caller, ConnectionId, Event, Kind, Payload, Session, Settings, Terms, Ticket},
    unanswered::{Fate, Price, Symptom},
};
use redonce_testkit::Server;
use support::Wire;

const TIMEOUT: Duration = Duration::from_secs(1);
const CALLS: u32 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Who {
    Call(u32),
    Settler(u32),
}

impl Caller for Who {
    fn is_same(&self, other: &Self) -> bool {
        self == other
    }
}

/// What a write's caller has been given to believe.
#[derive(Debug)]
enum Told {
    /// With the list's length after its push.
    Ran(usize),
    NotExecuted,
    Unknown,
}

/// The bytes of one connection, at each point of their way.
#[derive(Default)]
struct Pipe {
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
    wire: &'a mut Wire,
    tally: &'a mut Tally,
    /// Whether the fence reaches the server as it was written.
    fences: bool,
    /// Whether ledgers and receipts are taken away now and then.
    flushes: bool,
    rng: fastrand::Rng,
    now: Instant,
    session: Session<Who, Symptom>,
    pipes: Vec<(ConnectionId, Pipe)>,
    /// Requests of closed connections that are still in the network.
    late: Vec<BytesMut>,
    keys: Cell<u32>,
    unstarted: Vec<(u32, Kind)>,
    waiting: BTreeMap<Who, (Ticket, Kind)>,
    doubts: Vec<ConnectionId>,
    told: BTreeMap<u32, Told>,
}

impl World<'_> {
    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn submit(&mut self, who: Who, kind: Kind, encode: impl FnOnce(&mut Vec<u8>)) {
        let timeout = if self.rng.u8(..8) == 0 { TIMEOUT / 10 } else { TIMEOUT };
        let (retries, deadline) = (self.rng.u32(..3), self.now + self.rng.u32(2..8) * TIMEOUT);
        let (asking, routed, flushes, weight) = (false, false, false, 1);
        let terms = Terms { kind, asking, routed, flushes, weight, retries, timeout, deadline };
        let ticket = self.session.submit(terms, who, |payload: &mut Payload| {
            encode(&mut payload.bytes);
            payload.replies = 1;
        });
        self.waiting.insert(who, (ticket, kind));
    }

    fn start_call(&mut self) -> Option<u32> {
        let (call, kind) = self.unstarted.pop()?;
        let name = call.to_string();
        let push = [b"RPUSH", &b"ran"[..], name.as_bytes()];
        self.submit(Who::Call(call), kind, |out| match kind {
            Kind::Protected => ledger::write_ungrouped(out, &Command::new(push)),
            Kind::Bare => resp::write_command(out, &push),
            _ => resp::write_command(out, &[b"ECHO", name.as_bytes()]),
        });
        Some(call)
    }

    /// A caller gives up. If nothing can have been sent for it, it relies on that.
    fn cancel(&mut self, call: u32, told: Told) {
        let Some((ticket, kind)) = self.waiting.remove(&Who::Call(call)) else { return };
        self.session.cancel(ticket);
        self.told.extend((kind != Kind::Read).then_some((call, told)));
        self.count("cancelled");
    }

    fn call_ended(&mut self, call: u32, kind: Kind, ending: Result<Bytes, Fate<Symptom>>) {
        let told = match ending {
            Ok(reply) if kind == Kind::Read => {
                let own = call.to_string();
                return assert_eq!(resp::blob(&reply), Some(own.as_bytes()), "another's reply");
            }
            Ok(reply) => Told::Ran(resp::integer(&reply).expect("another's reply") as usize),
            Err(Fate::Unknown(why)) => {
                assert!(why != Symptom::LedgerGone || self.flushes, "a receipt was overlooked");
                assert_ne!(kind, Kind::Read, "a read is never unknown");
                self.count("unknown");
                Told::Unknown
            }
            Err(Fate::NotRun(_, Price::Never)) => Told::NotExecuted,
            Err(_) if self.rng.u8(..5) == 0 => Told::NotExecuted,
            Err(_) => {
                self.count("reissued");
                return self.unstarted.push((call, kind));
            }
        };
        self.told.extend((kind != Kind::Read).then_some((call, told)));
    }

    fn inquire(&mut self, doubt: u32) {
        let Some(request) = self.session.next_inquiry(self.doubts[doubt as usize], self.now) else {
            return;
        };
        let mut request = String::from_utf8(request).unwrap();
        if !self.fences && request.contains("PEXPIRE") {
            // Deleting the ledger would fence it too.
            request = "*1\r\n$4\r\nPING\r\n".into();
        } else if !self.fences {
            request = request.replace("'hdel', ledger, 'live'", "'hdel', ledger, 'none'");
        }
        self.submit(Who::Settler(doubt), Kind::Settle, |out| out.extend(request.bytes()));
    }

    /// Does what a host must after anything has happened.
    fn attend(&mut self) {
        while let Some(event) = self.session.poll_event() {
            match event {
                Event::Retired(id) => {
                    self.pipes
                        .iter_mut()
                        .filter(|it| it.0 == id)
                        .for_each(|it| it.1.unwritten.clear());
                    self.count("retired");
                }
                Event::Closed(id) => {
                    let (_, pipe) = self.pipes.extract_if(.., |it| it.0 == id).next().unwrap();
                    self.late.extend(Some(pipe.requests).filter(|_| self.rng.u8(..8) > 0));
                }
                Event::Doubt(id, _) => {
                    self.doubts.push(id);
                    self.inquire(self.doubts.len() as u32 - 1);
                }
                Event::Lost(Symptom::Silence) => self.count("stalled"),
                Event::Recovered(_) => self.count("recovered"),
                _ => {}
            }
        }
        let mut ended = Vec::new();
        self.session.poll_ended(&mut ended);
        for who in ended {
            let Some((ticket, kind)) = self.waiting.remove(&who) else { continue };
            let ending = self.session.collect(ticket, &who).expect("it was said to have ended");
            match (who, ending) {
                (Who::Call(call), ending) => {
                    self.call_ended(call, kind, ending.map_err(|it| it.fate))
                }
                (Who::Settler(doubt), ending) => {
                    if let Ok(reply) = ending {
                        self.session.handle_inquiry(self.doubts[doubt as usize], &reply, None);
                    }
                    self.inquire(doubt);
                }
            }
        }
    }

    /// Gives the server the first whole request of `requests`.
    fn deliver(wire: &mut Wire, requests: &mut BytesMut) -> Option<Bytes> {
        Some(wire.exchange(&Scanner::default().take(requests).unwrap()?))
    }

    /// Moves one connection's bytes one stage on: mostly all of them, and at times a part.
    fn carry(&mut self, at: usize) {
        let Self { session, rng, now, wire, keys, .. } = self;
        let (id, pipe) = &mut self.pipes[at];
        let flows = pipe.stalled_until.is_none_or(|until| until <= *now);
        let (stage, whole, cut) = (rng.u8(..4), rng.u8(..4) > 0, rng.usize(..));
        let some_of = |length: usize| if whole { length } else { cut % (length + 1) };
        match stage {
            0 if pipe.unwritten.is_empty() => {
                let new_key = || Ok(format!("ledger:{}", keys.replace(keys.get() + 1)).into());
                session.poll_transmit(*id, &mut pipe.unwritten, &new_key, *now);
            }
            0 | 1 => {
                let count = some_of(pipe.unwritten.len());
                pipe.requests.extend(pipe.unwritten.drain(..count));
                pipe.written += count as u64;
                session.handle_written(*id, pipe.written, *now);
            }
            2 if flows => {
                while let Some(reply) = Self::deliver(wire, &mut pipe.requests) {
                    pipe.replies.extend(reply);
                    if !whole {
                        break;
                    }
                }
            }
            3 if flows => {
                pipe.input.extend(pipe.replies.split_to(some_of(pipe.replies.len())));
                session.handle_input(*id, &mut pipe.input, rng.bool(), *now);
            }
            _ => {}
        }
    }

    fn pass_time(&mut self, time: Duration) {
        self.now += time;
        if self.session.poll_timeout().is_some_and(|due| due <= self.now) {
            self.session.handle_timeout(self.now);
        }
    }

    fn dial(&mut self) {
        if self.session.wants_connection().is_none() {
            return;
        }
        if self.rng.u8(..8) == 0 {
            self.session.handle_unreachable(Symptom::Silence);
        } else {
            let id = self.session.handle_connected(false, b"spare", self.now);
            self.pipes.push((id, Pipe::default()));
        }
    }

    fn deliver_late(&mut self) {
        let Some(at) = self.rng.choice(0..self.late.len()) else { return };
        match Self::deliver(self.wire, &mut self.late[at]) {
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
                self.session.handle_closed(
                    self.pipes[at].0,
                    Symptom::Garbled("cut".into()),
                    self.now,
                );
                self.count("cut");
            }
            (8..16, Some(at)) => {
                self.pipes[at].1.stalled_until = Some(self.now + self.rng.u32(1..40) * TIMEOUT / 8)
            }
            (16..18, _) => self.session.handle_superseded(self.now),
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
        self.attend();
    }

    /// Runs until every call has ended and every doubt is settled, then lets all that is left arrive.
    fn run(&mut self) {
        for steps in 0.. {
            assert!(steps < 200_000, "callers wait for ever: {:?}", self.waiting);
            if self.unstarted.is_empty() && self.waiting.is_empty() {
                break;
            }
            self.step();
        }
        for (_, mut pipe) in self.pipes.drain(..) {
            pipe.requests.extend(pipe.unwritten);
            self.late.push(pipe.requests);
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
                Told::NotExecuted => runs == 0,
                Told::Unknown => runs <= 1,
            };
            (!holds).then(|| format!("call {call} was told {told:?}, and ran {runs} times"))
        };
        self.told.iter().filter_map(check).collect()
    }
}

fn explore(seeds: u64, fences: bool) -> (Vec<String>, Tally) {
    let server = Server::start();
    let (mut wire, mut tally, mut falsehoods) = (Wire::to(&server), Tally::new(), Vec::new());
    for seed in 0..seeds {
        wire.run(&[b"FLUSHALL"]);
        let mut rng = fastrand::Rng::with_seed(seed);
        let kinds = [Kind::Protected, Kind::Protected, Kind::Protected, Kind::Read, Kind::Bare];
        let ledger = support::ledger_settings();
        let settings = Settings { timeout: TIMEOUT, ledger, gathers: rng.bool(), replica: false };
        let mut world = World {
            wire: &mut wire,
            tally: &mut tally,
            fences,
            flushes: seed % 2 == 0 || !fences,
            unstarted: (0..CALLS).map(|call| (call, rng.choice(kinds).unwrap())).collect(),
            rng,
            now: Instant::now(),
            session: Session::new(settings),
            pipes: Vec::new(),
            late: Vec::new(),
            keys: Cell::new(0),
            waiting: BTreeMap::new(),
            doubts: Vec::new(),
            told: BTreeMap::new(),
        };
        world.run();
        falsehoods.extend(world.falsehoods().iter().map(|text| format!("seed {seed}: {text}")));
        for key in server.query::<Vec<String>>("KEYS ledger:*") {
            assert!(server.query::<i64>(&format!("TTL {key}")) > 0, "seed {seed}");
        }
    }
    (falsehoods, tally)
}

#[test]
fn no_schedule_repeats_a_write_tells_an_untruth_or_swaps_a_reply() {
    let seeds = std::env::var("REDONCE_SEEDS").map_or(400, |seeds| seeds.parse().unwrap());
    let (falsehoods, tally) = explore(seeds, true);
    assert_eq!(falsehoods, [""; 0]);
    println!("{tally:?}");
    assert!(tally.len() == 9 && tally.values().all(|&count| count >= 100), "too few: {tally:?}");
}

#[test]
fn without_the_fence_the_same_schedules_repeat_writes() {
    let (falsehoods, _) = explore(100, false);
    assert!(falsehoods.iter().any(|text| text.ends_with("ran 2 times")), "{falsehoods:?}");
}
