//! Which of a cluster's slots a key belongs to.

use std::sync::LazyLock;

pub(crate) type Slot = u16;

pub(crate) const SLOTS: usize = 16_384;

/// The part of a key that alone decides its slot, if it has one.
pub(crate) fn hash_tag(key: &str) -> Option<&str> {
    let (tag, _) = key.split_once('{')?.1.split_once('}')?;
    Some(tag).filter(|tag| !tag.is_empty())
}

pub(crate) fn of(key: &str) -> Slot {
    let hashed = hash_tag(key).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(hashed.as_bytes()) % SLOTS as Slot
}

/// The smallest number that, as a hash tag, leads to `slot`.
pub(crate) fn tag_for(slot: Slot) -> u32 {
    static TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let mut tags = vec![0; SLOTS];
        // Every slot is reached below this.
        for tag in (0..110_000).rev() {
            tags[usize::from(of(itoa::Buffer::new().format(tag)))] = tag;
        }
        tags
    });
    TAGS[usize::from(slot)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_are_those_of_the_cluster_specification() {
        assert_eq!((of("123456789"), of("foo")), (0x31c3, 12_182));
        assert_eq!((hash_tag("foo{}{bar}"), hash_tag("foo{{bar}}zap")), (None, Some("{bar")));
    }

    #[test]
    fn every_slot_has_a_tag() {
        assert!((0..SLOTS as Slot).all(|slot| of(&tag_for(slot).to_string()) == slot));
    }
}
