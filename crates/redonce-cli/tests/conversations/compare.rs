//! Holds a run through the proxy against a direct one.

use bytes::Bytes;

use crate::{
    conversation::{Command, Conversation, show},
    listed::{self, Pair},
    reply::{Reply, equivalent},
    side::{Transcript, is_failure},
    strain::Strain,
};

/// A difference that the manual does not list.
#[derive(Clone, Debug)]
pub(crate) struct Difference {
    /// The same for differences that seem to have one cause.
    pub(crate) kind: String,
    pub(crate) details: String,
    /// How many replies agreed before it.
    pub(crate) agreed: usize,
}

/// The names of the listed differences that showed, or the first that is not listed.
pub(crate) type Verdict = Result<Vec<&'static str>, Difference>;

/// A comparison under way.
pub(crate) struct Comparison<'a> {
    conversation: &'a Conversation,
    faults: bool,
    listed: Vec<&'static str>,
    agreed: usize,
    /// Set by a listed difference after which the two sides are rightly in different states.
    parted: bool,
}

impl<'a> Comparison<'a> {
    pub(crate) fn new(conversation: &'a Conversation, faults: bool) -> Self {
        Self { conversation, faults, listed: Vec::new(), agreed: 0, parted: false }
    }

    pub(crate) fn replies(
        &mut self,
        command: &Command,
        direct: &Reply,
        ours: &Reply,
    ) -> Result<(), Difference> {
        match (direct, ours) {
            _ if self.parted => return Ok(()),
            _ if direct.is_stuck() => {
                return Err(self.difference("the direct run is stuck", command, direct, ours));
            }
            (Reply::Executed(direct), Reply::Executed(ours)) if direct.len() == ours.len() => {
                for ((command, direct), (_, ours)) in direct.iter().zip(ours) {
                    let [direct, ours] = [direct, ours].map(|reply| Reply::Frames(reply.clone()));
                    self.replies(command, &direct, &ours)?;
                }
            }
            _ => {
                let (conversation, faults) = (self.conversation, self.faults);
                let listed = || listed::find(&Pair { conversation, faults, command, direct, ours });
                let agree = match (direct, ours) {
                    (Reply::Frames(direct), Reply::Frames(ours)) => {
                        equivalent(command, direct, ours)
                    }
                    _ => direct == ours,
                };
                // The same error to a `HELLO` can leave the two sides in different states.
                match (!agree || command.name == "hello").then(listed).flatten() {
                    Some(listed) if !agree || listed.parts => {
                        self.listed.push(listed.name);
                        self.parted = listed.parts;
                    }
                    _ if agree => {}
                    _ => {
                        let kind = kind_of(command, direct, ours);
                        return Err(self.difference(&kind, command, direct, ours));
                    }
                }
            }
        }
        self.agreed += 1;
        Ok(())
    }

    /// Compares all but the replies.
    pub(crate) fn finish(mut self, direct: &Transcript, ours: &Transcript) -> Verdict {
        if self.parted {
            return Ok(self.listed);
        }
        for (direct, ours) in direct.messages.iter().zip(&ours.messages) {
            // One that comes late has the first byte of the protocol that its client speaks by then.
            let mut sent = direct.iter();
            if self.faults && ours.iter().all(|message| sent.any(|sent| sent[1..] == message[1..]))
            {
                self.listed.extend((direct != ours).then_some(listed::GAPS));
            } else if direct != ours
                && listed::only_adds_invalidations(self.conversation, direct, ours)
            {
                self.listed.push(listed::INVALIDATIONS);
            } else {
                self.lists("the messages differ", direct, ours)?;
            }
        }
        self.lists("the data differs", &direct.data, &ours.data)?;
        match ours.leaked {
            true => Err(self.difference("a subscription outlives its client", "", "none", "some")),
            false => Ok(self.listed),
        }
    }

    fn lists(&self, kind: &str, direct: &[Bytes], ours: &[Bytes]) -> Result<(), Difference> {
        let differs = |at: &usize| direct.get(*at) != ours.get(*at);
        let Some(at) = (0..direct.len().max(ours.len())).find(differs) else { return Ok(()) };
        let [direct, ours] =
            [direct, ours].map(|list| list.get(at).map_or("nothing".into(), |item| show(item)));
        Err(self.difference(kind, format!("item {at}"), direct, ours))
    }

    fn difference(
        &self,
        kind: &str,
        place: impl ToString,
        direct: impl ToString,
        ours: impl ToString,
    ) -> Difference {
        let [place, direct, ours] = [place.to_string(), direct.to_string(), ours.to_string()];
        let details = format!("  at:      {place}\n  direct:  {direct}\n  proxied: {ours}");
        Difference { kind: kind.into(), details, agreed: self.agreed }
    }
}

/// With no faults, the two runs are equal.
pub(crate) fn compare(
    conversation: &Conversation,
    direct: &Transcript,
    ours: &Transcript,
) -> Verdict {
    let mut comparison = Comparison::new(conversation, false);
    for (step, (direct, ours)) in
        conversation.steps.iter().zip(direct.steps.iter().zip(&ours.steps))
    {
        for (command, (direct, ours)) in
            step.commands.iter().zip(direct.replies.iter().zip(&ours.replies))
        {
            comparison.replies(command, direct, ours)?;
        }
    }
    comparison.finish(direct, ours)
}

/// Fails if a bystander was failed, or a command that `strain` gave no reason to fail.
pub(crate) fn check_failures(
    conversation: &Conversation,
    ours: &Transcript,
    strain: Strain,
) -> Result<(), Difference> {
    let difference = |whose: &str, command: &Command, reply: &Reply| {
        let kind = format!("{whose} gets `{}`", reply.kind());
        Err(Comparison::new(conversation, true).difference(&kind, command, "its reply", reply))
    };
    if let Some((command, reply)) = &ours.harm {
        return difference("a bystander", command, reply);
    } else if strain.shows_in_replies() {
        return Ok(());
    }
    let mut is_excused = [false; 2];
    for (step, heard) in conversation.steps.iter().zip(&ours.steps) {
        let is_excused = &mut is_excused[step.client];
        *is_excused |= step.commands.iter().any(|command| strain.may_fail(command));
        // A new client's login needs a connection.
        *is_excused |= strain == Strain::MaxClients && step.strained && heard.is_first;
        for (command, reply) in step.commands.iter().zip(&heard.replies) {
            // So does that of one who has not logged in yet.
            *is_excused |= strain == Strain::MaxClients && reply.says("NOAUTH");
            let is_listed =
                reply.starts_with("-NOTEXECUTED refused") || reply.starts_with(listed::WRITES_LOST);
            if is_failure(reply) && !*is_excused && !is_listed {
                return difference("a plain request", command, reply);
            }
        }
    }
    Ok(())
}

/// One error or delay often hits many commands, so then the command is no part of the kind.
fn kind_of(command: &Command, direct: &Reply, ours: &Reply) -> String {
    match (direct.kind(), ours.kind()) {
        (_, got) if ours.bytes().is_empty() && !matches!(ours, Reply::Executed(_)) => got,
        (due, got) if direct.starts_with("-") => format!("`{got}` for `{due}`"),
        (_, got) if ours.starts_with("-") => format!("`{got}` for a result"),
        (due, got) => format!("{} gets `{got}` for `{due}`", command.name),
    }
}
