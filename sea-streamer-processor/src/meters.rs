//! A processor's or an application's metrics.

use sea_streamer_types::telemetry::{self, Counter, Histogram};

use crate::Summary;

#[derive(Clone)]
pub(crate) struct Meters {
    pub(crate) handler_time: Histogram,
    counters: [Counter; 5],
}

impl Meters {
    pub(crate) fn new(group: &str) -> Self {
        use telemetry::{DEAD_LETTERED, HANDLER_TIME, LATE, PROCESSED, RESTORED, SKIPPED};
        let labels = [("group", group)];
        let counted = [PROCESSED, SKIPPED, DEAD_LETTERED, LATE, RESTORED];
        Self {
            handler_time: HANDLER_TIME.histogram(&labels),
            counters: counted.map(|metric| metric.counter(&labels)),
        }
    }

    /// What is emitted is counted as it is sent.
    pub(crate) fn count(&self, done: Summary) {
        let counts = [done.processed, done.skipped, done.dead_lettered, done.late, done.restored];
        self.counters.iter().zip(counts).for_each(|(counter, count)| counter.increment(count));
    }
}

/// A run goes on after a loss and may never end, so the log is where it is reported first.
pub(crate) fn log_loss(error: &sea_streamer_types::Error) {
    let stream = error.stream().map(|stream| stream.as_str());
    tracing::error!(stream, shard = error.loss().map(|(shard, _)| shard.index()), "{error}");
}
