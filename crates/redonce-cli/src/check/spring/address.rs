//! URLs and `host:port`, as Spring takes them apart.

use std::net::{Ipv4Addr, Ipv6Addr};

pub(super) struct Url {
    pub(super) tls: bool,
    pub(super) username: Option<String>,
    pub(super) password: Option<String>,
    pub(super) host: String,
    pub(super) port: Option<u16>,
    pub(super) database: i64,
}

impl Url {
    /// By the rules of `java.net.URI`, which are stricter than a browser's.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let form = regex!(
            r"^redis(s)?://(?:([^@/?#\[\]]*)@)?(\[.*\]|[^:/?#]*)(?::(\d+)?)?(?:/(\d+)?)?(?:\?[^#]*)?(?:#[^#]*)?$"
        );
        let is_escaped = regex!(r#"^(?:[^\s"<>\\^`{|}%]|%[[:xdigit:]]{2})*$"#).is_match(text);
        let parts = form.captures(text).filter(|_| is_escaped)?;
        let part = |at| parts.get(at).map(|part| part.as_str());
        let is_name = regex!(
            r"(?i)^(?:[a-z\d]+(?:-+[a-z\d]+)*|(?:[a-z\d]+(?:-+[a-z\d]+)*\.)+[a-z][a-z\d]*(?:-+[a-z\d]+)*)\.?$"
        );
        let host = part(3).filter(|host| is_name.is_match(host) || is_ip(host))?;
        let login = part(2).map(|it| percent_encoding::percent_decode_str(it).decode_utf8_lossy());
        // To Spring, user information with no colon is a password.
        let login = login.as_deref().map(|login| login.split_once(':').unwrap_or(("", login)));
        let (username, password) = login.unwrap_or_default();
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        Some(Self {
            tls: part(1).is_some(),
            username: given(username),
            password: given(password),
            host: host.into(),
            port: part(4).map(str::parse).transpose().ok()?,
            database: part(5).map_or(Ok(0), str::parse::<i32>).ok()?.into(),
        })
    }
}

fn is_ip(host: &str) -> bool {
    host.parse::<Ipv4Addr>().is_ok() || host.trim_matches(['[', ']']).parse::<Ipv6Addr>().is_ok()
}

/// Whether a resolver could know it. Anything else is never shown, as it may hold a password.
pub(super) fn is_host(host: &str) -> bool {
    let is_name = host.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
    (is_name && !host.is_empty()) || is_ip(host)
}

pub(super) fn is_host_and_port(node: &str) -> bool {
    node.rsplit_once(':').is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok())
}
