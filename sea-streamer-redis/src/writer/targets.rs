//! The keys that a batch goes to, and its records as commands or as a script's arguments.

use std::collections::HashMap;

use sea_streamer_types::{Error, ErrorKind, Record, ShardId, backend::Written};

use crate::{
    Redis, RedisOptions,
    entry::{Encoder, RESERVED_FIELD, spelt_out},
    plain::Fields,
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
    options: &'a RedisOptions,
    records: &'a [(ShardId, Record)],
    /// Each record's target.
    places: Vec<usize>,
}

impl<'a> Targets<'a> {
    /// Lua, for the entries that start at `ARGV[first]`. Each is its key's number, its payload and the reserved
    /// field. Or else it is that number, its ID, and `#` with how many names and values follow.
    ///
    /// `append` writes them through `call`, and returns their IDs.
    pub(crate) const APPEND: &'static str = "
local present = {}
local function append(first, call)
  local ids, field, i = {}, ARGV[first], first + 2
  while i <= #ARGV do
    local key, extras = KEYS[tonumber(ARGV[i])], ARGV[i + 2]
    if extras == '' then
      ids[#ids + 1] = call('XADD', key, '*', field, ARGV[i + 1])
    elseif string.byte(extras) == 35 then
      local count = tonumber(string.sub(extras, 2))
      ids[#ids + 1] = present[i] and ARGV[i + 1] or call('XADD', key, ARGV[i + 1], unpack(ARGV, i + 3, i + 2 + count))
      i = i + count
    else
      ids[#ids + 1] = call('XADD', key, '*', field, ARGV[i + 1], 'sea-streamer', extras)
    end
    i = i + 3
  end
  return ids
end";

    /// Lua that follows [`APPEND`](Self::APPEND). `clash` comes before any write. It is an error if an entry
    /// with an ID of its own neither fits nor is there already, as after a crash.
    pub(crate) const CLASH: &'static str = "
local function is_after(a, b)
  local a_time, a_count = string.match(a, '(%d+)-(%d+)')
  local b_time, b_count = string.match(b, '(%d+)-(%d+)')
  if a_time == b_time then a_time, b_time = a_count, b_count end
  return #a_time > #b_time or #a_time == #b_time and a_time > b_time
end
local function clash(first)
  if ARGV[first + 1] == '0' then return nil end
  local tops, i = {}, first + 2
  while i <= #ARGV do
    local key, id = KEYS[tonumber(ARGV[i])], ARGV[i + 1]
    local count = string.byte(ARGV[i + 2]) == 35 and tonumber(string.sub(ARGV[i + 2], 2)) or 0
    if count > 0 and id ~= '*' then
      local info = not tops[key] and redis.call('XINFO', 'STREAM', key) or {}
      for j = 1, #info, 2 do
        if info[j] == 'last-generated-id' then tops[key] = info[j + 1] end
      end
      if is_after(id, tops[key]) then
        tops[key] = id
      else
        local found = redis.call('XRANGE', key, id, id)[1]
        present[i] = found and #found[2] == count
        for j = 1, count do present[i] = present[i] and found[2][j] == ARGV[i + 2 + j] end
        if not present[i] then
          return {err = 'ERR a mirror cannot write the ID ' .. id .. ' to ' .. key .. ', which has other entries up to '
            .. tops[key] .. '; give it a stream of its own'}
        end
      end
    end
    i = i + 3 + count
  end
end";

    pub(crate) fn of(redis: &'a Redis, records: &'a [(ShardId, Record)]) -> Self {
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
        Self { all, options: &redis.server.options, records, places }
    }

    /// Whether some entries bring their IDs, which only a script can check.
    pub(super) fn has_own_ids(&self) -> bool {
        self.records.iter().any(|(_, record)| record.original().is_some())
    }

    /// A record that cannot be spelt out has been refused on its way here.
    #[inline]
    fn spelt_out(&self, place: usize) -> Option<(&'a [u8], Fields<'a>)> {
        let (shard, record) = &self.records[place];
        spelt_out(self.options, shard.stream(), record).ok()?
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
        for (place, ((_, record), &target)) in self.records.iter().zip(&self.places).enumerate() {
            let Target { key, slot, .. } = &self.all[target];
            if let Some((id, fields)) = self.spelt_out(place) {
                let all =
                    [b"XADD", key.as_bytes(), id].into_iter().chain(fields.iter().map(|it| &**it));
                pipeline.whole(*slot, &all.collect::<Vec<_>>());
                continue;
            }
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
        pipeline.arg((encoder.field(), self.has_own_ids()));
        for record in records {
            if let Some((id, fields)) = self.spelt_out(record) {
                pipeline.arg((key_of(self.places[record]), id, format!("#{}", fields.len())));
                fields.iter().for_each(|field| _ = pipeline.arg(&**field));
                continue;
            }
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
