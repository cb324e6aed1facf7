//! One type for all implementations of each trait.

use std::any::Any;

use async_trait::async_trait;

use super::{Consumer, Message, Producer, Streamer};
use crate::{ConsumerOptions, ProducerOptions, Result};

/// Any [`Producer`].
pub type DynProducer = Box<dyn Producer>;

/// Any [`Consumer`]: see [`Consumer::into_dyn`].
pub type DynConsumer = Box<dyn Consumer<Message = Box<dyn Message>>>;

/// Any [`Streamer`]: see [`Streamer::into_dyn`].
pub type DynStreamer = Box<dyn Streamer<Producer = DynProducer, Consumer = DynConsumer>>;

pub(super) struct Erased<T>(pub(super) T);

#[async_trait]
impl<C: Consumer> Consumer for Erased<C> {
    type Message = Box<dyn Message>;

    async fn receive(&self, max: usize) -> Result<Option<Vec<Self::Message>>> {
        let boxed = |message| Box::new(message) as Self::Message;
        Ok(self.0.receive(max).await?.map(|batch| batch.into_iter().map(boxed).collect()))
    }

    fn ack(&self, message: &Self::Message) {
        let message: &dyn Any = &**message;
        match message.downcast_ref() {
            Some(message) => self.0.ack(message),
            None => tracing::warn!("a consumer was asked to acknowledge another one's message"),
        }
    }

    async fn commit(&self) -> Result<()> {
        self.0.commit().await
    }

    fn stop(&self) -> bool {
        self.0.stop()
    }

    async fn close(&self) -> Result<()> {
        self.0.close().await
    }
}

#[async_trait]
impl<S: Streamer> Streamer for Erased<S> {
    type Producer = DynProducer;
    type Consumer = DynConsumer;

    async fn open_producer(&self, stream: &str, options: ProducerOptions) -> Result<DynProducer> {
        self.0.open_producer(stream, options).await.map(Producer::into_dyn)
    }

    async fn open_consumer(
        &self,
        streams: &[&str],
        options: ConsumerOptions,
    ) -> Result<DynConsumer> {
        self.0.open_consumer(streams, options).await.map(Consumer::into_dyn)
    }
}
