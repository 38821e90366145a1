//! The keys that Spring Boot binds for Redis, and the values of those that a file sets.

use std::{collections::BTreeMap, time::Duration};

use super::{
    document::{Entry, canonical},
    environment::{Environment, Resolved},
};
use crate::check::{
    report::{Limit, Place, Report},
    rules::closest,
};

pub(super) const NEW: &str = "spring.data.redis.";
const OLD: &str = "spring.redis.";

const KNOWN: &str = "host port database url username password client-name client-type timeout connect-timeout \
    ssl ssl.enabled ssl.bundle sentinel.master sentinel.nodes sentinel.username sentinel.password \
    cluster.nodes cluster.max-redirects masterreplica.nodes repositories.enabled \
    lettuce.shutdown-timeout lettuce.read-from lettuce.cluster.refresh.adaptive \
    lettuce.cluster.refresh.period lettuce.cluster.refresh.dynamic-refresh-sources";
const POOL: [&str; 6] =
    ["enabled", "max-active", "max-idle", "min-idle", "max-wait", "time-between-eviction-runs"];

fn known() -> Vec<String> {
    let pools = ["lettuce", "jedis"]
        .into_iter()
        .flat_map(|driver| POOL.map(|key| format!("{driver}.pool.{key}")));
    KNOWN.split_whitespace().map(String::from).chain(pools).collect()
}

/// A setting's value, and where the file sets it.
pub(super) struct Found<T> {
    pub(super) value: T,
    pub(super) place: Option<Place>,
}

/// The Redis settings that are set and not empty, by their key below the prefix.
pub(super) struct Keys {
    pub(super) prefix: &'static str,
    set: BTreeMap<String, (Entry, Resolved)>,
}

pub(super) fn place(entry: &Entry) -> Place {
    Place {
        file: entry.file.clone(),
        line: entry.line,
        shown: entry.key.escape_debug().to_string(),
    }
}

impl Keys {
    /// Reports the keys that Spring does not read.
    pub(super) fn gather(environment: &Environment, report: &mut Report) -> anyhow::Result<Self> {
        let under = |prefix: &'static str| {
            let all = environment
                .entries
                .iter()
                .filter_map(move |(key, entry)| Some((key.strip_prefix(prefix)?, entry)));
            // Boot 2 has this one under the new prefix too.
            all.filter(|(key, entry)| {
                !key.starts_with("repositories.") && !entry.value.trim().is_empty()
            })
        };
        let prefix =
            if under(NEW).next().is_none() && under(OLD).next().is_some() { OLD } else { NEW };
        for (at, (key, entry)) in under(OLD).enumerate() {
            if prefix == NEW {
                let message = format!("`{}` is ignored", entry.key.escape_debug());
                report.warning("ignored-key", Some(place(entry)), message, "Spring Boot 3 no longer binds `spring.redis`, and this file has settings under `spring.data.redis`.", format!("move it to `{NEW}{key}`"));
            } else if at == 0 {
                report.note(
                    "boot-2",
                    Some(place(entry)),
                    "read as Spring Boot 2, since the settings are under `spring.redis`",
                    "Boot 3 ignores all of them.",
                    "move them to `spring.data.redis` when you upgrade",
                );
            }
        }

        let (known, mut set) = (known(), BTreeMap::new());
        for (key, entry) in under(prefix) {
            let Some(name) = known.iter().find(|known| canonical(known) == key) else {
                unknown_key(report, entry, key, prefix, &known);
                continue;
            };
            let value = environment.resolve(entry)?;
            match &value {
                Ok(value) if value.trim().is_empty() => continue,
                Ok(_) => {}
                Err(placeholder) => {
                    // A password may contain what looks like a placeholder.
                    let needs = if name.ends_with("password") || name == "url" {
                        "a placeholder"
                    } else {
                        placeholder
                    };
                    let finding = if name.contains("timeout") || name.contains("pool") {
                        Report::warning
                    } else {
                        Report::note
                    };
                    finding(
                        report,
                        "unresolved",
                        Some(place(entry)),
                        format!("`{name}` is not known here: it needs {needs}"),
                        "It is set at build time or at run time, so it was not checked.",
                        "set the environment variable for this check, or give the placeholder a default",
                    );
                }
            }
            set.insert(name.clone(), (entry.clone(), value));
        }
        Ok(Self { prefix, set })
    }

    pub(super) fn place(&self, key: &str) -> Option<Place> {
        self.set.get(key).map(|(entry, _)| place(entry))
    }

    /// The keys that are set under `start`.
    pub(super) fn under(&self, start: &str) -> impl Iterator<Item = &str> {
        self.set.keys().map(String::as_str).filter(move |key| key.starts_with(start))
    }

    /// `None` if it is not set, or not known.
    pub(super) fn text(&self, key: &str) -> Option<&str> {
        self.set.get(key)?.1.as_deref().ok()
    }

    pub(super) fn is_unknown(&self, key: &str) -> bool {
        self.set.get(key).is_some_and(|(_, value)| value.is_err())
    }

    /// The value is `None` if it is not known or not valid. Only a valid one is ever shown.
    pub(super) fn parse<T>(
        &self,
        report: &mut Report,
        key: &str,
        default: T,
        form: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Found<Option<T>> {
        let Some(mut place) = self.place(key) else {
            return Found { value: Some(default), place: None };
        };
        let text = self.text(key).map(str::trim);
        let value = text.and_then(parse);
        match (text, &value) {
            (Some(text), Some(_)) => place.shown += &format!(": {text}"),
            (Some(_), None) => report.error(
                "invalid-value",
                Some(place.clone()),
                format!("`{key}` is not {form}"),
                "The application fails to start.",
                "in a properties file, a comment needs a line of its own",
            ),
            _ => {}
        }
        Found { value, place: Some(place) }
    }

    pub(super) fn number(
        &self,
        report: &mut Report,
        key: &str,
        default: i64,
    ) -> Found<Option<i64>> {
        self.parse(report, key, default, "a whole number", |text| text.parse().ok())
    }

    pub(super) fn flag(
        &self,
        report: &mut Report,
        key: &str,
        default: bool,
    ) -> Found<Option<bool>> {
        self.parse(report, key, default, "true or false", |text| match &*text.to_lowercase() {
            "true" | "on" | "yes" | "1" => Some(true),
            "false" | "off" | "no" | "0" => Some(false),
            _ => None,
        })
    }

    /// A negative duration is unlimited, and so is zero unless `zero_counts`.
    pub(super) fn limit(
        &self,
        report: &mut Report,
        key: &str,
        default: Limit,
        zero_counts: bool,
    ) -> Found<Limit> {
        let limit = |text: &str| {
            let seconds = seconds(text)?;
            Some(if seconds < 0.0 || (seconds == 0.0 && !zero_counts) {
                Limit::Unlimited
            } else {
                Limit::Of(Duration::try_from_secs_f64(seconds).ok()?)
            })
        };
        let Found { value, place } =
            self.parse(report, key, default, "a duration such as 500ms, 2s or PT0.5S", limit);
        Found { value: value.unwrap_or(Limit::Unknown), place }
    }
}

fn unknown_key(report: &mut Report, entry: &Entry, key: &str, prefix: &str, known: &[String]) {
    let names = || known.iter().map(String::as_str);
    let fix = match key {
        "user" => Some("username".into()),
        "commandtimeout" | "readtimeout" | "sotimeout" => Some("timeout".into()),
        _ if key.starts_with("pool.") => {
            closest(&format!("lettuce.{key}"), names()).map(String::from)
        }
        _ => closest(key, names())
            .or_else(|| {
                closest(&format!("lettuce.pool.{key}"), names())
                    .filter(|name| canonical(name).ends_with(key))
            })
            .map(String::from),
    };
    let why = match key.starts_with("pool.") {
        true => "Nothing has read a pool directly under the prefix since Spring Boot 2.",
        false => {
            "Spring Boot does not bind this key, and says nothing about it, unless your own code reads it."
        }
    };
    let fix = fix.map_or("remove it".into(), |name| format!("did you mean `{prefix}{name}`?"));
    report.warning(
        "unknown-key",
        Some(place(entry)),
        format!("`{}` is ignored", entry.key.escape_debug()),
        why,
        fix,
    );
}

/// Reads `5000` (milliseconds), `10s`, `-1ms` or ISO 8601's `PT0.5S`.
fn seconds(text: &str) -> Option<f64> {
    let text = text.to_lowercase();
    let (sign, unsigned) =
        text.strip_prefix('-').map_or((1.0, text.trim_start_matches('+')), |rest| (-1.0, rest));
    let Some(mut rest) = unsigned.strip_prefix('p') else {
        let (digits, unit) = unsigned
            .split_at(unsigned.find(|c: char| !c.is_ascii_digit()).unwrap_or(unsigned.len()));
        let units = [
            ("", 1e-3),
            ("ns", 1e-9),
            ("us", 1e-6),
            ("ms", 1e-3),
            ("s", 1.0),
            ("m", 60.0),
            ("h", 3600.0),
            ("d", 86_400.0),
        ];
        let nanos = digits.parse::<u64>().ok()? as f64
            * (units.iter().find(|(name, _)| *name == unit)?.1 * 1e9);
        return Some(sign * nanos.round() / 1e9);
    };
    let mut total = None;
    for (unit, size) in [('d', 86_400.0), ('t', 0.0), ('h', 3600.0), ('m', 60.0), ('s', 1.0)] {
        match rest.split_once(unit) {
            Some(("", after)) if unit == 't' => rest = after,
            None if unit == 't' => break,
            Some((number, after)) => {
                total = Some(
                    total.unwrap_or(0.0)
                        + number.parse::<f64>().ok().filter(|number| number.is_finite())? * size,
                );
                rest = after;
            }
            None => {}
        }
    }
    total.filter(|_| rest.is_empty()).map(|total| sign * total)
}
