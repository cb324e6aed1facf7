//! The same seeded records, through us and through Kafka Streams. Each allowance here is one of the
//! differences that the manual lists.

use std::{collections::HashSet, fmt::Write, process::Command};

use sea_streamer::{Record, Timestamp, codec::Text, topology::*};

use super::{ms, shown, text};
use crate::support::*;

const SEEDS: u64 = 12;
const RECORDS: usize = 120;
const GRACE: u64 = 5;

const KINDS: &str = "count reduce regroup table-filter lookup-inner lookup-left global-inner global-left \
    tables-inner tables-left tables-outer streams-inner streams-left streams-outer tumbling tumbling-close \
    hopping hopping-close sliding sliding-close session session-close";

fn pair(left: Option<String>, right: Option<String>) -> String {
    [left, right].map(|side| side.unwrap_or("-".into())).join("+")
}

fn results(topology: &Topology, kind: &str) -> Stream<String> {
    let (stream, table) = (
        |name| topology.stream(text(format!("stdio:///{name}"))),
        |name| topology.table(name, text(format!("stdio:///{name}"))),
    );
    let (global, row_of) = (
        || topology.global_table("b", text("stdio:///b")),
        |value: &String| format!("k{}", value.as_bytes()[0] % 3),
    );
    let (inner, left) = (|a, b| pair(Some(a), Some(b)), |a, b| pair(Some(a), b));
    let (append, is_low) = (|a: String, b: String| a + &b, |value: &String| value.as_str() < "m");
    let near = JoinWindow::new(ms(6), ms(9)).grace(ms(GRACE));
    let windowed = |windows: Windows| {
        let windows = if kind.ends_with("-close") { windows.emit_on_close() } else { windows };
        Stream::clone(&stream("a").windowed(windows.grace(ms(GRACE))).reduce("s", append))
    };
    match kind {
        "count" => stream("a").count("s").to_stream().map(|count| count.to_string()),
        "reduce" => stream("a").reduce("s", append).to_stream(),
        "regroup" => (table("a").group_by(move |value| if is_low(value) { "low" } else { "high" }))
            .aggregate(
                "s",
                String::new(),
                |all, value| all + "+" + &value,
                |all, value| all + "~" + &value,
            )
            .to_stream(),
        "table-filter" => table("a").filter(is_low).to_stream(),
        "lookup-inner" => stream("a").join(&table("b"), inner),
        "lookup-left" => stream("a").left_join(&table("b"), left),
        "global-inner" => stream("a").join_global(&global(), row_of, inner),
        "global-left" => stream("a").left_join_global(&global(), row_of, left),
        "tables-inner" => table("a").join("s", &table("b"), inner).to_stream(),
        "tables-left" => table("a").left_join("s", &table("b"), left).to_stream(),
        "tables-outer" => table("a").outer_join("s", &table("b"), pair).to_stream(),
        "streams-inner" => stream("a").join_within("s", &stream("b"), near, inner),
        "streams-left" => stream("a").left_join_within("s", &stream("b"), near, left),
        "streams-outer" => stream("a").outer_join_within("s", &stream("b"), near, pair),
        "tumbling" | "tumbling-close" => windowed(Windows::tumbling(ms(10))),
        "hopping" | "hopping-close" => windowed(Windows::hopping(ms(10), ms(4))),
        "sliding" | "sliding-close" => windowed(Windows::sliding(ms(6))),
        "session" => {
            Stream::clone(&stream("a").sessions(ms(4)).grace(ms(GRACE)).reduce("s", append))
        }
        _ => Stream::clone(
            &stream("a").sessions(ms(4)).grace(ms(GRACE)).emit_on_close().reduce("s", append),
        ),
    }
}

type Input = (&'static str, Option<String>, Option<String>, i64);

/// Times are so dense that many records lie on a window's edge. The last ones close all windows.
fn inputs(kind: &str, seed: u64) -> Vec<Input> {
    let (mut random, mut clock) = (fastrand::Rng::with_seed(seed), 1000);
    let has_two =
        ["lookup", "global", "tables", "streams"].iter().any(|start| kind.starts_with(start));
    // Beyond their grace, what these make of a record depends on how Kafka Streams stores its state.
    let is_orderly = ["streams", "sliding", "session"].iter().any(|start| kind.starts_with(start));
    let mut inputs: Vec<Input> = Vec::new();
    for _ in 0..RECORDS {
        clock += random.i64(0..4);
        let delay = match random.u8(..20) {
            0 if !kind.starts_with("streams") => random.i64(25..40),
            1..7 => random.i64(0..=if is_orderly { GRACE as i64 } else { 20 }),
            _ => 0,
        };
        let key = (random.u8(..12) > 0).then(|| format!("k{}", random.u8(..3)));
        let value = (random.u8(..8) > 0).then(|| random.lowercase().to_string());
        // A record that is ignored still moves our event time, so none is ahead of the others.
        let latest = inputs.iter().map(|input| input.3).max().unwrap_or(0);
        let time = if key.is_none() || value.is_none() {
            (clock - delay).min(latest)
        } else {
            clock - delay
        };
        inputs.push((if has_two && random.bool() { "b" } else { "a" }, key, value, time));
    }
    inputs.extend((1..30).map(|step| ("a", Some("end".into()), Some("z".into()), clock + step)));
    inputs
}

/// Kafka Streams also emits tombstones for what does not exist, and for a session that keeps its window.
fn without_idle_tombstones(results: Vec<String>, existing: &mut HashSet<String>) -> Vec<String> {
    let parts = |result: &String| result.split(' ').take(2).map(str::to_owned).collect::<Vec<_>>();
    let is_kept = |(place, result): &(usize, &String)| match &parts(result)[..] {
        [key, value] if value == "-" => {
            !results[place + 1..].iter().any(|later| parts(later)[0] == *key)
                && existing.remove(key)
        }
        parts => {
            existing.insert(parts[0].clone());
            true
        }
    };
    results.iter().enumerate().filter(is_kept).map(|(_, result)| result.clone()).collect()
}

#[test]
fn every_window_and_join_agrees_with_kafka_streams() {
    let cases: Vec<_> =
        KINDS.split(' ').flat_map(|kind| (0..SEEDS).map(move |seed| (kind, seed))).collect();
    let mut script = String::new();
    for &(kind, seed) in &cases {
        writeln!(script, "{kind}").unwrap();
        for (topic, key, value, time) in inputs(kind, seed) {
            writeln!(
                script,
                "{topic} {} {} {time}",
                key.as_deref().unwrap_or("-"),
                value.as_deref().unwrap_or("-")
            )
            .unwrap();
        }
    }
    let (directory, mut java) = (tempfile::tempdir().unwrap(), Command::new("java"));
    std::fs::write(directory.path().join("script"), script).unwrap();
    java.args([
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        "-Dlog4j2.level=off",
        "-cp",
        &format!("{}/*", std::env::var("KAFKA_JARS").unwrap()),
    ]);
    java.arg(repository().join("tests/java/Reference.java")).arg(directory.path().join("state"));
    let reference =
        java.stdin(std::fs::File::open(directory.path().join("script")).unwrap()).output().unwrap();
    assert!(reference.status.success(), "{}", String::from_utf8_lossy(&reference.stderr));
    let reference = String::from_utf8(reference.stdout).unwrap();

    let (mut answers, mut differences) = (reference.lines(), Vec::new());
    for (kind, seed) in cases {
        let topology = Topology::new();
        results(&topology, kind).to("stdio:///out", Text);
        let (mut driver, mut existing, mut compared) =
            (TestDriver::new(&topology).unwrap(), HashSet::new(), 0);
        let (mut first_difference, mut rows) = (None, HashSet::new());
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        let inputs = inputs(kind, seed);
        for (step, input) in inputs.iter().enumerate() {
            let (topic, key, value, time) = input.clone();
            let changes_a_row = rows.remove(&(topic, key.clone())) || value.is_some();
            rows.extend(value.is_some().then(|| (topic, key.clone())));
            let record = key
                .into_iter()
                .fold(value.map_or_else(Record::tombstone, Record::new), Record::with_key);
            driver.send(topic, record.with_timestamp(Timestamp::from_millis(time))).unwrap();
            ours.extend(shown(&driver.receive("out").unwrap()));
            let answer = answers.next().unwrap().split_terminator(';').map(str::to_owned);
            if changes_a_row || !kind.starts_with("tables") {
                theirs.extend(without_idle_tombstones(answer.collect(), &mut existing));
            }
            // Kafka Streams may hold an unmatched record for some time after its window has closed.
            if matches!(kind, "streams-left" | "streams-outer") {
                if step + 1 < inputs.len() {
                    continue;
                }
                [&mut ours, &mut theirs]
                    .into_iter()
                    .for_each(|results| results.retain(|result| !result.starts_with("end ")));
            }
            compared += theirs.len();
            ours.sort();
            theirs.sort();
            theirs.dedup_by(|a, b| a == b && kind == "sliding");
            if ours != theirs {
                let only = |these: &[String], those: &[String]| -> Vec<String> {
                    these.iter().filter(|result| !those.contains(result)).cloned().collect()
                };
                first_difference.get_or_insert(format!(
                    "{kind}, seed {seed}, step {step}, {input:?}: {:?}, not {:?}",
                    only(&ours, &theirs),
                    only(&theirs, &ours)
                ));
            }
            ours.clear();
            theirs.clear();
        }
        differences.extend((compared < 10).then(|| format!("{kind} has only {compared} results")));
        differences.extend(first_difference);
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
