//! What a topology declares of its differences from those that ran before it.

use std::sync::Arc;

use super::{
    Data, Topology,
    change::Change,
    graph::{INDEX, Migrations, ROUTES},
    state::value::migration,
};

const MOST_VERSIONS: u32 = 255;

fn with_auxiliaries(store: &str) -> [String; 3] {
    ["", INDEX, ROUTES].map(|suffix| format!("{store}{suffix}"))
}

/// Each of these must come before the store that it is about.
impl Topology {
    /// Says that the store `from` is now called `to`. Its rows stay under the old name, so the declaration
    /// has to stay too, and an earlier topology can run beside this one or after it.
    pub fn rename(&self, from: &str, to: &str) {
        let stored = self.stored_name(from);
        self.declare(&[from, to], |graph| _ = graph.renames.insert(to.to_owned(), stored));
    }

    /// Says that a store, a repartitioning or a source's stream is gone on purpose. What is stored for it
    /// stays, so the topology that had it can run again.
    pub fn retire(&self, name: &str) {
        let stored = self.stored_name(name);
        self.declare(&[], |graph| graph.retired.extend(with_auxiliaries(&stored)));
    }

    /// [Retires](Self::retire) a store, and deletes its rows. No topology with that store can run again.
    pub fn purge(&self, name: &str) {
        let stored = self.stored_name(name);
        self.retire(name);
        self.declare(&[], |graph| graph.purged.extend(with_auxiliaries(&stored)));
    }

    /// Says how the values of a store, or of a repartitioning, get from `version - 1` of their type to
    /// `version`. The first type is version 1, so declare 2 and each later one, in order.
    ///
    /// A value is converted whenever it is read, until it is next written, so the declaration has to stay.
    /// No topology with an earlier version can run again. The records that wait in a join or a sliding
    /// window cannot be migrated, nor the copies of a table's rows in a foreign-key join or a top.
    pub fn migrate<Old: Data, New: Data>(
        &self,
        name: &str,
        version: u32,
        convert: impl Fn(Old) -> New + Send + Sync + 'static,
    ) {
        let (stored, convert) = (self.stored_name(name), Arc::new(convert));
        let next =
            self.0.lock().migrations.get(&stored).map_or(0, |known| known.values.len()) as u32 + 2;
        if version != next || version > MOST_VERSIONS {
            return self.refuse(format!(
                "the next migration of {name:?} must be to version {next}, not {version}, and {MOST_VERSIONS} is the last"
            ));
        }
        self.declare(&[name], |graph| {
            let Migrations { values, changes, result } =
                graph.migrations.entry(stored).or_default();
            let of_changes = convert.clone();
            changes.push(migration(version as u8, move |change: Change<Old>| {
                change.map(&*of_changes)
            }));
            values.push(migration(version as u8, move |value| convert(value)));
            *result = Some(std::any::TypeId::of::<New>());
        });
    }

    fn declare(&self, unused: &[&str], add: impl FnOnce(&mut super::graph::Graph)) {
        let is_used = |name: &&&str| {
            let stored = self.stored_name(name);
            self.0.lock().nodes.iter().any(|node| node.name() == Some(&stored))
        };
        match unused.iter().find(is_used) {
            Some(name) => self.refuse(format!(
                "a rename or a migration of {name:?} must be declared before it is used"
            )),
            None => add(&mut self.0.lock()),
        }
    }
}
