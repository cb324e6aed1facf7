//! What a deterministic simulation has to control, beyond Tokio's own clock.

use std::cell::Cell;

use crate::Timestamp;

thread_local! {
    static NOW: Cell<Option<Timestamp>> = const { Cell::new(None) };
}

/// While this thread has a time, [`Timestamp::now`] returns it, and calls that block run in place.
pub fn simulate(now: Option<Timestamp>) {
    NOW.set(now);
}

#[inline]
pub(crate) fn now() -> Option<Timestamp> {
    NOW.get()
}
