use std::any::Any;

use crate::{Header, Record, Result, Sequence, ShardId, StreamName, Timestamp, model::message};

/// Something that a [`Consumer`](super::Consumer) has received.
///
/// A source needs a type of its own only to carry more, such as a handle to acknowledge with.
/// Otherwise the struct [`Message`](crate::Message) serves.
pub trait Message: Any + Send + Sync {
    /// The stream it came from.
    fn stream(&self) -> &StreamName;

    /// Its place in the shard.
    fn sequence(&self) -> Sequence;

    /// The time that the sender set, or else the time it was written.
    fn timestamp(&self) -> Timestamp;

    /// The payload; `None` for a tombstone.
    fn payload(&self) -> Option<&[u8]>;

    /// The number of its shard.
    fn shard(&self) -> u32 {
        0
    }

    /// The key, if there is one.
    fn key(&self) -> Option<&[u8]> {
        None
    }

    /// The headers, in order.
    fn headers(&self) -> &[Header] {
        &[]
    }

    /// The value of the last header called `name`, unless there is none or it is null.
    fn header(&self, name: &str) -> Option<&[u8]> {
        message::last_header(self.headers(), name)
    }

    /// The payload as text.
    ///
    /// # Errors
    /// [`InvalidData`](crate::ErrorKind::InvalidData), naming the message, if the payload is null or not UTF-8.
    fn text(&self) -> Result<&str> {
        message::text_of(self)
    }

    /// A record with its key, headers, timestamp and payload, to send on.
    fn to_record(&self) -> Record {
        self.to_message().into()
    }

    /// The same as the struct that handlers and codecs take.
    fn to_message(&self) -> crate::Message {
        let record = self.payload().map_or_else(Record::tombstone, Record::new);
        let record = self.key().into_iter().fold(record, Record::with_key);
        let shard = ShardId::new(self.stream(), self.shard());
        let record = record.with_headers(self.headers().iter().cloned());
        crate::Message::new(shard, self.sequence(), self.timestamp(), record)
    }
}

/// Implements [`Message`] with the methods of `$target`, which the type is or dereferences to.
#[doc(hidden)]
#[macro_export]
macro_rules! message_like {
    ($message:ty, $target:ty, |$this:ident| $inner:expr, $to_message:expr) => {
        impl $crate::traits::Message for $message {
            fn stream(&$this) -> &$crate::StreamName {
                <$target>::stream($inner)
            }

            fn sequence(&$this) -> $crate::Sequence {
                <$target>::sequence($inner)
            }

            fn timestamp(&$this) -> $crate::Timestamp {
                <$target>::timestamp($inner)
            }

            fn payload(&$this) -> Option<&[u8]> {
                <$target>::payload($inner)
            }

            fn shard(&$this) -> u32 {
                <$target>::shard($inner)
            }

            fn key(&$this) -> Option<&[u8]> {
                <$target>::key($inner)
            }

            fn headers(&$this) -> &[$crate::Header] {
                <$target>::headers($inner)
            }

            fn to_message(&$this) -> $crate::Message {
                $to_message($inner)
            }
        }
    };
}

message_like!(crate::Message, crate::Message, |self| self, crate::Message::clone);
message_like!(Box<dyn Message>, dyn Message, |self| &**self, <dyn Message>::to_message);
