//! What the fuzzer feeds. It panics on a finding.

use sea_streamer_sql::headers::{decode, encode};

/// A row's headers.
pub fn stored(bytes: &[u8]) {
    if let Some(headers) = decode(bytes).filter(|headers| !headers.is_empty()) {
        assert_eq!(encode(&headers).and_then(|text| decode(text.as_bytes())), Some(headers));
    }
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
