//! The RESP scanner, against redis-rs's parser.

use bytes::{Bytes, BytesMut};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use redonce_core::resp::{Frames, Limits, ProtocolError, Scanner};

fn blob(kind: char, bytes: &[u8]) -> Vec<u8> {
    [format!("{kind}{}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

fn frame() -> impl Strategy<Value = Vec<u8>> {
    let tricky = prop_oneof![Just(b'\r'), Just(b'\n'), Just(b'$'), any::<u8>()];
    let leaf = prop_oneof![
        "[-+][ -~]{1,30}\r\n".prop_map(String::into_bytes),
        "(_|#t|#f|,1\\.5|,-inf|\\([1-9][0-9]{25}|\\$-1|\\*-1)\r\n".prop_map(String::into_bytes),
        any::<i64>().prop_map(|number| format!(":{number}\r\n").into_bytes()),
        vec(tricky, 0..40).prop_map(|bytes| blob('$', &bytes)),
        "[a-z\r\n]{0,9}".prop_map(|text| blob('=', format!("txt:{text}").as_bytes())),
        "[A-Z]{1,5} [a-z]{0,9}".prop_map(|text| blob('!', text.as_bytes())),
    ];
    leaf.prop_recursive(5, 60, 6, |inner| {
        (0..5, vec(inner, 0..7)).prop_map(|(kind, mut items)| {
            let (kind, length) = match (kind, items.len()) {
                (0, length) if length % 2 == 0 => ('%', length / 2),
                (0, length) => ('|', length / 2),
                (1, length) => ('~', length),
                (2, length) => {
                    items.insert(0, blob('$', b"message"));
                    ('>', length + 1)
                }
                (_, length) => ('*', length),
            };
            [format!("{kind}{length}\r\n").into_bytes(), items.concat()].concat()
        })
    })
}

/// The frames in `input`, fed in pieces whose sizes go round `sizes`.
fn scan(input: &[u8], sizes: &[usize], limits: Limits) -> Result<Vec<Bytes>, ProtocolError> {
    let (mut scanner, mut buffer, mut found) = (Scanner::new(limits), BytesMut::new(), Vec::new());
    let (mut rest, mut sizes) = (input, sizes.iter().cycle());
    while !rest.is_empty() {
        let piece = rest.split_off(..rest.len().min(*sizes.next().unwrap())).unwrap();
        buffer.extend_from_slice(piece);
        while let Some(frame) = scanner.take(&mut buffer)? {
            found.push(frame);
        }
    }
    Ok(found)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames_end_where_redis_rs_says_under_any_splitting(
        frames in vec(frame(), 1..5),
        sizes in vec(1..40usize, 1..8),
    ) {
        let input = frames.concat();
        let found = scan(&input, &sizes, Limits::default()).unwrap();
        prop_assert_eq!(&found, &frames);
        prop_assert_eq!(&Frames(input.clone().into()).collect::<Vec<_>>(), &frames);

        let (mut parser, mut stream) = (redis::Parser::new(), &input[..]);
        for frame in found {
            let theirs = parser.parse_value(&mut stream).unwrap();
            prop_assert_eq!(redis::parse_redis_value(&frame).unwrap(), theirs);
            prop_assert!(redis::parse_redis_value(&frame[..frame.len() - 1]).is_err());
        }
    }

    #[test]
    fn damaged_input_gets_one_verdict_however_it_is_split(
        mut input in frame(),
        damage in vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
        sizes in vec(1..9usize, 1..8),
    ) {
        for (at, byte) in damage {
            *at.get_mut(&mut input) = byte;
        }
        let whole = scan(&input, &[usize::MAX], Limits::default());
        prop_assert_eq!(scan(&input, &sizes, Limits::default()), whole);
    }
}

/// A scanner that went back over what it had passed would trip on the bytes spoiled here. That
/// shows linear time with no clock.
#[test]
fn no_byte_is_read_twice() {
    let long_line = format!("+{}\r\n", "x".repeat(5000));
    let input = format!("*3001\r\n{}{long_line}", "$3\r\nabc\r\n".repeat(3000)).into_bytes();
    let (mut scanner, mut seen) = (Scanner::default(), Vec::new());
    let line_start = input.len() - long_line.len();
    for (at, &byte) in input.iter().enumerate() {
        seen.push(byte);
        if let Some(old) = at.checked_sub(12).filter(|&old| old != line_start) {
            seen[old] = b'\n';
        }
        assert_eq!(scanner.scan(&seen), Ok((at + 1 == input.len()).then_some(input.len())));
    }
}

#[test]
fn limits_are_enforced_from_the_header_alone() {
    let limits = Limits { size: 100, depth: 3 };
    for (input, error) in [
        ("$101\r\n", ProtocolError::TooLarge(100)),
        ("*9223372036854775807\r\n", ProtocolError::TooLarge(100)),
        ("%9223372036854775807\r\n", ProtocolError::TooLarge(100)),
        (&format!("+{}", "x".repeat(100)), ProtocolError::TooLarge(100)),
        ("*1\r\n*1\r\n*1\r\n*1\r\n", ProtocolError::TooDeep(3)),
        ("$-2\r\n", ProtocolError::BadLength),
        ("$99999999999999999999\r\n", ProtocolError::BadLength),
        ("$1\r\nabc", ProtocolError::BadEnding),
        ("HTTP/1.1", ProtocolError::UnknownType(b'H')),
    ] {
        assert_eq!(scan(input.as_bytes(), &[1], limits), Err(error), "{input}");
    }
    assert_eq!(scan(b"*1\r\n*1\r\n*1\r\n:1\r\n", &[1], limits).unwrap().len(), 1);
}
