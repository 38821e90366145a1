//! How a client gets its way to Redis: by a login, and again after a reload.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use redonce::internal::{Denial, Gateway, Login, cached::Caller};

use super::Backend;
use crate::proxy::{
    frame::{self, OK},
    listeners::Listening,
    state::{Change, ClientState},
    upstream::Access,
};

const RELOCATE_AGAIN: Duration = Duration::from_secs(5);

/// A login that the server has accepted.
pub(super) struct Admission {
    /// The listener's pool of that login's client.
    pub(super) gateway: Gateway,
    pool: String,
    pub(super) access: Arc<Access>,
    pub(super) cache: Option<Arc<Caller>>,
    pub(super) requester: Option<Arc<Caller>>,
}

impl Backend {
    /// Has the server judge the present login.
    pub(in crate::proxy) async fn admit(&mut self, state: &mut ClientState) -> Result<(), Denial> {
        let admission = self.judge(state.login(), false).await?;
        self.adopt(admission, state).await
    }

    /// Takes up the settings of a reload. Its way to Redis follows with [`relocate`](Self::relocate),
    /// once that costs the client none of the leases which it has now.
    pub(in crate::proxy) fn follow(&mut self, listening: Arc<Listening>) {
        let old = std::mem::replace(&mut self.listening, listening);
        if !Arc::ptr_eq(&old.setup.upstream, &self.listening.setup.upstream)
            || old.listener.pool != self.listening.listener.pool
        {
            let leased = self.cache().and_then(|cache| cache.loading_until());
            self.relocation.get_or_insert(leased.unwrap_or_else(Instant::now));
        }
    }

    pub(in crate::proxy) fn is_due_to_relocate(&self) -> bool {
        self.relocation.is_some_and(|from| from <= Instant::now())
    }

    /// If the server won't have the login any more, the client keeps the way that it has, as it
    /// would keep a direct connection.
    pub(in crate::proxy) async fn relocate(&mut self, state: &ClientState) {
        self.relocation = None;
        let Some(before) = self.admission.as_ref().map(|it| it.cache.clone()) else { return };
        let result = match self.judge(state.login(), false).await {
            Ok(it) => self.feeds.continue_through(&it.gateway).await.map(|()| it),
            Err(denial) => Err(denial),
        };
        match result {
            Ok(admission) => {
                admission.cache.iter().zip(before).for_each(|(new, old)| new.take_over(&old));
                self.admission = Some(admission.into());
            }
            Err(Denial::Failed(_)) => self.relocation = Some(Instant::now() + RELOCATE_AGAIN),
            Err(Denial::Rejected(_)) => {}
        }
    }

    async fn judge(&mut self, login: &Login, afresh: bool) -> Result<Admission, Denial> {
        let Listening { setup, listener, .. } = &*self.listening;
        // One that was admitted before a reload brought the password stays so.
        if listener.password.is_some() && !login.lent && self.admission.is_none() {
            return Err(Denial::Rejected("NOAUTH Authentication required.".into()));
        }
        let access = setup.upstream.log_in(login, afresh).await?;
        let client = access.client.pool(&listener.pool).map_err(frame::refusal)?;
        // The connection keeps its leases through an `AUTH` or `HELLO` that changes nothing.
        let same = self
            .admission
            .as_ref()
            .filter(|before| Arc::ptr_eq(&before.access, &access) && before.pool == listener.pool);
        let new = || access.tenant.as_ref()?.caller(&client);
        let cache = same.map_or_else(new, |before| before.cache.clone());
        let requester = access.tenant.as_ref().map(|tenant| tenant.requester(&client));
        Ok(Admission {
            gateway: Gateway::new(client),
            pool: listener.pool.clone(),
            access,
            cache,
            requester,
        })
    }

    /// Takes the client's feeds along to `admission`. Nothing changes if that fails.
    async fn adopt(&mut self, admission: Admission, state: &mut ClientState) -> Result<(), Denial> {
        let (gateway, before) = (&admission.gateway, self.admission.as_ref());
        if before.is_none_or(|before| !Arc::ptr_eq(&before.access, &admission.access)) {
            self.feeds.continue_through(gateway).await?;
        }
        state.admitted(gateway.user(), gateway.is_cluster());
        self.admission = Some(admission.into());
        Ok(())
    }

    pub(super) async fn log_in(
        &mut self,
        change: &Change,
        state: &mut ClientState,
    ) -> Result<Bytes, Denial> {
        let admission = self.judge(&change.login, change.afresh).await?;
        let mut reply = OK;
        if change.greets {
            reply =
                frame::with_fields(admission.access.greeting(&admission.gateway).await?, |name| {
                    match name {
                        b"id" => Some(frame::integer(self.peer.id)),
                        b"mode" => Some(frame::bulk(b"standalone")),
                        _ => None,
                    }
                });
        }
        self.adopt(admission, state).await.map(|()| reply)
    }
}
