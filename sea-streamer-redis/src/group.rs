//! Leases, and positions kept in Redis's own consumer groups.

use std::time::Duration;

use sea_streamer_types::{
    Result, ShardId,
    backend::{Cursor, LeaseStore, async_trait},
};

use crate::{
    Redis,
    extent::{Extent, FIRST_ID, id_before},
    keys,
    wire::{Confirm, Fields, Pipeline, Refusal, Reply},
};

/// ARGV: the member, its presence, the lease.
const ANNOUNCE: &str = "
local now = redis.call('TIME')
local expiry = now[1] * 1000 + math.floor(now[2] / 1000) + ARGV[3]
redis.call('HSET', KEYS[1], ARGV[1], string.format('%.0f ', expiry) .. ARGV[2])
if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[3]) then redis.call('PEXPIRE', KEYS[1], ARGV[3]) end";

const MEMBERS: &str = "
local now, all, live = redis.call('TIME'), redis.call('HGETALL', KEYS[1]), {}
for i = 1, #all, 2 do
  local expiry, presence = string.match(all[i + 1], '^(%d+) (.*)$')
  if tonumber(expiry or 0) > now[1] * 1000 + now[2] / 1000 then
    live[#live + 1] = all[i]
    live[#live + 1] = presence
  else
    redis.call('HDEL', KEYS[1], all[i])
  end
end
return live";

/// ARGV: the member, the lease, whether to take a free one.
const HOLD: &str = "
local owner = redis.call('GET', KEYS[1])
if owner ~= ARGV[1] and (owner or ARGV[3] ~= '1') then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1";

const RELEASE: &str =
    "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end";

/// KEYS: the stream, the lease. ARGV: the group, the owner or '' for none, the last ID, the count,
/// how to treat which mark, whether a missing key may be made, the prefix of a cursor's mark, and the
/// rest of that. Returns 0 if it is refused, 1 if the key is missing, and otherwise 2 plus the number
/// of pending entries.
///
/// A position accounts for entries that `XREADGROUP` left pending, so those are cleared.
const COMMIT: &str = "
if (redis.call('GET', KEYS[2]) or '') ~= ARGV[2] then return 0 end
if ARGV[7] ~= '1' and redis.call('EXISTS', KEYS[1]) == 0 then return 1 end
local pending = redis.pcall('XPENDING', KEYS[1], ARGV[1])
if pending[1] == 0 then
  redis.call('XGROUP', 'SETID', KEYS[1], ARGV[1], ARGV[3], 'ENTRIESREAD', ARGV[4])
else
  if not pending.err then redis.call('XGROUP', 'DESTROY', KEYS[1], ARGV[1]) end
  redis.call('XGROUP', 'CREATE', KEYS[1], ARGV[1], ARGV[3], 'MKSTREAM', 'ENTRIESREAD', ARGV[4])
end
redis.call('XGROUP', ARGV[5], KEYS[1], ARGV[1], ARGV[6])
for _, consumer in ipairs(redis.call('XINFO', 'CONSUMERS', KEYS[1], ARGV[1])) do
  if string.sub(consumer[2], 1, #ARGV[8]) == ARGV[8] then
    redis.call('XGROUP', 'DELCONSUMER', KEYS[1], ARGV[1], consumer[2])
  end
end
redis.call('XGROUP', 'CREATECONSUMER', KEYS[1], ARGV[1], ARGV[8] .. ARGV[9])
return 2 + (pending[1] or 0)";

/// A consumer of this name marks a position as a mirror. Unlike a key, it goes when the group goes.
const MIRROR_MARK: &str = "sea-streamer:exactly-once";
/// A consumer whose name starts so has the whole cursor in the rest of it. It counts only while the
/// group is where it says, because other clients move the group and leave it be.
const CURSOR_MARK: &str = "sea-streamer:at:";
const CHECKPOINT_SUFFIX: &str = ":checkpoint";

fn cursor_in(consumer: &str) -> Option<Cursor> {
    let text = consumer.strip_prefix(CURSOR_MARK)?;
    let bare = text.strip_suffix(CHECKPOINT_SUFFIX);
    let mut cursor: Cursor = bare.unwrap_or(text).parse().ok()?;
    cursor.has_checkpoint = bare.is_some();
    Some(cursor)
}

/// Fits a position that another client has stored to the stream, so that it raises no false alarm. Its
/// ID may be any below the first entry's, and a restart may have set its count back.
fn fit_foreign(mut position: Cursor, extent: Extent) -> Cursor {
    let beginning = extent.beginning();
    if position.next > beginning.next {
        position.ordinal = position.ordinal.filter(|&read| read > extent.removed());
    }
    if position.next == extent.end.next {
        position.ordinal = Some(extent.added);
    } else if position.next <= beginning.next && extent.removed() == 0 && position.ordinal < Some(1)
    {
        position.ordinal = Some(0);
        if position.next > FIRST_ID {
            position.next = beginning.next;
        }
    }
    position
}

/// The value for `ENTRIESREAD`, without which `XINFO GROUPS` shows no lag.
pub(crate) fn entries_read(cursor: Cursor) -> String {
    cursor.ordinal.map_or("-1".to_owned(), |ordinal| ordinal.to_string())
}

/// The entries in a reply to `XINFO GROUPS` or `XINFO CONSUMERS`, by name.
pub(crate) fn by_name(reply: Reply) -> Result<Vec<(String, Fields)>> {
    if reply.is_refused(Refusal::is_missing_key) {
        return Ok(Vec::new());
    }
    let named =
        |group: Reply| group.fields().and_then(|mut info| Ok((info.take("name").text()?, info)));
    reply.list()?.map(named).collect()
}

impl Redis {
    pub(crate) async fn group_positions(
        &self,
        group: &str,
        shards: &[ShardId],
    ) -> Result<Vec<Option<Cursor>>> {
        let mut pipeline = Pipeline::new();
        for key in shards.iter().map(|shard| self.key(shard)) {
            // In this order, an entry that is claimed in between is still accounted for.
            pipeline.cmd(("XINFO", "GROUPS")).key(&key).cmd("XPENDING").key(&key).arg(group);
            pipeline.cmd(("XINFO", "CONSUMERS")).key(&key).arg(group);
        }
        let mut replies = self.control.run(&pipeline).await?.into_iter();
        let (mut positions, mut foreign) = (Vec::with_capacity(shards.len()), Vec::new());
        for index in 0..shards.len() {
            let [info, pending, consumers] =
                std::array::from_fn(|_| replies.next().unwrap_or_default());
            let found = by_name(info)?.into_iter().find(|(name, _)| name == group);
            let Some((_, mut info)) =
                found.filter(|_| !pending.is_refused(Refusal::is_missing_group))
            else {
                positions.push(None);
                continue;
            };
            let next = info.take("last-delivered-id").id()?.successor();
            let [_, oldest] = pending.tuple()?;
            let oldest = if oldest.is_nil() { next } else { oldest.id()? };
            let ordinal = info.optional_number("entries-read")?.filter(|_| oldest >= next);
            let plain = Cursor::new(oldest.min(next), ordinal);

            let consumers = if consumers.is_refused(Refusal::is_missing_group) {
                Vec::new()
            } else {
                by_name(consumers)?
            };
            let mut cursors = consumers.iter().filter_map(|(name, _)| cursor_in(name));
            let ours = cursors.find(|cursor| id_before(*cursor) == id_before(plain));
            foreign.extend(ours.is_none().then_some(index));
            let is_mirror = consumers.iter().any(|(name, _)| name == MIRROR_MARK);
            positions.push(Some(ours.unwrap_or(plain).mirror(is_mirror)));
        }

        let unfitted: Vec<_> = foreign.iter().map(|&index| &shards[index]).collect();
        for (index, extent) in
            foreign.into_iter().zip(self.extents(&self.control, &unfitted).await?)
        {
            positions[index] = positions[index].map(|position| fit_foreign(position, extent));
        }
        Ok(positions)
    }

    async fn flags(&self, pipeline: &Pipeline) -> Result<Vec<bool>> {
        let replies = self.control.run(pipeline).await?;
        replies.into_iter().map(|reply| Ok(reply.number()? == 1)).collect()
    }

    /// What [`COMMIT`] returns for each position.
    async fn store<'a>(
        &self,
        group: &str,
        owner: Option<&str>,
        positions: impl Iterator<Item = &'a (ShardId, Cursor)>,
        may_create: bool,
    ) -> Result<Vec<u64>> {
        let mut pipeline = Pipeline::confirming(Confirm::Writes);
        for (shard, cursor) in positions {
            let key = self.key(shard);
            let mark = if cursor.is_mirror { "CREATECONSUMER" } else { "DELCONSUMER" };
            pipeline.eval(COMMIT, &[&key, &keys::lease(&key, group)]);
            pipeline.arg((
                group,
                owner.unwrap_or_default(),
                id_before(*cursor),
                entries_read(*cursor),
            ));
            let suffix = if cursor.has_checkpoint { CHECKPOINT_SUFFIX } else { "" };
            let text = format!("{cursor}{suffix}");
            pipeline.arg((mark, MIRROR_MARK, u32::from(may_create), CURSOR_MARK, text));
        }
        self.durable.run(&pipeline).await?.into_iter().map(Reply::number).collect()
    }

    /// A shard's key may not have been made yet, but a stream that has been deleted is not brought back.
    async fn awaits_its_key(&self, (shard, cursor): &(ShardId, Cursor)) -> Result<bool> {
        let is_assumed = self.sharded.read().get(shard.stream()) == Some(&true);
        let mut has_record = Pipeline::new();
        has_record.cmd("EXISTS").key(&keys::layout(shard.stream()));
        Ok(id_before(*cursor) == "0-0"
            && (is_assumed || self.control.one(&has_record).await?.number()? > 0))
    }

    fn lease_keys<'a>(
        &'a self,
        group: &'a str,
        shards: &'a [ShardId],
    ) -> impl Iterator<Item = String> + 'a {
        shards.iter().map(move |shard| keys::lease(&self.key(shard), group))
    }
}

#[async_trait]
impl LeaseStore for Redis {
    async fn announce(&self, group: &str, member: &str, text: &str, lease: Duration) -> Result<()> {
        let mut pipeline = Pipeline::new();
        pipeline.eval(ANNOUNCE, &[keys::members(group)]);
        pipeline.arg((member, text, lease.as_millis() as u64));
        self.control.all_ok(&pipeline).await
    }

    async fn withdraw(&self, group: &str, member: &str) -> Result<()> {
        self.control
            .all_ok(Pipeline::new().cmd("HDEL").key(&keys::members(group)).arg(member))
            .await
    }

    async fn members(&self, group: &str) -> Result<Vec<(String, String)>> {
        let live = self.control.one(Pipeline::new().eval(MEMBERS, &[keys::members(group)])).await?;
        live.pairs()?.map(|(member, text)| Ok((member.text()?, text.text()?))).collect()
    }

    async fn owners(&self, group: &str, shards: &[ShardId]) -> Result<Vec<Option<String>>> {
        let mut pipeline = Pipeline::new();
        self.lease_keys(group, shards).for_each(|lease| _ = pipeline.cmd("GET").key(&lease));
        let owner = |reply: Reply| (!reply.is_nil()).then(|| reply.text()).transpose();
        self.control.run(&pipeline).await?.into_iter().map(owner).collect()
    }

    async fn hold(
        &self,
        group: &str,
        member: &str,
        shards: &[ShardId],
        lease: Duration,
        acquire: bool,
    ) -> Result<Vec<bool>> {
        let mut pipeline = Pipeline::new();
        for key in self.lease_keys(group, shards) {
            pipeline.eval(HOLD, &[key]);
            pipeline.arg((member, lease.as_millis() as u64, u32::from(acquire)));
        }
        self.flags(&pipeline).await
    }

    async fn release(&self, group: &str, member: &str, shards: &[ShardId]) -> Result<()> {
        let mut pipeline = Pipeline::new();
        for key in self.lease_keys(group, shards) {
            pipeline.eval(RELEASE, &[key]).arg(member);
        }
        self.control.all_ok(&pipeline).await
    }

    async fn commit(
        &self,
        group: &str,
        owner: Option<&str>,
        positions: &[(ShardId, Cursor)],
    ) -> Result<Vec<bool>> {
        let verdicts = self.store(group, owner, positions.iter(), false).await?;
        let mut are_stored = Vec::new();
        for (mut verdict, position @ (shard, _)) in verdicts.into_iter().zip(positions) {
            if verdict == 1 && self.awaits_its_key(position).await? {
                verdict = self
                    .store(group, owner, [position].into_iter(), true)
                    .await?
                    .pop()
                    .unwrap_or(0);
            }
            if verdict > 2 {
                tracing::warn!(
                    "group {group:?} had {} pending entries in {shard}, which their consumers no \
                     longer hold; to share a group with other clients, use balance=messages",
                    verdict - 2
                );
            }
            are_stored.push(verdict > 0);
        }
        Ok(are_stored)
    }
}
