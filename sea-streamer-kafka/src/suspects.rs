//! Which records a broker is likely to refuse.
//!
//! A broker refuses a whole batch for one record, and takes the batches behind it. So a suspect is sent
//! alone, and the broker still has the last word.

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sea_streamer_types::{
    Error, ErrorKind, Record, Result, ShardId, StreamName, Timestamp, backend::Written,
};

use crate::topics::Described;

/// Kafka 4's `message.timestamp.after.max.ms`, for a topic whose settings may not be read.
const STOCK_LIMIT_AHEAD: u64 = 3_600_000;
/// For clocks that differ, and for the time that a record waits to be sent.
const MARGIN: u64 = 120_000;
const REMEMBERED_TOPICS: usize = 100_000;
const REFUSAL_HOLDS_FOR: Duration = Duration::from_secs(10);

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

/// The timestamps that brokers have just refused. A refused transaction costs a new producer, and the search
/// for its bad record would otherwise meet a dozen more.
#[derive(Default)]
pub(crate) struct Refusals(Mutex<Vec<Refusal>>);

struct Refusal {
    topic: StreamName,
    times: RangeInclusive<i64>,
    error: Error,
    at: Instant,
}

impl Refusals {
    /// If a topic's refused suspects all lie on one side of now, the furthest was surely among the causes.
    pub(crate) fn learn(
        &self,
        suspects: &Suspects,
        records: &[(ShardId, Record)],
        written: &Written,
    ) {
        let now = Timestamp::now().as_millis();
        let mut refused = HashMap::<_, (&Error, Vec<_>)>::new();
        for ((shard, record), result) in records.iter().zip(written) {
            if let Err(error) = result
                && error.is_bad_record()
                && error.kind() == ErrorKind::InvalidData
                && let Some(rules) = suspects.0.get(shard.stream())
                && rules.suspect(record, now)
            {
                let time =
                    record.timestamp().filter(|_| !rules.needs_key || record.key().is_some());
                refused
                    .entry(shard.stream())
                    .or_insert((error, Vec::new()))
                    .1
                    .push(time.map(|it| it.as_millis()));
            }
        }
        for (topic, (error, times)) in refused {
            let times = match (times.iter().min(), times.iter().max()) {
                (Some(&Some(first)), Some(&Some(last))) if first > now => last..=i64::MAX,
                (Some(&Some(first)), Some(&Some(last))) if last < now => i64::MIN..=first,
                _ => continue,
            };
            self.0.lock().push(Refusal {
                topic: topic.clone(),
                times,
                error: error.clone(),
                at: Instant::now(),
            });
        }
    }

    pub(crate) fn check(&self, records: &[(ShardId, Record)]) -> Result<()> {
        let mut refusals = self.0.lock();
        refusals.retain(|refusal| refusal.at.elapsed() < REFUSAL_HOLDS_FOR);
        let applies = |Refusal { topic, times, .. }: &&Refusal| {
            let is_within = |record: &Record| {
                record.timestamp().is_some_and(|it| times.contains(&it.as_millis()))
            };
            records.iter().any(|(shard, record)| shard.stream() == topic && is_within(record))
        };
        refusals.iter().find(applies).map_or(Ok(()), |refusal| Err(refusal.error.clone()))
    }
}
