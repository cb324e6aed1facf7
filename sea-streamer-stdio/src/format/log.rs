//! `[timestamp | stream | sequence | shard | name=value …] payload`

use std::{borrow::Cow, io::Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use sea_streamer_types::{Header, Record, Sequence, ShardId, StreamName, Timestamp};

use super::{Last, Line, stream_name};

const ESCAPED_IN_FIELDS: &AsciiSet =
    &CONTROLS.add(b' ').add(b'%').add(b'=').add(b'|').add(b'[').add(b']');

/// Leaves out commas, quotes and spaces, which is what tells a header from JSON and from prose.
fn is_stream_char(c: char) -> bool {
    c.is_alphanumeric() || "._-:/{}@+#".contains(c)
}

#[derive(Default)]
pub(super) struct Encoder {
    time: Last<Timestamp, String>,
    stream: Last<StreamName, String>,
}

impl Encoder {
    pub(super) fn write(
        &mut self,
        shard: &ShardId,
        sequence: Sequence,
        timestamp: Timestamp,
        record: &Record,
        line: &mut Vec<u8>,
    ) {
        let time = self.time.get(&timestamp, || format!("[{timestamp} | ").replace('Z', ""));
        let stream = self.stream.get(shard.stream(), || escape_stream(shard.stream()) + " | ");
        let (mut digits, (major, minor)) = (itoa::Buffer::new(), sequence.parts());
        line.extend_from_slice(time.as_bytes());
        line.extend_from_slice(stream.as_bytes());
        line.extend_from_slice(digits.format(major).as_bytes());
        if sequence.as_u64().is_none() {
            line.push(b'-');
            line.extend_from_slice(digits.format(minor).as_bytes());
        }
        line.extend_from_slice(b" | ");
        line.extend_from_slice(digits.format(shard.index()).as_bytes());
        // Writing to a vector cannot fail.
        let escape = |bytes| percent_encode(bytes, ESCAPED_IN_FIELDS);
        if let Some(key) = record.key() {
            _ = write!(line, " | key={}", escape(key));
        }
        for header in record.headers() {
            _ = write!(line, " | header={}", escape(header.name().as_bytes()));
            if let Some(value) = header.value() {
                _ = write!(line, "={}", escape(value));
            }
        }
        match record.payload() {
            None => line.extend_from_slice(b" | payload=null] "),
            Some(text) if fits_on_a_line(text) => {
                line.extend_from_slice(b"] ");
                line.extend_from_slice(text);
            }
            Some(bytes) => _ = write!(line, " | payload=base64] {}", BASE64_STANDARD.encode(bytes)),
        }
    }
}

fn fits_on_a_line(payload: &[u8]) -> bool {
    // One pass without an early exit is vectorised, and settles nearly every payload.
    let is_plain = payload.iter().fold(true, |is_plain, &byte| is_plain & (byte as i8 >= 0x20));
    is_plain
        || memchr::memchr3(b'\n', b'\r', 0, payload).is_none() && str::from_utf8(payload).is_ok()
}

fn escape_stream(name: &str) -> String {
    let escape = |c: char| match is_stream_char(c) {
        true => c.to_string(),
        false => c.to_string().bytes().map(|byte| format!("%{byte:02X}")).collect(),
    };
    name.chars().map(escape).collect()
}

#[derive(Default)]
pub(super) struct Decoder {
    time: Last<String, Option<Timestamp>>,
    stream: Last<String, Option<StreamName>>,
    /// A header up to its sequence, and what that says.
    lead: Option<(Vec<u8>, Timestamp, StreamName)>,
    pub(super) expected: Vec<StreamName>,
}

enum Payload {
    Plain,
    Base64,
    Null,
}

impl Decoder {
    #[inline]
    pub(super) fn read(&mut self, mut line: Bytes) -> Result<Line, String> {
        if let Some((lead, time, stream)) = &self.lead
            && let Some((sequence, rest)) =
                line.strip_prefix(&lead[..]).and_then(|rest| number_before(rest, b" | "))
            && let Some((shard, text)) = number_before(rest, b"] ")
            && let Ok(shard) = shard.try_into()
        {
            line.advance(line.len() - text.len());
            let record =
                Record::new(line).with_timestamp(*time).with_stream(stream).with_shard(shard);
            return Ok(Line { record, sequence: Some(sequence.into()) });
        }
        self.read_in_full(line)
    }

    fn read_in_full(&mut self, line: Bytes) -> Result<Line, String> {
        let Some((mut parsed, payload, start)) = self.header(&line) else {
            return Ok(Line::bare(line));
        };
        if let (Some(time), Some(stream), Some(_), Some(bar)) = (
            parsed.record.timestamp(),
            parsed.record.stream(),
            parsed.sequence,
            memchr::memchr_iter(b'|', &line).nth(1),
        ) && line.get(bar + 1) == Some(&b' ')
        {
            let mut lead = self.lead.take().map(|(lead, ..)| lead).unwrap_or_default();
            line[..bar + 2].clone_into(&mut lead);
            self.lead = Some((lead, time, stream.clone()));
        }
        let text = line.slice(start..);
        parsed.record = match payload {
            Payload::Plain => parsed.record.with_payload(text),
            Payload::Base64 => parsed.record.with_payload(
                (BASE64_STANDARD.decode(text.trim_ascii()))
                    .map_err(|cause| format!("the payload is not base64: {cause}"))?,
            ),
            Payload::Null if text.trim_ascii().is_empty() => parsed.record,
            Payload::Null => return Err("text follows a header that says payload=null".into()),
        };
        Ok(parsed)
    }

    /// `None` if the line does not start with a header, and so is all payload.
    fn header(&mut self, line: &[u8]) -> Option<(Line, Payload, usize)> {
        let close = memchr::memchr(b']', line.strip_prefix(b"[")?)? + 1;
        let inside = str::from_utf8(&line[1..close]).ok()?;
        let start = match line.get(close + 1) {
            Some(b' ') => close + 2,
            // An editor may have trimmed the space, but `[true]` alone is JSON.
            None if inside.contains('|') => close + 1,
            _ => return None,
        };

        let mut fields = inside.split('|').map(str::trim_ascii).peekable();
        let mut record = Record::tombstone();
        let first = *fields.peek()?;
        let timestamp = *self.time.get(first, || timestamp(first));
        if let Some(timestamp) = timestamp {
            record = record.with_timestamp(timestamp);
            fields.next();
        } else if !can_lead(first) {
            return None;
        }

        let mut positional = || fields.next_if(|field| !field.contains('='));
        if let Some(field) = positional() {
            let known = |name: StreamName| {
                self.expected.iter().find(|known| **known == name).cloned().unwrap_or(name)
            };
            record =
                record.with_stream(self.stream.get(field, || stream(field).map(known)).as_ref()?);
        }
        let sequence = positional().map(str::parse).transpose().ok()?;
        if let Some(field) = positional() {
            record = record.with_shard(field.parse().ok()?);
        }

        let mut payload = Payload::Plain;
        let bytes = |text| Bytes::from(Cow::from(percent_decode_str(text)).into_owned());
        for field in fields {
            match field.split_once('=')? {
                ("key", key) if record.key().is_none() => record = record.with_key(bytes(key)),
                ("header", header) => {
                    let (name, value) =
                        header.split_once('=').map_or((header, None), |(n, v)| (n, Some(v)));
                    let name = percent_decode_str(name).decode_utf8().ok()?;
                    record = record.with_headers([Header::new(name, value.map(bytes))]);
                }
                ("payload", "base64") => payload = Payload::Base64,
                ("payload", "null") => payload = Payload::Null,
                _ => return None,
            }
        }
        Some((Line { record, sequence }, payload, start))
    }
}

/// The digits at the start, and what follows the `end` behind them.
#[inline]
fn number_before<'a, const N: usize>(text: &'a [u8], end: &[u8; N]) -> Option<(u64, &'a [u8])> {
    let digits = text.iter().take(19).take_while(|byte| byte.is_ascii_digit());
    let (number, length) = digits.fold((0, 0), |(number, length), digit| {
        (number * 10 + u64::from(digit - b'0'), length + 1)
    });
    Some((number, text[length..].strip_prefix(end).filter(|_| length > 0)?))
}

/// Only the form with a `T`: `[2022-01-01 09:30:00]` starts the lines of many ordinary logs.
fn timestamp(field: &str) -> Option<Timestamp> {
    let is_ours = field.as_bytes().get(10) == Some(&b'T') || field.ends_with("ms");
    is_ours.then(|| field.parse().ok())?
}

/// Whether this can be a stream with no timestamp before it. Numbers, times and dates cannot.
fn can_lead(field: &str) -> bool {
    let is_numeric = |c: char| c.is_ascii_digit() || ".:+-/".contains(c);
    let letters = field.chars().filter(|c| c.is_alphabetic()).count();
    let enough_letters = if field.starts_with(is_numeric) { 3 } else { 1 };
    letters >= enough_letters && !field.contains('=')
}

fn stream(field: &str) -> Option<StreamName> {
    if !field.chars().all(|c| is_stream_char(c) || c == '%') {
        return None;
    }
    stream_name(&percent_decode_str(field).decode_utf8().ok()?)
}
