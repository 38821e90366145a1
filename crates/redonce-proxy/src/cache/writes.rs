//! What a connection's writes mean for the cache: copies end, leases end, and a change that an outage
//! fails leaves a delete owed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use redonce_core::{
    cache::{Debt, Ending, Vouched},
    command::{Command, Flags},
    resp,
};
use redonce_engine::{
    Handle,
    cache::{
        copies::Mark,
        lease,
        load::{self, Load},
    },
    clock,
    error::{Cause, Outcome},
};

use super::{caller::CacheCaller, layout::Strings, prefixes::Prefix, stores};
use crate::protocol::{
    Answer, NoReply,
    frame::{self, OK},
};

/// How some commands go to Redis.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Grouping {
    /// Each has its own answer. Only such a one can be a loader's `SET`.
    Singly,
    /// They have one answer, as in a transaction or under an id.
    Together,
    /// The same after `WATCH`, so that none is sure to be wanted.
    Watched,
}

/// One command's change to one key.
struct Touch<'a> {
    key: &'a [u8],
    /// The place of its answer.
    place: usize,
    /// The key as of just after the change was noted.
    mark: Mark,
    is_delete: bool,
    /// Whether the key's old value must go, whatever that is.
    is_unconditional: bool,
    /// Whether nobody need wait for the key's load afterwards.
    ends_load: bool,
    /// The load whose value it stores, with that value and its TTL.
    fill: Option<(Load, &'a [u8], Duration)>,
}

/// The writes among some commands, from before they are sent until they are answered. The keys'
/// copies end at both moments, since a read in between may still find the old value.
pub(crate) struct CacheWrites<'a> {
    caller: Arc<CacheCaller>,
    touches: Vec<Touch<'a>>,
    began: Instant,
    /// Whether they may change keys that they don't name, and whether they empty a database.
    reach_further: bool,
    flush: bool,
}

impl<'a> CacheWrites<'a> {
    /// Call it before `commands` are sent.
    pub(crate) fn begin(
        caller: &Arc<CacheCaller>,
        commands: &[Command<'a>],
        grouping: Grouping,
    ) -> Self {
        let (touches, began) = (Vec::new(), clock::now());
        let mut writes =
            Self { caller: caller.clone(), touches, began, reach_further: false, flush: false };
        for (place, command) in commands.iter().enumerate().filter(|(_, it)| it.is_write()) {
            let (name, is_single) = (command.spec().name, grouping == Grouping::Singly);
            writes.flush |= flushes(command);
            writes.reach_further |= Self::reaches_further(command);
            let is_delete = matches!(name, "del" | "unlink" | "getdel");
            for key in command.keys() {
                let Some(Prefix { cache, .. }) = caller.prefix(key) else { continue };
                let stored = stores::stored_by(command).filter(|_| is_single);
                let fill = stored.and_then(|(value, ttl)| {
                    Some((Load::ended_by_store(caller.access(), cache, key)?, value, ttl))
                });
                writes.touches.push(Touch {
                    key,
                    place: if is_single { place } else { 0 },
                    mark: cache.copies.forget(key),
                    is_delete,
                    is_unconditional: grouping != Grouping::Watched
                        && (is_delete || stores::is_unconditional(command)),
                    ends_load: !(name.contains("expire") || matches!(name, "persist" | "getex")),
                    fill,
                });
            }
        }
        writes.forget_all_if_flushed();
        writes
    }

    /// Whether the write `command` may change keys that it does not name.
    pub(super) fn reaches_further(command: &Command<'_>) -> bool {
        flushes(command)
            || command.runs_users_code()
            || command.spec().has(Flags::UNLISTED)
            || matches!(command.spec().name, "sort" | "migrate" | "debug")
    }

    fn forget_all_if_flushed(&self) {
        if self.flush {
            self.caller.login_cache.prefixes.forget_all();
        }
    }

    /// Ends the leases on the keys that are to be deleted. If it fails, the commands are not to be
    /// sent.
    pub(crate) async fn void_leases(&self) -> Result<(), NoReply> {
        let deletes = self.touches.iter().filter(|touch| touch.is_delete);
        let keys: Vec<_> = deletes.map(|touch| touch.key).collect();
        let voided = async {
            self.caller.access().redis()?;
            lease::void(&self.caller.before_deletes, &Strings, &keys)
                .await
                .into_iter()
                .collect::<Result<(), _>>()
        };
        let voided = voided.await;
        voided.map_err(|error| NoReply { outcome: Outcome::NotExecuted, ..NoReply::of(&error) })
    }

    /// The handle for all of the `count` commands, if each stores what its caller was told to load. In
    /// an outage those are answered here, and need not wait for its end.
    pub(crate) fn handle_for_fills(&self, count: usize) -> Option<Handle> {
        let fills = self.touches.iter().filter_map(|touch| touch.fill.as_ref());
        let loads: Vec<_> = fills.filter(|it| !it.0.cache.rules.outage_age.is_zero()).collect();
        let (load, ..) = loads.first().filter(|_| loads.len() == count)?;
        Some(load::hurried(self.caller.access(), load))
    }

    /// Runs `work`, which sends all of the commands and has one answer for them.
    pub(crate) async fn around(self, work: impl Future<Output = Answer>) -> Answer {
        let mut answer = match self.void_leases().await {
            Ok(()) => work.await,
            Err(failure) => Err(failure),
        };
        self.end(std::slice::from_mut(&mut answer)).await;
        answer
    }

    /// Takes in the answers, and changes those of the writes that an outage has failed. A command
    /// that has none was not sent.
    pub(crate) async fn end(mut self, answers: &mut [Answer]) {
        let (caller, mut stored) = (self.caller.clone(), Vec::new());
        for touch in std::mem::take(&mut self.touches) {
            let answer = answers.get_mut(touch.place);
            stored.extend(caller.prefix(touch.key).and_then(|it| self.settle(it, touch, answer)));
        }
        drop(self);
        load::read_back(caller.access(), &stored).await;
    }

    /// Gives the load whose value Redis has now, if that is what `touch` was.
    fn settle(
        &self,
        prefix: &Prefix,
        touch: Touch<'_>,
        answer: Option<&mut Answer>,
    ) -> Option<Load> {
        let (access, cache, key) = (self.caller.access(), &prefix.cache, touch.key);
        let debt = || Debt::Key(Bytes::copy_from_slice(key));
        let (mut has_run, mut is_owed, mut is_answered_here) = (false, false, false);
        match answer {
            Some(Ok(reply)) => has_run = resp::error_text(reply).is_none(),
            Some(answer) => {
                if let Err(failure) = answer.clone()
                    && touch.is_unconditional
                    && !failure.cause.is_final()
                    && access.owe(debt())
                {
                    is_owed = true;
                    is_answered_here = touch.fill.is_some()
                        && prefix.answers_in_outages()
                        && access.is_outage(key, failure.cause);
                    *answer =
                        if is_answered_here { Ok(OK) } else { Err(failure.with_delete_owed()) };
                }
            }
            None => {}
        }
        if touch.is_delete && (has_run || is_owed) {
            access.delete_again(cache, debt);
        }
        if touch.fill.is_none() && touch.ends_load {
            let overtaken = Load::overtaken(access, cache, key);
            load::release_soon(access, Vec::from_iter(overtaken), Ending::Passed);
        }
        let is_alone = cache.copies.is_unchanged(touch.mark);
        let mark = cache.copies.forget(key);

        let (load, value, ttl) = touch.fill?;
        prefix.local_stores.add(is_answered_here.into());
        let is_kept = is_answered_here && is_alone && self.keep(prefix, (key, mark), value, ttl);
        let ending = if has_run || is_kept {
            Ending::Stored(ttl.saturating_sub(cache.rules.stale))
        } else if is_answered_here {
            Ending::Abandoned
        } else {
            Ending::Passed
        };
        load::release_soon(access, vec![load.clone()], ending);
        has_run.then_some(load)
    }

    /// Keeps what a loader has stored in an outage as a copy, and says whether it could.
    fn keep(
        &self,
        prefix: &Prefix,
        (key, mark): (&[u8], Mark),
        value: &[u8],
        ttl: Duration,
    ) -> bool {
        let name = (self.caller.login_cache.account.owner(), key);
        let vouched = Vouched { until: self.began, lapsed: Some(self.began) };
        let lifetime = prefix.cache.rules.lifetime_of_ttl(self.began, ttl, None);
        prefix.cache.keep_loaded(name, (mark, vouched), &frame::bulk(value), lifetime)
    }
}

impl Drop for CacheWrites<'_> {
    /// Those that are left were given up by their client, and may or may not have run.
    fn drop(&mut self) {
        for touch in std::mem::take(&mut self.touches) {
            if let Some(prefix) = self.caller.prefix(touch.key) {
                let mut given_up =
                    Err(NoReply::not_executed(Cause::Deadline, "its client has gone"));
                self.settle(prefix, Touch { fill: None, ..touch }, Some(&mut given_up));
            }
        }
        self.forget_all_if_flushed();
        if self.reach_further {
            *self.caller.wrote_unseen.lock() = Some(clock::now());
        }
    }
}

pub(super) fn flushes(command: &Command<'_>) -> bool {
    matches!(command.spec().name, "flushall" | "flushdb" | "swapdb")
}
