//! The counts of one key's overlapping windows, in one row.
//!
//! A row and a timer for each window would be most of what a hopping count writes. A window is either in
//! here or has a row of its own, and gets that at the latest when it is about to close.

use sea_streamer_types::{Bytes, Result};
use serde::{Deserialize, Serialize};

use super::{Store, store::encode_row};
use crate::topology::Window;

/// A window's start and end, its count, and its latest record's time. A row has them in order.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct PackedCount(pub(crate) i64, pub(crate) i64, pub(crate) u64, pub(crate) i64);

impl PackedCount {
    pub(crate) fn window(self) -> Window {
        Window { start: self.0, end: self.1 }
    }

    /// The row that the window would have by itself. Only values of the first version are packed.
    pub(crate) fn to_row(self) -> Result<Bytes> {
        encode_row(1, &self.2, self.3)
    }
}

/// The windows in a packed row of the store `name`, each as its own row would be.
pub(crate) fn unpack_counts(name: &str, row: &[u8]) -> Result<Vec<(Window, Bytes)>> {
    let (counts, _): (Vec<PackedCount>, _) = Store::new(name).decode(row)?;
    counts.into_iter().map(|count| Ok((count.window(), count.to_row()?))).collect()
}
