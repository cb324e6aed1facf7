//! Tables that remember their rows' earlier values, and joins to a row as it was at a record's time.

use std::time::Duration;

use sea_streamer_types::{Bytes, Result};

use super::{Source, Stream, Table};
use crate::topology::{
    Data, Topology, Value,
    context::Context,
    event::{Event, millis},
    graph::{NodeId, SourceKind},
    state::{Clock, Row, RowKey, Store, Tag, after, beyond, ordered, read_ordered, split_tail},
};

/// Each key's values by their timestamps, for [`Stream::join_as_of`].
///
/// An update that is older than the history is late, and is dropped.
pub struct VersionedTable<V> {
    latest: Table<V>,
    versions: Versions,
}

/// A version is a row with a time, and with a value unless it is a deletion.
#[derive(Clone)]
struct Versions {
    node: NodeId,
    store: Store,
    history: i64,
}

impl Versions {
    fn row(&self, key: &[u8], time: i64) -> RowKey {
        self.store.with_tail(Tag::Version, key, &ordered(!time))
    }

    fn end(&self, key: &[u8]) -> RowKey {
        beyond(&self.store.with_tail(Tag::Version, key, b""))
    }

    fn as_of(&self, cx: &Context, key: &[u8], time: i64) -> Result<Option<Row>> {
        Ok(cx.rows.scan(&self.row(key, time), &self.end(key), 1)?.pop())
    }

    /// Returns whether it is the key's latest.
    fn add<V: Data>(
        &self,
        cx: &mut Context,
        key: &[u8],
        value: Option<&V>,
        time: i64,
    ) -> Result<bool> {
        let is_latest =
            self.as_of(cx, key, i64::MAX)?.is_none_or(|(_, latest)| time >= read_ordered(&latest));
        let row = self.row(key, time);
        match value {
            Some(value) => self.store.put(&mut cx.rows, &row, value, time)?,
            None => cx.rows.put(&row, Bytes::copy_from_slice(&ordered(time))),
        }
        cx.set_timer(
            self.node,
            &self.store,
            Clock::Expiry,
            time + self.history + 1,
            self.store.name_in(&row),
        );
        Ok(is_latest)
    }

    /// The history now begins within this version, so those before it can go, and so can a deletion.
    fn prune(&self, cx: &mut Context, row: &[u8]) -> Result<()> {
        let key = split_tail(self.store.name_in(row)).0;
        // The version before it has done the same, so there are few.
        for (older, _) in cx.rows.scan_front(&after(row), &self.end(key), usize::MAX)? {
            cx.rows.delete(&older)?;
        }
        match cx.rows.read(row, is_deletion)? {
            Some(true) => cx.rows.delete(row),
            _ => Ok(()),
        }
    }
}

fn is_deletion(version: &[u8]) -> bool {
    version.len() <= ordered(0).len()
}

impl Topology {
    /// Like [`table`](Self::table), and it keeps each key's values over the last `history` of event time.
    pub fn versioned_table<V: Data>(
        &self,
        name: &str,
        source: Source<V>,
        history: Duration,
    ) -> VersionedTable<V> {
        self.source(source, SourceKind::Table).to_versioned_table(name, history)
    }
}

impl<V: Data> VersionedTable<V> {
    /// Each key's value with the latest timestamp. An update that is out of order does not reach it.
    pub fn latest(&self) -> Table<V> {
        self.latest.clone()
    }
}

impl<V: Data> Stream<V> {
    /// Each key's values over the last `history` of event time, in the store `name`.
    pub fn to_versioned_table(&self, name: &str, history: Duration) -> VersionedTable<V> {
        let (stream, topology) = (self.by_key(name), &self.topology);
        let port = topology.add(stream.node("versions"));
        let versions =
            Versions { node: port.node, store: topology.store(name), history: millis(history) };
        let (added, pruned) = (versions.clone(), versions.clone());
        topology.handle::<V, V>(port, stream.port, move |cx, Event { meta, value }, scope| {
            let Some(key) = cx.key_for(&added.store, &meta) else { return Ok(()) };
            if meta.time + added.history < scope.now(cx, &meta) {
                cx.count_too_old(&added.store);
                return Ok(());
            }
            match added.add(cx, key, value.as_ref(), meta.time)? {
                true => scope.out.emit(cx, meta, value),
                false => Ok(()),
            }
        });
        topology.wire(port, move |wiring| {
            let versions = pruned.clone();
            wiring.on_expiry(&pruned.store, move |cx, _, row| versions.prune(cx, row));
        });
        let latest =
            Self::at(topology, port, false)
                .upsert("versioned table", name, |_, _, value| Some(value));
        topology.also_holds::<V>(latest.changes.port, Tag::Version, &versions.store);
        VersionedTable { latest, versions }
    }

    /// Joins each value to its key's row as it was at the value's timestamp, and drops those that had none.
    ///
    /// A value that is older than the history is late, unless its row has not changed since. To wait for
    /// updates that are out of order, call [`sort_within`](Self::sort_within) first.
    pub fn join_as_of<W: Data, R: Value>(
        &self,
        table: &VersionedTable<W>,
        join: impl Fn(V, W) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.look_back("as-of join", table, move |value, row| Some(join(value, row?)))
    }

    /// Like [`join_as_of`](Self::join_as_of), but it keeps the values that had no row, have no key or are late.
    pub fn left_join_as_of<W: Data, R: Value>(
        &self,
        table: &VersionedTable<W>,
        join: impl Fn(V, Option<W>) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.look_back("as-of left join", table, move |value, row| Some(join(value, row)))
    }

    fn look_back<W: Data, R: Value>(
        &self,
        label: &str,
        table: &VersionedTable<W>,
        join: impl Fn(V, Option<W>) -> Option<R> + Send + Sync + 'static,
    ) -> Stream<R> {
        let versions = table.versions.clone();
        let stream = self.by_key(&format!("{}-join", versions.store.name()));
        stream.then(
            stream.node_with(label, &table.latest.changes),
            move |cx, Event { meta, value }, scope| {
                let Some(value) = value else { return Ok(()) };
                let is_old = meta.time + versions.history < scope.now_at(versions.node, cx, &meta);
                let wanted = if is_old { i64::MAX } else { meta.time };
                let mut found =
                    meta.key().map_or(Ok(None), |key| versions.as_of(cx, key, wanted))?;
                // An old value without any row may have had one that is deleted and forgotten.
                if is_old
                    && meta.key.is_some()
                    && found
                        .as_ref()
                        .is_none_or(|(_, row)| is_deletion(row) || read_ordered(row) > meta.time)
                {
                    cx.count_too_old(&versions.store);
                    found = None;
                }
                let found = found
                    .filter(|(_, row)| !is_deletion(row))
                    .map(|(_, row)| versions.store.decode(&row));
                match join(value, found.transpose()?.map(|(row, _)| row)) {
                    Some(joined) => scope.out.emit(cx, meta, Some(joined)),
                    None => {
                        cx.key_for(&versions.store, &meta);
                        Ok(())
                    }
                }
            },
        )
    }
}
