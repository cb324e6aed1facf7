use async_trait::async_trait;
use bytes::Bytes;

use super::Writer;
use crate::{Record, Result, Row, ShardId};

/// A backend that forgets deletions by count keeps those within this many versions before a commit.
pub const REMEMBERED_VERSIONS: u64 = 10_000;

/// One holder's access to a task: its table, and transactions that fail once it is fenced.
#[async_trait]
pub trait TaskStore: Send {
    /// Used only to [prepare](Writer::prepare) streams.
    fn writer(&mut self) -> &mut dyn Writer;

    /// The next page of rows with a version above `version`, in order; empty after the last.
    async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>>;

    /// Deletions up to this version may have been forgotten.
    async fn horizon(&mut self) -> Result<u64> {
        Ok(0)
    }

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
