//! Blocking questions about topics and offsets. A cursor is the next offset to read, as a commit is.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use rdkafka::{
    ClientContext, Offset, TopicPartitionList,
    client::Client,
    consumer::Consumer,
    error::{KafkaError, RDKafkaErrorCode as Code},
};
use sea_streamer_types::{
    Error, ErrorKind, Position, Result, ShardId, StreamName, backend::Cursor,
};

use crate::{
    client::{Fetcher, retry_blocking},
    config::Config,
    error::is_unknown_topic,
    ffi::list,
};

/// Until then, one broker may deny a topic that another has.
pub(crate) const NEWS_SPREADS_IN: Duration = Duration::from_secs(2);

pub(crate) fn cursor(offset: i64) -> Cursor {
    Cursor::new(offset.max(0).unsigned_abs().into(), None)
}

pub(crate) fn offset(cursor: Cursor) -> Offset {
    Offset::Offset(cursor.next.parts().0.try_into().unwrap_or(i64::MAX))
}

pub(crate) fn list_at(positions: &[(ShardId, Cursor)]) -> TopicPartitionList {
    list(positions.iter().map(|(shard, cursor)| (shard, offset(*cursor))))
}

pub(crate) fn list_of(shards: &[ShardId]) -> TopicPartitionList {
    list(shards.iter().map(|shard| (shard, Offset::Invalid)))
}

pub(crate) fn shards_in(list: &TopicPartitionList) -> Vec<ShardId> {
    let elements = list.elements().into_iter();
    elements.map(|entry| ShardId::new(entry.topic(), entry.partition().unsigned_abs())).collect()
}

/// The number of partitions, and whether each has a leader; `None` if there is no such topic.
pub(crate) fn partitions<C: ClientContext>(
    client: &Client<C>,
    config: &Config,
    topic: &StreamName,
) -> Result<Option<(u32, bool)>> {
    retry_blocking(config.timeout, || {
        let (asked, metadata) =
            (Instant::now(), client.fetch_metadata(Some(topic), config.timeout));
        let metadata = metadata.map_err(|error| config.failure("look up the topic", error))?;
        config.distance.note(asked.elapsed());
        let Some(found) = metadata.topics().first() else { return Ok(None) };
        match found.error().map(Code::from) {
            Some(code) if is_unknown_topic(code) => Ok(None),
            Some(code) => Err(config.refusal("look up the topic", code)),
            None => {
                let are_led = found.partitions().iter().all(|partition| partition.leader() >= 0);
                Ok(Some((found.partitions().len() as u32, are_led)))
            }
        }
    })
    .map_err(|error| error.with_stream(topic))
}

/// Waits until a topic that has just been created can be used, and returns its partition count.
pub(crate) fn await_leaders<C: ClientContext>(
    client: &Client<C>,
    config: &Config,
    topic: &StreamName,
) -> Result<u32> {
    retry_blocking(config.timeout, || match partitions(client, config, topic)? {
        Some((count, true)) => Ok(count),
        _ => Err(config.refusal("use the new topic", Code::LeaderNotAvailable).with_stream(topic)),
    })
}

impl Fetcher {
    pub(crate) fn shard_count(&self, topic: &StreamName) -> Result<Option<u32>> {
        self.drain_errors();
        Ok(partitions(self.client.client(), &self.config, topic)?.map(|(count, _)| count))
    }

    pub(crate) fn locate(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
        let pinned = |offsets: Vec<Option<i64>>| offsets.into_iter().map(|at| at.unwrap_or(0));
        let ends = || self.offsets_at(shards, Offset::End).map(pinned);
        let beginnings = || self.offsets_at(shards, Offset::Beginning).map(pinned);
        Ok(match position {
            Position::Earliest => beginnings()?.map(cursor).collect(),
            Position::Latest => ends()?.map(cursor).collect(),
            Position::Sequence(sequence) => {
                let wanted = sequence.as_u64().ok_or_else(|| {
                    Error::new(
                        ErrorKind::Config,
                        format!("a Kafka offset is one number, not {sequence}"),
                    )
                })?;
                let wanted = i64::try_from(wanted).unwrap_or(i64::MAX);
                beginnings()?
                    .zip(ends()?)
                    .map(|(first, end)| cursor(wanted.min(end).max(first)))
                    .collect()
            }
            Position::Time(time) => {
                // The ends come first, so that a message that arrives in between is not passed over.
                let ends = ends()?;
                let found = self.offsets_at(shards, Offset::Offset(time.as_millis().max(0)))?;
                found.into_iter().zip(ends).map(|(at, end)| cursor(at.unwrap_or(end))).collect()
            }
            _ => return Err(Error::new(ErrorKind::Unsupported, "unknown position")),
        })
    }

    /// The protocol asks for the beginning and the end as two special times.
    fn offsets_at(&self, shards: &[ShardId], time: Offset) -> Result<Vec<Option<i64>>> {
        let failed = |error| self.config.failure("look up offsets", error);
        let started = Instant::now();
        retry_blocking(self.config.timeout, || {
            let asked = list(shards.iter().map(|shard| (shard, time)));
            let found = self.client.offsets_for_times(asked, self.config.timeout).map_err(failed);
            // A broker may not have heard of a new topic that another one has told us of.
            let exists = |shard: &ShardId| matches!(self.shard_count(shard.stream()), Ok(Some(n)) if n > shard.index());
            found
                .and_then(|found| offsets_in(&found, shards).map(|at| at.map_err(failed)).collect())
                .map_err(|error| {
                    let may_pass = error.is_retryable()
                        || error.kind() == ErrorKind::NotFound
                            && (started.elapsed() < NEWS_SPREADS_IN || shards.iter().all(exists));
                    error.with_retryable(may_pass)
                })
        })
    }

    /// A leader's thread can sleep through an assignment for a second, but not through a request.
    pub(crate) fn wake_leaders(&self, shards: &[ShardId]) {
        let asked = list(shards.iter().map(|shard| (shard, Offset::Beginning)));
        _ = self.client.offsets_for_times(asked, self.config.timeout);
    }
}

/// librdkafka may reorder a list, so each shard is looked up.
pub(crate) fn offsets_in<'a>(
    list: &'a TopicPartitionList,
    shards: &'a [ShardId],
) -> impl Iterator<Item = Result<Option<i64>, KafkaError>> + 'a {
    let entries = list.elements().into_iter();
    let entries: HashMap<_, _> = shards_in(list).into_iter().zip(entries).collect();
    shards.iter().map(move |shard| {
        let entry = entries.get(shard).ok_or(KafkaError::OffsetFetch(Code::UnknownPartition))?;
        entry.error()?;
        Ok(entry.offset().to_raw().filter(|offset| *offset >= 0))
    })
}
