//! A producer's rows. Batches that wait together share a transaction.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use sea_streamer_types::{
    ErrorKind, Record, Result, ShardId, StreamName,
    backend::{Batch, Pending, Writer, Written, async_trait},
};

use super::Catalog;
use crate::database::Database;

const STATEMENT_ROWS: usize = 1000;

pub(super) struct TableWriter(Arc<Shared>);

struct Shared {
    database: Arc<Database>,
    catalog: Catalog,
    /// By number: the batches that nobody has begun, and the answers for those that an earlier one took along.
    waiting: Mutex<BTreeMap<u64, Batch>>,
    answers: Mutex<BTreeMap<u64, Result<Written>>>,
}

impl TableWriter {
    pub(super) fn new(database: Arc<Database>, catalog: Catalog) -> Self {
        Self(Arc::new(Shared {
            database,
            catalog,
            waiting: Mutex::default(),
            answers: Mutex::default(),
        }))
    }
}

impl Shared {
    /// Only the oldest batch's answer is awaited, so nothing overtakes a batch that has to be retried.
    async fn answer(self: Arc<Self>, number: u64) -> Result<Written> {
        if let Some(answer) = self.answers.lock().remove(&number) {
            return answer;
        }
        let batches = Vec::from_iter((number..).map_while(|it| self.waiting.lock().remove(&it)));
        let rows = Vec::from_iter(batches.iter().flat_map(Batch::records));
        let mut written = self.write_all(&rows).await.map(Vec::into_iter);
        let mut answers = self.answers.lock();
        for batch in &batches {
            let own = written.as_mut().map(|all| all.take(batch.records().len()).collect());
            answers.insert(batch.number, own.map_err(|error| error.clone()));
        }
        answers.remove(&number).unwrap_or(Ok(Vec::new()))
    }

    /// What is refused is halved until one row is left, so the others are written, and in order. A retry writes
    /// them all again, which leaves the table the same.
    async fn write_all(&self, rows: &[&(ShardId, Record)]) -> Result<Written> {
        let (mut written, mut parts) = (Vec::new(), vec![rows]);
        while let Some(part) = parts.pop() {
            match self.catalog.with_current_tables(|| self.commit(part)).await {
                Ok(()) => written.extend(part.iter().map(|_| Ok(None))),
                Err(error) if error.is_bad_record() && part.len() > 1 => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
                Err(error) if error.is_retryable() || error.kind() == ErrorKind::OutcomeUnknown => {
                    return Err(error.with_retryable(true));
                }
                Err(error) => written.extend(
                    part.iter().map(|(shard, _)| Err(error.clone().with_stream(shard.stream()))),
                ),
            }
        }
        Ok(written)
    }

    async fn commit(&self, rows: &[&(ShardId, Record)]) -> Result<()> {
        let calls = stream::try_unfold(rows, |rest| async move {
            let (now, later) = rest.split_at(rest.len().min(STATEMENT_ROWS));
            // The connection's task sends the previous statement meanwhile.
            tokio::task::yield_now().await;
            let calls = stream::iter(self.catalog.calls(now).await?).map(Ok);
            Result::Ok((!now.is_empty()).then_some((calls, later)))
        });
        let connection = self.database.pooled().await?;
        connection.transact(calls.try_flatten().boxed()).await.map(drop).map_err(Catalog::blame)
    }
}

#[async_trait]
impl Writer for TableWriter {
    fn depth(&self) -> usize {
        16
    }

    async fn prepare(&mut self, table: &StreamName, _: Option<u32>) -> Result<u32> {
        self.0.catalog.refresh(table).await.map(|_| 1)
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        self.0.waiting.lock().insert(batch.number, batch.clone());
        Ok(Box::pin(self.0.clone().answer(batch.number)))
    }
}
