//! Our side: the public API, with default options.

use std::time::Duration;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};
use sea_streamer::{Guarantee, Processor, consumer, producer};
use serde::{Deserialize, Serialize};

use crate::job::{BATCH, Job, LATENCY_SAMPLES, Stopwatch, Tally};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Program {
    Produce,
    Consume,
    ConsumeInGroup,
    Loop,
    Processor,
    ExactlyOnce,
    Latency,
    SingleThreadLatency,
    Idle,
}

pub(crate) async fn run(program: Program, job: &Job) -> Result<()> {
    let (input, output) =
        (format!("{}/{}", job.server, job.input), format!("{}/{}", job.server, job.output));
    let (to_end, in_group) =
        (format!("{input}?until=end"), format!("{input}?until=end&group={}", job.output));
    match program {
        Program::Produce => produce(&output, job).await,
        Program::Consume => consume(&to_end, job).await,
        Program::ConsumeInGroup => consume(&in_group, job).await,
        Program::Loop => relay(&to_end, &output).await,
        Program::Processor => process(&in_group, &output, Guarantee::AtLeastOnce).await,
        Program::ExactlyOnce => process(&in_group, &output, Guarantee::ExactlyOnce).await,
        Program::Latency | Program::SingleThreadLatency => latency(&output, job).await,
        Program::Idle => idle(&output, job).await,
    }
}

pub(crate) async fn produce(url: &str, job: &Job) -> Result<()> {
    let (producer, samples) = (producer(url).await?, job.payload.samples()?);
    for payload in job.payloads(&samples) {
        producer.send(payload).await?;
    }
    Ok(producer.close().await?)
}

pub(crate) async fn consume(url: &str, job: &Job) -> Result<()> {
    let (mut consumer, mut tally) = (consumer(url).await?, Tally::default());
    while let Some(batch) = consumer.next_batch(BATCH, Duration::ZERO).await? {
        batch.iter().for_each(|message| tally.add(message.payload().unwrap_or_default()));
        consumer.ack_all(&batch);
    }
    consumer.close().await?;
    job.check(tally)
}

/// The least that a relay can do: it stores no position, and waits for receipts only at the end.
async fn relay(input: &str, output: &str) -> Result<()> {
    let (mut consumer, producer) = (consumer(input).await?, producer(output).await?);
    while let Some(batch) = consumer.next_batch(BATCH, Duration::ZERO).await? {
        for message in batch {
            producer.send(message).await?;
        }
    }
    Ok(producer.close().await?)
}

async fn process(input: &str, output: &str, guarantee: Guarantee) -> Result<()> {
    let processor = Processor::new().input(input).output(output).guarantee(guarantee);
    let run = processor.run(async |message, out| {
        out.send(message);
        Ok(())
    });
    Ok(run.await.map(drop)?)
}

async fn latency(url: &str, job: &Job) -> Result<()> {
    let (mut consumer, producer) = (consumer(url).await?, producer(url).await?);
    let (watch, payload) =
        (std::sync::Arc::new(Stopwatch::start()), job.payload.samples()?.remove(0));
    let stamper = watch.clone();
    let sending = tokio::spawn(async move {
        let mut ticks = Stopwatch::ticks();
        for _ in 0..LATENCY_SAMPLES {
            ticks.tick().await;
            producer.send(stamper.stamped(&payload)).await?;
        }
        producer.close().await
    });
    let receiving = tokio::spawn(async move {
        let mut ages = Vec::new();
        while ages.len() < LATENCY_SAMPLES {
            ages.push(watch.age(
                consumer.next().await?.context("no message")?.payload().unwrap_or_default(),
            )?);
        }
        anyhow::Ok(ages)
    });
    sending.await??;
    Stopwatch::report(receiving.await??);
    Ok(())
}

/// Prints the percentage of a core that a waiting member of a group uses.
async fn idle(url: &str, job: &Job) -> Result<()> {
    const SPAN: Duration = Duration::from_secs(5);
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let mut consumer = consumer(&format!("{url}?group={}", job.output)).await?;
    _ = tokio::time::timeout(Duration::from_secs(1), consumer.next()).await;
    let before = cpu()?;
    anyhow::ensure!(tokio::time::timeout(SPAN, consumer.next()).await.is_err(), "it was not idle");
    println!("{}", 100.0 * (cpu()? - before).div_duration_f64(SPAN));
    Ok(consumer.close().await?)
}
