//! What ties a message to the reading that it came from.

use std::{
    num::NonZeroU32,
    sync::atomic::{AtomicU64, Ordering},
};

/// Names one stretch of reading by one consumer. A seek or a change of owner begins another, which
/// makes the acknowledgements of earlier messages void.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(u64);

impl Epoch {
    pub(crate) fn fresh() -> Self {
        static LAST: AtomicU64 = AtomicU64::new(0);
        Self(LAST.fetch_add(1, Ordering::Relaxed) + 1)
    }
}

/// What a message carries so that its acknowledgement needs no search.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ticket {
    pub(crate) epoch: Epoch,
    pub(crate) number: u64,
    /// These two come from the cursor before the message, so that `Cursor::after` can go on from it.
    pub(crate) ordinal: Option<u64>,
    pub(crate) identity: Option<NonZeroU32>,
}
