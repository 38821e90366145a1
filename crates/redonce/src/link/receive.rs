//! Matches replies to flights.

use std::{
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll},
};

use bytes::Bytes;
use redonce_core::{
    ledger::{Answer, BatchId, Refusal},
    resp,
};

use super::{
    Miss,
    pace::BATCHED_IN_A_TURN,
    table::Ticket,
    wire::{Cargo, End, Flight, Outbox, Phase, Wire},
};
use crate::{
    Cause,
    error::{Fault, is_read_only},
    pool::Site,
};

/// Past this, the server is evicting each ledger as soon as it is opened.
const MAX_STILLBORN: u32 = 8;

impl Wire {
    /// Reads replies until `limit` attempts have theirs, and says whether it stopped for that.
    /// It stops sooner after large batches.
    pub(super) fn receive(
        &mut self,
        cx: &mut Context<'_>,
        limit: Option<usize>,
        site: &Site,
        outbox: &mut Outbox,
    ) -> Result<bool, End> {
        let (most, mut batched) = (limit.unwrap_or(usize::MAX), 0);
        while outbox.results.len() < most {
            // Most replies are of this kind, and need none of the checks below.
            if let Some(&Flight { cargo: Cargo::Call(ticket, 1), .. }) = self.flights.front()
                && self.partial.is_empty()
                && let Some(frame) = self.conn.short_frame()
            {
                self.flights.pop_front();
                self.served = true;
                outbox.results.push((ticket, Ok(frame)));
                continue;
            }
            let Poll::Ready(frame) = self.conn.poll_frame(cx) else { return Ok(false) };
            let frame = frame.map_err(End::broken)?;
            if frame.starts_with(b">") {
                continue;
            }
            let demoted = resp::error_text(&frame).is_some_and(says_demoted);
            if let Some(Flight { cargo: Cargo::Batch(_, tickets), .. }) = self.flights.front() {
                batched += tickets.len();
            }
            self.accept(frame, site, outbox)?;
            if demoted && self.in_doubt.is_none() && !site.replica {
                return Err(End::Demoted);
            }
            if limit.is_some() && batched >= BATCHED_IN_A_TURN {
                break;
            }
        }
        Ok(true)
    }

    #[inline(never)]
    fn accept(&mut self, frame: Bytes, site: &Site, outbox: &mut Outbox) -> Result<(), End> {
        let Some(flight) = self.flights.front_mut() else {
            return Err(End::Broken(Fault::new(Cause::ConnectionLost, "a reply to no request")));
        };
        match &mut flight.cargo {
            Cargo::Call(ticket, 1) if self.partial.is_empty() => {
                self.served = true;
                outbox.results.push((*ticket, Ok(frame)));
            }
            Cargo::Call(ticket, left) => {
                self.partial.extend_from_slice(&frame);
                *left -= 1;
                if *left > 0 {
                    return Ok(());
                }
                self.served = true;
                outbox.results.push((*ticket, Ok(std::mem::take(&mut self.partial).freeze())));
            }
            Cargo::Batch(id, tickets) => {
                let answer = Answer::of(&frame);
                if let Answer::Unclear = answer {
                    // Left in flight, so that the ledger decides.
                    let error =
                        String::from_utf8_lossy(resp::error_text(&frame).unwrap_or_default());
                    let fault =
                        Fault::new(Cause::ConnectionLost, format_args!("a batch failed: {error}"));
                    return Err(End::Broken(fault));
                }
                let (id, tickets) = (*id, std::mem::take(tickets));
                self.accept_batch(id, tickets, answer, site, outbox);
            }
            Cargo::Opening => match (resp::error_text(&frame), &mut self.ledger) {
                (None, Some((_, phase))) => *phase = Phase::Live,
                (Some(error), Some(_)) => {
                    self.ledger = None;
                    outbox.no_ledger = Some(refused(Refusal::new(error, "eval"), site));
                }
                (_, None) => {}
            },
            Cargo::Chore => {}
        }
        self.flights.pop_front();
        Ok(())
    }

    fn accept_batch(
        &mut self,
        id: BatchId,
        tickets: Vec<Ticket>,
        answer: Answer,
        site: &Site,
        outbox: &mut Outbox,
    ) {
        self.served = true;
        if let Some(in_doubt) = &self.in_doubt {
            in_doubt.fetch_sub(1, Relaxed);
        }
        let mut first_refusal = false;
        if let Some((ledger, phase)) = &mut self.ledger {
            ledger.answered(id);
            if !matches!(answer, Answer::Ran(_)) {
                first_refusal = std::mem::replace(phase, Phase::Spent) != Phase::Spent;
            }
        }
        let miss = match answer {
            Answer::Ran(mut replies) => {
                self.stillborn = 0;
                let lost = || Miss::unknown(Cause::ReceiptLost, None).into();
                let results =
                    tickets.into_iter().map(|ticket| (ticket, replies.next().ok_or_else(lost)));
                return outbox.results.extend(results);
            }
            Answer::Refused(refusal) => refused(refusal, site),
            _ if self.in_doubt.is_some() => Miss::Reroute,
            _ if self.stillborn >= MAX_STILLBORN => {
                Miss::refused("the server evicts each ledger at once")
            }
            _ => {
                self.stillborn += u32::from(first_refusal);
                outbox.unsent.extend(&tickets);
                return self.reissue.extend(tickets);
            }
        };
        outbox.results.extend(tickets.into_iter().map(|ticket| (ticket, Err(miss.clone().into()))));
    }
}

fn refused(refusal: Refusal, site: &Site) -> Miss {
    if refusal.is_lasting() {
        site.suspend_ledger(&refusal);
    }
    Miss::Refused(Box::new(refusal))
}

fn says_demoted(error: &[u8]) -> bool {
    is_read_only(Refusal::new(error, "").error.as_bytes())
}
