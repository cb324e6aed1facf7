//! Typed payloads.
//!
//! [`Text`], [`Json`], [`Long`] and [`Integer`] are always here. `MessagePack`, `Protobuf` and `Avro` need the cargo features
//! `msgpack`, `protobuf` and `avro`. For another format, implement [`Encoder`] and [`Decoder`].
//!
//! # Cancel safety
//! Encoding and decoding send and consume nothing, so either may be cancelled and done again.

mod formats;
pub(crate) mod outage;
mod typed;

use bytes::Bytes;
pub use formats::*;
pub use typed::{Typed, TypedConsumer, TypedProducer};

use crate::{BoxError, Error, ErrorKind, Message, Record, Result, StreamName};

/// The headers in which a Schema Registry's codec may name the schema of a key, and of a value.
#[doc(hidden)]
pub const SCHEMA_HEADERS: [&str; 2] = ["__key_schema_id", "__value_schema_id"];

/// Turns values into records.
pub trait Encoder<T: ?Sized>: Send + Sync {
    /// A record for `stream` with `value` as its payload. It may have headers too.
    fn encode(
        &self,
        value: &T,
        stream: &StreamName,
    ) -> impl Future<Output = Result<Record, BoxError>> + Send;
}

/// Turns payloads into values.
pub trait Decoder<T>: Send + Sync {
    /// The value in `payload`, which is that of `message`. Tombstones never come here.
    ///
    /// For a failure that may pass, such as a registry being down, return a
    /// [retryable](Error::is_retryable) [`Error`]. A processor retries only those.
    fn decode(
        &self,
        payload: &Bytes,
        message: &Message,
    ) -> impl Future<Output = Result<T, BoxError>> + Send;
}

/// A record for `stream` with `value` as its payload.
///
/// # Errors
/// [`ErrorKind::InvalidData`], with the codec's error as its source.
pub async fn encode<T: ?Sized>(
    codec: &impl Encoder<T>,
    value: &T,
    stream: &StreamName,
) -> Result<Record> {
    let encoded = codec.encode(value, stream).await;
    encoded.map_err(|cause| failure("a value cannot be encoded".into(), cause).with_stream(stream))
}

/// The value in a message; `None` for a tombstone.
///
/// # Errors
/// [`ErrorKind::InvalidData`], naming the message, with the codec's error as its source.
pub async fn decode<T>(codec: &impl Decoder<T>, message: &Message) -> Result<Option<T>> {
    let Some(payload) = &message.content.payload else { return Ok(None) };
    codec.decode(payload, message).await.map(Some).map_err(|cause| {
        let verdict = if outage::Outage::is_behind(&*cause) { "cannot be decoded yet" } else { "does not decode" };
        // A registry's codec fails with this library's own error.
        let hint = if is_registry_framed(payload) && !cause.is::<Error>() {
            ", and looks framed for a Schema Registry, which needs a codec of the feature \"schema-registry\""
        } else if cause.is::<serde_json::Error>() && is_a_line_but_no_json(payload) {
            " (JSON is wanted as one record a line, neither pretty-printed nor CSV)"
        } else {
            ""
        };
        failure(format!("{} {verdict}{hint}", message.describe()), cause)
            .with_stream(message.stream())
    })
}

/// Gives `record`, which is for `stream`, a key that `codec` has encoded.
///
/// # Errors
/// As for [`encode`].
pub async fn encode_key<K: ?Sized>(
    codec: &impl Encoder<K>,
    key: &K,
    stream: &StreamName,
    record: Record,
) -> Result<Record> {
    let key = codec.encode(key, stream).await;
    let key =
        key.map_err(|cause| failure("a key cannot be encoded".into(), cause).with_stream(stream))?;
    Ok(record
        .with_headers(key.headers().to_vec())
        .with_key(key.content.payload.unwrap_or_default()))
}

/// The key of a message, if it has one.
///
/// # Errors
/// As for [`decode`].
pub async fn decode_key<K>(codec: &impl Decoder<K>, message: &Message) -> Result<Option<K>> {
    let Some(key) = &message.content.key else { return Ok(None) };
    codec.decode(key, message).await.map(Some).map_err(|cause| {
        failure(format!("the key of {} does not decode", message.describe()), cause)
            .with_stream(message.stream())
    })
}

fn failure(message: String, cause: BoxError) -> Error {
    let may_pass = cause.downcast_ref().is_some_and(Error::is_retryable);
    Error::new(ErrorKind::InvalidData, message).with_retryable(may_pass).with_source(cause)
}

fn is_a_line_but_no_json(payload: &[u8]) -> bool {
    let payload = payload.strip_prefix(b"\xef\xbb\xbf").unwrap_or(payload);
    !payload.contains(&b'\n') && serde_json::from_slice::<serde::de::IgnoredAny>(payload).is_err()
}

/// A zero byte, then a schema's ID in four bytes, of which the first is zero in practice.
fn is_registry_framed(payload: &[u8]) -> bool {
    matches!(payload, [0, 0, _, _, _, ..])
}
