//! What makes a call run once for its idempotency key.

use crate::command::Command;

/// Where a call with an idempotency key keeps its replies.
#[derive(Clone, Debug)]
pub struct Record {
    /// The record's key.
    pub key: Vec<u8>,
    /// See [`fingerprint`].
    pub fingerprint: String,
    /// How long it is kept, in milliseconds.
    pub ttl_ms: u64,
}

/// Tells calls apart by their commands and arguments. It is stored in records, so it can't change.
pub fn fingerprint(commands: &[Command<'_>]) -> String {
    let mut hash = sha1_smol::Sha1::new();
    for command in commands {
        let args = command.args();
        hash.update(&(args.len() as u64).to_le_bytes());
        // `EVAL` and `EVALSHA` of one script are one call.
        let head = match (command.spec().name, args) {
            ("eval", [_, source, ..]) => vec![b"evalsha".to_vec(), super::sha(source).to_vec()],
            ("evalsha", [_, sha, ..]) => vec![b"evalsha".to_vec(), sha.to_ascii_lowercase()],
            _ => args.iter().take(1).map(|name| name.to_ascii_lowercase()).collect(),
        };
        for word in head.iter().map(Vec::as_slice).chain(args[head.len()..].iter().copied()) {
            hash.update(&(word.len() as u64).to_le_bytes());
            hash.update(word);
        }
    }
    hash.digest().to_string()
}
