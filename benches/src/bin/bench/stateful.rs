//! Stateful jobs, for us and for Kafka Streams. The input has 4 shards and 10,000 keys, and ten records
//! for each millisecond of event time.

use std::{
    collections::HashMap,
    path::Path,
    process::Command,
    sync::OnceLock,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use sea_streamer::{
    Guarantee, Record, Timestamp,
    codec::{Json, Text},
    consumer, producer,
    topology::{Application, Source, Topology, Windows},
};
use serde::{Deserialize, Serialize};

use crate::job::Job;

pub(crate) const SHARDS: u32 = 4;
const KEYS: u32 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Task {
    Count,
    Window,
    Join,
}

pub(crate) async fn fill(job: &Job) -> Result<()> {
    let (url, start) = (format!("{}/{}", job.server, job.input), Timestamp::now().as_millis());
    let record = |payload: &[u8], key: u32, time| {
        Record::new(payload)
            .with_key(format!("key-{key}"))
            .with_timestamp(Timestamp::from_millis(time))
    };
    let (table, stream) =
        (producer(&format!("{url}-table?shards={SHARDS}")).await?, producer(&url).await?);
    for key in 0..KEYS {
        table.send(record(b"1", key, start - 1)).await?;
    }
    let (samples, mut random) = (job.payload.samples()?, fastrand::Rng::with_seed(1));
    for (payload, number) in job.payloads(&samples).zip(0..) {
        stream.send(record(payload, random.u32(..KEYS), start + number / 10)).await?;
    }
    table.close().await?;
    Ok(stream.close().await?)
}

pub(crate) async fn run(task: Task, job: &Job) -> Result<()> {
    let (topology, output) = (Topology::new(), format!("{}/{}", job.server, job.output));
    let source =
        |suffix| Source::new(format!("{}/{}{suffix}?until=end", job.server, job.input), Text);
    let input = topology.stream(source("")).inspect(|_, _| note_record());
    match task {
        Task::Count => input.count("counts").to_stream().latest_to(output, Json),
        Task::Window => {
            let windows = input
                .windowed(Windows::tumbling(Duration::from_secs(10)).grace(Duration::from_secs(1)));
            windows
                .aggregate("bytes", 0, |bytes, value| bytes + value.len())
                .latest_to(output, Json);
        }
        Task::Join => {
            input.join(&topology.table("table", source("-table")), |_, row| row).to(output, Text)
        }
    }
    run_to_end(&topology, job).await
}

static FIRST_RECORD: OnceLock<Instant> = OnceLock::new();

pub(crate) fn note_record() {
    FIRST_RECORD.get_or_init(Instant::now);
}

/// Prints the seconds from the first record to the end, as the Java programs do.
pub(crate) async fn run_to_end(topology: &Topology, job: &Job) -> Result<()> {
    let disk = tempfile::tempdir()?;
    let application =
        Application::new(topology).group(&job.output).guarantee(Guarantee::ExactlyOnce);
    application.state_dir(disk.path()).run().await?;
    println!("{}", FIRST_RECORD.get().context("there was no record")?.elapsed().as_secs_f64());
    Ok(())
}

pub(crate) fn java(task: Task, job: &Job, directory: &Path) -> Result<Command> {
    let mut java = Command::new("java");
    java.args([
        "-Xmx512m",
        "-Dlog4j2.level=off",
        "-cp",
        &format!("{}/*", std::env::var("KAFKA_JARS")?),
        "benches/java/Streams.java",
    ]);
    java.args([
        &format!("{task:?}"),
        job.address(),
        &job.input,
        &job.output,
        &job.count.to_string(),
    ])
    .arg(directory);
    Ok(java)
}

/// The last results must add up to the whole input.
pub(crate) async fn check(task: Task, job: &Job) -> Result<()> {
    let (mut output, mut last) =
        (consumer(&format!("{}/{}?until=end", job.server, job.output)).await?, HashMap::new());
    while let Some(result) = output.next().await? {
        let name = [result.key(), result.header("sea-streamer.window.start")]
            .map(|part| part.unwrap_or_default().to_vec());
        let total: &mut usize = last.entry(name).or_default();
        *total = result.text()?.parse::<usize>()? + if task == Task::Join { *total } else { 0 };
    }
    let expected = if task == Task::Window {
        job.payloads(&job.payload.samples()?).map(<[u8]>::len).sum()
    } else {
        job.count
    };
    let found: usize = last.values().sum();
    ensure!(found == expected, "{:?}: the results add up to {found}, not {expected}", job.program);
    Ok(())
}
