//! Transactions, which are SQLite's own.

use std::sync::Arc;

use bytes::Bytes;
use sea_streamer_sql::table::Targets;
use sea_streamer_types::{
    ErrorKind, Result, Row, StreamName,
    backend::{
        Address, Committed, REMEMBERED_VERSIONS, SessionStore, TaskWrite, Writer, async_trait,
    },
};

use crate::{
    Sqlite, connection::Connection, database::Sql, failure::Outcome, log, reader::READ_BYTES,
    table, writer::SqliteWriter,
};

/// A claim's revision is the table's version. Another one means that a backup has been restored.
pub(crate) struct SqliteSession {
    sqlite: Sqlite,
    application: Arc<str>,
    targets: Arc<Targets>,
}

impl SqliteSession {
    pub(crate) fn new(sqlite: Sqlite, application: &str, targets: Targets) -> Self {
        Self { sqlite, application: application.into(), targets: targets.into() }
    }

    fn name_of(&self, task: &str) -> (Arc<str>, String) {
        (self.application.clone(), task.to_owned())
    }
}

#[async_trait]
impl SessionStore for SqliteSession {
    async fn claim(&self, task: &str, holder: &str) -> Result<u64> {
        let sql = "INSERT INTO tasks (application, name, holder) VALUES (?, ?, ?)
                   ON CONFLICT DO UPDATE SET holder = excluded.holder RETURNING version";
        let values = [&*self.application, task, holder].map(str::to_owned);
        let version = self.sqlite.database.write(move |db| db.value::<i64>(sql, values.clone()));
        Ok(version.await?.unwrap_or(0).unsigned_abs())
    }

    async fn prepare(&self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        match self.targets.is_table(stream) {
            true => table::check_table(&self.sqlite, stream).await,
            false => SqliteWriter::new(self.sqlite.clone()).prepare(stream, shards).await,
        }
    }

    async fn rows_after(&self, task: &str, version: u64) -> Result<Vec<Row>> {
        let (application, task) = self.name_of(task);
        let after = i64::try_from(version).unwrap_or(i64::MAX);
        let page = move |db: &Connection| {
            let sql = "SELECT key, value, version FROM task_rows
                       WHERE task_id = (SELECT id FROM tasks WHERE application = ? AND name = ?) AND version > ?
                       ORDER BY version";
            let mut statement = db.prepare_cached(sql)?;
            let mut found = statement.query((&*application, &task, after))?;
            let (mut rows, mut bytes) = (Vec::new(), 0);
            while bytes < READ_BYTES
                && let Some(row) = found.next()?
            {
                let (key, value, version): (Vec<u8>, Option<Vec<u8>>, i64) = row.try_into()?;
                bytes += 64 + key.len() + value.as_ref().map_or(0, Vec::len);
                rows.push(Row::new(key.into(), value.map(Bytes::from), version.unsigned_abs()));
            }
            Ok(rows)
        };
        self.sqlite.database.read(page).await
    }

    async fn horizon(&self, task: &str) -> Result<u64> {
        let (application, task) = self.name_of(task);
        let sql = "SELECT horizon FROM tasks WHERE application = ? AND name = ?";
        let horizon =
            self.sqlite.database.read(move |db| db.value::<i64>(sql, (&*application, &task)));
        Ok(horizon.await?.unwrap_or(0).unsigned_abs())
    }

    async fn commit(&self, writes: Vec<TaskWrite>) -> Result<Vec<Committed>> {
        let (application, address) = (self.application.clone(), self.sqlite.address.clone());
        let targets = self.targets.clone();
        let commit = move |db: &Connection| {
            writes
                .iter()
                .map(|write| write_task(db, &address, (&application, &targets), write))
                .collect()
        };
        self.sqlite.database.write(commit).await
    }
}

fn write_task(
    db: &Connection,
    address: &Address,
    (application, targets): (&str, &Targets),
    write: &TaskWrite,
) -> Outcome<Committed> {
    let TaskWrite { claim, records, changes } = write;
    let sql = "SELECT id, version FROM tasks WHERE application = ? AND name = ? AND holder = ?";
    let held: Vec<(i64, i64)> = db.all(sql, (application, &claim.task, &claim.holder))?;
    let (id, mut version) = *held.first().ok_or_else(|| address.fenced())?;
    if version.unsigned_abs() != claim.revision {
        let message = "the file has lost this task's latest commits, as when a backup is restored";
        return Err(address.error(ErrorKind::OutcomeUnknown, message).into());
    }
    for run in records.chunk_by(|a, b| a.0.stream() == b.0.stream() || !targets.has_tables()) {
        if targets.is_table(run[0].0.stream()) {
            table::write_rows(db, run)?.into_iter().try_for_each(|written| written.map(drop))?;
        } else if let Some(gone) = log::append(db, run)?.into_iter().find_map(Result::err) {
            return Err(gone.with_retryable(true).into());
        }
    }
    let old = (id, version - REMEMBERED_VERSIONS as i64);
    let sql = "DELETE FROM task_rows INDEXED BY deletions WHERE task_id = ? AND version <= ? AND value IS NULL";
    if db.run(sql, old)? > 0 {
        db.run("UPDATE tasks SET horizon = ?2 WHERE id = ?1", old)?;
    }
    for (key, value) in changes {
        version += 1;
        db.run(
            "REPLACE INTO task_rows VALUES (?, ?, ?, ?)",
            (id, &key[..], value.as_deref(), version),
        )?;
    }
    db.run("UPDATE tasks SET version = ? WHERE id = ?", (version, id))?;
    Ok(Committed { revision: version.unsigned_abs(), version: version.unsigned_abs() })
}
