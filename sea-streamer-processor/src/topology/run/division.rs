//! Moves each key's rows from an old task to the new one that has its shard.
//!
//! Every step can be done again, by any instance. The old task is frozen, so it always gives the same rows.
//! A new task gets its checkpoint last, and one that has a checkpoint is never touched. The old task loses
//! its rows only after that.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, future::try_join_all};
use sea_streamer_types::{
    Bytes, Error, ErrorKind, Result, StreamChanges, Streamer, Task, internal::Session,
    shard_for_key,
};

use super::{
    contents::{Pages, open_all, task_names},
    lineage::Lineage,
    manifest::{Manifest, Manifests},
    restore::{CHECKPOINT, Checkpoint, Place},
    split::{NewStage, OldStage, Split},
};
use crate::topology::state::{key_in, split_store};

/// Each holds a page of rows.
const DIVISIONS_AT_ONCE: usize = 8;

type Changes = Vec<(Bytes, Option<Bytes>)>;

/// Another instance has taken the split over.
pub(super) fn overtaken() -> Error {
    Error::new(ErrorKind::Fenced, "another instance is splitting the tasks")
}

pub(super) async fn write(
    task: &mut Task,
    changes: Changes,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    if changes.is_empty() && checkpoint.is_none() {
        return Ok(());
    }
    let mut transaction = task.begin();
    for (key, value) in changes {
        match value {
            Some(value) => transaction.put(key, value)?,
            None => transaction.delete(key)?,
        }
    }
    checkpoint.into_iter().try_for_each(|it| transaction.put(CHECKPOINT, it.to_row()))?;
    transaction.commit().await.map(drop)
}

async fn checkpoint_of(task: &mut Task) -> Result<Option<Checkpoint>> {
    let mut pages = Pages::of(task);
    while pages.next().await?.is_some() {}
    Ok(pages.checkpoint.map(|(checkpoint, _)| checkpoint))
}

async fn delete_rows(task: &mut Task, goes: impl Fn(&[u8]) -> bool) -> Result<()> {
    let mut pages = Pages::of(task);
    while let Some(rows) = pages.next().await? {
        let gone = rows.into_iter().filter(|(key, value)| value.is_some() && goes(key));
        write(pages.task, gone.map(|(key, _)| (key, None)).collect(), None).await?;
    }
    Ok(())
}

pub(super) async fn carry_out(
    manifests: &Manifests,
    manifest: &Manifest,
    split: &Split,
) -> Result<()> {
    for (stream, shards) in &split.repartitions {
        manifests.ensure_repartition(&stream.into(), *shards).await?;
        if manifests.server.describe_stream(stream).await?.shards.len() < *shards as usize {
            manifests.server.alter_stream(stream, StreamChanges::new().shards(*shards)).await?;
        }
    }
    let (session, steps) = (manifests.session(), manifest.steps());
    let parents =
        split.stages.iter().flat_map(|stage| (0..stage.tasks).map(move |index| (stage, index)));
    let divisions: Vec<_> = parents
        .map(|(stage, index)| {
            Division { stage, index, steps: &steps, generation: manifest.generation }.run(&session)
        })
        .collect();
    futures::stream::iter(divisions).buffer_unordered(DIVISIONS_AT_ONCE).try_collect().await
}

/// That of one old task.
struct Division<'a> {
    stage: &'a OldStage,
    index: u32,
    steps: &'a BTreeSet<&'a str>,
    generation: u64,
}

impl Division<'_> {
    /// The new stage's place among the heirs, and its task. `None` for a row that every task gets.
    fn home_of(&self, row: &[u8]) -> Option<(usize, u32)> {
        let (store, name) = split_store(row)?;
        let heir = self
            .stage
            .heirs
            .iter()
            .position(|heir| heir.stores.iter().any(|it| it == store))
            .unwrap_or(0);
        Some((
            heir,
            shard_for_key(key_in(name, self.steps.contains(store)), self.stage.heirs[heir].tasks),
        ))
    }

    fn is_itself(&self, (heir, index): (usize, u32)) -> bool {
        self.stage.heirs[heir].lead == self.stage.lead && index == self.index
    }

    async fn run(self, session: &Session) -> Result<()> {
        let name = &task_names(&self.stage.lead, self.stage.tasks)[self.index as usize];
        let mut parent = session.open_task(name).await?;
        let checkpoint =
            checkpoint_of(&mut parent).await?.filter(|it| it.generation == self.generation);
        let checkpoint = checkpoint.ok_or_else(overtaken)?;
        if !checkpoint.is_undivided {
            return Ok(());
        }
        let mut children = self.open_children(session).await?;
        let mut pages = Pages::of(&mut parent);
        while !children.is_empty()
            && let Some(rows) = pages.next().await?
        {
            let mut shares = BTreeMap::<_, Changes>::new();
            for (key, value) in rows {
                match self.home_of(&key) {
                    Some(home) => shares.entry(home).or_default().push((key, value)),
                    None => children.keys().for_each(|home| {
                        shares.entry(*home).or_default().push((key.clone(), value.clone()))
                    }),
                }
            }
            let share = |(home, task)| write(task, shares.remove(home).unwrap_or_default(), None);
            try_join_all(children.iter_mut().map(share).collect::<Vec<_>>()).await?;
        }
        let inherited: Vec<_> = children
            .keys()
            .map(|&(heir, index)| inherit(&checkpoint, &self.stage.heirs[heir], index))
            .collect();
        try_join_all(
            children
                .values_mut()
                .zip(&inherited)
                .map(|(task, it)| write(task, Vec::new(), Some(it))),
        )
        .await?;
        drop(children);

        delete_rows(&mut parent, |row| self.home_of(row).is_some_and(|home| !self.is_itself(home)))
            .await?;
        // Another lineage has every local copy rebuilt.
        let lineage = Lineage::default().with_new_epoch(0);
        write(
            &mut parent,
            Vec::new(),
            Some(&Checkpoint { lineage, is_undivided: false, ..checkpoint }),
        )
        .await
    }

    /// Those that have no checkpoint yet, without what an earlier try has left in them.
    async fn open_children(&self, session: &Session) -> Result<BTreeMap<(usize, u32), Task>> {
        let (mut homes, mut names) = (Vec::new(), Vec::new());
        for (place, heir) in self.stage.heirs.iter().enumerate() {
            for (index, name) in (0..).zip(task_names(&heir.lead, heir.tasks)) {
                if index % self.stage.tasks == self.index && !self.is_itself((place, index)) {
                    homes.push((place, index));
                    names.push(name);
                }
            }
        }
        let unfinished = async |(home, mut task): (_, Task)| {
            if checkpoint_of(&mut task).await?.is_some() {
                return Ok(None);
            }
            delete_rows(&mut task, |_| true).await.map(|()| Some((home, task)))
        };
        let tasks = homes.into_iter().zip(open_all(session, &names).await?);
        let found: Vec<_> = tasks.map(unfinished).collect();
        Ok(try_join_all(found).await?.into_iter().flatten().collect())
    }
}

fn inherit(parent: &Checkpoint, stage: &NewStage, index: u32) -> Checkpoint {
    let place = |stream: &String| {
        let shard = format!("{stream}/{index}");
        let place = parent.inputs.get(&shard).cloned().unwrap_or_else(Place::beginning);
        (shard, place)
    };
    let (lineage, inputs) =
        (Lineage::default().with_new_epoch(0), stage.inputs.iter().map(place).collect());
    Checkpoint { lineage, inputs, is_undivided: false, ..parent.clone() }
}
