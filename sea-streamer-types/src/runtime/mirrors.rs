//! When one member may take another's position for proof that its work is done.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::{
    ShardId,
    backend::{Cursor, Subscription},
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
    pub fn is_believed(&self, shard: &ShardId, position: Cursor) -> bool {
        position.is_mirror
            && (self.at_start.get(shard) != Some(&Some(position)) || Instant::now() >= self.settled)
    }
}
