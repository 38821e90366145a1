//! How a client gets its way to Redis: by a login, and again after a reload.
//!
//! A login's connections to Redis are shared, and stay open when its password is revoked. So a
//! client may use them only once the server has accepted its credentials on a new connection. In an
//! outage, one whose login was last accepted is let in *unjudged*: it gets what the cache has here,
//! and nothing of its goes to Redis before the verdict.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use redonce_engine::{Handle, Login, error::Cause};

use super::{feeds::Feeds, setup::Setup, upstream::LoginHandle};
use crate::{
    cache::CacheCaller,
    client::ClientState,
    protocol::{Denial, NoReply, frame},
    settings::{ListenerSettings, PresentAs},
};

/// How long an unjudged client's command that the cache may answer waits for the verdict.
const BRIEF_WAIT: Duration = Duration::from_millis(250);
/// How often one whose read is held looks for it.
const LOOK_AGAIN: Duration = Duration::from_millis(50);

/// A login that was let in.
pub(super) struct AdmittedLogin {
    /// The listener's pool of that login's handle.
    redis: Handle,
    pool: String,
    login: Login,
    unjudged: Option<Unjudged>,
    pub(super) access: Arc<LoginHandle>,
    pub(super) cache: Option<Arc<CacheCaller>>,
    pub(super) requester: Option<Arc<CacheCaller>>,
}

struct Unjudged {
    /// When the client gave its login. No earlier verdict counts.
    since: Instant,
    /// What came of the last try.
    denial: Denial,
}

impl AdmittedLogin {
    /// Has the server judge `login`, for a client of `listener` that has the `present` one, if any.
    /// No earlier verdict counts if it is asked `afresh`. Only a client that `holds_nothing` on
    /// Redis may be let in unjudged.
    pub(super) async fn judge(
        (setup, listener): (&Setup, &ListenerSettings),
        present: Option<&Self>,
        login: &Login,
        afresh: bool,
        holds_nothing: bool,
    ) -> Result<Self, Denial> {
        // One that was admitted before a reload brought the password stays so.
        if listener.password.is_some() && !login.lent && present.is_none() {
            return Err(Denial::Rejected("NOAUTH Authentication required.".into()));
        }
        // As on a direct connection, credentials that were accepted hold until the client leaves.
        // Who may borrow the configured ones is the listener's decision.
        let same_user = present.filter(|present| {
            (&present.login.credentials, present.login.lent) == (&login.credentials, login.lent)
        });
        let is_trusted = login.lent || same_user.is_some_and(|present| present.unjudged.is_none());
        let may_stay_unjudged = holds_nothing && setup.upstream.answers_in_outages();
        let now = Instant::now();
        let since = if afresh {
            Some(now)
        } else {
            same_user.and_then(|present| present.unjudged.as_ref()).map(|unjudged| unjudged.since)
        };
        let (access, outage) =
            setup.upstream.log_in(login, since, is_trusted || may_stay_unjudged).await?;
        let unjudged = outage
            .filter(|_| !is_trusted)
            .map(|failure| Unjudged { since: since.unwrap_or(now), denial: failure.into() });
        let redis = access.handle.pool(&listener.pool).map_err(frame::refusal)?;
        let login_cache = access.login_cache.as_ref();
        let cache = match present {
            // The connection keeps its leases through an `AUTH` or `HELLO` that changes nothing.
            Some(same) if Arc::ptr_eq(&same.access, &access) && same.pool == listener.pool => {
                same.cache.clone()
            }
            _ => login_cache.and_then(|cache| CacheCaller::for_plain_commands(cache, &redis)),
        };
        let requester = login_cache.map(|cache| CacheCaller::for_lease_commands(cache, &redis));
        let (pool, login) = (listener.pool.clone(), login.clone());
        Ok(Self { redis, pool, login, unjudged, access, cache, requester })
    }

    pub(super) fn is_unjudged(&self) -> bool {
        self.unjudged.is_some()
    }

    /// Looks briefly for the verdict. It fails if the client may not even stay unjudged.
    pub(super) async fn check_verdict(&mut self) -> Result<(), Denial> {
        self.ask_again(Some(BRIEF_WAIT)).await;
        match &self.unjudged {
            Some(unjudged) if !self.access.verdicts.was_accepted() => Err(unjudged.denial.clone()),
            Some(Unjudged { denial: denial @ Denial::Rejected(_), .. }) => Err(denial.clone()),
            _ => Ok(()),
        }
    }

    /// Returns when the server has accepted the login, however long that takes, or has refused it.
    pub(super) async fn until_judged(&mut self) -> Result<(), Denial> {
        loop {
            self.check_verdict().await?;
            if !self.is_unjudged() {
                return Ok(());
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    }

    /// The reply to `HELLO` for the client `id`. One that is unjudged gets the server's last.
    pub(super) async fn greeting(
        &mut self,
        id: u64,
        present_as: PresentAs,
    ) -> Result<Bytes, Denial> {
        let last = self.access.last_greeting();
        if last.is_none() {
            self.ask_again(None).await;
        }
        let greeting = match &self.unjudged {
            None => self.access.greeting(&self.redis).await?,
            Some(unjudged) => last.ok_or_else(|| unjudged.denial.clone())?,
        };
        let mode = match present_as {
            PresentAs::Server => "standalone",
            PresentAs::Cluster => "cluster",
        };
        Ok(frame::with_fields(greeting, |name| match name {
            b"id" => Some(frame::integer(id)),
            b"mode" => Some(frame::bulk(mode.as_bytes())),
            _ => None,
        }))
    }

    /// Takes the client's `feeds` along to this login. An unjudged client has none.
    pub(super) async fn take_along(&self, feeds: &mut Feeds) -> Result<(), Denial> {
        feeds.continue_through(&self.redis).await
    }

    /// Tells `state` that it is admitted.
    pub(super) fn admit(&self, state: &mut ClientState) {
        state.admitted(self.redis.user(), self.redis.is_cluster());
    }

    /// The only way to Redis, which is barred while the login is unjudged.
    pub(super) fn redis(&self) -> Result<&Handle, NoReply> {
        match self.unjudged.as_ref().map(|unjudged| &unjudged.denial) {
            None => Ok(&self.redis),
            Some(Denial::Failed(failure)) => Err(failure.clone()),
            Some(Denial::Rejected(text)) => Err(NoReply::not_executed(Cause::Authentication, text)),
        }
    }

    /// Tries again for the verdict, if there is none yet. With no `limit`, it waits as a call does.
    pub(super) async fn ask_again(&mut self, limit: Option<Duration>) {
        let Some(Unjudged { since, denial: denial @ Denial::Failed(_) }) = &mut self.unjudged
        else {
            return;
        };
        let verdicts = &self.access.verdicts;
        let result = match limit {
            Some(limit) => verdicts.get_within(*since, limit).await,
            None => verdicts.get(*since).await,
        };
        match result {
            Ok(()) => self.unjudged = None,
            Err(new) => *denial = new,
        }
        self.bar_cache();
    }

    /// The cache has a way to Redis of its own.
    pub(super) fn bar_cache(&self) {
        for caller in self.cache.iter().chain(&self.requester) {
            caller.bar_from_redis(self.unjudged.is_some());
        }
    }
}
