//! What an application meets in years: bad records, deployments, more shards, and a move.

mod bad_records;
mod growth;
mod lifetime;
mod retries;
mod stored_state;
mod upgrades;

use std::{collections::BTreeMap, time::Duration};

use sea_streamer::{codec::*, topology::*, *};
use sea_streamer_testkit::eventually;

use crate::support::*;

/// Streams and a group whose names no other test has, on one server.
pub(crate) struct Site<'a> {
    pub(crate) fixture: &'a Fixture,
    pub(crate) server: &'a str,
    pub(crate) group: String,
    disk: tempfile::TempDir,
}

pub(crate) fn on_site(server: &str, shards: u32, test: impl AsyncFnOnce(&Site<'_>)) {
    with(server, async |fixture| {
        let site =
            Site { fixture, server, group: unique_name("app"), disk: tempfile::tempdir().unwrap() };
        fixture.create_stream(&site.name("in"), StreamOptions::new().shards(shards)).await.unwrap();
        test(&site).await;
    });
}

impl Site<'_> {
    pub(crate) fn name(&self, stream: &str) -> String {
        format!("{}-{stream}", self.group)
    }

    /// Options may follow the stream's name.
    pub(crate) fn url(&self, stream: &str) -> String {
        format!("{}/{}", self.server, self.name(stream))
    }

    pub(crate) fn numbers(&self) -> Source<i64> {
        Source::new(self.url("in"), Json)
    }

    /// It runs to the end of its input.
    pub(crate) fn application(&self, topology: &Topology) -> Application {
        Application::new(topology)
            .group(&self.group)
            .guarantee(Guarantee::ExactlyOnce)
            .input_options(ConsumerOptions::new().until(Until::End))
            .settle(Duration::ZERO)
            .state_dir(self.disk.path())
            .shutdown_on(CancellationToken::new())
    }

    pub(crate) fn dead_letters(&self) -> OnFailure {
        OnFailure::DeadLetter(self.url("dead"))
    }

    pub(crate) async fn run(&self, topology: &Topology) -> Summary {
        self.application(topology).run().await.unwrap()
    }

    pub(crate) async fn refusal(&self, topology: &Topology) -> String {
        self.application(topology).run().await.unwrap_err().to_string()
    }

    /// Sends each `KEY=VALUE`.
    pub(crate) async fn send(&self, pairs: &str) -> Vec<Receipt> {
        self.fixture.send(&self.name("in"), pairs.split(' ').map(record)).await
    }

    pub(crate) async fn read(&self, stream: &str) -> Vec<Message> {
        self.fixture.read_to_end(&self.name(stream), ConsumerOptions::new()).await
    }

    /// Each message as `KEY=VALUE`, in order for each key.
    pub(crate) async fn all(&self, stream: &str) -> String {
        let mut messages = self.read(stream).await;
        messages.sort_by_key(key_of);
        messages.iter().map(pair).collect::<Vec<_>>().join(" ")
    }

    /// Each key's last message as `KEY=VALUE`.
    pub(crate) async fn last(&self, stream: &str) -> String {
        let last: BTreeMap<_, _> =
            self.read(stream).await.iter().map(|it| (key_of(it), pair(it))).collect();
        Vec::from_iter(last.into_values()).join(" ")
    }

    /// What the dead letters name as their origins.
    pub(crate) async fn rejected(&self) -> Vec<String> {
        let origin = |letter: &Message| {
            let [stream, shard, sequence] = ["stream", "shard", "sequence"]
                .map(|part| header(letter, &format!("origin.{part}")));
            format!("message {sequence} of shard {shard} of {stream:?}")
        };
        self.read("dead").await.iter().map(origin).collect()
    }

    pub(crate) fn named(&self, receipt: &Receipt) -> String {
        format!(
            "message {} of shard {} of {:?}",
            receipt.sequence().unwrap(),
            receipt.shard(),
            self.name("in")
        )
    }

    pub(crate) async fn grow(&self, stream: &str, shards: u32) {
        self.fixture
            .alter_stream(&self.name(stream), StreamChanges::new().shards(shards))
            .await
            .unwrap();
    }

    pub(crate) fn state(&self, arguments: &[&str]) -> std::process::Command {
        sea(&[&["state", arguments[0], self.server, "--group", &self.group], &arguments[1..]]
            .concat())
    }

    /// Sums the input for each key, into `out`.
    fn summing(&self) -> Topology {
        let topology = Topology::new();
        topology.stream(self.numbers()).reduce("sums", |a, b| a + b).to(self.url("out"), Json);
        topology
    }
}

fn record(pair: &str) -> Record {
    let (key, value) = pair.split_once('=').unwrap();
    Record::new(value).with_key(key)
}

fn key_of(message: &Message) -> String {
    String::from_utf8_lossy(message.key().unwrap_or_default()).into_owned()
}

fn pair(message: &Message) -> String {
    format!("{}={}", key_of(message), String::from_utf8_lossy(message.payload().unwrap_or(b"-")))
}

fn header(message: &Message, name: &str) -> String {
    String::from_utf8_lossy(message.header(&format!("sea-streamer.{name}")).unwrap_or_default())
        .into()
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in: {text}");
}
