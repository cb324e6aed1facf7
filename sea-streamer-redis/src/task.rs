//! Transactions. Each is one script, which readers see all or nothing of.

use std::{collections::HashSet, sync::LazyLock};

use sea_streamer_types::{
    Error, ErrorKind, Result, Row, StreamName,
    backend::{
        Committed, REMEMBERED_VERSIONS, SessionStore, TaskWrite, Writer, WriterSettings,
        async_trait,
    },
};
use tokio::sync::Mutex;

use crate::{
    Redis, keys,
    layout::shard_keys,
    net::Link,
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

/// KEYS: three for each task, then the streams'. ARGV: the number of tasks, and a digit for each stream that
/// is 1 if it is new to this session. Then for each task its holder, the commits that it knows of and the
/// number of its changes, with each change's key, 1 or 0 for set or delete, and value. Then the entries.
///
/// A script does not roll back, so all that could fail is checked first: the holder, each key's
/// type, room for more IDs, and permissions. A lack of memory stops only a script's first write.
/// `XINFO STREAM` copies the first entry, however large, so only a new or empty stream is asked for it.
static COMMIT: LazyLock<String> = LazyLock::new(|| {
    format!(
        "local REMEMBERED = {REMEMBERED_VERSIONS}{}{}{CHECK_AND_COMMIT}",
        Targets::APPEND,
        Targets::CLASH
    )
});
const CHECK_AND_COMMIT: &str = "
local function need(...)
  if not redis.acl_check_cmd(...) then
    error({err = 'NOPERM this user may not run ' .. table.concat({...}, ' ', 1, 2)})
  end
end
local tasks, at = {}, 3
for t = 1, tonumber(ARGV[1]) do
  local task, rows, versions = KEYS[3 * t - 2], KEYS[3 * t - 1], KEYS[3 * t]
  local found = redis.call('HMGET', task, 'holder', 'commits', 'last', 'swept')
  if found[1] ~= ARGV[at] then return {'fenced'} end
  if (found[2] or '0') ~= ARGV[at + 1] then return {'behind'} end
  redis.call('HLEN', rows)
  redis.call('ZCARD', versions)
  need('HSET', task, 'f', 'v')
  need('HSET', rows, 'f', 'v')
  need('HDEL', rows, 'f')
  need('HEXISTS', rows, 'f')
  need('ZRANGEBYSCORE', versions, '0', '0')
  need('ZADD', versions, '1', 'f')
  need('ZREM', versions, 'f')
  tasks[t] = {at, tonumber(found[3] or 0), tonumber(found[4] or 0)}
  at = at + 3 + 3 * tonumber(ARGV[at + 2])
end
for i = 3 * #tasks + 1, #KEYS do
  if redis.call('EXISTS', KEYS[i]) == 0 then return {'gone'} end
  need('XADD', KEYS[i], '*', 'f', 'v')
  if #redis.call('XRANGE', KEYS[i], '18446744073709551615', '+', 'COUNT', 1) > 0 then return {'exhausted'} end
  local place = i - 3 * #tasks
  local is_unseen = string.sub(ARGV[2], place, place) == '1' or redis.call('XLEN', KEYS[i]) == 0
  local info = is_unseen and redis.call('XINFO', 'STREAM', KEYS[i]) or {}
  for j = 1, #info, 2 do
    if info[j] == 'last-generated-id' and string.find(info[j + 1], '^18446744073709551615%-') then
      return {'exhausted'}
    end
  end
end
local refusal = clash(at)
if refusal then return refusal end

local reply = {'committed'}
for t = 1, #tasks do
  local task, rows, versions = KEYS[3 * t - 2], KEYS[3 * t - 1], KEYS[3 * t]
  local first, version, swept = unpack(tasks[t])
  local changes = tonumber(ARGV[first + 2])
  redis.call('HSET', task, 'last', string.format('%.0f', version + changes), 'commits', string.format('%.0f', ARGV[first + 1] + 1))
  if version - REMEMBERED > swept then
    local old = string.format('%.0f', version - REMEMBERED)
    for _, key in ipairs(redis.call('ZRANGEBYSCORE', versions, string.format('(%.0f', swept), old)) do
      if redis.call('HEXISTS', rows, key) == 0 then
        redis.call('ZREM', versions, key)
        redis.call('HSET', task, 'horizon', old)
      end
    end
    redis.call('HSET', task, 'swept', old)
  end
  for i = first + 3, first + 2 + 3 * changes, 3 do
    version = version + 1
    if ARGV[i + 1] == '1' then
      redis.call('HSET', rows, ARGV[i], ARGV[i + 2])
    else
      redis.call('HDEL', rows, ARGV[i])
    end
    redis.call('ZADD', versions, string.format('%.0f', version), ARGV[i])
  end
  reply[t + 1] = version
end
append(at, redis.call)
return reply";

/// A claim's revision is the number of its task's commits.
pub(crate) struct RedisSession {
    redis: Redis,
    application: String,
    /// In a cluster, the slot that the tasks are kept in.
    home: Option<Slot>,
    link: Link,
    /// With the keys that it has written to.
    writer: Mutex<(RedisWriter, HashSet<String>)>,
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
                Some(shards) if recorded.is_some() => self.keys_of(stream, shards),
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

impl RedisSession {
    pub(crate) async fn open(
        redis: Redis,
        application: &str,
        settings: &WriterSettings,
    ) -> Result<Self> {
        let home = redis.home_of(&settings.streams).await?;
        let writer = RedisWriter::unguarded(redis.clone());
        Ok(Self {
            redis,
            application: application.to_owned(),
            home,
            link: writer.link.clone(),
            writer: Mutex::new((writer, HashSet::new())),
        })
    }

    fn keys_of(&self, task: &str) -> [String; 3] {
        keys::task(&self.application, task, self.home)
    }

    /// The script's call, and the streams' keys that are new to this session.
    async fn transaction(&self, mut writes: Vec<TaskWrite>) -> Result<(Pipeline, Vec<String>)> {
        let task_keys: Vec<_> =
            writes.iter().flat_map(|write| self.keys_of(&write.claim.task)).collect();
        let mut records = Vec::new();
        writes.iter_mut().for_each(|write| records.append(&mut write.records));
        let targets = Targets::of(&self.redis, &records);
        let home =
            task_keys.first().filter(|_| self.redis.server.has_slots()).map(|key| slot::of(key));
        if let Some(stray) =
            targets.all.iter().find(|target| home.is_some_and(|home| target.slot != home))
        {
            let problem = format!(
                "{:?} is not in that of the streams that the task was opened for",
                stray.key
            );
            return Err(self.redis.across_slots(problem, stray.shard.stream()));
        }

        let (writer, written) = &mut *self.writer.lock().await;
        let keys: Vec<_> = task_keys.iter().map(String::as_str).chain(targets.keys()).collect();
        let is_new = |key: &&str| !written.contains(*key);
        let digits: String =
            targets.keys().map(|key| if is_new(&key) { '1' } else { '0' }).collect();
        let mut pipeline = Pipeline::confirming(Confirm::Writes);
        pipeline.eval(&COMMIT, &keys).arg((writes.len(), digits));
        for TaskWrite { claim, changes, .. } in &writes {
            pipeline.arg((&claim.holder, claim.revision, changes.len()));
            for (key, value) in changes {
                pipeline.arg((&key[..], value.is_some(), value.as_deref().unwrap_or_default()));
            }
        }
        let key_of = |target| task_keys.len() + 1 + target;
        targets.script_arguments(&mut pipeline, &mut writer.encoder, 0..records.len(), key_of);
        writer.retention.apply(&mut pipeline, &targets);
        Ok((pipeline, targets.keys().filter(is_new).map(str::to_owned).collect()))
    }
}

#[async_trait]
impl SessionStore for RedisSession {
    async fn claim(&self, task: &str, holder: &str) -> Result<u64> {
        let mut open = Pipeline::confirming(Confirm::Writes);
        open.eval(OPEN, &self.keys_of(task)[..1]).arg(holder);
        let [version, commits] = self.redis.durable.one(&open).await?.tuple()?;
        match version.number()? {
            1 => commits.number(),
            version => {
                let message =
                    format!("task {task:?} has format version {version}; upgrade this program");
                Err(self.redis.server.address.error(ErrorKind::Unsupported, message))
            }
        }
    }

    async fn prepare(&self, stream: &StreamName, shards: Option<u32>) -> Result<u32> {
        self.writer.lock().await.0.prepare(stream, shards).await
    }

    async fn rows_after(&self, task: &str, version: u64) -> Result<Vec<Row>> {
        let row = |row: Reply| {
            let [key, version, value] = row.tuple()?;
            let value = (!value.is_nil()).then(|| value.bytes()).transpose()?;
            Ok(Row::new(key.bytes()?, value, version.number()?))
        };
        let page =
            self.link.one(Pipeline::new().eval(ROWS, &self.keys_of(task)).arg(version)).await?;
        page.list()?.map(row).collect()
    }

    async fn horizon(&self, task: &str) -> Result<u64> {
        let [key, ..] = self.keys_of(task);
        let horizon = self.link.one(Pipeline::new().cmd("HGET").key(&key).arg("horizon")).await?;
        if horizon.is_nil() { Ok(0) } else { horizon.number() }
    }

    async fn commit(&self, writes: Vec<TaskWrite>) -> Result<Vec<Committed>> {
        let revisions: Vec<_> = writes.iter().map(|write| write.claim.revision + 1).collect();
        // The pipeline has a copy of the records, which may hold on to large replies and go here.
        let (pipeline, new_keys) = self.transaction(writes).await?;
        let mut replies = answer(self.link.start(pipeline).await?, 1, false).await?;
        let mut reply = replies.pop().unwrap_or_default().list()?;
        let address = &self.redis.server.address;
        match reply.next().unwrap_or_default().text()?.as_str() {
            "committed" => {
                self.writer.lock().await.1.extend(new_keys);
                let committed = |(revision, version): (_, Reply)| {
                    Ok(Committed { revision, version: version.number()? })
                };
                revisions.into_iter().zip(reply).map(committed).collect()
            }
            "fenced" => Err(address.fenced()),
            "behind" => {
                let message = "Redis has lost a task's latest commits, in a failover or a restart";
                Err(address.error(ErrorKind::OutcomeUnknown, message))
            }
            "gone" => Err(gone()),
            _ => Err(address.error(ErrorKind::Backend, "a stream has used up its entry IDs")),
        }
    }
}
