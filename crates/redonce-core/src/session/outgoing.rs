//! The bytes that a connection has yet to write.

use std::{collections::VecDeque, io::IoSlice};

use bytes::Bytes;

/// A buffer that one large request grew past this is let go afterwards.
const KEPT_CAPACITY: usize = 1 << 20;

/// Requests in their order. A large value is not copied in, and stays where its caller put it.
#[derive(Debug, Default)]
pub struct Outgoing {
    /// All but those values. Append to it.
    pub bytes: Vec<u8>,
    /// How much of `bytes` has been written.
    taken: usize,
    /// What is left of those values, each with the place in `bytes` that it stands before.
    large: VecDeque<(usize, Bytes)>,
}

impl Outgoing {
    /// Appends `value` without copying it.
    pub fn share(&mut self, value: Bytes) {
        self.large.push_back((self.bytes.len(), value));
    }

    /// How many bytes are left.
    pub fn len(&self) -> usize {
        self.bytes.len() - self.taken + self.large.iter().map(|(_, it)| it.len()).sum::<usize>()
    }

    /// Whether none is.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.large.is_empty()
    }

    /// What is left, if it is in one piece.
    pub fn whole(&self) -> Option<&[u8]> {
        self.large.is_empty().then(|| &self.bytes[self.taken..])
    }

    /// What is left, in pieces.
    pub fn pieces(&self) -> Vec<IoSlice<'_>> {
        let (mut pieces, mut from) = (Vec::with_capacity(2 * self.large.len() + 1), self.taken);
        for (place, value) in &self.large {
            pieces.extend([&self.bytes[from..*place], value].map(IoSlice::new));
            from = *place;
        }
        pieces.push(IoSlice::new(&self.bytes[from..]));
        pieces
    }

    /// Notes that the first `count` of those bytes were written.
    pub fn advance(&mut self, mut count: usize) {
        while let Some((place, value)) = self.large.front_mut() {
            let Some(past) = count.checked_sub(*place - self.taken) else { break };
            self.taken = *place;
            if past < value.len() {
                return drop(value.split_to(past));
            }
            count = past - value.len();
            self.large.pop_front();
        }
        self.taken += count;
        if self.taken == self.bytes.len() && self.large.is_empty() {
            self.bytes.clear();
            self.bytes.shrink_to(KEPT_CAPACITY);
            self.taken = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_come_out_in_order_however_much_each_write_takes() {
        for step in 1..12 {
            let (mut out, mut written) = (Outgoing::default(), Vec::<u8>::new());
            out.share("ab".into());
            out.bytes.extend(b"cde");
            ["fgh", "i"].into_iter().for_each(|value| out.share(value.into()));
            out.bytes.extend(b"jk");
            while !out.is_empty() {
                let rest: Vec<_> = out.pieces().iter().flat_map(|it| it.to_vec()).collect();
                assert_eq!(rest.len(), out.len());
                written.extend(rest.iter().take(step));
                out.advance(step.min(rest.len()));
            }
            assert_eq!(written, b"abcdefghijk");
        }
    }
}
