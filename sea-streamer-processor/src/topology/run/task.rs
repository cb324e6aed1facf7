//! One task's life: take it over, restore it, then work and commit in turns.

use std::{collections::HashSet, sync::Arc, time::Duration};

use sea_streamer_types::{
    Error, ErrorKind, Record, Result, ShardId, Status, Streamer, Task,
    backend::{Cursor, off_runtime},
    internal::Beacon,
    telemetry::{RESTORING, RETRIES},
};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    Run,
    connections::Home,
    input::Input,
    layout::{Nature, Origin},
    machine::{Machine, Pause, Sealed},
    reading::start_of_pipe,
    restore::{Checkpoint, Place, restore, stamp},
};
use crate::{
    Summary,
    attempt::panic_words,
    checkpoint::{self, PAUSE_BEFORE_REOPENING},
    topology::{context::Context, graph::NodeId},
};

/// How often idleness and clock timers are looked at.
const TICK: Duration = Duration::from_millis(200);
/// What all tasks of a stage may have uncommitted, unless that would leave each too little.
const STAGE_BUDGET: usize = 24 << 20;
const TASK_BUDGET: (usize, usize) = (256 << 10, 8 << 20);

/// Returns whether the task has reached the end of its inputs.
pub(super) async fn serve(
    run: Arc<Run>,
    stage: usize,
    index: u32,
    stop: CancellationToken,
    beacon: Beacon,
) -> Result<bool> {
    let plan = &run.stages[stage].plan;
    loop {
        let error = match live(&run, stage, index, &stop, &beacon).await {
            Err(error) => error,
            ended => return ended,
        };
        let is_in_doubt = match error.kind() {
            // Without a group to say who is right, the later instance is.
            ErrorKind::Fenced => plan.is_shared,
            kind => kind == ErrorKind::OutcomeUnknown || error.is_retryable(),
        };
        if !is_in_doubt
            || run.layout.home.is_none()
            || plan.is_global
            || plan.origins.iter().any(Origin::is_pipe)
        {
            return Err(error);
        }
        tracing::warn!(
            "task {:?} goes on from its checkpoint, after: {error:#}",
            plan.task_name(index)
        );
        RETRIES.count_error("committing", &error);
        beacon.trouble(Some(&error));
        if stop.run_until_cancelled(tokio::time::sleep(PAUSE_BEFORE_REOPENING)).await.is_none() {
            return Ok(false);
        }
    }
}

async fn live(
    run: &Arc<Run>,
    number: usize,
    index: u32,
    stop: &CancellationToken,
    beacon: &Beacon,
) -> Result<bool> {
    let (stage, wake) = (&run.stages[number], Arc::new(Notify::new()));
    let restoring = RESTORING.level(&[("group", run.application.label())]);
    restoring.set(1);
    beacon.set(Status::Restoring);
    let Some(opened) = stop.run_until_cancelled(open(run, number, index, stop, &wake)).await else {
        return Ok(false);
    };
    let ((mut machine, mut task), mut shown) = (opened?, None);
    loop {
        let worked;
        let span = tracing::Span::current();
        let working =
            tokio::task::spawn_blocking(move || (span.in_scope(|| machine.work()), machine));
        (worked, machine) = working.await.map_err(|interrupted| {
            let words = interrupted
                .try_into_panic()
                .map_or("it was interrupted".to_owned(), |panic| panic_words(&*panic));
            Error::new(ErrorKind::Handler, "a function of the topology failed").with_source(words)
        })?;
        let (pause, sealed) = worked?;
        if let Some(Sealed { records, mut changes, summary }) = sealed {
            let records = match send_elsewhere(run, records).await {
                Ok(records) => records,
                // A producer's failure lasts, so starting again would not help.
                Err(error) => {
                    run.fail(error);
                    return Ok(false);
                }
            };
            if let (Some(task), Some(incarnation)) = (&mut task, &machine.incarnation) {
                let mut transaction = task.begin();
                records.into_iter().try_for_each(|(node, record)| {
                    transaction.send(&run.layout.destinations[&node].stream, record)
                })?;
                for (key, value) in changes.clone() {
                    match value {
                        Some(value) => transaction.put(key, value)?,
                        None => transaction.delete(key)?,
                    }
                }
                stamp(&mut changes, transaction.commit().await?.unwrap_or(0), incarnation);
            } else if let Some(producer) = &run.layout.global_dead_letters {
                for (_, letter) in records {
                    producer.send(letter).await?;
                }
                producer.flush().await?;
            }
            run.count(if stage.plan.is_global {
                Summary { processed: 0, ..summary }
            } else {
                summary
            });
            if !changes.is_empty() {
                let local = machine.local.clone();
                off_runtime(move || local.apply(&changes)).await?;
            }
            stage.positions.lock().extend(machine.positions(false).filter(|_| task.is_some()));
        }
        if !stage.plan.is_global
            || matches!(pause, Pause::Dry | Pause::Ended) && machine.is_loaded()
        {
            shown.get_or_insert_with(|| {
                let shown = run.application.reader.show(&stage.plan.task_name(index));
                restoring.set(0);
                beacon.set(Status::Ready);
                shown
            });
            run.globals_loaded.cancel();
        }
        match pause {
            Pause::Full => {}
            Pause::Waiting | Pause::Dry => _ = tokio::time::timeout(TICK, wake.notified()).await,
            Pause::Stopped => return Ok(false),
            Pause::Failed(error) => return Err(error),
            Pause::Ended => {
                stage.positions.lock().extend(machine.positions(true).filter(|_| task.is_some()));
                stage.ended.lock().insert(index, shown);
                return Ok(true);
            }
        }
    }
}

/// Writes what the state's transaction cannot, before that commits. Returns the rest.
async fn send_elsewhere(
    run: &Run,
    records: Vec<(NodeId, Record)>,
) -> Result<Vec<(NodeId, Record)>> {
    if run.layout.producers().next().is_none() {
        return Ok(records);
    }
    let (mut rest, mut used) = (Vec::new(), HashSet::new());
    for (node, record) in records {
        match &run.layout.destinations[&node].producer {
            Some(producer) => producer.send(record).await.map(|_| _ = used.insert(node))?,
            None => rest.push((node, record)),
        }
    }
    for producer in used
        .iter()
        .filter_map(|node| run.layout.destinations[node].producer.as_ref())
        .collect::<Vec<_>>()
    {
        producer.flush().await?;
    }
    Ok(rest)
}

async fn open(
    run: &Arc<Run>,
    number: usize,
    index: u32,
    stop: &CancellationToken,
    wake: &Arc<Notify>,
) -> Result<(Machine, Option<Task>)> {
    let stage = &run.stages[number];
    let (name, home) =
        (stage.plan.task_name(index), run.layout.home.as_ref().filter(|_| !stage.plan.is_global));
    let budget = (STAGE_BUDGET / stage.plan.tasks as usize).clamp(TASK_BUDGET.0, TASK_BUDGET.1);
    let (local, mut cx) = (run.disk.claim(&name).await, Context::new(&run.program, index, budget));
    let (mut task, mut places, mut incarnation) = (None, Default::default(), None);
    if let Some(home) = home {
        let task = task.insert(
            home.streamer
                .open_task(&home.name, &name, home.task_options().health(&run.application.health))
                .await?,
        );
        let count = |restored| run.count(Summary { restored, ..Summary::default() });
        let checkpoint = restore(task, &local, count).await?;
        tracing::debug!("state restored");
        incarnation = Some(uuid::Uuid::new_v4().simple().to_string());
        if let Some(Checkpoint { incarnation: known, time, serial, inputs, .. }) = checkpoint {
            (incarnation, cx.time, cx.serial, places) = (Some(known), time, serial, inputs);
        }
    } else {
        let local = local.clone();
        off_runtime(move || local.wipe()).await?;
    }

    let mut inputs = Vec::new();
    for (origin, feed) in stage.plan.origins.iter().zip(&stage.feeds) {
        let identity = match home.filter(|_| !origin.is_pipe()) {
            Some(_) => origin.streamer.backend().stream_identity(&origin.stream).await?,
            None => String::new(),
        };
        for shard in stage.plan.shards_of(index, origin).map(|index| origin.shard(index)) {
            let place =
                std::collections::BTreeMap::remove(&mut places, &checkpoint::task_name(&shard));
            let cursor = start(origin, &shard, &identity, place.as_ref(), home).await?;
            let tap = feed.tap(shard.clone(), cursor, wake.clone());
            inputs.push(Input::new(
                tap,
                Arc::new(origin.clone()),
                shard,
                identity.clone(),
                cursor,
                place,
            ));
        }
    }
    Ok((Machine::new(run.clone(), number, inputs, cx, stop.clone(), incarnation, local), task))
}

/// The checkpoint, or else where the group was put by hand or by a reset, or else `from=`.
async fn start(
    origin: &Origin,
    shard: &ShardId,
    identity: &str,
    place: Option<&Place>,
    home: Option<&Home>,
) -> Result<Cursor> {
    let (backend, shards) = (origin.streamer.backend(), std::slice::from_ref(shard));
    let stored = match (place, home) {
        _ if origin.is_pipe() => return Ok(start_of_pipe()),
        (Some(place), _) => {
            return checkpoint::verify(place.position.as_bytes(), &*backend, identity, shard).await;
        }
        (None, Some(home)) if origin.nature == Nature::Log => {
            backend.positions(&home.name, shards).await?.pop().flatten()
        }
        _ => None,
    };
    match stored.filter(|stored| !stored.is_mirror) {
        Some(stored) => Ok(stored),
        None => backend
            .locate(shards, origin.subscription.from)
            .await?
            .pop()
            .ok_or_else(|| backend.address().no_such_stream(shard.stream())),
    }
}
