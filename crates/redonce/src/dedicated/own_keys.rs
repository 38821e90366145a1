//! Tells the keys that redonce keeps for itself from the application's.

use crate::client::Client;

/// What follows the prefix in each of them. The prefix alone would not do: an application may
/// well share it, or leave it empty.
const KINDS: [&[u8]; 4] = [b"ledger:", b"once:", b"wait:", b"cache:"];

/// The keys of every client that has the same `key_prefix`, the proxy's users included.
#[derive(Clone, Copy)]
pub(crate) struct OwnKeys<'a> {
    /// Without the part that names one user.
    prefix: &'a [u8],
}

impl<'a> OwnKeys<'a> {
    pub(crate) fn of(client: &'a Client) -> Self {
        Self::under(client.config().key_prefix())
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
}

/// What follows the first `separator`.
pub(super) fn after(text: &[u8], separator: u8) -> Option<&[u8]> {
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
            ("redonce:", "ledger:1f", false),
            ("shop:", "shop:user:7:name", false),
            ("", "stock", false),
        ] {
            assert_eq!(OwnKeys::under(prefix).contains(key.as_bytes()), own, "{prefix} {key}");
        }
    }
}
