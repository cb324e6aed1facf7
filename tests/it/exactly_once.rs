//! Exactly-once between real servers, with real processes that are killed and frozen.
//!
//! `KILLS` sets the number of kills for each pair of backends.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::JoinHandle,
    time::Duration,
};

use rustix::process::Signal;
use sea_streamer_testkit::servers::RedisServer;

use crate::support::*;

const KEYS: u64 = 20;

macro_rules! pairs {
    ($test:ident: $($name:ident = $from:ident $to:ident),*) => {
        mod $test {
            $(#[test]
            fn $name() {
                super::$test(&super::$from(), &super::$to());
            })*
        }
    };
}

pairs!(a_killed_relay_writes_every_input_once:
    kafka_to_kafka = kafka_url kafka_url, kafka_to_redis = kafka_url redis_url, kafka_to_sqlite = kafka_url sqlite_url,
    redis_to_kafka = redis_url kafka_url, redis_to_redis = redis_url redis_url, redis_to_sqlite = redis_url sqlite_url,
    sqlite_to_kafka = sqlite_url kafka_url, sqlite_to_redis = sqlite_url redis_url, sqlite_to_sqlite = sqlite_url sqlite_url,
    kafka_to_postgres = kafka_url postgres_url, redis_to_postgres = redis_url postgres_url, sqlite_to_postgres = sqlite_url postgres_url,
    postgres_to_kafka = postgres_url kafka_url, postgres_to_redis = postgres_url redis_url, postgres_to_sqlite = postgres_url sqlite_url,
    postgres_to_postgres = postgres_url postgres_url
);

pairs!(an_instance_that_freezes_during_a_takeover_writes_nothing_twice:
    kafka_to_kafka = kafka_url kafka_url, kafka_to_redis = kafka_url redis_url, kafka_to_sqlite = kafka_url sqlite_url,
    redis_to_kafka = redis_url kafka_url, redis_to_redis = redis_url redis_url, redis_to_sqlite = redis_url sqlite_url,
    sqlite_to_kafka = sqlite_url kafka_url, sqlite_to_redis = sqlite_url redis_url, sqlite_to_sqlite = sqlite_url sqlite_url,
    postgres_to_postgres = postgres_url postgres_url
);

pairs!(two_instances_of_which_one_freezes_write_every_input_once:
    into_kafka = redis_url kafka_url, into_redis = sqlite_url redis_url, into_sqlite = kafka_url sqlite_url,
    into_postgres = sqlite_url postgres_url
);

on_each_server!(a_recreated_input_is_refused_until_the_application_is_reset);

#[derive(Debug, Default, PartialEq)]
struct Faults {
    lost: usize,
    duplicated: usize,
    reordered: usize,
}

/// Each input's lines are `{"key":K,"n":N}`, with N counting from its base.
fn check(output: &str, inputs: &[std::ops::Range<u64>]) -> Faults {
    let (mut faults, mut seen, mut last_of_key) =
        (Faults::default(), HashSet::new(), HashMap::new());
    for line in output.lines() {
        let number: u64 = line.trim_end_matches('}').rsplit(':').next().unwrap().parse().unwrap();
        let input = inputs
            .iter()
            .position(|input| input.contains(&number))
            .expect("a number that was sent");
        if !seen.insert(number) {
            faults.duplicated += 1;
        } else if last_of_key.insert((input, number % KEYS), number) > Some(number) {
            faults.reordered += 1;
        }
    }
    faults.lost = inputs.iter().cloned().flatten().filter(|number| !seen.contains(number)).count();
    faults
}

#[test]
fn the_checker_finds_each_kind_of_fault() {
    let output = [20, 0, 1, 1].map(|number| format!("{{\"n\":{number}}}\n")).concat();
    assert_eq!(check(&output, &[0..3, 20..21]), Faults { lost: 1, duplicated: 1, reordered: 0 });
    assert_eq!(
        check(&output, std::slice::from_ref(&(0..21))),
        Faults { lost: 18, duplicated: 1, reordered: 1 }
    );
}

/// Keeps an input growing, so that there is always work in flight.
struct Feeder {
    is_stopped: Arc<AtomicBool>,
    thread: JoinHandle<std::ops::Range<u64>>,
}

impl Feeder {
    fn start(url: &str, base: u64) -> Self {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let (stopped, mut produce) =
            (Arc::downgrade(&is_stopped), sea(&["produce", url, "--key-field", "key"]).start());
        let thread = std::thread::spawn(move || {
            let mut next = base;
            while stopped.upgrade().is_some_and(|stopped| !stopped.load(Ordering::Relaxed)) {
                produce.write(
                    &(next..next + 10)
                        .map(|n| format!("{{\"key\":{},\"n\":{n}}}\n", n % KEYS))
                        .collect::<String>(),
                );
                next += 10;
                std::thread::sleep(Duration::from_millis(10));
            }
            drop(produce.take_stdin());
            produce.finish().text();
            base..next
        });
        Self { is_stopped, thread }
    }

    fn finish(self) -> std::ops::Range<u64> {
        self.is_stopped.store(true, Ordering::Relaxed);
        self.thread.join().unwrap()
    }
}

/// Everything that a reader of a stream has seen, from its beginning.
struct Watcher {
    _consume: Process,
    lines: tempfile::NamedTempFile,
}

impl Watcher {
    fn start(url: &str) -> Self {
        let lines = tempfile::NamedTempFile::new().unwrap();
        Self {
            _consume: sea(&["consume", url, "--from", "earliest"])
                .start_writing_to(lines.reopen().unwrap()),
            lines,
        }
    }

    #[track_caller]
    fn await_progress(&self) {
        let size = || self.lines.as_file().metadata().unwrap().len();
        let before = size();
        wait_until(|| size() > before);
    }
}

fn new_stream(server: &str, shards: &str) -> String {
    let url = fresh_url(server);
    sea(&["stream", "create", &url, "--shards", shards]).output_for("").text();
    url
}

/// On Kafka, the last transaction shows a moment after its commit has returned.
fn faults_in(url: &str, inputs: &[std::ops::Range<u64>]) -> Faults {
    let mut faults = Faults::default();
    wait_until(|| {
        faults = check(&sea(&["consume", url, "--until", "end"]).output_for("").text(), inputs);
        faults.lost == 0
    });
    faults
}

fn relay_under_kills(from: &str, to: &str, guarantee: &str) -> Faults {
    let (input, output, group) = (new_stream(from, "2"), new_stream(to, "3"), unique_name("group"));
    let relay = |options: &str| {
        sea(&[
            "relay",
            &format!("{input}?group={group}&mode=resumable&guarantee={guarantee}&{options}"),
            &output,
        ])
    };
    let (feeder, watcher) = (Feeder::start(&input, 0), Watcher::start(&output));
    let kills = std::env::var("KILLS").map_or(4, |kills| kills.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(kills);
    for kill in 0..kills {
        // Half of the lives leave the group's position far behind what they have written.
        let mut life =
            relay(["commit_interval=1h", "commit_interval=0s"][kill as usize % 2]).start();
        // One life in four is cut short wherever it is, which is mostly in its start-up.
        if kill % 4 != 3 {
            watcher.await_progress();
        }
        std::thread::sleep(Duration::from_millis(random.u64(0..300)));
        assert!(!life.has_ended());
        life.signal(Signal::KILL);
    }
    let sent = feeder.finish();
    relay("until=end").output_for("").text();
    let faults = faults_in(&output, std::slice::from_ref(&sent));
    println!("{guarantee}, {from} to {to}: {kills} kills, {} messages, {faults:?}", sent.end);
    assert_eq!(lag(&input, &group), 0);
    faults
}

fn a_killed_relay_writes_every_input_once(from: &str, to: &str) {
    assert_eq!(relay_under_kills(from, to, "exactly-once"), Faults::default());
}

#[test]
fn the_same_run_at_least_once_loses_nothing_and_shows_duplicates() {
    let faults = relay_under_kills(&redis_url(), &sqlite_url(), "at-least-once");
    assert!(faults.duplicated > 0 && faults.reordered == 0, "{faults:?}");
}

fn two_instances_of_which_one_freezes_write_every_input_once(from: &str, to: &str) {
    // The second input is on another kind of server.
    let inputs = [new_stream(from, "2"), new_stream(to, "2")];
    let (outputs, group) = ([new_stream(to, "2"), new_stream(to, "1")], unique_name("group"));
    let instance = |options: &str| {
        let [a, b] = inputs
            .each_ref()
            .map(|url| format!("{url}?group={group}&lease=2s&guarantee=exactly-once{options}"));
        worker(&["fan-out", &a, &b, &outputs[0], &outputs[1]]).start()
    };
    let owns = |process: &Process, count| owns(process, &inputs[0], &group, count);
    let feeders = [Feeder::start(&inputs[0], 0), Feeder::start(&inputs[1], 1_000_000_000)];
    let watcher = Watcher::start(&outputs[0]);
    let mut instances = [instance(""), instance("")];

    for round in 0..2 {
        let (frozen, other) = (&instances[round], &instances[1 - round]);
        wait_until(|| owns(frozen, 1) && owns(other, 1));
        watcher.await_progress();
        freeze_outside_any_sqlite_write(frozen, &[from, to]);
        wait_until(|| owns(other, 2));
        watcher.await_progress();
        frozen.signal(Signal::CONT);
        wait_until(|| owns(frozen, 1));
        watcher.await_progress();
        assert!(instances.iter_mut().all(|instance| !instance.has_ended()));
        instances[1 - round].signal(Signal::KILL);
        instances[1 - round] = instance("");
    }
    let sent = feeders.map(Feeder::finish);
    for output in &outputs {
        assert_eq!(faults_in(output, &sent), Faults::default());
    }
}

fn an_instance_that_freezes_during_a_takeover_writes_nothing_twice(from: &str, to: &str) {
    let (input, output, group) = (new_stream(from, "2"), new_stream(to, "2"), unique_name("group"));
    let source = format!("{input}?group={group}&lease=2s&guarantee=exactly-once");
    let owns = |process: &Process, count| owns(process, &input, &group, count);
    let (feeder, watcher) = (Feeder::start(&input, 0), Watcher::start(&output));
    let mut steady = sea(&["relay", &source, &output]).start();
    for step in ["claim", "checkpoint", "commit"] {
        wait_until(|| owns(&steady, 2));
        let mut newcomer = worker(&["freezing", &source, &output, step]).start();
        wait_until(|| is_frozen(&newcomer));
        freeze_outside_any_sqlite_write(&newcomer, &[from, to]);
        wait_until(|| owns(&steady, 2));
        watcher.await_progress();
        newcomer.signal(Signal::CONT);
        wait_until(|| owns(&newcomer, 1));
        watcher.await_progress();
        assert!(!newcomer.has_ended() && !steady.has_ended());
        newcomer.signal(Signal::TERM);
        newcomer.finish().text();
    }
    let sent = feeder.finish();
    assert_eq!(faults_in(&output, &[sent]), Faults::default());
}

/// Whether the process has so many of the stream's shards.
fn owns(process: &Process, stream: &str, group: &str, count: usize) -> bool {
    let described = sea(&["group", "describe", stream, group, "--json"]).output_for("");
    let owner = format!("\"owner\":\"sea-{}-", process.id());
    String::from_utf8_lossy(&described.stdout).matches(&owner).count() == count
}

fn is_frozen(process: &Process) -> bool {
    let mut ps = std::process::Command::new("ps");
    ps.args(["-o", "stat=", "-p", &process.id().to_string()]).output_for("").text().starts_with('T')
}

/// A process that is frozen while it holds SQLite's write lock stops every writer until it wakes.
fn freeze_outside_any_sqlite_write(process: &Process, servers: &[&str]) {
    let files = servers.iter().filter_map(|url| url.strip_prefix("sqlite://"));
    let locks: Vec<_> = files.map(|file| rusqlite::Connection::open(file).unwrap()).collect();
    wait_until(|| {
        process.signal(Signal::STOP);
        wait_until(|| is_frozen(process));
        let is_free = locks.iter().all(|lock| {
            lock.execute_batch("PRAGMA busy_timeout = 300; BEGIN IMMEDIATE; COMMIT").is_ok()
        });
        if !is_free {
            process.signal(Signal::CONT);
        }
        is_free
    });
}

fn a_recreated_input_is_refused_until_the_application_is_reset(server: &str) {
    let (input, output, group) =
        (fresh_url(server), fresh_url(&sqlite_url()), unique_name("group"));
    let relay = || {
        sea(&["relay", &input, &output, "--group", &group, "--exactly-once", "--until", "end"])
            .output_for("")
    };
    sea(&["produce", &input]).output_for("a\n").text();
    relay().text();
    sea(&["group", "reset", &input, &group, "--to", "earliest"])
        .output_for("")
        .failed_with("sea-streamer reset");

    match input.rsplit_once('/') {
        // Another client leaves our records behind, which is the harder case.
        Some((server, key)) if server.starts_with("redis") => redis_cli(server, &["DEL", key]),
        _ => sea(&["stream", "delete", &input, "--yes"]).output_for("").text(),
    };
    sea(&["produce", &input]).output_for("b\nc\n").text();
    relay().failed_with("recreated").failed_with("sea-streamer reset");
    sea(&["reset", &input, &output, "--group", &group]).output_for("").failed_with("--yes");
    sea(&["reset", &input, &output, "--group", &group, "--yes"]).output_for("").text();
    relay().text();
    assert_eq!(sea(&["consume", &output, "--until", "end"]).output_for("").text(), "a\nb\nc\n");
}

#[test]
fn an_input_of_the_same_name_on_another_server_is_refused() {
    let output = fresh_url(&sqlite_url());
    let relay = || {
        let input = format!("{}/orders", sqlite_url());
        sea(&["produce", &input]).output_for("a\n").text();
        sea(&["relay", &input, &output, "--group", "g", "--exactly-once", "--until", "end"])
            .output_for("")
    };
    relay().text();
    relay().failed_with("another server");
}

#[test]
fn a_commit_whose_reply_is_lost_is_settled_from_the_checkpoint() {
    let server = RedisServer::start(&[]);
    let proxy = Proxy::to(server.port());
    let (input, output) = (new_stream(&sqlite_url(), "1"), format!("{}/out", server.url()));
    let (feeder, watcher) = (Feeder::start(&input, 0), Watcher::start(&output));
    let relay = sea(&[
        "relay",
        &input,
        &format!("redis://127.0.0.1:{}/out", proxy.port()),
        "--group",
        "g",
        "--exactly-once",
    ])
    .start();
    watcher.await_progress();
    proxy.cut_replies_after(500);
    wait_until(|| relay.stderr().matches("did not confirm a write").count() >= 3);
    proxy.cut_replies_after(usize::MAX);
    assert_eq!(faults_in(&output, &[feeder.finish()]), Faults::default());
}

#[test]
fn a_redis_transaction_that_would_fail_half_way_writes_nothing() {
    let server = RedisServer::start(&["--user", "limited", "on", ">pw", "~*", "+@all", "-zadd"]);
    let cli = |arguments: &[&str]| redis_cli(&server.url(), arguments);
    let limited = server.url().replace("//", "//limited:pw@");
    for (url, spoil, words) in [
        (server.url(), &["SET", "second", "text"][..], "WRONGTYPE"),
        (
            server.url(),
            &["XADD", "second", "18446744073709551615-18446744073709551615", "f", "v"],
            "used up",
        ),
        (limited, &["PING"], "NOPERM"),
    ] {
        cli(&["FLUSHALL"]);
        with(&url, async |redis| {
            let mut task = redis.open_task("app", "task", Default::default()).await.unwrap();
            let mut commit = async |with_row: bool| {
                let mut transaction = task.begin();
                ["first", "second"]
                    .into_iter()
                    .try_for_each(|stream| transaction.send(stream, "x"))?;
                with_row.then(|| transaction.put("key", "value")).transpose()?;
                transaction.commit().await
            };
            // This makes the task learn the streams while they are sound.
            let before = u8::from(commit(false).await.is_ok());
            cli(spoil);
            let error = commit(true).await.unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
            assert_eq!(
                (cli(&["XLEN", "first"]), task.table().await.unwrap().len()),
                (format!("{before}\n"), 0)
            );
        });
    }
}

#[test]
fn kafkas_own_tools_see_no_aborted_output_and_the_lag_fall_to_zero() {
    let (input, output, group) =
        (fresh_url(&kafka_url()), new_stream(&kafka_url(), "1"), unique_name("group"));
    let topic = output.rsplit('/').next().unwrap();
    let relay = |to: &str| {
        sea(&["relay", &input, to, "--group", &group, "--exactly-once", "--until", "end"])
            .output_for("")
    };
    let lag_by_kafkas_tool = || {
        let table =
            kafka_tool("consumer.group.ConsumerGroupCommand", &["--describe", "--group", &group])
                .output_for("")
                .text();
        table
            .lines()
            .find(|row| row.starts_with(&group))
            .unwrap()
            .split_whitespace()
            .nth(5)
            .unwrap()
            .to_owned()
    };
    sea(&["produce", &input]).output_for(numbered_lines(0..100)).text();
    sea(&["group", "reset", &input, &group, "--to", "earliest"]).output_for("").text();
    assert_eq!(lag_by_kafkas_tool(), "100");

    // The broker takes the first message and refuses the second, so the transaction is aborted.
    with(&format!("{}?message.max.bytes=5000000", kafka_url()), async |kafka| {
        let mut task = kafka.open_task(&group, "doomed", Default::default()).await.unwrap();
        let mut transaction = task.begin();
        transaction.send(topic, "aborted").unwrap();
        transaction.send(topic, vec![b'x'; 2_000_000]).unwrap();
        assert_eq!(
            transaction.commit().await.unwrap_err().kind(),
            sea_streamer::ErrorKind::TooLarge
        );
    });
    relay(&output).text();

    let read = |isolation, count| {
        let arguments = [
            "--topic",
            topic,
            "--from-beginning",
            "--isolation-level",
            isolation,
            "--max-messages",
            count,
        ];
        kafka_tool("consumer.ConsoleConsumer", &arguments).output_for("").text()
    };
    assert_eq!(read("read_uncommitted", "1"), "aborted\n");
    assert_eq!(read("read_committed", "100"), numbered_lines(0..100));
    assert_eq!(lag_by_kafkas_tool(), "0");

    let reset =
        ["--reset-offsets", "--to-earliest", "--all-topics", "--execute", "--group", &group];
    kafka_tool("consumer.group.ConsumerGroupCommand", &reset).output_for("").text();
    assert!(relay(&output).stderr.contains("sea-streamer reset"));
    assert_eq!(
        sea(&["consume", &output, "--until", "end"]).output_for("").text(),
        numbered_lines(0..100)
    );
}
