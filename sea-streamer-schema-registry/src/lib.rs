//! Codecs for Avro, Protobuf and JSON Schema behind a Confluent-compatible Schema Registry, on any backend.
//! Start at [`SchemaRegistry`].

mod avro;
mod cache;
mod client;
mod codec;
mod compiled;
mod error;
mod frame;
mod json_schema;
mod options;
mod protobuf;
mod registry;
mod schema;
mod views;

pub use codec::SchemaCodec;
pub use error::SchemaError;
pub use options::{Subjects, Writing};
pub use registry::SchemaRegistry;
pub use schema::Schema;
pub use views::{JsonTextCodec, ProstCodec};
