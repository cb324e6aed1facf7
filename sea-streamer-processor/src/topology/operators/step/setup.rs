//! Adding a step to a topology.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use super::{ListState, MapState, Step, collections::Collection, running::Running};
use crate::topology::{
    Data, OrderedKey, Stream, Topology,
    event::millis,
    expiry::Expiry,
    graph::{Node, Port, STEP},
    state::{Store, Tag},
};

/// What a step declares before it runs. See [`Stream::process_with`].
pub struct StepSetup {
    topology: Topology,
    port: Port,
    store: Store,
    expiry: Option<Expiry>,
    period: Option<i64>,
    changes_keys: bool,
}

impl StepSetup {
    /// A sorted map for each key, in the store `name`.
    pub fn map<K: OrderedKey, V: Data>(&mut self, name: &str) -> MapState<K, V> {
        MapState(self.collection::<V>(format!("map by {}", K::describe()), name, None), PhantomData)
    }

    /// Like [`map`](Self::map). An entry goes when event time is `lifetime` past its last insertion.
    pub fn expiring_map<K: OrderedKey, V: Data>(
        &mut self,
        name: &str,
        lifetime: Duration,
    ) -> MapState<K, V> {
        let label = format!("expiring map by {}", K::describe());
        MapState(self.collection::<V>(label, name, Some(lifetime)), PhantomData)
    }

    /// A list for each key, in the store `name`.
    pub fn list<V: Data>(&mut self, name: &str) -> ListState<V> {
        list_of(self.collection::<V>("list".into(), name, None))
    }

    /// Like [`list`](Self::list). A value goes when event time is `lifetime` past its pushing.
    pub fn expiring_list<V: Data>(&mut self, name: &str, lifetime: Duration) -> ListState<V> {
        list_of(self.collection::<V>("expiring list".into(), name, Some(lifetime)))
    }

    /// A key's [`state`](super::Keyed::state) goes when event time is `lifetime` past its last call. Its timers stay.
    pub fn expire_after(&mut self, lifetime: Duration) {
        self.expiry = Some(self.topology.expiry(self.port, &self.store, lifetime));
    }

    /// Lets the step [send](super::Keyed::send) records with other keys. The next operator that has state
    /// repartitions.
    pub fn changes_keys(&mut self) {
        self.changes_keys = true;
    }

    /// Has [`on_tick`](Step::on_tick) called by the clock, even under a backlog. The first call is one
    /// `period` after the task has started. It implies [`changes_keys`](Self::changes_keys).
    pub fn tick_every(&mut self, period: Duration) {
        if period.is_zero() {
            self.topology.refuse("a step's period must be above zero");
        }
        (self.period, self.changes_keys) = (Some(millis(period)), true);
    }

    /// It is a node of its own, so that it is renamed, migrated and retired as any store is.
    fn collection<V: Data>(
        &self,
        label: String,
        name: &str,
        lifetime: Option<Duration>,
    ) -> Collection {
        let store = self.topology.store(name);
        let node = Node::new(label, &[self.port])
            .with_store(&store)
            .holding::<V>(Tag::Member as u8, &store);
        let port = self.topology.add(node);
        let expiry = lifetime.map(|lifetime| self.topology.expiry(port, &store, lifetime));
        Collection { step: self.port.node, store, expiry }
    }
}

fn list_of<V>(entries: Collection) -> ListState<V> {
    ListState { ends: Store::new(entries.store.name()), entries, value: PhantomData }
}

impl<V: Data> Stream<V> {
    /// Runs `step` for each record, with its state and timers in the store `name`.
    pub fn process<S: Step<V>>(&self, name: &str, step: S) -> Stream<S::Output> {
        self.process_with(name, |_| step)
    }

    /// Like [`process`](Self::process), for a step that has maps, lists, expiry, other keys or a periodic
    /// call. `make` declares those, and returns the step.
    pub fn process_with<S: Step<V>>(
        &self,
        name: &str,
        make: impl FnOnce(&mut StepSetup) -> S,
    ) -> Stream<S::Output> {
        let (stream, topology) = (self.by_key(name), &self.topology);
        let store = topology.store(name);
        let port =
            topology.add(stream.node(STEP).with_store(&store).holding::<S::State>(b'k', &store));
        let mut setup = StepSetup {
            topology: topology.clone(),
            port,
            store,
            expiry: None,
            period: None,
            changes_keys: false,
        };
        let step = make(&mut setup);
        let StepSetup { store, expiry, period, changes_keys, .. } = setup;
        let (from, running) =
            (stream.port, Arc::new(Running { step, store, expiry, period, changes_keys }));
        topology.wire(port, move |wiring| running.wire::<V>(wiring, from));
        Stream::at(topology, port, changes_keys)
    }
}
