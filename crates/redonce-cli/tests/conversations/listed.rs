//! The differences that are permitted: those that docs/reference.md lists, by the same names.

use bytes::Bytes;
use redonce_core::resp;

use crate::{
    conversation::{Command, Conversation},
    reply::Reply,
};

/// Two replies to one command that are not the same.
pub(crate) struct Pair<'a> {
    pub(crate) conversation: &'a Conversation,
    pub(crate) faults: bool,
    pub(crate) command: &'a Command,
    pub(crate) direct: &'a Reply,
    pub(crate) ours: &'a Reply,
}

impl Pair<'_> {
    fn integers(&self) -> Option<(i64, i64)> {
        resp::integer(self.direct.bytes()).zip(resp::integer(self.ours.bytes()))
    }

    fn is_strained(&self) -> bool {
        self.conversation.steps.iter().any(|step| step.strained)
    }

    fn conversation_has(&self, start: &str) -> bool {
        self.conversation.steps.iter().flat_map(|step| &step.commands).any(|said| said.is(start))
    }
}

/// Whether it is the error of a server that is full, or a replica.
fn is_strain(reply: &Reply) -> bool {
    reply.starts_with("-OOM") || reply.starts_with("-READONLY")
}

pub(crate) struct Listed {
    pub(crate) name: &'static str,
    covers: fn(&Pair<'_>) -> bool,
    /// Whether the two sides are in different states after it, so that the comparison ends.
    pub(crate) parts: bool,
}

pub(crate) const GAPS: &str = "Gaps in a subscription";
pub(crate) const INVALIDATIONS: &str = "Invalidations";
pub(crate) const WRITES_LOST: &str = "-UNKNOWN writes lost";
const WORDING: &str = "Wording of errors";

const LISTED: &[Listed] = &[
    Listed {
        name: "Key counts",
        covers: |pair| {
            pair.command.is("dbsize") && pair.integers().is_some_and(|(direct, ours)| ours > direct)
        },
        parts: false,
    },
    Listed {
        name: GAPS,
        covers: |pair| {
            let counts_subscribers =
                ["publish", "spublish", "pubsub"].contains(&&*pair.command.name);
            pair.faults && counts_subscribers && pair.direct.kind() == pair.ours.kind()
        },
        parts: false,
    },
    Listed {
        name: GAPS,
        covers: |pair| pair.faults && pair.ours.says("channel") && pair.ours.starts_with("-NOPERM"),
        parts: true,
    },
    Listed {
        name: "Known scripts",
        covers: |pair| {
            pair.command.is("evalsha_ro")
                && pair.conversation_has("eval @source")
                && pair.ours.says("NOSCRIPT")
        },
        parts: false,
    },
    Listed {
        name: "Known scripts",
        covers: |pair| {
            let exists = pair.command.is("script exists") && pair.ours.starts_with("*");
            let reloaded = pair.faults && pair.conversation_has("script load");
            (pair.conversation_has("script flush")
                || pair.conversation_has("eval @source")
                || reloaded)
                && (pair.direct.starts_with("-NOSCRIPT") || exists)
        },
        parts: true,
    },
    Listed {
        name: "Replies from inside a batch",
        covers: |pair| {
            ["xinfo", "xpending"].contains(&&*pair.command.name)
                && pair.conversation_has("multi")
                && pair.direct.kind() == pair.ours.kind()
        },
        parts: false,
    },
    // Its `EXEC` is still compared, and must fail as the server's does.
    Listed {
        name: "Errors inside MULTI",
        covers: |pair| {
            let late = ["-NOPERM", "-ERR unknown", "-ERR Unknown", "-ERR wrong number"];
            let is_late =
                late.iter().any(|it| pair.direct.starts_with(it)) || is_strain(pair.direct);
            pair.ours.starts_with("+QUEUED") && is_late
        },
        parts: false,
    },
    Listed {
        name: "Errors inside MULTI",
        covers: |pair| {
            let nested = pair.command.is("multi") || pair.command.is("watch");
            let fails_all = pair.direct.says("inside a transaction") || is_strain(pair.direct);
            nested && fails_all && pair.ours.starts_with("-ERR")
        },
        parts: true,
    },
    Listed {
        name: "Errors inside MULTI",
        covers: |pair| {
            pair.direct.says("EXECABORT Transaction discarded because of previous errors")
                && (pair.ours.says("EXECABORT Transaction discarded because of: ")
                    || pair.ours.starts_with("-READONLY"))
        },
        parts: false,
    },
    Listed {
        name: WORDING,
        covers: |pair| {
            is_strain(pair.ours) && (pair.direct.says("wrong number") || pair.direct.says("NOPERM"))
        },
        parts: false,
    },
    Listed {
        name: "Errors inside MULTI",
        covers: |pair| {
            let conflict = pair.ours.starts_with("*-1") || pair.ours.starts_with("_");
            conflict && pair.conversation_has("watch") && pair.direct.starts_with("-EXECABORT")
        },
        parts: false,
    },
    Listed {
        name: "Refused commands",
        covers: |pair| {
            (pair.ours.starts_with("-NOTEXECUTED refused") && pair.ours.says("inside MULTI"))
                || (pair.ours.says("Client names") && pair.command.words.concat().contains(&0))
        },
        parts: true,
    },
    Listed {
        name: "Errors inside MULTI",
        covers: |pair| {
            pair.faults
                && pair.command.is("multi")
                && pair.direct.says("NOAUTH")
                && pair.ours.starts_with("+")
        },
        parts: true,
    },
    Listed {
        name: WORDING,
        covers: |pair| {
            let both = |is: fn(&Reply) -> bool| is(pair.direct) && is(pair.ours);
            let before_auth = pair.direct.says("NOAUTH") || pair.ours.says("NOAUTH");
            let subscribed = pair.ours.says("allowed in this context");
            both(|reply| reply.starts_with("-") && !reply.says("Protocol error"))
                && (before_auth || subscribed)
        },
        parts: false,
    },
    // Before a login, a server also hangs up on a long command.
    Listed {
        name: WORDING,
        covers: |pair| {
            (pair.direct.says("unauthenticated") && pair.ours.starts_with("-"))
                || (*pair.direct == Reply::Closed && pair.ours.says("NOAUTH"))
        },
        parts: true,
    },
    Listed {
        name: "Replies before a RESET",
        covers: |pair| {
            *pair.direct == Reply::Closed
                && pair.conversation.locked
                && pair.conversation_has("reset")
        },
        parts: true,
    },
    Listed {
        name: "WAIT after a lost connection",
        covers: |pair| pair.is_strained() && pair.ours.starts_with(WRITES_LOST),
        parts: false,
    },
    Listed {
        name: "A primary that turns into a replica",
        covers: |pair| {
            let watch_is_lost = pair.ours.says("the dedicated connection is closed");
            let is_closed = *pair.ours == Reply::Closed
                && pair.conversation_has("multi")
                && pair.conversation_has("select");
            !pair.faults && pair.is_strained() && (watch_is_lost || is_closed)
        },
        parts: true,
    },
    // No later server gives these replies.
    Listed {
        name: "Redis 6.2",
        covers: |Pair { command, direct, ours, .. }| {
            let is_any = |names: [&str; 2]| names.iter().any(|name| command.is(name));
            (is_any(["ssubscribe", "sunsubscribe"]) && direct.says("unknown command `"))
                || (command.is("reset") && direct.says("NOAUTH"))
                || (command.is("xgroup") && !command.has("create") && direct.starts_with("-OOM"))
                || (is_any(["lpop", "rpop"])
                    && direct.starts_with("$-1")
                    && ours.starts_with("*-1"))
                || ["outside a vararg function", "@err_handler_def"]
                    .iter()
                    .any(|it| direct.says(it))
        },
        parts: true,
    },
    // Old servers keep the part of a `HELLO` that stands before its mistake.
    Listed {
        name: "A failed HELLO",
        covers: |pair| {
            let has_parts = pair.command.has("auth") || pair.command.has("setname");
            pair.command.is("hello")
                && has_parts
                && pair.direct.starts_with("-")
                && pair.ours.starts_with("-")
        },
        parts: true,
    },
];

pub(crate) fn find(pair: &Pair<'_>) -> Option<&'static Listed> {
    LISTED.iter().filter(|listed| (listed.covers)(pair)).max_by_key(|listed| listed.parts)
}

/// Whether `ours` are the `direct` messages, and invalidations that an unknown command may explain.
pub(crate) fn only_adds_invalidations(
    conversation: &Conversation,
    direct: &[Bytes],
    ours: &[Bytes],
) -> bool {
    let mut commands = conversation.steps.iter().flat_map(|step| &step.commands);
    let mut due = direct.iter().peekable();
    commands.any(|command| command.is("nosuch"))
        && ours
            .iter()
            .all(|it| due.next_if_eq(&it).is_some() || it.starts_with(b">2\r\n$10\r\ninvalidate"))
        && due.peek().is_none()
}

#[test]
fn the_manual_prints_each_permitted_difference() {
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference.md");
    let page = std::fs::read_to_string(page).unwrap();
    let (_, section) = page.split_once("\n## Where the proxy differs from a server\n").unwrap();
    for name in LISTED.iter().map(|listed| listed.name).chain([INVALIDATIONS]) {
        assert!(section.contains(&format!("\n- **{name}.**")), "{name}");
    }
}
