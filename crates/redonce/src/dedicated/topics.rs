//! A set of subscriptions that outlives its connections.
//!
//! It has no task: it makes progress while it is polled, and keeps all of it in its fields, so
//! each of its futures is safe to cancel and a slow reader holds the server back.

use std::{
    collections::{BTreeMap, VecDeque},
    future::poll_fn,
    io,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use bytes::Bytes;
use redonce_core::resp;

use super::Borrowed;
use crate::{
    Backoff, Cause, Client,
    call::Call,
    clock,
    error::{Failure, Fault, is_transient},
    route::is_redirect,
};

/// The most messages kept while a subscription is awaited. More are dropped, as a gap.
const MAX_INBOX: usize = 16_384;
/// How often a quiet subscriber looks whether its server was replaced.
const TICK: Duration = Duration::from_millis(500);

/// What a subscription is to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TopicKind {
    /// `SUBSCRIBE`
    Channel,
    /// `PSUBSCRIBE`
    Pattern,
    /// `SSUBSCRIBE`
    Shard,
}

impl TopicKind {
    /// What the names of its commands and messages start with.
    pub fn prefix(self) -> &'static str {
        ["", "p", "s"][self as usize]
    }
}

pub(crate) type Topic = (TopicKind, Bytes);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Unplaced,
    Asked(u64),
    Active(u64),
}

/// What a subscriber hands on.
#[derive(Debug)]
pub enum Delivery {
    /// A whole `message`, `pmessage` or `smessage` frame.
    Message(Bytes),
    /// Messages may have been missed. All subscriptions are active again.
    Gap,
}

/// One connection. A cluster's shard channels need one for each node.
struct Lane {
    id: u64,
    borrowed: Borrowed,
    /// The requests that wait for their reply: the topic of a subscription, or `None`.
    asked: VecDeque<Option<Topic>>,
    heard: Instant,
}

impl Lane {
    fn ask(&mut self, args: &[&[u8]], topic: Option<Topic>) {
        if self.asked.is_empty() {
            self.heard = clock::now();
        }
        self.asked.push_back(topic);
        self.borrowed.raw().into_iter().for_each(|conn| resp::write_command(&mut conn.out, args));
    }
}

pub(crate) struct Topics {
    client: Client,
    wanted: BTreeMap<Topic, Standing>,
    /// How many of them are not active.
    pending: usize,
    lanes: Vec<Lane>,
    lanes_made: u64,
    inbox: VecDeque<Delivery>,
    gap: bool,
    /// The server's error for a subscription that it refused.
    refused: Option<Bytes>,
    pace: Backoff,
    not_before: Instant,
}

impl Topics {
    pub(crate) fn new(client: Client) -> Self {
        Self {
            client,
            wanted: BTreeMap::new(),
            pending: 0,
            lanes: Vec::new(),
            lanes_made: 0,
            inbox: VecDeque::new(),
            gap: false,
            refused: None,
            pace: Backoff::default(),
            not_before: clock::now(),
        }
    }

    pub(crate) fn topics(&self) -> impl Iterator<Item = &Topic> {
        self.wanted.keys()
    }

    /// Returns once the subscription is active, or with the server's refusal.
    pub(crate) async fn subscribe(
        &mut self,
        topic: Topic,
    ) -> Result<Result<(), Bytes>, Box<Failure>> {
        if self.wanted.contains_key(&topic) && self.pending == 0 {
            return Ok(Ok(()));
        }
        self.set(
            topic.clone(),
            Some(self.wanted.get(&topic).copied().unwrap_or(Standing::Unplaced)),
        );
        let end = clock::after(clock::now(), self.client.options.deadline);
        let failure = loop {
            match self.wanted.get(&topic) {
                Some(Standing::Active(_)) => return Ok(Ok(())),
                None => return Ok(Err(self.refused.take().unwrap_or_default())),
                Some(_) => {}
            }
            match clock::until(end, self.step()).await {
                Some(Ok(())) => {}
                Some(Err(failure)) => break failure,
                None => break self.fail(Cause::Deadline),
            }
        };
        self.unsubscribe(&topic);
        Err(failure)
    }

    /// Takes effect here at once, and at the server when next polled.
    pub(crate) fn unsubscribe(&mut self, topic: &Topic) {
        let Some(Standing::Asked(id) | Standing::Active(id)) = self.set(topic.clone(), None) else {
            return;
        };
        let in_use = self
            .wanted
            .values()
            .any(|&standing| standing == Standing::Asked(id) || standing == Standing::Active(id));
        self.lanes.retain(|lane| lane.id != id || in_use);
        if let Some(lane) = self.lanes.iter_mut().find(|lane| lane.id == id) {
            lane.ask(&[format!("{}unsubscribe", topic.0.prefix()).as_bytes(), &topic.1], None);
        }
    }

    /// The next delivery, or the server's error for a subscription that it has refused to renew.
    pub(crate) async fn next(&mut self) -> Result<Result<Delivery, Bytes>, Box<Failure>> {
        loop {
            if let Some(delivery) = self.inbox.pop_front() {
                return Ok(Ok(delivery));
            } else if let Some(error) = self.refused.take() {
                return Ok(Err(error));
            }
            self.step().await.or_else(|failure| {
                if failure.last.cause.is_final() { Err(failure) } else { Ok(()) }
            })?;
        }
    }

    fn set(&mut self, topic: Topic, standing: Option<Standing>) -> Option<Standing> {
        let is_pending = |standing| {
            usize::from(matches!(standing, Some(Standing::Unplaced | Standing::Asked(_))))
        };
        let before = match standing {
            Some(standing) => self.wanted.insert(topic, standing),
            None => self.wanted.remove(&topic),
        };
        self.pending = self.pending + is_pending(standing) - is_pending(before);
        before
    }

    /// Places what has no connection, then waits for one frame or one tick.
    async fn step(&mut self) -> Result<(), Box<Failure>> {
        if self.client.pool.is_closed() {
            self.lanes.clear();
            return Err(self.fail(Cause::Closed));
        }
        if self.pending > 0 && clock::now() >= self.not_before {
            self.place().await.inspect_err(|_| self.slow_down())?;
        }
        if self.gap && self.pending == 0 && self.inbox.len() < MAX_INBOX {
            self.gap = false;
            self.inbox.push_back(Delivery::Gap);
            return Ok(());
        }
        let now = clock::now();
        let tick = now
            + TICK.min(self.client.options.timeout).min(self.client.pool.env.settings.idle_check);
        let wake = if self.not_before > now { tick.min(self.not_before) } else { tick };
        let frame = poll_fn(|cx| {
            for (at, lane) in self.lanes.iter_mut().enumerate() {
                let conn = lane.borrowed.raw().ok_or(io::Error::from(io::ErrorKind::NotConnected));
                if let Poll::Ready(frame) =
                    conn.map_or_else(|error| Poll::Ready(Err(error)), |conn| conn.poll_exchange(cx))
                {
                    return Poll::Ready((at, frame));
                }
            }
            Poll::Pending
        });
        match clock::until(wake, frame).await {
            Some((at, Ok(frame))) => {
                self.accept(at, frame);
                // So that one busy node does not starve the others.
                self.lanes.rotate_left(at + 1);
            }
            Some((at, Err(_))) => self.lose(at),
            None => self.check_lanes(),
        }
        Ok(())
    }

    async fn place(&mut self) -> Result<(), Box<Failure>> {
        let unplaced = self.wanted.iter().filter(|(_, standing)| **standing == Standing::Unplaced);
        for topic in unplaced.map(|(topic, _)| topic.clone()).collect::<Vec<_>>() {
            let Client { pool, options, .. } = &self.client;
            let key = Some(&topic.1[..]).filter(|_| topic.0 == TopicKind::Shard);
            let slot = key.and_then(|key| pool.router.slot_of_key(key));
            let owner = pool.router.primary_now(slot);
            let serves = |lane: &Lane| {
                slot.is_none()
                    || owner
                        .as_ref()
                        .is_some_and(|node| Arc::ptr_eq(&node.site, lane.borrowed.site()))
            };
            let at = match self.lanes.iter().position(serves) {
                Some(at) => at,
                None => {
                    let borrowed = Call::new(pool, options).borrow(key).await?;
                    self.lanes_made += 1;
                    self.lanes.push(Lane {
                        id: self.lanes_made,
                        borrowed,
                        asked: VecDeque::new(),
                        heard: clock::now(),
                    });
                    self.lanes.len() - 1
                }
            };
            let lane = &mut self.lanes[at];
            lane.ask(
                &[format!("{}subscribe", topic.0.prefix()).as_bytes(), &topic.1],
                Some(topic.clone()),
            );
            let standing = Standing::Asked(lane.id);
            self.set(topic, Some(standing));
        }
        Ok(())
    }

    fn accept(&mut self, at: usize, frame: Bytes) {
        let lane = &mut self.lanes[at];
        lane.heard = clock::now();
        let (id, site) = (lane.id, lane.borrowed.site().clone());
        let mut parts = resp::elements(&frame).into_iter().flatten();
        let [kind, name] = [(); 2].map(|()| {
            parts
                .next()
                .and_then(|part| Some(part.slice_ref(resp::blob(&part)?)))
                .unwrap_or_default()
        });
        let message = [TopicKind::Channel, TopicKind::Pattern, TopicKind::Shard]
            .into_iter()
            .find(|topic| kind.strip_prefix(topic.prefix().as_bytes()) == Some(b"message"));

        if let Some(kind) = message {
            match self.wanted.contains_key(&(kind, name)) {
                true if self.inbox.len() < MAX_INBOX => {
                    self.inbox.push_back(Delivery::Message(frame))
                }
                wanted => self.gap |= wanted,
            }
            return;
        }
        // The server ends a shard subscription by itself when the slot moves away.
        let shard = (TopicKind::Shard, name);
        if kind == b"sunsubscribe"[..] && self.wanted.get(&shard) == Some(&Standing::Active(id)) {
            site.place.suspect();
            self.set(shard, Some(Standing::Unplaced));
            self.gap = true;
            return;
        }
        let Some(Some(topic)) = lane.asked.pop_front() else { return };
        if self.wanted.get(&topic) != Some(&Standing::Asked(id)) {
            return;
        }
        let standing = match resp::error_text(&frame) {
            None => {
                self.pace = Backoff::default();
                Some(Standing::Active(id))
            }
            Some(error) if is_redirect(error) || is_transient(error) => {
                self.client.pool.router.redirect(error, &site);
                self.slow_down();
                Some(Standing::Unplaced)
            }
            Some(_) => {
                self.refused = Some(frame);
                None
            }
        };
        self.set(topic, standing);
    }

    /// Drops the connections that are silent or outdated, and pings the quiet ones.
    fn check_lanes(&mut self) {
        let (now, env) = (clock::now(), self.client.pool.env.clone());
        for at in (0..self.lanes.len()).rev() {
            let lane = &mut self.lanes[at];
            let quiet = now - lane.heard;
            if !lane.borrowed.is_current()
                || (!lane.asked.is_empty() && quiet >= self.client.options.timeout)
            {
                self.lose(at);
            } else if lane.asked.is_empty()
                && env.settings.test_while_idle
                && quiet >= env.settings.idle_check
            {
                lane.ask(&[b"PING"], None);
            }
        }
    }

    fn lose(&mut self, at: usize) {
        let lane = self.lanes.remove(at);
        lane.borrowed.site().place.suspect();
        for standing in self.wanted.values_mut() {
            if *standing == Standing::Active(lane.id) {
                (self.gap, self.pending) = (true, self.pending + 1);
            } else if *standing != Standing::Asked(lane.id) {
                continue;
            }
            *standing = Standing::Unplaced;
        }
        self.slow_down();
    }

    fn slow_down(&mut self) {
        self.not_before = clock::now() + self.pace.next().unwrap_or_default();
    }

    fn fail(&self, fault: impl Into<Fault>) -> Box<Failure> {
        Box::new(Failure::new(fault, 1, self.client.pool.router.home().name()))
    }
}
