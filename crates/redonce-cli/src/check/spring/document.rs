//! A settings file as Spring holds it: documents, each a flat list of keys.

use std::{
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

use crate::check::report::Place;

/// Stands between the items in the value of a list.
pub(super) const ITEM_END: char = '\0';

/// What Spring's loader makes of a value, which decides how the binder converts it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Text,
    /// YAML's `|`, whose lines are those of the file from this one on.
    Block(usize),
    Integer,
    Float,
    Boolean,
    /// It starts with a build tool's `@name@`, and is no YAML until that is replaced.
    Marker,
    List,
    /// A list whose indexes don't count up from 0.
    BrokenList,
    /// The document sets the key twice, in two spellings.
    Ambiguous,
}

/// Why a value is likely not the one that its author meant.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slip {
    /// YAML read it as a number or a boolean that is spelt otherwise.
    Respelt,
    /// The same, in base 8 or 60.
    Base,
    Anchor,
    Latin1,
    Backslash,
    Surroundings,
}

/// One key with its value.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) key: String,
    pub(super) value: String,
    pub(super) kind: Kind,
    pub(super) slip: Option<Slip>,
    pub(super) file: Rc<str>,
    pub(super) line: usize,
}

pub(super) type Document = Vec<Entry>;

impl Entry {
    /// The key, cut short where a mistyped separator may have made a secret part of it.
    pub(super) fn shown_key(&self) -> String {
        let secret = regex!(r"(?i)pass(word|wd)?|pwd|secret|\.ur[li]").find(&self.key);
        match secret.filter(|secret| secret.end() < self.key.len()) {
            Some(secret) => format!("{}…", self.key[..secret.end()].escape_debug()),
            None => self.key.escape_debug().to_string(),
        }
    }

    pub(super) fn place(&self) -> Place {
        Place { file: self.file.to_string(), line: self.line, shown: self.shown_key() }
    }
}

/// Where a text stands: it is a file, or a value in one.
#[derive(Clone)]
pub(super) struct Origin {
    pub(super) file: Rc<str>,
    first_line: usize,
    has_own_lines: bool,
}

impl Origin {
    pub(super) fn file(path: &std::path::Path) -> Self {
        Self { file: path.display().to_string().into(), first_line: 1, has_own_lines: true }
    }

    pub(super) fn value_of(entry: &Entry) -> Self {
        let (first_line, has_own_lines) = match entry.kind {
            Kind::Block(first_line) => (first_line, true),
            _ => (entry.line, false),
        };
        Self { file: entry.file.clone(), first_line, has_own_lines }
    }

    /// The file's line for a line of the text.
    pub(super) fn line(&self, line: usize) -> usize {
        self.first_line + if self.has_own_lines { line.saturating_sub(1) } else { 0 }
    }
}

/// Spring's relaxed binding: within a part of a key, only ASCII letters and digits count.
pub(super) fn canonical(key: &str) -> String {
    let part = |part: &str| part.replace(|c: char| !c.is_ascii_alphanumeric(), "");
    let parts = key.split(['.', '[']).map(part).filter(|part| !part.is_empty());
    parts.collect::<Vec<_>>().join(".").to_ascii_lowercase()
}

/// Leaves one entry for each canonical key, and makes one of `nodes[0]` and `nodes[1]`.
pub(super) fn join(document: Document) -> Document {
    let (mut joined, mut positions) = (Document::new(), HashMap::new());
    let mut lists = BTreeMap::<String, BTreeMap<usize, Entry>>::new();
    for mut entry in document {
        let item = regex!(r"(?:\[(\d+)\]|\.(\d+))$").find(&entry.key);
        let index = |item: &str| item.trim_matches(['[', ']', '.']).parse().ok();
        if let Some((start, index)) = item.and_then(|it| Some((it.start(), index(it.as_str())?))) {
            entry.key.truncate(start);
            lists.entry(canonical(&entry.key)).or_default().insert(index, entry);
            continue;
        }
        let at = *positions.entry(canonical(&entry.key)).or_insert(joined.len());
        match joined.get_mut(at) {
            None => joined.push(entry),
            Some(first) if first.key == entry.key && first.kind != Kind::Ambiguous => {
                *first = entry
            }
            Some(first) if first.value != entry.value => first.kind = Kind::Ambiguous,
            Some(_) => {}
        }
    }
    // A value of the key itself hides the items.
    for (_, items) in lists.into_iter().filter(|(key, _)| !positions.contains_key(key)) {
        let counts_up = items.keys().copied().eq(0..items.len());
        let kind = if counts_up { Kind::List } else { Kind::BrokenList };
        let values: Vec<_> = items.values().map(|item| &*item.value).collect();
        let value = values.join(&ITEM_END.to_string());
        joined.extend(items.into_values().next().map(|first| Entry { value, kind, ..first }));
    }
    joined
}
