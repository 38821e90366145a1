//! The clients that lead to Redis: one for each user, database and protocol, so that no
//! connection, batch or ledger is ever shared between two users.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::RedisResult;
use redonce::{
    Client, Config,
    internal::{
        self, Answer, Denial, Gateway, Login, NoReply,
        cached::{Prefixes, Tenant},
    },
};
use tokio::sync::Semaphore;

use super::{frame, settings::Settings};

/// The most command names that one login remembers. A server has a few hundred.
const MAX_KNOWN: usize = 1024;
const LONGEST_KNOWN: usize = 64;
/// So that a crowd of clients that log in together does not become a crowd of connections.
const MAX_VERIFYING: usize = 32;
/// How long the server's verdict on a login that no `AUTH` has just made is reused.
const VERDICT_LASTS: Duration = Duration::from_secs(1);

/// One login's client. The proxy's clients hold it, which keeps it from being dropped.
pub(super) struct Access {
    pub(super) client: Client,
    /// Held while it is renewed, so that those who need that share one connection.
    verdict: tokio::sync::Mutex<Option<(Instant, Result<(), Denial>)>>,
    /// Whether the last verdict was a yes, on this or on the one that it replaced.
    was_accepted: AtomicBool,
    /// The commands beyond our table that the server has been seen to take from this login.
    known: Mutex<HashSet<Vec<u8>>>,
    /// Its part in `[[proxy.cached]]`.
    pub(super) tenant: Option<Arc<Tenant>>,
    /// Kept only where the cache answers in outages, for clients that connect during one.
    standby: Option<Mutex<Standby>>,
}

#[derive(Clone, Default)]
struct Standby {
    /// The login's [`Tenant::owner`] as of the server's last verdict, if that was a yes.
    accepted: Option<u64>,
    /// When it last could not be asked.
    failed: Option<Instant>,
    greeting: Option<Bytes>,
}

impl Standby {
    fn is_away(&self) -> bool {
        self.failed.is_some_and(|at| at.elapsed() < VERDICT_LASTS)
    }
}

impl Access {
    /// The server's reply to `HELLO`, or during an outage its last one.
    pub(super) async fn greeting(&self, gateway: &Gateway) -> Answer {
        let Some(standby) = &self.standby else { return gateway.hello().await };
        let last = standby.lock().greeting.clone();
        if let Some(last) = last.clone().filter(|_| standby.lock().is_away()) {
            return Ok(last);
        }
        // The verdict may be from just before a server fell silent, and the deadline may be long.
        let answer = match &last {
            Some(last) => match tokio::time::timeout(VERDICT_LASTS, gateway.hello()).await {
                Ok(answer) => answer,
                Err(_) => return Ok(last.clone()),
            },
            None => gateway.hello().await,
        };
        match answer {
            Err(failure) if failure.may_pass() => last.ok_or(failure),
            answer => answer.inspect(|reply| standby.lock().greeting = Some(reply.to_vec().into())),
        }
    }

    pub(super) fn knows(&self, command: &[u8]) -> bool {
        self.known.lock().contains(command)
    }

    pub(super) fn learn(&self, command: Vec<u8>) {
        let mut known = self.known.lock();
        // Redis 6 takes any word for a subcommand until it runs.
        if known.len() < MAX_KNOWN && command.len() <= LONGEST_KNOWN {
            known.insert(command);
        }
    }
}

pub(super) struct Upstream {
    base: Client,
    logins: Mutex<HashMap<Login, Arc<Access>>>,
    max_logins: usize,
    verifying: Semaphore,
    cached: Option<Arc<Prefixes>>,
}

impl Upstream {
    pub(super) fn new(base: Client, settings: &Settings) -> Self {
        Self {
            base,
            logins: Mutex::default(),
            max_logins: settings.max_logins,
            cached: Prefixes::new(settings.cached.iter().cloned().map(Into::into)),
            verifying: Semaphore::new(MAX_VERIFYING),
        }
    }

    /// One with other settings, whose logins know what the present ones do.
    pub(super) fn succeed(
        &self,
        config: Config,
        settings: &Settings,
        keeps_cache: bool,
    ) -> RedisResult<Self> {
        let mut new = Self::new(internal::succeed(&self.base, config)?, settings);
        if keeps_cache {
            new.cached.clone_from(&self.cached);
        }
        for (login, old) in self.logins.lock().iter() {
            let access = new.access(login, Some((old, keeps_cache)))?;
            new.logins.get_mut().insert(login.clone(), access);
        }
        Ok(new)
    }

    /// Has the server judge the logins that clients of `old` use, so that those need not wait.
    pub(super) async fn renew_verdicts(&self, old: &Self) {
        let in_use =
            |(login, access): (&Login, _)| (Arc::strong_count(access) > 1).then(|| login.clone());
        let logins: Vec<_> = old.logins.lock().iter().filter_map(in_use).collect();
        join_all(logins.iter().map(|login| self.log_in(login, false))).await;
    }

    /// `old` is the one that it replaces, with whether the cache stays the same.
    fn access(&self, login: &Login, old: Option<(&Access, bool)>) -> RedisResult<Arc<Access>> {
        let (cached, cache_of) = (self.cached.as_ref(), old.filter(|it| it.1).map(|it| it.0));
        let standby = || cache_of.and_then(|old| Some(old.standby.as_ref()?.lock().clone()));
        let was_accepted = old.is_some_and(|(old, _)| old.was_accepted.load(Relaxed));
        Ok(Arc::new(Access {
            client: internal::log_in_after(&self.base, login, old.map(|(old, _)| &old.client))?,
            verdict: None.into(),
            was_accepted: was_accepted.into(),
            known: Mutex::default(),
            tenant: cache_of.map_or_else(|| cached.map(Prefixes::tenant), |old| old.tenant.clone()),
            standby: cached
                .filter(|it| it.answer_in_outages())
                .map(|_| standby().unwrap_or_default().into()),
        }))
    }

    pub(super) fn config(&self) -> &Config {
        self.base.config()
    }

    pub(super) fn first_login(&self, lent: bool) -> Login {
        Login { lent, db: Gateway::new(self.base.clone()).db(), ..Login::default() }
    }

    /// Has the server judge `login`. With `afresh`, as for `AUTH`, no earlier verdict counts.
    pub(super) async fn log_in(&self, login: &Login, afresh: bool) -> Result<Arc<Access>, Denial> {
        let known = self.logins.lock().get(login).cloned();
        let access = match known {
            Some(access) => access,
            None => {
                let access = self.access(login, None).map_err(frame::refusal)?;
                // A password that has not been verified takes no place from those that have.
                if afresh { access } else { self.keep(login, access)? }
            }
        };
        if afresh {
            let result = self.verify(&access, None).await;
            if !matches!(result, Err(Denial::Failed(_))) {
                *access.verdict.lock().await = Some((Instant::now(), result.clone()));
                access.was_accepted.store(result.is_ok(), Relaxed);
            }
            result?;
            return Ok(self.keep(login, access)?);
        }

        // A refusal is shared only with those who waited for it, as the server may be back by now.
        let asked = Instant::now();
        let mut verdict = access.verdict.lock().await;
        let stands = |(at, result): &(Instant, Result<_, _>)| {
            *at >= asked || (result.is_ok() && at.elapsed() < VERDICT_LASTS)
        };
        if !verdict.as_ref().is_some_and(stands) {
            let was_accepted = access.was_accepted.load(Relaxed);
            let result = match self.verify(&access, was_accepted.then_some(0)).await {
                // While it can't be asked, its last word stands.
                Err(Denial::Failed(_)) if was_accepted => Ok(()),
                result => result,
            };
            access.was_accepted.store(result.is_ok(), Relaxed);
            *verdict = Some((Instant::now(), result));
        }
        let result = verdict.as_ref().map_or(Ok(()), |(_, result)| result.clone());
        drop(verdict);
        result.map(|()| access)
    }

    /// Asks the server. Where the cache answers in outages, its last yes stands during one.
    async fn verify(&self, access: &Access, retries: Option<u32>) -> Result<(), Denial> {
        let _turn = self.verifying.acquire().await;
        let owner = access.tenant.as_ref().map(|tenant| tenant.owner());
        let (was_accepted, is_away) = (access.standby.as_ref().map(Mutex::lock))
            .map_or((false, false), |it| (it.accepted == owner, it.is_away()));
        // Or a crowd that connects again would wait for a silent server, each in its turn.
        if was_accepted && is_away {
            return Ok(());
        }
        let result = match retries.or(was_accepted.then_some(0)) {
            Some(retries) => internal::verify(&access.client.with_max_retries(retries)).await,
            None => internal::verify(&access.client).await,
        };
        let Some(mut standby) = access.standby.as_ref().map(Mutex::lock) else { return result };
        if matches!(&result, Err(Denial::Failed(failure)) if failure.may_pass()) {
            standby.failed = Some(Instant::now());
            return if standby.accepted == owner { Ok(()) } else { result };
        }
        (standby.accepted, standby.failed) = (owner.filter(|_| result.is_ok()), None);
        result
    }

    fn keep(&self, login: &Login, access: Arc<Access>) -> Result<Arc<Access>, NoReply> {
        let mut logins = self.logins.lock();
        if logins.len() >= self.max_logins {
            logins.retain(|_, access| Arc::strong_count(access) > 1);
        }
        if logins.len() >= self.max_logins && !logins.contains_key(login) {
            return Err(frame::refusal(format_args!(
                "more users, databases and protocols are in use than `proxy.max_logins`, {}",
                self.max_logins
            )));
        }
        Ok(logins.entry(login.clone()).or_insert(access).clone())
    }

    /// Whether Redis takes the configured login, and answers.
    pub(super) async fn ready(&self) -> RedisResult<()> {
        self.base.ready().await
    }

    pub(super) fn has_password(&self) -> bool {
        internal::has_password(&self.base)
    }

    pub(super) fn accesses(&self) -> Vec<Arc<Access>> {
        self.logins.lock().values().cloned().collect()
    }
}
