//! A record whose value has not been encoded.

use sea_streamer_types::{Bytes, Header, IntoBytes, IntoKey, Result, Timestamp};

use super::event::{Event, Meta, bounded};

/// A value or a tombstone, for a [step](super::Keyed::send) to emit or a [test](super::TestDriver::send_typed)
/// to put in. What is not set here is taken from the call that sends it.
#[derive(Clone, Debug)]
#[must_use]
pub struct TypedRecord<V> {
    value: Option<V>,
    key: Option<Result<Bytes>>,
    time: Option<Timestamp>,
    headers: Vec<Header>,
}

impl<V> TypedRecord<V> {
    /// A record with this value.
    pub fn new(value: V) -> Self {
        Self { value: Some(value), ..Self::tombstone() }
    }

    /// A record without a value, which deletes its key from a table.
    pub fn tombstone() -> Self {
        Self { value: None, key: None, time: None, headers: Vec::new() }
    }

    /// Sets the key.
    pub fn with_key(self, key: impl IntoKey) -> Self {
        Self { key: Some(key.into_key()), ..self }
    }

    /// Sets the event time.
    pub fn with_timestamp(self, time: Timestamp) -> Self {
        Self { time: Some(time), ..self }
    }

    /// Adds a header.
    pub fn with_header(mut self, name: impl Into<String>, value: impl IntoBytes) -> Self {
        self.headers.push(Header::new(name, Some(value.into_bytes())));
        self
    }

    pub(super) fn into_event(self, mut meta: Meta) -> Result<Event<V>> {
        meta.key = self.key.transpose()?.or(meta.key);
        meta.time = self.time.map_or(meta.time, bounded);
        if !self.headers.is_empty() {
            meta.headers = Some(meta.headers().iter().cloned().chain(self.headers).collect());
        }
        Ok(Event { meta, value: self.value })
    }
}
