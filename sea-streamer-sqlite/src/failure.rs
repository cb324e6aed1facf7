//! SQLite's errors, until they are worded.

use rusqlite::ErrorCode;
use sea_streamer_types::{Error, ErrorKind, Result};

pub(crate) type Outcome<T> = Result<T, Failure>;

#[derive(Debug)]
pub(crate) enum Failure {
    Sqlite(rusqlite::Error),
    Ours(Error),
}

impl From<rusqlite::Error> for Failure {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Ours(error)
    }
}

impl Failure {
    pub(crate) fn code(&self) -> Option<ErrorCode> {
        if let Self::Sqlite(error) = self { error.sqlite_error_code() } else { None }
    }

    pub(crate) fn is_busy(&self) -> bool {
        matches!(
            self.code(),
            Some(
                ErrorCode::DatabaseBusy
                    | ErrorCode::DatabaseLocked
                    | ErrorCode::FileLockingProtocolFailed
            )
        )
    }

    pub(crate) fn into_error(self) -> Error {
        let (kind, message) = match self.code() {
            _ if self.is_busy() => (
                ErrorKind::Unavailable,
                "another process held the database for longer than busy_timeout",
            ),
            Some(ErrorCode::DiskFull) => (ErrorKind::Backend, "the disk is full"),
            Some(ErrorCode::SystemIoFailure) => (ErrorKind::Backend, "the disk failed, or is full"),
            Some(ErrorCode::ReadOnly | ErrorCode::PermissionDenied) => {
                (ErrorKind::Unauthorized, "the file or its directory is read-only")
            }
            Some(ErrorCode::DatabaseCorrupt) => (ErrorKind::InvalidData, "the database is damaged"),
            _ => (ErrorKind::Backend, "SQLite failed"),
        };
        // Nothing was committed, and an operator can make room.
        let may_pass = kind == ErrorKind::Unavailable
            || matches!(self.code(), Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure));
        match self {
            Self::Sqlite(cause) => {
                Error::new(kind, message).with_retryable(may_pass).with_source(cause.to_string())
            }
            Self::Ours(error) => error,
        }
    }
}
