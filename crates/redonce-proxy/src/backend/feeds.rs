//! The connections on which Redis speaks to one client unasked. Few clients have any.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use bytes::Bytes;
use redonce_core::command::Command;
use redonce_engine::{
    Handle,
    dedicated::{Delivery, Topic, TopicKind, Topics},
};

use super::{
    calls,
    push_connection::{PushConnection, PushEvent, PushSetup},
    tracking::{Invalidation, Tracking, TrackingOptions},
};
use crate::{
    client::{ClientState, Peer, Roster},
    protocol::{
        Denial, Notice, StepResult,
        frame::{self, OK},
    },
};

pub(crate) struct Feeds {
    roster: Arc<Roster>,
    peer: Arc<Peer>,
    subscriptions: Option<Box<Topics>>,
    monitor: Option<Box<PushConnection>>,
    pub(super) tracking: Option<Box<Tracking>>,
    /// When it first may have missed something. No message from after that is passed on, so that
    /// what a client has heard when it is closed has no hole in it.
    pub(crate) interrupted: Option<Instant>,
}

impl Feeds {
    pub(super) fn new(roster: Arc<Roster>, peer: Arc<Peer>) -> Self {
        Self { roster, peer, subscriptions: None, monitor: None, tracking: None, interrupted: None }
    }

    pub(super) fn clear(&mut self) {
        (self.subscriptions, self.monitor, self.tracking) = (None, None, None);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.subscriptions.is_none() && self.monitor.is_none() && self.tracking.is_none()
    }

    pub(super) fn monitors(&self) -> bool {
        self.monitor.is_some()
    }

    /// Follows the client to another login. Nothing changes if that fails.
    pub(super) async fn continue_through(&mut self, redis: &Handle) -> Result<(), Denial> {
        if let Some(tracking) = &mut self.tracking {
            tracking.continue_through(redis).await?;
        }
        if let Some(subscriptions) = &mut self.subscriptions {
            subscriptions.continue_as(redis.clone());
        }
        Ok(())
    }

    /// Call it when `commands` have been answered without the tracking connection.
    pub(crate) async fn after_untracked(&mut self, commands: &[Command<'_>]) {
        if let Some(tracking) = &mut self.tracking {
            tracking.catch_up().await;
            tracking.disown(commands);
        }
    }

    pub(super) async fn subscribe(
        &mut self,
        redis: &Handle,
        topics: Vec<Topic>,
        state: &mut ClientState,
    ) -> StepResult {
        let mut subscriptions = match self.subscriptions.take() {
            Some(subscriptions) => subscriptions,
            None => Topics::new(redis.clone()).into(),
        };
        let result = subscriptions.subscribe(&topics).await;
        // Messages on the earlier topics go before the confirmations, and those on the new after.
        let is_earlier = |delivery: &Delivery| match delivery {
            Delivery::Message(topic, _) => state.subscriptions.has(topic),
            _ => true,
        };
        let earlier = std::iter::from_fn(|| subscriptions.next_if(is_earlier));
        let mut report = StepResult {
            notices: earlier.filter_map(|it| notice(it, state, &mut self.interrupted)).collect(),
            ..StepResult::default()
        };
        let resp3 = state.login().resp3;
        match result {
            Ok(Ok(())) => report.notices.extend(
                topics.into_iter().map(|topic| Notice::Push(state.subscriptions.add(topic, resp3))),
            ),
            Ok(Err(error)) => report.answer = Some(Ok(error)),
            Err(failure) => report.answer = Some(Err(failure.into())),
        }
        self.subscriptions = state.is_subscribed().then_some(subscriptions);
        report
    }

    pub(super) async fn unsubscribe(
        &mut self,
        kind: TopicKind,
        topics: &[Topic],
        state: &mut ClientState,
    ) -> StepResult {
        let mut notices = self.leave(topics, state).await;
        let resp3 = state.login().resp3;
        let names =
            topics.iter().map(|(_, name)| Some(name)).chain(topics.is_empty().then_some(None));
        notices
            .extend(names.map(|name| Notice::Push(state.subscriptions.remove(kind, name, resp3))));
        if !state.is_subscribed() {
            self.subscriptions = None;
        }
        StepResult { notices, ..StepResult::default() }
    }

    /// `reply`, behind the messages that were published before it.
    pub(super) async fn after_messages(&mut self, reply: Bytes, state: &ClientState) -> StepResult {
        StepResult { notices: self.leave(&[], state).await, ..Ok(reply).into() }
    }

    /// The same for a `reply` that ends every subscription, so that no later `PUBLISH` counts one.
    pub(super) async fn after_leaving(&mut self, reply: Bytes, state: &ClientState) -> StepResult {
        let notices = self.leave(&state.subscriptions.all(), state).await;
        StepResult { notices, ..Ok(reply).into() }
    }

    /// Leaves `topics`, and gives the messages that a server would have sent before its reply.
    async fn leave(&mut self, topics: &[Topic], state: &ClientState) -> Vec<Notice> {
        let Some(subscriptions) = &mut self.subscriptions else { return Vec::new() };
        for topic in topics {
            subscriptions.unsubscribe(topic);
        }
        subscriptions.catch_up().await;
        let arrived = std::iter::from_fn(|| subscriptions.next_if(|_| true));
        arrived.filter_map(|it| notice(it, state, &mut self.interrupted)).collect()
    }

    pub(super) async fn monitor(&mut self, redis: &Handle) -> Result<StepResult, Denial> {
        // The server ignores a second MONITOR, and does not answer it either.
        if self.monitor.is_some() {
            return Ok(StepResult::default());
        }
        let commands = vec![vec![b"MONITOR".to_vec()]];
        let setup = PushSetup::new(redis, commands, false);
        self.monitor = Some(PushConnection::open(setup).await?.into());
        Ok(Ok(OK).into())
    }

    /// `CLIENT TRACKING` and its kin.
    pub(super) async fn track(
        &mut self,
        redis: &Handle,
        command: &Command<'_>,
    ) -> Result<Bytes, Denial> {
        let args = command.args();
        match (command.spec().name, &mut self.tracking) {
            ("client|tracking", tracking) if args[2].eq_ignore_ascii_case(b"off") => {
                *tracking = None
            }
            ("client|tracking", tracking) => {
                let options = TrackingOptions::parse(args)?;
                if options.redirect.is_some_and(|id| self.roster.find(id).is_none()) {
                    return Ok(frame::error(
                        "ERR The client ID you want redirect to does not exist",
                    ));
                }
                match tracking {
                    Some(tracking) => tracking.adjust(options).await?,
                    None => *tracking = Some(Tracking::start(redis, options).await?.into()),
                }
            }
            (_, Some(tracking)) => return Ok(tracking.ask(command).await?),
            ("client|caching", None) => {
                return Ok(frame::error(
                    "ERR CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or OPTOUT mode enabled",
                ));
            }
            // A shared connection does not track either.
            (_, None) => return Ok(calls::command(redis, command).await?),
        }
        Ok(OK)
    }

    /// The next thing that reaches the client unasked.
    pub(crate) fn poll_notice(
        &mut self,
        cx: &mut Context<'_>,
        state: &ClientState,
    ) -> Poll<Notice> {
        let Self { roster, peer, subscriptions, monitor, tracking, interrupted } = self;
        // Invalidations go first: a flood of messages must not keep a stale copy alive.
        while let Some(tracking) = tracking
            && let Poll::Ready(invalidation) = tracking.poll_next(cx)
        {
            let (keys, notice) = match invalidation {
                Invalidation::Keys(keys) => (Some(keys), None),
                Invalidation::All => (None, None),
                Invalidation::Interrupted => (None, Some(Notice::TrackingLost)),
                Invalidation::Denied(denial) => (None, Some(Notice::Ended(frame::denial(denial)))),
            };
            match tracking.redirect.map(|id| (id, roster.find(id))) {
                None if keys.is_some() => {
                    if let Some(push) = invalidation_for(state, keys) {
                        return Poll::Ready(Notice::Push(push));
                    }
                }
                None => peer.post(None),
                Some((_, Some(target))) => target.post(keys),
                Some((id, None)) if state.login().resp3 && notice.is_none() => {
                    let words = [frame::bulk(b"tracking-redir-broken"), frame::integer(id)];
                    return Poll::Ready(Notice::Push(frame::push(&words, true)));
                }
                Some(_) => {}
            }
            if let Some(notice) = notice {
                return Poll::Ready(notice);
            }
        }
        while let Some(keys) = peer.take_mail() {
            if let Some(push) = invalidation_for(state, keys) {
                return Poll::Ready(Notice::Push(push));
            }
        }
        while let Some(subscriptions) = subscriptions
            && let Poll::Ready(delivery) = subscriptions.poll_next(cx)
        {
            match delivery.map(|delivery| notice(delivery, state, interrupted)) {
                Ok(None) => {}
                Ok(Some(notice)) => return Poll::Ready(notice),
                Err(failure) => return Poll::Ready(Notice::Ended(Err(failure.into()))),
            }
        }
        while let Some(monitor) = monitor
            && let Poll::Ready(heard) = monitor.poll_next(cx)
        {
            let notice = match heard {
                PushEvent::Push(line) if interrupted.is_none() => Some(Notice::Push(line)),
                PushEvent::Push(_) | PushEvent::Renewed => None,
                PushEvent::Lost => interrupt(interrupted),
                PushEvent::Denied(denial) => Some(Notice::Ended(frame::denial(denial))),
            };
            if let Some(notice) = notice {
                return Poll::Ready(notice);
            }
        }
        Poll::Pending
    }
}

/// The notice of a client's first gap.
fn interrupt(interrupted: &mut Option<Instant>) -> Option<Notice> {
    if interrupted.is_some() {
        return None;
    }
    *interrupted = Some(Instant::now());
    Some(Notice::Interrupted)
}

fn notice(
    delivery: Delivery,
    state: &ClientState,
    interrupted: &mut Option<Instant>,
) -> Option<Notice> {
    match delivery {
        Delivery::Message(topic, _)
            if !state.subscriptions.has(&topic) || interrupted.is_some() =>
        {
            None
        }
        Delivery::Message(_, message) => {
            // The client may have changed its protocol since it subscribed.
            let kind: &[u8] = if state.login().resp3 { b">" } else { b"*" };
            let push = if message.starts_with(kind) {
                message
            } else {
                [kind, &message[1..]].concat().into()
            };
            Some(Notice::Push(push))
        }
        Delivery::Interrupted | Delivery::Gap => interrupt(interrupted),
        Delivery::Refused(error) => Some(Notice::Ended(Ok(error))),
    }
}

/// How a client in `state` is told that `keys`, or all, have changed. In RESP2 only a subscriber is.
fn invalidation_for(state: &ClientState, keys: Option<Bytes>) -> Option<Bytes> {
    let resp3 = state.login().resp3;
    let keys = keys.unwrap_or(frame::nil(resp3));
    if resp3 {
        Some(frame::push(&[frame::bulk(b"invalidate"), keys], true))
    } else if state.is_subscribed() {
        Some(frame::array(&[frame::bulk(b"message"), frame::bulk(b"__redis__:invalidate"), keys]))
    } else {
        None
    }
}
