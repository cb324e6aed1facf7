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

/// The one error type: a [kind](ErrorKind), the stream and server concerned, and the server's own
/// words as its [source](std::error::Error::source). It never contains a secret.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    retryable: bool,
    stream: Option<StreamName>,
    server: Option<String>,
    loss: Option<(ShardId, Loss)>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// A new error. Only [`ErrorKind::Unavailable`] starts out retryable.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            retryable: kind == ErrorKind::Unavailable,
            stream: None,
            server: None,
            loss: None,
            source: None,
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
        self.0.source = Some(source.into().into());
        self
    }

    /// Puts `context` before the message, and keeps everything else.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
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

    /// The stream concerned, if there is one.
    pub fn stream(&self) -> Option<&StreamName> {
        self.0.stream.as_ref()
    }

    /// The server concerned, as a URL without credentials.
    pub fn server(&self) -> Option<&str> {
        self.0.server.as_deref()
    }
}

/// One complete line, the cause included, because most programs print nothing else.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        if let Some(source) = &self.0.source {
            write!(f, ": {source}")?;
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
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
