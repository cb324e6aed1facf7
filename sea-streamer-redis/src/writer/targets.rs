//! The keys that a batch goes to, and its records as commands or as a script's arguments.

use std::collections::HashMap;

use sea_streamer_types::{Error, ErrorKind, Record, ShardId, backend::Written};

use crate::{
    Redis,
    entry::{Encoder, RESERVED_FIELD},
    slot::{self, Slot},
    wire::{Pipeline, Reply},
};

pub(crate) struct Target<'a> {
    pub(crate) shard: &'a ShardId,
    pub(crate) key: String,
    pub(crate) slot: Slot,
}

pub(crate) struct Targets<'a> {
    pub(crate) all: Vec<Target<'a>>,
    records: &'a [(ShardId, Record)],
    /// Each record's target.
    places: Vec<usize>,
}

impl<'a> Targets<'a> {
    /// Lua: appends the entries that start at `ARGV[first]` through `call`, and returns their IDs.
    pub(crate) const APPEND: &'static str = "
local function append(first, call)
  local ids, field = {}, ARGV[first]
  for i = first + 1, #ARGV, 3 do
    local key = KEYS[tonumber(ARGV[i])]
    if ARGV[i + 2] == '' then
      ids[#ids + 1] = call('XADD', key, '*', field, ARGV[i + 1])
    else
      ids[#ids + 1] = call('XADD', key, '*', field, ARGV[i + 1], 'sea-streamer', ARGV[i + 2])
    end
  end
  return ids
end";

    pub(crate) fn of(redis: &Redis, records: &'a [(ShardId, Record)]) -> Self {
        let (mut all, mut places) = (Vec::new(), Vec::with_capacity(records.len()));
        let mut by_stream = HashMap::<_, Vec<Option<usize>>>::new();
        for run in records.chunk_by(|a, b| a.0.stream() == b.0.stream()) {
            let by_index = by_stream.entry(run[0].0.stream()).or_default();
            for (shard, _) in run {
                let index = shard.index() as usize;
                by_index.resize(by_index.len().max(index + 1), None);
                places.push(*by_index[index].get_or_insert_with(|| {
                    let key = redis.key(shard);
                    all.push(Target { shard, slot: slot::of(&key), key });
                    all.len() - 1
                }));
            }
        }
        Self { all, records, places }
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.all.iter().map(|target| target.key.as_str())
    }

    /// The places in the batch of each target's records.
    pub(super) fn members(&self) -> Vec<Vec<usize>> {
        let mut members = vec![Vec::new(); self.all.len()];
        self.places.iter().enumerate().for_each(|(record, &target)| members[target].push(record));
        members
    }

    /// About how many bytes each target's records take on the server.
    pub(super) fn sizes(&self) -> Vec<u64> {
        let mut sizes = vec![0; self.all.len()];
        for ((_, record), &target) in self.records.iter().zip(&self.places) {
            sizes[target] += record.size() as u64 + 16;
        }
        sizes
    }

    pub(super) fn xadd_all(&self, pipeline: &mut Pipeline, encoder: &mut Encoder) {
        for ((_, record), &place) in self.records.iter().zip(&self.places) {
            let Target { key, slot, .. } = &self.all[place];
            let (field, payload, extras) = encoder.parts(record);
            let all =
                [b"XADD", key.as_bytes(), b"*", field, payload, RESERVED_FIELD.as_bytes(), extras];
            pipeline.whole(*slot, if extras.is_empty() { &all[..5] } else { &all });
        }
    }

    /// The arguments for [`APPEND`](Self::APPEND). `key_of` gives a target's number among the script's keys.
    pub(crate) fn script_arguments(
        &self,
        pipeline: &mut Pipeline,
        encoder: &mut Encoder,
        records: impl IntoIterator<Item = usize>,
        key_of: impl Fn(usize) -> usize,
    ) {
        pipeline.arg(encoder.field());
        for record in records {
            let (_, payload, extras) = encoder.parts(&self.records[record].1);
            pipeline.arg((key_of(self.places[record]), payload, extras));
        }
    }
}

pub(crate) fn gone() -> Error {
    Error::new(ErrorKind::NotFound, "a stream was deleted while being written").with_retryable(true)
}

pub(super) fn receipts(replies: impl IntoIterator<Item = Reply>) -> Written {
    replies.into_iter().map(|reply| reply.id().map(Some)).collect()
}
