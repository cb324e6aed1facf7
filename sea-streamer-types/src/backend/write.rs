use std::{pin::Pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio::time::Instant;

use crate::{Record, Result, Sequence, ShardId, StreamName};

/// What a producer asks of its writer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WriterSettings {
    /// How long a batch may be retried, by the producer or by the client library.
    pub delivery_timeout: Duration,
    /// A name that no other producer has.
    pub producer: String,
    /// For a task, the streams that it is opened for, each with its `shards=`.
    pub streams: Vec<(StreamName, Option<u32>)>,
    /// For a task, those of the names that it writes to that are a user's tables.
    #[doc(hidden)]
    pub tables: Vec<StreamName>,
    /// For a producer, the stream that it is opened for, with its `shards=`.
    pub(crate) anchor: Option<(StreamName, Option<u32>)>,
}

impl WriterSettings {
    /// The stream that a producer is opened for, unless each of its records names one.
    pub fn anchor(&self) -> Option<&StreamName> {
        self.anchor.as_ref().map(|(stream, _)| stream)
    }

    pub(crate) fn new(delivery_timeout: Duration) -> Self {
        Self {
            delivery_timeout,
            producer: uuid::Uuid::new_v4().simple().to_string(),
            streams: Vec::new(),
            tables: Vec::new(),
            anchor: None,
        }
    }
}

/// Records to write in order. Cheap to clone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    /// Counts a producer's batches from 1. A retry has the same number.
    pub number: u64,
    /// No batch up to this number will be retried.
    pub settled: u64,
    pub(crate) records: Arc<Vec<(ShardId, Record)>>,
    pub(crate) closed: Instant,
}

/// Whether the program had sent all of the batch's records before `time`.
pub fn was_sent_before(batch: &Batch, time: Instant) -> bool {
    batch.closed < time
}

impl Batch {
    /// At least one record, each with the shard that it goes to.
    pub fn records(&self) -> &[(ShardId, Record)] {
        &self.records
    }
}

/// What became of each record of a batch. The sequence is `None` if the server does not tell.
pub type Written = Vec<Result<Option<Sequence>>>;

/// The server's answer to a batch.
///
/// An error stands for the whole batch, and a retryable one has the batch written again: return
/// that only if doing so can neither duplicate nor reorder. A retryable
/// [`NotFound`](crate::ErrorKind::NotFound) also has its streams prepared again.
pub type Pending = Pin<Box<dyn Future<Output = Result<Written>> + Send>>;

/// Writes on behalf of one producer.
#[async_trait]
pub trait Writer: Send {
    /// How many batches may await their answer at once.
    fn depth(&self) -> usize {
        2
    }

    /// Makes `stream` ready to write to and returns its number of shards. A stream that does not
    /// exist is created, with `shards` if that is given. Called again every few seconds of use.
    async fn prepare(&mut self, stream: &StreamName, shards: Option<u32>) -> Result<u32>;

    /// Puts `batch` on its way, behind all earlier ones, without waiting for the answer.
    async fn write(&mut self, batch: &Batch) -> Result<Pending>;

    /// Tidies up, once every batch has its answer. It is not called if the producer gives up.
    async fn close(&mut self) {}

    /// What must succeed, after [`close`](Self::close), for closing the producer to succeed.
    #[doc(hidden)]
    fn finisher(&self) -> Option<BoxFuture<'static, Result<()>>> {
        None
    }
}
