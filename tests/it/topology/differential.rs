//! The same seeded records, through us and through Kafka Streams. Each allowance here is one of the
//! differences that the manual lists.

use std::{
    collections::{HashMap, HashSet},
    fmt::Write,
    process::Command,
};

use sea_streamer::{ConsumerOptions, Record, Timestamp, codec::Text, topology::*};

use super::{application, ms, shown, text};
use crate::support::*;

const SEEDS: u64 = 12;
const SHARDS: u32 = 4;
const RECORDS: usize = 120;
const GRACE: u64 = 5;

const KINDS: &str = "count reduce regroup table-filter lookup-inner lookup-left global-inner global-left \
    tables-inner tables-left tables-outer streams-inner streams-left streams-outer tumbling tumbling-close \
    hopping hopping-close sliding sliding-close session session-close foreign-inner foreign-left \
    versioned-inner versioned-left versioned-grace versioned-latest cogroup cogroup-tumbling";

fn pair(left: Option<String>, right: Option<String>) -> String {
    [left, right].map(|side| side.unwrap_or("-".into())).join("+")
}

/// `url` gives that of the input `a` or `b`.
fn results(
    topology: &Topology,
    kind: &str,
    url: impl Fn(&str) -> String,
    repartitions: bool,
) -> Stream<String> {
    let stream = |name| {
        let stream = topology.stream(text(url(name)));
        if repartitions { stream.repartition(name) } else { stream }
    };
    let table = |name| topology.table(name, text(url(name)));
    let (global, row_of) = (
        || topology.global_table("b", text(url("b"))),
        |value: &String| format!("k{}", value.as_bytes()[0] % 3),
    );
    let (inner, left) = (|a, b| pair(Some(a), Some(b)), |a, b| pair(Some(a), b));
    let (append, is_low) = (|a: String, b: String| a + &b, |value: &String| value.as_str() < "m");
    let versioned = |name| topology.versioned_table(name, text(url(name)), ms(50));
    let cogroup =
        || stream("a").cogroup(append).with(&stream("b"), |all, value| all + &value.to_uppercase());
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
        "foreign-inner" => table("a").join_foreign("s", &table("b"), row_of, inner).to_stream(),
        "foreign-left" => {
            let unless_z = move |value: &String| (value != "z").then(|| row_of(value));
            table("a").left_join_foreign("s", &table("b"), unless_z, left).to_stream()
        }
        "versioned-inner" => stream("a").join_as_of(&versioned("b"), inner),
        "versioned-left" => stream("a").left_join_as_of(&versioned("b"), left),
        "versioned-grace" => {
            stream("a").sort_within("s", ms(GRACE)).join_as_of(&versioned("b"), inner)
        }
        "versioned-latest" => {
            versioned("a").latest().join("s", &versioned("b").latest(), inner).to_stream()
        }
        "cogroup" => cogroup().aggregate("s", String::new()).to_stream(),
        "cogroup-tumbling" => {
            let windows = Windows::tumbling(ms(10)).grace(ms(GRACE));
            Stream::clone(&cogroup().aggregate_windows("s", windows, String::new()))
        }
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

fn has_two_inputs(kind: &str) -> bool {
    ["lookup", "global", "tables", "streams", "foreign", "versioned", "cogroup"]
        .iter()
        .any(|start| kind.starts_with(start))
}

/// Times are so dense that many records lie on a window's edge. The last ones close all windows.
fn inputs(kind: &str, seed: u64) -> Vec<Input> {
    let (mut random, mut clock) = (fastrand::Rng::with_seed(seed), 1000);
    let has_two = has_two_inputs(kind);
    // Beyond their grace, what these make of a record depends on how Kafka Streams stores its state.
    let is_orderly = ["streams", "sliding", "session", "versioned-grace", "cogroup-"]
        .iter()
        .any(|start| kind.starts_with(start));
    let mut inputs: Vec<Input> = Vec::new();
    for _ in 0..RECORDS {
        clock += random.i64(0..4);
        let delay = match random.u8(..20) {
            0 if !(is_orderly && has_two) => random.i64(25..40),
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

fn record((_, key, value, time): Input) -> Record {
    let record = value.map_or_else(Record::tombstone, Record::new);
    key.into_iter().fold(record, Record::with_key).with_timestamp(Timestamp::from_millis(time))
}

/// What Kafka Streams emits for each input of each case, which it takes as one partition's.
fn kafka_streams(cases: &[(&str, Vec<Input>)]) -> Vec<Vec<Vec<String>>> {
    let mut script = String::new();
    for (kind, inputs) in cases {
        writeln!(script, "{kind}").unwrap();
        for (topic, key, value, time) in inputs {
            let [key, value] = [key, value].map(|part| part.as_deref().unwrap_or("-"));
            writeln!(script, "{topic} {key} {value} {time}").unwrap();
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

    let mut answers = reference.lines();
    let answer_case = |(kind, inputs): &(&str, Vec<Input>)| {
        let (mut existing, mut rows) = (HashSet::new(), HashSet::new());
        let answer_input = |(topic, key, value, _): &Input| {
            let changes_a_row = rows.remove(&(*topic, key.clone())) || value.is_some();
            rows.extend(value.is_some().then(|| (*topic, key.clone())));
            let answer = answers.next().unwrap().split_terminator(';').map(str::to_owned);
            let is_table_join = ["tables", "foreign"].iter().any(|start| kind.starts_with(start));
            if is_table_join && !changes_a_row {
                return Vec::new();
            }
            let mut results = without_idle_tombstones(answer.collect(), &mut existing);
            results.sort();
            results.dedup_by(|a, b| a == b && *kind == "sliding");
            results
        };
        inputs.iter().map(answer_input).collect()
    };
    cases.iter().map(answer_case).collect()
}

/// `None` if they are the same, in any order.
fn difference(mut ours: Vec<String>, mut theirs: Vec<String>) -> Option<String> {
    ours.sort();
    theirs.sort();
    let only = |these: &[String], those: &[String]| -> Vec<String> {
        these.iter().filter(|result| !those.contains(result)).cloned().collect()
    };
    (ours != theirs).then(|| format!("{:?}, not {:?}", only(&ours, &theirs), only(&theirs, &ours)))
}

/// Leaves out the results of the records that only serve to close windows.
fn before_the_end(results: impl IntoIterator<Item = String>) -> Vec<String> {
    results.into_iter().filter(|result| !result.starts_with("end")).collect()
}

#[test]
fn every_window_and_join_agrees_with_kafka_streams() {
    // Kafka Streams has versioned stores only on RocksDB, which is slow to open.
    let seeds = |kind: &str| 0..if kind.starts_with("versioned") { SEEDS / 4 } else { SEEDS };
    let seeded = |kind| seeds(kind).map(move |seed| (kind, inputs(kind, seed)));
    let cases: Vec<_> = KINDS.split(' ').flat_map(seeded).collect();
    let mut differences = Vec::new();
    for ((theirs, (kind, inputs)), seed) in
        kafka_streams(&cases).into_iter().zip(cases).zip(KINDS.split(' ').flat_map(seeds))
    {
        assert!(theirs.concat().len() >= 10, "{kind} has too few results");
        let topology = Topology::new();
        results(&topology, kind, |name| format!("stdio:///{name}"), false).to("stdio:///out", Text);
        let mut driver = TestDriver::new(&topology).unwrap();
        let ours = inputs.iter().map(|input| {
            driver.send(input.0, record(input.clone())).unwrap();
            shown(&driver.receive("out").unwrap())
        });
        // Kafka Streams may hold an unmatched record for some time after its window has closed, and only
        // a stream's own records end its grace.
        let first = if matches!(kind, "streams-left" | "streams-outer" | "versioned-grace") {
            difference(before_the_end(ours.flatten()), before_the_end(theirs.concat()))
        } else {
            ours.zip(theirs).enumerate().find_map(|(step, (ours, theirs))| {
                Some(format!("step {step}, {:?}: {}", inputs[step], difference(ours, theirs)?))
            })
        };
        differences.extend(first.map(|first| format!("{kind}, seed {seed}, {first}")));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

/// One shard's records, with keys of its own, in the order in which a task merges its inputs.
fn inputs_of_shard(kind: &str, shard: u32) -> Vec<Input> {
    let mut own = inputs(kind, shard.into());
    own.iter_mut().flat_map(|input| &mut input.1).for_each(|key| *key += &format!(".{shard}"));
    if kind.starts_with("global") {
        // The table is the same for all shards, and is read first.
        let table = inputs(kind, 0).into_iter().filter(|input| input.0 == "b");
        return table.chain(own.into_iter().filter(|input| input.0 == "a")).collect();
    }
    let mut times = HashMap::new();
    let with_shards_time = |input: Input| {
        let time = times.entry(input.0).or_insert(input.3);
        *time = input.3.max(*time);
        (*time, input)
    };
    let mut timed: Vec<_> = own.into_iter().map(with_shards_time).collect();
    let first_in_a_tie = if kind.starts_with("lookup")
        || kind.starts_with("versioned") && kind != "versioned-latest"
    {
        "b"
    } else {
        "a"
    };
    timed.sort_by_key(|(time, input)| (*time, input.0 != first_in_a_tie));
    timed.into_iter().map(|(_, input)| input).collect()
}

/// Kafka Streams has a task for each partition, so each shard is a case of its own there. Only a
/// regrouping mixes the shards' keys, and is one case whose records are in strict order of time.
#[test]
fn an_application_on_several_shards_agrees_with_kafka_streams() {
    let cases_of = |kind| match kind {
        "regroup" => {
            let in_order = |((topic, key, value, _), time)| (topic, key, value, time);
            let all = (0..SHARDS).flat_map(|shard| inputs_of_shard(kind, shard));
            let mut all: Vec<_> = all.collect();
            fastrand::Rng::with_seed(1).shuffle(&mut all);
            vec![(kind, all.into_iter().zip(1000..).map(in_order).collect())]
        }
        _ => (0..SHARDS).map(|shard| (kind, inputs_of_shard(kind, shard))).collect(),
    };
    // The results of a foreign-key join on several shards depend on timing, and only its last rows do not.
    let kinds = || KINDS.split(' ').filter(|kind| !kind.starts_with("foreign"));
    let cases: Vec<_> = kinds().flat_map(cases_of).collect();
    let (answers, server) = (kafka_streams(&cases), redis_url());
    with(&server, async |fixture| {
        let mut differences = Vec::new();
        for kind in kinds() {
            let [a, b] = [fixture.new_stream(SHARDS).await, fixture.new_stream(SHARDS).await];
            let stream_of = |name: &str| if name == "a" { &a } else { &b };
            let (mut theirs, own) = (Vec::new(), cases.iter().zip(&answers));
            for (shard, ((_, inputs), answers)) in (0..).zip(own.filter(|(case, _)| case.0 == kind))
            {
                theirs.extend(before_the_end(answers.concat()));
                for name in ["a", "b"] {
                    let records =
                        inputs.iter().filter(|input| input.0 == name).cloned().map(record);
                    if kind == "regroup" || name == "b" && kind.starts_with("global") {
                        fixture.send(stream_of(name), records.filter(|_| shard == 0)).await;
                    } else {
                        fixture.send(stream_of(name), records.map(|r| r.with_shard(shard))).await;
                    }
                }
            }
            assert!(theirs.len() >= 10 * SHARDS as usize, "{kind} has too few results");
            let is_aggregation =
                !has_two_inputs(kind) && !matches!(kind, "regroup" | "table-filter");
            for repartitions in [false, true].into_iter().take(1 + usize::from(is_aggregation)) {
                let (topology, out) = (Topology::new(), fixture.new_stream(1).await);
                let url =
                    |name: &str| format!("{server}/{}?until=end&max_unacked=20", stream_of(name));
                results(&topology, kind, url, repartitions).to(format!("{server}/{out}"), Text);
                let disk = tempfile::tempdir().unwrap();
                application(&topology, &unique_name("app"), &disk)
                    .finish(true)
                    .run()
                    .await
                    .unwrap();
                let ours = shown(&fixture.read_to_end(&out, ConsumerOptions::new()).await);
                let found = difference(before_the_end(ours), theirs.clone());
                differences.extend(found.map(|found| format!("{kind}, {repartitions}: {found}")));
            }
        }
        assert!(differences.is_empty(), "{}", differences.join("\n"));
    });
}
