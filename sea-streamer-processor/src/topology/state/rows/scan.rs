//! Reading ranges of rows, through all three layers.

use std::{
    collections::BTreeMap,
    iter::Peekable,
    ops::Bound::{self, Excluded, Included, Unbounded},
};

use foldhash::HashMap;
use sea_streamer_types::{Bytes, Result};

use super::{
    super::{RowKey, after, beyond},
    Change, ChangedKey, Row, Rows, weight,
};

/// A scan that passes so many deleted rows before it finds one spares the next scan that.
const LONG_GAP: usize = 16;

/// How far [`Rows::scan_again`] reads ahead.
const PAGE_ROWS: usize = 64;
const LEAST_PAGE_BYTES: usize = 32 << 10;

/// What scans have found out since the last commit.
#[derive(Default)]
pub(super) struct Shortcuts {
    /// Ranges that have no row, from each key to before its value. They do not overlap.
    gaps: BTreeMap<RowKey, RowKey>,
    /// By their prefix.
    pages: HashMap<RowKey, Page>,
    page_bytes: usize,
}

/// Some of the rows with one prefix, as they were before the batch. That does not change while it lasts.
struct Page {
    start: RowKey,
    end: RowKey,
    rows: Vec<Row>,
}

impl Shortcuts {
    pub(super) fn forget_gaps(&mut self) {
        self.gaps.clear();
    }

    /// Call it for each row that is written.
    #[inline]
    pub(super) fn end_gap_at(&mut self, key: &[u8]) {
        if !self.gaps.is_empty()
            && let Some((_, end)) =
                self.gaps.range_mut::<[u8], _>((Unbounded, Included(key))).next_back()
            && key < &end[..]
        {
            *end = RowKey::from_slice(key);
        }
    }
}

fn within<'a>(start: &'a [u8], end: &'a [u8]) -> (Bound<&'a [u8]>, Bound<&'a [u8]>) {
    (Included(start), Excluded(end))
}

/// Lays changes over rows that it is given in order.
struct Overlay<I: Iterator> {
    changes: Peekable<I>,
    rows: Vec<Row>,
    limit: usize,
    deleted: usize,
}

impl<'a, I: Iterator<Item = (&'a ChangedKey, &'a Change)>> Overlay<I> {
    fn new(changes: I, rows: Vec<Row>, limit: usize) -> Self {
        Self { changes: changes.peekable(), rows, limit, deleted: 0 }
    }

    /// Takes the changes up to `key`, or else all. Returns whether one was of that very key.
    fn catch_up(&mut self, key: Option<&[u8]>) -> bool {
        let mut is_replaced = false;
        while self.rows.len() < self.limit
            && let Some((changed, change)) =
                self.changes.next_if(|(changed, _)| key.is_none_or(|key| &changed[..] <= key))
        {
            is_replaced = key == Some(&changed[..]);
            match &change.value {
                Some(value) => self.rows.push((Bytes::copy_from_slice(changed), value.clone())),
                None => self.deleted += 1,
            }
        }
        is_replaced
    }

    /// Returns whether it wants more.
    fn offer(&mut self, key: &[u8], row: impl FnOnce() -> Row) -> bool {
        if !self.catch_up(Some(key)) && self.rows.len() < self.limit {
            self.rows.push(row());
        }
        self.rows.len() < self.limit
    }
}

impl Rows {
    /// The keys from `start` to before `end` whose changes are not sealed.
    pub(crate) fn changed_keys(&self, start: &[u8], end: &[u8]) -> Vec<Bytes> {
        self.changes
            .range::<[u8], _>(within(start, end))
            .map(|(key, _)| Bytes::copy_from_slice(key))
            .collect()
    }

    /// Up to `limit` rows from `start` to before `end`, in order.
    pub(crate) fn scan(&self, start: &[u8], end: &[u8], limit: usize) -> Result<Vec<Row>> {
        self.scan_layers(start, end, limit, true).and_then(|(rows, _)| self.with_unwritten(rows))
    }

    /// Like [`scan`](Self::scan), for a range that is used as a queue. Passing its deleted rows each time
    /// would be quadratic.
    pub(crate) fn scan_front(
        &mut self,
        start: &[u8],
        end: &[u8],
        limit: usize,
    ) -> Result<Vec<Row>> {
        let known = self.shortcuts.gaps.range::<[u8], _>((Unbounded, Included(start))).next_back();
        let (from, skip_to) = match known.filter(|(_, gap_end)| start < &gap_end[..]) {
            Some((from, gap_end)) => (&from[..], &gap_end[..]),
            None => (start, start),
        };
        let (rows, deleted) = self.scan_layers(skip_to, end, limit, true)?;
        if deleted >= LONG_GAP {
            let (from, gap_end) =
                (RowKey::from_slice(from), rows.first().map_or(end, |(key, _)| key));
            let gaps = &mut self.shortcuts.gaps;
            let covered: Vec<_> = gaps
                .range::<[u8], _>(within(&from, gap_end))
                .map(|(from, _)| from.clone())
                .collect();
            covered.iter().for_each(|from| _ = gaps.remove(from));
            gaps.insert(from, RowKey::from_slice(gap_end));
        }
        self.with_unwritten(rows)
    }

    /// Like [`scan`](Self::scan), within the rows that have a `prefix` and are likely to be scanned again.
    pub(crate) fn scan_again(
        &mut self,
        prefix: &[u8],
        start: &[u8],
        end: &[u8],
        limit: usize,
    ) -> Result<Vec<Row>> {
        if self.shortcuts.page_bytes >= LEAST_PAGE_BYTES.max(self.cache.limit / 2) {
            (self.shortcuts.pages, self.shortcuts.page_bytes) = Default::default();
        }
        let (mut start, mut rows) = (RowKey::from_slice(start), Vec::new());
        while &start[..] < end && rows.len() < limit {
            let Some(page) = self
                .shortcuts
                .pages
                .get(prefix)
                .filter(|page| page.start <= start && start < page.end)
            else {
                self.load_page(prefix, &start)?;
                continue;
            };
            let page_end = end.min(&page.end[..]);
            let mut overlay =
                Overlay::new(self.changes.range::<[u8], _>(within(&start, page_end)), rows, limit);
            let first = page.rows.partition_point(|(key, _)| key[..] < start[..]);
            let mut earlier = page.rows[first..].iter().take_while(|(key, _)| &key[..] < page_end);
            earlier.all(|row| overlay.offer(&row.0, || row.clone()));
            overlay.catch_up(None);
            (start, rows) = (RowKey::from_slice(page_end), overlay.rows);
        }
        self.with_unwritten(rows)
    }

    fn load_page(&mut self, prefix: &[u8], start: &[u8]) -> Result<()> {
        let mut end = beyond(prefix);
        let (rows, _) = self.scan_layers(start, &end, PAGE_ROWS, false)?;
        if let Some((last, _)) = rows.get(PAGE_ROWS - 1) {
            end = after(last);
        }
        let bytes = rows.iter().map(|(key, value)| weight(key, &None) / 2 + value.len());
        self.shortcuts.page_bytes += weight(prefix, &None) + bytes.sum::<usize>();
        self.shortcuts.pages.insert(
            RowKey::from_slice(prefix),
            Page { start: RowKey::from_slice(start), end, rows },
        );
        Ok(())
    }

    /// Also returns how many deleted rows it has passed.
    fn scan_layers(
        &self,
        start: &[u8],
        end: &[u8],
        limit: usize,
        with_batch: bool,
    ) -> Result<(Vec<Row>, usize)> {
        if start >= end {
            return Ok((Vec::new(), 0));
        }
        let layers = [
            self.sealed.as_ref().map(|sealed| &sealed.0),
            Some(&self.changes).filter(|_| with_batch),
        ];
        let [mut older, mut newer] = layers.map(|layer| {
            layer.map(|it| it.range::<[u8], _>(within(start, end))).unwrap_or_default().peekable()
        });
        let latest_changes = std::iter::from_fn(move || {
            let Some(&(key, _)) = newer.peek() else { return older.next() };
            older
                .next_if(|(old, _)| *old <= key)
                .filter(|(old, _)| *old != key)
                .or_else(|| newer.next())
        });
        let mut overlay = Overlay::new(latest_changes, Vec::new(), limit);
        self.committed.scan(start, end, |key, value| {
            overlay.offer(key, || (Bytes::copy_from_slice(key), Bytes::copy_from_slice(value)))
        })?;
        overlay.catch_up(None);
        Ok((overlay.rows, overlay.deleted))
    }

    fn with_unwritten(&self, mut rows: Vec<Row>) -> Result<Vec<Row>> {
        for (key, value) in rows.iter_mut().filter(|_| !self.unwritten.is_empty()) {
            if let Some(row) = self.cache.unwritten(key) {
                *value = row.encode()?;
            }
        }
        Ok(rows)
    }
}
