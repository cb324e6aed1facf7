//! Messages as stream entries.
//!
//! The reserved field is the version `1`, then any of `;t` MILLIS, `;k` BYTES, `;h` BYTES with
//! `=` BYTES unless the value is null, and `;n` for a null payload. BYTES is a length, `:` and data.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes};
use sea_streamer_types::{
    Error, ErrorKind, Header, Message, Record, Result, Sequence, ShardId, StreamName, Timestamp,
    internal::Annex,
};

use crate::{
    RedisOptions,
    plain::Fields,
    wire::{self, Reply, Token, lossy, parse_id, unexpected},
};

pub(crate) const RESERVED_FIELD: &str = "sea-streamer";
const VERSION: u64 = 1;

/// Divides records into the fields of an entry.
pub(crate) struct Encoder {
    field: String,
    extras: Vec<u8>,
}

impl Encoder {
    pub(crate) fn new(field: &str) -> Self {
        Self { field: field.to_owned(), extras: Vec::new() }
    }

    pub(crate) fn field(&self) -> &str {
        &self.field
    }

    /// The payload's field, the payload, and the reserved field's value, which is empty if there is none.
    #[inline]
    pub(crate) fn parts<'a>(&'a mut self, record: &'a Record) -> (&'a [u8], &'a [u8], &'a [u8]) {
        self.extras.clear();
        write_extras(record, &mut self.extras);
        (self.field.as_bytes(), record.payload().unwrap_or_default(), &self.extras)
    }
}

/// The ID and the fields of an entry that is not in our own form: a mirror's, or a plain one.
#[inline]
pub(crate) fn spelt_out<'a>(
    options: &'a RedisOptions,
    stream: &StreamName,
    record: &'a Record,
) -> Result<Option<(&'a [u8], Fields<'a>)>> {
    let plain = options.plain.filter(|plain| plain.applies_to(stream, record));
    match (plain, record.original()) {
        (Some(plain), _) => Ok(Some((b"*", plain.fields(&options.field, record)?))),
        (None, Some(original)) => {
            let mut texts = texts(original);
            Ok(texts.next().map(|id| (id, texts.map(Into::into).collect())))
        }
        (None, None) => Ok(None),
    }
}

/// An entry's ID, and then its names and values.
fn texts(encoded: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut scanner = wire::Scanner { rest: encoded };
    std::iter::from_fn(move || scanner.token().ok()).filter_map(|token| match token {
        Token::Text(text) => Some(text),
        _ => None,
    })
}

fn write_extras(record: &Record, out: &mut Vec<u8>) {
    let is_plain =
        record.timestamp().is_none() && record.key().is_none() && record.headers().is_empty();
    if is_plain && record.payload().is_some() {
        return;
    }
    let sized = |out: &mut Vec<u8>, tag: &str, bytes: &[u8]| {
        out.extend_from_slice(tag.as_bytes());
        out.extend_from_slice(itoa::Buffer::new().format(bytes.len()).as_bytes());
        out.push(b':');
        out.extend_from_slice(bytes);
    };
    out.extend_from_slice(itoa::Buffer::new().format(VERSION).as_bytes());
    if let Some(timestamp) = record.timestamp() {
        out.extend_from_slice(b";t");
        out.extend_from_slice(itoa::Buffer::new().format(timestamp.as_millis()).as_bytes());
    }
    if let Some(key) = record.key() {
        sized(out, ";k", key);
    }
    for header in record.headers() {
        sized(out, ";h", header.name().as_bytes());
        header.value().into_iter().for_each(|value| sized(out, "=", value));
    }
    if record.payload().is_none() {
        out.extend_from_slice(b";n");
    }
}

/// Takes bytes off the front of the reserved field.
struct Scanner(Bytes);

impl Scanner {
    fn tag(&mut self, tag: &[u8]) -> bool {
        self.0.starts_with(tag).then(|| self.0.advance(tag.len())).is_some()
    }

    fn number<T: std::str::FromStr>(&mut self) -> Option<T> {
        let length = self.0.iter().take_while(|b| b.is_ascii_digit() || **b == b'-').count();
        let number = str::from_utf8(&self.0[..length]).ok()?.parse().ok();
        self.0.advance(length);
        number
    }

    fn sized(&mut self) -> Option<Bytes> {
        let length: usize = self.number()?;
        (self.tag(b":") && length <= self.0.len()).then(|| self.0.split_to(length))
    }

    /// The record without its payload, and whether that is null.
    fn extras(&mut self) -> Option<(Record, bool)> {
        let (mut record, mut is_null) = (Record::tombstone(), false);
        while !self.0.is_empty() {
            if self.tag(b";t") {
                record = record.with_timestamp(Timestamp::from_millis(self.number()?));
            } else if self.tag(b";k") {
                record = record.with_key(self.sized()?);
            } else if self.tag(b";h") {
                let name = String::from_utf8(self.sized()?.into()).ok()?;
                let value = if self.tag(b"=") { Some(self.sized()?) } else { None };
                record = record.with_headers([Header::new(name, value)]);
            } else {
                is_null = self.tag(b";n").then_some(true)?;
            }
        }
        Some((record, is_null))
    }
}

/// An entry as the server sent it: `[id, [name, value, …]]`.
pub(crate) struct AsWritten {
    pub(crate) encoded: Bytes,
    pub(crate) delivery_count: Option<u64>,
}

impl Annex for AsWritten {}

impl AsWritten {
    /// `None` for an entry in our own form, which has a time of its own too.
    pub(crate) fn with_new_id(&self) -> Option<Bytes> {
        let mut encoded = b"$1\r\n*\r\n".to_vec();
        for text in texts(&self.encoded).skip(1) {
            encoded.extend([format!("${}\r\n", text.len()).as_bytes(), text, b"\r\n"].concat());
        }
        self.fields().all(|(name, _)| name != RESERVED_FIELD.as_bytes()).then(|| encoded.into())
    }

    pub(crate) fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut fields = texts(&self.encoded).skip(1);
        std::iter::from_fn(move || fields.next().zip(fields.next()))
    }
}

/// The messages in a list of `[id, [name, value, …]]`. They share the reply's buffer.
/// They end before the first entry that a [`Sieve`](wire::Sieve) has made hollow.
pub(crate) struct Entries<'a> {
    shard: &'a ShardId,
    field: &'a str,
    bytes: Bytes,
    scanned: usize,
    left: usize,
    /// If the messages are to carry their entries, the delivery counts that are left.
    counts: Option<Box<dyn Iterator<Item = u64> + Send + Sync>>,
}

impl<'a> Entries<'a> {
    pub(crate) fn new(shard: &'a ShardId, field: &'a str, entries: Reply) -> Result<Self> {
        let (bytes, left) = entries.contents()?;
        Ok(Self { shard, field, bytes, scanned: 0, left, counts: None })
    }

    /// For a single entry. Nil or an error is none.
    pub(crate) fn one(shard: &'a ShardId, field: &'a str, entry: Reply) -> Self {
        let bytes = if entry.is_nil() { Bytes::new() } else { entry.encoded().unwrap_or_default() };
        Self { shard, field, left: usize::from(!bytes.is_empty()), bytes, scanned: 0, counts: None }
    }

    /// If `is_wanted`, has each message carry its entry [as written](AsWritten), with the next of `counts`.
    pub(crate) fn keeping(
        self,
        is_wanted: bool,
        counts: impl Iterator<Item = u64> + Send + Sync + 'static,
    ) -> Self {
        Self { counts: is_wanted.then(|| Box::new(counts) as _), ..self }
    }

    /// How many entries are left, with the hollow ones.
    pub(crate) fn left(&self) -> usize {
        self.left
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Whether the next entry is hollow.
    pub(crate) fn is_hollow(&self) -> bool {
        self.hollow_ids().next().is_some()
    }

    /// The IDs of the hollow entries that come next.
    pub(crate) fn hollow_ids(&self) -> impl Iterator<Item = Sequence> {
        let mut scanner = wire::Scanner { rest: &self.bytes[self.scanned..] };
        (0..self.left).map_while(move |_| match [(); 3].map(|()| scanner.token().ok()) {
            [Some(Token::List(2)), Some(Token::Text(id)), Some(Token::List(0))] => parse_id(id),
            _ => None,
        })
    }

    /// `None` if that is no whole entry, and then neither is anything after it.
    #[inline]
    fn decode(&mut self) -> Option<Result<Message>> {
        let mut scanner = wire::Scanner { rest: &self.bytes[self.scanned..] };
        let (Token::List(2), Token::Text(id)) = (scanner.token().ok()?, scanner.token().ok()?)
        else {
            return None;
        };
        let (id, mut pairs) = match scanner.token().ok()? {
            Token::List(values) | Token::Map(values) if values > 0 && values % 2 == 0 => {
                (parse_id(id)?, values / 2)
            }
            _ => return None,
        };
        let mut fields = std::iter::from_fn(|| {
            let left = pairs.checked_sub(1)?;
            let (Token::Text(name), Token::Text(value)) =
                (scanner.token().ok()?, scanner.token().ok()?)
            else {
                return None;
            };
            pairs = left;
            Some((name, self.bytes.slice_ref(value)))
        })
        .fuse();
        let record = record(self.field, &mut fields);
        fields.for_each(drop);
        let start = std::mem::replace(&mut self.scanned, self.bytes.len() - scanner.rest.len());
        let named = |error: Error| {
            let error = error.context(format_args!("entry {id} of shard {}", self.shard.index()));
            error.with_stream(self.shard.stream())
        };
        let message = |record| Message::new(self.shard.clone(), id, arrival(id), record);
        let message = (pairs == 0).then(|| record.map(message).map_err(named))?;
        let Some(counts) = &mut self.counts else { return Some(message) };
        let encoded = self.bytes.slice(start..self.scanned);
        let entry = AsWritten { encoded, delivery_count: counts.next() };
        Some(message.map(|message| message.with_annex(entry)))
    }
}

impl Iterator for Entries<'_> {
    type Item = Result<Message>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let left = self.left.checked_sub(1)?;
        let Some(entry) = self.decode() else {
            if self.is_hollow() {
                return None;
            }
            self.left = 0;
            return Some(Err(unexpected("an entry")));
        };
        self.left = left;
        Some(entry)
    }
}

fn arrival(id: Sequence) -> Timestamp {
    Timestamp::from_millis(id.parts().0.try_into().unwrap_or(i64::MAX))
}

#[inline]
fn record<'a>(field: &str, fields: impl Iterator<Item = (&'a [u8], Bytes)>) -> Result<Record> {
    let (mut payload, mut extras, mut others) = (None, None, Vec::new());
    for (name, value) in fields {
        if payload.is_none() && name == field.as_bytes() {
            payload = Some(value);
            continue;
        }
        if extras.is_none() && name == RESERVED_FIELD.as_bytes() {
            extras = read_extras(value.clone())?;
            if extras.is_some() {
                continue;
            }
        }
        others.push((lossy(name), value));
    }
    let (record, is_null) = extras.unwrap_or_else(|| (Record::tombstone(), false));
    let Some(payload) = payload else {
        return Ok(record.with_payload(json_object(&others)));
    };
    let record =
        record.with_headers(others.into_iter().map(|(name, value)| Header::new(name, Some(value))));
    Ok(if is_null { record } else { record.with_payload(payload) })
}

/// `None` if somebody else wrote the field, which then is kept like any other.
fn read_extras(value: Bytes) -> Result<Option<(Record, bool)>> {
    let mut scanner = Scanner(value);
    match scanner.number::<u64>() {
        Some(VERSION) => Ok(scanner.extras()),
        Some(version) if version > VERSION && scanner.tag(b";") => Err(Error::new(
            ErrorKind::Unsupported,
            format!("it has format version {version}; upgrade this program to read it"),
        )),
        _ => Ok(None),
    }
}

/// Written by hand, because a map would lose order and repeats.
fn json_object(fields: &[(String, Bytes)]) -> String {
    let member = |(name, value): &(String, Bytes)| {
        let value = match str::from_utf8(value) {
            Ok(text) => serde_json::json!(text),
            Err(_) => serde_json::json!({ "base64": BASE64_STANDARD.encode(value) }),
        };
        format!("{}:{value}", serde_json::json!(name))
    };
    format!("{{{}}}", fields.iter().map(member).collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    fn read(fields: &[&[u8]]) -> Result<Record> {
        record("msg", fields.chunks(2).map(|pair| (pair[0], Bytes::copy_from_slice(pair[1]))))
    }

    fn any_bytes() -> impl Strategy<Value = Option<Vec<u8>>> {
        option::of("[;:=khtn0-9é]{0,6}".prop_map(String::into_bytes))
    }

    #[test]
    fn a_newer_version_is_refused() {
        let error = read(&[b"msg", b"hi", b"sea-streamer", b"2;x"]).unwrap_err();
        assert!(error.to_string().contains("version 2"), "{error}");
    }

    proptest! {
        #[test]
        fn every_record_survives(
            key in any_bytes(),
            payload in any_bytes(),
            millis in option::of(any::<i64>()),
            headers in vec(("[;:=h0-9]{0,4}", any_bytes()), 0..3),
        ) {
            let mut record = payload.map_or_else(Record::tombstone, Record::new)
                .with_headers(headers.into_iter().map(|(n, v)| Header::new(n, v.map(Bytes::from))));
            record = key.into_iter().fold(record, Record::with_key);
            record = millis.map(Timestamp::from_millis).into_iter().fold(record, Record::with_timestamp);
            let mut encoder = Encoder::new("msg");
            let (field, payload, extras) = encoder.parts(&record);
            let fields = [field, payload, RESERVED_FIELD.as_bytes(), extras];
            prop_assert_eq!(&read(&fields[..if extras.is_empty() { 2 } else { 4 }]).unwrap(), &record);
        }

        #[test]
        fn a_damaged_reserved_field_is_kept_as_a_header(tail in "[;:=khtn0-9-]{0,12}") {
            let value = format!("1;?{tail}");
            let record = read(&[b"msg", b"hi", b"sea-streamer", value.as_bytes()]).unwrap();
            prop_assert_eq!(record, Record::new("hi").with_header("sea-streamer", value));
            let mangled = format!("1;{tail}");
            prop_assert!(read(&[b"msg", b"hi", b"sea-streamer", mangled.as_bytes()]).is_ok());
        }
    }
}
