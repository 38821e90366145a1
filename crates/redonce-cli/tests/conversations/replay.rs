//! Judges a run with faults: a direct run of just the commands that were answered, and of some
//! that were called Unknown, must give the same replies and the same data.

use crate::{
    compare::{Comparison, Difference, Verdict},
    conversation::{Command, Conversation, Step},
    reply::Reply,
    side::{Transcript, is_failure},
};

/// What the proxy's reply claims of a command.
#[derive(Clone, Copy, PartialEq)]
enum Claim {
    Answered,
    /// It failed, but is replayed: its client asked for a state, or for a whole transaction, and
    /// what was answered after it must not have run without that.
    Asked,
    NotExecuted,
    Unknown,
}

/// `disconnects` says that the listener closes a connection in place of `-NOTEXECUTED`.
pub(crate) fn explain(
    conversation: &Conversation,
    ours: &Transcript,
    disconnects: bool,
    mut run_directly: impl FnMut(&Conversation) -> Transcript,
) -> Verdict {
    let claims = claims(conversation, ours, disconnects);
    let unknown = claims.iter().flatten().filter(|&&claim| claim == Claim::Unknown).count();
    let mut nearest: Option<Difference> = None;
    for ran in guesses(unknown) {
        let (replay, expected) = replay(conversation, ours, &claims, ran);
        let direct = run_directly(&replay);
        let mut comparison = Comparison::new(conversation, true);
        let commands = replay.steps.iter().flat_map(|step| &step.commands);
        let verdict = commands
            .zip(direct.steps.iter().flat_map(|heard| &heard.replies))
            .zip(expected)
            .try_for_each(|((command, direct), ours)| {
                ours.map_or(Ok(()), |ours| comparison.replies(command, direct, ours))
            })
            .and_then(|()| comparison.finish(&direct, ours));
        match verdict {
            Ok(listed) => return Ok(listed),
            Err(found) if nearest.as_ref().is_some_and(|best| best.agreed >= found.agreed) => {}
            Err(found) => nearest = Some(found),
        }
    }
    let mut difference = nearest.expect("there is always a guess");
    for heard in &ours.steps {
        let replies: Vec<_> = heard.replies.iter().take(24).map(Reply::kind).collect();
        difference.details += &format!("\n  heard:   {}", replies.join("; "));
    }
    Err(difference)
}

/// For each step, a claim for each command.
fn claims(conversation: &Conversation, ours: &Transcript, disconnects: bool) -> Vec<Vec<Claim>> {
    // For each client that has asked for a transaction, whether a part of it has failed.
    let mut transactions = [None::<bool>; 2];
    let mut all = Vec::new();
    for (step, heard) in conversation.steps.iter().zip(&ours.steps) {
        let transaction = &mut transactions[step.client];
        let answers = || step.commands.iter().zip(&heard.replies);
        // A client takes a bare close for leave to send the whole write again.
        let resent = disconnects
            && heard.replies.contains(&Reply::Closed)
            && !answers().any(|(command, reply)| command.name == "quit" && reply.starts_with("+"))
            && !heard.replies.iter().any(is_failure)
            && step
                .commands
                .iter()
                .flat_map(|command| &command.words)
                .map(|word| word.len() + 8)
                .sum::<usize>()
                < 16_384;
        let claim = |(command, reply): (&Command, &Reply)| {
            let (failed, exec) = (is_failure(reply), command.name == "exec");
            let claim = match reply {
                // A worker whose pop is lost is closed, as it would be directly.
                Reply::Closed if disconnects && command.pops_blocking() => Claim::Unknown,
                Reply::Closed => Claim::NotExecuted,
                _ if resent => Claim::NotExecuted,
                // A subscription that failed is not there, as after a server's own error.
                _ if failed && command.name.ends_with("subscribe") && transaction.is_none() => {
                    Claim::NotExecuted
                }
                _ if failed && !exec && (command.sets_state() || transaction.is_some()) => {
                    Claim::Asked
                }
                _ if reply.starts_with("-UNKNOWN") => Claim::Unknown,
                _ if failed => Claim::NotExecuted,
                _ if exec && *transaction == Some(true) && reply.starts_with("-EXECABORT") => {
                    Claim::NotExecuted
                }
                _ => Claim::Answered,
            };
            let took = failed || !reply.starts_with("-");
            *transaction = match &*command.name {
                "multi" if took && command.words.len() == 1 => transaction.or(Some(failed)),
                "exec" => None,
                "discard" | "reset" if took => None,
                _ => transaction.map(|spoiled| spoiled || failed),
            };
            claim
        };
        all.push(answers().map(claim).collect());
        transaction.take_if(|_| heard.hung_up);
    }
    all
}

/// The direct conversation, and for each of its commands the reply that it must get, if any.
/// `ran` says of each Unknown command in turn whether it is in it.
fn replay<'a>(
    conversation: &Conversation,
    ours: &'a Transcript,
    claims: &[Vec<Claim>],
    ran: Vec<bool>,
) -> (Conversation, Vec<Option<&'a Reply>>) {
    let (mut ran, mut steps, mut expected) = (ran.into_iter(), Vec::new(), Vec::new());
    for ((step, heard), claims) in conversation.steps.iter().zip(&ours.steps).zip(claims) {
        let mut commands = Vec::new();
        for ((command, reply), &claim) in step.commands.iter().zip(&heard.replies).zip(claims) {
            let runs = match claim {
                Claim::Answered | Claim::Asked => true,
                Claim::NotExecuted => false,
                Claim::Unknown => ran.next() == Some(true),
            };
            match runs {
                true => commands.push(command.clone()),
                false if command.name == "exec" => commands.push(Command::parse("discard")),
                false => continue,
            }
            expected.push((claim == Claim::Answered).then_some(reply));
        }
        steps.push(Step { commands, trouble: None, hangs_up: heard.hung_up, ..step.clone() });
    }
    (Conversation { locked: conversation.locked, steps }, expected)
}

/// Which of `count` Unknown commands may have run: the unbroken stretches first, since commands
/// travel together, and then every choice among the first dozen.
fn guesses(count: usize) -> impl Iterator<Item = Vec<bool>> {
    let stretches = (0..count).flat_map(move |from| {
        (from + 1..=count)
            .rev()
            .map(move |to| (0..count).map(|at| (from..to).contains(&at)).collect())
    });
    let choices = (0..1u32 << count.min(12))
        .map(move |bits| (0..count).map(|at| bits >> at.min(11) & 1 == 1).collect());
    std::iter::once(vec![false; count]).chain(stretches).chain(choices.skip(1))
}
