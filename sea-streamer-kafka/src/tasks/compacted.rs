//! An application's two compacted topics, and whether each is still the one that a task has read.
//!
//! All of a connection's tasks share these, so the checks cost no more for many tasks than for one.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sea_streamer_types::{Position, Result, ShardId, StreamName, backend::Cursor, shard_for_key};

use crate::{
    offsets::NEWS_SPREADS_IN,
    topics::{ON_OPENING, Role, Topics},
};

const PREFIX: &str = "__sea-streamer.";
/// Fixed, so that a task finds its rows even if somebody adds partitions.
const PARTITIONS: u32 = 8;
/// How long the topic's ID is trusted. In that time a new topic gives itself away by its low offsets.
pub(super) const ID_TRUSTED_FOR: Duration = Duration::from_secs(1);

/// Those that a connection has tasks in.
#[derive(Default)]
pub(crate) struct CompactedTopics(Mutex<HashMap<StreamName, Weak<CompactedTopic>>>);

impl CompactedTopics {
    /// The topic with the application's tables, and that with its claims.
    pub(super) fn of(&self, application: &str, topics: &Arc<Topics>) -> [Arc<CompactedTopic>; 2] {
        let legal = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
        let readable: String = application.chars().map(legal).take(100).collect();
        let hash = shard_for_key(application.as_bytes(), u32::MAX);

        let mut open = self.0.lock();
        open.retain(|_, topic| topic.strong_count() > 0);
        [(Role::Table, "", PARTITIONS), (Role::Claims, ".claims", 1)].map(
            |(role, suffix, partitions)| {
                let name = StreamName::from(format!("{PREFIX}{readable}.{hash:08x}{suffix}"));
                open.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| {
                    let topic = Arc::new(CompactedTopic {
                        topics: topics.clone(),
                        name: name.clone(),
                        role,
                        partitions,
                        creating: Default::default(),
                        identity: Default::default(),
                        logs: Mutex::default(),
                    });
                    open.insert(name, Arc::downgrade(&topic));
                    topic
                })
            },
        )
    }
}

pub(super) struct CompactedTopic {
    topics: Arc<Topics>,
    name: StreamName,
    role: Role,
    partitions: u32,
    creating: tokio::sync::Mutex<()>,
    identity: tokio::sync::Mutex<Option<Identity>>,
    logs: Mutex<[Log; PARTITIONS as usize]>,
}

struct Identity {
    /// Offset 0, tied to the topic's ID. `None` if there was no such topic.
    id: Option<Cursor>,
    asked: Instant,
}

/// What has been seen of one partition.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Log {
    /// Rises whenever rows that were seen turn out to be gone.
    pub(super) generation: u64,
    end: u64,
}

impl Log {
    /// A request that was made when the log was `before` found its end at `found`, and left it at
    /// `left`. Returns the generation that the answer belongs to.
    fn observe(&mut self, before: Self, found: u64, left: u64) -> u64 {
        if self.generation != before.generation {
            return before.generation;
        }
        if found < before.end {
            self.start_anew();
        }
        self.end = self.end.max(left);
        self.generation
    }

    fn start_anew(&mut self) {
        *self = Self { generation: self.generation + 1, end: 0 };
    }
}

impl CompactedTopic {
    pub(super) fn name(&self) -> &StreamName {
        &self.name
    }

    pub(super) fn partition_of(&self, task: &str) -> ShardId {
        ShardId::new(&self.name, shard_for_key(task.as_bytes(), self.partitions))
    }

    pub(super) fn partitions(&self) -> impl Iterator<Item = ShardId> {
        ShardId::all(&self.name, self.partitions)
    }

    pub(super) async fn exists(&self) -> Result<bool> {
        self.topics.exists(&self.name).await
    }

    /// Creates the topic if it is missing, and checks its settings. Returns whether this call made it.
    pub(super) async fn prepare(&self) -> Result<bool> {
        let mut is_new = false;
        if !self.exists().await? {
            let _alone = self.creating.lock().await;
            if !self.exists().await? {
                let new = self.role.new_topic(self.partitions, self.topics.config());
                is_new = self.topics.create_missing(&self.name, new).await?;
                self.topics.await_service(&self.name).await;
            }
            self.identify(Duration::ZERO).await?;
        }
        self.identify(ID_TRUSTED_FOR).await?;
        self.topics.check(&self.name, self.role, ON_OPENING).await?;
        if self.role == Role::Table && self.topics.memory(&self.name).is_first("beginning") {
            self.warn_if_trimmed().await;
        }
        Ok(is_new)
    }

    /// Compaction leaves a partition's first offset at 0, and only deletion moves it. Whether the rows
    /// that went had been overwritten cannot be told, so this is no reason to refuse.
    async fn warn_if_trimmed(&self) {
        let control = self.topics.control.clone();
        let shards: Vec<_> = self.partitions().collect();
        let firsts = self
            .topics
            .config()
            .blocking(move || control.locate(&shards, Position::Earliest))
            .await;
        if firsts.is_ok_and(|firsts| firsts.iter().any(|first| first.next.parts().0 > 0)) {
            tracing::warn!(
                "topic {:?} has lost its oldest rows, to retention or trimming, so state that has not \
                 been written since is missing. To start afresh, reset the application and then \
                 delete this topic",
                self.name
            );
        }
    }

    /// The topic's ID, if it exists. It is asked for, unless that was done less than `max_age` ago. If it has changed,
    /// every partition begins a new generation.
    pub(super) async fn identify(&self, max_age: Duration) -> Result<Option<Cursor>> {
        let called = Instant::now();
        let mut known = self.identity.lock().await;
        // Counting from the call lets those who waited for the lock share a slow answer.
        if let Some(known) = known.as_ref().filter(|known| known.asked + max_age > called) {
            return Ok(known.id);
        }
        let (control, name, asked) =
            (self.topics.control.clone(), self.name.clone(), Instant::now());
        let id = self.topics.config().blocking(move || {
            let shard = ShardId::new(&name, 0);
            control
                .settled_topics([&shard].into_iter(), NEWS_SPREADS_IN, |found| found.has(&shard))
                .map(|found| found.origin(&shard))
        });
        let id = id.await?;
        // A topic that is missing has no rows for any task to go on from.
        let is_same = |(old, new): (Cursor, Cursor)| old.check(new, None).is_none();
        if id.is_none()
            || known.as_ref().is_some_and(|known| !known.id.zip(id).is_some_and(is_same))
        {
            self.logs.lock().iter_mut().for_each(Log::start_anew);
            self.topics.forget(&self.name);
        }
        *known = Some(Identity { id, asked });
        Ok(id)
    }

    pub(super) fn log(&self, partition: &ShardId) -> Log {
        self.logs.lock()[partition.index() as usize]
    }

    pub(super) fn logs(&self) -> [Log; PARTITIONS as usize] {
        *self.logs.lock()
    }

    /// Rises with that of any partition.
    pub(super) fn generations(&self) -> u64 {
        self.logs().iter().map(|log| log.generation).sum()
    }

    /// See [`Log::observe`].
    pub(super) fn observe(&self, partition: &ShardId, before: Log, found: u64, left: u64) -> u64 {
        self.logs.lock()[partition.index() as usize].observe(before, found, left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_that_overtake_each_other_are_no_loss() {
        let (mut log, before) = (Log::default(), Log::default());
        assert_eq!([log.observe(before, 5, 9), log.observe(before, 0, 5)], [0, 0]);
        assert_eq!(log, Log { generation: 0, end: 9 });
    }

    #[test]
    fn a_log_that_has_shrunk_begins_one_generation_however_many_notice() {
        let before = Log { generation: 0, end: 9 };
        let mut log = before;
        assert_eq!([log.observe(before, 2, 3), log.observe(before, 3, 20)], [1, 0]);
        assert_eq!(log, Log { generation: 1, end: 3 });
    }
}
