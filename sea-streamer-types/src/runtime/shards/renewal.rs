//! Keeps positions from expiring. A server may forget those of a group that has no members, unless
//! they are stored again.

use std::time::Duration;

use crate::{
    ErrorKind, Result, ShardId,
    backend::{Backend, Cursor},
};

/// A third of the shortest retention that Kafka can be given.
pub const RENEW_POSITIONS_EVERY: Duration = Duration::from_secs(20);

/// Stores each position again, unless somebody else has moved it.
///
/// # Errors
/// The server's.
pub async fn renew_positions(
    backend: &dyn Backend,
    group: &str,
    mut positions: Vec<(ShardId, Cursor)>,
) -> Result<()> {
    if positions.is_empty() {
        return Ok(());
    }
    let shards: Vec<_> = positions.iter().map(|(shard, _)| shard.clone()).collect();
    let mut found = backend.positions(group, &shards).await?.into_iter();
    positions.retain(|(_, ours)| found.next().flatten().is_none_or(|at| at.next == ours.next));
    if positions.is_empty() {
        return Ok(());
    }
    match backend.store_positions(group, &positions).await {
        // Members keep their own group's positions, and a deleted stream is the reader's to report.
        Err(error) if matches!(error.kind(), ErrorKind::GroupInUse | ErrorKind::NotFound) => Ok(()),
        stored => stored,
    }
}
