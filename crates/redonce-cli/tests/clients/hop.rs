//! The hop from a client to the proxy is cut, first with one write in flight and then with ten.

use std::process::Command;

use crate::cues::Stage;

const WRITES: [i64; 2] = [1, 10];

/// What the client said of the write and of the pipeline, and how many of each ran.
async fn cut(program: Command) -> (Vec<String>, [i64; 2]) {
    let stage = Stage::before_the_proxy();
    let reports = stage.play(program).await;
    (reports, ["single", "many"].map(|key| stage.server.get(key)))
}

/// The client fails what was in flight, and reconnects by itself.
pub(crate) async fn never_resends(program: Command) {
    assert_eq!(cut(program).await, (vec!["failed".to_owned(); 2], WRITES));
}

/// Only the pipeline shows it for every client: after a reset, Lettuce fails the oldest command
/// and resends the rest.
pub(crate) async fn resends(program: Command) {
    let (reports, runs) = cut(program).await;
    assert!(runs[1] > WRITES[1], "{reports:?}, and {runs:?} ran");
}
