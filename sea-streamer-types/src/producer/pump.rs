//! The task that moves a producer's batches from its buffer to the backend, in order.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Receipt, buffer::Buffer, router::Router};
use crate::{
    Error, ErrorKind, Record, Result,
    backend::{Batch, Pending, Writer, Written},
    retry::Backoff,
};

pub(super) struct Pump {
    buffer: Arc<Buffer>,
    writer: Box<dyn Writer>,
    router: Router,
    delivery_timeout: Duration,
    flights: VecDeque<Flight>,
    launched: u64,
    backoff: Backoff,
}

struct Flight {
    batch: Batch,
    /// The records that could not be routed, by their place among all the records.
    refused: Vec<(usize, Error)>,
    opened: Instant,
    answer: Pending,
}

impl Pump {
    pub(super) fn new(
        buffer: Arc<Buffer>,
        writer: Box<dyn Writer>,
        router: Router,
        delivery_timeout: Duration,
    ) -> Self {
        Self {
            buffer,
            writer,
            router,
            delivery_timeout,
            flights: VecDeque::new(),
            launched: 0,
            backoff: Backoff::new("sending"),
        }
    }

    pub(super) async fn run(mut self) {
        loop {
            let has_room = self.flights.len() < self.writer.depth().max(1);
            tokio::select! {
                biased;
                Some(answer) = oldest_answer(&mut self.flights) => self.land(answer).await,
                Some((records, opened)) = self.buffer.take(), if has_room => {
                    self.launch(records, opened).await;
                }
                else => return self.writer.close().await,
            }
        }
    }

    async fn launch(&mut self, records: Vec<Record>, opened: Instant) {
        let shards = loop {
            match self.router.route(&mut *self.writer, &records).await {
                Ok(shards) => break shards,
                Err(error) if self.may_retry(&error, opened) => {
                    self.backoff.pause_after(&error).await
                }
                Err(error) => break vec![Err(self.given_up(error)); records.len()],
            }
        };
        let mut routed = Vec::with_capacity(records.len());
        let mut refused = Vec::new();
        for (place, (shard, record)) in shards.into_iter().zip(records).enumerate() {
            match shard {
                Ok(shard) => routed.push((shard, record)),
                Err(error) => refused.push((place, error)),
            }
        }
        if routed.is_empty() {
            self.land_all().await;
            return self.buffer.settle(refused.into_iter().map(|(_, error)| Err(error)).collect());
        }

        self.launched += 1;
        let batch = Batch {
            number: self.launched,
            settled: self.launched - 1 - self.flights.len() as u64,
            records: routed,
        };
        let started = self.writer.write(&batch).await;
        let failed_at_once = started.is_err();
        self.flights.push_back(Flight {
            batch,
            refused,
            opened,
            answer: started.unwrap_or_else(|error| Box::pin(async { Err(error) })),
        });
        if failed_at_once {
            // Otherwise the next batch could overtake this one.
            self.land_all().await;
        }
    }

    async fn land_all(&mut self) {
        while let Some(answer) = oldest_answer(&mut self.flights).await {
            self.land(answer).await;
        }
    }

    /// Settles the oldest flight, after retrying it for as long as that may help.
    async fn land(&mut self, mut answer: Result<Written>) {
        let Some(mut flight) = self.flights.pop_front() else {
            return;
        };
        let mut may_have_arrived = false;
        let written = loop {
            let error = match answer {
                Ok(written) => {
                    self.backoff.succeeded();
                    break written;
                }
                Err(error) => error,
            };
            may_have_arrived |= error.kind() == ErrorKind::OutcomeUnknown;
            if !self.may_retry(&error, flight.opened) {
                let kind = if may_have_arrived { ErrorKind::OutcomeUnknown } else { error.kind() };
                break vec![Err(self.given_up(error).with_kind(kind)); flight.batch.records.len()];
            }
            self.backoff.pause_after(&error).await;
            answer = self.write_again(&mut flight.batch, error.kind()).await;
        };

        let mut written = written.into_iter();
        let mut results: Vec<_> = (flight.batch.records.into_iter())
            .map(|(shard, _)| match written.next() {
                Some(sequence) => sequence.map(|sequence| Receipt { shard, sequence }),
                None => Err(Error::new(ErrorKind::OutcomeUnknown, "the backend gave no answer")),
            })
            .collect();
        for (place, error) in flight.refused {
            results.insert(place, Err(error));
        }
        self.buffer.settle(results);
    }

    async fn write_again(&mut self, batch: &mut Batch, cause: ErrorKind) -> Result<Written> {
        batch.settled = batch.number - 1;
        if cause == ErrorKind::NotFound {
            self.router.forget();
            let records: Vec<_> = batch.records.iter().map(|(_, record)| record).collect();
            let shards = self.router.route(&mut *self.writer, records).await?;
            for (shard, (routed, _)) in shards.into_iter().zip(&mut batch.records) {
                *routed = shard?;
            }
        }
        self.writer.write(batch).await?.await
    }

    fn may_retry(&self, error: &Error, opened: Instant) -> bool {
        error.is_retryable() && opened.elapsed() < self.delivery_timeout
    }

    fn given_up(&self, error: Error) -> Error {
        match error.is_retryable() {
            true => error.context(format_args!("gave up after {:?}", self.delivery_timeout)),
            false => error,
        }
    }
}

async fn oldest_answer(flights: &mut VecDeque<Flight>) -> Option<Result<Written>> {
    Some((&mut flights.front_mut()?.answer).await)
}

/// However the task ends, nobody is left waiting for it.
impl Drop for Pump {
    fn drop(&mut self) {
        self.buffer.stop(
            &Error::new(
                ErrorKind::OutcomeUnknown,
                "the producer stopped before the server answered",
            ),
            &Error::new(ErrorKind::Closed, "the producer has stopped"),
        );
    }
}
