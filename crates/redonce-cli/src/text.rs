//! Reads a settings file, however an editor saved it.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, bail};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

const MAX_BYTES: u64 = 1 << 20;

/// Stands for bytes in a legacy encoding. They are harmless in a comment, and ambiguous in a value.
pub(crate) const UNREADABLE: char = char::REPLACEMENT_CHARACTER;
pub(crate) const SAVE_AS_UTF_8: &str =
    "its bytes are not UTF-8, and the encoding can't be told: save the file as UTF-8";

/// The file's text, with no byte-order mark and with `\n` for every kind of line end.
pub(crate) fn read(path: &Path) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("can't read {}", path.display()))?;
    if bytes.len() as u64 > MAX_BYTES {
        bail!("{} is larger than 1 MiB, so it is not a settings file", path.display());
    }
    // With no mark, UTF-16 shows in the zero half of its ASCII characters.
    let zeros = |start| {
        bytes.iter().skip(start).step_by(2).filter(|&&byte| byte == 0).count() * 4 > bytes.len()
    };
    let guess: &Encoding = if zeros(1) {
        UTF_16LE
    } else if zeros(0) {
        UTF_16BE
    } else {
        UTF_8
    };
    let text = guess.decode(&bytes).0;
    if text.contains('\0') {
        bail!("{} is binary, or in an encoding other than UTF-8 and UTF-16", path.display());
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// [`read`], for TOML. It refuses bad syntax, and a value whose encoding is in doubt.
pub(crate) fn read_toml(path: &Path) -> anyhow::Result<String> {
    let text = read(path)?;
    let Ok(table) = text.parse::<toml::Table>() else {
        // In our own words, since the parser's would quote the line.
        let error = redonce::Config::from_toml(&text).err();
        bail!(
            "{}: {}",
            path.display(),
            error.map_or("not valid TOML".into(), |error| error.to_string())
        );
    };
    // A character that changes nothing when it is replaced stands in a comment.
    let lines: Vec<_> = text.split('\n').collect();
    let matters = |count: usize| {
        let (head, tail) = lines.split_at(count);
        let changed = [head.join("\n").replace(UNREADABLE, "?"), tail.join("\n")].join("\n");
        changed.parse::<toml::Table>().is_ok_and(|changed| changed.to_string() != table.to_string())
    };
    if text.contains(UNREADABLE) && matters(lines.len()) {
        let line = (0..=lines.len()).collect::<Vec<_>>().partition_point(|&count| !matters(count));
        bail!("{}: line {line}: {SAVE_AS_UTF_8}", path.display());
    }
    Ok(text)
}
