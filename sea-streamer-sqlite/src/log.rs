//! Streams, shards and their messages.

use std::{collections::HashMap, time::Duration};

pub(crate) use sea_streamer_sql::extent::cursor;
use sea_streamer_sql::{extent::Extent, headers};
use sea_streamer_types::{
    Error, ErrorKind, Position, Record, Result, Sequence, ShardId, StreamName, StreamOptions,
    Timestamp, backend::Cursor,
};

use crate::{connection::Connection, database::Sql, failure::Outcome};

const SEQUENCE_BITS: u32 = 40;
const MOST_MESSAGES: i64 = (1 << SEQUENCE_BITS) - 1;
const MOST_SHARD_IDS: i64 = (1 << (63 - SEQUENCE_BITS)) - 2;
/// Bounds what a seek by time has to scan.
const MESSAGES_PER_TIME_ENTRY: usize = 1000;

pub(crate) fn number(sequence: Sequence) -> i64 {
    sequence.parts().0.min(MOST_MESSAGES as u64) as i64
}

pub(crate) fn options(db: &Connection, stream: &StreamName) -> Outcome<Option<StreamOptions>> {
    let sql =
        "SELECT shards, max_age_ms, max_bytes, max_messages, compact FROM streams WHERE name = ?";
    let found =
        db.all::<(u32, Option<i64>, Option<i64>, Option<i64>, bool)>(sql, [stream.as_str()])?.pop();
    Ok(found.map(|(shards, age, bytes, messages, compact)| {
        let mut options = StreamOptions::new().shards(shards);
        options.max_age = age.map(|age| Duration::from_millis(age.unsigned_abs()));
        options.max_bytes = bytes.map(i64::unsigned_abs);
        options.max_messages = messages.map(i64::unsigned_abs);
        options.compact = compact;
        options
    }))
}

pub(crate) fn identity(db: &Connection, stream: &StreamName) -> Outcome<Option<String>> {
    db.value("SELECT identity FROM streams WHERE name = ?", [stream.as_str()])
}

/// Returns false if the stream exists already.
pub(crate) fn create(
    db: &Connection,
    stream: &StreamName,
    options: &StreamOptions,
) -> Outcome<bool> {
    let shards = options.shards.unwrap_or(1);
    let [age, bytes, messages] = limits(options);
    let sql = "INSERT OR IGNORE INTO streams VALUES (?, lower(hex(randomblob(16))), ?, ?, ?, ?, ?)";
    if db.run(sql, (stream.as_str(), shards, age, bytes, messages, options.compact))? == 0 {
        return Ok(false);
    }
    add_shards(db, stream, 0..shards).map(|()| true)
}

pub(crate) fn alter(db: &Connection, stream: &StreamName, new: &StreamOptions) -> Outcome<()> {
    let Some(old) = options(db, stream)? else {
        return Err(Error::new(ErrorKind::NotFound, "the stream does not exist").into());
    };
    let (had, shards) = (old.shards.unwrap_or(1), new.shards.max(old.shards).unwrap_or(1));
    let (name, [age, bytes, messages]) = (stream.as_str(), limits(new));
    let sql = "UPDATE streams SET shards = ?, max_age_ms = ?, max_bytes = ?, max_messages = ? WHERE name = ?";
    db.run(sql, (shards, age, bytes, messages, name))?;
    if old.max_age.is_none() && age.is_some() {
        // When these messages came is not known, so their age counts from now.
        db.run(
            "DELETE FROM arrivals WHERE shard_id IN (SELECT id FROM shards WHERE stream = ?)",
            [name],
        )?;
        let sql = "INSERT INTO arrivals SELECT id, ?, first FROM shards WHERE stream = ?";
        db.run(sql, (Timestamp::now().as_millis(), name))?;
    }
    if shards > had { add_shards(db, stream, had..shards) } else { Ok(()) }
}

fn limits(options: &StreamOptions) -> [Option<i64>; 3] {
    let age = options.max_age.map(|age| age.as_millis() as u64);
    [age, options.max_bytes, options.max_messages].map(|limit| limit.map(|limit| limit as i64))
}

fn add_shards(db: &Connection, stream: &StreamName, indexes: std::ops::Range<u32>) -> Outcome<()> {
    for index in indexes {
        db.run("INSERT INTO shards (stream, shard) VALUES (?, ?)", (stream.as_str(), index))?;
    }
    if db.last_insert_rowid() > MOST_SHARD_IDS {
        return Err(Error::new(
            ErrorKind::TooLarge,
            "8 million shards have been created in this file; use a new one",
        )
        .into());
    }
    Ok(())
}

/// A row of `shards`.
#[derive(Clone, Copy)]
pub(crate) struct Shard {
    pub(crate) id: i64,
    pub(crate) first: i64,
    pub(crate) next: i64,
    pub(crate) bytes: i64,
    newest: Option<i64>,
    /// Sequence 0, tied to the stream's identity.
    origin: Cursor,
}

impl Shard {
    pub(crate) fn find(db: &Connection, shard: &ShardId) -> Outcome<Option<Self>> {
        let sql = "SELECT id, first, next, bytes, newest, identity
                   FROM shards JOIN streams ON name = stream WHERE stream = ? AND shard = ?";
        let found = db.all(sql, (shard.stream().as_str(), shard.index()))?.pop();
        Ok(found.map(|(id, first, next, bytes, newest, identity): (_, _, _, _, _, String)| Self {
            id,
            first,
            next,
            bytes,
            newest,
            origin: cursor(0).in_stream(&identity),
        }))
    }

    /// The place before `sequence` in this very shard.
    pub(crate) fn cursor(&self, sequence: i64) -> Cursor {
        self.extent().cursor(sequence)
    }

    pub(crate) fn extent(&self) -> Extent {
        Extent { first: self.first, next: self.next, origin: self.origin }
    }

    pub(crate) fn save(&self, db: &Connection) -> Outcome<()> {
        let sql = "UPDATE shards SET first = ?, next = ?, bytes = ?, newest = ? WHERE id = ?";
        db.run(sql, (self.first, self.next, self.bytes, self.newest, self.id)).map(drop)
    }

    /// The id in `log` of the message with this sequence.
    pub(crate) fn row(&self, sequence: i64) -> i64 {
        self.id << SEQUENCE_BITS | sequence
    }

    pub(crate) fn sequence(row: i64) -> i64 {
        row & MOST_MESSAGES
    }

    pub(crate) fn locate(&self, db: &Connection, position: Position) -> Outcome<i64> {
        Ok(match position {
            Position::Earliest => self.first,
            Position::Latest => self.next,
            Position::Sequence(sequence) => number(sequence).min(self.next).max(self.first),
            Position::Time(time) => {
                let sql = "SELECT sequence FROM times WHERE shard_id = ? AND timestamp >= ? ORDER BY timestamp LIMIT 1";
                let from = db.value(sql, (self.id, time.as_millis()))?.unwrap_or(self.next);
                let sql = "SELECT id FROM log WHERE id >= ? AND id < ? AND timestamp >= ? ORDER BY id LIMIT 1";
                db.value(sql, (self.row(from), self.row(self.next), time.as_millis()))?
                    .map_or(self.next, Self::sequence)
            }
            _ => return Err(Error::new(ErrorKind::Unsupported, "unknown position").into()),
        })
    }

    /// Returns the first of the sequences that the records get.
    fn append(
        &mut self,
        db: &Connection,
        records: &[&Record],
        options: &StreamOptions,
    ) -> Outcome<i64> {
        if self.next + records.len() as i64 > MOST_MESSAGES {
            return Err(Error::new(
                ErrorKind::TooLarge,
                "the shard has used up its 2^40 sequences",
            )
            .into());
        }
        let (start, now) = (self.next, Timestamp::now());
        let mut insert = db.prepare_cached("INSERT INTO log VALUES (?, ?, ?, ?, ?)")?;
        for chunk in records.chunks(MESSAGES_PER_TIME_ENTRY) {
            let (chunk_start, newest_before) = (self.next, self.newest);
            for record in chunk {
                let (time, headers) = (
                    record.timestamp().unwrap_or(now).as_millis(),
                    headers::encode(record.headers()),
                );
                insert.execute((
                    self.row(self.next),
                    time,
                    record.key(),
                    &headers,
                    record.payload(),
                ))?;
                let sizes = [record.key(), headers.as_deref().map(str::as_bytes), record.payload()];
                self.bytes +=
                    ROW_BYTES + sizes.iter().flatten().map(|part| part.len() as i64).sum::<i64>();
                self.newest = self.newest.max(Some(time));
                if let Some(key) = record.key().filter(|_| options.compact) {
                    self.supersede(db, key)?;
                }
                self.next += 1;
            }
            if self.newest > newest_before {
                db.run("INSERT INTO times VALUES (?, ?, ?)", (self.id, self.newest, chunk_start))?;
            }
        }
        self.retain(db, options, start)?;
        self.save(db)?;
        Ok(start)
    }
}

/// Appends the records, and returns each one's sequence or the reason that it has no shard.
pub(crate) fn append(
    db: &Connection,
    records: &[(ShardId, Record)],
) -> Outcome<Vec<Result<Option<Sequence>>>> {
    let mut by_shard: HashMap<&ShardId, Vec<usize>> = HashMap::new();
    let mut place = 0;
    for run in records.chunk_by(|a, b| a.0 == b.0) {
        by_shard.entry(&run[0].0).or_default().extend(place..place + run.len());
        place += run.len();
    }
    let mut written = vec![Ok(None); records.len()];
    for (id, places) in by_shard {
        let (Some(mut shard), Some(options)) = (Shard::find(db, id)?, options(db, id.stream())?)
        else {
            let error =
                Error::new(ErrorKind::NotFound, format!("{id} was deleted while being written"));
            places.iter().for_each(|&place| written[place] = Err(error.clone()));
            continue;
        };
        let start = shard.append(
            db,
            &places.iter().map(|&place| &records[place].1).collect::<Vec<_>>(),
            &options,
        )?;
        (start..)
            .zip(places)
            .for_each(|(sequence, place)| written[place] = Ok(Some(cursor(sequence).next)));
    }
    Ok(written)
}

/// What a row takes besides its key, headers and payload.
pub(crate) const ROW_BYTES: i64 = 24;
