//! go-redis, with the stories in `go/`.

use std::process::Command;

use crate::{hop, program::FOLDER, sale::sells_out_on_cue};

fn go(story: &str) -> Command {
    let mut command = Command::new(format!("{FOLDER}/go/dist/clients"));
    command.arg(story);
    command
}

#[tokio::test]
async fn go_redis_gets_each_lost_reply() {
    sells_out_on_cue(go("shop")).await;
}

#[tokio::test]
async fn go_redis_never_resends_over_a_cut_hop() {
    hop::never_resends(go("hop")).await;
}

#[tokio::test]
async fn go_redis_resends_by_default() {
    hop::resends(go("hop-default")).await;
}
