//! A record as a change to one row of a user's table.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    fmt,
};

use sea_streamer_types::{
    Error, ErrorKind, Record, Result, StreamName,
    backend::{Address, WriterSettings},
};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

/// Names the columns whose `null` is JSON's and not SQL's, as a JSON array.
pub const JSON_NULLS: &str = "cdc-json-nulls";

/// A name as SQL, whatever it has in it.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub fn bad_row(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, problem).with_bad_record(true)
}

pub fn no_such_table(table: &StreamName) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no table {table:?}; create it first"))
}

pub fn no_primary_key(table: &StreamName) -> Error {
    let message = format!("the table {table:?} has no primary key to tell its rows by; add one");
    Error::new(ErrorKind::Unsupported, message)
}

pub fn cannot_read(address: &Address, instead: &str) -> Error {
    let message = format!("{}:// is only written to; {instead}", address.url().scheme());
    Error::new(ErrorKind::Unsupported, message)
}

/// Which of the names that a session writes to are tables, and which streams.
pub struct Targets {
    tables: HashSet<StreamName>,
    /// For the session of a table sink, to which any other name is a table.
    streams: Option<HashSet<StreamName>>,
}

impl Targets {
    pub fn new(address: &Address, is_table_sink: bool, settings: &WriterSettings) -> Self {
        let named = settings.streams.iter().map(|(stream, _)| stream.clone());
        let streams = named.filter(|stream| !address.streams().contains(stream));
        Self {
            tables: settings.tables.iter().cloned().collect(),
            streams: is_table_sink.then(|| streams.collect()),
        }
    }

    pub fn has_tables(&self) -> bool {
        !self.tables.is_empty() || self.streams.is_some()
    }

    pub fn is_table(&self, name: &StreamName) -> bool {
        self.tables.contains(name) || self.streams.as_ref().is_some_and(|all| !all.contains(name))
    }
}

/// A table's columns and its primary key.
#[derive(PartialEq)]
pub struct Shape {
    pub names: Vec<String>,
    /// The places of the key's columns.
    pub key: Vec<usize>,
    places: HashMap<String, usize>,
}

pub struct Change<'a> {
    pub is_deletion: bool,
    /// For each column, its value as JSON if the record gives one. The key's are all there.
    pub values: Vec<Option<Cow<'a, str>>>,
}

impl Shape {
    pub fn new(names: Vec<String>, key: Vec<usize>) -> Self {
        Self { places: names.iter().cloned().zip(0..).collect(), names, key }
    }

    /// The primary key comes from the payload and, where that lacks it, from the record's key.
    pub fn change<'a>(&self, record: &'a Record) -> Result<Change<'a>> {
        let mut values = vec![None; self.names.len()];
        if let Some(payload) = record.payload() {
            let Members(members) = members(payload).map_err(|cause| {
                bad_row("the payload is not a JSON object").with_source(cause.to_string())
            })?;
            for (Name(name), value) in members {
                let place = self.places.get(&*name);
                let place =
                    place.ok_or_else(|| bad_row(format!("the table has no column {name:?}")))?;
                if values[*place].replace(Cow::Borrowed(value.get())).is_some() {
                    return Err(bad_row(format!("the row has {name:?} twice")));
                }
            }
        }
        for &place in &self.key {
            let name = &self.names[place];
            if values[place].is_none() {
                values[place] = record.key().and_then(|key| self.in_key(key, name));
            }
            if values[place].as_deref().is_none_or(|value| value == "null") {
                return Err(bad_row(format!(
                    "neither the payload nor the key has a value for {name:?}, which is in the primary key"
                )));
            }
        }
        Ok(Change { is_deletion: record.payload().is_none(), values })
    }

    /// A key is an object of columns or, if there is only one, its text.
    fn in_key<'a>(&self, key: &'a [u8], column: &str) -> Option<Cow<'a, str>> {
        match members(key) {
            Ok(Members(members)) => {
                let (_, value) = members.into_iter().find(|(Name(name), _)| name == column)?;
                Some(value.get().into())
            }
            Err(_) if self.key.len() == 1 => {
                serde_json::to_string(str::from_utf8(key).ok()?).ok().map(Cow::Owned)
            }
            Err(_) => None,
        }
    }
}

/// What a JSON string says, or else the JSON itself.
pub fn text_of(json: &str) -> Result<Cow<'_, str>> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        None => Ok(json.into()),
        Some(plain) if !plain.contains('\\') => Ok(plain.into()),
        Some(_) => serde_json::from_str(json)
            .map(Cow::Owned)
            .map_err(|cause| bad_row("a string is not Unicode").with_source(cause.to_string())),
    }
}

fn members(json: &[u8]) -> serde_json::Result<Members<'_>> {
    serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// Values stay text, so that no number loses a digit.
struct Members<'a>(Vec<(Name<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_primary_key_comes_from_the_payload_or_else_the_key() {
        let shape = Shape::new(vec!["id".into(), "n".into()], vec![0]);
        let id = |record: Record| {
            shape.change(&record).map(|it| it.values[0].clone().unwrap().into_owned())
        };
        assert_eq!(id(Record::new(r#"{"id":1.10}"#).with_key("2")).unwrap(), "1.10");
        assert_eq!(id(Record::new(r#"{"n":1}"#).with_key("a\"b")).unwrap(), r#""a\"b""#);
        assert_eq!(id(Record::tombstone().with_key(r#"{"id": 3}"#)).unwrap(), "3");
        for (record, words) in [
            (Record::tombstone(), "primary key"),
            (Record::tombstone().with_key(r#"{"other":3}"#), "primary key"),
            (Record::new(r#"{"id":null}"#), "primary key"),
            (Record::new(r#"{"id":1,"id":2}"#), "twice"),
            (Record::new(r#"{"id":1,"N":2}"#), "no column \"N\""),
            (Record::new("[1]"), "not a JSON object"),
        ] {
            let error = id(record).unwrap_err();
            assert!(error.is_bad_record() && error.to_string().contains(words), "{error}");
        }
    }
}
