//! The task that moves a producer's batches from its buffer to the backend, in order.

use std::{
    collections::VecDeque,
    iter::repeat,
    ops::Range,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use futures::future::{MaybeDone, maybe_done};
use tokio::time::Instant;

use super::{Receipt, buffer::Buffer, router::Router};
use crate::{
    Error, ErrorKind, ProducerOptions, Record, Result, ShardId,
    backend::{Batch, Pending, Writer, Written},
    runtime::retry::Backoff,
    telemetry::{self, Traffic},
};

pub(super) struct Pump {
    buffer: Arc<Buffer>,
    writer: Box<dyn Writer>,
    router: Router,
    traffic: Traffic,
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
    answer: MaybeDone<Pending>,
}

impl Pump {
    pub(super) fn new(
        buffer: Arc<Buffer>,
        writer: Box<dyn Writer>,
        router: Router,
        traffic: Traffic,
        options: &ProducerOptions,
    ) -> Self {
        Self {
            buffer,
            writer,
            router,
            traffic,
            delivery_timeout: options.delivery_timeout,
            flights: VecDeque::new(),
            launched: 0,
            backoff: Backoff::new("sending").reporting_to(&options.health),
        }
    }

    pub(super) async fn run(mut self) {
        loop {
            let has_room = self.flights.len() < self.writer.depth().max(1);
            tokio::select! {
                biased;
                Some(answer) = oldest_answer(&mut self.flights) => self.land(answer).await,
                Some((records, sent)) = self.buffer.take(), if has_room => {
                    self.launch(records, sent).await;
                }
                else => return self.writer.close().await,
            }
        }
    }

    async fn launch(&mut self, mut records: Vec<(ShardId, Record)>, sent: Range<Instant>) {
        let opened = sent.start;
        let refused = loop {
            let routing = self.router.route(&mut *self.writer, &mut records);
            match beside_oldest(&mut self.flights, routing).await {
                Ok(refused) => break refused,
                Err(error) if self.may_retry(&error, opened) => {
                    self.backoff.pause_after(&error).await
                }
                Err(error) => break (0..records.len()).zip(repeat(self.given_up(error))).collect(),
            }
        };
        if refused.len() == records.len() {
            self.land_all().await;
            return self.settle(refused.into_iter().map(|(_, error)| Err(error)).collect());
        }
        refused.iter().rev().for_each(|(place, _)| _ = records.remove(*place));
        self.launched += 1;
        let batch = Batch {
            number: self.launched,
            settled: self.launched - 1 - self.flights.len() as u64,
            records: Arc::new(records),
            closed: sent.end,
        };
        let started = beside_oldest(&mut self.flights, self.writer.write(&batch)).await;
        let failed_at_once = started.is_err();
        self.flights.push_back(Flight {
            batch,
            refused,
            opened,
            answer: started.map_or_else(|error| MaybeDone::Done(Err(error)), maybe_done),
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
                // An answer for a whole batch does not say which record is to blame.
                let count = flight.batch.records.len();
                let is_to_blame = error.is_bad_record() && count == 1;
                let error = self.given_up(error).with_kind(kind).with_bad_record(is_to_blame);
                break vec![Err(error); count];
            }
            self.backoff.pause_after(&error).await;
            answer = self.write_again(&mut flight.batch, error.kind()).await;
        };

        let confirmed =
            flight.batch.records.iter().zip(&written).filter(|(_, answer)| answer.is_ok());
        self.traffic.count(confirmed.map(|((shard, record), _)| (shard.stream(), record.size())));
        let mut written = written.into_iter();
        let mut results: Vec<_> = (flight.batch.records.iter())
            .map(|(shard, _)| match written.next() {
                Some(sequence) => {
                    sequence.map(|sequence| Receipt { shard: shard.clone(), sequence })
                }
                None => Err(Error::new(ErrorKind::OutcomeUnknown, "the backend gave no answer")),
            })
            .collect();
        for (place, error) in flight.refused {
            results.insert(place, Err(error));
        }
        self.settle(results);
    }

    fn settle(&self, results: Vec<Result<Receipt>>) {
        let errors = results.iter().filter_map(|result| result.as_ref().err());
        errors.for_each(|error| telemetry::ERRORS.count_error("sending", error));
        self.buffer.settle(results);
    }

    async fn write_again(&mut self, batch: &mut Batch, cause: ErrorKind) -> Result<Written> {
        batch.settled = batch.number - 1;
        if cause == ErrorKind::NotFound {
            self.router.forget();
            let records = Arc::make_mut(&mut batch.records);
            if let Some((_, error)) = self.router.route(&mut *self.writer, records).await?.pop() {
                return Err(error);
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
    let mut answer = Pin::new(&mut flights.front_mut()?.answer);
    answer.as_mut().await;
    answer.take_output()
}

/// The oldest flight has been polled, so it may hold a lock that `work` needs, as while it connects to
/// the node that it was redirected to. Left alone, it would never let go.
async fn beside_oldest<T>(flights: &mut VecDeque<Flight>, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    let Some(oldest) = flights.front_mut() else { return work.await };
    tokio::select! {
        biased;
        done = &mut work => done,
        () = &mut oldest.answer => work.await,
    }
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
