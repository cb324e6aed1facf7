mod buffer;
mod delivery;
mod failures;
mod options;
mod pump;
mod router;

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use async_trait::async_trait;
use buffer::Buffer;
pub use delivery::{Delivery, Receipt};
use failures::messages;
use futures::{Sink, future::BoxFuture};
pub use options::ProducerOptions;
use parking_lot::Mutex;
use pump::Pump;
pub(crate) use router::Router;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    Capability, Error, ErrorKind, Record, Result, ShardId, Status, StreamName,
    backend::{Backend, WriterSettings},
    model::{limits::check_expected_shards, url::CONSUMER_OPTIONS},
    runtime::{common::check_stream, health::HealthReporter},
    telemetry::Traffic,
    traits,
};

const TIME_TO_TIDY_UP: Duration = Duration::from_secs(1);

/// Sends messages, in order for each shard.
///
/// Clones share one buffer and one connection. [`close`](Self::close) a producer, or
/// [`flush`](Self::flush) it, before the program ends: dropping it does not wait.
///
/// It is also a [`Sink`] of anything that converts into a [`Record`].
pub struct Producer {
    shared: Arc<Shared>,
    anchor: Option<StreamName>,
    /// What the sink is waiting for. The lock is never contended; it makes the producer `Sync`.
    sink: Mutex<Option<(SinkWait, BoxFuture<'static, Result<()>>)>>,
}

struct Shared {
    backend: Arc<dyn Backend>,
    buffer: Arc<Buffer>,
    close_timeout: Duration,
    delivery_timeout: Duration,
    pump: AbortHandle,
    pump_ended: CancellationToken,
    finisher: Mutex<Option<BoxFuture<'static, Result<()>>>>,
    _reporter: HealthReporter,
}

/// Why [`Producer::try_send`] did not take a record.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TrySendError {
    /// The buffer is full. Here is the record again.
    #[error("the send buffer is full")]
    Full(Box<Record>),
    /// The record cannot be sent.
    #[error(transparent)]
    Refused(Error),
}

impl Producer {
    pub(crate) async fn open(
        backend: Arc<dyn Backend>,
        anchor: Option<StreamName>,
        options: ProducerOptions,
    ) -> Result<Self> {
        let url = backend.address().url();
        let options = options.overridden_by(url)?;
        let reporter = HealthReporter::owner(&options.health);
        url.warn_of_ignored(CONSUMER_OPTIONS, "consumers");
        if let Some(stream) = &anchor {
            check_stream(&*backend, stream)?;
            let counts = backend.shard_counts(std::slice::from_ref(stream), options.shards);
            if let Some(&Some(count)) = counts.await?.first() {
                check_expected_shards(stream, count, options.shards)?;
            }
        }
        let mut settings = WriterSettings::new(options.delivery_timeout);
        settings.anchor = anchor.clone().map(|stream| (stream, options.shards));
        let writer = backend.writer(&settings).await?;
        let (finisher, pump_ended) = (Mutex::new(writer.finisher()), CancellationToken::new());
        let router = Router::new(options.shards, backend.capabilities().has(Capability::Shards));
        let (server, stream) = (backend.address().server(), anchor.as_deref().unwrap_or_default());
        let span = tracing::info_span!(parent: None, "producer", server, stream);
        let buffer = Arc::new(Buffer::new(&options, &[("server", server), ("stream", stream)]));
        let pump = Pump::new(buffer.clone(), writer, router, Traffic::sent(server), &options);
        let ending = pump_ended.clone().drop_guard();
        let pump = async move {
            pump.run().await;
            drop(ending);
        };
        reporter.set(Status::Ready);
        let shared = Arc::new(Shared {
            backend,
            buffer,
            close_timeout: options.close_timeout,
            delivery_timeout: options.delivery_timeout,
            pump: tokio::spawn(pump.instrument(span)).abort_handle(),
            pump_ended,
            finisher,
            _reporter: reporter,
        });
        let anchor = anchor.as_ref().map(StreamName::kept);
        Ok(Self { shared, anchor, sink: Mutex::new(None) })
    }

    /// The stream that records go to when they name none.
    pub fn stream(&self) -> Option<&StreamName> {
        self.anchor.as_ref()
    }

    /// Queues a record, waiting only for room in the buffer. Await the [`Delivery`] for a receipt,
    /// or drop it and [`flush`](Self::flush) later.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if the record has no stream or its name is illegal, and
    /// [`ErrorKind::TooLarge`] or [`ErrorKind::InvalidData`] if the backend cannot carry it.
    /// Failures at the server come through the delivery.
    ///
    /// # Cancel safety
    /// If cancelled, the record has not been queued.
    pub async fn send(&self, record: impl Into<Record>) -> Result<Delivery> {
        let record = record.into();
        let shard = self.address(&record)?;
        // A loop of sends must let the pump, and the rest of the runtime, have a turn.
        tokio::task::consume_budget().await;
        loop {
            if let Some(room) = self.shared.buffer.try_room(false)? {
                return Ok(room.push(shard, record));
            }
            self.shared.buffer.room().await;
        }
    }

    /// Queues a record if there is room now. It needs no async context.
    ///
    /// # Errors
    /// [`TrySendError::Full`], or what [`send`](Self::send) would return.
    pub fn try_send(&self, record: impl Into<Record>) -> Result<Delivery, TrySendError> {
        let record = record.into();
        let shard = self.address(&record).map_err(TrySendError::Refused)?;
        match self.shared.buffer.try_room(false).map_err(TrySendError::Refused)? {
            Some(room) => Ok(room.push(shard, record)),
            None => Err(TrySendError::Full(Box::new(record))),
        }
    }

    /// Waits until the server has answered for everything sent so far, by any clone.
    ///
    /// # Errors
    /// Any message has failed whose delivery nobody awaited. That fails every later `flush` and
    /// `close` too, on every clone, until [`clear_failure`](Self::clear_failure).
    ///
    /// # Cancel safety
    /// Safe: the messages are still sent.
    pub async fn flush(&self) -> Result<()> {
        self.shared.buffer.flush().await
    }

    /// Takes the failure that [`flush`](Self::flush) reports, so that it no longer does.
    pub fn clear_failure(&self) -> Option<Error> {
        self.shared.buffer.failures.lock().clear()
    }

    /// Flushes, for up to `close_timeout`. Other clones can go on, and the connection ends with the last.
    ///
    /// # Errors
    /// Those of [`flush`](Self::flush), or [`ErrorKind::OutcomeUnknown`] with the number of
    /// messages that were unconfirmed at the deadline.
    ///
    /// # Cancel safety
    /// Cancelling is the same as dropping the producer.
    pub async fn close(self) -> Result<()> {
        let flushed = self.shared.flush_by_deadline().await;
        match Arc::into_inner(self.shared) {
            Some(shared) => shared.end(flushed).await,
            None => flushed,
        }
    }

    pub(crate) fn delivery_timeout(&self) -> Duration {
        self.shared.delivery_timeout
    }

    #[inline]
    fn address(&self, record: &Record) -> Result<ShardId> {
        address(&*self.shared.backend, record, self.anchor.as_ref())
    }

    fn poll_sink(&mut self, wait: SinkWait, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let slot = self.sink.get_mut();
        slot.take_if(|(current, _)| *current != wait);
        let (_, future) = slot.get_or_insert_with(|| {
            let shared = self.shared.clone();
            let future = async move {
                match wait {
                    SinkWait::Room => shared.buffer.room().await,
                    SinkWait::Flush => shared.buffer.flush().await?,
                    SinkWait::Close => shared.flush_by_deadline().await?,
                }
                Ok(())
            };
            (wait, Box::pin(future))
        });
        let result = ready!(future.as_mut().poll(cx));
        *slot = None;
        Poll::Ready(result)
    }
}

/// The stream that a record goes to, as a shard whose number is yet to be set.
///
/// # Errors
/// The backend would refuse the record.
#[inline]
pub(crate) fn address(
    backend: &dyn Backend,
    record: &Record,
    anchor: Option<&StreamName>,
) -> Result<ShardId> {
    let stream = match (&record.stream, anchor) {
        (Some(named), anchor) if Some(named) != anchor => {
            check_stream(backend, named).map(|()| named)?
        }
        (_, anchor) => anchor.ok_or_else(no_stream)?,
    };
    backend
        .check_message(stream, record)
        .map_err(|error| error.with_stream(stream).with_bad_record(true))?;
    Ok(ShardId::new(stream, 0))
}

fn no_stream() -> Error {
    Error::config("the record names no stream and the producer has none; use Record::with_stream")
}

#[async_trait]
impl traits::Producer for Producer {
    async fn send_record(&self, record: Record) -> Result<Delivery> {
        self.send(record).await
    }

    async fn flush(&self) -> Result<()> {
        self.flush().await
    }

    async fn close(&self) -> Result<()> {
        let flushed = self.shared.flush_by_deadline().await;
        if Arc::strong_count(&self.shared) == 1 { self.shared.end(flushed).await } else { flushed }
    }
}

impl Shared {
    /// Closes the last clone, which has just been flushed.
    async fn end(&self, mut result: Result<()>) -> Result<()> {
        if result.is_ok() {
            // Another clone may have sent more, and gone, while this one was waiting.
            result = self.flush_by_deadline().await;
        }
        if self.buffer.unconfirmed() == 0 {
            self.buffer.abandon();
            _ = tokio::time::timeout(TIME_TO_TIDY_UP, self.pump_ended.cancelled()).await;
            result = result.and(self.finish().await);
        }
        // The caller has the whole story, so dropping has nothing to send or to warn of.
        let closed = Error::new(ErrorKind::Closed, "the producer was closed");
        self.pump.abort();
        self.buffer.stop(&closed.clone().with_kind(ErrorKind::OutcomeUnknown), &closed);
        self.buffer.failures.lock().clear();
        result
    }

    async fn finish(&self) -> Result<()> {
        let Some(finisher) = self.finisher.lock().take() else { return Ok(()) };
        tokio::time::timeout(self.close_timeout, finisher).await.unwrap_or_else(|_| {
            let message = format!("the sink did not close within {:?}", self.close_timeout);
            Err(self.backend.address().error(ErrorKind::OutcomeUnknown, message))
        })
    }

    async fn flush_by_deadline(&self) -> Result<()> {
        if let Ok(result) = tokio::time::timeout(self.close_timeout, self.buffer.flush()).await {
            return result;
        }
        let message = format!(
            "closed with {} unconfirmed after {:?}, which may not have been delivered",
            messages(self.buffer.unconfirmed()),
            self.close_timeout,
        );
        let error = self.backend.address().error(ErrorKind::OutcomeUnknown, message);
        Err(match self.buffer.failures.lock().check() {
            Ok(()) => error,
            Err(earlier) => error.with_source(earlier.to_string()),
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let unconfirmed = self.buffer.unconfirmed();
        if unconfirmed > 0 {
            tracing::warn!(
                "a producer was dropped with {} unsent, which may be lost; await close() first",
                messages(unconfirmed)
            );
        }
        if let Some(error) = self.buffer.failures.lock().clear() {
            tracing::warn!("a producer was dropped after {error}");
        }
        self.buffer.abandon();
    }
}

#[derive(Clone, Copy, PartialEq)]
enum SinkWait {
    Room,
    Flush,
    Close,
}

impl<R: Into<Record>> Sink<R> for Producer {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().poll_sink(SinkWait::Room, cx)
    }

    fn start_send(self: Pin<&mut Self>, record: R) -> Result<()> {
        let record = record.into();
        let shard = self.address(&record)?;
        self.shared.buffer.try_room(true).map(|room| _ = room.map(|room| room.push(shard, record)))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().poll_sink(SinkWait::Flush, cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().poll_sink(SinkWait::Close, cx)
    }
}

impl Clone for Producer {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), anchor: self.anchor.clone(), sink: Mutex::new(None) }
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer")
            .field("server", &self.shared.backend.address().server())
            .field("stream", &self.anchor)
            .finish_non_exhaustive()
    }
}
