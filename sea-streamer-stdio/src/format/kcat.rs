//! The lines of `kcat -J`. They are JSON, except that a string may hold bytes that are not UTF-8.

use std::{fmt, io::Write};

use bytes::Bytes;
use sea_streamer_types::{Header, Record, Sequence, ShardId, Timestamp};
use serde::{Deserialize, Deserializer, de::Visitor};
use serde_json::Value;

use super::{Line, stream_name};

/// `tstype` and `broker` are not known here. They have what kcat gives for a sender's time, and for no broker.
pub(super) fn write(
    shard: &ShardId,
    sequence: Sequence,
    timestamp: Timestamp,
    record: &Record,
    line: &mut Vec<u8>,
) {
    let offset = sequence.as_u64().map_or_else(|| format!("\"{sequence}\""), |it| it.to_string());
    let (partition, millis) = (shard.index(), timestamp.as_millis());
    write_text(r#"{"topic":"#, Some(shard.stream().as_bytes()), line);
    _ = write!(
        line,
        r#","partition":{partition},"offset":{offset},"tstype":"create","ts":{millis},"broker":-1"#
    );
    for (place, header) in record.headers().iter().enumerate() {
        write_text(
            if place == 0 { r#","headers":["# } else { "," },
            Some(header.name().as_bytes()),
            line,
        );
        write_text(",", header.value(), line);
    }
    write_text(
        if record.headers().is_empty() { r#","key":"# } else { r#"],"key":"# },
        record.key(),
        line,
    );
    write_text(r#","payload":"#, record.payload(), line);
    line.push(b'}');
}

fn write_text(before: &str, bytes: Option<&[u8]>, line: &mut Vec<u8>) {
    line.extend_from_slice(before.as_bytes());
    let Some(bytes) = bytes else { return line.extend_from_slice(b"null") };
    line.push(b'"');
    for chunk in bytes.utf8_chunks() {
        let start = line.len();
        // Neither text nor a vector can fail.
        _ = serde_json::to_writer(&mut *line, chunk.valid());
        _ = (line.pop(), line.remove(start));
        line.extend_from_slice(chunk.invalid());
    }
    line.push(b'"');
}

#[derive(Deserialize)]
struct Object {
    topic: Option<String>,
    partition: Option<u32>,
    offset: Option<Value>,
    ts: Option<i64>,
    #[serde(default)]
    headers: Vec<Option<Text>>,
    key: Option<Text>,
    /// It may be null, but not missing.
    #[serde(deserialize_with = "Option::deserialize")]
    payload: Option<Text>,
}

struct Text(Bytes);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(Text(Bytes::new()))
    }
}

impl Visitor<'_> for Text {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self, E> {
        Ok(Self(Bytes::copy_from_slice(bytes)))
    }
}

pub(super) fn read(line: &[u8]) -> Result<Line, String> {
    let object: Object = serde_json::from_slice(line).map_err(|cause| {
        // The parser counts lines by itself, and has seen only this one.
        let cause = cause.to_string().replace(" at line 1 column", " at column");
        format!("not a line of `kcat -J` without -s: {cause}")
    })?;
    let mut record =
        object.payload.map_or_else(Record::tombstone, |Text(bytes)| Record::new(bytes));
    record = object.key.into_iter().fold(record, |record, Text(key)| record.with_key(key));
    record = object.partition.into_iter().fold(record, Record::with_shard);
    // Kafka has -1 for no time.
    let time = object.ts.filter(|millis| *millis != -1).map(Timestamp::from_millis);
    record = time.into_iter().fold(record, Record::with_timestamp);
    if let Some(topic) = object.topic {
        record = record.with_stream(stream_name(&topic).ok_or("\"topic\" must be a name")?);
    }
    let mut headers = object.headers.into_iter();
    while let Some(name) = headers.next() {
        let name = name.and_then(|Text(name)| String::from_utf8(name.into()).ok());
        let (name, value) =
            name.zip(headers.next()).ok_or("\"headers\" must be names and values in turn")?;
        record = record.with_headers([Header::new(name, value.map(|Text(value)| value))]);
    }
    let offset = object.offset.map(|offset| offset.to_string().trim_matches('"').parse());
    let sequence = offset.transpose().map_err(|_| "\"offset\" must be a sequence")?;
    Ok(Line { record, sequence })
}
