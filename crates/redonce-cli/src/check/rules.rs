//! What is judged the same way in every kind of file.

use std::time::Duration;

use super::report::{Limit, Place, Report};

const CONNECT: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(300)..=Duration::from_secs(1);

/// `whose` says where a value that the file does not set comes from.
pub(super) fn connect_timeout(
    report: &mut Report,
    limit: Limit,
    place: Option<Place>,
    key: &str,
    whose: &str,
) {
    let (message, fix) = (
        format!("the connect timeout is {limit}{whose}"),
        format!("set `{key}` to between 300ms and 1s"),
    );
    match limit {
        Limit::Unlimited => report.error(
            "connect-timeout-unlimited",
            place,
            message,
            "A host that drops packets holds each caller for minutes.",
            fix,
        ),
        Limit::Of(time) if time > *CONNECT.end() => {
            report.warning("connect-timeout-long", place, message, "A healthy connect takes milliseconds. While a host is down, callers pile up for this long.", fix);
        }
        Limit::Of(time) if time < *CONNECT.start() => {
            report.warning("connect-timeout-short", place, message, "One lost packet, a slow DNS answer or a TLS handshake can take longer, so healthy connects fail.", fix);
        }
        _ => {}
    }
}

/// The known name that `name` is most likely a slip for.
pub(super) fn closest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored =
        known.into_iter().map(|known| (strsim::normalized_damerau_levenshtein(name, known), known));
    scored
        .filter(|(score, _)| *score >= 0.65)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, known)| known)
}
