//! Tables, and the aggregations without windows that make them.

use std::sync::Arc;

use sea_streamer_types::{FromKey, Result, codec::Encoder};

use super::{
    Stream,
    fold::{Fold, aggregating, counting, reducing},
};
use crate::topology::{
    Data, Meta, Value,
    change::Change,
    context::Context,
    event::Event,
    graph::{Dependence, Emits},
    state::Store,
};

/// Finds a key's value and its time.
pub(super) type View<V> =
    Arc<dyn Fn(&mut Context, &[u8]) -> Result<Option<(V, i64)>> + Send + Sync>;

/// The current value for each key. Updates apply in their shard's order, whatever their timestamps.
pub struct Table<V> {
    pub(super) changes: Stream<Change<V>>,
    pub(super) view: View<V>,
    pub(super) store: Store,
}

impl<V> Clone for Table<V> {
    fn clone(&self) -> Self {
        Self { changes: self.changes.clone(), view: self.view.clone(), store: self.store.clone() }
    }
}

impl<V: Value> Stream<V> {
    /// A table of what `update` makes of each key's row and a record. It may also move the record's time.
    pub(super) fn upsert<A: Data>(
        &self,
        label: &str,
        name: &str,
        update: impl Fn(Option<&(A, i64)>, &mut Meta, Option<V>) -> Option<Option<A>>
        + Send
        + Sync
        + 'static,
    ) -> Table<A> {
        let store = self.topology.store(name);
        let (written, read) = (store.clone(), store.clone());
        let changes = self.then(
            self.node(label).with_store(&store).holding::<A>(b'k', &store).emitting(Emits::OwnRows),
            move |cx, Event { mut meta, value }, scope| {
                let Some(key) = cx.key_for(&written, &meta) else { return Ok(()) };
                let row = written.row(key);
                let old = written.get_cached(&mut cx.rows, &row)?;
                let Some(new) = update(old.as_ref(), &mut meta, value) else { return Ok(()) };
                match &new {
                    Some(new) => written.put_cached(&mut cx.rows, &row, new.clone(), meta.time)?,
                    None => cx.rows.delete(&row)?,
                }
                Change::emit(
                    &scope.out,
                    cx,
                    Meta { window: None, ..meta },
                    old.map(|(old, _)| old),
                    new,
                )
            },
        );
        let replayed = store.clone();
        self.topology.wire(changes.port, move |wiring| {
            let (store, out) = (replayed.clone(), wiring.outlet::<Change<A>>(false));
            let replay = move |cx: &mut Context, key: &[u8], rows: [Option<&[u8]>; 2]| {
                let [old, new] = rows.map(|row| row.map(|row| store.decode::<A>(row)).transpose());
                let ((old, old_time), (new, new_time)) = (old?.unzip(), new?.unzip());
                let time = new_time.or(old_time).unwrap_or(cx.time);
                Change::emit(&out, cx, Meta::bare(key, time), old, new)
            };
            wiring.program.replays.insert(wiring.node, Box::new(replay));
        });
        Table {
            changes,
            view: Arc::new(move |cx, key| read.get_cached(&mut cx.rows, &read.row(key))),
            store,
        }
    }
}

impl<V: Data> Stream<V> {
    /// The last value for each key, in the store `name`. A tombstone deletes its key.
    pub fn to_table(&self, name: &str) -> Table<V> {
        self.by_key(name).upsert("table", name, |_, _, value| Some(value))
    }

    /// The number of values for each key, in the store `name`.
    pub fn count(&self, name: &str) -> Table<u64> {
        let counts = self.without_values().fold("count", name, counting());
        self.topology.depends_only_on(counts.changes.port, Dependence::Nothing);
        counts
    }

    /// Each key's values, combined by `add`, in the store `name`.
    pub fn reduce(&self, name: &str, add: impl Fn(V, V) -> V + Send + Sync + 'static) -> Table<V> {
        self.fold("reduce", name, reducing(add))
    }

    /// Each key's values, added to `initial`, in the store `name`.
    pub fn aggregate<A: Data>(
        &self,
        name: &str,
        initial: A,
        add: impl Fn(A, V) -> A + Send + Sync + 'static,
    ) -> Table<A> {
        self.fold("aggregate", name, aggregating(initial, add))
    }

    /// Spares a count the repartitioning of its values.
    fn without_values(&self) -> Stream<()> {
        self.then(self.node("keys"), |cx, Event { meta, value }, scope| {
            scope.out.emit(cx, meta, value.map(drop))
        })
    }

    fn fold<A: Data>(&self, label: &str, name: &str, fold: Fold<V, A>) -> Table<A> {
        self.by_key(name).upsert(label, name, move |old: Option<&(A, i64)>, meta, value| {
            meta.time = old.map_or(meta.time, |(_, time)| meta.time.max(*time));
            Some(Some(fold(old.map(|(old, _)| old.clone()), value?)))
        })
    }
}

impl<V: Value> Table<V> {
    /// Each update as a record, and each deletion as a tombstone.
    pub fn to_stream(&self) -> Stream<V> {
        self.changes.then(self.changes.node("updates"), |cx, Event { meta, value }, scope| {
            scope.out.emit(cx, meta, Change::parts(value).1)
        })
    }

    /// Writes each update, as [`Stream::to`] does.
    pub fn to(&self, url: impl Into<String>, codec: impl Encoder<V> + 'static) {
        self.to_stream().to(url, codec);
    }

    /// Writes each key's last update in a commit, as [`Stream::latest_to`] does.
    pub fn latest_to(&self, url: impl Into<String>, codec: impl Encoder<V> + 'static) {
        self.to_stream().latest_to(url, codec);
    }

    /// The rows that `keep` accepts. One that it accepts no longer is deleted.
    pub fn filter(&self, keep: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.derive("filter", move |_, value| Ok(Some(value).filter(&keep)))
    }

    /// Changes each value, whenever it is needed, and stores nothing.
    pub fn map<U: Value>(&self, change: impl Fn(V) -> U + Send + Sync + 'static) -> Table<U> {
        self.derive("map", move |_, value| Ok(Some(change(value))))
    }

    /// Like [`map`](Self::map), but it sees the key. A record whose key is no `K` has failed.
    pub fn map_with<K: FromKey, U: Value>(
        &self,
        change: impl Fn(K, V) -> U + Send + Sync + 'static,
    ) -> Table<U> {
        self.derive("map", move |key, value| Ok(Some(change(K::from_key(key)?, value))))
    }

    fn derive<U: Value>(
        &self,
        label: &str,
        derive: impl Fn(&[u8], V) -> Result<Option<U>> + Send + Sync + 'static,
    ) -> Table<U> {
        let (derive, view) = (Arc::new(derive), self.view.clone());
        let on_update = derive.clone();
        let changes = self.changes.then(
            self.changes.node(label).emitting(Emits::DerivedRows),
            move |cx, Event { meta, value }, scope| {
                let (old, new) = Change::parts(value);
                let derive = |row: Option<V>| {
                    row.map_or(Ok(None), |row| on_update(meta.key().unwrap_or_default(), row))
                };
                let (old, new) = (derive(old)?, derive(new)?);
                Change::emit(&scope.out, cx, meta, old, new)
            },
        );
        let view: View<U> = Arc::new(move |cx, key| {
            let Some((value, time)) = view(cx, key)? else { return Ok(None) };
            Ok(derive(key, value)?.map(|value| (value, time)))
        });
        Table { changes, view, store: self.store.clone() }
    }

    /// Joins the keys that both tables have, into the store `name`. An update of either side counts.
    pub fn join<W: Value, R: Data>(
        &self,
        name: &str,
        other: &Table<W>,
        join: impl Fn(V, W) -> R + Send + Sync + 'static,
    ) -> Table<R> {
        self.combine("table join", name, other, move |left, right| Some(join(left?, right?)))
    }

    /// Like [`join`](Self::join), for all keys of this table.
    pub fn left_join<W: Value, R: Data>(
        &self,
        name: &str,
        other: &Table<W>,
        join: impl Fn(V, Option<W>) -> R + Send + Sync + 'static,
    ) -> Table<R> {
        self.combine("table left join", name, other, move |left, right| Some(join(left?, right)))
    }

    /// Like [`join`](Self::join), for all keys of either table.
    pub fn outer_join<W: Value, R: Data>(
        &self,
        name: &str,
        other: &Table<W>,
        join: impl Fn(Option<V>, Option<W>) -> R + Send + Sync + 'static,
    ) -> Table<R> {
        self.combine("table outer join", name, other, move |left, right| {
            (left.is_some() || right.is_some()).then(|| join(left, right))
        })
    }

    fn combine<W: Value, R: Data>(
        &self,
        label: &str,
        name: &str,
        other: &Table<W>,
        join: impl Fn(Option<V>, Option<W>) -> Option<R> + Send + Sync + 'static,
    ) -> Table<R> {
        let (join, left, right) = (Arc::new(join), self.view.clone(), other.view.clone());
        let from_right = join.clone();
        let joined = self.changes.then(
            self.changes.node_with("look up both", &other.changes).emitting(Emits::DerivedRows),
            move |cx, Event { mut meta, value }, scope| {
                let right = look_up(&right, cx, &mut meta)?;
                scope.out.emit(cx, meta, join(Change::parts(value).1, right))
            },
        );
        joined.also(&other.changes, move |cx, Event { mut meta, value }, scope| {
            let left = look_up(&left, cx, &mut meta)?;
            scope.out.emit(cx, meta, from_right(left, Change::parts(value).1))
        });
        joined.upsert(label, name, |_, _, value| Some(value))
    }
}

/// A join's result has the later of its two sides' times.
fn look_up<V>(view: &View<V>, cx: &mut Context, meta: &mut Meta) -> Result<Option<V>> {
    let found = view(cx, meta.key().unwrap_or_default())?;
    meta.time = found.as_ref().map_or(meta.time, |(_, time)| meta.time.max(*time));
    Ok(found.map(|(value, _)| value))
}
