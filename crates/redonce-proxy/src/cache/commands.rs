//! The lease commands, with which a client that shares its connection uses `[[proxy.cached]]`.

use std::{sync::Arc, time::Duration};

use redonce_core::{cache::Ending, command::Command};
use redonce_engine::cache::load::Load;

use super::{
    caller::CacheCaller,
    evict, fill,
    offers::{self, Request},
};
use crate::protocol::{
    Answer, CachedReply, Denial, NoReply,
    frame::{self, rejection},
    kinds,
};

/// The longest lease that a client may ask for.
const LONGEST_LEASE: Duration = Duration::from_secs(3600);

/// A lease command whose arguments are valid.
enum LeaseCommand<'a> {
    Lookup(Request<'a>),
    /// What is to become of the load with this token.
    OnLoad(&'a [u8], LoadAction<'a>),
    /// A `SET` or a `DEL`.
    Change(Command<'a>),
    /// A pattern, and whether `KEYS` may be used for it.
    Clear(&'a [u8], bool),
}

enum LoadAction<'a> {
    Fill(&'a [u8], Option<Duration>),
    Renew(Option<Duration>),
    Release(Ending),
}

/// A time in a unit of so many milliseconds, of at `least` so many units.
fn time(word: &[u8], unit: u32, least: u64) -> Result<Duration, Denial> {
    let number = frame::number(word).and_then(|it| u64::try_from(it).ok());
    let time = number.filter(|it| (least..1 << 40).contains(it)).map(Duration::from_millis);
    time.map(|time| time * unit)
        .ok_or_else(|| rejection("ERR the time must be a whole number above zero"))
}

fn lease_time(word: &[u8]) -> Result<Duration, Denial> {
    match time(word, 1, 1)? {
        time if time > LONGEST_LEASE => {
            Err(rejection(format!("ERR a lease may last {} ms at most", LONGEST_LEASE.as_millis())))
        }
        time => Ok(time),
    }
}

/// Reads what follows the key of `REDONCE.LEASE`.
fn request<'a>(key: &'a [u8], options: &[&[u8]]) -> Result<Request<'a>, Denial> {
    let (mut request, mut words) =
        (Request { key, ..Request::default() }, options.iter().enumerate());
    while let Some((at, word)) = words.next() {
        match word {
            _ if word.eq_ignore_ascii_case(b"nowait") => request.no_wait = true,
            _ if word.eq_ignore_ascii_case(b"nested") => request.nested = true,
            _ if word.eq_ignore_ascii_case(b"waited")
                && let Some((_, ms)) = words.next() =>
            {
                request.waited = Some(time(ms, 1, 0)?)
            }
            _ if at == 0 => request.lease = Some(lease_time(word)?),
            _ => return Err(rejection("ERR syntax error")),
        }
    }
    Ok(request)
}

impl<'a> LeaseCommand<'a> {
    fn parse(cache: Option<&CacheCaller>, command: &Command<'a>) -> Result<Self, Denial> {
        use LoadAction::{Fill, Release, Renew};
        let name = kinds::own_name(command).unwrap_or_default();
        let parsed = match (name, &command.args()[1..]) {
            ("lease", [key, options @ ..]) => Self::Lookup(request(key, options)?),
            ("get", [key]) => Self::Lookup(Request { key, only_reads: true, ..Request::default() }),
            ("renew", [_, token]) => Self::OnLoad(token, Renew(None)),
            ("renew", [_, token, ms]) => Self::OnLoad(token, Renew(Some(lease_time(ms)?))),
            ("release", [_, token]) => Self::OnLoad(token, Release(Ending::Nothing)),
            ("release", [_, token, pass]) if pass.eq_ignore_ascii_case(b"pass") => {
                Self::OnLoad(token, Release(Ending::Passed))
            }
            ("fill", [_, token, value]) => Self::OnLoad(token, Fill(value, None)),
            ("fill", [_, token, value, unit, ttl]) => {
                let unit = match &unit.to_ascii_lowercase()[..] {
                    b"ex" => 1000,
                    b"px" => 1,
                    _ => return Err(rejection("ERR syntax error")),
                };
                Self::OnLoad(token, Fill(value, Some(time(ttl, unit, 1)?)))
            }
            ("put", rest @ ([_, _] | [_, _, _, _])) => Self::change(b"SET", rest),
            ("evict", key @ [_]) => Self::change(b"DEL", key),
            ("clear", [pattern]) => Self::Clear(pattern, false),
            ("clear", [pattern, keys]) if keys.eq_ignore_ascii_case(b"keys") => {
                Self::Clear(pattern, true)
            }
            ("release", [_, _, _]) | ("clear", [_, _]) => {
                return Err(rejection("ERR syntax error"));
            }
            _ => return Err(rejection(frame::wrong_arity_text(format_args!("redonce.{name}")))),
        };
        if !cache.is_some_and(|cache| cache.covers(command.args()[1])) {
            return Err(Denial::Failed(frame::refusal(
                "the key has none of the prefixes in [[proxy.cached]]",
            )));
        }
        Ok(parsed)
    }

    fn change(name: &'static [u8], arguments: &[&'a [u8]]) -> Self {
        Self::Change(Command::new([name].into_iter().chain(arguments.iter().copied())))
    }
}

/// The replies to as many of `commands`, from the first on, as near copies have. They end with the
/// one that passes `most_bytes`.
pub(crate) fn near_hits(
    cache: &CacheCaller,
    commands: &[Command<'_>],
    most_bytes: usize,
) -> Vec<Answer> {
    let (near, mut hits, mut bytes) = (cache.near(), Vec::new(), 0);
    for command in commands.iter().take_while(|command| kinds::is_about_leases(command)) {
        let Ok(LeaseCommand::Lookup(request)) = LeaseCommand::parse(Some(cache), command) else {
            break;
        };
        let Some(value) = near(request.key).filter(|value| value.len() <= most_bytes) else {
            break;
        };
        bytes += value.len();
        hits.push(Ok(if request.only_reads {
            value
        } else {
            [b"*2\r\n$5\r\nvalue\r\n", &*value].concat().into()
        }));
        if bytes > most_bytes {
            break;
        }
    }
    hits
}

/// Answers the lease command that `commands` start with, and any that can go with it.
pub(crate) async fn answer(
    cache: Option<&Arc<CacheCaller>>,
    commands: &[Command<'_>],
    resp3: bool,
) -> Vec<CachedReply> {
    let parse = |command| LeaseCommand::parse(cache.map(|it| &**it), command);
    let answer = match (parse(&commands[0]), cache) {
        (Err(denial), _) => frame::denial(denial),
        (Ok(_), None) => return Vec::new(),
        (Ok(LeaseCommand::OnLoad(token, action)), Some(cache)) => {
            act_on_load(cache, (commands[0].args()[1], token), action).await
        }
        (Ok(LeaseCommand::Change(write)), Some(cache)) => evict::change(cache, &write).await,
        (Ok(LeaseCommand::Clear(pattern, may_block)), Some(cache)) => {
            evict::clear(cache, pattern, may_block).await
        }
        (Ok(LeaseCommand::Lookup(_)), Some(cache)) => {
            let lookup = |command| match kinds::is_about_leases(command).then(|| parse(command)) {
                Some(Ok(LeaseCommand::Lookup(request))) => Some(request),
                _ => None,
            };
            let requests: Vec<_> = commands.iter().map_while(lookup).collect();
            return offers::answer(cache, &requests, resp3).await;
        }
    };
    vec![CachedReply::Whole(answer)]
}

async fn act_on_load(
    caller: &CacheCaller,
    (key, token): (&[u8], &[u8]),
    action: LoadAction<'_>,
) -> Answer {
    let Some(prefix) = caller.prefix(key) else { return Ok(frame::integer(0)) };
    let load = Load::named(caller.access(), &prefix.cache, key, token);
    let done = match action {
        LoadAction::Fill(value, ttl) => fill::fill(caller, (prefix, load), value, ttl).await,
        LoadAction::Renew(time) => {
            fill::renew(caller, load, time.unwrap_or(prefix.settings.lease)).await
        }
        LoadAction::Release(ending) => fill::release(caller, load, ending).await,
    };
    match done {
        Ok(done) => Ok(frame::integer(u8::from(done))),
        Err(answer) => answer.map_err(NoReply::from),
    }
}
