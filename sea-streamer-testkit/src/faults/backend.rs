//! A backend that passes each call through [`Faults`].

use std::sync::Arc;

use sea_streamer_types::{
    Capabilities, Loss, Position, Record, Result, ShardId, StreamName, Streamer,
    backend::{
        Address, Admin, Backend, Cursor, LeaseStore, Membership, Queue, Reader, SessionStore,
        Subscription, TaskStore, Writer, WriterSettings, async_trait,
    },
};

use super::{
    Call, Faults,
    parts::{Part, WrappedQueue},
};

#[derive(Clone, Debug)]
pub(super) struct Wrapped {
    pub(super) inner: Arc<dyn Backend>,
    pub(super) faults: Faults,
}

impl Wrapped {
    fn part<T>(&self, inner: T) -> Part<T> {
        Part { inner, faults: self.faults.clone() }
    }
}

impl Streamer for Wrapped {
    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }
}

#[async_trait]
impl Backend for Wrapped {
    fn address(&self) -> &Address {
        self.inner.address()
    }

    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn check_stream(&self, stream: &StreamName) -> Result<()> {
        self.inner.check_stream(stream)
    }

    fn check_record(&self, record: &Record) -> Result<()> {
        self.inner.check_record(record)
    }

    async fn shard_counts(
        &self,
        streams: &[StreamName],
        assumed: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        self.faults.around(Call::Lookup, self.inner.shard_counts(streams, assumed)).await
    }

    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
        Ok(Box::new(self.part(self.inner.writer(settings).await?)))
    }

    async fn locate(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
        self.faults.around(Call::Lookup, self.inner.locate(shards, position)).await
    }

    async fn check_cursors(
        &self,
        cursors: &[(ShardId, Cursor)],
    ) -> Result<Vec<(Cursor, Option<Loss>)>> {
        self.faults.around(Call::Lookup, self.inner.check_cursors(cursors)).await
    }

    async fn reader(&self, subscription: &Subscription) -> Result<Box<dyn Reader>> {
        Ok(Box::new(self.part(self.inner.reader(subscription).await?)))
    }

    async fn queue(&self, subscription: &Subscription) -> Result<Box<dyn Queue>> {
        let (inner, faults) = (self.inner.queue(subscription).await?, self.faults.clone());
        Ok(Box::new(WrappedQueue { inner, faults, unanswered: Default::default() }))
    }

    async fn positions(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<Cursor>>> {
        self.faults.around(Call::Lookup, self.inner.positions(group, shards)).await
    }

    fn leases(&self) -> Option<Arc<dyn LeaseStore>> {
        Some(Arc::new(self.part(self.inner.leases()?)))
    }

    async fn store_positions(&self, group: &str, positions: &[(ShardId, Cursor)]) -> Result<()> {
        self.faults.around(Call::Commit, self.inner.store_positions(group, positions)).await
    }

    async fn join(&self, subscription: &Subscription) -> Result<Box<dyn Membership>> {
        if self.inner.leases().is_some() {
            return OnLeases(self.clone()).join(subscription).await;
        }
        Ok(Box::new(self.part(self.inner.join(subscription).await?)))
    }

    async fn stream_identity(&self, stream: &StreamName) -> Result<String> {
        self.faults.around(Call::Lookup, self.inner.stream_identity(stream)).await
    }

    async fn check_transaction(&self, streams: &[(StreamName, Option<u32>)]) -> Result<()> {
        self.inner.check_transaction(streams).await
    }

    async fn open_task(
        &self,
        application: &str,
        task: &str,
        settings: &WriterSettings,
    ) -> Result<Box<dyn TaskStore>> {
        let opening = self.inner.open_task(application, task, settings);
        Ok(Box::new(self.part(self.faults.around(Call::OpenTask, opening).await?)))
    }

    async fn open_session(
        &self,
        application: &str,
        settings: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        let store = self.inner.open_session(application, settings).await?;
        Ok(store.map(|store| Arc::new(self.part(store)) as _))
    }

    async fn open_read_only_session(
        &self,
        application: &str,
        settings: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        let store = self.inner.open_read_only_session(application, settings).await?;
        Ok(store.map(|store| Arc::new(self.part(store)) as _))
    }

    fn admin(&self) -> Option<&dyn Admin> {
        self.inner.admin()
    }
}

/// Has the trait's own `join`, which runs on the wrapped leases.
#[derive(Debug)]
struct OnLeases(Wrapped);

#[async_trait]
impl Backend for OnLeases {
    fn address(&self) -> &Address {
        self.0.address()
    }

    fn capabilities(&self) -> Capabilities {
        Backend::capabilities(&self.0)
    }

    async fn shard_counts(
        &self,
        streams: &[StreamName],
        assumed: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        self.0.shard_counts(streams, assumed).await
    }

    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
        self.0.writer(settings).await
    }

    fn leases(&self) -> Option<Arc<dyn LeaseStore>> {
        self.0.leases()
    }
}
