use async_trait::async_trait;

use super::Cursor;
use crate::{Error, Message, Result, ShardId};

/// A shard to read, and from where.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Want {
    /// The shard.
    pub shard: ShardId,
    /// Where to go on.
    pub from: Cursor,
    /// Where the consumer finishes. Reading further is harmless, but a reader must get this far:
    /// if no message is left before it, report [`Fetched::Skipped`]. If the shard now ends before
    /// it, report [`Loss::Truncated`](crate::Loss::Truncated).
    pub until: Option<Cursor>,
}

impl Want {
    /// For programs that drive a [`Reader`] themselves.
    #[doc(hidden)]
    pub fn new(shard: ShardId, from: Cursor, until: Option<Cursor>) -> Self {
        Self { shard, from, until }
    }
}

/// Progress in one shard. Each variant starts with the index of its [`Want`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Fetched {
    /// The next messages, in order.
    Messages(usize, Vec<Message>),
    /// There is nothing to deliver before this cursor.
    Skipped(usize, Cursor),
    /// Unread messages are gone, and reading goes on from this cursor. Make the error with
    /// [`Address::loss`](super::Address::loss).
    Lost(usize, Cursor, Error),
}

/// Reads shards on behalf of one consumer.
///
/// A message must never become visible before a sequence that has been read already, so with several
/// writers, sequences have to follow the order of their commits.
#[async_trait]
pub trait Reader: Send {
    /// Waits for progress in any of `wants`, which is never empty, and returns about a mebibyte
    /// of it at most. It may return nothing.
    ///
    /// Each call states everything that is wanted, so a seek is just another cursor. The future
    /// may be dropped at any moment, and the result may be thrown away.
    ///
    /// Return no message from a cursor that fails its [check](Cursor::check): report
    /// [`Fetched::Lost`]. A stream that has been deleted is no error either: report that once, and
    /// wait for it.
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>>;
}
