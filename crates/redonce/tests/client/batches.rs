//! Calls that share a batch each get their own arguments and their own reply.

use futures_util::future::{join, join_all, try_join_all};
use redis::{Cmd, Script, Value, aio::ConnectionLike};
use redonce::{Cause, Client, Outcome};
use redonce_testkit::{Fault, Server};

use crate::support::*;

/// On both sides of each length at which a word's encoding changes.
const LENGTHS: [usize; 9] = [0, 31, 32, 255, 256, 511, 512, 513, 2000];

fn word(rng: &mut fastrand::Rng) -> Vec<u8> {
    let length = if rng.bool() { rng.usize(1..8) } else { rng.choice(LENGTHS).unwrap() };
    let mut word = vec![0; length];
    rng.fill(&mut word);
    word
}

/// Writes whose replies show their order and their arguments, often several alike in a row.
fn writes(rng: &mut fastrand::Rng) -> Vec<Cmd> {
    let mut writes = Vec::new();
    for _ in 0..12 {
        let kind = rng.u8(..9);
        for _ in 0..rng.usize(1..4) {
            writes.push(match kind {
                0 => cmd("INCR n"),
                1 => cmd("DECR n"),
                2 => cmd("incrby wide 9007199254740993"),
                3 => cmd("HINCRBY fields wide 9007199254740993"),
                4 => cmd("INCR fields"),
                5 => cmd("GETSET value").arg(word(rng)).take(),
                6 => cmd("RPUSH list")
                    .arg((0..rng.u8(1..3)).map(|_| word(rng)).collect::<Vec<_>>())
                    .take(),
                7 => cmd("LPOP list"),
                _ => cmd("APPEND").arg(word(rng)).arg(word(rng)).take(),
            });
        }
    }
    writes
}

/// The replies to `writes` as concurrent calls, then as a pipeline, then as a transaction.
async fn replies(conn: &(impl ConnectionLike + Clone), writes: &[Cmd]) -> Vec<Value> {
    let call = async |write| conn.clone().req_packed_command(write).await.unwrap();
    let mut replies = Vec::new();
    // `join_all` starts so few in order, and they fit one batch, so a cut can't reorder them.
    for few in writes.chunks(16) {
        replies.extend(join_all(few.iter().map(call)).await);
    }
    let mut pipeline = redis::pipe();
    writes.iter().for_each(|write| _ = pipeline.add_command(write.clone()));
    for _ in 0..2 {
        let all: Vec<Value> =
            pipeline.ignore_errors().query_async(&mut conn.clone()).await.unwrap();
        replies.extend(all);
        pipeline.atomic();
    }
    replies
}

async fn bare(url: String) -> redis::aio::MultiplexedConnection {
    let unhurried = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    let client = redis::Client::open(url).unwrap();
    client.get_multiplexed_async_connection_with_config(&unhurried).await.unwrap()
}

#[tokio::test]
async fn any_mix_of_writes_and_word_lengths_answers_as_it_does_bare() {
    let (server, relay, client) = setup(patient).await;
    let other = Server::start();
    let direct = bare(other.url()).await;

    for seed in 0..20 {
        let writes = writes(&mut fastrand::Rng::with_seed(seed));
        if seed % 2 == 1 {
            relay.cut_next_reply();
        }
        let (ours, bare) = (replies(&client, &writes).await, replies(&direct, &writes).await);
        assert_eq!(ours.len(), bare.len());
        for (at, (ours, bare)) in ours.iter().zip(&bare).enumerate() {
            assert_eq!(ours, bare, "seed {seed}, reply {at}");
        }
    }
    let stats = client.stats();
    assert_eq!((relay.faults(), stats.unprotected), (10, 0));
    assert!(stats.recovered >= 10 && server.calls("evalsha") < stats.calls / 3, "{stats:?}");
}

#[tokio::test]
async fn a_write_on_its_own_answers_as_it_does_bare_and_from_its_receipt() {
    let (server, relay, mut client) = setup(patient).await;
    let other = Server::start();
    let mut direct = bare(other.url()).await;

    let mut writes = writes(&mut fastrand::Rng::with_seed(0));
    // On both sides of the largest exact integer, and of the most words that go without a table.
    let edges = [0, -1, 1 << 32, (1 << 53) - 1, 1 << 53, 1 - (1 << 53), -1 << 53, i64::MIN];
    writes.extend(edges.map(|by| cmd("HINCRBY edges").arg(by).arg(by).take()));
    writes.extend((1..14).map(|words| cmd("RPUSH words").arg(Vec::from_iter(0..words)).take()));
    writes.extend(["SET k v PX 60000", "SET k w NX", "LPOP words 200"].map(cmd));

    for cut in [false, true] {
        for write in &writes {
            if cut {
                relay.cut_next_reply();
            }
            let ours = client.req_packed_command(write).await.unwrap();
            assert_eq!(ours, direct.req_packed_command(write).await.unwrap(), "{write:?}");
        }
        server.run("DEL edges");
        other.run("DEL edges");
    }
    let (stats, cuts) = (client.stats(), writes.len());
    assert_eq!((relay.faults(), stats.unprotected), (cuts, 0));
    assert!(stats.recovered > cuts as u64 / 3, "{stats:?}");
}

#[tokio::test]
async fn a_long_run_answers_as_it_does_bare_wherever_an_odd_reply_falls() {
    let start = || Server::builder().config("user shop on >pw ~shop:* ~redonce:* +@all").start();
    let (server, other) = (start(), start());
    let url = |server: &Server| format!("redis://shop:pw@{}", server.addr());
    let (mut client, mut direct) = (client(url(&server), patient), bare(url(&other)).await);
    // The usual command of a run, and one that answers otherwise.
    let runs = [
        ("INCR shop:n", "INCR shop:text"),
        ("INCR shop:n", "INCR secret"),
        ("INCRBY shop:n 2", "INCRBY shop:n 9007199254740993"),
        ("DECRBY shop:m 2", "DECRBY shop:m 9007199254740993"),
        ("ZRANK shop:ranks a", "ZRANK shop:ranks nobody"),
        ("GETSET shop:digits 7", "GETSET shop:ranks 7"),
        ("SET shop:text a", "SET secret a"),
    ];

    for ((usual, odd), at) in runs.iter().flat_map(|run| [0, 1, 20, 38, 39].map(|at| (run, at))) {
        let mut lines = vec!["MSET shop:n 0 shop:m 0 shop:text a", "ZADD shop:ranks 1 a"];
        lines.extend((0..40).map(|n| if n == at { odd } else { usual }));
        lines.push("INCR shop:after");
        let mut pipeline = redis::pipe();
        lines.iter().for_each(|line| _ = pipeline.add_command(cmd(line)));
        let ours: Vec<Value> = pipeline.ignore_errors().query_async(&mut client).await.unwrap();
        let bare: Vec<Value> = pipeline.query_async(&mut direct).await.unwrap();
        assert_eq!(ours, bare, "{odd} at {at}");
    }
    // What the ACL refused got the server's own words behind the native guard.
    assert_eq!(client.stats().unprotected, 0);
}

#[tokio::test]
async fn each_of_many_callers_of_a_counter_gets_a_count_of_its_own_across_two_to_the_53() {
    let (server, relay, client) = setup(patient).await;
    let start = (1i64 << 53) - 100;
    query::<()>(&client, &format!("SET n {start}")).await.unwrap();

    relay.cut_next_reply();
    let calls = join_all((0..200).map(|_| query::<i64>(&client, "INCR n"))).await;

    let mut counts: Vec<_> = calls.into_iter().map(Result::unwrap).collect();
    counts.sort_unstable();
    assert_eq!(counts, Vec::from_iter(start + 1..=start + 200));
    assert_eq!((server.calls("incr"), relay.faults()), (200, 1));
}

#[tokio::test]
async fn integers_of_every_width_and_statuses_share_a_batch() {
    let (server, _relay, client) = setup(patient).await;
    let edges =
        (0..53).flat_map(|bits| [(1i64 << bits) - 1, 1 << bits, -(1 << bits), -(1 << bits) - 1]);
    let call = async |(key, number): (usize, i64)| {
        let (set, add) = (format!("SET text:{key} a"), format!("INCRBY {key} {number}"));
        let (set, sum) = tokio::join!(query::<Value>(&client, &set), query::<Value>(&client, &add));
        assert_eq!((set.unwrap(), sum.unwrap()), (Value::Okay, Value::Int(number)));
    };

    join_all(edges.enumerate().map(call)).await;

    assert!(server.calls("incrby") == 212 && server.calls("evalsha") < 100);
}

#[tokio::test]
async fn large_words_reach_a_script_and_an_idempotency_record_whole() {
    let (server, relay, client) = setup(patient).await;
    let [key, first, second, id] = ["k", "a", "b", "i"].map(|letter| letter.repeat(600));
    let script = Script::new(
        "redis.call('rpush', KEYS[1], unpack(ARGV)) return redis.call('lrange', KEYS[1], 0, -1)",
    );
    script.load_async(&mut client.clone()).await.unwrap();
    let mut call = script.key(&key);
    call.arg(&first).arg("small").arg(&second);

    relay.inject(Fault::CutReply, &second);
    for _ in 0..2 {
        let list: Vec<String> = call.invoke_async(&mut client.idempotent(&id)).await.unwrap();
        assert_eq!(list, [&first, "small", &second]);
    }
    assert_eq!((server.calls("rpush"), relay.faults()), (1, 1));
    assert_eq!(server.query::<i64>(&format!("EXISTS redonce:once:{id}")), 1);
}

#[tokio::test]
async fn a_refusal_within_alike_commands_costs_no_other_its_turn() {
    let server = Server::builder().config("user shop on >pw ~shop:* ~redonce:* +@all").start();
    let mut client = client(format!("redis://shop:pw@{}", server.addr()), patient);
    let lines = ["INCR shop:n", "INCR secret", "INCR shop:n"];
    let shown = |replies: Vec<Value>| {
        let show = |reply| match reply {
            Value::ServerError(error) => error.code().into(),
            reply => format!("{reply:?}"),
        };
        replies.into_iter().map(show).collect::<Vec<String>>()
    };

    let call = async |line| client.clone().req_packed_command(&cmd(line)).await.unwrap();
    assert_eq!(shown(join_all(lines.map(call)).await), ["int(1)", "NOPERM", "int(2)"]);

    let mut pipeline = redis::pipe();
    lines.iter().for_each(|line| _ = pipeline.add_command(cmd(line)));
    let replies = pipeline.ignore_errors().query_async(&mut client).await.unwrap();
    assert_eq!(
        (shown(replies), server.get("shop:n")),
        (vec!["int(3)".into(), "NOPERM".into(), "int(4)".into()], 4)
    );
}

/// Has 32 tasks read, so that two turns wake them, and then do `next`. Counts their batches.
async fn batches_of_two_slices<F>(next: impl Fn(Client, usize) -> F) -> u64
where
    F: Future<Output = ()> + Send + 'static,
{
    let server = Server::start();
    let client = client(server.url(), patient);
    query::<i64>(&client, "INCR opens-the-ledger").await.unwrap();
    let batches = || server.calls("eval") + server.calls("evalsha");
    let before = batches();
    let start = |task| {
        let (client, next) = (client.clone(), next(client.clone(), task));
        tokio::spawn(async move {
            query::<Value>(&client, "GET first").await.unwrap();
            next.await
        })
    };
    try_join_all((0..32).map(start)).await.unwrap();
    batches() - before
}

#[tokio::test]
async fn a_few_writes_among_reads_share_the_next_slices_batch() {
    let batches = batches_of_two_slices(|client, task| async move {
        match task % 8 {
            0 => assert_eq!(query::<i64>(&client, &format!("INCR {task}")).await.unwrap(), 1),
            _ => assert_eq!(query::<Value>(&client, "GET other").await.unwrap(), Value::Nil),
        }
    });
    assert_eq!(batches.await, 1);
}

#[tokio::test]
async fn a_read_does_not_pass_its_own_tasks_write() {
    let batches = batches_of_two_slices(|client, task| async move {
        let (write, read) = (format!("INCR {task}"), format!("GET {task}"));
        if task % 8 == 0 {
            let (wrote, read) =
                join(query::<i64>(&client, &write), query::<Option<i64>>(&client, &read)).await;
            assert_eq!((wrote.unwrap(), read.unwrap()), (1, Some(1)));
        } else {
            query::<Value>(&client, &read).await.unwrap();
        }
    });
    assert_eq!(batches.await, 2);
}

/// Each key's value and its TTL in whole minutes.
fn contents(server: &Server) -> Vec<(String, Option<String>, i64)> {
    let mut keys: Vec<String> = server.query("KEYS k*");
    keys.sort();
    let entry = |key: String| {
        let (value, ttl) = (
            server.try_query(&format!("GET {key}")).ok(),
            server.query::<i64>(&format!("TTL {key}")),
        );
        (key, value, (ttl + 30).div_euclid(60))
    };
    keys.into_iter().map(entry).collect()
}

#[tokio::test]
async fn sets_that_are_merged_do_what_each_does_on_a_direct_connection() {
    let forms = "SET K V; set K V; SET K V EX 600; SET K V px 600000; SETEX K 600 V; PSETEX K 600000 V; \
        SET K V EX T; SET K V EX 0; SET K V NX GET; SET K V KEEPTTL; SETNX K V; SETRANGE K 1 V";
    let rules =
        ["~* +@all", "~* +@all -mset", "~* +@all -set -setex -psetex", "~redonce:* ~k[0-8] +@all"];
    for rule in rules {
        let servers =
            [(); 2].map(|()| Server::builder().config(format!("user app on >pw {rule}")).start());
        let [merging, direct] =
            servers.each_ref().map(|it| format!("redis://app:pw@{}", it.addr()));
        let ours = client(merging, patient);
        let direct =
            redis::Client::open(direct).unwrap().get_multiplexed_async_connection().await.unwrap();
        for form in forms.split("; ") {
            for server in &servers {
                server.run("DEL k1 k2 k3");
                server.run("RPUSH k1 item");
                server.run("SET k2 old EX 6000");
            }
            // Some keys come twice, and the TTL changes halfway.
            let commands = (0..40).map(|n| {
                let word = |word| match word {
                    "K" => format!("k{}", n % 30),
                    "V" => format!("v{n}"),
                    "T" => (600 + n / 20 * 600).to_string(),
                    word => String::from(word),
                };
                Cmd::new().arg(form.split(' ').map(word).collect::<Vec<_>>()).take()
            });
            let commands: Vec<_> = commands.collect();
            let protected =
                commands.iter().map(async |it| ours.clone().req_packed_command(it).await);
            let bare = commands.iter().map(async |it| direct.clone().req_packed_command(it).await);

            assert_eq!(join_all(protected).await, join_all(bare).await, "{rule}: {form}");
            assert_eq!(contents(&servers[0]), contents(&servers[1]), "{rule}: {form}");
        }
        let (server, may_merge) = (&servers[0], rule == rules[0] && servers[0].version() >= (7, 0));
        assert!(!may_merge || server.calls("mset") >= 2);
        assert_eq!(server.calls("msetex"), 0, "an older replica would skip it");
    }
}

#[tokio::test]
async fn merged_sets_keep_their_place_and_are_recovered_after_a_lost_reply() {
    let (server, relay, client) = setup(patient).await;
    relay.inject(Fault::CutReply, "count");

    let sets = join_all(
        (1..=12)
            .map(|n| format!("SET count {n}"))
            .map(async |set| query::<Value>(&client, &set).await),
    );
    let (sets, count) = join(sets, query::<i64>(&client, "INCR count")).await;

    assert_eq!((sets, count), (vec![Ok(Value::Okay); 12], Ok(13)));
    assert_eq!((server.get("count"), relay.faults()), (13, 1));
}

#[tokio::test]
async fn a_number_that_lua_would_round_is_an_error_unless_it_is_a_time() {
    let (server, _relay, mut client) = setup(patient).await;
    let odd = (1_i64 << 53) + 1;

    let mut pipe = redis::pipe();
    pipe.set("k", 1).pexpire("k", 2 * odd).pttl("k").del("k");
    let ((), (), left, ()): ((), (), i64, ()) = pipe.query_async(&mut client).await.unwrap();
    assert!(left > odd);

    // Only Redis 8.8 and later have arrays.
    if server.try_query::<()>("ARSET array 0 first").is_ok() {
        server.run(&format!("ARSEEK array {odd}"));
        let error = failure(&client, "ARINSERT array second").await;

        assert_ended(&error, Outcome::Unknown, Cause::ReceiptLost);
        assert_eq!(server.query::<String>(&format!("ARGET array {odd}")), "second");
    }
}
