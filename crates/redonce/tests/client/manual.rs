//! The manual says what the code does.

use std::{fs, path::Path};

use redonce::Config;
use redonce_core::command::{Class, Spec};

pub(crate) fn page(name: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(name)).unwrap()
}

#[test]
fn every_command_that_goes_bare_is_listed() {
    let page = page("commands.md");
    for spec in Spec::all().iter().filter(|spec| spec.class == Class::Bare) {
        let name = spec.name.split('|').next().unwrap().to_uppercase();
        assert!(page.contains(&format!("`{name}`")), "{name}");
    }
}

#[test]
fn every_setting_is_listed_and_every_example_file_is_valid() {
    let (shown, reference) =
        (Config::from_toml("[caches.any]").unwrap().to_string(), page("configuration.md"));
    for (key, _) in shown.lines().filter_map(|line| line.split_once(" = ")) {
        assert!(reference.contains(&format!("`{key}`")), "{key}");
    }
    for page in
        ["cache.md", "configuration.md", "proxy.md", "proxy-cache.md", "topologies.md"].map(page)
    {
        let example = page.split("```toml").nth(1).unwrap().split("```").next().unwrap();
        Config::from_toml(example).unwrap();
    }
}
