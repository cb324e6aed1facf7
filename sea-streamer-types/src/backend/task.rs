use async_trait::async_trait;
use bytes::Bytes;

use super::Writer;
use crate::{Record, Result, Row, ShardId};

/// One holder's access to a task: its table, and transactions that fail once it is fenced.
#[async_trait]
pub trait TaskStore: Send {
    /// Used only to [prepare](Writer::prepare) streams.
    fn writer(&mut self) -> &mut dyn Writer;

    /// The next page of rows with a version above `version`, in order; empty after the last.
    async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>>;

    /// Appends the records and changes the rows, all or nothing. Each change has a key of its own
    /// and gets a version above all earlier ones; the highest is returned, if there is a change.
    ///
    /// Any error but [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) means that nothing was written.
    async fn commit(
        &mut self,
        records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<Option<u64>>;
}
