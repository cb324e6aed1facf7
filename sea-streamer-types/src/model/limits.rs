//! What names and numbers of shards may be.

use crate::{Error, Result, StreamName, model::stream::MAX_NAME_BYTES};

pub(crate) const MAX_SHARDS: u32 = 10_000;

/// The rules for stream and group names that hold on every backend.
pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    let problem = if name.is_empty() {
        "is empty".to_owned()
    } else if name.len() > MAX_NAME_BYTES {
        format!("is longer than {MAX_NAME_BYTES} bytes")
    } else if name.chars().any(char::is_control) {
        format!("{name:?} contains a control character")
    } else {
        return Ok(());
    };
    Err(Error::config(format!("the {what} name {problem}")))
}

pub(crate) fn check_shard_count(shards: u32) -> Result<()> {
    if (1..=MAX_SHARDS).contains(&shards) {
        return Ok(());
    }
    Err(Error::config(format!("a stream has from 1 to {MAX_SHARDS} shards, not {shards}")))
}

/// Refuses a stream that contradicts the user's `shards=`.
pub(crate) fn check_expected_shards(
    stream: &StreamName,
    actual: u32,
    expected: Option<u32>,
) -> Result<()> {
    match expected {
        Some(expected) if expected != actual => Err(Error::config(format!(
            "shards={expected} was given, but the stream has {actual}; leave the option out"
        ))
        .with_stream(stream)),
        _ => Ok(()),
    }
}
