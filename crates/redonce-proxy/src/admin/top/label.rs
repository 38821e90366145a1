//! What may be shown of a command. No value ever is.

use std::fmt::Write;

use redonce_core::command::{Command, Flags};

use crate::protocol::kinds;

/// Longer keys and names are cut, and count as one.
const LONGEST: usize = 120;
const SHA_DIGITS: usize = 12;

/// The part of a user's text that is kept: one byte more than is shown, to tell that it was cut.
pub(super) fn kept(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.len().min(LONGEST + 1)]
}

/// A user's bytes as one line that a terminal takes for plain text.
pub(super) fn text(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes[..bytes.len().min(LONGEST)].utf8_chunks() {
        for c in chunk.valid().chars() {
            if "'\"".contains(c) { text.push(c) } else { text.extend(c.escape_debug()) }
        }
        for byte in chunk.invalid() {
            _ = write!(text, "\\x{byte:02x}");
        }
    }
    text + if bytes.len() > LONGEST { "…" } else { "" }
}

/// Its keys. Of a command that we don't know, any argument may be a value.
pub(super) fn keys<'a>(command: &Command<'a>) -> impl Iterator<Item = &'a [u8]> {
    let is_known = !command.spec().has(Flags::UNLISTED) && command.arity_holds();
    // `REDONCE.DEDUCT` has an id, and then each key with its amount.
    let is_deduct = kinds::own_name(command) == Some("deduct");
    let stocks = command.args().iter().copied().skip(2).step_by(2).take_while(move |_| is_deduct);
    command.keys().filter(move |_| is_known).chain(stocks).map(kept)
}

/// Its name, and which script or function it runs.
pub(super) fn name(command: &Command<'_>) -> Vec<u8> {
    let (name, args) = (command.spec().name, command.args());
    let is_sha = |word: &[u8]| word.len() == 40 && word.iter().all(u8::is_ascii_hexdigit);
    let detail = match (name.trim_end_matches("_ro"), args) {
        ("evalsha", [_, sha, ..]) if is_sha(sha) => sha[..SHA_DIGITS].to_ascii_lowercase(),
        ("eval", [_, source, ..]) => {
            sha1_smol::Sha1::from(source).digest().to_string()[..SHA_DIGITS].into()
        }
        ("fcall", [_, function, ..]) => kept(function).into(),
        ("", [word, ..]) if is_a_modules(word) => return word.to_ascii_uppercase(),
        ("", _) => return b"other".into(),
        _ => Vec::new(),
    };
    let name = name.replace('|', " ").to_ascii_uppercase().into_bytes();
    if detail.is_empty() { name } else { [name, detail].join(&b' ') }
}

/// Whether it looks like `JSON.GET`. Any other unknown word may be a password, typed too soon.
fn is_a_modules(word: &[u8]) -> bool {
    let mut parts = word.split(|&byte| byte == b'.');
    let is_word =
        |part: &[u8]| (1..16).contains(&part.len()) && part.iter().all(u8::is_ascii_alphabetic);
    parts.clone().count() == 2 && parts.all(is_word)
}
