//! A step's periodic call.

use std::{marker::PhantomData, panic::AssertUnwindSafe};

use sea_streamer_types::{Bytes, Result, Timestamp};

use super::keyed::Loan;
use crate::topology::{
    Data, TypedRecord,
    expiry::Expiry,
    state::{Store, after},
};

/// What a [`Step`](super::Step) has of one task, during a [periodic call](super::Step::on_tick).
pub struct Tick<S, O> {
    pub(super) clock: Timestamp,
    pub(super) shard: u32,
    pub(super) store: Store,
    pub(super) expiry: Option<Expiry>,
    pub(super) outputs: Vec<TypedRecord<O>>,
    pub(super) loan: AssertUnwindSafe<Loan>,
    pub(super) state: PhantomData<fn() -> S>,
}

impl<S: Data, O> Tick<S, O> {
    /// The machine's clock, or the [test driver's](crate::topology::TestDriver::advance_clock).
    pub fn clock(&self) -> Timestamp {
        self.clock
    }

    /// The task's shard.
    pub fn shard(&self) -> u32 {
        self.shard
    }

    /// Up to `limit` of the task's keys with their state, in the order of their bytes, from the first or
    /// from `beyond` the one that is given.
    ///
    /// # Errors
    /// The state cannot be read, which stops the application.
    pub fn states(&mut self, beyond: Option<&[u8]>, limit: usize) -> Result<Vec<(Bytes, S)>> {
        let (store, (first, end)) = (&self.store, self.store.all_rows());
        let start = beyond.map_or(first.clone(), |key| after(&store.row(key)));
        self.loan.access(|loan| {
            let rows = loan.scan_live(self.expiry.as_ref(), start, &end, limit)?.into_iter();
            rows.map(|(row, state)| Ok((row.slice(first.len()..), store.decode(&state)?.0)))
                .collect()
        })
    }

    /// Deletes a key's state. Its timers, maps and lists stay.
    ///
    /// # Errors
    /// As for [`states`](Self::states).
    pub fn remove_state(&mut self, key: &[u8]) -> Result<()> {
        self.loan.access(|loan| loan.rows.delete(&self.store.row(key)))
    }

    /// Emits a record. By default it has no key, and the task's event time or else the clock's.
    pub fn send(&mut self, record: TypedRecord<O>) {
        self.outputs.push(record);
    }
}
