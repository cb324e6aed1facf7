//! Typed keys, typed tests, and the everyday operators.

use std::sync::{Arc, Mutex};

use sea_streamer::{codec::*, topology::*, *};
use serde::{Deserialize, Serialize};

use super::{at, ms, shown, text};
use crate::{support::*, years::on_site};

fn numbers(topology: &Topology, name: &str) -> Stream<i64> {
    topology.stream(Source::new(format!("stdio:///{name}"), Json))
}

fn typed(key: impl IntoKey, value: i64, time: i64) -> TypedRecord<i64> {
    TypedRecord::new(value).with_key(key).with_timestamp(Timestamp::from_millis(time))
}

#[test]
fn numbers_tuples_and_serde_types_are_keys() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Parity {
        is_even: bool,
    }
    let topology = Topology::new();
    let numbers = numbers(&topology, "in");
    let names = topology.table("names", text("stdio:///names"));
    numbers.key_by(|n| *n as u8).join(&names, |_, name| name).to("stdio:///named", Text);
    let pairs = numbers.key_by_with(|meta, n| (meta.key_text().into_owned(), n % 2)).count("pairs");
    pairs
        .map_with(|(key, _): (String, u8), count| format!("{key}{count}"))
        .to("stdio:///pairs", Text);
    numbers
        .key_by(|n| JsonKey(Parity { is_even: n % 2 == 0 }))
        .count("parities")
        .to("stdio:///parities", Json);

    let mut driver = TestDriver::new(&topology).unwrap();
    driver.send("names", at("7", "seven", 0)).unwrap();
    [7, 8, 9].into_iter().for_each(|n| driver.send_typed("in", typed("a", n, n)).unwrap());
    assert_eq!(driver.receive_pairs::<u64, String>("named").unwrap(), [(7, Some("seven".into()))]);
    assert_eq!(
        shown(&driver.receive("pairs").unwrap()),
        [r#"["a",1] a1 7"#, r#"["a",0] a1 8"#, r#"["a",1] a2 9"#]
    );
    assert_eq!(driver.get_by("pairs", ("a", 1)).unwrap(), Some(2_u64));
    let last = driver.receive_pairs::<JsonKey<Parity>, u64>("parities").unwrap().pop();
    assert_eq!(last, Some((JsonKey(Parity { is_even: false }), Some(2))));

    let error = driver.send_typed("in", TypedRecord::new("7")).unwrap_err().to_string();
    assert!(error.contains("its values are of i64, not &str"), "{error}");
}

#[test]
fn a_key_of_another_type_fails_its_record() {
    let topology = Topology::new();
    numbers(&topology, "in").with_key::<u32>().to("stdio:///out", Json);
    let mut driver = TestDriver::new(&topology).unwrap();
    driver.send("in", at("7", "1", 0)).unwrap();
    assert_eq!(shown(&driver.receive("out").unwrap()), ["7 [7,1] 0"]);
    let error = driver.send("in", at("x", "1", 0)).unwrap_err().to_string();
    assert!(error.contains("message 1 of") && error.contains("the key \"x\" is no u32"), "{error}");
}

#[test]
fn javas_longs_are_read_joined_and_placed_as_java_does() {
    on_site(&kafka_url(), 3, async |site| {
        for stream in ["names", "out"] {
            site.fixture
                .create_stream(&site.name(stream), StreamOptions::new().shards(3))
                .await
                .unwrap();
        }
        let time = Timestamp::now();
        let names = (-5..15).map(|id| {
            Record::new(format!("name {id}")).with_key(id.to_string()).with_timestamp(time)
        });
        site.fixture.send(&site.name("names"), names).await;
        let longs = (-5..15_i64).map(|id| Record::new("1").with_key(&id.to_be_bytes()));
        site.fixture
            .send(&site.name("in"), longs.chain([Record::new("1").with_key("short")]))
            .await;

        let topology = Topology::new();
        let names = topology.table("names", text(site.url("names")));
        let joined = topology.stream(site.numbers().key_codec(Long)).join(&names, |_, name| name);
        joined.to_sink(Sink::new(site.url("out"), Text).key_codec(Long));
        let summary = site.application(&topology).on_failure(OnFailure::Skip).run().await.unwrap();
        assert_eq!((summary.emitted, summary.skipped), (20, 1));
        assert!(site.fixture.log().contains("Java's Long has 8 bytes, not 5"));
        for message in site.read("out").await {
            let key = message.key().unwrap();
            assert_eq!(
                message.text().unwrap(),
                format!("name {}", i64::from_be_bytes(key.try_into().unwrap()))
            );
            assert_eq!(message.shard(), shard_for_key(key, 3));
        }
    });
}

#[test]
fn values_are_parsed_dropped_seen_and_dated() {
    let (topology, seen) = (Topology::new(), Arc::new(Mutex::new(Vec::new())));
    let noted = seen.clone();
    topology
        .stream(text("stdio:///in"))
        .try_map(|text| text.parse::<i64>())
        .filter_map(|n| (n > 0).then_some(2 * n))
        .inspect(move |meta, n| noted.lock().unwrap().push((meta.key_text().into_owned(), *n)))
        .timestamp(|_, n| Timestamp::from_millis(*n))
        .to("stdio:///out", Json);
    let mut driver = TestDriver::new(&topology).unwrap();
    for record in [at("a", "4", 1), at("b", "-4", 1), Record::tombstone().with_key("c")] {
        driver.send("in", record).unwrap();
    }
    assert_eq!(shown(&driver.receive("out").unwrap()), ["a 8 8", "c - 0"]);
    assert_eq!(*seen.lock().unwrap(), [("a".to_owned(), 8)]);
    let error = driver.send("in", at("a", "four", 1)).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Handler && format!("{error:#}").contains("invalid digit"),
        "{error:#}"
    );
}

#[test]
fn a_repeat_is_dropped_until_its_time_is_up_and_then_forgotten() {
    let topology = Topology::new();
    numbers(&topology, "in").deduplicate("seen", ms(10)).to("stdio:///out", Json);
    let mut driver = TestDriver::new(&topology).unwrap();
    for (key, time) in
        [("a", 0), ("a", 9), ("b", 9), ("a", 10), ("b", 2), ("c", 1), ("c", 1), ("b", 18)]
    {
        driver.send_typed("in", typed(key, 0, time)).unwrap();
    }
    assert_eq!(shown(&driver.receive("out").unwrap()), ["a 0 0", "b 0 9", "a 0 10", "c 0 1"]);
    driver.finish().unwrap();
    assert_eq!(driver.range::<()>("seen", b"", None, 9).unwrap().len(), 3);
    driver.advance_event_time(Timestamp::from_millis(20)).unwrap();
    assert_eq!(driver.range::<()>("seen", b"", None, 9).unwrap().len(), 0);
}

#[test]
fn each_top_equals_sorting() {
    let topology = Topology::new();
    let numbers = numbers(&topology, "in");
    let all = numbers.key_by(|_| "all");
    _ = all.top("ever", 3, |n| *n);
    let windows = all.windowed(Windows::hopping(ms(20), ms(10)).retain(ms(1000)));
    _ = (windows.top("window", 3, |n| *n), windows.top_with_ties("ties", 3, |n| *n));
    _ = numbers.to_table("rows").top("now", 3, |n| n % 2, |n| *n);

    let (mut driver, mut random) =
        (TestDriver::new(&topology).unwrap(), fastrand::Rng::with_seed(1));
    let (mut sent, mut rows) = (Vec::new(), std::collections::HashMap::new());
    let top = |values: &mut dyn Iterator<Item = i64>, with_ties: bool| {
        let mut values: Vec<_> = values.collect();
        values.sort_by(|a, b| b.cmp(a));
        let third = values.get(2).copied().filter(|_| with_ties);
        values.truncate(third.map_or(3, |third| values.partition_point(|n| *n >= third)));
        values
    };
    for time in 0..300 {
        let (key, value) = (random.u8(..9), random.i64(0..12));
        if random.u8(..4) == 0 {
            rows.remove(&key);
            driver.send_typed("in", TypedRecord::<i64>::tombstone().with_key(key)).unwrap();
        } else {
            rows.insert(key, value);
            sent.push((time, value));
            driver.send_typed("in", typed(key, value, time)).unwrap();
        }
        for parity in 0..2 {
            let expected = top(&mut rows.values().copied().filter(|n| n % 2 == parity), false);
            assert_eq!(
                driver.get_by("now", parity).unwrap(),
                Some(expected).filter(|top| !top.is_empty())
            );
        }
    }
    assert_eq!(
        driver.get("ever", "all").unwrap(),
        Some(top(&mut sent.iter().map(|it| it.1), false))
    );
    for (store, with_ties) in [("window", false), ("ties", true)] {
        let windows = driver
            .windows::<Vec<i64>>(
                store,
                "all",
                Timestamp::from_millis(0)..Timestamp::from_millis(300),
            )
            .unwrap();
        assert_eq!(windows.len(), 30);
        for (window, found) in windows {
            let times = window.start().as_millis()..window.end().as_millis();
            assert_eq!(
                found,
                top(&mut sent.iter().filter(|it| times.contains(&it.0)).map(|it| it.1), with_ties)
            );
        }
    }
}

#[test]
fn a_busy_row_that_outgrows_its_server_fails_just_the_records_that_overfill_it() {
    on_site(&kafka_url(), 1, async |site| {
        let topology = Topology::new();
        let grow = |text: String, size| text + &"x".repeat(size as usize);
        let sizes = topology.stream(site.numbers()).aggregate("texts", String::new(), grow);
        sizes.map(|text| text.len()).to(site.url("out"), Json);
        let receipts = site.send("a=1 a=1 a=1 a=2000000 a=1 b=1").await;
        site.application(&topology).on_failure(site.dead_letters()).run().await.unwrap();
        assert_eq!(site.all("out").await, "a=1 a=2 a=3 a=4 b=1");
        assert_eq!(site.rejected().await, [site.named(&receipts[3])]);
    });
}
