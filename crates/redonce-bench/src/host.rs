//! Notices when the host of a virtual machine runs something else on our cores.

use std::time::Instant;

/// A turn is taken again if the host stole more than this share of one core meanwhile.
const TOLERATED: f64 = 0.05;
const MOST_TRIES: usize = 5;

/// Seconds stolen from all cores since boot. Only Linux says, in hundredths.
fn stolen() -> Option<f64> {
    let stat = std::fs::read_to_string("/proc/stat").ok()?;
    Some(stat.split_whitespace().nth(8)?.parse::<f64>().ok()? / 100.0)
}

/// A turn's result, and the share of a core that was stolen during it.
pub(crate) struct Turn<T> {
    pub(crate) result: T,
    stolen: f64,
}

impl<T> Turn<T> {
    /// The first undisturbed run of `turn`, or else the least disturbed. Its result has no say.
    pub(crate) fn take(turn: impl Fn() -> T) -> Self {
        let once = || {
            let (before, started) = (stolen(), Instant::now());
            let result = turn();
            let seconds = stolen().zip(before).map_or(0.0, |(after, before)| after - before);
            Self { result, stolen: seconds / started.elapsed().as_secs_f64() }
        };
        let mut best = once();
        for _ in 1..MOST_TRIES {
            if best.is_disturbed() {
                best = std::cmp::min_by(best, once(), |a, b| a.stolen.total_cmp(&b.stolen));
            }
        }
        best
    }

    pub(crate) fn is_disturbed(&self) -> bool {
        self.stolen > TOLERATED
    }
}
