//! Counting before a repartitioning, where only the final count of each window is emitted.
//!
//! A task sends one tally for the records of a key that are sure to end up in the same windows. It is sent
//! with the event time that the task had at the first of them, so it is late only if that record would be.
//! Any other record is sent as it is, after the tallies so far.

use std::any::Any;

use foldhash::HashMap;
use sea_streamer_types::{Bytes, Record, Result};

use super::{
    context::{Context, HELD_BYTES, Held},
    envelope::Envelope,
    event::Meta,
    port::NodeId,
};

/// A tally cannot fail as a record can, so it must be far below any server's limit.
const LONGEST_KEY: usize = 1 << 10;

/// Which records a count cannot tell apart.
#[derive(Clone, Copy)]
pub(super) struct Grouping {
    pub(super) cut: Cut,
    /// How far behind its task's event time a record may be, and yet meet no closed window.
    pub(super) lag: i64,
}

#[derive(Clone, Copy)]
pub(super) enum Cut {
    Hops { size: i64, advance: i64 },
    Gaps(i64),
}

/// Some records of one key. The event that has it is dated at the latest.
#[derive(Clone, Copy)]
pub(super) struct Tally {
    pub(super) earliest: i64,
    pub(super) count: u64,
}

#[derive(Clone, Copy)]
struct Open {
    tally: Tally,
    latest: i64,
    /// The task's event time at the first record, and the least that a record's shard had.
    sent: i64,
    seen: i64,
}

enum Undo {
    Begun,
    Added(usize, Open),
    Sent(usize),
}

#[derive(Default)]
pub(super) struct Tallies {
    /// In the order in which they were begun.
    all: Vec<(Bytes, Open)>,
    /// So many of them have been written.
    sent: usize,
    /// The last one for each key, and first and last window. It may have been sent, or taken back.
    places: HashMap<(Bytes, i64, i64), (usize, u64)>,
    /// Tells apart the tallies that have had the same place.
    serials: Vec<u64>,
    undo: Vec<(u64, Undo)>,
}

impl Held for Tallies {
    fn forget_after(&mut self, number: u64) {
        while let Some((_, undo)) = self.undo.pop_if(|(held, _)| *held > number) {
            match undo {
                Undo::Begun => _ = (self.all.pop(), self.serials.pop()),
                Undo::Added(place, earlier) => self.all[place].1 = earlier,
                Undo::Sent(earlier) => self.sent = earlier,
            }
        }
    }
}

impl Tallies {
    /// Counts a record, unless it has to be sent by itself.
    #[inline]
    pub(super) fn add(cx: &mut Context, node: NodeId, grouping: Grouping, meta: &Meta) -> bool {
        let (time, now) = (meta.time, cx.time.max(meta.seen));
        let (first, last, reach, in_time_until) = match grouping.cut {
            Cut::Hops { size, advance } => {
                let first = (time - size).div_euclid(advance) + 1;
                (first, time.div_euclid(advance), size, first * advance + size - 1)
            }
            Cut::Gaps(gap) => (0, 0, gap, time),
        };
        // A search for a bad record needs each to have its own effects.
        let may_wait =
            now <= in_time_until.saturating_add(grouping.lag) && cx.search.limit.is_none();
        let Some(key) = meta.key.as_ref().filter(|key| may_wait && key.len() <= LONGEST_KEY) else {
            return false;
        };
        let held: &mut dyn Any = &mut **cx.held[node].get_or_insert_with(|| Box::<Self>::default());
        let Some(Self { all, sent, places, serials, undo }) = held.downcast_mut() else {
            return false;
        };
        if undo.last().is_some_and(|(number, _)| *number <= cx.held_settled) {
            undo.clear();
        }
        cx.held_count += 1;
        let (place, serial) = places.entry((key.clone(), first, last)).or_default();
        if *place >= *sent
            && serials.get(*place) == Some(serial)
            && let (_, open) = &mut all[*place]
            && (open.tally.earliest - reach..=open.latest + reach).contains(&time)
        {
            undo.push((cx.held_count, Undo::Added(*place, *open)));
            open.tally =
                Tally { earliest: time.min(open.tally.earliest), count: open.tally.count + 1 };
            (open.latest, open.seen) = (time.max(open.latest), meta.seen.min(open.seen));
            return true;
        }
        (*place, *serial) = (all.len(), cx.held_count);
        let tally = Tally { earliest: time, count: 1 };
        all.push((key.clone(), Open { tally, latest: time, sent: cx.time, seen: meta.seen }));
        serials.push(cx.held_count);
        undo.push((cx.held_count, Undo::Begun));
        cx.output_bytes += HELD_BYTES + key.len();
        true
    }

    /// Writes those that wait. They come back if the attempt that is under way fails.
    pub(super) fn send(cx: &mut Context, node: NodeId) -> Result<()> {
        let held = cx.held[node].as_mut().map(|held| &mut **held as &mut dyn Any);
        let Some(Self { all, sent, undo, .. }) = held.and_then(|held| held.downcast_mut()) else {
            return Ok(());
        };
        let records = all[*sent..].iter().map(|(key, Open { tally, latest, sent, seen })| {
            let envelope =
                Envelope::Tally(cx.shard, *sent, *latest, *seen, tally.earliest, tally.count);
            Ok(Record::new(envelope.payload(&[])?).with_key(key.clone()))
        });
        let records = records.collect::<Result<Vec<_>>>()?;
        if !records.is_empty() {
            cx.held_count += 1;
            undo.push((cx.held_count, Undo::Sent(std::mem::replace(sent, all.len()))));
        }
        records.into_iter().for_each(|record| cx.write(node, record));
        Ok(())
    }
}
