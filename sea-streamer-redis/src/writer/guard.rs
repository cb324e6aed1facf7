//! Makes a retry safe: each batch records its number with its entries, and is written only if it is
//! the next in line. So it is written once and in order, even if a connection that we gave up on
//! delivers it late.
//!
//! The plain way is one script that checks and writes. A cluster gets one for each key, because a
//! single command is redirected as a whole. Passing entries through Lua is slow, though, so elsewhere
//! a large batch's first attempt is a transaction: the check runs between `WATCH` and `MULTI`, and
//! touches the watched key to make `EXEC` do nothing.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sea_streamer_types::{
    Error, ErrorKind, Result,
    backend::{Batch, WriterSettings, Written},
    internal::Distance,
};

use super::{Targets, gone, receipts};
use crate::{
    entry::Encoder,
    keys,
    net::Server,
    wire::{Pipeline, Reply},
};

/// KEYS: the producer's, then the streams'. ARGV: the batch, the last one that it need not wait
/// for, an expiry. Recent batches have a field each, so that `written` is never a guess.
///
/// A full server refuses a script only at its first write, and never for `PEXPIRE`. So that comes first,
/// or a batch that is out of turn could be left unstopped.
const CHECK: &str = "
local batch = tonumber(ARGV[1])
local recent = 'recent' .. batch % 32
local seen = redis.call('HMGET', KEYS[1], 'batch', recent)
local stored = tonumber(seen[1] or 0)
local last = math.max(stored, tonumber(ARGV[2]))
local verdict = seen[2] == ARGV[1] and 'written' or last >= batch and 'late' or last < batch - 1 and 'early' or 'go'
for i = 2, #KEYS do
  if verdict == 'go' and redis.call('TYPE', KEYS[i]).ok ~= 'stream' then verdict = 'gone' end
end
if verdict ~= 'go' then
  redis.call('PEXPIRE', KEYS[1], ARGV[3])
  redis.call('HINCRBY', KEYS[1], 'stopped', 1)
  redis.call('PEXPIRE', KEYS[1], ARGV[3])
  return {verdict, stored}
end";

static CHECK_ONLY: LazyLock<String> =
    LazyLock::new(|| format!("{CHECK} return {{verdict, stored}}"));

/// Redis hashes a script each time it gets one, so only entries with IDs of their own pay for checking those.
static CHECK_AND_WRITE: LazyLock<[String; 2]> = LazyLock::new(|| {
    let clash =
        format!("{}\nlocal refusal = clash(4)\nif refusal then return refusal end", Targets::CLASH);
    ["", &clash].map(|clash| {
        format!(
            "{CHECK}{}{clash}
redis.call('HSET', KEYS[1], 'version', 1, 'batch', ARGV[1], recent, ARGV[1])
redis.call('PEXPIRE', KEYS[1], ARGV[3])
return {{verdict, stored, append(4, redis.pcall)}}",
            Targets::APPEND
        )
    })
});

/// As in [`CHECK`]. It is more than can be under way at once.
const RECENT_BATCHES: u64 = 32;
const _: () = assert!(RECENT_BATCHES as usize > 2 * Distance::FARTHEST);

/// Up to this many records, one script costs less than a transaction's commands.
const FEW_RECORDS: usize = 8;
/// How much longer than any retry the producer's key is kept.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60);
const REMEMBERED_KEYS: usize = 100_000;

/// For each producer key, the last batch that got its receipts, and when.
type Confirmed = Arc<Mutex<HashMap<String, (u64, Instant)>>>;

pub(super) struct Guard {
    producer: String,
    expiry: Duration,
    has_slots: bool,
    newest: u64,
    /// In a cluster, the keys that the newest batch has records for.
    newest_keys: HashSet<String>,
    confirmed: Confirmed,
}

/// How to read the replies to one attempt.
pub(super) struct Guarded {
    number: u64,
    count: usize,
    parts: Vec<Part>,
    is_transaction: bool,
    confirmed: Confirmed,
}

/// The records that one producer key guards.
struct Part {
    key: String,
    /// Their places in the batch, unless they are all of it.
    records: Option<Vec<usize>>,
    /// The server must know of this batch, or it has lost it.
    known: u64,
}

impl Guard {
    pub(super) fn new(server: &Server, settings: &WriterSettings) -> Self {
        Self {
            producer: settings.producer.clone(),
            expiry: settings.delivery_timeout.saturating_add(EXPIRY_MARGIN),
            has_slots: server.has_slots(),
            newest: 0,
            newest_keys: HashSet::new(),
            confirmed: Confirmed::default(),
        }
    }

    fn expiry_millis(&self) -> u64 {
        self.expiry.as_millis().min(1 << 50) as u64
    }

    /// Adds commands that need the same permissions as a batch, and write nothing.
    pub(super) fn try_out(&self, pipeline: &mut Pipeline) {
        let key = keys::producer(&self.producer, None);
        pipeline.eval(&CHECK_ONLY, &[&key]).arg((1, 0, self.expiry_millis()));
        if !self.has_slots {
            pipeline.cmd("WATCH").key(&key).transaction(|_| {});
        }
    }

    fn part(&self, beside: Option<&str>, records: Option<Vec<usize>>) -> Part {
        let key = keys::producer(&self.producer, beside);
        let known = self.confirmed.lock().get(&key).copied();
        let known = known.filter(|(_, at)| at.elapsed() < self.expiry - EXPIRY_MARGIN / 2);
        Part { key, records, known: known.map_or(0, |(batch, _)| batch) }
    }

    pub(super) fn write(
        &mut self,
        pipeline: &mut Pipeline,
        batch: &Batch,
        targets: &Targets<'_>,
        encoder: &mut Encoder,
    ) -> Guarded {
        let (number, count, expiry) = (batch.number, batch.records().len(), self.expiry_millis());
        let is_first_attempt = number > self.newest;
        let has_own_ids = targets.has_own_ids();
        let is_transaction =
            is_first_attempt && !self.has_slots && count > FEW_RECORDS && !has_own_ids;
        let script = &CHECK_AND_WRITE[usize::from(has_own_ids)];
        let mut parts = Vec::new();
        if self.has_slots {
            for (key, records) in targets.keys().zip(targets.members()) {
                let settled =
                    if self.newest_keys.contains(key) { batch.settled } else { number - 1 };
                let part = self.part(Some(key), Some(records));
                pipeline.eval(script, &[part.key.as_str(), key]).arg((number, settled, expiry));
                targets.script_arguments(
                    pipeline,
                    encoder,
                    part.records.iter().flatten().copied(),
                    |_| 2,
                );
                parts.push(part);
            }
            if is_first_attempt {
                self.newest_keys = targets.keys().map(str::to_owned).collect();
            }
        } else {
            let part = self.part(None, None);
            let keys: Vec<_> = [part.key.as_str()].into_iter().chain(targets.keys()).collect();
            if is_transaction {
                pipeline.cmd("WATCH").key(&part.key);
                pipeline.eval(&CHECK_ONLY, &keys).arg((number, batch.settled, expiry));
                pipeline.transaction(|pipeline| {
                    pipeline.cmd("HSET").key(&part.key).arg(("version", 1, "batch", number));
                    pipeline.arg((format!("recent{}", number % RECENT_BATCHES), number));
                    pipeline.cmd("PEXPIRE").key(&part.key).arg(expiry);
                    targets.xadd_all(pipeline, encoder);
                });
            } else {
                pipeline.eval(script, &keys).arg((number, batch.settled, expiry));
                targets.script_arguments(pipeline, encoder, 0..count, |target| 2 + target);
            }
            parts.push(part);
        }
        self.newest = self.newest.max(number);
        Guarded { number, count, parts, is_transaction, confirmed: self.confirmed.clone() }
    }
}

impl Guarded {
    pub(super) fn outcome(self, mut replies: Vec<Reply>) -> Result<Written> {
        let exec = self.is_transaction.then(|| replies.pop().unwrap_or_default());
        let checks = replies.into_iter().skip(usize::from(self.is_transaction));
        let mut exec = exec.into_iter();
        let outcomes =
            self.parts.iter().zip(checks).map(|(part, check)| self.read(part, check, exec.next()));
        let mut outcomes: Vec<_> = outcomes.collect();
        if outcomes.len() == 1 {
            return outcomes.remove(0);
        }

        // A retry after `gone` picks shards afresh, which is safe only if no part was written.
        let failures: Vec<_> =
            outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).collect();
        let is_gone = |error: &&Error| error.kind() == ErrorKind::NotFound;
        if let Some(&cause) = failures.iter().find(|error| error.is_retryable() && !is_gone(error))
        {
            let unknown =
                Error::new(ErrorKind::OutcomeUnknown, "a part of a batch was not written");
            return Err(match failures.len() == outcomes.len() {
                true => cause.clone(),
                false => unknown.with_source(cause.to_string()).with_retryable(true),
            });
        }
        if failures.len() == outcomes.len() && failures.iter().all(is_gone) {
            return Err(gone());
        }
        let mut written = vec![Ok(None); self.count];
        for (part, outcome) in self.parts.iter().zip(outcomes) {
            let places = part.records.as_deref().unwrap_or_default();
            let results = outcome
                .unwrap_or_else(|error| vec![Err(error.with_retryable(false)); places.len()]);
            places.iter().zip(results).for_each(|(&place, result)| written[place] = result);
        }
        Ok(written)
    }

    fn read(&self, part: &Part, check: Reply, exec: Option<Reply>) -> Result<Written> {
        let count = part.records.as_ref().map_or(self.count, Vec::len);
        let check = check.tuple().and_then(|[verdict, stored, ids]| {
            self.warn_of_loss(part, stored.number()?);
            Ok((verdict.text()?, ids))
        });
        let written = match (check, exec) {
            (_, Some(exec)) if !exec.is_nil() && exec.error().is_none() => {
                receipts(exec.list()?.skip(2))
            }
            (Err(refusal), _) => return Err(refusal),
            (Ok((verdict, ids)), exec) => match (verdict.as_str(), exec) {
                ("go", None) => receipts(ids.list()?),
                ("written", _) => vec![Ok(None); count],
                ("gone", _) => return Err(gone()),
                ("late", _) => {
                    return Err(Error::new(
                        ErrorKind::Backend,
                        "a later batch was written first, so this one is not",
                    ));
                }
                (_, exec) => {
                    exec.map(Reply::ok).transpose()?;
                    return Err(Error::new(
                        ErrorKind::Unavailable,
                        "an earlier batch has to be written first",
                    ));
                }
            },
        };
        if written.len() != count {
            return Err(Error::new(
                ErrorKind::OutcomeUnknown,
                "Redis did not answer for every message",
            ));
        }
        let mut confirmed = self.confirmed.lock();
        if confirmed.len() >= REMEMBERED_KEYS {
            confirmed.clear();
        }
        confirmed.insert(part.key.clone(), (self.number, Instant::now()));
        Ok(written)
    }

    fn warn_of_loss(&self, part: &Part, stored: u64) {
        if stored < part.known && self.confirmed.lock().remove(&part.key).is_some() {
            tracing::error!(
                "Redis has lost messages that it had acknowledged, in a failover, a restart or a \
                 flush; wait_replicas= and the append-only file guard against that"
            );
        }
    }
}
