//! `--attached`: a proxy that belongs to the program which started it.
//!
//! The settings come on standard input, so that no password is on a command line or on disk. The
//! system closes that pipe however the parent ends, and then the proxy stops.

use std::io::{BufRead, Read, Write};

use anyhow::bail;

/// Several times the root certificates of a system.
const MAX_BYTES: u64 = 4 << 20;

/// The TOML before the first zero byte.
pub(super) fn read_settings() -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    std::io::stdin().lock().take(MAX_BYTES).read_until(0, &mut bytes)?;
    if bytes.pop() != Some(0) {
        bail!("--attached needs TOML of at most 4 MiB on standard input, and then a zero byte");
    }
    Ok(String::from_utf8(bytes)?)
}

/// Tells the parent that the listeners are open, and returns when it has let go.
pub(super) async fn serve_parent() {
    let _ = writeln!(std::io::stdout(), "ready");
    let drain = || std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    let _ = tokio::task::spawn_blocking(drain).await;
}
