//! Spring's view of a set of files: profiles decide which documents apply, and placeholders are filled in.

use std::{cell::Cell, collections::BTreeMap, path::Path};

use anyhow::bail;

use super::document::{self, Document, Entry, canonical};

/// Placeholders can multiply a small file without end.
const MAX_EXPANSIONS: u32 = 10_000;
const MAX_NESTING: usize = 32;
const MAX_VALUE: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Environment {
    /// By canonical key. A later document has replaced an earlier one's.
    pub(super) entries: BTreeMap<String, Entry>,
    pub(super) profiles: Vec<String>,
    /// Profiles that were asked for, and that no document or file is for.
    pub(super) unused: Vec<String>,
    /// The entry that names the active profile, if its value is not known.
    pub(super) unknown_profile: Option<Entry>,
    expansions: Cell<u32>,
}

/// A value, or the placeholder in it that has none.
pub(super) type Resolved = Result<String, String>;

/// The profiles that a document is for.
fn condition(document: &Document) -> Option<&str> {
    let is_condition = |entry: &&Entry| {
        matches!(&*canonical(&entry.key), "spring.config.activate.onprofile" | "spring.profiles")
    };
    document
        .iter()
        .find(is_condition)
        .map(|entry| entry.value.trim())
        .filter(|condition| !condition.is_empty())
}

pub(super) fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

impl Environment {
    pub(super) fn load(path: &Path, asked: &[String]) -> anyhow::Result<Self> {
        let mut documents = document::read(path)?;
        let mut this = Self::default();
        documents
            .iter()
            .filter(|document| condition(document).is_none())
            .for_each(|document| this.apply(document));
        this.choose_profiles(asked)?;

        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let mut used: Vec<String> =
            documents.iter().filter_map(condition).flat_map(tokens).map(Into::into).collect();
        for profile in this.profiles.iter().filter(|profile| !profile.contains(['/', '\\'])) {
            // In this order, since a properties file beats a YAML file beside it.
            for extension in ["yaml", "yml", "properties"] {
                let beside = path.with_file_name(format!("{stem}-{profile}.{extension}"));
                if beside.is_file() {
                    documents.extend(document::read(&beside)?);
                    used.push(profile.clone());
                }
            }
        }
        this.unused = asked
            .iter()
            .filter(|profile| {
                !used.contains(profile) && !this.entries.contains_key(&group_key(profile))
            })
            .cloned()
            .collect();
        this.entries.clear();
        for document in &documents {
            if condition(document)
                .map_or(Ok(true), |condition| matches(condition, &this.profiles))?
            {
                this.apply(document);
            }
        }
        Ok(this)
    }

    fn apply(&mut self, document: &Document) {
        self.entries.extend(document.iter().map(|entry| (canonical(&entry.key), entry.clone())));
    }

    fn choose_profiles(&mut self, asked: &[String]) -> anyhow::Result<()> {
        let mut unknown = None;
        let mut named = |key: &str| {
            let Some(entry) = self.entries.get(key) else { return anyhow::Ok(Vec::new()) };
            let value = self
                .resolve(entry)?
                .inspect_err(|_| unknown = Some(entry.clone()))
                .unwrap_or_default();
            Ok(list(&value).map(String::from).collect::<Vec<_>>())
        };
        let mut waiting = [
            named("spring.profiles.include")?,
            if asked.is_empty() { named("spring.profiles.active")? } else { asked.into() },
        ]
        .concat();
        if waiting.is_empty() {
            waiting = named("spring.profiles.default")?;
            waiting.extend(waiting.is_empty().then(|| "default".into()));
        }
        let mut profiles = Vec::new();
        waiting.reverse();
        while let Some(profile) = waiting.pop() {
            if !profiles.contains(&profile) && profiles.len() < 256 {
                waiting.extend(named(&group_key(&profile))?.into_iter().rev());
                profiles.push(profile);
            }
        }
        (self.profiles, self.unknown_profile) = (profiles, unknown);
        Ok(())
    }

    /// An entry's value. A placeholder takes an environment variable, another key, or its default.
    pub(super) fn resolve(&self, entry: &Entry) -> anyhow::Result<Resolved> {
        let resolved = self.expand(&entry.value, &mut vec![canonical(&entry.key)]);
        let resolved = resolved
            .map_err(|error| error.context(format!("{}: line {}", entry.file, entry.line)))?;
        let is_marker =
            |value: &str| value.len() > 2 && value.starts_with('@') && value.ends_with('@');
        Ok(resolved.and_then(|value| {
            if is_marker(value.trim()) { Err("a build tool's @marker@".into()) } else { Ok(value) }
        }))
    }

    /// `trail` has the keys whose values are being expanded.
    fn expand(&self, mut text: &str, trail: &mut Vec<String>) -> anyhow::Result<Resolved> {
        let mut out = String::new();
        while let Some((before, inside, after)) = first_placeholder(text) {
            if self.expansions.replace(self.expansions.get() + 1) > MAX_EXPANSIONS
                || trail.len() > MAX_NESTING
                || out.len() > MAX_VALUE
            {
                bail!("its placeholders expand without end");
            }
            let colon = outside_braces(inside, ':');
            let (name, default) =
                colon.map_or((inside, None), |at| (&inside[..at], Some(&inside[at + 1..])));
            trail.push(String::new());
            let value = match self.expand(name, trail)? {
                Ok(name) => self.look_up(&name, default, trail)?,
                unknown => unknown,
            };
            trail.pop();
            let Ok(value) = value else { return Ok(value) };
            out = out + before + &value;
            text = after;
        }
        Ok(Ok(out + text))
    }

    fn look_up(
        &self,
        name: &str,
        default: Option<&str>,
        trail: &mut Vec<String>,
    ) -> anyhow::Result<Resolved> {
        let variable = |name: &str| {
            (!name.is_empty() && !name.contains(['=', '\0']))
                .then(|| std::env::var(name).ok())
                .flatten()
        };
        if let Some(value) =
            variable(name).or_else(|| variable(&name.replace(['.', '-'], "_").to_uppercase()))
        {
            return Ok(Ok(value));
        }
        let key = canonical(name);
        match (self.entries.get(&key), default) {
            (Some(_), _) if trail.contains(&key) => {
                bail!("its placeholders form a cycle, through `{}`", name.escape_debug())
            }
            (Some(entry), _) => {
                trail.pop();
                trail.push(key);
                self.expand(&entry.value, trail)
            }
            (None, Some(default)) => self.expand(default, trail),
            (None, None) => Ok(Err(format!("${{{}}}", name.escape_debug()))),
        }
    }
}

fn group_key(profile: &str) -> String {
    canonical(&format!("spring.profiles.group.{profile}"))
}

/// The text before the first `${…}`, inside it, and after it.
fn first_placeholder(text: &str) -> Option<(&str, &str, &str)> {
    let (before, rest) = text.split_once("${")?;
    let end = outside_braces(rest, '}')?;
    Some((before, &rest[..end], &rest[end + 1..]))
}

fn outside_braces(text: &str, wanted: char) -> Option<usize> {
    let mut depth = 0;
    text.find(|c| {
        let found = c == wanted && depth == 0;
        depth += i32::from(c == '{') - i32::from(c == '}');
        found
    })
}

const OPERATORS: [char; 6] = ['!', '&', '|', ',', '(', ')'];

fn tokens(expression: &str) -> impl Iterator<Item = &str> {
    let split = expression.split_inclusive(OPERATORS).flat_map(|piece| {
        let (name, operator) = piece.split_at(piece.trim_end_matches(OPERATORS).len());
        [name.trim(), operator]
    });
    split.filter(|token| !token.is_empty())
}

/// Whether a profile expression such as `prod & !eu` holds.
fn matches(expression: &str, active: &[String]) -> anyhow::Result<bool> {
    fn term<'a>(
        tokens: &mut impl Iterator<Item = &'a str>,
        active: &[String],
        depth: usize,
    ) -> Option<bool> {
        match tokens.next().filter(|_| depth < MAX_NESTING)? {
            "!" => Some(!term(tokens, active, depth + 1)?),
            "(" => chain(tokens, active, depth + 1, Some(")")),
            name => {
                (!name.contains(OPERATORS)).then(|| active.iter().any(|profile| profile == name))
            }
        }
    }
    fn chain<'a>(
        tokens: &mut impl Iterator<Item = &'a str>,
        active: &[String],
        depth: usize,
        end: Option<&str>,
    ) -> Option<bool> {
        let mut holds = term(tokens, active, depth)?;
        loop {
            match tokens.next() {
                Some("&") => holds &= term(tokens, active, depth)?,
                Some("|") => holds |= term(tokens, active, depth)?,
                Some(",") => return Some(chain(tokens, active, depth + 1, end)? || holds),
                other => return (other == end).then_some(holds),
            }
        }
    }
    match chain(&mut tokens(expression), active, 0, None) {
        Some(holds) => Ok(holds),
        None => bail!("`{}` is not a profile expression", expression.escape_debug()),
    }
}
