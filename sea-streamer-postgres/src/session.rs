//! Transactions, which are PostgreSQL's own. A claim's revision is the table's version, so another one
//! means that the server has gone back.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, stream};
use sea_streamer_sql::table::Targets;
use sea_streamer_types::{
    Error, ErrorKind, Result, Row, StreamName,
    backend::{
        Committed, REMEMBERED_VERSIONS, SessionStore, TaskWrite, WriterSettings, async_trait,
    },
};

use crate::{
    connection::{Call, Columns},
    database::Database,
    failure,
    streams::{self, Appending, READ_BYTES},
    table::Catalog,
};

pub(crate) struct Session {
    database: Arc<Database>,
    application: String,
    targets: Targets,
    catalog: Catalog,
}

impl Session {
    pub(crate) async fn open(
        database: &Arc<Database>,
        application: &str,
        is_table_sink: bool,
        settings: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        database.install().await?;
        Ok(Some(Arc::new(Self {
            database: database.clone(),
            application: application.to_owned(),
            targets: Targets::new(database.address(), is_table_sink, settings),
            catalog: Catalog::new(database.clone()),
        })))
    }

    fn call_for<'a>(&'a self, write: &'a TaskWrite) -> Call<'a> {
        let (keys, values): (Vec<_>, Vec<_>) =
            write.changes.iter().map(|(key, value)| (&key[..], value.as_deref())).unzip();
        Call {
            sql: "SELECT sea_streamer.commit_task($1, $2, $3, $4, $5, $6, $7)".into(),
            values: vec![
                Box::new(&self.application),
                Box::new(&write.claim.task),
                Box::new(&write.claim.holder),
                Box::new(write.claim.revision as i64),
                Box::new(REMEMBERED_VERSIONS as i64),
                Box::new(keys),
                Box::new(values),
            ],
        }
    }

    async fn try_commit(&self, writes: &[TaskWrite]) -> Result<Vec<Committed>> {
        let records = writes.iter().flat_map(|write| &write.records);
        let (rows, messages): (Vec<_>, Vec<_>) =
            records.partition(|(shard, _)| self.targets.is_table(shard.stream()));
        let mut calls = Vec::from_iter(writes.iter().map(|write| self.call_for(write)));
        calls.extend(self.catalog.calls(&rows).await?);
        streams::drain_before(&self.database, &messages).await?;
        // Last, since it locks the shards for all other writers.
        let appending = Appending::new(&messages);
        let (streams, bytes) = (appending.streams(), appending.bytes());
        calls.extend((!messages.is_empty()).then(|| appending.into_call(streams::APPEND)));

        let connection = self.database.pooled().await?;
        let answers = connection.transact(stream::iter(calls).map(Ok).boxed()).await;
        let answers =
            answers.map_err(|error| if rows.is_empty() { error } else { Catalog::blame(error) })?;
        if !streams.is_empty() {
            streams::notify(&connection, &streams).await;
        }
        let changes = writes.iter().flat_map(|write| &write.changes);
        let changed: usize =
            changes.map(|(key, value)| 64 + key.len() + value.as_ref().map_or(0, Bytes::len)).sum();
        self.database.note_written(bytes + changed);
        let committed = |row: &tokio_postgres::Row| {
            let version = row.at::<i64>(0).map_err(failure::in_doubt)?.unsigned_abs();
            Ok(Committed { revision: version, version })
        };
        answers[..writes.len()].iter().flatten().map(committed).collect()
    }

    fn explain(&self, error: Error) -> Error {
        let address = self.database.address();
        match failure::code(&error) {
            Some(failure::FENCED) => address.fenced(),
            Some(failure::COMMITS_ARE_LOST) => address.error(
                ErrorKind::OutcomeUnknown,
                "the server has lost this task's latest commits, as in a failover or a restore",
            ),
            _ => error,
        }
    }
}

#[async_trait]
impl SessionStore for Session {
    async fn claim(&self, task: &str, holder: &str) -> Result<u64> {
        let sql = "INSERT INTO sea_streamer.tasks (application, name, holder) VALUES ($1, $2, $3)
                   ON CONFLICT (application, name) DO UPDATE SET holder = $3 RETURNING version";
        let version = self.database.value::<i64>(sql, &[&self.application, &task, &holder]).await?;
        Ok(version.unwrap_or(0).unsigned_abs())
    }

    async fn prepare(&self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        match self.targets.is_table(stream) {
            true => self.catalog.refresh(stream).await.map(|_| 1),
            false => streams::prepare(&self.database, stream, shards).await,
        }
    }

    async fn rows_after(&self, task: &str, version: u64) -> Result<Vec<Row>> {
        let sql = "SELECT key, value, version FROM (
                       SELECT *, sum(size) OVER (ORDER BY version ROWS UNBOUNDED PRECEDING) - size AS before FROM (
                           SELECT *, 64 + length(key) + coalesce(length(value), 0) AS size FROM sea_streamer.task_rows
                           WHERE task_id = (SELECT id FROM sea_streamer.tasks WHERE application = $1 AND name = $2) AND version > $3
                           ORDER BY version LIMIT 8000) page) counted
                   WHERE before < $4 ORDER BY version";
        let after = i64::try_from(version).unwrap_or(i64::MAX);
        let rows =
            self.database.query(sql, &[&self.application, &task, &after, &READ_BYTES]).await?;
        let row = |row: &tokio_postgres::Row| {
            let value = row.at::<Option<&[u8]>>(1)?.map(Bytes::copy_from_slice);
            Ok(Row::new(
                Bytes::copy_from_slice(row.at(0)?),
                value,
                row.at::<i64>(2)?.unsigned_abs(),
            ))
        };
        rows.iter().map(row).collect()
    }

    async fn horizon(&self, task: &str) -> Result<u64> {
        let sql = "SELECT horizon FROM sea_streamer.tasks WHERE application = $1 AND name = $2";
        let horizon = self.database.value::<i64>(sql, &[&self.application, &task]).await?;
        Ok(horizon.unwrap_or(0).unsigned_abs())
    }

    async fn commit(&self, writes: Vec<TaskWrite>) -> Result<Vec<Committed>> {
        self.catalog
            .with_current_tables(|| self.try_commit(&writes))
            .await
            .map_err(|it| self.explain(it))
    }
}
