use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::Error;

/// A message's place in its shard. Sequences rise, with gaps.
///
/// It is one number on most backends (`42`) and a pair on Redis (`1700000000000-3`), and prints
/// and parses in those forms.
#[derive(Clone, Copy)]
pub struct Sequence {
    major: u64,
    minor: u64,
    paired: bool,
}

impl Sequence {
    /// A sequence that is one number, such as a Kafka offset.
    pub const fn new(number: u64) -> Self {
        Self { major: number, minor: 0, paired: false }
    }

    /// A sequence that is two numbers, such as a Redis ID.
    pub const fn pair(major: u64, minor: u64) -> Self {
        Self { major, minor, paired: true }
    }

    /// The number, unless this is a pair.
    pub const fn as_u64(self) -> Option<u64> {
        if self.paired { None } else { Some(self.major) }
    }

    /// Both numbers. The second is zero unless this is a pair.
    pub const fn parts(self) -> (u64, u64) {
        (self.major, self.minor)
    }

    /// The lowest sequence above this one.
    #[must_use]
    pub const fn successor(self) -> Self {
        match (self.paired, self.major, self.minor) {
            (false, major, _) => Self::new(major.saturating_add(1)),
            (true, u64::MAX, u64::MAX) => self,
            (true, major, u64::MAX) => Self::pair(major + 1, 0),
            (true, major, minor) => Self::pair(major, minor + 1),
        }
    }
}

impl From<u64> for Sequence {
    fn from(number: u64) -> Self {
        Self::new(number)
    }
}

impl PartialEq for Sequence {
    fn eq(&self, other: &Self) -> bool {
        self.parts() == other.parts()
    }
}

impl Eq for Sequence {}

impl PartialOrd for Sequence {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Sequence {
    fn cmp(&self, other: &Self) -> Ordering {
        self.parts().cmp(&other.parts())
    }
}

impl Hash for Sequence {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.parts().hash(state);
    }
}

impl fmt::Display for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.paired {
            true => write!(f, "{}-{}", self.major, self.minor),
            false => write!(f, "{}", self.major),
        }
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// As its text, which is the one form that suits every backend.
impl Serialize for Sequence {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Sequence {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl FromStr for Sequence {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // `u64::from_str` alone would accept a plus sign.
        let number = |digits: &str| digits.parse().ok().filter(|_| !digits.starts_with('+'));
        match text.split_once('-') {
            None => number(text).map(Self::new),
            Some((major, minor)) => {
                number(major).zip(number(minor)).map(|(major, minor)| Self::pair(major, minor))
            }
        }
        .ok_or_else(|| {
            Error::config(format!("{text:?} is not a sequence, such as 42 or 1700000000000-3"))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn is_text_in_json() {
        let json = serde_json::to_string(&[Sequence::new(42), Sequence::pair(17, 3)]).unwrap();
        assert_eq!(json, r#"["42","17-3"]"#);
        assert_eq!(serde_json::from_str::<[Sequence; 2]>(&json).unwrap()[1], Sequence::pair(17, 3));
    }

    #[test]
    fn pairs_compare_by_number_and_carry() {
        assert!(Sequence::pair(1, 9) < Sequence::pair(1, 70_000));
        assert!(Sequence::pair(1, 70_000) < Sequence::pair(2, 0));
        assert_eq!(Sequence::pair(1, u64::MAX).successor().to_string(), "2-0");
    }

    proptest! {
        #[test]
        fn prints_as_it_was_spelt(text in "(0|[1-9][0-9]{0,18})(-(0|[1-9][0-9]{0,18}))?") {
            prop_assert_eq!(text.parse::<Sequence>().unwrap().to_string(), text);
        }
    }
}
