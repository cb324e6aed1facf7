use std::{
    cell::Cell,
    fmt,
    ops::{Add, Sub},
    str::FromStr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::{Error, ErrorKind};

thread_local! {
    /// The time of a simulation that runs on this thread.
    pub(crate) static SIMULATED: Cell<Option<Timestamp>> = const { Cell::new(None) };
}

/// A moment in UTC, to the millisecond, which is what every backend can store.
///
/// It prints as RFC 3339. It parses from RFC 3339, from the same without an offset (UTC), and from
/// a date alone. Outside the years 0 to 9999 its text form is a count, such as `253402300800000ms`.
///
/// With serde it is that text in formats such as JSON, where milliseconds since the Unix epoch are read
/// too. In binary formats it is the milliseconds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(i64);

impl Timestamp {
    /// The time on this machine's clock.
    pub fn now() -> Self {
        SIMULATED.get().unwrap_or_else(|| SystemTime::now().into())
    }

    /// From milliseconds since the Unix epoch.
    pub const fn from_millis(millis: i64) -> Self {
        Self(millis)
    }

    /// Milliseconds since the Unix epoch.
    pub const fn as_millis(self) -> i64 {
        self.0
    }

    /// The moment `duration` before now.
    pub fn ago(duration: Duration) -> Self {
        Self::now() - duration
    }

    /// How long until this moment; zero once it has come.
    #[doc(hidden)]
    pub fn remaining(self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(Self::now().0).try_into().unwrap_or(0))
    }
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

/// It saturates.
impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(millis(duration)))
    }
}

/// It saturates.
impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(millis(duration)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(match time.duration_since(UNIX_EPOCH) {
            Ok(after) => millis(after),
            Err(before) => -millis(before.duration()),
        })
    }
}

/// What is less than a millisecond is dropped.
impl From<OffsetDateTime> for Timestamp {
    fn from(time: OffsetDateTime) -> Self {
        Self(time.unix_timestamp() * 1000 + i64::from(time.millisecond()))
    }
}

fn out_of_range(time: Timestamp, of: &str) -> Error {
    Error::new(ErrorKind::InvalidData, format!("{time} is outside the range of {of}"))
}

/// In UTC. It fails outside the years that the `time` crate has.
impl TryFrom<Timestamp> for OffsetDateTime {
    type Error = Error;

    fn try_from(time: Timestamp) -> Result<Self, Error> {
        Self::from_unix_timestamp_nanos(i128::from(time.0) * 1_000_000)
            .map_err(|_| out_of_range(time, "OffsetDateTime"))
    }
}

/// It fails outside the years that the operating system has.
impl TryFrom<Timestamp> for SystemTime {
    type Error = Error;

    fn try_from(time: Timestamp) -> Result<Self, Error> {
        let distance = Duration::from_millis(time.0.unsigned_abs());
        let moved = if time.0 < 0 { Self::checked_sub } else { Self::checked_add };
        moved(&UNIX_EPOCH, distance).ok_or_else(|| out_of_range(time, "SystemTime"))
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.collect_str(self),
            false => serializer.serialize_i64(self.0),
        }
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match deserializer.is_human_readable() {
            true => deserializer.deserialize_any(TextOrMillis),
            false => deserializer.deserialize_i64(TextOrMillis),
        }
    }
}

struct TextOrMillis;

impl de::Visitor<'_> for TextOrMillis {
    type Value = Timestamp;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a time such as 2026-01-31T09:30:00Z, or milliseconds since the Unix epoch")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Timestamp, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, millis: i64) -> Result<Timestamp, E> {
        Ok(Timestamp(millis))
    }

    fn visit_u64<E: de::Error>(self, millis: u64) -> Result<Timestamp, E> {
        let too_large = |_| E::invalid_value(de::Unexpected::Unsigned(millis), &self);
        millis.try_into().map(Timestamp).map_err(too_large)
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match OffsetDateTime::from_unix_timestamp(self.0.div_euclid(1000)) {
            Ok(time) if (0..=9999).contains(&time.year()) => {
                let (year, month, day) = time.to_calendar_date();
                let (hour, minute, second) = time.to_hms();
                write!(
                    f,
                    "{year:04}-{:02}-{day:02}T{hour:02}:{minute:02}:{second:02}.{:03}Z",
                    u8::from(month),
                    self.0.rem_euclid(1000),
                )
            }
            _ => write!(f, "{}ms", self.0),
        }
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Timestamp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if let Some(Ok(count)) = text.strip_suffix("ms").map(str::parse::<i64>) {
            // Within the calendar, `15ms` is far more likely a duration typed in the wrong place.
            if Self(count).to_string() == text {
                return Ok(Self(count));
            }
        }
        // `date +%z` leaves the colon out of an offset.
        let spelt = match text.as_bytes() {
            [_, .., b'+' | b'-', _, _, a, b]
                if text.contains(':') && a.is_ascii_digit() && b.is_ascii_digit() =>
            {
                [&text[..text.len() - 2], ":", &text[text.len() - 2..]].concat()
            }
            _ => text.to_owned(),
        };
        ["", "Z", ":00Z", "T00:00:00Z"]
            .iter()
            .find_map(|omitted| OffsetDateTime::parse(&[&spelt, *omitted].concat(), &Rfc3339).ok())
            .map(Self::from)
            .ok_or_else(|| {
                Error::config(format!("{text:?} is not a time, such as 2026-01-31T09:30:00Z"))
            })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_survives_every_conversion(millis in prop_oneof![any::<i64>(), -(1_i64 << 46)..1 << 46]) {
            let time = Timestamp(millis);
            let json = serde_json::to_string(&time).unwrap();
            prop_assert_eq!(&json, &format!("\"{time}\""));
            for json in [json, millis.to_string()] {
                prop_assert_eq!(serde_json::from_str::<Timestamp>(&json).unwrap(), time);
            }
            if millis.unsigned_abs() <= 1 << 46 {
                prop_assert_eq!(Timestamp::from(OffsetDateTime::try_from(time).unwrap()), time);
                prop_assert_eq!(Timestamp::from(SystemTime::try_from(time).unwrap()), time);
            }
        }
    }

    #[test]
    fn a_time_beyond_the_calendar_is_an_error() {
        let error = OffsetDateTime::try_from(Timestamp(i64::MAX)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert!(serde_json::from_str::<Timestamp>(&u64::MAX.to_string()).is_err());
    }

    #[test]
    fn moves_by_a_duration_as_far_as_it_can() {
        let (time, second) = (Timestamp::from_millis(-500), Duration::from_secs(1));
        assert_eq!([time + second, time - second], [Timestamp(500), Timestamp(-1500)]);
        assert_eq!(time - Duration::MAX, Timestamp(i64::MIN));
    }

    #[test]
    fn reads_the_forms_that_people_type() {
        for text in [
            "2022-01-01T00:00:00Z",
            "2022-01-01T00:00:00",
            "2022-01-01T00:00",
            "2022-01-01 00:00:00",
            "2022-01-01T01:00:00.000400+01:00",
            "2021-12-31T19:00:00-0500",
            "2022-01-01",
        ] {
            let parsed: Timestamp = text.parse().unwrap();
            assert_eq!(parsed.as_millis(), 1_640_995_200_000, "{text}");
        }
        for text in ["2022-13-01", "15ms", "yesterday", ""] {
            assert!(text.parse::<Timestamp>().is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn survives_printing(millis in prop_oneof![any::<i64>(), -1i64 << 48..1 << 48]) {
            let time = Timestamp::from_millis(millis);
            prop_assert_eq!(time.to_string().parse::<Timestamp>().unwrap(), time);
        }
    }
}
