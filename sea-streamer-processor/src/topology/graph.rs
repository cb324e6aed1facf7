//! The nodes of a topology, and its division into stages.

use std::{
    any::TypeId,
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use sea_streamer_types::Result;

pub(super) use super::port::{NodeId, Port};
use super::{
    context::Context,
    event::{Data, Event, Value},
    program::{Destinations, Program, Scope, Wiring},
    state::{
        Store, Tag,
        value::{Migration, fingerprint},
    },
};
use crate::wrong;

/// A step's label.
pub(super) const STEP: &str = "step";

/// These end the name of a store that serves another, and comes and goes with that. No program's name has a `#`.
pub(super) const INDEX: &str = "#index";
pub(super) const ROUTES: &str = "#routes";

type Wire = std::sync::Arc<dyn Fn(&mut Wiring) + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SourceKind {
    /// First, so that a row is there for a record with the same timestamp.
    Table,
    Stream,
    Global,
}

#[derive(Clone, Default)]
pub(super) enum Role {
    #[default]
    Operator,
    Source(String, SourceKind),
    /// A repartitioning, which begins a stage.
    Repartition(String),
    Sink(String),
}

#[derive(Clone, Default)]
pub(super) struct Node {
    /// With a store, this says how its rows are to be read, and must never change.
    pub(super) label: String,
    pub(super) role: Role,
    pub(super) parents: Vec<Port>,
    /// A global table that it looks into.
    pub(super) global: Option<NodeId>,
    pub(super) store: Option<Store>,
    /// It makes an asynchronous call for each record.
    pub(super) makes_calls: bool,
    /// Its repartitioning has updates of copies, which would undo later ones if they were sent again.
    pub(super) is_unrepeatable: bool,
    /// Its store is named after another.
    pub(super) is_auxiliary: bool,
    /// How far behind event time its results may be.
    pub(super) hold: i64,
    pub(super) depends_on: Dependence,
    pub(super) wires: Vec<Wire>,
    /// What it stores, or sends through its repartitioning.
    pub(super) values: Vec<Values>,
    pub(super) emits: Emits,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Emits {
    #[default]
    Records,
    /// The changes of its store's rows.
    OwnRows,
    /// What it makes of its parents' rows, and of nothing else.
    DerivedRows,
}

/// The values in a store's rows with one tag, or in a repartitioning.
#[derive(Clone)]
pub(super) struct Values {
    pub(super) tag: u8,
    pub(super) store: Store,
    pub(super) type_id: TypeId,
    pub(super) fingerprint: fn() -> u64,
    pub(super) check: fn(&Store, &[u8]) -> Result<()>,
}

/// Those of one store, from that to version 2 on.
#[derive(Clone, Default)]
pub(super) struct Migrations {
    pub(super) values: Vec<Migration>,
    /// The same, for a table's changes on their way to be regrouped.
    pub(super) changes: Vec<Migration>,
    /// The type that the last one makes.
    pub(super) result: Option<TypeId>,
}

/// What a store's rows depend on besides which records it gets. Each includes those before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Dependence {
    Nothing,
    EventTime,
    #[default]
    Order,
}

impl Node {
    pub(super) fn new(label: impl Into<String>, parents: &[Port]) -> Self {
        Self { label: label.into(), parents: parents.to_vec(), ..Self::default() }
    }

    pub(super) fn with_store(self, store: &Store) -> Self {
        Self { store: Some(store.clone()), ..self }
    }

    pub(super) fn holding<T: Data>(mut self, tag: u8, store: &Store) -> Self {
        self.values.push(Values {
            tag,
            store: store.clone(),
            type_id: TypeId::of::<T>(),
            fingerprint: fingerprint::<T>,
            check: |store, packed| store.unpack::<T>(packed).map(drop),
        });
        self
    }

    pub(super) fn emitting(self, emits: Emits) -> Self {
        Self { emits, ..self }
    }

    /// That of its store or its repartitioning.
    pub(super) fn name(&self) -> Option<&str> {
        match &self.role {
            Role::Repartition(name) => Some(name),
            _ => self.store.as_ref().map(Store::name),
        }
    }
}

/// Every node comes after its parents.
#[derive(Clone, Default)]
pub(super) struct Graph {
    pub(super) nodes: Vec<Node>,
    pub(super) mistake: Option<String>,
    /// The names that renamed stores are kept under. The other declarations go by those.
    pub(super) renames: BTreeMap<String, String>,
    pub(super) retired: BTreeSet<String>,
    pub(super) purged: BTreeSet<String>,
    pub(super) migrations: BTreeMap<String, Migrations>,
}

impl Topology {
    pub(super) fn add(&self, node: Node) -> Port {
        let nodes = &mut self.0.lock().nodes;
        nodes.push(node);
        Port { node: nodes.len() - 1, is_late: false }
    }

    pub(super) fn stored_name(&self, name: &str) -> String {
        self.0.lock().renames.get(name).map_or(name, String::as_str).to_owned()
    }

    pub(super) fn store(&self, name: &str) -> Store {
        let name = self.stored_name(name);
        let migrations = self.0.lock().migrations.get(&name).map(|known| known.values.clone());
        Store::migrating(&name, migrations.unwrap_or_default())
    }

    /// The migrations of the store `name`, if they make a `V`.
    pub(super) fn migrations_to<V: Value>(&self, name: &str) -> Migrations {
        let known = self.0.lock().migrations.get(name).cloned();
        known.filter(|known| known.result == Some(TypeId::of::<V>())).unwrap_or_default()
    }

    /// For rows that a node without a store keeps in that of the node `at`.
    pub(super) fn also_holds<T: Data>(&self, at: Port, tag: Tag, store: &Store) {
        let node = &mut self.0.lock().nodes[at.node];
        *node = std::mem::take(node).holding::<T>(tag as u8, store);
    }

    /// Spares a node what it does not need of a repartitioning: watermarks, or its senders' order.
    pub(super) fn depends_only_on(&self, port: Port, dependence: Dependence) {
        self.0.lock().nodes[port.node].depends_on = dependence;
    }

    pub(super) fn source_urls(&self) -> Vec<String> {
        let url = |node: &Node| match &node.role {
            Role::Source(url, _) => Some(url.clone()),
            _ => None,
        };
        self.0.lock().nodes.iter().filter_map(url).collect()
    }

    pub(super) fn refuse(&self, mistake: impl Into<String>) {
        self.0.lock().mistake.get_or_insert(mistake.into());
    }

    /// Whether `other` is this one, as it must be for their nodes to meet.
    pub(super) fn admits(&self, other: &Self) -> bool {
        let is_same = std::sync::Arc::ptr_eq(&self.0, &other.0);
        if !is_same {
            self.refuse("it uses a stream or a table of another topology");
        }
        is_same
    }

    pub(super) fn wire(&self, at: Port, wire: impl Fn(&mut Wiring) + Send + Sync + 'static) {
        self.0.lock().nodes[at.node].wires.push(std::sync::Arc::new(wire));
    }

    /// Has the node `at` handle what comes `from` a parent.
    pub(super) fn handle<V: Value, U: Value>(
        &self,
        at: Port,
        from: Port,
        handler: impl Fn(&mut Context, Event<V>, &Scope<V, U>) -> Result<()> + Send + Sync + 'static,
    ) {
        let handler = std::sync::Arc::new(handler);
        self.wire(at, move |wiring| {
            let (handler, scope) = (handler.clone(), wiring.scope());
            wiring.connect(from, move |cx, event| handler(cx, event, &scope));
        });
    }

    /// A name for a repartitioning that the program has not named.
    pub(super) fn unused_repartition_name(&self, wanted: &str) -> String {
        let graph = self.0.lock();
        let is_free = |name: &String| {
            !graph
                .nodes
                .iter()
                .any(|node| matches!(&node.role, Role::Repartition(used) if used == name))
        };
        let names = (2..).map(|number| format!("{wanted}-{number}"));
        std::iter::once(wanted.to_owned()).chain(names).find(is_free).unwrap_or_default()
    }

    /// The graph as it is now, unless it has a mistake.
    pub(super) fn checked(&self) -> Result<Graph> {
        let graph = self.0.lock().clone();
        match graph
            .mistake
            .clone()
            .or_else(|| graph.find_mistake())
            .or_else(|| graph.find_wrong_declaration())
        {
            Some(mistake) => Err(wrong(format!("the topology cannot run: {mistake}"))),
            None => Ok(graph),
        }
    }
}

impl Graph {
    pub(super) fn wire(&self, destinations: Destinations) -> Program {
        self.wire_only(destinations, |_| true)
    }

    /// Goes backwards, so that each node finds its children's handlers.
    pub(super) fn wire_only(
        &self,
        destinations: Destinations,
        has: impl Fn(NodeId) -> bool,
    ) -> Program {
        let depths = self.depths(&destinations);
        let mut wiring = Wiring::new(destinations, self.delays(), depths);
        for (id, node) in self.nodes.iter().enumerate().rev().filter(|(id, _)| has(*id)) {
            wiring.node = id;
            node.wires.iter().rev().for_each(|wire| wire(&mut wiring));
        }
        wiring.program
    }

    /// By the name that the program has for it.
    pub(super) fn store(&self, name: &str) -> Option<&Store> {
        let name = self.renames.get(name).map_or(name, String::as_str);
        self.nodes.iter().filter_map(|node| node.store.as_ref()).find(|store| store.name() == name)
    }

    fn find_wrong_declaration(&self) -> Option<String> {
        let named = |name: &str| {
            let name = name.to_owned();
            self.nodes.iter().filter(move |node| node.name() == Some(&name))
        };
        if let Some(name) = self.retired.iter().find(|name| named(name).next().is_some()) {
            return Some(format!("{name:?} is retired, and still used"));
        }
        if let Some(name) =
            self.renames.keys().find(|name| self.renames.values().any(|old| old == *name))
        {
            return Some(format!(
                "{name:?} is the new name of one store and the old name of another"
            ));
        }
        let is_unused = |(name, known): &(&String, &Migrations)| {
            let mut values = named(name).flat_map(|node| &node.values);
            !self.retired.contains(*name)
                && !values.any(|it| it.store.version() > 1 && Some(it.type_id) == known.result)
        };
        let (name, _) = self.migrations.iter().find(is_unused)?;
        Some(format!(
            "the last migration of {name:?} does not make the values of a store or a repartitioning of that name"
        ))
    }

    fn find_mistake(&self) -> Option<String> {
        let stores = self
            .nodes
            .iter()
            .filter(|node| !node.is_auxiliary)
            .filter_map(|node| Some(("store", node.store.as_ref()?.name())));
        let repartitions = self.repartitions().map(|(_, name)| ("repartitioning", name));
        let mut seen = HashSet::new();
        for (what, name) in stores.chain(repartitions) {
            let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
            if !(1..=100).contains(&name.len()) || !name.bytes().all(is_legal) {
                return Some(format!(
                    "{name:?} is no name for a {what}; use up to 100 ASCII letters, digits, '.', '_' and '-'"
                ));
            } else if !seen.insert((what, name)) {
                return Some(format!("the name {name:?} is given to more than one {what}"));
            }
        }
        if !self.nodes.iter().any(|node| {
            matches!(node.role, Role::Source(_, SourceKind::Stream | SourceKind::Table))
        }) {
            return Some("it has no stream or table to read".into());
        }
        self.find_loop().map(|name| {
            format!(
                "the repartitioning {name:?} leads back to where it came from, so event time could not \
                 advance; call repartition() on the other input of the join or merge too"
            )
        })
    }

    pub(super) fn repartitions(&self) -> impl Iterator<Item = (NodeId, &str)> {
        self.nodes.iter().enumerate().filter_map(|(id, node)| match &node.role {
            Role::Repartition(name) => Some((id, name.as_str())),
            _ => None,
        })
    }

    /// For each node, the first of those that it is connected to without a repartitioning.
    pub(super) fn stages(&self) -> Vec<NodeId> {
        let mut stages: Vec<_> = (0..self.nodes.len()).collect();
        for (id, node) in self
            .nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| !matches!(node.role, Role::Repartition(_)))
        {
            for parent in &node.parents {
                let (ours, theirs) = (stages[id], stages[parent.node]);
                stages
                    .iter_mut()
                    .filter(|stage| **stage == ours.max(theirs))
                    .for_each(|stage| *stage = ours.min(theirs));
            }
        }
        stages
    }

    fn find_loop(&self) -> Option<&str> {
        let stages = self.stages();
        let mut edges: Vec<_> = self
            .repartitions()
            .map(|(id, name)| (stages[self.nodes[id].parents[0].node], stages[id], name))
            .collect();
        let is_loose = |edges: &[(_, _, _)], &(from, to, _): &(_, _, _)| {
            edges.iter().all(|edge| edge.1 != from) || edges.iter().all(|edge| edge.0 != to)
        };
        while let Some(place) = edges.iter().position(|edge| is_loose(&edges, edge)) {
            edges.remove(place);
        }
        edges.first().map(|(.., name)| *name)
    }

    /// The [depths](super::pipeline) at which each node takes its input, and emits.
    fn depths(&self, destinations: &Destinations) -> Vec<(usize, usize)> {
        let mut depths = vec![(0, 0); self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate().rev() {
            let is_written = destinations.contains_key(&id);
            depths[id].0 =
                if is_written { 0 } else { depths[id].1 + usize::from(node.makes_calls) };
            for parent in &node.parents {
                depths[parent.node].1 = depths[parent.node].1.max(depths[id].0);
            }
        }
        depths
    }

    /// How far each node's event time is behind its task's, so that what others held back is on time.
    pub(super) fn delays(&self) -> Vec<i64> {
        let mut delays: Vec<i64> = Vec::new();
        for node in &self.nodes {
            let behind =
                |parent: &Port| delays[parent.node].saturating_add(self.nodes[parent.node].hold);
            delays.push(node.parents.iter().map(behind).max().unwrap_or(0));
        }
        delays
    }
}

/// Sources, the operators on them, and outputs. Nothing is connected or read until it is run as an
/// [`Application`](super::Application) or a [`TestDriver`](super::TestDriver),
/// and mistakes are reported then.
///
/// It prints as text, and as [Mermaid](Self::to_mermaid). Clones are the same topology.
#[derive(Clone, Default)]
pub struct Topology(pub(super) Arc<Mutex<Graph>>);

impl Topology {
    /// An empty topology.
    pub fn new() -> Self {
        Self::default()
    }
}

impl std::fmt::Debug for Topology {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Topology").finish_non_exhaustive()
    }
}
