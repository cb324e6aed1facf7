//! What producers, consumers and tasks all start from.

use std::time::Duration;

use crate::{Result, StreamName, backend::Backend, model::limits::check_name};

pub(crate) const DEFAULT_CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

/// Refuses a name that is illegal, anywhere or on this backend.
pub fn check_stream(backend: &dyn Backend, stream: &StreamName) -> Result<()> {
    check_name("stream", stream)?;
    backend.check_stream(stream)
}
