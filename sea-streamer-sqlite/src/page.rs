//! Rows of the log, copied as they are. Making messages of them is left to another thread, because
//! the database's is the one that limits reading.

use std::ops::Range;

use bytes::Bytes;
use rusqlite::types::ValueRef;
use sea_streamer_sql::headers;
use sea_streamer_types::{Error, ErrorKind, Message, Record, Result, ShardId, Timestamp};

use crate::{
    connection::Connection,
    failure::Outcome,
    log::{Shard, cursor},
};

pub(crate) struct Page {
    shard: ShardId,
    rows: Vec<Row>,
    /// Each row's key, headers and payload, end to end.
    bytes: Vec<u8>,
}

#[derive(Clone, Copy)]
struct Row {
    sequence: i64,
    time: i64,
    /// SQLite keeps a value below 2 GiB.
    lengths: [Option<u32>; 3],
}

fn damaged(shard: &ShardId, sequence: i64) -> Error {
    Error::new(ErrorKind::InvalidData, format!("message {sequence} of {shard} is damaged"))
}

impl Page {
    /// The rows in `sequences`, until `count` of them or `bytes` are reached.
    pub(crate) fn read(
        db: &Connection,
        (shard, id): (&Shard, &ShardId),
        sequences: Range<i64>,
        count: usize,
        bytes: usize,
    ) -> Outcome<Self> {
        let sql = "SELECT id, timestamp, key, headers, payload FROM log WHERE id >= ? AND id < ? ORDER BY id";
        let mut statement = db.prepare_cached(sql)?;
        let mut found = statement.query((shard.row(sequences.start), shard.row(sequences.end)))?;
        let expected = count.min((sequences.end - sequences.start).max(0) as usize);
        let mut page =
            Self { shard: id.clone(), rows: Vec::with_capacity(expected), bytes: Vec::new() };
        while page.rows.len() < count
            && page.bytes.len() < bytes
            && let Some(row) = found.next()?
        {
            let (sequence, mut lengths) = (Shard::sequence(row.get(0)?), [None; 3]);
            for (column, length) in (2..).zip(&mut lengths) {
                match row.get_ref(column)? {
                    ValueRef::Blob(value) | ValueRef::Text(value) => {
                        page.bytes.extend_from_slice(value);
                        *length = Some(value.len() as u32);
                    }
                    ValueRef::Null => {}
                    _ => return Err(damaged(id, sequence).into()),
                }
            }
            if page.rows.is_empty() {
                page.bytes.reserve_exact(
                    page.bytes.len().saturating_mul(expected.saturating_sub(1)).min(bytes),
                );
            }
            page.rows.push(Row { sequence, time: row.get(1)?, lengths });
        }
        Ok(page)
    }

    /// The sequence after its last row.
    pub(crate) fn end(&self) -> Option<i64> {
        self.rows.last().map(|last| last.sequence + 1)
    }

    /// A copy of its last message.
    pub(crate) fn last(&self) -> Result<Option<Message>> {
        let Some(&row) = self.rows.last() else { return Ok(None) };
        let length: usize = row.lengths.iter().flatten().map(|&length| length as usize).sum();
        let bytes = self.bytes[self.bytes.len() - length..].to_vec();
        Ok(Self { shard: self.shard.clone(), rows: vec![row], bytes }.into_messages()?.pop())
    }

    /// They all share one allocation.
    pub(crate) fn into_messages(self) -> Result<Vec<Message>> {
        let (mut bytes, mut messages) =
            (Bytes::from(self.bytes), Vec::with_capacity(self.rows.len()));
        for Row { sequence, time, lengths: [key, text, payload] } in self.rows {
            let mut record = Record::tombstone();
            if let Some(length) = key {
                record = record.with_key(bytes.split_to(length as usize));
            }
            if let Some(length) = text {
                let decoded = headers::decode(&bytes.split_to(length as usize));
                record =
                    record.with_headers(decoded.ok_or_else(|| damaged(&self.shard, sequence))?);
            }
            if let Some(length) = payload {
                record = record.with_payload(bytes.split_to(length as usize));
            }
            let (sequence, time) = (cursor(sequence).next, Timestamp::from_millis(time));
            messages.push(Message::new(self.shard.clone(), sequence, time, record));
        }
        Ok(messages)
    }
}
