//! `postgres+table://`: upserts into the user's tables.

mod catalog;
mod statements;
mod writer;

use std::sync::Arc;

pub(crate) use catalog::{Catalog, RESOLVED};
use sea_streamer_sql::table::cannot_read;
use sea_streamer_types::{
    Capabilities, Capability, Record, Result, StreamName,
    backend::{
        Address, Backend, Queue, SessionStore, Subscription, Writer, WriterSettings, async_trait,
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
        let catalog = Catalog::new(self.0.clone());
        if let Some(table) = settings.anchor() {
            catalog.refresh(table).await?;
        }
        Ok(Box::new(writer::TableWriter::new(self.0.clone(), catalog)))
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
