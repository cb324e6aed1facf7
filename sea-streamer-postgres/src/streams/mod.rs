//! `postgres://`: streams in our own schema.

mod admin;
mod append;
mod listener;
mod outbox;
mod queue;
mod reader;
mod writer;

use std::sync::Arc;

pub(crate) use append::{APPEND, Appending, notify, prepare};
pub(crate) use outbox::drain_before;
use sea_streamer_sql::extent::{self, Extent, Verdict};
use sea_streamer_types::{
    Capabilities, Capability, Error, ErrorKind, Position, Record, Result, ShardId, StreamName,
    backend::{
        Address, Admin, Backend, Cursor, LeaseStore, Queue, Reader, SessionStore, Subscription,
        Writer, WriterSettings, async_trait,
    },
    internal::Limits,
};

use crate::{
    connection::Columns,
    database::Database,
    groups::{Groups, named_shards, names},
    session::Session,
};

pub(crate) const READ_BYTES: i64 = 1 << 20;
const MAX_MESSAGE_BYTES: usize = 128 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Streams(pub(crate) Arc<Database>);

impl Streams {
    fn groups(&self) -> Groups {
        Groups { database: self.0.clone(), prefix: "" }
    }
}

pub(crate) fn check_size(record: &Record) -> Result<()> {
    if record.size() > MAX_MESSAGE_BYTES {
        let message = format!("a message of {} bytes is over the limit of 128 MiB", record.size());
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    Ok(())
}

#[async_trait]
impl Backend for Streams {
    fn address(&self) -> &Address {
        self.0.address()
    }

    fn capabilities(&self) -> Capabilities {
        use Capability::*;
        Capabilities::of(&[
            Replay,
            Positions,
            Shards,
            WorkQueue,
            Admin,
            Compaction,
            RetentionByCount,
            Transactions,
        ])
    }

    fn check_record(&self, record: &Record) -> Result<()> {
        check_size(record)
    }

    async fn shard_counts(
        &self,
        streams: &[StreamName],
        _: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        self.0.install().await?;
        // A stream that has only been published to is made, with one shard, when that is moved.
        let sql = "SELECT coalesce(t.shards, (SELECT 1 FROM sea_streamer.outbox WHERE stream = w.name LIMIT 1))
                   FROM unnest($1::text[]) WITH ORDINALITY AS w (name, place)
                   LEFT JOIN sea_streamer.streams t USING (name) ORDER BY place";
        let names = Vec::from_iter(streams.iter().map(StreamName::as_str));
        let counts: Vec<Option<i32>> = self.0.column(sql, &[&names]).await?;
        Ok(counts.into_iter().map(|count| count.map(i32::unsigned_abs)).collect())
    }

    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
        Ok(Box::new(writer::LogWriter::new(self.0.clone(), settings)))
    }

    async fn locate(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
        extent::check_position(position)?;
        let (streams, indexes) = names("", shards);
        outbox::drain_all(&self.0, &streams).await?;
        let sql = concat!(
            "SELECT t.identity, s.first, s.next, CASE WHEN $3::int8 IS NOT NULL THEN sea_streamer.find_time(s, $3) END FROM",
            named_shards!(),
            "LEFT JOIN sea_streamer.streams t ON t.name = s.stream ORDER BY place"
        );
        let time = if let Position::Time(time) = position { Some(time.as_millis()) } else { None };
        let locate = |row: &tokio_postgres::Row| {
            let Some(identity) = row.at(0)? else { return Ok(extent::cursor(0)) };
            let shard = Extent::new(row.at(1)?, row.at(2)?, identity);
            Ok(shard.cursor(match position {
                Position::Earliest => shard.first,
                Position::Latest => shard.next,
                Position::Sequence(sequence) => {
                    extent::number(sequence).min(shard.next).max(shard.first)
                }
                _ => row.at(3)?,
            }))
        };
        self.0.query(sql, &[&streams, &indexes, &time]).await?.iter().map(locate).collect()
    }

    async fn check_cursors(&self, cursors: &[(ShardId, Cursor)]) -> Result<Vec<Verdict>> {
        reader::check(&*self.0.pooled().await?, cursors).await
    }

    async fn reader(&self, subscription: &Subscription) -> Result<Box<dyn Reader>> {
        Ok(Box::new(reader::LogReader::new(self.0.clone(), Limits::of(subscription).prefetch)))
    }

    async fn queue(&self, subscription: &Subscription) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::WorkQueue::new(self.0.clone(), subscription)))
    }

    async fn positions(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<Cursor>>> {
        self.groups().positions(group, shards).await
    }

    fn leases(&self) -> Option<Arc<dyn LeaseStore>> {
        Some(Arc::new(self.groups()))
    }

    async fn stream_identity(&self, stream: &StreamName) -> Result<String> {
        outbox::drain_all(&self.0, &[stream.to_string()]).await?;
        let sql = "SELECT identity FROM sea_streamer.streams WHERE name = $1";
        let identity = self.0.value(sql, &[&stream.as_str()]).await?;
        identity.ok_or_else(|| self.address().no_such_stream(stream))
    }

    async fn open_session(
        &self,
        application: &str,
        settings: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        Session::open(&self.0, application, false, settings).await
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(self)
    }
}
