//! Transactions. Each is one script, which readers see all or nothing of.

use std::collections::HashMap;

use bytes::Bytes;
use sea_streamer_types::{
    Error, ErrorKind, Record, Result, Row, ShardId,
    backend::{TaskStore, Writer, WriterSettings, async_trait},
};

use crate::{
    Redis, keys,
    reply::Reply,
    writer::{RedisWriter, gone},
};

/// Returns the format version. ARGV: the new holder.
const OPEN: &str = "
local version = tonumber(redis.call('HGET', KEYS[1], 'version') or 1)
if version == 1 then redis.call('HSET', KEYS[1], 'version', 1, 'holder', ARGV[1]) end
return version";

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

/// KEYS: the task's three, then the streams'. ARGV: the holder and the number of changes; for each
/// change its key, 1 or 0 for set or delete, and value; for each entry its key's index and four
/// parts, of which the last two may be empty.
///
/// A script does not roll back, so all that could fail is checked first: the holder, each key's
/// type, room for more IDs, and permissions. A lack of memory stops only a script's first write.
const COMMIT: &str = "
if redis.call('HGET', KEYS[1], 'holder') ~= ARGV[1] then return {'fenced', 0} end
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
need('ZADD', KEYS[3], '1', 'f')
for i = 4, #KEYS do
  if redis.call('EXISTS', KEYS[i]) == 0 then return {'gone', 0} end
  need('XADD', KEYS[i], '*', 'f', 'v')
  local info = redis.call('XINFO', 'STREAM', KEYS[i])
  for j = 1, #info, 2 do
    if info[j] == 'last-generated-id' and string.find(info[j + 1], '^18446744073709551615%-') then
      return {'exhausted', 0}
    end
  end
end

local changes = tonumber(ARGV[2])
redis.call('HSET', KEYS[1], 'last', string.format('%.0f', version + changes))
for i = 3, 2 + 3 * changes, 3 do
  version = version + 1
  if ARGV[i + 1] == '1' then
    redis.call('HSET', KEYS[2], ARGV[i], ARGV[i + 2])
  else
    redis.call('HDEL', KEYS[2], ARGV[i])
  end
  redis.call('ZADD', KEYS[3], string.format('%.0f', version), ARGV[i])
end
for i = 3 + 3 * changes, #ARGV, 5 do
  local key = KEYS[tonumber(ARGV[i])]
  if ARGV[i + 3] == '' then
    redis.call('XADD', key, '*', ARGV[i + 1], ARGV[i + 2])
  else
    redis.call('XADD', key, '*', ARGV[i + 1], ARGV[i + 2], ARGV[i + 3], ARGV[i + 4])
  end
end
return {'committed', version}";

pub(crate) struct RedisTask {
    writer: RedisWriter,
    keys: [String; 3],
    holder: String,
}

impl RedisTask {
    pub(crate) async fn open(
        redis: Redis,
        application: &str,
        task: &str,
        settings: &WriterSettings,
    ) -> Result<Self> {
        let (keys, holder) = (keys::task(application, task), settings.producer.clone());
        let opened =
            redis.control.one(redis::pipe().cmd("EVAL").arg((OPEN, 1, &keys[0], &holder))).await?;
        match opened.number()? {
            1 => Ok(Self { writer: RedisWriter::unguarded(redis), keys, holder }),
            version => {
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
        let mut pipeline = redis::pipe();
        pipeline.cmd("EVAL").arg((ROWS, 3, &self.keys, version));
        let row = |row: Reply| {
            let [key, version, value] = row.tuple()?;
            let value = (!value.is_nil()).then(|| value.bytes().map(Bytes::from)).transpose()?;
            Ok(Row::new(key.bytes()?.into(), value, version.number()?))
        };
        self.writer.link.one(&pipeline).await?.list()?.map(row).collect()
    }

    async fn commit(
        &mut self,
        records: Vec<(ShardId, Record)>,
        changes: Vec<(Bytes, Option<Bytes>)>,
    ) -> Result<Option<u64>> {
        let connection = self.writer.link.connection().await?;
        let mut keys: HashMap<&ShardId, String> = HashMap::new();
        for run in records.chunk_by(|a, b| a.0 == b.0) {
            keys.entry(&run[0].0).or_insert_with(|| self.writer.redis.key(&run[0].0));
        }
        let places: HashMap<&ShardId, usize> = keys.keys().copied().zip(4..).collect();

        let mut script = redis::cmd("EVAL");
        script.arg((COMMIT, 3 + keys.len(), &self.keys, keys.values().collect::<Vec<_>>()));
        script.arg((&self.holder, changes.len()));
        for (key, value) in &changes {
            script.arg((&key[..], u8::from(value.is_some()), value.as_deref().unwrap_or_default()));
        }
        for (shard, record) in &records {
            let mut parts = 0;
            script.arg(places[shard]);
            self.writer.encoder.fields(record, |part| {
                script.arg(part);
                parts += 1;
            });
            (parts..4).for_each(|_| _ = script.arg(""));
        }
        let mut pipeline = redis::pipe();
        pipeline.add_command(script);
        self.writer.retain(&mut pipeline, &keys);

        let unknown = |cause| {
            Error::new(ErrorKind::OutcomeUnknown, "Redis did not answer a commit")
                .with_source(cause)
        };
        let replies = connection.run(&pipeline).await.map_err(unknown)?;
        let [verdict, version] = replies.into_iter().next().unwrap_or_default().tuple()?;
        let address = &self.writer.redis.server.address;
        match verdict.text()?.as_str() {
            "committed" => Ok(Some(version.number()?).filter(|_| !changes.is_empty())),
            "fenced" => Err(address.fenced()),
            "gone" => Err(gone()),
            _ => Err(address.error(ErrorKind::Backend, "a stream has used up its entry IDs")),
        }
    }
}
