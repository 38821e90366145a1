//! The ledger and its Lua on a real server, under random schedules.
//!
//! The test is the network: it holds each request until it chooses to deliver it, or never does.

use std::{
    collections::{HashMap, VecDeque},
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use bytes::{Bytes, BytesMut};
use redonce_core::{
    command::Command,
    ledger::{self, Answer, Batch, BatchId, Ledger, Verdict},
    resp::{self, Frames, Scanner},
};
use redonce_testkit::Server;

struct Wire(TcpStream);

impl Wire {
    fn exchange(&mut self, request: &[u8]) -> Bytes {
        self.0.write_all(request).unwrap();
        let (mut scanner, mut input, mut chunk) = (Scanner::default(), BytesMut::new(), [0; 4096]);
        loop {
            let length = self.0.read(&mut chunk).unwrap();
            assert_ne!(length, 0, "the server hung up");
            input.extend_from_slice(&chunk[..length]);
            if let Some(frame) = scanner.take(&mut input).unwrap() {
                return frame;
            }
        }
    }

    fn run(&mut self, args: &[&[u8]]) -> Bytes {
        let mut request = Vec::new();
        resp::write_command(&mut request, args);
        self.exchange(&request)
    }

    fn open(&mut self, key: &str) -> Ledger {
        let (mut request, ttl) = (Vec::new(), Duration::from_secs(600));
        let ledger = Ledger::open(&mut request, key.into(), ttl, 1024, Instant::now());
        assert_eq!(resp::integer(&self.exchange(&request)), Some(1));
        ledger
    }

    fn answer(&mut self, request: &[u8]) -> Answer {
        Answer::of(&self.exchange(request))
    }

    fn settle(&mut self, ledger: &Ledger, batches: &[BatchId]) -> Vec<Verdict> {
        let mut request = Vec::new();
        ledger.write_settle(&mut request, batches);
        ledger::verdicts(&self.exchange(&request), batches).unwrap()
    }
}

fn start() -> (Server, Wire) {
    let server = Server::start();
    let wire = Wire(TcpStream::connect(server.addr()).unwrap());
    (server, wire)
}

#[derive(Debug)]
enum Told {
    /// With the list's length after the push.
    Ran(i64),
    NotExecuted,
    Unknown,
}

#[derive(Debug, Default)]
struct Tally {
    repeats: usize,
    untrue: usize,
    recovered: usize,
    refused: usize,
    unknown: usize,
    late: usize,
}

/// Each call pushes its number onto one list, which is the record of what really ran.
struct Schedule<'a> {
    wire: &'a mut Wire,
    tally: &'a mut Tally,
    rng: fastrand::Rng,
    fence: bool,
    waiting: VecDeque<u32>,
    told: HashMap<u32, Told>,
    /// Requests of abandoned connections that are still in the network.
    late: VecDeque<Vec<u8>>,
}

impl Schedule<'_> {
    fn connection(&mut self) {
        let mut ledger = self.wire.open(&format!("ledger:{}", self.rng.u128(..)));
        let mut unanswered: VecDeque<(BatchId, Vec<u32>)> = VecDeque::new();
        let (mut requests, mut replies) = (VecDeque::new(), VecDeque::new());
        for _ in 0..self.rng.usize(1..30) {
            match self.rng.u8(..32) {
                0..11 if !self.waiting.is_empty() && ledger.has_room() => {
                    let count = self.rng.usize(1..4).min(self.waiting.len());
                    let calls: Vec<_> = self.waiting.drain(..count).collect();
                    let (request, id) = batch(&mut ledger, &calls);
                    requests.push_back(request);
                    unanswered.push_back((id, calls));
                }
                11..21 => {
                    replies.extend(requests.pop_front().map(|r: Vec<u8>| self.wire.exchange(&r)))
                }
                21..28 => {
                    let Some(reply) = replies.pop_front() else { continue };
                    let (id, calls) = unanswered.pop_front().unwrap();
                    ledger.answered(id);
                    match Answer::of(&reply) {
                        Answer::Ran(frames) => self.ran(calls, frames),
                        Answer::Stale => {
                            self.tally.refused += 1;
                            self.never_ran(calls);
                        }
                        other => panic!("{other:?}"),
                    }
                }
                28 => self.mishap(&ledger),
                _ => self.deliver_late(),
            }
        }

        self.late.extend(requests.into_iter().filter(|_| self.rng.u8(..8) > 0));
        self.deliver_late();
        if !unanswered.is_empty() {
            self.settle(&ledger, unanswered);
        }
    }

    fn settle(&mut self, ledger: &Ledger, unanswered: VecDeque<(BatchId, Vec<u32>)>) {
        let (ids, calls): (Vec<_>, Vec<_>) = unanswered.into_iter().unzip();
        let mut request = Vec::new();
        ledger.write_settle(&mut request, &ids);
        if !self.fence {
            let text = String::from_utf8(request).unwrap();
            assert!(text.contains("'hdel', ledger, 'live'"));
            request = text.replace("'hdel', ledger, 'live'", "'hdel', ledger, 'none'").into();
        }
        // Settling loses its own reply at times, and is repeated.
        while self.rng.u8(..4) == 0 {
            self.wire.exchange(&request);
            self.deliver_late();
        }
        let verdicts = ledger::verdicts(&self.wire.exchange(&request), &ids).unwrap();
        for (calls, verdict) in calls.into_iter().zip(verdicts) {
            match verdict {
                Verdict::Ran(frames) => {
                    self.tally.recovered += 1;
                    self.ran(calls, frames);
                }
                Verdict::NeverRan => self.never_ran(calls),
                Verdict::Unknown => {
                    self.tally.unknown += 1;
                    self.told.extend(calls.into_iter().map(|call| (call, Told::Unknown)));
                }
            }
        }
    }

    fn mishap(&mut self, ledger: &Ledger) {
        match self.rng.u8(..3) {
            0 => self.wire.run(&[b"SCRIPT", b"FLUSH"]),
            1 => self.wire.run(&[b"DEL", ledger.key()]),
            _ => self.wire.run(&[b"HDEL", ledger.key(), b"0", b"1"]),
        };
    }

    fn deliver_late(&mut self) {
        if let Some(request) = self.late.pop_front() {
            self.tally.late += 1;
            self.wire.exchange(&request);
        }
    }

    fn ran(&mut self, calls: Vec<u32>, frames: Frames) {
        let lengths: Vec<_> = frames.map(|frame| resp::integer(&frame).unwrap()).collect();
        assert_eq!(lengths.len(), calls.len());
        self.told.extend(calls.into_iter().zip(lengths.into_iter().map(Told::Ran)));
    }

    fn never_ran(&mut self, calls: Vec<u32>) {
        for call in calls {
            match self.rng.u8(..4) {
                0 => drop(self.told.insert(call, Told::NotExecuted)),
                _ => self.waiting.push_back(call),
            }
        }
    }

    fn judge(&mut self) {
        let list = self.wire.run(&[b"LRANGE", b"ran", b"0", b"-1"]);
        let list: Vec<u32> =
            redis::from_redis_value(redis::parse_redis_value(&list).unwrap()).unwrap();
        for (call, told) in &self.told {
            let runs = list.iter().filter(|ran| *ran == call).count();
            self.tally.repeats += runs.saturating_sub(1);
            self.tally.untrue += usize::from(match told {
                Told::Ran(length) => list.get(*length as usize - 1) != Some(call),
                Told::NotExecuted => runs > 0,
                Told::Unknown => false,
            });
        }
    }
}

fn batch(ledger: &mut Ledger, calls: &[u32]) -> (Vec<u8>, BatchId) {
    let (mut batch, mut request) = (Batch::default(), Vec::new());
    for call in calls.iter().map(u32::to_string) {
        let mut item = Vec::new();
        ledger::write_lone(&mut item, &Command::new([b"RPUSH", &b"ran"[..], call.as_bytes()]));
        batch.push(&item);
    }
    let id = ledger.write_batch(&mut request, None, &mut batch, Instant::now());
    (request, id)
}

fn explore(fence: bool) -> Tally {
    let ((server, mut wire), mut tally) = (start(), Tally::default());
    for seed in 0..200 {
        wire.run(&[b"FLUSHALL"]);
        let mut schedule = Schedule {
            wire: &mut wire,
            tally: &mut tally,
            rng: fastrand::Rng::with_seed(seed),
            fence,
            waiting: (0..40).collect(),
            told: HashMap::new(),
            late: VecDeque::new(),
        };
        while !schedule.waiting.is_empty() {
            schedule.connection();
        }
        while !schedule.late.is_empty() {
            schedule.deliver_late();
        }
        assert_eq!(schedule.told.len(), 40);
        schedule.judge();
        for key in server.query::<Vec<String>>("KEYS ledger:*") {
            assert!(server.query::<i64>(&format!("TTL {key}")) > 0, "seed {seed}");
        }
    }
    tally
}

#[test]
fn no_schedule_repeats_a_write_or_gives_an_untrue_outcome() {
    let tally = explore(true);
    assert_eq!((tally.repeats, tally.untrue), (0, 0), "{tally:?}");
    let faults = [tally.recovered, tally.refused, tally.unknown, tally.late];
    assert!(faults.iter().all(|&count| count >= 20), "too few faults: {tally:?}");
}

#[test]
fn without_the_fence_the_same_schedules_do_both() {
    let tally = explore(false);
    assert!(tally.repeats > 0 && tally.untrue > 0, "{tally:?}");
}

#[test]
fn a_batch_out_of_step_leaves_the_count_as_it_was() {
    let (server, mut wire) = start();
    let mut ledger = wire.open("ledger");
    let [(first, a), (_, b), (third, c)] = [1, 2, 3].map(|call| batch(&mut ledger, &[call]));

    assert!(matches!(wire.answer(&first), Answer::Ran(_)));
    for stray in [&first, &third, &third] {
        assert!(matches!(wire.answer(stray), Answer::Stale));
    }
    let verdicts = wire.settle(&ledger, &[a, b, c]);
    assert!(matches!(verdicts[..], [Verdict::Ran(_), Verdict::NeverRan, Verdict::NeverRan]));
    assert_eq!(server.query::<Vec<u32>>("LRANGE ran 0 -1"), [1]);
}

#[test]
fn a_count_that_a_refused_batch_could_not_delete_lets_no_batch_in_and_proves_nothing() {
    let (server, mut wire) = start();
    let mut ledger = wire.open("ledger");
    let (request, id) = batch(&mut ledger, &[1]);
    assert!(matches!(wire.answer(&request), Answer::Ran(_)));
    server.run("DEL ledger");

    server.run("ACL SETUSER default -hdel");
    for _ in 0..3 {
        assert!(matches!(wire.answer(&request), Answer::Stale));
    }
    assert_eq!(server.query::<String>("HGET ledger live"), "0");
    server.run("ACL SETUSER default +hdel");

    assert!(matches!(wire.settle(&ledger, &[id])[..], [Verdict::Unknown]));
    assert_eq!(server.query::<Vec<String>>("KEYS *"), ["ran"]);
    assert_eq!(server.query::<Vec<u32>>("LRANGE ran 0 -1"), [1]);
}

#[test]
fn a_full_server_is_fenced_and_settles_the_same_way_twice() {
    let (server, mut wire) = start();
    let mut ledger = wire.open("ledger");
    let [(first, a), (second, b)] = [1, 2].map(|call| batch(&mut ledger, &[call]));
    assert!(matches!(wire.answer(&first), Answer::Ran(_)));

    server.run("CONFIG SET maxmemory 1");
    assert!(wire.run(&[b"SET", b"k", b"v"]).starts_with(b"-OOM"));
    for _ in 0..2 {
        assert!(matches!(wire.settle(&ledger, &[a, b])[..], [Verdict::Ran(_), Verdict::NeverRan]));
        assert!(matches!(wire.answer(&second), Answer::Stale));
    }
}
