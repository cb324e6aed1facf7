//! Steps a stopped application over one message.

use sea_streamer_types::{
    Capability, Error, ErrorKind, Mode, Result, Sequence, ShardId, Streamer, backend::Cursor,
    internal::existing_shards,
};

use crate::{Processor, checkpoint, plan::Plan, scan::message_at, wrong};

pub(crate) async fn run(processor: Processor, shard: ShardId, sequence: Sequence) -> Result<()> {
    let plan = Plan::make(&processor).await?;
    let input = plan.inputs.iter().find(|(_, it)| it.includes(shard.stream()));
    let (streamer, subscription) =
        input.ok_or_else(|| wrong("it is no input").with_stream(shard.stream()))?;
    if subscription.mode == Mode::RealTime
        || subscription.work_queue
        || streamer.capabilities().has(Capability::Sessions)
    {
        return Err(wrong(
            "only a group that reads in order from stored positions can skip a message; else use on_failure=skip",
        ));
    }
    let (backend, group, options) = (streamer.backend(), &subscription.group, plan.task_options()?);
    let server = plan.state_server();
    let server = server.as_ref();
    existing_shards(&*backend, subscription).await?;
    #[cfg(feature = "topology")]
    if let Some(server) = server
        && crate::topology::skip(server, group, &options, &*backend, &shard, sequence).await?
    {
        return Ok(());
    }

    let stored = backend.positions(group, std::slice::from_ref(&shard)).await?.pop().flatten();
    let unknown =
        || Error::new(ErrorKind::NotFound, format!("group {group:?} has no position in {shard}"));
    let stored = stored.ok_or_else(unknown)?;
    // Storing the present position again changes nothing, but fails if any member is alive.
    backend.store_positions(group, &[(shard.clone(), stored)]).await?;
    let (mut at, mut task) = (stored, None);
    if stored.is_mirror {
        let elsewhere =
            || wrong(format!("group {group:?} follows checkpoints; name the output that has them"));
        let server = server.ok_or_else(elsewhere)?;
        let task =
            task.insert(server.open_task(group, &checkpoint::task_name(&shard), options).await?);
        match task.table().await?.get(checkpoint::KEY.as_bytes()) {
            Some(row) => at = checkpoint::decode(row)?.1,
            None if stored.has_checkpoint => return Err(elsewhere()),
            None => {}
        }
    }
    let next = message_at(&*backend, Some(group), &shard, at).await?;
    let Some(message) = next.as_ref().filter(|next| next.sequence() == sequence) else {
        let next = next.map_or("none".to_owned(), |next| next.sequence().to_string());
        return Err(wrong(format!(
            "only the next message can be skipped, and in {shard} group {group:?} has {next} next, not {sequence}"
        )));
    };
    let mut past: Cursor = at.past_message(message).mirror(stored.is_mirror);
    if let Some(task) = &mut task {
        let identity = backend.stream_identity(shard.stream()).await?;
        let mut transaction = task.begin();
        transaction.put(checkpoint::KEY, checkpoint::encode(&identity, past))?;
        transaction.commit().await?;
        past.has_checkpoint = true;
    }
    backend.store_positions(group, &[(shard, past)]).await
}
