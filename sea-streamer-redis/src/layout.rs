//! How a stream is laid out in keys, and the record that says so.

use std::{hash::BuildHasher, time::Duration};

use sea_streamer_types::{ErrorKind, Result, ShardId, StreamName, StreamOptions};

use crate::{
    Redis, keys,
    keys::shard_key,
    wire::{Confirm, Pipeline, Reply},
};

const VERSION: u64 = 1;
/// That of a stream that has grown from one shard, whose first is still at the plain key.
const VERSION_WITH_PLAIN_FIRST: u64 = 2;

/// Gives a stream its record, unless it exists. KEYS: the record and the plain key, which is made
/// too if there is one shard. ARGV: the number of shards, then the record's fields.
const CLAIM: &str = "
local record = redis.call('HMGET', KEYS[1], 'shards', 'version')
if tonumber(record[1] or 1) > 1 or tonumber(record[2] or 1) > 1 then return 0 end
if redis.call('EXISTS', KEYS[2]) == 1 then return 0 end
if ARGV[1] == '1' then
  redis.call('XGROUP', 'CREATE', KEYS[2], 'sea-streamer', '$', 'MKSTREAM')
  redis.call('XGROUP', 'DESTROY', KEYS[2], 'sea-streamer')
end
redis.call('DEL', KEYS[1])
if #ARGV > 1 then redis.call('HSET', KEYS[1], unpack(ARGV, 2)) end
return 1";

/// Rewrites a stream's record, unless its shards have changed. KEYS: the record. ARGV: the old number of
/// shards, the least version, then the fields.
const ALTER: &str = "
local record = redis.call('HMGET', KEYS[1], 'shards', 'version')
if record[1] and record[1] ~= ARGV[1] then return 0 end
redis.call('DEL', KEYS[1])
redis.call('HSET', KEYS[1], 'version', math.max(record[2] or 1, ARGV[2]), unpack(ARGV, 3))
return 1";

/// Makes an empty stream, unless there is one.
const FILL_IN: &str = "
if redis.call('EXISTS', KEYS[1]) == 1 then return redis.call('XLEN', KEYS[1]) end
redis.call('XGROUP', 'CREATE', KEYS[1], 'sea-streamer', '$', 'MKSTREAM')
redis.call('XGROUP', 'DESTROY', KEYS[1], 'sea-streamer')";

/// It writes even an identity that exists, so that waiting for the replicas covers that too.
const IDENTIFY: &str = "
local identity = redis.call('GET', KEYS[1]) or '1 ' .. ARGV[1]
redis.call('SET', KEYS[1], identity)
return identity";

pub(crate) fn limits(options: &StreamOptions) -> [(&'static str, Option<u64>); 3] {
    let age = options.max_age.map(|age| age.as_millis() as u64);
    [("max_age_ms", age), ("max_bytes", options.max_bytes), ("max_messages", options.max_messages)]
}

impl Redis {
    pub(crate) async fn layout(
        &self,
        stream: &StreamName,
        assumed: Option<u32>,
    ) -> Result<Option<StreamOptions>> {
        Ok(self.layouts(std::slice::from_ref(stream), assumed).await?.pop().flatten())
    }

    /// Each stream's shard count and retention, or `None` if it does not exist.
    pub(crate) async fn layouts(
        &self,
        streams: &[StreamName],
        assumed: Option<u32>,
    ) -> Result<Vec<Option<StreamOptions>>> {
        let assumed = assumed.filter(|&shards| shards > 1);
        let mut pipeline = Pipeline::new();
        for stream in streams {
            pipeline.cmd("HGETALL").key(&keys::layout(stream));
            // XLEN is here to let the server say WRONGTYPE.
            pipeline.cmd("XLEN").key(stream).cmd("EXISTS").key(stream);
            for key in shard_keys(stream, assumed.unwrap_or(0)) {
                pipeline.cmd("EXISTS").key(&key);
            }
        }
        let mut replies = self.control.run(&pipeline).await?.into_iter();
        let mut next = || replies.next().unwrap_or_default();
        let mut layout = |stream: &StreamName| {
            let ((record, has_plain_first), length, exists) =
                (self.read_record(next())?, next(), next().number()? > 0);
            let has_assumed_keys =
                (0..assumed.unwrap_or(0)).map(|_| next().number()).sum::<Result<u64>>()? > 0;
            let is_assumed = record.shards < Some(2);
            let layout = match (record.shards, assumed) {
                (Some(2..), _) => Some(record),
                (_, Some(shards)) if has_assumed_keys && !exists => {
                    Some(StreamOptions::new().shards(shards))
                }
                _ => length.ok().map(|_| exists.then(|| record.shards(1)))?,
            };
            // A stream that is not found keeps its keys' names: it may be read with `shards=`.
            match layout.as_ref().and_then(|layout| layout.shards) {
                Some(shards) if shards == 1 || has_plain_first => {
                    self.sharded.write().remove(stream);
                }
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

    /// Also returns whether the first of several shards is at the plain key.
    fn read_record(&self, reply: Reply) -> Result<(StreamOptions, bool)> {
        let mut fields = reply.fields()?;
        let version = fields.optional_number("version")?.unwrap_or(VERSION);
        if version > VERSION_WITH_PLAIN_FIRST {
            let message = format!("the stream has format version {version}; upgrade this program");
            return Err(self.server.address.error(ErrorKind::Unsupported, message));
        }
        let mut options = StreamOptions::new();
        options.shards = fields.optional_number("shards")?.map(|shards| shards.min(1 << 16) as u32);
        options.max_age = fields.optional_number("max_age_ms")?.map(Duration::from_millis);
        options.max_bytes = fields.optional_number("max_bytes")?;
        options.max_messages = fields.optional_number("max_messages")?;
        Ok((options, version == VERSION_WITH_PLAIN_FIRST))
    }

    /// Creates the stream's keys, empty. A plain stream gets no record.
    ///
    /// Shards may be on different nodes, so the record is what makes the stream exist. If their keys
    /// do not follow, a producer makes them.
    pub(crate) async fn create(&self, stream: &StreamName, options: &StreamOptions) -> Result<()> {
        let exists = |problem: String| {
            self.server.address.error(ErrorKind::AlreadyExists, problem).with_stream(stream)
        };
        self.check_is_no_shard(stream).await?;
        let shards = options.shards.unwrap_or(1);
        if shards > 1
            && let Some(key) = self.existing(shard_keys(stream, shards)).await?.first()
            && self.layout(stream, None).await?.is_none()
        {
            return Err(exists(format!("its shards would take over the existing key {key:?}")));
        }

        let mut claim = Pipeline::confirming(Confirm::Writes);
        claim.eval(CLAIM, &[keys::layout(stream).as_str(), stream.as_str()]).arg(shards);
        let limits = limits(options).into_iter().filter_map(|(name, limit)| Some((name, limit?)));
        let limits: Vec<_> = limits.collect();
        if shards > 1 || !limits.is_empty() {
            claim.arg((
                ("version", VERSION),
                ("name", stream.as_str()),
                ("shards", shards),
                limits,
            ));
        }
        // Run twice, it would find its own work and call that somebody else's.
        self.durable.all_ok(Pipeline::new().cmd("EXISTS").key(stream)).await?;
        match self.durable.once(claim).await?.pop().unwrap_or_default().number()? {
            0 => Err(exists("the stream exists already".into())),
            _ if shards > 1 => {
                self.sharded.write().insert(stream.clone(), false);
                self.fill_in_shards(stream, shards).await
            }
            _ => Ok(()),
        }
    }

    /// A plain stream's key stays as its first shard, because readers and writers are using it.
    pub(crate) async fn alter(
        &self,
        stream: &StreamName,
        old: u32,
        new: &StreamOptions,
    ) -> Result<()> {
        let (shards, address) = (new.shards.unwrap_or(old), &self.server.address);
        let kept = if old == 1 && shards > 1 { 0 } else { old };
        let added = shard_keys(stream, shards).split_off(kept as usize);
        if let Some(key) = self.existing(added).await?.first() {
            let problem = format!("its shards would take over the existing key {key:?}");
            return Err(address.error(ErrorKind::AlreadyExists, problem));
        }
        let version = if kept == 0 { VERSION_WITH_PLAIN_FIRST } else { VERSION };
        let limits = limits(new).into_iter().filter_map(|(name, limit)| Some((name, limit?)));
        let mut pipeline = Pipeline::confirming(Confirm::Writes);
        pipeline.eval(ALTER, &[keys::layout(stream)]).arg((old, version));
        pipeline.arg((("name", stream.as_str()), ("shards", shards), limits.collect::<Vec<_>>()));
        if self.durable.once(pipeline).await?.pop().unwrap_or_default().number()? == 0 {
            return Err(
                address.error(ErrorKind::Unavailable, "the stream has been altered meanwhile")
            );
        }
        self.layout(stream, None).await?;
        self.fill_in_shards(stream, shards).await
    }

    /// Call it when the stream's layout has been looked up.
    pub(crate) fn keys_of(&self, stream: &StreamName, shards: u32) -> Vec<String> {
        ShardId::all(stream, shards).map(|shard| self.key(&shard)).collect()
    }

    async fn existing(&self, keys: Vec<String>) -> Result<Vec<String>> {
        let mut pipeline = Pipeline::new();
        keys.iter().for_each(|key| _ = pipeline.cmd("EXISTS").key(key));
        let found = keys.into_iter().zip(self.control.run(&pipeline).await?);
        found
            .filter_map(|(key, reply)| reply.number().map(|n| (n > 0).then_some(key)).transpose())
            .collect()
    }

    pub(crate) async fn fill_in_shards(&self, stream: &StreamName, shards: u32) -> Result<()> {
        let keys = self.keys_of(stream, shards);
        let is_complete = self.existing(keys.clone()).await?.len() == keys.len();
        let mut pipeline = Pipeline::new();
        for key in keys {
            // XLEN is here to let the server say WRONGTYPE.
            if is_complete {
                pipeline.cmd("XLEN").key(&key)
            } else {
                pipeline.eval(FILL_IN, &[key])
            };
        }
        self.control.all_ok(&pipeline).await.map_err(|error| error.with_stream(stream))
    }

    /// Redis gives a stream no identity, so the first to ask records a random one.
    pub(crate) async fn identity(&self, stream: &StreamName) -> Result<String> {
        let mut pipeline = Pipeline::confirming(Confirm::Writes);
        let fresh = std::hash::RandomState::new().hash_one(stream);
        pipeline.eval(IDENTIFY, &[keys::identity(stream)]).arg(fresh);
        self.durable.one(&pipeline).await?.text()
    }

    /// Refuses the key of another stream's shard as a stream of its own.
    pub(crate) async fn check_is_no_shard(&self, stream: &StreamName) -> Result<()> {
        let Some((parent, index)) = keys::as_shard(stream) else { return Ok(()) };
        let record =
            self.control.one(Pipeline::new().cmd("HGETALL").key(&keys::layout(&parent))).await?;
        match self.read_record(record)?.0.shards {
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

impl Redis {
    /// The key that holds a shard's messages.
    pub(crate) fn key(&self, shard: &ShardId) -> String {
        match shard.index() > 0 || self.sharded.read().contains_key(shard.stream()) {
            true => shard_key(shard.stream(), shard.index()),
            false => shard.stream().to_string(),
        }
    }
}
