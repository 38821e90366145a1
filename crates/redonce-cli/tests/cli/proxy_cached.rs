//! `[[proxy.cached]]`, for an application that knows nothing of it.

use std::time::Duration;

use redonce_testkit::{Cluster, Fault, Relay, Server, Shards, eventually};

use crate::{
    command,
    proxy::PATIENT,
    sidecar::{Raw, Sidecar},
};

pub(crate) const NIL: &str = "$-1";
/// So that only events end a wait, a lease or a copy.
pub(crate) const STEADY: &str =
    "max_wait = '10m'\nlease = '10m'\nlocal_after = '10m'\nnear_silence = '10m'\nnear_age = '10m'";
/// So that a call to a server that is gone fails soon.
pub(crate) const HASTY: &str =
    "backoff.max = '5ms'\nbreaker.cooldown = '50ms'\nbreaker.patience = '0s'\n";

/// A proxy that caches `c:`.
pub(crate) fn caching(url: &str, rule: &str) -> Sidecar {
    Sidecar::start(url, &format!("{PATIENT}{HASTY}[[proxy.cached]]\nprefix = 'c:'\n{rule}"))
}

/// A new client whose `commands` are held.
pub(crate) async fn held(proxy: &Sidecar, commands: &str) -> Raw {
    let (before, mut client) = (proxy.metric("redonce_cache_shared_waits"), proxy.client());
    client.send(commands);
    eventually("it is held", || proxy.metric("redonce_cache_shared_waits") > before).await;
    client
}

#[tokio::test]
async fn hits_come_from_memory_until_the_server_says_that_the_key_changed() {
    for (hello, nil) in [("HELLO 2", NIL), ("HELLO 3", "_")] {
        let server = Server::start();
        let proxy = caching(&server.url(), STEADY);
        let mut client = proxy.client();
        client.ask(hello);
        server.run("MSET c:a 1 c:b 2 other 3");
        server.run("RPUSH c:list x");
        client.ask("GET c:a; GET c:b");

        let reads = server.calls("get");
        assert_eq!(client.ask("GET c:a; MGET c:b c:a c:b"), "$1 1; *3 $1 2 $1 1 $1 2");
        assert_eq!((server.calls("get"), server.calls("mget")), (reads, 0));
        assert_eq!(proxy.metric("redonce_cache_near_hits"), 3);

        server.run("SET c:a 4");
        eventually("it is told", || proxy.metric("redonce_cache_invalidations") == 1).await;
        assert_eq!(
            client.ask("GET other; MGET c:a c:none c:list; INCR n; MGET c:b other"),
            format!("$1 3; *3 $1 4 {nil} {nil}; :1; *2 $1 2 $1 3")
        );
        assert_eq!(client.ask("GET c:list; GET"), Raw::to(server.addr()).ask("GET c:list; GET"));
    }
}

#[tokio::test]
async fn a_write_of_any_kind_is_seen_at_once_by_every_login_before_the_server_tells_of_it() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let proxy = caching(&relay.url(), STEADY);
    let (mut writer, mut other) = (proxy.client(), proxy.client());
    other.ask("HELLO 3");
    for (write, value) in [
        ("SET c:k new", "$3 new"),
        ("APPEND c:k !", "$4 old!"),
        ("MULTI; SET c:k new; EXEC", "$3 new"),
        ("WATCH x; MULTI; SET c:k new; EXEC", "$3 new"),
        ("REDONCE.ONCE id SET c:k new", "$3 new"),
        ("EVAL redis.call('set',KEYS[1],'new') 1 c:k", "$3 new"),
        ("SELECT 1; SET c:k new; SELECT 0; SWAPDB 0 1", "$3 new"),
    ] {
        writer.ask("SET c:k old");
        let hits = proxy.metric("redonce_cache_near_hits");
        eventually("there is a near copy", || {
            other.ask("GET c:k") == "$3 old" && proxy.metric("redonce_cache_near_hits") > hits
        })
        .await;
        // What comes on the tracking connection, invalidations too, waits behind this reply.
        let faults = relay.faults();
        relay.inject(Fault::DelayReply(Duration::from_millis(300)), "*1\r\n$5\r\nHELLO");
        relay.faults_reach(faults + 1).await;

        writer.ask(write);
        assert_eq!(other.ask("GET c:k"), value, "{write}");
    }
    assert_eq!(
        writer.ask("GET c:k; SET c:k 1; GET c:k; EVAL redis.call('incr','c:k') 0; GET c:k"),
        "$3 new; +OK; $1 1; $-1; $1 2"
    );
}

#[tokio::test]
async fn of_those_who_miss_on_two_proxies_one_gets_nil_and_the_others_its_value() {
    for acl in ["+@all", "+@all -client|tracking"] {
        let server = Server::start();
        let acl = if server.version() < (7, 0) { acl.split('|').next().unwrap() } else { acl };
        server.run(&format!("ACL SETUSER default {acl}"));
        let proxies = [(); 2].map(|()| caching(&server.url(), STEADY));
        let mut loader = proxies[0].client();
        assert_eq!(loader.ask("GET c:k"), NIL);
        let mut waiters = Vec::new();
        for proxy in &proxies {
            waiters.push((held(proxy, "GET c:k").await, "$3 row"));
            waiters.push((held(proxy, "MGET c:k c:k").await, "*2 $3 row $3 row"));
        }

        // A pool may lend the loader another connection for this.
        assert_eq!(proxies[0].client().ask("SETEX c:k 60 row"), "+OK");

        waiters.iter_mut().for_each(|(waiter, reply)| assert_eq!(waiter.read(), *reply));
        eventually("the lease is gone", || server.query::<Vec<String>>("KEYS *lease*").is_empty())
            .await;
        let warnings = proxies[1].log().matches("near copies are off").count();
        assert_eq!(
            (server.query::<String>("GET c:k"), warnings),
            ("row".into(), usize::from(acl != "+@all"))
        );
    }
}

#[tokio::test]
async fn one_waiter_takes_over_from_a_loader_that_leaves_deletes_or_never_stores() {
    for end in ["leaves", "deletes", "never stores", "loses its proxy"] {
        let server = Server::start();
        let brief = STEADY.replace("lease = '10m'", "lease = '1s'");
        let first = caching(
            &server.url(),
            if end.ends_with("es") && end != "never stores" { STEADY } else { &brief },
        );
        let (second, mut loader) = (caching(&server.url(), STEADY), first.client());
        second.client().ask("SET c:warm 1; GET c:warm");
        assert_eq!(loader.ask("GET c:k"), NIL);
        let mut waiters = [second.client(), second.client()];
        waiters.iter_mut().for_each(|waiter| _ = waiter.send("GET c:k"));

        match end {
            "leaves" => drop(loader),
            "deletes" => assert_eq!(loader.ask("DEL c:k"), ":0"),
            "loses its proxy" => drop(first),
            _ => {}
        }
        eventually("one loads", || second.metric("redonce_cache_loads") == 1).await;
        server.run("SET c:k row");

        let mut replies = waiters.each_mut().map(Raw::read);
        replies.sort();
        assert_eq!(replies, [NIL, "$3 row"], "{end}");
    }
}

#[tokio::test]
async fn a_wait_ends_with_nil_at_max_wait() {
    let server = Server::start();
    let proxy = caching(&server.url(), "lease = '10m'\nmax_wait = '300ms'");
    let mut loader = proxy.client();
    eventually("the loader has the lease", || {
        loader.ask("GET c:k") == NIL && server.query::<Vec<String>>("KEYS *lease*").len() == 1
    })
    .await;
    let timeouts = proxy.metric("redonce_cache_wait_timeouts");

    assert_eq!(proxy.client().ask("GET c:k"), NIL);
    assert_eq!(proxy.metric("redonce_cache_wait_timeouts"), timeouts + 1);
}

#[tokio::test]
async fn a_connection_that_asks_again_or_stores_is_not_held() {
    let server = Server::start();
    let proxy = caching(&server.url(), STEADY);
    let mut loader = proxy.client();
    assert_eq!([(); 3].map(|()| loader.ask("GET c:k")), [NIL; 3]);
    let mut shared = held(&proxy, "GET c:k; INCR before").await;
    assert_eq!(loader.ask("GET c:k"), NIL);
    assert_eq!(server.get("before"), 1);

    shared.send("INCR behind; SET c:k own; GET c:k");
    assert_eq!([(); 5].map(|()| shared.read()), [NIL, ":1", ":1", "+OK", "$3 own"]);

    assert_eq!(loader.ask("GET c:other"), NIL);
    let mut leaving = held(&proxy, "GET c:other").await;
    leaving.send("INCR last").stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!([(); 3].map(|()| leaving.read()), [NIL, ":1", "closed"]);
}

#[tokio::test]
async fn a_pools_connection_is_held_behind_its_own_lease_until_the_loader_may_need_it() {
    for (lease, stores) in [("10m", true), ("4s", false)] {
        let server = Server::start();
        let proxy =
            caching(&server.url(), &STEADY.replace("lease = '10m'", &format!("lease = '{lease}'")));
        let mut lent = proxy.client();
        assert_eq!(lent.ask("GET c:k"), NIL);
        let mut others = Vec::new();
        for _ in 0..3 {
            others.push(held(&proxy, "GET c:k").await);
        }

        lent.send("GET c:k");
        if stores {
            eventually("it is held", || proxy.metric("redonce_cache_shared_waits") == 4).await;
            proxy.client().ask("SET c:k row");
            assert_eq!(lent.read(), "$3 row");
        } else {
            assert_eq!([lent.read(), lent.ask("SET c:k row")], [NIL, "+OK"]);
        }
        others.iter_mut().for_each(|other| assert_eq!(other.read(), "$3 row"));
    }
}

#[tokio::test]
async fn pipelines_that_miss_the_same_keys_in_another_order_do_not_wait_for_each_other() {
    let server = Server::start();
    let proxy = caching(&server.url(), STEADY);
    let mut loader = proxy.client();
    assert_eq!(loader.ask("GET c:slow"), NIL);
    // `SELECT` stands for whatever cuts a pipeline into parts, such as large replies.
    let mut first = held(&proxy, "GET c:a; SELECT 0; GET c:slow; SELECT 0; GET c:b").await;
    let mut second = held(&proxy, "GET c:b; SELECT 0; GET c:a").await;

    loader.ask("SET c:slow row");

    assert_eq!([(); 5].map(|()| first.read()), [NIL, "+OK", "$3 row", "+OK", NIL]);
    first.ask("SET c:a 1");
    assert_eq!([(); 3].map(|()| second.read()), [NIL, "+OK", "$1 1"]);
}

#[tokio::test]
async fn a_silent_server_leaves_time_to_share_a_load_within_the_deadline() {
    let server = Server::start();
    let rule = "timeouts.deadline = '6s'\n[[proxy.cached]]\nprefix = 'c:'\nlease = '10m'";
    let proxy = Sidecar::start(&server.url(), rule);
    let [mut one, mut other, mut third] = [(); 3].map(|()| proxy.client());
    assert_eq!([&mut one, &mut other, &mut third].map(|it| it.ask("GET x")), [NIL; 3]);
    server.freeze();

    one.send("GET c:k");
    other.send("GET c:k");
    eventually("one is held", || proxy.metric("redonce_cache_shared_waits") == 1).await;
    third.send("SET c:k row");

    let mut replies = [one.read(), other.read()];
    replies.sort();
    assert_eq!(replies, [NIL, "$3 row"]);
}

#[tokio::test]
async fn no_login_is_answered_from_anothers_copy() {
    let server = Server::builder()
        .config("user ann on >a ~* +@all")
        .config("user bob on >b ~c:bob* ~redonce:user:bob:* +@all")
        .config("user cy on >c ~c:* +get")
        .start();
    let proxy = caching(&server.url(), STEADY);
    server.run("SET c:secret 1");
    let [mut ann, mut bob, mut cy] = ["ann a", "bob b", "cy c"].map(|login| {
        let mut client = proxy.client();
        client.ask(&format!("AUTH {login}"));
        client
    });
    assert_eq!(ann.ask("GET c:secret; GET c:secret"), "$1 1; $1 1");

    for read in ["GET c:secret", "MGET c:secret c:bob"] {
        assert_eq!(bob.ask(read), Raw::to(server.addr()).ask(&format!("AUTH bob b; {read}"))[5..]);
    }
    assert_eq!(ann.ask("SELECT 1; GET c:secret; SELECT 0"), format!("+OK; {NIL}; +OK"));
    // A login that can't take a lease is not held by another's either.
    assert_eq!([ann.ask("GET c:new"), cy.ask("GET c:new"), cy.ask("GET c:new")], [NIL; 3]);
    eventually("it warns once", || proxy.log().matches("no lease can be taken").count() == 1).await;

    server.kill();
    assert_eq!([ann.ask("GET c:secret"), bob.ask("GET c:secret")], ["$1 1", NIL]);
}

#[tokio::test]
async fn in_a_restart_a_loader_is_answered_at_once_and_a_delete_waits_for_the_server() {
    let server = Server::builder().config("appendonly yes").config("appendfsync always").start();
    let proxy = Sidecar::start(
        &server.url(),
        &format!("{PATIENT}[[proxy.cached]]\nprefix = 'c:'\n{STEADY}"),
    );
    let (mut loader, mut deleter) = (proxy.client(), proxy.client());
    assert_eq!(deleter.ask("SET c:old 1; GET c:old"), "+OK; $1 1");
    server.kill();

    assert_eq!([loader.ask("GET c:new"), loader.ask("SET c:new row")], [NIL, "+OK"]);
    deleter.send("DEL c:old");
    eventually("it waits", || proxy.metric("db_client_connection_pending_requests") == 1).await;
    server.restart();

    assert_eq!(deleter.read(), ":1");
}

#[tokio::test]
async fn in_an_outage_a_login_is_judged_by_the_last_verdict_on_it() {
    let server = Server::builder()
        .config("user ann on >a >old ~* +@all")
        .config("user gone on >g ~* +@all")
        .start();
    let proxy = caching(&server.url(), STEADY);
    server.run("SET c:k row");
    let greeting = proxy.client().ask("HELLO 3 AUTH ann a; GET c:k");
    let mut gone = proxy.client();
    assert_eq!(proxy.client().ask("AUTH ann old; GET c:k"), "+OK; $3 row");
    assert_eq!(gone.ask("AUTH gone g; GET c:k"), "+OK; $3 row");
    server.run("ACL SETUSER ann <old");
    server.run("ACL DELUSER gone");
    assert!(proxy.client().ask("AUTH ann old").starts_with("-WRONGPASS"));
    eventually("its copy has ended", || gone.ask("GET c:k").starts_with('-')).await;

    server.kill();

    let again = proxy.client().ask("HELLO 3 AUTH ann a; GET c:k");
    assert!(again.ends_with("; $3 row") && again[..30] == greeting[..30], "{again}");
    for login in ["ann old", "ann guess", "gone g"] {
        let replies = proxy.client().ask(&format!("AUTH {login}; GET c:k"));
        assert!(replies.starts_with("-NOTEXECUTED") && !replies.contains("row"), "{replies}");
    }
    assert_eq!(gone.ask("GET c:k"), NIL);
}

#[tokio::test]
async fn a_login_that_is_slow_to_be_judged_is_not_told_to_load_a_key_that_redis_has() {
    let server = Server::builder().config("user ann on >pw ~* +@all").start();
    let relay = Relay::to(&server).await;
    let proxy = caching(&relay.url(), STEADY);
    server.run("SET c:k row");
    let mut earlier = proxy.client();
    assert_eq!(earlier.ask("AUTH ann pw; PING"), "+OK; +PONG");

    relay.inject(Fault::DelayReply(Duration::from_secs(3)), "ann");

    assert_eq!(proxy.client().ask("AUTH ann pw; GET c:k"), "+OK; $3 row");
    assert_eq!((relay.faults(), proxy.metric("redonce_cache_loads")), (1, 0));
}

#[tokio::test]
async fn a_copy_does_not_answer_behind_a_command_that_has_brought_the_logins_refusal() {
    let server = Server::builder().config("user ann on >pw ~* +@all").start();
    let relay = Relay::to(&server).await;
    let proxy = caching(&relay.url(), STEADY);
    server.run("SET c:k row");
    let mut earlier = proxy.client();
    assert_eq!(earlier.ask("AUTH ann pw; GET c:k"), "+OK; $3 row");
    server.run("ACL SETUSER ann <pw");

    // The first check is given up after a second, and the next ones are as slow.
    relay.inject_randomly(&[Fault::DelayReply(Duration::from_secs(2))], "ann", 1.0, 0);
    let replies = proxy.client().ask("AUTH ann pw; INCR n; GET c:k");

    assert!(replies.contains("WRONGPASS") && !replies.contains("row"), "{replies}");
    assert!(relay.faults() > 0);
}

#[tokio::test]
async fn a_read_that_is_held_for_an_unjudged_login_follows_the_verdict() {
    for (change, reply) in [("on", "$3 row"), ("<pw", "-WRONGPASS")] {
        let server = Server::builder().config("user ann on >pw ~* +@all").start();
        let relay = Relay::to(&server).await;
        let proxy = caching(&relay.url(), STEADY);
        server.run("SET c:k row");
        let (mut earlier, mut loader) = (proxy.client(), proxy.client());
        assert_eq!(earlier.ask("AUTH ann pw; PING"), "+OK; +PONG");
        relay.reset_new();
        assert_eq!(loader.ask("AUTH ann pw; GET c:k"), format!("+OK; {NIL}"));
        let mut waiter = held(&proxy, "AUTH ann pw; GET c:k").await;

        server.run(&format!("ACL SETUSER ann {change}"));
        relay.heal();

        assert_eq!(waiter.read(), "+OK");
        assert!(waiter.read().starts_with(reply));
    }
}

#[tokio::test]
async fn in_an_outage_known_keys_answer_and_a_new_one_is_loaded_once() {
    let server = Server::start();
    let proxy = caching(&server.url(), STEADY);
    let mut client = proxy.client();
    server.run("MSET c:known 1 c:changed 2 c:deleted 3");
    client.ask("MGET c:known c:changed c:deleted; GET c:loaded");
    client.ask("SET c:loaded 4");

    server.kill();

    assert_eq!(client.ask("MGET c:known c:loaded"), "*2 $1 1 $1 4");
    assert_eq!(client.ask("GET c:new"), NIL);
    let mut waiter = held(&proxy, "GET c:new").await;
    assert_eq!(proxy.client().ask("SET c:new row EX 60"), "+OK");
    assert_eq!([waiter.read(), client.ask("GET c:new")], ["$3 row"; 2]);
    assert_eq!(proxy.metric("redonce_cache_local_stores"), 1);

    assert_eq!(client.ask("GET c:lock"), NIL);
    for write in ["SET c:changed 9", "DEL c:deleted", "SET c:new again"] {
        assert!(client.ask(write).starts_with("-UNKNOWN delete owed"), "{write}");
    }
    for command in ["SET c:lock me NX", "GET x"] {
        assert!(client.ask(command).starts_with("-NOTEXECUTED"), "{command}");
    }
    assert_eq!(client.ask("MGET c:changed c:deleted c:new"), "*3 $-1 $-1 $-1");

    server.restart();
    eventually("Redis answers for itself", || client.ask("GET c:known") == NIL).await;
}

#[tokio::test]
async fn a_slow_server_is_bypassed_for_known_keys_and_still_corrects_them() {
    let server = Server::start();
    let relay = Relay::to(&server).await;
    let proxy = caching(&relay.url(), "near = false\nlocal_after = '20ms'");
    let mut client = proxy.client();
    server.run("SET c:k old");
    client.ask("GET c:k");

    relay.delay(Duration::from_millis(400));
    server.run("SET c:k new");

    assert_eq!((client.ask("GET c:k"), proxy.metric("redonce_cache_local")), ("$3 old".into(), 1));
    eventually("the copy is corrected", || client.ask("GET c:k") == "$3 new").await;
}

#[tokio::test]
async fn each_of_the_three_can_be_turned_off_and_an_outage_copy_has_an_age() {
    for (age, reply) in [("0s", "-NOTEXECUTED"), ("1ms", NIL)] {
        let server = Server::start();
        let proxy =
            caching(&server.url(), &format!("near = false\nmax_wait = '0s'\noutage_age = '{age}'"));
        let [mut one, mut other] = [(); 2].map(|()| proxy.client());
        server.run("SET c:k row");
        assert_eq!([one.ask("GET c:none"), other.ask("GET c:none")], [NIL; 2]);
        assert_eq!([one.ask("GET c:k"), one.ask("GET c:k")], ["$3 row"; 2]);
        assert_eq!((server.calls("get"), server.calls("hset")), (4, 0));
        assert_eq!(server.calls("pttl") == 0, age == "0s");

        server.kill();
        tokio::time::sleep(Duration::from_millis(2)).await;
        assert!(one.ask("GET c:k").starts_with(reply));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn in_front_of_a_cluster_keys_of_many_slots_are_loaded_once_and_follow_their_slots() {
    let cluster = Cluster::start(3, 0);
    let proxies = [(); 2].map(|()| caching(&cluster.url(), STEADY));
    let (mut loader, read) = (proxies[0].client(), "MGET c:a c:b c:{x}c c:d");
    assert_eq!(loader.ask(read), "*4 $-1 $-1 $-1 $-1");
    let mut waiter = held(&proxies[1], read).await;

    loader.ask("SET c:a 1; SET c:b 2; SET c:{x}c 3; SET c:d 4");
    assert_eq!(waiter.read(), "*4 $1 1 $1 2 $1 3 $1 4");

    cluster.move_slot(cluster.slot("c:a"));
    cluster.server_of("c:a").run("SET c:a 5");
    eventually("the copy has ended", || waiter.ask("GET c:a") == "$1 5").await;
    assert_eq!(loader.ask("DEL c:a c:b"), ":2");
}

#[tokio::test]
async fn behind_a_router_that_shards_answers_are_right_and_nobody_is_held() {
    let servers = [Server::start(), Server::start()];
    let shards = Shards::start(&servers.each_ref());
    let proxy = caching(&shards.url(), STEADY);
    for key in 0..8 {
        let [mut one, mut other] = [(); 2].map(|()| proxy.client());
        let get = format!("GET c:{key}");
        assert_eq!([one.ask(&get), other.ask(&get)], [NIL; 2]);
        for row in ["a", "b"] {
            servers[shards.index_of(format!("c:{key}"))].run(&format!("SET c:{key} {row}"));
            assert_eq!(one.ask(&get), format!("$1 {row}"));
        }
    }
}

#[test]
fn a_mistake_in_a_rule_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for (rule, cause) in [
        ("prefix = 'c:*'", "leave out the `*`"),
        (
            "prefix = 'c:'\nmax_wait = 3",
            "line 3: `proxy.cached.0.max_wait`: write a duration in quotes, with its unit",
        ),
        ("prefix = 'c:'\nlocal_bytes = '64MB'", "a whole number with no unit"),
        ("prefix = 'c:'\n[proxy.listeners]", "write its name in [[ and ]]"),
        ("near = true", "line 1: `proxy.cached.0.prefix`: is missing"),
        ("prefix = 'c:'\nwait = '1s'", "line 3: `proxy.cached.0.wait`: unknown key"),
        ("prefix = 'c:'\nlease = '1ms'", "line 3: `proxy.cached.0.lease`: must be from 10ms"),
        ("prefix = 'c:'\nmax_loads = 0", "for no cap, leave it out"),
        ("prefix = 'c:'\nttl_jitter = 10", "use a share from 0 to below 1"),
        ("prefix = 'c:'\n[[proxy.cached]]\nprefix = 'c:'", "stands twice"),
    ] {
        let file = folder.path().join("redonce.toml");
        std::fs::write(&file, format!("[[proxy.cached]]\n{rule}")).unwrap();
        let output = crate::Output::of(command("proxy --listen 0 --config").arg(file));
        assert!(output.code == 2 && output.err.contains(cause), "{}", output.err);
    }
}
