//! The ways to run a processor.

use std::{marker::PhantomData, time::Duration};

use sea_streamer_types::{Message, Position, Result, Sequence, ShardId, codec::Decoder};

use crate::{
    Emitter, Failure, Processor, Summary, engine,
    handler::{PerBatch, PerMessage, PerValue},
    settings::LONGEST_WAIT,
    worker::{Pool, cores},
};

impl Processor {
    /// Calls `handler` for each message, until the inputs end or a shutdown has drained.
    ///
    /// An error, a panic or a timeout is a failure, and what that call emitted is discarded.
    ///
    /// # Errors
    /// - At start-up: a bad URL, a server that refuses, or a guarantee that cannot be kept.
    /// - [`Handler`](sea_streamer_types::ErrorKind::Handler) under [`OnFailure::Stop`](crate::OnFailure::Stop).
    /// - An input or output has failed for good, or the drain took too long.
    /// - [`DataLoss`](sea_streamer_types::ErrorKind::DataLoss), at the end, if unread messages were
    ///   lost on the way. That is logged when it is found, and processing goes on.
    /// - Under exactly-once, a checkpoint is missing, or its input has been replaced or rolled back.
    ///
    /// # Cancel safety
    /// Dropping the future is like a crash: the guarantee holds.
    pub async fn run(
        self,
        handler: impl AsyncFn(&Message, &mut Emitter) -> Result<(), Failure>,
    ) -> Result<Summary> {
        engine::run(self, PerMessage(handler), Ok).await
    }

    /// Like [`run`](Self::run), on a thread for each core. Messages with the same key still take turns,
    /// and each shard's output keeps the order of its input.
    ///
    /// The threads are not the runtime's, so the handler may compute for as long as it needs. Handing
    /// a message over takes about a microsecond, so a handler that does little is faster under `run`.
    ///
    /// # Errors
    /// As for `run`.
    ///
    /// # Cancel safety
    /// As for `run`. A call that is computing goes on until it next waits.
    pub async fn run_parallel(
        mut self,
        handler: impl AsyncFn(&Message, &mut Emitter) -> Result<(), Failure> + Send + Sync + 'static,
    ) -> Result<Summary> {
        self.settings.is_parallel = true;
        self.settings.concurrency.get_or_insert_with(cores);
        engine::run(self, PerMessage(handler), Pool::start).await
    }

    /// Like [`run`](Self::run), with each payload decoded. A tombstone's value is `None`, and a
    /// payload that does not decode is a failure.
    ///
    /// # Errors
    /// As for `run`.
    ///
    /// # Cancel safety
    /// As for `run`.
    pub async fn run_typed<T>(
        self,
        codec: impl Decoder<T>,
        handler: impl AsyncFn(Option<T>, &Message, &mut Emitter) -> Result<(), Failure>,
    ) -> Result<Summary> {
        engine::run(self, PerValue(codec, handler, PhantomData), Ok).await
    }

    /// Like [`run`](Self::run), for up to `max` messages of one shard at a time. A batch waits up to
    /// `linger` to fill, and a shard's batches take turns.
    ///
    /// Before anything is skipped or dead-lettered, each message of a failed batch is tried alone.
    ///
    /// # Errors
    /// As for `run`.
    ///
    /// # Cancel safety
    /// As for `run`.
    pub async fn run_batches(
        mut self,
        max: usize,
        linger: Duration,
        handler: impl AsyncFn(&[Message], &mut Emitter) -> Result<(), Failure>,
    ) -> Result<Summary> {
        self.settings.batching = Some((max.max(1), linger.min(LONGEST_WAIT)));
        self.settings.max_in_flight = self.settings.max_in_flight.max(max);
        engine::run(self, PerBatch(handler), Ok).await
    }

    /// Makes the application process its inputs again from `position`: forgets its checkpoints and
    /// moves its groups, in the shards that an input's `assign=` names or else in all. Output that it
    /// has written stays. Stop all its instances first.
    ///
    /// # Errors
    /// An input has no group, or [`GroupInUse`](sea_streamer_types::ErrorKind::GroupInUse).
    ///
    /// # Cancel safety
    /// If it is cancelled or fails, call it again.
    pub async fn reset(self, position: Position) -> Result<()> {
        crate::reset::run(self, position).await
    }

    /// Steps a stopped application over the message that it fails on, which must be the next in its shard.
    /// Nothing else changes. The first output must be the one with its checkpoints, if it has any.
    ///
    /// # Errors
    /// Another message is next, the input has no group, or
    /// [`GroupInUse`](sea_streamer_types::ErrorKind::GroupInUse).
    ///
    /// # Cancel safety
    /// The message is skipped, or not.
    pub async fn skip(self, shard: ShardId, sequence: Sequence) -> Result<()> {
        crate::skip::run(self, shard, sequence).await
    }
}
