//! Tells from where two fetched records lie that the first has no headers.
//!
//! Asking librdkafka makes and frees a parser for each message, even to find none, and that nearly doubles the
//! CPU of reading. Its keys and payloads point into the bytes that the broker sent, which are laid out as
//!
//! ```text
//! length, attributes, timestamp delta, offset delta, key length, key, payload length, payload, header count, headers
//! ```
//!
//! Only addresses are compared. Where they prove nothing, librdkafka is asked after all.

/// A key and a payload.
pub(crate) type Parts<'a> = [Option<&'a [u8]>; 2];

/// The count, an empty name's length, and a null value's.
const SMALLEST_HEADERS: usize = 3;

/// The bytes of a length, which is a zigzag varint.
fn width(length: usize) -> usize {
    (2 * length + 1).ilog2() as usize / 7 + 1
}

/// Whether `next` begins so soon after `this` that no header fits between them.
#[inline]
pub(crate) fn leaves_no_room_for_headers([_, this]: Parts<'_>, [key, payload]: Parts<'_>) -> bool {
    // librdkafka gives an empty part an address outside the record.
    let is_placed = |part: &&[u8]| !part.is_empty();
    let (Some(this), Some(next)) = (this.filter(is_placed), key.or(payload).filter(is_placed))
    else {
        return false;
    };
    let contents = [key, payload].iter().flatten().map(|part| part.len()).sum();
    // The attributes and both deltas take a byte or more, as does a null key's length.
    let least_before_next = width(contents) + 3 + usize::from(key.is_none()) + width(next.len());
    let gap = next.as_ptr().addr().wrapping_sub(this.as_ptr_range().end.addr());
    (1..SMALLEST_HEADERS).contains(&gap.wrapping_sub(least_before_next))
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    fn put_number(bytes: &mut Vec<u8>, number: i64) {
        let mut zigzag = ((number << 1) ^ (number >> 63)) as u64;
        while zigzag >= 0x80 {
            bytes.push(zigzag as u8 | 0x80);
            zigzag >>= 7;
        }
        bytes.push(zigzag as u8);
    }

    fn put_part(bytes: &mut Vec<u8>, length: Option<usize>) -> Option<Range<usize>> {
        put_number(bytes, length.map_or(-1, |length| length as i64));
        let start = bytes.len();
        bytes.resize(start + length?, 0);
        Some(start..bytes.len())
    }

    type Shape = ([i64; 2], [Option<usize>; 2], Vec<(usize, Option<usize>)>);

    /// What is concluded of the first of two records, given their deltas and the lengths of their parts.
    fn verdict(records: [&Shape; 2]) -> bool {
        let mut bytes = Vec::new();
        let places = records.map(|(deltas, parts, headers)| {
            let mut body = vec![0];
            deltas.iter().for_each(|&delta| put_number(&mut body, delta));
            let places = parts.map(|length| put_part(&mut body, length));
            put_number(&mut body, headers.len() as i64);
            for &(name, value) in headers {
                _ = (put_part(&mut body, Some(name)), put_part(&mut body, value));
            }
            put_number(&mut bytes, body.len() as i64);
            let start = bytes.len();
            bytes.extend(body);
            places.map(|place| place.map(|place| start + place.start..start + place.end))
        });
        let [this, next] = places.map(|parts| parts.map(|place| Some(&bytes[place?])));
        leaves_no_room_for_headers(this, next)
    }

    fn shapes() -> impl Strategy<Value = Shape> {
        let length = || option::of(prop_oneof![0..3usize, 50..70usize, 8180..8200usize]);
        let delta = || prop_oneof![-2..70i64, 8000..9000i64];
        ([delta(), delta()], [length(), length()], vec((0..2usize, option::of(0..2usize)), 0..2))
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]
        #[test]
        fn no_header_is_ever_overlooked(this in shapes(), next in shapes()) {
            prop_assert!(this.2.is_empty() || !verdict([&this, &next]));
        }
    }

    #[test]
    fn ordinary_records_are_known_to_have_none() {
        for key in [None, Some(8)] {
            for offset in [1, 4000] {
                let record = ([5, offset], [key, Some(256)], Vec::new());
                assert!(verdict([&record, &record]), "{record:?}");
            }
        }
    }
}
