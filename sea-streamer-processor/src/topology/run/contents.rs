//! Reads tasks and repartitionings from outside a run.

use futures::future::try_join_all;
use sea_streamer_types::{
    Bytes, Position, Result, ShardId, Task,
    backend::{Backend, Cursor},
    internal::Session,
};

use super::restore::{CHECKPOINT, Checkpoint, from_json};
use crate::{checkpoint, scan::Scan};

/// Tasks that are open together share their readings and their transactions.
pub(super) const TASKS_AT_ONCE: usize = 32;

pub(super) fn task_names(lead: &str, tasks: u32) -> Vec<String> {
    ShardId::all(&lead.into(), tasks).map(|shard| checkpoint::task_name(&shard)).collect()
}

pub(super) async fn open_all(session: &Session, names: &[String]) -> Result<Vec<Task>> {
    try_join_all(names.iter().map(|name| session.open_task(name))).await
}

/// A task's changes, oldest first. A key may come more than once, and then its last value counts.
pub(super) struct Pages<'a> {
    pub(super) task: &'a mut Task,
    pub(super) version: u64,
    /// The last one so far, with its version.
    pub(super) checkpoint: Option<(Checkpoint, u64)>,
}

impl<'a> Pages<'a> {
    pub(super) fn of(task: &'a mut Task) -> Self {
        Self { task, version: 0, checkpoint: None }
    }

    /// Leaves the checkpoint out.
    pub(super) async fn next(&mut self) -> Result<Option<Vec<(Bytes, Option<Bytes>)>>> {
        let (page, mut rows) = (self.task.rows_after(self.version).await?, Vec::new());
        let Some(last) = page.last() else { return Ok(None) };
        self.version = last.version;
        let mut latest = None;
        for row in page {
            if row.key == CHECKPOINT {
                latest = Some(row);
            } else {
                rows.push((row.key, row.value));
            }
        }
        if let Some(row) = latest {
            self.checkpoint =
                row.value.map(|value| from_json(&value)).transpose()?.map(|it| (it, row.version));
        }
        Ok(Some(rows))
    }
}

/// Where a task goes on in a shard. `None` is its beginning.
pub(super) fn cursor_in(checkpoint: &Checkpoint, shard: &ShardId) -> Result<Option<Cursor>> {
    let place =
        checkpoint.inputs.get(&checkpoint::task_name(shard)).filter(|it| !it.position.is_empty());
    place.map(|place| Ok(checkpoint::decode(place.position.as_bytes())?.1)).transpose()
}

/// Reads what follows each shard's cursor in a repartitioning, whose shards are trimmed up to those.
pub(super) async fn unread(
    backend: &dyn Backend,
    from: Vec<(ShardId, Option<Cursor>)>,
) -> Result<Scan> {
    let shards: Vec<_> = from.iter().map(|(shard, _)| shard.clone()).collect();
    backend.shard_counts(std::slice::from_ref(shards[0].stream()), None).await?;
    let firsts = backend.locate(&shards, Position::Earliest).await?;
    let start = |((shard, at), first): ((ShardId, Option<Cursor>), Cursor)| {
        (shard, at.filter(|at| at.next >= first.next).unwrap_or(first))
    };
    Scan::open(backend, None, from.into_iter().zip(firsts).map(start).collect()).await
}
