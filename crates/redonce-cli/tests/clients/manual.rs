//! The set-ups in docs/proxy.md are those that the programs of this folder run.

use std::{fs, path::Path};

use crate::program::FOLDER;

const JAVA: &str = "java/src/main/java/clients";

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(FOLDER).join(path)).unwrap()
}

/// Code without its layout and punctuation, and without the port, which the tests choose.
fn gist(code: &str) -> String {
    let kept: String = code.chars().filter(|&it| it.is_alphanumeric() || it == '-').collect();
    kept.replace("6380", "").replace("port", "")
}

fn source_for(client: &str) -> String {
    let java = |class: &str| read(&format!("{JAVA}/{class}.java"));
    match client {
        "Jedis" | "Redisson" => java("Setups"),
        "Lettuce 6.8 and later" | "Older Lettuce" => java("LettuceSetup"),
        "go-redis" => read("go/main.go"),
        "redis-py" => read("python/shop.py"),
        "ioredis" | "node-redis" => read(&format!("node/{client}.ts")),
        "`redis-cli`" => read("main.rs"),
        _ => panic!("no program runs the set-up for {client}"),
    }
}

#[test]
fn each_setup_in_the_manual_is_one_that_a_program_runs() {
    let page = read("../../../../docs/proxy.md");
    let section = page.split("\n## ").find(|it| it.starts_with("Set up the client")).unwrap();
    let rows = section.lines().filter_map(|line| line.strip_prefix("| ")?.split_once(" | "));
    // The first row is the heading, and the starter has tests of its own.
    let mut setups: Vec<_> = rows
        .skip(1)
        .filter(|(client, _)| *client != "Spring Boot")
        .flat_map(|(client, text)| text.split('`').skip(1).step_by(2).map(move |it| (client, it)))
        .collect();
    assert!(setups.len() >= 9, "{setups:?}");
    setups.push(("Older Lettuce", section.split("```").nth(1).unwrap().trim_start_matches("java")));

    for (client, code) in setups {
        assert!(gist(&source_for(client)).contains(&gist(code)), "{client} does not run {code}");
    }
}
