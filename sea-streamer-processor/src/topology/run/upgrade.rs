//! Whether a topology may take over what earlier ones have stored, and what the manifest then says.

use std::collections::{BTreeMap, BTreeSet};

use sea_streamer_types::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    catalog::{Catalog, Part, State},
    layout::{Layout, OriginKind},
    manifest::{Manifest, Manifests, VERSION, Values, store_part, stream_part, tasks_of},
};
use crate::{
    checkpoint::RESET_ADVICE,
    topology::graph::{Graph, Role},
    wrong,
};

const REMEMBERED_TOPOLOGIES: usize = 200;

fn hash(parts: &BTreeSet<String>) -> u64 {
    xxh3_64(Vec::from_iter(parts.iter().map(String::as_str)).join("\n").as_bytes())
}

/// The same whether or not the repartitionings are left out, as they are with one shard.
fn hash_of_topology(graph: &Graph, layout: &Layout) -> u64 {
    let origins = layout.kept_stages().flat_map(|stage| &stage.origins);
    let sources = origins.filter(|it| matches!(graph.nodes[it.nodes[0]].role, Role::Source(..)));
    let parts = Catalog::of(graph).parts.into_keys();
    hash(&sources.map(|it| stream_part(&it.stream)).chain(parts).collect())
}

fn add_missing(to: &mut Vec<String>, more: impl IntoIterator<Item = String>) {
    let known: BTreeSet<_> = to.iter().cloned().collect();
    to.extend(more.into_iter().filter(|item| !known.contains(item)));
}

/// Whether this is the stream of the repartitioning `name`, or of one that leads to the store `name`.
fn is_repartition_of(stream: &str, group: &str, name: &str) -> bool {
    let own = stream
        .rsplit_once(&format!("{group}.{name}"))
        .and_then(|(_, rest)| rest.strip_suffix(".repartition"));
    own.is_some_and(|suffix| ["", "-left", "-right", "-join"].contains(&suffix))
}

impl Layout {
    pub(super) fn parts(&self) -> BTreeMap<String, String> {
        let mut parts = BTreeMap::new();
        for stage in self.kept_stages() {
            let tasks = tasks_of(stage.tasks, &stage.origins[stage.lead].stream);
            for origin in &stage.origins {
                parts.insert(
                    stream_part(&origin.stream),
                    format!("{} shard(s) read by {tasks}", origin.shards),
                );
            }
            for (name, label) in &stage.stores {
                parts.insert(store_part(name), format!("{label}, in {tasks}"));
            }
        }
        parts
    }

    /// A task that has a pipe reads all shards of its other inputs, however many.
    fn takes_more_shards(&self, part: &str, was: &str) -> bool {
        let mut origins = self.kept_stages().flat_map(|stage| &stage.origins);
        let had =
            was.split_once(" shard(s) read by 1 task(s)").and_then(|(had, _)| had.parse().ok());
        !self.can_redo()
            && origins.any(|it| {
                it.kind == OriginKind::Log
                    && stream_part(&it.stream) == part
                    && had.is_some_and(|had: u32| had < it.shards)
            })
    }
}

impl Manifest {
    /// Takes in the parts, the tasks and the streams of a layout.
    pub(super) fn add(&mut self, layout: &Layout) {
        let parts = layout.parts();
        self.current = parts.keys().cloned().collect();
        self.parts.extend(parts);
        let tasks = layout
            .kept_stages()
            .flat_map(|stage| (0..stage.tasks).map(|index| stage.task_name(index)));
        add_missing(&mut self.tasks, tasks);
        add_missing(&mut self.repartitions, layout.repartitions().map(|it| it.stream.to_string()));
    }

    /// The first version knew only of the last topology.
    fn modernise(&mut self, graph: &Graph) {
        if self.first.is_some() {
            return;
        }
        let mut first = Catalog::of(graph);
        if !self.parts.is_empty() {
            let has = |store: &String| self.parts.contains_key(&store_part(store));
            first.parts.retain(|name, _| name.starts_with(':') || has(name));
            first.parts.values_mut().for_each(|part| part.version = 1);
            let unknown = self.stores().map(|store| store.name.to_owned());
            let part = Part { version: 1, state: State::Current };
            first.parts.extend(unknown.map(|name| (name, part.clone())));
            first.fills.retain(|_, fill| has(&fill.target));
            self.current = self.parts.keys().cloned().collect();
            self.history.push(hash(&self.current));
        }
        (self.version, self.first) = (VERSION, Some(first));
    }

    fn conflict(&self, graph: &Graph, layout: &Layout, group: &str) -> Option<String> {
        let (ours, otherwise) = (layout.parts(), format!("{RESET_ADVICE}, or use another group"));
        if self.is_being_reset {
            return Some(format!(
                "a reset of it was interrupted, or an import; do that again, or {otherwise}"
            ));
        }
        for (part, now) in &ours {
            if let Some(was) = self
                .parts
                .get(part)
                .filter(|was| *was != now && !layout.takes_more_shards(part, was))
            {
                return Some(format!(
                    "{part} was {was}, and is now {now}; retire a store and use a new name, or {otherwise}"
                ));
            }
        }
        for (name, part) in &Catalog::of(graph).parts {
            if self.purged.contains(name) {
                return Some(format!("store {name:?} has been purged; use a new name"));
            }
            if let Some(known) = self.values.get(name).filter(|known| known.version > part.version)
            {
                return Some(format!(
                    "{name:?} has been migrated to version {}, and this topology knows version {}; keep its migrations",
                    known.version, part.version
                ));
            }
        }
        let is_declared = |part: &String| {
            let stream = self.repartitions.iter().find(|stream| stream_part(stream) == *part);
            graph.retired.iter().any(|name| {
                [store_part(name), stream_part(name)].contains(part)
                    || stream.is_some_and(|stream| is_repartition_of(stream, group, name))
            })
        };
        // Of a topology that ran under the first version, only the parts are known.
        let hashes = [hash_of_topology(graph, layout), hash(&ours.keys().cloned().collect())];
        let has_run = hashes.iter().any(|hash| self.history.contains(hash));
        let gone = self
            .current
            .iter()
            .find(|part| !has_run && !ours.contains_key(*part) && !is_declared(part))?;
        Some(format!(
            "{gone} was {}, and is now gone; declare that with Topology::retire or Topology::rename, or {otherwise}",
            self.parts.get(gone)?
        ))
    }

    /// The manifest once this topology has started, and what that changes.
    pub(super) fn admit(
        mut self,
        graph: &Graph,
        layout: &Layout,
        group: &str,
    ) -> Result<(Self, Vec<String>)> {
        self.modernise(graph);
        let before = self.clone();
        if let Some(conflict) = self.conflict(graph, layout, group) {
            return Err(wrong(format!("the state of {group:?} would be misread: {conflict}")));
        }
        self.add(layout);
        if !self.history.contains(&hash_of_topology(graph, layout)) {
            self.history.push(hash_of_topology(graph, layout));
            self.history.drain(..self.history.len().saturating_sub(REMEMBERED_TOPOLOGIES));
        }
        self.purged.extend(graph.purged.iter().cloned());
        for node in layout.kept_stages().flat_map(|stage| &stage.nodes).map(|id| &graph.nodes[*id])
        {
            let Some(name) = Catalog::name_of(node) else { continue };
            let version = node.values.iter().map(|it| it.store.version()).max().unwrap_or(1);
            let fingerprint = node
                .values
                .iter()
                .fold(u64::from(version), |sum, it| sum.rotate_left(1) ^ (it.fingerprint)());
            let called =
                graph.renames.iter().find(|(_, old)| **old == name).map(|(new, _)| new.clone());
            self.values.insert(name, Values { version, fingerprint, called });
        }
        let changes = if before.parts.is_empty() {
            Vec::new()
        } else {
            self.changes_since(&before, &Catalog::of(graph))
        };
        Ok((self, changes))
    }

    fn changes_since(&self, before: &Self, catalog: &Catalog) -> Vec<String> {
        let mut changes = Vec::new();
        for store in self.stores().map(|store| store.name) {
            let part = store_part(store);
            let sources = catalog.fills.values().filter(|fill| fill.target == store);
            let sources: Vec<_> = sources.map(|fill| &fill.source).collect();
            let versions =
                [before, self].map(|it| it.values.get(store).map_or(1, |values| values.version));
            let change = match (before.current.contains(&part), self.current.contains(&part)) {
                _ if self.purged.contains(store) && !before.purged.contains(store) => {
                    "is purged".to_owned()
                }
                (true, false) => "is no longer kept up, and its rows stay".to_owned(),
                (false, true) if !sources.is_empty() => format!("is filled from {sources:?}"),
                (false, true) if before.parts.contains_key(&part) => {
                    "is back, without the records that came meanwhile".to_owned()
                }
                (false, true) => {
                    "is new, and gets only the records that have yet to be processed".to_owned()
                }
                _ if versions[0] < versions[1] => format!("is migrated to version {}", versions[1]),
                _ => continue,
            };
            changes.push(format!("{part} {change}"));
        }
        changes
    }

    /// The repartitionings that lead only to purged stores.
    fn abandoned(&self, group: &str) -> Vec<String> {
        let is_abandoned = |stream: &&String| {
            let part = stream_part(stream);
            let lead = self.stage_of(&part).map(|(lead, _)| lead);
            let is_needed =
                self.stores().any(|it| Some(it.lead) == lead && !self.purged.contains(it.name));
            !self.current.contains(&part)
                && !is_needed
                && self.purged.iter().any(|name| is_repartition_of(stream, group, name))
        };
        self.repartitions.iter().filter(is_abandoned).cloned().collect()
    }
}

/// Deletes the stages of purged stores, whose tasks no longer run.
pub(super) async fn purge_stages(manifests: &Manifests, manifest: &Manifest) -> Result<()> {
    let streams = manifest.abandoned(&manifests.group);
    if streams.is_empty() {
        return Ok(());
    }
    let is_gone = |task: &String| {
        task.rsplit_once('/').is_some_and(|(lead, _)| streams.iter().any(|it| it == lead))
    };
    manifests
        .delete(manifest.tasks.iter().filter(|task| is_gone(task)).cloned().collect(), &streams)
        .await?;
    let forget = |stored: &mut Option<Manifest>| {
        if let Some(manifest) = stored {
            manifest.tasks.retain(|task| !is_gone(task));
            manifest.repartitions.retain(|stream| !streams.contains(stream));
            streams.iter().for_each(|stream| _ = manifest.parts.remove(&stream_part(stream)));
        }
        Ok(())
    };
    manifests.update(forget).await
}
