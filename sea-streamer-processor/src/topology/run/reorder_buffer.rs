//! Puts a repartitioning's records back into the order of their senders' event times.
//!
//! They wait in memory. One sender may be far ahead of another, so at a commit they go among the task's rows,
//! many to a row. A row is named after its first record, and is taken back into memory when that is due.

use std::collections::BTreeMap;

use sea_streamer_types::{Bytes, Header, Message, Record, Result, ShardId, Timestamp};

use crate::topology::{
    context::Context,
    state::{Clock, RowKey, Store, after, read_ordered},
};

/// Far below any server's limit. A record that is larger has a row to itself.
const LARGEST_ROW: usize = 16 << 10;
const RECORD_OVERHEAD: usize = 32;
/// What a record costs in memory beyond its size.
const WAITING_OVERHEAD: usize = 192;
/// Ends the name of a row that has several records.
const SEVERAL: u8 = b'+';

/// The sender's time, and a serial number.
type Turn = (i64, u64);
type Stored = (Option<Bytes>, Vec<(String, Option<Bytes>)>, Bytes);

struct Waiting {
    record: Record,
    /// What it adds to the batch. One that has come back from a row adds nothing, so a batch can always go on.
    weight: usize,
}

pub(super) struct ReorderBuffer {
    store: Store,
    waiting: BTreeMap<Turn, Waiting>,
    first_row: Option<(Turn, RowKey)>,
    /// The record that has been handed out and has yet to have its effect, with its row if it has one.
    taken: Option<(Turn, Record, Option<RowKey>)>,
}

fn to_stored(record: &Record) -> Stored {
    let copy = |bytes: Option<&[u8]>| bytes.map(Bytes::copy_from_slice);
    let headers =
        record.headers().iter().map(|header| (header.name().to_owned(), copy(header.value())));
    (copy(record.key()), headers.collect(), copy(record.payload()).unwrap_or_default())
}

fn from_stored((key, headers, payload): Stored) -> Waiting {
    let record = Record::new(payload)
        .with_headers(headers.into_iter().map(|(name, value)| Header::new(name, value)));
    Waiting { record: key.into_iter().fold(record, Record::with_key), weight: 0 }
}

impl ReorderBuffer {
    pub(super) fn open(cx: &Context, shard: &ShardId) -> Result<Self> {
        // No store's name has a colon.
        let store = Store::new(&format!(":{}", shard.stream()));
        let mut buffer = Self { store, waiting: BTreeMap::new(), first_row: None, taken: None };
        buffer.find_first_row(cx, &buffer.row_of((i64::MIN, 0))).map(|()| buffer)
    }

    fn row_of(&self, (time, serial): Turn) -> RowKey {
        self.store.timer(Clock::Event, time, &serial.to_be_bytes())
    }

    fn find_first_row(&mut self, cx: &Context, from: &[u8]) -> Result<()> {
        let found = cx.rows.scan(from, &self.row_of((i64::MAX, 0)), 1)?.pop();
        self.first_row = found.map(|(row, _)| {
            let turn = self.store.name_in(&row).get(1..).unwrap_or_default();
            let serial =
                turn.get(8..).and_then(<[u8]>::first_chunk).map_or(0, |it| u64::from_be_bytes(*it));
            ((read_ordered(turn), serial), RowKey::from_slice(&row))
        });
        Ok(())
    }

    pub(super) fn earliest(&self) -> Option<i64> {
        let in_rows = self.first_row.as_ref().map(|(turn, _)| turn);
        let turns =
            [self.taken.as_ref().map(|(turn, ..)| turn), self.waiting.keys().next(), in_rows];
        turns.into_iter().flatten().map(|(time, _)| *time).min()
    }

    pub(super) fn push(&mut self, cx: &mut Context, time: i64, message: &Message) {
        let (serial, weight) =
            (u64::from_be_bytes(cx.next_serial()), WAITING_OVERHEAD + message.size());
        cx.output_bytes += weight;
        self.waiting.insert((time, serial), Waiting { record: message.into(), weight });
    }

    /// Hands the earliest record out. Call [`finish`](Self::finish) before the next.
    pub(super) fn take(&mut self, cx: &mut Context, shard: &ShardId) -> Result<Option<Message>> {
        let is_due = |(turn, _): &mut (Turn, _)| {
            self.waiting.keys().next().is_none_or(|first| *turn < *first)
        };
        if let Some((turn, row)) = self.first_row.take_if(is_due) {
            // A row of one record has the length of its name to tell it by.
            let records = match row.len() > self.row_of(turn).len() {
                true => self
                    .store
                    .get::<Vec<(Turn, Stored)>>(&cx.rows, &row)?
                    .map(|(records, _)| records),
                false => self.store.get(&cx.rows, &row)?.map(|(record, _)| vec![(turn, record)]),
            };
            self.waiting.extend(
                records.into_iter().flatten().map(|(turn, record)| (turn, from_stored(record))),
            );
            cx.rows.delete_existing(&row)?;
            self.find_first_row(cx, &after(&row))?;
        }
        let Some((turn, Waiting { record, weight })) = self.waiting.pop_first() else {
            return Ok(None);
        };
        cx.output_bytes = cx.output_bytes.saturating_sub(weight);
        self.taken = Some((turn, record.clone(), None));
        Ok(Some(Message::new(shard.clone(), 0.into(), Timestamp::from_millis(0), record)))
    }

    pub(super) fn finish(&mut self, cx: &mut Context) -> Result<()> {
        self.taken
            .take()
            .and_then(|(.., row)| row)
            .map_or(Ok(()), |row| cx.rows.delete_existing(&row))
    }

    /// Call it before each commit.
    pub(super) fn save(&mut self, cx: &mut Context) -> Result<()> {
        if let Some((turn, record, _)) = self.taken.take_if(|(.., row)| row.is_none()) {
            let row = self.write(cx, &[(turn, to_stored(&record))])?;
            self.taken = Some((turn, record, Some(row)));
        }
        let mut waiting = std::mem::take(&mut self.waiting).into_iter().peekable();
        while let Some((first, Waiting { record, .. })) = waiting.next() {
            let (mut records, mut size) = (vec![(first, to_stored(&record))], record.size());
            while let Some((turn, Waiting { record, .. })) =
                waiting.next_if(|(_, next)| size + next.record.size() < LARGEST_ROW)
            {
                size += record.size() + RECORD_OVERHEAD * (1 + record.headers().len());
                records.push((turn, to_stored(&record)));
            }
            let row = self.write(cx, &records)?;
            if self.first_row.as_ref().is_none_or(|(turn, _)| first < *turn) {
                self.first_row = Some((first, row));
            }
        }
        Ok(())
    }

    /// There is at least one record.
    fn write(&self, cx: &mut Context, records: &[(Turn, Stored)]) -> Result<RowKey> {
        let (mut row, time) = (self.row_of(records[0].0), records[0].0.0);
        if let [(_, record)] = records {
            self.store.put(&mut cx.rows, &row, record, time)?;
        } else {
            row.push(SEVERAL);
            self.store.put(&mut cx.rows, &row, &records, time)?;
        }
        Ok(row)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        /// A step is a push, with a time and a size; a taking; a finishing; a commit; or a commit and a restart.
        #[test]
        fn records_come_out_once_and_in_order(steps in vec((0..8u8, 0..20i64, 0..6000usize), 0..150)) {
            let (mut cx, shard) = (Context::new(0, 0), ShardId::new("s", 0));
            let (mut buffer, mut model, mut taken) = (ReorderBuffer::open(&cx, &shard).unwrap(), BTreeMap::new(), None);
            let draining = std::iter::repeat_n([(4, 0, 0), (5, 0, 0)], 150).flatten();
            for (number, (step, time, size)) in steps.into_iter().chain(draining).enumerate() {
                match step {
                    // Nothing can come before a record that has been handed out.
                    0..4 if taken.is_none() => {
                        let record = Record::new(vec![0; size]).with_key(number.to_string());
                        buffer.push(&mut cx, time, &Message::new(shard.clone(), 0.into(), Timestamp::from_millis(0), record));
                        model.insert((time, number), number.to_string());
                    }
                    4 if taken.is_none() => {
                        let message = buffer.take(&mut cx, &shard).unwrap();
                        prop_assert_eq!(message.as_ref().and_then(Message::key), model.values().next().map(String::as_bytes));
                        taken = message;
                    }
                    5 if taken.take().is_some() => {
                        buffer.finish(&mut cx).unwrap();
                        model.pop_first();
                    }
                    6 => buffer.save(&mut cx).unwrap(),
                    7 => {
                        buffer.save(&mut cx).unwrap();
                        (buffer, taken) = (ReorderBuffer::open(&cx, &shard).unwrap(), None);
                    }
                    _ => {}
                }
                prop_assert_eq!(buffer.earliest(), model.keys().next().map(|(time, _)| *time));
            }
            prop_assert!(model.is_empty() && cx.rows.scan(b"", b"\xff", 1).unwrap().is_empty());
        }
    }
}
