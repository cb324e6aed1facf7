//! Decoding Avro in memory, with and without a Schema Registry. Each prints its nanoseconds for a message.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use sea_streamer::{
    Message, ShardId, StreamName, Timestamp,
    codec::{Avro, Decoder, Encoder, decode, encode},
    schema_registry::{Schema, SchemaRegistry},
};
use serde::{Deserialize, Serialize};

use crate::job::Job;

const ROUNDS: usize = 100_000;
const FIELDS: &str = r#"{"name":"id","type":"long"},{"name":"price","type":"double"},{"name":"note","type":"string"},
    {"name":"coupon","type":["null","string"]}"#;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Program {
    Plain,
    Registry,
    /// The writer's schema has a field that the reader's lacks.
    Resolving,
}

#[derive(Serialize, Deserialize)]
struct Order {
    id: i64,
    price: f64,
    note: String,
    coupon: Option<String>,
}

fn schema(more_fields: &str) -> String {
    format!(r#"{{"type":"record","name":"Order","fields":[{FIELDS}{more_fields}]}}"#)
}

pub(crate) async fn run(program: Program, job: &Job) -> Result<()> {
    if program == Program::Plain {
        let codec = Avro::new(&schema(""))?;
        return time(&codec, &codec, job).await;
    }
    let url =
        std::env::var("SCHEMA_REGISTRY_URL").context("scripts/bench sets SCHEMA_REGISTRY_URL")?;
    let registry = SchemaRegistry::connect(&url).await?;
    let more = if program == Program::Resolving {
        r#",{"name":"tip","type":"int","default":0}"#
    } else {
        ""
    };
    let [writer, reader] =
        [more, ""].map(|more| registry.codec().schema(Schema::avro(schema(more))));
    time(&writer, &reader, job).await
}

async fn time(writer: &impl Encoder<Order>, reader: &impl Decoder<Order>, job: &Job) -> Result<()> {
    let (stream, mut messages) = (StreamName::from(&*job.output), Vec::new());
    for note in job.payload.samples()?.into_iter().cycle().take(16) {
        let order = Order { id: 1, price: 2.5, note: String::from_utf8(note)?, coupon: None };
        let record = encode(writer, &order, &stream).await?;
        messages.push(Message::new(ShardId::new(&stream, 0), 0.into(), Timestamp::now(), record));
    }
    decode(reader, &messages[0]).await?;
    let (started, mut sum) = (Instant::now(), 0);
    for message in messages.iter().cycle().take(ROUNDS * messages.len()) {
        sum += decode(reader, message).await?.map_or(0, |order| order.id as usize);
    }
    ensure!(sum == ROUNDS * messages.len(), "some did not decode");
    println!("{}", started.elapsed().as_nanos() as f64 / sum as f64);
    Ok(())
}
