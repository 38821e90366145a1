//! Waiting for a state that announces itself with no event, such as a value in another process.

use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(2);

/// Returns as soon as `holds` does.
///
/// # Panics
/// After a minute, naming `what`.
pub async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    eventually_async(what, async || holds()).await;
}

/// [`eventually`], for a condition that must be awaited.
pub async fn eventually_async(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(PAUSE).await;
    }
}

/// Whether `holds` came true in time.
pub(crate) fn block_until(mut holds: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !holds() {
        if started.elapsed() > PATIENCE {
            return false;
        }
        // Each look may cost connections to several servers.
        std::thread::sleep((started.elapsed() / 10).clamp(PAUSE, 25 * PAUSE));
    }
    true
}
