use std::sync::Arc;

use bytes::Bytes;

use crate::{StreamName, Timestamp};

/// What a message in a buffer costs beyond its bytes, so that tiny messages are bounded too.
const OVERHEAD_BYTES: usize = 256;

/// Text or bytes that can be a payload, key or header value. Owned values are not copied.
#[diagnostic::on_unimplemented(
    note = "give text or bytes, as with `to_string()`, or use a codec from `sea_streamer::codec`"
)]
pub trait IntoBytes {
    /// The bytes.
    fn into_bytes(self) -> Bytes;
}

impl IntoBytes for Bytes {
    #[inline]
    fn into_bytes(self) -> Bytes {
        self
    }
}

impl IntoBytes for String {
    #[inline]
    fn into_bytes(self) -> Bytes {
        self.into()
    }
}

impl IntoBytes for Vec<u8> {
    #[inline]
    fn into_bytes(self) -> Bytes {
        self.into()
    }
}

macro_rules! copied_into_bytes {
    ($($borrowed:ty),*) => {$(
        impl IntoBytes for $borrowed {
            #[inline]
            fn into_bytes(self) -> Bytes {
                Bytes::copy_from_slice(self.as_ref())
            }
        }
    )*};
}

copied_into_bytes!(&str, &String, &[u8], &Vec<u8>);

impl<const N: usize> IntoBytes for &[u8; N] {
    #[inline]
    fn into_bytes(self) -> Bytes {
        Bytes::copy_from_slice(self)
    }
}

/// A named value beside a message. Names may repeat, and order is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    name: String,
    value: Option<Bytes>,
}

impl Header {
    /// A header. `None` is a null value, which differs from an empty one.
    #[inline]
    pub fn new(name: impl Into<String>, value: Option<Bytes>) -> Self {
        let name = name.into();
        Self { name, value }
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The value, unless it is null.
    pub fn value(&self) -> Option<&[u8]> {
        self.value.as_deref()
    }
}

/// The parts that pass unchanged from a [`Record`] to a [`Message`](crate::Message).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Content {
    pub(crate) key: Option<Bytes>,
    pub(crate) payload: Option<Bytes>,
    pub(crate) headers: Option<Arc<Vec<Header>>>,
}

impl Content {
    #[inline]
    pub(crate) fn headers(&self) -> &[Header] {
        self.headers.as_deref().map_or(&[], Vec::as_slice)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        let len = |bytes: &Option<Bytes>| bytes.as_ref().map_or(0, Bytes::len);
        let headers = self.headers().iter();
        len(&self.key)
            + len(&self.payload)
            + headers.map(|h| h.name.len() + len(&h.value)).sum::<usize>()
    }

    /// An estimate of the memory that holding this takes.
    #[inline]
    pub(crate) fn footprint(&self) -> usize {
        self.len() + OVERHEAD_BYTES + size_of_val(self.headers())
    }
}

/// A message to send.
///
/// Text and bytes convert into one. So does a received [`Message`](crate::Message), which keeps its key, headers,
/// timestamp and payload.
///
/// ```
/// # use sea_streamer_types::Record;
/// let record = Record::new("2 espressos").with_key("table-7").with_header("waiter", "3");
/// assert_eq!(record.key(), Some(&b"table-7"[..]));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub(crate) content: Content,
    pub(crate) stream: Option<StreamName>,
    pub(crate) shard: Option<u32>,
    pub(super) timestamp: Option<Timestamp>,
    pub(super) original: Option<Arc<Bytes>>,
}

impl Record {
    /// A record with this payload.
    #[inline]
    pub fn new(payload: impl IntoBytes) -> Self {
        Self::tombstone().with_payload(payload)
    }

    /// A record whose payload is null, which differs from an empty one.
    #[inline]
    pub fn tombstone() -> Self {
        Self {
            content: Content::default(),
            stream: None,
            shard: None,
            timestamp: None,
            original: None,
        }
    }

    /// Replaces the payload.
    #[must_use]
    #[inline]
    pub fn with_payload(mut self, payload: impl IntoBytes) -> Self {
        self.content.payload = Some(payload.into_bytes());
        self
    }

    /// Sets the key, which picks the shard. Records with equal keys stay in order.
    #[must_use]
    #[inline]
    pub fn with_key(mut self, key: impl IntoBytes) -> Self {
        self.content.key = Some(key.into_bytes());
        self
    }

    /// Appends a header.
    #[must_use]
    pub fn with_header(self, name: impl Into<String>, value: impl IntoBytes) -> Self {
        self.with_headers([Header::new(name, Some(value.into_bytes()))])
    }

    /// Appends headers.
    #[must_use]
    #[inline]
    pub fn with_headers(mut self, headers: impl IntoIterator<Item = Header>) -> Self {
        for header in headers {
            Arc::make_mut(self.content.headers.get_or_insert_default()).push(header);
        }
        self
    }

    /// Sets the timestamp, which otherwise is the time of writing.
    #[must_use]
    #[inline]
    pub fn with_timestamp(mut self, timestamp: Timestamp) -> Self {
        self.timestamp = Some(timestamp);
        self
    }

    /// Sends the record to this stream, whatever stream the producer is anchored to.
    #[must_use]
    #[inline]
    pub fn with_stream(mut self, stream: impl Into<StreamName>) -> Self {
        self.stream = Some(stream.into());
        self
    }

    /// Sends the record to this shard, whatever its key.
    #[must_use]
    #[inline]
    pub fn with_shard(mut self, shard: u32) -> Self {
        self.shard = Some(shard);
        self
    }

    /// For a mirror: the message as its server has it, which a server of that kind writes in place of the rest.
    #[doc(hidden)]
    #[must_use]
    pub fn with_original(self, original: Bytes) -> Self {
        Self { original: Some(Arc::new(original)), ..self }
    }

    #[doc(hidden)]
    #[inline]
    pub fn original(&self) -> Option<&Bytes> {
        self.original.as_deref()
    }

    /// The payload, unless it is null.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        self.content.payload.as_deref()
    }

    /// The key, if there is one.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        self.content.key.as_deref()
    }

    /// The headers, in order.
    #[inline]
    pub fn headers(&self) -> &[Header] {
        self.content.headers()
    }

    /// The timestamp, if the sender set one.
    pub fn timestamp(&self) -> Option<Timestamp> {
        self.timestamp
    }

    /// The stream, if the record names one.
    pub fn stream(&self) -> Option<&StreamName> {
        self.stream.as_ref()
    }

    /// The shard, if the record names one.
    pub fn shard(&self) -> Option<u32> {
        self.shard
    }

    /// The bytes in the key, headers and payload together.
    #[inline]
    pub fn size(&self) -> usize {
        self.content.len()
    }
}

impl<T: IntoBytes> From<T> for Record {
    #[inline]
    fn from(payload: T) -> Self {
        Self::new(payload)
    }
}
