//! The embedded backends: `sqlite://` keeps streams in a file that processes can share, and
//! `memory://` keeps them for the life of the process. `sqlite+table://` writes rows into a user's table.

mod admin;
mod check;
mod connection;
mod database;
mod failure;
mod file;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod group;
mod location;
mod log;
mod own_types;
mod page;
mod queue;
mod reader;
mod retention;
mod table;
mod task;
mod worker;
mod writer;

use std::{any::Any, fmt, sync::Arc};

use database::Database;
use location::TABLE_SCHEME;
pub use location::{Durability, SqliteOptions};
use log::Shard;
pub use own_types::{SqliteConsumer, SqliteMessage, SqliteProducer};
use sea_streamer_sql::{extent, table::Targets};
use sea_streamer_types::{
    Capabilities, Capability, Error, ErrorKind, Loss, Position, Record, Result, ShardId,
    StreamName, StreamUrl, Streamer,
    backend::{
        Address, Admin, Backend, Cursor, LeaseStore, Queue, Reader, SessionStore, Subscription,
        Writer, WriterSettings, async_trait,
    },
};

/// Well below SQLite's own limit for a row, even with headers written as JSON.
const MAX_MESSAGE_BYTES: usize = 128 << 20;

/// A [`Streamer`] on an SQLite database.
#[derive(Clone, Debug)]
pub struct SqliteStreamer(Arc<dyn Backend>);

impl SqliteStreamer {
    /// Opens a URL like `sqlite://data/app.db`, `sqlite:///absolute/app.db` or `memory://name`.
    /// A file that does not exist is made at the first write.
    ///
    /// # Errors
    /// A bad URL; a file that is no database, belongs to another application, has a newer schema
    /// or is read-only.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url.parse()?, SqliteOptions::new()).await
    }

    /// [`connect`](Self::connect) with options, which the URL's own override.
    ///
    /// # Errors
    /// As for `connect`.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect_with(url: StreamUrl, options: SqliteOptions) -> Result<Self> {
        let (address, location) = location::parse(url, options)?;
        let database = Database::at(location, address.server());
        database.read(file::check_version).await?;
        let sqlite = Sqlite { address: Arc::new(address), database };
        Ok(Self(match sqlite.address.url().scheme() {
            TABLE_SCHEME => Arc::new(table::TableSink(sqlite)),
            _ => Arc::new(sqlite),
        }))
    }
}

impl Streamer for SqliteStreamer {
    fn backend(&self) -> Arc<dyn Backend> {
        self.0.clone()
    }
}

#[derive(Clone)]
struct Sqlite {
    address: Arc<Address>,
    database: Arc<Database>,
}

impl fmt::Debug for Sqlite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.url().fmt(f)
    }
}

impl Sqlite {
    /// Asks one question about each item. Without a file, every answer is the default.
    async fn read_each<I, T>(
        &self,
        items: &[I],
        ask: impl Fn(&connection::Connection, &I) -> failure::Outcome<T> + Send + 'static,
    ) -> Result<Vec<T>>
    where
        I: Clone + Send + 'static,
        T: Default + Send + 'static,
    {
        let asked = items.to_vec();
        let mut answers: Vec<T> =
            self.database.read(move |db| asked.iter().map(|item| ask(db, item)).collect()).await?;
        answers.resize_with(items.len(), T::default);
        Ok(answers)
    }
}

#[async_trait]
impl Backend for Sqlite {
    fn address(&self) -> &Address {
        &self.address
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
        if record.size() > MAX_MESSAGE_BYTES {
            let message =
                format!("a message of {} bytes is over the limit of 128 MiB", record.size());
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(())
    }

    async fn shard_counts(
        &self,
        streams: &[StreamName],
        _: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        self.read_each(streams, |db, stream| {
            Ok(log::options(db, stream)?.and_then(|options| options.shards))
        })
        .await
    }

    async fn writer(&self, _: &WriterSettings) -> Result<Box<dyn Writer>> {
        Ok(Box::new(writer::SqliteWriter::new(self.clone())))
    }

    async fn locate(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
        extent::check_position(position)?;
        let locate = move |db: &_, id: &_| {
            let shard = Shard::find(db, id)?;
            shard.map(|shard| Ok(shard.cursor(shard.locate(db, position)?))).transpose()
        };
        let found = self.read_each(shards, locate).await?;
        Ok(found.into_iter().map(|found| found.unwrap_or(log::cursor(0))).collect())
    }

    async fn check_cursors(
        &self,
        cursors: &[(ShardId, Cursor)],
    ) -> Result<Vec<(Cursor, Option<Loss>)>> {
        let check = |db: &_, (id, at): &(ShardId, Cursor)| {
            check::check(db, id, Shard::find(db, id)?.as_ref(), *at).map(Some)
        };
        let checked = self.read_each(cursors, check).await?.into_iter().zip(cursors);
        Ok(checked
            .map(|(found, (_, at))| found.unwrap_or_else(|| extent::without_shard(*at)))
            .collect())
    }

    async fn reader(&self, _: &Subscription) -> Result<Box<dyn Reader>> {
        Ok(Box::new(reader::SqliteReader::new(self.clone())))
    }

    async fn queue(&self, subscription: &Subscription) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::WorkQueue::new(self.clone(), subscription)))
    }

    async fn positions(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<Cursor>>> {
        let group = group.to_owned();
        self.read_each(shards, move |db, shard| group::position(db, &group, shard)).await
    }

    fn leases(&self) -> Option<Arc<dyn LeaseStore>> {
        Some(Arc::new(self.clone()))
    }

    async fn stream_identity(&self, stream: &StreamName) -> Result<String> {
        let found = self.read_each(std::slice::from_ref(stream), log::identity).await?;
        found.into_iter().next().flatten().ok_or_else(|| self.address.no_such_stream(stream))
    }

    async fn open_session(
        &self,
        application: &str,
        settings: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        let targets = Targets::new(&self.address, false, settings);
        Ok(Some(Arc::new(task::SqliteSession::new(self.clone(), application, targets))))
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(self)
    }

    fn streamer(&self) -> Option<Box<dyn Any + Send>> {
        Some(Box::new(SqliteStreamer(Arc::new(self.clone()))))
    }
}
