//! Measures what an exactly-once relay and a word count cost as their streams get more shards, and
//! what a handler gains from all cores. It needs Linux.
//!
//! `cargo run --release --bin shards -- redis://localhost`

use std::{
    process::{Child, Command},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use sea_streamer::{
    Emitter, Failure, Guarantee, Message, Processor, ProducerOptions, Record, SeaStreamer,
    StreamOptions, Streamer,
    codec::Text,
    topology::{Application, Source, Topology},
};
use sea_streamer_testkit::unique_name;

const KEYS: u32 = 10_000;
const PATIENCE: Duration = Duration::from_secs(120);
/// Long enough for the slowest periodic work to come round.
const IDLE_SPAN: Duration = Duration::from_secs(10);
/// The unit of the times in `/proc`.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Parser)]
struct Settings {
    /// The server's URL
    server: String,
    /// The programs to measure
    #[arg(long, value_delimiter = ',', default_value = "relay,word-count")]
    programs: Vec<Program>,
    /// The numbers of shards
    #[arg(long, value_delimiter = ',', default_value = "1,64,1000")]
    shards: Vec<u32>,
    /// Messages of 256 bytes in a run
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..=20_000_000))]
    messages: u32,
    /// Runs the first program between these streams
    #[arg(long, hide = true, num_args = 2)]
    between: Vec<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Program {
    Relay,
    WordCount,
    /// A handler that computes for some tens of microseconds
    Heavy,
    /// The same on all cores
    HeavyParallel,
    /// A handler that computes ten times as long
    Heavier,
    /// The same on all cores
    HeavierParallel,
}

async fn compute<const ROUNDS: u32>(message: &Message, out: &mut Emitter) -> Result<(), Failure> {
    let mut random = fastrand::Rng::with_seed(message.size() as u64);
    let sum = (0..ROUNDS).fold(0, |sum: u64, _| sum ^ std::hint::black_box(random.u64(..)));
    out.send(sum.to_string());
    Ok(())
}

async fn run(program: Program, input: &str, output: &str) -> Result<()> {
    let processor = Processor::new().input(input).output(output).guarantee(Guarantee::ExactlyOnce);
    let relay = async |message: &Message, out: &mut Emitter| {
        out.send(message);
        Ok(())
    };
    match program {
        Program::Relay => processor.run(relay).await?,
        Program::Heavy => processor.run(compute::<50_000>).await?,
        Program::HeavyParallel => processor.run_parallel(compute::<50_000>).await?,
        Program::Heavier => processor.run(compute::<500_000>).await?,
        Program::HeavierParallel => processor.run_parallel(compute::<500_000>).await?,
        Program::WordCount => {
            let topology = Topology::new();
            let lines = topology.stream(Source::<String>::new(input, Text));
            let counts =
                lines.map(|line| line.trim().to_owned()).key_by(String::clone).count("counts");
            counts.to_stream().map(|count| count.to_string()).to(output, Text);
            Application::new(&topology).guarantee(Guarantee::ExactlyOnce).run().await?
        }
    };
    Ok(())
}

/// A program in a process of its own, which ends with this.
struct Running(Child);

impl Running {
    fn start(program: Program, input: &str, output: &str) -> Result<Self> {
        let name = program.to_possible_value().context("a program without a name")?;
        let mut shell = Command::new("sh");
        shell.args(["-c", "ulimit -n 1024 && exec \"$@\"", "sh"]).arg(std::env::current_exe()?);
        shell.args(["-", "--programs", name.get_name(), "--between", input, output]);
        Ok(Self(shell.spawn()?))
    }

    fn status(&self, name: &str) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix(name));
        Ok(line.context("the program has ended")?.trim_end_matches("kB").trim().parse()?)
    }

    fn files(&self) -> Result<usize> {
        Ok(std::fs::read_dir(format!("/proc/{}/fd", self.0.id()))?.count())
    }

    fn cpu_seconds(&self) -> Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        let user_and_system = stat.split(' ').skip(13).take(2).map(str::parse::<f64>);
        Ok(user_and_system.sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

async fn measure(
    settings: &Settings,
    program: Program,
    shards: u32,
    streams: &[String; 2],
) -> Result<String> {
    let (Settings { server, messages, .. }, [input, output]) = (settings, streams);
    let streamer = SeaStreamer::connect(server).await?;
    for stream in streams {
        streamer.create_stream(stream, StreamOptions::new().shards(shards)).await?;
    }
    let producer = streamer.producer(input, ProducerOptions::new()).await?;
    for number in 0..*messages {
        let word = format!("{:256}", number / 7 % KEYS);
        producer.send(Record::new(word).with_key((number % KEYS).to_string())).await?;
    }
    producer.close().await?;

    let disk = tempfile::tempdir()?;
    let from = format!("{server}/{input}?group={output}&state_dir={}", disk.path().display());
    let mut reader = sea_streamer::consumer(&format!("{server}/{output}")).await?;
    let (running, started) =
        (Running::start(program, &from, &format!("{server}/{output}"))?, Instant::now());
    let (mut arrived, mut first, mut threads, mut files) = (0, None, 0, 0);
    let (mut sampled, mut heard) = (started, started);
    while arrived < *messages as usize {
        let batch = reader.next_batch(100_000, Duration::ZERO);
        if let Ok(batch) = tokio::time::timeout(Duration::from_millis(100), batch).await {
            arrived += batch?.context("the output has ended")?.len();
            heard = Instant::now();
            first.get_or_insert(started.elapsed());
        }
        if sampled.elapsed() >= Duration::from_millis(100) || threads == 0 {
            sampled = Instant::now();
            threads = running.status("Threads:")?.max(threads);
            files = running.files()?.max(files);
        }
        ensure!(heard.elapsed() < PATIENCE, "only {arrived} messages arrived");
    }
    let rate = f64::from(*messages) / started.elapsed().as_secs_f64() / 1000.0;
    reader.close().await?;
    let busy = running.cpu_seconds()? * 1e6 / f64::from(*messages);

    tokio::time::sleep(IDLE_SPAN / 2).await;
    let before = running.cpu_seconds()?;
    tokio::time::sleep(IDLE_SPAN).await;
    let idle = 100.0 * (running.cpu_seconds()? - before) / IDLE_SPAN.as_secs_f64();
    let (memory, first) = (running.status("VmHWM:")? / 1024, first.unwrap_or_default());
    Ok(format!(
        "{rate:.1}k/s | {busy:.1} µs | {first:.1?} | {threads} | {files} | {memory} MiB | {idle:.1}%"
    ))
}

#[tokio::main]
async fn main() -> Result<()> {
    let settings = Settings::parse();
    if let ([input, output], [program]) = (&settings.between[..], &settings.programs[..]) {
        return run(*program, input, output).await;
    }
    println!(
        "| Program | Shards | Rate | CPU per message | First output | Threads | Files | Peak memory | Idle CPU |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    let streamer = SeaStreamer::connect(&settings.server).await?;
    for &program in &settings.programs {
        for &shards in &settings.shards {
            let streams = ["in", "out"].map(unique_name);
            let row = measure(&settings, program, shards, &streams).await;
            println!(
                "| {program:?} | {shards} | {} |",
                row.unwrap_or_else(|error| format!("failed: {error}"))
            );
            let is_ours = |name: &&sea_streamer::StreamName| {
                streams.iter().any(|ours| name.starts_with(ours))
            };
            for stream in streamer.list_streams().await?.iter().filter(is_ours) {
                streamer.delete_stream(stream).await?;
            }
        }
    }
    Ok(())
}
