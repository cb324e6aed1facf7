//! What the fuzzer feeds. It panics on a finding.

use crate::{Position, Sequence, StreamUrl, Timestamp, Until, backend::Address};

/// A URL, or the value of an option.
pub fn url(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    _ = (text.parse::<Position>(), text.parse::<Until>());
    if let Ok(time) = text.parse::<Timestamp>() {
        assert_eq!(time.to_string().parse().ok(), Some(time));
    }
    if let Ok(sequence) = text.parse::<Sequence>() {
        assert_eq!(sequence.to_string().parse().ok(), Some(sequence));
    }
    let Ok(url) = text.parse::<StreamUrl>() else { return };
    let shown = url.to_string();
    assert!(!shown.contains(|c: char| c.is_control()), "{shown:?}");
    if let Some(password) = url.password() {
        // Whatever shows must not depend on the password.
        let other = text
            .replacen(&format!(":{password}@"), &format!(":{password}x@"), 1)
            .parse::<StreamUrl>();
        let other = other.ok().filter(|other| other.password() != Some(password));
        assert!(other.is_none_or(|other| other.to_string() == shown));
    }
    _ = url.secret("password");
    for server_segments in 0..3 {
        _ = Address::new(url.clone(), server_segments, &["file"], |name| name.contains('.'));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_seeds_and_earlier_findings_pass() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../fuzz/seeds/url");
        for seed in std::fs::read_dir(folder).unwrap() {
            super::url(&std::fs::read(seed.unwrap().path()).unwrap());
        }
    }
}
