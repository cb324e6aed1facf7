//! Writes batches of `XADD`.

mod guard;
mod retention;
mod targets;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use guard::Guard;
use retention::Retention;
use sea_streamer_types::{
    Error, ErrorKind, Result, StreamName, StreamOptions,
    backend::{Batch, Pending, Writer, WriterSettings, async_trait},
};
use targets::receipts;
pub(crate) use targets::{Targets, gone};

use crate::{
    Redis,
    entry::Encoder,
    net::{Link, Sent},
    wire::{Confirm, Pipeline, Reply},
};

pub(crate) struct RedisWriter {
    pub(crate) redis: Redis,
    pub(crate) link: Link,
    pub(crate) encoder: Encoder,
    /// Absent with `idempotent=false`.
    guard: Option<Guard>,
    pub(crate) retention: Retention,
    /// For a mirror, the last batch that is known to have been written.
    last_written: Arc<AtomicU64>,
}

impl RedisWriter {
    pub(crate) async fn open(redis: Redis, settings: &WriterSettings) -> Result<Self> {
        let guard = redis.server.options.idempotent.then(|| Guard::new(&redis.server, settings));
        let writer = Self { guard, ..Self::unguarded(redis) };
        // What the server will refuse, or cannot wait for, is found out before anything is sent.
        let mut trial = Pipeline::confirming(Confirm::Writes);
        trial.cmd("PING");
        writer.guard.iter().for_each(|guard| guard.try_out(&mut trial));
        let tried = writer.link.run(&trial).await;
        let refusal = tried
            .map_or_else(Some, |replies| replies.into_iter().find_map(|reply| reply.ok().err()));
        match refusal {
            None => Ok(writer),
            // The trial's own key may be on a node that is in trouble, and that no stream needs.
            Some(error) if error.is_retryable() && writer.redis.server.has_slots() => Ok(writer),
            Some(error) if error.is_retryable() || writer.guard.is_none() => Err(error),
            Some(error) => Err(error
                .context("safe retries need EVAL, WATCH and MULTI, or else set idempotent=false")),
        }
    }

    pub(crate) fn unguarded(redis: Redis) -> Self {
        let (link, encoder) =
            (Link::new(redis.server.clone()), Encoder::new(&redis.server.options.field));
        Self {
            redis,
            link,
            encoder,
            guard: None,
            retention: Retention::default(),
            last_written: Arc::default(),
        }
    }
}

#[async_trait]
impl Writer for RedisWriter {
    fn depth(&self) -> usize {
        match (self.redis.server.has_slots(), &self.guard) {
            // A batch could overtake one that is being redirected.
            (true, None) => 1,
            // For each key, the guard knows only whether the batch before this one had records for it.
            (true, Some(_)) => 2,
            (false, _) => 2 * self.redis.server.distance.factor(),
        }
    }

    async fn prepare(&mut self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        self.redis.check_is_no_shard(stream).await?;
        let mut layout = self.redis.layout(stream, shards).await?;
        if layout.is_none() {
            let wanted = StreamOptions::new().shards(shards.unwrap_or(1));
            let created = self.redis.create(stream, &wanted).await;
            // Somebody else may have been quicker.
            layout = self.redis.layout(stream, shards).await?;
            if layout.is_none() {
                return Err(created.err().unwrap_or_else(gone));
            }
        }
        let layout = layout.unwrap_or_default();
        let count = layout.shards.unwrap_or(1);
        if count > 1 {
            // The guard takes a missing key for a deleted stream, so every shard needs one.
            self.redis.fill_in_shards(stream, count).await?;
        }
        self.retention.learn(stream, layout);
        Ok(count)
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        let targets = Targets::of(&self.redis, batch.records());
        let (last, number) = (self.last_written.clone(), batch.number);
        // IDs only rise, so a gap could never be filled.
        if last.load(Relaxed) < batch.settled && targets.has_own_ids() {
            return Err(Error::new(
                ErrorKind::Backend,
                "a mirror writes nothing after entries that have failed",
            ));
        }
        let mut pipeline = Pipeline::confirming(Confirm::Writes);
        let guarded = match &mut self.guard {
            Some(guard) => Some(guard.write(&mut pipeline, batch, &targets, &mut self.encoder)),
            None => {
                targets.xadd_all(&mut pipeline, &mut self.encoder);
                None
            }
        };
        let writes = pipeline.units.len();
        self.retention.apply(&mut pipeline, &targets);
        let is_alone = self.depth() == 1;
        let sent = self.link.start(pipeline).await?;
        Ok(Box::pin(async move {
            let replies = answer(sent, writes, guarded.is_some()).await?;
            let written = match (guarded, replies.first().and_then(Reply::error)) {
                (Some(guarded), _) => guarded.outcome(replies),
                (None, Some(refusal))
                    if is_alone && replies.iter().all(|reply| reply.error().is_some()) =>
                {
                    Err(refusal.clone())
                }
                (None, _) => Ok(receipts(replies)),
            }?;
            if written.iter().all(Result::is_ok) {
                last.fetch_max(number, Relaxed);
            }
            Ok(written)
        }))
    }
}

/// The replies to the first `writes` commands. The others applied retention.
pub(crate) async fn answer(sent: Sent, writes: usize, may_repeat: bool) -> Result<Vec<Reply>> {
    let mut replies = sent.replies().await.map_err(|cause| {
        Error::new(ErrorKind::OutcomeUnknown, "Redis did not confirm a write")
            .with_retryable(may_repeat && cause.is_retryable())
            .with_source(cause.to_string())
    })?;
    let mut refusals = replies.iter().skip(writes).filter_map(Reply::error);
    if let Some(error) = refusals.find(|error| !error.is_retryable()) {
        tracing::warn!("retention was not applied: {error}");
    }
    replies.truncate(writes);
    Ok(replies)
}
