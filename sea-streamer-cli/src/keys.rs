//! Takes a message's key from its line. Each error is about one line, whose number the caller adds.

use std::collections::HashMap;

use sea_streamer::{Error, ErrorKind, Result};
use serde_json::value::RawValue;

fn invalid(problem: String) -> Error {
    Error::new(ErrorKind::InvalidData, problem)
}

/// What comes before the separator, and what comes after.
pub(crate) fn split_off_key<'a>(line: &'a [u8], separator: &str) -> Result<(&'a [u8], &'a [u8])> {
    let place = line.windows(separator.len()).position(|part| part == separator.as_bytes());
    let missing = || invalid(format!("it lacks the key separator {separator:?}"));
    place.map(|place| (&line[..place], &line[place + separator.len()..])).ok_or_else(missing)
}

/// A string's content, or any other value as it was spelt.
pub(crate) fn key_in(line: &[u8], field: &str) -> Result<String> {
    let object: HashMap<String, &RawValue> = serde_json::from_slice(line).map_err(|cause| {
        // The parser counts lines by itself, and has seen only this one.
        let cause = cause.to_string().replace(" line 1 column", " column");
        invalid(format!(
            "not a JSON object: {cause}; --key-field wants one record a line, so pass \
             pretty-printed JSON through `jq -c .` (an array through `jq -c '.[]'`), and for CSV \
             with the key first use --key-separator"
        ))
    })?;
    match object.get(field).map(|value| value.get()) {
        None => Err(invalid(format!(
            "the object has no top-level field {field:?}, and --key-field does not look into \
             nested objects"
        ))),
        Some("null") => Err(invalid(format!("the key field {field:?} is null"))),
        Some(value) => Ok(serde_json::from_str(value).unwrap_or_else(|_| value.to_owned())),
    }
}
