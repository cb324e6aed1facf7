//! The application reset.

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    Capability, Mode, Position, Result, Streamer, TaskOptions,
    backend::Subscription,
    internal::{existing_shards, only_assigned},
};

use crate::{Processor, checkpoint, plan::Plan, tables::clear_tables, wrong};

pub(crate) async fn run(processor: Processor, position: Position) -> Result<()> {
    let plan = Plan::make(&processor).await?;
    let server = plan.state_server();
    let options = plan.task_options()?;
    reset(plan.own_inputs(), server.as_ref().map(|server| (server, options)), position).await
}

/// `state_server` is the server with the checkpoints, and how to open tasks there.
pub(crate) async fn reset(
    inputs: &[(SeaStreamer, Subscription)],
    state_server: Option<(&SeaStreamer, TaskOptions)>,
    position: Position,
) -> Result<()> {
    let mut moves = Vec::new();
    for (streamer, subscription) in inputs {
        let stores_positions = streamer.capabilities().has(Capability::Positions);
        if subscription.mode == Mode::RealTime || !stores_positions && state_server.is_none() {
            return Err(wrong(
                "only input with a group, on a backend that stores positions, can be reset",
            ));
        }
        let (backend, group) = (streamer.backend(), &subscription.group);
        if streamer.capabilities().has(Capability::Sessions) {
            tracing::warn!(
                "a session cannot be moved, so group {group:?} still gets what {} holds for it; only state is reset",
                streamer.server()
            );
        }
        if !stores_positions {
            // Stdio may still have fed some state.
            moves.push((backend, group, false, Vec::new()));
            continue;
        }
        let shards = existing_shards(&*backend, subscription).await?;
        if let Some(missing) = subscription
            .streams
            .iter()
            .find(|&name| shards.iter().all(|shard| shard.stream() != name))
        {
            return Err(backend.address().no_such_stream(missing));
        }
        let shards = only_assigned(shards, subscription.assign.as_deref())?;
        #[cfg(feature = "topology")]
        if let (Some(_), Some((server, options))) = (&subscription.assign, &state_server)
            && crate::topology::has_state(server, group, options).await?
        {
            return Err(wrong(format!(
                "group {group:?} is a topology's, whose state is reset as a whole; remove assign="
            )));
        }
        let cursors = backend.locate(&shards, position).await?;
        // Storing the present positions again changes nothing, but fails if any member is alive.
        let stored = backend.positions(group, &shards).await?;
        let has_checkpoints = stored.iter().flatten().any(|position| position.is_mirror);
        if has_checkpoints && state_server.is_none() {
            return Err(wrong(format!(
                "group {group:?} follows checkpoints; name the output, or the server with the state, that has them"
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

    let mut cleared = std::collections::HashSet::new();
    for (backend, group, has_checkpoints, positions) in moves {
        if let Some((server, options)) = &state_server {
            #[cfg(feature = "topology")]
            if crate::topology::reset(server, group, options).await? {
                cleared.insert(group);
            }
            let tasks = positions.iter().map(|(shard, _)| checkpoint::task_name(shard)).collect();
            if clear_tables(server, group, tasks, options).await? {
                cleared.insert(group);
            }
            if has_checkpoints && !cleared.contains(group) {
                tracing::warn!(
                    "group {group:?} has no checkpoint on {}; unless that server has lost them, it \
                     is not the output, and the group must be reset again with the right one",
                    server.server()
                );
            }
        }
        if !positions.is_empty() {
            backend.store_positions(group, &positions).await?;
        }
    }
    Ok(())
}
