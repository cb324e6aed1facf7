//! `balance=messages`: `XREADGROUP`, with recovery of the entries that a dead member held.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use sea_streamer_types::{
    ErrorKind, Message, Result, Sequence, ShardId,
    backend::{Cursor, Queue, Subscription, async_trait},
};
use tokio::time::Instant;

use crate::{
    Redis, connection::Connection, entry, extent::id_before, group::entries_read, reply::Reply,
};

const LONGEST_WAIT: Duration = Duration::from_millis(500);
const WAIT_FOR_OTHERS: Duration = Duration::from_millis(100);
const IDS_PER_COMMAND: usize = 1000;

/// Returns how many entries were trimmed before anybody read them, and the last ID delivered. It
/// corrects the group's count, so that one member reports a loss once.
const STATUS: &str = "
local function named(list)
  local map = {}
  for i = 1, #list, 2 do map[list[i]] = list[i + 1] end
  return map
end
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
local stream = named(redis.call('XINFO', 'STREAM', KEYS[1]))
local removed = stream['entries-added'] - stream['length']
for _, list in ipairs(redis.call('XINFO', 'GROUPS', KEYS[1])) do
  local group = named(list)
  if group['name'] == ARGV[1] then
    local last, lost = group['last-delivered-id'], removed - (group['entries-read'] or removed)
    if lost <= 0 or stream['max-deleted-entry-id'] ~= '0-0' then return {0, last} end
    if stream['length'] == 0 then last = stream['last-generated-id'] end
    redis.call('XGROUP', 'SETID', KEYS[1], ARGV[1], last, 'ENTRIESREAD', string.format('%.0f', removed))
    return {lost, last}
  end
end
return false";

/// Whether another consumer holds an entry up to the ID in ARGV[3].
const OTHERS_HOLD: &str = "
for _, holder in ipairs(redis.call('XPENDING', KEYS[1], ARGV[1])[4] or {}) do
  if holder[1] ~= ARGV[2] and #redis.call('XPENDING', KEYS[1], ARGV[1], '-', ARGV[3], 1, holder[1]) > 0 then
    return 1
  end
end
return 0";

/// Sets the idle time of those IDs that are still ours. ARGV[3] and ARGV[4] are XCLAIM's option.
const TOUCH: &str = "
for i = 5, #ARGV do
  if #redis.pcall('XPENDING', KEYS[1], ARGV[1], ARGV[i], ARGV[i], 1, ARGV[2]) > 0 then
    redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, ARGV[i], ARGV[3], ARGV[4], 'JUSTID')
  end
end";
const KEEP: (&str, u8) = ("IDLE", 0);
const GIVE_BACK: (&str, u8) = ("TIME", 1);

/// Deleting a consumer would discard its pending entries, so one that has any stays.
const LEAVE: &str = "
local from = '-'
while true do
  local held = redis.pcall('XPENDING', KEYS[1], ARGV[1], from, '+', 1000, ARGV[2])
  if held.err then return end
  if #held == 0 then break end
  for _, entry in ipairs(held) do
    redis.call('XCLAIM', KEYS[1], ARGV[1], ARGV[2], 0, entry[1], 'TIME', 1, 'JUSTID')
  end
  from = '(' .. held[#held][1]
end
if from == '-' then redis.call('XGROUP', 'DELCONSUMER', KEYS[1], ARGV[1], ARGV[2]) end";

type Source = (ShardId, Option<Cursor>);

pub(crate) struct WorkQueue {
    redis: Redis,
    group: String,
    member: String,
    lease: Duration,
    progress: Mutex<Progress>,
}

struct Progress {
    /// Absent during a read, so that cancelling one closes the socket that it is blocking.
    idle: Option<Connection>,
    /// Where the search for abandoned entries goes on, in the shards where it is unfinished.
    scans: HashMap<ShardId, Sequence>,
    next_scan: Instant,
    /// A reply that was lost may have claimed entries, which come back only after a lease.
    in_doubt_until: Instant,
}

impl WorkQueue {
    pub(crate) fn new(redis: Redis, subscription: &Subscription) -> Self {
        let now = Instant::now();
        let progress =
            Progress { idle: None, scans: HashMap::new(), next_scan: now, in_doubt_until: now };
        Self {
            redis,
            group: subscription.group.clone(),
            member: subscription.member.clone(),
            lease: subscription.lease_or_default(),
            progress: Mutex::new(progress),
        }
    }

    fn script(&self, pipeline: &mut redis::Pipeline, script: &str, shard: &ShardId) {
        pipeline.cmd("EVAL").arg((script, 1, self.redis.key(shard), &self.group, &self.member));
    }

    fn loss(&self, shard: &ShardId, what: String) -> Result<Message> {
        let message = format!("{what} in shard {}", shard.index());
        Err(self
            .redis
            .server
            .address
            .error(ErrorKind::DataLoss, message)
            .with_stream(shard.stream()))
    }

    /// Reports losses, and returns the shards that have new entries to give before their end.
    async fn open_shards<'a>(
        &self,
        sources: &'a [Source],
        found: &mut Vec<Result<Message>>,
    ) -> Result<Vec<&'a Source>> {
        let mut pipeline = redis::pipe();
        sources.iter().for_each(|(shard, _)| self.script(&mut pipeline, STATUS, shard));
        let mut open = Vec::new();
        for (source @ (shard, end), status) in
            sources.iter().zip(self.redis.control.run(&pipeline).await?)
        {
            if status.is_nil() {
                self.start_at(&[(shard.clone(), Cursor::new(Sequence::pair(0, 0), None))]).await?;
                found.push(
                    self.loss(
                        shard,
                        format!("group {:?} was deleted, and starts afresh", self.group),
                    ),
                );
                continue;
            }
            let [lost, last] = status.tuple()?;
            if let lost @ 1.. = lost.number()? {
                found.push(self.loss(shard, format!("{lost} unread message(s) were trimmed away")));
            }
            let next = last.id()?.successor();
            open.extend(end.is_none_or(|end| next < end.next).then_some(source));
        }
        Ok(open)
    }

    async fn recover(
        &self,
        connection: &Connection,
        sources: &[Source],
        limit: usize,
        found: &mut Vec<Result<Message>>,
    ) -> Result<()> {
        let mut scans = {
            let mut progress = self.progress.lock();
            if progress.scans.is_empty() && progress.next_scan <= Instant::now() {
                progress
                    .scans
                    .extend(sources.iter().map(|(shard, _)| (shard.clone(), Sequence::pair(0, 0))));
                progress.next_scan = Instant::now() + LONGEST_WAIT.min(self.lease / 4);
            }
            std::mem::take(&mut progress.scans)
        };
        let scanned: Vec<_> =
            sources.iter().filter(|(shard, _)| scans.contains_key(shard)).collect();
        let mut pipeline = redis::pipe();
        for (shard, _) in &scanned {
            pipeline.cmd("XAUTOCLAIM").arg((self.redis.key(shard), &self.group, &self.member));
            pipeline.arg((self.lease.as_millis() as u64, scans[shard].to_string()));
            pipeline.arg(("COUNT", limit.div_ceil(scanned.len())));
        }
        for (source @ (shard, end), reply) in
            scanned.into_iter().zip(connection.run(&pipeline).await?)
        {
            scans.remove(shard);
            if reply.says("NOGROUP") {
                continue;
            }
            let [resume, entries, deleted] = reply.tuple()?;
            let resume = resume.id()?;
            if resume != Sequence::pair(0, 0) && end.is_none_or(|end| resume < end.next) {
                scans.insert(shard.clone(), resume);
            }
            if let deleted @ 1.. = deleted.list()?.len() {
                found.push(
                    self.loss(shard, format!("{deleted} unacknowledged message(s) were removed")),
                );
            }
            self.take(source, entries, found).await?;
        }
        self.progress.lock().scans = scans;
        Ok(())
    }

    async fn claim_new(
        &self,
        connection: &Connection,
        open: &[&Source],
        limit: usize,
        found: &mut Vec<Result<Message>>,
    ) -> Result<()> {
        let keys: Vec<_> = open.iter().map(|(shard, _)| self.redis.key(shard)).collect();
        let may_block =
            self.progress.lock().scans.is_empty() && open.iter().all(|(_, end)| end.is_none());
        let mut pipeline = redis::pipe();
        pipeline.cmd("XREADGROUP").arg(("GROUP", &self.group, &self.member));
        pipeline.arg(("COUNT", limit.div_ceil(keys.len())));
        pipeline.arg(may_block.then_some(("BLOCK", LONGEST_WAIT.as_millis() as u64)));
        pipeline.arg("STREAMS").arg(&keys).arg(vec![">"; keys.len()]);
        let reply = connection.run(&pipeline).await?.pop().unwrap_or_default();
        if reply.says("NOGROUP") {
            return Ok(());
        }
        let mut pages = reply.entries_by_key()?;
        for (source, key) in open.iter().zip(&keys) {
            if let Some(entries) = pages.remove(key) {
                self.take(source, entries, found).await?;
            }
        }
        Ok(())
    }

    /// Keeps the entries before the shard's end, and gives the others back.
    async fn take(
        &self,
        (shard, end): &Source,
        entries: Reply,
        found: &mut Vec<Result<Message>>,
    ) -> Result<()> {
        let mut beyond = Vec::new();
        for entry in entries.list()? {
            match entry::decode(shard, &self.redis.server.options.field, entry) {
                Ok(message) if end.is_some_and(|end| message.sequence() >= end.next) => {
                    beyond.push((shard.clone(), message.sequence()));
                }
                item => found.push(item),
            }
        }
        self.touch(&beyond, GIVE_BACK).await
    }

    async fn touch(&self, messages: &[(ShardId, Sequence)], how: (&str, u8)) -> Result<()> {
        let mut pipeline = redis::pipe();
        for (shard, ids) in by_shard(messages) {
            self.script(&mut pipeline, TOUCH, shard);
            pipeline.arg(how).arg(ids);
        }
        self.redis.control.all_ok(&pipeline).await
    }

    async fn is_finished(&self, sources: &[Source]) -> Result<bool> {
        let mut pipeline = redis::pipe();
        for (shard, end) in sources {
            let Some(end) = end else { return Ok(false) };
            self.script(&mut pipeline, OTHERS_HOLD, shard);
            pipeline.arg(id_before(*end));
        }
        let replies = self.redis.control.run(&pipeline).await?;
        let others_hold = replies.into_iter().any(|reply| reply.number().ok() != Some(0));
        Ok(!sources.is_empty()
            && !others_hold
            && self.progress.lock().in_doubt_until <= Instant::now())
    }

    /// Returns whether the input has ended.
    async fn claim(
        &self,
        sources: &[Source],
        limit: usize,
        found: &mut Vec<Result<Message>>,
    ) -> Result<bool> {
        let idle = self.progress.lock().idle.take().filter(Connection::is_usable);
        let connection = match idle {
            Some(connection) => connection,
            None => self.redis.server.connect().await?,
        };
        let open = self.open_shards(sources, found).await?;
        self.recover(&connection, sources, limit, found).await?;
        if found.is_empty() && !open.is_empty() {
            self.claim_new(&connection, &open, limit, found).await?;
        }
        self.progress.lock().idle = Some(connection);
        if !found.is_empty() {
            return Ok(false);
        }
        // Every shard is past its end, or has just had nothing to give.
        if self.is_finished(sources).await? {
            return Ok(true);
        }
        if open.iter().all(|(_, end)| end.is_some()) && self.progress.lock().scans.is_empty() {
            tokio::time::sleep(WAIT_FOR_OTHERS).await;
        }
        Ok(false)
    }
}

fn by_shard(messages: &[(ShardId, Sequence)]) -> Vec<(&ShardId, Vec<String>)> {
    let mut ids: HashMap<&ShardId, Vec<String>> = HashMap::new();
    for (shard, id) in messages {
        ids.entry(shard).or_default().push(id.to_string());
    }
    let chunks = ids
        .iter()
        .flat_map(|(shard, ids)| ids.chunks(IDS_PER_COMMAND).map(|c| (*shard, c.to_vec())));
    chunks.collect()
}

#[async_trait]
impl Queue for WorkQueue {
    async fn receive(
        &self,
        shards: &[Source],
        limit: usize,
    ) -> Result<Option<Vec<Result<Message>>>> {
        let mut found = Vec::new();
        match self.claim(shards, limit, &mut found).await {
            Ok(has_ended) => Ok((!has_ended).then_some(found)),
            Err(error) => {
                self.progress.lock().in_doubt_until =
                    Instant::now() + self.lease + 2 * LONGEST_WAIT;
                if found.is_empty() { Err(error) } else { Ok(Some(found)) }
            }
        }
    }

    async fn start_at(&self, positions: &[(ShardId, Cursor)]) -> Result<()> {
        let mut pipeline = redis::pipe();
        for (shard, cursor) in positions {
            pipeline.cmd("XGROUP").arg((
                "CREATE",
                self.redis.key(shard),
                &self.group,
                id_before(*cursor),
            ));
            pipeline.arg(("MKSTREAM", "ENTRIESREAD", entries_read(*cursor)));
        }
        let replies = self.redis.control.run(&pipeline).await?.into_iter();
        replies.filter(|reply| !reply.says("BUSYGROUP")).try_for_each(|reply| reply.ok().map(drop))
    }

    async fn ack(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        let mut pipeline = redis::pipe();
        for (shard, ids) in by_shard(messages) {
            pipeline.cmd("XACK").arg(self.redis.key(shard)).arg(&self.group).arg(ids);
        }
        self.redis.control.all_ok(&pipeline).await
    }

    async fn keep(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        self.touch(messages, KEEP).await
    }

    async fn leave(&self, shards: &[ShardId]) -> Result<()> {
        let mut pipeline = redis::pipe();
        shards.iter().for_each(|shard| self.script(&mut pipeline, LEAVE, shard));
        self.redis.control.all_ok(&pipeline).await
    }
}
