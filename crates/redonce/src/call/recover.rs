//! Between attempts: where the next one goes, whether there is one, and what is true if not.

use std::{sync::Arc, time::Duration};

use redonce_core::{
    command::Command,
    ledger::{Refusal, plain_text},
    resp,
};

use super::{
    Call,
    attempt::{Request, Way},
};
use crate::{
    Backoff, Cause, clock,
    error::{Failure, Fault, is_transient},
    link::{Miss, Price},
    pool::{Node, Site},
    route::is_redirect,
};

/// Redirects in a row that are followed at once. More mean that the nodes disagree, so we back off.
const MAX_HOPS: u32 = 6;
/// How often a batch is tried again where the keys are, before the commands go bare.
const MAX_LOCAL_REFUSALS: u32 = 3;

/// What a call has met. A call that meets nothing never makes one.
pub(super) struct Trouble {
    first: Option<Fault>,
    retries: u32,
    backoff: Backoff,
    hops: u32,
    local_refusals: u32,
    /// Where an `ASK` has sent the next attempt.
    ask: Option<Arc<Node>>,
    /// See [`Miss::NotRunOn`].
    pinned: Option<(Fault, Arc<Site>)>,
}

/// Where an attempt goes.
pub(super) struct Target {
    pub(super) node: Arc<Node>,
    pub(super) asking: bool,
}

/// How a call goes on.
pub(super) enum Next {
    Again,
    /// Lua won't have it, for this reason. Bare, it gets the server's own answer.
    Bare(String),
}

impl Call<'_> {
    fn trouble(&mut self) -> &mut Trouble {
        self.trouble.get_or_insert_with(|| {
            let backoff = self.pool.env.settings.backoff();
            Box::new(Trouble {
                first: None,
                retries: 0,
                backoff,
                hops: 0,
                local_refusals: 0,
                ask: None,
                pinned: None,
            })
        })
    }

    /// Notes that commands were answered, so that their redirects don't count against the next.
    pub(super) fn progressed(&mut self) {
        if let Some(trouble) = &mut self.trouble {
            (trouble.hops, trouble.local_refusals) = (0, 0);
        }
    }

    /// Sends the next attempt where `target` was sent, if an `ASK` led there.
    pub(super) fn stay(&mut self, target: &Target) {
        if target.asking {
            self.trouble().ask = Some(target.node.clone());
        }
    }

    /// The node for `slot`, waiting for the slot map if there is none yet.
    pub(super) async fn target(&mut self, slot: Option<u16>) -> Result<Target, Box<Failure>> {
        let pool = self.pool;
        let target = loop {
            if let Some(node) = self.trouble.as_mut().and_then(|trouble| trouble.ask.take()) {
                break Target { node, asking: true };
            } else if let Some(node) = pool.router.primary_now(slot) {
                break Target { node: node.into_owned(), asking: false };
            }
            match clock::until(self.deadline, pool.router.primary(slot)).await {
                Some(Ok(node)) => break Target { node, asking: false },
                Some(Err(fault)) => {
                    self.attempts += 1;
                    self.retry(fault, Price::Backoff, pool.router.home()).await?;
                }
                None => return Err(self.end(Cause::Deadline.into(), false, pool.router.home())),
            }
        };
        match self.trouble.as_ref().and_then(|trouble| trouble.pinned.clone()) {
            Some((fault, site)) if !Arc::ptr_eq(&site, &target.node.site) => {
                let moved = Fault::new(
                    Cause::ReceiptLost,
                    "a failover and a slot move lie between the write and its settling",
                );
                self.trouble().first.get_or_insert(fault);
                Err(self.end(moved, true, &site))
            }
            _ => Ok(target),
        }
    }

    /// Deals with an attempt that got no reply. `keys` are those of the first command left.
    pub(super) async fn recover(
        &mut self,
        mut miss: Miss,
        target: &Target,
        keys: &[&[u8]],
    ) -> Result<Next, Box<Failure>> {
        let site = &*target.node.site;
        if let Miss::Refused(refusal) = miss {
            miss = match self.examine(*refusal, target, keys).await {
                Ok(next) => return Ok(next),
                Err(miss) => miss,
            };
        }
        let unknown = matches!(miss, Miss::Unknown { .. });
        match miss {
            Miss::NotRun(fault, price) => self.retry(fault, price, site).await?,
            Miss::NotRunOn(fault, successor) => {
                self.trouble().pinned = Some((fault.clone(), successor));
                self.retry(fault, Price::Free, site).await?;
            }
            Miss::Ended { fault, first } | Miss::Unknown { fault, first } => {
                if let Some(first) = first {
                    self.trouble().first.get_or_insert(first.into());
                }
                return Err(self.end(fault, unknown, site));
            }
            Miss::Answered(error) => {
                let redirect = self.pool.router.redirect(error.as_bytes(), site);
                match redirect.filter(|_| self.hop()) {
                    Some((node, ask)) => self.trouble().ask = ask.then_some(node),
                    None => {
                        site.place.suspect();
                        self.retry(Fault::new(Cause::Unavailable, error), Price::Budget, site)
                            .await?;
                    }
                }
            }
            Miss::Reroute | Miss::Refused(_) => {
                self.pool.router.detect();
                self.attempts = self.attempts.saturating_sub(1);
                if !self.hop() {
                    self.retry(
                        Fault::new(Cause::Unavailable, "the topology keeps changing"),
                        Price::Backoff,
                        site,
                    )
                    .await?;
                }
            }
        }
        Ok(Next::Again)
    }

    fn hop(&mut self) -> bool {
        let hops = &mut self.trouble().hops;
        *hops = (*hops + 1) % (MAX_HOPS + 1);
        *hops != 0
    }

    /// Finds what lies behind a refusal by the ledger or by Lua.
    async fn examine(
        &mut self,
        refusal: Refusal,
        target: &Target,
        keys: &[&[u8]],
    ) -> Result<Next, Miss> {
        let lasting = refusal.is_lasting();
        let Refusal { error, .. } = refusal;
        if is_transient(error.as_bytes()) {
            return Err(Miss::Answered(error));
        } else if lasting || !target.node.site.place.is_routed() {
            return Ok(Next::Bare(error));
        }
        // Lua's error for a key that has moved names no address, and a redirect is about the
        // ledger's slot. So ask where the keys are.
        self.pool.router.redirect(error.as_bytes(), &target.node.site);
        if let Some(elsewhere) = self.locate(target, keys).await? {
            return Err(Miss::Answered(elsewhere));
        }
        let about_slots = is_redirect(error.as_bytes())
            || ["non local", "cluster", "slot"].iter().any(|word| error.contains(word));
        self.stay(target);
        let trouble = self.trouble();
        trouble.local_refusals += 1;
        Ok(if about_slots && trouble.local_refusals <= MAX_LOCAL_REFUSALS {
            Next::Again
        } else {
            Next::Bare(error)
        })
    }

    /// The redirect or passing error that a bare read of `keys` gets, if it gets one.
    pub(super) async fn locate(
        &self,
        target: &Target,
        keys: &[&[u8]],
    ) -> Result<Option<String>, Miss> {
        if keys.is_empty() {
            return Ok(None);
        }
        let exists = [Command::new([&b"EXISTS"[..]].into_iter().chain(keys.iter().copied()))];
        let request = Request { asking: target.asking, ..Request::new(&exists, &Way::Read) };
        let reply = self.attempt(&target.node, request).await?;
        Ok(resp::error_text(&reply)
            .filter(|text| is_redirect(text) || is_transient(text))
            .map(plain_text))
    }

    /// Waits before the next attempt, or ends the call.
    async fn retry(&mut self, fault: Fault, price: Price, site: &Site) -> Result<(), Box<Failure>> {
        let (pool, max_retries) = (self.pool, self.options.max_retries);
        let trouble = self.trouble();
        let first = trouble.first.get_or_insert_with(|| fault.clone()).cause;
        if fault.cause.is_final() || trouble.retries >= max_retries {
            return Err(self.end(fault, false, site));
        }
        trouble.retries += 1;
        let delay = if price == Price::Free {
            Duration::ZERO
        } else {
            trouble.backoff.next().unwrap_or_default()
        };
        if clock::after(clock::now(), delay) >= self.deadline {
            return Err(self.end(Cause::Deadline.into(), false, site));
        } else if price == Price::Budget && !pool.pay_for_retry() {
            pool.env.observer.retries_denied.add(1);
            let mut failure = self.end(fault, false, site);
            failure.out_of_budget = true;
            return Err(failure);
        }
        pool.env.observer.retrying(&site.name(), self.attempts + 1, first, fault.cause, delay);
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        Ok(())
    }

    pub(super) fn end(&self, fault: Fault, unknown: bool, site: &Site) -> Box<Failure> {
        let trouble = self.trouble.as_deref();
        // Until the successor has taken the write, nothing shows that it still owns the keys.
        let unknown = unknown || trouble.is_some_and(|trouble| trouble.pinned.is_some());
        let first = trouble.and_then(|trouble| trouble.first.clone());
        Box::new(Failure { unknown, first, ..Failure::new(fault, self.attempts, site.name()) })
    }
}

/// The text of a reply that says "not here" or "not now".
pub(super) fn passing_error(frame: &[u8], node: &Node) -> Option<String> {
    let passes =
        |text: &&[u8]| is_transient(text) || (is_redirect(text) && node.site.place.is_routed());
    resp::error_text(frame).filter(passes).map(plain_text)
}
