use std::time::Duration;

use crate::{Health, Result, StreamUrl, runtime::common::DEFAULT_CLOSE_TIMEOUT};

/// How a [`Producer`](crate::Producer) behaves. Each option is also a URL option of the same name,
/// and the URL wins.
#[derive(Clone, Debug)]
pub struct ProducerOptions {
    pub(crate) shards: Option<u32>,
    pub(crate) buffer: usize,
    pub(crate) delivery_timeout: Duration,
    pub(crate) close_timeout: Duration,
    pub(crate) health: Health,
}

impl Default for ProducerOptions {
    fn default() -> Self {
        Self {
            shards: None,
            buffer: 8 << 20,
            delivery_timeout: Duration::from_secs(120),
            close_timeout: DEFAULT_CLOSE_TIMEOUT,
            health: Health::new(),
        }
    }
}

impl ProducerOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of shards: a stream that does not exist is created with it, and one that has
    /// another number is refused.
    #[must_use]
    pub fn shards(mut self, shards: u32) -> Self {
        self.shards = Some(shards);
        self
    }

    /// The bytes of unconfirmed messages at which `send` starts to wait. Default: 8 MiB.
    #[must_use]
    pub fn buffer(mut self, bytes: usize) -> Self {
        self.buffer = bytes;
        self
    }

    /// How long a message is retried before it fails. Default: 2 minutes.
    #[must_use]
    pub fn delivery_timeout(mut self, timeout: Duration) -> Self {
        self.delivery_timeout = timeout;
        self
    }

    /// How long `close` waits for the server. Default: 30 seconds.
    #[must_use]
    pub fn close_timeout(mut self, timeout: Duration) -> Self {
        self.close_timeout = timeout;
        self
    }

    /// Reports to this handle. There is no URL option for it.
    #[must_use]
    pub fn health(mut self, health: &Health) -> Self {
        self.health = health.clone();
        self
    }

    pub(crate) fn overridden_by(self, url: &StreamUrl) -> Result<Self> {
        let options = Self {
            shards: url.option("shards")?.or(self.shards),
            buffer: url.option("buffer")?.unwrap_or(self.buffer).max(1),
            delivery_timeout: url.option("delivery_timeout")?.unwrap_or(self.delivery_timeout),
            close_timeout: url.option("close_timeout")?.unwrap_or(self.close_timeout),
            health: self.health,
        };
        options.shards.map_or(Ok(()), crate::model::limits::check_shard_count)?;
        Ok(options)
    }
}
