//! How a consumer relates to its group.

/// How a consumer relates to stored positions and to other consumers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Stores nothing. The default without a group.
    RealTime,
    /// One consumer reads every shard and resumes after what it acknowledged.
    Resumable,
    /// The group's members share the work. The default with a group.
    Balanced,
}
