//! The four traits: [`Streamer`], [`Producer`], [`Consumer`] and [`Message`].
//!
//! Write a function against them, and it runs on any backend's own types, on a mock or behind `dyn`.
//! Implement one, and you have a source, a sink or a decorator for a processor or a topology.
//!
//! Implement the asynchronous ones under [`#[async_trait]`](macro@async_trait).

mod adapter;
mod consumer;
mod message;
mod producer;
mod sink;
mod stream;
mod streamer;
mod wrappers;

pub use adapter::Adapter;
pub use async_trait::async_trait;
pub use consumer::{Consumer, DynConsumer};
pub use message::Message;
pub use producer::{DynProducer, Producer};
pub use sink::from_sink;
pub use stream::{from_stream, from_try_stream};
pub use streamer::{DynStreamer, Streamer};

use crate::{BoxError, Error, ErrorKind};

/// This library's own errors pass as they are.
fn into_error(cause: impl Into<BoxError>, kind: ErrorKind, message: &str) -> Error {
    match cause.into().downcast::<Error>() {
        Ok(ours) => *ours,
        Err(other) => Error::new(kind, message).with_source(other),
    }
}
