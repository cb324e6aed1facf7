//! Records as the values of the function `append`.

use std::borrow::Borrow;

use sea_streamer_sql::{extent::cursor, headers};
use sea_streamer_types::{
    Error, ErrorKind, Record, Result, ShardId, StreamName, StreamOptions, Timestamp,
    backend::Written,
};

use super::admin;
use crate::{
    connection::{Call, Connection},
    database::Database,
};

macro_rules! append_call {
    () => {
        "sea_streamer.append($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)"
    };
}
pub(super) use append_call;

pub(crate) const APPEND: &str = concat!("SELECT ", append_call!());
pub(super) const NOTIFY: &str =
    "SELECT pg_notify('sea_streamer', stream) FROM unnest($1::text[]) stream";
/// What a row and its index entry take besides the key, headers and payload.
const ROW_BYTES: i64 = 100;

/// Wakes the streams' readers. It has a transaction of its own, since those that notify commit one at a time.
/// Readers also look by themselves, so a failure only delays them.
pub(crate) async fn notify(connection: &Connection, streams: &[&str]) {
    _ = connection.query(NOTIFY, &[&streams]).await;
}

/// The stream's number of shards. It is created if need be.
pub(crate) async fn prepare(
    database: &Database,
    stream: &StreamName,
    shards: Option<u32>,
) -> Result<u32> {
    database.install().await?;
    loop {
        let sql = "SELECT shards FROM sea_streamer.streams WHERE name = $1";
        if let Some(count) = database.value::<i32>(sql, &[&stream.as_str()]).await? {
            return Ok(count.unsigned_abs());
        }
        admin::create(database, stream, &StreamOptions::new().shards(shards.unwrap_or(1))).await?;
    }
}

/// Records in runs, one for each shard.
#[derive(Default)]
pub(crate) struct Appending<'a> {
    run_streams: Vec<&'a str>,
    run_shards: Vec<i32>,
    run_counts: Vec<i32>,
    run_bytes: Vec<i64>,
    run_newest: Vec<i64>,
    runs: Vec<i32>,
    offsets: Vec<i64>,
    times: Vec<i64>,
    keys: Vec<Option<&'a [u8]>>,
    headers: Vec<Option<String>>,
    payloads: Vec<Option<&'a [u8]>>,
    /// Where each record came among those that were given.
    places: Vec<usize>,
}

/// Tells which sequence each record has got.
pub(super) struct Order {
    run_counts: Vec<i32>,
    places: Vec<usize>,
}

impl<'a> Appending<'a> {
    pub(crate) fn new(records: &'a [impl Borrow<(ShardId, Record)>]) -> Self {
        let (shard_of, now) = (|place: usize| &records[place].borrow().0, Timestamp::now());
        let mut places = Vec::from_iter(0..records.len());
        if !places.windows(2).all(|pair| shard_of(pair[0]) == shard_of(pair[1])) {
            places.sort_by_key(|&place| shard_of(place));
        }
        let mut all = Self::default();
        for (run, number) in places.chunk_by(|&a, &b| shard_of(a) == shard_of(b)).zip(1..) {
            let (mut bytes, mut newest) = (0, i64::MIN);
            for (_, record) in run.iter().map(|&place| records[place].borrow()) {
                let time = record.timestamp().unwrap_or(now).as_millis();
                all.runs.push(number);
                all.offsets.push(bytes);
                all.times.push(time);
                all.keys.push(record.key());
                all.headers.push(headers::encode(record.headers()));
                all.payloads.push(record.payload());
                (bytes, newest) = (bytes + ROW_BYTES + record.size() as i64, newest.max(time));
            }
            all.run_streams.push(shard_of(run[0]).stream());
            all.run_shards.push(shard_of(run[0]).index() as i32);
            all.run_counts.push(run.len() as i32);
            all.run_bytes.push(bytes);
            all.run_newest.push(newest);
        }
        Self { places, ..all }
    }

    pub(crate) fn streams(&self) -> Vec<&'a str> {
        let mut streams = self.run_streams.clone();
        streams.dedup();
        streams
    }

    pub(crate) fn bytes(&self) -> usize {
        self.run_bytes.iter().sum::<i64>() as usize
    }

    pub(super) fn take_order(&mut self) -> Order {
        Order { run_counts: self.run_counts.clone(), places: std::mem::take(&mut self.places) }
    }

    /// `sql` has [`append_call`] in it, and any further values are `$12` and on.
    pub(crate) fn into_call(self, sql: &str) -> Call<'a> {
        Call {
            sql: sql.into(),
            values: vec![
                Box::new(self.run_streams),
                Box::new(self.run_shards),
                Box::new(self.run_counts),
                Box::new(self.run_bytes),
                Box::new(self.run_newest),
                Box::new(self.runs),
                Box::new(self.offsets),
                Box::new(self.times),
                Box::new(self.keys),
                Box::new(self.headers),
                Box::new(self.payloads),
            ],
        }
    }
}

impl Order {
    /// `firsts` are the first sequences of the runs.
    pub(super) fn written(&self, firsts: &[i64]) -> Result<Written> {
        if firsts.len() != self.run_counts.len() {
            let message = "the batch was written before its stream was made again";
            return Err(Error::new(ErrorKind::OutcomeUnknown, message));
        }
        let mut written = vec![Ok(None); self.places.len()];
        let runs = firsts.iter().zip(&self.run_counts);
        let sequences = runs.flat_map(|(&first, &count)| first..first + i64::from(count));
        sequences
            .zip(&self.places)
            .for_each(|(it, &place)| written[place] = Ok(Some(cursor(it).next)));
        Ok(written)
    }
}
