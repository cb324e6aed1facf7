//! Changing keys, and sending records to their keys' shards.

use sea_streamer_types::{FromKey, IntoKey};

use super::Stream;
use crate::topology::{
    Data, Meta, Value,
    event::Event,
    graph::{Node, Role},
    repartition,
    state::{Store, value::Migration},
};

impl<V: Value> Stream<V> {
    /// Gives each record a new key, and drops tombstones. The next operator that has state repartitions.
    ///
    /// The key is owned, as in `|order| order.shop.clone()` or `|order| order.id`. See [`IntoKey`].
    pub fn key_by<K: IntoKey>(&self, key: impl Fn(&V) -> K + Send + Sync + 'static) -> Self {
        self.key_by_with(move |_, value| key(value))
    }

    /// Like [`key_by`](Self::key_by), but it sees the old key, the time and the window.
    pub fn key_by_with<K: IntoKey>(
        &self,
        key: impl Fn(&Meta, &V) -> K + Send + Sync + 'static,
    ) -> Self {
        let rekeyed = self.then(self.node("key-by"), move |cx, Event { meta, value }, scope| {
            let Some(value) = value else { return Ok(()) };
            let key = Some(key(&meta, &value).into_key()?);
            scope.out.emit(cx, Meta { key, ..meta }, Some(value))
        });
        Self::at(&self.topology, rekeyed.port, true)
    }

    /// Pairs each value with its key. A record whose key is no `K` has failed.
    pub fn with_key<K: FromKey + Value>(&self) -> Stream<(K, V)> {
        self.then(self.node("with-key"), |cx, Event { meta, value }, scope| {
            let pair = value.map(|value| meta.key_as().map(|key| (key, value))).transpose()?;
            scope.out.emit(cx, meta, pair)
        })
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
