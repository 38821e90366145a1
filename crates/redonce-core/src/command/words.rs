//! A request's words, without an allocation for the usual few.

use std::ops::Deref;

/// Not a `SmallVec`, which is invariant in its lifetime: commands from different borrows could
/// not share a slice.
#[derive(Clone)]
pub(super) struct Words<'a> {
    count: usize,
    first: [&'a [u8]; 5],
    /// Empty, unless there are more words than `first` holds.
    all: Box<[&'a [u8]]>,
}

impl<'a> Words<'a> {
    /// Without a loop, so that the words stay in registers until they reach their place.
    #[inline(always)]
    pub(super) fn new(words: impl Iterator<Item = &'a [u8]>) -> Self {
        let (mut words, mut count) = (words.fuse(), 0);
        let mut next = || words.next().inspect(|_| count += 1).unwrap_or_default();
        let first = [next(), next(), next(), next(), next()];
        let all = words.next().map(|next| gather(first, next, words)).unwrap_or_default();
        Self { count: count.max(all.len()), first, all }
    }

    /// The first two words. A missing one is empty.
    #[inline(always)]
    pub(super) fn head(&self) -> (&'a [u8], &'a [u8]) {
        (self.first[0], self.first[1])
    }
}

#[inline(never)]
fn gather<T>(first: [T; 5], next: T, rest: impl Iterator<Item = T>) -> Box<[T]> {
    first.into_iter().chain([next]).chain(rest).collect()
}

impl<'a> Deref for Words<'a> {
    type Target = [&'a [u8]];

    fn deref(&self) -> &Self::Target {
        self.first.get(..self.count).unwrap_or(&self.all)
    }
}
