//! Streams, and the operators that keep no state.

use std::{marker::PhantomData, sync::Arc};

use sea_streamer_types::{IntoBytes, Result};

use crate::topology::{
    Data, Meta, Topology, Value,
    context::Context,
    event::Event,
    graph::{Node, Port, Role},
    program::Scope,
    repartition,
    state::{Store, value::Migration},
};

/// Records, each with a value of type `V` and perhaps a key. Any number of operators may follow it.
///
/// A tombstone has no value, and passes `filter`, `map`, `flat_map` and `branch` as it is. A function
/// may be called again for the same record after a crash. If one panics, the record has
/// [failed](crate::topology::Application::on_failure).
#[must_use = "a stream does nothing unless it leads to an output or a store"]
pub struct Stream<V> {
    pub(super) topology: Topology,
    pub(super) port: Port,
    /// Its records may not be in their key's shard.
    pub(super) is_rekeyed: bool,
    value: PhantomData<fn() -> V>,
}

impl<V> Clone for Stream<V> {
    fn clone(&self) -> Self {
        Self::at(&self.topology, self.port, self.is_rekeyed)
    }
}

impl<V> Stream<V> {
    pub(super) fn at(topology: &Topology, port: Port, is_rekeyed: bool) -> Self {
        Self { topology: topology.clone(), port, is_rekeyed, value: PhantomData }
    }
}

impl<V: Value> Stream<V> {
    pub(super) fn node(&self, label: impl Into<String>) -> Node {
        Node::new(label, &[self.port])
    }

    /// Adds `node`, which handles this stream's records.
    pub(super) fn then<U: Value>(
        &self,
        node: Node,
        handler: impl Fn(&mut Context, Event<V>, &Scope<V, U>) -> Result<()> + Send + Sync + 'static,
    ) -> Stream<U> {
        let next = Stream::at(&self.topology, self.topology.add(node), self.is_rekeyed);
        next.also(self, handler);
        next
    }

    /// Has this stream's node handle the records of `parent` too.
    pub(super) fn also<P: Value>(
        &self,
        parent: &Stream<P>,
        handler: impl Fn(&mut Context, Event<P>, &Scope<P, V>) -> Result<()> + Send + Sync + 'static,
    ) {
        if self.topology.admits(&parent.topology) {
            self.topology.handle(self.port, parent.port, handler);
        }
    }

    /// A node with this stream and `other` as its parents.
    pub(super) fn node_with<W>(&self, label: impl Into<String>, other: &Stream<W>) -> Node {
        let parents = [self.port, other.port];
        Node::new(label, &parents[..1 + usize::from(self.topology.admits(&other.topology))])
    }

    /// The records whose value `keep` accepts.
    pub fn filter(&self, keep: impl Fn(&V) -> bool + Send + Sync + 'static) -> Self {
        self.filter_with(move |_, value| value.is_none_or(&keep))
    }

    /// Like [`filter`](Self::filter), but it sees the key and the time, and tombstones too.
    pub fn filter_with(
        &self,
        keep: impl Fn(&Meta, Option<&V>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.then(self.node("filter"), move |cx, Event { meta, value }, scope| {
            match keep(&meta, value.as_ref()) {
                true => scope.out.emit(cx, meta, value),
                false => Ok(()),
            }
        })
    }

    /// Changes each value.
    pub fn map<U: Value>(&self, change: impl Fn(V) -> U + Send + Sync + 'static) -> Stream<U> {
        self.map_with(move |_, value| change(value))
    }

    /// Like [`map`](Self::map), but it sees the key, the time and the window.
    pub fn map_with<U: Value>(
        &self,
        change: impl Fn(&Meta, V) -> U + Send + Sync + 'static,
    ) -> Stream<U> {
        self.then(self.node("map"), move |cx, Event { meta, value }, scope| {
            let value = value.map(|value| change(&meta, value));
            scope.out.emit(cx, meta, value)
        })
    }

    /// Makes any number of values from each.
    pub fn flat_map<U: Value, I: IntoIterator<Item = U>>(
        &self,
        expand: impl Fn(V) -> I + Send + Sync + 'static,
    ) -> Stream<U> {
        self.then(self.node("flat-map"), move |cx, Event { meta, value }, scope| match value {
            Some(value) => expand(value)
                .into_iter()
                .try_for_each(|value| scope.out.emit(cx, meta.clone(), Some(value))),
            None => scope.out.emit(cx, meta, None),
        })
    }

    /// The records that `test` accepts, and the others.
    pub fn branch(&self, test: impl Fn(&V) -> bool + Send + Sync + 'static) -> (Self, Self) {
        let judged = self.then(self.node("branch"), move |cx, Event { meta, value }, scope| {
            scope.out.emit(cx, meta, value.map(|value| (test(&value), value)))
        });
        let side = |wanted: bool| {
            judged.then(judged.node(wanted.to_string()), move |cx, Event { meta, value }, scope| {
                match value {
                    Some((verdict, _)) if verdict != wanted => Ok(()),
                    value => scope.out.emit(cx, meta, value.map(|(_, value)| value)),
                }
            })
        };
        (side(true), side(false))
    }

    /// The records of both, in timestamp order as far as each one's own order allows.
    pub fn merge(&self, other: &Self) -> Self {
        let pass = |cx: &mut Context, event: Event<V>, scope: &Scope<V, V>| {
            scope.out.emit(cx, event.meta, event.value)
        };
        let merged = self.then(self.node_with("merge", other), pass);
        merged.also(other, pass);
        Self { is_rekeyed: self.is_rekeyed || other.is_rekeyed, ..merged }
    }

    /// Gives each record a new key, and drops tombstones. The next operator that has state repartitions.
    ///
    /// The key is owned, as in `|order| order.shop.clone()`.
    pub fn key_by<K: IntoBytes>(&self, key: impl Fn(&V) -> K + Send + Sync + 'static) -> Self {
        let rekeyed =
            self.then(self.node("key-by"), move |cx, Event { meta, value }, scope| match value {
                Some(value) => scope.out.emit(
                    cx,
                    Meta { key: Some(key(&value).into_bytes()), ..meta },
                    Some(value),
                ),
                None => Ok(()),
            });
        Self { is_rekeyed: true, ..rekeyed }
    }
}

impl<V: Data> Stream<V> {
    /// Sends each record to its key's shard, through a stream called `name`. This is needed only for a
    /// source that was sharded in another way, or has another number of shards than what it is joined to.
    pub fn repartition(&self, name: &str) -> Self {
        let name = self.topology.stored_name(name);
        self.repartition_with(&name, self.topology.migrations_to::<V>(&name).values)
    }

    pub(super) fn repartition_with(&self, name: &str, migrations: Vec<Migration>) -> Self {
        let (from, values) = (self.port, Store::migrating(name, migrations));
        let node = Node { role: Role::Repartition(name.into()), ..self.node("repartition") };
        let port = self.topology.add(node.holding::<V>(0, &values));
        self.topology.wire(port, move |wiring| repartition::wire::<V>(wiring, from, &values));
        Self::at(&self.topology, port, false)
    }

    /// This stream, with each record in its key's shard.
    pub(super) fn by_key(&self, name: &str) -> Self {
        if self.is_rekeyed {
            self.repartition(
                &self.topology.unused_repartition_name(&self.topology.stored_name(name)),
            )
        } else {
            self.clone()
        }
    }
}

/// One step of an aggregation, from the result so far.
pub(super) type Fold<V, A> = Arc<dyn Fn(Option<A>, V) -> A + Send + Sync>;

pub(super) fn counting<V>() -> Fold<V, u64> {
    Arc::new(|count, _| count.unwrap_or(0) + 1)
}

pub(super) fn reducing<V>(add: impl Fn(V, V) -> V + Send + Sync + 'static) -> Fold<V, V> {
    Arc::new(move |so_far, value| match so_far {
        Some(so_far) => add(so_far, value),
        None => value,
    })
}

pub(super) fn aggregating<V, A: Value>(
    initial: A,
    add: impl Fn(A, V) -> A + Send + Sync + 'static,
) -> Fold<V, A> {
    Arc::new(move |so_far, value| add(so_far.unwrap_or_else(|| initial.clone()), value))
}
