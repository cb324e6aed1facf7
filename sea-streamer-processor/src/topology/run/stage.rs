//! What a stage's tasks on this instance share.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use sea_streamer_types::{ShardId, Streamer, backend::Cursor, internal::Limits};
use tokio_util::sync::CancellationToken;

use super::{
    announcer::Announcer,
    budget::Budget,
    feed::Feed,
    layout::{Origin, StagePlan},
};
use crate::{lookups::Lookups, topology::query::Listed};

pub(super) struct Stage {
    pub(super) plan: StagePlan,
    /// One for each origin.
    pub(super) feeds: Vec<Arc<Feed>>,
    pub(super) lookups: Vec<Lookups>,
    pub(super) announcer: Announcer,
    pub(super) budget: Budget,
    pub(super) positions: Mutex<Positions>,
    /// The tasks that have reached their end here. They can still be queried.
    pub(super) ended: Mutex<HashMap<u32, Option<Listed>>>,
    /// All tasks have reached their end, here or elsewhere.
    pub(super) done: CancellationToken,
    /// How many tasks run here, once the group has had time to give this instance its share.
    pub(super) running: Mutex<Option<usize>>,
}

/// Where the checkpoints that this instance has committed stand.
#[derive(Default)]
pub(super) struct Positions {
    /// Not yet shown as the groups' positions.
    pub(super) committed: BTreeMap<ShardId, Cursor>,
    pub(super) published: BTreeMap<ShardId, Cursor>,
}

impl Positions {
    pub(super) fn has(&self, shard: &ShardId) -> bool {
        self.committed.contains_key(shard) || self.published.contains_key(shard)
    }
}

impl Stage {
    pub(super) fn new(plan: StagePlan) -> Self {
        let feed = |origin: &Origin| Arc::new(Feed::new(Limits::of(&origin.subscription).prefetch));
        let feeds = plan.origins.iter().map(feed).collect();
        let lookups =
            plan.origins.iter().map(|origin| Lookups::new(origin.streamer.backend())).collect();
        Self {
            plan,
            feeds,
            lookups,
            announcer: Announcer::default(),
            budget: Budget::default(),
            positions: Mutex::default(),
            ended: Mutex::default(),
            done: CancellationToken::new(),
            running: Mutex::default(),
        }
    }

    /// The effects of all that had arrived for this instance's tasks by this time are committed.
    pub(super) fn done_until(&self) -> Option<i64> {
        let (running, mut until) = ((*self.running.lock())?, i64::MAX);
        for (origin, feed) in self.plan.origins.iter().zip(&self.feeds) {
            let queues = &feed.state.lock().queues;
            // A task that is being opened reads nothing yet.
            if queues.len() < running * self.plan.shards_of(0, origin).len() {
                return None;
            }
            for queue in queues.values() {
                until = until.min(queue.progress.done_until()?);
            }
        }
        Some(until)
    }
}
