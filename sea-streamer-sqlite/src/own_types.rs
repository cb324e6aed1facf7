//! This backend's own types for the four traits.

use sea_streamer_types::{
    Consumer, ConsumerOptions, Message, Producer, ProducerOptions, Result, Streamer,
    implement_traits,
    traits::{self, async_trait},
    wraps,
};

use crate::SqliteStreamer;

/// A [`Producer`] on an SQLite database.
#[derive(Clone, Debug)]
pub struct SqliteProducer(Producer);

/// A [`Consumer`] of an SQLite database.
#[derive(Debug)]
pub struct SqliteConsumer(Consumer);

/// A [`Message`] from an SQLite database.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SqliteMessage(Message);

wraps!(SqliteProducer, 0: Producer);
wraps!(SqliteConsumer, 0: Consumer);
wraps!(SqliteMessage, 0: Message);
implement_traits!(SqliteProducer, SqliteConsumer, SqliteMessage);

#[async_trait]
impl traits::Streamer for SqliteStreamer {
    type Producer = SqliteProducer;
    type Consumer = SqliteConsumer;

    async fn open_producer(
        &self,
        stream: &str,
        options: ProducerOptions,
    ) -> Result<SqliteProducer> {
        self.producer(stream, options).await.map(SqliteProducer)
    }

    async fn open_consumer(
        &self,
        streams: &[&str],
        options: ConsumerOptions,
    ) -> Result<SqliteConsumer> {
        self.consumer(streams, options).await.map(SqliteConsumer)
    }
}
