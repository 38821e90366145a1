//! Subscriptions. They outlive a lost connection to Redis, and are confirmed from here.

use bytes::Bytes;
use redonce::{
    Client,
    internal::{Delivery, Subscriptions, TopicKind},
};
use redonce_core::{command::Command, resp::write_header};

use super::session::Session;

/// The next delivery. With no subscriptions there is never one.
pub(super) async fn next(
    subscriptions: &mut Option<Box<Subscriptions>>,
) -> Result<Delivery, Bytes> {
    match subscriptions {
        Some(subscriptions) => Box::pin(subscriptions.next()).await,
        None => std::future::pending().await,
    }
}

impl Session {
    pub(super) fn deliver(&mut self, delivery: Result<Delivery, Bytes>) {
        match delivery {
            Ok(Delivery::Message(frame)) => self.reply(frame),
            Ok(Delivery::Gap) => metrics::counter!("redonce.proxy.gaps").increment(1),
            // The server has taken the user's leave away, and would close the connection too.
            Err(error) => {
                self.reply(error);
                self.quit = true;
            }
        }
    }

    pub(super) async fn subscription(&mut self, client: &Client, command: &Command<'_>) {
        let name = command.spec().name;
        let kind = match name {
            "subscribe" | "unsubscribe" => TopicKind::Channel,
            "psubscribe" | "punsubscribe" => TopicKind::Pattern,
            _ => TopicKind::Shard,
        };
        let mut all =
            self.subscriptions.take().unwrap_or_else(|| Subscriptions::new(client).into());
        let leaving = name.ends_with("unsubscribe");
        let mut topics: Vec<_> =
            command.args()[1..].iter().map(|topic| Bytes::copy_from_slice(topic)).collect();
        if topics.is_empty() {
            topics
                .extend(all.topics().filter(|(of, _)| *of == kind).map(|(_, topic)| topic.clone()));
        }
        // Shard channels are counted apart from the others.
        let count = |all: &Subscriptions| {
            all.topics()
                .filter(|(of, _)| (*of == TopicKind::Shard) == (kind == TopicKind::Shard))
                .count()
        };
        if topics.is_empty() {
            self.confirm(name, None, count(&all));
        }
        for topic in topics {
            if leaving {
                all.unsubscribe(kind, topic.clone());
            } else if let Err(error) = all.subscribe(kind, topic.clone()).await {
                self.reply(error);
                break;
            }
            self.confirm(name, Some(&topic), count(&all));
        }
        let any = all.topics().next().is_some();
        self.subscriptions = any.then_some(all);
    }

    fn confirm(&mut self, name: &str, topic: Option<&[u8]>, count: usize) {
        write_header(&mut self.out, if self.login.resp3 { b'>' } else { b'*' }, 3);
        self.bulk(Some(name.as_bytes()));
        self.bulk(topic);
        write_header(&mut self.out, b':', count);
    }

    /// In RESP2, a subscriber may do nothing else but `PING`.
    pub(super) fn while_subscribed(&mut self, command: &Command<'_>) {
        if let ("ping", [_] | [_, _]) = (command.spec().name, command.args()) {
            self.reply(b"*2\r\n$4\r\npong\r\n");
            return self.bulk(Some(command.args().get(1).unwrap_or(&&b""[..])));
        }
        let name = command.args()[0][..command.args()[0].len().min(128)].to_ascii_lowercase();
        self.error(&format!(
            "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context",
            name.escape_ascii(),
        ));
    }
}
