//! One run of one program, which has a process of its own.

use std::{path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::runtime::Builder;

use crate::{auctions, kafka, mqtt, operators, ours, postgres, redis, schemas, sqlite, stateful};

/// Messages in a pipeline, a page or a transaction.
pub(crate) const BATCH: usize = 1000;
pub(crate) const LATENCY_SAMPLES: usize = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Program {
    Ours(ours::Program),
    Redis(redis::Program),
    Kafka(kafka::Program),
    Sqlite(sqlite::Program),
    Mqtt(mqtt::Program),
    Postgres(postgres::Program),
    Tool(crate::tools::Tool),
    Topology(stateful::Task),
    KafkaStreams(stateful::Task),
    Query(u8),
    Flink(u8),
    Operator(operators::Program),
    Schemas(schemas::Program),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Payload {
    Bytes(usize),
    /// The lines of a file, over and over.
    Lines(PathBuf),
}

impl Payload {
    pub(crate) fn samples(&self) -> Result<Vec<Vec<u8>>> {
        let samples: Vec<_> = match self {
            Self::Bytes(size) => {
                let mut random = fastrand::Rng::with_seed(1);
                (0..16).map(|_| (0..*size).map(|_| random.alphanumeric() as u8).collect()).collect()
            }
            Self::Lines(file) => {
                let text = std::fs::read_to_string(file)
                    .with_context(|| format!("cannot read {}", file.display()))?;
                let lines =
                    text.trim_start_matches('\u{feff}').lines().filter(|line| !line.is_empty());
                lines.map(|line| line.as_bytes().to_vec()).collect()
            }
        };
        ensure!(!samples.is_empty(), "the file of payloads has no line");
        Ok(samples)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) program: Program,
    pub(crate) server: String,
    pub(crate) input: String,
    pub(crate) output: String,
    pub(crate) payload: Payload,
    pub(crate) count: usize,
    /// The server is behind a delay, and the baselines are tuned for that.
    pub(crate) is_distant: bool,
}

/// The messages that have arrived, and their bytes.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Tally(pub(crate) usize, usize);

impl Tally {
    #[inline]
    pub(crate) fn add(&mut self, payload: &[u8]) {
        *self = Self(self.0 + 1, self.1 + std::hint::black_box(payload).len());
    }
}

impl Job {
    /// The address after `scheme://`.
    pub(crate) fn address(&self) -> &str {
        self.server.split_once("://").map_or("", |(_, rest)| rest)
    }

    /// The requests that a baseline keeps on their way.
    pub(crate) fn in_flight(&self) -> usize {
        if self.is_distant { 32 } else { 2 }
    }

    pub(crate) fn payloads<'a>(
        &self,
        samples: &'a [Vec<u8>],
    ) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        samples.iter().map(Vec::as_slice).cycle().take(self.count)
    }

    pub(crate) fn check(&self, arrived: Tally) -> Result<()> {
        let sent =
            Tally(self.count, self.payloads(&self.payload.samples()?).map(<[u8]>::len).sum());
        ensure!(arrived == sent, "{:?}: of {sent:?}, {arrived:?} arrived", self.program);
        Ok(())
    }

    /// The process that runs it.
    pub(crate) fn command(&self) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--job", &serde_json::to_string(self)?]);
        Ok(command)
    }

    /// A program that measures something other than its own run prints that figure.
    pub(crate) fn run(self) -> Result<()> {
        // The server takes the other core, and redis-rs is quicker when it frees what it allocates.
        let mut runtime = match self.program {
            Program::Redis(redis::Program::ThreadedLatency) => Builder::new_multi_thread(),
            Program::Redis(_) | Program::Ours(ours::Program::SingleThreadLatency) => {
                Builder::new_current_thread()
            }
            _ => Builder::new_multi_thread(),
        };
        runtime.enable_all().build()?.block_on(self.work())
    }

    async fn work(self) -> Result<()> {
        match self.program {
            Program::Ours(program) => ours::run(program, &self).await,
            Program::Redis(program) => redis::run(program, &self).await,
            Program::Kafka(program) => kafka::run(program, &self).await,
            Program::Sqlite(program) => sqlite::run(program, &self),
            Program::Mqtt(program) => mqtt::run(program, &self).await,
            Program::Postgres(program) => postgres::run(program, &self).await,
            Program::Topology(task) => stateful::run(task, &self).await,
            Program::Query(query) => auctions::run(query, &self).await,
            Program::Schemas(program) => schemas::run(program, &self).await,
            Program::Operator(program) => operators::run(program, &self).await,
            Program::Tool(_) | Program::KafkaStreams(_) | Program::Flink(_) => {
                anyhow::bail!("a tool is a program of its own")
            }
        }
    }
}

/// Stamps payloads, and prints the median and the 99th percentile of their age on arrival in microseconds.
pub(crate) struct Stopwatch(std::time::Instant);

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self(std::time::Instant::now())
    }

    pub(crate) fn ticks() -> tokio::time::Interval {
        tokio::time::interval(Duration::from_millis(1))
    }

    pub(crate) fn stamped(&self, payload: &[u8]) -> Vec<u8> {
        [&(self.0.elapsed().as_nanos() as u64).to_le_bytes(), payload.get(8..).unwrap_or_default()]
            .concat()
    }

    pub(crate) fn age(&self, payload: &[u8]) -> Result<Duration> {
        Ok(self.0.elapsed()
            - Duration::from_nanos(u64::from_le_bytes(*payload.first_chunk().context("no stamp")?)))
    }

    pub(crate) fn report(mut ages: Vec<Duration>) {
        ages.sort();
        let [median, p99] = [50, 99].map(|it| ages[ages.len() * it / 100].as_secs_f64() * 1e6);
        println!("{median} {p99}");
    }
}
