//! The terms that a client can set for one call or transaction: an idempotency key, with
//! `REDONCE.ONCE` or `REDONCE.DEDUCT`, and a number of replicas, with `REDONCE.REPLICAS`.

use redonce_core::command::Command;
use redonce_engine::{Handle, stock::Order};

use super::stock;
use crate::protocol::{Denial, NoReply, frame, kinds};

/// What is to run on those terms.
pub(super) enum Work<'a> {
    Command(Command<'a>),
    Deduct(Order<'a>),
}

/// The way to Redis that `command` asks for, and what is to go that way.
pub(super) fn of_call<'a>(
    redis: &Handle,
    command: &Command<'a>,
) -> Result<(Handle, Work<'a>), Denial> {
    match (kinds::own_name(command).unwrap_or_default(), &command.args()[1..]) {
        ("once", [id, inner @ ..]) if !inner.is_empty() => {
            let inner = Command::new(inner.iter().copied());
            check_plain(redis, &inner, "an idempotency key")?;
            Ok((under(redis, id)?, Work::Command(inner)))
        }
        ("deduct", args) => {
            let (id, order) = stock::parse(args)?;
            Ok((under(redis, id)?, Work::Deduct(order)))
        }
        ("replicas", [count, inner @ ..]) if !inner.is_empty() => {
            let redis = with_replicas(redis, count)?;
            let inner = Command::new(inner.iter().copied());
            if let Some("once" | "deduct") = kinds::own_name(&inner) {
                return of_call(&redis, &inner);
            }
            check_plain(&redis, &inner, "its own number of replicas")?;
            Ok((redis.on_primary(), Work::Command(inner)))
        }
        (name, _) => Err(frame::rejection(frame::wrong_arity_text(format_args!("redonce.{name}")))),
    }
}

/// The way to Redis that the `queued` commands of a transaction ask for. One that watches or selects
/// goes on a `dedicated` connection.
pub(super) fn of_transaction(
    redis: &Handle,
    queued: &[Command<'_>],
    dedicated: bool,
) -> Result<Handle, NoReply> {
    let redis = match queued.iter().rev().find_map(kinds::transaction_replicas) {
        Some(count) => with_replicas(redis, count)?,
        None => redis.for_same_caller(),
    };
    let ids: Vec<_> = queued.iter().filter_map(kinds::transaction_id).collect();
    match ids[..] {
        [] => Ok(redis),
        [_] if dedicated => Err(frame::refusal("a transaction with an id can't WATCH or SELECT")),
        [id] => under(&redis, id),
        _ => Err(frame::refusal("a transaction can have only one id")),
    }
}

/// Only a plain command can have such a `term`.
fn check_plain(redis: &Handle, command: &Command<'_>, term: &str) -> Result<(), NoReply> {
    if !kinds::is_plain(command, redis.is_cluster()) {
        let name = frame::quoted(command.args()[0]);
        return Err(frame::refusal(format_args!("'{name}' can't have {term}")));
    }
    Ok(())
}

/// The way to Redis for a call with the idempotency key `id`.
fn under(redis: &Handle, id: &[u8]) -> Result<Handle, NoReply> {
    let id = str::from_utf8(id).map_err(|_| frame::refusal("the id must be UTF-8 text"))?;
    Ok(redis.idempotent(id).on_primary())
}

/// The same for one that waits for `count` replicas.
fn with_replicas(redis: &Handle, count: &[u8]) -> Result<Handle, NoReply> {
    let count = frame::number(count).and_then(|count| u8::try_from(count).ok());
    let count =
        count.ok_or_else(|| frame::refusal("the number of replicas must be from 0 to 255"))?;
    Ok(redis.with_replicas(count.into()))
}
