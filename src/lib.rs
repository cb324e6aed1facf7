#![doc = include_str!("../README.md")]

#[cfg(feature = "kafka")]
pub use sea_streamer_kafka as kafka;
#[cfg(feature = "mqtt")]
pub use sea_streamer_mqtt as mqtt;
#[cfg(feature = "postgres")]
pub use sea_streamer_postgres as postgres;
pub use sea_streamer_processor::*;
#[cfg(feature = "redis")]
pub use sea_streamer_redis as redis;
#[cfg(feature = "schema-registry")]
pub use sea_streamer_schema_registry as schema_registry;
pub use sea_streamer_socket::{
    Registry, SeaConsumer, SeaMessage, SeaProducer, SeaStreamer, consumer, producer,
};
#[cfg(feature = "sqlite")]
pub use sea_streamer_sqlite as sqlite;
#[cfg(feature = "stdio")]
pub use sea_streamer_stdio as stdio;
pub use sea_streamer_types::{
    AckMode, Acker, BadLine, Balance, BoxError, Bytes, Capabilities, Capability, Consumer,
    ConsumerOptions, Delivery, Error, ErrorKind, Event, FromKey, GroupInfo, GroupPosition, Header,
    Health, Host, IntoBytes, IntoKey, JsonKey, Loss, MemberInfo, Message, Mode, Position, Producer,
    ProducerOptions, Receipt, Record, Result, Row, Secret, Sequence, ShardId, ShardInfo, Status,
    StreamChanges, StreamInfo, StreamName, StreamOptions, StreamUrl, Streamer, Task, TaskOptions,
    Timestamp, Transaction, TrySendError, Until, backend, codec, shard_for_key, traits,
};

/// Compiles and runs the code in the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../docs/backends.md")]
    mod backends {}
    #[doc = include_str!("../docs/joins.md")]
    mod joins {}
    #[doc = include_str!("../docs/losses.md")]
    mod losses {}
    #[doc = include_str!("../docs/messages.md")]
    mod messages {}
    #[cfg(feature = "mqtt")]
    #[doc = include_str!("../docs/mqtt.md")]
    mod mqtt {}
    #[doc = include_str!("../docs/operations.md")]
    mod operations {}
    #[doc = include_str!("../docs/pipes.md")]
    mod pipes {}
    #[doc = include_str!("../docs/processors.md")]
    mod processors {}
    #[doc = include_str!("../docs/queries.md")]
    mod queries {}
    #[cfg(feature = "schema-registry")]
    #[doc = include_str!("../docs/schemas.md")]
    mod schemas {}
    #[doc = include_str!("../docs/security.md")]
    mod security {}
    #[doc = include_str!("../docs/state.md")]
    mod state {}
    #[doc = include_str!("../docs/steps.md")]
    mod steps {}
    #[doc = include_str!("../docs/time.md")]
    mod time {}
    #[doc = include_str!("../docs/traits.md")]
    mod traits {}
    #[doc = include_str!("../docs/tutorial.md")]
    mod tutorial {}
    #[doc = include_str!("../docs/years.md")]
    mod years {}
}
