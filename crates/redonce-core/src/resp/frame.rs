//! Looks into frames that the scanner has found whole. Other input gives `None`, never a panic.

use bytes::Bytes;

const NIL: &[u8] = b"$-1\r\n";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    Line,
    Blob,
    List,
    Map,
    /// A map, followed by the value that it describes.
    Attribute,
}

#[inline]
pub(super) fn shape(kind: u8) -> Option<Shape> {
    Some(match kind {
        b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(' => Shape::Line,
        b'$' | b'!' | b'=' => Shape::Blob,
        b'*' | b'~' | b'>' => Shape::List,
        b'%' => Shape::Map,
        b'|' => Shape::Attribute,
        _ => return None,
    })
}

impl Shape {
    #[inline]
    pub(super) fn children(self, length: usize) -> usize {
        match self {
            Self::Line | Self::Blob => 0,
            Self::List => length,
            Self::Map => length.saturating_mul(2),
            Self::Attribute => length.saturating_mul(2).saturating_add(1),
        }
    }
}

/// Most lines are a few bytes long, too short for a vector search to pay.
#[inline]
pub(super) fn line_feed(bytes: &[u8]) -> Option<usize> {
    let (near, far) = bytes.split_at(bytes.len().min(12));
    near.iter()
        .position(|&byte| byte == b'\n')
        .or_else(|| Some(near.len() + memchr::memchr(b'\n', far)?))
}

/// Reads the usual first line, a type byte and up to nine digits, in one pass: its number, and
/// its length with the CRLF.
#[inline(always)]
pub fn short_line(input: &[u8]) -> Option<(u32, usize)> {
    let mut number = u32::from(input.get(1)?.checked_sub(b'0').filter(|&digit| digit < 10)?);
    let mut at = 2;
    loop {
        match *input.get(at)? {
            b'\r' => return (*input.get(at + 1)? == b'\n').then_some((number, at + 2)),
            digit @ b'0'..=b'9' if at < 10 => number = number * 10 + u32::from(digit - b'0'),
            _ => return None,
        }
        at += 1;
    }
}

/// The length of the usual reply, a string, a nil, a count or `OK`, if all of it is there.
#[inline(always)]
pub(super) fn short_frame(input: &[u8]) -> Option<usize> {
    match input.first()? {
        b'$' => {
            let Some((length, line)) = short_line(input) else {
                return input.starts_with(NIL).then_some(NIL.len());
            };
            let end = line + length as usize;
            (input.get(end..end + 2)? == b"\r\n").then_some(end + 2)
        }
        b':' => short_line(input).map(|(_, line)| line),
        _ => input.starts_with(b"+OK\r\n").then_some(5),
    }
}

pub(super) fn parse_integer(text: &[u8]) -> Option<i64> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// A frame's first line.
#[derive(Clone, Copy, Debug)]
pub struct Header<'a> {
    /// The type byte.
    pub kind: u8,
    /// What stands between the type byte and the CRLF.
    pub text: &'a [u8],
    /// Everything after the CRLF.
    pub rest: &'a [u8],
    /// The text's number, where it was read along with the line.
    short: Option<i64>,
}

impl Header<'_> {
    /// The text as a number.
    #[inline]
    pub fn number(&self) -> Option<i64> {
        self.short.or_else(|| parse_integer(self.text))
    }

    /// The text as a length. A nil has none.
    #[inline]
    pub fn length(&self) -> Option<usize> {
        self.number()?.try_into().ok()
    }

    /// How many bytes of string follow the line, their CRLF included, and how many elements.
    #[inline]
    pub fn extent(&self) -> Option<(usize, usize)> {
        Some(match shape(self.kind)? {
            Shape::Line => (0, 0),
            Shape::Blob => (self.length().map_or(0, |length| length.saturating_add(2)), 0),
            shape => (0, self.length().map_or(0, |length| shape.children(length))),
        })
    }
}

/// Reads the first line of `input`.
#[inline]
pub fn header(input: &[u8]) -> Option<Header<'_>> {
    let (number, length) = match short_line(input) {
        Some((number, length)) => (number.into(), length),
        None if input.starts_with(NIL) => (-1, NIL.len()),
        None => return other_header(input),
    };
    let (line, rest) = input.split_at(length);
    Some(Header { kind: line[0], text: &line[1..length - 2], rest, short: Some(number) })
}

fn other_header(input: &[u8]) -> Option<Header<'_>> {
    let (&kind, input) = input.split_first()?;
    let (line, rest) = input.split_at(line_feed(input)? + 1);
    Some(Header { kind, text: line.strip_suffix(b"\r\n")?, rest, short: None })
}

/// The value of an integer frame.
pub fn integer(frame: &[u8]) -> Option<i64> {
    header(frame).filter(|header| header.kind == b':')?.number()
}

/// The bytes of a bulk or simple string.
pub fn blob(frame: &[u8]) -> Option<&[u8]> {
    let header = header(frame)?;
    match header.kind {
        b'$' => header.rest.get(..header.length()?),
        b'+' => Some(header.text),
        _ => None,
    }
}

/// The text of an error frame, with its code.
pub fn error_text(frame: &[u8]) -> Option<&[u8]> {
    match frame.first()? {
        b'-' => Some(header(frame)?.text),
        b'!' => header(frame).and_then(|header| header.rest.get(..header.length()?)),
        _ => None,
    }
}

/// The elements of an array, set or push; of a map, its keys and values in turn.
pub fn elements(frame: &Bytes) -> Option<Frames> {
    let header = header(frame).filter(|header| b"*~>%".contains(&header.kind))?;
    header.length()?;
    Some(Frames(frame.slice(frame.len() - header.rest.len()..)))
}

/// The value of `name` in a map, or in a list of names and values.
pub fn field(fields: &Bytes, name: &str) -> Option<Bytes> {
    let mut fields = elements(fields)?;
    loop {
        let (key, value) = (fields.next()?, fields.next()?);
        if blob(&key) == Some(name.as_bytes()) {
            return Some(value);
        }
    }
}

/// The words of a request: an array of bulk strings.
pub fn words(request: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = header(request).map_or(&[][..], |header| header.rest);
    std::iter::from_fn(move || {
        let header = header(rest).filter(|header| header.kind == b'$')?;
        let (word, after) = header.rest.split_at_checked(header.length()?)?;
        rest = after.get(2..)?;
        Some(word)
    })
}

/// Whole frames that stand back to back.
#[derive(Clone, Debug)]
pub struct Frames(pub Bytes);

impl Iterator for Frames {
    type Item = Bytes;

    #[inline]
    fn next(&mut self) -> Option<Bytes> {
        if let Some(length) = short_frame(&self.0) {
            return Some(self.0.split_to(length));
        }
        let mut rest = &self.0[..];
        let mut wanted = 1usize;
        while wanted > 0 {
            let header = header(rest)?;
            let (bytes, children) = header.extent()?;
            rest = header.rest.get(bytes..)?;
            wanted = (wanted - 1).saturating_add(children);
        }
        let length = self.0.len() - rest.len();
        Some(self.0.split_to(length))
    }
}
