//! Where a task starts in each shard, and whether that place can be trusted.

use futures::future::try_join_all;
use sea_streamer_types::{Loss, Position, Result, ShardId, Streamer, Task, backend::Cursor};

use super::{
    Run,
    connections::StateServer,
    layout::{Origin, OriginKind},
    reading::start_of_pipe,
    restore::Place,
    stage::Stage,
};
use crate::{
    checkpoint::{self, Verified},
    lookups::Lookups,
};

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
    let position = |shard| stage.lookups[stage.plan.lead].position(&state_server.name, shard);
    let stored = try_join_all(shards.iter().map(position)).await?;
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
    let mut identities = run.repartition_identities.iter();
    for stage in &run.stages {
        for (origin, lookups) in stage.plan.origins.iter().zip(&stage.lookups) {
            let OriginKind::Repartition { .. } = origin.kind else { continue };
            let shard = origin.shard(0);
            if Some(&checkpoint::identity_of(lookups, &shard, true).await?) != identities.next() {
                return Err(checkpoint::refusal(lookups.backend.address(), &shard, Loss::Replaced));
            }
        }
    }
    Ok(())
}

/// The checkpoint, or else where the group was put by hand or by a reset, or else `from=`.
pub(super) async fn start(
    run: &Run,
    origin: &Origin,
    lookups: &Lookups,
    shard: &ShardId,
    identity: &str,
    place: Option<&Place>,
    state_server: Option<&StateServer>,
) -> Result<Cursor> {
    if origin.is_pipe() {
        return Ok(start_of_pipe());
    }
    let (cursor, loss) = if place.is_some_and(|place| place.position.is_empty()) {
        (lookups.locate(shard, Position::Earliest).await?, None)
    } else if let Some(place) = place {
        let Verified { next, loss, .. } =
            checkpoint::verify(place.position.as_bytes(), lookups, identity, shard).await?;
        (next, loss)
    } else {
        let stored = match state_server.filter(|_| origin.kind == OriginKind::Log) {
            Some(state_server) => lookups.position(&state_server.name, shard).await?,
            None => None,
        };
        let cursor = match stored.filter(|stored| !stored.is_mirror) {
            Some(stored) => stored,
            None => lookups.locate(shard, origin.subscription.from).await?,
        };
        lookups.check(shard, cursor).await?
    };
    if let Some(loss) = loss {
        run.report_loss(lookups.backend.address().loss(shard, loss));
    }
    Ok(cursor)
}
