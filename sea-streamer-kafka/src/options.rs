use std::{collections::BTreeMap, fmt, path::PathBuf, sync::Arc, time::Duration};

use sea_streamer_types::{BoxError, Secret};

use crate::oauth::{OAuthToken, TokenSource};

/// How to talk to Kafka. Each option can also be given in the URL, and the URL wins.
#[derive(Clone)]
pub struct KafkaOptions {
    pub(crate) connect_timeout: Duration,
    pub(crate) config: Option<PathBuf>,
    pub(crate) properties: BTreeMap<String, Secret>,
    pub(crate) tokens: Option<TokenSource>,
}

impl Default for KafkaOptions {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(10),
            config: None,
            properties: BTreeMap::new(),
            tokens: None,
        }
    }
}

impl KafkaOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long connecting, and each request for metadata, may take. Default: 10 seconds.
    #[must_use]
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// `config=`: takes settings from a properties file for Java's clients or for librdkafka. They override
    /// those given here.
    #[must_use]
    pub fn config(mut self, file: impl Into<PathBuf>) -> Self {
        self.config = Some(file.into());
        self
    }

    /// Sets a librdkafka property, such as `compression.type`.
    #[must_use]
    pub fn property(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.secret_property(name, Secret::text(value))
    }

    /// Sets a property such as `sasl.password`. A file or a variable is read once, on connecting.
    #[must_use]
    pub fn secret_property(mut self, name: impl Into<String>, value: Secret) -> Self {
        self.properties.insert(name.into(), value);
        self
    }

    /// Logs in with SASL OAUTHBEARER. `fetch` is called on connecting, and whenever half of a
    /// token's lifetime has passed. Its errors are logged, so keep secrets out of them.
    #[must_use]
    pub fn oauth<F>(mut self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<OAuthToken, BoxError>> + Send + 'static,
    {
        self.tokens = Some(Arc::new(move || Box::pin(fetch())));
        self
    }
}

/// Shows no values, because some are secret.
impl fmt::Debug for KafkaOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KafkaOptions")
            .field("connect_timeout", &self.connect_timeout)
            .field("properties", &self.properties.keys())
            .finish_non_exhaustive()
    }
}
