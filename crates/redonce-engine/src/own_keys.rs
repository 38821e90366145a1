//! The keys that redonce keeps for itself: how they are named, and how they stay out of sight.

use bytes::Bytes;
use redonce_core::{command::Command, resp};

use crate::config::Config;

/// What follows the prefix in each of them. The prefix alone would not do: an application may
/// well share it, or leave it empty.
const KINDS: [&[u8]; 5] = [b"ledger:", b"once:", b"wait:", b"mark:", b"cache:"];

/// 128 bits from the system, in hex: a name that no other process will pick.
pub fn random_name() -> Option<String> {
    let mut bits = [0; 16];
    getrandom::fill(&mut bits).ok()?;
    Some(format!("{:032x}", u128::from_le_bytes(bits)))
}

/// A user's name as part of a key: it can't run into the rest of the key, or be a hash tag.
pub fn escape_name(name: &str) -> String {
    name.replace('%', "%25").replace(':', "%3A").replace('{', "%7B").replace('}', "%7D")
}

/// The keys of every client that has the same `key_prefix`, the proxy's users included.
#[derive(Clone, Copy)]
pub(crate) struct OwnKeys<'a> {
    /// Without the part that names one user.
    prefix: &'a [u8],
}

impl<'a> OwnKeys<'a> {
    pub(crate) fn of(config: &'a Config) -> Self {
        Self::under(config.key_prefix())
    }

    fn under(prefix: &'a str) -> Self {
        let named = prefix.strip_suffix(':').and_then(|prefix| prefix.rsplit_once(':'));
        let base = named.and_then(|(before, _user)| before.strip_suffix("user"));
        Self { prefix: base.unwrap_or(prefix).as_bytes() }
    }

    pub(crate) fn contains(self, key: &[u8]) -> bool {
        let Some(rest) = key.strip_prefix(self.prefix) else { return false };
        let of_user = rest.strip_prefix(b"user:").and_then(|named| after(named, b':'));
        KINDS.iter().any(|kind| of_user.unwrap_or(rest).starts_with(kind))
    }

    /// Whether a pattern or a channel spells the prefix out, and so asks for these keys.
    pub(crate) fn are_named_in(self, pattern: &[u8]) -> bool {
        !self.prefix.is_empty() && pattern.windows(self.prefix.len()).any(|at| at == self.prefix)
    }

    /// Takes them out of the reply to a `KEYS` or `SCAN` that does not ask for them.
    pub(crate) fn hide(self, command: &Command<'_>, reply: &mut Bytes) {
        let name = command.spec().name;
        if !lists_keys(command) || command.args().iter().any(|it| self.are_named_in(it)) {
            return;
        }
        let others = |keys: &mut Vec<Bytes>| {
            keys.retain(|key| !resp::blob(key).is_some_and(|key| self.contains(key)))
        };
        match name {
            "keys" => edit(reply, others),
            _ => edit(reply, |page| page.get_mut(1).map_or((), |keys| edit(keys, others))),
        }
    }

    /// The same for the reply to the `EXEC` of `commands`.
    pub(crate) fn hide_in_exec(self, commands: &[Command<'_>], exec: &mut Bytes) {
        if commands.iter().any(lists_keys) {
            edit(exec, |replies| {
                for (command, reply) in commands.iter().zip(replies) {
                    self.hide(command, reply);
                }
            });
        }
    }
}

pub(crate) fn lists_keys(command: &Command<'_>) -> bool {
    matches!(command.spec().name, "keys" | "scan")
}

/// Changes the elements of `frame`, if it is an array.
fn edit(frame: &mut Bytes, change: impl FnOnce(&mut Vec<Bytes>)) {
    let Some(elements) = resp::elements(frame) else { return };
    let mut elements = elements.collect();
    change(&mut elements);
    *frame = resp::list(frame[0], &elements);
}

/// What follows the first `separator`.
pub(crate) fn after(text: &[u8], separator: u8) -> Option<&[u8]> {
    text.splitn(2, |&byte| byte == separator).nth(1)
}

#[cfg(test)]
mod tests {
    use super::OwnKeys;

    #[test]
    fn only_redonces_keys_are_its_own_whichever_user_asks() {
        for (prefix, key, own) in [
            ("redonce:", "redonce:ledger:1f", true),
            ("redonce:", "redonce:user:ann:once:id", true),
            ("redonce:user:ann:", "redonce:wait:{a}", true),
            ("redonce:user:ann:", "redonce:user:bob:ledger:1f", true),
            ("redonce:", "redonce:mark:{a}", true),
            ("redonce:", "ledger:1f", false),
            ("shop:", "shop:user:7:name", false),
            ("", "stock", false),
        ] {
            assert_eq!(OwnKeys::under(prefix).contains(key.as_bytes()), own, "{prefix} {key}");
        }
    }
}
