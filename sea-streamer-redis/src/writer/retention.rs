//! Applies a stream's limits, which Redis knows nothing of, along with each write.

use std::collections::HashMap;

use sea_streamer_types::{StreamName, StreamOptions};

use super::Targets;
use crate::{layout::limits, wire::Pipeline};

/// ARGV: the greatest age in milliseconds, bytes and messages, each 0 for no limit; the most bytes to remove.
///
/// Sizes are measured, because one large entry throws any average off, and `MEMORY USAGE` extrapolates
/// from the oldest entries unless it is told to visit all. What an entry takes in memory is known only
/// roughly, so a large excess is removed by halves. The newest entry always stays.
const RETAIN: &str = "
local age, bytes, count, effort = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
if age > 0 then
  local now = redis.call('TIME')
  local oldest = now[1] * 1000 + math.floor(now[2] / 1000) - age
  redis.call('XTRIM', KEYS[1], 'MINID', string.format('%.0f', math.max(oldest, 0)))
end
if count > 0 then redis.call('XTRIM', KEYS[1], 'MAXLEN', ARGV[3]) end
while bytes > 0 and effort > 0 do
  local excess = (redis.call('MEMORY', 'USAGE', KEYS[1], 'SAMPLES', 0) or 0) - bytes
  local keep, is_near, from = redis.call('XLEN', KEYS[1]), excess <= bytes / 16, '-'
  if excess <= 0 or keep <= 1 then return end
  local goal = is_near and excess or excess / 2
  while goal > 0 and effort > 0 and keep > 1 do
    for _, entry in ipairs(redis.call('XRANGE', KEYS[1], from, '+', 'COUNT', 20)) do
      if goal <= 0 or keep <= 1 then break end
      local size = 8
      for _, part in ipairs(entry[2]) do size = size + #part end
      goal, effort, keep, from = goal - size, effort - size, keep - 1, '(' .. entry[1]
    end
  end
  redis.call('XTRIM', KEYS[1], 'MAXLEN', string.format('%.0f', keep))
  if is_near then return end
end";

/// Measuring visits the whole shard, so it is done once for each such part of the limit that is written.
const MEASURES_PER_LIMIT: u64 = 64;
const MOST_UNMEASURED: u64 = 8 << 20;

#[derive(Default)]
pub(crate) struct Retention(HashMap<StreamName, Limited>);

struct Limited {
    options: StreamOptions,
    /// The bytes written to each shard since it was measured.
    unmeasured: HashMap<u32, u64>,
}

impl Retention {
    pub(super) fn learn(&mut self, stream: &StreamName, options: StreamOptions) {
        if limits(&options).iter().all(|(_, limit)| limit.is_none()) {
            self.0.remove(stream);
        } else if self.0.get(stream).is_none_or(|known| known.options != options) {
            self.0.insert(stream.clone(), Limited { options, unmeasured: HashMap::new() });
        }
    }

    /// Adds the commands for the keys that a batch goes to.
    pub(crate) fn apply(&mut self, pipeline: &mut Pipeline, targets: &Targets<'_>) {
        if self.0.is_empty() {
            return;
        }
        for (target, written) in targets.all.iter().zip(targets.sizes()) {
            let Some(limited) = self.0.get_mut(target.shard.stream()) else { continue };
            let [age, bytes, count] = limits(&limited.options).map(|(_, limit)| limit.unwrap_or(0));
            let interval = (bytes / MEASURES_PER_LIMIT).min(MOST_UNMEASURED);
            // With a random start, many producers that each write little also do their share.
            let unmeasured = limited.unmeasured.entry(target.shard.index());
            let unmeasured = unmeasured.or_insert_with(|| fastrand::u64(..=interval));
            *unmeasured += written;
            let mut effort = 0;
            if bytes > 0 && *unmeasured >= interval {
                effort = 2 * (std::mem::take(unmeasured) + MOST_UNMEASURED);
            }
            if [age, count, effort] != [0; 3] {
                pipeline.eval(RETAIN, &[&target.key]).arg((age, bytes, count, effort));
            }
        }
    }
}
