//! How commands are planned, and how attempts are judged, as tables.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use redonce_core::{
    backoff::Backoff,
    command::{Class, Command, Spec},
    judge::{self, Circumstances, History, Next, Ruling},
    ledger::{Refusal, Script},
    plan::{self, Allowed, KnownScripts, Way},
    resp::Frames,
    unanswered::{Fate, Price, Symptom},
};

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Commands with `;` between them.
fn commands(text: &str) -> Vec<Command<'_>> {
    text.split("; ").map(|line| Command::new(line.split(' ').map(str::as_bytes))).collect()
}

/// Knows each script whose name is its source. Those called `own…` have a program.
struct Named;

impl KnownScripts for Named {
    fn find(&self, command: &Command<'_>) -> Option<Arc<Script>> {
        let name = command.args()[1];
        let script = Script::new(name.into());
        name.starts_with(b"own").then(|| script.give_program());
        (name != b"unseen").then(|| script.into())
    }
}

const PROTECTED: Allowed<'_> = Allowed {
    lua: true,
    native: true,
    witnesses: true,
    spares_lua: true,
    slots: None,
    insists: false,
    resp3: false,
    clustered: false,
    scripts: &Named,
};
const NO_LUA: Allowed<'_> = Allowed { lua: false, witnesses: false, ..PROTECTED };
const NEITHER: Allowed<'_> = Allowed { native: false, ..NO_LUA };
/// A key's first letter is its slot.
const SLOTS: Option<fn(&[u8]) -> u16> = Some(|key| key[0].into());

/// Every step of a pipeline, as how many commands go in which way.
fn steps(text: &str, allowed: &Allowed<'_>) -> String {
    let value = |kilobytes: usize| "v".repeat(kilobytes * 1000);
    let text =
        text.replace("1KB", &value(1)).replace("8KB", &value(8)).replace("100KB", &value(100));
    let (commands, mut steps) = (commands(&text), Vec::new());
    let mut open = &commands[..];
    while !open.is_empty() {
        let (count, way) = plan::next(open, allowed);
        steps.push(match way {
            Way::Group(group) if group.inline.is_empty() => format!("{count} Group"),
            Way::Group(group) => format!("{count} Group with {} inline", group.inline.len()),
            way => format!("{count} {way:?}"),
        });
        open = &open[count..];
    }
    steps.join(", ")
}

#[test]
fn a_pipeline_goes_in_as_few_steps_as_its_kinds_allow() {
    let long = format!("SADD s{}", " m".repeat(8000));
    for (text, expected) in [
        ("GET a", "1 Read"),
        ("GET a; INFO", "2 Read"),
        ("INCR a", "1 Ungrouped"),
        ("GET a; INCR a; GET a", "3 Group"),
        ("INCR a; INFO; INCR a", "1 Ungrouped, 1 Read, 1 Ungrouped"),
        ("GET a; INFO; INCR a", "2 Read, 1 Ungrouped"),
        ("INCR a; RANDOMKEY; XINFO GROUPS x", "1 Ungrouped, 2 Read"),
        ("GET a; FCALL f 0; FLUSHALL; GET a", "1 Read, 1 Native, 1 Bare, 1 Read"),
        ("INCR a; BLPOP a 2; BLPOP b 0.5", "1 Ungrouped, 1 Wait, 1 Wait"),
        ("GET a; XREAD BLOCK 9 STREAMS s $", "1 Read, 1 Wait"),
        ("SORT a", "1 Read"),
        ("SORT a STORE b", "1 Ungrouped"),
        ("JSON.SET a $ 1", "1 Group"),
        (&long, "1 Native"),
        ("EVALSHA own1 0; INCR a; EVALSHA own1 0", "3 Group"),
        ("EVALSHA own1 0; EVALSHA own2 0", "1 Group, 1 Group"),
        ("EVALSHA new 0; EVALSHA own1 0; EVALSHA newer 0", "3 Group with 2 inline"),
        ("EVALSHA unseen 0", "1 Native"),
        ("EVAL return(_G) 0", "1 Native"),
    ] {
        assert_eq!(steps(text, &PROTECTED), expected, "{text:.60}");
    }
    assert_eq!(steps(&["INCR a"; 1500].join("; "), &PROTECTED), "1024 Group, 476 Group");
}

#[test]
fn what_a_node_allows_changes_the_plan() {
    for (allowed, text, expected) in [
        (NEITHER, "GET a; INCR a; BLPOP a 1", "2 Bare, 1 Wait"),
        (Allowed { insists: true, ..NEITHER }, "GET a; INCR a", "1 Read, 1 Bare"),
        (NO_LUA, "GET a; INCR a; INFO; FLUSHALL; INCR a", "2 Native, 1 Read, 1 Bare, 1 Native"),
        (
            Allowed { slots: SLOTS, ..NO_LUA },
            "INCR a; INCR a2; INCR b; DEL a b",
            "2 Native, 1 Native, 1 Bare",
        ),
        (Allowed { native: false, ..PROTECTED }, "SET a 100KB; FCALL f 0", "1 Ungrouped, 1 Bare"),
        (
            Allowed { spares_lua: false, ..PROTECTED },
            "SET a 100KB; FCALL f 0",
            "1 Ungrouped, 1 Native",
        ),
        (Allowed { witnesses: false, ..PROTECTED }, "RPUSH a 100KB", "1 Ungrouped"),
        (Allowed { slots: SLOTS, ..PROTECTED }, "SET a 8KB", "1 Ungrouped"),
        (Allowed { slots: SLOTS, ..PROTECTED }, "SET a 100KB; SET b 100KB", "1 Native, 1 Native"),
        (NEITHER, "GET a; BLPOP a 1", "1 Read, 1 Wait"),
        (Allowed { resp3: true, ..PROTECTED }, "ZINCRBY z 1 m", "1 Group"),
        (PROTECTED, "INCR a; DBSIZE", "2 Group"),
        (Allowed { clustered: true, ..PROTECTED }, "INCR a; DBSIZE", "1 Ungrouped, 1 Read"),
    ] {
        assert_eq!(steps(text, &allowed), expected, "{text}");
    }
}

#[test]
fn a_large_write_goes_natively_where_its_reply_is_foreseen_and_that_pays() {
    for (text, expected) in [
        ("SET a v", "1 Ungrouped"),
        ("SET a 1KB", "1 Native"),
        ("SET a 1KB EX 9; SET b v; MSET c v d v", "3 Native"),
        ("SET a 1KB NX", "1 Ungrouped"),
        ("SET a 8KB PX 9 NX", "1 Native"),
        ("HSET a f 100KB; EXPIRE a 9", "2 Native"),
        ("SET a 1KB; INCR n", "2 Group"),
        ("INCR n; SET a 1KB", "2 Group"),
        ("INCR n; SET a 100KB; GET a; INCR n", "1 Ungrouped, 1 Native, 2 Group"),
        ("GET a; RPUSH a 100KB", "1 Read, 1 Native"),
        ("SET a 100KB GET", "1 Ungrouped"),
        ("SET a 100KB EX 0", "1 Ungrouped"),
        ("SET a 100KB EX 9 PX 9", "1 Ungrouped"),
        ("MSET a 100KB b", "1 Ungrouped"),
        ("XADD a * f 100KB", "1 Ungrouped"),
    ] {
        assert_eq!(steps(text, &PROTECTED), expected, "{text}");
    }
}

#[test]
fn without_lua_a_pipeline_over_many_slots_goes_bare_unless_none_may() {
    let text = ["INCR a; INCR b"; 20].join("; ");
    let allowed = Allowed { slots: SLOTS, ..NO_LUA };
    assert_eq!(steps(&text, &allowed), "40 Bare");
    assert_eq!(steps(&text, &Allowed { insists: true, ..allowed }), ["1 Native"; 40].join(", "));
}

#[test]
fn a_transaction_is_one_group_or_names_the_command_that_rules_it_out() {
    for (text, expected) in [
        ("INCR a; RANDOMKEY", Ok(0)),
        ("EVALSHA own1 0; EVALSHA own2 0", Ok(1)),
        ("JSON.SET a $ 1", Ok(0)),
        ("INCR a; JSON.SET a $ 1", Err(1)),
        ("INCR; INCR a", Err(0)),
        ("INCR a; INCR a; BLPOP a 1", Err(2)),
        ("INCR a; EVALSHA unseen 0", Err(1)),
    ] {
        let inline = plan::atomic(&commands(text), &PROTECTED).map(|group| group.inline.len());
        assert_eq!(inline, expected, "{text}");
    }
}

#[test]
fn only_data_writes_count_as_unprotected() {
    let all = "INCR a; FCALL f 0; EVALSHA x 0; GET a; INCR; FLUSHALL; CONFIG SET a b; BLPOP a 1; BLPOP a x";
    let counted: Vec<_> = commands(all).iter().map(plan::is_meant_to_be_protected).collect();
    assert_eq!(counted, [true, true, true, false, false, false, false, true, false]);
}

#[test]
fn a_command_is_what_the_server_says_and_else_a_write_to_its_first_argument() {
    let described = |flags: &str, keys: &str| {
        let flags: Vec<_> = flags.split_whitespace().map(|flag| format!("+{flag}\r\n")).collect();
        let keys: String = keys.split(' ').map(|number| format!(":{number}\r\n")).collect();
        format!("*1\r\n*6\r\n$1\r\nx\r\n:-2\r\n*{}\r\n{}{keys}", flags.len(), flags.concat())
    };
    for (reply, class, keys) in [
        (described("readonly module", "0 0 0"), Class::Read, ""),
        (described("readonly", "2 -1 1"), Class::Read, "bc"),
        (described("write denyoom", "1 -1 2"), Class::Write, "ac"),
        (described("write noscript", "1 1 1"), Class::Bare, "a"),
        (described("write movablekeys", "0 0 0"), Class::Write, "a"),
        (described("", "0 0 0"), Class::Write, "a"),
        ("*1\r\n$-1\r\n".into(), Class::Write, "a"),
        ("-NOPERM no\r\n".into(), Class::Write, "a"),
    ] {
        let command = commands("X.Y a b c")[0].with_spec(Spec::described(&reply.clone().into()));
        let found = command.keys().collect::<Vec<_>>().concat();
        assert_eq!((command.class(), &found[..]), (class, keys.as_bytes()), "{reply}");
    }
}

const USUAL: Circumstances =
    Circumstances { max_retries: 2, time_left: ms(1000), clustered: false, redirected: false };

fn history() -> History {
    History::new(Backoff::exponential(ms(100)).jitter(redonce_core::backoff::Jitter::None))
}

#[test]
fn each_fate_has_its_next_step() {
    let (why, busy) = (Symptom::Silence, Symptom::Unavailable("BUSY".into()));
    let refused = |error| Fate::Refused(Refusal::plain(error));
    let cluster = Circumstances { clustered: true, ..USUAL };
    let not_run = |price| Fate::NotRun(Symptom::Silence, price);
    for (fate, now, expected) in [
        (Fate::Unknown(why.clone()), USUAL, Next::Unknown(why.clone())),
        (not_run(Price::Free), USUAL, Next::Retry(why.clone(), ms(0), Price::Free)),
        (not_run(Price::Backoff), USUAL, Next::Retry(why.clone(), ms(100), Price::Backoff)),
        (not_run(Price::Never), USUAL, Next::NotExecuted(why.clone(), None)),
        (
            not_run(Price::Free),
            Circumstances { max_retries: 0, ..USUAL },
            Next::NotExecuted(why.clone(), None),
        ),
        (
            not_run(Price::Budget),
            Circumstances { time_left: ms(100), ..USUAL },
            Next::NotExecuted(why.clone(), Some(Symptom::Deadline)),
        ),
        (Fate::NotRunOn(why.clone(), "b".into()), cluster, Next::Retry(why, ms(0), Price::Free)),
        (Fate::Displaced, Circumstances { max_retries: 0, ..USUAL }, Next::Detour),
        (
            Fate::Deferred("MOVED".into()),
            Circumstances { redirected: true, ..cluster },
            Next::Detour,
        ),
        (Fate::Deferred("BUSY".into()), USUAL, Next::Retry(busy.clone(), ms(100), Price::Budget)),
        (refused("BUSY"), USUAL, Next::Retry(busy, ms(100), Price::Budget)),
        (refused("NOPERM slot"), cluster, Next::FallBack(Refusal::plain("NOPERM slot"))),
        (refused("a non local key"), USUAL, Next::FallBack(Refusal::plain("a non local key"))),
        (refused("a non local key"), cluster, Next::Detour),
    ] {
        assert_eq!(history().judge(fate.clone(), now), expected, "{fate:?}");
    }
}

#[test]
fn no_fate_can_repeat_for_ever() {
    let now = Circumstances { clustered: true, redirected: true, ..USUAL };
    for (fate, attempts) in [
        (Fate::NotRun(Symptom::Silence, Price::Free), 3),
        (Fate::Displaced, 21),
        (Fate::Deferred("ASK".into()), 21),
        (Fate::Refused(Refusal::plain("a non local key")), 4),
    ] {
        let mut history = history();
        let mut goes_on =
            || matches!(history.judge(fate.clone(), now), Next::Detour | Next::Retry(..));
        assert_eq!((1..100).find(|_| !goes_on()), Some(attempts), "{fate:?}");
    }
}

/// Replies with a space between them.
fn replies(text: &str) -> Vec<Bytes> {
    text.split(' ').map(|reply| format!("{}\r\n", reply.replace('_', " ")).into()).collect()
}

fn letters(rulings: &[Ruling]) -> String {
    let letter = |ruling: &Ruling| match ruling {
        Ruling::Answered(_) => 'A',
        Ruling::Lost => 'L',
        Ruling::Open => 'O',
    };
    rulings.iter().map(letter).collect()
}

#[test]
fn a_bare_command_that_was_put_off_stays_open_unless_a_later_write_has_passed_it() {
    for (text, answers, clustered, expected) in [
        ("INCR a; INCR b", "-LOADING -LOADING", false, "OO"),
        ("INCR a; GET a", "-LOADING :0", false, "OO"),
        ("INCR a; INCR b", "-LOADING :1", false, "AA"),
        ("INCR a; INCR b", "-ERR :1", false, "AA"),
        ("GET a", "-MOVED_1_b:1", false, "A"),
        ("INCR a; INCR b; GET a; GET b", "-MOVED_1_b:1 :1 :0 :1", true, "OAOA"),
        ("INCR a; INCR a", "-TRYAGAIN :1", true, "AA"),
    ] {
        let read = |reply: Bytes| (reply.clone(), judge::passing_error(&reply, clustered));
        let read = replies(answers).into_iter().map(read).collect();
        let (rulings, error) = judge::bare(&commands(text), read, clustered);
        assert_eq!(
            (&*letters(&rulings), error.is_some()),
            (expected, expected.contains('O')),
            "{text}"
        );
    }
}

#[test]
fn a_batch_answers_up_to_the_first_refusal() {
    for (answers, expected, refusal) in [
        (":1 -ERR :2", "AAA", None),
        (":1 +\x01? :2", "ALA", None),
        ("+\x01?", "LLL", None),
        (":1 +\x01!no", "A", Some(Refusal::plain("no"))),
    ] {
        let frames = Frames(replies(answers).concat().into());
        let (rulings, refused) = judge::batch(&commands("INCR a; INCR b; INCR c"), frames, false);
        assert_eq!((&*letters(&rulings), refused), (expected, refusal), "{answers}");
    }
}

#[test]
fn an_atomic_group_that_stopped_halfway_is_unknown() {
    let judged = |answers| {
        judge::group::<Symptom>(
            &commands("INCR a; INCR b"),
            &replies(answers).concat().into(),
            false,
        )
    };
    assert_eq!(judged("*2 :1 :2"), Ok(replies(":1 :2")));
    assert_eq!(judged("*1 +\x01!no"), Err(Fate::Refused(Refusal::plain("no"))));
    assert!(matches!(judged("*2 :1 +\x01!no"), Err(Fate::Unknown(Symptom::HalfDone(_)))));
    assert_eq!(judged("+\x01?"), Err(Fate::Unknown(Symptom::ReplyNotKept)));
}

#[test]
fn a_bare_transaction_is_put_off_only_if_none_of_it_ran() {
    for (answers, expected) in [
        ("+OK -LOADING -EXECABORT", Some("LOADING")),
        ("+OK +QUEUED -EXECABORT_Transaction_discarded_because_of:_BUSY", Some("BUSY")),
        ("-BUSY -BUSY -ERR", Some("BUSY")),
        ("-BUSY :1 -ERR", None),
        ("+OK -ERR -EXECABORT", None),
        ("+OK +QUEUED *0", None),
    ] {
        assert_eq!(judge::transcript(&replies(answers), false).as_deref(), expected, "{answers}");
    }
}
