//! What a server has to keep for leases.

use std::time::Duration;

use async_trait::async_trait;

use crate::{Result, ShardId, backend::Cursor};

/// The storage for groups on a server that has no group protocol. Everything expires by the
/// store's own clock. The fair division of shards is done above it.
#[async_trait]
pub trait LeaseStore: Send + Sync + 'static {
    /// Records that a member is alive for the next `lease`, with a text to show the others.
    async fn announce(&self, group: &str, member: &str, text: &str, lease: Duration) -> Result<()>;

    /// Forgets a member.
    async fn withdraw(&self, group: &str, member: &str) -> Result<()>;

    /// The live members, each with its text.
    async fn members(&self, group: &str) -> Result<Vec<(String, String)>>;

    /// Who holds each shard.
    async fn owners(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<String>>>;

    /// Extends each lease that `member` holds and, if `acquire` is set, takes those that nobody
    /// holds. Returns whether it holds each now.
    async fn hold(
        &self,
        group: &str,
        member: &str,
        shards: &[ShardId],
        lease: Duration,
        acquire: bool,
    ) -> Result<Vec<bool>>;

    /// Ends each of these leases that `member` holds.
    async fn release(&self, group: &str, member: &str, shards: &[ShardId]) -> Result<()>;

    /// Stores each position if its shard is held by `owner`, or by nobody if that is `None`, as one
    /// atomic step for each shard. Returns whether it was.
    async fn commit(
        &self,
        group: &str,
        owner: Option<&str>,
        positions: &[(ShardId, Cursor)],
    ) -> Result<Vec<bool>>;
}
