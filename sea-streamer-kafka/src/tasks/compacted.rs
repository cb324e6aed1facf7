//! The topic with an application's tables, and whether it is still the one that a task has read.
//!
//! All of a connection's tasks share this, so the checks cost no more for many tasks than for one.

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
pub(crate) const ID_TRUSTED_FOR: Duration = Duration::from_secs(1);

/// The table topics that a connection has tasks in.
#[derive(Default)]
pub(crate) struct TableTopics(Mutex<HashMap<StreamName, Weak<TableTopic>>>);

impl TableTopics {
    pub(crate) fn of(&self, application: &str, topics: &Arc<Topics>) -> Arc<TableTopic> {
        let legal = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
        let readable: String = application.chars().map(legal).take(100).collect();
        let hash = shard_for_key(application.as_bytes(), u32::MAX);
        let name = StreamName::from(format!("{PREFIX}{readable}.{hash:08x}"));

        let mut open = self.0.lock();
        open.retain(|_, table| table.strong_count() > 0);
        open.get(&name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let table = Arc::new(TableTopic {
                topics: topics.clone(),
                name: name.clone(),
                creating: Default::default(),
                identity: Default::default(),
                logs: Mutex::default(),
            });
            open.insert(name, Arc::downgrade(&table));
            table
        })
    }
}

pub(crate) struct TableTopic {
    topics: Arc<Topics>,
    name: StreamName,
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
pub(crate) struct Log {
    /// Rises whenever rows that were seen turn out to be gone.
    pub(crate) generation: u64,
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

impl TableTopic {
    pub(crate) fn partition_of(&self, task: &str) -> ShardId {
        ShardId::new(&self.name, shard_for_key(task.as_bytes(), PARTITIONS))
    }

    /// Creates the topic if it is missing, and checks its settings.
    pub(crate) async fn prepare(&self) -> Result<()> {
        if !self.topics.exists(&self.name).await? {
            let _alone = self.creating.lock().await;
            if !self.topics.exists(&self.name).await? {
                let new = Role::Table.new_topic(PARTITIONS, self.topics.config());
                self.topics.create_missing(&self.name, new).await?;
                self.topics.await_service(&self.name).await;
            }
            self.identify(Duration::ZERO).await?;
        }
        self.identify(ID_TRUSTED_FOR).await?;
        self.topics.check(&self.name, Role::Table, ON_OPENING).await?;
        if self.topics.memory(&self.name).is_first("beginning") {
            self.warn_if_trimmed().await;
        }
        Ok(())
    }

    /// Compaction leaves a partition's first offset at 0, and only deletion moves it. Whether the rows
    /// that went had been overwritten cannot be told, so this is no reason to refuse.
    async fn warn_if_trimmed(&self) {
        let control = self.topics.control.clone();
        let shards: Vec<_> = ShardId::all(&self.name, PARTITIONS).collect();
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

    /// Asks for the topic's ID, unless that was done less than `max_age` ago. If it has changed,
    /// every partition begins a new generation.
    pub(crate) async fn identify(&self, max_age: Duration) -> Result<()> {
        let called = Instant::now();
        let mut known = self.identity.lock().await;
        // Counting from the call lets those who waited for the lock share a slow answer.
        if known.as_ref().is_some_and(|known| known.asked + max_age > called) {
            return Ok(());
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
        Ok(())
    }

    pub(crate) fn log(&self, partition: &ShardId) -> Log {
        self.logs.lock()[partition.index() as usize]
    }

    /// See [`Log::observe`].
    pub(crate) fn observe(&self, partition: &ShardId, before: Log, found: u64, left: u64) -> u64 {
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
