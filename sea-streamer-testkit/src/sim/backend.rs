//! The backend on a simulated server: connecting, writing, reading and administration.

use std::{collections::BTreeSet, sync::Arc};

use sea_streamer_types::{
    Capabilities, Capability, ErrorKind, Loss, Position, Result, ShardId, StreamName,
    StreamOptions, StreamUrl, Streamer,
    backend::{
        Address, Admin, Backend, Cursor, Fetched, LeaseStore, Queue, Reader, SessionStore,
        Subscription, Want, Writer, WriterSettings, async_trait,
    },
};

use super::{
    Server,
    connection::{Connection, SimWriter},
    data::number,
    queue::WorkQueue,
    task::Session,
};

impl Streamer for Connection {
    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }
}

#[async_trait]
impl Backend for Connection {
    fn address(&self) -> &Address {
        &self.address
    }

    fn capabilities(&self) -> Capabilities {
        use Capability::*;
        Capabilities::of(&[Replay, Positions, Shards, WorkQueue, Admin, Transactions])
    }

    async fn shard_counts(
        &self,
        streams: &[StreamName],
        _: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        let data = self.data();
        Ok(streams.iter().map(|name| Some(data.streams.get(name)?.shards.len() as u32)).collect())
    }

    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
        Ok(Box::new(SimWriter { connection: self.clone(), producer: settings.producer.clone() }))
    }

    async fn locate(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
        let (mut data, nowhere) = (self.data(), Cursor::new(0.into(), None));
        Ok(shards.iter().map(|id| data.shard(id).map_or(nowhere, |s| s.locate(position))).collect())
    }

    async fn check_cursors(
        &self,
        cursors: &[(ShardId, Cursor)],
    ) -> Result<Vec<(Cursor, Option<Loss>)>> {
        let mut data = self.data();
        Ok(cursors.iter().map(|(id, at)| data.check(id, *at)).collect())
    }

    async fn reader(&self, _: &Subscription) -> Result<Box<dyn Reader>> {
        Ok(Box::new(self.clone()))
    }

    async fn queue(&self, subscription: &Subscription) -> Result<Box<dyn Queue>> {
        Ok(Box::new(WorkQueue::new(self.clone(), subscription)))
    }

    async fn positions(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<Cursor>>> {
        Ok(shards.iter().map(|shard| self.server.position(shard, group)).collect())
    }

    fn leases(&self) -> Option<Arc<dyn LeaseStore>> {
        Some(Arc::new(self.clone()))
    }

    async fn stream_identity(&self, stream: &StreamName) -> Result<String> {
        let found = self.data().streams.get(stream).map(|stream| stream.identity.clone());
        found.ok_or_else(|| self.address.no_such_stream(stream))
    }

    async fn open_session(
        &self,
        application: &str,
        _: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        Ok(Some(Arc::new(Session {
            connection: self.clone(),
            application: application.to_owned(),
        })))
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(self)
    }
}

#[async_trait]
impl Reader for Connection {
    async fn read(&mut self, wants: &[Want]) -> Result<Vec<Fetched>> {
        loop {
            let changed = self.server.0.changed.notified();
            let fetched = self.fetch(wants);
            if !fetched.is_empty() {
                return Ok(fetched);
            }
            changed.await;
        }
    }
}

#[async_trait]
impl Admin for Connection {
    async fn create_stream(&self, stream: &StreamName, options: &StreamOptions) -> Result<()> {
        if self.server.change(|data| data.create(stream, options)) {
            return Ok(());
        }
        Err(self.address.error(ErrorKind::AlreadyExists, "the stream exists already"))
    }

    async fn alter_stream(
        &self,
        stream: &StreamName,
        _: &StreamOptions,
        new: &StreamOptions,
    ) -> Result<()> {
        let altered = self.server.change(|data| data.alter(stream, new));
        altered.ok_or_else(|| self.address.no_such_stream(stream))
    }

    async fn list_streams(&self) -> Result<Vec<StreamName>> {
        Ok(self.data().streams.keys().cloned().collect())
    }

    async fn stream_options(&self, stream: &StreamName) -> Result<StreamOptions> {
        Ok(self.data().streams.get(stream).map(|stream| stream.options.clone()).unwrap_or_default())
    }

    async fn trim(&self, before: &[(ShardId, Cursor)]) -> Result<()> {
        before.iter().for_each(|(shard, cursor)| self.server.trim(shard, number(cursor.next)));
        Ok(())
    }

    async fn delete_stream(&self, stream: &StreamName, _: u32) -> Result<()> {
        self.server.change(|data| data.streams.remove(stream));
        Ok(())
    }

    async fn list_groups(&self) -> Result<Vec<String>> {
        let data = self.data();
        let groups = data.streams.values().flat_map(|s| &s.shards).flat_map(|shard| &shard.groups);
        let names: BTreeSet<_> =
            groups.filter(|(_, group)| group.position.is_some()).map(|(name, _)| name).collect();
        Ok(names.into_iter().cloned().collect())
    }

    async fn delete_group(&self, group: &str, shards: &[ShardId]) -> Result<()> {
        let mut data = self.data();
        shards.iter().for_each(|id| _ = data.shard(id).map(|shard| shard.groups.remove(group)));
        Ok(())
    }
}

impl Server {
    /// Connects as to a URL like `sim://name/stream`.
    ///
    /// # Errors
    /// The URL has an unknown option or a bad name.
    pub fn connect(&self, url: StreamUrl) -> Result<impl Streamer + use<>> {
        let address = Arc::new(Address::new(url, 0, &[], |_| false)?);
        Ok(Connection { server: self.clone(), address })
    }
}
