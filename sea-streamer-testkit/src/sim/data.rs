//! All that a simulated server holds. A backup is a clone of it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use sea_streamer_types::{
    Bytes, Loss, Message, Position, Record, Sequence, ShardId, StreamName, StreamOptions,
    Timestamp, backend::Cursor,
};

#[derive(Clone, Debug, Default)]
pub(super) struct Data {
    pub(super) refused_size: Option<usize>,
    pub(super) streams: BTreeMap<StreamName, Stream>,
    /// By group and member.
    pub(super) members: BTreeMap<(String, String), Lease>,
    /// By application and name.
    pub(super) tasks: BTreeMap<(String, String), Table>,
    /// The batches of each producer that have been written and may yet be retried.
    pub(super) producers: BTreeMap<String, BTreeSet<u64>>,
}

#[derive(Clone, Debug)]
pub(super) struct Stream {
    pub(super) identity: String,
    pub(super) options: StreamOptions,
    pub(super) shards: Vec<Shard>,
}

#[derive(Clone, Debug)]
pub(super) struct Shard {
    /// Sequence 0, tied to the stream's identity.
    origin: Cursor,
    pub(super) first: u64,
    pub(super) end: u64,
    pub(super) messages: VecDeque<Message>,
    pub(super) groups: BTreeMap<String, Group>,
}

/// One group's part in one shard.
#[derive(Clone, Debug, Default)]
pub(super) struct Group {
    /// As it was given, with all its evidence. In a work queue, the next message to hand out.
    pub(super) position: Option<Cursor>,
    pub(super) owner: Option<Lease>,
    /// What a work queue has handed out, by sequence.
    pub(super) claims: BTreeMap<u64, Lease>,
    /// A loss that a work queue has passed, until a member is known to have had the report.
    pub(super) unsettled: Option<Loss>,
}

#[derive(Clone, Debug)]
pub(super) struct Lease {
    /// Its holder; or, among the members, a member's text.
    pub(super) text: String,
    pub(super) expires: Timestamp,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Table {
    pub(super) holder: String,
    pub(super) commits: u64,
    pub(super) version: u64,
    pub(super) horizon: u64,
    pub(super) rows: BTreeMap<u64, (Bytes, Option<Bytes>)>,
    pub(super) versions: BTreeMap<Bytes, u64>,
}

pub(super) fn number(sequence: Sequence) -> u64 {
    sequence.parts().0
}

impl Lease {
    pub(super) fn is_live(&self) -> bool {
        Timestamp::now() < self.expires
    }
}

impl Group {
    pub(super) fn owner(&self) -> Option<&str> {
        self.owner.as_ref().filter(|lease| lease.is_live()).map(|lease| lease.text.as_str())
    }

    /// A message that is claimed and not acknowledged is still ahead.
    pub(super) fn resumes_at(&self) -> Option<Cursor> {
        let oldest = self.claims.keys().next().map(|&claimed| Cursor::new(claimed.into(), None));
        oldest.or(self.position)
    }
}

impl Data {
    pub(super) fn shard(&mut self, id: &ShardId) -> Option<&mut Shard> {
        self.streams.get_mut(id.stream())?.shards.get_mut(id.index() as usize)
    }

    pub(super) fn group(&mut self, id: &ShardId, group: &str) -> Option<&mut Group> {
        Some(self.shard(id)?.groups.entry(group.to_owned()).or_default())
    }

    /// `None` if the stream does not exist.
    pub(super) fn alter(&mut self, stream: &StreamName, new: &StreamOptions) -> Option<()> {
        let Stream { identity, options, shards } = self.streams.get_mut(stream)?;
        let count = shards.len().max(new.shards.unwrap_or(1) as usize);
        shards.resize(count, Shard::empty(identity));
        *options = new.clone().shards(count as u32);
        Some(())
    }

    /// Returns false if the stream exists.
    pub(super) fn create(&mut self, stream: &StreamName, options: &StreamOptions) -> bool {
        if self.streams.contains_key(stream) {
            return false;
        }
        let identity = format!("{:016x}", fastrand::u64(..));
        let shard = Shard::empty(&identity);
        let shards = vec![shard; options.shards.unwrap_or(1) as usize];
        self.streams.insert(stream.clone(), Stream { identity, options: options.clone(), shards });
        true
    }

    /// Writes all of the records, or none if a shard does not exist. With `marks`, each shard's last is
    /// followed by a sequence without a message, as a Kafka transaction's is.
    pub(super) fn append(
        &mut self,
        records: &[(ShardId, Record)],
        marks: bool,
    ) -> Option<Vec<Sequence>> {
        let shards: BTreeSet<_> = records.iter().map(|(id, _)| id).collect();
        shards.iter().try_for_each(|id| self.shard(id).map(drop))?;
        let mut sequences = Vec::new();
        for (id, record) in records {
            let shard = self.shard(id)?;
            sequences.push(shard.end.into());
            let message =
                Message::new(id.clone(), shard.end.into(), Timestamp::now(), record.clone());
            shard.messages.push_back(message);
            shard.end += 1;
        }
        for id in shards {
            self.shard(id)?.end += u64::from(marks);
        }
        Some(sequences)
    }

    /// As [`Backend::check_cursors`](sea_streamer_types::backend::Backend::check_cursors).
    pub(super) fn check(&mut self, id: &ShardId, at: Cursor) -> (Cursor, Option<Loss>) {
        let next = number(at.next);
        let Some(shard) = self.shard(id) else {
            let has_existed = at.has_identity() || next > 0;
            return (Cursor::new(0.into(), None), has_existed.then_some(Loss::Replaced));
        };
        let previous = at.previous().and_then(|previous| shard.from(number(previous)).next());
        if let Some(loss) = at.check(shard.cursor(shard.end), previous) {
            return (shard.cursor(shard.first), Some(loss));
        }
        // The sequence of a message that had a fingerprint cannot have become a gap, nor a gap a message.
        let is_gone = |sequence: Sequence| {
            number(sequence) >= shard.first
                && previous.is_none_or(|found| found.sequence() != sequence)
                || shard.from(number(sequence) + 1).next().is_some_and(|m| m.sequence() < at.next)
        };
        if at.previous().is_some_and(is_gone) {
            return (shard.cursor(shard.first), Some(Loss::RolledBack));
        }
        let last = shard.messages.iter().rfind(|message| message.sequence() < at.next);
        let known = last.map_or(shard.origin, |last| shard.origin.past_message(last));
        (at.skip_to(known.skip_to(shard.cursor(next))), None)
    }
}

impl Shard {
    fn empty(identity: &str) -> Self {
        let origin = Cursor::new(0.into(), None).in_stream(identity);
        Self { origin, first: 0, end: 0, messages: VecDeque::new(), groups: BTreeMap::new() }
    }

    pub(super) fn cursor(&self, sequence: u64) -> Cursor {
        self.origin.skip_to(Cursor::new(sequence.into(), None))
    }

    /// The messages from `sequence` on.
    pub(super) fn from(&self, sequence: u64) -> impl Iterator<Item = &Message> {
        let before = self.messages.partition_point(|message| number(message.sequence()) < sequence);
        self.messages.range(before..)
    }

    pub(super) fn locate(&self, position: Position) -> Cursor {
        self.cursor(match position {
            Position::Earliest => self.first,
            Position::Sequence(sequence) => number(sequence).clamp(self.first, self.end),
            Position::Time(time) => {
                let found = self.messages.iter().find(|message| message.timestamp() >= time);
                found.map_or(self.end, |message| number(message.sequence()))
            }
            _ => self.end,
        })
    }

    pub(super) fn trim(&mut self, before: u64) {
        self.first = before.clamp(self.first, self.end);
        self.messages.retain(|message| number(message.sequence()) >= before);
    }
}
