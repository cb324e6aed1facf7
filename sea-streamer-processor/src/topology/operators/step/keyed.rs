//! What a step works with during one call.

use std::panic::AssertUnwindSafe;

use sea_streamer_types::{Error, Result, Timestamp};

use super::Timer;
use crate::topology::{
    Meta, TypedRecord,
    attempt::{catching, is_about_the_record},
    context::Context,
    expiry::Expiry,
    port::NodeId,
    state::{RowKey, Rows},
};

/// What a [`Step`](super::Step) has of one key, during one call.
pub struct Keyed<S, O> {
    /// The key's state. It is stored after the call, and `None` deletes it.
    pub state: Option<S>,
    pub(super) meta: Meta,
    pub(super) clock: Timestamp,
    pub(super) outputs: AssertUnwindSafe<Vec<TypedRecord<O>>>,
    /// Each with whether it is set or cancelled.
    pub(super) timers: Vec<(Timer, bool)>,
    pub(super) loan: AssertUnwindSafe<Loan>,
}

impl<S, O> Keyed<S, O> {
    /// The key, and the time of the record or the event-time timer. For a clock timer, that is event
    /// time, if there is any yet.
    pub fn meta(&self) -> &Meta {
        &self.meta
    }

    /// The machine's clock, or the [test driver's](crate::topology::TestDriver::advance_clock).
    pub fn clock(&self) -> Timestamp {
        self.clock
    }

    /// Emits a value with this key and time.
    pub fn emit(&mut self, value: O) {
        self.send(TypedRecord::new(value));
    }

    /// Emits a tombstone, or a value with a time, headers or a key of its own. Another key needs
    /// [`changes_keys`](super::StepSetup::changes_keys).
    pub fn send(&mut self, record: TypedRecord<O>) {
        self.outputs.push(record);
    }

    /// Sets a timer for this key, unless it has that very one.
    pub fn set_timer(&mut self, timer: Timer) {
        self.timers.push((timer, true));
    }

    /// Cancels a timer, if this key has it.
    pub fn cancel_timer(&mut self, timer: Timer) {
        self.timers.push((timer, false));
    }
}

/// The task's rows, which a call has for as long as it lasts. A borrow would need a lifetime in the step's
/// signatures.
#[derive(Default)]
pub(super) struct Loan {
    pub(super) step: NodeId,
    pub(super) rows: Rows,
    /// The event time by which rows have expired.
    pub(super) now: i64,
    /// The rows that need a timer, each with its time.
    pub(super) expiring: Vec<(Expiry, RowKey, i64)>,
    /// A failure of the stores, which is no fault of the record, whatever the step makes of it.
    fault: Option<Error>,
}

impl Loan {
    pub(super) fn new(step: NodeId, now: i64) -> AssertUnwindSafe<Self> {
        AssertUnwindSafe(Self { step, now, ..Self::default() })
    }

    pub(super) fn access<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        work(self).inspect_err(|error| {
            if !is_about_the_record(error) {
                self.fault.get_or_insert_with(|| error.clone());
            }
        })
    }

    /// Makes a `call` with the context's rows in the loan of `borrower`.
    pub(super) fn lend<B>(
        cx: &mut Context,
        borrower: &mut B,
        loan_of: impl Fn(&mut B) -> &mut Self,
        call: impl FnOnce(&mut B) -> Result<()>,
    ) -> Result<()> {
        std::mem::swap(&mut cx.rows, &mut loan_of(borrower).rows);
        let called = catching(|| call(borrower));
        let loan = loan_of(borrower);
        std::mem::swap(&mut cx.rows, &mut loan.rows);
        for (expiry, row, time) in loan.expiring.drain(..) {
            expiry.set_timer(cx, &row, time);
        }
        loan.fault.take().map_or(called, Err)
    }
}
