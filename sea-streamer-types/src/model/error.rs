use std::{fmt, sync::Arc};

use crate::{Loss, ShardId, StreamName};

/// The result of every fallible call in this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error, as handlers and codecs return them.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong. Whether to try again is a separate question: [`Error::is_retryable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URL, option or name is wrong, or options contradict each other.
    Config,
    /// The backend cannot do what was asked.
    Unsupported,
    /// A message or stored value is malformed, or the backend cannot carry it.
    InvalidData,
    /// A message is over a size limit.
    TooLarge,
    /// The server cannot be reached or cannot serve the request now. Nothing was written.
    Unavailable,
    /// The server refused the credentials, they do not allow the request, or the server's own
    /// certificate is not trusted.
    Unauthorized,
    /// The stream, shard or group does not exist.
    NotFound,
    /// The stream, or something with its name, exists already.
    AlreadyExists,
    /// The group has live members, which the request would disturb.
    GroupInUse,
    /// The write may or may not have happened.
    OutcomeUnknown,
    /// Messages were removed before they were read, or a position or checkpoint no longer refers to
    /// what it did. A consumer can go on.
    DataLoss,
    /// Another owner has taken over.
    Fenced,
    /// The producer or consumer has been closed, or its runtime has shut down.
    Closed,
    /// The process that read our output has gone.
    BrokenPipe,
    /// A processor's handler failed on a message, and the failure policy is to stop.
    Handler,
    /// Any other refusal or failure of the backend.
    Backend,
}

/// The one error type: a [kind](ErrorKind), the stream and server concerned, and the cause. It never
/// contains a secret.
///
/// A cause that is only words, such as the server's, is part of the message. An error value from a
/// handler, a step or a codec is the [source](std::error::Error::source), which `{:#}` and `{:?}` print
/// too. So a report that follows the sources shows each cause once.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    retryable: bool,
    bad_record: bool,
    unusable_stream: bool,
    stream: Option<StreamName>,
    server: Option<String>,
    loss: Option<(ShardId, Loss)>,
    cause: Option<Cause>,
    /// What the message already says, for a program to inspect.
    typed: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

#[derive(Clone)]
enum Cause {
    Words(String),
    Source(Arc<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// A new error. Only [`ErrorKind::Unavailable`] starts out retryable.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            retryable: kind == ErrorKind::Unavailable,
            bad_record: false,
            unusable_stream: false,
            stream: None,
            server: None,
            loss: None,
            cause: None,
            typed: None,
        }))
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    /// Sets whether the same call may succeed later, without doing anything twice.
    #[must_use]
    pub fn with_retryable(mut self, retryable: bool) -> Self {
        self.0.retryable = retryable;
        self
    }

    /// Sets whether a write has failed [because of its record](Self::is_bad_record).
    #[must_use]
    pub fn with_bad_record(mut self, bad_record: bool) -> Self {
        self.0.bad_record = bad_record;
        self
    }

    /// Names the stream concerned.
    #[must_use]
    pub fn with_stream(mut self, stream: &StreamName) -> Self {
        self.0.stream = Some(stream.clone());
        self
    }

    /// Names the server concerned. Leave credentials out.
    #[must_use]
    pub fn with_server(mut self, server: impl Into<String>) -> Self {
        self.0.server = Some(server.into());
        self
    }

    /// Attaches the cause.
    #[must_use]
    pub fn with_source(mut self, source: impl Into<BoxError>) -> Self {
        let source = source.into();
        let words = source.to_string();
        // The error that the standard library makes of a string has no type to ask for.
        let is_a_string = format!("{source:?}") == format!("{words:?}");
        self.0.cause =
            Some(if is_a_string { Cause::Words(words) } else { Cause::Source(source.into()) });
        self
    }

    /// Attaches a value for [`cause_as`](Self::cause_as) to find. It is not printed, so the message must say the same.
    #[must_use]
    pub fn with_typed_cause(
        mut self,
        cause: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        self.0.typed = Some(Arc::new(cause));
        self
    }

    /// Puts `context` before the message, and keeps everything else.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    pub(crate) fn with_unusable_stream(mut self, stream: &StreamName) -> Self {
        self.0.unusable_stream = true;
        self.with_stream(stream)
    }

    /// The stream, if a write has failed because that cannot be created or written at all.
    #[doc(hidden)]
    pub fn unusable_stream(&self) -> Option<&StreamName> {
        self.stream().filter(|_| self.0.unusable_stream)
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub(crate) fn with_loss(mut self, shard: &ShardId, loss: Loss) -> Self {
        self.0.loss = Some((shard.clone(), loss));
        self.with_stream(shard.stream())
    }

    /// For a reader's [`DataLoss`](ErrorKind::DataLoss): the shard, and what became of it.
    pub fn loss(&self) -> Option<(&ShardId, Loss)> {
        self.0.loss.as_ref().map(|(shard, loss)| (shard, *loss))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the same call may succeed later.
    pub fn is_retryable(&self) -> bool {
        self.0.retryable
    }

    /// Whether a write was refused for what a record holds, and would succeed without that record. Only
    /// such a failure of an output follows a processor's failure policy.
    pub fn is_bad_record(&self) -> bool {
        self.0.bad_record && !self.0.retryable
    }

    /// The cause, if it is only words: mostly the server's own.
    pub fn detail(&self) -> Option<&str> {
        match &self.0.cause {
            Some(Cause::Words(words)) => Some(words),
            _ => None,
        }
    }

    /// The nearest cause of this type, such as a [`BadLine`], a server's refusal or a handler's own error.
    pub fn cause_as<T: std::error::Error + 'static>(&self) -> Option<&T> {
        let first: &(dyn std::error::Error + 'static) = self;
        std::iter::successors(Some(first), |&error| error.source()).find_map(|error| {
            let typed = error.downcast_ref::<Self>().and_then(|ours| ours.0.typed.as_deref());
            typed.and_then(|typed| typed.downcast_ref()).or_else(|| error.downcast_ref())
        })
    }

    /// The stream concerned, if there is one.
    pub fn stream(&self) -> Option<&StreamName> {
        self.0.stream.as_ref()
    }

    /// The server concerned, as a URL without credentials.
    pub fn server(&self) -> Option<&str> {
        self.0.server.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        match &self.0.cause {
            Some(Cause::Words(words)) => write!(f, ": {words}")?,
            Some(Cause::Source(source)) if f.alternate() => write!(f, ": {source:#}")?,
            _ => {}
        }
        match (&self.0.stream, &self.0.server) {
            (Some(stream), Some(server)) => write!(f, " (stream {stream:?} on {server})"),
            (Some(stream), None) => write!(f, " (stream {stream:?})"),
            (None, Some(server)) => write!(f, " (on {server})"),
            (None, None) => Ok(()),
        }
    }
}

/// Readable, because `main` and `unwrap` print this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self:#}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0.cause {
            Some(Cause::Source(source)) => Some(&**source),
            _ => None,
        }
    }
}

/// The [cause](Error::cause_as) of an error that concerns one line of input. The next line can still be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("input line {number}")]
#[non_exhaustive]
pub struct BadLine {
    /// Counted from 1.
    pub number: u64,
}

impl BadLine {
    /// `error`, said of the line with this number.
    pub fn error(number: u64, error: Error) -> Error {
        let line = Self { number };
        error.context(line).with_typed_cause(line)
    }
}

#[cfg(test)]
mod tests {
    use std::{error::Error as _, num::ParseIntError};

    use super::*;

    /// What anyhow's `{:#}` prints.
    fn report(error: &Error) -> String {
        let first: &dyn std::error::Error = error;
        let chain = std::iter::successors(Some(first), |&error| error.source());
        chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
    }

    #[test]
    fn every_cause_is_printed_once() {
        let refused = Error::new(ErrorKind::Backend, "Redis refused").with_source("OOM \"full\"");
        assert_eq!(report(&refused), "Redis refused: OOM \"full\"");
        assert_eq!(
            (refused.to_string(), refused.detail()),
            (report(&refused), Some("OOM \"full\""))
        );

        let cause = "x".parse::<u8>().unwrap_err();
        let failed = Error::new(ErrorKind::Handler, "it failed").with_source(cause.clone());
        assert_eq!(report(&failed), format!("it failed: {cause}"));
        assert_eq!(format!("{failed:#}"), report(&failed));
        assert_eq!(failed.source().unwrap().downcast_ref::<ParseIntError>(), Some(&cause));
    }

    #[test]
    fn a_typed_cause_is_found_at_any_depth() {
        let cause = "x".parse::<u8>().unwrap_err();
        let inner = Error::new(ErrorKind::InvalidData, "no number").with_source(cause.clone());
        let outer =
            Error::new(ErrorKind::Handler, "it failed").with_source(BadLine::error(7, inner));
        assert_eq!(outer.cause_as::<BadLine>().map(|line| line.number), Some(7));
        assert_eq!(outer.cause_as::<ParseIntError>(), Some(&cause));
        assert_eq!(report(&outer), format!("it failed: input line 7: no number: {cause}"));
        assert_eq!(Error::config("input line 7").cause_as::<BadLine>(), None);
    }
}
