//! A request's words, without an allocation for the usual few.

use std::ops::Deref;

const FEW: usize = 5;

/// Not a `SmallVec`, which is invariant in its lifetime: commands from different borrows could
/// not share a slice.
#[derive(Clone)]
pub(super) enum Words<'a> {
    Few([&'a [u8]; FEW], u8),
    Many(Vec<&'a [u8]>),
}

impl<'a> Words<'a> {
    #[inline(always)]
    pub(super) fn new(mut words: impl Iterator<Item = &'a [u8]>) -> Self {
        let (mut few, mut count) = ([&[][..]; FEW], 0);
        while let Some(word) = words.next() {
            if count == FEW {
                return Self::many(few, word, words);
            }
            few[count] = word;
            count += 1;
        }
        Self::Few(few, count as u8)
    }

    #[inline(never)]
    fn many(few: [&'a [u8]; FEW], next: &'a [u8], rest: impl Iterator<Item = &'a [u8]>) -> Self {
        Self::Many(few.into_iter().chain([next]).chain(rest).collect())
    }
}

impl<'a> Deref for Words<'a> {
    type Target = [&'a [u8]];

    #[inline]
    fn deref(&self) -> &Self::Target {
        match self {
            Self::Few(words, count) => &words[..usize::from(*count)],
            Self::Many(words) => words,
        }
    }
}
