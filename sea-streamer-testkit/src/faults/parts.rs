//! The writers, readers and stores that a wrapped backend hands out.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use sea_streamer_types::{
    Bytes, Error, Message, Record, Result, Row, Sequence, ShardId, StreamName,
    backend::{
        Batch, Change, Claim, Committed, Cursor, Fetched, LeaseStore, Membership, OnLoss, Pending,
        Queue, Reader, SessionStore, TaskStore, TaskWrite, Want, Writer, async_trait,
    },
};

use super::{Call, Faults};

pub(super) struct Part<T> {
    pub(super) inner: T,
    pub(super) faults: Faults,
}

#[async_trait]
impl Writer for Part<Box<dyn Writer>> {
    fn depth(&self) -> usize {
        self.inner.depth()
    }

    async fn prepare(&mut self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        self.faults.around(Call::Lookup, self.inner.prepare(stream, shards)).await
    }

    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        let afterwards = self.faults.before(Call::Write).await?;
        let answer = self.inner.write(batch).await?;
        Ok(Box::pin(async { afterwards.answer(answer.await).await }))
    }

    async fn close(&mut self) {
        self.inner.close().await;
    }

    fn finisher(&self) -> Option<futures::future::BoxFuture<'static, Result<()>>> {
        self.inner.finisher()
    }
}

#[async_trait]
impl Reader for Part<Box<dyn Reader>> {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        self.faults.around(Call::Read, self.inner.read(wants)).await
    }
}

/// A backend reports a loss again if the answer that had it was lost, so this does too.
pub(super) struct WrappedQueue {
    pub(super) inner: Box<dyn Queue>,
    pub(super) faults: Faults,
    pub(super) unanswered: Mutex<Vec<Error>>,
}

#[async_trait]
impl Queue for WrappedQueue {
    async fn receive(
        &self,
        shards: &[(ShardId, Option<Cursor>)],
        limit: usize,
    ) -> Result<Option<Vec<Result<Message>>>> {
        let losses = std::mem::take(&mut *self.unanswered.lock());
        if !losses.is_empty() {
            return Ok(Some(losses.into_iter().map(Err).collect()));
        }
        let receive = async {
            let found = self.inner.receive(shards, limit).await?;
            let errors = found.iter().flatten().filter_map(|item| item.as_ref().err());
            self.unanswered.lock().extend(errors.filter(|error| error.loss().is_some()).cloned());
            Ok(found)
        };
        let found = self.faults.around(Call::Read, receive).await?;
        self.unanswered.lock().clear();
        Ok(found)
    }

    fn stop(&self) {
        self.inner.stop();
    }

    async fn start_at(&self, positions: &[(ShardId, Cursor)]) -> Result<()> {
        self.faults.around(Call::Commit, self.inner.start_at(positions)).await
    }

    async fn ack(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        self.faults.around(Call::Commit, self.inner.ack(messages)).await
    }

    async fn hand_back(&self, shard: &ShardId, sequence: Sequence, delay: Duration) -> Result<()> {
        self.faults.around(Call::Commit, self.inner.hand_back(shard, sequence, delay)).await
    }

    async fn keep(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        self.faults.around(Call::Lease, self.inner.keep(messages)).await
    }

    async fn leave(&self, shards: &[ShardId]) -> Result<()> {
        self.faults.around(Call::Lease, self.inner.leave(shards)).await?;
        self.unanswered.lock().pop().map_or(Ok(()), Err)
    }
}

#[async_trait]
impl LeaseStore for Part<Arc<dyn LeaseStore>> {
    async fn announce(&self, group: &str, member: &str, text: &str, lease: Duration) -> Result<()> {
        self.faults.around(Call::Lease, self.inner.announce(group, member, text, lease)).await
    }

    async fn withdraw(&self, group: &str, member: &str) -> Result<()> {
        self.faults.around(Call::Lease, self.inner.withdraw(group, member)).await
    }

    async fn members(&self, group: &str) -> Result<Vec<(String, String)>> {
        self.faults.around(Call::Lease, self.inner.members(group)).await
    }

    async fn owners(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<String>>> {
        self.faults.around(Call::Lease, self.inner.owners(group, shards)).await
    }

    async fn hold(
        &self,
        group: &str,
        member: &str,
        shards: &[ShardId],
        lease: Duration,
        acquire: bool,
    ) -> Result<Vec<bool>> {
        self.faults
            .around(Call::Lease, self.inner.hold(group, member, shards, lease, acquire))
            .await
    }

    async fn release(&self, group: &str, member: &str, shards: &[ShardId]) -> Result<()> {
        self.faults.around(Call::Lease, self.inner.release(group, member, shards)).await
    }

    async fn commit(
        &self,
        group: &str,
        owner: Option<&str>,
        positions: &[(ShardId, Cursor)],
    ) -> Result<Vec<bool>> {
        self.faults.around(Call::Commit, self.inner.commit(group, owner, positions)).await
    }
}

#[async_trait]
impl Membership for Part<Box<dyn Membership>> {
    async fn offer(&mut self, shards: &[ShardId]) -> Result<()> {
        self.inner.offer(shards).await
    }

    async fn changed(&mut self) -> Result<Change> {
        self.inner.changed().await
    }

    fn on_loss(&mut self, stop: OnLoss) {
        self.inner.on_loss(stop);
    }

    async fn commit(&mut self, positions: &[(ShardId, Cursor)]) -> Result<bool> {
        self.faults.around(Call::Commit, self.inner.commit(positions)).await
    }

    async fn release(&mut self, shards: &[ShardId]) -> Result<()> {
        self.inner.release(shards).await
    }

    async fn leave(&mut self) -> Result<()> {
        self.inner.leave().await
    }
}

#[async_trait]
impl TaskStore for Part<Box<dyn TaskStore>> {
    fn writer(&mut self) -> &mut dyn Writer {
        self.inner.writer()
    }

    async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>> {
        self.faults.around(Call::Lookup, self.inner.rows_after(version)).await
    }

    async fn horizon(&mut self) -> Result<u64> {
        self.faults.around(Call::Lookup, self.inner.horizon()).await
    }

    async fn commit(
        &mut self,
        records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<Option<u64>> {
        self.faults.around(Call::Transaction, self.inner.commit(records, changes)).await
    }
}

#[async_trait]
impl SessionStore for Part<Arc<dyn SessionStore>> {
    async fn claim(&self, task: &str, holder: &str) -> Result<u64> {
        self.faults.around(Call::OpenTask, self.inner.claim(task, holder)).await
    }

    fn release(&self, claim: &Claim) {
        self.inner.release(claim);
    }

    async fn prepare(&self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        self.faults.around(Call::Lookup, self.inner.prepare(stream, shards)).await
    }

    async fn rows_after(&self, task: &str, version: u64) -> Result<Vec<Row>> {
        self.faults.around(Call::Lookup, self.inner.rows_after(task, version)).await
    }

    async fn horizon(&self, task: &str) -> Result<u64> {
        self.faults.around(Call::Lookup, self.inner.horizon(task)).await
    }

    async fn commit(&self, writes: Vec<TaskWrite>) -> Result<Vec<Committed>> {
        self.faults.around(Call::Transaction, self.inner.commit(writes)).await
    }
}
