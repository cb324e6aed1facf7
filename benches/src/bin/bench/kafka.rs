//! Baselines on rdkafka, idempotent and reading only committed messages, as we are.

use std::time::Duration;

use anyhow::{Context, Result};
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    error::RDKafkaErrorCode,
    producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer},
};
use serde::{Deserialize, Serialize};

use crate::job::{Job, Tally};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Program {
    ThreadedProducer,
    BaseConsumer,
}

/// The clients are never dropped, because that takes time and adds nothing.
pub(crate) async fn run(program: Program, job: &Job) -> Result<()> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", job.address()).set("socket.nagle.disable", "true");
    config.set("reconnect.backoff.ms", "20");
    match program {
        Program::ThreadedProducer => config.set("enable.idempotence", "true"),
        // By default, a full queue pauses fetching for a whole second.
        _ => config
            .set("group.id", &job.output)
            .set("enable.auto.commit", "false")
            .set("fetch.queue.backoff.ms", "5"),
    };
    if job.is_distant {
        // Five requests may be in flight, or one fetch, so each is made large.
        match program {
            Program::ThreadedProducer => config.set("linger.ms", "20"),
            _ => config.set("max.partition.fetch.bytes", (16 << 20).to_string()),
        };
    }
    let (samples, mut tally, mut shard) =
        (job.payload.samples()?, Tally::default(), TopicPartitionList::new());
    shard.add_partition_offset(&job.input, 0, Offset::Offset(0))?;
    // Asking first spares the client a second's wait for the topic's leader and its producer ID.
    match program {
        Program::ThreadedProducer => {
            let producer =
                Box::leak(Box::new(config.create::<ThreadedProducer<DefaultProducerContext>>()?));
            for _ in 0..2 {
                producer.client().fetch_metadata(Some(&job.output), PATIENCE)?;
            }
            for payload in job.payloads(&samples) {
                while let Err((error, _)) = producer
                    .send(BaseRecord::<(), _>::to(&job.output).partition(0).payload(payload))
                {
                    anyhow::ensure!(
                        error.rdkafka_error_code() == Some(RDKafkaErrorCode::QueueFull),
                        error
                    );
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
            while producer.in_flight_count() > 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
            return Ok(());
        }
        Program::BaseConsumer => {
            let consumer = Box::leak(Box::new(config.create::<BaseConsumer>()?));
            consumer.fetch_metadata(Some(&job.input), PATIENCE)?;
            consumer.assign(&shard)?;
            while tally.0 < job.count {
                tally.add(
                    consumer.poll(PATIENCE).context("no message")??.payload().unwrap_or_default(),
                );
            }
        }
    }
    job.check(tally)
}
