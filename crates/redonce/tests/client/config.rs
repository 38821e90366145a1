//! Reading settings, and what is said about bad ones.

use redonce::{Config, Jitter, Strategy, Writes};

use crate::support::*;

const EVERY_DEFAULT: &str = r#"
url = "redis://127.0.0.1:6379/0"
writes = "exactly-once"
key_prefix = "redonce:"
[timeouts]
connect = "1s"
command = "1s"
pool = "500ms"
deadline = "3s"
[retry]
max_retries = 3
budget = 0.2
[backoff]
strategy = "exponential"
base = "100ms"
max = "2s"
jitter = "equal"
[breaker]
threshold = 5
cooldown = "2s"
probes = 3
"#;

#[test]
fn an_empty_file_gives_the_documented_defaults() {
    let (empty, full) = (Config::from_toml("").unwrap(), Config::from_toml(EVERY_DEFAULT).unwrap());
    assert_eq!(empty.to_string(), full.to_string());
    let windows = format!("\u{feff}{}", EVERY_DEFAULT.replace('\n', "\r\n"));
    assert_eq!(Config::from_toml(&windows).unwrap().to_string(), full.to_string());
}

#[test]
fn a_file_of_a_newer_version_asks_for_an_upgrade_whatever_else_it_holds() {
    assert!(Config::from_toml("version = 1").unwrap().to_string().starts_with("version = 1\n"));
    let newer = Config::from_toml("hedging = true\nversion = 2").unwrap_err();
    assert_eq!((newer.key(), newer.line()), (Some("version"), Some(2)));
    assert!(newer.message().ends_with("upgrade redonce"), "{newer}");
    for bad in ["version = 0", "version = '1'", "[version]"] {
        assert_eq!(Config::from_toml(bad).unwrap_err().message(), "write 1, without quotes");
    }
}

#[test]
fn a_pool_inherits_what_it_does_not_set() {
    let text = "writes = 'at-most-once'\nbackoff = { strategy = 'linear', jitter = 'none' }\n[pools.stock]\ntimeouts.pool = '100ms'";
    let config = Config::from_toml(text).unwrap();
    let stock = config.pool("stock").unwrap();
    assert_eq!(
        (stock.writes, stock.backoff_strategy, stock.backoff_jitter),
        (Writes::AtMostOnce, Strategy::Linear, Jitter::None)
    );
    assert_eq!((stock.pool_timeout, config.default_pool().pool_timeout), (ms(100), ms(500)));
    assert_eq!(stock.backoff().take(2).collect::<Vec<_>>(), [ms(100), ms(200)]);
}

#[test]
fn what_is_shown_reads_back_the_same_and_hides_secrets() {
    let config = Config::builder("redis://shop:hunter2@db.example:7000/3?protocol=resp3")
        .sentinel("main", ["a:1", "[::1]:2"])
        .sentinel_password("hunter3")
        .retry_budget(f64::INFINITY)
        .pool("a \"b\"", |pool| pool.breaker_failure_rate(Some(0.25)).deadline(ms(90_500)))
        .cache("products", |cache| cache.pool(Some("a \"b\"".into())))
        .build()
        .unwrap();
    let shown = config.to_string();
    assert_eq!(Config::from_toml(&shown).unwrap().to_string(), shown);
    assert!(!format!("{shown} {config:?}").contains("hunter"), "{shown}");
}

#[test]
fn a_default_gives_way_to_what_was_set() {
    let pool = |text| Config::from_toml(text).unwrap().default_pool().clone();
    assert_eq!(pool("timeouts.command = '5s'").deadline, ms(15_000));
    assert_eq!(pool("timeouts.deadline = '400ms'").command_timeout, ms(200));
    assert_eq!(pool("backoff.base = '10s'").backoff_max, ms(10_000));
    assert_eq!(pool("min_idle = 12").max_idle, 12);
}

#[test]
fn a_mistake_is_reported_with_its_key_its_line_and_a_remedy() {
    for (text, key, remedy) in [
        ("[timeouts]\ncomand = '1s'", "timeouts.comand", "did you mean `timeouts.command`?"),
        ("\n[timeout]\ncommand = '1s'", "timeout", "did you mean `timeouts`?"),
        ("\nmax_retries = 1", "max_retries", "did you mean `retry.max_retries`?"),
        ("[retry]\nzzz = 1", "retry.zzz", "one of: max_retries, budget"),
        ("[pools.stock]\nurl = 'redis://x'", "pools.stock.url", "unknown key"),
        ("[caches.c]\ntll = '1s'", "caches.c.tll", "did you mean `ttl`?"),
        ("[pools]\nmax_idle = 1", "pools.max_idle", "[pools.NAME]"),
        ("\ntimeouts = '1s'", "timeouts", "connect, command, pool, deadline"),
        ("[timeouts]\ncommand = 500", "timeouts.command", "with its unit"),
        ("[timeouts]\ncommand = '500'", "timeouts.command", "with its unit"),
        ("[timeouts]\ncommand = 500ms", "command", "go in quotes"),
        ("[timeouts]\nconnect = '0s'", "timeouts.connect", "more than zero"),
        ("[timeouts]\ndeadline = '99999years'", "timeouts.deadline", "ten years"),
        ("[retry]\nmax_retries = -1", "retry.max_retries", "whole number"),
        ("[retry]\nbudget = nan", "retry.budget", "0 or more"),
        ("[backoff]\njitter = 'some'", "backoff.jitter", "none, full, equal, decorrelated"),
        (
            "timeouts.command = '2s'\ntimeouts.deadline = '1s'",
            "timeouts.deadline",
            "raise the second",
        ),
        (
            "backoff.max = '1s'\npools.p.backoff.base = '2s'",
            "pools.p.backoff.base",
            "lower the first",
        ),
        ("min_idle = 9\nmax_idle = 2", "max_idle", "lower the first"),
        ("\nurl = 'http://:hunter2@x'", "url", "redis://"),
        ("\nurl = 'redis://:hunter2@x/db'", "url", "database"),
        ("\nurl = 'redis://:hunter2@x", "url", "not valid TOML"),
        ("url = 'redis://:hunter2@x'\npassword = 'hunter2'", "password", "keep one"),
        ("\ntls.ca_file = 'ca.pem'", "tls.ca_file", "rediss://"),
        ("[sentinel]\nmaster = 'main'", "sentinel.master", "sentinel.nodes"),
        ("[cluster]\nnodes = ['no-port']", "cluster.nodes", "host:port"),
        ("\nkey_prefix = '{a}'", "key_prefix", "braces"),
        ("[caches.c]\npool = 'none'", "caches.c.pool", "[pools.none]"),
    ] {
        let error = Config::from_toml(text).unwrap_err();
        assert_eq!((error.key(), error.line()), (Some(key), Some(2)), "{error}");
        let shown = format!("{error} {error:?}");
        assert!(
            shown.starts_with(&format!("line 2: `{key}`: "))
                && shown.contains(remedy)
                && !shown.contains("hunter2"),
            "{shown}"
        );
    }
}

#[test]
fn the_builder_is_checked_the_same_way() {
    let error =
        Config::builder("redis://x").pool("p", |pool| pool.max_in_flight(0)).build().unwrap_err();
    assert_eq!(error.to_string(), "`pools.p.max_in_flight`: must be more than zero");
}

#[tokio::test]
async fn a_password_can_come_from_a_file_and_a_missing_source_is_named() {
    let server = redonce_testkit::Server::builder().password("from file").start();
    let path = server.folder().join("secret");
    let open = |config: redonce::ConfigBuilder| redonce::Client::new(config.build().unwrap());

    let error = open(Config::builder(server.url()).password_file(&path)).unwrap_err();
    assert!(error.to_string().contains("`password_file`: can't read"), "{error}");
    let error = open(Config::builder(server.url()).password_env("REDONCE_NOT_SET")).unwrap_err();
    assert!(error.to_string().contains("`password_env`"), "{error}");

    std::fs::write(&path, "from file\r\n").unwrap();
    open(Config::builder(server.url()).password_file(&path)).unwrap().warm_up().await.unwrap();
}

#[test]
fn an_ignored_part_of_a_url_that_says_where_or_how_data_goes_is_refused_with_the_form_to_use() {
    for (url, form) in [
        ("redis://host?db=3", "redis://host/3"),
        ("redis://host/1?Database=3", "redis://host/3"),
        ("unix:///run/redis.sock?virtual_host=3", "?db=3"),
        ("redis://host?ssl=true", "rediss://"),
        ("redis://host?ssl_cert_reqs=required", "rediss://"),
        ("redis://host?password=hunter2", "user:password@"),
        ("unix:///run/redis.sock?password=hunter2", "pass="),
        ("unix://shop:hunter2@localhost/run/redis.sock", "pass="),
        ("redis://host?port=7000", "host:port"),
        ("redis://host?addr=other:7000", "`cluster.nodes`"),
        ("redis://host?sentinelMasterId=main", "`sentinel.master`"),
        ("redis://host?ssl_ca_certs=ca.pem", "`tls.ca_file`"),
        ("redis://host?keyPrefix=shop:", "in your keys"),
    ] {
        let error = Config::builder(url).build().expect_err(url).to_string();
        assert!(error.contains(form) && !error.contains("hunter2"), "{url}: {error}");
    }
    for agreeing in
        ["redis://host/3?db=3", "redis://host?ssl=False", "unix:///r?db=3&pass=x&user=y"]
    {
        Config::builder(agreeing).build().expect(agreeing);
    }
}

#[tokio::test]
async fn any_other_ignored_part_of_a_url_gets_a_warning() {
    let server = redonce_testkit::Server::start();
    let (logs, _guard) = capture_logs();
    let client = client(server.url() + "?protocol=resp3&socket_timeout=hunter2", patient);

    assert_eq!(query::<i64>(&client, "INCR n").await.unwrap(), 1);
    let logs = logs();
    let warnings: Vec<_> = logs.lines().filter(|line| line.contains("WARN")).collect();
    assert!(matches!(warnings[..], [line] if line.contains("`socket_timeout`")), "{logs}");
    assert!(!logs.contains("hunter2"), "{logs}");
}

#[tokio::test]
async fn a_password_in_the_users_place_is_never_shown_and_the_error_says_where_it_goes() {
    let server = redonce_testkit::Server::builder().password("hunter2").start();
    let (logs, _guard) = capture_logs();
    for url in [
        format!("redis://hunter2@{}", server.addr()),
        format!("redis://hunter2:@{}", server.addr()),
    ] {
        let client = client(url, patient);
        let (error, config) = (failure(&client, "GET n").await.to_string(), client.config());

        let shown = format!("{error} {config} {config:?} {client:?} {}", logs());
        assert!(error.contains("redis://:PASSWORD@") && !shown.contains("hunter2"), "{shown}");
    }

    let named = Config::builder("redis://shop@host").password_env("PW").build().unwrap();
    assert!(named.to_string().contains(r#"username = "shop""#));
}
