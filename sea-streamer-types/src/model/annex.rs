//! What one backend knows of a message beyond what all do.

use std::{any::Any, panic::AssertUnwindSafe, sync::Arc};

use crate::Message;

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

impl Message {
    #[doc(hidden)]
    #[must_use]
    pub fn with_annex(mut self, annex: impl Annex) -> Self {
        self.annex = Some(Attached(AssertUnwindSafe(Arc::new(annex))));
        self
    }

    #[doc(hidden)]
    pub fn annex<T: Annex>(&self) -> Option<&T> {
        let annex: &dyn Any = &*self.annex.as_ref()?.0.0;
        annex.downcast_ref()
    }
}
