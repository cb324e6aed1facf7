//! One task's rows, as its operators see them.

mod cache;
mod scan;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, btree_map},
    ops::Range,
    sync::Arc,
};

pub(super) use cache::TypedRow;
use cache::{Cache, Entry, Typed};
use scan::Shortcuts;
use sea_streamer_types::{Bytes, Result};
use serde::Serialize;

use super::{RowKey, Snapshot};

/// What a changed row costs beyond its bytes, up to the moment that it is sent.
const OVERHEAD_BYTES: usize = 256;

/// No server's limit is below this, unless it is set so.
const LARGE_ROW: usize = 16 << 10;

/// A value that owns memory may grow, so it is encoded, and thereby measured, after so many updates.
const MOST_UNWRITTEN: u32 = 15;

/// A deleted row has no value.
pub(crate) type Changes = BTreeMap<Bytes, Option<Bytes>>;

/// Within the map's nodes, so that a search follows no pointers, and a row that comes and goes allocates less.
type ChangedKey = smallvec::SmallVec<[u8; 48]>;

#[derive(Clone)]
struct Change {
    value: Option<Bytes>,
    /// Whether there was a row before the batch, if that is known. It spares a deletion the disk.
    existed: Option<bool>,
}

/// The changes of one commit.
#[derive(Default)]
pub(crate) struct Batch(BTreeMap<ChangedKey, Change>);

impl Batch {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&[u8], Option<&Bytes>)> {
        self.0.iter().map(|(key, change)| (&key[..], change.value.as_ref()))
    }
}

/// A key and its value.
pub(crate) type Row = (Bytes, Bytes);

/// The committed rows, under the changes that are being committed, under the changes since.
#[derive(Default)]
pub(crate) struct Rows {
    /// Held only while working, because the disk cannot reuse what a snapshot may see.
    pub(crate) committed: Snapshot,
    /// The snapshot may or may not have them yet.
    sealed: Option<Arc<Batch>>,
    /// They have every key that has changed, but the cache may have a later value.
    changes: BTreeMap<ChangedKey, Change>,
    changed_bytes: usize,
    /// How many times the changes have been sealed.
    seals: u64,
    cache: Cache,
    /// The keys that the cache may have a later value for.
    unwritten: Vec<RowKey>,
    /// Whether a value may be encoded when its record can no longer be taken back.
    pub(crate) may_defer: bool,
    shortcuts: Shortcuts,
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
    Change(Change),
}

fn weight(key: &[u8], value: &Option<Bytes>) -> usize {
    OVERHEAD_BYTES + key.len() + value.as_ref().map_or(0, Bytes::len)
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
                self.change(&key, Some(row), None, row_in_cache);
            }
        }
        Ok(())
    }

    /// Hands over the changes, which stay in sight until they are [forgotten](Self::forget_sealed).
    /// [Flush](Self::flush) them first.
    pub(crate) fn seal(&mut self) -> Arc<Batch> {
        debug_assert!(self.unwritten.is_empty());
        self.settle();
        self.cache.make_room();
        self.shortcuts = Shortcuts::default();
        (self.changed_bytes, self.seals) = (0, self.seals + 1);
        self.sealed.insert(Arc::new(Batch(std::mem::take(&mut self.changes)))).clone()
    }

    /// Call it when every later snapshot has them.
    pub(crate) fn forget_sealed(&mut self) {
        self.sealed = None;
    }

    pub(crate) fn read<T>(&self, key: &[u8], read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        match self.changes.get(key).map(|change| &change.value) {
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
        match self.sealed.as_ref().and_then(|sealed| sealed.0.get(key)) {
            Some(change) => Ok(change.value.as_deref().map(read)),
            None => self.committed.read(key, read),
        }
    }

    pub(super) fn cached<T: Clone + 'static>(&self, key: &[u8]) -> Option<Option<(T, i64)>> {
        self.cache.get(key).and_then(Entry::get)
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
        let (is_wanted, exists) = match self.cache.get_mut(key) {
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
            Some(entry) => (true, Some(entry.row.is_some())),
            None => (self.cache.has_room(), None),
        };
        self.change(key, Some(row.encode()?), exists, is_wanted.then(|| Box::new(row) as _));
        Ok(())
    }

    pub(crate) fn put(&mut self, key: &[u8], value: Bytes) {
        self.change(key, Some(value), None, None);
    }

    /// Like [`put`](Self::put), for a key that has no row.
    pub(crate) fn put_new(&mut self, key: &[u8], value: Bytes) {
        self.change(key, Some(value), Some(false), None);
    }

    /// A row that comes and goes between two commits leaves no trace.
    pub(crate) fn delete(&mut self, key: &[u8]) -> Result<()> {
        self.remove(key, None)
    }

    /// Like [`delete`](Self::delete), for a key that is sure, or nearly so, to have a row.
    pub(crate) fn delete_existing(&mut self, key: &[u8]) -> Result<()> {
        self.remove(key, Some(true))
    }

    fn remove(&mut self, key: &[u8], exists: Option<bool>) -> Result<()> {
        let Some((owned, change)) = self.changes.remove_entry(key) else {
            if exists == Some(true) || self.read_earlier(key, |_| ())?.is_some() {
                self.change(key, None, Some(true), None);
            }
            return Ok(());
        };
        let existed = change
            .existed
            .map_or_else(|| self.read_earlier(key, |_| ()).map(|row| row.is_some()), Ok);
        let (freed, entry) = (weight(key, &change.value), self.cache.set(key, None));
        self.remember(key, Replaced::Change(change), entry, false);
        self.changed_bytes -= freed;
        if existed? {
            self.changed_bytes += weight(key, &None);
            self.changes.insert(owned, Change { value: None, existed: Some(true) });
        }
        Ok(())
    }

    /// `exists` says whether the key has a row so far, if that is known.
    fn change(
        &mut self,
        key: &[u8],
        value: Option<Bytes>,
        exists: Option<bool>,
        row: Option<Box<dyn Typed>>,
    ) {
        let (size, added) = (value.as_ref().map_or(0, Bytes::len), weight(key, &value));
        if value.is_some() {
            self.shortcuts.end_gap_at(key);
        }
        let entry = row.map(|row| Entry {
            row: Some(row),
            batch: self.seals + 1,
            unwritten: 0,
            size: size as u32,
        });
        let entry = self.cache.set(key, entry);
        let (replaced, freed) = match self.changes.entry(ChangedKey::from_slice(key)) {
            btree_map::Entry::Occupied(mut slot) => {
                let old = slot.insert(Change { value, existed: slot.get().existed });
                let freed = weight(key, &old.value);
                (Replaced::Change(old), freed)
            }
            btree_map::Entry::Vacant(slot) => {
                slot.insert(Change { value, existed: exists });
                (Replaced::Nothing, 0)
            }
        };
        self.remember(key, replaced, entry, key.len() + size > LARGE_ROW);
        self.changed_bytes = self.changed_bytes + added - freed;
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
        self.shortcuts.forget_gaps();
        for Undo { key, change, entry, changed_bytes, .. } in self.undo.drain(mark..).rev() {
            let key = &self.undo_keys[key];
            self.changed_bytes = changed_bytes;
            self.cache.set(key, entry);
            match change {
                Replaced::Untouched => None,
                Replaced::Nothing => self.changes.remove(key),
                Replaced::Change(change) => {
                    self.changes.insert(ChangedKey::from_slice(key), change)
                }
            };
        }
    }

    /// The rows changed since `mark` that a server might find too large.
    #[inline]
    pub(crate) fn large_since(&self, mark: usize) -> impl Iterator<Item = (&[u8], &Option<Bytes>)> {
        let large = self.undo[mark..].iter().filter(|undo| undo.is_large);
        let changes =
            large.filter_map(|undo| self.changes.get_key_value(&self.undo_keys[undo.key.clone()]));
        changes.map(|(key, change)| (&key[..], &change.value))
    }
}
