//! One object for each line.

use std::{collections::BTreeMap, fmt};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use sea_streamer_types::{Header, Record, Sequence, ShardId, Timestamp};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use super::{Line, stream_name};

const FIELDS: [&str; 7] = ["stream", "shard", "sequence", "timestamp", "key", "headers", "payload"];

#[derive(Serialize)]
struct Object<'a> {
    stream: &'a str,
    shard: u32,
    #[serde(serialize_with = "as_text")]
    sequence: Sequence,
    #[serde(serialize_with = "as_text")]
    timestamp: Timestamp,
    key: Option<Data<'a>>,
    headers: Vec<(&'a str, Option<Data<'a>>)>,
    payload: Option<Data<'a>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Data<'a> {
    Text(&'a str),
    Binary(Binary),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Binary {
    base64: String,
}

fn data(bytes: &[u8]) -> Data<'_> {
    let binary = |_| Data::Binary(Binary { base64: BASE64_STANDARD.encode(bytes) });
    str::from_utf8(bytes).map_or_else(binary, Data::Text)
}

fn as_text<S: Serializer>(value: &impl fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

pub(super) fn write(
    shard: &ShardId,
    sequence: Sequence,
    timestamp: Timestamp,
    record: &Record,
    line: &mut Vec<u8>,
) {
    let object = Object {
        stream: shard.stream(),
        shard: shard.index(),
        sequence,
        timestamp,
        key: record.key().map(data),
        headers: record.headers().iter().map(|h| (h.name(), h.value().map(data))).collect(),
        payload: record.payload().map(data),
    };
    // Neither these types nor a vector can fail.
    _ = serde_json::to_writer(line, &object);
}

#[derive(Default)]
pub(super) struct Decoder {
    has_warned: bool,
}

impl Decoder {
    pub(super) fn read(&mut self, line: &[u8]) -> Result<Line, String> {
        let object: BTreeMap<String, &RawValue> =
            serde_json::from_slice(line).map_err(|cause| {
                // The parser counts lines by itself, and has seen only this one.
                let cause = cause.to_string().replace(" at line 1 column", " at column");
                format!(
                    "not a JSON object: {cause}; the json format wants one record a line, so pass \
                     pretty-printed JSON through `jq -c .` (an array through `jq -c '.[]'`), and \
                     read CSV or other text with the raw format"
                )
            })?;
        let payload = object.get("payload").ok_or(
            "the object has no \"payload\" field; to send each line as it is, use the raw format",
        )?;
        if let Some(unknown) = object.keys().find(|name| !FIELDS.contains(&name.as_str()))
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!(
                "JSON field {unknown:?} is ignored; the fields are {}",
                FIELDS.join(", ")
            );
        }
        let field = |name| object.get(name).copied().filter(|value| value.get() != "null");
        let wrong = |name: &str, right: &str| format!("{name:?} must be {right}");

        let mut record = bytes(payload)?.map_or_else(Record::tombstone, Record::new);
        if let Some(key) = field("key").map(bytes).transpose()?.flatten() {
            record = record.with_key(key);
        }
        if let Some(value) = field("stream") {
            let stream = parse::<String>(value).and_then(|name| stream_name(&name));
            record = record.with_stream(stream.ok_or_else(|| wrong("stream", "a name"))?);
        }
        if let Some(value) = field("shard") {
            let shard = scalar(value).parse().map_err(|_| wrong("shard", "a whole number"))?;
            record = record.with_shard(shard);
        }
        if let Some(value) = field("timestamp") {
            let time =
                parse(value).map(Timestamp::from_millis).or_else(|| scalar(value).parse().ok());
            let right = "an RFC 3339 time, or a number of milliseconds since 1970";
            record = record.with_timestamp(time.ok_or_else(|| wrong("timestamp", right))?);
        }
        if let Some(value) = field("headers") {
            let pairs = parse::<Vec<(String, &RawValue)>>(value)
                .ok_or_else(|| wrong("headers", r#"a list of pairs, as in [["name","value"]]"#))?;
            for (name, value) in pairs {
                record = record.with_headers([Header::new(name, bytes(value)?)]);
            }
        }
        let sequence = field("sequence").map(|value| scalar(value).parse()).transpose();
        let sequence =
            sequence.map_err(|_| wrong("sequence", r#"like "42" or "1700000000000-3""#))?;
        Ok(Line { record, sequence })
    }
}

fn parse<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Option<T> {
    serde_json::from_str(value.get()).ok()
}

/// A string's content, or any other value as it was spelt.
fn scalar(value: &RawValue) -> String {
    parse(value).unwrap_or_else(|| value.get().to_owned())
}

/// A value that is neither text, null nor base64 stands for its own JSON.
fn bytes(value: &RawValue) -> Result<Option<Bytes>, String> {
    let text = value.get();
    Ok(Some(if text == "null" {
        return Ok(None);
    } else if text.starts_with('"') {
        parse::<String>(value).ok_or("a string has an escape that is not Unicode")?.into()
    } else if let Some(Binary { base64 }) = text.starts_with('{').then(|| parse(value)).flatten() {
        BASE64_STANDARD.decode(base64).map_err(|cause| format!("bad base64: {cause}"))?.into()
    } else {
        Bytes::copy_from_slice(text.as_bytes())
    }))
}
