//! The expressions that say which profiles a document is for.

use anyhow::bail;

const MAX_NESTING: usize = 32;
const OPERATORS: [char; 6] = ['!', '&', '|', ',', '(', ')'];

pub(super) fn tokens(expression: &str) -> impl Iterator<Item = &str> {
    let split = expression.split_inclusive(OPERATORS).flat_map(|piece| {
        let (name, operator) = piece.split_at(piece.trim_end_matches(OPERATORS).len());
        [name.trim(), operator]
    });
    split.filter(|token| !token.is_empty())
}

/// Whether a profile expression such as `prod & !eu` holds.
pub(super) fn matches(expression: &str, active: &[String]) -> anyhow::Result<bool> {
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
        let mut operator = None;
        loop {
            match tokens.next() {
                // Spring wants parentheses wherever both are used.
                Some(next @ ("&" | "|")) if *operator.get_or_insert(next) != next => return None,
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
