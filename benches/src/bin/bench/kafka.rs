//! Baselines on rdkafka, idempotent and reading only committed messages, as we are.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Context, Result, anyhow};
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer, StreamConsumer},
    error::RDKafkaErrorCode,
    producer::{
        BaseRecord, DefaultProducerContext, FutureProducer, FutureRecord, Producer,
        ThreadedProducer,
    },
};
use serde::{Deserialize, Serialize};

use crate::job::{Job, Tally};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Program {
    ThreadedProducer,
    FutureProducer,
    BaseConsumer,
    StreamConsumer,
}

/// The clients are never dropped, because that takes time and adds nothing.
pub(crate) async fn run(program: Program, job: &Job) -> Result<()> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", job.address()).set("socket.nagle.disable", "true");
    match program {
        Program::ThreadedProducer | Program::FutureProducer => {
            config.set("enable.idempotence", "true")
        }
        // By default, a full queue pauses fetching for a whole second.
        _ => config
            .set("group.id", &job.output)
            .set("enable.auto.commit", "false")
            .set("fetch.queue.backoff.ms", "5"),
    };
    let (samples, mut tally, mut shard) =
        (job.payload.samples()?, Tally::default(), TopicPartitionList::new());
    shard.add_partition_offset(&job.input, 0, Offset::Offset(0))?;
    // Asking first spares the client a second's wait for the topic's leader and its producer ID.
    match program {
        Program::ThreadedProducer => {
            let producer =
                Box::leak(Box::new(config.create::<ThreadedProducer<DefaultProducerContext>>()?));
            producer.client().fetch_metadata(Some(&job.output), PATIENCE)?;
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
        Program::FutureProducer => {
            let (producer, mut pending) =
                (Box::leak(Box::new(config.create::<FutureProducer>()?)), VecDeque::new());
            producer.client().fetch_metadata(Some(&job.output), PATIENCE)?;
            let window = 50_000.min((64 << 20) / samples[0].len().max(1));
            let mut payloads = job.payloads(&samples);
            loop {
                for payload in payloads.by_ref().take(window - pending.len()) {
                    let record =
                        FutureRecord::<(), _>::to(&job.output).partition(0).payload(payload);
                    pending.push_back(producer.send_result(record).map_err(|(error, _)| error)?);
                }
                let Some(oldest) = pending.pop_front() else { return Ok(()) };
                oldest.await?.map_err(|(error, _)| anyhow!(error))?;
            }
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
        Program::StreamConsumer => {
            let consumer = Box::leak(Box::new(config.create::<StreamConsumer>()?));
            consumer.fetch_metadata(Some(&job.input), PATIENCE)?;
            consumer.assign(&shard)?;
            while tally.0 < job.count {
                tally.add(consumer.recv().await?.payload().unwrap_or_default());
            }
        }
    }
    job.check(tally)
}
