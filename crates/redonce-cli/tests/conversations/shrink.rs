//! Makes a failing conversation as short as it can be while it still fails.

use crate::conversation::{Conversation, Step, Trouble};

pub(crate) fn shrink(
    mut best: Conversation,
    mut fails: impl FnMut(&Conversation) -> bool,
) -> Conversation {
    loop {
        let before = best.clone();
        let mut attempt = |best: &mut Conversation, change: &dyn Fn(&mut Conversation)| {
            let mut smaller = best.clone();
            change(&mut smaller);
            smaller.steps.retain(|step| !step.commands.is_empty());
            if smaller != *best && fails(&smaller) {
                *best = smaller;
            }
        };
        // From the end, so that a removal leaves the places that are still to be tried as they are.
        for at in (0..best.steps.len()).rev() {
            let steps = best.steps.len();
            let mut length = best.steps[at].commands.len();
            while length > 0 {
                for from in (0..best.steps[at].commands.len()).step_by(length).rev() {
                    attempt(&mut best, &|smaller| {
                        let commands = &mut smaller.steps[at].commands;
                        commands.drain(from..commands.len().min(from + length));
                    });
                }
                length = if best.steps.len() < steps { 0 } else { length / 2 };
            }
        }
        for at in 0..best.steps.len() {
            for simplify in SIMPLER {
                attempt(&mut best, &|smaller| simplify(&mut smaller.steps[at]));
            }
        }
        attempt(&mut best, &|smaller| smaller.locked = false);
        if best == before {
            return best;
        }
    }
}

const SIMPLER: [fn(&mut Step); 5] = [
    |step| step.trouble = None,
    |step| step.inline = false,
    |step| match &mut step.trouble {
        Some(Trouble::Faults(faults)) => faults.truncate(1),
        Some(Trouble::Blip(cuts)) => *cuts /= 2,
        _ => {}
    },
    |step| {
        let commands = &step.commands;
        step.late_key.take_if(|key| !commands.iter().any(|command| command.has(key)));
    },
    |step| {
        let words = step.commands.iter_mut().flat_map(|command| &mut command.words);
        words.filter(|word| word.len() > 1000).for_each(|word| word.truncate(word.len() / 2));
    },
];

#[test]
fn only_what_the_failure_needs_is_left() {
    let mut conversation = crate::generate::generate(1, true);
    for (at, line) in [(0, "first needle"), (conversation.steps.len() - 1, "second needle")] {
        conversation.steps[at].commands.push(crate::conversation::Command::parse(line));
    }
    let needles = |conversation: &Conversation| {
        let commands = conversation.steps.iter().flat_map(|step| &step.commands);
        commands.map(|command| command.has("needle")).collect::<Vec<_>>()
    };

    let small =
        shrink(conversation, |smaller| needles(smaller).iter().filter(|is| **is).count() == 2);

    assert_eq!(needles(&small), [true, true]);
    assert!(small.steps.iter().all(|step| step.trouble.is_none()));
}
