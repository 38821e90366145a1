//! One caller's way to one key.
//!
//! Its driver does what [`Lookup::step`] says, and hands back what came of that, until there is a
//! [`Decision`].

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{Grant, KeyState, Lease, after};

/// What a caller can do and bear.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// When it stops waiting, for another's load or for a place under the cap.
    pub waits_until: Instant,
    /// Whether it then loads without a lease. Otherwise it gives up.
    pub loads_at_limit: bool,
    /// How long a lease of its is to last. With none it takes none, and is held for nobody's.
    pub lease: Option<Duration>,
    /// Whether it waits for another's refresh, though it has a value.
    pub waits_for_refresh: bool,
    /// Whether it runs inside a load, which has a place already.
    pub is_nested: bool,
    /// Whether it may hold what a loader needs, such as a database connection or the lease itself.
    /// It then waits for nothing.
    pub blocks_loads: bool,
}

/// What the driver is to do next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Read the key, with its lease if the [`KeyState`] knows of one.
    Read,
    /// Take a place under the cap if one is free. A refresh takes only one that is `spare`.
    TakePlace {
        /// See [`Places::enter_if_spare`](super::Places::enter_if_spare).
        spare: bool,
    },
    /// Claim the lease in Redis, for this long.
    Claim(Duration),
    /// Sleep until the key or its lease changes, or until then.
    Wait(Instant),
    /// Sleep until a place is free or the key changes, or until then.
    Queue(Instant),
    /// Nothing more.
    Done(Decision),
}

/// How a lookup ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision {
    /// With the value that was read.
    Serve,
    /// With this process's copy, since Redis is away.
    ServeCopy,
    /// The caller loads, under this token. [`Grant::of`] says what it may do with the value.
    Load(Bytes),
    /// With the error of a loader in another process.
    ShareFailure,
    /// Another's load did not end in time.
    TimedOut,
    /// No place under the cap came free in time.
    NoPlace,
}

/// What a read has found.
#[derive(Clone, Debug)]
pub enum Read {
    /// A value, which may be [due](super::Lifetime::is_due) for a refresh.
    Value {
        /// Whether it is.
        is_due: bool,
    },
    /// No value, or only the one that is being refreshed. It comes with the lease, if that was read.
    Missing(Option<SeenLease>),
    /// Redis is away, or this process owes it a delete of the key.
    Away {
        /// Whether a copy [may answer](super::Rules::answers_in_outage).
        has_copy: bool,
    },
}

/// A key's lease, as Redis has it.
#[derive(Clone, Debug, Default)]
pub struct SeenLease {
    /// Its token, if there is one. It may have run out.
    pub token: Option<Bytes>,
    /// Whether a loader has just said that it has nothing.
    pub came_to_nothing: bool,
}

/// What came of a claim.
#[derive(Clone, Debug)]
pub enum Claimed {
    /// The lease is ours under `token`, and its time counts from when it was `asked` for.
    #[expect(missing_docs)]
    Won { token: Bytes, asked: Instant },
    /// It is that of `token`, for the time that is `left`.
    #[expect(missing_docs)]
    Held { token: Bytes, left: Duration, came_to_nothing: bool },
    /// A value has come meanwhile.
    Needless,
    /// A loader has just failed, and its error is to be shared.
    Failed,
    /// Redis answers, and gives no lease.
    Refused,
    /// Redis is away.
    Away,
}

/// The state machine.
#[derive(Clone, Debug)]
pub struct Lookup {
    caller: Caller,
    /// What its tokens are made of.
    name: Bytes,
    step: Step,
    /// What it asks for once it has a place.
    wanted: Grant,
    /// Whether it has a value that it may serve, and so loads only if nothing is in the way.
    refreshes: bool,
    has_read: bool,
}

impl Lookup {
    /// One that has yet to read.
    pub fn new(caller: Caller) -> Self {
        let (name, wanted) = (Bytes::new(), Grant::Lease);
        Self { caller, name, step: Step::Read, wanted, refreshes: false, has_read: false }
    }

    /// Gives it a name that no other lease has had. It needs one before it takes a place.
    pub fn set_name(&mut self, name: Bytes) {
        self.name = name;
    }

    /// Its caller's terms, which may change while it runs.
    pub fn caller(&mut self) -> &mut Caller {
        &mut self.caller
    }

    /// What is to be done next.
    pub fn step(&self) -> &Step {
        &self.step
    }

    /// Whether the key has a value, which this lookup is to replace.
    pub fn refreshes(&self) -> bool {
        self.refreshes
    }

    /// Takes in the result of [`Step::Read`].
    pub fn handle_read(&mut self, read: Read, key: &mut KeyState, now: Instant) {
        let is_first = !std::mem::replace(&mut self.has_read, true);
        match read {
            Read::Value { is_due } => {
                key.handle_value();
                // Who has waited for a value takes it as it is.
                self.refreshes =
                    is_due && is_first && self.caller.lease.is_some() && key.begin_refresh(now);
                if self.refreshes {
                    self.ask_for(Grant::Lease);
                } else {
                    self.step = Step::Done(Decision::Serve);
                }
            }
            Read::Missing(seen) => {
                if seen.as_ref().is_some_and(|seen| seen.came_to_nothing) {
                    key.handle_nothing(now);
                }
                let holder = seen.and_then(|seen| seen.token);
                let is_held = key.lease(now).is_some_and(|it| holder.as_ref() == Some(&it.token));
                if is_held { self.wait(key, now) } else { self.ask_for(Grant::Lease) }
            }
            Read::Away { .. } if self.refreshes => self.step = Step::Done(Decision::Serve),
            Read::Away { has_copy: true } => self.step = Step::Done(Decision::ServeCopy),
            Read::Away { has_copy: false } => self.load_here(key, now),
        }
    }

    /// Takes in the result of [`Step::TakePlace`].
    pub fn handle_place(&mut self, has_place: bool, key: &mut KeyState, now: Instant) {
        let Caller { is_nested, blocks_loads, waits_until, .. } = self.caller;
        if self.refreshes && (!has_place || is_nested) {
            self.step = Step::Done(Decision::Serve);
        } else if has_place || is_nested || blocks_loads {
            self.go_ahead(key, now);
        } else if now < waits_until {
            self.step = Step::Queue(waits_until);
        } else {
            self.step = Step::Done(Decision::NoPlace);
        }
    }

    /// Takes in the result of [`Step::Claim`].
    pub fn handle_claim(&mut self, claimed: Claimed, key: &mut KeyState, now: Instant) {
        let (Step::Claim(time), refreshes) = (self.step.clone(), self.refreshes) else { return };
        match claimed {
            Claimed::Won { token, asked } => {
                let until = after(asked, time);
                let lease =
                    Lease { token: token.clone(), since: now, until, is_here: true, refreshes };
                key.handle_lease(lease, now);
                self.step = Step::Done(Decision::Load(token));
            }
            Claimed::Held { token, left, came_to_nothing } => {
                let until = after(now, left);
                key.handle_lease(
                    Lease { token, since: now, until, is_here: false, refreshes },
                    now,
                );
                if came_to_nothing && !refreshes {
                    key.handle_nothing(now);
                }
                self.wait(key, now);
            }
            Claimed::Needless => self.step = Step::Read,
            Claimed::Failed => self.step = Step::Done(Decision::ShareFailure),
            Claimed::Refused | Claimed::Away if refreshes => {
                self.step = Step::Done(Decision::Serve)
            }
            Claimed::Refused => self.ask_for(Grant::Nothing),
            Claimed::Away => self.load_here(key, now),
        }
    }

    /// Takes in the end of a [`Step::Wait`] or a [`Step::Queue`], for whatever reason.
    pub fn handle_wake(&mut self, now: Instant) {
        if now < self.caller.waits_until && !self.caller.blocks_loads {
            self.step = Step::Read;
        } else {
            self.handle_limit();
        }
    }

    /// Takes word that Redis, which it took to be away, can be asked.
    pub fn handle_return(&mut self) {
        if !matches!(self.step, Step::Done(_)) {
            self.step = Step::Read;
        }
    }

    /// Ends its waiting, whichever step it is at. What is left to do needs no word from Redis.
    pub fn handle_limit(&mut self) {
        match self.step {
            Step::Done(_) => {}
            _ if self.refreshes => self.step = Step::Done(Decision::Serve),
            _ if self.caller.loads_at_limit || self.caller.blocks_loads => {
                self.ask_for(Grant::Nothing)
            }
            Step::Queue(_) => self.step = Step::Done(Decision::NoPlace),
            _ => self.step = Step::Done(Decision::TimedOut),
        }
    }

    fn ask_for(&mut self, grant: Grant) {
        self.wanted = if self.caller.lease.is_some() { grant } else { Grant::Nothing };
        self.step = Step::TakePlace { spare: self.refreshes };
    }

    /// Nothing stands between it and the grant that it wants, but another's lease.
    fn go_ahead(&mut self, key: &mut KeyState, now: Instant) {
        let token = self.wanted.token(&self.name);
        match (self.wanted, self.caller.lease) {
            (Grant::Lease, Some(time)) => self.step = Step::Claim(time),
            (Grant::LocalLease, Some(_)) if Self::is_loaded_here(key, now) => self.wait(key, now),
            (Grant::LocalLease, Some(time)) => {
                let (until, token_here) = (after(now, time), token.clone());
                let lease =
                    Lease { token: token_here, since: now, until, is_here: true, refreshes: false };
                key.handle_lease(lease, now);
                self.step = Step::Done(Decision::Load(token));
            }
            _ => self.step = Step::Done(Decision::Load(token)),
        }
    }

    /// While Redis is away, only a load in this process can be waited for.
    fn load_here(&mut self, key: &KeyState, now: Instant) {
        if Self::is_loaded_here(key, now) {
            self.wait(key, now);
        } else {
            self.ask_for(Grant::LocalLease);
        }
    }

    fn is_loaded_here(key: &KeyState, now: Instant) -> bool {
        key.lease(now).is_some_and(|lease| lease.is_here)
    }

    /// Another has the lease.
    fn wait(&mut self, key: &KeyState, now: Instant) {
        let Caller { waits_until, waits_for_refresh, blocks_loads, lease, .. } = self.caller;
        if self.refreshes && !waits_for_refresh {
            self.step = Step::Done(Decision::Serve);
        } else if !self.refreshes && (key.is_unheld(now) || lease.is_none()) {
            self.ask_for(Grant::Nothing);
        } else if blocks_loads || now >= waits_until {
            self.step = Step::Wait(now);
            self.handle_limit();
        } else {
            let lease_ends = key.lease(now).map_or(now, |lease| lease.until);
            self.step = Step::Wait(lease_ends.min(waits_until));
        }
    }
}
