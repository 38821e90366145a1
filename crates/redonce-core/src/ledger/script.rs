//! A user's script, and whether a batch can run it as the server would.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use super::{Program, Sha, sha};
use crate::command::{Class, Command, Flags, Spec};

/// The names through which Lua reaches its globals. In a batch those hold the ledger's `KEYS`.
const WAYS_OUT: [&[u8]; 7] =
    [b"_G", b"_ENV", b"getfenv", b"setfenv", b"load", b"loadstring", b"debug"];
/// What scripts call the server. Some servers add their own name.
const SERVER_NAMES: [&[u8]; 5] = [b"redis", b"server", b"valkey", b"keydb", b"redict"];
/// Its functions that run no command.
const HARMLESS: [&[u8]; 5] =
    [b".error_reply(", b".status_reply(", b".sha1hex(", b".log(", b".LOG_"];

/// A script's source. Until it is given a program of its own, it travels *inline*: a batch carries
/// the source, and compiles it for that one run.
#[derive(Debug)]
pub struct Script {
    pub(super) source: Arc<[u8]>,
    pub(super) sha: Sha,
    fits: bool,
    is_a_long_read: bool,
    /// Those of [`Flags::POPS`] and [`Flags::PUBLISHES`] that the commands in its source have.
    effects: Flags,
    program: OnceLock<Arc<Program>>,
    inline_runs: AtomicU32,
}

impl Script {
    /// A script with no program yet.
    pub fn new(source: Arc<[u8]>) -> Self {
        let mentions = |word: &str| memchr::memmem::find(&source, word.as_bytes()).is_some();
        // Flags and these two settings hold for the whole run, the receipt included.
        let changes_the_run =
            source.starts_with(b"#!") || mentions("setresp") || mentions("set_repl");
        let fits = !changes_the_run && !names(&source).any(|(name, _)| WAYS_OUT.contains(&name));
        let loops = names(&source).any(|(name, _)| matches!(name, b"while" | b"repeat" | b"for"));
        let is_a_long_read = fits && loops && only_reads(&source);
        let effects = effects_of(source.split(|byte| !byte.is_ascii_alphabetic()));
        let (program, inline_runs) = (OnceLock::new(), 0.into());
        Self { sha: sha(&source), source, fits, is_a_long_read, effects, program, inline_runs }
    }

    /// Whether `call` of it may pop, and whether it may publish. Some scripts, as Redisson's, are
    /// passed the name of the command to use.
    pub fn effects(&self, call: &Command<'_>) -> Flags {
        let arguments = call.script_args().unwrap_or_default().1;
        self.effects.or(effects_of(arguments.iter().copied()))
    }

    /// Its source.
    pub fn source(&self) -> &Arc<[u8]> {
        &self.source
    }

    /// The name that the server knows it by.
    pub fn sha(&self) -> &Sha {
        &self.sha
    }

    /// Whether it does in a batch what it does alone.
    pub fn fits_batch(&self) -> bool {
        self.fits
    }

    /// Whether it has a loop, and plainly changes nothing. Outside a batch, `SCRIPT KILL` can stop it.
    pub fn is_a_long_read(&self) -> bool {
        self.is_a_long_read
    }

    /// The program that holds it, if it has one.
    pub fn program(&self) -> Option<&Arc<Program>> {
        self.program.get()
    }

    /// Counts an inline run, and returns how many it has had.
    pub fn count_inline_run(&self) -> u32 {
        self.inline_runs.fetch_add(1, Relaxed).saturating_add(1)
    }

    /// Gives it a program of its own, and says whether that is new.
    ///
    /// A server must have compiled the source alone first. Only then is it a whole function body,
    /// which can't close the function around it and run outside the guard.
    pub fn give_program(&self) -> bool {
        self.fits
            && self.program().is_none()
            && self.program.set(Program::around(&self.source, &self.sha)).is_ok()
    }
}

/// The effects of the commands that any of `words` name.
fn effects_of<'a>(words: impl Iterator<Item = &'a [u8]>) -> Flags {
    words.fold(Flags::default(), |all, word| all.or(Spec::of(&[word]).effects()))
}

/// Whether `source` uses the server only to run reads that it names outright.
fn only_reads(source: &[u8]) -> bool {
    let is_read = |name: &[u8]| {
        let spec = Spec::of(&[name]);
        spec.class == Class::Read && !spec.has(Flags::CONTAINER)
    };
    names(source).all(|(name, after)| {
        let uses_server = SERVER_NAMES.contains(&name)
            || after.starts_with(b".call")
            || after.starts_with(b".pcall");
        !uses_server
            || HARMLESS.iter().any(|function| after.starts_with(function))
            || called_command(after).is_some_and(is_read)
    })
}

/// The command of the `.call('NAME', …)` or `.pcall('NAME', …)` that `text` starts with.
fn called_command(text: &[u8]) -> Option<&[u8]> {
    let arguments = text.strip_prefix(b".call(").or_else(|| text.strip_prefix(b".pcall("))?;
    let [quote @ (b'"' | b'\''), rest @ ..] = arguments.trim_ascii_start() else { return None };
    let (name, rest) = rest.split_at(memchr::memchr(*quote, rest)?);
    matches!(rest[1..].trim_ascii_start(), [b',' | b')', ..]).then_some(name)
}

/// The words of Lua source that may name a variable: not fields, and nothing in comments or strings.
/// Each comes with all that follows it.
fn names(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    std::iter::from_fn(move || {
        loop {
            let word = |text: &[u8]| text.iter().take_while(|byte| is_word(byte)).count();
            let length = match rest {
                [] => return None,
                [first, ..] if is_word(first) => {
                    return Some((rest.split_off(..word(rest))?, rest));
                }
                [b'-', b'-', text @ ..] => {
                    let line = || text.iter().take_while(|byte| !b"\r\n".contains(byte)).count();
                    2 + long_bracket(text).unwrap_or_else(line)
                }
                [b'.', b'.', b'.', ..] => 3,
                [b'.', b'.', ..] => 2,
                [b'.' | b':', field @ ..] => 1 + word(field),
                [quote @ (b'"' | b'\''), ..] => {
                    let mut at = 1;
                    while let Some(&byte) = rest.get(at).filter(|&byte| byte != quote) {
                        at += if byte == b'\\' { 2 } else { 1 };
                    }
                    at + 1
                }
                _ => long_bracket(rest).unwrap_or(1),
            };
            rest = rest.get(length..).unwrap_or_default();
        }
    })
}

/// The length of the `[==[ … ]==]` that `text` starts with.
fn long_bracket(text: &[u8]) -> Option<usize> {
    let level = text.strip_prefix(b"[")?.iter().take_while(|&&byte| byte == b'=').count();
    let inside = text[1 + level..].strip_prefix(b"[")?;
    let close = [&b"]"[..], &b"=".repeat(level), b"]"].concat();
    Some(memchr::memmem::find(inside, &close).map_or(text.len(), |at| at + 2 * close.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_is_a_read_only_if_each_use_of_the_server_names_one() {
        for (body, is_read) in [
            ("", true),
            ("n = redis.call('GET', k) + server.pcall( \"llen\" , k)", true),
            ("redis.call('time') -- redis.call('del', k)", true),
            ("redis.call('get', k) redis.call('del', k)", false),
            ("redis.log(redis.LOG_DEBUG, k) return redis.error_reply('no')", true),
            ("server.call('del', k)", false),
            ("other.call('del', k)", false),
            ("redis.call('get' .. 'del', k)", false),
            ("redis.call(ARGV[1], k)", false),
            ("local call = redis.call call('get', k)", false),
            ("redis['call']('del', k)", false),
            ("_G['red' .. 'is'].call('del', k)", false),
            ("redis.call('publish', k, 1)", false),
            ("redis.call('json.set', k, 1)", false),
            ("redis.call('get", false),
        ] {
            let script = Script::new(format!("while true do {body} end").as_bytes().into());
            assert_eq!(script.is_a_long_read(), is_read, "{body}");
        }
    }

    #[test]
    fn a_script_fits_unless_its_code_can_reach_the_globals() {
        for (source, fits) in [
            ("return _G.KEYS[1]", false),
            ("return loadstring('return KEYS[1]')()", false),
            ("return 'a'..getfenv().KEYS[1]", false),
            ("local a = '--' return _G.KEYS[1]", false),
            ("local a = '\\'' return _G.KEYS[1]", false),
            ("--[[ ]] return _G.KEYS[1]", false),
            ("-- a\rreturn _G.KEYS[1]", false),
            ("local a = [==[ ]] ]==] return _G", false),
            ("local payload, MY_G = 1, 2 return payload", true),
            ("-- load the job\nreturn redis.debug('load', \"_G\")", true),
            ("--[=[ ]] load ]=] return [[ _G ]]", true),
            ("return 'never closed", true),
        ] {
            assert_eq!(Script::new(source.as_bytes().into()).fits_batch(), fits, "{source}");
        }
    }
}
