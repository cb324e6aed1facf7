//! Fenced transactions.

mod claim;
mod committer;
mod session;

use std::{collections::BTreeMap, fmt, sync::Arc};

use bytes::Bytes;
pub use claim::SharedClaim;
use committer::Committer;
pub use committer::open_task_in;
use metrics::Histogram;
pub use session::Session;
use tokio::time::Instant;
use tracing::Instrument;

use crate::{
    Error, ErrorKind, Health, IntoBytes, Record, Result, Row, ShardId, StreamName,
    backend::{Backend, TaskStore},
    runtime::common::check_stream,
    runtime::health::HealthReporter,
    runtime::producer::{Router, address},
    telemetry::{self, Traffic},
};

/// A transaction is held in memory until it commits.
const LARGEST_TRANSACTION: usize = 256 << 20;

/// How a [`Task`] writes.
#[derive(Clone, Debug, Default)]
pub struct TaskOptions {
    streams: BTreeMap<StreamName, Option<u32>>,
    tables: Vec<StreamName>,
    health: Health,
}

impl TaskOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names a stream that the task will write to, as the URL's streams are taken to be. Only a
    /// Redis cluster needs to be told: it keeps the task's table in these streams' slot.
    #[must_use]
    pub fn stream(mut self, stream: impl Into<StreamName>) -> Self {
        self.streams.entry(stream.into()).or_default();
        self
    }

    /// [`stream`](Self::stream), with its [`ProducerOptions::shards`](crate::ProducerOptions::shards).
    #[must_use]
    pub fn shards(mut self, stream: impl Into<StreamName>, shards: u32) -> Self {
        self.streams.insert(stream.into(), Some(shards));
        self
    }

    /// Says that this name is a user's table in the task's database, and not a stream.
    #[doc(hidden)]
    #[must_use]
    pub fn table(mut self, table: StreamName) -> Self {
        self.tables.push(table);
        self
    }

    /// Reports to this handle.
    #[must_use]
    pub fn health(mut self, health: &Health) -> Self {
        self.health = health.clone();
        self
    }
}

/// A named unit of work with one holder at a time, and a table that commits with its messages.
///
/// Get one from [`Streamer::open_task`](crate::Streamer::open_task).
pub struct Task {
    backend: Arc<dyn Backend>,
    store: Box<dyn TaskStore>,
    /// Absent unless it shares a session's transactions.
    claim: Option<SharedClaim>,
    router: Router,
    name: String,
    /// Why nothing more can be committed until the task is opened again.
    spent: Option<Error>,
    health: Health,
    traffic: Traffic,
    commit_time: Histogram,
}

impl Task {
    /// One page of the rows that changed after `version`, oldest first; empty when there are no
    /// more. Start at 0, and go on from the last row's version. A key may come more than once, and
    /// then its last row counts.
    ///
    /// # Errors
    /// The server's; [`ErrorKind::Unsupported`] if a newer version of this library wrote the table.
    ///
    /// # Cancel safety
    /// Safe.
    pub async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>> {
        self.store.rows_after(version).await
    }

    /// Deletions up to this version may have been forgotten, so a copy of the table that is older has to
    /// be read again from the start.
    ///
    /// # Errors
    /// The server's.
    ///
    /// # Cancel safety
    /// Safe.
    pub async fn horizon(&mut self) -> Result<u64> {
        self.store.horizon().await
    }

    /// The whole table, for one that fits in memory.
    ///
    /// # Errors
    /// As for [`rows_after`](Self::rows_after).
    ///
    /// # Cancel safety
    /// Safe.
    pub async fn table(&mut self) -> Result<BTreeMap<Bytes, Bytes>> {
        let (mut table, mut version) = (BTreeMap::new(), 0);
        loop {
            let page = self.rows_after(version).await?;
            let Some(last) = page.last() else { return Ok(table) };
            version = last.version;
            for row in page {
                match row.value {
                    Some(value) => table.insert(row.key, value),
                    None => table.remove(&row.key),
                };
            }
        }
    }

    /// Begins a transaction. Nothing reaches the server until it is committed.
    pub fn begin(&mut self) -> Transaction<'_> {
        Transaction { task: self, records: Vec::new(), changes: Vec::new(), bytes: 0 }
    }
}

/// Messages and changes to a [`Task`]'s table, which readers see all of or none of. It may hold up
/// to 256 MiB. Dropping it aborts it.
#[must_use = "a transaction does nothing unless it is committed"]
pub struct Transaction<'a> {
    task: &'a mut Task,
    records: Vec<(ShardId, Record)>,
    changes: Vec<(Bytes, Option<Bytes>)>,
    bytes: usize,
}

impl Transaction<'_> {
    /// Adds a message for `stream`, whatever stream the record names.
    ///
    /// # Errors
    /// The backend cannot carry the record, or the transaction is full. It is then left as it was.
    pub fn send(&mut self, stream: impl Into<StreamName>, record: impl Into<Record>) -> Result<()> {
        let (stream, mut record) = (stream.into(), record.into());
        record.stream = None;
        // Records come in runs, and a run's name need be checked only once.
        let stream = match self.records.last().filter(|(last, _)| *last.stream() == stream) {
            Some((last, _)) => last.stream().clone(),
            None => check_stream(&*self.task.backend, &stream).map(|()| stream)?,
        };
        let shard = address(&*self.task.backend, &record, Some(&stream))?;
        self.grow(record.content.footprint())?;
        self.records.push((shard, record));
        Ok(())
    }

    /// Sets a row.
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    pub fn put(&mut self, key: impl IntoBytes, value: impl IntoBytes) -> Result<()> {
        self.change(key.into_bytes(), Some(value.into_bytes()))
    }

    /// Deletes a row.
    ///
    /// # Errors
    /// As for [`send`](Self::send).
    pub fn delete(&mut self, key: impl IntoBytes) -> Result<()> {
        self.change(key.into_bytes(), None)
    }

    fn change(&mut self, key: Bytes, value: Option<Bytes>) -> Result<()> {
        let as_record = Record::new(value.clone().unwrap_or_default()).with_key(key.clone());
        self.task.backend.check_record(&as_record).map_err(|error| error.with_bad_record(true))?;
        self.grow(as_record.content.footprint())?;
        self.changes.push((key, value));
        Ok(())
    }

    fn grow(&mut self, bytes: usize) -> Result<()> {
        if self.bytes + bytes > LARGEST_TRANSACTION {
            let full = Error::new(ErrorKind::TooLarge, "a transaction may hold 256 MiB at most");
            return Err(full.with_bad_record(true));
        }
        self.bytes += bytes;
        Ok(())
    }

    /// Writes everything or nothing. Returns the table's new version, if any row was changed.
    ///
    /// # Errors
    /// - [`ErrorKind::OutcomeUnknown`]: it may have been written. Open the task again, and its table tells.
    /// - [`ErrorKind::Fenced`]: somebody else has opened the task. Nothing was written.
    /// - Any other: nothing was written.
    ///
    /// After the first two, every later commit fails until the task is opened again.
    ///
    /// # Cancel safety
    /// Cancelling leaves the outcome unknown.
    pub async fn commit(self) -> Result<Option<u64>> {
        let (commit_time, started) = (self.task.commit_time.clone(), Instant::now());
        let reporter = HealthReporter::helper(&self.task.health);
        reporter.waiting_since(Some(started));
        let span = tracing::debug_span!(
            "transaction",
            task = self.task.name,
            messages = self.records.len(),
            rows = self.changes.len()
        );
        let result = self.write().instrument(span).await;
        match &result {
            Ok(_) => commit_time.record(started.elapsed()),
            Err(error) => telemetry::ERRORS.count_error("committing", error),
        }
        result
    }

    async fn write(self) -> Result<Option<u64>> {
        let Self { task, mut records, mut changes, .. } = self;
        // A key's last change wins. They usually come in order, and then this costs little.
        changes.reverse();
        changes.sort_by(|a, b| a.0.cmp(&b.0));
        changes.dedup_by(|earlier, later| earlier.0 == later.0);
        task.spent.clone().map_or(Ok(()), Err)?;
        let refused = task.router.route(task.store.writer(), &mut records).await?;
        refused.into_iter().try_for_each(|(_, error)| Err(error))?;
        let runs = records.chunk_by(|a, b| a.0.stream() == b.0.stream());
        let size = |run: &[(_, Record)]| run.iter().map(|(_, record)| record.size()).sum();
        let sent: Vec<_> =
            runs.map(|run| (run[0].0.stream().clone(), run.len(), size(run))).collect();
        let message = format!(
            "an earlier commit of task {} has an unknown outcome; open the task again",
            task.name
        );
        task.spent = Some(Error::new(ErrorKind::Closed, message));
        let result = task.store.commit(records, changes).await;
        match result.as_ref().map_err(|error| (error.kind(), error)) {
            Err((ErrorKind::OutcomeUnknown, _)) => {}
            Err((ErrorKind::Fenced, error)) => task.spent = Some(error.clone()),
            Err(_) => {
                task.spent = None;
                task.router.forget();
            }
            Ok(_) => {
                task.spent = None;
                sent.iter()
                    .for_each(|(stream, count, bytes)| task.traffic.add(stream, *count, *bytes));
            }
        }
        result
    }

    /// Discards everything. The same as dropping it.
    pub fn abort(self) {}
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Task({} on {})", self.name, self.backend.address().server())
    }
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction")
            .field("task", &self.task)
            .field("records", &self.records.len())
            .field("changes", &self.changes.len())
            .finish()
    }
}
