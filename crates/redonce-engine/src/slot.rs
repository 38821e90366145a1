//! Hash slots.

use std::sync::LazyLock;

pub(crate) const SLOTS: usize = 16_384;
/// Each slot has a number up to this one that hashes to it.
const LARGEST_TAG: u32 = 109_757;

/// The slot of `key`: that of its hash tag, if it has one that is not empty.
pub fn slot(key: &[u8]) -> u16 {
    let tag = key.iter().position(|&byte| byte == b'{').and_then(|open| {
        let inside = &key[open + 1..];
        inside
            .iter()
            .position(|&byte| byte == b'}')
            .filter(|&length| length > 0)
            .map(|length| &inside[..length])
    });
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key)) % SLOTS as u16
}

/// A hash tag, braces included, that puts a key in `slot`: the least number that hashes to it.
/// It is part of stored keys, so it can't change.
pub fn tag(slot: u16) -> String {
    static LEAST: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let mut least = vec![0; SLOTS];
        for number in (0..=LARGEST_TAG).rev() {
            least[usize::from(self::slot(number.to_string().as_bytes()))] = number;
        }
        least
    });
    format!("{{{}}}", LEAST[usize::from(slot)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_slot_has_a_tag_that_leads_to_it() {
        assert!(
            (0..SLOTS as u16)
                .all(|wanted| slot(format!("a:{}:{{b}}", tag(wanted)).as_bytes()) == wanted)
        );
        assert_eq!((tag(0), tag(16_383)), ("{3560}".into(), "{39296}".into()));
    }
}
