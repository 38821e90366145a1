//! What SnakeYAML, which follows YAML 1.1, makes of a value without quotes.

use super::document::{Kind, Slip};

/// The value as Java would print it, its kind, and whether that is not how it was written.
pub(super) fn resolve(text: &str) -> (String, Kind, Option<Slip>) {
    let typed = |value: String, kind, slip| {
        let slip = (value != text).then_some(slip);
        (value, kind, slip)
    };
    match text {
        "~" | "null" | "Null" | "NULL" => (String::new(), Kind::Text, None),
        "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => {
            typed("true".into(), Kind::Boolean, Slip::Respelt)
        }
        "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => {
            typed("false".into(), Kind::Boolean, Slip::Respelt)
        }
        _ => match number(text) {
            Some((value, kind, slip)) => typed(value, kind, slip),
            None => (text.into(), Kind::Text, None),
        },
    }
}

fn number(text: &str) -> Option<(String, Kind, Slip)> {
    // SnakeYAML takes anything longer for text.
    if text.len() > 1024 || !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (sign, digits) = (if text.starts_with('-') { "-" } else { "" }, unsigned.replace('_', ""));
    let integer = |digits: &str, radix, slip| {
        let digits = format!("{sign}{digits}");
        let value = match i128::from_str_radix(&digits, radix) {
            Ok(value) => value.to_string(),
            Err(_) if radix == 10 => digits,
            // Too large for any setting, so all that matters is that it changed.
            Err(_) => i128::MAX.to_string(),
        };
        Some((value, Kind::Integer, slip))
    };
    let float = |value: f64| {
        let value = if sign.is_empty() { value } else { -value };
        Some((java_double(value), Kind::Float, Slip::Respelt))
    };
    let base_60 =
        || digits.split(':').try_fold(0.0, |sum, it| Some(sum * 60.0 + it.parse::<f64>().ok()?));

    if regex!(r"^(0|[1-9][\d_]*)$").is_match(unsigned) {
        integer(&digits, 10, Slip::Respelt)
    } else if regex!(r"^0_*[0-7][0-7_]*$").is_match(unsigned) {
        let below_eight = digits.trim_start_matches('0').len() < 2;
        integer(&digits, 8, if below_eight { Slip::Respelt } else { Slip::Base })
    } else if regex!(r"^0(b_*[01][01_]*|x_*[[:xdigit:]][[:xdigit:]_]*)$").is_match(unsigned) {
        integer(&digits[2..], if digits.starts_with("0b") { 2 } else { 16 }, Slip::Respelt)
    } else if regex!(r"^[1-9][\d_]*(:[0-5]?\d)+$").is_match(unsigned) {
        integer(&base_60()?.to_string(), 10, Slip::Base)
    } else if regex!(r"^\d[\d_]*(:[0-5]?\d)+\.[\d_]*$").is_match(unsigned) {
        float(base_60()?)
    } else if regex!(r"^(\d[\d_]*\.[\d_]*|\.[\d_]+)([eE][-+]?\d+)?$|^\d[\d_]*[eE][-+]?\d+$")
        .is_match(unsigned)
    {
        float(digits.parse().ok()?)
    } else if matches!(unsigned, ".inf" | ".Inf" | ".INF") {
        float(f64::INFINITY)
    } else {
        float(matches!(text, ".nan" | ".NaN" | ".NAN").then_some(f64::NAN)?)
    }
}

fn java_double(value: f64) -> String {
    if value == 0.0 || !value.is_finite() || (1e-3..1e7).contains(&value.abs()) {
        return format!("{value:?}").replace("inf", "Infinity");
    }
    let text = format!("{value:E}");
    if text.contains('.') { text } else { text.replace('E', ".0E") }
}
