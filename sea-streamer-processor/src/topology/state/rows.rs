//! One task's rows, as its operators see them.

use std::{
    collections::BTreeMap,
    ops::{Bound, Range},
    sync::Arc,
};

use sea_streamer_types::{Bytes, Result};

use serde::Serialize;

use super::{
    RowKey, Snapshot,
    cache::{Cache, Entry, Typed, TypedRow},
};

/// What a changed row costs beyond its bytes, up to the moment that it is sent.
const OVERHEAD_BYTES: usize = 256;

/// No server's limit is below this, unless it is set so.
const LARGE_ROW: usize = 16 << 10;

/// A value that owns memory may grow, so it is encoded, and thereby measured, after so many updates.
const MOST_UNWRITTEN: u32 = 15;

/// A scan that passes so many deleted rows before it finds one spares the next scan that.
const LONG_GAP: usize = 16;

/// A deleted row has no value.
pub(crate) type Changes = BTreeMap<Bytes, Option<Bytes>>;

/// A key and its value.
pub(crate) type Row = (Bytes, Bytes);

/// The committed rows, under the changes that are being committed, under the changes since.
#[derive(Default)]
pub(crate) struct Rows {
    /// Held only while working, because the disk cannot reuse what a snapshot may see.
    pub(crate) committed: Snapshot,
    /// The snapshot may or may not have them yet.
    sealed: Option<Arc<Changes>>,
    /// They have every key that has changed, but the cache may have a later value.
    changes: Changes,
    changed_bytes: usize,
    /// How many times the changes have been sealed.
    seals: u64,
    cache: Cache,
    /// The keys that the cache may have a later value for.
    unwritten: Vec<RowKey>,
    /// Whether a value may be encoded when its record can no longer be taken back.
    pub(crate) may_defer: bool,
    /// Ranges that have no row, from each key to before its value. They do not overlap.
    gaps: BTreeMap<RowKey, RowKey>,
    /// What each change since the last [`settle`](Self::settle) has replaced, and their keys end to end.
    undo: Vec<Undo>,
    undo_keys: Vec<u8>,
}

struct Undo {
    key: Range<usize>,
    change: Replaced,
    entry: Option<Entry>,
    changed_bytes: usize,
    is_large: bool,
}

/// What a key had among the changes.
enum Replaced {
    Untouched,
    Nothing,
    Change(Option<Bytes>),
}

impl Rows {
    pub(crate) fn over(committed: Snapshot) -> Self {
        Self { committed, ..Self::default() }
    }

    pub(crate) fn changed_bytes(&self) -> usize {
        self.changed_bytes
    }

    /// The default is to cache nothing.
    pub(crate) fn set_cache_size(&mut self, bytes: usize) {
        self.cache.limit = bytes;
    }

    /// Encodes the values that only the cache has.
    pub(crate) fn flush(&mut self) -> Result<()> {
        for key in std::mem::take(&mut self.unwritten) {
            if let Some(row) = self.cache.unwritten(&key).map(Typed::encode).transpose()? {
                let row_in_cache = self.cache.set(&key, None).and_then(|entry| entry.row);
                self.change(&key, Some(row), row_in_cache);
            }
        }
        Ok(())
    }

    /// Hands over the changes, which stay in sight until they are [forgotten](Self::forget_sealed).
    /// [Flush](Self::flush) them first.
    pub(crate) fn seal(&mut self) -> Arc<Changes> {
        debug_assert!(self.unwritten.is_empty());
        self.settle();
        self.cache.make_room();
        self.gaps.clear();
        (self.changed_bytes, self.seals) = (0, self.seals + 1);
        self.sealed.insert(Arc::new(std::mem::take(&mut self.changes))).clone()
    }

    /// Call it when every later snapshot has them.
    pub(crate) fn forget_sealed(&mut self) {
        self.sealed = None;
    }

    pub(crate) fn read<T>(&self, key: &[u8], read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        match self.changes.get(key) {
            Some(Some(value)) => Ok(Some(match self.cache.unwritten(key) {
                Some(row) => read(&row.encode()?),
                None => read(value),
            })),
            Some(None) => Ok(None),
            None => self.read_earlier(key, read),
        }
    }

    /// Reads a row as it was before the changes that are not sealed.
    pub(crate) fn read_earlier<T>(
        &self,
        key: &[u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        match self.sealed.as_ref().and_then(|sealed| sealed.get(key)) {
            Some(value) => Ok(value.as_deref().map(read)),
            None => self.committed.read(key, read),
        }
    }

    /// Reads a value and its time through the cache.
    #[inline]
    pub(super) fn read_cached<T: Serialize + Clone + Send + Sync + 'static>(
        &mut self,
        key: &[u8],
        version: u8,
        decode: impl FnOnce(&[u8]) -> Result<(T, i64)>,
    ) -> Result<Option<(T, i64)>> {
        let entry = self.cache.get(key);
        if let Some(found) = entry.and_then(Entry::get) {
            return Ok(found);
        }
        let is_wanted = entry.is_none() && self.cache.has_room();
        let (found, size) = self.read(key, |row| (decode(row), row.len() as u32))?.unzip();
        let found = found.transpose()?;
        if is_wanted {
            let row =
                found.clone().map(|(value, time)| Box::new(TypedRow { value, time, version }) as _);
            self.cache
                .set(key, Some(Entry { row, batch: 0, unwritten: 0, size: size.unwrap_or(0) }));
        }
        Ok(found)
    }

    /// A batch's first update of a row is encoded at once, and later ones mostly by [`flush`](Self::flush).
    #[inline]
    pub(super) fn put_cached<T: Serialize + Send + Sync + 'static>(
        &mut self,
        key: &[u8],
        row: TypedRow<T>,
    ) -> Result<()> {
        let most = if std::mem::needs_drop::<T>() { MOST_UNWRITTEN } else { u32::MAX };
        let is_wanted = match self.cache.get_mut(key) {
            Some(entry) if self.may_defer && entry.batch > self.seals && entry.unwritten < most => {
                if entry.unwritten == 0 {
                    self.unwritten.push(RowKey::from_slice(key));
                }
                let later =
                    Entry { row: Some(Box::new(row)), unwritten: entry.unwritten + 1, ..*entry };
                let earlier = std::mem::replace(entry, later);
                self.remember(key, Replaced::Untouched, Some(earlier), false);
                return Ok(());
            }
            Some(_) => true,
            None => self.cache.has_room(),
        };
        self.change(key, Some(row.encode()?), is_wanted.then(|| Box::new(row) as _));
        Ok(())
    }

    pub(crate) fn put(&mut self, key: &[u8], value: Bytes) {
        self.change(key, Some(value), None);
    }

    /// A row that comes and goes between two commits leaves no trace.
    pub(crate) fn delete(&mut self, key: &[u8]) -> Result<()> {
        if self.read_earlier(key, |_| ())?.is_some() {
            self.change(key, None, None);
        } else if let Some(value) = self.changes.remove(key) {
            let freed = OVERHEAD_BYTES + key.len() + value.as_ref().map_or(0, Bytes::len);
            let entry = self.cache.set(key, None);
            self.remember(key, Replaced::Change(value), entry, false);
            self.changed_bytes -= freed;
        }
        Ok(())
    }

    fn change(&mut self, key: &[u8], value: Option<Bytes>, row: Option<Box<dyn Typed>>) {
        let size = value.as_ref().map_or(0, Bytes::len);
        if value.is_some() && !self.gaps.is_empty() {
            self.end_gap_at(key);
        }
        let entry = row.map(|row| Entry {
            row: Some(row),
            batch: self.seals + 1,
            unwritten: 0,
            size: size as u32,
        });
        let entry = self.cache.set(key, entry);
        let (replaced, freed) = match self.changes.insert(Bytes::copy_from_slice(key), value) {
            Some(old) => {
                let freed = OVERHEAD_BYTES + key.len() + old.as_ref().map_or(0, Bytes::len);
                (Replaced::Change(old), freed)
            }
            None => (Replaced::Nothing, 0),
        };
        self.remember(key, replaced, entry, key.len() + size > LARGE_ROW);
        self.changed_bytes = self.changed_bytes + OVERHEAD_BYTES + key.len() + size - freed;
    }

    #[inline]
    fn remember(&mut self, key: &[u8], change: Replaced, entry: Option<Entry>, is_large: bool) {
        let start = self.undo_keys.len();
        self.undo_keys.extend_from_slice(key);
        let (key, changed_bytes) = (start..self.undo_keys.len(), self.changed_bytes);
        self.undo.push(Undo { key, change, entry, changed_bytes, is_large });
    }

    /// The changes so far will not be undone.
    #[inline]
    pub(crate) fn settle(&mut self) {
        self.undo.clear();
        self.undo_keys.clear();
    }

    /// For [`undo`](Self::undo), until the next [`settle`](Self::settle).
    pub(crate) fn mark(&self) -> usize {
        self.undo.len()
    }

    pub(crate) fn undo(&mut self, mark: usize) {
        self.gaps.clear();
        for Undo { key, change, entry, changed_bytes, .. } in self.undo.drain(mark..).rev() {
            let key = &self.undo_keys[key];
            self.changed_bytes = changed_bytes;
            self.cache.set(key, entry);
            match change {
                Replaced::Untouched => None,
                Replaced::Nothing => self.changes.remove(key),
                Replaced::Change(change) => {
                    self.changes.insert(Bytes::copy_from_slice(key), change)
                }
            };
        }
    }

    /// The rows changed since `mark` that a server might find too large.
    #[inline]
    pub(crate) fn large_since(
        &self,
        mark: usize,
    ) -> impl Iterator<Item = (&Bytes, &Option<Bytes>)> {
        let large = self.undo[mark..].iter().filter(|undo| undo.is_large);
        large.filter_map(|undo| self.changes.get_key_value(&self.undo_keys[undo.key.clone()]))
    }

    /// The keys from `start` to before `end` whose changes are not sealed.
    pub(crate) fn changed_keys(&self, start: &[u8], end: &[u8]) -> Vec<Bytes> {
        let range = (Bound::Included(start), Bound::Excluded(end));
        self.changes.range::<[u8], _>(range).map(|(key, _)| key.clone()).collect()
    }

    /// The latest change to each key, sealed or not, in order.
    fn changes_within(
        &self,
        start: &[u8],
        end: &[u8],
    ) -> impl Iterator<Item = (&Bytes, &Option<Bytes>)> + use<'_> {
        let range = (Bound::Included(start), Bound::Excluded(end));
        let older = self.sealed.as_ref().map(|sealed| sealed.range::<[u8], _>(range));
        let mut older = older.unwrap_or_default().peekable();
        let mut newer = self.changes.range::<[u8], _>(range).peekable();
        std::iter::from_fn(move || {
            let Some(&(key, _)) = newer.peek() else { return older.next() };
            older
                .next_if(|(old, _)| *old <= key)
                .filter(|(old, _)| *old != key)
                .or_else(|| newer.next())
        })
    }

    /// Up to `limit` rows from `start` to before `end`, in order.
    pub(crate) fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Row>> {
        self.scan_counting(start, end, limit, &mut 0)
    }

    /// Like [`scan`](Self::scan), for a range that is used as a queue. Passing its deleted rows each time
    /// would be quadratic.
    pub(crate) fn scan_front(
        &mut self,
        start: &[u8],
        end: &[u8],
        limit: usize,
    ) -> Result<Vec<Row>> {
        let known =
            self.gaps.range::<[u8], _>((Bound::Unbounded, Bound::Included(start))).next_back();
        let (from, skip_to) = match known.filter(|(_, after)| start < &after[..]) {
            Some((from, after)) => (&from[..], &after[..]),
            None => (start, start),
        };
        let mut deleted = 0;
        let rows = self.scan_counting(skip_to, end, limit, &mut deleted)?;
        if deleted >= LONG_GAP && limit > 0 {
            let (from, after) =
                (RowKey::from_slice(from), rows.first().map_or(end, |(key, _)| key));
            let within = (Bound::Included(&from[..]), Bound::Excluded(after));
            let covered: Vec<_> =
                self.gaps.range::<[u8], _>(within).map(|(from, _)| from.clone()).collect();
            covered.iter().for_each(|from| _ = self.gaps.remove(from));
            self.gaps.insert(from, RowKey::from_slice(after));
        }
        Ok(rows)
    }

    fn end_gap_at(&mut self, key: &[u8]) {
        let mut earlier = self.gaps.range_mut::<[u8], _>((Bound::Unbounded, Bound::Included(key)));
        if let Some((_, after)) = earlier.next_back().filter(|(_, after)| key < &after[..]) {
            *after = RowKey::from_slice(key);
        }
    }

    /// Adds the deleted rows that it has passed to `deleted`.
    fn scan_counting(
        &self,
        start: &[u8],
        end: &[u8],
        limit: usize,
        deleted: &mut usize,
    ) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        if start >= end {
            return Ok(rows);
        }
        let mut changes = self.changes_within(start, end).peekable();
        let mut live = |(key, value): (&Bytes, &Option<Bytes>)| {
            *deleted += usize::from(value.is_none());
            value.clone().map(|value| (key.clone(), value))
        };
        self.committed.scan(start, end, |key, value| {
            let mut is_replaced = false;
            while rows.len() < limit
                && let Some(change) = changes.next_if(|(changed, _)| &changed[..] <= key)
            {
                is_replaced = change.0 == key;
                rows.extend(live(change));
            }
            if !is_replaced && rows.len() < limit {
                rows.push((Bytes::copy_from_slice(key), Bytes::copy_from_slice(value)));
            }
            rows.len() < limit
        })?;
        rows.extend(changes.filter_map(live).take(limit - rows.len()));
        for (key, value) in rows.iter_mut().filter(|_| !self.unwritten.is_empty()) {
            if let Some(row) = self.cache.unwritten(key) {
                *value = row.encode()?;
            }
        }
        Ok(rows)
    }
}
