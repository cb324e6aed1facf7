//! Moves what `publish` has committed into its streams. Any reader or writer does it, so the user's transaction locks
//! nothing that another needs.

use sea_streamer_sql::headers;
use sea_streamer_types::{
    Error, ErrorKind, Record, Result, ShardId, StreamName, Timestamp, shard_for_key,
};

use super::{
    READ_BYTES,
    append::{Appending, append_call, notify, prepare},
};
use crate::{connection::Columns, database::Database, failure};

/// Moves all that was committed before this call.
pub(super) async fn drain_all(
    database: &std::sync::Arc<Database>,
    streams: &[String],
) -> Result<()> {
    for (stream, last) in waiting(database, streams).await? {
        while drain_some(database, &stream, last).await? {}
    }
    Ok(())
}

/// What was published before these records were sent has to be ahead of them.
pub(crate) async fn drain_before(
    database: &std::sync::Arc<Database>,
    records: &[impl std::borrow::Borrow<(ShardId, Record)>],
) -> Result<()> {
    if records.is_empty() { Ok(()) } else { drain_all(database, &streams_of(records)).await }
}

pub(super) fn streams_of(records: &[impl std::borrow::Borrow<(ShardId, Record)>]) -> Vec<String> {
    let mut streams = Vec::from_iter(records.iter().map(|it| it.borrow().0.stream()));
    streams.sort_unstable();
    streams.dedup();
    streams.iter().map(ToString::to_string).collect()
}

/// Moves a page for each stream, so that its reader need not wait for a whole backlog.
pub(super) async fn drain_a_page(
    database: &std::sync::Arc<Database>,
    streams: &[String],
) -> Result<()> {
    for (stream, last) in waiting(database, streams).await? {
        drain_some(database, &stream, last).await?;
    }
    Ok(())
}

/// Each stream that has messages in the outbox, with the last one's ID.
async fn waiting(database: &Database, streams: &[String]) -> Result<Vec<(StreamName, i64)>> {
    database.install().await?;
    let sql = "SELECT name, last FROM (SELECT DISTINCT unnest($1::text[]) AS name) w,
                   LATERAL (SELECT max(id) AS last FROM sea_streamer.outbox WHERE stream = name) o WHERE last IS NOT NULL";
    let rows = database.query(sql, &[&streams]).await?;
    rows.iter().map(|row| Ok((row.at::<&str>(0)?.into(), row.at(1)?))).collect()
}

/// Returns whether there were any up to `last`.
async fn drain_some(
    database: &std::sync::Arc<Database>,
    stream: &StreamName,
    last: i64,
) -> Result<bool> {
    let sql = "SELECT id, timestamp, key, headers, payload FROM (
                   SELECT *, sum(size) OVER (ORDER BY id) - size AS before FROM (
                       SELECT *, coalesce(length(key), 0) + coalesce(octet_length(headers), 0) + coalesce(length(payload), 0) AS size
                       FROM sea_streamer.outbox WHERE stream = $1 AND id <= $2 ORDER BY id LIMIT 2000) page) counted
               WHERE before < $3 ORDER BY id";
    let rows = database.query(sql, &[&stream.as_str(), &last, &READ_BYTES]).await?;
    if rows.is_empty() {
        return Ok(false);
    }
    let (shards, mut ids, mut records) =
        (prepare(database, stream, None).await?, Vec::new(), Vec::new());
    for row in &rows {
        let (id, record) = (row.at::<i64>(0)?, record_of(row, 1)?);
        let in_turn = (id.unsigned_abs() % u64::from(shards.max(1))) as u32;
        let index = record.key().map_or(in_turn, |key| shard_for_key(key, shards));
        ids.push(id);
        records.push((ShardId::new(stream, index), record));
    }
    let appending = Appending::new(&records);
    database.note_written(appending.bytes());
    let mut call = appending
        .into_call(concat!("SELECT sea_streamer.take_from_outbox($12, $13), ", append_call!()));
    call.values.push(Box::new(stream.as_str()));
    call.values.push(Box::new(ids));
    let connection = database.pooled().await?;
    match connection.query(&call.sql, &call.values()).await {
        Ok(_) => notify(&connection, &[stream.as_str()]).await,
        Err(error)
            if matches!(
                failure::code(&error),
                Some(failure::TAKEN_BY_ANOTHER | failure::STREAM_IS_GONE)
            ) => {}
        Err(error) => return Err(error),
    }
    Ok(true)
}

/// From the columns timestamp, key, headers and payload, which begin at `first`.
#[inline]
pub(super) fn record_of(row: &tokio_postgres::Row, first: usize) -> Result<Record> {
    let mut record =
        row.at::<Option<&[u8]>>(first + 3)?.map_or_else(Record::tombstone, Record::new);
    if let Some(key) = row.at::<Option<&[u8]>>(first + 1)? {
        record = record.with_key(key);
    }
    if let Some(text) = row.at::<Option<&str>>(first + 2)? {
        let damaged = || Error::new(ErrorKind::InvalidData, "a message's headers are damaged");
        record = record.with_headers(headers::decode(text.as_bytes()).ok_or_else(damaged)?);
    }
    Ok(record.with_timestamp(Timestamp::from_millis(row.at(first)?)))
}
