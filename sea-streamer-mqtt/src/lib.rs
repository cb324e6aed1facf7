//! The `mqtt://` and `mqtts://` backend. A stream is a topic, or for a consumer a topic filter.
//!
//! A broker keeps only what a session has not acknowledged, so nothing can be read again.

mod broker;
mod client;
mod inbox;
mod options;
mod properties;
mod queue;
mod session;
mod socket;
mod topic;
mod writer;

use std::sync::Arc;

use broker::Broker;
use client::Identity;
pub use options::{MqttOptions, MqttVersion, TopicKey};
use sea_streamer_types::{
    Capabilities, Capability, Consumer, ConsumerOptions, Error, ErrorKind, Producer,
    ProducerOptions, Record, Result, StreamName, StreamUrl, Streamer,
    backend::{Address, Backend, Queue, Subscription, Writer, WriterSettings, async_trait},
    traits,
};

/// A [`Streamer`] on an MQTT broker.
#[derive(Clone, Debug)]
pub struct MqttStreamer(Mqtt);

impl MqttStreamer {
    /// Connects to a URL like `mqtt://localhost/site/+/temp`.
    ///
    /// # Errors
    /// A bad URL, or a broker that cannot be reached or refuses the credentials.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url.parse()?, MqttOptions::new()).await
    }

    /// [`connect`](Self::connect) with options, which the URL's own override.
    ///
    /// # Errors
    /// As for `connect`.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect_with(url: StreamUrl, options: MqttOptions) -> Result<Self> {
        let broker = Broker::new(url, options).await?;
        // A trial connection under the user's own client ID would evict its session's holder.
        if broker.options.client_id.is_none() {
            broker.connect(&Identity::transient(&broker.options)).await?.close().await;
        }
        Ok(Self(Mqtt(Arc::new(broker))))
    }
}

impl Streamer for MqttStreamer {
    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(self.0.clone())
    }
}

#[async_trait]
impl traits::Streamer for MqttStreamer {
    type Producer = Producer;
    type Consumer = Consumer;

    async fn open_producer(&self, stream: &str, options: ProducerOptions) -> Result<Producer> {
        self.producer(stream, options).await
    }

    async fn open_consumer(&self, streams: &[&str], options: ConsumerOptions) -> Result<Consumer> {
        self.consumer(streams, options).await
    }
}

#[derive(Clone, Debug)]
struct Mqtt(Arc<Broker>);

#[async_trait]
impl Backend for Mqtt {
    fn address(&self) -> &Address {
        &self.0.address
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::of(&[Capability::Sessions])
    }

    fn check_stream(&self, stream: &StreamName) -> Result<()> {
        topic::check_filter(stream)
    }

    fn filter_covers(&self, filter: &StreamName, stream: &StreamName) -> bool {
        topic::covers(filter, stream)
    }

    fn check_record(&self, record: &Record) -> Result<()> {
        writer::check_record(&self.0.options, record)
    }

    async fn shard_counts(
        &self,
        streams: &[StreamName],
        _: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        Ok(vec![Some(1); streams.len()])
    }

    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
        Ok(Box::new(writer::Publisher::open(self.0.clone(), settings).await?))
    }

    async fn queue(&self, subscription: &Subscription) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::Subscriber::open(&self.0, subscription).await?))
    }
}

fn wrong(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Config, message)
}
