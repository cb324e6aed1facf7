//! A task with a transactional ID of its own, as in release 0.9, for an application without a topic for
//! claims.

use std::sync::Arc;

use bytes::Bytes;
use sea_streamer_types::{
    Record, Result, Row, ShardId,
    backend::{TaskStore, Writer, WriterSettings, async_trait},
};

use super::{
    producer::{TransactionalProducer, id_of_task},
    tables::{Tables, Work},
};
use crate::{Kafka, client::threads};

/// One for the transaction and one for the table.
const CALLS_AT_ONCE: usize = 2;

pub(super) struct Alone {
    name: String,
    producer: TransactionalProducer,
    tables: Tables,
    must_reopen: bool,
}

impl Alone {
    pub(super) async fn open(
        kafka: &Kafka,
        application: &str,
        task: &str,
        settings: &WriterSettings,
    ) -> Result<Self> {
        let [table, _] = kafka.compacted.of(application, &kafka.topics);
        table.prepare().await?;
        let (threads, id) = (Arc::new(threads(CALLS_AT_ONCE)?), id_of_task(application, task));
        let producer =
            TransactionalProducer::open(&kafka.topics, &threads, &id, settings, table.name())
                .await?;
        let tables = Tables::new(&kafka.topics, threads, table, None);
        tables.open(task);
        Ok(Self { name: task.to_owned(), producer, tables, must_reopen: false })
    }
}

#[async_trait]
impl TaskStore for Alone {
    fn writer(&mut self) -> &mut dyn Writer {
        &mut self.producer.writer
    }

    async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>> {
        self.tables.rows_after(&self.name, version).await
    }

    async fn horizon(&mut self) -> Result<u64> {
        self.tables.horizon(&self.name).await
    }

    async fn commit(
        &mut self,
        records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<Option<u64>> {
        if self.must_reopen {
            return Err(self.tables.reopen_because("an earlier transaction has failed"));
        }
        let mut work = Work::default();
        self.tables.add(&mut work, &self.name, records, changes);
        let committed = self.tables.commit(&mut self.producer, &work, None).await;
        let versions = committed.map_err(|failed| {
            self.must_reopen = failed.spends_id;
            failed.error
        })?;
        Ok(versions.into_iter().next().flatten())
    }
}
