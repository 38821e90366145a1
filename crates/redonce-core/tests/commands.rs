//! The command table, against what the server says of itself.

use std::time::Duration;

use redis::Value;
use redonce_core::command::{Class, Command, Flags, Spec};
use redonce_testkit::Server;

fn command(line: &str) -> Command<'_> {
    Command::new(line.split(' ').map(str::as_bytes))
}

fn field<T: redis::FromRedisValue>(info: &[Value], at: usize) -> T {
    redis::from_redis_value_ref(&info[at]).unwrap()
}

#[test]
fn the_table_agrees_with_command_info() {
    let server = Server::start();
    let modern = server.version() >= (7, 0);
    let mut checked = 0;
    for spec in Spec::all().iter().filter(|spec| !spec.has(Flags::CONTAINER)) {
        let name = spec.name;
        let found: Vec<Option<Vec<Value>>> = server.query(&format!("COMMAND INFO {name}"));
        let Some(info) = &found[0] else { continue };
        let flags: Vec<String> = field(info, 2);
        let has = |flag: &str| flags.iter().any(|known| known == flag);
        checked += 1;

        match spec.class {
            Class::Read => {
                assert!(!has("write"), "{name} writes");
                assert!(!has("noscript") || spec.has(Flags::NO_LUA), "{name} can't run in Lua");
            }
            Class::Write => {
                assert!(!has("readonly") && !has("noscript"), "{name}: {flags:?}");
                assert_eq!(has("denyoom"), spec.has(Flags::GROWS), "{name} under maxmemory");
            }
            _ => assert!(!has("readonly"), "{name} is a read"),
        }
        if has("blocking") {
            assert!(command(&format!("{name} block 1 1")).blocks_for().is_some(), "{name} blocks");
        }
        if modern && matches!(spec.class, Class::Read | Class::Write) && !name.contains('|') {
            let same = field::<i32>(info, 1) == spec.arity;
            assert!(same || spec.has(Flags::ARITY_VARIES), "{name} has another arity");
        }
    }
    assert!(checked > 190, "only {checked} rows were checked");
}

#[test]
fn every_data_command_of_the_server_is_classed_safely() {
    let server = Server::start();
    for info in server.query::<Vec<Vec<Value>>>("COMMAND") {
        let (name, flags): (String, Vec<String>) = (field(&info, 0), field(&info, 2));
        if flags.iter().any(|flag| flag == "write") {
            assert_ne!(Spec::of(&[name.as_bytes()]).class, Class::Read, "{name}");
        }
    }
}

#[test]
fn keys_are_where_the_server_finds_them() {
    let server = Server::start();
    for line in [
        "get a",
        "mset a 1 b 2",
        "blpop a b 0",
        "bitop and a b c",
        "eval s 2 a b c",
        "zunionstore a 2 b c weights 1 2",
        "zdiff 2 a b withscores",
        "xreadgroup group g c count 1 streams a b > >",
        "xgroup create a g $",
        "object encoding a",
        "memory usage a",
    ] {
        let mut theirs: Vec<Vec<u8>> = server.query(&format!("COMMAND GETKEYS {line}"));
        theirs.sort();
        assert_eq!(command(line).keys().collect::<Vec<_>>(), theirs, "{line}");
    }
}

#[test]
fn a_command_that_we_do_not_know_is_never_a_read() {
    for line in ["json.get a", "getx a", "config frobnicate", "client frobnicate", ""] {
        assert_ne!(command(line).class(), Class::Read, "{line}");
    }
}

#[test]
fn arguments_refine_the_class() {
    for (line, class) in [
        ("GeT a", Class::Read),
        ("sort a", Class::Read),
        ("sort a STORE b", Class::Write),
        ("bitfield a incrby u8 0 1", Class::Write),
        ("bitfield a incrby i64 0 1", Class::Bare),
        ("xreadgroup group block c streams block >", Class::Write),
        ("xreadgroup group g c BLOCK 5 streams s >", Class::Bare),
        ("client SETNAME x", Class::State),
    ] {
        assert_eq!(command(line).class(), class, "{line}");
    }
}

#[test]
fn block_times_are_read_in_each_commands_unit() {
    for (line, time) in [
        ("blpop a 1.5", Some(Duration::from_millis(1500))),
        ("blmpop 2 1 a left", Some(Duration::from_secs(2))),
        ("xread block 0 streams a $", Some(Duration::MAX)),
        ("wait 1 250", Some(Duration::from_millis(250))),
        ("blpop a 1e300", Some(Duration::MAX)),
        ("blpop a soon", Some(Duration::ZERO)),
        ("xread streams block 0", None),
    ] {
        assert_eq!(command(line).blocks_for(), time, "{line}");
    }
}
