//! Checks Spring Boot's Redis settings. A file shows neither the classpath nor the beans, so some
//! findings say "unless".

mod document;
mod environment;
mod keys;
mod server;

use std::{path::Path, time::Duration};

use environment::Environment;
use keys::{Found, Keys};
use server::Server;

use super::{
    Checked,
    report::{Limit, Place, Report},
    rules,
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Driver {
    Lettuce,
    Jedis,
}

impl Driver {
    fn key(self) -> &'static str {
        ["lettuce", "jedis"][self as usize]
    }

    fn name(self) -> &'static str {
        ["Lettuce", "Jedis"][self as usize]
    }

    /// The connect timeout and the command timeout.
    fn defaults(self) -> [Limit; 2] {
        [[10, 60], [2, 2]][self as usize].map(|seconds| Limit::Of(Duration::from_secs(seconds)))
    }
}

fn origin(place: &Option<Place>) -> String {
    let name = |place: &Place| {
        Path::new(&place.file).file_name().unwrap_or_default().display().to_string()
    };
    place.as_ref().map_or("default".into(), |place| format!("{}:{}", name(place), place.line))
}

pub(super) fn check(path: &Path, profiles: &[String]) -> anyhow::Result<Checked> {
    let environment = Environment::load(path, profiles)?;
    let mut report = Report::default();
    report.set(
        "profiles",
        environment.profiles.join(","),
        if profiles.is_empty() { "the file" } else { "--profile" },
    );
    for profile in &environment.unused {
        report.warning(
            "unknown-profile",
            None,
            format!("no document or file is for the profile `{}`", profile.escape_debug()),
            "Only the common settings were read.",
            "check its spelling",
        );
    }
    if let Some(entry) = &environment.unknown_profile {
        report.warning(
            "unresolved",
            Some(keys::place(entry)),
            "the active profile is not known here",
            "It is set at build time or at run time, so its settings were not read.",
            "pass --profile",
        );
    }
    let keys = Keys::gather(&environment, &mut report)?;
    if keys.under("").next().is_none() {
        report.warning(
            "no-settings",
            None,
            "the file sets nothing for Redis",
            "What follows are Spring Boot's defaults.",
            "check the file's name, its indentation and --profile",
        );
    }

    let driver = driver(&keys, &mut report);
    let server = Server::read(&keys, &mut report);
    let [connect, command] = timeouts(&keys, driver, &mut report);
    let wait = pool(&keys, driver, &mut report);
    resending(&keys, driver, server.clustered, [connect, command, wait], &mut report);

    let toml = |with_secrets| server.to_toml(command, connect, wait, with_secrets);
    let config = toml(true).and_then(|toml| redonce::Config::from_toml(&toml).ok());
    Ok(Checked { report, toml: toml(false).filter(|_| config.is_some()), config })
}

fn driver(keys: &Keys, report: &mut Report) -> Driver {
    let only_jedis =
        keys.under("jedis.").next().is_some() && keys.under("lettuce.").next().is_none();
    let named = |text: &str| {
        [Driver::Lettuce, Driver::Jedis]
            .into_iter()
            .find(|driver| text.eq_ignore_ascii_case(driver.key()))
    };
    let guess = if only_jedis { Driver::Jedis } else { Driver::Lettuce };
    let Found { value, place } =
        keys.parse(report, "client-type", guess, "lettuce or jedis", named);
    let driver = value.unwrap_or(guess);
    report.set(
        "driver",
        driver.key(),
        if place.is_none() && only_jedis {
            "only `jedis.*` keys are set".into()
        } else {
            origin(&place)
        },
    );
    if place.is_none() && only_jedis {
        let first = keys.under("jedis.").next().and_then(|key| keys.place(key));
        report.note(
            "driver-assumed",
            first,
            "read as Jedis, unless Lettuce is on the classpath",
            "Spring Boot's starter brings Lettuce, which wins and does not read `jedis.pool.*`.",
            "set `client-type`",
        );
    }
    let other = if driver == Driver::Jedis { Driver::Lettuce } else { Driver::Jedis };
    for key in keys.under(other.key()) {
        let why = format!(
            "The driver is {}, unless the classpath or a bean says otherwise, and it does not read `{}.*`.",
            driver.name(),
            other.key()
        );
        report.warning(
            "ignored-key",
            keys.place(key),
            format!("`{key}` is ignored"),
            why,
            format!("move it under `{}`, or set `client-type`", driver.key()),
        );
    }
    driver
}

fn timeouts(keys: &Keys, driver: Driver, report: &mut Report) -> [Limit; 2] {
    let (prefix, [connect, command]) = (keys.prefix, driver.defaults());
    let (connect, command) = (
        keys.limit(report, "connect-timeout", connect, false),
        keys.limit(report, "timeout", command, false),
    );
    let from = |found: &Found<Limit>| {
        found
            .place
            .as_ref()
            .map_or(format!("{}'s default", driver.name()), |_| origin(&found.place))
    };
    report.set_limit("connect_timeout", connect.value, from(&connect));
    report.set_limit("command_timeout", command.value, from(&command));

    let whose = match (&connect.place, &command.place) {
        (Some(_), _) => String::new(),
        (None, Some(_)) => format!(
            ", {}'s default: `timeout` is the command timeout, and does not cover connecting",
            driver.name()
        ),
        (None, None) => format!(", {}'s default", driver.name()),
    };
    rules::connect_timeout(
        report,
        connect.value,
        connect.place.or(command.place.clone()),
        &format!("{prefix}connect-timeout"),
        &whose,
    );

    let why = "While Redis is stalled, each request holds its thread for that long, until the service has none left.";
    let fix =
        format!("set `{prefix}timeout`, for instance to 500ms; `redonce tune` measures a value");
    match (command.value, command.place) {
        (Limit::Unlimited, place) => report.error(
            "command-timeout-unlimited",
            place,
            "the command timeout is unlimited",
            why,
            fix,
        ),
        (limit, None) => {
            let finding = if driver == Driver::Lettuce { Report::error } else { Report::warning };
            finding(
                report,
                "command-timeout-missing",
                None,
                format!(
                    "no command timeout is set, so {}'s {limit} applies, unless a bean sets one",
                    driver.name()
                ),
                why,
                fix,
            );
        }
        (limit @ Limit::Of(time), place) if time > Duration::from_secs(5) => report.warning(
            "command-timeout-long",
            place,
            format!("the command timeout is {limit}"),
            why,
            fix,
        ),
        _ => {}
    }
    [connect.value, command.value]
}

/// Returns the time that a caller may wait for the pool.
fn pool(keys: &Keys, driver: Driver, report: &mut Report) -> Limit {
    let key = |name: &str| format!("{}.pool.{name}", driver.key());
    let [active, idle, least] = [("max-active", 8), ("max-idle", 8), ("min-idle", 0)]
        .map(|(name, default)| keys.number(report, &key(name), default));
    let wait = keys.limit(report, &key("max-wait"), Limit::Unlimited, true);
    let eviction = keys.limit(report, &key("time-between-eviction-runs"), Limit::Unlimited, false);
    let enabled = keys.flag(report, &key("enabled"), true);
    report.set_limit("pool_timeout", wait.value, origin(&wait.place));
    for (name, found) in [("max_active", &active), ("max_idle", &idle), ("min_idle", &least)] {
        report.set(name, found.value, origin(&found.place));
    }

    let first = [&active.place, &wait.place, &idle.place, &least.place]
        .into_iter()
        .flatten()
        .next()
        .cloned();
    if enabled.value == Some(false) {
        if first.is_some() {
            report.warning(
                "ignored-key",
                enabled.place,
                "the pool's settings are ignored, since it is turned off",
                "",
                "remove them, or turn it on",
            );
        }
        return Limit::Of(Duration::ZERO);
    }
    if driver == Driver::Lettuce && first.is_some() {
        let why = "Lettuce shares one connection. Its pool serves only blocking commands and transactions, so `max-active` and `max-wait` don't bound the rest.";
        report.warning("pool-not-used", first.clone(), "the pool does not limit ordinary commands, unless a bean turns `shareNativeConnection` off", why, "bound calls with the command timeout, or with a redonce pool's `max_in_flight`");
    }
    if wait.value == Limit::Unlimited && (driver == Driver::Jedis || first.is_some()) {
        let finding = if driver == Driver::Jedis { Report::error } else { Report::warning };
        finding(
            report,
            "pool-timeout-unlimited",
            wait.place.clone().or(first),
            "the wait for the pool is unlimited",
            "Once every connection is taken, callers wait for ever.",
            format!("set `{}{}`, for instance to 300ms", keys.prefix, key("max-wait")),
        );
    }
    if least.value > Some(0) && eviction.value == Limit::Unlimited {
        report.warning("min-idle-inactive", least.place.clone(), "`min-idle` has no effect", "Only the eviction thread tops the pool up, and it needs a positive `time-between-eviction-runs`.", "set `time-between-eviction-runs`, for instance to 30s");
    }
    for (name, found) in [("max-idle", idle), ("min-idle", least)] {
        if let (Some(value), Some(most @ 0..), Some(place)) =
            (found.value, active.value, found.place)
            && value > most
        {
            report.warning(
                "idle-above-active",
                Some(place),
                format!("`{name}` is {value}, above the {most} of `max-active`"),
                "The pool never holds more than `max-active`.",
                "lower it, or raise `max-active`",
            );
        }
    }
    wait.value
}

/// Also reports the longest call and the load that retries can make.
fn resending(
    keys: &Keys,
    driver: Driver,
    clustered: bool,
    [connect, command, wait]: [Limit; 3],
    report: &mut Report,
) {
    let fix =
        "no key turns this off: put `redonce proxy` in between, and turn resending off in code";
    let attempts = keys.number(report, "cluster.max-redirects", 5);
    let (longest, how, load, because) = match (driver, clustered) {
        (Driver::Lettuce, _) => {
            let why = "After a reconnect it sends the commands that were in flight again, so a write whose reply was lost runs twice.";
            report.warning(
                "driver-resends-writes",
                keys.place("client-type"),
                "Lettuce resends writes, unless a bean turns that off",
                why,
                fix,
            );
            (connect.plus(command), "connect + command", 2, "one resend for each reconnect")
        }
        (Driver::Jedis, true) => {
            let why = "After a timeout it sends the command again, so a write whose reply was late runs twice.";
            report.warning(
                "driver-resends-writes",
                keys.place("cluster.nodes"),
                "Jedis Cluster retries writes, unless a bean turns that off",
                why,
                fix,
            );
            let count = attempts.value.unwrap_or(5).clamp(1, 1_000_000);
            if count > 4 {
                let why = "Each attempt loads a cluster that is in trouble.";
                report.warning(
                    "too-many-retries",
                    attempts.place,
                    format!("Jedis Cluster makes {} retries", count - 1),
                    why,
                    "set `cluster.max-redirects` to at most 4",
                );
            }
            let one = wait.plus(connect).plus(command);
            (
                one.time().map_or(one, |one| Limit::Of(one.saturating_mul(count as u32))),
                "(pool + connect + command) × attempts",
                count,
                "`cluster.max-redirects`",
            )
        }
        (Driver::Jedis, false) => (
            wait.plus(connect).plus(command),
            "pool + connect + command",
            1,
            "Jedis does not retry",
        ),
    };
    report.set_limit("longest_call", longest, how);
    report.set("load_multiplier", load, because);
}
