#![doc = include_str!("../README.md")]

#[cfg(feature = "kafka")]
pub use sea_streamer_kafka as kafka;
pub use sea_streamer_processor::*;
#[cfg(feature = "redis")]
pub use sea_streamer_redis as redis;
pub use sea_streamer_socket::{Registry, SeaStreamer, consumer, producer};
#[cfg(feature = "sqlite")]
pub use sea_streamer_sqlite as sqlite;
#[cfg(feature = "stdio")]
pub use sea_streamer_stdio as stdio;
pub use sea_streamer_types::*;
