//! Rows as the values that they were decoded to, so that a busy key is not decoded and encoded for each record.

use std::any::Any;

use foldhash::HashMap;
use sea_streamer_types::{Bytes, Result};
use serde::Serialize;

use super::super::{RowKey, store::encode_row};

/// What an entry costs beyond its key and its value.
const OVERHEAD_BYTES: usize = 160;

pub(super) trait Typed: Any + Send + Sync {
    fn encode(&self) -> Result<Bytes>;
}

/// A row that has been decoded, or has yet to be encoded.
pub(crate) struct TypedRow<T> {
    pub(crate) value: T,
    pub(crate) time: i64,
    pub(crate) version: u8,
}

impl<T: Serialize + Send + Sync + 'static> Typed for TypedRow<T> {
    fn encode(&self) -> Result<Bytes> {
        encode_row(self.version, &self.value, self.time)
    }
}

pub(super) struct Entry {
    /// `None` if there is no such row.
    pub(super) row: Option<Box<dyn Typed>>,
    /// The batch whose changes have the row, or 0.
    pub(super) batch: u64,
    /// The updates that those changes lack.
    pub(super) unwritten: u32,
    /// The row's size when it was last encoded.
    pub(super) size: u32,
}

impl Entry {
    /// The outer `None` is for a row of another type.
    #[inline]
    pub(super) fn get<T: Clone + 'static>(&self) -> Option<Option<(T, i64)>> {
        let Some(row) = &self.row else { return Some(None) };
        let row: &TypedRow<T> = (&**row as &dyn Any).downcast_ref()?;
        Some(Some((row.value.clone(), row.time)))
    }

    fn weight(&self, key: &[u8]) -> usize {
        OVERHEAD_BYTES + key.len() + 2 * self.size as usize
    }
}

/// It takes no new key when it is full, and is emptied at the next commit then.
#[derive(Default)]
pub(super) struct Cache {
    entries: HashMap<RowKey, Entry>,
    bytes: usize,
    pub(super) limit: usize,
}

impl Cache {
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.bytes < self.limit
    }

    #[inline]
    pub(super) fn get(&self, key: &[u8]) -> Option<&Entry> {
        self.entries.get(key)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, key: &[u8]) -> Option<&mut Entry> {
        self.entries.get_mut(key)
    }

    /// Returns the entry that was there.
    pub(super) fn set(&mut self, key: &[u8], entry: Option<Entry>) -> Option<Entry> {
        self.bytes += entry.as_ref().map_or(0, |entry| entry.weight(key));
        let old = match entry {
            Some(entry) => self.entries.insert(RowKey::from_slice(key), entry),
            None if self.entries.is_empty() => None,
            None => self.entries.remove(key),
        };
        self.bytes -= old.as_ref().map_or(0, |old| old.weight(key));
        old
    }

    /// The row, if the changes have an earlier value of it.
    #[inline]
    pub(super) fn unwritten(&self, key: &[u8]) -> Option<&dyn Typed> {
        self.get(key).filter(|entry| entry.unwritten > 0)?.row.as_deref()
    }

    /// Call it only when nothing is unwritten.
    pub(super) fn make_room(&mut self) {
        if !self.has_room() {
            self.entries.clear();
            self.bytes = 0;
        }
    }
}
