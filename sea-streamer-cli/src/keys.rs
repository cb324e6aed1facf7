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
pub(crate) fn as_text(json: &str) -> String {
    serde_json::from_str(json).unwrap_or_else(|_| json.to_owned())
}

/// The field's JSON. `None` for null, or for a path through a null.
pub(crate) fn key_in<'a>(line: &'a [u8], field: &str) -> Result<Option<&'a str>> {
    let object: Object = serde_json::from_slice(line).map_err(|cause| {
        // The parser counts lines by itself, and has seen only this one.
        let cause = cause.to_string().replace(" line 1 column", " column");
        invalid(format!(
            "not a JSON object: {cause}; --key-field wants one record a line, so pass \
             pretty-printed JSON through `jq -c .` (an array through `jq -c '.[]'`), and read CSV \
             with --format csv"
        ))
    })?;
    let found = match field.strip_prefix('/').filter(|_| !object.contains_key(field)) {
        Some(pointer) => {
            let mut names =
                pointer.split('/').map(|name| name.replace("~1", "/").replace("~0", "~"));
            let first = names.next().and_then(|name| object.get(&name).copied());
            names.fold(first, |value, name| member(value?, &name))
        }
        None => by_dots(&|name| object.get(name).copied(), field),
    };
    match found.map(RawValue::get) {
        None => Err(invalid(format!("the object has no field {field:?}"))),
        Some("null") => Ok(None),
        value => Ok(value),
    }
}

type Object<'a> = HashMap<String, &'a RawValue>;

/// A field of an object, or an item of an array by its number.
fn member<'a>(value: &'a RawValue, name: &str) -> Option<&'a RawValue> {
    match value.get() {
        "null" => Some(value),
        json if json.starts_with('[') => serde_json::from_str::<Vec<&RawValue>>(json)
            .ok()?
            .get(name.parse::<usize>().ok()?)
            .copied(),
        json => serde_json::from_str::<Object>(json).ok()?.remove(name),
    }
}

/// At each level, the longest name that is there wins.
fn by_dots<'a>(get: &dyn Fn(&str) -> Option<&'a RawValue>, path: &str) -> Option<&'a RawValue> {
    get(path).or_else(|| {
        let mut dots = path.rmatch_indices('.');
        let (inner, rest) =
            dots.find_map(|(dot, _)| Some((get(&path[..dot])?, &path[dot + 1..])))?;
        by_dots(&|name| member(inner, name), rest)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_with_the_very_name_wins_over_a_path() {
        let line = br#"{"a":{"b":1.50,"c.d":"x","e":[7,8],"f/g":9},"a.e":"flat","/a/e":"slash","none":null}"#;
        for (field, key) in [
            ("a.b", Some("1.50")),
            ("/a/b", Some("1.50")),
            ("a.c.d", Some("x")),
            ("a.e", Some("flat")),
            ("/a/e", Some("slash")),
            ("/a/e/1", Some("8")),
            ("/a/f~1g", Some("9")),
            ("none.id", None),
            ("/none/id", None),
        ] {
            assert_eq!(key_in(line, field).unwrap().map(as_text).as_deref(), key, "{field}");
        }
        for field in ["b", "a.z", "a.b.c", "/a/e/2", "/", ""] {
            assert!(
                key_in(line, field).unwrap_err().to_string().contains("has no field"),
                "{field}"
            );
        }
    }
}
