//! In a cluster: splits a pipeline by node, and puts the replies together again.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use futures_util::future::join_all;
use redonce_core::{
    command::{Command, Flags},
    resp::{self, write_bulk, write_header},
};

use super::{Answer, Call, check, overall};
use crate::{pool::Node, route::slot};

/// A cursor over the cluster is a node's cursor times this, plus the node's number.
const CURSOR_NODES: u64 = 1024;

/// What one command became: for each part, its place among all parts and the positions of its keys.
type Parts = Vec<(usize, Vec<usize>)>;

impl Call<'_> {
    pub(super) async fn scatter(&mut self, commands: &[Command<'_>]) -> Vec<Answer> {
        let checked = commands.iter().try_for_each(|command| check(self.pool, command));
        let ready = match checked {
            Ok(()) => self.target(None).await,
            Err(fault) => Err(self.fail(fault)),
        };
        if let Err(failure) = ready {
            return vec![Err(failure); commands.len()];
        }
        // What goes to every node keeps its order with everything else.
        let router = &self.pool.router;
        let mut answers = Vec::with_capacity(commands.len());
        for run in commands.chunk_by(|a, b| !router.may_scatter(a) && !router.may_scatter(b)) {
            if let Some(mut failure) = overall(commands, &answers) {
                failure.unknown = false;
                answers.resize(commands.len(), Err(Box::new(failure)));
                break;
            }
            match run {
                [scan] if scan.spec().name == "scan" => answers.push(self.scan(scan).await),
                [command] if router.may_scatter(command) => {
                    answers.push(self.on_every_node(command).await)
                }
                _ => answers.extend(self.by_node(run).await),
            }
        }
        answers
    }

    async fn by_node(&mut self, commands: &[Command<'_>]) -> Vec<Answer> {
        let mut pieces = Vec::new();
        let splits: Vec<_> = commands.iter().map(|command| split(command, &mut pieces)).collect();

        // One sequence a node. All pieces of a slot are in the same one, so each key keeps its order.
        let router = &self.pool.router;
        let mut owners = BTreeMap::new();
        let mut groups: BTreeMap<usize, (Vec<usize>, Vec<Command<'_>>)> = BTreeMap::new();
        for (place, piece) in pieces.iter().enumerate() {
            let owner = owners.entry(piece.keys().next().map(slot)).or_insert_with_key(|&slot| {
                router.primary_now(slot).map_or(0, |node| Arc::as_ptr(&node).addr())
            });
            let (places, group) = groups.entry(*owner).or_default();
            places.push(place);
            group.push(piece.clone());
        }
        let run = async |(places, group): (Vec<usize>, Vec<Command<'_>>)| {
            let mut part = self.fork();
            let answers = part.sequence(&group, None, None).await.unwrap_or_default();
            (places.into_iter().zip(answers), part.blocked)
        };
        let mut answers = BTreeMap::new();
        for (part, blocked) in join_all(groups.into_values().map(run)).await {
            answers.extend(part);
            self.blocked |= blocked;
        }

        let gather = |(command, parts): (&Command<'_>, Parts)| {
            let (places, positions): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
            let answers = places.iter().filter_map(|place| answers.remove(place)).collect();
            merge(command, answers, &positions)
        };
        commands.iter().zip(splits).map(gather).collect()
    }

    async fn on_every_node(&self, command: &Command<'_>) -> Answer {
        let nodes = self.pool.router.primaries();
        merge(command, join_all(nodes.iter().map(|node| self.on(node, command))).await, &[])
    }

    async fn on(&self, node: &Arc<Node>, command: &Command<'_>) -> Answer {
        let answers = self.fork().sequence(std::slice::from_ref(command), Some(node), None).await;
        answers
            .and_then(|mut answers| answers.pop())
            .unwrap_or_else(|| Err(self.fail(crate::Cause::Unavailable)))
    }

    /// Walks the primaries one after another, behind one cursor.
    async fn scan(&self, command: &Command<'_>) -> Answer {
        let number = |text: &[u8]| str::from_utf8(text).ok()?.parse::<u64>().ok();
        let nodes = self.pool.router.primaries();
        let cursor = command.args().get(1).and_then(|cursor| number(cursor));
        let index = cursor.unwrap_or(0) % CURSOR_NODES;
        let Some(node) = nodes.get(index as usize) else {
            return Ok(Bytes::from_static(b"*2\r\n$1\r\n0\r\n*0\r\n"));
        };

        let own = cursor.map(|cursor| (cursor / CURSOR_NODES).to_string());
        let mut args = command.args().to_vec();
        if let Some(own) = &own {
            args[1] = own.as_bytes();
        }
        let reply = self.on(node, &Command::new(args)).await?;
        let mut parts = resp::elements(&reply).into_iter().flatten();
        let (Some(own), Some(keys)) =
            (parts.next().and_then(|own| number(resp::blob(&own)?)), parts.next())
        else {
            return Ok(reply);
        };
        let next = if own == 0 {
            (index + 1) % nodes.len() as u64
        } else {
            own.wrapping_mul(CURSOR_NODES) + index
        };
        let mut out = b"*2\r\n".to_vec();
        write_bulk(&mut out, next.to_string().as_bytes());
        out.extend_from_slice(&keys);
        Ok(out.into())
    }
}

/// Appends the pieces of `command`: one for each slot if it can be split, else itself.
fn split<'c>(command: &Command<'c>, pieces: &mut Vec<Command<'c>>) -> Parts {
    let args = command.args();
    if !command.spec().has(Flags::SPLITS) || args.len() <= 2 {
        pieces.push(command.clone());
        return vec![(pieces.len() - 1, Vec::new())];
    }
    let mut by_slot: BTreeMap<u16, Vec<usize>> = BTreeMap::new();
    for (position, key) in args[1..].iter().enumerate() {
        by_slot.entry(slot(key)).or_default().push(position);
    }
    let piece = |positions: Vec<usize>| {
        pieces.push(Command::new(
            [args[0]].into_iter().chain(positions.iter().map(|at| args[at + 1])),
        ));
        (pieces.len() - 1, positions)
    };
    by_slot.into_values().map(piece).collect()
}

/// The reply that one server would have given.
fn merge(command: &Command<'_>, answers: Vec<Answer>, positions: &[Vec<usize>]) -> Answer {
    if let Some(failure) = overall(&vec![command.clone(); answers.len()], &answers) {
        return Err(Box::new(failure));
    }
    let replies: Vec<_> = answers.into_iter().flatten().collect();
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
    let integer = |number: Option<i64>| Bytes::from(format!(":{}\r\n", number.unwrap_or(0)));
    let items: Vec<Bytes> = match command.spec().name {
        "del" | "exists" | "unlink" | "touch" | "dbsize" => {
            return Ok(integer(Some(numbers.sum())));
        }
        "wait" => return Ok(integer(numbers.min())),
        "keys" => lists.flatten().collect(),
        "mget" => {
            let placed: BTreeMap<_, _> = positions.iter().flatten().zip(lists.flatten()).collect();
            placed.into_values().collect()
        }
        "script|exists" | "waitaof" => {
            let rows: Vec<Vec<_>> =
                lists.map(|list| list.filter_map(|item| resp::integer(&item)).collect()).collect();
            let width = rows.first().map_or(0, Vec::len);
            (0..width)
                .map(|at| integer(rows.iter().filter_map(|row| row.get(at).copied()).min()))
                .collect()
        }
        _ => return Ok(first),
    };
    let mut out = Vec::new();
    write_header(&mut out, b'*', items.len());
    items.iter().for_each(|item| out.extend_from_slice(item));
    Ok(out.into())
}
