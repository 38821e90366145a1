//! Flattens YAML as Spring does, and refuses what its parser, SnakeYAML, refuses.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, anyhow, bail};
use saphyr_parser::{Event, Parser, ScalarStyle, Span, Tag};

use super::{
    document::{Document, Entry, Kind, Origin, Slip, join},
    scalar,
};

/// Aliases can multiply a small file without end.
const MAX_EXPANDED_BYTES: usize = 32 << 20;
const MAX_DEPTH: usize = 64;
/// Stands for the first `@` of a build tool's `@name@` while the text is parsed.
const MARKER: &str = "\u{e000}";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    Spring,
    /// Values stay as they are written, and tags name classes.
    Redisson,
}

/// Reads the texts of one check, which share one allowance for aliases.
#[derive(Default)]
pub(super) struct Reader {
    expanded: usize,
}

impl Reader {
    pub(super) fn parse(
        &mut self,
        text: &str,
        origin: &Origin,
        dialect: Dialect,
    ) -> anyhow::Result<Vec<Document>> {
        let text = regex!(r"@([\w.-]+@)").replace_all(text, format!("{MARKER}$1"));
        let events =
            Parser::new_from_str(&text).collect::<Result<Vec<_>, _>>().map_err(|error| {
                let line = origin.line(error.marker().line());
                anyhow!("line {line}: not valid YAML: {}; {QUOTE}", without_quotation(error.info()))
            })?;
        if let Some((line, fault)) = forbidden_character(&text, &events) {
            bail!("line {}: not valid YAML to Spring: {fault}", origin.line(line));
        }
        let (events, anchors, expanded) = (events.into_iter(), HashMap::new(), &mut self.expanded);
        let mut walk = Walk { events, anchors, expanded, origin, dialect };
        let mut documents = Vec::new();
        while let Some((event, _)) = walk.events.next() {
            if let Event::DocumentStart(_) = event {
                let root = walk.next()?;
                let leaves = walk.node(root, 0)?.into_iter();
                let entry = |leaf: Leaf| Entry {
                    key: leaf.entry.key.trim_start_matches('.').into(),
                    ..leaf.entry
                };
                documents.push(join(leaves.map(entry).collect()));
            }
        }
        Ok(documents)
    }
}

const QUOTE: &str = "if a value there has punctuation, put it in quotes";

/// The parser quotes the character that it met, which may be a password's.
fn without_quotation(info: &str) -> &str {
    info.split(": `").next().unwrap_or(info)
}

/// SnakeYAML takes no control characters, and a tab only in a value or a comment, or after a plain value.
fn forbidden_character(text: &str, events: &[(Event, Span)]) -> Option<(usize, &'static str)> {
    let mut scalars = (events.iter())
        .filter_map(|(event, span)| match event {
            Event::Scalar(value, style, ..)
                if *style != ScalarStyle::Plain || !value.is_empty() =>
            {
                Some((span.start.index()..span.end.index(), *style == ScalarStyle::Plain))
            }
            _ => None,
        })
        .peekable();
    let (mut line, mut in_comment, mut after_plain) = (1, false, false);
    for (at, c) in text.chars().enumerate() {
        while scalars.next_if(|(range, _)| range.end <= at).is_some() {}
        let inside = scalars.peek().filter(|(range, _)| range.contains(&at));
        match (c, inside) {
            ('\n', _) => (line, in_comment, after_plain) = (line + 1, false, false),
            ('\t', None) if !in_comment && !after_plain => {
                return Some((line, "it has a tab; use spaces"));
            }
            (' ' | '\t', _) => {}
            _ if c.is_control()
                || matches!(c, '\u{2028}' | '\u{2029}' | '\u{fffe}' | '\u{ffff}') =>
            {
                return Some((line, "it has a control character; remove it"));
            }
            (_, Some((_, plain))) => after_plain = *plain,
            (_, None) => (in_comment, after_plain) = (in_comment || c == '#', false),
        }
    }
    None
}

/// A value, whose key is the path to it from some node.
#[derive(Clone)]
struct Leaf {
    entry: Entry,
    /// The length of the path's first step, which a merge may override.
    step: usize,
}

struct Walk<'a> {
    events: std::vec::IntoIter<(Event<'a>, Span)>,
    anchors: HashMap<usize, Vec<Leaf>>,
    expanded: &'a mut usize,
    origin: &'a Origin,
    dialect: Dialect,
}

impl<'a> Walk<'a> {
    fn next(&mut self) -> anyhow::Result<(Event<'a>, usize)> {
        let (event, span) = self.events.next().context("the YAML ends early")?;
        Ok((event, self.origin.line(span.start.line())))
    }

    fn node(
        &mut self,
        (event, line): (Event<'a>, usize),
        depth: usize,
    ) -> anyhow::Result<Vec<Leaf>> {
        if depth > MAX_DEPTH {
            bail!("line {line}: nested more than {MAX_DEPTH} deep");
        }
        let (anchor, leaves) = match event {
            Event::Alias(anchor) => {
                let leaves = self.anchors.get(&anchor).cloned();
                (0, leaves.with_context(|| format!("line {line}: an alias refers to itself"))?)
            }
            Event::Scalar(text, style, anchor, tag) => {
                let mut leaf = self.scalar(&text, style, tag.as_deref(), line)?;
                if anchor != 0 && text.is_empty() {
                    leaf.entry.slip = Some(Slip::Anchor);
                }
                (anchor, vec![leaf])
            }
            Event::SequenceStart(anchor, tag) => {
                self.core_tag(tag.as_deref(), line)?;
                (anchor, self.sequence(depth, line)?)
            }
            Event::MappingStart(anchor, tag) => {
                self.core_tag(tag.as_deref(), line)?;
                (anchor, self.mapping(depth)?)
            }
            _ => (0, Vec::new()),
        };
        self.spend(
            leaves.iter().map(|it| it.entry.key.len() + it.entry.value.len() + 64).sum(),
            line,
        )?;
        if anchor != 0 {
            self.anchors.insert(anchor, leaves.clone());
        }
        Ok(leaves)
    }

    fn core_tag<'t>(&self, tag: Option<&'t Tag>, line: usize) -> anyhow::Result<Option<&'t str>> {
        const KNOWN: [&str; 7] = ["str", "int", "float", "bool", "null", "seq", "map"];
        match tag.filter(|_| self.dialect == Dialect::Spring) {
            None => Ok(None),
            Some(tag) if tag.is_yaml_core_schema() && KNOWN.contains(&&*tag.suffix) => {
                Ok(Some(&tag.suffix))
            }
            Some(_) => bail!(
                "line {line}: not valid YAML to Spring: `!` starts a tag, so put the value in quotes"
            ),
        }
    }

    fn scalar(
        &self,
        text: &str,
        style: ScalarStyle,
        tag: Option<&Tag>,
        line: usize,
    ) -> anyhow::Result<Leaf> {
        let (tag, plain) = (self.core_tag(tag, line)?, style == ScalarStyle::Plain);
        if plain && text.starts_with(['@', '`', '%']) {
            bail!(
                "line {line}: not valid YAML: a value starts with a reserved character, so put it in quotes"
            );
        }
        let restored = text.replace(MARKER, "@");
        let is_typed = tag.map_or(plain, |tag| tag != "str")
            && (self.dialect == Dialect::Spring || matches!(text, "~" | "null"));
        let (value, kind, slip) = match style {
            ScalarStyle::Plain if text.starts_with(MARKER) => (restored, Kind::Marker, None),
            _ if is_typed => scalar::resolve(&restored),
            ScalarStyle::Literal => (restored, Kind::Block(line + 1), None),
            _ => (restored, Kind::Text, None),
        };
        if matches!(tag, Some("int" | "float" | "bool")) && kind == Kind::Text {
            bail!("line {line}: not valid YAML: the value is not of the type that its tag names");
        }
        let file = self.origin.file.clone();
        Ok(Leaf { entry: Entry { key: String::new(), value, kind, slip, file, line }, step: 0 })
    }

    fn spend(&mut self, bytes: usize, line: usize) -> anyhow::Result<()> {
        *self.expanded = self.expanded.saturating_add(bytes);
        if *self.expanded > MAX_EXPANDED_BYTES {
            bail!("line {line}: its aliases or its nesting expand to more than 32 MiB");
        }
        Ok(())
    }

    fn sequence(&mut self, depth: usize, line: usize) -> anyhow::Result<Vec<Leaf>> {
        let mut leaves = Vec::new();
        for index in 0.. {
            match self.next()? {
                (Event::SequenceEnd, _) if index == 0 => {
                    leaves.push(self.scalar("", ScalarStyle::Plain, None, line)?)
                }
                (Event::SequenceEnd, _) => {}
                item => {
                    leaves.extend(self.node(item, depth + 1)?.into_iter().map(|mut leaf| {
                        leaf.entry.key.insert_str(0, &format!("[{index}]"));
                        leaf
                    }));
                    continue;
                }
            }
            break;
        }
        Ok(leaves)
    }

    fn mapping(&mut self, depth: usize) -> anyhow::Result<Vec<Leaf>> {
        let (mut merges, mut leaves, mut seen) = (Vec::new(), Vec::new(), HashMap::new());
        loop {
            let (key, line) = match self.next()? {
                (Event::MappingEnd, _) => break,
                key @ (Event::Scalar(..), line) => {
                    (self.node(key, depth + 1)?.remove(0).entry, line)
                }
                (_, line) => bail!(
                    "line {line}: a key must be plain text; put a value with braces in quotes"
                ),
            };
            let value = self.next()?;
            let below = self.node(value, depth + 1)?;
            if key.value == "<<" {
                merges.push((below, line));
                continue;
            }
            let step = format!(".{}", key.value);
            if let Some(first) = seen.insert(step.clone(), line) {
                let key = Entry { key: key.value.clone(), ..key }.shown_key();
                bail!(
                    "line {line}: `{key}` stands twice in one map, also on line {first}, so it is ambiguous and Spring refuses it"
                );
            }
            self.spend(step.len().saturating_mul(below.len()), line)?;
            leaves.extend(below.into_iter().map(|Leaf { entry, .. }| {
                let line = if entry.key.contains('.') { entry.line } else { line };
                Leaf {
                    entry: Entry { key: format!("{step}{}", entry.key), line, ..entry },
                    step: step.len(),
                }
            }));
        }
        merge(merges, seen.into_keys().collect(), leaves)
    }
}

/// Adds what each `<<` brings. A key's whole value comes from the first map that has the key.
fn merge(
    merges: Vec<(Vec<Leaf>, usize)>,
    own_keys: HashSet<String>,
    own: Vec<Leaf>,
) -> anyhow::Result<Vec<Leaf>> {
    let (mut merged, mut owners) = (Vec::new(), HashMap::new());
    for (number, (leaves, line)) in merges.into_iter().enumerate() {
        for mut leaf in leaves {
            let path = &mut leaf.entry.key;
            let Some(start) = path.find('.') else {
                bail!("line {line}: not valid YAML: `<<` needs a map, or a list of maps");
            };
            let map = (number, path.drain(..start).collect::<String>());
            let key = path.get(..leaf.step).unwrap_or(path);
            if !own_keys.contains(key)
                && *owners.entry(key.to_owned()).or_insert(map.clone()) == map
            {
                merged.push(leaf);
            }
        }
    }
    merged.extend(own);
    Ok(merged)
}
