//! Which server a Spring file points at, and the redonce settings that would match it.

use std::time::Duration;

use super::{
    keys::{Found, Keys},
    origin,
    project::Boot,
    schema::OLD,
    topology::{FAILS, choose_database, mode, nodes, plain_host, tls, url},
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
    pub(super) fn read(keys: &Keys, boot: Option<Boot>, report: &mut Report) -> Self {
        let text = |key| keys.text(key).filter(|text| !text.is_empty()).map(String::from);
        let mode = mode(keys, report);
        let mut tls = tls(keys, boot, report);
        let (mut username, mut password, mut has_password) =
            (text("username"), text("password"), keys.place("password").is_some());
        let (mut port, mut database) = (keys.number("port", 6379), keys.number("database", 0));
        let host;
        if let Some(place) = keys.mention("url") {
            let url = url(keys, &place, mode.is_none(), report);
            let url = url.as_ref();
            tls = url.map(|url| url.tls || tls == Some(true)).filter(|&on| on || tls.is_some());
            username = url.and_then(|url| url.username.clone());
            password = url.and_then(|url| url.password.clone());
            has_password = password.is_some();
            host = Found { value: url.map(|url| url.host.clone()), place: Some(place.clone()) };
            let number = url.map(|url| url.port.unwrap_or(6379).into());
            port = Found { value: number, place: Some(place.clone()) };
            let in_url = Found { value: url.map(|url| url.database), place: Some(place) };
            let boot = boot.or((keys.prefix == OLD).then_some(Boot(2, 7)));
            database = choose_database(in_url, database, boot, report);
        } else {
            host = Found {
                value: mode.is_none().then(|| plain_host(keys, report)).flatten(),
                place: keys.mention("host"),
            };
        }
        for (name, found, most) in
            [("port", &mut port, 65_535), ("database", &mut database, i64::MAX)]
        {
            let is_used = mode.is_none() || (name == "database" && mode != Some("cluster"));
            if is_used && found.value.take_if(|value| !(0..=most).contains(value)).is_some() {
                report.error(
                    "invalid-value",
                    found.place.clone(),
                    format!("`{name}` is out of range"),
                    FAILS,
                    "mend the value, or remove the key",
                );
            }
        }

        let listed = mode.map(|mode| nodes(keys, mode, report));
        let from = listed.as_ref().and_then(|nodes| nodes.place.clone());
        report.set("topology", mode.unwrap_or("standalone"), origin(&from));
        match &listed {
            Some(nodes) => report.set("nodes", nodes.value, origin(&from)),
            None => {
                report.set("host", host.value.clone(), origin(&host.place));
                report.set("port", port.value, origin(&port.place));
            }
        }
        let db = database.value;
        report.set("database", db, origin(&database.place));
        let asks_for_tls =
            ["ssl.enabled", "ssl.bundle", "ssl", "url"].into_iter().find_map(|key| keys.place(key));
        report.set("tls", tls, origin(&asks_for_tls));

        let nodes = listed.and_then(|nodes| nodes.value).unwrap_or_default();
        let node_list = toml::Value::from(nodes.to_vec());
        let bracketed = |host: String| {
            if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host }
        };
        let address = match mode {
            Some(_) => nodes.first().cloned(),
            None => {
                host.value.zip(port.value).map(|(host, port)| format!("{}:{port}", bracketed(host)))
            }
        };
        let clustered = mode == Some("cluster");
        let topology = match mode {
            Some("sentinel") => {
                let user = text("sentinel.username")
                    .map(|user| format!("username = {}\n", quoted(&user)))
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
            format!("{}://{address}/{db}", if tls == Some(true) { "rediss" } else { "redis" })
        });
        Self {
            url,
            username,
            password,
            has_password,
            topology,
            clustered,
            sentinel_password: text("sentinel.password").filter(|_| mode == Some("sentinel")),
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
