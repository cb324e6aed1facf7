//! Joining each row of a table to the row of another that it refers to.
//!
//! Both tables are sent to an index that is sharded by the foreign key, and the results are sent back by the
//! left key. That makes three stages and no loop. A left row that changes its foreign key has results on
//! their way from two shards, in any order, so each has the version of its left row, and stale ones are dropped.

mod index;
mod versions;

use std::sync::Arc;

use index::{Index, Joiner};
use sea_streamer_types::{Bytes, IntoKey};
use versions::{Answer, Latest, Versioned, requests};

use super::{Stream, Table};
use crate::topology::{
    Data,
    change::Change,
    event::Event,
    graph::{Emits, INDEX, Node},
    program::Naming,
    state::{Store, Tag},
};

impl<V: Data> Table<V> {
    /// Joins each row to the row of `other` whose key `foreign_key` takes from it, into the store `name`. The
    /// result has this table's keys, and follows the updates of both. The tables' shards need not match.
    pub fn join_foreign<W: Data, K: IntoKey, R: Data>(
        &self,
        name: &str,
        other: &Table<W>,
        foreign_key: impl Fn(&V) -> K + Send + Sync + 'static,
        join: impl Fn(V, W) -> R + Send + Sync + 'static,
    ) -> Table<R> {
        let join = Arc::new(move |left, right: Option<W>| Some(join(left, right?)));
        self.refer(true, name, other, move |row| Some(foreign_key(row)), join)
    }

    /// Like [`join_foreign`](Self::join_foreign), also for the rows that refer to nothing, or to no row.
    pub fn left_join_foreign<W: Data, K: IntoKey, R: Data>(
        &self,
        name: &str,
        other: &Table<W>,
        foreign_key: impl Fn(&V) -> Option<K> + Send + Sync + 'static,
        join: impl Fn(V, Option<W>) -> R + Send + Sync + 'static,
    ) -> Table<R> {
        let join = Arc::new(move |left, right| Some(join(left, right)));
        self.refer(false, name, other, foreign_key, join)
    }

    fn refer<W: Data, K: IntoKey, R: Data>(
        &self,
        is_inner: bool,
        name: &str,
        other: &Table<W>,
        foreign_key: impl Fn(&V) -> Option<K> + Send + Sync + 'static,
        join: Joiner<V, W, R>,
    ) -> Table<R> {
        let (topology, stored) = (&self.changes.topology, self.changes.topology.stored_name(name));
        // A row without a foreign key goes by its own, so that its messages too keep their order.
        let route = move |key: &Bytes, row: &V| match foreign_key(row) {
            Some(foreign) => foreign.into_key().map(|foreign| (foreign, true)),
            None => Ok((key.clone(), false)),
        };
        let left = self.routed(&stored, &format!("{stored}-left"), route, |cx, routed| {
            requests(routed, u64::from_be_bytes(cx.next_serial()))
        });
        let right = other.changes.then(
            other.changes.node("updates").emitting(Emits::DerivedRows),
            |cx, Event { meta, value }, scope| scope.out.emit(cx, meta, Change::parts(value).1),
        );
        let right = right.repartition_copies(&format!("{stored}-right"));

        let store = Store::new(&format!("{stored}{INDEX}"));
        let node = left
            .node_with("foreign-key index", &right)
            .with_store(&store)
            .emitting(Emits::DerivedRows);
        let node = node.holding::<W>(b'k', &store).holding::<(u64, V)>(Tag::Member as u8, &store);
        let (port, parents) =
            (topology.add(Node { is_auxiliary: true, ..node }), [left.port, right.port]);
        if topology.admits(&right.topology) {
            topology.wire(port, move |wiring| {
                let index = Arc::new(Index {
                    node: port.node,
                    store: store.clone(),
                    join: join.clone(),
                    is_inner,
                    out: wiring.outlet(false),
                });
                let (left, right) = (index.clone(), index.clone());
                wiring.connect(parents[0], move |cx, Event { meta, value }| {
                    value.map_or(Ok(()), |request| left.on_left(cx, meta, request))
                });
                wiring.connect(parents[1], move |cx, event| right.on_right(cx, event));
                wiring
                    .on_timer(&store, Naming::Row, move |cx, _, _, name| index.on_timer(cx, name));
            });
        }
        let label = if is_inner { "foreign-key join" } else { "foreign-key left join" };
        let answers = Stream::<Versioned<Answer<R>>>::at(topology, port, true);
        latest_results(&answers.repartition_copies(&stored), Store::new(&stored)).upsert(
            label,
            name,
            |_, _, result| Some(result),
        )
    }
}

fn latest_results<R: Data>(answers: &Stream<Versioned<Answer<R>>>, notes: Store) -> Stream<R> {
    answers.then(
        answers.node("drop stale").emitting(Emits::DerivedRows),
        move |cx, Event { meta, value }, scope| {
            let Some(answer) = value else { return Ok(()) };
            let row = notes.with_tail(Tag::Note, meta.key().unwrap_or_default(), b"");
            let known: Latest =
                notes.get(&cx.rows, &row)?.map(|(known, _)| known).unwrap_or_default();
            let mut latest = known.clone();
            let result = latest.hear(answer);
            if !latest.is_needed() {
                cx.rows.delete(&row)?;
            } else if latest != known {
                notes.put(&mut cx.rows, &row, &latest, meta.time)?;
            }
            result.map_or(Ok(()), |result| scope.out.emit(cx, meta, result))
        },
    )
}
