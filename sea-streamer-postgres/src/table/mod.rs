//! `postgres+table://`: upserts into the user's tables.

mod catalog;
mod statements;

use std::sync::Arc;

pub(crate) use catalog::{Catalog, RESOLVED};
use sea_streamer_sql::table::cannot_read;
use sea_streamer_types::{
    Capabilities, Capability, Record, Result, StreamName,
    backend::{
        Address, Backend, Batch, Pending, Queue, SessionStore, Subscription, Writer,
        WriterSettings, Written, async_trait,
    },
};

use crate::{
    database::Database,
    session::Session,
    streams::{Streams, check_size},
};

#[derive(Debug)]
pub(crate) struct TableSink(pub(crate) Arc<Database>);

#[async_trait]
impl Backend for TableSink {
    fn address(&self) -> &Address {
        self.0.address()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::of(&[Capability::Transactions])
    }

    fn check_record(&self, record: &Record) -> Result<()> {
        check_size(record)
    }

    async fn shard_counts(
        &self,
        tables: &[StreamName],
        _: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        Ok(vec![Some(1); tables.len()])
    }

    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
        let catalog = Arc::new(Catalog::new(self.0.clone()));
        if let Some(table) = settings.anchor() {
            catalog.refresh(table).await?;
        }
        Ok(Box::new(TableWriter { database: self.0.clone(), catalog }))
    }

    async fn queue(&self, _: &Subscription) -> Result<Box<dyn Queue>> {
        Err(cannot_read(self.address(), "read a table with postgres+cdc://"))
    }

    async fn open_session(
        &self,
        application: &str,
        settings: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        Session::open(&self.0, application, true, settings).await
    }

    fn streams_beside_tables(&self) -> Option<Arc<dyn Backend>> {
        Some(Arc::new(Streams(self.0.clone())))
    }
}

#[derive(Clone)]
struct TableWriter {
    database: Arc<Database>,
    catalog: Arc<Catalog>,
}

impl TableWriter {
    /// What is refused is halved until one row is left, so the others are written, and in order. A retry writes
    /// them all again, which leaves the table the same.
    async fn write_all(self, batch: Batch) -> Result<Written> {
        let rows = Vec::from_iter(batch.records());
        let (mut written, mut parts) = (Vec::new(), vec![&rows[..]]);
        while let Some(part) = parts.pop() {
            let attempt = || async {
                let calls = self.catalog.calls(part).await?;
                self.database.pooled().await?.transact(&calls).await.map_err(Catalog::blame)
            };
            match self.catalog.with_current_tables(attempt).await {
                Ok(_) => written.extend(part.iter().map(|_| Ok(None))),
                Err(error) if error.is_bad_record() && part.len() > 1 => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
                Err(error)
                    if error.is_retryable()
                        || error.kind() == sea_streamer_types::ErrorKind::OutcomeUnknown =>
                {
                    return Err(error.with_retryable(true));
                }
                Err(error) => written.extend(
                    part.iter().map(|(shard, _)| Err(error.clone().with_stream(shard.stream()))),
                ),
            }
        }
        Ok(written)
    }
}

#[async_trait]
impl Writer for TableWriter {
    fn depth(&self) -> usize {
        1
    }

    async fn prepare(&mut self, table: &StreamName, _: Option<u32>) -> Result<u32> {
        self.catalog.refresh(table).await.map(|_| 1)
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        Ok(Box::pin(self.clone().write_all(batch.clone())))
    }
}
