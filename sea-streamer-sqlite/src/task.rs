//! Transactions, which are SQLite's own.

use bytes::Bytes;
use rusqlite::Connection;
use sea_streamer_types::{
    ErrorKind, Record, Result, Row, ShardId,
    backend::{REMEMBERED_VERSIONS, TaskStore, Writer, WriterSettings, async_trait},
};

use crate::{Sqlite, database::Sql, log, reader::READ_BYTES, writer::SqliteWriter};

pub(crate) struct SqliteTask {
    writer: SqliteWriter,
    id: i64,
    holder: String,
    /// The table's version as this holder left it. Another one means that a backup has been restored.
    version: i64,
}

impl SqliteTask {
    pub(crate) async fn open(
        sqlite: Sqlite,
        application: &str,
        task: &str,
        settings: &WriterSettings,
    ) -> Result<Self> {
        let sql = "INSERT INTO tasks (application, name, holder) VALUES (?, ?, ?)
                   ON CONFLICT DO UPDATE SET holder = excluded.holder RETURNING id, version";
        let values = [application, task, &settings.producer].map(str::to_owned);
        let opened = sqlite.database.write(move |db| db.all(sql, values.clone())).await?;
        let (id, version) = opened.first().copied().unwrap_or_default();
        let holder = settings.producer.clone();
        Ok(Self { writer: SqliteWriter::new(sqlite), id, holder, version })
    }
}

#[async_trait]
impl TaskStore for SqliteTask {
    fn writer(&mut self) -> &mut dyn Writer {
        &mut self.writer
    }

    async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>> {
        let after = (self.id, i64::try_from(version).unwrap_or(i64::MAX));
        let page = move |db: &Connection| {
            let sql = "SELECT key, value, version FROM task_rows WHERE task_id = ? AND version > ? ORDER BY version";
            let mut statement = db.prepare_cached(sql)?;
            let (mut found, mut rows, mut bytes) = (statement.query(after)?, Vec::new(), 0);
            while bytes < READ_BYTES
                && let Some(row) = found.next()?
            {
                let (key, value, version): (Vec<u8>, Option<Vec<u8>>, i64) = row.try_into()?;
                bytes += 64 + key.len() + value.as_ref().map_or(0, Vec::len);
                rows.push(Row::new(key.into(), value.map(Bytes::from), version.unsigned_abs()));
            }
            Ok(rows)
        };
        self.writer.sqlite.database.read(page).await
    }

    async fn horizon(&mut self) -> Result<u64> {
        let id = self.id;
        let horizon = self
            .writer
            .sqlite
            .database
            .read(move |db| db.value::<i64>("SELECT horizon FROM tasks WHERE id = ?", [id]));
        Ok(horizon.await?.unwrap_or(0).unsigned_abs())
    }

    async fn commit(
        &mut self,
        records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<Option<u64>> {
        let (id, holder, address) =
            (self.id, self.holder.clone(), self.writer.sqlite.address.clone());
        let expected = self.version;
        let commit = move |db: &Connection| {
            let version =
                db.value("SELECT version FROM tasks WHERE id = ? AND holder = ?", (id, &holder))?;
            let mut version: i64 = version.ok_or_else(|| address.fenced())?;
            if version != expected {
                let message =
                    "the file has lost this task's latest commits, as when a backup is restored";
                return Err(address.error(ErrorKind::OutcomeUnknown, message).into());
            }
            if let Some(gone) = log::append(db, &records)?.into_iter().find_map(Result::err) {
                return Err(gone.with_retryable(true).into());
            }
            let old = (id, version - REMEMBERED_VERSIONS as i64);
            let sql = "DELETE FROM task_rows INDEXED BY deletions WHERE task_id = ? AND version <= ? AND value IS NULL";
            if db.run(sql, old)? > 0 {
                db.run("UPDATE tasks SET horizon = ?2 WHERE id = ?1", old)?;
            }
            for (key, value) in &changes {
                version += 1;
                db.run(
                    "REPLACE INTO task_rows VALUES (?, ?, ?, ?)",
                    (id, &key[..], value.as_deref(), version),
                )?;
            }
            db.run("UPDATE tasks SET version = ? WHERE id = ?", (version, id))?;
            Ok(version)
        };
        self.version = self.writer.sqlite.database.write(commit).await?;
        Ok((self.version > expected).then_some(self.version.unsigned_abs()))
    }
}
