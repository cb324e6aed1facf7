//! Prepares a suite's streams, runs its programs in turns, and checks that every message arrived.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use sea_streamer::{SeaStreamer, StreamOptions, StreamUrl, Streamer};
use sea_streamer_testkit::{
    servers::{self, KafkaCluster, Proxy},
    unique_name,
};
use tokio::runtime::Runtime;

use crate::{
    Settings, auctions,
    job::{Job, Payload, Program},
    measure::{Measured, measure},
    ours,
    plan::{Suite, Work},
    report, stateful,
    tools::{self, Tool},
};

/// The runs of each of the suite's programs; none for one that the settings leave out.
pub(crate) fn run(
    suite: &Suite,
    settings: &Settings,
    payload: &Payload,
    count: usize,
) -> Result<Vec<Vec<Measured>>> {
    let (runtime, directory) = (Runtime::new()?, tempfile::tempdir()?);
    let lines = directory.path().join("lines");
    let server = match suite.backend {
        "redis" => servers::redis_url(),
        "kafka" => servers::kafka_url(),
        "postgres" => servers::postgres_url(),
        "sqlite" => format!("sqlite://{}/input.db", directory.path().display()),
        _ => "stdio://".into(),
    };
    let (server, _proxy) = behind_delay(suite, server, Duration::from_millis(settings.delay))?;
    let template = Job {
        program: suite.programs[0].1,
        server,
        is_distant: settings.delay > 0,
        input: unique_name("in"),
        output: String::new(),
        payload: payload.clone(),
        count,
    };
    let is_stateful = matches!(suite.work, Work::Stateful(_) | Work::Nexmark(_));
    let shards = if is_stateful { stateful::SHARDS } else { settings.shards };
    let create = async |server: &str, stream: &str| {
        let streamer = SeaStreamer::connect(server).await?;
        streamer.create_stream(stream, StreamOptions::new().shards(shards)).await.map(|()| streamer)
    };
    let has_input = matches!(suite.work, Work::Consume | Work::Relay) && suite.backend != "mqtt";
    let input = (is_stateful || has_input).then(|| {
        let streamer = runtime.block_on(create(&template.server, &template.input))?;
        match suite.work {
            Work::Stateful(_) => runtime.block_on(stateful::fill(&template))?,
            Work::Nexmark(_) => runtime.block_on(auctions::fill(&template))?,
            _ => runtime.block_on(ours::produce(
                &format!("{}/{}", template.server, template.input),
                &template,
            ))?,
        }
        anyhow::Ok(streamer)
    });
    let input = input.transpose()?;
    settle(suite, &template.server)?;

    let mut runs: Vec<_> = suite.programs.iter().map(|_| Vec::new()).collect();
    let (mut results, started) = (None, Instant::now());
    for round in 0.. {
        if settings.is_enough(round, started.elapsed(), &report::estimates(suite, count, &runs)?) {
            break;
        }
        let mut turns = Vec::from_iter(suite.programs.iter().zip(&mut runs));
        turns.retain(|((_, program), _)| settings.admits(*program, payload));
        // What one run leaves behind, such as pages to write out, must not always slow the same program.
        if round % 2 == 1 {
            turns.reverse();
        }
        for (&(_, program), runs) in turns {
            if let (Work::Table, Program::Postgres(program)) = (suite.work, program) {
                runs.push(runtime.block_on(crate::postgres::measure_run(program, &template))?);
                continue;
            }
            if let Program::Mqtt(program) = program {
                runs.push(runtime.block_on(crate::mqtt::measure_run(program, &template))?);
                continue;
            }
            let mut job = Job { program, output: unique_name("out"), ..template.clone() };
            if (suite.work == Work::Pipe
                || matches!(program, Program::Tool(Tool::KcatProduce | Tool::ProduceCommand)))
                && !lines.exists()
            {
                write_lines(&job, &lines, suite.work == Work::Pipe)?;
            }
            if suite.work == Work::Pipe {
                (job.input, job.output) = ("s".into(), "s".into());
                let run = measure(
                    (0..3).map(|_| command(&job, &lines)).collect::<Result<_>>()?,
                    Some(&lines),
                )?;
                ensure!(run.lines == count, "{program:?} passed on {} lines of {count}", run.lines);
                runs.push(run);
                continue;
            }
            // A file that has had a stream deleted writes into its free pages, which is slower.
            let scratch = tempfile::tempdir()?;
            if suite.backend == "sqlite" && suite.work != Work::Consume {
                let file = scratch.path().join("run.db");
                if input.is_some() {
                    std::fs::copy(template.address(), &file)?;
                    File::open(&file)?.sync_all()?;
                }
                job.server = format!("sqlite://{}", file.display());
            }
            let streamer = runtime.block_on(create(&job.server, &job.output))?;
            let stdin = (program == Program::Tool(Tool::ProduceCommand)).then_some(&*lines);
            let mut run = measure(vec![command(&job, &lines)?], stdin)?;
            if matches!(program, Program::KafkaStreams(_) | Program::Flink(_)) {
                // It has done the job twice, and timed the second.
                (run.seconds, run.cpu_seconds) =
                    (run.printed.trim().parse()?, run.cpu_seconds / 2.0);
            } else if is_stateful {
                run.with_start_up =
                    Some(std::mem::replace(&mut run.seconds, run.printed.trim().parse()?));
            }
            if let Work::Nexmark(query) = suite.work {
                let digest = runtime.block_on(auctions::digest(query, &job))?;
                let first = *results.get_or_insert(digest);
                ensure!(
                    digest == first && digest.0 > 0,
                    "{program:?} has the results {digest:?}, not {first:?}"
                );
            }
            if let Work::Stateful(task) = suite.work {
                runtime.block_on(stateful::check(task, &job))?;
            }
            if let Program::Tool(tool) = program {
                ensure!(tools::has_read_all(tool, &job, &run.printed), "{tool:?} missed messages");
            }
            if matches!(suite.work, Work::Produce | Work::Relay) {
                runtime.block_on(ours::consume(
                    &format!("{}/{}?until=end", job.server, job.output),
                    &job,
                ))?;
            }
            if suite.backend != "sqlite" {
                runtime.block_on(streamer.delete_stream(&job.output))?;
            }
            settle(suite, &template.server)?;
            runs.push(run);
        }
    }
    if let Some(streamer) = input.filter(|_| suite.backend != "sqlite") {
        runtime.block_on(streamer.delete_stream(&template.input))?;
        settle(suite, &template.server)?;
    }
    Ok(runs)
}

/// The server's URL by way of a proxy, and what keeps that running. A Kafka broker names its own address, so
/// that takes one of its own.
fn behind_delay(
    suite: &Suite,
    server: String,
    delay: Duration,
) -> Result<(String, Box<dyn std::any::Any>)> {
    if delay.is_zero() {
        return Ok((server, Box::new(())));
    } else if suite.backend == "kafka" {
        let cluster = KafkaCluster::start(1);
        cluster.proxies[0].delay_replies(delay);
        return Ok((cluster.url(), Box::new(cluster)));
    }
    let port = server.parse::<StreamUrl>()?.hosts().first().and_then(|host| host.port());
    let port = port.context("--delay is for Redis, Kafka and PostgreSQL")?;
    let proxy = Proxy::to(port);
    proxy.delay_replies(delay);
    Ok((server.replace(&format!(":{port}"), &format!(":{}", proxy.port())), Box::new(proxy)))
}

/// A server clears a deleted stream away in the background, which would take a core from the next run.
fn settle(suite: &Suite, server: &str) -> Result<()> {
    if suite.backend == "postgres" {
        ["VACUUM", "CHECKPOINT"].iter().for_each(|sql| _ = servers::psql(server, sql));
    } else if suite.backend == "redis" {
        let mut redis = redis::Client::open(servers::redis_url())?.get_connection()?;
        while !redis::cmd("INFO")
            .arg("memory")
            .query::<String>(&mut redis)?
            .contains("lazyfree_pending_objects:0")
        {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    Ok(())
}

fn command(job: &Job, lines: &Path) -> Result<Command> {
    match job.program {
        Program::Tool(tool) => return tools::command(tool, job, lines),
        Program::KafkaStreams(task) => {
            return stateful::java(task, job, &lines.with_file_name("state"));
        }
        Program::Flink(query) => {
            return auctions::flink(query, job, &lines.with_file_name("state"));
        }
        _ => {}
    }
    job.command()
}

fn write_lines(job: &Job, path: &Path, has_headers: bool) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    for (number, payload) in job.payloads(&job.payload.samples()?).enumerate() {
        if has_headers {
            write!(
                file,
                "[2026-01-31T09:30:{:02}.{:03} | s | {number} | 0] ",
                number / 1_000_000 % 60,
                number / 1000 % 1000
            )?;
        }
        file.write_all(payload)?;
        file.write_all(b"\n")?;
    }
    Ok(file.into_inner()?.sync_all()?)
}
