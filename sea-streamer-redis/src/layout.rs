//! How a stream is laid out in keys, and the record that says so.

use std::{hash::BuildHasher, time::Duration};

use redis::Pipeline;
use sea_streamer_types::{ErrorKind, Result, StreamName, StreamOptions};

use crate::{Redis, keys, reply::Reply};

const VERSION: u64 = 1;

/// KEYS: the record, the record of the stream whose shard this name could be, the plain key, then
/// the keys to create. ARGV: that shard's number or -1, then the record's fields.
const CREATE: &str = "
local parent = tonumber(redis.call('HGET', KEYS[2], 'shards') or 1)
if ARGV[1] ~= '-1' and parent > 1 and parent > tonumber(ARGV[1]) then return {'shard', ''} end
if tonumber(redis.call('HGET', KEYS[1], 'shards') or 1) > 1 then return {'exists', ''} end
if tonumber(redis.call('HGET', KEYS[1], 'version') or 1) > 1 then return {'exists', ''} end
for i = 3, #KEYS do
  if redis.call('EXISTS', KEYS[i]) == 1 then return {i == 3 and 'exists' or 'key', KEYS[i]} end
end
for i = 4, #KEYS do
  redis.call('XGROUP', 'CREATE', KEYS[i], 'sea-streamer', '$', 'MKSTREAM')
  redis.call('XGROUP', 'DESTROY', KEYS[i], 'sea-streamer')
end
redis.call('DEL', KEYS[1])
if #ARGV > 1 then redis.call('HSET', KEYS[1], unpack(ARGV, 2)) end
return {'created', ''}";

/// ARGV: the greatest age in milliseconds, bytes and messages, each 0 for no limit.
const RETAIN: &str = "
local age, bytes, count = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
if age > 0 then
  local now = redis.call('TIME')
  local oldest = now[1] * 1000 + math.floor(now[2] / 1000) - age
  redis.call('XTRIM', KEYS[1], 'MINID', string.format('%.0f', math.max(oldest, 0)))
end
if count > 0 then redis.call('XTRIM', KEYS[1], 'MAXLEN', ARGV[3]) end
local used = bytes > 0 and redis.call('MEMORY', 'USAGE', KEYS[1]) or 0
if used > bytes then
  local keep = math.ceil(redis.call('XLEN', KEYS[1]) * bytes / used)
  redis.call('XTRIM', KEYS[1], 'MAXLEN', string.format('%.0f', keep))
end";

const IDENTIFY: &str =
    "redis.call('SET', KEYS[1], '1 ' .. ARGV[1], 'NX') return redis.call('GET', KEYS[1])";

/// Adds the command that applies a stream's retention to one of its keys, if it has any.
pub(crate) fn retain(pipeline: &mut Pipeline, key: &str, options: &StreamOptions) {
    let limits = limits(options).map(|(_, limit)| limit.unwrap_or(0));
    if limits != [0; 3] {
        pipeline.cmd("EVAL").arg(RETAIN).arg(1).arg(key).arg(&limits);
    }
}

fn limits(options: &StreamOptions) -> [(&'static str, Option<u64>); 3] {
    let age = options.max_age.map(|age| age.as_millis() as u64);
    [("max_age_ms", age), ("max_bytes", options.max_bytes), ("max_messages", options.max_messages)]
}

impl Redis {
    /// Each stream's shard count and retention, or `None` if it does not exist.
    pub(crate) async fn layouts(
        &self,
        streams: &[StreamName],
        assumed: Option<u32>,
    ) -> Result<Vec<Option<StreamOptions>>> {
        let assumed = assumed.filter(|&shards| shards > 1);
        let mut pipeline = redis::pipe();
        for stream in streams {
            pipeline.cmd("HGETALL").arg(keys::layout(stream));
            // XLEN is here to let the server say WRONGTYPE.
            pipeline.cmd("XLEN").arg(stream.as_str()).cmd("EXISTS").arg(stream.as_str());
            if let Some(shards) = assumed {
                pipeline.cmd("EXISTS").arg(shard_keys(stream, shards));
            }
        }
        let mut replies = self.control.run(&pipeline).await?.into_iter();
        let mut next = || replies.next().unwrap_or_default();
        let mut layout = |stream: &StreamName| {
            let (record, length, exists) =
                (self.read_record(next())?, next(), next().number()? > 0);
            let has_assumed_keys = assumed.is_some() && next().number()? > 0;
            let is_assumed = record.shards < Some(2);
            let layout = match (record.shards, assumed) {
                (Some(2..), _) => Some(record),
                (_, Some(shards)) if has_assumed_keys && !exists => {
                    Some(StreamOptions::new().with_shards(shards))
                }
                _ => length.ok().map(|_| exists.then(|| record.with_shards(1)))?,
            };
            // A stream that is not found keeps its keys' names: it may be read with `shards=`.
            match layout.as_ref().and_then(|layout| layout.shards) {
                Some(1) => _ = self.sharded.write().remove(stream),
                Some(_) => _ = self.sharded.write().insert(stream.clone(), is_assumed),
                None => {}
            }
            Ok(layout)
        };
        let named = |stream| {
            layout(stream).map_err(|error: sea_streamer_types::Error| error.with_stream(stream))
        };
        streams.iter().map(named).collect()
    }

    fn read_record(&self, reply: Reply) -> Result<StreamOptions> {
        let mut fields = reply.fields()?;
        if let Some(version) = fields.optional_number("version")?.filter(|&v| v > VERSION) {
            let message = format!("the stream has format version {version}; upgrade this program");
            return Err(self.server.address.error(ErrorKind::Unsupported, message));
        }
        let mut options = StreamOptions::new();
        options.shards = fields.optional_number("shards")?.map(|shards| shards.min(1 << 16) as u32);
        options.max_age = fields.optional_number("max_age_ms")?.map(Duration::from_millis);
        options.max_bytes = fields.optional_number("max_bytes")?;
        options.max_messages = fields.optional_number("max_messages")?;
        Ok(options)
    }

    /// Creates the stream's keys, empty. A plain stream gets no record.
    pub(crate) async fn create(&self, stream: &StreamName, options: &StreamOptions) -> Result<()> {
        let shards = options.shards.unwrap_or(1);
        let created =
            if shards > 1 { shard_keys(stream, shards) } else { vec![stream.to_string()] };
        let parent = keys::as_shard(stream);
        let mut pipeline = redis::pipe();
        pipeline.cmd("EVAL").arg(CREATE).arg(3 + created.len()).arg(keys::layout(stream));
        pipeline.arg(keys::layout(parent.as_ref().map_or(stream, |(parent, _)| parent)));
        pipeline.arg(stream.as_str()).arg(created);
        pipeline.arg(parent.as_ref().map_or(-1, |(_, index)| i64::from(*index)));
        let limits = limits(options).into_iter().filter_map(|(name, limit)| Some((name, limit?)));
        let limits: Vec<_> = limits.collect();
        if shards > 1 || !limits.is_empty() {
            pipeline
                .arg(("version", VERSION, "name", stream.as_str(), "shards", shards))
                .arg(limits);
        }

        let [verdict, key] = self.control.one(&pipeline).await?.tuple()?;
        let problem = match verdict.text()?.as_str() {
            "created" => return Ok(()),
            "shard" => return Err(self.named_like_a_shard(stream)),
            "key" => format!("its shards would take over the existing key {:?}", key.text()?),
            _ => "the stream exists already".to_owned(),
        };
        Err(self.server.address.error(ErrorKind::AlreadyExists, problem).with_stream(stream))
    }

    /// Redis gives a stream no identity, so the first to ask records a random one.
    pub(crate) async fn identity(&self, stream: &StreamName) -> Result<String> {
        let mut pipeline = redis::pipe();
        pipeline.cmd("EVAL").arg((
            IDENTIFY,
            1,
            keys::identity(stream),
            std::hash::RandomState::new().hash_one(stream),
        ));
        self.control.one(&pipeline).await?.text()
    }

    /// Refuses the key of another stream's shard as a stream of its own.
    pub(crate) async fn check_is_no_shard(&self, stream: &StreamName) -> Result<()> {
        let Some((parent, index)) = keys::as_shard(stream) else { return Ok(()) };
        let record =
            self.control.one(redis::pipe().cmd("HGETALL").arg(keys::layout(&parent))).await?;
        match self.read_record(record)?.shards {
            Some(shards @ 2..) if index < shards => Err(self.named_like_a_shard(stream)),
            _ => Ok(()),
        }
    }

    fn named_like_a_shard(&self, stream: &StreamName) -> sea_streamer_types::Error {
        let message = "this name is a shard of another stream; use that stream's name";
        self.server.address.error(ErrorKind::AlreadyExists, message).with_stream(stream)
    }
}

pub(crate) fn shard_keys(stream: &StreamName, shards: u32) -> Vec<String> {
    (0..shards).map(|index| keys::shard_key(stream, index)).collect()
}
