//! The highest rows of a table. All rows are kept in order of rank, since any may come to the top.

use std::cmp::Reverse;

use sea_streamer_types::{Bytes, IntoKey};

use super::{Table, routes::Routed};
use crate::topology::{
    Data, Meta, OrderedKey,
    attempt::Subject,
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
        let route = move |_: &Bytes, row: &V| group(row).into_key().map(|group| (group, ()));
        let grouped =
            self.routed(index.name(), index.name(), route, |_, Routed { key, from, to }| {
                let left = from.filter(|from| to.as_ref().is_none_or(|(to, ..)| to != from));
                let left = left.map(|from| (from, (key.clone(), None)));
                left.into_iter().chain(to.map(|(to, (), row)| (to, (key, Some(row))))).collect()
            });
        let store = index.clone();
        let tops = grouped.then(
            grouped.node("rank").emitting(Emits::DerivedRows),
            move |cx, Event { meta, value }, scope| {
                let (Some(group), Some((key, new))): (_, Option<(Bytes, Option<V>)>) =
                    (meta.key(), value)
                else {
                    return Ok(());
                };
                // The note has the rank that the row was stored with, even if that was by another function.
                let note = store.with_tail(Tag::Note, group, &key);
                let member =
                    |rank: &[u8]| store.with_tail(Tag::Member, group, &[rank, &key].concat());
                let old = store.get::<Bytes>(&cx.rows, &note)?.map(|(rank, _)| member(&rank));
                old.iter().try_for_each(|row| cx.rows.delete_existing(row))?;
                let new = match new {
                    Some(value) => {
                        let rank = Bytes::from(Reverse(rank(&value)).spelt());
                        store.put(&mut cx.rows, &note, &rank, meta.time)?;
                        store.put(&mut cx.rows, &member(&rank), &value, meta.time)?;
                        Some(member(&rank))
                    }
                    None => cx.rows.delete(&note).map(|()| None)?,
                };
                let first = store.with_tail(Tag::Member, group, b"");
                let top = cx.rows.scan_front(&first, &beyond(&first), count)?;
                let is_below = |row: &[u8]| {
                    top.len() == count && top.last().is_some_and(|(last, _)| row > last)
                };
                if old.iter().chain(&new).all(|row| is_below(row)) {
                    return Ok(());
                }
                let (mut values, mut time) = (Vec::<V>::new(), meta.time);
                for (_, row) in &top {
                    let (value, written) = store.decode(row)?;
                    values.push(value);
                    time = time.max(written);
                }
                // A result that fails must not take the index's copy of a row back with it.
                let (result, row) = (Meta { time, ..meta.clone() }, store.row(group));
                let subject =
                    Subject::Stored { what: "a result of", store: &store, key: group, row: &row };
                cx.attempt_part(subject, |cx| {
                    scope.out.emit(cx, result, (!values.is_empty()).then_some(values))
                })
                .map(drop)
            },
        );
        let table = tops.upsert(&format!("top by {}", K::describe()), name, |_, _, top| Some(top));
        topology.also_holds::<V>(table.changes.port, Tag::Member, &index);
        table
    }
}
