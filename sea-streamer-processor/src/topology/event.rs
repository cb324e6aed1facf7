//! What flows between operators.

use std::{borrow::Cow, sync::Arc, time::Duration};

use sea_streamer_types::{Bytes, Error, ErrorKind, FromKey, Header, Message, Result, Timestamp};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Before every record.
pub(super) const NO_TIME: i64 = i64::MIN;

/// What a stream can carry.
pub trait Value: Clone + Send + Sync + 'static {}

impl<T: Clone + Send + Sync + 'static> Value for T {}

/// What can also be stored or repartitioned, which is as MessagePack with named fields. So a field
/// that has a default can be added later.
pub trait Data: Value + Serialize + DeserializeOwned {}

impl<T: Value + Serialize + DeserializeOwned> Data for T {}

/// A stretch of event time. It includes its end if it is a sliding window or a session.
///
/// With serde it is a `start` and an `end`, each a [`Timestamp`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "Bounds", try_from = "Bounds")]
pub struct Window {
    pub(super) start: i64,
    pub(super) end: i64,
}

impl Window {
    /// Its first moment.
    pub fn start(self) -> Timestamp {
        Timestamp::from_millis(self.start)
    }

    /// Its end.
    pub fn end(self) -> Timestamp {
        Timestamp::from_millis(self.end)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename = "Window")]
struct Bounds {
    start: Timestamp,
    end: Timestamp,
}

impl From<Window> for Bounds {
    fn from(window: Window) -> Self {
        Self { start: window.start(), end: window.end() }
    }
}

impl TryFrom<Bounds> for Window {
    type Error = &'static str;

    fn try_from(Bounds { start, end }: Bounds) -> Result<Self, Self::Error> {
        let window = Self { start: start.as_millis(), end: end.as_millis() };
        (start <= end).then_some(window).ok_or("a window cannot end before its start")
    }
}

/// All of a record but its value.
#[derive(Clone, Debug)]
pub struct Meta {
    pub(super) key: Option<Bytes>,
    pub(super) time: i64,
    /// The event time of the shard that it came from, so that being late does not depend on others.
    pub(super) seen: i64,
    pub(super) window: Option<Window>,
    pub(super) headers: Option<Arc<[Header]>>,
}

impl Meta {
    pub(super) fn keyless(time: i64) -> Self {
        Self { key: None, time, seen: NO_TIME, window: None, headers: None }
    }

    /// For what a timer emits.
    pub(super) fn bare(key: &[u8], time: i64) -> Self {
        Self { key: Some(Bytes::copy_from_slice(key)), ..Self::keyless(time) }
    }

    pub(super) fn of(message: &Message) -> Self {
        Self {
            key: message.key().map(Bytes::copy_from_slice),
            time: message.timestamp().as_millis(),
            seen: NO_TIME,
            window: None,
            headers: (!message.headers().is_empty()).then(|| message.headers().into()),
        }
    }

    /// For a result that this record has caused.
    pub(super) fn result(&self, time: i64, window: Option<Window>) -> Self {
        Self { time, window, ..self.clone() }
    }

    /// The key, if there is one.
    pub fn key(&self) -> Option<&[u8]> {
        self.key.as_deref()
    }

    /// The key as text: empty if there is none, and with U+FFFD for bytes that are not UTF-8.
    pub fn key_text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.key().unwrap_or_default())
    }

    /// The key as a number, a tuple or any other [`FromKey`].
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`] if there is none, or it is of another type.
    pub fn key_as<K: FromKey>(&self) -> Result<K> {
        let keyless =
            || Error::new(ErrorKind::InvalidData, "the record has no key; give it one with key_by");
        K::from_key(self.key().ok_or_else(keyless)?)
    }

    /// Its event time.
    pub fn timestamp(&self) -> Timestamp {
        Timestamp::from_millis(self.time)
    }

    /// The window that it is the result of.
    pub fn window(&self) -> Option<Window> {
        self.window
    }

    /// The headers of the message that caused it. What a timer or a closing window emits has none.
    pub fn headers(&self) -> &[Header] {
        self.headers.as_deref().unwrap_or_default()
    }
}

#[derive(Clone)]
pub(super) struct Event<V> {
    pub(super) meta: Meta,
    /// `None` for a tombstone.
    pub(super) value: Option<V>,
}

/// Rounds up, and stays so far from the limits that a sum of many cannot overflow.
pub(super) fn millis(duration: Duration) -> i64 {
    duration.as_nanos().div_ceil(1_000_000).min(1 << 50) as i64
}

/// Keeps event times as far from the limits, some 146 million years from now.
pub(super) fn bounded(time: Timestamp) -> i64 {
    time.as_millis().clamp(-(1 << 62), 1 << 62)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_two_times_in_order() {
        let window = Window { start: -1000, end: 60_000 };
        let json = r#"{"start":"1969-12-31T23:59:59.000Z","end":"1970-01-01T00:01:00.000Z"}"#;
        assert_eq!(serde_json::to_string(&window).unwrap(), json);
        assert_eq!(serde_json::from_str::<Window>(json).unwrap(), window);
        assert!(serde_json::from_str::<Window>(r#"{"start":2,"end":1}"#).is_err());

        let stored = rmp_serde::to_vec_named(&window).unwrap();
        assert_eq!(rmp_serde::from_slice::<Window>(&stored).unwrap(), window);
    }
}
