//! One database, shared by every streamer of this process that names it.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;
use sea_streamer_types::Result;
use tokio::sync::watch;

use crate::{
    connection::Connection,
    failure::Outcome,
    location::Location,
    worker::{Access, Worker},
};

static OPEN: LazyLock<Mutex<HashMap<Location, Arc<Database>>>> = LazyLock::new(Mutex::default);

pub(crate) struct Database {
    pub(crate) writer: Arc<Worker>,
    /// For a file, a connection of its own, so that reading does not wait for the disk to sync.
    reader: Arc<Worker>,
    changes: watch::Sender<()>,
}

impl Database {
    pub(crate) fn at(location: Location, server: &str) -> Arc<Self> {
        let mut open = OPEN.lock();
        open.retain(|location, database| {
            matches!(location, Location::Memory(_)) || Arc::strong_count(database) > 1
        });
        let make = |location: &Location| {
            let changes = watch::Sender::new(());
            let worker =
                |watches_file| Worker::new(location.clone(), server, changes.clone(), watches_file);
            let writer = worker(false);
            let reader =
                if matches!(location, Location::File(..)) { worker(true) } else { writer.clone() };
            Arc::new(Self { writer, reader, changes })
        };
        open.entry(location).or_insert_with_key(make).clone()
    }

    /// Ticks when anything may have changed. Take it before the read whose answer is awaited to change.
    pub(crate) fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Runs `work` on one snapshot. Without a file, the answer is the default and nothing is created.
    pub(crate) async fn read<T: Default + Send + 'static>(
        &self,
        work: impl Fn(&Connection) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        self.begin_read(work).await?.await
    }

    /// Starts a [`read`](Self::read), whose answer can be awaited later.
    pub(crate) async fn begin_read<T, F>(
        &self,
        work: F,
    ) -> Result<impl Future<Output = Result<T>> + Send + use<T, F>>
    where
        T: Default + Send + 'static,
        F: Fn(&Connection) -> Outcome<T> + Send + 'static,
    {
        self.reader.submit(Access::Read, work).await
    }

    /// Like [`read`](Self::read), in a transaction that may write.
    pub(crate) async fn update<T: Default + Send + 'static>(
        &self,
        work: impl Fn(&Connection) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        self.writer.submit(Access::Update, work).await?.await
    }

    /// Like [`update`](Self::update), but makes the file if there is none.
    pub(crate) async fn write<T: Default + Send + 'static>(
        &self,
        work: impl Fn(&Connection) -> Outcome<T> + Send + 'static,
    ) -> Result<T> {
        self.writer.submit(Access::Create, work).await?.await
    }
}

/// Shorthands over cached statements.
pub(crate) trait Sql {
    /// Returns the number of rows changed.
    fn run(&self, sql: &str, values: impl rusqlite::Params) -> Outcome<usize>;

    fn all<T>(&self, sql: &str, values: impl rusqlite::Params) -> Outcome<Vec<T>>
    where
        T: for<'a> TryFrom<&'a rusqlite::Row<'a>, Error = rusqlite::Error>;

    /// The first column of the first row, if there is one and it is not null.
    fn value<T: rusqlite::types::FromSql>(
        &self,
        sql: &str,
        values: impl rusqlite::Params,
    ) -> Outcome<Option<T>>;
}

impl Sql for Connection {
    fn run(&self, sql: &str, values: impl rusqlite::Params) -> Outcome<usize> {
        Ok(self.prepare_cached(sql)?.execute(values)?)
    }

    fn all<T>(&self, sql: &str, values: impl rusqlite::Params) -> Outcome<Vec<T>>
    where
        T: for<'a> TryFrom<&'a rusqlite::Row<'a>, Error = rusqlite::Error>,
    {
        Ok(self
            .prepare_cached(sql)?
            .query_map(values, |row| T::try_from(row))?
            .collect::<Result<_, _>>()?)
    }

    fn value<T: rusqlite::types::FromSql>(
        &self,
        sql: &str,
        values: impl rusqlite::Params,
    ) -> Outcome<Option<T>> {
        let mut statement = self.prepare_cached(sql)?;
        let mut rows = statement.query(values)?;
        Ok(rows.next()?.map_or(Ok(None), |row| row.get(0))?)
    }
}
