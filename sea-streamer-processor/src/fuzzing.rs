//! What the fuzzer feeds. It panics on a finding.

use crate::checkpoint::{decode, encode};

/// A checkpoint, a row of state or a message of a repartitioning.
pub fn stored(bytes: &[u8]) {
    if let Ok((identity, cursor)) = decode(bytes) {
        assert_eq!(decode(encode(identity, cursor).as_bytes()).ok(), Some((identity, cursor)));
    }
    #[cfg(feature = "topology")]
    crate::topology::read_any_row(bytes);
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_seeds_and_earlier_findings_pass() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/seeds/stored");
        for seed in std::fs::read_dir(folder).unwrap() {
            super::stored(&std::fs::read(seed.unwrap().path()).unwrap());
        }
    }
}
