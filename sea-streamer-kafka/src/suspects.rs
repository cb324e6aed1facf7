//! Which records a broker is likely to refuse.
//!
//! A broker refuses a whole batch for one record, and takes the batches behind it. So a suspect is sent
//! alone, and the broker still has the last word.

use std::collections::HashMap;

use sea_streamer_types::{Record, ShardId, StreamName, Timestamp};

use crate::topics::Described;

/// Kafka 4's `message.timestamp.after.max.ms`, for a topic whose settings may not be read.
const STOCK_LIMIT_AHEAD: u64 = 3_600_000;
/// For clocks that differ, and for the time that a record waits to be sent.
const MARGIN: u64 = 120_000;
const REMEMBERED_TOPICS: usize = 100_000;

#[derive(Default)]
pub(crate) struct Suspects(HashMap<StreamName, Rules>);

#[derive(Clone, Copy)]
struct Rules {
    /// The milliseconds before and after now within which a timestamp is safe.
    safe: [i64; 2],
    needs_key: bool,
}

impl Rules {
    fn new(limits: [Option<u64>; 2], needs_key: bool) -> Self {
        let safe = |limit: u64| (limit - MARGIN.min(limit / 2)).min(1 << 60) as i64;
        Self { safe: limits.map(|limit| safe(limit.unwrap_or(u64::MAX))), needs_key }
    }

    fn suspect(&self, record: &Record, now: i64) -> bool {
        let safe = now - self.safe[0]..=now + self.safe[1];
        record.timestamp().is_some_and(|time| !safe.contains(&time.as_millis()))
            || self.needs_key && record.key().is_none()
    }
}

impl Suspects {
    pub(crate) fn learn(&mut self, topic: &StreamName, described: &Described) {
        if self.0.len() >= REMEMBERED_TOPICS {
            self.0.clear();
        }
        let rules = match described {
            Described::Known(it) => Rules::new(it.timestamp_limits(), it.compacts()),
            Described::Withheld(_) => Rules::new([None, Some(STOCK_LIMIT_AHEAD)], false),
        };
        self.0.insert(topic.clone(), rules);
    }

    /// The place of the first.
    pub(crate) fn find(&self, records: &[(ShardId, Record)]) -> Option<usize> {
        let (now, mut before) = (Timestamp::now().as_millis(), 0);
        for run in records.chunk_by(|a, b| a.0.stream() == b.0.stream()) {
            if let Some(rules) = self.0.get(run[0].0.stream())
                && let Some(place) = run.iter().position(|(_, record)| rules.suspect(record, now))
            {
                return Some(before + place);
            }
            before += run.len();
        }
        None
    }
}
