//! What a stream key holds and has held, and the positions within it.

use std::sync::atomic::Ordering::Relaxed;

use sea_streamer_types::{ErrorKind, Position, Result, Sequence, ShardId, backend::Cursor};

use crate::{
    Redis,
    entry::Entries,
    net::Link,
    wire::{Pipeline, Refusal, Reply},
};

/// No entry has this ID. A cursor that is before it stands in a key that does not exist, so that it
/// differs from one at the [start](FIRST_ID) of an empty stream, whose deletion has to be noticed.
pub(crate) const ORIGIN: Sequence = Sequence::pair(0, 0);
pub(crate) const FIRST_ID: Sequence = Sequence::pair(0, 1);

/// An entry of more bytes than this is not fetched again and again for the sake of a check.
pub(crate) const LARGE_ENTRY: usize = 16 << 10;
const REMEMBERED_KEYS: usize = 100_000;

/// `XINFO STREAM`, with its first and last entry made hollow if they have more than ARGV[1] bytes.
const BRIEF_INFO: &str = "
local info = redis.call('XINFO', 'STREAM', KEYS[1])
for i = 1, #info, 2 do
  local entry, bytes = (info[i] == 'first-entry' or info[i] == 'last-entry') and info[i + 1], 0
  for _, part in ipairs(entry and entry[2] or {}) do bytes = bytes + #part + 8 end
  if bytes > tonumber(ARGV[1]) then entry[2] = {} end
end
return info";

/// Counts the entries before ARGV[1]. Redis has no such command, so this walks the ones after it,
/// and gives up before that would hold the server up.
const ORDINAL: &str = "
local from, after, bytes = ARGV[1], 0, 0
while after < 10000 and bytes < 16777216 do
  local page = redis.call('XRANGE', KEYS[1], from, '+', 'COUNT', 20)
  after = after + #page
  if #page < 20 then
    local info = redis.call('XINFO', 'STREAM', KEYS[1])
    for i = 1, #info, 2 do
      if info[i] == 'entries-added' then return info[i + 1] - after end
    end
    break
  end
  for _, entry in ipairs(page) do
    for _, part in ipairs(entry[2]) do bytes = bytes + #part end
  end
  from = '(' .. page[#page][1]
end
return false";

/// The ID to give a command that reads or stores what comes *after* an ID.
pub(crate) fn id_before(cursor: Cursor) -> String {
    match cursor.next.parts() {
        (0, 0) => ORIGIN,
        (millis, 0) => Sequence::pair(millis - 1, u64::MAX),
        (millis, counter) => Sequence::pair(millis, counter - 1),
    }
    .to_string()
}

/// From `XINFO STREAM`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub(crate) length: u64,
    pub(crate) added: u64,
    pub(crate) first: Sequence,
    /// The highest ID that `XDEL` has removed. It makes counts inexact, because it removes from anywhere.
    pub(crate) deleted: Option<Sequence>,
    /// It has the last entry's fingerprint, unless that entry is gone or large.
    pub(crate) end: Cursor,
    pub(crate) has_large_entry: bool,
}

impl Extent {
    pub(crate) fn of_missing_key() -> Self {
        let end = Cursor::new(ORIGIN, Some(0));
        Self { length: 0, added: 0, first: ORIGIN, deleted: None, end, has_large_entry: false }
    }

    pub(crate) fn read(shard: &ShardId, field: &str, reply: Reply) -> Result<Self> {
        if reply.is_refused(Refusal::is_missing_key) {
            return Ok(Self::of_missing_key());
        }
        let mut info = reply.fields()?;
        let added = info.take("entries-added").number()?;
        let last = info.take("last-generated-id").id()?;
        let [first_entry, mut last_entry] =
            ["first-entry", "last-entry"].map(|name| Entries::one(shard, field, info.take(name)));
        let is_large = |entry: &Entries<'_>| entry.is_hollow() || entry.bytes() > LARGE_ENTRY;
        let has_large_entry = is_large(&first_entry) || is_large(&last_entry);
        let end = match last_entry.next() {
            Some(Ok(message)) if message.sequence() == last => {
                Cursor::new(last, added.checked_sub(1)).past_message(&message)
            }
            _ => Cursor::new(last.successor(), Some(added)),
        };
        Ok(Self {
            length: info.take("length").number()?,
            added,
            first: info.take("recorded-first-entry-id").id()?,
            deleted: Some(info.take("max-deleted-entry-id").id()?).filter(|&id| id != ORIGIN),
            end,
            has_large_entry,
        })
    }

    pub(crate) fn removed(self) -> u64 {
        self.added.saturating_sub(self.length)
    }

    pub(crate) fn beginning(self) -> Cursor {
        match (self.length, self.added) {
            // `XSETID` can give a last ID to a stream that has never had an entry.
            (_, 0) => Cursor::new(self.end.next.min(FIRST_ID), Some(0)),
            (0, _) => self.end,
            _ => Cursor::new(self.first, Some(self.removed())),
        }
    }

    /// Whether neither trimming nor `XDEL` can have removed an entry with this ID.
    pub(crate) fn must_hold(self, id: Sequence) -> bool {
        self.beginning().next <= id && self.deleted < Some(id)
    }
}

impl Redis {
    /// `XINFO STREAM` quotes the first and the last entry. Where one was large last time, a script
    /// leaves it on the server.
    pub(crate) async fn extents(&self, link: &Link, shards: &[&ShardId]) -> Result<Vec<Extent>> {
        let keys: Vec<_> = shards.iter().map(|shard| self.key(shard)).collect();
        let replies = loop {
            let may_script = !self.lacks_scripts.load(Relaxed);
            let (mut pipeline, mut are_scripts) = (Pipeline::new().sieved(), Vec::new());
            for key in &keys {
                let is_script = may_script && self.with_large_entry.lock().contains(key);
                if is_script {
                    pipeline.eval(BRIEF_INFO, &[key]).arg(LARGE_ENTRY);
                } else {
                    pipeline.cmd(("XINFO", "STREAM")).key(key);
                }
                are_scripts.push(is_script);
            }
            let replies = link.run(&pipeline).await?;
            let is_denied = |reply: &Reply| {
                reply.is_refused(|it| it.code() == "NOPERM" || it.is_unknown_command())
            };
            if !replies.iter().zip(are_scripts).any(|(reply, is)| is && is_denied(reply)) {
                break replies;
            }
            self.lacks_scripts.store(true, Relaxed);
        };

        let mut extents = Vec::with_capacity(shards.len());
        let mut large = self.with_large_entry.lock();
        for ((shard, key), reply) in shards.iter().zip(keys).zip(replies) {
            let extent = Extent::read(shard, &self.server.options.field, reply)
                .map_err(|error| error.with_stream(shard.stream()))?;
            if !extent.has_large_entry {
                large.remove(&key);
            } else if large.len() < REMEMBERED_KEYS {
                large.insert(key);
            }
            extents.push(extent);
        }
        Ok(extents)
    }

    /// How many entries have been added before `id`, if the user may run scripts and it is near the end.
    pub(crate) async fn ordinal(&self, shard: &ShardId, id: Sequence) -> Result<Option<u64>> {
        let mut count = Pipeline::new();
        count.eval(ORDINAL, &[self.key(shard)]).arg(id.to_string());
        Ok(self.control.run(&count).await?.pop().and_then(|n| n.number().ok()))
    }

    pub(crate) async fn find(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
        let target = match position {
            Position::Earliest => ORIGIN,
            Position::Latest => Sequence::pair(u64::MAX, u64::MAX),
            Position::Sequence(sequence) => Sequence::pair(sequence.parts().0, sequence.parts().1),
            Position::Time(time) => Sequence::pair(time.as_millis().try_into().unwrap_or(0), 0),
            _ => return Err(self.server.address.error(ErrorKind::Unsupported, "unknown position")),
        };
        let extents = self.extents(&self.control, &Vec::from_iter(shards)).await?;
        let mut cursors = Vec::with_capacity(shards.len());
        for (shard, extent) in shards.iter().zip(extents) {
            cursors.push(if target <= extent.beginning().next || extent.length == 0 {
                extent.beginning()
            } else if target >= extent.end.next {
                extent.end
            } else {
                Cursor::new(target, self.ordinal(shard, target).await?)
            });
        }
        Ok(cursors)
    }
}
