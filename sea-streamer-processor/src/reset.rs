//! The application reset.

use futures::{StreamExt, TryStreamExt};
use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{Capability, Mode, Position, Result, ShardId, Streamer, TaskOptions};

use crate::{Processor, checkpoint, plan::Plan, sink::existing_shards, wrong};

/// Tasks that share a Kafka partition wait for each other's open transactions, so they open together.
const TASKS_AT_ONCE: usize = 32;

pub(crate) async fn run(processor: Processor, position: Position) -> Result<()> {
    let plan = Plan::make(&processor).await?;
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
        let present = shards
            .iter()
            .zip(stored)
            .zip(&cursors)
            .map(|((shard, at), new)| (shard.clone(), at.unwrap_or(*new)));
        backend.store_positions(group, &present.collect::<Vec<_>>()).await?;
        moves.push((backend, group, shards.into_iter().zip(cursors).collect::<Vec<_>>()));
    }

    let server = plan
        .output_streamers
        .first()
        .filter(|server| server.capabilities().has(Capability::Transactions));
    for (backend, group, positions) in moves {
        if let Some(server) = server {
            let clearings: Vec<_> =
                positions.iter().map(|(shard, _)| clear_table(server, group, shard)).collect();
            futures::stream::iter(clearings)
                .buffer_unordered(TASKS_AT_ONCE)
                .try_collect::<()>()
                .await?;
        }
        backend.store_positions(group, &positions).await?;
    }
    Ok(())
}

async fn clear_table(server: &SeaStreamer, group: &str, shard: &ShardId) -> Result<()> {
    let mut task =
        server.open_task(group, &checkpoint::task_name(shard), TaskOptions::new()).await?;
    let table = task.table().await?;
    if let Some(row) = table.get(checkpoint::KEY.as_bytes()) {
        checkpoint::decode(row)?;
    }
    let mut transaction = task.begin();
    table.into_keys().try_for_each(|key| transaction.delete(key))?;
    transaction.commit().await.map(drop)
}
