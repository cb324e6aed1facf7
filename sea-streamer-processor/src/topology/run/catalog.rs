//! What a task's rows have been kept up for. It is a row of the task's, unless it is as in the manifest.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::topology::graph::{Graph, Node, Role};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Catalog {
    /// The stores, and with a `:` before their names the repartitionings.
    pub(super) parts: BTreeMap<String, Part>,
    /// By the derivation's name.
    pub(super) fills: BTreeMap<String, Fill>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) version: u8,
    pub(super) state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum State {
    Current,
    /// A topology without it has processed records since.
    Stale,
    Purged,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Fill {
    pub(super) source: String,
    pub(super) target: String,
    /// The source's first key that the target has yet to get.
    pub(super) next: Option<Vec<u8>>,
    /// Some of the source's rows have changed without the target, and their earlier values are kept.
    pub(super) is_stale: bool,
}

impl Catalog {
    pub(super) fn name_of(node: &Node) -> Option<String> {
        let prefix = if matches!(node.role, Role::Repartition(_)) { ":" } else { "" };
        Some(format!("{prefix}{}", node.name()?))
    }

    /// As it is when all is up to date.
    pub(super) fn of(graph: &Graph) -> Self {
        let mut catalog = Self::default();
        for node in &graph.nodes {
            let version =
                node.values.iter().map(|values| values.store.version()).max().unwrap_or(1);
            let part = Part { version, state: State::Current };
            catalog.parts.extend(Self::name_of(node).map(|name| (name, part)));
        }
        for derivation in graph.derivations() {
            let source = derivation.source_store.name().to_owned();
            let target = graph.nodes[derivation.target].name().unwrap_or_default().to_owned();
            catalog
                .fills
                .insert(derivation.name, Fill { source, target, next: None, is_stale: false });
        }
        catalog
    }
}
