//! The three kinds of value that a codec can take: serde types, prost messages and JSON text.

use sea_streamer_types::{
    BoxError, Bytes, Error, Message, Record, Result, StreamName,
    codec::{Decoder, Encoder},
};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    SchemaCodec, SchemaError,
    codec::{Reading, Target},
    error::misfit,
    protobuf,
};

/// A [`SchemaCodec`] for prost's messages.
#[derive(Clone, Debug)]
pub struct ProstCodec(SchemaCodec);

/// A [`SchemaCodec`] for plain JSON text, whatever format its schema has. A union has no wrapper, numbers are
/// exact, and bytes are base64.
#[derive(Clone, Debug)]
pub struct JsonTextCodec(SchemaCodec);

impl SchemaCodec {
    /// The same codec, for prost's messages.
    pub fn prost(self) -> ProstCodec {
        ProstCodec(self)
    }

    /// The same codec, for JSON text.
    pub fn json_text(self) -> JsonTextCodec {
        JsonTextCodec(self)
    }
}

fn to_json(reading: Reading<'_>, body: &[u8]) -> Result<Vec<u8>> {
    match reading {
        Reading::Avro(writer, reader) => writer.to_json(body, reader),
        Reading::Protobuf(message) => protobuf::to_json(message, body),
        Reading::Json(Some(reader)) => reader.check(body).map(|()| body.to_vec()),
        Reading::Json(None) => serde_json::from_slice::<serde::de::IgnoredAny>(body)
            .map(|_| body.to_vec())
            .map_err(misfit),
    }
}

fn write_json(target: Target<'_>, json: &[u8], into: &mut Vec<u8>) -> Result<()> {
    match target {
        Target::Avro(avro) => avro.write_json(json, into),
        Target::Protobuf(message) => protobuf::write_json(message, json, into),
        Target::Json(schema) => schema.check(json).map(|()| into.extend_from_slice(json)),
    }
}

impl<T: DeserializeOwned> Decoder<T> for SchemaCodec {
    async fn decode(&self, payload: &Bytes, message: &Message) -> Result<T, BoxError> {
        let read = |reading: Reading<'_>, body: &[u8]| match reading {
            Reading::Avro(writer, reader) => writer.read(body, reader),
            Reading::Json(None) => serde_json::from_slice(body).map_err(misfit),
            other => serde_json::from_slice(&to_json(other, body)?).map_err(misfit),
        };
        Ok(self.read(payload, message, read).await?)
    }
}

impl<T: Serialize + Sync + ?Sized> Encoder<T> for SchemaCodec {
    async fn encode(&self, value: &T, stream: &StreamName) -> Result<Record, BoxError> {
        Ok(self.writer(stream).await?.write(|target, into| match target {
            Target::Avro(avro) => avro.write(&value, into),
            other => write_json(other, &serde_json::to_vec(value).map_err(misfit)?, into),
        })?)
    }
}

fn no_protobuf() -> Error {
    SchemaError::Incompatible.because("a prost message needs a Protobuf schema")
}

impl<T: prost::Message + Default> Decoder<T> for ProstCodec {
    async fn decode(&self, payload: &Bytes, message: &Message) -> Result<T, BoxError> {
        let read = |reading: Reading<'_>, body: &[u8]| match reading {
            Reading::Protobuf(_) => T::decode(payload.slice_ref(body)).map_err(misfit),
            _ => Err(no_protobuf()),
        };
        Ok(self.0.read(payload, message, read).await?)
    }
}

impl<T: prost::Message> Encoder<T> for ProstCodec {
    async fn encode(&self, value: &T, stream: &StreamName) -> Result<Record, BoxError> {
        Ok(self.0.writer(stream).await?.write(|target, into| match target {
            Target::Protobuf(_) => value.encode(into).map_err(misfit),
            _ => Err(no_protobuf()),
        })?)
    }
}

impl Decoder<String> for JsonTextCodec {
    async fn decode(&self, payload: &Bytes, message: &Message) -> Result<String, BoxError> {
        let mut json = self.0.read(payload, message, to_json).await?;
        // In JSON these can only be white space, and a reader of lines would cut the value at them.
        json.retain(|byte| !b"\r\n".contains(byte));
        Ok(String::from_utf8(json).map_err(misfit)?)
    }
}

impl<T: AsRef<[u8]> + Sync + ?Sized> Encoder<T> for JsonTextCodec {
    async fn encode(&self, json: &T, stream: &StreamName) -> Result<Record, BoxError> {
        Ok(self
            .0
            .writer(stream)
            .await?
            .write(|target, into| write_json(target, json.as_ref(), into))?)
    }
}
