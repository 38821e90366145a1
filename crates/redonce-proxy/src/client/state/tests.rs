//! Each row is a conversation: commands, and what each needed or was answered.

use redonce_core::resp;
use redonce_engine::error::Cause;

use super::*;

/// Plays the server. It accepts everything, but is away for a command that starts with `!`, and
/// says no to one that starts with `?`.
fn converse(commands: &str) -> (String, ClientState) {
    let mut state = ClientState::new(7, Login::default(), None, None);
    let (mut seen, mut watches) = (Vec::new(), false);
    for line in commands.split("; ") {
        let denial = match line.as_bytes()[0] {
            b'!' => Some(Denial::Failed(NoReply::not_executed(Cause::ConnectFailed, "away"))),
            b'?' => Some(Denial::Rejected("ERR no".into())),
            _ => None,
        };
        let command = frame::command(line.trim_start_matches(['!', '?']));
        let mut request = Vec::new();
        resp::write_command(&mut request, command.args());
        let said = play(&mut state, &command, &request.into(), denial, &mut watches);
        seen.push(if state.is_muted() { format!("({said})") } else { said });
        state.done();
    }
    (seen.join("; "), state)
}

/// `watches` is whether the server has a watch for the client.
fn play(
    state: &mut ClientState,
    command: &Command<'_>,
    request: &Bytes,
    denial: Option<Denial>,
    watches: &mut bool,
) -> String {
    let is_plain = state.plain(std::slice::from_ref(command)) == 1;
    let step = state.step(command, request);
    assert!(!is_plain || matches!(step, Step::Call), "a plain command needs only a call");
    let or_denied = |reply| denial.clone().map_or(Ok(reply), frame::denial);
    let answer = match (step, denial.clone()) {
        (Step::Admit, None) => {
            state.admitted("default", false);
            return play(state, command, request, None, watches);
        }
        (Step::Admit, Some(denial)) => state.not_admitted(command, request, denial),
        (Step::LogIn(change), None) => {
            state.admitted("default", false);
            state.logged_in(change);
            Ok(OK)
        }
        (Step::LogIn(change), Some(denial)) => state.not_logged_in(change, denial),
        (Step::Answer(answer), _) => answer,
        (Step::Unwatch(answer), _) => {
            *watches = false;
            answer
        }
        (Step::Watch, denial) => {
            *watches |= denial.is_none();
            state.watched(request, or_denied(OK))
        }
        (Step::Vet, denial) => {
            Ok(state.vetted(command, request, denial.map(frame::denial).transpose()))
        }
        (Step::Exec(transaction), _) => {
            let replies = frame::array(&vec![OK; transaction.commands().count()]);
            let guard = if std::mem::take(watches) { "watched " } else { "" };
            return format!("{guard}{}", brief(state.executed(&transaction, or_denied(replies))));
        }
        (Step::Subscribe(topics), _) => {
            return counts(topics.into_iter().map(|topic| state.subscriptions.add(topic, false)));
        }
        (Step::Unsubscribe(kind, topics), _) => {
            return counts(
                topics.iter().map(|(_, name)| state.subscriptions.remove(kind, Some(name), false)),
            );
        }
        (Step::Call, _) => return format!("call in {}", state.login().db),
        (Step::Block, _) => return "block".into(),
        (Step::Pong(_), _) => return "pong".into(),
        (Step::Reset, _) => {
            state.reset();
            *watches = false;
            return "reset".into();
        }
        _ => return "other".into(),
    };
    brief(answer)
}

/// The first word of an answer.
fn brief(answer: Answer) -> String {
    let frame = answer.unwrap_or_else(|failure| frame::failure(&failure));
    String::from_utf8_lossy(&frame).split([' ', '\r']).next().unwrap().into()
}

fn counts(confirmations: impl Iterator<Item = Bytes>) -> String {
    confirmations.map(|frame| brief(Ok(resp::elements(&frame).unwrap().last().unwrap()))).collect()
}

#[track_caller]
fn check(rows: &[(&str, &str)]) {
    for (commands, expected) in rows {
        assert_eq!(converse(commands).0, *expected, "{commands}");
    }
}

#[test]
fn no_command_runs_in_a_state_other_than_the_one_asked_for() {
    check(&[
        ("select 5; incr n", "+OK; call in 5"),
        ("?select 99; incr n", "-ERR; call in 0"),
        ("select 05; incr n", "-ERR; call in 0"),
        ("!select 5; incr n; select 0", "-NOTEXECUTED; -NOTEXECUTED; -NOTEXECUTED"),
        ("!select 5; select 5; incr n", "-NOTEXECUTED; +OK; call in 5"),
        (
            "!select 5; multi; select 5; incr n",
            "-NOTEXECUTED; -NOTEXECUTED; -NOTEXECUTED; -NOTEXECUTED",
        ),
        ("!select 0; incr n", "-NOTEXECUTED; call in 0"),
        ("!auth a b; select 1; incr n", "-NOTEXECUTED; -NOTEXECUTED; -NOTEXECUTED"),
        ("?auth a b; incr n", "-ERR; call in 0"),
        ("!hello 3; incr n", "-NOTEXECUTED; -NOTEXECUTED"),
        ("!hello 3; reset; incr n", "-NOTEXECUTED; reset; call in 0"),
        ("!client tracking on; get k", "-NOTEXECUTED; -NOTEXECUTED"),
        ("multi; select 2; exec; incr n", "+OK; +QUEUED; *1; call in 2"),
        ("multi; select 2; discard; incr n", "+OK; +QUEUED; +OK; call in 0"),
        ("multi; select 2; !exec; incr n", "+OK; +QUEUED; -NOTEXECUTED; -NOTEXECUTED"),
    ]);
}

#[test]
fn a_client_that_goes_on_astray_is_closed_and_one_that_mends_it_is_not() {
    assert!(converse("!select 5; incr n").1.is_closing());
    assert!(!converse("!select 5; select 5; incr n").1.is_closing());
}

#[test]
fn a_transaction_runs_whole_and_guarded_or_not_at_all() {
    check(&[
        ("multi; incr a; blpop q 0; exec; incr a", "+OK; +QUEUED; +QUEUED; *2; call in 0"),
        ("!multi; incr a; exec; incr a", "+OK; +QUEUED; -NOTEXECUTED; call in 0"),
        ("multi; ?nosuch; incr a; exec", "+OK; -ERR; +QUEUED; -EXECABORT"),
        ("multi; !json.get k; exec", "+OK; +QUEUED; -NOTEXECUTED"),
        ("multi; json.get k; exec", "+OK; +QUEUED; *1"),
        ("multi; subscribe a; exec", "+OK; -NOTEXECUTED; -EXECABORT"),
        ("multi; multi; watch k; exec", "+OK; -ERR; -ERR; *0"),
        ("multi; exec now; exec", "+OK; -EXECABORT; -ERR"),
        ("watch k; select 1; multi; exec; multi; exec", "+OK; +OK; +OK; watched *0; +OK; *0"),
        (
            "!watch k; multi; incr k; exec; multi; exec",
            "-NOTEXECUTED; +OK; +QUEUED; -NOTEXECUTED; +OK; *0",
        ),
        ("!watch k; watch k; multi; exec", "-NOTEXECUTED; +OK; +OK; watched *0"),
        ("!watch k; watch j; multi; exec", "-NOTEXECUTED; +OK; +OK; -NOTEXECUTED"),
        ("watch j; !watch k; multi; exec", "+OK; -NOTEXECUTED; +OK; -NOTEXECUTED"),
        ("!watch k; !unwatch; multi; exec", "-NOTEXECUTED; +OK; +OK; *0"),
    ]);
}

#[test]
fn a_subscriber_is_counted_and_confined_as_on_a_server() {
    check(&[
        ("subscribe a b a; psubscribe c; ssubscribe d", ":1:2:2; :3; :1"),
        (
            "subscribe a b; get k; select 1; ping; unsubscribe; get k",
            ":1:2; -ERR; -ERR; pong; :1:0; call in 0",
        ),
        ("hello 3; subscribe a; select 1; get k; ping", "+OK; :1; +OK; call in 1; pong"),
        ("subscribe a; reset; blpop q 0", ":1; reset; block"),
    ]);
}

#[test]
fn replies_are_left_out_as_the_client_asks() {
    check(&[
        ("client reply skip; incr n; incr n", "(+OK); (call in 0); call in 0"),
        ("client reply off; client id; client reply on; client id", "(+OK); (:7); +OK; :7"),
        ("client reply never; client id", "-ERR; :7"),
    ]);
}

#[test]
fn what_a_client_makes_it_hold_is_counted_until_it_is_let_go() {
    for (holding, letting_go) in [
        ("multi; set k v", "discard"),
        ("subscribe a", "unsubscribe"),
        ("client setname x", "reset"),
    ] {
        assert!(converse(holding).1.bytes() > 0, "{holding}");
        assert_eq!(converse(&format!("{holding}; {letting_go}")).1.bytes(), 0);
    }
}
