use std::fmt;

use sea_streamer_types::{BoxError, Error, ErrorKind};

/// Why a handler failed. `?` makes one from any error, and `.into()` from a text.
///
/// The call is [retried](crate::Processor::retries), unless the failure is [`permanent`](Self::permanent).
/// This library's own [`Error`] says for itself: it is retried if it [is retryable](Error::is_retryable),
/// or if its outcome is unknown.
///
/// ```
/// # use sea_streamer_processor::{Emitter, Failure};
/// # use sea_streamer_types::Message;
/// async fn double(message: &Message, out: &mut Emitter) -> Result<(), Failure> {
///     let number: u32 = message.text()?.parse().map_err(Failure::permanent)?;
///     out.send((2 * number).to_string());
///     Ok(())
/// }
/// ```
// Not an alias of `BoxError`, with which the compiler cannot tell that a spawned `run` is `Send`.
pub struct Failure {
    pub(crate) cause: BoxError,
    pub(crate) is_permanent: bool,
}

impl Failure {
    /// A failure that a retry would only repeat, so [`on_failure`](crate::Processor::on_failure) applies at once.
    pub fn permanent(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into(), is_permanent: true }
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(cause: E) -> Self {
        let cause = cause.into();
        let is_permanent = cause.downcast_ref().is_some_and(|error: &Error| {
            !error.is_retryable() && error.kind() != ErrorKind::OutcomeUnknown
        });
        Self { cause, is_permanent }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.cause, f)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.cause, f)
    }
}
