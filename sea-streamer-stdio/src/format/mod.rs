mod json;
mod kcat;
mod log;
#[cfg(test)]
mod tests;

use std::str::FromStr;

use bytes::Bytes;
use sea_streamer_types::{
    Error, ErrorKind, Message, Record, Result, Sequence, ShardId, StreamName, Timestamp,
    backend::OptionValue,
};

/// No stream has a longer name. Consumers remember names, which could otherwise be as long as lines.
const MAX_NAME_BYTES: usize = 1024;

/// How a message is written as a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// The payload alone.
    Raw,
    /// `[timestamp | stream | sequence | shard] payload`, with further fields where needed.
    Log,
    /// One JSON object.
    Json,
    /// As `kcat -J` prints.
    Kcat,
}

impl Format {
    /// Appends one line for each message.
    #[doc(hidden)]
    pub fn write_lines(self, messages: &[Message], lines: &mut Vec<u8>) {
        let mut encoder = Encoder::new(self);
        for message in messages {
            let record = Record::from(message);
            encoder.write(
                message.shard_id(),
                message.sequence(),
                message.timestamp(),
                &record,
                lines,
            );
        }
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "raw" => Ok(Self::Raw),
            "log" => Ok(Self::Log),
            "json" => Ok(Self::Json),
            "kcat" => Ok(Self::Kcat),
            _ => Err(Error::new(
                ErrorKind::Config,
                format!("{text:?} is not one of raw, log, json, kcat"),
            )),
        }
    }
}

impl OptionValue for Format {
    fn parse(text: &str) -> Result<Self> {
        text.parse()
    }
}

/// What one line says. The record carries the stream, shard and timestamp if the line has them.
#[derive(Debug, PartialEq)]
pub(crate) struct Line {
    pub(crate) record: Record,
    pub(crate) sequence: Option<Sequence>,
}

impl Line {
    pub(crate) fn bare(payload: Bytes) -> Self {
        Self { record: Record::new(payload), sequence: None }
    }
}

pub(crate) struct Encoder {
    format: Format,
    log: log::Encoder,
}

impl Encoder {
    pub(crate) fn new(format: Format) -> Self {
        Self { format, log: log::Encoder::default() }
    }

    pub(crate) fn write(
        &mut self,
        shard: &ShardId,
        sequence: Sequence,
        timestamp: Timestamp,
        record: &Record,
        lines: &mut Vec<u8>,
    ) {
        match self.format {
            Format::Raw => lines.extend_from_slice(record.payload().unwrap_or_default()),
            Format::Log => self.log.write(shard, sequence, timestamp, record, lines),
            Format::Json => json::write(shard, sequence, timestamp, record, lines),
            Format::Kcat => kcat::write(shard, sequence, timestamp, record, lines),
        }
        lines.push(b'\n');
    }
}

pub(crate) struct Decoder {
    format: Format,
    log: log::Decoder,
    json: json::Decoder,
}

impl Decoder {
    pub(crate) fn new(format: Format) -> Self {
        Self { format, log: log::Decoder::default(), json: json::Decoder::default() }
    }

    /// Lines of these streams get clones of these very names, which compare and clone faster.
    pub(crate) fn expecting(mut self, streams: &[StreamName]) -> Self {
        self.log.expected = streams.to_vec();
        self
    }

    /// `line` comes without its line ending. An error is the problem in words.
    #[inline]
    pub(crate) fn read(&mut self, line: Bytes) -> Result<Line, String> {
        match self.format {
            Format::Raw => Ok(Line::bare(line)),
            Format::Log => self.log.read(line),
            Format::Json => self.json.read(&line),
            Format::Kcat => kcat::read(&line),
        }
    }
}

/// Remembers the last conversion, because neighbouring lines mostly share their stream and time.
struct Last<K, V>(Option<(K, V)>);

impl<K, V> Default for Last<K, V> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K, V> Last<K, V> {
    #[inline]
    fn get<Q>(&mut self, key: &Q, convert: impl FnOnce() -> V) -> &V
    where
        Q: ToOwned<Owned = K> + PartialEq + ?Sized,
        K: std::borrow::Borrow<Q>,
    {
        self.0.take_if(|(last, _)| (*last).borrow() != key);
        &self.0.get_or_insert_with(|| (key.to_owned(), convert())).1
    }
}

fn stream_name(text: &str) -> Option<StreamName> {
    let is_name = (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.chars().any(char::is_control);
    is_name.then(|| text.into())
}
