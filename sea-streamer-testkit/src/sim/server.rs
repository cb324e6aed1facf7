//! A simulated server, and what can befall its data.

use std::sync::Arc;

use parking_lot::Mutex;
use sea_streamer_types::{Message, ShardId, StreamOptions, backend::Cursor};
use tokio::sync::Notify;

use super::data::{Data, number};

/// A server in memory, with replay, groups, work queues and transactions. Clones are the same server.
#[derive(Clone, Debug)]
pub struct Server(pub(super) Arc<Shared>);

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) data: Mutex<Data>,
    pub(super) changed: Notify,
    /// Whether each write is followed by a sequence without a message.
    pub(super) marks: bool,
}

/// All that a [`Server`] held at one moment. The default holds nothing.
#[derive(Clone, Debug, Default)]
pub struct Backup(Data);

impl Backup {
    /// Whether it has a row of this task.
    pub fn has_committed(&self, application: &str, task: &str) -> bool {
        let table = self.0.tasks.get(&(application.to_owned(), task.to_owned()));
        table.is_some_and(|table| table.rows.values().any(|(_, value)| value.is_some()))
    }
}

impl Server {
    /// An empty server. With `marks`, each write is followed by a sequence without a message, as a Kafka
    /// transaction is.
    pub fn new(marks: bool) -> Self {
        Self(Arc::new(Shared { data: Mutex::default(), changed: Notify::new(), marks }))
    }

    /// Changes the data, and wakes the readers.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Data) -> T) -> T {
        let result = change(&mut self.0.data.lock());
        self.0.changed.notify_waiters();
        result
    }

    /// Makes a stream, in place of any that has the name, and so of its groups' positions.
    pub fn replace(&self, stream: &str, shards: u32) {
        self.change(|data| {
            data.streams.remove(stream);
            data.create(&stream.into(), &StreamOptions::new().shards(shards));
        });
    }

    /// Removes the messages before a sequence.
    pub fn trim(&self, shard: &ShardId, before: u64) {
        self.change(|data| data.shard(shard).map(|shard| shard.trim(before)));
    }

    /// Removes the messages from a sequence on, and gives their sequences out again. Groups keep their
    /// positions, as after an unclean election in Kafka.
    pub fn truncate(&self, shard: &ShardId, from: u64) {
        self.change(|data| {
            if let Some(shard) = data.shard(shard) {
                shard.end = from.clamp(shard.first, shard.end);
                shard.messages.retain(|message| number(message.sequence()) < from);
            }
        });
    }

    /// A copy of everything.
    pub fn back_up(&self) -> Backup {
        Backup(self.0.data.lock().clone())
    }

    /// Goes back to a backup, under whoever is connected.
    pub fn restore(&self, backup: Backup) {
        self.change(|data| *data = backup.0);
    }

    /// From now on, refuses a whole transaction if one of its payloads has so many bytes.
    pub fn refuse_payloads_from(&self, bytes: usize) {
        self.change(|data| data.refused_size = Some(bytes));
    }

    /// Gives a stream more shards.
    pub fn grow(&self, stream: &str, shards: u32) {
        self.change(|data| data.alter(&stream.into(), &StreamOptions::new().shards(shards)));
    }

    /// Ends the leases on all shards, as a server that has forgotten them would.
    pub fn drop_leases(&self) {
        self.change(|data| {
            let shards = data.streams.values_mut().flat_map(|stream| &mut stream.shards);
            shards.flat_map(|shard| shard.groups.values_mut()).for_each(|group| group.owner = None);
        });
    }

    /// What a stream holds, shard after shard.
    pub fn messages(&self, stream: &str) -> Vec<Message> {
        let data = self.0.data.lock();
        let shards = data.streams.get(stream).into_iter().flat_map(|stream| &stream.shards);
        shards.flat_map(|shard| shard.messages.iter().cloned()).collect()
    }

    /// The sequence that the shard's next message gets.
    pub fn end(&self, shard: &ShardId) -> u64 {
        self.0.data.lock().shard(shard).map_or(0, |shard| shard.end)
    }

    /// Where a group resumes.
    pub fn position(&self, shard: &ShardId, group: &str) -> Option<Cursor> {
        self.0.data.lock().shard(shard)?.groups.get(group)?.resumes_at()
    }
}
