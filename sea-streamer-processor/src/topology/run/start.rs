//! Where a task starts in each shard, and whether that place can be trusted.

use sea_streamer_types::{Loss, Result, ShardId, Streamer, Task, backend::Cursor};

use super::{
    Run,
    connections::StateServer,
    layout::{Origin, OriginKind},
    reading::start_of_pipe,
    restore::Place,
    stage::Stage,
};
use crate::checkpoint::{self, Verified};

/// Refuses to begin with empty state a task that has committed before.
pub(super) async fn check_is_new(
    run: &Run,
    stage: &Stage,
    index: u32,
    state_server: &StateServer,
    task: &mut Task,
) -> Result<()> {
    check_repartitions(run).await?;
    let lead = &stage.plan.origins[stage.plan.lead];
    if lead.kind != OriginKind::Log {
        return Ok(());
    }
    let shards: Vec<_> = stage.plan.shards_of(index, lead).map(|index| lead.shard(index)).collect();
    let stored = lead.streamer.backend().positions(&state_server.name, &shards).await?;
    let has_committed = |(shard, stored): &(&ShardId, Option<Cursor>)| {
        stored.is_some_and(|stored| stored.is_mirror) || stage.positions.lock().has(shard)
    };
    let Some((shard, _)) = shards.iter().zip(stored).find(has_committed) else { return Ok(()) };
    // The position may be that of a later holder, who has committed since the table was read.
    task.begin().commit().await?;
    let server = state_server.streamer.backend();
    Err(checkpoint::missing(server.address(), &state_server.name, shard, "name that with state="))
}

/// A server that has lost a repartitioning may have lost the manifest too, and a reset would then not
/// find the state that a task wrote.
async fn check_repartitions(run: &Run) -> Result<()> {
    let origins = run.stages.iter().flat_map(|stage| &stage.plan.origins);
    let repartitions =
        origins.filter(|origin| matches!(origin.kind, OriginKind::Repartition { .. }));
    for (repartition, expected) in repartitions.zip(&run.repartition_identities) {
        let (backend, shard) = (repartition.streamer.backend(), repartition.shard(0));
        if checkpoint::identity_of(&*backend, &shard, true).await? != *expected {
            return Err(checkpoint::refusal(backend.address(), &shard, Loss::Replaced));
        }
    }
    Ok(())
}

/// The checkpoint, or else where the group was put by hand or by a reset, or else `from=`.
pub(super) async fn start(
    run: &Run,
    origin: &Origin,
    shard: &ShardId,
    identity: &str,
    place: Option<&Place>,
    state_server: Option<&StateServer>,
) -> Result<Cursor> {
    if origin.is_pipe() {
        return Ok(start_of_pipe());
    }
    let (backend, shards) = (origin.streamer.backend(), std::slice::from_ref(shard));
    let (cursor, loss) = if let Some(place) = place {
        let Verified { next, loss, .. } =
            checkpoint::verify(place.position.as_bytes(), &*backend, identity, shard).await?;
        (next, loss)
    } else {
        let stored = match state_server.filter(|_| origin.kind == OriginKind::Log) {
            Some(state_server) => {
                backend.positions(&state_server.name, shards).await?.pop().flatten()
            }
            None => None,
        };
        let cursor = match stored.filter(|stored| !stored.is_mirror) {
            Some(stored) => Some(stored),
            None => backend.locate(shards, origin.subscription.from).await?.pop(),
        };
        let cursor = cursor.ok_or_else(|| backend.address().no_such_stream(shard.stream()))?;
        backend.check_cursors(&[(shard.clone(), cursor)]).await?.pop().unwrap_or((cursor, None))
    };
    if let Some(loss) = loss {
        run.report_loss(backend.address().loss(shard, loss));
    }
    Ok(cursor)
}
