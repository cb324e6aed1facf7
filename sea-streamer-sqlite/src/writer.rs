use std::collections::HashMap;

use sea_streamer_types::{
    Result, StreamName, StreamOptions,
    backend::{Batch, Pending, Writer, async_trait},
};

use crate::{Sqlite, database::Sql, log, worker::Access};

pub(crate) struct SqliteWriter {
    pub(crate) sqlite: Sqlite,
    /// The streams that have more than one shard.
    sharded: HashMap<StreamName, u32>,
}

impl SqliteWriter {
    pub(crate) fn new(sqlite: Sqlite) -> Self {
        Self { sqlite, sharded: HashMap::new() }
    }
}

#[async_trait]
impl Writer for SqliteWriter {
    /// Batches that queue while the disk syncs share the next commit.
    fn depth(&self) -> usize {
        8
    }

    async fn prepare(&mut self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        let name = stream.clone();
        let count = self.sqlite.database.write(move |db| {
            log::create(db, &name, &StreamOptions::new().shards(shards.unwrap_or(1)))?;
            Ok(log::options(db, &name)?.and_then(|options| options.shards).unwrap_or(1))
        });
        let count = count.await?;
        match count {
            1 => self.sharded.remove(stream),
            _ => self.sharded.insert(stream.clone(), count),
        };
        Ok(count)
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        let batch = batch.clone();
        let runs = batch
            .records()
            .chunk_by(|a, b| a.0.stream() == b.0.stream())
            .map(|run| run[0].0.stream());
        let streams: HashMap<_, _> =
            runs.map(|name| (name.clone(), self.sharded.get(name).copied().unwrap_or(1))).collect();
        let append = move |db: &_| {
            // A stream that was deleted since it was prepared is made again, as by a first send.
            for (name, shards) in &streams {
                log::create(db, name, &StreamOptions::new().shards(*shards))?;
            }
            log::append(db, batch.records())
        };
        let answer = self.sqlite.database.writer.submit(Access::Create, append).await?;
        // The worker has done the waiting. A retry from above could overtake a later batch.
        Ok(Box::pin(async { answer.await.map_err(|error| error.with_retryable(false)) }))
    }

    /// Moves what was written into the main file, because a process rarely closes its database.
    async fn close(&mut self) {
        let checkpoint = |db: &crate::connection::Connection| {
            db.value::<i64>("PRAGMA wal_checkpoint(PASSIVE)", [])
        };
        if let Ok(done) = self.sqlite.database.writer.submit(Access::Bare, checkpoint).await {
            _ = done.await;
        }
    }
}
