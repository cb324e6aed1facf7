//! The highest rows of a table. All rows are kept in order of rank, since any may come to the top.

use std::cmp::Reverse;

use sea_streamer_types::{Bytes, IntoKey};

use super::{Stream, Table};
use crate::topology::{
    Data, Meta, OrderedKey,
    change::Change,
    event::Event,
    graph::Emits,
    ordered_key::Spelling,
    state::{Store, Tag, beyond},
};

impl<V: Data> Table<V> {
    /// The `count` rows with the highest `rank` in each group, from the highest down, in the store `name`.
    /// Equals are in the order of their keys' bytes. When a row falls or goes, the next takes its place.
    pub fn top<G: IntoKey, K: OrderedKey>(
        &self,
        name: &str,
        count: usize,
        group: impl Fn(&V) -> G + Send + Sync + 'static,
        rank: impl Fn(&V) -> K + Send + Sync + 'static,
    ) -> Table<Vec<V>> {
        let topology = &self.changes.topology;
        let (count, index) =
            (topology.top_count(name, count), Store::new(&topology.stored_name(name)));
        let keyed: Stream<Change<(Bytes, V)>> = self.changes.then(
            self.changes.node("with-key").emitting(Emits::DerivedRows),
            |cx, Event { meta, value }, scope| {
                let key = meta.key.clone().unwrap_or_default();
                scope.out.emit(cx, meta, value.map(|change| change.map(|row| (key.clone(), row))))
            },
        );
        let grouped = keyed.regroup(move |(_, row)| group(row));
        let grouped =
            grouped.repartition_with(&topology.unused_repartition_name(index.name()), Vec::new());
        let store = index.clone();
        let tops = grouped.then(
            grouped.node("rank").emitting(Emits::DerivedRows),
            move |cx, Event { meta, value }, scope| {
                let (group, (old, new)) = (meta.key().unwrap_or_default(), Change::parts(value));
                let [old, new] = [old, new].map(|side| {
                    let (key, value): (Bytes, V) = side?;
                    Some((
                        store.with_tail(
                            Tag::Member,
                            group,
                            &[&Reverse(rank(&value)).spelt(), &key[..]].concat(),
                        ),
                        value,
                    ))
                });
                old.iter().try_for_each(|(row, _)| cx.rows.delete(row))?;
                new.iter()
                    .try_for_each(|(row, value)| store.put(&mut cx.rows, row, value, meta.time))?;
                let first = store.with_tail(Tag::Member, group, b"");
                let top = cx.rows.scan_front(&first, &beyond(&first), count)?;
                let is_below = |row: &[u8]| {
                    top.len() == count && top.last().is_some_and(|(last, _)| row > last)
                };
                if old.iter().chain(&new).all(|(row, _)| is_below(row)) {
                    return Ok(());
                }
                let (mut values, mut time) = (Vec::<V>::new(), meta.time);
                for (_, row) in &top {
                    let (value, written) = store.decode(row)?;
                    values.push(value);
                    time = time.max(written);
                }
                scope.out.emit(cx, Meta { time, ..meta }, (!values.is_empty()).then_some(values))
            },
        );
        let table = tops.upsert(&format!("top by {}", K::describe()), name, |_, _, top| Some(top));
        topology.also_holds::<V>(table.changes.port, Tag::Member, &index);
        table
    }
}
