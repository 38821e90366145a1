//! Commands on which redonce's own tests compare its replies with a direct connection's.

use std::{env, fs, path::PathBuf};

/// Requests to run in order on an empty server.
pub type Case = Vec<Vec<Vec<u8>>>;

/// The built-in cases, then those of the file that `REDONCE_CTS` names: `cts.json` of
/// tair-opensource/resp-compatibility.
pub fn cases() -> Vec<Case> {
    let own = include_str!("cases.txt").lines().filter(|line| !line.starts_with('#'));
    let mut all: Vec<Case> = own.map(|line| line.split("; ").map(words).collect()).collect();
    if let Some(path) = env::var_os("REDONCE_CTS").map(PathBuf::from) {
        let text =
            fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        let outside: Vec<serde_json::Value> =
            serde_json::from_str(&text).expect("REDONCE_CTS is a JSON list");
        for case in &outside {
            let lines = case["command"].as_array().into_iter().flatten();
            all.push(lines.filter_map(|line| line.as_str().map(words)).collect());
        }
    }
    all
}

/// Whether two runs of a request may differ, by chance or time or because it lists keys.
pub fn varies(request: &[Vec<u8>]) -> bool {
    const NAMES: &str = "keys scan dbsize randomkey srandmember hrandfield zrandmember time info \
        ttl pttl httl hpttl expiretime pexpiretime hexpiretime hpexpiretime xpending xinfo";
    let name = String::from_utf8_lossy(&request[0]).to_lowercase();
    let is = |word: &[u8]| request.iter().any(|arg| arg.ends_with(word));
    NAMES.split_whitespace().any(|varying| varying == name)
        || (name == "xadd" && is(b"*"))
        || (name == "spop" && !is(b"none") && !is(b"one") && !is(b"0"))
}

/// Splits at spaces outside double quotes, and reads C's escapes.
fn words(line: &str) -> Vec<Vec<u8>> {
    let (mut words, mut quoted, mut bytes) = (vec![Vec::new()], false, line.bytes());
    while let Some(byte) = bytes.next() {
        let byte = match byte {
            b'"' => {
                quoted = !quoted;
                continue;
            }
            b' ' if !quoted => {
                words.push(Vec::new());
                continue;
            }
            b'\\' => match bytes.next() {
                Some(b'x') => {
                    let digits =
                        bytes.by_ref().take(2).filter_map(|digit| char::from(digit).to_digit(16));
                    digits.fold(0, |sum, digit| sum * 16 + digit as u8)
                }
                Some(b'n') => b'\n',
                Some(b'r') => b'\r',
                Some(b't') => b'\t',
                Some(b'a') => 7,
                Some(b'b') => 8,
                other => other.unwrap_or(byte),
            },
            _ => byte,
        };
        words.last_mut().into_iter().for_each(|word| word.push(byte));
    }
    words
}
