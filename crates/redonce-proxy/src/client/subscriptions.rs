//! What a client is subscribed to, and the confirmations that tell it so.

use std::collections::BTreeSet;

use bytes::Bytes;
use redonce_engine::dedicated::{Topic, TopicKind};

use super::step::Step;
use crate::protocol::frame;

/// About what a subscription costs beside its name, here and in the engine.
const TOPIC_BYTES: usize = 256;

#[derive(Default)]
pub(crate) struct Subscriptions {
    /// By [`TopicKind`].
    topics: [BTreeSet<Bytes>; 3],
    bytes: usize,
}

impl Subscriptions {
    pub(crate) fn has(&self, (kind, name): &Topic) -> bool {
        self.topics[*kind as usize].contains(name)
    }

    pub(crate) fn all(&self) -> Vec<Topic> {
        let of = |kind| self.topics[kind as usize].iter().map(move |name| (kind, name.clone()));
        [TopicKind::Channel, TopicKind::Pattern, TopicKind::Shard]
            .into_iter()
            .flat_map(of)
            .collect()
    }

    /// By [`TopicKind`].
    pub(super) fn counts(&self) -> [usize; 3] {
        self.topics.each_ref().map(BTreeSet::len)
    }

    /// The memory that they hold.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// What the command `name`, which is `SUBSCRIBE` or one of its kin, needs for these `names`.
    pub(super) fn step(&self, name: &str, names: &[&[u8]]) -> Step {
        let kind = match name {
            "subscribe" | "unsubscribe" => TopicKind::Channel,
            "psubscribe" | "punsubscribe" => TopicKind::Pattern,
            _ => TopicKind::Shard,
        };
        let topics = match names {
            [] => self.topics[kind as usize].iter().map(|name| (kind, name.clone())).collect(),
            _ => names.iter().map(|name| (kind, Bytes::copy_from_slice(name))).collect(),
        };
        if name.ends_with("unsubscribe") {
            Step::Unsubscribe(kind, topics)
        } else {
            Step::Subscribe(topics)
        }
    }

    /// The server has confirmed `topic`. Returns the confirmation for the client.
    pub(crate) fn add(&mut self, (kind, name): Topic, resp3: bool) -> Bytes {
        if self.topics[kind as usize].insert(name.clone()) {
            self.bytes += name.len() + TOPIC_BYTES;
        }
        self.confirm(kind, "subscribe", Some(&name), resp3)
    }

    /// The same for a topic that was left, or for none where there were none to leave.
    pub(crate) fn remove(&mut self, kind: TopicKind, name: Option<&Bytes>, resp3: bool) -> Bytes {
        if let Some(name) = name
            && self.topics[kind as usize].remove(name)
        {
            self.bytes -= name.len() + TOPIC_BYTES;
        }
        self.confirm(kind, "unsubscribe", name, resp3)
    }

    fn confirm(&self, kind: TopicKind, verb: &str, name: Option<&Bytes>, resp3: bool) -> Bytes {
        let [channels, patterns, shards] = self.counts();
        let (letter, count) = match kind {
            TopicKind::Channel => ("", channels + patterns),
            TopicKind::Pattern => ("p", channels + patterns),
            TopicKind::Shard => ("s", shards),
        };
        let verb = frame::bulk(format!("{letter}{verb}").as_bytes());
        let name = name.map_or(frame::nil(resp3), |name| frame::bulk(name));
        frame::push(&[verb, name, frame::integer(count)], resp3)
    }
}
