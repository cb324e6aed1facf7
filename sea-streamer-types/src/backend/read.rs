use async_trait::async_trait;

use crate::{Error, Message, Result, Sequence, ShardId};

/// A place between two messages of a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cursor {
    /// Messages from this sequence on lie ahead.
    pub next: Sequence,
    /// How many messages the shard has ever held before this place. It lets a backend whose
    /// sequences do not count messages tell lag and loss; others leave it out.
    pub ordinal: Option<u64>,
    /// Marks a group's stored position that only follows a checkpoint kept elsewhere, so that
    /// resetting it would do nothing. A backend stores the mark with the position.
    pub is_mirror: bool,
}

impl Cursor {
    /// The place just before `next`.
    #[inline]
    pub fn new(next: Sequence, ordinal: Option<u64>) -> Self {
        Self { next, ordinal, is_mirror: false }
    }

    /// The place just after a message that a consumer has received.
    #[doc(hidden)]
    pub fn after(message: &Message) -> Self {
        Self::new(message.sequence(), message.ticket.ordinal).past(message.sequence())
    }

    /// Sets [`is_mirror`](Self::is_mirror).
    #[must_use]
    pub fn mirror(self, is_mirror: bool) -> Self {
        Self { is_mirror, ..self }
    }

    /// The place after the first message ahead, which has this `sequence`.
    #[must_use]
    #[inline]
    pub fn past(self, sequence: Sequence) -> Self {
        Self::new(sequence.successor(), self.ordinal.map(|n| n.saturating_add(1)))
    }

    /// The number of messages from here to `end`, where that can be told.
    pub fn distance_to(self, end: Self) -> Option<u64> {
        if self.next >= end.next {
            return Some(0);
        }
        let count = |cursor: Self| cursor.ordinal.or(cursor.next.as_u64());
        Some(count(end)?.saturating_sub(count(self)?))
    }
}

/// A shard to read, and from where.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Want {
    /// The shard.
    pub shard: ShardId,
    /// Where to go on.
    pub from: Cursor,
    /// Where the consumer finishes. Reading further is harmless, but a reader must get this far:
    /// if no message is left before it, report [`Fetched::Skipped`].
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
    /// Unread messages are gone, and reading goes on from this cursor. The error's kind is
    /// [`DataLoss`](crate::ErrorKind::DataLoss).
    Lost(usize, Cursor, Error),
}

/// Reads shards on behalf of one consumer.
#[async_trait]
pub trait Reader: Send {
    /// Waits for progress in any of `wants`, which is never empty, and returns about a mebibyte
    /// of it at most. It may return nothing.
    ///
    /// Each call states everything that is wanted, so a seek is just another cursor. The future
    /// may be dropped at any moment, and the result may be thrown away.
    ///
    /// A stream that has been deleted is no error: report [`Fetched::Lost`] once, and wait for it.
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>>;
}
