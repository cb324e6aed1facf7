//! A second application beside the scene's, with the kinds of row that came with release 0.10.

use std::{collections::BTreeMap, time::Duration};

use sea_streamer::{
    BoxError, CancellationToken, ConsumerOptions, Guarantee, Message, codec::Text, topology::*,
};

use super::scene::{inputs, send_all};
use crate::support::*;

/// Emits all of a user's clicks so far, and how many they are.
struct Recall {
    clicks: MapState<String, ()>,
    arrivals: ListState<String>,
}

impl Step<String> for Recall {
    type State = ();
    type Output = String;

    fn on_record(
        &self,
        click: Option<String>,
        keyed: &mut Keyed<(), String>,
    ) -> Result<(), BoxError> {
        let click = click.unwrap();
        self.clicks.insert(keyed, &click, ())?;
        self.arrivals.push(keyed, click)?;
        let clicks = self.clicks.range(keyed, .., 10)?.into_iter().map(|(click, ())| click);
        let line = format!("{} {}", clicks.collect::<String>(), self.arrivals.len(keyed)?);
        keyed.emit(line);
        Ok(())
    }
}

fn topology(server: &str) -> Topology {
    let (topology, seconds) = (Topology::new(), Duration::from_secs);
    let [clicks, views] = inputs(&topology, server);
    let write = |name: &'static str, results: Stream<String>| {
        let line = move |meta: &Meta, value| {
            let start = meta.window().map(|window| window.start().as_millis() / 1000);
            format!("{name} {} {start:?}={value}", meta.key_text())
        };
        results.map_with(line).to(format!("{server}/rows"), Text);
    };
    let count = |name, counts: &Stream<u64>| write(name, counts.map(|count| count.to_string()));
    let hopping = Windows::hopping(seconds(120), seconds(60)).emit_on_close();
    count("hop", &clicks.windowed(hopping).count("hops"));
    let retained = Windows::tumbling(seconds(60)).retain(seconds(600)).emit_on_close();
    count("kept", &clicks.windowed(retained).count("kept"));
    count("first", &clicks.deduplicate("seen", seconds(600)).count("firsts").to_stream());

    let pair = |click, view: String| format!("{click}+{view}");
    let versions = views.to_versioned_table("versions", seconds(600));
    let sorted = clicks.sort_within("sorted", seconds(30));
    let joined = sorted.join_as_of(&versions, pair);
    write("then", joined.key_by(|pair| pair.clone()));

    let [last_clicks, last_views] = [clicks.to_table("clicks"), views.to_table("views")];
    let foreign = last_clicks.join_foreign("foreign", &last_views, |_| "cyd", pair);
    write("foreign", foreign.to_stream());
    let rank = |click: &String| u64::MAX - click[4..].parse::<u64>().unwrap();
    let earliest = last_clicks.top("earliest", 2, |_| "all", rank);
    write("top", earliest.to_stream().map(|clicks| clicks.concat()));

    let century = seconds(100 * 365 * 86_400);
    let recalled = clicks.process_with("recall", |setup| Recall {
        clicks: setup.map("all"),
        arrivals: setup.expiring_list("arrivals", century),
    });
    write("recall", recalled);
    topology
}

/// Works through what the scene has sent so far.
pub(super) async fn work(server: &str, is_last: bool) {
    let disk = tempfile::tempdir().unwrap();
    let application =
        Application::new(&topology(server)).group("tables").guarantee(Guarantee::ExactlyOnce);
    let application =
        application.state_dir(disk.path()).finish(is_last).shutdown_on(CancellationToken::new());
    soon(application.run()).await.unwrap();
}

/// The updates on the way there depend on how tasks interleave.
fn last_values(results: &[Message]) -> BTreeMap<&str, &str> {
    texts(results).into_iter().filter_map(|line| line.split_once('=')).collect()
}

/// The results must end as those of one run over all the input.
pub(super) async fn finish(fixture: &Fixture, server: &str) {
    work(server, true).await;
    let mut driver = TestDriver::new(&topology(server)).unwrap();
    send_all(&mut driver);
    let (expected, results) = (
        driver.receive("rows").unwrap(),
        fixture.read_to_end("rows", ConsumerOptions::new()).await,
    );
    let results = last_values(&results);
    assert_eq!(results, last_values(&expected));
    for (spanning_both_halves, value) in [
        ("hop ann Some(0)", "3"),
        ("kept ann Some(60)", "2"),
        ("first ann None", "1"),
        ("then ann:78+ann:76 None", "ann:78+ann:76"),
        ("foreign bob None", "bob:200+cyd:400"),
        ("recall ann None", "ann:10ann:400ann:70ann:78 4"),
    ] {
        assert_eq!(results.get(spanning_both_halves), Some(&value), "{results:#?}");
    }
}
