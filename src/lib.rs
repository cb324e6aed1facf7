//! Write one stream processor, test it with shell pipes, and run it on SQLite, Redis, Kafka or PostgreSQL by
//! changing a URL.
//!
//! ```no_run
//! #[tokio::main]
//! async fn main() -> sea_streamer::Result<()> {
//!     sea_streamer::Processor::new()
//!         .input("kafka://localhost:9092/orders?group=shout&guarantee=exactly-once")
//!         .output("redis://localhost/shouts")
//!         .run(async |order, out| Ok(out.send(order.text()?.to_uppercase())))
//!         .await
//!         .map(drop)
//! }
//! ```
//!
//! | To | Begin at |
//! |---|---|
//! | Send [records](Record) or receive [messages](Message) in your own loop | [`producer`], [`consumer`] |
//! | Turn each message into output or side effects | [`Processor`] |
//! | Count, aggregate, window or join | The module `topology` |
//! | Read and write values in place of bytes | [`codec`] |
//! | Administer, or share one connection | [`SeaStreamer`], with the methods of [`Streamer`] |
//! | Write generic code, a mock, or a source or sink of your own | [`traits`] |
//! | Add a kind of server | [`backend`] |
//!
//! A backend's own types are in the module of its cargo feature. `stdio`, `sqlite`, `redis`, `kafka` and `topology`
//! are on by default; `mqtt`, `postgres`, `kafka-tls`, `avro`, `msgpack`, `protobuf` and `schema-registry` are not.
//!
//! The manual is the folder `docs` beside this crate's README. It has a tutorial, every URL option, and what each
//! backend guarantees.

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
    #[doc = include_str!("../README.md")]
    mod readme {}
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
