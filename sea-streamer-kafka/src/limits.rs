//! What a writer's topics allow: how large a batch, and how old a message.

use std::{collections::HashMap, sync::Arc, time::Duration};

use sea_streamer_types::{Record, ShardId, StreamName, Timestamp};

use crate::suspects::Suspects;
use crate::topics::{Described, Setting, Topics};

/// librdkafka's `batch.size`.
const DEFAULT_BATCH: usize = 1_000_000;
/// For a topic whose limit may not be read. Java's producer splits a batch that is refused, but
/// librdkafka fails it and sends the next, which leaves a hole.
const CAUTIOUS_BATCH: usize = 64 << 10;
/// The most that Kafka's format adds to a batch, to a record and to a header.
const BATCH_OVERHEAD: usize = 128;
const RECORD_OVERHEAD: usize = 36;
const HEADER_OVERHEAD: usize = 10;
const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 86_400);
const WATCHED_TOPICS: usize = 100_000;

pub(crate) struct Limits {
    topics: Arc<Topics>,
    batch_bytes: usize,
    /// The topics that expire messages by their own timestamps, until they have been warned of.
    expiring: HashMap<StreamName, Retention>,
    shortest_retention: Duration,
    pub(crate) suspects: Suspects,
}

#[derive(Clone, Copy)]
struct Retention {
    age: Duration,
    is_assumed: bool,
}

impl Limits {
    pub(crate) fn new(topics: &Arc<Topics>) -> Self {
        Self {
            topics: topics.clone(),
            batch_bytes: topics.config().batch_size().unwrap_or(DEFAULT_BATCH),
            expiring: HashMap::new(),
            shortest_retention: Duration::MAX,
            suspects: Suspects::default(),
        }
    }

    /// The largest batch that every topic takes.
    pub(crate) fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    pub(crate) fn learn(&mut self, topic: &StreamName, described: &Described) {
        self.suspects.learn(topic, described);
        let (limit, retention) = match described {
            Described::Known(settings) => {
                // A broker that compresses a batch anew can make it a little larger.
                let with_margin =
                    |limit: usize| (limit - limit / 32).saturating_sub(BATCH_OVERHEAD);
                let age = settings.max_age().filter(|_| settings.keeps_timestamps());
                let retention = age.map(|age| Retention { age, is_assumed: false });
                (settings.max_batch_bytes().map(with_margin), retention)
            }
            Described::Withheld(_) => {
                let limit = self.topics.config().batch_size().unwrap_or(CAUTIOUS_BATCH);
                (Some(limit), Some(Retention { age: DEFAULT_RETENTION, is_assumed: true }))
            }
        };
        self.batch_bytes = self.batch_bytes.min(limit.unwrap_or(usize::MAX)).max(1);
        if self.expiring.len() > WATCHED_TOPICS {
            self.expiring.clear();
        }
        self.expiring.remove(topic);
        if let Some(retention) = retention {
            self.expiring.insert(topic.clone(), retention);
            self.shortest_retention = self.shortest_retention.min(retention.age);
        }
    }

    /// How many of the first records fit in one batch. One that is too large goes alone.
    pub(crate) fn fitting_one_batch(&self, records: &[(ShardId, Record)]) -> usize {
        let mut bytes = 0;
        let fitting = records.iter().take_while(|(_, record)| {
            bytes += record.size() + RECORD_OVERHEAD + HEADER_OVERHEAD * record.headers().len();
            bytes <= self.batch_bytes
        });
        fitting.count().max(1)
    }

    /// Warns, once for each topic, of a record that the broker will accept and then delete at once.
    pub(crate) fn warn_of_expired(&mut self, records: &[(ShardId, Record)]) {
        if self.expiring.is_empty() {
            return;
        }
        let suspect = Timestamp::ago(self.shortest_retention);
        for (shard, record) in records {
            if let Some(time) = record.timestamp().filter(|time| *time < suspect)
                && let Some(&retention) = self.expiring.get(shard.stream())
                && time < Timestamp::ago(retention.age)
            {
                self.expiring.remove(shard.stream());
                if self.topics.memory(shard.stream()).is_first("expired") {
                    self.warn(shard.stream(), time, retention);
                }
            }
        }
    }

    fn warn(&self, topic: &StreamName, time: Timestamp, retention: Retention) {
        let finding = if retention.is_assumed {
            format!(
                "may be past the retention of topic {topic:?}, which is a week by default and could not be read"
            )
        } else {
            let millis = retention.age.as_millis();
            format!("is past the retention of topic {topic:?} (retention.ms={millis})")
        };
        let command = self.topics.config().command_to_set(topic, &Setting::new("retention.ms", -1));
        tracing::warn!(
            "a message dated {time} {finding}. Kafka goes by a message's own timestamp, and can delete \
             it within minutes. Send it without a timestamp, or keep such messages with {command}"
        );
    }
}
