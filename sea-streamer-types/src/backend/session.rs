use async_trait::async_trait;
use bytes::Bytes;

use crate::{Error, ErrorKind};
use crate::{Record, Result, Row, ShardId, StreamName};
use std::sync::Arc;

/// One holder's right to commit for one task.
#[derive(Clone, Debug)]
pub struct Claim {
    /// The task's name.
    pub task: String,
    /// A name that no other holder of any task has.
    pub holder: String,
    /// The backend's own count of the task's commits. Finding another shows that the server has gone back.
    pub revision: u64,
}

/// One task's part of a transaction.
#[derive(Clone, Debug)]
pub struct TaskWrite {
    /// Whose it is.
    pub claim: Claim,
    /// The records to append, each with its shard.
    pub records: Vec<(ShardId, Record)>,
    /// The rows to set or delete, each with a key of its own.
    pub changes: Vec<(Bytes, Option<Bytes>)>,
}

/// What a transaction has made of one task.
#[derive(Clone, Copy, Debug)]
pub struct Committed {
    /// For its claim, from now on.
    pub revision: u64,
    /// The table's highest version.
    pub version: u64,
}

/// An instance's access to all of an application's tasks, over one set of connections.
#[async_trait]
pub trait SessionStore: Send + Sync {
    /// Makes `holder` the task's only holder, and returns the revision for its [`Claim`].
    async fn claim(&self, task: &str, holder: &str) -> Result<u64>;

    /// Tells that the holder will send no more commits. Its claim may have failed or been given up.
    fn release(&self, _claim: &Claim) {}

    /// As [`Writer::prepare`](super::Writer::prepare).
    async fn prepare(&self, _stream: &StreamName, _shards: Option<u32>) -> Result<u32> {
        Err(read_only())
    }

    /// As [`TaskStore::rows_after`](super::TaskStore::rows_after).
    async fn rows_after(&self, task: &str, version: u64) -> Result<Vec<Row>>;

    /// As [`TaskStore::horizon`](super::TaskStore::horizon).
    async fn horizon(&self, task: &str) -> Result<u64>;

    /// Writes everything if every claim still holds, and otherwise nothing. Each task comes once.
    ///
    /// Any error but [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown) means that nothing was
    /// written. It need not say which task is to blame.
    async fn commit(&self, _writes: Vec<TaskWrite>) -> Result<Vec<Committed>> {
        Err(read_only())
    }
}

/// For a backend that reads a table without a claim.
pub(super) struct ReadOnly(pub(super) Arc<dyn SessionStore>);

#[async_trait]
impl SessionStore for ReadOnly {
    async fn claim(&self, _: &str, _: &str) -> Result<u64> {
        Ok(0)
    }

    async fn rows_after(&self, task: &str, version: u64) -> Result<Vec<Row>> {
        self.0.rows_after(task, version).await
    }

    async fn horizon(&self, task: &str) -> Result<u64> {
        self.0.horizon(task).await
    }
}

fn read_only() -> Error {
    Error::new(ErrorKind::Unsupported, "the session only reads")
}
