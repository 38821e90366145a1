//! Reads YAML and properties files into flat lists of keys.

use std::{collections::HashMap, path::Path};

use anyhow::{Context, anyhow, bail};
use java_properties::{LineContent, PropertiesIter};
use saphyr_parser::{Event, Parser, ScalarStyle};

/// Aliases can multiply a small file without end.
const MAX_EXPANDED_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;

/// One key with its value, as the file has them.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) key: String,
    pub(super) value: String,
    pub(super) file: String,
    pub(super) line: usize,
}

pub(super) type Document = Vec<Entry>;

/// Spring's relaxed binding: case, `-` and `_` make no difference.
pub(super) fn canonical(key: &str) -> String {
    key.chars().filter(|c| !matches!(c, '-' | '_')).flat_map(char::to_lowercase).collect()
}

pub(super) fn read(path: &Path) -> anyhow::Result<Vec<Document>> {
    let (text, file) = (crate::text::read(path)?, path.display().to_string());
    let is_properties =
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("properties"));
    let documents = if is_properties { properties(&text, &file) } else { yaml(&text, &file) };
    Ok(documents.context(file)?.into_iter().map(join_lists).collect())
}

/// `nodes[0]` and `nodes[1]` become one entry, as a comma string would be.
fn join_lists(document: Document) -> Document {
    let (mut joined, mut lists) = (Document::new(), HashMap::new());
    for mut entry in document {
        let indexed = entry.key.strip_suffix(']').and_then(|key| key.rsplit_once('['));
        if let Some((list, _)) = indexed.filter(|(_, index)| index.parse::<u32>().is_ok()) {
            entry.key = list.into();
            let at = *lists.entry(canonical(&entry.key)).or_insert(joined.len());
            if let Some(list) = joined.get_mut(at) {
                list.value += &format!(",{}", entry.value);
                continue;
            }
        }
        joined.push(entry);
    }
    joined
}

fn properties(text: &str, file: &str) -> anyhow::Result<Vec<Document>> {
    let mut documents = vec![Document::new()];
    for line in
        PropertiesIter::new_with_encoding(join_surrogates(text).as_bytes(), encoding_rs::UTF_8)
    {
        let line = line.map_err(|error| {
            anyhow!(r"line {}: a \u escape needs four hex digits", error.line_number().unwrap_or(0))
        })?;
        let number = line.line_number();
        match line.consume_content() {
            LineContent::Comment(comment) if comment == "---" => documents.push(Document::new()),
            LineContent::Comment(_) => {}
            LineContent::KVPair(key, value) => {
                documents.last_mut().into_iter().for_each(|last| {
                    last.push(Entry {
                        key: key.clone(),
                        value: value.clone(),
                        file: file.into(),
                        line: number,
                    })
                });
            }
        }
    }
    Ok(documents)
}

/// Java writes a character beyond U+FFFF as two escapes, which the parser would refuse one by one.
/// It also reads escapes in comments, which Java does not.
fn join_surrogates(text: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix(r"\u")?.get(..4)?, 16).ok();
    let mend = |line: &str| {
        if line.trim_start().starts_with(['#', '!']) {
            return line.replace('\\', "/");
        }
        let (mut mended, mut rest) = (String::new(), line);
        while let Some(first) = rest.chars().next() {
            let units = unit(rest)
                .zip(rest.get(6..).and_then(unit))
                .filter(|(high, _)| (0xd800..0xdc00).contains(high));
            let (joined, length) =
                match units.and_then(|units| char::decode_utf16([units.0, units.1]).next()?.ok()) {
                    Some(joined) => (joined, 12),
                    None => (first, first.len_utf8()),
                };
            mended.push(joined);
            rest = &rest[length..];
        }
        mended
    };
    text.split_inclusive('\n').map(mend).collect()
}

/// A node's leaves: the path below it, the value and the line.
type Leaves = Vec<(String, String, usize)>;

struct Yaml<'a> {
    events: Box<dyn Iterator<Item = anyhow::Result<(Event<'a>, usize)>> + 'a>,
    anchors: HashMap<usize, Leaves>,
    expanded: usize,
}

fn yaml(text: &str, file: &str) -> anyhow::Result<Vec<Document>> {
    let text = quote_markers(text);
    let events = Parser::new_from_str(&text).map(|event| match event {
        Ok((event, span)) => Ok((event, span.start.line())),
        Err(error) => {
            Err(anyhow!("line {}: not valid YAML: {}", error.marker().line(), error.info()))
        }
    });
    let mut yaml = Yaml { events: Box::new(events), anchors: HashMap::new(), expanded: 0 };
    let mut documents = Vec::new();
    while let Some((event, _)) = yaml.events.next().transpose()? {
        if let Event::DocumentStart(_) = event {
            let root = yaml.next()?;
            let entry = |(path, value, line): (String, _, _)| Entry {
                key: path.trim_start_matches('.').into(),
                value,
                file: file.into(),
                line,
            };
            documents.push(yaml.node(root, 0)?.into_iter().map(entry).collect());
        }
    }
    Ok(documents)
}

/// A build tool's `@name@` is no YAML until it is replaced, so it is read as text.
fn quote_markers(text: &str) -> String {
    let quote = |line: &str| {
        let start = line.find(": @").map(|at| at + 2).or(line
            .trim_start()
            .starts_with("- @")
            .then(|| line.find('@'))
            .flatten());
        let Some((before, value)) = start
            .map(|start| line.split_at(start))
            .filter(|(before, _)| !before.contains(['"', '\'', '#']))
        else {
            return line.to_owned() + "\n";
        };
        format!(
            "{before}'{}'\n",
            value.split(" #").next().unwrap_or_default().trim_end().replace('\'', "''")
        )
    };
    text.lines().map(quote).collect()
}

impl<'a> Yaml<'a> {
    fn next(&mut self) -> anyhow::Result<(Event<'a>, usize)> {
        self.events.next().context("the YAML ends early")?
    }

    fn node(&mut self, (event, line): (Event<'a>, usize), depth: usize) -> anyhow::Result<Leaves> {
        if depth > MAX_DEPTH {
            bail!("line {line}: nested more than {MAX_DEPTH} deep");
        }
        let (anchor, leaves) = match event {
            Event::Alias(anchor) => (
                0,
                self.anchors
                    .get(&anchor)
                    .cloned()
                    .with_context(|| format!("line {line}: an alias refers to itself"))?,
            ),
            Event::Scalar(value, style, anchor, _) => {
                let null = style == ScalarStyle::Plain
                    && matches!(&*value, "~" | "null" | "Null" | "NULL");
                (
                    anchor,
                    vec![(String::new(), if null { String::new() } else { value.into() }, line)],
                )
            }
            Event::SequenceStart(anchor, _) => (anchor, self.sequence(depth)?),
            Event::MappingStart(anchor, _) => (anchor, self.mapping(depth)?),
            _ => (0, Leaves::new()),
        };
        self.spend(
            leaves.iter().map(|(path, value, _)| path.len() + value.len() + 16).sum(),
            line,
        )?;
        if anchor != 0 {
            self.anchors.insert(anchor, leaves.clone());
        }
        Ok(leaves)
    }

    fn spend(&mut self, bytes: usize, line: usize) -> anyhow::Result<()> {
        self.expanded = self.expanded.saturating_add(bytes);
        if self.expanded > MAX_EXPANDED_BYTES {
            bail!("line {line}: its aliases or its nesting expand to more than 16 MiB");
        }
        Ok(())
    }

    fn sequence(&mut self, depth: usize) -> anyhow::Result<Leaves> {
        let mut leaves = Leaves::new();
        for index in 0.. {
            match self.next()? {
                (Event::SequenceEnd, _) => break,
                item => leaves.extend(
                    self.node(item, depth + 1)?
                        .into_iter()
                        .map(|(path, value, line)| (format!("[{index}]{path}"), value, line)),
                ),
            }
        }
        Ok(leaves)
    }

    fn mapping(&mut self, depth: usize) -> anyhow::Result<Leaves> {
        let (mut merged, mut own, mut seen) = (Leaves::new(), Leaves::new(), HashMap::new());
        loop {
            let (key, line) = match self.next()? {
                (Event::MappingEnd, _) => break,
                (Event::Scalar(key, ..), line) => (key.into_owned(), line),
                (_, line) => bail!(
                    "line {line}: a key must be plain text; put a value with braces in quotes"
                ),
            };
            let value = self.next()?;
            let leaves = self.node(value, depth + 1)?;
            if key == "<<" {
                // Of several maps the first wins, so it goes last.
                let unindexed = |(path, value, line): (String, _, _)| {
                    (path.find('.').map_or(path.clone(), |dot| path[dot..].into()), value, line)
                };
                merged.extend(leaves.into_iter().rev().map(unindexed));
                continue;
            }
            if let Some(first) = seen.insert(key.clone(), line) {
                bail!(
                    "line {line}: `{}` stands twice in one map, also on line {first}, so it is ambiguous and Spring refuses it",
                    key.escape_debug()
                );
            }
            self.spend(key.len().saturating_mul(leaves.len()), line)?;
            own.extend(leaves.into_iter().map(|(path, value, at)| {
                (format!(".{key}{path}"), value, if path.starts_with('.') { at } else { line })
            }));
        }
        merged.retain(|(path, ..)| {
            path.split(['.', '[']).nth(1).is_none_or(|key| !seen.contains_key(key))
        });
        merged.append(&mut own);
        Ok(merged)
    }
}
