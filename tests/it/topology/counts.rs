//! Windowed counts, which take shortcuts, against the same written with `aggregate`, which takes none.

use sea_streamer::{codec::Json, topology::*, *};

use super::{application, at, ms, shown, text};
use crate::support::*;

on_each_server!(counts_before_a_repartitioning_equal_those_after_it);

/// Mostly in order, with stragglers, lulls, and a few that fail.
fn records(seed: u64, count: usize) -> Vec<Record> {
    let (mut random, mut now) = (fastrand::Rng::with_seed(seed), 10_000);
    let record = |_| {
        now += if random.u8(..60) == 0 { 70 } else { random.i64(0..3) };
        let behind = if random.u8(..12) == 0 { random.i64(0..90) } else { random.i64(0..4) };
        let value = if random.u8(..50) == 0 { "bad".into() } else { random.u8(..5).to_string() };
        at(&value, &value, now - behind)
    };
    (0..count).map(record).collect()
}

#[test]
fn packed_counts_are_emitted_and_queried_like_any_others() {
    // The second has more windows than fit in a row.
    for (seed, (size, advance)) in (0..).zip([(20, 5), (50, 1), (10, 4)].repeat(2)) {
        let windows = Windows::hopping(ms(size), ms(advance)).grace(ms(7));
        let windows = if seed < 3 { windows } else { windows.emit_on_close().retain(ms(30)) };
        let topology = Topology::new();
        let windowed = topology.stream(text("stdio:///in")).windowed(windows);
        windowed.count("count").to("stdio:///count", Json);
        windowed.aggregate("sum", 0u64, |sum, _| sum + 1).to("stdio:///sum", Json);

        let mut driver = TestDriver::new(&topology).unwrap();
        let ever = Timestamp::from_millis(0)..Timestamp::from_millis(1 << 40);
        for record in records(seed, 300) {
            driver.send("in", record).unwrap();
            let [count, sum] =
                ["count", "sum"].map(|it| driver.windows::<u64>(it, "1", ever.clone()).unwrap());
            assert_eq!(count, sum, "seed {seed}");
        }
        driver.finish().unwrap();
        let [mut count, mut sum] = ["count", "sum"].map(|it| shown(&driver.receive(it).unwrap()));
        if seed >= 3 {
            // The keys of one window may close in any order.
            _ = (count.sort(), sum.sort());
        }
        assert!(count.len() > 100 && count == sum, "seed {seed}");
    }
}

#[test]
fn packed_counts_can_be_read_from_outside_and_migrated() {
    let server = sqlite_url();
    with(&server, async |fixture| {
        let (input, out) = (fixture.new_stream(1).await, fixture.new_stream(1).await);
        let (group, disk) = (unique_name("app"), tempfile::tempdir().unwrap());
        let run = async |topology: Topology, time, finish| {
            fixture.send(&input, [at("k", "", time)]).await;
            topology
                .stream(text(format!("{server}/{input}?until=end&finish={finish}")))
                .windowed(Windows::hopping(ms(20), ms(10)).emit_on_close())
                .count("counts")
                .to(format!("{server}/{out}"), Json);
            application(&topology, &group, &disk).run().await.unwrap();
        };
        run(Topology::new(), 115, false).await;
        let state = StoredState::new(&SeaStreamer::connect(&server).await.unwrap(), &group);
        let values = state.get("counts", b"k").await.unwrap();
        let values = values.iter().map(|it| (it.window.unwrap().start().as_millis(), &*it.json));
        assert_eq!(values.collect::<Vec<_>>(), [(100, "1"), (110, "1")]);

        let upgraded = Topology::new();
        upgraded.migrate("counts", 2, |count: u64| count * 10);
        run(upgraded, 125, true).await;
        let results = shown(&fixture.read_to_end(&out, ConsumerOptions::new()).await);
        assert_eq!(results, ["k@100..120 10 115", "k@110..130 11 125", "k@120..140 1 125"]);
    });
}

fn counts_before_a_repartitioning_equal_those_after_it(server: &str) {
    const RECORDS: usize = 3000;
    with(server, async |fixture| {
        let (input, out, topology) =
            (fixture.new_stream(3).await, fixture.new_stream(1).await, Topology::new());
        fixture.send(&input, records(7, RECORDS)).await;
        let url = format!("{server}/{input}?until=end&finish=true&on_failure=skip");
        let stream = topology.stream(text(url)).key_by(String::clone);
        let hops = stream.windowed(Windows::hopping(ms(60), ms(20)).grace(ms(5)).emit_on_close());
        let sessions = stream.sessions(ms(25)).grace(ms(5)).emit_on_close();
        let results = [
            ("hop-count", hops.count("hop-count")),
            ("hop-sum", hops.aggregate("hop-sum", 0, |sum, _| sum + 1)),
            ("session-count", sessions.count("session-count")),
            ("session-sum", sessions.aggregate("session-sum", 0, |sum, _| sum + 1, |a, b| a + b)),
        ];
        for (name, results) in results {
            results.map(move |count| (name, count)).to(format!("{server}/{out}"), Json);
        }
        // It comes last, so the counts have to take the record back.
        _ = stream.try_map(|value| value.parse::<u8>());
        let (group, disk) = (unique_name("app"), tempfile::tempdir().unwrap());
        let summary = application(&topology, &group, &disk).run().await.unwrap();
        assert!(summary.late > 100 && summary.late % 2 == 0 && summary.skipped > 20, "{summary:?}");

        let lines = shown(&fixture.read_to_end(&out, ConsumerOptions::new()).await);
        let of = |name| {
            let own = lines.iter().filter(|line| line.contains(name));
            own.map(|line| line.replace(name, "")).collect::<std::collections::BTreeSet<_>>()
        };
        assert!(lines.len() > 1000 && !lines.iter().any(|line| line.starts_with("bad")));
        assert_eq!(of("hop-count"), of("hop-sum"));
        assert_eq!(of("session-count"), of("session-sum"));
        if server.starts_with("redis") {
            let sent =
                |name| super::time::ever_added(server, &format!("{group}.{name}.repartition"), 3);
            assert!(sent("session-count") < sent("session-sum") * 9 / 10);
            assert!(sent("hop-count") < sent("hop-sum") * 9 / 10);
        }
    });
}
