//! The `kafka://` and `kafka+ssl://` backend, on librdkafka.

mod admin;
mod assignment;
mod check;
mod client;
#[cfg(feature = "tls")]
mod client_credentials;
mod commits;
mod config;
mod denial;
mod error;
mod ffi;
mod identity;
mod inbox;
mod limits;
mod lookout;
mod membership;
mod oauth;
mod offsets;
mod options;
mod own_types;
mod probe;
mod queue;
mod reader;
mod record_layout;
mod seam;
mod security;
mod settings_file;
mod statistics;
mod suspects;
mod tasks;
mod topics;
mod writer;

use std::{
    any::Any,
    collections::HashMap,
    fmt,
    sync::{Arc, Weak},
};

use client::Fetcher;
use config::Config;
pub use oauth::OAuthToken;
pub use options::KafkaOptions;
pub use own_types::{KafkaConsumer, KafkaMessage, KafkaProducer, TimestampType};
use parking_lot::Mutex;
use rdkafka::error::RDKafkaErrorCode as Code;
use sea_streamer_types::{
    Capabilities, Capability, Error, ErrorKind, Loss, Position, Record, Result, ShardId,
    StreamName, StreamUrl, Streamer,
    backend::{
        Address, Admin, Backend, Cursor, Membership, Reader, SessionStore, Subscription, TaskStore,
        Writer, WriterSettings, async_trait,
    },
};
use statistics::Latest;
pub use statistics::{BrokerStatistics, Statistics};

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
        let control = config.blocking(move || Fetcher::connect(&settings)).await?;
        Ok(Self(Arc::new(Kafka {
            config,
            topics: topics::Topics::new(control.clone()),
            control,
            compacted: Arc::default(),
            group_clients: Arc::default(),
            without_previous: Arc::default(),
            statistics: None,
        })))
    }
}

impl Streamer for KafkaStreamer {
    fn backend(&self) -> Arc<dyn Backend> {
        self.0.clone()
    }
}

#[derive(Clone)]
struct Kafka {
    config: Arc<Config>,
    /// For metadata and offsets. It never fetches, so nothing waits behind a long poll.
    control: Arc<Fetcher>,
    topics: Arc<topics::Topics>,
    compacted: Arc<tasks::CompactedTopics>,
    /// The clients of live readers, which serve their group's positions too.
    group_clients: Arc<Mutex<HashMap<String, Weak<Fetcher>>>>,
    /// The text of each shard's latest cursor whose previous message was trimmed or compacted away.
    without_previous: Arc<Mutex<HashMap<ShardId, String>>>,
    /// Only behind one [`KafkaProducer`] or [`KafkaConsumer`], which pays for what it tells beyond the rest.
    statistics: Option<Latest>,
}

impl Kafka {
    async fn group_client(&self, group: &str) -> Result<Arc<Fetcher>> {
        let live = self.group_clients.lock().get(group).and_then(Weak::upgrade);
        if let Some(client) = live {
            return Ok(client);
        }
        let (config, mut settings) = (self.config.clone(), self.config.for_reading(group));
        settings.remove(statistics::INTERVAL);
        let client = self.config.blocking(move || Fetcher::new(&config, &settings)).await?;
        self.share_client(group, &client);
        Ok(client)
    }

    async fn reading_client(&self, group: &str, prefetch: usize) -> Result<Arc<Fetcher>> {
        let (config, mut settings) = (self.config.clone(), self.config.for_reading(group));
        config.widen_fetches(&mut settings, prefetch);
        lookout::Lookout::prepare(&mut settings);
        if self.statistics.is_some() {
            Latest::ask_for(&mut settings);
        }
        // Asking for a previous message that has been trimmed holds its partition up for so long.
        if settings.get("fetch.error.backoff.ms").is_none() {
            settings.set("fetch.error.backoff.ms", "100");
        }
        self.config.blocking(move || Fetcher::new(&config, &settings)).await
    }

    fn share_client(&self, group: &str, client: &Arc<Fetcher>) {
        let mut clients = self.group_clients.lock();
        clients.retain(|_, client| client.strong_count() > 0);
        clients.insert(group.to_owned(), Arc::downgrade(client));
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
        self.config
            .blocking(move || streams.iter().map(|stream| control.shard_count(stream)).collect())
            .await
    }

    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
        Ok(Box::new(writer::KafkaWriter::open(self, settings).await?))
    }

    async fn locate(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
        let (control, shards) = (self.control.clone(), shards.to_vec());
        self.config.blocking(move || control.locate_tied(&shards, position)).await
    }

    async fn check_cursors(
        &self,
        cursors: &[(ShardId, Cursor)],
    ) -> Result<Vec<(Cursor, Option<Loss>)>> {
        let all = self.check(cursors, offsets::NEWS_SPREADS_IN).await?;
        let verdicts = cursors.iter().zip(all).map(|((_, at), checked)| match checked.loss {
            // This gives the cursor the topic's ID, if it had none.
            None => (checked.first.skip_to(*at), None),
            loss => (checked.first, loss),
        });
        Ok(verdicts.collect())
    }

    async fn reader(&self, subscription: &Subscription) -> Result<Box<dyn Reader>> {
        Ok(Box::new(reader::KafkaReader::open(self.clone(), subscription).await?))
    }

    async fn positions(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<Cursor>>> {
        let (client, control) = (self.group_client(group).await?, self.control.clone());
        let shards = shards.to_vec();
        self.unless_denied(group, self.config.blocking(move || client.committed(&control, &shards)))
            .await
    }

    async fn store_positions(&self, group: &str, positions: &[(ShardId, Cursor)]) -> Result<()> {
        let (client, control) = (self.group_client(group).await?, self.control.clone());
        let (name, positions) = (group.to_owned(), positions.to_vec());
        let stored =
            self.config.blocking(move || client.commit_from_outside(&control, &name, positions));
        self.unless_denied(group, stored).await
    }

    async fn join(&self, subscription: &Subscription) -> Result<Box<dyn Membership>> {
        Ok(Box::new(membership::Member::join(self.config.clone(), subscription).await?))
    }

    async fn stream_identity(&self, stream: &StreamName) -> Result<String> {
        let (control, stream) = (self.control.clone(), stream.clone());
        self.config
            .blocking(move || {
                let found = control.describe(&[&stream])?.pop().flatten();
                let code = Code::UnknownTopicOrPartition;
                Ok(found.ok_or_else(|| control.config.refusal("describe the topic", code))?.id)
            })
            .await
    }

    async fn open_task(
        &self,
        application: &str,
        task: &str,
        settings: &WriterSettings,
    ) -> Result<Box<dyn TaskStore>> {
        tasks::open_task(self, application, task, settings).await
    }

    async fn open_session(
        &self,
        application: &str,
        settings: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        tasks::open_session(self, application, settings).await
    }

    async fn open_read_only_session(
        &self,
        application: &str,
        _: &WriterSettings,
    ) -> Result<Option<Arc<dyn SessionStore>>> {
        Ok(Some(Arc::new(tasks::ReadOnly::new(self, application)?)))
    }

    fn admin(&self) -> Option<&dyn Admin> {
        Some(self)
    }

    fn streamer(&self) -> Option<Box<dyn Any + Send>> {
        Some(Box::new(KafkaStreamer(Arc::new(self.clone()))))
    }
}
