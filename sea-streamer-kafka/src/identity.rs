//! Which topic has each name at the moment. Its ID tells it from an earlier one of the same name.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use rdkafka::{consumer::Consumer, error::RDKafkaErrorCode as Code};
use sea_streamer_types::{
    Error, ErrorKind, Loss, Position, Result, ShardId, StreamName, backend::Cursor,
};

use crate::{
    client::{Fetcher, retry_blocking},
    error::is_unknown_topic,
    ffi::{self, Description},
    offsets::{NEWS_SPREADS_IN, cursor},
};

/// What a broker without topic IDs gives for every topic.
const NO_ID: &str = "AAAAAAAAAAAAAAAAAAAAAA";
const FIRST_ATTEMPT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Identities(HashMap<StreamName, Topic>);

/// A missing topic has no partitions.
struct Topic {
    partitions: u32,
    /// Offset 0, tied to the topic's ID if it has one.
    origin: Cursor,
}

impl Topic {
    fn new(description: Option<Description>) -> Self {
        let Some(Description { id, partitions }) = description else {
            return Self { partitions: 0, origin: cursor(0) };
        };
        let origin = if id == NO_ID { cursor(0) } else { cursor(0).in_stream(&id) };
        Self { partitions, origin }
    }
}

fn are_in_different_topics(one: Cursor, other: Cursor) -> bool {
    one.check(other, None) == Some(Loss::Replaced)
}

impl Identities {
    pub(crate) fn knows(&self, topic: &StreamName) -> bool {
        self.0.contains_key(topic)
    }

    pub(crate) fn origin(&self, shard: &ShardId) -> Option<Cursor> {
        let topic = self.0.get(shard.stream())?;
        (shard.index() < topic.partitions).then_some(topic.origin)
    }

    pub(crate) fn has(&self, shard: &ShardId) -> bool {
        self.origin(shard).is_some()
    }

    /// Gives a cursor the shard's topic ID, unless it has one.
    pub(crate) fn tie(&self, shard: &ShardId, at: Cursor) -> Cursor {
        self.origin(shard).filter(|_| !at.has_identity()).map_or(at, |origin| origin.skip_to(at))
    }

    /// Whether the cursor's partition is gone. Offset 0 without an ID is where one waits for it.
    pub(crate) fn lacks(&self, shard: &ShardId, at: Cursor) -> bool {
        match self.origin(shard) {
            Some(origin) => are_in_different_topics(at, origin),
            None => at.has_identity() || at.next > cursor(0).next,
        }
    }

    /// Whether a name that both know has passed to another topic.
    pub(crate) fn conflict_with(&self, other: &Self) -> bool {
        self.0.iter().any(|(name, ours)| {
            let theirs = other.0.get(name);
            theirs.is_some_and(|theirs| are_in_different_topics(ours.origin, theirs.origin))
        })
    }

    pub(crate) fn extend(&mut self, newer: Self) {
        self.0.extend(newer.0);
    }
}

impl Fetcher {
    /// One request, unless it fails. Each name gets `None` if there is no such topic.
    pub(crate) fn describe(&self, names: &[&StreamName]) -> Result<Vec<Option<Description>>> {
        let Some(first) = names.first() else { return Ok(Vec::new()) };
        let refusal = |code| self.config.refusal("describe the topic", code);
        let (mut broker, mut timeout) = (None, FIRST_ATTEMPT.min(self.config.timeout));
        retry_blocking(self.config.timeout, || {
            let found = ffi::describe_topics(self.client.client(), names, broker, timeout);
            let found = found.map_err(|code| {
                // The client asks the same broker each time, but any that answers will do.
                let answer = self.client.fetch_metadata(Some(first), timeout);
                broker = answer.ok().map(|answer| answer.orig_broker_id()).filter(|&id| id >= 0);
                timeout = self.config.timeout.min(timeout * 2);
                refusal(code)
            })?;
            let description = |name: &&StreamName| match found.get(name.as_str()) {
                Some(Ok(description)) => Ok(Some(description.clone())),
                Some(Err(code)) if is_unknown_topic(*code) => Ok(None),
                Some(Err(code)) => Err(refusal(*code).with_stream(name)),
                None => Err(refusal(Code::LeaderNotAvailable).with_stream(name)),
            };
            names.iter().map(description).collect()
        })
    }

    /// The shards' topics, as one broker sees them.
    pub(crate) fn topics<'a>(
        &self,
        shards: impl Iterator<Item = &'a ShardId>,
    ) -> Result<Identities> {
        let names = Vec::from_iter(shards.map(ShardId::stream).collect::<BTreeSet<_>>());
        let found = self.describe(&names)?.into_iter().map(Topic::new);
        Ok(Identities(names.into_iter().cloned().zip(found).collect()))
    }

    /// A broker can be behind the others, so an unexpected answer counts only if it lasts for `patience`.
    pub(crate) fn settled_topics<'a>(
        &self,
        shards: impl Iterator<Item = &'a ShardId> + Clone,
        patience: Duration,
        is_expected: impl Fn(&Identities) -> bool,
    ) -> Result<Identities> {
        let mut surprised = None;
        loop {
            let topics = self.topics(shards.clone())?;
            let waited = surprised.get_or_insert_with(Instant::now).elapsed();
            if is_expected(&topics) || waited >= patience {
                return Ok(topics);
            }
            std::thread::sleep((waited / 2).clamp(patience / 100, patience / 8));
        }
    }

    /// [`locate`](Self::locate) with the topics' IDs. A partition that is gone counts as empty.
    ///
    /// The IDs come first: if a topic is replaced in between, the cursor then fails its check.
    pub(crate) fn locate_tied(&self, shards: &[ShardId], to: Position) -> Result<Vec<Cursor>> {
        let has_all = |topics: &Identities| shards.iter().all(|shard| topics.has(shard));
        let topics = self.settled_topics(shards.iter(), NEWS_SPREADS_IN, has_all)?;
        self.locate_in(&topics, shards, to)
    }

    pub(crate) fn locate_in(
        &self,
        topics: &Identities,
        shards: &[ShardId],
        to: Position,
    ) -> Result<Vec<Cursor>> {
        let present: Vec<_> = shards.iter().filter(|shard| topics.has(shard)).cloned().collect();
        let found = if present.is_empty() { Ok(Vec::new()) } else { self.locate(&present, to) };
        let mut found = found.map_err(retry_if_deleted)?.into_iter();
        let tied = |shard| {
            let at = if topics.has(shard) { found.next() } else { None };
            topics.tie(shard, at.unwrap_or(cursor(0)))
        };
        Ok(shards.iter().map(tied).collect())
    }
}

/// The topic was there a moment ago, and the next attempt will see what became of it.
fn retry_if_deleted(error: Error) -> Error {
    let is_retryable = error.is_retryable() || error.kind() == ErrorKind::NotFound;
    error.with_retryable(is_retryable)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn topics(description: Option<(&str, u32)>) -> Identities {
        let description =
            description.map(|(id, partitions)| Description { id: id.into(), partitions });
        Identities([("t".into(), Topic::new(description))].into())
    }

    #[test]
    fn a_cursor_belongs_to_one_topic() {
        let (shard, first) = (ShardId::new("t", 1), topics(Some(("first", 2))));
        for offset in [0, 5] {
            let at = first.tie(&shard, cursor(offset));
            assert_eq!(at.to_string(), cursor(offset).in_stream("first").to_string());
            assert!(!first.lacks(&shard, at));
            for later in [Some(("second", 2)), Some(("second", 1)), None].map(topics) {
                assert!(later.lacks(&shard, later.tie(&shard, at)));
            }
        }
        assert!(topics(None).lacks(&shard, cursor(5)) && !topics(None).lacks(&shard, cursor(0)));
    }

    #[test]
    fn a_broker_may_lack_topic_ids_and_gain_them() {
        let (shard, old) = (ShardId::new("t", 0), topics(Some((NO_ID, 1))));
        let (at, upgraded) = (old.tie(&shard, cursor(5)), topics(Some(("first", 1))));
        assert!(!at.has_identity() && !old.lacks(&shard, at) && !upgraded.lacks(&shard, at));
        assert!(!old.lacks(&shard, upgraded.tie(&shard, at)) && !old.conflict_with(&upgraded));
    }
}
