//! This backend's own types for the four traits.

use std::time::Duration;

use sea_streamer_types::{
    Consumer, ConsumerOptions, Message, Producer, ProducerOptions, Result, Sequence, ShardId,
    Streamer, implement_traits,
    traits::{self, async_trait},
    wraps,
};

use crate::{
    Redis, RedisStreamer,
    entry::AsWritten,
    wire::{Pipeline, Refusal, Reply},
};

const MOST_PENDING: usize = 10_000;

/// A [`Producer`] on a Redis server.
#[derive(Clone, Debug)]
pub struct RedisProducer(Producer);

/// A [`Consumer`] of Redis streams, which can also list its group's pending entries.
#[derive(Debug)]
pub struct RedisConsumer {
    inner: Consumer,
    redis: Redis,
}

/// A [`Message`] that was read from a stream's entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RedisMessage(Message);

/// An entry that a member of a work queue has been given, and has not acknowledged to the server.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PendingEntry {
    /// Its ID.
    pub sequence: Sequence,
    /// Who holds it.
    pub member: String,
    /// The time since it was delivered, or since its holder last renewed the claim.
    pub idle: Duration,
    /// How often it has been delivered.
    pub delivery_count: u64,
}

impl RedisMessage {
    /// The entry's names and values, in order and with any repeats, as `XRANGE` shows them.
    pub fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.annex::<AsWritten>().into_iter().flat_map(AsWritten::fields)
    }

    /// Under `balance=messages`, how often Redis has delivered the entry to the group, this time
    /// included. In other modes Redis does not count.
    pub fn delivery_count(&self) -> Option<u64> {
        self.0.annex::<AsWritten>()?.delivery_count
    }
}

impl RedisConsumer {
    /// The pending entries of this consumer's group in `shard`, in order, from the one behind `after`
    /// on: up to `limit`, and at most 10,000. Only `balance=messages` has any.
    ///
    /// # Errors
    /// The server's.
    ///
    /// # Cancel safety
    /// Safe: it changes nothing.
    pub async fn pending(
        &self,
        shard: &ShardId,
        after: Option<Sequence>,
        limit: usize,
    ) -> Result<Vec<PendingEntry>> {
        let Some(group) = self.inner.group() else { return Ok(Vec::new()) };
        let start = after.map_or("-".into(), |after| format!("({after}"));
        let mut pipeline = Pipeline::new();
        pipeline.cmd("XPENDING").key(&self.redis.key(shard));
        pipeline.arg((group, start, "+", limit.min(MOST_PENDING)));
        let reply = self.redis.control.run(&pipeline).await?.pop().unwrap_or_default();
        if reply.is_refused(Refusal::is_missing_group) {
            return Ok(Vec::new());
        }
        reply.list()?.map(pending_entry).collect()
    }
}

fn pending_entry(reply: Reply) -> Result<PendingEntry> {
    let [id, member, idle, deliveries] = reply.tuple()?;
    Ok(PendingEntry {
        sequence: id.id()?,
        member: member.text()?,
        idle: Duration::from_millis(idle.number()?),
        delivery_count: deliveries.number()?,
    })
}

wraps!(RedisProducer, 0: Producer);
wraps!(RedisConsumer, inner: Consumer);
wraps!(RedisMessage, 0: Message);
implement_traits!(RedisProducer, RedisConsumer, RedisMessage);

#[async_trait]
impl traits::Streamer for RedisStreamer {
    type Producer = RedisProducer;
    type Consumer = RedisConsumer;

    async fn open_producer(&self, stream: &str, options: ProducerOptions) -> Result<RedisProducer> {
        self.producer(stream, options).await.map(RedisProducer)
    }

    async fn open_consumer(
        &self,
        streams: &[&str],
        options: ConsumerOptions,
    ) -> Result<RedisConsumer> {
        let keeping = self.keeping_entries();
        Ok(RedisConsumer { inner: keeping.consumer(streams, options).await?, redis: keeping.0 })
    }
}
