use std::{collections::BTreeMap, fmt, sync::Arc};

use futures::future::BoxFuture;
use sea_streamer_types::{
    Error, ErrorKind, Result, StreamName, StreamUrl, Streamer,
    backend::{Address, Subscription, nearest},
    traits::{Adapter, Consumer, Producer},
};

use crate::{SeaStreamer, pair::Pair};

/// Each built-in scheme, and the cargo feature that compiles it in.
const FEATURES: &[(&str, &str)] = &[
    ("kafka", "kafka"),
    ("kafka+ssl", "kafka"),
    ("memory", "sqlite"),
    ("mqtt", "mqtt"),
    ("mqtts", "mqtt"),
    ("postgres", "postgres"),
    ("postgres+cdc", "postgres"),
    ("postgres+table", "postgres"),
    ("postgresql", "postgres"),
    ("postgresql+cdc", "postgres"),
    ("postgresql+table", "postgres"),
    ("redis", "redis"),
    ("redis+unix", "redis"),
    ("rediss", "redis"),
    ("sqlite", "sqlite"),
    ("sqlite+table", "sqlite"),
    ("stdio", "stdio"),
    ("valkey", "redis"),
    ("valkey+unix", "redis"),
    ("valkeys", "redis"),
];

#[cfg(any(
    feature = "kafka",
    feature = "mqtt",
    feature = "postgres",
    feature = "redis",
    feature = "sqlite"
))]
fn schemes_of(feature: &str) -> impl Iterator<Item = &'static str> {
    FEATURES.iter().filter(move |(_, of)| *of == feature).map(|(scheme, _)| *scheme)
}

type Connect = dyn Fn(StreamUrl) -> BoxFuture<'static, Result<SeaStreamer>> + Send + Sync;

/// Maps URL schemes to backends. The default has every backend that is compiled in.
#[derive(Clone)]
pub struct Registry(BTreeMap<String, Arc<Connect>>);

impl Default for Registry {
    fn default() -> Self {
        let registry = Self::empty();
        #[cfg(feature = "kafka")]
        let registry = schemes_of("kafka").fold(registry, |registry, scheme| {
            registry.register(scheme, |url| {
                sea_streamer_kafka::KafkaStreamer::connect_with(url, Default::default())
            })
        });
        #[cfg(feature = "mqtt")]
        let registry = schemes_of("mqtt").fold(registry, |registry, scheme| {
            registry.register(scheme, |url| {
                sea_streamer_mqtt::MqttStreamer::connect_with(url, Default::default())
            })
        });
        #[cfg(feature = "postgres")]
        let registry = schemes_of("postgres").fold(registry, |registry, scheme| {
            registry.register(scheme, |url| {
                sea_streamer_postgres::PostgresStreamer::connect_with(url, Default::default())
            })
        });
        #[cfg(feature = "redis")]
        let registry = schemes_of("redis").fold(registry, |registry, scheme| {
            registry.register(scheme, |url| {
                sea_streamer_redis::RedisStreamer::connect_with(url, Default::default())
            })
        });
        #[cfg(feature = "sqlite")]
        let registry = schemes_of("sqlite").fold(registry, |registry, scheme| {
            registry.register(scheme, |url| {
                sea_streamer_sqlite::SqliteStreamer::connect_with(url, Default::default())
            })
        });
        #[cfg(feature = "stdio")]
        let registry = registry.register("stdio", |url| {
            sea_streamer_stdio::StdioStreamer::connect_with(url, Default::default())
        });
        registry
    }
}

impl Registry {
    /// A registry without any backend.
    pub fn empty() -> Self {
        Self(BTreeMap::new())
    }

    /// Adds a backend, or replaces one, as to give it options in code.
    #[must_use]
    pub fn register<S, F>(
        mut self,
        scheme: &str,
        connect: impl Fn(StreamUrl) -> F + Send + Sync + 'static,
    ) -> Self
    where
        S: Streamer,
        F: Future<Output = Result<S>> + Send + 'static,
    {
        let erased = move |url| -> BoxFuture<'static, _> {
            let connecting = connect(url);
            Box::pin(async { Ok(SeaStreamer(connecting.await?.backend())) })
        };
        self.0.insert(scheme.to_ascii_lowercase(), Arc::new(erased));
        self
    }

    /// Adds a source and a sink of your own under `scheme`, as in `scheme://host/stream`.
    ///
    /// `source` opens a consumer for what a program has asked for, and `sink` a producer for one
    /// stream. Either may refuse with an error. `options` are the URL options that they read, beside
    /// the library's own; any other is refused.
    #[must_use]
    pub fn register_pair<C, P, OpeningC, OpeningP>(
        self,
        scheme: &str,
        options: &'static [&'static str],
        source: impl Fn(StreamUrl, Subscription) -> OpeningC + Send + Sync + 'static,
        sink: impl Fn(StreamUrl, StreamName) -> OpeningP + Send + Sync + 'static,
    ) -> Self
    where
        C: Consumer + 'static,
        P: Producer + 'static,
        OpeningC: Future<Output = Result<C>> + Send + 'static,
        OpeningP: Future<Output = Result<P>> + Send + 'static,
    {
        let open = Arc::new((source, sink));
        self.register(scheme, move |url| {
            let pair = Pair { url: url.clone(), open: open.clone() };
            let address = Address::new(url, 0, options, |_| false);
            std::future::ready(address.map(|address| Adapter::new(address, pair)))
        })
    }

    #[doc(hidden)]
    pub fn has(&self, scheme: &str) -> bool {
        self.0.contains_key(scheme)
    }

    /// Connects to `url` with the backend of its scheme.
    ///
    /// # Errors
    /// A bad URL, an unknown scheme, or the backend's own.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect(&self, url: &str) -> Result<SeaStreamer> {
        self.connect_url(url.parse()?).await
    }

    /// [`connect`](Self::connect) with a URL that has been parsed.
    ///
    /// # Errors
    /// An unknown scheme, or the backend's own.
    ///
    /// # Cancel safety
    /// Safe: nothing is left open.
    pub async fn connect_url(&self, url: StreamUrl) -> Result<SeaStreamer> {
        let connect = self.0.get(url.scheme()).ok_or_else(|| self.unknown(url.scheme()))?;
        connect(url).await
    }

    fn unknown(&self, scheme: &str) -> Error {
        if let Some((_, feature)) = FEATURES.iter().find(|(built_in, _)| *built_in == scheme) {
            let message =
                format!("{scheme}:// is not compiled in; enable the cargo feature \"{feature}\"");
            return Error::new(ErrorKind::Unsupported, message);
        }
        let known: Vec<_> = self.0.keys().map(String::as_str).collect();
        let near = nearest(scheme, known.iter().copied());
        let advice = near.map_or(String::new(), |near| format!("did you mean {near}://? "));
        let message =
            format!("unknown scheme {scheme}://; {advice}The schemes are {}", known.join(", "));
        Error::new(ErrorKind::Config, message)
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_backend_that_is_compiled_out_names_its_feature() {
        let error = Registry::empty().connect("KAFKA://localhost/orders").await.unwrap_err();
        assert!(error.to_string().contains("feature \"kafka\""), "{error}");
    }

    #[cfg(feature = "redis")]
    #[tokio::test]
    async fn an_unknown_scheme_suggests_the_nearest() {
        let error = Registry::default().connect("reddis://localhost/orders").await.unwrap_err();
        assert!(error.to_string().contains("did you mean redis://"), "{error}");
    }
}
