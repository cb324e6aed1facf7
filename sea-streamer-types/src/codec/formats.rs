//! The built-in codecs. Each refuses a payload with bytes left over.

use std::future::ready;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use super::{Decoder, Encoder, is_registry_framed};
use crate::{BoxError, Message, Record, StreamName};

type Outcome<T> = Result<T, BoxError>;

fn encoded<E: Into<BoxError>>(
    bytes: Result<Vec<u8>, E>,
) -> impl Future<Output = Outcome<Record>> + Send {
    ready(bytes.map(Record::new).map_err(Into::into))
}

#[cfg(any(feature = "avro", feature = "msgpack"))]
fn whole<T, E: Into<BoxError>>(
    mut rest: &[u8],
    read: impl FnOnce(&mut &[u8]) -> Result<T, E>,
) -> Outcome<T> {
    let value = read(&mut rest).map_err(Into::into)?;
    if rest.is_empty() {
        Ok(value)
    } else {
        Err(format!("{} bytes are left over", rest.len()).into())
    }
}

/// UTF-8 text.
#[derive(Clone, Copy, Debug, Default)]
pub struct Text;

impl<T: AsRef<str> + ?Sized> Encoder<T> for Text {
    fn encode(&self, value: &T, _: &StreamName) -> impl Future<Output = Outcome<Record>> + Send {
        ready(Ok(Record::new(value.as_ref())))
    }
}

impl Decoder<String> for Text {
    async fn decode(&self, payload: &Bytes, _: &Message) -> Outcome<String> {
        if is_registry_framed(payload) {
            return Err("it starts with zero bytes".into());
        }
        Ok(str::from_utf8(payload)?.to_owned())
    }
}

/// JSON, through serde.
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

impl<T: Serialize + ?Sized> Encoder<T> for Json {
    fn encode(&self, value: &T, _: &StreamName) -> impl Future<Output = Outcome<Record>> + Send {
        encoded(serde_json::to_vec(value))
    }
}

impl<T: DeserializeOwned> Decoder<T> for Json {
    async fn decode(&self, payload: &Bytes, _: &Message) -> Outcome<T> {
        Ok(serde_json::from_slice(payload.strip_prefix(b"\xef\xbb\xbf").unwrap_or(payload))?)
    }
}

macro_rules! java_numbers {
    ($($(#[$doc:meta])* $codec:ident($number:ty)),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $codec;

        impl Encoder<$number> for $codec {
            async fn encode(&self, value: &$number, _: &StreamName) -> Outcome<Record> {
                Ok(Record::new(&value.to_be_bytes()))
            }
        }

        impl Decoder<$number> for $codec {
            async fn decode(&self, payload: &Bytes, _: &Message) -> Outcome<$number> {
                let (name, size) = (stringify!($codec), size_of::<$number>());
                let misfit = |_| format!("Java's {name} has {size} bytes, not {}", payload.len());
                Ok(<$number>::from_be_bytes(payload[..].try_into().map_err(misfit)?))
            }
        }
    )*};
}

java_numbers! {
    /// Eight big-endian bytes, as Java's `LongSerializer` writes them.
    Long(i64),
    /// Four big-endian bytes, as Java's `IntegerSerializer` writes them.
    Integer(i32)
}

/// MessagePack, through serde. Structs are written as maps, so that fields can be added.
#[cfg(feature = "msgpack")]
#[derive(Clone, Copy, Debug, Default)]
pub struct MessagePack;

#[cfg(feature = "msgpack")]
impl<T: Serialize + ?Sized> Encoder<T> for MessagePack {
    fn encode(&self, value: &T, _: &StreamName) -> impl Future<Output = Outcome<Record>> + Send {
        encoded(rmp_serde::to_vec_named(value))
    }
}

#[cfg(feature = "msgpack")]
impl<T: DeserializeOwned> Decoder<T> for MessagePack {
    async fn decode(&self, payload: &Bytes, _: &Message) -> Outcome<T> {
        whole(payload, |rest| {
            let mut reader = rmp_serde::Deserializer::new(rest);
            // The default depth is more than a thread's stack can take.
            reader.set_max_depth(128);
            T::deserialize(&mut reader)
        })
    }
}

/// Protocol Buffers, through prost.
#[cfg(feature = "protobuf")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Protobuf;

#[cfg(feature = "protobuf")]
impl<T: prost::Message> Encoder<T> for Protobuf {
    fn encode(&self, value: &T, _: &StreamName) -> impl Future<Output = Outcome<Record>> + Send {
        ready(Ok(Record::new(value.encode_to_vec())))
    }
}

#[cfg(feature = "protobuf")]
impl<T: prost::Message + Default> Decoder<T> for Protobuf {
    async fn decode(&self, payload: &Bytes, _: &Message) -> Outcome<T> {
        Ok(T::decode(payload.clone())?)
    }
}

/// Avro's binary encoding of one value, without a header, through serde. Writer and reader must
/// have the same schema.
#[cfg(feature = "avro")]
#[derive(Clone, Debug)]
pub struct Avro(apache_avro::Schema);

#[cfg(feature = "avro")]
impl Avro {
    /// A codec for the schema in this JSON.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if it is no Avro schema.
    pub fn new(schema: &str) -> crate::Result<Self> {
        let invalid = |cause: apache_avro::Error| {
            crate::Error::config("the Avro schema is not valid").with_source(cause.to_string())
        };
        apache_avro::Schema::parse_str(schema).map(Self).map_err(invalid)
    }
}

#[cfg(feature = "avro")]
impl<T: Serialize> Encoder<T> for Avro {
    fn encode(&self, value: &T, _: &StreamName) -> impl Future<Output = Outcome<Record>> + Send {
        let writer = apache_avro::writer::datum::GenericDatumWriter::builder(&self.0).build();
        encoded(writer.and_then(|writer| writer.write_ser_to_vec(value)))
    }
}

#[cfg(feature = "avro")]
impl<T: DeserializeOwned> Decoder<T> for Avro {
    async fn decode(&self, payload: &Bytes, _: &Message) -> Outcome<T> {
        let reader = apache_avro::reader::datum::GenericDatumReader::builder(&self.0).build()?;
        whole(payload, |rest| reader.read_deser(rest))
    }
}
