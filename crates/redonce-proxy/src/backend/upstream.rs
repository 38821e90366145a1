//! The engine's handles that lead to Redis: one for each user, database and protocol, so that no
//! connection, batch or ledger is ever shared between two users.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use redis::RedisResult;
use redonce_engine::{Handle, Login, cache::debts::Debts, error::Cause};
use tokio::sync::Semaphore;

use super::verdicts::Verdicts;
use crate::{
    cache::{LoginCache, Prefixes},
    protocol::{Answer, Denial, NoReply, frame},
    settings::Settings,
};

/// The most command names that one login remembers. A server has a few hundred.
const MAX_KNOWN: usize = 1024;
const LONGEST_KNOWN: usize = 64;
/// So that a crowd of clients that log in together does not become a crowd of connections.
const MAX_VERIFYING: usize = 32;
/// How long the server's verdict on a login that no `AUTH` has just made is reused.
const VERDICT_LASTS: Duration = Duration::from_secs(1);
/// How long a handshake that could go by the server's last word waits for a new one. The deadline
/// may be far longer.
const HANDSHAKE_WAIT: Duration = Duration::from_secs(1);

/// One login's handle, and what is known of that login. The proxy's clients hold it, which keeps it from being dropped.
pub(crate) struct LoginHandle {
    pub(crate) handle: Handle,
    pub(super) verdicts: Arc<Verdicts>,
    /// The commands beyond our table that the server has been seen to take from this login.
    known: Mutex<HashSet<Vec<u8>>>,
    /// Its part in `[[proxy.cached]]`.
    pub(crate) login_cache: Option<Arc<LoginCache>>,
    /// The last reply to `HELLO`. It is kept only where the cache answers in outages, for clients
    /// that connect during one.
    greeting: Option<Mutex<Option<Bytes>>>,
}

impl LoginHandle {
    pub(crate) fn last_greeting(&self) -> Option<Bytes> {
        self.greeting.as_ref()?.lock().clone()
    }

    /// The server's reply to `HELLO`, or during an outage its last one.
    pub(crate) async fn greeting(&self, redis: &Handle) -> Answer {
        let hello = async { redis.call().inquire(None, &[b"HELLO"]).await.map_err(NoReply::from) };
        let reply = match self.last_greeting() {
            None => hello.await?,
            Some(last) if self.verdicts.outage().is_some() => return Ok(last),
            // The verdict may be from just before the server fell silent.
            Some(last) => match tokio::time::timeout(HANDSHAKE_WAIT, hello).await {
                Ok(Err(failure)) if failure.may_pass() => return Ok(last),
                Ok(answer) => answer?,
                Err(_) => return Ok(last),
            },
        };
        if let Some(greeting) = &self.greeting {
            // Copied, or it would keep a whole read buffer alive.
            *greeting.lock() = Some(Bytes::copy_from_slice(&reply));
        }
        Ok(reply)
    }

    pub(crate) fn knows(&self, command: &[u8]) -> bool {
        self.known.lock().contains(command)
    }

    pub(crate) fn learn(&self, command: Vec<u8>) {
        let mut known = self.known.lock();
        // Redis 6 takes any word for a subcommand until it runs.
        if known.len() < MAX_KNOWN && command.len() <= LONGEST_KNOWN {
            known.insert(command);
        }
    }
}

pub(crate) struct Upstream {
    base: Handle,
    logins: Mutex<HashMap<Login, Arc<LoginHandle>>>,
    max_logins: usize,
    verifying: Arc<Semaphore>,
    cached: Option<Arc<Prefixes>>,
    /// The deletes of cached keys that its logins owe. They outlive a reload.
    pub(crate) debts: Arc<Debts>,
}

impl Upstream {
    pub(crate) fn new(base: Handle, settings: &Settings) -> Self {
        Self {
            base,
            logins: Mutex::default(),
            max_logins: settings.proxy.max_logins,
            cached: Prefixes::new(settings.cached.iter().cloned()),
            debts: Debts::new("*"),
            verifying: Semaphore::new(MAX_VERIFYING).into(),
        }
    }

    /// One with other settings, whose logins know what the present ones do.
    pub(crate) fn succeed(&self, settings: &Settings, keeps_cache: bool) -> RedisResult<Self> {
        let mut new = Self::new(self.base.succeed(settings.config.clone())?, settings);
        new.debts = self.debts.clone();
        if keeps_cache {
            new.cached.clone_from(&self.cached);
        }
        for (login, old) in self.logins.lock().iter() {
            let access = new.access(login, Some(old))?;
            new.logins.get_mut().insert(login.clone(), access);
        }
        Ok(new)
    }

    /// Has the deletes that are owed go by these settings, now that they apply.
    pub(crate) fn take_on_debts(&self) {
        for access in self.accesses() {
            if let Some(login_cache) = &access.login_cache {
                login_cache.account.debtor.follow(&access.handle.for_cache());
            }
        }
    }

    /// Has the server judge the logins that clients of `old` use, so that those need not wait.
    pub(crate) async fn renew_verdicts(&self, old: &Self) {
        let in_use =
            |(login, access): (&Login, _)| (Arc::strong_count(access) > 1).then(|| login.clone());
        let logins: Vec<_> = old.logins.lock().iter().filter_map(in_use).collect();
        join_all(logins.iter().map(|login| self.log_in(login, None, true))).await;
    }

    /// `old` is the one that it replaces.
    fn access(&self, login: &Login, old: Option<&LoginHandle>) -> RedisResult<Arc<LoginHandle>> {
        let handle = self.base.log_in(login, old.map(|old| &old.handle))?;
        let old_cache = old.and_then(|old| old.login_cache.as_ref());
        let login_cache = self
            .cached
            .as_ref()
            .map(|cached| LoginCache::new((cached, &self.debts), &handle, old_cache));
        let was_accepted = old.is_some_and(|old| old.verdicts.was_accepted());
        let verifying = self.verifying.clone();
        Ok(Arc::new(LoginHandle {
            verdicts: Verdicts::new(handle.clone(), login_cache.clone(), verifying, was_accepted),
            handle,
            known: Mutex::default(),
            login_cache,
            greeting: self
                .answers_in_outages()
                .then(|| old.and_then(LoginHandle::last_greeting).into()),
        }))
    }

    pub(crate) fn answers_in_outages(&self) -> bool {
        self.cached.as_ref().is_some_and(|cached| cached.answer_in_outages())
    }

    pub(crate) fn first_login(&self, lent: bool) -> Login {
        Login { lent, db: self.base.db(), ..Login::default() }
    }

    /// Has the server judge `login` as of `since`, or else of a moment ago.
    ///
    /// One who `can_do_without` that verdict also gets the access when the server can't be asked
    /// and its last word was a yes. The reason comes with it then.
    pub(crate) async fn log_in(
        &self,
        login: &Login,
        since: Option<Instant>,
        can_do_without: bool,
    ) -> Result<(Arc<LoginHandle>, Option<NoReply>), Denial> {
        let known = self.logins.lock().get(login).cloned();
        let access = match known {
            Some(access) => access,
            None => {
                let access = self.access(login, None).map_err(frame::refusal)?;
                // A password that has not been verified takes no place from those that have.
                if since.is_some() { access } else { self.keep(login, access)? }
            }
        };
        let (verdicts, now) = (&access.verdicts, Instant::now());
        let since = since.or(now.checked_sub(VERDICT_LASTS)).unwrap_or(now);
        let mut unjudged = None;
        if can_do_without && verdicts.was_accepted() {
            match verdicts.get_within(since, HANDSHAKE_WAIT).await {
                Err(Denial::Failed(failure)) if failure.may_pass() => unjudged = Some(failure),
                result => result?,
            }
        } else {
            verdicts.get(since).await?;
        }
        Ok((self.keep(login, access)?, unjudged))
    }

    fn keep(&self, login: &Login, access: Arc<LoginHandle>) -> Result<Arc<LoginHandle>, NoReply> {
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
    pub(crate) async fn ready(&self) -> RedisResult<()> {
        let result = self.base.ready().await;
        if result.as_ref().is_err_and(|error| Cause::of(error) == Some(Cause::ConnectFailed)) {
            // A server at `maxclients` goes on serving the logins that are connected.
            for access in self.accesses() {
                if access.handle.is_served().await {
                    return Ok(());
                }
            }
        }
        result
    }

    pub(crate) fn has_password(&self) -> bool {
        self.base.has_password()
    }

    pub(crate) fn accesses(&self) -> Vec<Arc<LoginHandle>> {
        self.logins.lock().values().cloned().collect()
    }
}
