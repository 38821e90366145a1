//! The RESP scanner finds the same frames however its input is split, and the readers of a whole
//! frame agree with it.

#![no_main]

use bytes::Bytes;
use redonce_core::resp::{self, Frames, Limits, Scanner};
use redonce_fuzz::feed;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let &[piece, size, depth, ref input @ ..] = data else { return };
    let limits = match size {
        ..128 => Limits::default(),
        _ => Limits { size: usize::from(size - 128), depth: usize::from(depth % 4) },
    };
    let scan = |piece| {
        let mut scanner = Scanner::new(limits);
        feed(input, piece, |buffer| scanner.take(buffer))
    };
    let whole = scan(usize::MAX);
    assert_eq!(whole, scan(1 + usize::from(piece % 16)));

    assert!(input.starts_with(&whole.0.concat()));
    for frame in &whole.0 {
        assert!(frame.len() <= limits.size);
        assert_eq!(Frames(frame.clone()).next().as_ref(), Some(frame));
        read(frame);
    }
    // They promise `None`, and no panic, for what the scanner has not passed.
    let raw = Bytes::copy_from_slice(input);
    let _ = (resp::blob(&raw), resp::error_text(&raw), resp::words(&raw).count());
    let _ = (resp::elements(&raw).map(Iterator::count), Frames(raw).count());
});

fn read(frame: &Bytes) {
    let header = resp::header(frame).expect("a whole frame has a first line");
    let _ = (resp::integer(frame), resp::blob(frame), resp::error_text(frame));
    if let Some(elements) = resp::elements(frame) {
        let found = elements.inspect(read).count();
        assert_eq!(header.extent(), Some((0, found)));
    }
}
