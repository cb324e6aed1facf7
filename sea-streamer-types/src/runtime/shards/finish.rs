//! A member finishes only when its group has. Otherwise a restart would report success while a dead
//! member's shards were still unread.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::{
    Result, ShardId,
    backend::{Backend, Cursor, Subscription},
};

/// After a dead member's lease has ended, the group needs about this long to hand its shards on.
const TAKEOVER: Duration = Duration::from_secs(3);

/// A group's positions that follow checkpoints, as they were when this member started.
///
/// Such a position may have lost its checkpoint, which only a live owner of the shard finds out. So it
/// is believed once it has moved, or once a dead owner would have been replaced.
#[derive(Debug)]
pub struct Mirrors {
    at_start: HashMap<ShardId, Option<Cursor>>,
    settled: Instant,
}

impl Mirrors {
    /// Takes the positions that were stored before this member joined.
    pub fn new(
        stored: impl IntoIterator<Item = (ShardId, Option<Cursor>)>,
        subscription: &Subscription,
    ) -> Self {
        let settled = Instant::now() + subscription.lease_or_default() + TAKEOVER;
        Self { at_start: stored.into_iter().collect(), settled }
    }

    /// Whether a checkpoint is at `position`. One that another program stored says nothing about that.
    fn is_believed(&self, shard: &ShardId, position: Cursor) -> bool {
        position.is_mirror
            && (self.at_start.get(shard) != Some(&Some(position)) || Instant::now() >= self.settled)
    }
}

/// Whether the group has reached the `ends` of the shards that other members have. `sought` gives a place
/// that this member will move a shard to, and `mirrors` are for a group that keeps checkpoints.
///
/// # Errors
/// The server's.
pub async fn has_group_finished(
    backend: &dyn Backend,
    group: &str,
    ends: Vec<(ShardId, Cursor)>,
    mirrors: Option<&Mirrors>,
    sought: impl Fn(&ShardId) -> Option<Cursor>,
) -> Result<bool> {
    let shards: Vec<_> = ends.iter().map(|(shard, _)| shard.clone()).collect();
    let (stored, mut finished) = (backend.positions(group, &shards).await?, Vec::new());
    for ((shard, end), stored) in ends.into_iter().zip(stored) {
        let is_believed = |at: &Cursor| mirrors.is_none_or(|all| all.is_believed(&shard, *at));
        match sought(&shard).or(stored).filter(|at| at.next >= end.next).filter(is_believed) {
            Some(at) => finished.push((shard, at)),
            None => return Ok(false),
        }
    }
    // A position that fails its check has yet to be reported by its shard's owner.
    Ok(backend.check_cursors(&finished).await?.iter().all(|(_, loss)| loss.is_none()))
}
