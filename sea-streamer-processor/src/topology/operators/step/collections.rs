//! A step's maps and lists. Each entry is a row, so a call costs what it touches.

use std::{
    marker::PhantomData,
    ops::{Bound, RangeBounds},
};

use sea_streamer_types::{Bytes, Error, ErrorKind, Result};

use super::{Keyed, keyed::Loan};
use crate::{
    topology::{
        Data, OrderedKey,
        expiry::Expiry,
        port::NodeId,
        state::{Row, RowKey, Store, Tag, after, beyond, read_ordered, split_tail},
    },
    wrong,
};

const PAGE: usize = 256;

impl Loan {
    /// Up to `limit` rows that have not expired.
    pub(super) fn scan_live(
        &mut self,
        expiry: Option<&Expiry>,
        mut start: RowKey,
        end: &[u8],
        limit: usize,
    ) -> Result<Vec<Row>> {
        let Some(expiry) = expiry else { return self.rows.scan_front(&start, end, limit) };
        let mut live = Vec::new();
        while live.len() < limit
            && let page @ [.., (last, _)] =
                &self.rows.scan_front(&start, end, limit - live.len())?[..]
        {
            start = after(last);
            for (row, value) in page {
                if expiry.is_live(read_ordered(value), self.now) {
                    live.push((row.clone(), value.clone()));
                } else {
                    // Otherwise each call would pass it again until its timer has fired.
                    self.rows.delete(row)?;
                }
            }
        }
        Ok(live)
    }
}

#[derive(Clone)]
pub(super) struct Collection {
    pub(super) step: NodeId,
    pub(super) store: Store,
    pub(super) expiry: Option<Expiry>,
}

/// One key's part of a collection, during a call.
struct Entries<'a> {
    store: &'a Store,
    expiry: Option<&'a Expiry>,
    key: &'a [u8],
    /// That of what is written now.
    time: i64,
    loan: &'a mut Loan,
}

impl Collection {
    fn open<S, O, T>(
        &self,
        keyed: &mut Keyed<S, O>,
        work: impl FnOnce(&mut Entries) -> Result<T>,
    ) -> Result<T> {
        let (store, expiry, meta) = (&self.store, self.expiry.as_ref(), &keyed.meta);
        keyed.loan.access(|loan| {
            if loan.step != self.step {
                return Err(wrong(format!("{:?} belongs to another step", store.name())));
            }
            let (key, time) = (meta.key().unwrap_or_default(), meta.time.max(loan.now));
            work(&mut Entries { store, expiry, key, time, loan })
        })
    }
}

impl Entries<'_> {
    fn row(&self, tail: &[u8]) -> RowKey {
        self.store.with_tail(Tag::Member, self.key, tail)
    }

    fn get<V: Data>(&mut self, store: &Store, row: &[u8]) -> Result<Option<(V, i64)>> {
        let found = store.get_cached(&mut self.loan.rows, row)?;
        Ok(found.filter(|(_, time)| self.expiry.is_none_or(|it| it.is_live(*time, self.loan.now))))
    }

    fn put<V: Data>(&mut self, store: &Store, row: RowKey, value: V) -> Result<()> {
        if let Some(expiry) = self.expiry {
            let last = store.get_cached::<V>(&mut self.loan.rows, &row)?.map(|(_, time)| time);
            self.time = self.time.max(last.unwrap_or(self.time));
            if expiry.needs_timer(last, self.time) {
                self.loan.expiring.push((expiry.clone(), row.clone(), self.time));
            }
        }
        store.put_cached(&mut self.loan.rows, &row, value, self.time)
    }

    /// The rows whose tails are within `tails`.
    fn scan(&mut self, tails: (Bound<Vec<u8>>, Bound<Vec<u8>>), limit: usize) -> Result<Vec<Row>> {
        let start = match tails.0 {
            Bound::Included(tail) => self.row(&tail),
            Bound::Excluded(tail) => after(&self.row(&tail)),
            Bound::Unbounded => self.row(b""),
        };
        let end = match tails.1 {
            Bound::Included(tail) => after(&self.row(&tail)),
            Bound::Excluded(tail) => self.row(&tail),
            Bound::Unbounded => beyond(&self.row(b"")),
        };
        self.loan.scan_live(self.expiry, start, &end, limit)
    }

    fn tail_of<K: OrderedKey>(&self, row: &Bytes) -> Result<K> {
        let damaged = || {
            Error::new(ErrorKind::Backend, format!("a key in {:?} is damaged", self.store.name()))
        };
        K::read(&mut split_tail(self.store.name_in(row)).1).ok_or_else(damaged)
    }

    fn clear(&mut self) -> Result<()> {
        let (mut start, end) = (self.row(b""), beyond(&self.row(b"")));
        while let page @ [.., (last, _)] = &self.loan.rows.scan_front(&start, &end, PAGE)?[..] {
            page.iter().try_for_each(|(row, _)| self.loan.rows.delete(row))?;
            start = after(last);
        }
        Ok(())
    }
}

/// A sorted map for each of a step's keys. [`StepSetup::map`](super::StepSetup::map) makes one.
///
/// # Errors
/// A value that cannot be stored fails the record. State that cannot be read stops the application.
pub struct MapState<K, V>(pub(super) Collection, pub(super) PhantomData<fn(K) -> V>);

impl<K: OrderedKey, V: Data> MapState<K, V> {
    /// The value for `key`.
    pub fn get<S, O>(&self, keyed: &mut Keyed<S, O>, key: &K) -> Result<Option<V>> {
        self.0.open(keyed, |map| {
            Ok(map.get(map.store, &map.row(&key.spelt()))?.map(|(value, _)| value))
        })
    }

    /// Sets the value for `key`.
    pub fn insert<S, O>(&self, keyed: &mut Keyed<S, O>, key: &K, value: V) -> Result<()> {
        self.0.open(keyed, |map| map.put(map.store, map.row(&key.spelt()), value))
    }

    /// Deletes `key`, if it is there.
    pub fn remove<S, O>(&self, keyed: &mut Keyed<S, O>, key: &K) -> Result<()> {
        self.0.open(keyed, |map| map.loan.rows.delete(&map.row(&key.spelt())))
    }

    /// The first `limit` entries within `keys`, in order.
    pub fn range<S, O>(
        &self,
        keyed: &mut Keyed<S, O>,
        keys: impl RangeBounds<K>,
        limit: usize,
    ) -> Result<Vec<(K, V)>> {
        self.0.open(keyed, |map| {
            let rows = map
                .scan((keys.start_bound().map(K::spelt), keys.end_bound().map(K::spelt)), limit)?;
            rows.iter()
                .map(|(row, value)| Ok((map.tail_of(row)?, map.store.decode(value)?.0)))
                .collect()
        })
    }

    /// Deletes all entries. One call can delete some 400,000.
    pub fn clear<S, O>(&self, keyed: &mut Keyed<S, O>) -> Result<()> {
        self.0.open(keyed, |map| map.clear())
    }
}

/// A list for each of a step's keys, which grows at its back. [`StepSetup::list`](super::StepSetup::list) makes one.
///
/// # Errors
/// As for [`MapState`].
pub struct ListState<V> {
    pub(super) entries: Collection,
    /// The same store, for the lists' ends, which no migration is about.
    pub(super) ends: Store,
    pub(super) value: PhantomData<fn() -> V>,
}

impl<V: Data> ListState<V> {
    /// The number of the first entry, and of the next to come. Later entries are no older, so they expire
    /// from the front.
    fn ends(&self, list: &mut Entries) -> Result<(u64, u64)> {
        let row = self.ends.with_tail(Tag::Note, list.key, b"");
        let Some(((front, back), time)) = list.get::<(u64, u64)>(&self.ends, &row)? else {
            return Ok((0, 0));
        };
        list.time = list.time.max(time);
        if list.expiry.is_none() {
            return Ok((front, back));
        }
        let first = list.scan(numbered(front, back), 1)?.pop();
        Ok((first.map_or(Ok(back), |(row, _)| list.tail_of(&row))?, back))
    }

    fn set_ends(&self, list: &mut Entries, (front, back): (u64, u64)) -> Result<()> {
        let row = self.ends.with_tail(Tag::Note, list.key, b"");
        if front == back {
            list.loan.rows.delete(&row)
        } else {
            list.put(&self.ends, row, (front, back))
        }
    }

    /// Adds a value at the back.
    pub fn push<S, O>(&self, keyed: &mut Keyed<S, O>, value: V) -> Result<()> {
        self.entries.open(keyed, |list| {
            let (front, back) = self.ends(list)?;
            list.put(list.store, list.row(&back.to_be_bytes()), value)?;
            self.set_ends(list, (front, back + 1))
        })
    }

    /// Takes the value at the front.
    pub fn pop_front<S, O>(&self, keyed: &mut Keyed<S, O>) -> Result<Option<V>> {
        self.entries.open(keyed, |list| {
            let (front, back) = self.ends(list)?;
            if front == back {
                return Ok(None);
            }
            let row = list.row(&front.to_be_bytes());
            let first = list.get(list.store, &row)?;
            list.loan.rows.delete(&row)?;
            self.set_ends(list, (front + 1, back)).map(|()| first.map(|(value, _)| value))
        })
    }

    /// The number of values.
    pub fn len<S, O>(&self, keyed: &mut Keyed<S, O>) -> Result<usize> {
        self.entries
            .open(keyed, |list| self.ends(list).map(|(front, back)| (back - front) as usize))
    }

    /// The values at those of these `places` that the list has, the front being 0.
    pub fn range<S, O>(
        &self,
        keyed: &mut Keyed<S, O>,
        places: impl RangeBounds<usize>,
    ) -> Result<Vec<V>> {
        self.entries.open(keyed, |list| {
            let (front, back) = self.ends(list)?;
            let number = |place: usize, past: u64| {
                front.saturating_add(place as u64).saturating_add(past).min(back)
            };
            let start = match places.start_bound() {
                Bound::Included(&place) => number(place, 0),
                Bound::Excluded(&place) => number(place, 1),
                Bound::Unbounded => front,
            };
            let end = match places.end_bound() {
                Bound::Included(&place) => number(place, 1),
                Bound::Excluded(&place) => number(place, 0),
                Bound::Unbounded => back,
            };
            let rows = list.scan(numbered(start, end), usize::MAX)?;
            rows.iter().map(|(_, value)| Ok(list.store.decode(value)?.0)).collect()
        })
    }

    /// Deletes all values. One call can delete some 400,000.
    pub fn clear<S, O>(&self, keyed: &mut Keyed<S, O>) -> Result<()> {
        self.entries.open(keyed, |list| list.clear().and_then(|()| self.set_ends(list, (0, 0))))
    }
}

fn numbered(start: u64, end: u64) -> (Bound<Vec<u8>>, Bound<Vec<u8>>) {
    (Bound::Included(start.to_be_bytes().into()), Bound::Excluded(end.to_be_bytes().into()))
}
