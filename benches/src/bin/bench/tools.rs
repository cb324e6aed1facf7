//! Whole programs: our command, and other people's.

use std::{path::Path, process::Command};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::job::{BATCH, Job};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Tool {
    RedisBenchmark,
    KcatProduce,
    KcatConsume,
    JavaProduce,
    JavaConsume,
    Cat,
    ProduceCommand,
    RelayCommand,
}

const OURS: &str = "sea-streamer";

/// `lines` is a file of the job's payloads.
pub(crate) fn command(tool: Tool, job: &Job, lines: &Path) -> Result<Command> {
    let (address, count, input, output) = (job.address(), job.count, &job.input, &job.output);
    let payload = String::from_utf8(job.payload.samples()?.remove(0))?;
    let java = "-XX:+UseSerialGC -Dlog4j2.configurationFile=scripts/log4j2.properties org.apache.kafka.tools.";
    let (program, words) = match tool {
        Tool::RedisBenchmark => {
            let (host, port) = address.split_once(':').unwrap_or_default();
            (
                "redis-benchmark",
                format!(
                    "-h {host} -p {port} -q -c 2 -P {BATCH} -n {count} XADD {output} * msg {payload}"
                ),
            )
        }
        Tool::KcatProduce => {
            ("kcat", format!("-P -b {address} -t {output} -X enable.idempotence=true -l"))
        }
        Tool::KcatConsume => (
            "kcat",
            format!(
                "-C -b {address} -t {input} -o 0 -c {count} -q -X queued.min.messages=10000000 -X queued.max.messages.kbytes=2097151 -f ."
            ),
        ),
        Tool::JavaProduce => (
            "java",
            format!(
                "{java}ProducerPerformance --bootstrap-server {address} --topic {output} --num-records {count} \
                 --record-size {} --throughput -1 --command-property batch.size=262144",
                payload.len()
            ),
        ),
        Tool::JavaConsume => (
            "java",
            format!(
                "{java}ConsumerPerformance --bootstrap-server {address} --topic {input} --num-records {count}"
            ),
        ),
        Tool::Cat => ("cat", String::new()),
        Tool::ProduceCommand => (OURS, format!("produce {}/{output}", job.server)),
        Tool::RelayCommand => (OURS, "relay stdio:///s stdio:///s".into()),
    };
    let mut command = match program {
        OURS => Command::new(std::env::current_exe()?.with_file_name(OURS)),
        _ => Command::new(program),
    };
    if program == "java" {
        command.env("CLASSPATH", format!("{}/*", std::env::var("KAFKA_JARS")?));
    }
    command.args(words.split_whitespace()).args((tool == Tool::KcatProduce).then_some(lines));
    Ok(command)
}

/// Whether what a reading tool has printed accounts for every message.
pub(crate) fn has_read_all(tool: Tool, job: &Job, printed: &str) -> bool {
    match tool {
        Tool::KcatConsume => printed.len() == job.count,
        Tool::JavaConsume => printed.contains(&format!(", {}, ", job.count)),
        _ => true,
    }
}
