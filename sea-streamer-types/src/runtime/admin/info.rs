//! What administration takes and returns.

use std::time::Duration;

use crate::{Sequence, ShardId, StreamName};

/// How a stream is kept. What is not set is left to the backend.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamOptions {
    /// The number of shards.
    pub shards: Option<u32>,
    /// The number of copies of each shard.
    pub replication: Option<u32>,
    /// Messages older than this are removed.
    pub max_age: Option<Duration>,
    /// Each shard is kept to about this many bytes.
    pub max_bytes: Option<u64>,
    /// Each shard is kept to about this many messages.
    pub max_messages: Option<u64>,
    /// Whether only the last message of each key need be kept.
    pub compact: bool,
}

impl StreamOptions {
    /// The backend's defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`shards`](field@Self::shards).
    #[must_use]
    pub fn shards(mut self, shards: u32) -> Self {
        self.shards = Some(shards);
        self
    }

    /// Sets [`replication`](field@Self::replication).
    #[must_use]
    pub fn replication(mut self, copies: u32) -> Self {
        self.replication = Some(copies);
        self
    }

    /// Sets [`max_age`](field@Self::max_age).
    #[must_use]
    pub fn max_age(mut self, age: Duration) -> Self {
        self.max_age = Some(age);
        self
    }

    /// Sets [`max_bytes`](field@Self::max_bytes).
    #[must_use]
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.max_bytes = Some(bytes);
        self
    }

    /// Sets [`max_messages`](field@Self::max_messages).
    #[must_use]
    pub fn max_messages(mut self, messages: u64) -> Self {
        self.max_messages = Some(messages);
        self
    }

    /// Sets [`compact`](field@Self::compact).
    #[must_use]
    pub fn compact(mut self, compact: bool) -> Self {
        self.compact = compact;
        self
    }
}

/// A stream as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamInfo {
    /// Its name.
    pub name: StreamName,
    /// How it is kept.
    pub options: StreamOptions,
    /// Its shards, in order.
    pub shards: Vec<ShardInfo>,
}

/// One shard of a [`StreamInfo`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShardInfo {
    /// Its number.
    pub index: u32,
    /// No message that is kept has a lower sequence.
    pub first: Sequence,
    /// No message that is yet to come has a lower sequence.
    pub end: Sequence,
    /// How many messages it holds. On Kafka this counts offsets, gaps included.
    pub messages: u64,
}

/// A group as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupInfo {
    /// Its name.
    pub name: String,
    /// Its live members. A resumable consumer is not a member.
    pub members: Vec<MemberInfo>,
    /// Its stored positions, by stream and shard.
    pub positions: Vec<GroupPosition>,
}

/// One member of a [`GroupInfo`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemberInfo {
    /// Its name.
    pub name: String,
    /// The shards that it owns; none under `balance=messages`.
    pub shards: Vec<ShardId>,
}

impl MemberInfo {
    /// For backends.
    pub fn new(name: impl Into<String>, shards: Vec<ShardId>) -> Self {
        let name = name.into();
        Self { name, shards }
    }
}

/// Where a group stands in one shard.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupPosition {
    /// The shard.
    pub shard: ShardId,
    /// The group resumes at this sequence, or the first after it.
    pub next: Sequence,
    /// How many messages lie ahead, if the backend can tell.
    pub lag: Option<u64>,
    /// What the server keeps only for this position's sake: for a captured table, the WAL.
    pub held_bytes: Option<u64>,
}

/// What [`alter_stream`](crate::Streamer::alter_stream) changes. The rest stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamChanges {
    /// The new number of shards, which cannot fall.
    pub shards: Option<u32>,
    /// The new [`StreamOptions::max_age`]. `Some(None)` lifts the limit.
    pub max_age: Option<Option<Duration>>,
    /// The same for [`StreamOptions::max_bytes`].
    pub max_bytes: Option<Option<u64>>,
    /// The same for [`StreamOptions::max_messages`].
    pub max_messages: Option<Option<u64>>,
}

impl StreamChanges {
    /// No change.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`shards`](field@Self::shards).
    #[must_use]
    pub fn shards(self, shards: u32) -> Self {
        Self { shards: Some(shards), ..self }
    }

    /// Sets [`max_age`](field@Self::max_age).
    #[must_use]
    pub fn max_age(self, limit: Option<Duration>) -> Self {
        Self { max_age: Some(limit), ..self }
    }

    /// Sets [`max_bytes`](field@Self::max_bytes).
    #[must_use]
    pub fn max_bytes(self, limit: Option<u64>) -> Self {
        Self { max_bytes: Some(limit), ..self }
    }

    /// Sets [`max_messages`](field@Self::max_messages).
    #[must_use]
    pub fn max_messages(self, limit: Option<u64>) -> Self {
        Self { max_messages: Some(limit), ..self }
    }
}
