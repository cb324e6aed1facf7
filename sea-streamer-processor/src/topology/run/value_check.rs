//! Reads the stored values with a topology's own types, before that topology writes any.

use std::collections::{BTreeMap, HashMap};

use sea_streamer_types::{Bytes, Error, Result, ShardId, Streamer, backend::off_runtime};

use super::{
    catalog::Catalog,
    contents::{Pages, TASKS_AT_ONCE, open_all, task_names, unread},
    layout::{Layout, StagePlan},
    manifest::{Manifest, Manifests, store_part},
};
use crate::{
    topology::{
        envelope::Envelope,
        graph::{Graph, Node, Values},
        state::split_store,
    },
    wrong,
};

/// A row that does not fit may be an old one that a later page replaces, but hardly so many.
const MOST_SUSPECTS: usize = 100_000;

/// Checks the stores and repartitionings for which `is_due` is true of the name in the catalog.
pub(super) async fn check_values(
    manifests: &Manifests,
    stored: &Manifest,
    graph: &Graph,
    layout: &Layout,
    is_due: impl Fn(&str) -> bool,
) -> Result<()> {
    let due = |node: &&Node| Catalog::name_of(node).is_some_and(|name| is_due(&name));
    for stage in layout.kept_stages() {
        let nodes = stage.nodes.iter().map(|id| &graph.nodes[*id]).filter(due);
        let has_rows = |node: &&Node| {
            node.store.as_ref().is_some_and(|it| stored.parts.contains_key(&store_part(it.name())))
        };
        let values: Vec<_> = nodes.filter(has_rows).flat_map(|node| node.values.clone()).collect();
        if !values.is_empty() {
            check_rows(manifests, stage, values).await?;
        }
    }
    for origin in layout.repartitions().filter(|it| stored.shards_of(&it.stream).is_some()) {
        let Some(node) = Some(&graph.nodes[origin.nodes[0]]).filter(due) else { continue };
        let (backend, shards) = (
            origin.streamer.backend(),
            Vec::from_iter(ShardId::all(&origin.stream, origin.shards)),
        );
        if backend.shard_counts(std::slice::from_ref(&origin.stream), None).await? == [None] {
            continue;
        }
        let read = backend.positions(&origin.subscription.group, &shards).await?;
        let mut scan = unread(&*backend, shards.into_iter().zip(read).collect()).await?;
        while let messages = scan.next().await?
            && !messages.is_empty()
        {
            let Values { store, check, .. } = node.values[0].clone();
            let misfit = off_runtime(move || {
                let values =
                    messages.iter().filter_map(|message| Some(Envelope::open(message).ok()?.1));
                Ok(values
                    .filter(|value| !value.is_empty())
                    .find_map(|value| check(&store, value).err()))
            });
            if let Some(error) = misfit.await? {
                let advice =
                    "or stop the input, and let the earlier topology finish what is on its way";
                return Err(refusal(manifests, &error.with_stream(&origin.stream), advice));
            }
        }
    }
    Ok(())
}

fn refusal(manifests: &Manifests, cause: &Error, advice: &str) -> Error {
    wrong(format!("the state of {:?} would be misread: {cause:#}; {advice}", manifests.group))
}

async fn check_rows(manifests: &Manifests, stage: &StagePlan, values: Vec<Values>) -> Result<()> {
    let by_tag = values.into_iter().map(|it| ((it.store.name().to_owned(), it.tag), it));
    let values = std::sync::Arc::new(by_tag.collect::<BTreeMap<_, _>>());
    let session = manifests.session().read_only();
    for names in task_names(&stage.origins[stage.lead].stream, stage.tasks).chunks(TASKS_AT_ONCE) {
        for mut task in open_all(&session, names).await? {
            let (mut pages, mut suspects) = (Pages::of(&mut task), HashMap::<Bytes, Error>::new());
            while suspects.len() < MOST_SUSPECTS
                && let Some(rows) = pages.next().await?
            {
                let values = values.clone();
                suspects = off_runtime(move || {
                    for (key, row) in rows {
                        let of = split_store(&key).and_then(|(store, name)| {
                            values.get(&(store.to_owned(), *name.first()?))
                        });
                        // A versioned table's deletion has only a time.
                        let checked = of.zip(row.filter(|row| row.len() > 8)).map(|(it, row)| {
                            (it.check)(&it.store, row.get(8..).unwrap_or_default())
                        });
                        match checked {
                            Some(Err(error)) => suspects.insert(key, error),
                            _ => suspects.remove(&key),
                        };
                    }
                    Ok(suspects)
                })
                .await?;
            }
            if let Some((_, error)) = suspects.iter().min_by_key(|(key, _)| *key) {
                return Err(refusal(manifests, error, "nothing has been written"));
            }
        }
    }
    Ok(())
}
