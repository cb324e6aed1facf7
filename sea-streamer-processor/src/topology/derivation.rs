//! Which tables are made of other tables alone, and so can be filled from those.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    graph::{Emits, Graph, NodeId, Role},
    state::Store,
};

/// A table, and one that it is made of.
pub(super) struct Derivation {
    /// Of the two stores.
    pub(super) name: String,
    pub(super) target: NodeId,
    pub(super) source: NodeId,
    pub(super) source_store: Store,
    /// The nodes between them.
    pub(super) path: BTreeSet<NodeId>,
}

impl Graph {
    /// The last target comes first. So a table is brought up to date with its own source only when those that
    /// are made of it have its earlier rows, and then passes its changes on as usual.
    pub(super) fn derivations(&self) -> Vec<Derivation> {
        let mut all = Vec::new();
        for (target, node) in self.nodes.iter().enumerate().rev() {
            let Some(store) = node.store.as_ref().filter(|_| node.emits == Emits::OwnRows) else {
                continue;
            };
            let mut paths = BTreeMap::new();
            self.find_tables(target, &mut Vec::new(), &mut paths);
            for (source, path) in paths {
                let Some(source_store) = self.nodes[source].store.clone() else { continue };
                let name = format!("{}<{}", store.name(), source_store.name());
                all.push(Derivation { name, target, source, source_store, path });
            }
        }
        all
    }

    fn find_tables(
        &self,
        node: NodeId,
        path: &mut Vec<NodeId>,
        found: &mut BTreeMap<NodeId, BTreeSet<NodeId>>,
    ) {
        for parent in self.nodes[node].parents.iter().map(|port| port.node) {
            let node = &self.nodes[parent];
            if node.emits == Emits::OwnRows {
                found.entry(parent).or_default().extend(&*path);
            } else if node.emits == Emits::DerivedRows || matches!(node.role, Role::Repartition(_))
            {
                path.push(parent);
                self.find_tables(parent, path, found);
                path.pop();
            }
        }
    }

    /// The nodes that take part in filling: from the source to the target, and all that follow that.
    pub(super) fn nodes_of(&self, derivation: &Derivation) -> BTreeSet<NodeId> {
        let mut nodes = BTreeSet::from([derivation.target]);
        for (id, node) in self.nodes.iter().enumerate() {
            if node.parents.iter().any(|parent| nodes.contains(&parent.node)) {
                nodes.insert(id);
            }
        }
        nodes.extend(derivation.path.iter().chain([&derivation.source]));
        nodes
    }
}
