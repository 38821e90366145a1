//! `redonce check` on the forms that Spring Boot files have.

use serde_json::{Value, json};

use crate::check::{check, check_files, findings};

const SHOP: &str = "\
spring:
  data:
    redis:
      host: db.internal
      password: hunter2
      timeout: 500ms
      lettuce:
        pool:
          max-active: 100
          max-idle: 20
          min-idle: 5
          max-wait: 300ms
";

pub(crate) fn settings(report: &Value, keys: &str) -> Value {
    keys.split(' ')
        .map(|key| {
            report["settings"].get(key).unwrap_or_else(|| panic!("no {key} in {report}")).clone()
        })
        .collect()
}

/// A properties file from lines under the new prefix, with `;` between them.
pub(crate) fn properties(lines: &str) -> Value {
    check(
        "a.properties",
        &lines.split("; ").map(|line| format!("spring.data.redis.{line}\n")).collect::<String>(),
    )
}

#[track_caller]
pub(crate) fn assert_finds(report: &Value, expected: &[&str]) {
    let found = findings(report);
    assert!(expected.iter().all(|finding| found.contains(&(*finding).into())), "{found:?}");
}

#[test]
fn a_usual_file_is_told_of_its_connect_timeout_and_its_pool() {
    let report = check("a.yml", SHOP);
    let keys = "driver command_timeout_ms connect_timeout_ms pool_timeout_ms max_active max_idle min_idle longest_call_ms";
    assert_eq!(settings(&report, keys), json!(["lettuce", 500, 10_000, 300, 100, 20, 5, 10_500]));
    assert_eq!(
        findings(&report),
        [
            "connect-timeout-long@6",
            "driver-resends-writes@null",
            "min-idle-inactive@11",
            "pool-not-used@9"
        ]
    );

    let output = check_files(&[("a.yml", SHOP.as_bytes())], "");
    for part in [
        "the connect timeout is 10 s",
        "does not limit ordinary commands",
        "a.yml:6",
        "6 | spring.data.redis.timeout: 500ms",
        "= help: ",
    ] {
        assert!(output.code == 0 && output.out.contains(part), "{part} is not in\n{}", output.out);
    }
}

#[test]
fn each_driver_has_its_defaults() {
    let keys = "driver connect_timeout_ms command_timeout_ms pool_timeout_ms max_active host port database";
    let (lettuce, jedis) = (check("a.yml", ""), properties("client-type=JEDIS"));
    assert_eq!(
        settings(&lettuce, keys),
        json!(["lettuce", 10_000, 60_000, null, 8, "localhost", 6379, 0])
    );
    assert_eq!(settings(&jedis, keys), json!(["jedis", 2000, 2000, null, 8, "localhost", 6379, 0]));
    assert_eq!(findings(&lettuce), ["no-settings@null"]);
    assert_finds(&properties("host=db"), &["command-timeout-missing@null"]);
    assert_finds(&jedis, &["pool-timeout-unlimited@null"]);

    assert_eq!(
        settings(&properties("jedis.pool.max-wait=1s"), "driver pool_timeout_ms longest_call_ms"),
        json!(["jedis", 1000, 5000])
    );
    let both = properties("jedis.pool.max-wait=1s; lettuce.pool.max-wait=2s");
    assert_eq!(settings(&both, "driver pool_timeout_ms"), json!(["lettuce", 2000]));
    assert_finds(&both, &["ignored-key@1"]);
    let cluster = properties("client-type=jedis; cluster.nodes=a:1; cluster.max-redirects=9");
    assert_finds(&cluster, &["driver-resends-writes@2", "too-many-retries@3"]);
    assert_eq!(cluster["settings"]["load_multiplier"], 9);
}

#[test]
fn the_old_prefix_is_read_as_boot_2_unless_the_new_one_has_settings() {
    let old = check(
        "a.properties",
        "spring.redis.timeout=1s\nspring.data.redis.repositories.enabled=false\nspring.redis.pool.max-active=9\nspring.redis.ssl=true",
    );
    assert_eq!(settings(&old, "command_timeout_ms max_active"), json!([1000, 8]));
    assert_finds(&old, &["unknown-key@3"]);
    assert!(
        findings(&old).iter().any(|it| it.starts_with("boot-2"))
            && !findings(&old).contains(&"bare-ssl@4".into())
    );

    let mixed = check("a.properties", "spring.redis.timeout=1s\nspring.data.redis.host=db");
    assert_eq!(mixed["settings"]["command_timeout_ms"], 60_000);
    assert_finds(&mixed, &["ignored-key@1"]);
}

#[test]
fn keys_may_be_nested_dotted_merged_and_spelt_in_any_relaxed_way() {
    for text in [
        "spring:\n  data.redis:\n    lettuce.pool:\n      maxWait: 300",
        "spring.data.redis.lettuce.pool.max_wait: 300",
        "spring: {data: {redis: {lettuce: {pool: {MAX-WAIT: '300'}}}}}",
        "base: &base {max-wait: 300, max-idle: 1}\nspring.data.redis.lettuce.pool:\n  <<: *base\n  max-idle: 2",
    ] {
        assert_eq!(check("a.yaml", text)["settings"]["pool_timeout_ms"], 300, "{text}");
    }
}

#[test]
fn durations_are_read_in_every_form() {
    for (text, millis) in [
        ("5000", json!(5000)),
        ("10s", json!(10_000)),
        ("PT0.5S", json!(500)),
        ("pt1m30s", json!(90_000)),
        ("2M", json!(120_000)),
        ("0", json!(0)),
        ("-1", json!(null)),
        ("-1ms", json!(null)),
    ] {
        assert_eq!(
            properties(&format!("lettuce.pool.max-wait={text}"))["settings"]["pool_timeout_ms"],
            millis,
            "{text}"
        );
    }
    assert_finds(
        &properties("timeout=0; connect-timeout=-1"),
        &["command-timeout-unlimited@1", "connect-timeout-unlimited@2"],
    );
    for text in ["0.5s", "500 ms", "soon", "P", "500 # half a second", "99999999999999999999d"] {
        assert_finds(&properties(&format!("timeout={text}")), &["invalid-value@1"]);
    }
}

#[test]
fn placeholders_take_the_environment_another_key_or_their_default() {
    let timeout =
        |value: &str| check("a.yml", &format!("app.wait: 2s\nspring.data.redis.timeout: {value}"));
    for (value, millis) in [
        ("${CHECK_TIMEOUT}", 750),
        ("${CHECK_TIMEOUT:1s}", 750),
        ("${UNSET:1s}", 1000),
        ("${app.wait}", 2000),
        ("${UNSET:${app.wait}}", 2000),
        ("${UNSET:}", 60_000),
    ] {
        assert_eq!(timeout(value)["settings"]["command_timeout_ms"], millis, "{value}");
    }
    for value in ["${UNSET}", "@redis.timeout@", "'@redis.timeout@' # filtered"] {
        assert_eq!(timeout(value)["settings"]["command_timeout_ms"], json!(null));
        assert_finds(&timeout(value), &["unresolved@2"]);
    }
    assert_eq!(
        properties("cluster.nodes=${UNSET:a:6379,b:6380}")["settings"]["nodes"],
        json!(["a:6379", "b:6380"])
    );
}

#[test]
fn profiles_choose_documents_and_the_files_beside() {
    let main = "\
spring.profiles.active: ${UNSET:dev}
spring.profiles.group.live: prod, eu
spring.data.redis: {timeout: 1s, port: 1}
---
spring.data.redis.port: 2
---
spring.config.activate.on-profile: dev
spring.data.redis.timeout: 2s
---
spring.config.activate.on-profile: prod & !(dev | eu)
spring.data.redis.timeout: 3s
";
    let files = [
        ("application.yml", main.as_bytes()),
        ("application-eu.properties", b"spring.data.redis.timeout=4s"),
    ];
    let read = |flags| check_files(&files, &format!("--json {flags}")).json();
    for (flags, millis) in
        [("", 2000), ("--profile prod", 3000), ("--profile live", 4000), ("--profile typo", 1000)]
    {
        assert_eq!(
            settings(&read(flags), "command_timeout_ms port"),
            json!([millis, 2]),
            "{flags}"
        );
    }
    assert_eq!(
        read("--profile eu")["origins"]["command_timeout_ms"],
        "application-eu.properties:1"
    );
    assert_finds(&read("--profile typo"), &["unknown-profile@null"]);
    assert_finds(&check("a.yml", "spring:\n  profiles:\n    active: @profile@"), &["unresolved@3"]);

    let split = "spring.data.redis.timeout=1s\n#---\nspring.config.activate.on-profile=prod\nspring.data.redis.timeout=3s";
    assert_eq!(check("a.properties", split)["settings"]["command_timeout_ms"], 1000);
}

#[test]
fn nodes_are_a_list_or_a_folded_string_and_empty_keys_count_as_unset() {
    for nodes in ["\n    - a:1\n    - b:2", " a:1,\n    b:2", " [a:1, b:2]"] {
        let report = check(
            "a.yml",
            &format!(
                "spring.data.redis:\n  password:\n  timeout: ~\n  sentinel:\n  cluster.nodes:{nodes}"
            ),
        );
        assert_eq!(
            settings(&report, "topology nodes command_timeout_ms"),
            json!(["cluster", ["a:1", "b:2"], 60_000]),
            "{nodes}"
        );
    }
    let both =
        properties("cluster.nodes[0]=a:1; sentinel.master=main; sentinel.nodes=s:1,\\\n  s:2");
    assert_eq!(settings(&both, "topology nodes"), json!(["sentinel", ["s:1", "s:2"]]));
    assert_finds(&both, &["ignored-key@1"]);
}

#[test]
fn properties_may_have_spaces_and_escapes() {
    let text = "# C:\\users\\x\nemoji=\\ud83d\\ude00\nspring.data.redis.port = 6380  \nspring.data.redis.host : caf\\u00e9\n  spring.data.redis.timeout 250";
    assert_eq!(
        settings(&check("a.properties", text), "port host command_timeout_ms"),
        json!([6380, "café", 250])
    );
}

#[test]
fn traps_and_slips_are_found() {
    let report = properties(
        "url=redis://:pw@db:7000; host=other; user=shop; conect-timeout=1s; ssl=true; lettuce.pool.max-active=4; lettuce.pool.max-idle=9; lettuce.pool.min-idle=5",
    );
    assert_eq!(settings(&report, "host port"), json!(["db", 7000]));
    assert_finds(
        &report,
        &[
            "overridden-by-url@2",
            "unknown-key@3",
            "unknown-key@4",
            "bare-ssl@5",
            "idle-above-active@7",
            "idle-above-active@8",
        ],
    );
    assert!(
        ["redis.username`?", "redis.connect-timeout`?"]
            .iter()
            .all(|fix| report.to_string().contains(fix))
    );
}

#[test]
fn no_password_is_ever_printed() {
    let text = "spring.data.redis: {url: 'redis://u:hunter2@db', password: hunter2, pasword: hunter2, timeout: '${spring.data.redis.password}', sentinel.password: '${hunter2}'}";
    for text in [
        text,
        "spring.data.redis.url: redis://:hunter2#@db",
        "spring.data.redis.host: u:hunter2@db",
        "spring.data.redis.url: redis://hunter2@db",
    ] {
        for flags in ["", "--json", "--write-toml -"] {
            let output = check_files(&[("a.yml", text.as_bytes())], flags);
            assert!(!(output.out + &output.err).contains("hunter2"), "{text} {flags}");
        }
    }
}

#[test]
fn the_matching_toml_is_clean_and_its_deadline_fits_inside_the_applications_timeout() {
    let sentinel = "spring.data.redis: {timeout: 20ms, ssl.enabled: true, sentinel: {master: main, nodes: 's:1'}}";
    for (text, timeout, part) in [
        (SHOP, 500, "redis://db.internal:6379/0\"\npassword_env"),
        (sentinel, 20, "master = \"main\""),
        ("", 60_000, "localhost"),
    ] {
        let toml = check_files(&[("a.yml", text.as_bytes())], "--write-toml -").out;
        let report = check("r.toml", &toml);
        assert!(
            toml.contains(part) && report["settings"]["deadline_ms"].as_u64().unwrap() < timeout,
            "{toml}"
        );
        assert_eq!(findings(&report), [""; 0], "{toml}");
    }
    let refused = check_files(&[("a.yml", SHOP.as_bytes())], "--write-toml a.yml");
    assert!(refused.code == 2 && refused.err.contains("can't create"), "it must not overwrite");
}

#[test]
fn live_it_uses_the_files_own_credentials() {
    let server = redonce_testkit::Server::builder().password("hunter2").start();
    let text = format!(
        "spring.data.redis: {{host: 127.0.0.1, port: {}, password: hunter2, timeout: 2s}}",
        server.addr().port()
    );
    let report = check_files(&[("a.yml", text.as_bytes())], "--live --json").json();
    assert_eq!(report["settings"]["server_eviction_policy"], "noeviction");
}
