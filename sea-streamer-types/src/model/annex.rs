//! What one backend knows of a message beyond what all do.

use std::{any::Any, panic::AssertUnwindSafe, sync::Arc};

/// A value that travels with a message, and is no part of its content.
pub trait Annex: Any + Send + Sync {
    /// Passes the message's acknowledgement on to its source. It does not block.
    fn ack(&self) {}
}

/// An annex is only read, so a panic cannot leave it half changed.
pub(crate) struct Attached(pub(crate) AssertUnwindSafe<Arc<dyn Annex>>);

impl Clone for Attached {
    fn clone(&self) -> Self {
        Self(AssertUnwindSafe(self.0.0.clone()))
    }
}
