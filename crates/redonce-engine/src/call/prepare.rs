//! What a call must refuse or learn before it is planned, and what it learns from its replies.

use std::borrow::Cow;

use bytes::Bytes;
use redonce_core::{
    command::{Class, Command, Flags, Spec},
    plan::KnownScripts,
    resp,
};

use super::{Call, CommandResult, own_request, scan};
use crate::{
    config::Writes,
    error::{CallError, Reason},
    own_keys::OwnKeys,
    pool::Pool,
};

/// How often `RANDOMKEY` is asked again for a key that is not ours, before a scan finds one.
const DRAWS: usize = 8;

/// Refuses what can't run on a shared connection, or on any one node.
pub(crate) fn check(pool: &Pool, command: &Command<'_>) -> Result<(), Reason> {
    let spec = command.spec();
    if command.args().is_empty() {
        return Err(Reason::refused("the command is empty"));
    } else if spec.class != Class::State {
        return if spec.has(Flags::SPLITS) {
            Ok(())
        } else {
            pool.router.slot_of(std::slice::from_ref(command)).map(drop)
        };
    }
    let advice = match spec.name {
        "select" => "put the database in the URL",
        "auth" => "put the user and password in the URL or the configuration",
        "hello" => "add ?protocol=resp3 to the URL",
        "client|setname" => "set `client_name`",
        "multi" | "exec" | "discard" => "use `redis::pipe().atomic()`",
        "watch" => "use `Client::transaction`",
        name if name.ends_with("subscribe") => "use `Client::subscriber`",
        _ => "use `Client::dedicated`",
    };
    let name = spec.name.replace('|', " ").to_uppercase();
    Err(Reason::refused(format_args!(
        "{name} would change a connection that other calls share: {advice}"
    )))
}

/// Whether `command` has nothing to be refused for, learnt about or split for.
pub(super) fn is_ready(call: &Call<'_>, command: &Command<'_>) -> bool {
    let spec = command.spec();
    matches!(spec.class, Class::Read | Class::Write | Class::Bare)
        && !spec.has(Flags::UNLISTED.or(Flags::EVERY_NODE).or(Flags::OVERHEARD))
        && call.options.idempotency_key.is_none()
}

/// Refuses the whole call before anything runs, or learns what planning it needs.
pub(super) async fn prepare<'s, 'c>(
    call: &mut Call<'_>,
    commands: &'s [Command<'c>],
) -> Result<Cow<'s, [Command<'c>]>, Box<CallError>> {
    commands.iter().try_for_each(|it| check(call.pool, it)).map_err(|reason| call.fail(reason))?;
    if call.options.idempotency_key.as_deref() == Some("") {
        let advice = "the idempotency key is empty, so unrelated calls would share one record";
        return Err(call.fail(Reason::refused(advice)));
    }
    let mut prepared = Cow::Borrowed(commands);
    for (at, command) in commands.iter().enumerate() {
        if command.spec().has(Flags::UNLISTED) {
            prepared.to_mut()[at] = command.with_spec(describe(call, command).await?);
        } else if command.spec().class == Class::Script {
            learn_source(call, command).await?;
            // `SCRIPT KILL` can't stop a batch, which has written to its ledger.
            if commands.len() == 1 && is_a_long_read(call, command) {
                prepared.to_mut()[at] = command.with_spec(Spec::of(&[b"EVAL_RO"]));
            }
        }
    }
    Ok(prepared)
}

fn is_a_long_read(call: &Call<'_>, script: &Command<'_>) -> bool {
    call.options.idempotency_key.is_none()
        && call.pool.scripts.find(script).is_some_and(|script| script.is_a_long_read())
}

async fn describe(
    call: &mut Call<'_>,
    command: &Command<'_>,
) -> Result<&'static Spec, Box<CallError>> {
    let catalog = &call.pool.catalog;
    if let Some(spec) = catalog.find(command) {
        return Ok(spec);
    } else if !own_request::may_inquire(call).await? {
        return Ok(command.spec());
    }
    let reply = call.inquire(None, &[b"COMMAND", b"INFO", command.args()[0]]).await?;
    let spec = Spec::described(&reply);
    catalog.learn(command, spec);
    Ok(spec)
}

async fn learn_source(call: &mut Call<'_>, command: &Command<'_>) -> Result<(), Box<CallError>> {
    let (scripts, settings) = (&call.pool.scripts, &call.pool.env.settings);
    let wanted = settings.writes == Writes::ExactlyOnce || call.options.idempotency_key.is_some();
    if !wanted || scripts.find(command).is_some() {
        return Ok(());
    }
    let may_inquire = own_request::may_inquire(call).await?;
    let ("eval", Some(&source)) = (command.spec().name, command.args().get(1)) else {
        return Ok(());
    };
    // Bare, `EVAL` would leave the script in the server's cache, where others may look for it.
    let slot = call.pool.router.slot_of(std::slice::from_ref(command)).unwrap_or(None);
    if may_inquire
        && scripts.may_load()
        && call.inquire(slot, &[b"SCRIPT", b"LOAD", source]).await?.starts_with(b"$")
    {
        scripts.learn_compiled(source);
    } else {
        scripts.learn(source);
    }
    Ok(())
}

/// A `NOSCRIPT` in the server's own words, from asking it for a script that can't exist. The
/// keys stay, since some services take no script without one.
pub(super) async fn no_script(call: &mut Call<'_>, command: &Command<'_>) -> CommandResult {
    let count = command.script_args().map_or(0, |(keys, _)| keys.len());
    let words = [&[b"EVALSHA", &[b'0'; 40][..]], &command.args()[2..3 + count]].concat();
    let slot = call.pool.router.slot_of(std::slice::from_ref(command)).unwrap_or(None);
    call.inquire(slot, &words).await
}

/// Whether the sources of scripts are wanted. They are no use where writes go bare anyway.
pub(super) fn learns_scripts(call: &Call<'_>) -> bool {
    let home = call.pool.router.home();
    call.pool.env.settings.learn_scripts && call.allowed(home).lua && !home.handshake.hangs_up()
}

/// The answer to a command whose reply is [`Flags::OVERHEARD`].
pub(super) async fn overhear(
    call: &mut Call<'_>,
    command: &Command<'_>,
    mut reply: Bytes,
) -> CommandResult {
    let scans = matches!(command.spec().name, "scan" | "sscan" | "hscan" | "zscan");
    if scans && reply.starts_with(b"*") {
        reply = scan::check_page(call, command, reply).await?;
    }
    let (scripts, own) = (&call.pool.scripts, OwnKeys::of(&call.pool.env.config));
    match (command.spec().name, resp::elements(&reply)) {
        _ if resp::error_text(&reply).is_some() => {}
        ("script|load", _) => {
            for source in &command.args()[2..] {
                scripts.learn_compiled(source);
            }
        }
        // It denies the sources that we lack, so that the caller loads them.
        ("script|exists", Some(found)) => {
            let mask = |(sha, found): (&&[u8], Bytes)| {
                let unseen = learns_scripts(call) && scripts.by_sha(sha).is_none();
                if unseen { Bytes::from_static(b":0\r\n") } else { found }
            };
            reply = resp::array(&Vec::from_iter(command.args()[2..].iter().zip(found).map(mask)));
        }
        ("randomkey", _) => return draw_again(call, reply, &own).await,
        _ if call.options.shows_own_keys => {}
        _ => own.hide(command, &mut reply),
    }
    Ok(reply)
}

/// A random key that is not ours, in place of `drawn` if that is.
async fn draw_again(call: &mut Call<'_>, mut drawn: Bytes, own: &OwnKeys<'_>) -> CommandResult {
    let is_ours = |key: &Bytes| resp::blob(key).is_some_and(|key| own.contains(key));
    // In a cluster, that leads back to the node which has drawn it.
    let slot = resp::blob(&drawn).and_then(|key| call.pool.router.slot_of_key(key));
    for _ in 0..DRAWS {
        if !is_ours(&drawn) {
            return Ok(drawn);
        }
        drawn = call.inquire(slot, &[b"RANDOMKEY"]).await?;
    }
    let mut next = Some(Bytes::from_static(b"0"));
    while let Some(cursor) = next {
        let page = call.inquire(slot, &[b"SCAN", &cursor, b"COUNT", b"1000"]).await?;
        let keys = resp::elements(&page).and_then(|mut parts| resp::elements(&parts.nth(1)?));
        if let Some(key) = keys.into_iter().flatten().find(|key| !is_ours(key)) {
            return Ok(key);
        }
        next = scan::next_cursor(&page);
    }
    let nil = if call.pool.env.connector.resp3 { "_\r\n" } else { "$-1\r\n" };
    Ok(nil.into())
}
