//! The `kafka://` backend, on librdkafka.

mod admin;
mod client;
mod config;
mod error;
mod ffi;
mod inbox;
mod membership;
mod oauth;
mod offsets;
mod options;
mod reader;
mod security;
mod task;
mod writer;

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Weak},
};

pub use oauth::OAuthToken;
pub use options::KafkaOptions;
use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use sea_streamer_types::{
    Capabilities, Capability, Error, ErrorKind, Position, Record, Result, ShardId, StreamName,
    StreamUrl, Streamer,
    backend::{
        Address, Admin, Backend, Cursor, Membership, Reader, Subscription, TaskStore, Writer,
        WriterSettings, async_trait,
    },
};

use client::{Fetcher, blocking};
use config::Config;

const LONGEST_TOPIC_NAME: usize = 249;

/// A [`Streamer`] on a Kafka cluster.
#[derive(Clone, Debug)]
pub struct KafkaStreamer(Arc<Kafka>);

impl KafkaStreamer {
    /// Connects to a URL like `kafka://a:9092,b:9092`.
    ///
    /// # Errors
    /// A bad URL, brokers that cannot be reached within `connect_timeout`, refused credentials.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url.parse()?, KafkaOptions::new()).await
    }

    /// [`connect`](Self::connect) with options, which the URL's own override.
    ///
    /// # Errors
    /// As for `connect`.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect_with(url: StreamUrl, options: KafkaOptions) -> Result<Self> {
        let config = Arc::new(Config::new(url, options).await?);
        let settings = config.clone();
        let control = blocking(move || Fetcher::connect(&settings)).await?;
        Ok(Self(Arc::new(Kafka { config, control, group_clients: Mutex::default() })))
    }
}

impl Streamer for KafkaStreamer {
    fn backend(&self) -> Arc<dyn Backend> {
        self.0.clone()
    }
}

struct Kafka {
    config: Arc<Config>,
    /// For metadata and offsets. It never fetches, so nothing waits behind a long poll.
    control: Arc<Fetcher>,
    /// The clients of live readers, which serve their group's positions too.
    group_clients: Mutex<HashMap<String, Weak<Fetcher>>>,
}

impl Kafka {
    async fn group_client(&self, group: &str) -> Result<Arc<Fetcher>> {
        let live = self.group_clients.lock().get(group).and_then(Weak::upgrade);
        match live {
            Some(client) => Ok(client),
            None => self.new_group_client(group).await,
        }
    }

    async fn new_group_client(&self, group: &str) -> Result<Arc<Fetcher>> {
        let (config, name) = (self.config.clone(), group.to_owned());
        let client = blocking(move || Fetcher::new(&config, &config.for_reading(&name))).await?;
        let mut clients = self.group_clients.lock();
        clients.retain(|_, client| client.strong_count() > 0);
        clients.insert(group.to_owned(), Arc::downgrade(&client));
        Ok(client)
    }
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.config.address.url().fmt(f)
    }
}

#[async_trait]
impl Backend for Kafka {
    fn address(&self) -> &Address {
        &self.config.address
    }

    fn capabilities(&self) -> Capabilities {
        use Capability::*;
        Capabilities::of(&[Replay, Positions, Shards, Admin, Compaction, Replication, Transactions])
    }

    fn check_stream(&self, stream: &StreamName) -> Result<()> {
        let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if stream.len() <= LONGEST_TOPIC_NAME
            && stream.bytes().all(is_legal)
            && !matches!(&**stream, "." | "..")
        {
            return Ok(());
        }
        let message =
            "illegal topic name: Kafka allows up to 249 ASCII letters, digits, '.', '_' and '-'";
        Err(Error::new(ErrorKind::Config, message).with_stream(stream))
    }

    fn check_record(&self, record: &Record) -> Result<()> {
        let (size, limit) = (record.size(), self.config.max_message_bytes);
        if size > limit {
            let message = format!(
                "a message of {size} bytes is too large: the limit is {limit}; raise \
                 message.max.bytes in the URL, and max.message.bytes on the topic"
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        // The client library would take 0 for "now", and the broker refuses negative times.
        if let Some(time) = record.timestamp().filter(|time| time.as_millis() <= 0) {
            let message =
                format!("Kafka cannot carry the timestamp {time}, only later ones than 1970-01-01");
            return Err(Error::new(ErrorKind::InvalidData, message));
        }
        if record.headers().iter().any(|header| header.name().contains('\0')) {
            let message = "the Kafka client cannot read back a header name with a NUL character";
            return Err(Error::new(ErrorKind::InvalidData, message));
        }
        Ok(())
    }

    async fn shard_counts(
        &self,
        streams: &[StreamName],
        _: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        let (control, streams) = (self.control.clone(), streams.to_vec());
        blocking(move || streams.iter().map(|stream| control.shard_count(stream)).collect()).await
    }

    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
        Ok(Box::new(writer::KafkaWriter::open(self.config.clone(), settings).await?))
    }

    async fn locate(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
        let (control, shards) = (self.control.clone(), shards.to_vec());
        blocking(move || control.locate(&shards, position)).await
    }

    async fn reader(&self, subscription: &Subscription) -> Result<Box<dyn Reader>> {
        let client = self.new_group_client(&subscription.group).await?;
        Ok(Box::new(reader::KafkaReader::new(client, self.control.clone())))
    }

    async fn positions(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<Cursor>>> {
        let (client, shards) = (self.group_client(group).await?, shards.to_vec());
        blocking(move || client.committed(&shards)).await
    }

    async fn store_positions(&self, group: &str, positions: &[(ShardId, Cursor)]) -> Result<()> {
        let (client, group, positions) =
            (self.group_client(group).await?, group.to_owned(), positions.to_vec());
        blocking(move || client.commit_from_outside(&group, &positions)).await
    }

    async fn join(&self, subscription: &Subscription) -> Result<Box<dyn Membership>> {
        Ok(Box::new(membership::Member::join(self.config.clone(), subscription).await?))
    }

    async fn stream_identity(&self, stream: &StreamName) -> Result<String> {
        let (control, stream) = (self.control.clone(), stream.clone());
        blocking(move || {
            let config = &control.config;
            let id = || ffi::topic_id(control.client.client(), &stream, config.timeout);
            client::patiently(config.timeout, || {
                id().map_err(|code| config.refusal("describe the topic", code))
            })
        })
        .await
    }

    async fn open_task(
        &self,
        application: &str,
        task: &str,
        settings: &WriterSettings,
    ) -> Result<Box<dyn TaskStore>> {
        Ok(Box::new(task::KafkaTask::open(self.config.clone(), application, task, settings).await?))
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(self)
    }
}
