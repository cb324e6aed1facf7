//! A backend made of the four traits.

mod queue;
mod writer;

use std::{fmt, sync::Arc};

use async_trait::async_trait;

use super::Streamer;
use crate::{
    Capabilities, Capability, Error, Result, StreamName,
    backend::{Address, Backend, Queue, Subscription, Writer, WriterSettings},
};

/// Makes a backend of any [`Streamer`], so that a URL can name it.
///
/// It has one capability, [`Acknowledgements`](Capability::Acknowledgements). Groups, `from=` and
/// `until=` are handed to the streamer, and mean what it makes of them.
pub struct Adapter<S> {
    streamer: Arc<S>,
    address: Arc<Address>,
}

impl<S: Streamer + 'static> Adapter<S> {
    /// `address` is the URL that `streamer` stands for.
    pub fn new(address: Address, streamer: S) -> Self {
        Self { streamer: Arc::new(streamer), address: Arc::new(address) }
    }
}

impl<S> Adapter<S> {
    /// Says where an error is from, unless it does so itself.
    fn signed(&self, error: Error) -> Error {
        match error.server() {
            Some(_) => error,
            None => error.with_server(self.address.server()),
        }
    }
}

impl<S: Streamer + 'static> crate::Streamer for Adapter<S> {
    fn backend(&self) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }
}

#[async_trait]
impl<S: Streamer + 'static> Backend for Adapter<S> {
    fn address(&self) -> &Address {
        &self.address
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::of(&[Capability::Acknowledgements])
    }

    async fn shard_counts(
        &self,
        streams: &[StreamName],
        assumed: Option<u32>,
    ) -> Result<Vec<Option<u32>>> {
        Ok(vec![assumed.or(Some(1)); streams.len()])
    }

    async fn writer(&self, settings: &WriterSettings) -> Result<Box<dyn Writer>> {
        Ok(Box::new(writer::Producers::open(self.clone(), settings).await?))
    }

    async fn queue(&self, subscription: &Subscription) -> Result<Box<dyn Queue>> {
        let streams: Vec<_> = subscription.streams.iter().map(StreamName::as_str).collect();
        let opened = self.streamer.open_consumer(&streams, subscription.options()).await;
        let consumer = opened.map_err(|error| self.signed(error))?;
        Ok(Box::new(queue::Source::new(self.clone(), consumer)))
    }
}

impl<S> Clone for Adapter<S> {
    fn clone(&self) -> Self {
        Self { streamer: self.streamer.clone(), address: self.address.clone() }
    }
}

impl<S> fmt::Debug for Adapter<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Adapter").field(&self.address.server()).finish()
    }
}
