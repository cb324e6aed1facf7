use std::{
    collections::BTreeMap,
    ops::{Bound, Range},
    sync::Arc,
};

use sea_streamer_types::{Bytes, Result};

use super::Snapshot;

/// What a changed row costs beyond its bytes, up to the moment that it is sent.
const OVERHEAD_BYTES: usize = 256;

/// No server's limit is below this, unless it is set so.
const LARGE_ROW: usize = 16 << 10;

/// A deleted row has no value.
pub(crate) type Changes = BTreeMap<Bytes, Option<Bytes>>;

/// The committed rows, under the changes that are being committed, under the changes since.
#[derive(Default)]
pub(crate) struct Rows {
    /// Held only while working, because the disk cannot reuse what a snapshot may see.
    pub(crate) committed: Snapshot,
    /// The snapshot may or may not have them yet.
    sealed: Arc<Changes>,
    changes: Changes,
    changed_bytes: usize,
    /// What each change since the last [`settle`](Self::settle) has replaced, and their keys end to end.
    undo: Vec<Undo>,
    undo_keys: Vec<u8>,
}

struct Undo {
    key: Range<usize>,
    /// `None` if the key had no change.
    change: Option<Option<Bytes>>,
    changed_bytes: usize,
    is_large: bool,
}

impl Rows {
    pub(crate) fn over(committed: Snapshot) -> Self {
        Self { committed, ..Self::default() }
    }

    pub(crate) fn changed_bytes(&self) -> usize {
        self.changed_bytes
    }

    /// Hands over the changes, which stay in sight until they are [forgotten](Self::forget_sealed).
    pub(crate) fn seal(&mut self) -> Arc<Changes> {
        self.settle();
        (self.changed_bytes, self.sealed) = (0, Arc::new(std::mem::take(&mut self.changes)));
        self.sealed.clone()
    }

    /// Call it when every later snapshot has them.
    pub(crate) fn forget_sealed(&mut self) {
        self.sealed = Arc::default();
    }

    pub(crate) fn read<T>(&self, key: &[u8], read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        match self.changes.get(key) {
            Some(value) => Ok(value.as_deref().map(read)),
            None => self.read_earlier(key, read),
        }
    }

    /// Reads a row as it was before the changes that are not sealed.
    pub(crate) fn read_earlier<T>(
        &self,
        key: &[u8],
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        match self.sealed.get(key) {
            Some(value) => Ok(value.as_deref().map(read)),
            None => self.committed.read(key, read),
        }
    }

    pub(crate) fn put(&mut self, key: &[u8], value: Bytes) {
        self.change(key, Some(value));
    }

    /// A row that comes and goes between two commits leaves no trace.
    pub(crate) fn delete(&mut self, key: &[u8]) -> Result<()> {
        if self.read_earlier(key, |_| ())?.is_some() {
            self.change(key, None);
        } else if let Some(value) = self.changes.remove(key) {
            let freed = OVERHEAD_BYTES + key.len() + value.as_ref().map_or(0, Bytes::len);
            self.remember(key, Some(value), false);
            self.changed_bytes -= freed;
        }
        Ok(())
    }

    fn change(&mut self, key: &[u8], value: Option<Bytes>) {
        let added = key.len() + value.as_ref().map_or(0, Bytes::len);
        let replaced = match self.changes.get_mut(key) {
            Some(slot) => Some(std::mem::replace(slot, value)),
            None => self.changes.insert(Bytes::copy_from_slice(key), value),
        };
        let size =
            |old: &Option<Bytes>| OVERHEAD_BYTES + key.len() + old.as_ref().map_or(0, Bytes::len);
        let freed = replaced.as_ref().map_or(0, size);
        self.remember(key, replaced, added > LARGE_ROW);
        self.changed_bytes = self.changed_bytes + OVERHEAD_BYTES + added - freed;
    }

    #[inline]
    fn remember(&mut self, key: &[u8], change: Option<Option<Bytes>>, is_large: bool) {
        let start = self.undo_keys.len();
        self.undo_keys.extend_from_slice(key);
        let (key, changed_bytes) = (start..self.undo_keys.len(), self.changed_bytes);
        self.undo.push(Undo { key, change, changed_bytes, is_large });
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
        for Undo { key, change, changed_bytes, .. } in self.undo.drain(mark..).rev() {
            let key = &self.undo_keys[key];
            self.changed_bytes = changed_bytes;
            match change {
                Some(change) => self.changes.insert(Bytes::copy_from_slice(key), change),
                None => self.changes.remove(key),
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
        let [mut older, mut newer] =
            [&*self.sealed, &self.changes].map(|layer| layer.range::<[u8], _>(range).peekable());
        std::iter::from_fn(move || {
            let Some(&(key, _)) = newer.peek() else { return older.next() };
            older
                .next_if(|(old, _)| *old <= key)
                .filter(|(old, _)| *old != key)
                .or_else(|| newer.next())
        })
    }

    /// Up to `limit` rows from `start` to before `end`, in order.
    pub(crate) fn scan(
        &self,
        start: &[u8],
        end: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Bytes)>> {
        let mut rows = Vec::new();
        if start >= end {
            return Ok(rows);
        }
        let mut changes = self.changes_within(start, end).peekable();
        let live = |(key, value): (&Bytes, &Option<Bytes>)| Some((key.clone(), value.clone()?));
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
        Ok(rows)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::{super::Disk, *};

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]
        #[test]
        fn behaves_as_one_map_across_commits(
            commits in vec(vec((0u8..12, option::of(any::<u8>()), 0u8..12, 0usize..6), 0..20), 1..5),
            applied_at in 0usize..20,
        ) {
            let local = futures::executor::block_on(Disk::temporary(1 << 20).unwrap().claim("task"));
            let (mut model, mut rows) = (BTreeMap::new(), Rows::default());
            for steps in commits {
                let sealed = rows.seal();
                rows.committed = local.snapshot().unwrap();
                local.apply(&*sealed).unwrap();
                for (step, (key, value, other, limit)) in steps.into_iter().enumerate() {
                    if step == applied_at {
                        rows.committed = local.snapshot().unwrap();
                    } else if step == 2 * applied_at {
                        rows.forget_sealed();
                    }
                    let (mark, before) = (rows.mark(), (rows.changes.clone(), rows.changed_bytes()));
                    rows.put(&[other], vec![key; limit].into());
                    [key, other].iter().for_each(|key| rows.delete(&[*key]).unwrap());
                    rows.undo(mark);
                    prop_assert_eq!((rows.changes.clone(), rows.changed_bytes()), before);
                    match value {
                        Some(value) => (rows.put(&[key], vec![value].into()), model.insert(key, value)),
                        None => (rows.delete(&[key]).unwrap(), model.remove(&key)),
                    };
                    prop_assert_eq!(rows.read(&[other], |row| row[0]).unwrap(), model.get(&other).copied());
                    let found = rows.scan(&[other], &[10], limit).unwrap();
                    let expected = model.iter().filter(|(key, _)| (other..10).contains(key)).take(limit);
                    prop_assert!(found.iter().map(|(key, value)| (&key[0], &value[0])).eq(expected));
                }
                prop_assert_eq!(rows.changed_bytes() == 0, rows.changes.is_empty());
            }
        }
    }
}
