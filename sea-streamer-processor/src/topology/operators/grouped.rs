//! Aggregating a table under other keys.

use sea_streamer_types::IntoKey;

use super::{
    Stream, Table,
    fold::{Fold, aggregating, counting, reducing},
};
use crate::topology::{Data, Meta, change::Change, event::Event, graph::Emits, state::Store};

/// A table's rows under new keys. When a row changes, its old value is subtracted from its old group
/// before the new one is added. A group that has become empty stays.
#[must_use]
pub struct GroupedTable<V>(Stream<Change<V>>, Store);

impl<V: Data> Table<V> {
    /// Groups the rows by a key that is taken from their values.
    pub fn group_by<K: IntoKey>(
        &self,
        key: impl Fn(&V) -> K + Send + Sync + 'static,
    ) -> GroupedTable<V> {
        let grouped = self.changes.then(
            self.changes.node("group-by").emitting(Emits::DerivedRows),
            move |cx, Event { meta, value }, scope| {
                let (old, new) = Change::parts(value);
                let regroup = |row: &Option<V>| {
                    let key = row.as_ref().map(|row| key(row).into_key()).transpose();
                    key.map(|key| Meta { key, ..meta.clone() })
                };
                let (from, to) = (regroup(&old)?, regroup(&new)?);
                if from.key == to.key {
                    return Change::emit(&scope.out, cx, to, old, new);
                }
                Change::emit(&scope.out, cx, from, old, None)?;
                Change::emit(&scope.out, cx, to, None, new)
            },
        );
        GroupedTable(grouped, self.store.clone())
    }
}

impl<V: Data> GroupedTable<V> {
    /// The number of rows in each group, in the store `name`.
    pub fn count(&self, name: &str) -> Table<u64> {
        self.fold("regrouped count", name, counting(), |count, _| count.saturating_sub(1))
    }

    /// Each group's rows, combined by `add`, in the store `name`.
    pub fn reduce(
        &self,
        name: &str,
        add: impl Fn(V, V) -> V + Send + Sync + 'static,
        subtract: impl Fn(V, V) -> V + Send + Sync + 'static,
    ) -> Table<V> {
        self.fold("regrouped reduce", name, reducing(add), subtract)
    }

    /// Each group's rows, added to `initial`, in the store `name`.
    pub fn aggregate<A: Data>(
        &self,
        name: &str,
        initial: A,
        add: impl Fn(A, V) -> A + Send + Sync + 'static,
        subtract: impl Fn(A, V) -> A + Send + Sync + 'static,
    ) -> Table<A> {
        self.fold("regrouped aggregate", name, aggregating(initial, add), subtract)
    }

    fn fold<A: Data>(
        &self,
        label: &str,
        name: &str,
        add: Fold<V, A>,
        subtract: impl Fn(A, V) -> A + Send + Sync + 'static,
    ) -> Table<A> {
        let Self(changes @ Stream { topology, .. }, source) = self;
        let through = topology.unused_repartition_name(&topology.stored_name(name));
        let migrations = topology.migrations_to::<V>(source.name()).changes;
        changes.repartition_with(&through, migrations).upsert(
            label,
            name,
            move |so_far: Option<&(A, i64)>, meta, change| {
                meta.time = so_far.map_or(meta.time, |(_, time)| meta.time.max(*time));
                let (old, new) = Change::parts(change);
                let rest =
                    so_far.map(|(so_far, _)| old.into_iter().fold(so_far.clone(), &subtract));
                Some(match new {
                    Some(new) => Some(add(rest, new)),
                    None => rest,
                })
            },
        )
    }
}
