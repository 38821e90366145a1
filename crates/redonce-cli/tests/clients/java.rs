//! Jedis, Lettuce, Redisson and Spring Session, with the stories in `java/`.

use std::{fs, process::Command};

use crate::{cues::Stage, hop, program::FOLDER, sale::sells_out_on_cue};

fn java(story: &str) -> Command {
    java_with("classes", story)
}

/// With Lettuce 6.6, which Spring Boot 3.5 brings.
fn older_lettuce(story: &str) -> Command {
    java_with("older-lettuce.jar:classes", story)
}

/// `first` leads the class path, and is relative to what Maven has built.
fn java_with(first: &str, story: &str) -> Command {
    let built = format!("{FOLDER}/java/target");
    let jars = fs::read_to_string(format!("{built}/classpath"))
        .expect("the Java clients are not built: run scripts/test-clients");
    let mut command = Command::new("java");
    // The stories are short, so a quick start counts for more than fast code.
    command.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData"]);
    command.current_dir(built).args(["-cp", &format!("{first}:{jars}"), "clients.Main", story]);
    command
}

#[tokio::test]
async fn jedis_gets_each_lost_reply() {
    sells_out_on_cue(java("jedis-shop")).await;
}

#[tokio::test]
async fn jedis_never_resends_over_a_cut_hop() {
    hop::never_resends(java("jedis-hop")).await;
}

#[tokio::test]
async fn lettuce_gets_each_lost_reply() {
    sells_out_on_cue(java("lettuce-shop")).await;
}

#[tokio::test]
async fn lettuce_never_resends_over_a_cut_hop() {
    hop::never_resends(java("lettuce-hop")).await;
}

#[tokio::test]
async fn older_lettuce_gets_each_lost_reply() {
    sells_out_on_cue(older_lettuce("older-lettuce-shop")).await;
}

#[tokio::test]
async fn older_lettuce_never_resends_over_a_cut_hop() {
    hop::never_resends(older_lettuce("older-lettuce-hop")).await;
}

#[tokio::test]
async fn older_lettuce_resends_with_the_setup_of_the_newer() {
    hop::resends(older_lettuce("lettuce-hop")).await;
}

#[tokio::test]
async fn lettuce_resends_though_its_replay_filter_takes_every_command() {
    hop::resends(java("lettuce-hop-filtering")).await;
}

#[tokio::test]
async fn redisson_gets_each_lost_reply() {
    sells_out_on_cue(java("redisson-shop")).await;
}

#[tokio::test]
async fn redisson_never_resends_over_a_cut_hop() {
    hop::never_resends(java("redisson-hop")).await;
}

#[tokio::test]
async fn redisson_never_resends_a_commit_over_a_cut_hop() {
    let stage = Stage::before_the_proxy();
    assert_eq!(stage.play(java("redisson-hop-commit")).await, ["failed"]);
    assert_eq!(stage.server.query::<i64>("HGET totals orders"), 1);
}

#[tokio::test]
async fn redisson_resends_by_default() {
    hop::resends(java("redisson-hop-default")).await;
}

#[tokio::test]
async fn a_redisson_lock_taken_through_cut_replies_is_released_by_one_unlock() {
    let stage = Stage::behind_the_proxy();
    assert_eq!(stage.play(java("redisson-lock")).await, ["locked, held 1", "unlocked, held 0"]);
    assert_eq!((stage.server.query("EXISTS checkout"), stage.relay.faults()), (false, 2));
}

#[tokio::test]
async fn without_the_proxy_the_same_cut_fails_a_redisson_lock_and_leaves_it_held() {
    let stage = Stage::without_the_proxy();
    assert_eq!(stage.play(java("redisson-lock-default")).await, ["failed, held 1"]);
    assert_eq!((stage.server.query("EXISTS checkout"), stage.relay.faults()), (true, 1));
}

#[tokio::test]
async fn redissons_watchdog_keeps_a_lock_through_cut_renewals() {
    let stage = Stage::behind_the_proxy();
    stage.play(java("redisson-watchdog")).await;
    assert_eq!((stage.server.query("EXISTS checkout"), stage.relay.faults()), (false, 4));
}

#[tokio::test]
async fn spring_session_keeps_a_session_through_lost_replies() {
    let stage = Stage::behind_the_proxy();
    stage.play(java("sessions")).await;
    assert_eq!((stage.server.calls("rename"), stage.relay.faults()), (1, 3));
}

#[tokio::test]
async fn spring_sessions_indexed_repository_hears_each_event_once() {
    let stage = Stage::behind_the_proxy();
    stage.play(java("sessions-indexed")).await;
    assert_eq!((stage.server.calls("publish"), stage.relay.faults()), (3, 7));
}
