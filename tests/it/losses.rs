//! Processors and topologies whose input, output or state is not what it was.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use sea_streamer::{
    ConsumerOptions, ErrorKind, Guarantee, Position, Processor, Record,
    codec::Text,
    topology::{Application, Source, Topology},
};
use sea_streamer_testkit::{eventually, servers::RedisServer};

use crate::support::*;

on_each_server!(
    a_relay_refuses_an_input_that_is_replaced_under_it,
    a_topology_refuses_an_input_that_is_replaced_under_it,
    a_relay_whose_output_is_flushed_refuses_until_it_is_reset,
    a_relay_writes_again_what_a_restored_output_lacks,
    a_topology_whose_state_is_gone_refuses_until_it_is_reset,
    state_stays_on_its_server_when_another_output_is_put_first,
    a_reset_moves_only_the_assigned_shards,
    own_checkpoints_count_each_message_once,
);

fn produce(url: &str, lines: impl AsRef<[u8]>) {
    sea(&["produce", url]).output_for(lines).text();
}

fn contents(url: &str) -> String {
    sea(&["consume", url, "--until", "end"]).output_for("").text()
}

fn has(url: &str, expected: &str) -> bool {
    sea(&["consume", url, "--until", "end"]).output_for("").stdout == expected.as_bytes()
}

fn relay(input: &str, output: &str) -> Finished {
    sea(&["relay", input, output, "--exactly-once", "--until", "end"]).output_for("")
}

fn reset(input: &str, output: &str, to: &str) {
    sea(&["reset", input, output, "--to", to, "--yes"]).output_for("").text();
}

fn with_group(url: &str) -> String {
    format!("{url}?group={}", unique_name("group"))
}

/// SQLite's own way, which is safe while the file is in use.
fn sqlite(path: &str, command: &str, other: &str) {
    let mut shell = std::process::Command::new("sqlite3");
    shell.args([path, ".timeout 60000", &format!("{command} '{other}'")]).output_for("").text();
}

fn count_words(input: &str, output: &str, disk: &tempfile::TempDir) -> std::process::Command {
    let input = format!("{input}&state_dir={}", disk.path().display());
    example("word_count", &["--input", &input, "--output", output])
}

fn a_relay_refuses_an_input_that_is_replaced_under_it(server: &str) {
    let (url, output) = (fresh_url(server), fresh_url(&sqlite_url()));
    let input = with_group(&url);
    produce(&url, numbered_lines(0..5));
    let live = sea(&["relay", &input, &output, "--exactly-once"]).start();
    wait_until(|| has(&output, &numbered_lines(0..5)));
    sea(&["stream", "delete", &url, "--yes"]).output_for("").text();
    produce(&url, numbered_lines(5..13));

    live.finish().failed_with("sea-streamer reset");
    assert_eq!(contents(&output), numbered_lines(0..5));
    reset(&input, &output, "earliest");
    relay(&input, &output).text();
    assert_eq!(contents(&output), numbered_lines(0..13));
}

fn a_topology_refuses_an_input_that_is_replaced_under_it(server: &str) {
    let (url, output, disk) =
        (fresh_url(server), fresh_url(&sqlite_url()), tempfile::tempdir().unwrap());
    let input = with_group(&url);
    produce(&url, "tea\n");
    let live = count_words(&input, &output, &disk).start();
    wait_until(|| has(&output, "tea 1\n"));
    sea(&["stream", "delete", &url, "--yes"]).output_for("").text();
    produce(&url, "milk\nsugar\n");

    live.finish().failed_with("sea-streamer reset");
    reset(&input, &output, "earliest");
    count_words(&format!("{input}&until=end"), &output, &disk).output_for("").text();
    assert_eq!(contents(&output), "tea 1\nmilk 1\nsugar 1\n");
}

fn a_relay_whose_output_is_flushed_refuses_until_it_is_reset(server: &str) {
    let (url, redis) = (fresh_url(server), RedisServer::start(&[]));
    let (input, output) = (with_group(&url), format!("{}/out", redis.url()));
    produce(&url, numbered_lines(0..100));
    relay(&input, &output).text();
    assert_eq!(redis.ask("FLUSHALL"), "OK");
    relay(&input, &output).failed_with("its checkpoint is not on this server");
    produce(&url, numbered_lines(100..200));
    relay(&input, &output).failed_with("sea-streamer reset");

    reset(&input, &output, "earliest");
    relay(&input, &output).text();
    assert_eq!(contents(&output), numbered_lines(0..200));
}

fn a_relay_writes_again_what_a_restored_output_lacks(server: &str) {
    let (url, file, backup) = (fresh_url(server), sqlite_path(), sqlite_path());
    let (input, output) = (with_group(&url), format!("sqlite://{file}/out"));
    produce(&url, numbered_lines(0..50));
    let live = sea(&["relay", &input, &output, "--exactly-once"]).start();
    wait_until(|| has(&output, &numbered_lines(0..50)));
    sqlite(&file, ".backup", &backup);
    produce(&url, numbered_lines(50..100));
    wait_until(|| has(&output, &numbered_lines(0..100)));

    sqlite(&file, ".restore", &backup);
    // It notices even while no input comes.
    wait_until(|| has(&output, &numbered_lines(0..100)));
    sqlite(&file, ".restore", &backup);
    produce(&url, numbered_lines(100..150));
    wait_until(|| contents(&output).ends_with("149\n"));
    assert_eq!(contents(&output), numbered_lines(0..150));
    drop(live);
}

#[test]
fn an_sqlite_input_that_was_restored_and_has_grown_back_is_noticed() {
    let (file, backup, output) = (sqlite_path(), sqlite_path(), fresh_url(&sqlite_url()));
    let url = format!("sqlite://{file}/in");
    let input = with_group(&url);
    produce(&url, numbered_lines(0..3));
    sqlite(&file, ".backup", &backup);
    produce(&url, numbered_lines(3..5));
    relay(&input, &output).text();
    let mut live = sea(&["consume", &url, "--from", "earliest", "--count", "13"]).start();
    (0..5).for_each(|number| assert_eq!(live.line(), number.to_string()));

    // The backup grows apart from the file, so no reader sees the stream shorter than it was.
    produce(&format!("sqlite://{backup}/in"), numbered_lines(10..15));
    sqlite(&file, ".restore", &backup);
    (0..3).chain(10..15).for_each(|number| assert_eq!(live.line(), number.to_string()));
    live.finish().failed_with("restored from a backup");
    relay(&input, &output).failed_with("restored from a backup").failed_with("sea-streamer reset");
    reset(&input, &output, "3");
    relay(&input, &output).text();
    assert_eq!(contents(&output), numbered_lines(0..5) + &numbered_lines(10..15));
}

#[test]
fn a_redis_input_that_has_lost_only_its_recorded_identity_is_gone_on_with() {
    let (redis, output) = (RedisServer::start(&[]), fresh_url(&sqlite_url()));
    let url = format!("{}/in", redis.url());
    let input = with_group(&url);
    produce(&url, numbered_lines(0..2));
    relay(&input, &output).text();
    assert_eq!(redis.ask("DEL sea-streamer:identity:{in}"), "1");
    produce(&url, numbered_lines(2..3));
    relay(&input, &output).text();
    assert_eq!(contents(&output), numbered_lines(0..3));
}

#[test]
fn a_run_does_not_finish_on_the_positions_of_a_dead_member() {
    let (url, database) = (fresh_url(&sqlite_url()), sqlite_path());
    let input = with_group(&url) + "&lease=2s";
    let program = |input: &str, database: &str| {
        example("own_checkpoints", &["--input", input, "--database", database])
    };
    produce(&format!("{url}?shards=2"), numbered_lines(0..10));
    let killed = program(&input, &database).start();
    let group = input.split(['=', '&']).nth(1).unwrap();
    let lag = || sea(&["group", "describe", &url, group, "--json"]).output_for("");
    // A member that has yet to store a position has no lag either.
    let is_done = |group: serde_json::Value| group["lag"] == 0 && group["positions"][1]["lag"] == 0;
    wait_until(|| {
        Some(lag()).filter(|run| run.code == Some(0)).is_some_and(|run| is_done(run.json()))
    });
    drop(killed);
    let mut shell = std::process::Command::new("sqlite3");
    shell.args([&database, "DELETE FROM totals WHERE shard = 1"]).output_for("").text();
    program(&format!("{input}&until=end"), &database).output_for("").failed_with("has lost");
}

#[test]
fn a_copy_of_state_that_a_restore_has_undone_is_rebuilt() {
    let (file, backup) = (sqlite_path(), sqlite_path());
    let (url, output) = (format!("sqlite://{file}/lines"), format!("sqlite://{file}/counts"));
    let [one, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let count = |words: &str, disk| {
        produce(&url, words);
        count_words(&format!("{url}?group=words&until=end"), &output, disk).output_for("").text();
    };
    count("tea", &one);
    sqlite(&file, ".backup", &backup);
    count("tea tea tea", &one);
    sqlite(&file, ".restore", &backup);
    ["milk", "sugar", "lemon"].iter().for_each(|word| count(word, &other));
    count("tea milk", &one);
    assert_eq!(contents(&output), "tea 1\nmilk 1\nsugar 1\nlemon 1\ntea 2\nmilk 2\n");
}

fn a_topology_whose_state_is_gone_refuses_until_it_is_reset(server: &str) {
    let (url, file, disk) = (fresh_url(server), sqlite_path(), tempfile::tempdir().unwrap());
    let (input, output) = (with_group(&url), format!("sqlite://{file}/counts"));
    let run =
        |output: &str| count_words(&format!("{input}&until=end"), output, &disk).output_for("");
    produce(&url, "tea\n");
    run(&output).text();
    let refusal =
        sea(&["group", "reset", &url, input.split_once('=').unwrap().1, "--to", "earliest"]);
    { refusal }.output_for("").failed_with("follows the checkpoints of a topology");

    let elsewhere = fresh_url(&sqlite_url());
    produce(&url, "tea\n");
    run(&elsewhere).failed_with("name that with state=");
    let with_state = format!("{input}&until=end&state=sqlite://{file}");
    count_words(&with_state, &elsewhere, &disk).output_for("").text();
    assert_eq!(contents(&elsewhere), "tea 2\n");

    for ending in ["", "-wal", "-shm"] {
        _ = fs::remove_file(format!("{file}{ending}"));
    }
    run(&output).failed_with("sea-streamer reset");
    reset(&input, &output, "earliest");
    run(&output).text();
    assert_eq!(contents(&output), "tea 1\ntea 2\n");
}

fn state_stays_on_its_server_when_another_output_is_put_first(server: &str) {
    let (url, counts, audit) =
        (fresh_url(&sqlite_url()), fresh_url(server), fresh_url(&sqlite_url()));
    let (input, disk) = (with_group(&url) + "&until=end&from=latest", tempfile::tempdir().unwrap());
    let run = |is_audited: bool| {
        let topology = Topology::new();
        let lines = topology.stream(Source::new(&input, Text));
        if is_audited {
            lines.to(&audit, Text);
        }
        lines
            .key_by(String::clone)
            .count("counts")
            .map(|count| count.to_string())
            .to(&counts, Text);
        with(server, async |_| {
            _ = Application::new(&topology).state_dir(disk.path()).run().await.unwrap()
        });
    };
    produce(&url, "before\n");
    run(false);
    produce(&url, "tea\n".repeat(100));
    run(false);
    for expected in ["\n101\n", "\n102\n"] {
        produce(&url, "tea\n");
        run(true);
        assert!(contents(&counts).ends_with(expected), "{}", contents(&counts));
    }
    assert_eq!(contents(&audit), "tea\ntea\n");
}

#[test]
fn trimming_the_transaction_marker_that_a_relay_has_passed_is_no_loss() {
    let [first, middle, last] = [(); 3].map(|()| fresh_url(&kafka_url()));
    let inputs = [with_group(&first), with_group(&middle)];
    for round in [0..3, 3..6] {
        produce(&first, numbered_lines(round));
        relay(&inputs[0], &middle).text();
        relay(&inputs[1], &last).text();
        sea(&["stream", "trim", &middle, "--before", "latest", "--yes"]).output_for("").text();
        relay(&inputs[1], &last).text();
    }
    assert_eq!(contents(&last), numbered_lines(0..6));
}

fn a_reset_moves_only_the_assigned_shards(server: &str) {
    let (url, output, group) = (fresh_url(server), fresh_url(server), unique_name("group"));
    with(&url, async |fixture| {
        let stream = fixture.url_stream().unwrap();
        fixture.create_stream(&stream, sea_streamer::StreamOptions::new().shards(2)).await.unwrap();
        fixture
            .send(&stream, [Record::new("zero").with_shard(0), Record::new("one").with_shard(1)])
            .await;
    });
    let input = format!("{url}?group={group}&mode=resumable");
    relay(&input, &output).text();
    reset(&format!("{input}&assign=1"), &output, "earliest");
    relay(&input, &output).text();
    let copied = contents(&output);
    assert_eq!([copied.matches("zero").count(), copied.matches("one").count()], [1, 2]);

    let (plain, one) = (unique_name("group"), format!("{url}?assign=1"));
    let read =
        || sea(&["consume", &url, "--group", &plain, "--until", "end"]).output_for("").text();
    read();
    sea(&["group", "reset", &one, &plain, "--to", "earliest"]).output_for("").text();
    assert_eq!(read(), "one\n");
    sea(&["stream", "trim", &one, "--before", "latest", "--yes"]).output_for("").text();
    assert_eq!(contents(&url), "zero\n");
}

fn own_checkpoints_count_each_message_once(server: &str) {
    let (url, database, backup) = (fresh_url(server), sqlite_path(), sqlite_path());
    let input = with_group(&url) + "&until=end";
    let total = |database| {
        example("own_checkpoints", &["--input", &input, "--database", database]).output_for("")
    };
    produce(&format!("{url}?shards=2"), numbered_lines(0..10));
    assert_eq!(total(&database).text(), "45\n");
    sqlite(&database, ".backup", &backup);
    produce(&url, numbered_lines(10..20));
    assert_eq!(total(&database).text(), "190\n");
    assert_eq!(total(&backup).text(), "190\n");
    total(&sqlite_path()).failed_with("the database has lost");
}

#[test]
fn records_that_wait_behind_a_repartitioning_are_drained_by_a_version_that_only_counts() {
    let server = format!("memory://{}", unique_name("stash"));
    let (disk, is_held) = (tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(true)));
    let application = |counts: bool, until: &str| {
        let (topology, is_held) = (Topology::new(), is_held.clone());
        let lines = topology
            .stream(Source::new(format!("{server}/in?group=g&mode=resumable{until}"), Text));
        let lines = lines.map(move |line| {
            wait_until(|| line != "slow" || !is_held.load(Ordering::Relaxed));
            line
        });
        let moved = lines.key_by(String::clone).repartition("moved");
        moved.to(format!("{server}/out"), Text);
        if counts {
            moved.count("counts");
        }
        Application::new(&topology).state_dir(disk.path()).guarantee(Guarantee::ExactlyOnce)
    };
    with(&server, async |fixture| {
        fixture.create_stream("in", sea_streamer::StreamOptions::new().shards(2)).await.unwrap();
        fixture
            .send("in", [Record::new("quick").with_shard(0), Record::new("slow").with_shard(1)])
            .await;
        let link = "g.moved.repartition";
        let is_waiting = eventually(async || {
            let has_come = |message: &sea_streamer::Message| message.key() == Some(b"quick");
            fixture.describe_stream(link).await.is_ok()
                && fixture.read_to_end(link, ConsumerOptions::new()).await.iter().any(has_come)
                && fixture.describe_group(link).await.is_ok_and(|group| {
                    group.positions.len() == 2 && group.positions.iter().all(|at| at.lag == Some(0))
                })
        });
        tokio::select! {
            () = is_waiting => {}
            ended = application(false, "").run() => panic!("{ended:?}"),
        }
        assert!(fixture.describe_stream("out").await.is_err(), "nothing was held back");
        is_held.store(false, Ordering::Relaxed);

        application(true, "&until=end").run().await.unwrap();
        let output = fixture.read_to_end("out", ConsumerOptions::new()).await;
        assert_eq!(std::collections::BTreeSet::from_iter(texts(&output)), ["quick", "slow"].into());
        application(true, "").reset(Position::Earliest).await.unwrap();
    });
}

#[tokio::test]
async fn exactly_once_outputs_with_different_credentials_are_refused() {
    let redis = RedisServer::start(&["--user", "other", "on", "nopass", "~*", "+@all"]);
    let as_other = redis.url().replace("//", "//other:x@");
    let processor = Processor::new().input(format!("{}/in?group=g&until=end", redis.url()));
    let processor =
        processor.output(format!("{}/one", redis.url())).output(format!("{as_other}/two"));
    let error =
        processor.guarantee(Guarantee::ExactlyOnce).run(async |_, _| Ok(())).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("same credentials"),
        "{error}"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_relay_forgets_the_shards_that_stdin_has_named() {
    const SHARDS: u32 = 60_000;
    let mut relay = sea(&["relay", "stdio:///in?format=json", "stdio:///out?format=raw"]).start();
    let memory = Memory::watch(&relay);
    for first in (0..SHARDS).step_by(1000) {
        let line = |shard| format!("{{\"stream\":\"in\",\"shard\":{shard},\"payload\":\"x\"}}\n");
        relay.write(&(first..first + 1000).map(line).collect::<String>());
        (0..1000).for_each(|_| assert_eq!(relay.line(), "x"));
    }
    let peak = memory.peak_mebibytes();
    println!("{SHARDS} shards: {peak} MiB");
    assert!(peak < 64, "{peak} MiB");
}
