//! What has no counterpart to be compared with, in the test driver.

use sea_streamer::{
    BoxError, ErrorKind, Record, Timestamp,
    codec::{Json, Text},
    topology::*,
};

use super::{at, ms, shown, text};
use crate::support::*;

fn drive(build: impl FnOnce(&Topology, Stream<String>)) -> TestDriver {
    let topology = Topology::new();
    build(&topology, topology.stream(text("kafka://host/in")));
    TestDriver::new(&topology).unwrap()
}

fn feed(driver: &mut TestDriver, records: impl IntoIterator<Item = Record>) -> Vec<String> {
    records.into_iter().for_each(|record| driver.send("in", record).unwrap());
    shown(&driver.receive("out").unwrap())
}

#[test]
fn stateless_operators_keep_keys_times_headers_and_tombstones() {
    let mut driver = drive(|_, lines| {
        let words = lines.flat_map(|line| line.split(' ').map(str::to_owned).collect::<Vec<_>>());
        let (long, short) = words.filter(|word| word != "um").branch(|word| word.len() > 2);
        long.map(|word| word.to_uppercase())
            .merge(&short.key_by(String::clone))
            .to("stdio:///out", Text);
    });
    assert_eq!(
        feed(&mut driver, [at("k", "um to sea", 5), Record::tombstone()]),
        ["to to 5", "k SEA 5", "- - 0"]
    );
    driver.send("in", Record::new("sea").with_header("trace", "7")).unwrap();
    assert_eq!(driver.receive("out").unwrap()[0].header("trace"), Some(&b"7"[..]));
    assert_eq!(driver.receive("other").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn late_and_keyless_records_are_counted_and_closed_windows_are_deleted() {
    let mut driver = drive(|_, stream| {
        let counts = stream.windowed(Windows::tumbling(ms(10)).grace(ms(2))).count("counts");
        counts.late().to("stdio:///out", Text);
    });
    let open = |driver: &TestDriver| {
        let windows = driver.windows::<u64>(
            "counts",
            "k",
            Timestamp::from_millis(-100)..Timestamp::from_millis(100),
        );
        windows
            .unwrap()
            .iter()
            .map(|(window, count)| (window.start().as_millis(), *count))
            .collect::<Vec<_>>()
    };
    assert!(feed(&mut driver, [at("k", "a", -1), at("k", "b", 1)]).is_empty());
    assert_eq!(open(&driver), [(-10, 1), (0, 1)]);
    assert_eq!(
        feed(
            &mut driver,
            [
                at("k", "c", 11),
                at("k", "d", 9),
                at("k", "e", 12),
                at("k", "f", 9),
                "keyless".into()
            ]
        ),
        ["k f 9"]
    );
    assert_eq!(
        (open(&driver), driver.summary().late, driver.summary().skipped),
        (vec![(10, 2)], 1, 1)
    );
}

#[test]
fn what_a_closing_window_emits_is_on_time_for_the_next() {
    let mut driver = drive(|_, stream| {
        let counts =
            stream.windowed(Windows::tumbling(ms(10)).grace(ms(30)).emit_on_close()).count("small");
        let totals = counts.key_by(|_| "all").windowed(Windows::tumbling(ms(20)).emit_on_close());
        totals.reduce("large", |a, b| a + b).to("stdio:///out", Json);
    });
    assert_eq!(
        feed(&mut driver, [at("a", "", 1), at("b", "", 12), at("a", "", 25), at("a", "", 65)]),
        ["all@0..20 2 12"]
    );
    driver.finish().unwrap();
    assert_eq!(feed(&mut driver, []), ["all@20..40 1 25", "all@60..80 1 65"]);
    assert_eq!(driver.summary().late, 0);
}

#[test]
fn a_late_record_of_a_join_meets_only_partners_that_are_still_open() {
    let mut driver = drive(|topology, left| {
        let (right, near) =
            (topology.stream(text("stdio:///right")), JoinWindow::new(ms(10), ms(10)));
        left.left_join_within("join", &right, near, |a, b| a + &b.unwrap_or_default())
            .to("stdio:///out", Text);
    });
    for record in [at("k", "x", 100), at("k", "y", 108), at("j", "z", 115)] {
        driver.send("right", record).unwrap();
    }
    assert_eq!(feed(&mut driver, [at("k", "a", 105), at("k", "b", 50)]), ["k ay 108", "k b 50"]);
    assert_eq!(driver.summary().late, 2);
}

/// Emits a key's last value when the key has been quiet for 10 ms of event time, and every clock second.
struct Watchdog;

impl Step<String> for Watchdog {
    type State = (String, i64);
    type Output = String;

    fn on_record(
        &self,
        value: Option<String>,
        keyed: &mut Keyed<Self::State, String>,
    ) -> Result<(), BoxError> {
        let (due, clock) = (keyed.meta().timestamp().as_millis() + 10, keyed.clock().as_millis());
        match keyed.state.replace((value.ok_or("a tombstone")?, due)) {
            Some((_, earlier)) => keyed.cancel_timer(Timer::Event(Timestamp::from_millis(earlier))),
            None => keyed.set_timer(Timer::Clock(Timestamp::from_millis(clock + 1000))),
        }
        keyed.set_timer(Timer::Event(Timestamp::from_millis(due)));
        Ok(())
    }

    fn on_timer(
        &self,
        timer: Timer,
        keyed: &mut Keyed<Self::State, String>,
    ) -> Result<(), BoxError> {
        match (timer, keyed.state.clone()) {
            (Timer::Clock(time), Some((value, _))) => {
                keyed.emit(format!("still-{value}"));
                keyed.set_timer(Timer::Clock(Timestamp::from_millis(time.as_millis() + 1000)));
            }
            (Timer::Event(_), Some((value, _))) => {
                keyed.emit(value);
                keyed.state = None;
            }
            _ => {}
        }
        Ok(())
    }
}

#[test]
fn a_step_has_state_and_timers_on_both_clocks() {
    let mut driver =
        drive(|_, stream| stream.process("watchdog", Watchdog).to("stdio:///out", Text));
    assert_eq!(
        feed(&mut driver, [at("a", "1", 0), at("b", "2", 3), at("a", "3", 8), at("c", "4", 17)]),
        ["b 2 13"]
    );
    assert_eq!(driver.get::<(String, i64)>("watchdog", "a").unwrap(), Some(("3".into(), 18)));
    assert_eq!(
        driver.range::<(String, i64)>("watchdog", b"b", None, 9).unwrap(),
        [("c".into(), ("4".into(), 27))]
    );
    assert!(driver.get::<u64>("watchdog", "a").unwrap_err().to_string().contains("another type"));

    driver.advance_clock(ms(999)).unwrap();
    assert!(feed(&mut driver, []).is_empty());
    driver.advance_clock(ms(1001)).unwrap();
    assert_eq!(
        feed(&mut driver, []),
        ["a still-3 17", "c still-4 17", "a still-3 17", "c still-4 17"]
    );
    driver.finish().unwrap();
    assert_eq!(feed(&mut driver, []), ["a 3 18", "c 4 27"]);
    let error = driver.send("in", Record::tombstone().with_key("a")).unwrap_err();
    assert!(error.to_string().contains("\"watchdog\" failed: a tombstone"), "{error}");
}

#[test]
fn mistakes_are_named_before_anything_runs() {
    let refusal = |build: fn(&Stream<String>)| {
        let topology = Topology::new();
        build(&topology.stream(text("stdio:///in")));
        TestDriver::new(&topology).unwrap_err().to_string()
    };
    assert!(refusal(|stream| _ = stream.count("two words")).contains("is no name for a store"));
    assert!(
        refusal(|stream| _ = (stream.count("n"), stream.to_table("n")))
            .contains("more than one store")
    );
    assert!(refusal(|stream| _ = stream.windowed(Windows::tumbling(ms(0)))).contains("above zero"));
    assert!(
        refusal(|stream| _ = stream.windowed(Windows::hopping(ms(1), ms(2))))
            .contains("times its advance")
    );
    assert!(
        refusal(|stream| _ = stream.merge(&Topology::new().stream(text("stdio:///b"))))
            .contains("another topology")
    );
    assert!(
        refusal(|stream| _ = stream.join(&stream.key_by(String::clone).count("n"), |_, n| n))
            .contains("leads back")
    );
}

#[test]
fn a_topology_prints_itself_without_secrets() {
    let topology = Topology::new();
    let words = topology
        .stream(text("redis://:hunter2@host/in?state=redis://:hunter2@host"))
        .key_by(String::clone);
    words.to_table("last").to_stream().to("stdio:///out", Text);
    let expected = "stage 0\n  0: source redis://:***@host/in?state=***\n  1: key-by <- 0\n\
        stage 1\n  2: repartition \"last\" <- 1\n  3: table \"last\" <- 2\n  4: updates <- 3\n  5: output stdio:///out <- 4\n";
    assert_eq!(topology.to_string(), expected);
    let chart = topology.to_mermaid();
    assert!(
        chart.contains("n3[(\"table #34;last#34;\")]\n")
            && chart.ends_with("n4 --> n5\n")
            && !chart.contains("hunter2"),
        "{chart}"
    );
}

#[test]
fn word_count_runs_in_a_pipe() {
    let count = || {
        example("word_count", &["--input", "stdio:///in", "--output", "stdio:///out?format=raw"])
    };
    assert_eq!(
        count().output_for("To be,\nor not to be").text(),
        "to 1\nbe 1\nor 1\nnot 1\nto 2\nbe 2\n"
    );
    assert_eq!(
        count().output_for(b"fine\n\xff\n").failed_with("does not decode").stdout,
        b"fine 1\n"
    );
}
