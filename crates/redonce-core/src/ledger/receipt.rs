//! Reads a receipt that a batch gave as its answer: one whose replies are all integers or statuses.

use rmp::{Marker, decode};

use crate::resp::{Frames, write_header};

/// What stands for the commonest status.
const OK: u8 = Marker::True.to_u8();
/// How Lua's `{ ok = text }` starts.
const STATUS: &[u8] = b"\x81\xa2ok";

/// The replies in `receipt`, as the server would have written them.
pub(super) fn replies(mut receipt: &[u8]) -> Option<Frames> {
    let input = &mut receipt;
    let _number: u64 = decode::read_int(input).ok()?;
    let count = decode::read_array_len(input).ok()?;
    let mut out = Vec::with_capacity(5 * input.len());
    for _ in 0..count {
        if let Some(rest) = input.strip_prefix(&[OK]) {
            *input = rest;
            out.extend_from_slice(b"+OK\r\n");
            continue;
        }
        if let Some(rest) = input.strip_prefix(STATUS) {
            *input = rest;
            // A line end would make the rest of the status the next caller's reply.
            let on_one_line = |&byte: &u8| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte };
            out.push(b'+');
            out.extend(string(input)?.iter().map(on_one_line));
            out.extend_from_slice(b"\r\n");
            continue;
        }
        let integer: i64 = decode::read_int(input).ok()?;
        match usize::try_from(integer) {
            Ok(count) => write_header(&mut out, b':', count),
            Err(_) => {
                for part in [":", itoa::Buffer::new().format(integer), "\r\n"] {
                    out.extend_from_slice(part.as_bytes());
                }
            }
        }
    }
    Some(Frames(out.into()))
}

fn string<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = decode::read_str_len(input).ok()?;
    input.split_off(..length as usize)
}
