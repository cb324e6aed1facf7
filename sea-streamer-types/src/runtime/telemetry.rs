//! The metrics. Handles are made when something is opened, and do nothing if there is no recorder then.

use std::{
    collections::{BTreeSet, HashMap},
    sync::atomic::{AtomicU64, Ordering},
};

pub use metrics::{Counter, Histogram};
use metrics::{Gauge, Label};
use parking_lot::Mutex;

use crate::{Error, ShardId, StreamName};

const REMEMBERED_STREAMS: usize = 10_000;
const STREAMS_IN_A_LABEL: usize = 8;

/// Names and values.
pub type Labels<'a> = [(&'static str, &'a str)];

/// A metric's name and meaning.
#[derive(Debug)]
pub struct Metric {
    /// The name that recorders see.
    pub name: &'static str,
    /// What it measures.
    pub help: &'static str,
}

macro_rules! metrics {
    ($($constant:ident $name:literal $help:literal)*) => {
        $(
            #[doc = $help]
            pub const $constant: Metric = Metric { name: concat!("sea_streamer_", $name), help: $help };
        )*
        /// Every metric.
        pub const ALL: &[Metric] = &[$($constant),*];
    };
}

metrics! {
    SENT "sent_messages_total" "Messages that a server has confirmed"
    SENT_BYTES "sent_bytes_total" "Their keys, headers and payloads"
    SEND_TIME "send_seconds" "From a batch's first send to its answer"
    SEND_BUFFER "send_buffer_bytes" "Unconfirmed messages, as counted against buffer="
    RECEIVED "received_messages_total" "Messages given to the program"
    RECEIVED_BYTES "received_bytes_total" "Their keys, headers and payloads"
    PREFETCHED "prefetched_bytes" "Messages read ahead, as counted against prefetch="
    UNACKED "unacked_messages" "Messages as counted against max_unacked="
    LAG "lag_messages" "Messages from this instance's position to the shard's end"
    COMMIT_TIME "commit_seconds" "Storing positions, or committing a transaction"
    RETRIES "retries_total" "Failures that are retried"
    ERRORS "errors_total" "Failures that reach the program"
    HANDLER_TIME "handler_seconds" "One call of a handler with its retries, or one turn of a topology's task"
    IN_FLIGHT "in_flight_messages" "Messages as counted against max_in_flight"
    PROCESSED "processed_messages_total" "Input messages that succeeded, and whose output is written"
    SKIPPED "skipped_messages_total" "Input messages that failed and were skipped, or lacked a key"
    DEAD_LETTERED "dead_lettered_messages_total" "Input messages that went to the dead-letter stream"
    LATE "late_messages_total" "Messages that came too late for a window"
    WATERMARK "watermark_milliseconds" "A task's event time, since 1970"
    WATERMARK_HELD_BY "watermark_held_by_shard" "The shard of this input that holds the task's event time back"
    RESTORING "restoring_tasks" "Tasks that are loading their state"
    RESTORED "restored_rows_total" "Rows of state read from its server"
}

fn owned(labels: &Labels<'_>) -> Vec<Label> {
    let label = |&(name, value): &(&'static str, &str)| {
        Label::new(name, if name == "stream" { stream_label(value) } else { value }.to_owned())
    };
    labels.iter().map(label).collect()
}

/// A recorder keeps every series for good, and stdin can name any number of streams. So those after the
/// first few thousand share a label.
fn stream_label(stream: &str) -> &str {
    static LABELLED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut labelled = LABELLED.lock();
    if labelled.len() < REMEMBERED_STREAMS {
        labelled.insert(stream.to_owned());
    }
    if stream.is_empty() || labelled.contains(stream) { stream } else { "..." }
}

impl Metric {
    /// For a metric that only rises.
    pub fn counter(&self, labels: &Labels<'_>) -> Counter {
        metrics::describe_counter!(self.name, self.help);
        metrics::counter!(self.name, owned(labels))
    }

    /// For durations.
    pub fn histogram(&self, labels: &Labels<'_>) -> Histogram {
        metrics::describe_histogram!(self.name, metrics::Unit::Seconds, self.help);
        metrics::histogram!(self.name, owned(labels))
    }

    /// For a metric that rises and falls.
    pub fn level(&self, labels: &Labels<'_>) -> Level {
        metrics::describe_gauge!(self.name, self.help);
        let level =
            Level { gauge: metrics::gauge!(self.name, owned(labels)), share: AtomicU64::new(0) };
        level.gauge.increment(0);
        level
    }

    /// For a metric that has one holder, and may have no value.
    pub fn reading(&self, labels: &Labels<'_>) -> Reading {
        metrics::describe_gauge!(self.name, self.help);
        let reading = Reading(metrics::gauge!(self.name, owned(labels)));
        reading.set(None);
        reading
    }

    /// For [`RETRIES`] and [`ERRORS`].
    pub fn count_error(&self, operation: &str, error: &Error) {
        let (kind, server) = (format!("{:?}", error.kind()), error.server().unwrap_or_default());
        let stream = error.stream().map_or("", StreamName::as_str);
        self.counter(&[
            ("server", server),
            ("stream", stream),
            ("operation", operation),
            ("kind", &kind),
        ])
        .increment(1);
    }
}

/// A gauge that is NaN while it has no value, and once its holder has gone.
#[derive(Debug)]
pub struct Reading(Gauge);

impl Reading {
    /// Replaces the value.
    pub fn set(&self, value: Option<f64>) {
        self.0.set(value.unwrap_or(f64::NAN));
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.set(None);
    }
}

/// One holder's share of a gauge. Shares add up, and end with their holders.
#[derive(Debug)]
pub struct Level {
    gauge: Gauge,
    share: AtomicU64,
}

impl Level {
    /// [`LAG`] in one shard.
    pub fn of_lag(server: &str, shard: &ShardId, group: &str) -> Self {
        let (stream, index) = (shard.stream().as_str(), shard.index().to_string());
        LAG.level(&[("server", server), ("stream", stream), ("shard", &index), ("group", group)])
    }

    /// Replaces the share.
    pub fn set(&self, share: u64) {
        self.gauge.increment(share as f64 - self.share.swap(share, Ordering::Relaxed) as f64);
    }
}

impl Drop for Level {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Counts messages and their bytes by stream.
#[derive(Debug)]
pub struct Traffic {
    metrics: [Metric; 2],
    labels: Vec<(&'static str, String)>,
    last: Option<(StreamName, [Counter; 2])>,
    others: HashMap<StreamName, [Counter; 2]>,
}

impl Traffic {
    pub(crate) fn sent(server: &str) -> Self {
        Self::new([SENT, SENT_BYTES], &[("server", server)])
    }

    /// For what a program is given.
    pub fn received(server: &str, group: &str) -> Self {
        Self::new([RECEIVED, RECEIVED_BYTES], &[("server", server), ("group", group)])
    }

    fn new(metrics: [Metric; 2], labels: &Labels<'_>) -> Self {
        let labels = labels.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        Self { metrics, labels, last: None, others: HashMap::new() }
    }

    /// Counts messages, each given as its stream and size.
    #[inline]
    pub fn count<'a>(&mut self, messages: impl IntoIterator<Item = (&'a StreamName, usize)>) {
        let mut messages = messages.into_iter();
        let Some((mut stream, mut bytes)) = messages.next() else { return };
        let mut count = 1;
        for (next, size) in messages {
            if next != stream {
                self.add(stream, count, bytes);
                (stream, count, bytes) = (next, 0, 0);
            }
            (count, bytes) = (count + 1, bytes + size);
        }
        self.add(stream, count, bytes);
    }

    pub(crate) fn add(&mut self, stream: &StreamName, messages: usize, bytes: usize) {
        if self.last.as_ref().is_none_or(|(last, _)| last != stream) {
            let counters = self.others.remove(stream).unwrap_or_else(|| {
                let common = self.labels.iter().map(|(name, value)| (*name, value.as_str()));
                let labels: Vec<_> = common.chain([("stream", stream.as_str())]).collect();
                self.metrics.each_ref().map(|metric| metric.counter(&labels))
            });
            if self.others.len() >= REMEMBERED_STREAMS {
                self.others.clear();
            }
            self.others.extend(self.last.replace((stream.clone(), counters)));
        }
        if let Some((_, [count, size])) = &self.last {
            count.increment(messages as u64);
            size.increment(bytes as u64);
        }
    }
}

/// The first few names, for a label or a span.
pub(crate) fn listed(streams: &[StreamName]) -> String {
    let names = streams.iter().take(STREAMS_IN_A_LABEL).map(StreamName::as_str);
    names.chain((streams.len() > STREAMS_IN_A_LABEL).then_some("...")).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_so_many_streams_get_a_label_of_their_own() {
        let label = |number| owned(&[("stream", &format!("s{number}"))])[0].value().to_owned();
        let labels: BTreeSet<_> = (0..2 * REMEMBERED_STREAMS).map(label).collect();
        assert!(labels.len() <= REMEMBERED_STREAMS + 1, "{}", labels.len());
        assert_eq!([label(0), label(2 * REMEMBERED_STREAMS)], ["s0", "..."]);
    }
}
