//! The four traits' types for a backend that is chosen at run time.

use std::ops::{Deref, DerefMut};

#[cfg(feature = "kafka")]
use sea_streamer_kafka::{KafkaConsumer, KafkaMessage, KafkaProducer, KafkaStreamer};
#[cfg(feature = "redis")]
use sea_streamer_redis::{RedisConsumer, RedisMessage, RedisProducer, RedisStreamer};
#[cfg(feature = "sqlite")]
use sea_streamer_sqlite::{SqliteConsumer, SqliteMessage, SqliteProducer, SqliteStreamer};
#[cfg(feature = "stdio")]
use sea_streamer_stdio::{StdioConsumer, StdioMessage, StdioProducer, StdioStreamer};
use sea_streamer_types::{
    Consumer, ConsumerOptions, Message, Producer, ProducerOptions, Result, Streamer,
    implement_traits,
    traits::{self, async_trait},
};

use crate::SeaStreamer;

/// An enum of each backend's type, which dereferences to the shared one.
macro_rules! any_of {
    ($(#[$attribute:meta])* $name:ident: $shared:ty, $($feature:literal $variant:ident($own:ty)),*) => {
        $(#[$attribute])*
        #[non_exhaustive]
        pub enum $name {
            $(
                #[doc = concat!("From the `", $feature, "` backend.")]
                #[cfg(feature = $feature)]
                $variant($own),
            )*
            /// From any other backend.
            Other($shared),
        }

        impl Deref for $name {
            type Target = $shared;

            fn deref(&self) -> &$shared {
                match self {
                    $(#[cfg(feature = $feature)] Self::$variant(own) => own,)*
                    Self::Other(shared) => shared,
                }
            }
        }

        impl DerefMut for $name {
            fn deref_mut(&mut self) -> &mut $shared {
                match self {
                    $(#[cfg(feature = $feature)] Self::$variant(own) => own,)*
                    Self::Other(shared) => shared,
                }
            }
        }

        impl From<$name> for $shared {
            fn from(any: $name) -> Self {
                match any {
                    $(#[cfg(feature = $feature)] $name::$variant(own) => own.into(),)*
                    $name::Other(shared) => shared,
                }
            }
        }
    };
}

any_of! {
    /// A [`Producer`] on whichever backend a URL named. Match on it for what only that backend has.
    #[derive(Clone, Debug)]
    SeaProducer: Producer,
    "kafka" Kafka(KafkaProducer),
    "redis" Redis(RedisProducer),
    "sqlite" Sqlite(SqliteProducer),
    "stdio" Stdio(StdioProducer)
}

any_of! {
    /// A [`Consumer`] of whichever backend a URL named. Match on it for what only that backend has.
    #[derive(Debug)]
    SeaConsumer: Consumer,
    "kafka" Kafka(KafkaConsumer),
    "redis" Redis(RedisConsumer),
    "sqlite" Sqlite(SqliteConsumer),
    "stdio" Stdio(StdioConsumer)
}

any_of! {
    /// A [`Message`] from whichever backend a URL named. Match on it for what only that backend has.
    #[derive(Clone, Debug, PartialEq, Eq)]
    SeaMessage: Message,
    "kafka" Kafka(KafkaMessage),
    "redis" Redis(RedisMessage),
    "sqlite" Sqlite(SqliteMessage),
    "stdio" Stdio(StdioMessage)
}

implement_traits!(SeaProducer, SeaConsumer, SeaMessage, SeaConsumer::wrap);

impl SeaConsumer {
    fn wrap(&self, message: Message) -> SeaMessage {
        match self {
            #[cfg(feature = "kafka")]
            Self::Kafka(_) => SeaMessage::Kafka(KafkaMessage::from_shared(message)),
            #[cfg(feature = "redis")]
            Self::Redis(_) => SeaMessage::Redis(RedisMessage::from_shared(message)),
            #[cfg(feature = "sqlite")]
            Self::Sqlite(_) => SeaMessage::Sqlite(SqliteMessage::from_shared(message)),
            #[cfg(feature = "stdio")]
            Self::Stdio(_) => SeaMessage::Stdio(StdioMessage::from_shared(message)),
            Self::Other(_) => SeaMessage::Other(message),
        }
    }
}

/// Returns what `$open` makes on the built-in streamer behind `$streamer`, if there is one.
macro_rules! on_built_in {
    ($streamer:expr, $open:ident $arguments:tt, $any:ident) => {
        #[cfg(feature = "kafka")]
        if let Some(own) = $streamer.built_in::<KafkaStreamer>() {
            return own.$open $arguments.await.map($any::Kafka);
        }
        #[cfg(feature = "redis")]
        if let Some(own) = $streamer.built_in::<RedisStreamer>() {
            return own.$open $arguments.await.map($any::Redis);
        }
        #[cfg(feature = "sqlite")]
        if let Some(own) = $streamer.built_in::<SqliteStreamer>() {
            return own.$open $arguments.await.map($any::Sqlite);
        }
        #[cfg(feature = "stdio")]
        if let Some(own) = $streamer.built_in::<StdioStreamer>() {
            return own.$open $arguments.await.map($any::Stdio);
        }
    };
}

impl SeaStreamer {
    #[cfg(any(feature = "kafka", feature = "redis", feature = "sqlite", feature = "stdio"))]
    fn built_in<S: 'static>(&self) -> Option<Box<S>> {
        self.0.streamer()?.downcast().ok()
    }
}

#[async_trait]
impl traits::Streamer for SeaStreamer {
    type Producer = SeaProducer;
    type Consumer = SeaConsumer;

    async fn open_producer(&self, stream: &str, options: ProducerOptions) -> Result<SeaProducer> {
        on_built_in!(self, open_producer(stream, options), SeaProducer);
        self.producer(stream, options).await.map(SeaProducer::Other)
    }

    async fn open_consumer(
        &self,
        streams: &[&str],
        options: ConsumerOptions,
    ) -> Result<SeaConsumer> {
        on_built_in!(self, open_consumer(streams, options), SeaConsumer);
        self.consumer(streams, options).await.map(SeaConsumer::Other)
    }
}
