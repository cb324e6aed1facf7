//! The names of all the keys that we use.

use sea_streamer_types::{ShardId, StreamName};

use crate::Redis;

pub(crate) const PREFIX: &str = "sea-streamer:";

impl Redis {
    /// The key that holds a shard's messages.
    pub(crate) fn key(&self, shard: &ShardId) -> String {
        match shard.index() > 0 || self.sharded.read().contains_key(shard.stream()) {
            true => shard_key(shard.stream(), shard.index()),
            false => shard.stream().to_string(),
        }
    }
}

pub(crate) fn shard_key(stream: &StreamName, index: u32) -> String {
    format!("{stream}:{index}")
}

/// The stream and shard that `key` would be the key of.
pub(crate) fn as_shard(key: &str) -> Option<(StreamName, u32)> {
    let (stream, digits) = key.rsplit_once(':')?;
    let index: u32 = digits.parse().ok()?;
    (index.to_string() == digits).then(|| (stream.into(), index))
}

/// A stream's recorded shard count and retention.
pub(crate) fn layout(stream: &str) -> String {
    beside("stream", stream)
}

pub(crate) fn identity(stream: &str) -> String {
    beside("identity", stream)
}

/// A task's holder and version, its rows' values, and its rows by version.
pub(crate) fn task(application: &str, task: &str) -> [String; 3] {
    ["task", "rows", "versions"]
        .map(|kind| format!("{}:{task}:{}", beside(kind, application), task.len()))
}

/// The length at the end keeps key and group apart, whatever they contain.
pub(crate) fn lease(key: &str, group: &str) -> String {
    format!("{}:{group}:{}", beside("lease", key), group.len())
}

pub(crate) fn members(group: &str) -> String {
    beside("members", group)
}

/// The number of a producer's last batch.
pub(crate) fn producer(name: &str) -> String {
    beside("producer", name)
}

/// A key with the same hash slot as `key`, so that one script may use both.
fn beside(kind: &str, key: &str) -> String {
    let tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}'));
    match tag.is_some_and(|(tag, _)| !tag.is_empty()) {
        true => format!("{PREFIX}{kind}::{key}"),
        false => format!("{PREFIX}{kind}:{{{key}}}"),
    }
}
