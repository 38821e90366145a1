//! Reads a URL. No error quotes it, since it may hold a password.

use std::fmt;

use redis::{ConnectionAddr, ConnectionInfo, ProtocolVersion};

use super::{Address, value::Secret};

const PERCENT_ENCODE: &str = "the user or password has a character that ends it early: \
    percent-encode it (# as %23, / as %2F, ? as %3F, @ as %40, % as %25), or use the `password` key";
const FORM: &str = "write it as redis://[user:password@]host[:port][/database], with rediss:// \
    for TLS and brackets around an IPv6 host, or as unix:///path";

#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub(crate) address: Address,
    pub(crate) tls: bool,
    pub(crate) username: Option<String>,
    pub(crate) password: Option<Secret>,
    pub(crate) db: i64,
    pub(crate) resp3: bool,
}

pub(super) fn parse(url: &str) -> Result<Endpoint, String> {
    let (scheme, rest) = url.trim().split_once(':').ok_or(FORM)?;
    let scheme = scheme.to_ascii_lowercase();
    let tls = matches!(&*scheme, "rediss" | "valkeys");
    if scheme.ends_with("unix") {
        if rest.contains('#') {
            return Err(PERCENT_ENCODE.into());
        }
    } else {
        // Left alone, the start of such a password would be taken for the host, and be logged.
        let rest = rest.strip_prefix("//").ok_or(FORM)?;
        let after_host = rest.find(['/', '?', '#']).map_or("", |at| &rest[at..]);
        if after_host.contains('@') {
            return Err(PERCENT_ENCODE.into());
        } else if after_host.contains('#') {
            return Err("remove the part from #: to trust a private CA, set `tls.ca_file`".into());
        }
    }
    if tls && !cfg!(feature = "tls") {
        return Err("TLS needs redonce's `tls` feature: turn it on in Cargo.toml".into());
    }

    // redis-rs takes rediss:// only with its own TLS stack built in.
    let plain = format!("{}:{rest}", if tls { "redis" } else { &scheme });
    let info: ConnectionInfo = plain.parse().map_err(|error: redis::RedisError| {
        let text = error.to_string();
        format!("{}: {FORM}", text.split(" - ").next().unwrap_or_default())
    })?;
    let settings = info.redis_settings();
    Ok(Endpoint {
        address: match info.addr() {
            ConnectionAddr::Tcp(host, port) => Address::Tcp(host.clone(), *port),
            ConnectionAddr::Unix(path) => Address::Unix(path.clone()),
            _ => return Err(FORM.into()),
        },
        tls,
        username: settings.username().map(Into::into),
        password: settings.password().map(|password| Secret(password.into())),
        db: settings.db(),
        resp3: settings.protocol() == ProtocolVersion::RESP3,
    })
}

/// The URL without its credentials.
impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, db, .. } = self;
        let (scheme, before_db, before_protocol) = match address {
            Address::Unix(_) => ("unix", "?db=", '&'),
            Address::Tcp(..) => (if self.tls { "rediss" } else { "redis" }, "/", '?'),
        };
        write!(f, "{scheme}://{address}{before_db}{db}")?;
        if self.resp3 {
            write!(f, "{before_protocol}protocol=resp3")?;
        }
        Ok(())
    }
}
