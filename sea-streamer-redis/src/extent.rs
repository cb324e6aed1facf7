//! What a stream key holds and has held, and the positions within it.

use sea_streamer_types::{ErrorKind, Position, Result, Sequence, ShardId, backend::Cursor};

use crate::{
    Redis,
    wire::{Pipeline, Reply},
};

const ORIGIN: Sequence = Sequence::pair(0, 0);

/// Counts the entries before ARGV[1]. Redis has no such command, so this walks the ones after it,
/// and gives up before that would hold the server up.
const ORDINAL: &str = "
local from, after = ARGV[1], 0
for _ = 1, 100 do
  local page = redis.call('XRANGE', KEYS[1], from, '+', 'COUNT', 100)
  after = after + #page
  if #page < 100 then
    local info = redis.call('XINFO', 'STREAM', KEYS[1])
    for i = 1, #info, 2 do
      if info[i] == 'entries-added' then return info[i + 1] - after end
    end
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

/// From `XINFO STREAM`. A key that does not exist is like a new stream.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    length: u64,
    pub(crate) added: u64,
    first: Sequence,
    last: Sequence,
    /// `XDEL` makes counts inexact, because it removes from anywhere.
    pub(crate) has_deletions: bool,
}

impl Extent {
    pub(crate) fn ask(pipeline: &mut Pipeline, key: &str) {
        pipeline.cmd(("XINFO", "STREAM")).key(key);
    }

    pub(crate) fn read(reply: Reply) -> Result<Self> {
        if reply.says("no such key") {
            return Ok(Self {
                length: 0,
                added: 0,
                first: ORIGIN,
                last: ORIGIN,
                has_deletions: false,
            });
        }
        let mut info = reply.fields()?;
        Ok(Self {
            length: info.take("length").number()?,
            added: info.take("entries-added").number()?,
            first: info.take("recorded-first-entry-id").id()?,
            last: info.take("last-generated-id").id()?,
            has_deletions: info.take("max-deleted-entry-id").id()? != ORIGIN,
        })
    }

    pub(crate) fn removed(self) -> u64 {
        self.added.saturating_sub(self.length)
    }

    pub(crate) fn beginning(self) -> Cursor {
        if self.length == 0 { self.end() } else { Cursor::new(self.first, Some(self.removed())) }
    }

    pub(crate) fn end(self) -> Cursor {
        Cursor::new(self.last.successor(), Some(self.added))
    }
}

impl Redis {
    pub(crate) async fn find(&self, shards: &[ShardId], position: Position) -> Result<Vec<Cursor>> {
        let target = match position {
            Position::Earliest => ORIGIN,
            Position::Latest => Sequence::pair(u64::MAX, u64::MAX),
            Position::Sequence(sequence) => Sequence::pair(sequence.parts().0, sequence.parts().1),
            Position::Time(time) => Sequence::pair(time.as_millis().try_into().unwrap_or(0), 0),
            _ => return Err(self.server.address.error(ErrorKind::Unsupported, "unknown position")),
        };
        let mut pipeline = Pipeline::new();
        for shard in shards {
            Extent::ask(&mut pipeline, &self.key(shard));
        }
        let mut cursors = Vec::with_capacity(shards.len());
        for (shard, reply) in shards.iter().zip(self.control.run(&pipeline).await?) {
            let extent = Extent::read(reply).map_err(|error| error.with_stream(shard.stream()))?;
            cursors.push(if target <= extent.beginning().next {
                extent.beginning()
            } else if target >= extent.end().next {
                extent.end()
            } else {
                let mut count = Pipeline::new();
                count.eval(ORDINAL, &[self.key(shard)]).arg(target.to_string());
                // The count is a nicety; a user who may not run scripts does without.
                let ordinal = self.control.run(&count).await?.pop().and_then(|n| n.number().ok());
                Cursor::new(target, ordinal)
            });
        }
        Ok(cursors)
    }
}
