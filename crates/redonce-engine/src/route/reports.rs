//! Asks one sentinel for its report, and again whenever it announces a failover.

use std::{collections::HashSet, convert::Infallible, future::poll_fn, sync::Arc, time::Duration};

use bytes::Bytes;
use redonce_core::{
    backoff::{Backoff, Jitter},
    ledger::plain_text,
    resp::{self, ErrorClass, Frames},
    sentinel::Report,
};
use tokio::sync::mpsc;

use crate::{
    clock,
    config::{Address, ReadFrom},
    env::Env,
    error::{Cause, Reason},
    link::BoundLink,
};

/// How often a sentinel that has announced nothing is asked again.
const POLL: Duration = Duration::from_secs(2);
/// The pace while a sentinel can't be asked.
const PACE: Backoff = Backoff::exponential(Duration::from_millis(100))
    .cap(Duration::from_secs(1))
    .jitter(Jitter::Equal);

/// A sentinel's address, and its report or why it gave none.
pub(super) type News = (Address, Result<Report<Address>, Reason>);

pub(super) struct ReportSource {
    pub(super) env: Arc<Env>,
    pub(super) address: Address,
    /// Whether the address came from another sentinel, and not from the settings.
    pub(super) announced: bool,
    pub(super) news: mpsc::Sender<News>,
}

impl ReportSource {
    /// Sends news until it is dropped.
    pub(super) async fn listen(self) {
        let mut delays = PACE;
        loop {
            let Err(reason) = self.listen_until_lost(&mut delays).await;
            let _ = self.news.send((self.address.clone(), Err(reason))).await;
            tokio::time::sleep(delays.next().unwrap_or_default()).await;
        }
    }

    async fn listen_until_lost(&self, delays: &mut Backoff) -> Result<Infallible, Reason> {
        let Env { config, settings, connector, .. } = &*self.env;
        let connector = connector.for_sentinels(&config.server);
        let address = if self.announced {
            config.server.address_map.resolve(&self.address)
        } else {
            self.address.clone()
        };
        let both =
            async { tokio::try_join!(connector.connect(&address), connector.connect(&address)) };
        let both = clock::until(clock::now() + settings.connect_timeout, both).await;
        let (conn, events) = both.ok_or(Cause::ConnectTimeout)??;
        let mut events = BoundLink::new(events, None);
        events.listen(settings.command_timeout);
        // The failover's leader announces the switch last of all, and the promotion first.
        events.submit_listening(&[b"SUBSCRIBE", b"+switch-master", b"+promoted-slave"]);
        let mut questions =
            Questions { link: BoundLink::new(conn, None), forbidden: HashSet::new() };
        loop {
            let report = self.report(&mut questions).await?;
            let _ = self.news.send((self.address.clone(), Ok(report))).await;
            *delays = PACE;
            if let Ok(frame) = tokio::time::timeout(POLL, poll_fn(|cx| events.poll_frame(cx))).await
            {
                frame.map_err(failure)?;
                // Only the first frame is owed, as the answer to `SUBSCRIBE`.
                events.handle_answer();
            }
        }
    }

    async fn report(&self, sentinel: &mut Questions) -> Result<Report<Address>, Reason> {
        let (config, asked) = (&self.env.config, clock::now());
        let name = config.server.master.as_deref().unwrap_or_default();
        // In this order, so that an epoch is never paired with an older address.
        let mut questions = vec![
            vec!["MASTER", name],
            vec!["GET-MASTER-ADDR-BY-NAME", name],
            vec!["MYID"],
            vec!["SENTINELS", name],
        ];
        // Any pool's, since they all share the reports.
        if config.pools.values().any(|pool| pool.read_from == ReadFrom::Replica) {
            questions.push(vec!["REPLICAS", name]);
        }
        let mut answers =
            sentinel.ask(&questions, self.env.settings.command_timeout).await?.into_iter();
        let [state, named, id, peers, replicas] =
            [(); 5].map(|()| answers.next().unwrap_or_default());
        if let Some(error) = resp::error_text(&state).or(resp::error_text(&named)) {
            return Err(Reason::new(Cause::ConnectFailed, plain_text(error)));
        }

        let mut named = list(&named).filter_map(|part| text(&part));
        let primary = address(named.next(), named.next());
        let primary =
            primary.ok_or_else(|| Reason::new(Cause::ConnectFailed, "it names no primary"))?;
        let mut peers: Vec<_> = list(&peers).collect();
        peers.sort_by_key(is_down);
        let is_readable = |replica: &Bytes| {
            let is = |name, value| field(replica, name).as_deref() == Some(value);
            is("flags", "slave") && is("master-link-status", "ok")
        };
        Ok(Report {
            id: text(&id),
            epoch: field(&state, "config-epoch").and_then(|it| it.parse().ok()).unwrap_or(0),
            // Until a failover has ended, its leader names the new primary and describes the old.
            primary_is_down: is_down(&state) && address_of(&state).as_ref() == Some(&primary),
            primary,
            replicas: list(&replicas)
                .filter(is_readable)
                .filter_map(|it| address_of(&it))
                .collect(),
            peers: peers.iter().filter_map(|it| address_of(it).zip(field(it, "runid"))).collect(),
            asked,
            heard: clock::now(),
        })
    }
}

/// A connection for `SENTINEL` commands.
struct Questions {
    link: BoundLink,
    /// The places of the questions that the ACL has refused, which would only fill its log.
    forbidden: HashSet<usize>,
}

impl Questions {
    /// Asks in one round trip. The answer to a question that was refused before is empty.
    async fn ask(
        &mut self,
        questions: &[Vec<&str>],
        timeout: Duration,
    ) -> Result<Vec<Bytes>, Reason> {
        let allowed: Vec<_> =
            (0..questions.len()).filter(|at| !self.forbidden.contains(at)).collect();
        let mut request = Vec::new();
        for &at in &allowed {
            let words = ["SENTINEL"].iter().chain(&questions[at]).map(|word| word.as_bytes());
            resp::write_command(&mut request, &words.collect::<Vec<_>>());
        }
        let replies = self.link.ask(&request, allowed.len(), timeout).await.map_err(failure)?;
        let mut answers = vec![Bytes::new(); questions.len()];
        for (at, reply) in allowed.into_iter().zip(Frames(replies)) {
            if ErrorClass::of_reply(&reply) == Some(ErrorClass::NoPermission) {
                self.forbidden.insert(at);
            }
            answers[at] = reply;
        }
        Ok(answers)
    }
}

fn failure(reason: Reason) -> Reason {
    reason.into_connect_failure(Cause::CommandTimeout)
}

fn list(frame: &Bytes) -> impl Iterator<Item = Bytes> {
    resp::elements(frame).into_iter().flatten()
}

fn text(frame: &[u8]) -> Option<String> {
    Some(str::from_utf8(resp::blob(frame)?).ok()?.into())
}

fn field(fields: &Bytes, name: &str) -> Option<String> {
    text(&resp::field(fields, name)?)
}

fn is_down(instance: &Bytes) -> bool {
    field(instance, "flags").is_some_and(|flags| flags.split(',').any(|flag| flag == "s_down"))
}

fn address_of(instance: &Bytes) -> Option<Address> {
    address(field(instance, "ip"), field(instance, "port"))
}

fn address(host: Option<String>, port: Option<String>) -> Option<Address> {
    Some(Address::Tcp(host?, port?.parse().ok()?))
}
