//! The backend on a simulated server: connecting, writing, reading and administration.

use std::{collections::BTreeSet, sync::Arc};

use sea_streamer_types::{
    Capabilities, Capability, Error, ErrorKind, Loss, Position, Result, ShardId, StreamName,
    StreamOptions, Streamer,
    backend::{
        Address, Admin, Backend, Batch, Cursor, Fetched, LeaseStore, Pending, Queue, Reader,
        SessionStore, Subscription, Want, Writer, WriterSettings, async_trait,
    },
};

use super::{
    Server,
    data::{Data, number},
    queue::WorkQueue,
    task::Session,
};

/// Small, so that a backlog takes many reads.
const READ_MESSAGES: usize = 50;
const READ_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
pub(super) struct Connection {
    pub(super) server: Server,
    pub(super) address: Arc<Address>,
}

impl Connection {
    pub(super) fn data(&self) -> parking_lot::MutexGuard<'_, Data> {
        self.server.0.data.lock()
    }

    fn fetch(&self, wants: &[Want]) -> Vec<Fetched> {
        let (mut data, mut fetched) = (self.data(), Vec::new());
        for (index, want) in wants.iter().enumerate() {
            let lost = |to, loss| Fetched::Lost(index, to, self.address.loss(&want.shard, loss));
            let (mut at, from) = (want.from, number(want.from.next));
            let (checked, loss) = data.check(&want.shard, at);
            if let Some(loss) = loss {
                fetched.push(lost(checked, loss));
                continue;
            }
            let Some(shard) = data.shard(&want.shard) else { continue };
            if from < shard.first {
                fetched.push(lost(shard.cursor(shard.first), Loss::Trimmed(None)));
                continue;
            }
            if want.until.is_some_and(|until| number(until.next) > shard.end) {
                fetched.push(lost(checked, Loss::Truncated));
                continue;
            }
            if !checked.is_identical(at) {
                fetched.push(Fetched::Skipped(index, checked));
            }
            let mut bytes = 0;
            let page = shard.from(from).take(READ_MESSAGES).take_while(|message| {
                let had_room = bytes < READ_BYTES / wants.len();
                bytes += message.size();
                had_room
            });
            let page: Vec<_> = page.cloned().collect();
            at = at.past_all(&page);
            if !page.is_empty() {
                fetched.push(Fetched::Messages(index, page));
            } else if number(at.next) < shard.end {
                fetched.push(Fetched::Skipped(index, shard.cursor(shard.end)));
            }
        }
        fetched
    }
}

pub(super) fn gone() -> Error {
    Error::new(ErrorKind::NotFound, "a stream was deleted while being written").with_retryable(true)
}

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

pub(super) struct SimWriter {
    pub(super) connection: Connection,
    pub(super) producer: String,
}

#[async_trait]
impl Writer for SimWriter {
    async fn prepare(&mut self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        let mut data = self.connection.data();
        data.create(stream, &StreamOptions::new().shards(shards.unwrap_or(1)));
        Ok(data.streams[stream].shards.len() as u32)
    }

    /// A batch is written once, and only after all before it that may yet be retried.
    async fn write(&mut self, batch: &Batch) -> Result<Pending> {
        let server = &self.connection.server;
        let written = server.change(|data| {
            let done = data.producers.entry(self.producer.clone()).or_default();
            done.retain(|&number| number > batch.settled);
            if done.contains(&batch.number) {
                return Ok(vec![Ok(None); batch.records().len()]);
            }
            if batch.number - 1 > batch.settled && !done.contains(&(batch.number - 1)) {
                return Err(Error::new(ErrorKind::Unavailable, "an earlier batch comes first"));
            }
            let sequences = data.append(batch.records(), server.0.marks).ok_or_else(gone)?;
            data.producers.entry(self.producer.clone()).or_default().insert(batch.number);
            Ok(sequences.into_iter().map(|sequence| Ok(Some(sequence))).collect())
        });
        Ok(Box::pin(async { written }))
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
