use std::sync::Arc;

use async_trait::async_trait;

use super::{Consumer, DynConsumer, DynProducer, Producer};
use crate::{ConsumerOptions, ProducerOptions, Result};

/// Opens producers and consumers on one server.
///
/// The built-in streamers also have the other [`Streamer`](crate::Streamer), which administers streams
/// and groups. An [`Adapter`](super::Adapter) makes one of those from any of these.
#[async_trait]
pub trait Streamer: Send + Sync {
    /// What it sends with.
    type Producer: Producer + 'static;
    /// What it receives with.
    type Consumer: Consumer + 'static;

    /// A producer that sends to `stream`.
    ///
    /// # Errors
    /// A bad name or option, or the server's own.
    async fn open_producer(&self, stream: &str, options: ProducerOptions)
    -> Result<Self::Producer>;

    /// Subscribes to `streams`. Once this returns, no later message is missed.
    ///
    /// An implementation reads the options with [`ConsumerOptions::for_streams`].
    ///
    /// # Errors
    /// A bad name or option, or the server's own.
    async fn open_consumer(
        &self,
        streams: &[&str],
        options: ConsumerOptions,
    ) -> Result<Self::Consumer>;

    /// Hides its type, and those of all that it makes.
    fn into_dyn(self) -> DynStreamer
    where
        Self: Sized + 'static,
    {
        Box::new(Erased(self))
    }
}

macro_rules! through {
    ($($pointer:ident)*) => {$(
        #[async_trait]
        impl<S: Streamer + ?Sized> Streamer for $pointer<S> {
            type Producer = S::Producer;
            type Consumer = S::Consumer;

            async fn open_producer(&self, stream: &str, options: ProducerOptions) -> Result<S::Producer> {
                S::open_producer(self, stream, options).await
            }

            async fn open_consumer(&self, streams: &[&str], options: ConsumerOptions) -> Result<S::Consumer> {
                S::open_consumer(self, streams, options).await
            }
        }
    )*};
}

through!(Arc Box);

/// Any [`Streamer`]: see [`Streamer::into_dyn`].
pub type DynStreamer = Box<dyn Streamer<Producer = DynProducer, Consumer = DynConsumer>>;

struct Erased<S>(S);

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
