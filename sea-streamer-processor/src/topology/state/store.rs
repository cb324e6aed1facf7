//! How rows are spelt.
//!
//! A key is the store's name, a zero byte, a tag, and what the tag says. Times are big-endian with
//! the sign flipped, so that they sort. A row is a time and then a [value](super::value).

use std::sync::Arc;

use sea_streamer_types::{Bytes, Error, Result};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Row, Rows,
    rows::TypedRow,
    value::{Migration, pack, unpack},
};
use crate::topology::{Data, Window};

const INLINE_KEY: usize = 64;

/// Most fit without an allocation.
pub(crate) type RowKey = smallvec::SmallVec<[u8; INLINE_KEY]>;

#[inline(always)]
fn joined<const N: usize>(parts: [&[u8]; N]) -> RowKey {
    let (mut key, mut length) = ([0; INLINE_KEY], 0);
    for part in parts {
        let Some(room) = key.get_mut(length..length + part.len()) else {
            return parts.concat().into();
        };
        room.copy_from_slice(part);
        length += part.len();
    }
    RowKey::from_buf_and_len(key, length)
}

pub(super) fn encode_row(version: u8, value: &impl Serialize, time: i64) -> Result<Bytes> {
    let mut row = Vec::with_capacity(56);
    row.extend_from_slice(&ordered(time));
    pack(&mut row, version, value).map(|()| row.into())
}

/// Rows whose names go on with a key's length in four bytes, the key, and a tail.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tag {
    /// The tail is its start and its end.
    Window = b'w' as isize,
    /// Some of a key's [counts](super::packed). It has no tail.
    Packed = b'p' as isize,
    /// A window that has closed, and is kept for queries.
    Closed = b'z' as isize,
    /// A record that waits, such as one of a join's left side. The tail is its time and its serial number.
    Left = b'l' as isize,
    Right = b'r' as isize,
    /// One of a key's many rows: in a map, a list or an index. The tail tells it from the others.
    Member = b'm' as isize,
    /// A version of a table's row. The tail is its time, inverted so that the latest comes first.
    Version = b'v' as isize,
    /// What an operator notes about a key.
    Note = b'n' as isize,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Clock {
    Event,
    Wall,
    /// Event time too, for deleting rows that are out of sight already. So it need not be prompt.
    Expiry,
}

/// Whether a row with this name has a value of the user's.
pub(crate) fn is_value(name: &[u8]) -> bool {
    matches!(name, [b'k' | b'w' | b'p' | b'z' | b'l' | b'r' | b'm' | b'v', ..])
}

/// The first key after all that begin with `prefix`, which has a store's name.
pub(crate) fn beyond(prefix: &[u8]) -> RowKey {
    let mut key = RowKey::from_slice(prefix);
    while let Some(last) = key.pop() {
        if last < u8::MAX {
            key.push(last + 1);
            break;
        }
    }
    key
}

/// The very next key.
pub(crate) fn after(key: &[u8]) -> RowKey {
    joined([key, &[0]])
}

pub(crate) fn ordered(time: i64) -> [u8; 8] {
    (time ^ i64::MIN).to_be_bytes()
}

pub(crate) fn read_ordered(bytes: &[u8]) -> i64 {
    i64::from_be_bytes(bytes.first_chunk().copied().unwrap_or_default()) ^ i64::MIN
}

/// The record's key and the tail, in a [tagged](Tag) row's key without the store's name.
pub(crate) fn split_tail(name: &[u8]) -> (&[u8], &[u8]) {
    let parts = name.get(1..).and_then(<[u8]>::split_first_chunk);
    let split = parts
        .and_then(|(length, rest)| rest.split_at_checked(u32::from_be_bytes(*length) as usize));
    split.unwrap_or_default()
}

/// The same, where the tail is two numbers.
pub(crate) fn split_key(name: &[u8]) -> (&[u8], Window) {
    let (key, times) = split_tail(name);
    (
        key,
        Window {
            start: read_ordered(times),
            end: read_ordered(times.get(8..).unwrap_or_default()),
        },
    )
}

/// A row's store, and its name there. A task's own rows are in none.
pub(crate) fn split_store(row: &[u8]) -> Option<(&str, &[u8])> {
    let (store, name) = row.split_at(row.iter().position(|&byte| byte == 0)?);
    Some((str::from_utf8(store).ok()?, &name[1..]))
}

/// The key of the records that a row is about. A step's timer is named by the key, and any other by a row.
pub(crate) fn key_in(name: &[u8], is_step: bool) -> &[u8] {
    match name {
        [b'k', key @ ..] => key,
        [b'e' | b'c', rest @ ..] if is_step => rest.get(8..).unwrap_or_default(),
        [b'e' | b'c' | b'x', rest @ ..] => match rest.get(8..).unwrap_or_default() {
            [b'k', key @ ..] => key,
            tagged => split_tail(tagged).0,
        },
        tagged => split_tail(tagged).0,
    }
}

#[derive(Clone)]
pub(crate) struct Store(Arc<str>, Arc<[Migration]>);

impl Store {
    pub(crate) fn new(name: &str) -> Self {
        Self::migrating(name, Vec::new())
    }

    pub(crate) fn migrating(name: &str, migrations: Vec<Migration>) -> Self {
        Self(name.into(), migrations.into())
    }

    /// That of its values' type.
    pub(crate) fn version(&self) -> u8 {
        self.1.len() as u8 + 1
    }

    pub(crate) fn pack(&self, into: &mut Vec<u8>, value: &impl Serialize) -> Result<()> {
        pack(into, self.version(), value).map_err(|error| self.blame(error))
    }

    pub(crate) fn unpack<T: DeserializeOwned>(&self, packed: &[u8]) -> Result<T> {
        unpack(packed, &self.1, &self.0)
    }

    /// From the first of a table's rows to beyond the last.
    pub(crate) fn all_rows(&self) -> (RowKey, RowKey) {
        (self.whole(b"k"), self.whole(b"l"))
    }

    pub(crate) fn name(&self) -> &str {
        &self.0
    }

    /// The key of the row that is called `name` within this store.
    pub(crate) fn whole(&self, name: &[u8]) -> RowKey {
        joined([self.0.as_bytes(), b"\0", name])
    }

    pub(crate) fn name_in<'a>(&self, whole: &'a [u8]) -> &'a [u8] {
        whole.get(self.0.len() + 1..).unwrap_or_default()
    }

    /// A table's row, or a step's state.
    pub(crate) fn row(&self, key: &[u8]) -> RowKey {
        joined([self.0.as_bytes(), b"\0k", key])
    }

    pub(crate) fn tagged(&self, tag: Tag, key: &[u8], time: i64, rest: [u8; 8]) -> RowKey {
        let length = (key.len() as u32).to_be_bytes();
        joined([self.0.as_bytes(), &[0, tag as u8], &length, key, &ordered(time), &rest])
    }

    pub(crate) fn with_tail(&self, tag: Tag, key: &[u8], tail: &[u8]) -> RowKey {
        joined([self.0.as_bytes(), &[0, tag as u8], &(key.len() as u32).to_be_bytes(), key, tail])
    }

    pub(crate) fn window(&self, key: &[u8], window: Window) -> RowKey {
        self.tagged(Tag::Window, key, window.start, ordered(window.end))
    }

    pub(crate) fn timer(&self, clock: Clock, due: i64, name: &[u8]) -> RowKey {
        joined([self.0.as_bytes(), &[0, b"ecx"[clock as usize]], &ordered(due), name])
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self, row: &[u8]) -> Result<(T, i64)> {
        Ok((self.unpack(row.get(8..).unwrap_or_default())?, read_ordered(row)))
    }

    /// A value and its time.
    pub(crate) fn get<T: DeserializeOwned>(
        &self,
        rows: &Rows,
        key: &[u8],
    ) -> Result<Option<(T, i64)>> {
        rows.read(key, |row| self.decode(row))?.transpose()
    }

    pub(crate) fn put(
        &self,
        rows: &mut Rows,
        key: &[u8],
        value: &impl Serialize,
        time: i64,
    ) -> Result<()> {
        rows.put(key, encode_row(self.version(), value, time).map_err(|error| self.blame(error))?);
        Ok(())
    }

    /// Like [`put`](Self::put), for a key that has no row.
    pub(crate) fn put_new(
        &self,
        rows: &mut Rows,
        key: &[u8],
        value: &impl Serialize,
        time: i64,
    ) -> Result<()> {
        rows.put_new(
            key,
            encode_row(self.version(), value, time).map_err(|error| self.blame(error))?,
        );
        Ok(())
    }

    /// Like [`get`](Self::get), for a row that is likely to be wanted again.
    #[inline]
    pub(crate) fn get_cached<T: Data>(
        &self,
        rows: &mut Rows,
        key: &[u8],
    ) -> Result<Option<(T, i64)>> {
        rows.read_cached(key, self.version(), |row| self.decode(row))
    }

    /// Like [`get_cached`](Self::get_cached), but it adds nothing to the cache.
    pub(crate) fn get_once<T: Data>(&self, rows: &Rows, key: &[u8]) -> Result<Option<(T, i64)>> {
        rows.cached(key).map_or_else(|| self.get(rows, key), Ok)
    }

    #[inline]
    pub(crate) fn put_cached<T: Data>(
        &self,
        rows: &mut Rows,
        key: &[u8],
        value: T,
        time: i64,
    ) -> Result<()> {
        rows.put_cached(key, TypedRow { value, time, version: self.version() })
            .map_err(|error| self.blame(error))
    }

    fn blame(&self, error: Error) -> Error {
        error.context(format_args!("in {:?}", self.0))
    }

    /// The keys from and before which one key's rows have a time from `first` to `last`.
    pub(crate) fn times(&self, tag: Tag, key: &[u8], first: i64, last: i64) -> (RowKey, RowKey) {
        (self.tagged(tag, key, first, [0; 8]), self.tagged(tag, key, last, [0xff; 8]))
    }

    /// Those rows, in order.
    pub(crate) fn between(
        &self,
        rows: &mut Rows,
        tag: Tag,
        key: &[u8],
        first: i64,
        last: i64,
    ) -> Result<Vec<Row>> {
        let (start, end) = self.times(tag, key, first, last);
        rows.scan_again(&start[..start.len() - 16], &start, &end, usize::MAX)
    }
}
