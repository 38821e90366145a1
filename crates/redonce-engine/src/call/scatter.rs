//! In a cluster: splits a pipeline by node, and puts the replies together again.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use redonce_core::{
    command::{Command, Flags},
    resp::{self, ErrorClass, Frames, write_bulk},
};

use super::{Call, CommandResult, check, overall, sequence, work::Destination};
use crate::{
    clock,
    error::{CallError, Cause, Reason},
    node::Node,
    route::Cursor,
    slot::slot,
};

/// How often a command that can do without a node looks whether that node has turned out to be down.
const DOWN_CHECK: Duration = Duration::from_millis(20);

/// A command, or its part for one slot.
struct Piece<'c> {
    command: Command<'c>,
    /// Where the keys of a part stand among those of the whole.
    positions: Vec<usize>,
}

pub(super) async fn run(
    call: &mut Call<'_>,
    commands: &[Command<'_>],
    answers: &mut [Option<CommandResult>],
) {
    // Some may have passed while the server was not yet known to be a cluster's.
    let ready = match commands.iter().try_for_each(|command| check(call.pool, command)) {
        Ok(()) => call.await_map(Destination::Slot(None)).await,
        Err(reason) => Err(call.fail(reason)),
    };
    let mut stopped = ready.err();
    let mut answers = answers.iter_mut();
    // What goes to every node keeps its order with everything else.
    for run in commands.chunk_by(|a, b| !a.is_for_every_node() && !b.is_for_every_node()) {
        let got = match (run, &stopped) {
            (_, Some(error)) => vec![Err(error.clone()); run.len()],
            ([one], _) if one.spec().name == "scan" => vec![scan(call, one).await],
            ([one], _) if one.is_for_every_node() => vec![on_every_node(call, one).await],
            _ => by_node(call, run).await,
        };
        stopped = overall(run, &got).map(|error| CallError { unknown: false, ..error }.into());
        for (got, answer) in got.into_iter().zip(&mut answers) {
            *answer = Some(got);
        }
    }
    call.latest = clock::now();
}

async fn by_node(call: &mut Call<'_>, commands: &[Command<'_>]) -> Vec<CommandResult> {
    let splits: Vec<_> = commands.iter().map(split).collect();

    // One sequence a node. All pieces of a slot are in the same one, so each key keeps its order.
    let router = &call.pool.router;
    let mut owners = BTreeMap::new();
    let mut groups: BTreeMap<usize, (Vec<usize>, Vec<Command<'_>>)> = BTreeMap::new();
    for (place, piece) in splits.iter().flatten().enumerate() {
        let owner =
            owners.entry(piece.command.keys().next().map(slot)).or_insert_with_key(|&slot| {
                router.primary_now(slot).map_or(0, |node| Arc::as_ptr(&node).addr())
            });
        let (places, group) = groups.entry(*owner).or_default();
        places.push(place);
        group.push(piece.command.clone());
    }
    let run = async |(places, group): (Vec<usize>, Vec<Command<'_>>)| {
        let (mut part, mut answers) = (call.fork(), vec![None; group.len()]);
        sequence::run(&mut part, &group, &mut answers, None).await;
        (places.into_iter().zip(answers), part)
    };
    let mut answers = BTreeMap::new();
    for (got, part) in join_all(groups.into_values().map(run)).await {
        answers.extend(got);
        (call.blocked, call.deadline) =
            (call.blocked | part.blocked, call.deadline.max(part.deadline));
    }

    let mut answers = answers.into_values();
    let gather = |(command, pieces): (_, &Vec<Piece<'_>>)| {
        merge(command, answers.by_ref().take(pieces.len()).flatten().collect(), pieces)
    };
    commands.iter().zip(&splits).map(gather).collect()
}

async fn on_every_node(call: &Call<'_>, command: &Command<'_>) -> CommandResult {
    let mut nodes = call.pool.router.primaries();
    if command.spec().has(Flags::REPLICAS_TOO) {
        nodes.extend(call.pool.router.all_replicas());
    }
    let answers = if command.spec().has(Flags::BEST_EFFORT) {
        on_those_that_are_up(call, &nodes, command).await
    } else {
        join_all(nodes.iter().map(|node| on_node(call, node, command))).await
    };
    merge(command, answers, &[])
}

/// The answers of the nodes that serve, or the failures if none does. Once one has answered, the
/// others have a command timeout.
pub(super) async fn on_those_that_are_up(
    call: &Call<'_>,
    nodes: &[Arc<Node>],
    command: &Command<'_>,
) -> Vec<CommandResult> {
    let ask = |(at, node)| async move { (at, on_node(call, node, command).await) };
    let mut asked: FuturesUnordered<_> = nodes.iter().enumerate().map(ask).collect();
    let mut awaited = BTreeMap::from_iter(nodes.iter().enumerate());
    let (mut served, mut failed, mut end) = (Vec::new(), Vec::new(), None);
    while !awaited.is_empty() {
        if let Ok(Some((at, answer))) = tokio::time::timeout(DOWN_CHECK, asked.next()).await {
            awaited.remove(&at);
            match &answer {
                Ok(reply) if !ErrorClass::of_reply(reply).is_some_and(ErrorClass::is_transient) => {
                    end.get_or_insert(clock::after(clock::now(), call.options.timeout));
                    served.push(answer);
                }
                _ => failed.push(answer),
            }
        }
        if let Some(end) = end
            && (clock::now() >= end || awaited.values().all(|node| node.server.health.is_down()))
        {
            break;
        }
    }
    if served.is_empty() { failed } else { served }
}

async fn on_node(call: &Call<'_>, node: &Arc<Node>, command: &Command<'_>) -> CommandResult {
    let tag = node.server.locator.ledger_tag().filter(|_| node.server.routed);
    let destination = Destination::Node(node, tag.map(|tag| slot(tag.as_bytes())));
    sequence::run_at(&mut call.fork(), destination, command).await
}

/// Walks the primaries one after another, behind one cursor.
async fn scan(call: &Call<'_>, command: &Command<'_>) -> CommandResult {
    let number = |text: &[u8]| str::from_utf8(text).ok()?.parse::<u64>().ok();
    let router = &call.pool.router;
    // In this order, so that a map which changes in between starts the walk again.
    let (fingerprint, nodes) = (router.fingerprint(), router.primaries());
    let given = command.args().get(1).and_then(|cursor| number(cursor));
    let Some(mut cursor) = Cursor::decode(given.unwrap_or(0), fingerprint, nodes.len()) else {
        let advice = "slots kept moving during the SCAN, so it would miss keys: start it again";
        return Err(call.fail(Reason::refused(advice)));
    };
    let node = nodes.get(cursor.node).ok_or_else(|| call.fail(Cause::Unavailable))?;

    let (own, mut args) = (cursor.own.to_string(), command.args().to_vec());
    if given.is_some() {
        args[1] = own.as_bytes();
    }
    let reply = on_node(call, node, &Command::new(args)).await?;
    let mut parts = resp::elements(&reply).into_iter().flatten();
    let (Some(own), Some(keys)) =
        (parts.next().and_then(|own| number(resp::blob(&own)?)), parts.next())
    else {
        return Ok(reply);
    };

    cursor.own = own;
    cursor.node += usize::from(own == 0);
    let next = if cursor.node < nodes.len() {
        let too_large = || call.fail(Reason::refused("the node's SCAN cursor is too large"));
        cursor.encode(fingerprint).ok_or_else(too_large)?
    } else {
        // A `SCAN` gets no redirect, so nothing else need have shown that the map is old.
        let end = call.deadline.min(clock::after(clock::now(), call.options.timeout));
        clock::until(end, router.check_map_with(node)).await;
        if router.fingerprint() == fingerprint { 0 } else { cursor.encode_outdated() }
    };
    let mut out = b"*2\r\n".to_vec();
    write_bulk(&mut out, next.to_string().as_bytes());
    out.extend_from_slice(&keys);
    Ok(out.into())
}

/// One piece for each slot if `command` can be split, else itself.
fn split<'c>(command: &Command<'c>) -> Vec<Piece<'c>> {
    let args = command.args();
    if !command.spec().has(Flags::SPLITS) || args.len() <= 2 {
        return vec![Piece { command: command.clone(), positions: Vec::new() }];
    }
    let mut by_slot: BTreeMap<u16, Vec<usize>> = BTreeMap::new();
    for (position, key) in args[1..].iter().enumerate() {
        by_slot.entry(slot(key)).or_default().push(position);
    }
    let piece = |positions: Vec<usize>| Piece {
        command: Command::new([args[0]].into_iter().chain(positions.iter().map(|at| args[at + 1]))),
        positions,
    };
    by_slot.into_values().map(piece).collect()
}

/// The reply that one server would have given.
fn merge(
    command: &Command<'_>,
    answers: Vec<CommandResult>,
    pieces: &[Piece<'_>],
) -> CommandResult {
    if let Some(error) = overall(&vec![command.clone(); answers.len()], &answers) {
        return Err(Box::new(error));
    }
    let mut replies: Vec<_> = answers.into_iter().flatten().collect();
    // Nodes with no script to kill or no key to draw count only if all are so.
    let has_none = |reply: &Bytes| match command.spec().name {
        "script|kill" | "function|kill" => ErrorClass::of_reply(reply) == Some(ErrorClass::NotBusy),
        "randomkey" => matches!(&reply[..], b"$-1\r\n" | b"_\r\n"),
        _ => false,
    };
    if !replies.iter().all(has_none) {
        replies.retain(|reply| !has_none(reply));
    }
    let error = replies.iter().find(|reply| resp::error_text(reply).is_some());
    let first = error
        .or(replies.first())
        .cloned()
        .unwrap_or(Bytes::from_static(b"-CLUSTERDOWN no primary is known\r\n"));
    if error.is_some() || replies.len() <= 1 {
        return Ok(first);
    }
    let numbers = replies.iter().filter_map(|reply| resp::integer(reply));
    let lists = replies.iter().filter_map(resp::elements);

    let items: Vec<Bytes> = match command.spec().name {
        "del" | "exists" | "unlink" | "touch" | "dbsize" => {
            return Ok(integer(numbers.sum()));
        }
        "randomkey" => return Ok(fastrand::choice(&replies).cloned().unwrap_or(first)),
        "wait" => return Ok(integer(numbers.min().unwrap_or(0))),
        "keys" | "pubsub|shardchannels" => lists.flatten().collect(),
        "pubsub|shardnumsub" => by_column(lists, i64::saturating_add),
        "mget" => {
            let placed: BTreeMap<_, _> =
                pieces.iter().flat_map(|it| &it.positions).zip(lists.flatten()).collect();
            placed.into_values().collect()
        }
        "script|exists" | "waitaof" => by_column(lists, i64::min),
        _ => return Ok(first),
    };
    Ok(resp::array(&items))
}

/// The first of `lists`, where each number is combined with those at its place in the others.
fn by_column(mut lists: impl Iterator<Item = Frames>, combine: fn(i64, i64) -> i64) -> Vec<Bytes> {
    let mut merged: Vec<_> = lists.next().into_iter().flatten().collect();
    for list in lists {
        for (kept, item) in merged.iter_mut().zip(list) {
            if let (Some(a), Some(b)) = (resp::integer(kept), resp::integer(&item)) {
                *kept = integer(combine(a, b));
            }
        }
    }
    merged
}

fn integer(number: i64) -> Bytes {
    format!(":{number}\r\n").into()
}
