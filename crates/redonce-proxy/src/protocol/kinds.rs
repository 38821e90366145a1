//! The kinds of command that the proxy tells apart, beyond their class.

use redonce_core::command::{Class, Command, Flags};

const LEASE_COMMANDS: [&str; 8] =
    ["lease", "get", "fill", "renew", "release", "put", "evict", "clear"];

/// Whether `command` needs nothing but a call, which its neighbours may share. `cluster` says that
/// one stands behind the proxy, or that the proxy presents itself as one.
pub(crate) fn is_plain(command: &Command<'_>, cluster: bool) -> bool {
    let spec = command.spec();
    let special = match spec.class {
        Class::State => true,
        Class::Write => is_ours(command),
        Class::Script => false,
        Class::Read if !spec.has(Flags::NO_LUA) => false,
        Class::Read | Class::Bare => {
            spec.name == "unwatch"
                || is_answered_here(command)
                || is_about_tracking(command)
                || (cluster && (spec.name == "info" || spec.name.starts_with("cluster")))
        }
    };
    !special && command.blocks_for().is_none()
}

/// Whether only the server can say if it has such a command.
pub(crate) fn is_doubtful(command: &Command<'_>) -> bool {
    !command.arity_holds()
        || (command.spec().has(Flags::UNLISTED.or(Flags::CONTAINER)) && !is_about_roster(command))
}

fn is_once(command: &Command<'_>) -> bool {
    own_name(command) == Some("once")
}

/// Whether it is `REDONCE.ONCE` or `REDONCE.REPLICAS`, which set the terms of the command that they
/// wrap, or of the transaction in which they stand.
pub(crate) fn sets_terms(command: &Command<'_>) -> bool {
    matches!(own_name(command), Some("once" | "replicas"))
}

/// The command that such a one wraps.
pub(crate) fn inner<'a>(command: &Command<'a>) -> Option<Command<'a>> {
    let words = command.args().get(2..).filter(|words| sets_terms(command) && !words.is_empty())?;
    let wrapped = Command::new(words.iter().copied());
    match wrapped.args().get(2..) {
        Some(words @ [_, ..]) if is_once(&wrapped) => Some(Command::new(words.iter().copied())),
        _ => Some(wrapped),
    }
}

/// The number of replicas that `command` asks for the transaction in which it stands.
pub(crate) fn transaction_replicas<'a>(command: &Command<'a>) -> Option<&'a [u8]> {
    (own_name(command) == Some("replicas") && command.args().len() == 2).then(|| command.args()[1])
}

/// The id that `command` gives to the transaction in which it stands.
pub(crate) fn transaction_id<'a>(command: &Command<'a>) -> Option<&'a [u8]> {
    (is_once(command) && command.args().len() == 2).then(|| command.args()[1])
}

pub(crate) fn is_about_leases(command: &Command<'_>) -> bool {
    own_name(command).is_some_and(|name| LEASE_COMMANDS.contains(&name))
}

/// Whether it is one of the proxy's own commands, which no server has.
pub(crate) fn is_ours(command: &Command<'_>) -> bool {
    own_name(command).is_some()
}

/// What follows `REDONCE.` in the name of such a command, in lower case.
pub(crate) fn own_name(command: &Command<'_>) -> Option<&'static str> {
    let word = command.args().first().filter(|_| command.spec().has(Flags::UNLISTED))?;
    let (_, name) = word.split_at_checked(8).filter(|it| it.0.eq_ignore_ascii_case(b"redonce."))?;
    let mut names =
        ["once", "deduct", "replicas", "metrics", "wait"].into_iter().chain(LEASE_COMMANDS);
    names.find(|known| name.eq_ignore_ascii_case(known.as_bytes()))
}

fn is_client(command: &Command<'_>, subcommands: &[&str]) -> bool {
    command.spec().name.starts_with("client")
        && command.arity_holds()
        && subcommands.iter().any(|name| command.args()[1].eq_ignore_ascii_case(name.as_bytes()))
}

/// Whether the proxy has the answer, and the server does not.
pub(crate) fn is_answered_here(command: &Command<'_>) -> bool {
    is_client(command, &["id", "getname", "setname", "setinfo"]) || is_about_roster(command)
}

pub(crate) fn is_about_roster(command: &Command<'_>) -> bool {
    is_client(command, &["info", "list", "kill", "unblock"])
}

/// Whether it is a `CLUSTER` command about the keys in one slot, which only their primary knows.
pub(crate) fn is_about_a_slot(command: &Command<'_>) -> bool {
    matches!(command.spec().name, "cluster|countkeysinslot" | "cluster|getkeysinslot")
        && command.arity_holds()
}

pub(crate) fn is_about_tracking(command: &Command<'_>) -> bool {
    is_client(command, &["tracking", "caching", "getredir", "trackinginfo"])
}

/// Whether the client goes on to listen, and counts on a close to tell it when that has stopped.
pub(crate) fn starts_listening(command: &Command<'_>) -> bool {
    matches!(command.spec().name, "subscribe" | "psubscribe" | "ssubscribe" | "monitor")
}

/// Whether it is a lease command that changes what is in Redis, which the proxy can't do alone.
pub(crate) fn changes_cached_keys(command: &Command<'_>) -> bool {
    matches!(own_name(command), Some("put" | "evict" | "clear"))
}

pub(crate) fn is_write(command: &Command<'_>) -> bool {
    !matches!(command.class(), Class::Read | Class::State)
}
