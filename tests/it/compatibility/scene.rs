//! The work whose first half is in the fixtures, and whose second half must follow on from it.

use std::time::Duration;

use sea_streamer::{
    BoxError, CancellationToken, ConsumerOptions, Guarantee, Header, Message, Processor, Record,
    StreamOptions, Timestamp,
    codec::{Json, Text},
    topology::*,
};

use crate::support::*;

/// Each is a user and a second.
const CLICKS: [&[&str]; 2] = [
    &["ann:10", "bob:15", "ann:70", "cyd:72", "bob:75"],
    &["ann:78", "bob:200", "cyd:400", "ann:400"],
];
const VIEWS: [&[&str]; 2] = [&["ann:12", "cyd:74", "ann:76"], &["bob:80", "cyd:400", "ann:401"]];
const MAX_BYTES: u64 = 1 << 30;

pub(super) fn awkward_records() -> Vec<Record> {
    let headers = [
        Header::new("a", Some("1".into())),
        Header::new("a", None),
        Header::new("é |", Some(vec![0xff, 0].into())),
    ];
    [
        Record::new("plain"),
        Record::new(""),
        Record::tombstone().with_key("gone"),
        Record::new(b"\xff\n\0").with_key(b"\xfe ]").with_headers(headers),
    ]
    .map(|record| record.with_timestamp(Timestamp::from_millis(1_640_995_200_123)))
    .into()
}

pub(super) fn assert_awkward(messages: &[Message]) {
    assert_eq!(messages.iter().map(Record::from).collect::<Vec<_>>(), awkward_records());
}

/// Reminds a user of their last click, 70 seconds after their first.
struct Remind;

impl Step<String> for Remind {
    type State = String;
    type Output = String;

    fn on_record(
        &self,
        click: Option<String>,
        keyed: &mut Keyed<String, String>,
    ) -> Result<(), BoxError> {
        if std::mem::replace(&mut keyed.state, click).is_none() {
            keyed.set_timer(Timer::Event(Timestamp::from_millis(
                keyed.meta().timestamp().as_millis() + 70_000,
            )));
        }
        Ok(())
    }

    fn on_timer(&self, _: Timer, keyed: &mut Keyed<String, String>) -> Result<(), BoxError> {
        keyed.state.take().into_iter().for_each(|click| keyed.emit(click));
        Ok(())
    }
}

/// The clicks and the views, by user.
pub(super) fn inputs(topology: &Topology, server: &str) -> [Stream<String>; 2] {
    ["clicks", "views"].map(|name| {
        let time = |text: &String| Timestamp::from_millis(text[4..].parse::<i64>().unwrap() * 1000);
        let source = Source::new(format!("{server}/{name}?until=end"), Text).timestamp(time);
        topology.stream(source).key_by(|text| text[..3].to_owned())
    })
}

/// It has every kind of row that release 0.9 stored.
fn topology(server: &str) -> Topology {
    let (topology, seconds) = (Topology::new(), Duration::from_secs);
    let [clicks, views] = inputs(&topology, server);
    let write = |name: &'static str, results: &Stream<String>| {
        let line = move |meta: &Meta, value| {
            format!("{name} {} {:?} {value}", meta.key_text(), meta.window().map(Window::start))
        };
        results.map_with(line).to(format!("{server}/results"), Json);
    };
    let count = |name, counts: &Stream<u64>| write(name, &counts.map(|count| count.to_string()));
    count("total", &clicks.count("totals").to_stream());
    count(
        "minute",
        &clicks.windowed(Windows::tumbling(seconds(60)).emit_on_close()).count("minutes"),
    );
    count("burst", &clicks.windowed(Windows::sliding(seconds(10)).emit_on_close()).count("bursts"));
    count("session", &clicks.sessions(seconds(30)).emit_on_close().count("sessions"));
    let window = JoinWindow::new(seconds(10), seconds(10));
    write("pair", &clicks.join_within("pairs", &views, window, |click, view| click + "+" + &view));
    write("reminder", &clicks.process("reminders", Remind));
    topology
}

async fn work(fixture: &Fixture, server: &str, half: usize) {
    fixture.send("clicks", CLICKS[half].iter().map(|&text| Record::new(text))).await;
    fixture.send("views", VIEWS[half].iter().map(|&text| Record::new(text))).await;
    let disk = tempfile::tempdir().unwrap();
    let application =
        Application::new(&topology(server)).group("app").guarantee(Guarantee::ExactlyOnce);
    soon(
        application
            .state_dir(disk.path())
            .finish(half == 1)
            .shutdown_on(CancellationToken::new())
            .run(),
    )
    .await
    .unwrap();

    let copier = Processor::new()
        .input(format!("{server}/clicks?until=end&group=copier"))
        .output(format!("{server}/copies"));
    let copying = copier
        .guarantee(Guarantee::ExactlyOnce)
        .shutdown_on(CancellationToken::new())
        .run(async |click, out| {
            out.send(click);
            Ok(())
        });
    assert_eq!(soon(copying).await.unwrap().processed, CLICKS[half].len() as u64);
}

pub(super) async fn begin(fixture: &Fixture, server: &str, shards: u32) {
    for stream in ["clicks", "views"] {
        fixture.create_stream(stream, StreamOptions::new().shards(shards)).await.unwrap();
    }
    fixture.create_stream("awkward", StreamOptions::new().max_bytes(MAX_BYTES)).await.unwrap();
    fixture.send("awkward", awkward_records()).await;
    let mut reader = fixture.reader("awkward", ConsumerOptions::new().group("readers")).await;
    let first = soon(reader.next()).await.unwrap().unwrap();
    reader.ack(&first);
    reader.close().await.unwrap();
    work(fixture, server, 0).await;
}

/// For what a server keeps in a format of ours.
pub(super) async fn check_options_and_groups(fixture: &Fixture) {
    assert_eq!(
        fixture.describe_stream("awkward").await.unwrap().options.max_bytes,
        Some(MAX_BYTES)
    );
    assert_eq!(fixture.describe_stream("clicks").await.unwrap().shards.len(), 2);
    assert_eq!(
        fixture.read_to_end("awkward", ConsumerOptions::new().group("readers")).await.len(),
        3
    );
    let refusal = fixture.delete_group("copier").await.unwrap_err();
    assert!(refusal.to_string().contains("exactly-once"), "{refusal}");
}

/// Both halves, in order of time, and then the end.
pub(super) fn send_all(driver: &mut TestDriver) {
    let labelled = |stream, halves: [&[&'static str]; 2]| {
        halves.concat().into_iter().map(move |text| (stream, text))
    };
    let mut inputs: Vec<_> = labelled("clicks", CLICKS).chain(labelled("views", VIEWS)).collect();
    inputs.sort_by_key(|(_, text)| text[4..].parse::<u32>().unwrap());
    inputs.into_iter().for_each(|(stream, text)| driver.send(stream, text).unwrap());
    driver.finish().unwrap();
}

/// The results must be those of one run over all the input.
pub(super) async fn finish(fixture: &Fixture, server: &str) {
    assert_awkward(&fixture.read_to_end("awkward", ConsumerOptions::new()).await);
    work(fixture, server, 1).await;
    let sorted = |mut texts: Vec<&str>| {
        texts.sort();
        texts.join("\n")
    };
    let copies = fixture.read_to_end("copies", ConsumerOptions::new()).await;
    assert_eq!(sorted(texts(&copies)), sorted(CLICKS.concat()));

    let mut driver = TestDriver::new(&topology(server)).unwrap();
    send_all(&mut driver);
    let results = sorted(texts(&fixture.read_to_end("results", ConsumerOptions::new()).await));
    assert_eq!(results, sorted(texts(&driver.receive("results").unwrap())));
    for spanning_both_halves in ["total ann None 4", "bob:75+bob:80", "reminder ann None ann:78"] {
        assert!(results.contains(spanning_both_halves), "{results}");
    }
}
