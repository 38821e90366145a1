//! Which server a Spring file points at, and the redonce settings that would match it.

use std::time::Duration;

use redonce::Config;

use super::{
    environment::list,
    keys::{Keys, NEW},
    origin,
};
use crate::check::report::{Limit, Report};

pub(super) struct Server {
    /// Without credentials. `None` if the file does not say.
    url: Option<String>,
    username: Option<String>,
    password: Option<String>,
    has_password: bool,
    /// `[sentinel]` or `[cluster]`, as TOML.
    topology: String,
    pub(super) clustered: bool,
    sentinel_password: Option<String>,
}

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

impl Server {
    pub(super) fn read(keys: &Keys, report: &mut Report) -> Self {
        let text = |key| keys.text(key).map(String::from);
        let (port, database) =
            (keys.number(report, "port", 6379), keys.number(report, "database", 0));
        let mut host = text("host")
            .map(|host| host.trim().to_owned())
            .or((!keys.is_unknown("host")).then(|| "localhost".into()));
        let mut tls = [
            keys.flag(report, "ssl.enabled", keys.place("ssl.bundle").is_some()),
            keys.flag(report, "ssl", false),
        ]
        .iter()
        .any(|flag| flag.value == Some(true));
        if let (NEW, Some(place)) = (keys.prefix, keys.place("ssl")) {
            report.error(
                "bare-ssl",
                Some(place),
                "`ssl` takes no value of its own from Spring Boot 3.1",
                "The application fails to start, unless it is on Boot 3.0.",
                "write `ssl.enabled`",
            );
        }
        let (mut username, mut password, mut has_password) =
            (text("username"), text("password"), keys.place("password").is_some());
        let (mut port_value, mut db, mut from) =
            (port.value, database.value, [keys.place("host"), port.place, database.place]);

        if let Some(place) = keys.place("url") {
            for key in ["host", "port", "username", "password"]
                .into_iter()
                .filter(|key| keys.place(key).is_some())
            {
                report.warning("overridden-by-url", keys.place(key), format!("`{key}` is ignored, since `url` is set"), "`url` overrides the host, the port, the user and the password, even where it has none.", "put it in the URL, or remove `url`");
            }
            let url = keys.text("url").map(str::trim);
            tls |= url.is_some_and(|url| url.starts_with("rediss:"));
            // Parameters that redonce would refuse don't keep Spring from starting.
            let plain = url
                .map(|url| {
                    url.rsplit_once('?')
                        .filter(|(_, query)| !query.contains('@'))
                        .map_or(url, |(url, _)| url)
                })
                .map(|url| url.replacen("rediss:", "redis:", 1))
                .filter(|url| Config::builder(url).build().is_ok());
            let info = plain.as_deref().and_then(|url| url.parse::<redis::ConnectionInfo>().ok());
            if url.is_some() && info.is_none() {
                report.error(
                    "invalid-value",
                    Some(place.clone()),
                    "`url` is not a Redis URL",
                    "The application fails to start.",
                    "write redis://user:password@host:port, and percent-encode the password",
                );
            }
            let address = info.as_ref().and_then(|info| match info.addr() {
                redis::ConnectionAddr::Tcp(host, port) => Some((host.clone(), i64::from(*port))),
                _ => None,
            });
            (host, port_value) = address.unzip();
            let login = info.as_ref().map(redis::ConnectionInfo::redis_settings);
            // To Spring, user information with no colon is a password.
            (username, password) = match login.map(|login| {
                (login.username().map(String::from), login.password().map(String::from))
            }) {
                Some((password, None)) => (None, password),
                both => both.unwrap_or_default(),
            };
            has_password = password.is_some();
            (from[0], from[1]) = (Some(place.clone()), Some(place.clone()));
            if let Some(number) =
                login.map(redis::RedisConnectionInfo::db).filter(|&number| number != 0)
            {
                (db, from[2]) = (Some(number), Some(place));
            }
        }
        // What a careless hand put before an @ is not a host, and must not be shown.
        let host = host.filter(|host| !host.contains(['@', '/']));

        let modes = ["sentinel.nodes", "cluster.nodes", "masterreplica.nodes"];
        let mut set = modes.into_iter().filter(|key| keys.place(key).is_some());
        let mode = set.next();
        for key in set {
            report.warning(
                "ignored-key",
                keys.place(key),
                format!("`{key}` is ignored"),
                format!("`{}` takes precedence.", mode.unwrap_or_default()),
                "keep one of them",
            );
        }
        let nodes: Vec<_> = list(mode.and_then(|key| keys.text(key)).unwrap_or_default())
            .filter(|node| !node.contains('@'))
            .collect();
        let node_list = toml::Value::from(nodes.clone());
        report.set(
            "topology",
            mode.map_or("standalone", |key| key.trim_end_matches(".nodes")),
            origin(&mode.and_then(|key| keys.place(key))),
        );
        match mode {
            Some(key) => report.set("nodes", nodes.clone(), origin(&keys.place(key))),
            None => {
                report.set("host", host.clone(), origin(&from[0]));
                report.set("port", port_value, origin(&from[1]));
            }
        }
        report.set("database", db, origin(&from[2]));

        let bracketed = |host: String| {
            if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host }
        };
        let address = match mode {
            Some(_) => nodes.first().map(|&node| node.to_owned()),
            None => host.zip(port_value).map(|(host, port)| format!("{}:{port}", bracketed(host))),
        };
        let clustered = mode == Some("cluster.nodes");
        let topology = match mode {
            Some("sentinel.nodes") => {
                let user = keys
                    .text("sentinel.username")
                    .map(|user| format!("username = {}\n", quoted(user)))
                    .unwrap_or_default();
                format!(
                    "\n[sentinel]\nmaster = {}\nnodes = {node_list}\n{user}",
                    quoted(keys.text("sentinel.master").unwrap_or_default().trim())
                )
            }
            _ if clustered => format!("\n[cluster]\nnodes = {node_list}\n"),
            _ => String::new(),
        };
        let url = address.zip(if clustered { Some(0) } else { db }).map(|(address, db)| {
            format!("{}://{address}/{db}", if tls { "rediss" } else { "redis" })
        });
        Self {
            url,
            username,
            password,
            has_password,
            topology,
            clustered,
            sentinel_password: text("sentinel.password").filter(|_| mode == Some("sentinel.nodes")),
        }
    }

    /// The matching redonce file. It holds the passwords only `with_secrets`.
    pub(super) fn to_toml(
        &self,
        timeout: Limit,
        connect: Limit,
        pool: Limit,
        with_secrets: bool,
    ) -> Option<String> {
        let ms = Duration::from_millis;
        // The application must hear redonce's answer before it gives up itself.
        let deadline =
            timeout.time().map_or(ms(3000), |timeout| timeout.mul_f64(0.8).clamp(ms(3), ms(3000)));
        let within = |limit: Limit, share| {
            limit.time().unwrap_or(Duration::MAX).min(deadline / share).as_millis().max(1)
        };

        let mut toml = format!("url = {}\n", quoted(self.url.as_ref()?));
        toml.extend(self.username.iter().map(|user| format!("username = {}\n", quoted(user))));
        match &self.password {
            Some(password) if with_secrets => toml += &format!("password = {}\n", quoted(password)),
            _ if self.has_password => toml += "password_env = \"REDIS_PASSWORD\"\n",
            _ => {}
        }
        let connect = connect
            .time()
            .unwrap_or(ms(1000))
            .min(deadline / 3)
            .clamp(ms(300), ms(1000))
            .as_millis();
        toml += &format!(
            "\n[timeouts]\n# The application's own timeout is {timeout}. The deadline ends before it, and leaves room to settle.\n\
             deadline = \"{}ms\"\ncommand = \"{}ms\"\nconnect = \"{connect}ms\"\npool = \"{}ms\"\n\n[backoff]\nbase = \"{}ms\"\nmax = \"{}ms\"\n{}",
            deadline.as_millis(),
            within(Limit::Unknown, 3),
            within(pool, 6),
            within(Limit::Unknown, 30),
            within(Limit::Unknown, 3),
            self.topology,
        );
        match &self.sentinel_password {
            Some(password) if with_secrets => toml += &format!("password = {}\n", quoted(password)),
            Some(_) => toml += "# Add the sentinels' `password` here.\n",
            None => {}
        }
        Some(toml)
    }
}
