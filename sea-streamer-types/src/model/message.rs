use std::{any::Any, fmt, panic::AssertUnwindSafe, sync::Arc};

use crate::{
    Error, ErrorKind, Header, Record, Result, Sequence, ShardId, StreamName, Timestamp,
    model::{
        annex::{Annex, Attached},
        record::Content,
        ticket::Ticket,
    },
    traits,
};

/// A received message. Cheap to clone.
///
/// Its stream, shard and sequence together identify it.
#[derive(Clone)]
pub struct Message {
    shard: ShardId,
    sequence: Sequence,
    timestamp: Timestamp,
    /// False if the timestamp is only the time of reading, and so not worth passing on.
    pub(crate) is_stamped: bool,
    deliveries: u16,
    pub(crate) content: Content,
    pub(crate) ticket: Ticket,
    pub(crate) annex: Option<Attached>,
}

impl Message {
    /// The message that `record` becomes when it is stored, for backends and tests. It keeps the
    /// record's timestamp if there is one, and otherwise takes `stored_at`.
    #[inline]
    pub fn new(shard: ShardId, sequence: Sequence, stored_at: Timestamp, record: Record) -> Self {
        Self {
            shard,
            sequence,
            timestamp: record.timestamp().unwrap_or(stored_at),
            is_stamped: true,
            deliveries: 1,
            content: record.content,
            ticket: Ticket::default(),
            annex: None,
        }
    }

    /// Like [`new`](Self::new), for a source that keeps no time. Without a timestamp in `record`, the
    /// message shows `read_at`, and a record made from it has none.
    #[inline]
    pub fn unstamped(
        shard: ShardId,
        sequence: Sequence,
        read_at: Timestamp,
        record: Record,
    ) -> Self {
        Self {
            is_stamped: record.timestamp().is_some(),
            ..Self::new(shard, sequence, read_at, record)
        }
    }

    /// The stream it came from.
    pub fn stream(&self) -> &StreamName {
        self.shard.stream()
    }

    /// The number of its shard.
    pub fn shard(&self) -> u32 {
        self.shard.index()
    }

    /// Its stream and shard together.
    pub fn shard_id(&self) -> &ShardId {
        &self.shard
    }

    /// Its place in the shard.
    pub fn sequence(&self) -> Sequence {
        self.sequence
    }

    /// The time that the sender set, or else the time it was written.
    pub fn timestamp(&self) -> Timestamp {
        self.timestamp
    }

    /// The key, if there is one.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        self.content.key.as_deref()
    }

    /// The payload; `None` for a tombstone.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        self.content.payload.as_deref()
    }

    /// The payload as text.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidData`], naming the message, if the payload is null or not UTF-8.
    pub fn text(&self) -> Result<&str> {
        text_of(self)
    }

    /// The headers, in order.
    #[inline]
    pub fn headers(&self) -> &[Header] {
        self.content.headers()
    }

    /// The value of the last header called `name`, unless there is none or it is null.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        last_header(self.headers(), name)
    }

    /// How often a work queue has given this message to a member, this time included, up to 65,535.
    /// Elsewhere it is 1.
    pub fn deliveries(&self) -> u32 {
        self.deliveries.into()
    }

    /// Sets [`deliveries`](Self::deliveries), for backends and tests.
    #[must_use]
    pub fn with_deliveries(self, count: u64) -> Self {
        Self { deliveries: count.try_into().unwrap_or(u16::MAX), ..self }
    }

    /// The bytes in the key, headers and payload together.
    #[inline]
    pub fn size(&self) -> usize {
        self.content.len()
    }

    pub(crate) fn describe(&self) -> String {
        describe(self)
    }
}

fn describe(message: &(impl traits::Message + ?Sized)) -> String {
    format!("message {} of shard {}", message.sequence(), message.shard())
}

pub(crate) fn text_of(message: &(impl traits::Message + ?Sized)) -> Result<&str> {
    let invalid = |problem| {
        let words = format!("{} {problem}", describe(message));
        Error::new(ErrorKind::InvalidData, words).with_stream(message.stream())
    };
    let payload = message.payload().ok_or_else(|| invalid("has a null payload"))?;
    str::from_utf8(payload).map_err(|cause| invalid("is not text").with_source(cause.to_string()))
}

pub(crate) fn last_header<'a>(headers: &'a [Header], name: &str) -> Option<&'a [u8]> {
    headers.iter().rfind(|header| header.name() == name)?.value()
}

impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        (&self.shard, self.sequence, self.timestamp, &self.content)
            == (&other.shard, other.sequence, other.timestamp, &other.content)
    }
}

impl Eq for Message {}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("stream", self.stream())
            .field("shard", &self.shard())
            .field("sequence", &self.sequence)
            .field("timestamp", &self.timestamp)
            .field("key", &self.content.key)
            .field("headers", &self.headers())
            .field("payload", &self.content.payload)
            .finish()
    }
}

impl Message {
    #[doc(hidden)]
    #[must_use]
    pub fn with_annex(mut self, annex: impl Annex) -> Self {
        self.annex = Some(Attached(AssertUnwindSafe(Arc::new(annex))));
        self
    }

    #[doc(hidden)]
    pub fn annex<T: Annex>(&self) -> Option<&T> {
        let annex: &dyn Any = &*self.annex.as_ref()?.0.0;
        annex.downcast_ref()
    }
}

impl From<Message> for Record {
    #[inline]
    fn from(message: Message) -> Self {
        Self {
            timestamp: message.is_stamped.then_some(message.timestamp()),
            content: message.content,
            stream: None,
            shard: None,
            original: None,
        }
    }
}

impl From<&Message> for Record {
    #[inline]
    fn from(message: &Message) -> Self {
        Self {
            timestamp: message.is_stamped.then_some(message.timestamp()),
            content: message.content.clone(),
            stream: None,
            shard: None,
            original: None,
        }
    }
}
