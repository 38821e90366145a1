//! How Spring's binder converts a value to the type of its key.

use super::document::{ITEM_END, Kind};

/// A field of a primitive type can't be empty.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Type {
    Text,
    List,
    Number { may_be_empty: bool },
    Flag { may_be_empty: bool },
    Duration,
    Driver,
}

#[derive(Clone, PartialEq)]
pub(super) enum Value {
    /// The default stays.
    Unset,
    Text(String),
    List(Vec<String>),
    Number(i64),
    Flag(bool),
    Nanoseconds(i128),
}

const SECOND: i128 = 1_000_000_000;

impl Type {
    pub(super) fn form(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::List => "a list whose indexes count up from 0",
            Self::Number { .. } => "a whole number",
            Self::Flag { .. } => "true or false",
            Self::Duration => "a duration such as 500ms, 2s or PT0.5S",
            Self::Driver => "lettuce or jedis",
        }
    }

    /// `None` if the binder refuses it.
    pub(super) fn convert(self, text: &str, kind: Kind) -> Option<Value> {
        Some(match (self, kind) {
            (Self::Text, _) => Value::Text(text.into()),
            (Self::List, Kind::BrokenList) => return None,
            (Self::List, Kind::List) => Value::List(text.split(ITEM_END).map(Into::into).collect()),
            (Self::List, _) if text.is_empty() => Value::List(Vec::new()),
            (Self::List, _) => {
                Value::List(text.split(',').map(|it| it.trim_ascii().into()).collect())
            }
            (Self::Number { may_be_empty } | Self::Flag { may_be_empty }, _) if text.is_empty() => {
                may_be_empty.then_some(Value::Unset)?
            }
            _ if text.is_empty() => Value::Unset,
            (Self::Number { .. }, Kind::Float) => {
                let whole = text.parse::<f64>().ok()? as i64;
                Value::Number(i32::try_from(whole).ok()?.into())
            }
            (Self::Number { .. }, _) => Value::Number(number(text)?.into()),
            (Self::Flag { .. }, Kind::Integer) => return None,
            (Self::Flag { .. }, _) => match &*text.trim_ascii().to_lowercase() {
                "true" | "on" | "yes" | "1" => Value::Flag(true),
                "false" | "off" | "no" | "0" => Value::Flag(false),
                _ => return None,
            },
            (Self::Duration, _) => Value::Nanoseconds(
                simple(text)
                    .or_else(|| iso(text))
                    .filter(|it| i64::try_from(it / SECOND).is_ok())?,
            ),
            // Boot chooses the driver by comparing the text, so a space around it chooses none.
            (Self::Driver, _) => Value::Text(
                ["lettuce", "jedis"].into_iter().find(|it| it.eq_ignore_ascii_case(text))?.into(),
            ),
        })
    }
}

/// Spaces count for nothing, even between digits.
fn number(text: &str) -> Option<i32> {
    let text: String = text.split_ascii_whitespace().collect();
    match regex!(r"^(-?)(?:0[xX]|#)([[:xdigit:]]+)$").captures(&text) {
        Some(hex) => i32::from_str_radix(&format!("{}{}", &hex[1], &hex[2]), 16).ok(),
        None => text.parse().ok(),
    }
}

/// `5000`, which is milliseconds, `10s` or `-1ms`.
fn simple(text: &str) -> Option<i128> {
    let count = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = match &*text[count.len()..].to_lowercase() {
        "ns" => 1,
        "us" => 1000,
        "" | "ms" => 1_000_000,
        "s" => SECOND,
        "m" => 60 * SECOND,
        "h" => 3600 * SECOND,
        "d" => 86_400 * SECOND,
        _ => return None,
    };
    Some(i128::from(count.parse::<i64>().ok()?) * unit)
}

/// ISO 8601's `PT0.5S`, in which only seconds may have a fraction.
fn iso(text: &str) -> Option<i128> {
    let form = regex!(
        r"(?i)^[-+]?P(?:([-+]?\d+)D)?(?:T(?:([-+]?\d+)H)?(?:([-+]?\d+)M)?(?:([-+]?\d+)(?:[.,](\d{0,9}))?S)?)?$"
    );
    let parts = form.captures(text).filter(|_| !text.ends_with(['P', 'p', 'T', 't']))?;
    let part = |at| parts.get(at).map_or("0", |part| part.as_str());
    let signed = |text: &str, size: i128| if text.starts_with('-') { -size } else { size };
    let mut total = signed(part(4), format!("{:0<9}", part(5)).parse().ok()?);
    for (at, seconds) in [(1, 86_400), (2, 3600), (3, 60), (4, 1)] {
        total += i128::from(part(at).parse::<i64>().ok()?) * seconds * SECOND;
    }
    Some(signed(text, total))
}
