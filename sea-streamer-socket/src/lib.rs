//! Chooses a backend by its URL's scheme, at run time.

mod own_types;
mod pair;
mod registry;

use std::sync::Arc;

pub use own_types::{SeaConsumer, SeaMessage, SeaProducer};
pub use registry::Registry;
use sea_streamer_types::{
    Consumer, ConsumerOptions, Producer, ProducerOptions, Result, Streamer, backend::Backend,
};

/// A [`Streamer`] on whichever backend its URL names. Cheap to clone.
#[derive(Clone, Debug)]
pub struct SeaStreamer(Arc<dyn Backend>);

impl SeaStreamer {
    /// Connects with the built-in backends. For others, use a [`Registry`].
    ///
    /// # Errors
    /// A bad URL, an unknown scheme, or a server that cannot be reached or refuses the credentials.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect(url: &str) -> Result<Self> {
        Registry::default().connect(url).await
    }

    /// Where an application that writes here keeps its state: for a table sink, the same database's streams.
    #[doc(hidden)]
    #[must_use]
    pub fn for_state(&self) -> Self {
        self.0.streams_beside_tables().map_or_else(|| self.clone(), Self)
    }
}

impl Streamer for SeaStreamer {
    fn backend(&self) -> Arc<dyn Backend> {
        self.0.clone()
    }
}

/// A producer for the one stream that `url` names.
///
/// # Errors
/// Those of [`SeaStreamer::connect`] and [`Streamer::url_producer`].
///
/// # Cancel safety
/// Safe: nothing is left open.
pub async fn producer(url: &str) -> Result<Producer> {
    SeaStreamer::connect(url).await?.url_producer(ProducerOptions::new()).await
}

/// A consumer of the streams that `url` names.
///
/// # Errors
/// Those of [`SeaStreamer::connect`] and [`Streamer::url_consumer`].
///
/// # Cancel safety
/// No message is lost, but a group may count the member until its lease ends.
pub async fn consumer(url: &str) -> Result<Consumer> {
    SeaStreamer::connect(url).await?.url_consumer(ConsumerOptions::new()).await
}
