//! Nexmark, for us and for Flink. The events are in one topic of 4 partitions, at 10,000 a second of event time.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result};
use sea_streamer::{Timestamp, consumer, producer};
use sea_streamer_benches::nexmark;

use crate::{
    job::Job,
    stateful::{note_record, run_to_end},
};

const EVENTS_PER_SECOND: usize = 10_000;

pub(crate) async fn fill(job: &Job) -> Result<()> {
    // Recent enough for the broker to keep them, and not ahead of its clock.
    let start = (Timestamp::now().as_millis() / 10_000 - 360) * 10_000;
    let events = producer(&format!("{}/{}", job.server, job.input)).await?;
    for event in nexmark::events(Timestamp::from_millis(start), EVENTS_PER_SECOND).take(job.count) {
        events.send(nexmark::record(&event)?).await?;
    }
    Ok(events.close().await?)
}

pub(crate) async fn run(query: u8, job: &Job) -> Result<()> {
    let (input, output) = (
        format!("{}/{}?until=end&finish=true", job.server, job.input),
        format!("{}/{}", job.server, job.output),
    );
    run_to_end(&nexmark::topology(query, &input, &output, note_record), job).await
}

pub(crate) fn flink(query: u8, job: &Job, directory: &Path) -> Result<Command> {
    let jars = std::env::var("FLINK_JARS")
        .context("scripts/bench sets FLINK_JARS when it is asked for nexmark")?;
    let mut java = Command::new("java");
    java.args([
        "-Xmx2g",
        "-XX:+UseParallelGC",
        "-Dslf4j.internal.verbosity=ERROR",
        "-cp",
        &format!("{jars}/*:{jars}"),
        "Nexmark",
    ]);
    java.args([&query.to_string(), job.address(), &job.input, &job.output]).arg(directory);
    java.args(std::env::var("FLINK_SETTINGS").unwrap_or_default().split_whitespace());
    Ok(java)
}

/// The number of final results, and a hash of them that does not depend on their order.
pub(crate) async fn digest(query: u8, job: &Job) -> Result<(usize, u64)> {
    let (mut output, mut rows) =
        (consumer(&format!("{}/{}?until=end", job.server, job.output)).await?, HashMap::new());
    while let Some(result) = output.next().await? {
        let place = match nexmark::is_updating(query) {
            true => result.key().unwrap_or_default().to_vec(),
            false => rows.len().to_be_bytes().into(),
        };
        let row = result
            .payload()
            .map(serde_json::from_slice::<std::collections::BTreeMap<String, serde_json::Value>>);
        match row.transpose()? {
            Some(row) => {
                rows.insert(place, BuildHasherDefault::<DefaultHasher>::new().hash_one(row))
            }
            None => rows.remove(&place),
        };
    }
    Ok((rows.len(), rows.into_values().fold(0, u64::wrapping_add)))
}
