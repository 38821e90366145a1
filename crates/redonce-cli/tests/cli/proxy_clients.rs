//! What a client can count on from a server, beyond the reply to each command.

use std::net::Shutdown;

use redis::AsyncCommands;
use redonce_testkit::{Cluster, Server, eventually};

use crate::{proxy::PATIENT, sidecar::Sidecar};

#[test]
fn a_reply_is_not_held_behind_a_blocking_command() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let mut client = proxy.client();

    assert_eq!(client.send("INCR n; BLPOP jobs 0; INCR n").read(), ":1");

    server.run("RPUSH jobs a");
    assert_eq!([client.read(), client.read()], ["*2 $4 jobs $1 a", ":2"]);
}

#[test]
fn each_blocking_command_of_a_pipeline_has_its_own_time() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), "timeouts = { command = '1s', deadline = '1500ms' }");

    assert_eq!(proxy.client().ask("BLPOP a 2; BLPOP b 2"), "*-1; *-1");
}

#[test]
fn a_client_that_closes_its_side_still_gets_its_replies() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let mut client = proxy.client();

    client.write("INCR n\r\n".repeat(2000).as_bytes()).stream.shutdown(Shutdown::Write).unwrap();

    assert_eq!(std::iter::from_fn(|| client.frame()).count(), 2000);
    assert_eq!(server.get("n"), 2000);
}

#[tokio::test]
async fn replies_can_be_turned_off_and_the_commands_still_run() {
    let server = Server::start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let mut client = proxy.client();

    client.send(
        "CLIENT REPLY SKIP; INCR n; INCR n; CLIENT REPLY OFF; INCR n; CLIENT REPLY ON; INCR n",
    );
    assert_eq!([client.read(), client.read(), client.read()], [":2", "+OK", ":4"]);

    client.send("CLIENT REPLY OFF; INCR n; INCR n");
    drop(client);
    eventually("both have run", || server.get("n") == 6).await;
}

#[tokio::test]
async fn client_info_list_and_kill_agree_about_the_proxys_clients() {
    let server = Server::builder().config("user ann on >a ~* +@all -@dangerous").start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let [mut worker, mut operator, mut ann] = [(); 3].map(|()| proxy.client());
    worker.ask("SELECT 2; CLIENT SETNAME worker; CLIENT SETINFO LIB-NAME shop");
    let (id, address) =
        (worker.ask("CLIENT ID")[1..].to_owned(), worker.stream.local_addr().unwrap());

    for about in [worker.ask("CLIENT INFO"), operator.ask(&format!("CLIENT LIST ID {id}"))] {
        for field in
            [&format!("id={id} addr={address} "), " name=worker ", " db=2 ", " lib-name=shop "]
        {
            assert!(about.contains(field), "{field}: {about}");
        }
    }
    assert_eq!(operator.ask("CLIENT LIST").matches(" addr=").count(), 3);
    ann.ask("AUTH ann a");
    assert!(ann.ask("CLIENT LIST").starts_with("-NOPERM"));
    assert!(ann.ask(&format!("CLIENT KILL ID {id}")).starts_with("-NOPERM"));

    worker.send("BLPOP jobs 0");
    eventually("it shows as blocked", || operator.ask("CLIENT LIST").contains(" flags=b ")).await;
    assert_eq!(operator.ask(&format!("CLIENT KILL ID {id}; CLIENT KILL ID {id}")), ":1; :0");
    assert_eq!(operator.ask("CLIENT KILL USER ann"), ":1");
    assert_eq!([worker.read(), ann.read()], ["closed"; 2]);
    assert_eq!(operator.ask("CLIENT KILL TYPE normal SKIPME no; PING"), ":1; closed");
}

#[test]
fn keys_in_several_slots_get_an_error_that_says_to_use_a_hash_tag() {
    let cluster = Cluster::start(3, 0);
    let proxy = Sidecar::start(&cluster.url(), PATIENT);
    let mut client = proxy.client();
    for commands in [
        "RENAME a b",
        "BRPOP a b 1",
        "EVAL return(1) 2 a b",
        "MULTI; INCR a; INCR b; EXEC",
        "WATCH a; MULTI; INCR a; INCR b; EXEC",
        "WATCH a; MULTI; INCR b; EXEC",
        "WATCH a; WATCH b",
        "UNWATCH; WATCH a b",
    ] {
        let replies = client.ask(commands);
        assert!(
            replies.contains("-NOTEXECUTED refused: CROSSSLOT") && replies.contains("hash tag"),
            "{commands}: {replies}"
        );
    }
    assert_eq!(client.ask("UNWATCH; MGET a b"), "+OK; *2 $-1 $-1");
    assert_eq!(client.ask("WATCH {a}1; MULTI; INCR {a}2; EXEC"), "+OK; +OK; +QUEUED; *1 :1");
}

#[tokio::test]
async fn the_manuals_key_prefix_makes_an_id_one_through_the_library_and_the_proxy() {
    let server = Server::builder().config("user ann on >a ~* +@all").start();
    let proxy = Sidecar::start(&server.url(), PATIENT);
    let manual = include_str!("../../../../docs/proxy.md");
    let setting = manual.split('`').find(|code| code.starts_with("key_prefix = ")).unwrap();
    let file = format!(
        "url = 'redis://ann:a@{}'\n{PATIENT}{}",
        server.addr(),
        setting.replace("NAME", "ann")
    );
    let library = redonce::Client::new(redonce::Config::from_toml(&file).unwrap()).unwrap();

    let first: i64 = library.idempotent("order-1").incr("n", 5).await.unwrap();
    let repeat = proxy.client().ask("AUTH ann a; REDONCE.ONCE order-1 INCRBY n 5");

    assert_eq!((first, repeat, server.get("n")), (5, "+OK; :5".into(), 5));
}
