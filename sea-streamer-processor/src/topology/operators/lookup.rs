//! Joining a stream to a table, or to a global table.

use std::marker::PhantomData;

use sea_streamer_types::IntoKey;

use super::{Source, Stream, Table};
use crate::topology::{
    Data, Topology, Value,
    event::Event,
    graph::{Node, NodeId, SourceKind},
    state::Store,
};

/// A table that every instance holds whole, so that any record can look up any key.
///
/// It is read from its beginning to its end before anything else is processed, and followed from then
/// on without regard to event time.
pub struct GlobalTable<V> {
    topology: Topology,
    node: NodeId,
    store: Store,
    value: PhantomData<fn() -> V>,
}

impl Topology {
    /// The last value for each key of a source, in the store `name`. A tombstone deletes its key.
    pub fn global_table<V: Data>(&self, name: &str, source: Source<V>) -> GlobalTable<V> {
        let table =
            self.source(source, SourceKind::Global)
                .upsert("global table", name, |_, _, value| Some(value));
        GlobalTable {
            topology: self.clone(),
            node: table.changes.port.node,
            store: table.store,
            value: PhantomData,
        }
    }
}

impl<V: Data> Stream<V> {
    /// Joins each value to its key's row as it is then, and drops those that have none.
    pub fn join<W: Value, R: Value>(
        &self,
        table: &Table<W>,
        join: impl Fn(V, W) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.look_up("join", table, move |value, row| Some(join(value, row?)))
    }

    /// Like [`join`](Self::join), but it keeps the values that have no row, or no key.
    pub fn left_join<W: Value, R: Value>(
        &self,
        table: &Table<W>,
        join: impl Fn(V, Option<W>) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.look_up("left join", table, move |value, row| Some(join(value, row)))
    }

    fn look_up<W: Value, R: Value>(
        &self,
        label: &str,
        table: &Table<W>,
        join: impl Fn(V, Option<W>) -> Option<R> + Send + Sync + 'static,
    ) -> Stream<R> {
        let (stream, view, store) = (
            self.by_key(&format!("{}-join", table.store.name())),
            table.view.clone(),
            table.store.clone(),
        );
        stream.then(
            stream.node_with(label, &table.changes),
            move |cx, Event { meta, value }, scope| {
                let Some(value) = value else { return Ok(()) };
                let row = meta.key().map_or(Ok(None), |key| view(cx, key))?;
                match join(value, row.map(|(row, _)| row)) {
                    Some(joined) => scope.out.emit(cx, meta, Some(joined)),
                    None => {
                        cx.key_for(&store, &meta);
                        Ok(())
                    }
                }
            },
        )
    }
}

impl<V: Value> Stream<V> {
    /// Joins each value to the row whose key `key` takes from it, and drops those that have none.
    pub fn join_global<W: Data, K: IntoKey, R: Value>(
        &self,
        table: &GlobalTable<W>,
        key: impl Fn(&V) -> K + Send + Sync + 'static,
        join: impl Fn(V, W) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.look_up_global("global join", table, key, move |value, row| Some(join(value, row?)))
    }

    /// Like [`join_global`](Self::join_global), but it keeps the values that have no row.
    pub fn left_join_global<W: Data, K: IntoKey, R: Value>(
        &self,
        table: &GlobalTable<W>,
        key: impl Fn(&V) -> K + Send + Sync + 'static,
        join: impl Fn(V, Option<W>) -> R + Send + Sync + 'static,
    ) -> Stream<R> {
        self.look_up_global("global left join", table, key, move |value, row| {
            Some(join(value, row))
        })
    }

    fn look_up_global<W: Data, K: IntoKey, R: Value>(
        &self,
        label: &str,
        table: &GlobalTable<W>,
        key: impl Fn(&V) -> K + Send + Sync + 'static,
        join: impl Fn(V, Option<W>) -> Option<R> + Send + Sync + 'static,
    ) -> Stream<R> {
        let (store, global) =
            (table.store.clone(), self.topology.admits(&table.topology).then_some(table.node));
        self.then(Node { global, ..self.node(label) }, move |cx, Event { meta, value }, scope| {
            let Some(value) = value else { return Ok(()) };
            let row = store.get(
                cx.globals.as_ref().unwrap_or(&cx.rows),
                &store.row(&key(&value).into_key()?),
            )?;
            join(value, row.map(|(row, _)| row))
                .map_or(Ok(()), |joined| scope.out.emit(cx, meta, Some(joined)))
        })
    }
}
