//! The names of all the keys that we use.

use sea_streamer_types::StreamName;

use crate::slot::{self, Slot};

pub(crate) const PREFIX: &str = "sea-streamer:";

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

/// A task's holder and version, its rows' values, and its rows by version. In a cluster they are in
/// the slot that the task writes to.
pub(crate) fn task(application: &str, task: &str, home: Option<Slot>) -> [String; 3] {
    ["task", "rows", "versions"].map(|kind| {
        let start =
            home.map_or_else(|| beside(kind, application), |home| in_slot(kind, home, application));
        format!("{start}:{task}:{}", task.len())
    })
}

/// The length at the end keeps key and group apart, whatever they contain.
pub(crate) fn lease(key: &str, group: &str) -> String {
    format!("{}:{group}:{}", beside("lease", key), group.len())
}

pub(crate) fn members(group: &str) -> String {
    beside("members", group)
}

/// The number of a producer's last batch: in a cluster, of its last batch for `key`.
pub(crate) fn producer(name: &str, key: Option<&str>) -> String {
    key.map_or_else(
        || beside("producer", name),
        |key| format!("{}:{name}", beside("producer", key)),
    )
}

/// What a reader writes, to have something to wait for.
pub(crate) fn barrier(slot: Slot) -> String {
    format!("{PREFIX}barrier:{{{}}}", slot::tag_for(slot))
}

/// A key with the same hash slot as `key`, so that one script may use both.
fn beside(kind: &str, key: &str) -> String {
    match slot::hash_tag(key) {
        Some(_) => format!("{PREFIX}{kind}::{key}"),
        // Such a key cannot be a hash tag itself.
        None if key.contains('}') => in_slot(kind, slot::of(key), key),
        None => format!("{PREFIX}{kind}:{{{key}}}"),
    }
}

fn in_slot(kind: &str, slot: Slot, name: &str) -> String {
    format!("{PREFIX}{kind}:{{{}}}:{name}", slot::tag_for(slot))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn side_keys_share_the_slot_of_any_key(key in "[{}ab]{1,6}", group in "[{}a]{1,4}") {
            for side in [layout(&key), lease(&key, &group), producer(&group, Some(&key))] {
                prop_assert_eq!(slot::of(&side), slot::of(&key), "{}", side);
            }
        }
    }
}
