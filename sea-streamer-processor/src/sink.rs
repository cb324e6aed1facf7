//! Opens the outputs, in the way that each guarantee needs.

use std::{collections::HashMap, sync::Arc};

use sea_streamer_socket::SeaStreamer;
use sea_streamer_types::{
    Error, Health, Position, Producer, ProducerOptions, Result, ShardId, Status, Streamer, Task,
    backend::Cursor,
    internal::{HealthReporter, Session, existing_shards},
};

use crate::{Guarantee, checkpoint, lookups::Lookups, plan::Plan};

pub(crate) enum Sink {
    /// One for each output.
    Producers(Vec<Producer>),
    Transactions(Transactions),
}

pub(crate) struct Transactions {
    server: SeaStreamer,
    health: Health,
    inputs: Vec<Input>,
}

struct Input {
    lookups: Lookups,
    group: String,
    /// Inputs with the same group share one.
    session: Arc<Session>,
    /// The group's positions when the processor started.
    stored: HashMap<ShardId, Cursor>,
}

/// The right to write one input shard's output.
pub(crate) struct OpenTask {
    pub(crate) task: Task,
    pub(crate) identity: String,
}

impl Sink {
    pub(crate) async fn open(plan: &Plan, health: &Health) -> Result<Self> {
        // Under either guarantee, this finds a bad name or shard count before any input is taken.
        let mut producers = Vec::new();
        for (streamer, output) in plan.output_streamers.iter().zip(&*plan.outputs) {
            let options = ProducerOptions::new().health(health);
            producers.push(match &output.stream {
                Some(stream) => streamer.producer(stream, options).await?,
                None => streamer.unanchored_producer(options).await?,
            });
        }
        let (Guarantee::ExactlyOnce, Some(server)) =
            (plan.guarantee, plan.output_streamers.first())
        else {
            return Ok(Self::Producers(producers));
        };
        let options = plan.task_options()?.health(health);
        let (mut inputs, mut sessions) = (Vec::new(), HashMap::new());
        for (streamer, subscription) in &plan.inputs {
            let (backend, group) = (streamer.backend(), subscription.group.clone());
            let shards = existing_shards(&*backend, subscription).await?;
            let positions = shards.iter().zip(backend.positions(&group, &shards).await?);
            let stored = positions.filter_map(|(shard, at)| Some((shard.clone(), at?))).collect();
            let new_session = || Arc::new(Session::new(server.backend(), &group, options.clone()));
            let session = sessions.entry(group.clone()).or_insert_with(new_session).clone();
            inputs.push(Input { stored, lookups: Lookups::new(backend), group, session });
        }
        Ok(Self::Transactions(Transactions {
            server: server.clone(),
            health: health.clone(),
            inputs,
        }))
    }

    pub(crate) async fn close(self) -> Result<()> {
        let Self::Producers(producers) = self else { return Ok(()) };
        futures::future::join_all(producers.into_iter().map(Producer::close))
            .await
            .into_iter()
            .collect()
    }
}

impl Transactions {
    /// Fences the shard's earlier holder, and reads the checkpoint, which settles any commit in doubt.
    pub(crate) async fn take_over(
        &self,
        input: usize,
        shard: &ShardId,
    ) -> Result<(OpenTask, Option<Cursor>)> {
        let Input { lookups, group, stored, session } = &self.inputs[input];
        let reporter = HealthReporter::helper(&self.health);
        reporter.set(Status::Starting);
        let mut task = session.open_task(&checkpoint::task_name(shard)).await?;
        let row = task.table().await?.remove(checkpoint::KEY.as_bytes());
        let identity = checkpoint::identity_of(lookups, shard, row.is_some()).await?;
        let cursor = match row {
            // The consumer checks it too, and reports a loss that can be gone on from.
            Some(row) => Some(checkpoint::verify(&row, lookups, &identity, shard).await?.stored),
            None => None,
        };
        match (cursor, stored.get(shard)) {
            (Some(_), Some(stored)) if !stored.is_mirror => tracing::warn!(
                "group {group:?} was moved in {shard} by another program, which has no effect: the \
                 checkpoint decides. To move it, {}",
                checkpoint::RESET_ADVICE
            ),
            (None, Some(stored)) if stored.is_mirror && !stored.has_checkpoint => {
                let first = lookups.locate(shard, Position::Earliest).await?;
                if first.next < stored.next {
                    tracing::warn!(
                        "group {group:?} has no checkpoint in {shard}, and starts at its position, {}. \
                         If it has processed that shard before, the output's server has lost data; {}",
                        stored.next,
                        checkpoint::RESET_ADVICE
                    );
                }
            }
            _ => {}
        }
        Ok((OpenTask { task, identity }, cursor))
    }

    pub(crate) fn fenced(&self) -> Error {
        self.server.backend().address().fenced()
    }

    /// The error for a shard that is known to have had a checkpoint, and has none.
    pub(crate) fn missing_checkpoint(&self, input: usize, shard: &ShardId) -> Error {
        let (server, group) = (self.server.backend(), &self.inputs[input].group);
        checkpoint::missing(server.address(), group, shard, "name that as the output")
    }
}
