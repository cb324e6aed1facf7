//! One task's rows that have been read, and that it has yet to ask for.
//!
//! Many tasks share a partition of the table, so a reading for one keeps the others' rows too.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use sea_streamer_types::Row;

const PAGE_BYTES: usize = 1 << 20;
const ROW_OVERHEAD: usize = 192;

pub(super) struct Prefetched {
    /// It has the last row of each key that was written after this version,
    after: u64,
    /// and up to this one. `None` if that is the table's end.
    pub(super) until: Option<u64>,
    rows: BTreeMap<u64, Row>,
    versions: HashMap<Bytes, u64>,
    pub(super) bytes: usize,
}

pub(super) enum Page {
    Rows(Vec<Row>),
    /// The table has to be read, from after this version.
    Missing(u64),
}

fn footprint(row: &Row) -> usize {
    ROW_OVERHEAD + row.key.len() + row.value.as_ref().map_or(0, Bytes::len)
}

impl Prefetched {
    pub(super) fn new(after: u64) -> Self {
        Self { after, until: None, rows: BTreeMap::new(), versions: HashMap::new(), bytes: 0 }
    }

    /// Rows come in order.
    pub(super) fn add(&mut self, row: Row) {
        let earlier = self.versions.insert(row.key.clone(), row.version);
        if let Some(earlier) = earlier.and_then(|version| self.rows.remove(&version)) {
            self.bytes -= footprint(&earlier);
        }
        self.bytes += footprint(&row);
        self.rows.insert(row.version, row);
    }

    /// Gives out the next rows after `version`, and forgets them.
    pub(super) fn page(&mut self, version: u64) -> Page {
        if version < self.after {
            return Page::Missing(version);
        }
        self.versions = HashMap::new();
        let (mut page, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_BYTES
            && let Some((_, row)) = self.rows.pop_first()
        {
            self.bytes -= footprint(&row);
            if row.version > version {
                bytes += footprint(&row);
                page.push(row);
            }
        }
        self.after = page.last().map_or(version, |last| last.version);
        match self.until {
            Some(until) if page.is_empty() => Page::Missing(until.max(version)),
            _ => Page::Rows(page),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn whatever_was_prefetched_a_task_gets_the_last_row_of_each_key(
            keys in prop::collection::vec(0..8u8, 0..40),
            (after, until, asked) in (0..40u64, prop::option::of(0..40u64), 0..40u64),
        ) {
            let value = Bytes::from(vec![0; PAGE_BYTES / 3]);
            let row = |(version, &key)| Row::new(vec![key].into(), Some(value.clone()), version);
            let table: Vec<_> = (1..).zip(&keys).map(row).collect();
            let read = |after: u64, until: Option<u64>| {
                let mut prefetched = Prefetched::new(after);
                prefetched.until = until.map(|until| until.max(after));
                let range = after + 1..=prefetched.until.unwrap_or(u64::MAX);
                for row in table.iter().filter(|row| range.contains(&row.version)) {
                    prefetched.add(row.clone());
                }
                prefetched
            };
            let (mut prefetched, mut version, mut got) = (read(after, until), asked, HashMap::new());
            loop {
                match prefetched.page(version) {
                    Page::Missing(from) => (prefetched, version) = (read(from, None), from),
                    Page::Rows(rows) if rows.is_empty() => break,
                    Page::Rows(rows) => {
                        for row in rows {
                            prop_assert!(row.version > version);
                            version = row.version;
                            got.insert(row.key, version);
                        }
                    }
                }
            }
            let later = table.iter().filter(|row| row.version > asked);
            prop_assert_eq!(got, HashMap::from_iter(later.map(|row| (row.key.clone(), row.version))));
            prop_assert_eq!(prefetched.bytes, 0);
        }
    }
}
