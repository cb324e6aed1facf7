//! Runs this library and hand-written clients in turns on the same servers.

mod auctions;
mod job;
mod kafka;
mod measure;
mod mqtt;
mod operators;
mod ours;
mod plan;
mod postgres;
mod ratio;
mod redis;
mod report;
mod runner;
mod schemas;
mod sqlite;
mod stateful;
mod tools;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::{Parser, value_parser};

use job::{BATCH, Job, Payload, Program};
use plan::Work;
use tools::Tool;

/// With large payloads, a run has fewer messages, so as to move about as many bytes as with these.
const USUAL_PAYLOAD: usize = 256;
/// Behind a delay, of each baseline that is tuned for it.
const DISTANT_TARGET: f64 = 0.8;

/// Measures this library beside hand-written clients, and prints medians and ratios.
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Settings {
    /// Run only the suites whose name has one of these, such as redis, consume or kafka-relay. Those of nexmark and avro run only so
    only: Vec<String>,
    /// Sizes, or files whose lines are the payloads
    #[arg(long, value_delimiter = ',', default_value = "256B,32B,16KiB")]
    payloads: Vec<String>,
    /// Messages in a run; fewer if they are over 256 bytes
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u32).range(1000..=20_000_000))]
    messages: u32,
    /// Shards in each stream; with more than one, only this library runs
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
    shards: u32,
    /// Exactly this many runs of each program. Otherwise there are 5 to 40, as --precision and --seconds decide
    #[arg(long, value_parser = value_parser!(u32).range(1..=100))]
    runs: Option<u32>,
    /// A suite ends when the 95% confidence interval of each ratio is within so many percent of it
    #[arg(long, default_value_t = 5.0)]
    precision: f64,
    /// Or when it has taken this long
    #[arg(long, default_value_t = 120)]
    seconds: u64,
    /// Reach the servers through a proxy that holds each reply back for so many milliseconds
    #[arg(long, default_value_t = 0, value_parser = value_parser!(u64).range(..=1000))]
    delay: u64,
    /// Leave out the baselines
    #[arg(long)]
    alone: bool,
    /// Also run redis-benchmark, kcat's producer and Kafka's own tools, at 256 bytes
    #[arg(long)]
    tools: bool,
    /// Draw the first payload's ratios into this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    #[arg(long, hide = true)]
    job: Option<String>,
}

impl Settings {
    fn is_enough(&self, rounds: u32, taken: Duration, estimates: &[ratio::Estimate]) -> bool {
        let is_narrow = estimates.iter().all(|it| it.margin <= 1.0 + self.precision / 100.0);
        let is_decided = rounds >= 5 && (is_narrow || taken.as_secs() >= self.seconds);
        self.runs.map_or(is_decided || rounds >= 40, |runs| rounds >= runs)
    }

    fn admits(&self, program: Program, payload: &Payload) -> bool {
        match program {
            Program::Mqtt(mqtt::Program::OursProduce | mqtt::Program::OursConsume) => true,
            Program::Ours(_) | Program::Topology(_) | Program::Query(_) | Program::Operator(_) => {
                true
            }
            Program::Postgres(postgres::Program::OursUpsert | postgres::Program::OursCapture)
            | Program::Tool(Tool::ProduceCommand | Tool::RelayCommand) => true,
            _ if self.alone || self.shards > 1 => false,
            Program::Tool(tool) if !matches!(tool, Tool::Cat | Tool::KcatConsume) => {
                self.tools && matches!(payload, Payload::Bytes(USUAL_PAYLOAD))
            }
            _ => true,
        }
    }
}

fn main() -> Result<()> {
    let settings = Settings::parse();
    if let Some(job) = &settings.job {
        return serde_json::from_str::<Job>(job)?.run();
    }
    let mut suites = plan::suites();
    suites.retain(|suite| {
        // Flink and the registry are fetched only when they are asked for.
        let is_extra = matches!(suite.work, Work::Nexmark(_)) || suite.name.contains("avro");
        let is_default = settings.only.is_empty() && !is_extra;
        is_default || settings.only.iter().any(|part| suite.name.contains(part))
    });
    ensure!(!suites.is_empty(), "no suite has such a name");
    for suite in
        suites.iter_mut().filter(|it| settings.delay > 0 && !matches!(it.work, Work::Figure(_)))
    {
        suite.ratios.iter_mut().for_each(|(.., target)| *target = DISTANT_TARGET);
    }

    let (mut ratios, mut names) = (Vec::new(), Vec::new());
    println!("{}", report::RUNS_HEADER);
    for given in &settings.payloads {
        let payload = match given.parse::<ByteSize>() {
            Ok(size) if size.0 > 512 << 10 => anyhow::bail!("a payload has 512 KiB at most"),
            Ok(size) => Payload::Bytes(size.0 as usize),
            Err(_) => Payload::Lines(given.into()),
        };
        let name =
            std::path::Path::new(given).file_stem().context("no payload")?.display().to_string();
        let size = payload.samples()?[0].len().max(USUAL_PAYLOAD);
        let count = (settings.messages as usize * USUAL_PAYLOAD / size).next_multiple_of(BATCH);
        for suite in suites.iter().filter(|suite| {
            names.is_empty()
                || !matches!(suite.work, Work::Figure(_) | Work::Stateful(_) | Work::Nexmark(_))
        }) {
            let runs =
                runner::run(suite, &settings, &payload, count).context(suite.name.clone())?;
            ratios.extend(report::summarise(suite, &name, count, &runs)?);
        }
        names.push(name);
    }
    if !ratios.is_empty() {
        report::print_ratios(&ratios);
    }
    if let Some(path) = &settings.chart {
        std::fs::write(path, report::chart(&ratios)?)?;
    }
    Ok(())
}
