//! A group's positions: committed offsets, with the rest of each cursor in the commit's metadata.
//!
//! The metadata is `sea-streamer:1`, the cluster's ID or `-`, the cursor's text, and `mirror` or
//! `checkpoint` if it has such a mark, with a space between each. Release 0.9 stored
//! `sea-streamer:exactly-once` for a mirror, and nothing else.

use rdkafka::{
    TopicPartitionList,
    consumer::{CommitMode, Consumer},
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use sea_streamer_types::{Result, ShardId, backend::Cursor};

use crate::{
    client::{Fetcher, retry_blocking},
    error::is_unknown_topic,
    ffi,
    identity::Identities,
    offsets::{NEWS_SPREADS_IN, cursor, list_at, list_of, offsets_in},
};

const FORMAT: &str = "sea-streamer:1";
const OLD_MIRROR: &str = "sea-streamer:exactly-once";

fn encode(at: Cursor, cluster: Option<&str>) -> String {
    let mark = match (at.is_mirror, at.has_checkpoint) {
        (true, true) => " checkpoint",
        (true, false) => " mirror",
        (false, _) => "",
    };
    format!("{FORMAT} {} {at}{mark}", cluster.unwrap_or("-"))
}

/// A tool that mirrors a cluster translates offsets and copies their metadata. The evidence is then
/// about another log, and only the marks still hold.
fn decode(offset: Cursor, metadata: &str, cluster: Option<&str>) -> Cursor {
    let words: Vec<_> = metadata.split(' ').collect();
    let [FORMAT, origin, text, marks @ ..] = &words[..] else {
        return offset.mirror(metadata == OLD_MIRROR);
    };
    let applies = |at: &Cursor| at.next == offset.next && *origin == cluster.unwrap_or("-");
    let mut at = text.parse().ok().filter(applies).unwrap_or(offset);
    at.has_checkpoint = marks.contains(&"checkpoint");
    at.mirror(at.has_checkpoint || marks.contains(&"mirror"))
}

/// What to commit for these positions.
pub(crate) fn commit_list(
    positions: &[(ShardId, Cursor)],
    cluster: Option<&str>,
) -> TopicPartitionList {
    let list = list_at(positions);
    for (mut entry, (_, at)) in list.elements().into_iter().zip(positions) {
        entry.set_metadata(encode(*at, cluster));
    }
    list
}

/// In these, `self` is the group's client.
impl Fetcher {
    pub(crate) fn committed(
        &self,
        control: &Self,
        shards: &[ShardId],
    ) -> Result<Vec<Option<Cursor>>> {
        if shards.is_empty() {
            return Ok(Vec::new());
        }
        let failed = |error| self.config.failure("read the group's positions", error);
        let stored: Vec<_> = retry_blocking(self.config.timeout, || {
            let found = self
                .client
                .committed_offsets(list_of(shards), self.config.timeout)
                .map_err(failed)?;
            let metadata = ffi::commit_metadata(&found);
            let cluster = ffi::cluster_id(control.client.client(), self.config.timeout);
            let position = |(shard, offset): (&ShardId, Result<Option<i64>, KafkaError>)| {
                let metadata = metadata.get(shard).map_or("", String::as_str);
                let decoded = |offset| decode(cursor(offset), metadata, cluster.as_deref());
                match offset {
                    Err(error) if error.rdkafka_error_code().is_some_and(is_unknown_topic) => {
                        Ok(None)
                    }
                    offset => Ok(offset.map_err(failed)?.map(decoded)),
                }
            };
            shards.iter().zip(offsets_in(&found, shards)).map(position).collect()
        })?;
        // Kafka deletes a topic's offsets with it, so one without evidence is in the present topic.
        let untied =
            shards.iter().zip(&stored).filter(|(_, at)| at.is_some_and(|at| !at.has_identity()));
        let topics = control.topics(untied.map(|(shard, _)| shard))?;
        Ok(shards.iter().zip(stored).map(|(shard, at)| Some(topics.tie(shard, at?))).collect())
    }

    /// Leaves out partitions that are gone, which a reader reports.
    pub(crate) fn commit_from_outside(
        &self,
        control: &Self,
        group: &str,
        mut positions: Vec<(ShardId, Cursor)>,
    ) -> Result<()> {
        let cluster = ffi::cluster_id(control.client.client(), self.config.timeout);
        retry_blocking(self.config.timeout, || {
            let list = commit_list(&positions, cluster.as_deref());
            let Err(error) = self.client.commit(&list, CommitMode::Sync) else { return Ok(()) };
            match error.rdkafka_error_code() {
                Some(
                    Code::UnknownMemberId | Code::IllegalGeneration | Code::RebalanceInProgress,
                ) => Err(self.config.address.group_in_use(group)),
                Some(code) if is_unknown_topic(code) => {
                    let shards = positions.iter().map(|(shard, _)| shard);
                    let has_all =
                        |topics: &Identities| shards.clone().all(|shard| topics.has(shard));
                    let topics =
                        control.settled_topics(shards.clone(), NEWS_SPREADS_IN, has_all)?;
                    positions.retain(|(shard, _)| topics.has(shard));
                    if positions.is_empty() {
                        return Ok(());
                    }
                    Err(self.config.failure("commit", error).with_retryable(true))
                }
                _ => Err(self.config.failure("commit", error)),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "7/s0af713e2/f12f12551/g2";

    fn parts(at: Cursor) -> (String, bool, bool) {
        (at.to_string(), at.is_mirror, at.has_checkpoint)
    }

    #[test]
    fn stored_metadata_keeps_its_meaning() {
        for (mark, is_mirror, has_checkpoint) in
            [("", false, false), (" mirror", true, false), (" checkpoint", true, true)]
        {
            let metadata = format!("sea-streamer:1 home {TEXT}{mark}");
            let at = decode(cursor(7), &metadata, Some("home"));
            assert_eq!(parts(at), (TEXT.into(), is_mirror, has_checkpoint));
            assert_eq!(encode(at, Some("home")), metadata);
        }
        let at = TEXT.parse().unwrap();
        assert_eq!(parts(decode(cursor(7), &encode(at, None), None)), parts(at));
    }

    #[test]
    fn evidence_about_another_offset_or_cluster_is_dropped() {
        let metadata = format!("sea-streamer:1 home {TEXT} checkpoint");
        assert_eq!(parts(decode(cursor(6), &metadata, Some("home"))), ("6".into(), true, true));
        assert_eq!(parts(decode(cursor(7), &metadata, Some("away"))), ("7".into(), true, true));
    }

    #[test]
    fn the_earlier_mark_is_read_and_other_metadata_ignored() {
        assert_eq!(parts(decode(cursor(7), OLD_MIRROR, None)), ("7".into(), true, false));
        for other in ["", "AgAAAYx", "a b 7 mirror", "sea-streamer:1", "sea-streamer:1 - 7/x"] {
            assert_eq!(parts(decode(cursor(7), other, None)), ("7".into(), false, false));
        }
    }
}
