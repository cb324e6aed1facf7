//! The backend for Redis Streams, on Redis 7.0 or later and on Valkey: standalone, behind Sentinel or as
//! a cluster. Its schemes are `redis://`, `rediss://` and `redis+unix://`, and the same with `valkey`.

mod admin;
mod check;
mod entry;
mod extent;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod group;
mod keys;
mod layout;
mod loss;
mod net;
mod options;
mod own_types;
mod page;
mod plain;
mod queue;
mod reader;
mod slot;
mod task;
mod wire;
mod writer;

use std::{
    any::Any,
    collections::{HashMap, HashSet},
    fmt,
    ops::Deref,
    sync::{Arc, atomic::AtomicBool},
};

pub use options::RedisOptions;
pub use own_types::{PendingEntry, RedisConsumer, RedisMessage, RedisProducer};
use parking_lot::{Mutex, RwLock};
pub use plain::Plain;
use sea_streamer_types::{
    Capabilities, Capability, Error, ErrorKind, Loss, Message, Position, Record, Result, ShardId,
    StreamName, StreamUrl, Streamer,
    backend::{
        Address, Admin, Backend, Cursor, LeaseStore, Queue, Reader, SessionStore, Subscription,
        Writer, WriterSettings, async_trait,
    },
    internal::Limits,
};

use net::{Link, Server};
pub use wire::Refusal;

/// Redis's default `proto-max-bulk-len`. Over it, the server just drops the connection.
const MAX_MESSAGE_BYTES: usize = 512 << 20;

/// A script can pass about twice so many arguments to a command.
const MOST_FIELDS: usize = 3000;

/// A [`Streamer`] on a Redis server.
#[derive(Clone, Debug)]
pub struct RedisStreamer(Redis);

impl RedisStreamer {
    /// Connects to a URL like `redis://user:password@host:6379/3`.
    ///
    /// # Errors
    /// A bad URL, a server that cannot be reached within `connect_timeout`, refused credentials.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url.parse()?, RedisOptions::new()).await
    }

    /// [`connect`](Self::connect) with options, which the URL's own override.
    ///
    /// # Errors
    /// As for `connect`.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect_with(url: StreamUrl, options: RedisOptions) -> Result<Self> {
        let server = Arc::new(Server::connect(url, options).await?);
        let control = Link::new(server.clone());
        let waits = server.options.wait_replicas > 0 || server.options.wait_fsync;
        let durable = if waits { Link::new(server.clone()) } else { control.clone() };
        let client = Arc::new(Client {
            server,
            control,
            durable,
            sharded: RwLock::default(),
            with_large_entry: Mutex::default(),
            lacks_scripts: false.into(),
        });
        Ok(Self(Redis { client, keeps_entries: false }))
    }

    /// For a mirror: its consumers' messages have their [`original`](Self::original).
    #[doc(hidden)]
    #[must_use]
    pub fn keeping_entries(&self) -> Self {
        Self(Redis { keeps_entries: true, ..self.0.clone() })
    }

    /// What to give [`Record::with_original`] for an entry with the same fields, and if it `keeps_time` the same ID.
    #[doc(hidden)]
    pub fn original(message: &Message, keeps_time: bool) -> Option<bytes::Bytes> {
        let entry = message.annex::<entry::AsWritten>()?;
        if keeps_time { Some(entry.encoded.clone()) } else { entry.with_new_id() }
    }
}

impl Streamer for RedisStreamer {
    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(self.0.clone())
    }
}

#[derive(Clone)]
struct Redis {
    client: Arc<Client>,
    /// Whether messages carry their entries as written. That costs an allocation for each, so only a
    /// [`RedisConsumer`]'s do.
    keeps_entries: bool,
}

struct Client {
    server: Arc<Server>,
    /// For everything that neither blocks nor carries messages.
    control: Link,
    /// The same, or another if what is sent on it waits for replicas, which must not hold up leases.
    durable: Link,
    /// The streams whose shards have keys of their own, as last looked up, and whether that is
    /// only assumed from `shards=`.
    sharded: RwLock<HashMap<StreamName, bool>>,
    /// The keys whose first or last entry was large, as last looked up.
    with_large_entry: Mutex<HashSet<String>>,
    /// The server has refused a script that a reader can do without.
    lacks_scripts: AtomicBool,
}

impl Deref for Redis {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.server.address.url().fmt(f)
    }
}

#[async_trait]
impl Backend for Redis {
    fn address(&self) -> &Address {
        &self.server.address
    }

    fn capabilities(&self) -> Capabilities {
        use Capability::*;
        Capabilities::of(&[
            Replay,
            Positions,
            Shards,
            WorkQueue,
            Admin,
            RetentionByCount,
            Transactions,
        ])
    }

    fn check_stream(&self, stream: &StreamName) -> Result<()> {
        if stream.starts_with(keys::PREFIX) {
            let message = format!("names that start with {:?} are reserved", keys::PREFIX);
            return Err(Error::new(ErrorKind::Config, message).with_stream(stream));
        }
        Ok(())
    }

    fn check_record(&self, record: &Record) -> Result<()> {
        if record.size() > MAX_MESSAGE_BYTES {
            let message = format!("a message of {} bytes is over Redis's 512 MiB", record.size());
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(())
    }

    fn check_message(&self, stream: &StreamName, record: &Record) -> Result<()> {
        self.check_record(record)?;
        match entry::spelt_out(&self.server.options, stream, record)? {
            Some((_, fields)) if fields.len() > 2 * MOST_FIELDS => {
                Err(Error::new(ErrorKind::TooLarge, "an entry may have 3,000 fields at most"))
            }
            _ => Ok(()),
        }
    }

    async fn shard_counts(
        &self,
        streams: &[StreamName],
        assumed: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        let layouts = self.layouts(streams, assumed).await?;
        Ok(layouts.into_iter().map(|layout| layout?.shards).collect())
    }

    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
        Ok(Box::new(writer::RedisWriter::open(self.clone(), settings).await?))
    }

    async fn locate(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
        self.find(shards, position).await
    }

    async fn check_cursors(
        &self,
        cursors: &[(ShardId, Cursor)],
    ) -> Result<Vec<(Cursor, Option<Loss>)>> {
        self.check(cursors).await
    }

    async fn reader(&self, subscription: &Subscription) -> Result<Box<dyn Reader>> {
        let prefetch = Limits::of(subscription).prefetch;
        Ok(Box::new(reader::RedisReader::new(self.clone(), prefetch)))
    }

    async fn queue(&self, subscription: &Subscription) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::WorkQueue::new(self.clone(), subscription)))
    }

    async fn positions(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<Cursor>>> {
        self.group_positions(group, shards).await
    }

    fn leases(&self) -> Option<Arc<dyn LeaseStore>> {
        Some(Arc::new(self.clone()))
    }

    async fn stream_identity(&self, stream: &StreamName) -> Result<String> {
        self.identity(stream).await
    }

    async fn check_transaction(&self, streams: &[(StreamName, Option<u32>)]) -> Result<()> {
        self.home_of(streams).await.map(drop)
    }

    async fn open_session(
        &self,
        application: &str,
        settings: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        Ok(Some(Arc::new(task::RedisSession::open(self.clone(), application, settings).await?)))
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(self)
    }

    fn streamer(&self) -> Option<Box<dyn Any + Send>> {
        Some(Box::new(RedisStreamer(self.clone())))
    }
}
