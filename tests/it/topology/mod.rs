//! State, tables, windows and joins.

mod calls;
mod counts;
mod differential;
mod flights;
mod joins;
mod keys;
mod nexmark;
mod operators;
mod options;
mod queries;
mod state;
mod steps;
mod time;

use std::time::Duration;

use sea_streamer::{
    Message, Record, Timestamp,
    codec::Text,
    topology::{Application, Source, Topology},
};

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn text(url: impl Into<String>) -> Source<String> {
    Source::new(url, Text)
}

fn at(key: &str, value: &str, millis: i64) -> Record {
    Record::new(value).with_key(key).with_timestamp(Timestamp::from_millis(millis))
}

/// `KEY[@START..END] VALUE TIME`, with `-` for null.
fn show(message: &Message) -> String {
    let text = |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap_or(b"-").to_vec()).unwrap();
    let [start, end] =
        ["start", "end"].map(|edge| message.header(&format!("sea-streamer.window.{edge}")));
    let window = start.map_or(String::new(), |_| format!("@{}..{}", text(start), text(end)));
    format!(
        "{}{window} {} {}",
        text(message.key()),
        text(message.payload()),
        message.timestamp().as_millis()
    )
}

fn shown(messages: &[Message]) -> Vec<String> {
    messages.iter().map(show).collect()
}

/// An exactly-once application with a disk of its own, which leaves signals alone.
fn application(topology: &Topology, group: &str, disk: &tempfile::TempDir) -> Application {
    let application =
        Application::new(topology).group(group).guarantee(sea_streamer::Guarantee::ExactlyOnce);
    application.state_dir(disk.path()).shutdown_on(Default::default())
}
