//! `plain=`: entries for other programs to read, with nothing of ours in them.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use sea_streamer_types::{Error, ErrorKind, Record, Result, StreamName, backend::OptionValue};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::entry::RESERVED_FIELD;

/// What the fields of a plain entry are. A key still picks the shard, but is not written, nor is a timestamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Plain {
    /// The payload, and each header.
    Headers,
    /// The members of the payload, which is a JSON object. Headers are not written.
    Json,
}

impl OptionValue for Plain {
    fn parse(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "headers" => Ok(Self::Headers),
            "json" => Ok(Self::Json),
            _ => {
                Err(Error::new(ErrorKind::Config, format!("{text:?} is not one of headers, json")))
            }
        }
    }
}

/// Names and values in turn.
pub(crate) type Fields<'a> = Vec<Cow<'a, [u8]>>;

impl Plain {
    /// A repartitioning or a dead letter shares its connection with an output, and is read back whole.
    pub(crate) fn applies_to(self, stream: &StreamName, record: &Record) -> bool {
        let is_letter = record.headers().iter().any(|it| it.name() == "sea-streamer.origin.server");
        !is_letter && !stream.ends_with(".repartition")
    }

    pub(crate) fn fields<'a>(self, field: &'a str, record: &'a Record) -> Result<Fields<'a>> {
        let unfit =
            |problem: &str| Error::new(ErrorKind::InvalidData, format!("under plain=, {problem}"));
        let payload = record.payload().ok_or_else(|| unfit("an entry cannot be a tombstone"))?;
        let mut fields = Fields::new();
        if self == Self::Headers {
            fields.extend([field.as_bytes(), payload].map(Cow::from));
            for header in record.headers() {
                let name = header.name();
                let value = header
                    .value()
                    .ok_or_else(|| unfit(&format!("header {name:?} cannot be null")))?;
                if name == field {
                    return Err(unfit(&format!(
                        "header {name:?} would hide the payload; change field="
                    )));
                }
                fields.extend([name.as_bytes(), value].map(Cow::from));
            }
        } else {
            let mut reader = serde_json::Deserializer::from_slice(payload);
            let read = reader.deserialize_map(Members(&mut fields)).and_then(|()| reader.end());
            read.map_err(|cause| {
                unfit("the payload must be a JSON object").with_source(cause.to_string())
            })?;
        }
        if fields.is_empty() {
            return Err(unfit("an entry needs a field, and the object is empty"));
        } else if fields.iter().step_by(2).any(|name| **name == *RESERVED_FIELD.as_bytes()) {
            return Err(unfit(&format!("the name {RESERVED_FIELD:?} is reserved")));
        }
        Ok(fields)
    }
}

/// A map would lose order and repeats.
struct Members<'a, 'b>(&'b mut Fields<'a>);

impl<'a> Visitor<'a> for Members<'a, '_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some((name, value)) = members.next_entry::<String, &RawValue>()? {
            self.0.extend([name.into_bytes().into(), content(value.get())]);
        }
        Ok(())
    }
}

/// A string's content, the bytes in `{"base64":…}`, or any other value as it was spelt.
fn content(json: &str) -> Cow<'_, [u8]> {
    let text = |json| serde_json::from_str::<String>(json).ok();
    let binary = || {
        BASE64_STANDARD.decode(text(json.strip_prefix(r#"{"base64":"#)?.strip_suffix('}')?)?).ok()
    };
    let text = json.starts_with('"').then(|| text(json)).flatten();
    text.map(String::into_bytes).or_else(binary).map_or(json.as_bytes().into(), Cow::from)
}
