//! The server's verdicts on one login. Each costs a new connection, so those who need one at the
//! same time share it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use redonce_engine::{Handle, error::Cause};
use tokio::sync::Semaphore;

use super::calls;
use crate::{
    cache::LoginCache,
    protocol::{Denial, NoReply},
};

/// After the server could not be asked, those who can do without it don't wait for it this long.
const AWAY: Duration = Duration::from_secs(1);

struct LoginVerdict {
    asked: Instant,
    ended: Instant,
    result: Result<(), Denial>,
}

#[derive(Default)]
struct VerdictState {
    last: Option<LoginVerdict>,
    /// The number of the login's copies as of the last answer that the server gave, if that was a yes.
    accepted: Option<u64>,
    /// Whether a task is still asking for someone who has stopped waiting.
    is_overdue: bool,
}

pub(super) struct Verdicts {
    handle: Handle,
    login_cache: Option<Arc<LoginCache>>,
    /// Bounds the connections that are made for the verdicts on all logins.
    verifying: Arc<Semaphore>,
    /// Held while the server is asked.
    turn: tokio::sync::Mutex<()>,
    state: Mutex<VerdictState>,
}

impl Verdicts {
    /// `was_accepted` is the server's last word on the same login before a reload.
    pub(super) fn new(
        handle: Handle,
        login_cache: Option<Arc<LoginCache>>,
        verifying: Arc<Semaphore>,
        was_accepted: bool,
    ) -> Arc<Self> {
        let new = Self { handle, login_cache, verifying, turn: ().into(), state: Mutex::default() };
        new.state.lock().accepted = was_accepted.then(|| new.owner());
        new.into()
    }

    /// It changes when the server refuses one of the cache's connections of this login.
    fn owner(&self) -> u64 {
        self.login_cache.as_ref().map_or(0, |login_cache| login_cache.account.owner())
    }

    /// Whether the server's last word on the login was a yes.
    pub(super) fn was_accepted(&self) -> bool {
        self.state.lock().accepted == Some(self.owner())
    }

    /// Whether the server could not be asked the last time, and is not only slow to answer.
    pub(super) fn has_failed(&self) -> bool {
        matches!(self.state.lock().last, Some(LoginVerdict { result: Err(Denial::Failed(_)), .. }))
    }

    /// Why the server can't be asked, if that has just shown.
    pub(super) fn outage(&self) -> Option<NoReply> {
        let state = self.state.lock();
        match &state.last {
            _ if state.is_overdue => Some(overdue()),
            Some(LoginVerdict { ended, result: Err(Denial::Failed(failure)), .. })
                if failure.may_pass() && ended.elapsed() < AWAY =>
            {
                Some(failure.clone())
            }
            _ => None,
        }
    }

    /// The server's verdict as of `since` or later.
    pub(super) async fn get(&self, since: Instant) -> Result<(), Denial> {
        let arrived = Instant::now();
        if let Some(result) = self.known(since, arrived) {
            return result;
        }
        let _turn = self.turn.lock().await;
        if let Some(result) = self.known(since, arrived) {
            return result;
        }
        let _place = self.verifying.acquire().await;
        let (asked, owner) = (Instant::now(), self.owner());
        let result = calls::verify(&self.handle).await;
        let state = &mut *self.state.lock();
        match result {
            Ok(()) => state.accepted = Some(owner),
            Err(Denial::Rejected(_)) => state.accepted = None,
            Err(Denial::Failed(_)) => {}
        }
        state.last = Some(LoginVerdict { asked, ended: Instant::now(), result: result.clone() });
        result
    }

    /// The same for one who can do without it, and so waits for at most `limit`.
    pub(super) async fn get_within(
        self: &Arc<Self>,
        since: Instant,
        limit: Duration,
    ) -> Result<(), Denial> {
        if let Some(result) = self.known(since, Instant::now()) {
            return result;
        }
        if let Some(failure) = self.outage() {
            return Err(failure.into());
        }
        if let Ok(result) = tokio::time::timeout(limit, self.get(since)).await {
            return result;
        }
        // Or a server that always takes longer than `limit` would never be heard.
        if !std::mem::replace(&mut self.state.lock().is_overdue, true) {
            let verdicts = self.clone();
            tokio::spawn(async move {
                let _ = verdicts.get(since).await;
                verdicts.state.lock().is_overdue = false;
            });
        }
        Err(overdue().into())
    }

    /// The last verdict, if it holds for one who `arrived` then and needs one as of `since`.
    fn known(&self, since: Instant, arrived: Instant) -> Option<Result<(), Denial>> {
        let state = self.state.lock();
        let LoginVerdict { asked, ended, result } = state.last.as_ref()?;
        let holds = match result {
            Ok(()) => *asked >= since,
            // The password may have been added a moment ago.
            Err(Denial::Rejected(_)) => *asked >= arrived,
            // Shared only with those who waited for it, as the server may be back by now.
            Err(Denial::Failed(_)) => *ended >= arrived,
        };
        holds.then(|| result.clone())
    }
}

fn overdue() -> NoReply {
    NoReply::not_executed(Cause::ConnectTimeout, "the server has not judged this login yet")
}
