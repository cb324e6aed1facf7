use std::str::FromStr;

use crate::{Error, Sequence, Timestamp};

/// A place in a shard: where to start, seek, trim or reset a group to.
///
/// A place before the data means its beginning, and one after the data means its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Position {
    /// The oldest message that is still kept.
    Earliest,
    /// The end: only messages that arrive from now on.
    Latest,
    /// The message with this sequence, or the first after it.
    Sequence(Sequence),
    /// The first message at or after this time. Redis goes by when the server received a message,
    /// other backends by its timestamp.
    Time(Timestamp),
}

/// Reads `earliest`, `latest`, a sequence, an RFC 3339 time, or a time ago such as `-15m`.
impl FromStr for Position {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.to_ascii_lowercase().as_str() {
            "earliest" | "beginning" => Some(Self::Earliest),
            "latest" | "end" => Some(Self::Latest),
            _ => (text.parse().ok().map(Self::Sequence)).or_else(|| time(text).map(Self::Time)),
        }
        .ok_or_else(|| {
            Error::config(format!(
                "{text:?} is not a position; use earliest, latest, a sequence, \
                 a time such as 2026-01-31T09:30:00Z, or a time ago such as -15m"
            ))
        })
    }
}

/// Where a consumer finishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Until {
    /// At each shard's end as of subscribing; on stdio, at the end of input.
    End,
    /// Before each shard's first message at or after this time, by the clock of
    /// [`Position::Time`]. A time in the future is waited for.
    Time(Timestamp),
    /// Before this sequence in each shard, or at the shard's end as of subscribing if that is sooner.
    Sequence(Sequence),
}

/// Reads `end`, a sequence, an RFC 3339 time, or a time ago such as `-15m`.
impl FromStr for Until {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.eq_ignore_ascii_case("end") {
            return Ok(Self::End);
        }
        time(text).map(Self::Time).or_else(|| text.parse().ok().map(Self::Sequence)).ok_or_else(
            || {
                Error::config(format!(
                    "{text:?} is not a place to finish; use end, a sequence, \
                 a time such as 2026-01-31T09:30:00Z, or a time ago such as -15m"
                ))
            },
        )
    }
}

fn time(text: &str) -> Option<Timestamp> {
    match text.strip_prefix('-') {
        Some(ago) => humantime::parse_duration(ago).ok().map(Timestamp::ago),
        None => text.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_sequences_from_dates() {
        let parse = |text: &str| text.parse::<Position>().unwrap();
        assert_eq!(parse("2022"), Position::Sequence(Sequence::new(2022)));
        assert_eq!(parse("1-70000"), Position::Sequence(Sequence::pair(1, 70_000)));
        assert_eq!(parse("1970-01-02"), Position::Time(Timestamp::from_millis(86_400_000)));
        assert_eq!(parse("Earliest"), Position::Earliest);
    }

    #[test]
    fn a_time_ago_counts_back_from_now() {
        let before = Timestamp::now().as_millis();
        let Ok(Position::Time(time)) = "-15m".parse() else {
            panic!("not a time");
        };
        let now = time.as_millis() + 15 * 60_000;
        assert!((before..=Timestamp::now().as_millis()).contains(&now));
        assert!("15m".parse::<Position>().unwrap_err().to_string().contains("-15m"));
    }
}
