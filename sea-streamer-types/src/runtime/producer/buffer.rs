//! The send buffer: records go in one at a time and come out in batches.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use metrics::Histogram;
use parking_lot::{Mutex, MutexGuard};
use tokio::{sync::Notify, time::Instant};

use super::{Delivery, Receipt, delivery::Outcome, failures::Failures};
use crate::{
    Error, ProducerOptions, Record, Result, ShardId,
    runtime::health::HealthReporter,
    telemetry::{self, Labels, Level},
};

const BATCH_RECORDS: usize = 1000;
const BATCH_BYTES: usize = 1 << 20;

pub(super) struct Buffer {
    capacity: usize,
    state: Mutex<State>,
    pub(super) failures: Arc<Mutex<Failures>>,
    filled: Notify,
    drained: Notify,
    reporter: HealthReporter,
    level: Level,
    send_time: Histogram,
}

#[derive(Default)]
struct State {
    /// Every batch without an outcome, oldest first. The first `taken` are with the pump.
    batches: VecDeque<Slot>,
    taken: usize,
    bytes: usize,
    newest: u64,
    abandoned: bool,
    stopped: Option<Error>,
}

struct Slot {
    records: Vec<(ShardId, Record)>,
    count: usize,
    bytes: usize,
    opened: Instant,
    outcome: Arc<Outcome>,
}

/// The right to add one record. It holds the buffer's lock.
pub(super) struct Room<'a> {
    buffer: &'a Buffer,
    state: MutexGuard<'a, State>,
}

impl Room<'_> {
    #[inline]
    pub(super) fn push(self, shard: ShardId, record: Record) -> Delivery {
        let (Self { buffer, mut state }, bytes) = (self, record.content.footprint());
        state.bytes += bytes;
        let pump_is_idle = state.batches.len() == state.taken;
        let has_room = |slot: &Slot| slot.count < BATCH_RECORDS && slot.bytes < BATCH_BYTES;
        if pump_is_idle || !state.batches.back().is_some_and(has_room) {
            buffer.open_slot(&mut state);
        }
        let last = state.batches.len() - 1;
        let slot = &mut state.batches[last];
        let delivery = Delivery::new(slot.outcome.clone(), slot.count);
        slot.records.push((shard, record));
        slot.count += 1;
        slot.bytes += bytes;
        drop(state);
        if pump_is_idle {
            buffer.filled.notify_one();
        }
        delivery
    }
}

impl Buffer {
    pub(super) fn new(options: &ProducerOptions, labels: &Labels<'_>) -> Self {
        Self {
            capacity: options.buffer,
            state: Mutex::default(),
            failures: Arc::default(),
            filled: Notify::new(),
            drained: Notify::new(),
            reporter: HealthReporter::helper(&options.health),
            level: telemetry::SEND_BUFFER.level(labels),
            send_time: telemetry::SEND_TIME.histogram(labels),
        }
    }

    /// Any room admits a record of any size, so a large one is neither starved nor stuck.
    /// `is_promised` is for a sink that has already said that it is ready.
    #[inline]
    pub(super) fn try_room(&self, is_promised: bool) -> Result<Option<Room<'_>>> {
        let state = self.state.lock();
        match &state.stopped {
            Some(error) => Err(error.clone()),
            None => Ok((state.bytes < self.capacity || is_promised)
                .then_some(Room { buffer: self, state })),
        }
    }

    fn open_slot(&self, state: &mut State) {
        // Behind a full batch, this one is likely to fill too.
        let full = state.batches.back().filter(|_| state.batches.len() > state.taken);
        let records = Vec::with_capacity(full.map_or(0, |full| full.count));
        state.newest += 1;
        let outcome = Outcome::new(state.newest, self.failures.clone());
        state.batches.push_back(Slot {
            records,
            count: 0,
            bytes: 0,
            opened: Instant::now(),
            outcome,
        });
        self.show(state);
    }

    fn show(&self, state: &State) {
        self.reporter.waiting_since(state.batches.front().map(|oldest| oldest.opened));
        self.level.set(state.bytes as u64);
    }

    /// The next batch and a span in which its records were sent; `None` once no more can come. Cancel-safe.
    pub(super) async fn take(&self) -> Option<(Vec<(ShardId, Record)>, Range<Instant>)> {
        loop {
            {
                let state = &mut *self.state.lock();
                if let Some(slot) = state.batches.get_mut(state.taken) {
                    state.taken += 1;
                    let (records, opened) = (std::mem::take(&mut slot.records), slot.opened);
                    let closed = state
                        .batches
                        .get(state.taken)
                        .map_or_else(Instant::now, |next| next.opened);
                    self.show(state);
                    return Some((records, opened..closed));
                }
                if state.abandoned {
                    return None;
                }
            }
            self.filled.notified().await;
        }
    }

    /// Gives the oldest batch its outcome and frees its room.
    pub(super) fn settle(&self, results: Vec<Result<Receipt>>) {
        let mut state = self.state.lock();
        let slot = state.batches.pop_front();
        if let Some(slot) = &slot {
            state.taken -= 1;
            state.bytes -= slot.bytes;
            self.send_time.record(slot.opened.elapsed());
            slot.outcome.publish(results);
        }
        self.show(&state);
        drop(state);
        self.drained.notify_waiters();
    }

    /// Fails everything that is unconfirmed, and all later sends.
    pub(super) fn stop(&self, in_flight: &Error, unsent: &Error) {
        let mut state = self.state.lock();
        let taken = std::mem::take(&mut state.taken);
        for (place, slot) in state.batches.drain(..).enumerate() {
            let error = if place < taken { in_flight } else { unsent };
            slot.outcome.publish(vec![Err(error.clone()); slot.count]);
        }
        state.bytes = 0;
        state.stopped = Some(unsent.clone());
        self.show(&state);
        drop(state);
        self.drained.notify_waiters();
    }

    /// Lets the pump end once it has sent what is here.
    pub(super) fn abandon(&self) {
        self.state.lock().abandoned = true;
        self.filled.notify_one();
    }

    pub(super) fn unconfirmed(&self) -> u64 {
        self.state.lock().batches.iter().map(|slot| slot.count as u64).sum()
    }

    pub(super) async fn room(&self) {
        self.wait(|state| state.bytes < self.capacity).await;
    }

    /// Waits for the outcome of everything sent before the call.
    pub(super) async fn flush(&self) -> Result<()> {
        let newest = self.state.lock().newest;
        self.wait(|state| state.batches.front().is_none_or(|slot| slot.outcome.batch > newest))
            .await;
        self.failures.lock().check()
    }

    async fn wait(&self, done: impl Fn(&State) -> bool) {
        loop {
            let drained = self.drained.notified();
            if done(&self.state.lock()) {
                return;
            }
            drained.await;
        }
    }
}
