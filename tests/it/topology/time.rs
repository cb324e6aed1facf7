//! Event time across shards and repartitionings.

use sea_streamer::{
    BoxError, CancellationToken, ConsumerOptions, ErrorKind, OnFailure, Position, Record,
    Timestamp,
    codec::{Json, Text},
    topology::*,
};
use sea_streamer_testkit::eventually;

use super::{application, at, ms, shown, text};
use crate::support::*;

on_each_server!(
    a_shard_that_is_read_later_loses_nothing_and_windows_wait_for_the_next_run,
    an_idle_shard_stops_holding_windows_open,
    the_first_shard_to_wake_from_a_pause_closes_no_other_shards_windows,
    a_clock_timer_waits_for_what_arrived_while_the_application_was_down,
    a_replayed_join_sees_the_table_as_it_was_even_after_repartitioning,
);

/// Counts all records together, for each second.
fn totals(input: &str, output: &str) -> Topology {
    let topology = Topology::new();
    let seconds = topology
        .stream(text(input))
        .key_by(|_| "all")
        .windowed(Windows::tumbling(ms(1000)).emit_on_close());
    seconds.count("totals").to(output, Json);
    topology
}

async fn output(fixture: &Fixture, stream: &str) -> Vec<String> {
    shown(&fixture.read_to_end(stream, ConsumerOptions::new().from(Position::Earliest)).await)
}

fn a_shard_that_is_read_later_loses_nothing_and_windows_wait_for_the_next_run(server: &str) {
    with(server, async |fixture| {
        let (input, out) = (fixture.new_stream(2).await, fixture.new_stream(1).await);
        // Shard 0 is through all three seconds long before shard 1 is.
        fixture.send(&input, [1000, 2000, 3000].map(|time| at("k", "", time).with_shard(0))).await;
        fixture
            .send(&input, (10_000..40_000).map(|tenths| at("k", "", tenths / 10).with_shard(1)))
            .await;
        let topology = totals(&format!("{server}/{input}?until=end"), &format!("{server}/{out}"));
        let (group, disk) = (unique_name("app"), tempfile::tempdir().unwrap());

        let summary = application(&topology, &group, &disk).run().await.unwrap();
        assert_eq!((summary.processed, summary.late), (30_003, 0));
        assert_eq!(
            output(fixture, &out).await,
            ["all@1000..2000 10001 1999", "all@2000..3000 10001 2999"]
        );

        fixture
            .send(&input, [at("k", "", 3500).with_shard(0), at("k", "", 2500).with_shard(0)])
            .await;
        let summary = application(&topology, &group, &disk).finish(true).run().await.unwrap();
        assert_eq!((summary.processed, summary.late), (2, 1));
        assert_eq!(output(fixture, &out).await[2..], ["all@3000..4000 10002 3999"]);

        let link = fixture.describe_stream(&format!("{group}.totals.repartition")).await.unwrap();
        assert!(link.shards.iter().all(|shard| shard.messages < 100), "{link:?} is not trimmed");
    });
}

fn an_idle_shard_stops_holding_windows_open(server: &str) {
    with(server, async |fixture| {
        let (input, out) = (fixture.new_stream(2).await, fixture.new_stream(1).await);
        fixture
            .send(
                &input,
                [
                    at("k", "", 1000).with_shard(1),
                    at("k", "", 1500).with_shard(0),
                    at("k", "", 2000).with_shard(0),
                ],
            )
            .await;
        let topology = totals(&format!("{server}/{input}?idle=500ms"), &format!("{server}/{out}"));
        let (stop, disk) = (CancellationToken::new(), tempfile::tempdir().unwrap());
        let running = tokio::spawn(
            application(&topology, &unique_name("app"), &disk).shutdown_on(stop.clone()).run(),
        );

        eventually(async || output(fixture, &out).await == ["all@1000..2000 2 1500"]).await;
        fixture.send(&input, [at("k", "", 1600).with_shard(1)]).await;
        // The warning comes from a blocking thread of this test's runtime.
        fixture.logs("late for their window").await;
        stop.cancel();
        assert_eq!(soon(running).await.unwrap().unwrap().late, 1);
    });
}

fn a_replayed_join_sees_the_table_as_it_was_even_after_repartitioning(server: &str) {
    let elsewhere = sqlite_url();
    with(server, async |fixture| {
        let (orders, out) = (fixture.new_stream(3).await, fixture.new_stream(1).await);
        let order = |time: i64| {
            Record::new(format!("item{}", time % 5)).with_timestamp(Timestamp::from_millis(time))
        };
        fixture
            .send(
                &orders,
                (1000..9000).map(|time| {
                    order(time).with_shard(if time % 100 == 0 { 0 } else { 1 + time as u32 % 2 })
                }),
            )
            .await;
        let prices = sea_streamer::producer(&format!("{elsewhere}/prices?shards=2")).await.unwrap();
        for (time, item) in
            (1000..9000).step_by(50).flat_map(|time| (0..5).map(move |item| (time, item)))
        {
            prices.send(at(&format!("item{item}"), &time.to_string(), time)).await.unwrap();
        }
        prices.close().await.unwrap();

        let priced = |rekeys: bool| {
            let topology = Topology::new();
            let prices = topology.table("prices", text(format!("{elsewhere}/prices?until=end")));
            let orders = topology.stream(text(format!("{server}/{orders}?until=end")));
            let orders = if rekeys { orders.key_by(String::clone) } else { orders };
            orders.join(&prices, |_, price| price).to(format!("{server}/{out}"), Text);
            topology
        };
        let disk = tempfile::tempdir().unwrap();
        let refusal =
            application(&priced(false), &unique_name("app"), &disk).run().await.unwrap_err();
        assert!(refusal.to_string().contains("\"prices\" has 2 and"), "{refusal}");

        application(&priced(true), &unique_name("app"), &disk).run().await.unwrap();
        let joined = fixture.read_to_end(&out, ConsumerOptions::new()).await;
        let stale: Vec<_> = joined
            .iter()
            .filter(|m| m.text().unwrap() != (m.timestamp().as_millis() / 50 * 50).to_string())
            .collect();
        assert!(
            joined.len() == 8000 && stale.is_empty(),
            "{} joined, {} wrong: {:?}",
            joined.len(),
            stale.len(),
            stale.first()
        );
    });
}

#[test]
fn the_end_of_stdin_closes_all_windows() {
    let lines = "[1970-01-01T00:00:01 | in] a\n[1970-01-01T00:00:01.5 | in] b\n[1970-01-01T00:00:02 | in] c\n";
    let totals = worker(&["totals", "stdio:///in", "stdio:///out?format=raw"]).output_for(lines);
    assert_eq!(totals.text(), "2\n1\n");
}

#[test]
fn a_replay_ends_on_each_keys_latest_value_even_after_repartitioning() {
    let server = sqlite_url();
    with(&server, async |fixture| {
        let (input, disk, topology) =
            (fixture.new_stream(2).await, tempfile::tempdir().unwrap(), Topology::new());
        fixture.send(&input, [at("k", "latest", 90_000).with_shard(0)]).await;
        fixture.send(&input, (1..60_000).map(|time| at("k", "earlier", time).with_shard(1))).await;
        let last = topology
            .stream(text(format!("{server}/{input}?until=end")))
            .key_by(|_| "all")
            .to_table("last");
        last.to_stream().latest_to(format!("{server}/out?shards=3"), Text);
        application(&topology, "app", &disk).run().await.unwrap();
        assert_eq!(output(fixture, "out").await.pop().unwrap(), "all latest 90000");
    });
}

#[test]
fn instances_that_finish_together_lose_nothing_between_stages() {
    let server = redis_url();
    with(&server, async |fixture| {
        let (input, out, topology) =
            (fixture.new_stream(4).await, fixture.new_stream(1).await, Topology::new());
        fixture
            .send(
                &input,
                (1000..3000).map(|time| at(&time.to_string(), &(time % 50).to_string(), time)),
            )
            .await;
        let hours = Windows::tumbling(ms(3_600_000)).emit_on_close();
        let stream =
            topology.stream(text(format!("{server}/{input}?until=end&finish=true&lease=2s")));
        let counts = stream.key_by(String::clone).windowed(hours).count("each");
        counts
            .key_by(|_| "all")
            .windowed(hours)
            .reduce("all", |a, b| a + b)
            .to(format!("{server}/{out}"), Json);
        let (group, disk) = (unique_name("app"), tempfile::tempdir().unwrap());
        let instances = [(); 3].map(|()| tokio::spawn(application(&topology, &group, &disk).run()));
        for instance in instances {
            assert_eq!(soon(instance).await.unwrap().unwrap().late, 0);
        }
        assert_eq!(output(fixture, &out).await, ["all@0..3600000 2000 2999"]);
    });
}

fn the_first_shard_to_wake_from_a_pause_closes_no_other_shards_windows(server: &str) {
    with(server, async |fixture| {
        let (input, out, seen) =
            (fixture.new_stream(2).await, fixture.new_stream(1).await, fixture.new_stream(1).await);
        let send = async |shard, times: &[i64]| {
            fixture
                .send(&input, times.iter().map(|&time| at("k", "", time).with_shard(shard)))
                .await;
        };
        send(0, &[1000, 2000]).await;
        send(1, &[1500]).await;
        let topology = Topology::new();
        let all = topology
            .stream(text(format!("{server}/{input}?idle=6s")))
            .key_by(|_| "all")
            .repartition("all");
        all.to(format!("{server}/{seen}"), Text);
        all.windowed(Windows::tumbling(ms(1000)).emit_on_close())
            .count("totals")
            .to(format!("{server}/{out}"), Json);
        let (stop, disk) = (CancellationToken::new(), tempfile::tempdir().unwrap());
        let running = tokio::spawn(
            application(&topology, &unique_name("app"), &disk).shutdown_on(stop.clone()).run(),
        );

        // Only the idleness of both shards closes this window.
        eventually(async || output(fixture, &out).await == ["all@1000..2000 2 1500"]).await;
        send(0, &[2500, 3500, 9000]).await;
        eventually(async || output(fixture, &seen).await.len() == 6).await;
        send(1, &[2600, 3600, 9000]).await;
        eventually(async || output(fixture, &out).await.len() == 3).await;
        assert_eq!(
            output(fixture, &out).await[1..],
            ["all@2000..3000 3 2600", "all@3000..4000 2 3600"]
        );
        stop.cancel();
        assert_eq!(soon(running).await.unwrap().unwrap().late, 0);
    });
}

/// A heartbeat says by when the next one is due.
struct Watchdog;

impl Step<String> for Watchdog {
    type State = Timestamp;
    type Output = String;

    fn on_record(
        &self,
        due: Option<String>,
        keyed: &mut Keyed<Timestamp, String>,
    ) -> Result<(), BoxError> {
        let due = Timestamp::from_millis(due.unwrap().parse()?);
        if let Some(earlier) = keyed.state.replace(due) {
            keyed.cancel_timer(Timer::Clock(earlier));
        }
        keyed.set_timer(Timer::Clock(due));
        Ok(())
    }

    fn on_timer(&self, _: Timer, keyed: &mut Keyed<Timestamp, String>) -> Result<(), BoxError> {
        keyed.emit("silent".into());
        Ok(())
    }
}

fn a_clock_timer_waits_for_what_arrived_while_the_application_was_down(server: &str) {
    with(server, async |fixture| {
        for is_repartitioned in [false, true] {
            let (input, out) = (fixture.new_stream(2).await, fixture.new_stream(1).await);
            let (group, disk) = (unique_name("app"), tempfile::tempdir().unwrap());
            let watching = |options: &str| {
                let topology = Topology::new();
                let beats = topology.stream(text(format!("{server}/{input}?{options}")));
                let beats = if is_repartitioned { beats.repartition("beats") } else { beats };
                beats.process("watchdog", Watchdog).to(format!("{server}/{out}"), Text);
                application(&topology, &group, &disk)
            };
            let beats = |sensors: std::ops::Range<u32>, due: i64| {
                sensors.map(move |sensor| Record::new(due.to_string()).with_key(sensor.to_string()))
            };
            // A run that is too slow to end before the timers are due would only make the test fail loudly.
            let due = Timestamp::now().as_millis() + 20_000;
            fixture.send(&input, beats(0..21, due)).await;
            watching("until=end").run().await.unwrap();
            fixture.send(&input, beats(0..20, due + 3_600_000)).await;
            eventually(async || Timestamp::now().as_millis() > due).await;

            let stop = CancellationToken::new();
            let running = tokio::spawn(watching("idle=1s").shutdown_on(stop.clone()).run());
            let silent = async || {
                let alerts = fixture.read_to_end(&out, ConsumerOptions::new()).await;
                Vec::from_iter(alerts.iter().map(|alert| alert.key().unwrap().to_vec()))
            };
            eventually(async || silent().await.contains(&b"20".to_vec())).await;
            stop.cancel();
            soon(running).await.unwrap().unwrap();
            assert_eq!(silent().await, [b"20"]);
        }
    });
}

#[test]
fn a_record_from_the_far_future_is_named_or_else_fails_and_moves_no_time() {
    let server = sqlite_url();
    with(&server, async |fixture| {
        let (input, disk) = (fixture.new_stream(1).await, tempfile::tempdir().unwrap());
        let year_2091 = 3_818_448_000_000;
        fixture.send(&input, [1000, year_2091, 1500, 2000].map(|time| at("k", "", time))).await;
        let counting = |name: &str, options: &str| {
            let topology = totals(
                &format!("{server}/{input}?until=end{options}"),
                &format!("{server}/{name}"),
            );
            application(&topology, name, &disk)
        };
        assert_eq!(counting("plain", "").run().await.unwrap().late, 2);
        let named = format!("message 1 of shard 0 of \"{input}\" is dated 2091-");
        assert!(fixture.log().contains(&named), "{}", fixture.log());

        let refusal = counting("strict", "&max_ahead=1h").run().await.unwrap_err();
        assert!(refusal.kind() == ErrorKind::InvalidData && refusal.to_string().contains(&named));
        let summary =
            counting("strict", "&max_ahead=1h").on_failure(OnFailure::Skip).run().await.unwrap();
        assert_eq!((summary.skipped, summary.late), (1, 0));
        assert_eq!(output(fixture, "strict").await, ["all@1000..2000 2 1500"]);
    });
}

/// How many entries a stream on Redis has had, trimmed or not.
pub(super) fn ever_added(server: &str, stream: &str, shards: u32) -> u32 {
    let added = |shard| {
        let info = redis_cli(server, &["XINFO", "STREAM", &format!("{stream}:{shard}")]);
        let count = info.lines().skip_while(|line| *line != "entries-added").nth(1);
        count.unwrap().parse::<u32>().unwrap()
    };
    (0..shards).map(added).sum()
}

#[test]
fn a_repartitioning_that_is_only_counted_carries_no_watermarks() {
    let server = redis_url();
    with(&server, async |fixture| {
        let (input, out, topology) =
            (fixture.new_stream(8).await, fixture.new_stream(1).await, Topology::new());
        fixture.send(&input, (0..100).map(|number| at(&number.to_string(), "word", number))).await;
        let counts = topology
            .stream(text(format!("{server}/{input}?until=end")))
            .key_by(String::clone)
            .count("n");
        counts.to_stream().to(format!("{server}/{out}"), Json);
        let (group, disk) = (unique_name("app"), tempfile::tempdir().unwrap());
        application(&topology, &group, &disk).run().await.unwrap();
        assert_eq!(
            fixture.read_to_end(&out, ConsumerOptions::new()).await[99].text().unwrap(),
            "100"
        );

        // The records, and the end of each shard.
        assert_eq!(ever_added(&server, &format!("{group}.n.repartition"), 8), 100 + 8);
    });
}

#[test]
fn watermarks_cost_in_proportion_to_the_shards() {
    const SHARDS: u32 = 100;
    let server = redis_url();
    with(&server, async |fixture| {
        let (input, out) = (fixture.new_stream(SHARDS).await, fixture.new_stream(1).await);
        let one_in_each = |shard| at("key", "word", 500).with_shard(shard);
        let the_next_second = |shard| at("key", "word", 1500).with_shard(shard);
        fixture
            .send(&input, (0..SHARDS).map(one_in_each).chain((0..SHARDS).map(the_next_second)))
            .await;
        let topology = totals(&format!("{server}/{input}?until=end"), &format!("{server}/{out}"));
        let (group, disk) = (unique_name("app"), tempfile::tempdir().unwrap());
        let started = std::time::Instant::now();
        application(&topology, &group, &disk).run().await.unwrap();
        let results = fixture.read_to_end(&out, ConsumerOptions::new()).await;
        assert_eq!(results.iter().map(|m| m.text().unwrap()).collect::<Vec<_>>(), ["100"]);

        // One at first, one in each 200 ms, and one as the last task leaves. Each task's own would be 100.
        let announcements = 2 + started.elapsed().as_millis() as u32 / 200;
        let added = ever_added(&server, &format!("{group}.totals.repartition"), SHARDS);
        assert!(added <= (2 + 1 + announcements) * SHARDS, "{added} with {announcements}");
    });
}
