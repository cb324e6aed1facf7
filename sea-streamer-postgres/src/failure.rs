//! The server's errors as ours.

use std::{error::Error as _, fmt, io};

use sea_streamer_types::{Error, ErrorKind};
use tokio_postgres::error::Severity;

/// The codes that our own functions raise.
pub(crate) const STREAM_IS_GONE: &str = "SS001";
pub(crate) const FENCED: &str = "SS002";
pub(crate) const COMMITS_ARE_LOST: &str = "SS003";
pub(crate) const OUT_OF_TURN: &str = "SS004";
pub(crate) const TAKEN_BY_ANOTHER: &str = "SS005";

pub(crate) const SAME_ROW_TWICE: &str = "21000";
pub(crate) const NO_RIGHT: &str = "42501";
pub(crate) const READ_ONLY: &str = "25006";

/// The SQLSTATE of a statement that the server has refused, and that so has had no effect.
#[derive(Debug)]
struct Refusal(String);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

pub(crate) fn code(error: &Error) -> Option<&str> {
    error.cause_as::<Refusal>().map(|refusal| refusal.0.as_str())
}

pub(crate) fn refusal(code: &str, words: String) -> Error {
    of_code(code).with_source(words).with_typed_cause(Refusal(code.to_owned()))
}

fn of_code(code: &str) -> Error {
    let kind = match (code.get(..2).unwrap_or(code), code) {
        ("28", _) => return Error::new(ErrorKind::Unauthorized, "the server refused the login"),
        (_, NO_RIGHT) => return Error::new(ErrorKind::Unauthorized, "the user lacks a right"),
        (_, STREAM_IS_GONE) => {
            return Error::new(ErrorKind::NotFound, "cannot write").with_retryable(true);
        }
        (_, "3D000" | "3F000" | "42P01") => ErrorKind::NotFound,
        // A failed connection, a deadlock, too few resources, a shutdown, a lock, a slot in use, a standby.
        ("08" | "40" | "53" | "57", _) | (_, "55P03" | "55006" | "25P03" | READ_ONLY) => {
            ErrorKind::Unavailable
        }
        (_, OUT_OF_TURN | TAKEN_BY_ANOTHER) => ErrorKind::Unavailable,
        // A key twice, a bad value, a constraint, a check option, a trigger's exception.
        ("21" | "22" | "23" | "44" | "P0", _) => ErrorKind::InvalidData,
        ("54", _) => ErrorKind::TooLarge,
        _ => ErrorKind::Backend,
    };
    Error::new(kind, "PostgreSQL refused")
}

pub(crate) fn broken(cause: impl ToString) -> Error {
    Error::new(ErrorKind::Unavailable, "the connection failed").with_source(cause.to_string())
}

fn words(error: &tokio_postgres::Error) -> String {
    error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
}

pub(crate) fn of(error: tokio_postgres::Error) -> Error {
    let Some(found) = error.as_db_error() else {
        let is_cut = error.is_closed() || error.source().is_some_and(|it| it.is::<io::Error>());
        return match is_cut {
            true => broken(words(&error)),
            false => Error::new(ErrorKind::Backend, "cannot talk to the server")
                .with_source(words(&error)),
        };
    };
    let said = [Some(found.message()), found.detail()]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join("; ");
    match found.parsed_severity() {
        Some(Severity::Error) => refusal(found.code().code(), said),
        // The session has ended, perhaps just after a commit.
        _ => of_code(found.code().code()).with_source(said),
    }
}

pub(crate) fn of_connecting(error: tokio_postgres::Error) -> Error {
    let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    if cause.and_then(sea_streamer_net::tls::refusal).is_some() {
        let message = "TLS failed; check sslmode=, sslrootcert=, the host's name and sslcert=";
        Error::new(ErrorKind::Unauthorized, message).with_source(words(&error))
    } else if cause.is_none() && error.as_db_error().is_none() && !error.is_closed() {
        Error::new(ErrorKind::Unauthorized, "cannot log in").with_source(words(&error))
    } else {
        of(error)
    }
}

/// For a statement that commits: without the server's own refusal, it may have.
pub(crate) fn in_doubt(error: Error) -> Error {
    if code(&error).is_some() {
        return error;
    }
    let doubt = Error::new(ErrorKind::OutcomeUnknown, "the server did not confirm a commit");
    let doubt = error.server().into_iter().fold(doubt, Error::with_server);
    doubt.with_source(error.detail().map_or_else(|| error.to_string(), str::to_owned))
}
