//! This backend's own types for the four traits.

use std::sync::Arc;

use sea_streamer_types::{
    Consumer, ConsumerOptions, Message, Producer, ProducerOptions, Result, Streamer,
    implement_traits,
    internal::Annex,
    traits::{self, async_trait},
    wraps,
};

use crate::{Kafka, KafkaStreamer, Statistics, statistics::Latest};

/// A [`Producer`] on a Kafka cluster, with its client's statistics.
#[derive(Clone, Debug)]
pub struct KafkaProducer {
    inner: Producer,
    statistics: Latest,
}

/// A [`Consumer`] of Kafka topics, with its client's statistics.
#[derive(Debug)]
pub struct KafkaConsumer {
    inner: Consumer,
    statistics: Latest,
}

/// A [`Message`] from a Kafka topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KafkaMessage(Message);

/// Who set a message's timestamp, as the topic's `message.timestamp.type` decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TimestampType {
    /// The producer.
    CreateTime,
    /// The broker, when it stored the message.
    LogAppendTime,
}

pub(crate) struct Provenance {
    pub(crate) timestamp_type: Option<TimestampType>,
    pub(crate) leader_epoch: Option<u32>,
}

impl Annex for Provenance {}

impl KafkaProducer {
    /// Its client's last report. The first comes after `statistics.interval.ms`, by default a second.
    pub fn statistics(&self) -> Option<Statistics> {
        self.statistics.get()
    }
}

impl KafkaConsumer {
    /// The last report of the client that fetches. The first comes after `statistics.interval.ms`, by
    /// default a second.
    pub fn statistics(&self) -> Option<Statistics> {
        self.statistics.get()
    }
}

impl KafkaMessage {
    /// Who set its timestamp. `None` if it was stored without one.
    pub fn timestamp_type(&self) -> Option<TimestampType> {
        self.0.annex::<Provenance>()?.timestamp_type
    }

    /// The epoch of the partition's leader that stored it. `None` for messages from before Kafka 0.11.
    pub fn leader_epoch(&self) -> Option<u32> {
        self.0.annex::<Provenance>()?.leader_epoch
    }
}

impl KafkaStreamer {
    fn reporting_to(&self, statistics: &Latest) -> Self {
        Self(Arc::new(Kafka { statistics: Some(statistics.clone()), ..Kafka::clone(&self.0) }))
    }
}

wraps!(KafkaProducer, inner: Producer);
wraps!(KafkaConsumer, inner: Consumer);
wraps!(KafkaMessage, 0: Message);
implement_traits!(KafkaProducer, KafkaConsumer, KafkaMessage);

#[async_trait]
impl traits::Streamer for KafkaStreamer {
    type Producer = KafkaProducer;
    type Consumer = KafkaConsumer;

    async fn open_producer(&self, stream: &str, options: ProducerOptions) -> Result<KafkaProducer> {
        let statistics = Latest::default();
        let inner = self.reporting_to(&statistics).producer(stream, options).await?;
        Ok(KafkaProducer { inner, statistics })
    }

    async fn open_consumer(
        &self,
        streams: &[&str],
        options: ConsumerOptions,
    ) -> Result<KafkaConsumer> {
        let statistics = Latest::default();
        let inner = self.reporting_to(&statistics).consumer(streams, options).await?;
        Ok(KafkaConsumer { inner, statistics })
    }
}
