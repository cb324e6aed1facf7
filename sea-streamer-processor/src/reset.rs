//! The application reset.

use futures::{StreamExt, TryStreamExt};
use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{Capability, Mode, Position, Result, ShardId, Streamer, TaskOptions};

use crate::{Processor, checkpoint, plan::Plan, sink::existing_shards, wrong};

/// Tasks that share a Kafka partition wait for each other's open transactions, so they open together.
const TASKS_AT_ONCE: usize = 32;

pub(crate) async fn run(processor: Processor, position: Position) -> Result<()> {
    let plan = Plan::make(&processor).await?;
    let server = plan
        .output_streamers
        .first()
        .filter(|server| server.capabilities().has(Capability::Transactions));
    let mut moves = Vec::new();
    for (streamer, subscription) in &plan.inputs {
        if subscription.mode == Mode::RealTime
            || !streamer.capabilities().has(Capability::Positions)
        {
            return Err(wrong(
                "only input with a group, on a backend that stores positions, can be reset",
            ));
        }
        let (backend, group) = (streamer.backend(), &subscription.group);
        let shards = existing_shards(&*backend).await?;
        if let Some(missing) = subscription
            .streams
            .iter()
            .find(|&name| shards.iter().all(|shard| shard.stream() != name))
        {
            return Err(backend.address().no_such_stream(missing));
        }
        let cursors = backend.locate(&shards, position).await?;
        // Storing the present positions again changes nothing, but fails if any member is alive.
        let stored = backend.positions(group, &shards).await?;
        let has_checkpoints = stored.iter().flatten().any(|position| position.is_mirror);
        if has_checkpoints && server.is_none() {
            return Err(wrong(format!(
                "group {group:?} is exactly-once; name the output that has its checkpoints"
            )));
        }
        let present = shards
            .iter()
            .zip(stored)
            .zip(&cursors)
            .map(|((shard, at), new)| (shard.clone(), at.unwrap_or(*new)));
        backend.store_positions(group, &present.collect::<Vec<_>>()).await?;
        moves.push((
            backend,
            group,
            has_checkpoints,
            shards.into_iter().zip(cursors).collect::<Vec<_>>(),
        ));
    }

    let options = plan.task_options()?;
    for (backend, group, has_checkpoints, positions) in moves {
        if let Some(server) = server {
            let clearings: Vec<_> = positions
                .iter()
                .map(|(shard, _)| clear_table(server, group, shard, &options))
                .collect();
            let cleared: Vec<_> = futures::stream::iter(clearings)
                .buffer_unordered(TASKS_AT_ONCE)
                .try_collect()
                .await?;
            if has_checkpoints && !cleared.contains(&true) {
                tracing::warn!(
                    "group {group:?} has no checkpoint on {}; if it has ever written, that is not \
                     its output, and it must be reset again with the right one",
                    server.server()
                );
            }
        }
        backend.store_positions(group, &positions).await?;
    }
    Ok(())
}

/// Returns whether there was anything to clear.
async fn clear_table(
    server: &SeaStreamer,
    group: &str,
    shard: &ShardId,
    options: &TaskOptions,
) -> Result<bool> {
    let mut task = server.open_task(group, &checkpoint::task_name(shard), options.clone()).await?;
    let table = task.table().await?;
    if let Some(row) = table.get(checkpoint::KEY.as_bytes()) {
        checkpoint::decode(row)?;
    }
    if table.is_empty() {
        return Ok(false);
    }
    let mut transaction = task.begin();
    table.into_keys().try_for_each(|key| transaction.delete(key))?;
    transaction.commit().await.map(|_| true)
}
