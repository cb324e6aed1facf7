use std::fmt;

/// Something that not every backend can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Capability {
    /// Keeps messages, so that consumers can start in the past and seek.
    Replay,
    /// Stores a group's positions, so that a consumer resumes after a restart.
    Positions,
    /// Divides a stream into a recorded number of shards.
    Shards,
    /// Shares single messages among a group's members: `balance=messages`.
    WorkQueue,
    /// Creates, lists, describes, trims and deletes streams and groups.
    Admin,
    /// Keeps only the last message of each key, in streams created so.
    Compaction,
    /// Keeps a chosen number of copies of a stream.
    Replication,
    /// Limits a stream by its number of messages.
    RetentionByCount,
    /// Writes to several streams and a table at once, all or nothing, with fencing.
    Transactions,
    /// Cannot replay, but is told of each message that is done with, with or without a group.
    Acknowledgements,
    /// Cannot replay, but keeps a group's messages for one resumable consumer, from the oldest
    /// unacknowledged one on. Sequences count what a consumer has received, so receipts have none.
    Sessions,
}

impl Capability {
    /// Every capability.
    pub const ALL: &[Self] = &[
        Self::Replay,
        Self::Positions,
        Self::Shards,
        Self::WorkQueue,
        Self::Admin,
        Self::Compaction,
        Self::Replication,
        Self::RetentionByCount,
        Self::Transactions,
        Self::Acknowledgements,
        Self::Sessions,
    ];
}

/// The set of things that a backend can do.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Capabilities(u64);

impl Capabilities {
    /// The set of just these.
    pub fn of(capabilities: &[Capability]) -> Self {
        Self(capabilities.iter().fold(0, |set, &c| set | 1 << c as u32))
    }

    /// Whether the set includes `capability`.
    pub fn has(self, capability: Capability) -> bool {
        self.0 & 1 << capability as u32 != 0
    }
}

impl fmt::Debug for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let present = Capability::ALL.iter().filter(|&&c| self.has(c));
        f.debug_set().entries(present).finish()
    }
}
