//! [`Producer`]s as a backend's [`Writer`].

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use parking_lot::Mutex;

use super::Adapter;
use crate::{
    Delivery, Error, ErrorKind, ProducerOptions, Record, Result, Sequence, ShardId, StreamName,
    backend::{Batch, Pending, Writer, WriterSettings, Written},
    traits::{Producer, Streamer},
};

/// Each is a producer of the streamer's, with whatever that holds.
const MOST_STREAMS: usize = 1024;

pub(super) struct Producers<S: Streamer> {
    adapter: Adapter<S>,
    options: ProducerOptions,
    open: Arc<Mutex<HashMap<StreamName, Arc<S::Producer>>>>,
    /// The number of the last batch, and the answers for those of its records that a retry leaves out.
    settled: (u64, Written),
    /// The streams whose flush has failed for good. Writing on would leave a gap.
    broken: HashMap<StreamName, Error>,
}

impl<S: Streamer> Producers<S> {
    pub(super) async fn open(adapter: Adapter<S>, settings: &WriterSettings) -> Result<Self> {
        let options = ProducerOptions::new().delivery_timeout(settings.delivery_timeout);
        let producers = Self {
            adapter,
            options,
            open: Arc::default(),
            settled: (0, Vec::new()),
            broken: HashMap::new(),
        };
        if let Some((stream, shards)) = &settings.anchor {
            producers.of(stream, *shards).await?;
        }
        Ok(producers)
    }

    async fn of(&self, stream: &StreamName, shards: Option<u32>) -> Result<Arc<S::Producer>> {
        match &*self.open.lock() {
            open if open.contains_key(stream) => return Ok(open[stream].clone()),
            open if open.len() < MOST_STREAMS => {}
            _ => {
                let message =
                    format!("one producer can write to at most {MOST_STREAMS} streams here");
                return Err(self.adapter.address.error(ErrorKind::Unsupported, message));
            }
        }
        let options = ProducerOptions { shards, ..self.options.clone() };
        let opened = self.adapter.streamer.open_producer(stream, options).await;
        let producer = Arc::new(opened.map_err(|error| self.adapter.signed(error))?);
        self.open.lock().insert(stream.clone(), producer.clone());
        Ok(producer)
    }

    fn signed(&self, error: Error, records: &[(ShardId, Record)]) -> Error {
        match error.server() {
            Some(_) => error,
            None => self.adapter.signed(error.with_stream(records[0].0.stream())),
        }
    }

    /// Sends records of one stream, and settles as many as it can from the first on.
    ///
    /// # Errors
    /// A retryable one, for the first that is not settled.
    async fn send(&mut self, records: &[(ShardId, Record)]) -> Result<()> {
        let stream = records[0].0.stream();
        if let Some(error) = self.broken.get(stream) {
            self.settled.1.extend(records.iter().map(|_| Err(error.clone())));
            return Ok(());
        }
        let producer = self.of(stream, None).await?;
        let (mut taken, mut interruption) = (Vec::new(), Ok(()));
        for (_, record) in records {
            let mut record = record.clone();
            record.stream = None;
            match producer.send_record(record).await {
                Err(error) if error.is_retryable() => {
                    interruption = Err(error);
                    break;
                }
                delivery => taken.push(delivery),
            }
        }
        let flushed = producer.flush().await;
        if let Some(error) = flushed.as_ref().err().filter(|error| !error.is_retryable()) {
            self.broken.insert(stream.clone(), self.signed(error.clone(), records));
        }
        let mut answers = Vec::new();
        for ((shard, _), delivery) in records.iter().zip(taken) {
            answers.push(answer(shard, delivery, &flushed).await);
        }
        // A sink whose flush has failed may have dropped what it held, so all that is sent again.
        for answer in answers {
            match answer {
                Err(error) if error.is_retryable() => return Err(error),
                answer => self.settled.1.push(answer.map_err(|error| self.signed(error, records))),
            }
        }
        interruption
    }
}

async fn answer(
    shard: &ShardId,
    delivery: Result<Delivery>,
    flushed: &Result<()>,
) -> Result<Option<Sequence>> {
    let receipt = match (delivery?, flushed) {
        (delivery, Ok(())) => delivery.await?,
        // After a failed flush, a delivery may never come, and one that is good cannot be trusted.
        (delivery, Err(error)) => {
            let own = tokio::task::unconstrained(delivery).now_or_never().and_then(Result::err);
            return Err(own.unwrap_or_else(|| in_doubt(error.clone())));
        }
    };
    Ok(receipt.sequence().filter(|_| receipt.shard() == shard.index()))
}

fn in_doubt(error: Error) -> Error {
    match error.kind() {
        ErrorKind::BrokenPipe => error,
        _ => error.with_kind(ErrorKind::OutcomeUnknown),
    }
}

#[async_trait]
impl<S: Streamer + 'static> Writer for Producers<S> {
    fn depth(&self) -> usize {
        1
    }

    async fn prepare(&mut self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        self.of(stream, shards).await.map(|_| shards.unwrap_or(1))
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        if self.settled.0 != batch.number {
            self.settled = (batch.number, Vec::new());
        }
        let rest = &batch.records()[self.settled.1.len()..];
        for records in rest.chunk_by(|a, b| a.0.stream() == b.0.stream()) {
            if let Err(error) = self.send(records).await {
                let error = if self.settled.1.is_empty() { error } else { in_doubt(error) };
                return Err(self.signed(error, records));
            }
        }
        Ok(futures::future::ok(self.settled.1.clone()).boxed())
    }

    fn finisher(&self) -> Option<BoxFuture<'static, Result<()>>> {
        let (open, adapter) = (self.open.clone(), self.adapter.clone());
        Some(Box::pin(async move {
            let producers = std::mem::take(&mut *open.lock());
            let closed = join_all(producers.values().map(|producer| producer.close())).await;
            closed.into_iter().collect::<Result<()>>().map_err(|error| adapter.signed(error))
        }))
    }
}
