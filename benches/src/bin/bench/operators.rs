//! Topologies that each strain one part: slow calls, one foreign key with many rows, and restoring.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use sea_streamer::{
    Guarantee, IntoKey, Record, Summary, Timestamp,
    codec::{Json, Text},
    producer,
    topology::{Application, Calls, Source, Topology},
};
use serde::{Deserialize, Serialize};

use crate::job::Job;

const LOOKUPS: u64 = 200_000;
const REFERRING_ROWS: u64 = 100_000;
const RESTORED_KEYS: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Program {
    /// Prints the microseconds for each record.
    Lookup,
    /// Each prints its milliseconds. There are as many rows in the other table either way.
    OneForeignKey,
    SpreadForeignKeys,
    /// Prints the seconds of this process's CPU.
    Restore,
}

async fn write(url: &str, count: u64, time: Timestamp, value: impl Fn(u64) -> u64) -> Result<()> {
    let stream = producer(url).await?;
    for key in 0..count {
        stream
            .send(
                Record::new(value(key).to_string()).with_key(key.into_key()?).with_timestamp(time),
            )
            .await?;
    }
    Ok(stream.close().await?)
}

/// With an empty local copy.
async fn timed(topology: &Topology, job: &Job) -> Result<(Summary, Duration)> {
    let (disk, started) = (tempfile::tempdir()?, Instant::now());
    let application =
        Application::new(topology).group(&job.output).guarantee(Guarantee::ExactlyOnce);
    Ok((application.state_dir(disk.path()).run().await?, started.elapsed()))
}

pub(crate) async fn run(program: Program, job: &Job) -> Result<()> {
    let (topology, output, now) =
        (Topology::new(), format!("{}/{}", job.server, job.output), Timestamp::now());
    let (input, other) = (format!("{output}-input"), format!("{output}-other"));
    let numbers = |url: &str| Source::<u64>::new(format!("{url}?until=end"), Json);
    match program {
        Program::Lookup => {
            write(&input, LOOKUPS, now, |key| key).await?;
            let look_up = async |number: u64| {
                tokio::time::sleep(Duration::from_millis(10)).await;
                Ok(number.to_string())
            };
            topology
                .stream(numbers(&input))
                .map_async(Calls::at_once(256), look_up)
                .to(output, Text);
            let (summary, elapsed) = timed(&topology, job).await?;
            ensure!(summary.emitted == LOOKUPS, "{summary:?}");
            println!("{}", elapsed.as_secs_f64() * 1e6 / LOOKUPS as f64);
        }
        Program::OneForeignKey | Program::SpreadForeignKeys => {
            let is_spread = program == Program::SpreadForeignKeys;
            write(&input, REFERRING_ROWS, now, |key| if is_spread { key } else { 0 }).await?;
            // These come later, so each has to find the rows that refer to it.
            write(&other, REFERRING_ROWS, Timestamp::from_millis(now.as_millis() + 1), |key| key)
                .await?;
            let (left, right) =
                (topology.table("left", numbers(&input)), topology.table("right", numbers(&other)));
            left.join_foreign("joined", &right, |&foreign| foreign, |a, b| a + b).to(output, Json);
            let (summary, elapsed) = timed(&topology, job).await?;
            ensure!(summary.emitted == REFERRING_ROWS, "{summary:?}");
            println!("{}", elapsed.as_secs_f64() * 1e3);
        }
        Program::Restore => {
            write(&input, RESTORED_KEYS, now, |key| key).await?;
            // Rows are restored in the order in which they were written, which is not that of their keys.
            let scattered = topology
                .stream(numbers(&input))
                .key_by(|number| number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            scattered.count("counts").to_stream().filter(|_| false).to(output, Json);
            timed(&topology, job).await?;
            let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
            let before = cpu()?;
            let (summary, _) = timed(&topology, job).await?;
            ensure!(summary.restored >= RESTORED_KEYS, "{summary:?}");
            println!("{}", (cpu()? - before).as_secs_f64());
        }
    }
    Ok(())
}
