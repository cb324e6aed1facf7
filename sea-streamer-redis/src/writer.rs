//! Writes batches as pipelines of `XADD`.
//!
//! To make a retry safe, each batch is a transaction that also records its number in the producer's
//! key. A guard runs between `WATCH` and `MULTI`, and touches that key unless the batch is the next
//! in line, which makes `EXEC` do nothing. So a batch is written once and in order, even if a
//! connection that we gave up on delivers it late. The entries themselves never pass through Lua.

use std::{collections::HashMap, time::Duration};

use futures::FutureExt;
use sea_streamer_types::{
    Error, ErrorKind, Result, ShardId, StreamName, StreamOptions,
    backend::{Batch, Pending, Writer, WriterSettings, Written, async_trait},
};

use crate::{Redis, connection::Link, entry::Encoder, keys, layout, reply::Reply};

/// KEYS: the producer's key, then the streams'. ARGV: the batch, the last settled one, an expiry.
const GUARD: &str = "
local batch = tonumber(ARGV[1])
local last = math.max(tonumber(redis.call('HGET', KEYS[1], 'batch') or 0), tonumber(ARGV[2]))
local verdict = last >= batch and 'written' or last < batch - 1 and 'early' or 'go'
for i = 2, #KEYS do
  if verdict == 'go' and redis.call('TYPE', KEYS[i]).ok ~= 'stream' then verdict = 'gone' end
end
if verdict ~= 'go' then
  redis.call('HINCRBY', KEYS[1], 'stopped', 1)
  redis.call('PEXPIRE', KEYS[1], ARGV[3])
end
return verdict";

/// How much longer than any retry the producer's key is kept.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60);

pub(crate) struct RedisWriter {
    pub(crate) redis: Redis,
    pub(crate) link: Link,
    pub(crate) encoder: Encoder,
    /// The producer's key and its expiry in milliseconds, unless `idempotent=false`.
    guard: Option<(String, u64)>,
    /// The streams that have retention.
    retention: HashMap<StreamName, StreamOptions>,
}

impl RedisWriter {
    pub(crate) async fn open(redis: Redis, settings: &WriterSettings) -> Result<Self> {
        let expiry =
            settings.delivery_timeout.saturating_add(EXPIRY_MARGIN).as_millis().min(1 << 50);
        let options = &redis.server.options;
        let guard = options.idempotent.then(|| (keys::producer(&settings.producer), expiry as u64));
        let writer = Self { guard, ..Self::unguarded(redis) };
        if let Some((key, expiry)) = &writer.guard {
            let mut trial = redis::pipe();
            trial.cmd("WATCH").arg(key).cmd("EVAL").arg(GUARD).arg(1).arg(key).arg((1, 0, expiry));
            let advice = "safe retries need EVAL, WATCH and MULTI, or else set idempotent=false";
            writer.link.all_ok(trial.cmd("MULTI").cmd("EXEC")).await.map_err(
                |error| match error.is_retryable() {
                    true => error,
                    false => error.context(advice),
                },
            )?;
        }
        Ok(writer)
    }

    pub(crate) fn unguarded(redis: Redis) -> Self {
        let (link, encoder) =
            (Link::new(redis.server.clone()), Encoder::new(&redis.server.options.field));
        Self { redis, link, encoder, guard: None, retention: HashMap::new() }
    }

    /// Adds the commands that apply retention to these shards' keys.
    pub(crate) fn retain(&self, pipeline: &mut redis::Pipeline, keys: &HashMap<&ShardId, String>) {
        for (shard, key) in keys {
            if let Some(options) = self.retention.get(shard.stream()) {
                layout::retain(pipeline, key, options);
            }
        }
    }

    async fn layout(
        &self,
        stream: &StreamName,
        shards: Option<u32>,
    ) -> Result<Option<StreamOptions>> {
        Ok(self.redis.layouts(std::slice::from_ref(stream), shards).await?.pop().flatten())
    }

    /// The guard takes a missing key for a deleted stream, so every shard needs one.
    async fn fill_in_keys(&self, stream: &StreamName, shards: u32) -> Result<()> {
        let keys = layout::shard_keys(stream, shards);
        let found =
            self.redis.control.one(redis::pipe().cmd("EXISTS").arg(&keys)).await?.number()?;
        let mut pipeline = redis::pipe();
        for key in &keys {
            pipeline.cmd("XLEN").arg(key);
            if found < u64::from(shards) {
                let group = keys::producer(stream);
                pipeline.cmd("MULTI").cmd("XGROUP").arg(("CREATE", key, &group, "$", "MKSTREAM"));
                pipeline.cmd("XGROUP").arg(("DESTROY", key, &group)).cmd("EXEC");
            }
        }
        self.redis.control.all_ok(&pipeline).await.map_err(|error| error.with_stream(stream))
    }
}

#[async_trait]
impl Writer for RedisWriter {
    async fn prepare(&mut self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        self.redis.check_is_no_shard(stream).await?;
        let mut layout = self.layout(stream, shards).await?;
        if layout.is_none() {
            let wanted = StreamOptions::new().with_shards(shards.unwrap_or(1));
            let created = self.redis.create(stream, &wanted).await;
            // Somebody else may have been quicker.
            layout = self.layout(stream, shards).await?;
            if layout.is_none() {
                return Err(created.err().unwrap_or_else(gone));
            }
        }
        let layout = layout.unwrap_or_default();
        let count = layout.shards.unwrap_or(1);
        if count > 1 {
            self.fill_in_keys(stream, count).await?;
        }
        match layout == StreamOptions::new().with_shards(count) {
            true => self.retention.remove(stream),
            false => self.retention.insert(stream.clone(), layout),
        };
        Ok(count)
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        let connection = self.link.connection().await?;
        let mut keys: HashMap<&ShardId, String> = HashMap::new();
        let mut xadds = Vec::with_capacity(batch.records.len());
        for run in batch.records.chunk_by(|a, b| a.0 == b.0) {
            let key = keys.entry(&run[0].0).or_insert_with(|| self.redis.key(&run[0].0));
            xadds.extend(run.iter().map(|(_, record)| self.encoder.xadd(key, record)));
        }

        let count = xadds.len();
        let mut pipeline = redis::Pipeline::with_capacity(count + 8);
        if let Some((producer, expiry)) = &self.guard {
            pipeline
                .cmd("WATCH")
                .arg(producer)
                .cmd("EVAL")
                .arg(GUARD)
                .arg(1 + keys.len())
                .arg(producer);
            pipeline.arg(keys.values().collect::<Vec<_>>()).arg((
                batch.number,
                batch.settled,
                expiry,
            ));
            pipeline.cmd("MULTI");
        }
        xadds.into_iter().for_each(|xadd| _ = pipeline.add_command(xadd));
        if let Some((producer, expiry)) = &self.guard {
            pipeline.cmd("HSET").arg((producer, "version", 1, "batch", batch.number));
            pipeline.cmd("PEXPIRE").arg(producer).arg(expiry).cmd("EXEC");
        }
        let writes = pipeline.len();
        self.retain(&mut pipeline, &keys);

        let is_guarded = self.guard.is_some();
        let mut pending: Pending = Box::pin(async move {
            let mut replies = (connection.run(&pipeline).await).map_err(|cause| {
                Error::new(ErrorKind::OutcomeUnknown, "Redis did not answer a write")
                    .with_source(cause)
                    .with_retryable(is_guarded)
            })?;
            if let Some(error) = replies.iter().skip(writes).find_map(Reply::error) {
                tracing::warn!("retention was not applied: {error}");
            }
            replies.truncate(writes);
            if is_guarded { guarded_outcome(replies, count) } else { Ok(receipts(replies)) }
        });
        // The first poll queues the commands, and that must happen now for batches to keep their order.
        Ok(match tokio::task::unconstrained(&mut pending).now_or_never() {
            Some(answer) => Box::pin(async { answer }),
            None => pending,
        })
    }
}

fn receipts(replies: impl IntoIterator<Item = Reply>) -> Written {
    replies.into_iter().map(|reply| reply.id().map(Some)).collect()
}

pub(crate) fn gone() -> Error {
    Error::new(ErrorKind::NotFound, "a stream was deleted while being written").with_retryable(true)
}

fn guarded_outcome(mut replies: Vec<Reply>, count: usize) -> Result<Written> {
    let exec = replies.pop().unwrap_or_default();
    if !exec.is_nil() && exec.error().is_none() {
        return Ok(receipts(exec.list()?.take(count)));
    }
    let refusal = replies.iter().chain([&exec]).find_map(Reply::error).cloned();
    let verdict = replies.into_iter().nth(1).and_then(|verdict| verdict.text().ok());
    match (verdict.as_deref(), refusal) {
        (Some("written"), _) => Ok(vec![Ok(None); count]),
        (_, Some(refusal)) => Err(refusal),
        (Some("gone"), _) => Err(gone()),
        _ => Err(Error::new(ErrorKind::Unavailable, "an earlier batch has to be written first")),
    }
}
