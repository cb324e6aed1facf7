use std::fmt;

use sea_streamer_types::{BoxError, Error, ErrorKind, internal::Outage};

/// Why a handler failed. `?` makes one from any error, and `.into()` from a text.
///
/// The call is [retried](crate::Processor::retries), unless the failure is [`permanent`](Self::permanent).
/// This library's own [`Error`] says for itself: it is an [`outage`](Self::outage) if it
/// [is retryable](Error::is_retryable) or its outcome is unknown, and otherwise permanent.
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
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Permanent,
    Outage,
    /// Of a codec's server. It is waited out even if the policy is to stop.
    CodecOutage,
    Unknown,
}

impl Failure {
    /// A failure that a retry would only repeat, so [`on_failure`](crate::Processor::on_failure) applies at once.
    pub fn permanent(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into(), kind: Kind::Permanent }
    }

    /// A failure that is no fault of the message, as when a database is down. The message is never skipped
    /// or dead-lettered for it: the call is repeated until it passes, unless the policy is to stop.
    pub fn outage(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into(), kind: Kind::Outage }
    }
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(cause: E) -> Self {
        let cause = cause.into();
        let kind = match cause.downcast_ref::<Error>() {
            _ if Outage::is_behind(&*cause) => Kind::CodecOutage,
            Some(error) if error.is_retryable() || error.kind() == ErrorKind::OutcomeUnknown => {
                Kind::Outage
            }
            Some(_) => Kind::Permanent,
            None => Kind::Unknown,
        };
        Self { cause, kind }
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
