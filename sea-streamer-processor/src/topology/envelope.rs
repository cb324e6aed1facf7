//! The messages of a repartitioning.
//!
//! A payload is the format version `1`, an [`Envelope`] in MessagePack, and a value if there is one.
//! In version `2`, a [cause](super::cause) comes first, after its length in two bytes.

use sea_streamer_types::{Error, ErrorKind, Message, Record, Result};
use serde::{Deserialize, Serialize};

use super::senders::{Cohort, Watermark};

#[derive(Serialize, Deserialize)]
pub(super) enum Envelope {
    /// The sending task and its event time; the record's time, its shard's, and its window.
    #[serde(rename = "r")]
    Record(u32, i64, i64, i64, Option<(i64, i64)>),
    /// The same four for a [tally](super::tally), dated at its latest record. Then its earliest time, and its count.
    #[serde(rename = "t")]
    Tally(u32, i64, i64, i64, i64, u64),
    /// From a task that has transactions of its own.
    #[serde(rename = "m")]
    Watermark(u32, Watermark),
    /// From an instance, for all its tasks.
    #[serde(rename = "c")]
    Cohorts(Vec<Cohort>),
    /// Only takes up a place, to which a finite run can read.
    #[serde(rename = "e")]
    End,
}

/// The cause, and the rest.
fn split(payload: &[u8]) -> Option<(&[u8], &[u8])> {
    match payload {
        [1, rest @ ..] => Some((&[], rest)),
        [2, high, low, rest @ ..] => {
            rest.split_at_checked(u16::from_be_bytes([*high, *low]).into())
        }
        _ => None,
    }
}

impl Envelope {
    pub(super) fn payload(&self, cause: &[u8]) -> Result<Vec<u8>> {
        let mut payload = Vec::with_capacity(128);
        match u16::try_from(cause.len()) {
            Ok(length @ 1..) => {
                payload.push(2);
                payload.extend_from_slice(&length.to_be_bytes());
                payload.extend_from_slice(cause);
            }
            _ => payload.push(1),
        }
        let unfit =
            |cause: rmp_serde::encode::Error| Error::new(ErrorKind::Backend, cause.to_string());
        rmp_serde::encode::write_named(&mut payload, self).map(|()| payload).map_err(unfit)
    }

    pub(super) fn record(&self, shard: u32) -> Result<Record> {
        Ok(Record::new(self.payload(&[])?).with_shard(shard))
    }

    /// Empty if the message has none.
    #[inline]
    pub(super) fn cause(message: &Message) -> &[u8] {
        message.payload().and_then(split).map_or(&[], |(cause, _)| cause)
    }

    /// Also returns the value's bytes.
    pub(super) fn open(message: &Message) -> Result<(Self, &[u8])> {
        let mut rest = message.payload().and_then(split).map(|(_, rest)| rest);
        let envelope = rest.as_mut().and_then(|rest| rmp_serde::from_read(rest).ok());
        envelope.zip(rest).ok_or_else(|| {
            let problem = format!(
                "message {} was written by another program, or a newer version of this one",
                message.sequence()
            );
            Error::new(ErrorKind::Unsupported, problem).with_stream(message.stream())
        })
    }

    /// The record as it can be sent again at any time, when it says nothing of where its sender stands.
    pub(super) fn without_sender(message: &Message) -> Record {
        let mut record = Record::new(message.payload().unwrap_or_default());
        if let Ok((Self::Record(_, sent, time, seen, window), value)) = Self::open(message)
            && let Ok(head) =
                Self::Record(u32::MAX, sent, time, seen, window).payload(Self::cause(message))
        {
            record = Record::new([&head, value].concat());
        }
        message
            .key()
            .into_iter()
            .fold(record.with_headers(message.headers().to_vec()), Record::with_key)
    }
}
