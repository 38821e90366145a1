//! The router, seen by a plain client.

use redis::{Connection, cmd};
use redonce_testkit::{Server, Shards};

fn two_shards() -> ([Server; 2], Shards, Connection) {
    let servers = [Server::start(), Server::start()];
    let shards = Shards::start(&[&servers[0], &servers[1]]);
    let client = redis::Client::open(shards.url()).unwrap().get_connection().unwrap();
    (servers, shards, client)
}

/// A key of the second server, where nothing goes by default.
fn far_key(shards: &Shards) -> String {
    (0..).map(|n| format!("k{n}")).find(|key| shards.index_of(key) == 1).unwrap()
}

#[test]
fn a_pipeline_is_spread_by_key_and_answered_in_order() {
    let (servers, shards, mut client) = two_shards();
    let (before, mut pipe) = (shards.requests(), redis::pipe());
    for n in 0..100 {
        pipe.incr(format!("k{n}"), n).cmd("PING").ignore();
    }

    assert_eq!(pipe.query::<Vec<i64>>(&mut client).unwrap(), Vec::from_iter(0..100));
    let held = servers.each_ref().map(|server| server.query::<usize>("DBSIZE"));
    assert!(held[0] > 0 && held[1] > 0 && held[0] + held[1] == 100);
    assert_eq!(shards.requests(), [before[0] + held[0], before[1] + held[1]]);
    assert_eq!(servers[0].calls("ping") + servers[1].calls("ping"), 0);
}

#[test]
fn scripts_tags_and_transactions_go_by_their_first_key() {
    let (servers, shards, mut client) = two_shards();
    let key = far_key(&shards);
    let script = redis::Script::new("return redis.call('incr', 'undeclared')");

    script.key(format!("a{{{key}}}b")).invoke::<()>(&mut client).unwrap();
    assert_eq!((servers[0].get("undeclared"), servers[1].get("undeclared")), (0, 1));
    script.arg(&key).invoke::<()>(&mut client).unwrap();
    assert_eq!(servers[0].get("undeclared"), 1);

    let both = redis::pipe().atomic().incr(&key, 5).incr("undeclared", 1).query(&mut client);
    assert_eq!(both, Ok((5, 2)));
}

#[test]
fn scripts_without_keys_can_be_refused() {
    let (_servers, shards, mut client) = two_shards();
    shards.refuse_keyless_scripts();
    let mut refusal = |name: &str, args: [&str; 2]| {
        let error = cmd(name).arg(&args).exec(&mut client).unwrap_err();
        format!("{} {}", error.code().unwrap(), error.detail().unwrap())
    };

    assert_eq!(refusal("EVAL", ["return 1", "0"]), "wrong number of arguments for 'EVAL' command");
    assert_eq!(refusal("SCRIPT", ["LOAD", "return 1"]), "unsupported command 'SCRIPT'");
    assert_eq!(cmd("EVAL").arg(&["return 1", "1", "k"]).query(&mut client), Ok(1));
}
