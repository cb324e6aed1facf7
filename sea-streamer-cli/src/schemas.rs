//! `--registry`: between plain JSON and what a Schema Registry describes.

use std::path::Path;

use sea_streamer::{
    Error, ErrorKind, Message, Record, Result, StreamName,
    codec::{SCHEMA_HEADERS, decode, decode_key, encode, encode_key},
    schema_registry::{JsonTextCodec, Schema, SchemaCodec, SchemaRegistry},
};
use sea_streamer_types::{backend::off_runtime, internal::Backoff};

use crate::{
    args::{SchemaFiles, UseOfRegistry},
    shutdown::Shutdown,
    wrong,
};

pub(crate) struct Schemas {
    values: JsonTextCodec,
    keys: Option<JsonTextCodec>,
}

/// The format goes by the file's ending. `.json` is also how Avro's schemas are often saved.
fn read_schema(flag: &str, file: &Path) -> Result<Schema> {
    let text = std::fs::read_to_string(file);
    let text = text.map_err(|cause| {
        wrong(format!("cannot read {flag} {file:?}")).with_source(cause.to_string())
    })?;
    let json: serde_json::Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    match file.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("proto") => Ok(Schema::protobuf(text)),
        Some("avsc") => Ok(Schema::avro(text)),
        _ if json["type"] == "record" => Ok(Schema::avro(text)),
        _ if json["type"] == "object" || json.get("$schema").is_some() => Ok(Schema::json(text)),
        _ => Err(wrong(format!(
            "the format of {flag} {file:?} is not clear; end its name in .avsc or .proto, or give a JSON Schema its \"$schema\""
        ))),
    }
}

async fn with_file(
    codec: SchemaCodec,
    flag: &'static str,
    file: Option<&Path>,
    files: &SchemaFiles,
) -> Result<SchemaCodec> {
    let Some(file) = file.map(Path::to_owned) else { return Ok(codec) };
    let schema = off_runtime(move || read_schema(flag, &file)).await?;
    let references = files.references.iter().filter(|_| flag == "--schema");
    Ok(codec.schema(references.fold(schema, |schema, (name, subject, version)| {
        schema.reference(name, subject, *version)
    })))
}

/// Waits for a registry that is down, but not for one that refuses this user.
async fn patiently<T>(shutdown: &Shutdown, call: impl AsyncFn() -> Result<T>) -> Result<T> {
    let is_down = |error: &Error| {
        let cause =
            std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<Error>());
        error.is_retryable() && cause.is_some_and(|cause| cause.kind() == ErrorKind::Unavailable)
    };
    let mut backoff = None;
    loop {
        match call().await {
            Err(error) if is_down(&error) && !shutdown.0.is_cancelled() => {
                backoff
                    .get_or_insert_with(|| Backoff::new("asking the registry"))
                    .pause_after(&error)
                    .await;
            }
            result => return result,
        }
    }
}

impl Schemas {
    pub(crate) async fn open(args: &UseOfRegistry, files: &SchemaFiles) -> Result<Option<Self>> {
        let Some(url) = &args.registry else { return Ok(None) };
        let registry = SchemaRegistry::connect(url).await?;
        let values = files.record.iter().fold(registry.codec(), SchemaCodec::record);
        let values =
            with_file(values, "--schema", files.schema.as_deref(), files).await?.json_text();
        let keys = with_file(
            registry.codec().for_keys(),
            "--key-schema",
            files.key_schema.as_deref(),
            files,
        )
        .await?;
        let has_keys = args.registry_keys || files.key_schema.is_some();
        Ok(Some(Self { values, keys: has_keys.then(|| keys.json_text()) }))
    }

    pub(crate) fn has_keys(&self) -> bool {
        self.keys.is_some()
    }

    /// The record's time, shard and headers, but for those that name a schema which is being replaced.
    fn frame_of(&self, record: &Record) -> Record {
        let replaced = &SCHEMA_HEADERS[usize::from(self.keys.is_none())..];
        let kept = record.headers().iter().filter(|header| !replaced.contains(&header.name()));
        let frame =
            record.timestamp().into_iter().fold(Record::tombstone(), Record::with_timestamp);
        let frame = record.key().into_iter().fold(frame, Record::with_key);
        record.shard().into_iter().fold(frame, Record::with_shard).with_headers(kept.cloned())
    }

    pub(crate) async fn decode(&self, message: &Message, shutdown: &Shutdown) -> Result<Message> {
        let decoded = patiently(shutdown, async || {
            let mut record = self.frame_of(&message.into());
            if let Some(keys) = &self.keys {
                record =
                    decode_key(keys, message).await?.into_iter().fold(record, Record::with_key);
            }
            Ok(decode(&self.values, message).await?.into_iter().fold(record, Record::with_payload))
        });
        Ok(Message::new(
            message.shard_id().clone(),
            message.sequence(),
            message.timestamp(),
            decoded.await?,
        ))
    }

    pub(crate) async fn encode(
        &self,
        plain: Record,
        stream: &StreamName,
        shutdown: &Shutdown,
    ) -> Result<Record> {
        patiently(shutdown, async || {
            let mut record = self.frame_of(&plain);
            if let (Some(keys), Some(key)) = (&self.keys, plain.key()) {
                record = encode_key(keys, key, stream, record).await?;
            }
            let Some(json) = plain.payload() else { return Ok(record) };
            let value = encode(&self.values, json, stream).await?;
            Ok(record
                .with_payload(value.payload().unwrap_or_default())
                .with_headers(value.headers().to_vec()))
        })
        .await
    }
}
