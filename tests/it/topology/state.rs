//! Where state is kept, and how it comes back.

use std::ops::Range;

use sea_streamer::{
    CancellationToken, ConsumerOptions, ErrorKind, Guarantee, OnFailure, Position, Record,
    Registry, TaskOptions, Timestamp,
    codec::{Json, Text},
    topology::*,
};
use sea_streamer_testkit::{Call, Fault, Faults, eventually};

use super::{application, at, ms, shown, text};
use crate::support::*;

on_each_server!(
    a_restart_reads_what_its_disk_lacks_and_a_reset_clears_everything,
    two_instances_share_the_state_and_one_takes_it_all_over,
    closed_windows_are_deleted_on_the_server,
);

fn counting(input: &str, output: &str) -> Topology {
    let topology = Topology::new();
    topology.stream(text(input)).key_by(String::clone).count("counts").latest_to(output, Json);
    topology
}

async fn last_count(fixture: &Fixture, stream: &str, key: &str) -> String {
    let messages = fixture.read_to_end(stream, ConsumerOptions::new()).await;
    messages
        .iter()
        .rfind(|message| message.key() == Some(key.as_bytes()))
        .unwrap()
        .text()
        .unwrap()
        .to_owned()
}

fn a_restart_reads_what_its_disk_lacks_and_a_reset_clears_everything(server: &str) {
    with(server, async |fixture| {
        let (input, out, group) =
            (fixture.new_stream(2).await, fixture.new_stream(1).await, unique_name("app"));
        let (from, to) = (format!("{server}/{input}?until=end"), format!("{server}/{out}"));
        let (topology, [ours, theirs]) =
            (counting(&from, &to), [(); 2].map(|()| tempfile::tempdir().unwrap()));
        let run = async |numbers: Range<u32>, disk| {
            fixture.send_numbers(&input, numbers).await;
            let restored = application(&topology, &group, disk).run().await.unwrap().restored;
            (restored, last_count(fixture, &out, "7").await)
        };
        assert_eq!(run(0..2000, &ours).await, (0, "1".into()));
        let (restored, count) = run(0..10, &theirs).await;
        assert!(restored >= 2000 && count == "2", "{restored} {count}");
        let (restored, count) = run(0..10, &ours).await;
        assert!((10..100).contains(&restored) && count == "3", "{restored} {count}");

        let changed = Topology::new();
        changed
            .stream(text(&from))
            .key_by(String::clone)
            .to_table("counts")
            .to_stream()
            .to(&to, Text);
        let refusal = application(&changed, &group, &ours).run().await.unwrap_err().to_string();
        assert!(
            refusal.contains("store \"counts\" was count, in 2 task(s)")
                && refusal.contains("is now table"),
            "{refusal}"
        );

        // Neither disk may be believed afterwards.
        application(&topology, &group, &ours).reset(Position::Latest).await.unwrap();
        assert!(fixture.describe_stream(&format!("{group}.counts.repartition")).await.is_err());
        assert_eq!(run(7..8, &theirs).await.1, "1");
        assert_eq!(run(7..8, &ours).await.1, "2");
        sea(&["reset", &from, &to, "--group", &group, "--yes"]).output_for("").text();
        assert_eq!(run(0..0, &ours).await.1, "5");
    });
}

fn two_instances_share_the_state_and_one_takes_it_all_over(server: &str) {
    with(server, async |fixture| {
        let (input, group, disk) =
            (fixture.new_stream(4).await, unique_name("app"), tempfile::tempdir().unwrap());
        let topology = counting(&format!("{server}/{input}"), &fresh_url(server));
        let [(first, leave, left), (second, stop, stopped)] = [(); 2].map(|()| {
            let stop = CancellationToken::new();
            let instance = application(&topology, &group, &disk).shutdown_on(stop.clone());
            (instance.state_reader(), stop, tokio::spawn(instance.run()))
        });
        let rows = async |reader: &StateReader| {
            reader.range::<u64>("counts", b"", None, 1000).await.unwrap_or_default()
        };
        fixture.send_numbers(&input, 0..100).await;
        eventually(async || {
            let (ours, theirs) = (rows(&first).await.len(), rows(&second).await.len());
            ours > 0 && theirs > 0 && ours + theirs == 100
        })
        .await;
        assert_eq!(first.get::<u64>("other", "7").await.unwrap_err().kind(), ErrorKind::NotFound);

        leave.cancel();
        soon(left).await.unwrap().unwrap();
        assert_eq!(
            first.get::<u64>("counts", "7").await.unwrap_err().kind(),
            ErrorKind::Unavailable
        );
        fixture.send_numbers(&input, 0..100).await;
        eventually(async || {
            rows(&second).await.iter().filter(|(_, count)| *count == 2).count() == 100
        })
        .await;
        assert_eq!(second.get("counts", "7").await.unwrap(), Some(2));
        assert_eq!(
            second.range("counts", b"97", Some(b"99"), 9).await.unwrap(),
            [("97".into(), 2), ("98".into(), 2)]
        );
        stop.cancel();
        soon(stopped).await.unwrap().unwrap();
    });
}

fn closed_windows_are_deleted_on_the_server(server: &str) {
    with(server, async |fixture| {
        let (input, group, disk) =
            (fixture.new_stream(1).await, unique_name("app"), tempfile::tempdir().unwrap());
        let (topology, output) = (Topology::new(), fresh_url(server));
        let stream = topology.stream(text(format!("{server}/{input}?until=end")));
        stream.windowed(Windows::hopping(ms(100), ms(50))).count("hopping").to(&output, Json);
        stream.windowed(Windows::sliding(ms(100))).count("sliding").to(&output, Json);
        stream.sessions(ms(100)).count("sessions").to(&output, Json);
        stream
            .join_within("join", &stream, JoinWindow::new(ms(9), ms(9)), |_, _| 0)
            .to(&output, Json);
        let rows = async |finish| {
            application(&topology, &group, &disk).finish(finish).run().await.unwrap();
            let task = fixture.open_task(&group, &format!("{input}/0"), TaskOptions::new()).await;
            task.unwrap().table().await.unwrap().len()
        };
        fixture
            .send(&input, (1000..1200).map(|time| at(&format!("k{}", time % 20), "", time)))
            .await;
        assert!(rows(false).await > 100);
        assert_eq!(rows(true).await, 1, "more than the checkpoint is left");
    });
}

#[test]
fn state_may_live_elsewhere_only_at_least_once_and_a_damaged_copy_is_rebuilt() {
    let (input, disk) = (fresh_url(&redis_url()), tempfile::tempdir().unwrap());
    let options =
        format!("group=words&until=end&state={}&state_dir={}", sqlite_url(), disk.path().display());
    let count = |more: &str| {
        sea(&["produce", &format!("{input}?shards=2")]).output_for("sea\n").text();
        example(
            "word_count",
            &[
                "--input",
                &format!("{input}?{options}{more}"),
                "--output",
                "stdio:///out?format=raw",
            ],
        )
        .output_for("")
    };
    assert_eq!(count("").text(), "sea 1\n");
    let entries = |directory: &std::path::Path| {
        std::fs::read_dir(directory).unwrap().next().unwrap().unwrap().path()
    };
    std::fs::write(entries(&entries(disk.path())), "not a database").unwrap();
    assert_eq!(count("").text(), "sea 2\n");
    count("&guarantee=exactly-once").failed_with("needs all outputs on the state's server");
}

#[test]
fn a_message_that_does_not_decode_follows_the_policy_and_so_does_a_panic() {
    let server = sqlite_url();
    with(&server, async |fixture| {
        let (input, disk, topology) =
            (fixture.new_stream(1).await, tempfile::tempdir().unwrap(), Topology::new());
        let numbers = topology.stream(Source::new(format!("{server}/{input}?until=end"), Json));
        numbers
            .reduce("sums", |a: u8, b| a.checked_add(b).expect("too much"))
            .to_stream()
            .to(format!("{server}/sums"), Json);
        let (app, read) = (application(&topology, "app", &disk), async |stream| {
            shown(&fixture.read_to_end(stream, ConsumerOptions::new()).await)
        });
        fixture.send(&input, [at("k", "1", 1), at("k", "two", 2), at("k", "3", 3)]).await;

        assert_eq!(app.clone().run().await.unwrap_err().kind(), ErrorKind::InvalidData);
        assert_eq!(read("sums").await, ["k 1 1"]);
        let lenient = app.on_failure(OnFailure::DeadLetter(format!("{server}/rejected")));
        assert_eq!(lenient.clone().run().await.unwrap().dead_lettered, 1);
        assert_eq!(
            [read("sums").await, read("rejected").await].concat(),
            ["k 1 1", "k 4 3", "k two 2"]
        );

        fixture.send(&input, [at("k", "255", 4)]).await;
        let strict = lenient.clone().on_failure(OnFailure::Stop);
        assert!(strict.run().await.unwrap_err().to_string().contains("it panicked: too much"));
        assert_eq!(lenient.run().await.unwrap().dead_lettered, 1);
    });
}

#[test]
fn a_global_table_is_followed_and_open_windows_can_be_read() {
    with("memory://followed", async |fixture| {
        let (rows, orders, topology) =
            (fixture.new_stream(2).await, fixture.new_stream(1).await, Topology::new());
        let global = topology.global_table("rows", text(format!("memory://followed/{rows}")));
        let joined = topology
            .stream(text(format!("memory://followed/{orders}?from=earliest")))
            .join_global(&global, String::clone, |_, row| row);
        _ = joined.windowed(Windows::tumbling(ms(10))).reduce("seen", |a, b| a + &b);
        let stop = CancellationToken::new();
        let app =
            Application::new(&topology).guarantee(Guarantee::AtLeastOnce).shutdown_on(stop.clone());
        let (reader, running) = (app.state_reader(), tokio::spawn(app.run()));
        for (row, expected) in [("a", "a"), ("b", "ab")] {
            fixture.send(&rows, [Record::new(row).with_key("row")]).await;
            eventually(async || {
                reader
                    .get::<String>("rows", "row")
                    .await
                    .is_ok_and(|found| found.as_deref() == Some(row))
            })
            .await;
            fixture.send(&orders, [at("k", "row", 5)]).await;
            let all = Timestamp::from_millis(0)..Timestamp::from_millis(10);
            eventually(async || {
                reader
                    .windows::<String>("seen", "k", all.clone())
                    .await
                    .is_ok_and(|open| open.iter().any(|(_, seen)| seen == expected))
            })
            .await;
        }
        stop.cancel();
        soon(running).await.unwrap().unwrap();
    });
}

/// `STATE_MIB` sets the size of the cache.
#[cfg(target_os = "linux")]
#[test]
fn state_ten_times_the_cache_leaves_memory_flat() {
    let cache: usize = std::env::var("STATE_MIB").map_or(8, |size| size.parse().unwrap());
    let mut table = worker(&[
        "table",
        &format!("stdio:///in?state_cache={cache}MiB"),
        "stdio:///out?format=raw",
    ])
    .start();
    let memory = Memory::watch(&table);
    let (mut random, value) = (fastrand::Rng::with_seed(1), "x".repeat(2000));
    let mut peak_after = |caches: usize| {
        for _ in 0..caches * cache {
            table.write(
                &(0..512)
                    .map(|_| format!("[in | key={}] {value}\n", random.u64(..)))
                    .collect::<String>(),
            );
            (0..512).for_each(|_| _ = table.line());
        }
        memory.peak_mebibytes()
    };
    let (early, late) = (peak_after(3), peak_after(7));
    println!("peak resident memory: {early} MiB at 3 times the cache, {late} MiB at 10 times");
    // Keeping the rows would add seven caches. When the writes reach the disk varies the peak by up to one.
    assert!(late < early + 3 * cache as u64, "{early} MiB grew to {late} MiB");
}

#[test]
fn state_that_stdin_has_fed_lasts_until_a_reset() {
    let (output, disk) = (fresh_url(&sqlite_url()), tempfile::tempdir().unwrap());
    let input = format!("stdio:///in?group=words&state_dir={}", disk.path().display());
    let count = || {
        example("word_count", &["--input", &input, "--output", &output]).output_for("sea\n").text()
    };
    _ = (count(), count());
    sea(&["reset", &input, &output, "--yes"]).output_for("").text();
    count();
    assert_eq!(
        sea(&["consume", &output, "--until", "end"]).output_for("").text(),
        "sea 1\nsea 2\nsea 1\n"
    );
}

#[test]
fn a_global_tables_bad_row_becomes_a_dead_letter() {
    let server = sqlite_url();
    with(&server, async |fixture| {
        let (input, disk, topology) =
            (fixture.new_stream(1).await, tempfile::tempdir().unwrap(), Topology::new());
        fixture.send("rows", [at("k", "no number", 1)]).await;
        let rows = topology.global_table::<u8>("rows", Source::new(format!("{server}/rows"), Json));
        let joined = topology.stream(text(format!("{server}/{input}?until=end"))).join_global(
            &rows,
            String::clone,
            |_, row| row,
        );
        joined.to(format!("{server}/out"), Json);
        let lenient = application(&topology, "app", &disk)
            .on_failure(OnFailure::DeadLetter(format!("{server}/rejected")));
        assert_eq!(lenient.run().await.unwrap().dead_lettered, 1);
        assert_eq!(
            shown(&fixture.read_to_end("rejected", ConsumerOptions::new()).await),
            ["k no number 1"]
        );
    });
}

#[test]
fn the_next_batch_is_processed_while_the_last_commits() {
    let server = redis_url();
    with(&server, async |fixture| {
        let (input, out) = (fixture.new_stream(1).await, fixture.new_stream(1).await);
        let (topology, faults, stop) = (Topology::new(), Faults::new(), CancellationToken::new());
        let (holding, (highest, seen)) = (faults.clone(), tokio::sync::watch::channel(0));
        let counts = topology.stream(text(format!("{server}/{input}"))).count("counts").to_stream();
        let watched = counts.map(move |count| {
            if count == 1 {
                holding.always(Call::Transaction, Fault::Hold);
            }
            highest.send_replace(count);
            count
        });
        watched.to(format!("{server}/{out}"), Json);
        let wrapping = faults.clone();
        let registry = Registry::empty().register("redis", move |url| {
            let faults = wrapping.clone();
            async move { Ok(faults.wrap(&Registry::default().connect_url(url).await?)) }
        });
        let disk = tempfile::tempdir().unwrap();
        let application = application(&topology, &unique_name("app"), &disk).registry(registry);
        let running = tokio::spawn(application.shutdown_on(stop.clone()).run());

        fixture.send(&input, [at("tea", "", 1)]).await;
        eventually(async || faults.injected() > 0).await;
        fixture.send(&input, [at("tea", "", 2)]).await;
        // It has read the count that the first batch has yet to commit.
        eventually(async || *seen.borrow() == 2).await;
        assert!(fixture.read_to_end(&out, ConsumerOptions::new()).await.is_empty());

        faults.clear();
        stop.cancel();
        running.await.unwrap().unwrap();
        let written = fixture.read_to_end(&out, ConsumerOptions::new()).await;
        assert_eq!(shown(&written), ["tea 1 1", "tea 2 2"]);
    });
}
