//! Dead letters and postponed messages: the original, with headers at the end that say what became of it.

use std::fmt::Display;

use sea_streamer_types::{
    Bytes, Header, Message, Record, Result, Sequence, ShardId, Timestamp, backend::Backend,
};

/// The first of a letter's own headers. All before it are the original's.
pub(crate) const SERVER: &str = "sea-streamer.origin.server";
const STREAM: &str = "sea-streamer.origin.stream";
const SHARD: &str = "sea-streamer.origin.shard";
const SEQUENCE: &str = "sea-streamer.origin.sequence";
const TIMESTAMP: &str = "sea-streamer.origin.timestamp";
pub(crate) const ATTEMPTS: &str = "sea-streamer.attempts";
const CAUSE: &str = "sea-streamer.cause";
/// The original was too large, and is only named.
pub(crate) const OMITTED: &str = "sea-streamer.omitted";
/// When a postponed message is to be tried again, in milliseconds.
pub(crate) const DUE: &str = "sea-streamer.due";
/// The letter holds a record of this repartitioning, on the server in the next header.
pub(crate) const REPARTITION: &str = "sea-streamer.repartition.stream";
pub(crate) const REPARTITION_SERVER: &str = "sea-streamer.repartition.server";
/// The letter holds no input, but what this names: a result, or a store's row.
pub(crate) const HOLDS: &str = "sea-streamer.holds";

const LONGEST_CAUSE: usize = 1000;

/// The message that a letter is about.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Origin {
    pub(crate) server: String,
    pub(crate) shard: ShardId,
    pub(crate) sequence: Sequence,
}

impl Origin {
    pub(crate) fn of(message: &Message, server: &str) -> Self {
        let (shard, sequence) = (message.shard_id().clone(), message.sequence());
        Self { server: server.to_owned(), shard, sequence }
    }
}

/// A timer or a row has no origin.
pub(crate) fn write(
    original: Record,
    origin: Option<&Origin>,
    attempts: usize,
    cause: &dyn Display,
) -> Record {
    let mut letter = original.with_header(SERVER, origin.map_or("", |origin| &origin.server));
    if let Some(Origin { shard, sequence, .. }) = origin {
        letter = letter
            .with_header(STREAM, shard.stream().as_str())
            .with_header(SHARD, shard.index().to_string())
            .with_header(SEQUENCE, sequence.to_string());
    }
    let cause: String = format!("{cause:#}").chars().take(LONGEST_CAUSE).collect();
    letter.with_header(ATTEMPTS, attempts.to_string()).with_header(CAUSE, cause)
}

/// The original's headers, and the letter's own.
fn split(headers: &[Header]) -> (&[Header], &[Header]) {
    headers.split_at(headers.iter().rposition(|it| it.name() == SERVER).unwrap_or(headers.len()))
}

fn own<'a>(headers: &'a [Header], name: &str) -> Option<&'a str> {
    str::from_utf8(split(headers).1.iter().find(|it| it.name() == name)?.value()?).ok()
}

/// One of a letter's own headers.
pub(crate) fn field<'a>(letter: &'a Message, name: &str) -> Option<&'a str> {
    own(letter.headers(), name)
}

fn record(key: Option<&[u8]>, payload: Option<&[u8]>, headers: &[Header]) -> Record {
    let record = payload.map_or_else(Record::tombstone, Record::new);
    key.map(Bytes::copy_from_slice)
        .into_iter()
        .fold(record, Record::with_key)
        .with_headers(headers.to_vec())
}

/// Moves the timestamp into a header, so that no server can object to it.
pub(crate) fn undated(letter: Record) -> Record {
    let Some(time) = letter.timestamp() else { return letter };
    record(letter.key(), letter.payload(), letter.headers())
        .with_header(TIMESTAMP, time.as_millis().to_string())
}

/// The next form to try of a letter that has been refused. The original is left out only if `is_kept`
/// where it came from.
pub(crate) fn plainer(letter: Record, is_kept: bool) -> Option<Record> {
    if letter.timestamp().is_some() {
        return Some(undated(letter));
    }
    let lacks = |name| own(letter.headers(), name).is_none();
    let may_omit = is_kept && lacks(OMITTED) && lacks(HOLDS) && lacks(REPARTITION);
    let named = || record(None, Some(b""), split(letter.headers()).1);
    may_omit.then(|| named().with_header(OMITTED, letter.size().to_string()))
}

/// The fullest form that the backend can carry.
pub(crate) fn fit(mut letter: Record, backend: &dyn Backend, is_kept: bool) -> Result<Record> {
    while let Err(error) = backend.check_record(&letter) {
        letter = plainer(letter, is_kept).ok_or(error)?;
    }
    Ok(letter)
}

pub(crate) fn origin(letter: &Message) -> Option<Origin> {
    Some(Origin {
        server: field(letter, SERVER)?.to_owned(),
        shard: ShardId::new(field(letter, STREAM)?, field(letter, SHARD)?.parse().ok()?),
        sequence: field(letter, SEQUENCE)?.parse().ok()?,
    })
}

pub(crate) fn original(letter: &Message) -> Record {
    let time = field(letter, TIMESTAMP).and_then(|millis| millis.parse().ok());
    record(letter.key(), letter.payload(), split(letter.headers()).0)
        .with_timestamp(time.map_or(letter.timestamp(), Timestamp::from_millis))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn the_original_comes_back_even_if_it_was_a_letter_itself(
            key in option::of(vec(any::<u8>(), 0..4)),
            payload in option::of(vec(any::<u8>(), 0..4)),
            names in vec(prop::sample::select(vec!["a", SERVER, STREAM, TIMESTAMP, OMITTED]), 0..4),
            (millis, is_undated) in any::<(i64, bool)>(),
        ) {
            let headers: Vec<_> = names.iter().map(|name| Header::new(*name, Some("7".into()))).collect();
            let sent = record(key.as_deref(), payload.as_deref(), &headers);
            let sent = sent.with_timestamp(Timestamp::from_millis(millis));
            let from = Origin { server: "s".into(), shard: ShardId::new("in", 3), sequence: 9.into() };
            let letter = write(sent.clone(), Some(&from), 1, &"why");
            let letter = if is_undated { undated(letter) } else { letter };
            let stored = Message::new(ShardId::new("dead", 0), 0.into(), Timestamp::from_millis(5), letter);
            prop_assert_eq!((origin(&stored), field(&stored, OMITTED)), (Some(from), None));
            let back = original(&stored);
            prop_assert_eq!(
                (back.key(), back.payload(), back.headers(), back.timestamp()),
                (sent.key(), sent.payload(), sent.headers(), sent.timestamp())
            );
        }
    }
}
