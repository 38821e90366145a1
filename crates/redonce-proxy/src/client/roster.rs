//! The proxy's clients, as each sees the others: in `CLIENT LIST`, as the target of `CLIENT KILL`
//! or of redirected invalidations, and as rivals for `max_buffered_bytes`.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::Write,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::Context,
    time::Instant,
};

use bytes::Bytes;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use super::state::Profile;
use crate::{
    meters,
    protocol::{
        Denial,
        frame::{self, rejection},
    },
};

/// Far above the server's own ids, so that neither is ever taken for the other.
const FIRST_ID: u64 = 1 << 40;
/// More invalidations than this for one client become one that ends all of its copies.
const MAX_MAIL: usize = 4096;

/// One client, as the other clients' tasks may touch it.
pub(crate) struct Peer {
    pub(crate) id: u64,
    /// Its address, and the listener's.
    addresses: [String; 2],
    since: Instant,
    pub(crate) activity: Mutex<Activity>,
    pub(crate) killed: AtomicBool,
    /// Set when it has to go because it holds the most.
    pub(crate) evicted: AtomicBool,
    has_mail: AtomicBool,
    /// Lists of keys that were invalidated for it. `None` is every key.
    mail: Mutex<VecDeque<Option<Bytes>>>,
    waker: AtomicWaker,
}

pub(crate) struct Activity {
    pub(crate) profile: Profile,
    pub(crate) last_command: &'static str,
    pub(crate) last_active: Instant,
    pub(crate) blocked: bool,
}

impl Peer {
    /// Has the task woken when anything here is changed for it, or the proxy drains.
    pub(crate) fn listen(&self, cx: &Context<'_>) {
        self.waker.register(cx.waker());
    }

    /// Where it connects from. Clients of a Unix socket differ only in their ids.
    pub(crate) fn origin(&self) -> String {
        match &self.addresses {
            [from, to] if from == to => format!("id={}", self.id),
            [from, _] => from.clone(),
        }
    }

    pub(crate) fn post(&self, keys: Option<Bytes>) {
        let mut mail = self.mail.lock();
        if mail.len() < MAX_MAIL {
            mail.push_back(keys);
        } else {
            *mail = [None].into();
        }
        self.raise(&self.has_mail);
    }

    pub(crate) fn take_mail(&self) -> Option<Option<Bytes>> {
        if !self.has_mail.load(SeqCst) {
            return None;
        }
        let mut mail = self.mail.lock();
        self.has_mail.store(mail.len() > 1, SeqCst);
        mail.pop_front()
    }

    fn raise(&self, flag: &AtomicBool) {
        flag.store(true, SeqCst);
        self.waker.wake();
    }

    fn is_subscriber(&self) -> bool {
        self.activity.lock().profile.subscriptions != [0; 3]
    }

    /// Its line in `CLIENT LIST`. What the proxy has no such thing for is there for parsers.
    fn describe(&self, held: usize, out: &mut String) {
        let Activity { profile, last_command, last_active, blocked } = &*self.activity.lock();
        let Profile { db, subscriptions: [sub, psub, ssub], queued, monitors, tracks_for, .. } =
            profile;
        let flags = [
            (*monitors, 'O'),
            (sub + psub + ssub > 0, 'P'),
            (queued.is_some(), 'x'),
            (*blocked, 'b'),
            (tracks_for.is_some(), 't'),
        ];
        let flags: String = flags.iter().filter(|(set, _)| *set).map(|(_, flag)| flag).collect();
        let [name, user, library, version] =
            [&profile.name, &profile.user, &profile.library, &profile.library_version]
                .map(|text| String::from_utf8_lossy(text));
        let _ = writeln!(
            out,
            "id={} addr={} laddr={} fd=-1 name={name} age={} idle={} flags={} db={db} sub={sub} \
             psub={psub} ssub={ssub} multi={} qbuf=0 qbuf-free=0 argv-mem=0 multi-mem=0 obl=0 oll=0 \
             omem=0 tot-mem={held} events=r cmd={last_command} user={user} redir={} resp={} \
             lib-name={library} lib-ver={version}",
            self.id,
            self.addresses[0],
            self.addresses[1],
            self.since.elapsed().as_secs(),
            last_active.elapsed().as_secs(),
            if flags.is_empty() { "N" } else { &flags },
            queued.map_or(-1, |queued| queued as i64),
            tracks_for.map_or(-1, |id| id as i64),
            if profile.resp3 { 3 } else { 2 },
        );
    }
}

#[derive(Default)]
struct Entries {
    /// With the bytes that each holds beyond its allowance.
    peers: BTreeMap<u64, (Arc<Peer>, usize)>,
    held: usize,
}

pub(crate) struct Roster {
    entries: Mutex<Entries>,
    next_id: AtomicU64,
    max_buffered_bytes: AtomicUsize,
    /// Set when clients are to be closed as soon as they have nothing unanswered.
    pub(crate) draining: AtomicBool,
    /// Set when no more of their requests are to be started.
    pub(crate) stopping: AtomicBool,
}

/// A client's place in the roster, until it is dropped.
pub(crate) struct Membership {
    pub(crate) roster: Arc<Roster>,
    pub(crate) peer: Arc<Peer>,
    held: usize,
}

impl Roster {
    pub(crate) fn new(max_buffered_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            entries: Mutex::default(),
            next_id: FIRST_ID.into(),
            max_buffered_bytes: max_buffered_bytes.into(),
            draining: false.into(),
            stopping: false.into(),
        })
    }

    pub(crate) fn max_buffered_bytes(&self) -> usize {
        self.max_buffered_bytes.load(Relaxed)
    }

    pub(crate) fn set_max_buffered_bytes(&self, bytes: usize) {
        self.max_buffered_bytes.store(bytes, Relaxed);
    }

    pub(crate) fn join(self: &Arc<Self>, addresses: [String; 2]) -> Membership {
        let now = Instant::now();
        let peer = Arc::new(Peer {
            id: self.next_id.fetch_add(1, Relaxed),
            addresses,
            since: now,
            activity: Mutex::new(Activity {
                profile: Profile { user: Bytes::from_static(b"default"), ..Profile::default() },
                last_command: "NULL",
                last_active: now,
                blocked: false,
            }),
            killed: false.into(),
            evicted: false.into(),
            has_mail: false.into(),
            mail: Mutex::default(),
            waker: AtomicWaker::new(),
        });
        self.entries.lock().peers.insert(peer.id, (peer.clone(), 0));
        Membership { roster: self.clone(), peer, held: 0 }
    }

    pub(crate) fn find(&self, id: u64) -> Option<Arc<Peer>> {
        Some(self.entries.lock().peers.get(&id)?.0.clone())
    }

    /// Sets `draining` or `stopping`, and has every client look at it.
    pub(crate) fn announce(&self, phase: &AtomicBool) {
        phase.store(true, SeqCst);
        self.wake_all();
    }

    pub(crate) fn wake_all(&self) {
        for (peer, _) in self.entries.lock().peers.values() {
            peer.waker.wake();
        }
    }

    /// Whether every client that is left only waits in a blocking command.
    pub(crate) fn is_only_waiting(&self) -> bool {
        self.entries.lock().peers.values().all(|(peer, _)| peer.activity.lock().blocked)
    }

    /// The clients that have not been told to go, with what each holds.
    fn present(&self) -> Vec<(Arc<Peer>, usize)> {
        let entries = self.entries.lock();
        entries.peers.values().filter(|(peer, _)| !peer.killed.load(SeqCst)).cloned().collect()
    }

    /// Answers `CLIENT INFO`, `LIST`, `KILL` or `UNBLOCK` for `me`, who has the right to ask.
    pub(crate) fn answer(&self, me: &Peer, args: &[&[u8]], resp3: bool) -> Result<Bytes, Denial> {
        let listing = |wanted: &dyn Fn(&Peer) -> bool| {
            let mut lines = String::new();
            for (peer, held) in self.present().iter().filter(|(peer, _)| wanted(peer)) {
                peer.describe(*held, &mut lines);
            }
            frame::text(&lines, resp3)
        };
        match (&args[1].to_ascii_lowercase()[..], &args[2..]) {
            (b"info", _) => Ok(listing(&|peer| peer.id == me.id)),
            (b"list", [option, ids @ ..])
                if option.eq_ignore_ascii_case(b"id") && !ids.is_empty() =>
            {
                let ids: Option<Vec<_>> = ids.iter().map(|id| frame::number(id)).collect();
                ids.map(|ids| listing(&|peer| ids.contains(&(peer.id as i64))))
                    .ok_or_else(|| rejection("ERR Invalid client ID"))
            }
            (b"list", filters) => Filter::parse(filters, false)
                .map(|filter| listing(&|peer| filter.matches(peer, me))),
            (b"kill", [address]) => {
                match self.kill(&Filter::parse(&[b"addr", address], false)?, me) {
                    0 => Err(rejection("ERR No such client")),
                    _ => Ok(frame::OK),
                }
            }
            (b"kill", filters @ [_, ..]) => {
                Ok(frame::integer(self.kill(&Filter::parse(filters, true)?, me)))
            }
            (b"unblock", [id, ..]) => match self.find(frame::require_number(id)? as u64) {
                Some(peer) if peer.activity.lock().blocked => Err(Denial::Failed(frame::refusal(
                    "'client unblock' is not available through the proxy: use CLIENT KILL",
                ))),
                _ => Ok(frame::integer(0)),
            },
            (name, _) => Ok(frame::wrong_arity(&format!("client|{}", frame::quoted(name)))),
        }
    }

    fn kill(&self, filter: &Filter, me: &Peer) -> usize {
        let mut doomed = self.present();
        doomed.retain(|(peer, _)| filter.matches(peer, me));
        for (peer, _) in &doomed {
            peer.raise(&peer.killed);
        }
        doomed.len()
    }
}

impl Membership {
    /// Says how much this client holds. Over the limit, those that hold the most are evicted.
    pub(crate) fn hold(&mut self, bytes: usize) {
        if std::mem::replace(&mut self.held, bytes) == bytes {
            return;
        }
        let limit = self.roster.max_buffered_bytes();
        let Entries { peers, held } = &mut *self.roster.entries.lock();
        // One that is evicted already is about to let go of everything.
        let Some((_, own)) =
            peers.get_mut(&self.peer.id).filter(|_| !self.peer.evicted.load(SeqCst))
        else {
            return;
        };
        *held = *held - std::mem::replace(own, bytes) + bytes;
        while *held > limit
            && let Some((worst, bytes)) = peers.values_mut().max_by_key(|(_, bytes)| *bytes)
        {
            meters::count_refusal("max_buffered_bytes");
            tracing::warn!(
                client = worst.addresses[0],
                bytes,
                limit,
                "dropping the client that holds the most of `proxy.max_buffered_bytes`"
            );
            *held -= std::mem::take(bytes);
            worst.raise(&worst.evicted);
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let entries = &mut *self.roster.entries.lock();
        entries.held -= entries.peers.remove(&self.peer.id).map_or(0, |(_, held)| held);
    }
}

/// Which clients a `CLIENT LIST` or `CLIENT KILL` is about.
struct Filter {
    conditions: Vec<Condition>,
    skips_me: bool,
}

enum Condition {
    Id(u64),
    /// By its place in [`Peer::addresses`].
    Address(usize, Vec<u8>),
    User(Vec<u8>),
    Subscriber(bool),
    OlderThan(u64),
    /// A primary or a replica, which no client of the proxy is.
    Server,
}

impl Filter {
    fn parse(words: &[&[u8]], mut skips_me: bool) -> Result<Self, Denial> {
        let mut conditions = Vec::new();
        for pair in words.chunks(2) {
            let &[name, value] = pair else { return Err(rejection("ERR syntax error")) };
            let positive = |error| {
                let number = frame::number(value).filter(|&number| number > 0);
                number.map(|number| number as u64).ok_or_else(|| rejection(error))
            };
            conditions.push(
                match (&name.to_ascii_lowercase()[..], &value.to_ascii_lowercase()[..]) {
                    (b"id", _) => {
                        Condition::Id(positive("ERR client-id should be greater than 0")?)
                    }
                    (b"maxage", _) => {
                        Condition::OlderThan(positive("ERR maxage should be greater than 0")?)
                    }
                    (b"addr", _) => Condition::Address(0, value.into()),
                    (b"laddr", _) => Condition::Address(1, value.into()),
                    (b"user", _) => Condition::User(value.into()),
                    (b"type", b"normal") => Condition::Subscriber(false),
                    (b"type", b"pubsub") => Condition::Subscriber(true),
                    (b"type", b"master" | b"replica" | b"slave") => Condition::Server,
                    (b"type", _) => {
                        let kind = frame::quoted(value);
                        return Err(rejection(format_args!("ERR Unknown client type '{kind}'")));
                    }
                    (b"skipme", answer @ (b"yes" | b"no")) => {
                        skips_me = answer == b"yes";
                        continue;
                    }
                    _ => return Err(rejection("ERR syntax error")),
                },
            );
        }
        Ok(Self { conditions, skips_me })
    }

    fn matches(&self, peer: &Peer, me: &Peer) -> bool {
        let holds = |condition: &Condition| match condition {
            Condition::Id(id) => peer.id == *id,
            Condition::Address(at, address) => peer.addresses[*at].as_bytes() == address,
            Condition::User(user) => peer.activity.lock().profile.user == user,
            Condition::Subscriber(wanted) => peer.is_subscriber() == *wanted,
            Condition::OlderThan(seconds) => peer.since.elapsed().as_secs() >= *seconds,
            Condition::Server => false,
        };
        !(self.skips_me && peer.id == me.id) && self.conditions.iter().all(holds)
    }
}
