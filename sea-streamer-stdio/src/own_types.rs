//! This backend's own types for the four traits.

use std::sync::Arc;

use sea_streamer_types::{
    Consumer, ConsumerOptions, Message, Producer, ProducerOptions, Result, Streamer,
    implement_traits,
    traits::{self, async_trait},
    wraps,
};

use crate::{Stdio, StdioStreamer, queue::LineNumber};

/// A [`Producer`] of lines.
#[derive(Clone, Debug)]
pub struct StdioProducer(Producer);

/// A [`Consumer`] of lines.
#[derive(Debug)]
pub struct StdioConsumer(Consumer);

/// A [`Message`] that was read from a line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StdioMessage(Message);

impl StdioMessage {
    /// The number of its line in the input, from 1. Blank and skipped lines count too.
    pub fn line_number(&self) -> u64 {
        self.0.annex::<LineNumber>().map_or(0, |number| number.0)
    }
}

wraps!(StdioProducer, 0: Producer);
wraps!(StdioConsumer, 0: Consumer);
wraps!(StdioMessage, 0: Message);
implement_traits!(StdioProducer, StdioConsumer, StdioMessage);

#[async_trait]
impl traits::Streamer for StdioStreamer {
    type Producer = StdioProducer;
    type Consumer = StdioConsumer;

    async fn open_producer(&self, stream: &str, options: ProducerOptions) -> Result<StdioProducer> {
        self.producer(stream, options).await.map(StdioProducer)
    }

    async fn open_consumer(
        &self,
        streams: &[&str],
        options: ConsumerOptions,
    ) -> Result<StdioConsumer> {
        let numbering = Self(Arc::new(Stdio { numbers_lines: true, ..Stdio::clone(&self.0) }));
        numbering.consumer(streams, options).await.map(StdioConsumer)
    }
}
