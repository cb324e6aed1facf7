//! The `redis://` backend, on Redis Streams. It needs Redis 7.0 or later, or Valkey.

mod admin;
mod connection;
mod entry;
mod extent;
mod group;
mod keys;
mod layout;
mod options;
mod queue;
mod reader;
mod reply;
mod writer;

use std::{collections::HashSet, fmt, ops::Deref, sync::Arc};

pub use options::RedisOptions;
use parking_lot::RwLock;
use sea_streamer_types::{
    Capabilities, Capability, Error, ErrorKind, Position, Record, Result, ShardId, StreamName,
    StreamUrl, Streamer,
    backend::{
        Address, Admin, Backend, Cursor, Membership, Queue, Reader, Subscription, Writer,
        WriterSettings, async_trait, join_by_lease,
    },
};

use connection::{Link, Server};

/// Redis's default `proto-max-bulk-len`. Over it, the server just drops the connection.
const MAX_MESSAGE_BYTES: usize = 512 << 20;

/// A [`Streamer`] on a Redis server.
#[derive(Clone, Debug)]
pub struct RedisStreamer(Redis);

impl RedisStreamer {
    /// Connects to a URL like `redis://user:password@host:6379/3`.
    ///
    /// # Errors
    /// A bad URL, a server that cannot be reached within `connect_timeout`, refused credentials.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url.parse()?, RedisOptions::new()).await
    }

    /// [`connect`](Self::connect) with options, which the URL's own override.
    ///
    /// # Errors
    /// As for `connect`.
    pub async fn connect_with(url: StreamUrl, options: RedisOptions) -> Result<Self> {
        let server = Arc::new(Server::new(url, options)?);
        let control = Link::new(server.clone());
        control.check_version().await?;
        Ok(Self(Redis(Arc::new(Client { server, control, sharded: RwLock::default() }))))
    }
}

impl Streamer for RedisStreamer {
    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(self.0.clone())
    }
}

#[derive(Clone)]
struct Redis(Arc<Client>);

struct Client {
    server: Arc<Server>,
    /// For everything that neither blocks nor carries messages.
    control: Link,
    /// The streams whose shards have keys of their own, as last looked up.
    sharded: RwLock<HashSet<StreamName>>,
}

impl Deref for Redis {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.0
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
        Capabilities::of(&[Replay, Positions, Shards, WorkQueue, Admin, RetentionByCount])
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

    async fn reader(&self, _: &Subscription) -> Result<Box<dyn Reader>> {
        Ok(Box::new(reader::RedisReader::new(self.clone())))
    }

    async fn queue(&self, subscription: &Subscription) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::WorkQueue::join(self.clone(), subscription).await?))
    }

    async fn positions(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<Cursor>>> {
        self.group_positions(group, shards).await
    }

    async fn store_positions(&self, group: &str, positions: &[(ShardId, Cursor)]) -> Result<()> {
        self.store_from_outside(group, positions).await
    }

    async fn join(&self, subscription: &Subscription) -> Result<Box<dyn Membership>> {
        join_by_lease(Arc::new(self.clone()), subscription).await
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(self)
    }
}
