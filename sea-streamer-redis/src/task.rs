//! Transactions. Each is one script, which readers see all or nothing of.

use std::{collections::HashSet, sync::LazyLock};

use bytes::Bytes;
use sea_streamer_types::{
    Error, ErrorKind, Record, Result, Row, ShardId, StreamName,
    backend::{REMEMBERED_VERSIONS, TaskStore, Writer, WriterSettings, async_trait},
};

use crate::{
    Redis, keys,
    layout::shard_keys,
    slot::{self, Slot},
    wire::{Confirm, Pipeline, Reply},
    writer::{RedisWriter, Targets, answer, gone},
};

/// Returns the format version and the number of commits. ARGV: the new holder.
const OPEN: &str = "
local version = tonumber(redis.call('HGET', KEYS[1], 'version') or 1)
if version == 1 then redis.call('HSET', KEYS[1], 'version', 1, 'holder', ARGV[1]) end
return {version, redis.call('HGET', KEYS[1], 'commits') or 0}";

/// A page of key, version and value, of about a mebibyte at most. ARGV: the version before it.
const ROWS: &str = "
local found = redis.call('ZRANGEBYSCORE', KEYS[3], '(' .. ARGV[1], '+inf', 'WITHSCORES', 'LIMIT', 0, 1000)
local rows, bytes = {}, 0
for i = 1, #found, 2 do
  local value = redis.call('HGET', KEYS[2], found[i])
  rows[#rows + 1] = {found[i], found[i + 1], value}
  bytes = bytes + #found[i] + (value and #value or 0)
  if bytes > 1048576 then break end
end
return rows";

/// KEYS: the task's three, then the streams'. ARGV: the holder, the commits that it knows of, the
/// number of changes, and a digit for each stream that is 1 if it is new to this holder; for each change
/// its key, 1 or 0 for set or delete, and value; then the entries.
///
/// A script does not roll back, so all that could fail is checked first: the holder, each key's
/// type, room for more IDs, and permissions. A lack of memory stops only a script's first write.
/// `XINFO STREAM` copies the first entry, however large, so only a new or empty stream is asked for it.
static COMMIT: LazyLock<String> = LazyLock::new(|| {
    format!("local REMEMBERED = {REMEMBERED_VERSIONS}{}{CHECK_AND_COMMIT}", Targets::APPEND)
});
const CHECK_AND_COMMIT: &str = "
if redis.call('HGET', KEYS[1], 'holder') ~= ARGV[1] then return {'fenced', 0} end
if (redis.call('HGET', KEYS[1], 'commits') or '0') ~= ARGV[2] then return {'behind', 0} end
local version = tonumber(redis.call('HGET', KEYS[1], 'last') or 0)
redis.call('HLEN', KEYS[2])
redis.call('ZCARD', KEYS[3])
local function need(...)
  if not redis.acl_check_cmd(...) then
    error({err = 'NOPERM this user may not run ' .. table.concat({...}, ' ', 1, 2)})
  end
end
need('HSET', KEYS[1], 'f', 'v')
need('HSET', KEYS[2], 'f', 'v')
need('HDEL', KEYS[2], 'f')
need('HEXISTS', KEYS[2], 'f')
need('ZRANGEBYSCORE', KEYS[3], '0', '0')
need('ZADD', KEYS[3], '1', 'f')
need('ZREM', KEYS[3], 'f')
for i = 4, #KEYS do
  if redis.call('EXISTS', KEYS[i]) == 0 then return {'gone', 0} end
  need('XADD', KEYS[i], '*', 'f', 'v')
  if #redis.call('XRANGE', KEYS[i], '18446744073709551615', '+', 'COUNT', 1) > 0 then return {'exhausted', 0} end
  local is_unseen = string.sub(ARGV[4], i - 3, i - 3) == '1' or redis.call('XLEN', KEYS[i]) == 0
  local info = is_unseen and redis.call('XINFO', 'STREAM', KEYS[i]) or {}
  for j = 1, #info, 2 do
    if info[j] == 'last-generated-id' and string.find(info[j + 1], '^18446744073709551615%-') then
      return {'exhausted', 0}
    end
  end
end

local changes = tonumber(ARGV[3])
redis.call('HSET', KEYS[1], 'last', string.format('%.0f', version + changes), 'commits', string.format('%.0f', ARGV[2] + 1))
local swept = tonumber(redis.call('HGET', KEYS[1], 'swept') or 0)
if version - REMEMBERED > swept then
  local old = string.format('%.0f', version - REMEMBERED)
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', KEYS[3], string.format('(%.0f', swept), old)) do
    if redis.call('HEXISTS', KEYS[2], key) == 0 then
      redis.call('ZREM', KEYS[3], key)
      redis.call('HSET', KEYS[1], 'horizon', old)
    end
  end
  redis.call('HSET', KEYS[1], 'swept', old)
end
for i = 5, 4 + 3 * changes, 3 do
  version = version + 1
  if ARGV[i + 1] == '1' then
    redis.call('HSET', KEYS[2], ARGV[i], ARGV[i + 2])
  else
    redis.call('HDEL', KEYS[2], ARGV[i])
  end
  redis.call('ZADD', KEYS[3], string.format('%.0f', version), ARGV[i])
end
append(5 + 3 * changes, redis.call)
return {'committed', version}";

pub(crate) struct RedisTask {
    writer: RedisWriter,
    keys: [String; 3],
    holder: String,
    /// A server that knows of fewer has lost some, and what follows them must not be written.
    commits: u64,
    /// The keys that it has written to.
    written: HashSet<String>,
}

impl Redis {
    /// In a cluster, the one slot that all shards of these streams are in.
    pub(crate) async fn home_of(
        &self,
        streams: &[(StreamName, Option<u32>)],
    ) -> Result<Option<Slot>> {
        let mut first: Option<String> = None;
        for (stream, expected) in streams.iter().filter(|_| self.server.has_slots()) {
            let recorded = self.layout(stream, *expected).await?.and_then(|layout| layout.shards);
            let keys = match recorded.or(*expected) {
                Some(shards @ 2..) => shard_keys(stream, shards),
                _ => vec![stream.to_string()],
            };
            for key in keys {
                let first = first.get_or_insert_with(|| key.clone());
                if slot::of(first) != slot::of(&key) {
                    return Err(
                        self.across_slots(format!("{first:?} and {key:?} are in two"), stream)
                    );
                }
            }
        }
        Ok(first.as_deref().map(slot::of))
    }

    fn across_slots(&self, problem: String, stream: &StreamName) -> Error {
        let message = format!(
            "in a Redis cluster a transaction keeps to one slot, but {problem}; give the name of \
             every stream that it writes the same hash tag, as in {{shop}}orders and {{shop}}invoices"
        );
        self.server.address.error(ErrorKind::Unsupported, message).with_stream(stream)
    }
}

impl RedisTask {
    pub(crate) async fn open(
        redis: Redis,
        application: &str,
        task: &str,
        settings: &WriterSettings,
    ) -> Result<Self> {
        let keys = keys::task(application, task, redis.home_of(&settings.streams).await?);
        let holder = settings.producer.clone();
        let mut open = Pipeline::confirming(Confirm::Writes);
        let [version, commits] =
            redis.durable.one(open.eval(OPEN, &keys[..1]).arg(&holder)).await?.tuple()?;
        match (version.number()?, commits.number()) {
            (1, commits) => Ok(Self {
                commits: commits?,
                writer: RedisWriter::unguarded(redis),
                keys,
                holder,
                written: HashSet::new(),
            }),
            (version, _) => {
                let message =
                    format!("task {task:?} has format version {version}; upgrade this program");
                Err(redis.server.address.error(ErrorKind::Unsupported, message))
            }
        }
    }
}

#[async_trait]
impl TaskStore for RedisTask {
    fn writer(&mut self) -> &mut dyn Writer {
        &mut self.writer
    }

    async fn rows_after(&mut self, version: u64) -> Result<Vec<Row>> {
        let row = |row: Reply| {
            let [key, version, value] = row.tuple()?;
            let value = (!value.is_nil()).then(|| value.bytes()).transpose()?;
            Ok(Row::new(key.bytes()?, value, version.number()?))
        };
        let page =
            self.writer.link.one(Pipeline::new().eval(ROWS, &self.keys).arg(version)).await?;
        page.list()?.map(row).collect()
    }

    async fn horizon(&mut self) -> Result<u64> {
        let horizon = self
            .writer
            .link
            .one(Pipeline::new().cmd("HGET").key(&self.keys[0]).arg("horizon"))
            .await?;
        if horizon.is_nil() { Ok(0) } else { horizon.number() }
    }

    async fn commit(
        &mut self,
        records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<Option<u64>> {
        let (redis, home) = (self.writer.redis.clone(), slot::of(&self.keys[0]));
        let targets = Targets::of(&redis, &records);
        if let Some(stray) =
            targets.all.iter().find(|target| redis.server.has_slots() && target.slot != home)
        {
            let problem = format!(
                "{:?} is not in that of the streams that the task was opened for",
                stray.key
            );
            return Err(redis.across_slots(problem, stray.shard.stream()));
        }

        let keys: Vec<_> = self.keys.iter().map(String::as_str).chain(targets.keys()).collect();
        let mut pipeline = Pipeline::confirming(Confirm::Writes);
        let is_new = |key: &&str| !self.written.contains(*key);
        let digits: String =
            targets.keys().map(|key| if is_new(&key) { '1' } else { '0' }).collect();
        let new_keys: Vec<_> = targets.keys().filter(is_new).map(str::to_owned).collect();
        pipeline.eval(&COMMIT, &keys).arg((&self.holder, self.commits, changes.len(), digits));
        for (key, value) in &changes {
            pipeline.arg((&key[..], value.is_some(), value.as_deref().unwrap_or_default()));
        }
        targets.script_arguments(
            &mut pipeline,
            &mut self.writer.encoder,
            0..records.len(),
            |target| 4 + target,
        );
        self.writer.retention.apply(&mut pipeline, &targets);
        // The pipeline has a copy, and these may hold on to large replies.
        drop(keys);
        drop(targets);
        drop(records);

        let mut replies = answer(self.writer.link.start(pipeline).await?, 1, false).await?;
        let [verdict, version] = replies.pop().unwrap_or_default().tuple()?;
        let address = &redis.server.address;
        match verdict.text()?.as_str() {
            "committed" => {
                self.commits += 1;
                self.written.extend(new_keys);
                Ok(Some(version.number()?).filter(|_| !changes.is_empty()))
            }
            "fenced" => Err(address.fenced()),
            "behind" => {
                let message =
                    "Redis has lost this task's latest commits, in a failover or a restart";
                Err(address.error(ErrorKind::OutcomeUnknown, message))
            }
            "gone" => Err(gone()),
            _ => Err(address.error(ErrorKind::Backend, "a stream has used up its entry IDs")),
        }
    }
}
