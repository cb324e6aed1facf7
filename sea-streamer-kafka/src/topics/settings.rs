//! What a topic's settings mean for us.

use std::time::Duration;

/// The others are not worth remembering for each topic.
const OF_INTEREST: &[&str] = &[
    "cleanup.policy",
    "delete.retention.ms",
    "max.message.bytes",
    "message.timestamp.after.max.ms",
    "message.timestamp.before.max.ms",
    "message.timestamp.type",
    "retention.bytes",
    "retention.ms",
];

pub(super) struct Entry {
    pub(super) name: String,
    pub(super) value: String,
    /// It was set on the topic, and is not the broker's default.
    pub(super) is_own: bool,
}

/// The settings that are in effect for a topic.
pub(crate) struct TopicSettings(Vec<Entry>);

impl TopicSettings {
    pub(super) fn new(entries: Vec<Entry>) -> Self {
        Self(entries.into_iter().filter(|entry| OF_INTEREST.contains(&&*entry.name)).collect())
    }

    fn entry(&self, name: &str) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.name == name)
    }

    pub(super) fn text(&self, name: &str) -> &str {
        self.entry(name).map_or("", |entry| &entry.value)
    }

    pub(super) fn is_own(&self, name: &str) -> bool {
        self.entry(name).is_some_and(|entry| entry.is_own)
    }

    /// `None` for Kafka's -1, which means no limit.
    pub(super) fn limit(&self, name: &str) -> Option<u64> {
        self.text(name).parse().ok()
    }

    pub(super) fn deletes(&self) -> bool {
        self.text("cleanup.policy").contains("delete")
    }

    pub(crate) fn compacts(&self) -> bool {
        self.text("cleanup.policy").contains("compact")
    }

    pub(crate) fn max_age(&self) -> Option<Duration> {
        self.limit("retention.ms").filter(|_| self.deletes()).map(Duration::from_millis)
    }

    pub(crate) fn max_bytes(&self) -> Option<u64> {
        self.limit("retention.bytes").filter(|_| self.deletes())
    }

    /// Whether a message's age goes by the timestamp that its producer gave it.
    pub(crate) fn keeps_timestamps(&self) -> bool {
        self.text("message.timestamp.type") != "LogAppendTime"
    }

    /// How far before and after the broker's clock a message may be dated, in milliseconds.
    pub(crate) fn timestamp_limits(&self) -> [Option<u64>; 2] {
        ["message.timestamp.before.max.ms", "message.timestamp.after.max.ms"]
            .map(|name| self.limit(name).filter(|_| self.keeps_timestamps()))
    }

    /// Despite the setting's name, the broker applies it to a whole batch.
    pub(crate) fn max_batch_bytes(&self) -> Option<usize> {
        self.limit("max.message.bytes")?.try_into().ok()
    }

    /// How long a tombstone outlives compaction, at least.
    pub(crate) fn deletions_kept(&self) -> Option<Duration> {
        self.limit("delete.retention.ms").map(Duration::from_millis)
    }
}

#[cfg(test)]
impl TopicSettings {
    /// Kafka's defaults, overridden by the broker's and then by the topic's, each as `a=1 b=2`.
    pub(super) fn with(broker: &str, topic: &str) -> Self {
        let stock = "cleanup.policy=delete delete.retention.ms=86400000 max.message.bytes=1048588 \
                     retention.bytes=-1 retention.ms=604800000";
        let mut entries = Vec::new();
        for (list, is_own) in [(topic, true), (broker, false), (stock, false)] {
            for (name, value) in list.split(' ').filter_map(|pair| pair.split_once('=')) {
                entries.push(Entry { name: name.into(), value: value.into(), is_own });
            }
        }
        Self::new(entries)
    }
}
