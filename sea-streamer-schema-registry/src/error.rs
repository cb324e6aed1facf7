use std::fmt::Display;

use sea_streamer_types::{Error, ErrorKind};

/// What a registry's codec has failed for. [`Error::cause_as`] finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SchemaError {
    /// The message has no schema's ID, before its payload or in a header.
    #[error("it is not framed for a Schema Registry")]
    NotFramed,
    /// The registry has no schema with the message's ID.
    #[error("unknown schema ID")]
    UnknownId,
    /// The registry lacks a subject, or that lacks the schema or version.
    #[error("unknown subject or version")]
    UnknownSubject,
    /// The message's schema cannot be read as the codec's, or the registry will not have the codec's follow its subject's.
    #[error("incompatible schema")]
    Incompatible,
    /// A schema is not valid.
    #[error("invalid schema")]
    InvalidSchema,
}

impl SchemaError {
    pub(crate) fn because(self, detail: impl Display) -> Error {
        let kind = match self {
            Self::UnknownId | Self::UnknownSubject => ErrorKind::NotFound,
            _ => ErrorKind::InvalidData,
        };
        Error::new(kind, format!("{self}: {}", brief(detail))).with_typed_cause(self)
    }
}

/// A value that does not fit its schema.
pub(crate) fn misfit(cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidData, brief(cause))
}

pub(crate) fn wrong(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}

/// Libraries and registries quote whole schemas.
pub(crate) fn brief(words: impl Display) -> String {
    let words = words.to_string();
    words.char_indices().nth(500).map_or(words.clone(), |(end, _)| format!("{}…", &words[..end]))
}
