//! The example `daily_delays`, on seeded flights. `FLIGHTS` may name a directory with other data, in
//! `flights.ndjson`, `airports.ndjson` and `daily-delays.expected.ndjson`.

use std::{collections::BTreeMap, process::Command, time::Duration};

use sea_streamer_testkit::servers::RedisCluster;
use serde_json::{Value, json};

use crate::support::*;

type Days = BTreeMap<(String, String), Value>;

/// The last line for each origin and day.
fn days(lines: &str) -> Days {
    let rows = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    rows.map(|row| ((row["origin"].to_string(), row["day"].to_string()), row)).collect()
}

struct Data {
    flights: String,
    airports: String,
    expected: Days,
}

fn data() -> Data {
    if let Ok(directory) = std::env::var("FLIGHTS") {
        let read = |name| std::fs::read_to_string(format!("{directory}/{name}.ndjson")).unwrap();
        return Data {
            flights: read("flights"),
            airports: read("airports"),
            expected: days(&read("daily-delays.expected")),
        };
    }
    let (mut random, mut flights, mut totals) =
        (fastrand::Rng::with_seed(1), String::new(), BTreeMap::<_, (u64, i64)>::new());
    for minute in (0..28 * 1440).step_by(7) {
        let (day, origin, delay) = (1 + minute / 1440, random.u8(..42), random.i64(-20..200));
        let date = format!("2001/02/{day:02} {:02}:{:02}", minute / 60 % 24, minute % 60);
        flights +=
            &format!("{}\n", json!({"date": date, "delay": delay, "origin": format!("A{origin}")}));
        let (count, total) = totals.entry((origin, day)).or_default();
        (*count, *total) = (*count + 1, *total + delay);
    }
    // Two origins have no airport.
    let airports = (0..40)
        .map(|n| format!("{}\n", json!({"iata": format!("A{n}"), "city": format!("City {n}")})));
    let row = |((n, day), (flights, delay)): ((u8, u32), (u64, i64))| {
        let day = format!("2001-02-{day:02}");
        format!(
            "{}\n",
            json!({"origin": format!("A{n}"), "day": day, "city": format!("City {n}"), "flights": flights, "total_delay": delay})
        )
    };
    let expected = days(
        &totals.into_iter().filter(|((origin, _), _)| *origin < 40).map(row).collect::<String>(),
    );
    Data { flights, airports: airports.collect(), expected }
}

fn daily_delays(flights: &str, airports: &str, output: &str) -> Command {
    example("daily_delays", &["--flights", flights, "--airports", airports, "--output", output])
}

/// Each flight that has an airport updates its day exactly once.
#[track_caller]
fn assert_exact(output: &str, data: &Data) {
    assert!(
        days(output) == data.expected,
        "{} days, not {}",
        days(output).len(),
        data.expected.len()
    );
    assert_eq!(
        output.lines().count() as u64,
        data.expected.values().map(|day| day["flights"].as_u64().unwrap()).sum::<u64>()
    );
}

fn produce(url: &str, shards: u32, lines: &str) {
    sea(&["produce", &format!("{url}?shards={shards}")]).output_for(lines).text();
}

fn read(url: &str) -> String {
    sea(&["consume", url, "--until", "end"]).output_for("").text()
}

#[test]
fn in_a_pipe_with_the_airports_in_a_file() {
    let (data, file) = (data(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, &data.airports).unwrap();
    let run = |airports: &str| {
        daily_delays("stdio:///flights", airports, "stdio:///days?format=raw")
            .output_for(&data.flights)
    };
    assert_exact(&run(&format!("stdio:///airports?file={}", file.path().display())).text(), &data);
    run("stdio:///airports").failed_with("cannot share stdin");
    run("stdio:///airports?file=missing").failed_with("cannot open \"missing\"");
}

on_each_server!(
    with_one_shard_and_with_four,
    with_two_instances_that_are_killed_and_lose_their_disks
);

fn with_one_shard_and_with_four(server: &str) {
    let (data, disk) = (data(), tempfile::tempdir().unwrap());
    for shards in [1, 4] {
        let [flights, airports] = [(); 2].map(|()| fresh_url(server));
        produce(&flights, shards, &data.flights);
        produce(&airports, shards, &data.airports);
        let in_group = format!("group={}&state_dir={}&", unique_name("app"), disk.path().display());
        for options in ["", &in_group] {
            let output = fresh_url(server);
            daily_delays(&format!("{flights}?{options}until=end"), &airports, &output)
                .output_for("")
                .text();
            assert_exact(&read(&output), &data);
        }
    }
}

#[test]
fn on_a_redis_cluster() {
    let (data, disk, cluster) = (data(), tempfile::tempdir().unwrap(), RedisCluster::start(0, &[]));
    let url = |stream| format!("{}/{stream}", cluster.url());
    produce(&url("flights"), 4, &data.flights);
    produce(&url("airports"), 1, &data.airports);
    let flights =
        format!("{}?group=app&until=end&state_dir={}", url("flights"), disk.path().display());
    daily_delays(&flights, &url("airports"), &url("days"))
        .output_for("")
        .failed_with("same hash tag");
    daily_delays(&flights, &url("airports"), &url("{app}days")).output_for("").text();
    assert_exact(&read(&url("{app}days")), &data);
}

/// `KILLS` sets how many.
fn with_two_instances_that_are_killed_and_lose_their_disks(server: &str) {
    let (data, group) = (data(), unique_name("app"));
    let [flights, airports, output] = [(); 3].map(|()| fresh_url(server));
    produce(&airports, 1, &data.airports);
    sea(&["stream", "create", &flights, "--shards", "4"]).output_for("").text();
    sea(&["stream", "create", &output]).output_for("").text();
    let start = |until: &str| {
        let disk = tempfile::tempdir().unwrap();
        let url = format!(
            "{flights}?group={group}&guarantee=exactly-once&lease=2s&idle=1h&state_dir={}{until}",
            disk.path().display()
        );
        (daily_delays(&url, &airports, &output).start(), disk)
    };
    let written = || sea(&["stream", "describe", &output, "--json"]).output_for("").text();

    let kills = std::env::var("KILLS").map_or(4, |kills| kills.parse().unwrap());
    let (lines, mut random) =
        (data.flights.split_inclusive('\n').collect::<Vec<_>>(), fastrand::Rng::with_seed(1));
    let mut instances = [start(""), start("")];
    for part in lines.chunks(lines.len().div_ceil(kills)) {
        let before = written();
        produce(&flights, 4, &part.concat());
        // Half the kills strike while the new flights are arriving, and half once output has begun.
        if random.bool() {
            wait_until(|| written() != before);
        }
        std::thread::sleep(Duration::from_millis(random.u64(..60)));
        let victim = &mut instances[random.usize(..2)];
        assert!(!victim.0.has_ended(), "{}", victim.0.stderr());
        *victim = start("");
    }
    drop(instances);
    for (instance, _disk) in [start("&until=end"), start("&until=end")] {
        instance.finish().text();
    }
    assert_exact(&read(&output), &data);
}
