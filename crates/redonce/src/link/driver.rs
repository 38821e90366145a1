//! The task that runs a link: it reads, keeps time, dials and writes, in that order.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use redonce_core::ledger::Ledger;
use tokio::time::Sleep;

use super::{
    Kind, Life, Link, Miss, Price, State,
    dialler::Dialler,
    pace,
    send::Draft,
    settle,
    table::{Slot, Stage, Table},
    wire::{End, Outbox, Wire},
};
use crate::{Cause, clock, error::Fault};

/// How often a retired wire checks whether anyone still wants its replies.
const DRAIN_CHECK: Duration = Duration::from_millis(100);
/// From this much idleness on, the server may have closed the connection unnoticed.
const IDLE: Duration = Duration::from_micros(250);

/// A wire that takes no more requests. It is still read, since a late reply is the best answer.
struct Retired {
    wire: Wire,
    price: Price,
}

pub(super) struct Driver {
    link: Arc<Link>,
    live: Option<Wire>,
    retired: Vec<Retired>,
    dialler: Dialler,
    /// The ledger of a lost connection with nothing in doubt, to delete through the next one.
    leftover: Option<Ledger>,
    connected_before: bool,
    /// How many attempts the link had at the end of the last turn.
    callers: usize,
    draft: Draft,
    outbox: Outbox,
    timer: Option<Pin<Box<Sleep>>>,
    /// When the timer fires.
    alarm: Option<Instant>,
    stopped: bool,
}

impl Future for Driver {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = &mut *self;
        let now = clock::now();
        let due = this.alarm.take_if(|alarm| *alarm <= now).is_some();
        // Before anything is declared late, every reply that has arrived is read.
        let mut again = this.receive(cx, (!due).then(|| pace::to_wake(this.callers)), now);
        if due && this.live.as_mut().is_some_and(|wire| wire.has_stalled(now)) {
            this.retire(End::Stalled, now);
        }
        again |= this.connect(cx, now);
        again |= this.send(cx, due, now);
        this.conclude(cx, again, now)
    }
}

impl Driver {
    pub(super) fn new(link: Arc<Link>) -> Self {
        Self {
            link,
            live: None,
            retired: Vec::new(),
            dialler: Dialler::default(),
            leftover: None,
            connected_before: false,
            callers: 0,
            draft: Draft::default(),
            outbox: Outbox::default(),
            timer: None,
            alarm: None,
            stopped: false,
        }
    }

    /// Says whether there is more to read at once. Without a limit, it reads all that has arrived.
    fn receive(&mut self, cx: &mut Context<'_>, limit: Option<usize>, now: Instant) -> bool {
        let Self { link, live, retired, outbox, .. } = self;
        let more = live.as_mut().map(|wire| wire.receive(cx, limit, &link.site, outbox));
        if !outbox.results.is_empty() {
            link.site.served();
            if link.site.env.config.gathers {
                live.iter_mut().for_each(Wire::time_round_trip);
            }
        }
        retired.retain_mut(|Retired { wire, price }| {
            let (time, fault) = match wire.receive(cx, None, &link.site, outbox) {
                Ok(_) => (Some(now), Cause::CommandTimeout.into()),
                Err(end) => (None, end.fault()),
            };
            let State { table, turn, .. } = &mut *link.state.lock();
            *turn = Some(now);
            outbox.deliver(table);
            let keep = wire.give_up(time, &fault, *price, table, outbox) && time.is_some();
            if !keep {
                wire.conn.discard_unsent();
            }
            keep
        });
        more.unwrap_or(Ok(false)).unwrap_or_else(|end| {
            self.retire(end, now);
            true
        })
    }

    /// However many calls it catches, the breaker hears of one failure.
    fn retire(&mut self, end: End, now: Instant) {
        let Some(mut wire) = self.live.take() else { return };
        let (site, fault) = (&self.link.site, end.fault());
        let price = match end {
            End::Demoted => {
                site.demoted();
                Price::Free
            }
            _ if wire.is_busy() => site.lost(&fault),
            _ => Price::Free,
        };
        match wire.served {
            true => self.dialler = Dialler::default(),
            false => self.dialler.slow_down(now),
        }

        let mut state = self.link.state.lock();
        self.outbox.deliver(&mut state.table);
        let doubt = wire.retire(&fault, price, &mut state.table, &mut self.outbox);
        let time = (!matches!(end, End::Broken(_))).then_some(now);
        match wire.give_up(time, &fault, price, &mut state.table, &mut self.outbox)
            && time.is_some()
        {
            true => self.retired.push(Retired { wire, price }),
            false => wire.conn.discard_unsent(),
        }
        drop(state);
        match doubt {
            Some(doubt) if doubt.batches.is_empty() => self.leftover = Some(doubt.ledger),
            Some(doubt) => settle::start(&self.link, doubt),
            None => {}
        }
    }

    /// Says whether there is a new connection, which has yet to be read.
    fn connect(&mut self, cx: &mut Context<'_>, now: Instant) -> bool {
        let Poll::Ready(dialled) = self.dialler.poll(cx) else { return false };
        let site = &self.link.site;
        match dialled {
            Ok(conn) => {
                if std::mem::replace(&mut self.connected_before, true) {
                    site.env.observer.reconnected(site.name());
                }
                let wire = self.live.insert(Wire::new(conn, now));
                self.leftover.take().inspect(|ledger| wire.delete(ledger, site, now));
            }
            Err(fault) => {
                self.dialler.slow_down(now);
                let mut caught = false;
                self.link.state.lock().table.sweep(&mut self.outbox.wakers, |slot| {
                    slot.met.get_or_insert(fault.cause);
                    let fails = matches!(slot.stage, Stage::Queued)
                        && !matches!(slot.job.kind, Kind::Settle);
                    caught |= fails;
                    fails.then(|| Miss::NotRun(fault.clone(), Price::Backoff))
                });
                site.unreachable(&fault, caught);
            }
        }
        self.live.is_some()
    }

    /// Writes one slice, and says whether another may be ready.
    fn send(&mut self, cx: &mut Context<'_>, due: bool, now: Instant) -> bool {
        let Self { link, live, draft, outbox, .. } = self;
        let flushed = live.as_mut().map(|wire| wire.conn.poll_flush(cx));

        let mut state = link.state.lock();
        state.turn = Some(now);
        outbox.deliver(&mut state.table);
        if due && state.table.next_deadline.is_some_and(|next| next <= now) {
            let late = |slot: &mut Slot| {
                (slot.job.deadline <= now).then(|| slot.abandoned(Cause::Deadline.into()))
            };
            state.table.sweep(&mut outbox.wakers, late);
        }
        if std::mem::take(&mut state.superseded) {
            drop(state);
            self.supersede(now);
            return true;
        }
        let written = match (live, flushed) {
            (Some(wire), Some(Poll::Ready(Ok(())))) if wire.gathers(&state.table) => Ok(()),
            (Some(wire), Some(Poll::Ready(Ok(())))) => {
                // A bare write into a closed connection would be Unknown for nothing.
                let wary = wire.flights.is_empty()
                    && state.table.front().is_some_and(|(_, slot)| {
                        matches!(slot.job.kind, Kind::Bare) || now - wire.last_sent >= IDLE
                    });
                if wary && !wire.conn.is_quiet() {
                    Err(std::io::ErrorKind::ConnectionReset.into())
                } else {
                    wire.fill(&mut state.table, draft, &link.site, outbox, now);
                    if wire.conn.out.is_empty() {
                        return false;
                    }
                    let more = state.table.front().is_some() || state.life != Life::Open;
                    drop(state);
                    wire.last_sent = now;
                    return match wire.conn.poll_flush(cx) {
                        Poll::Ready(Ok(())) => more,
                        Poll::Pending => false,
                        Poll::Ready(Err(error)) => self.write_failed(error, now),
                    };
                }
            }
            (_, Some(Poll::Ready(result))) => result,
            _ => Ok(()),
        };
        drop(state);
        written.is_err_and(|error| self.write_failed(error, now))
    }

    fn write_failed(&mut self, error: std::io::Error, now: Instant) -> bool {
        self.retire(End::broken(error), now);
        true
    }

    fn supersede(&mut self, now: Instant) {
        self.retire(End::Demoted, now);
        self.dialler = Dialler::default();
        let queued = |slot: &mut Slot| matches!(slot.stage, Stage::Queued).then_some(Miss::Reroute);
        self.link.state.lock().table.sweep(&mut self.outbox.wakers, queued);
    }

    /// Wakes the callers that have results, and arranges the driver's own next turn.
    fn conclude(&mut self, cx: &mut Context<'_>, mut again: bool, now: Instant) -> Poll<()> {
        let Self { link, live, retired, dialler, outbox, .. } = self;
        let mut state = link.state.lock();
        outbox.deliver(&mut state.table);
        let queued = state.table.front().is_some();
        self.callers = state.table.len();

        let mut next_dial = None;
        match live {
            // Something came while the lock was released. If it can't be sent, a reply will wake us.
            Some(wire) => again |= wire.can_send(&mut state.table),
            None if queued && !dialler.is_dialling() => {
                next_dial = dialler.start(&link.site, state.table.has_callers(), now);
                again |= next_dial.is_none();
            }
            None => {}
        }
        if state.life != Life::Open && is_finished(&mut state, live, &mut again, link, now) {
            (state.driven, self.stopped) =
                (state.life == Life::Aborted, state.life != Life::Aborted);
            drop(state);
            outbox.wakers.drain(..).for_each(Waker::wake);
            return Poll::Ready(());
        }

        // The woken callers will queue more. Taking our turn after theirs makes that one slice.
        again |= outbox.wakers.len() > 1 || state.superseded;
        if !again {
            state.driver = Some(cx.waker().clone());
        }
        let wires = live.iter().chain(retired.iter().map(|retired| &retired.wire));
        let alarm = (wires.filter_map(|wire| wire.next_expiry))
            .chain(state.table.next_deadline)
            .chain(next_dial)
            .chain((!retired.is_empty()).then(|| now + DRAIN_CHECK))
            .min();
        drop(state);

        outbox.wakers.drain(..).for_each(Waker::wake);
        if let Some(alarm) = alarm.filter(|&alarm| self.alarm.is_none_or(|set| alarm < set)) {
            let timer =
                self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(alarm.into())));
            timer.as_mut().reset(alarm.into());
            self.alarm = Some(alarm);
            // Unconstrained, or a spent budget would leave the timer without our waker.
            again |= Pin::new(&mut tokio::task::unconstrained(timer)).poll(cx).is_ready();
        }
        if again {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

/// Whether a closing link has nothing left to do. Its last act is to delete its ledger.
fn is_finished(
    state: &mut State,
    live: &mut Option<Wire>,
    again: &mut bool,
    link: &Link,
    now: Instant,
) -> bool {
    if state.life == Life::Aborted {
        return true;
    }
    let busy = live.as_ref().is_some_and(|wire| !wire.flights.is_empty());
    if busy || state.settlers > 0 || state.table.has_callers() {
        return false;
    }
    let Some(wire) = live.as_mut().filter(|wire| wire.ledger.is_some()) else { return true };
    wire.delete_ledger(&link.site, now);
    *again = true;
    false
}

impl Outbox {
    #[inline]
    fn deliver(&mut self, table: &mut Table) {
        for ticket in self.unsent.drain(..) {
            table.waiting(ticket).into_iter().for_each(|slot| slot.stage = Stage::Queued);
        }
        for (ticket, result) in self.results.drain(..) {
            self.wakers.extend(table.finish(ticket, result));
        }
        if let Some(miss) = self.no_ledger.take() {
            table.sweep(&mut self.wakers, |slot| {
                matches!((&slot.stage, &slot.job.kind), (Stage::Queued, Kind::Protected))
                    .then(|| miss.clone())
            });
        }
    }
}

/// After an abort, or when the runtime goes away, nobody is left waiting. The next attempt starts
/// a new driver on its own runtime.
impl Drop for Driver {
    fn drop(&mut self) {
        if self.stopped {
            return;
        }
        let mut state = self.link.state.lock();
        let fault = match state.life {
            Life::Aborted => Cause::Closed.into(),
            _ => Fault::new(Cause::ConnectionLost, "its runtime stopped"),
        };
        state.table.sweep(&mut self.outbox.wakers, |slot| Some(slot.abandoned(fault.clone())));
        (state.driven, state.driver) = (false, None);
        drop(state);
        self.outbox.wakers.drain(..).for_each(Waker::wake);
    }
}
