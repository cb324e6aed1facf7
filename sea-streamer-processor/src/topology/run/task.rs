//! One task's life: take it over, restore it, then work and commit in turns.

use std::{
    collections::{BTreeMap, BTreeSet},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use sea_streamer_types::{
    Error, ErrorKind, Record, Result, Status, Task,
    internal::{HealthReporter, Session},
    telemetry::{RESTORING, RETRIES},
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{
    Run,
    input::{Input, Timing},
    layout::Origin,
    lineage::Lineage,
    machine::{Machine, Pause, Sealed, TICK, Turn},
    restore::{Checkpoint, restore, stamp},
    start::{check_is_new, start},
};
use crate::{
    Summary,
    attempt::panic_words,
    checkpoint::{self, CONFIRM_EVERY, PAUSE_BEFORE_REOPENING},
    topology::{context::Context, graph::NodeId},
};

/// What all tasks of a stage may have uncommitted, unless that would leave each too little.
const STAGE_BUDGET: usize = 24 << 20;
const TASK_BUDGET: (usize, usize) = (256 << 10, 8 << 20);

/// Returns whether the task has reached the end of its inputs.
pub(super) async fn serve(
    run: Arc<Run>,
    stage: usize,
    index: u32,
    stop: CancellationToken,
    reporter: HealthReporter,
) -> Result<bool> {
    let plan = &run.stages[stage].plan;
    loop {
        let (error, is_in_doubt) = match live(&run, stage, index, &stop, &reporter).await {
            Ok(Life::Ended) => return Ok(true),
            Ok(Life::Stopped) => return Ok(false),
            Ok(Life::Rewound(refusal)) => (refusal, true),
            Err(error) => {
                let is_in_doubt = match error.kind() {
                    // Without a group to say who is right, the later instance is.
                    ErrorKind::Fenced => plan.is_shared,
                    kind => kind == ErrorKind::OutcomeUnknown || error.is_retryable(),
                };
                (error, is_in_doubt)
            }
        };
        if !is_in_doubt
            || run.layout.state_server.is_none()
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
        reporter.trouble(Some(&error));
        if stop.run_until_cancelled(tokio::time::sleep(PAUSE_BEFORE_REOPENING)).await.is_none() {
            return Ok(false);
        }
    }
}

/// How one holding of a task came to an end, other than by an error.
enum Life {
    Ended,
    Stopped,
    /// With the refusal to give, unless the checkpoint still fits the input.
    Rewound(Error),
}

async fn live(
    run: &Arc<Run>,
    number: usize,
    index: u32,
    stop: &CancellationToken,
    reporter: &HealthReporter,
) -> Result<Life> {
    let (stage, wake) = (&run.stages[number], Arc::new(Notify::new()));
    let restoring = RESTORING.level(&[("group", run.application.label())]);
    restoring.set(1);
    reporter.set(Status::Restoring);
    let seat = stage.announcer.seat(index, wake.clone());
    let Some(opened) = stop.run_until_cancelled(open(run, number, index, stop, &wake)).await else {
        return Ok(Life::Stopped);
    };
    let ((mut machine, mut task), mut shown) = (opened?, None);
    let claim = task.as_ref().and_then(Session::claim_of);
    let mut voice = claim.map(|claim| (seat, claim));
    machine.announces_itself = voice.is_none();
    let mut confirmed = Instant::now();
    loop {
        let worked;
        let span = tracing::Span::current();
        let work = move || {
            let worked = catch_unwind(AssertUnwindSafe(|| span.in_scope(|| machine.work())));
            let failed = Error::new(ErrorKind::Handler, "a function of the topology failed");
            Ok((worked.map_err(|panic| failed.with_source(panic_words(&*panic)))?, machine))
        };
        (worked, machine) = run.threads.run(work).await?;
        let Turn { pause, sealed, watermark } = worked?;
        voice.iter().try_for_each(|(seat, _)| seat.check())?;
        let missed = machine.take_missed();
        let confirms = !missed.is_empty() || confirmed.elapsed() >= CONFIRM_EVERY;
        if let Some(task) = task.as_mut().filter(|_| confirms) {
            // This fails if another instance has had the task meanwhile, and then nothing was missed.
            task.begin().commit().await?;
            confirmed = Instant::now();
        }
        missed.into_iter().for_each(|loss| run.report_loss(loss));
        if let Some(Sealed { records, mut changes, summary }) = sealed {
            let records = match send_elsewhere(run, records).await {
                Ok(records) => records,
                // A producer's failure lasts, so starting again would not help.
                Err(error) => {
                    run.fail(error);
                    return Ok(Life::Stopped);
                }
            };
            if let (Some(task), Some(lineage)) = (&mut task, &machine.lineage) {
                voice.iter().filter(|_| !records.is_empty()).for_each(|(seat, _)| seat.will_send());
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
                stamp(&mut changes, transaction.commit().await?.unwrap_or(0), lineage);
                confirmed = Instant::now();
            } else if let Some(producer) = &run.layout.global_dead_letters {
                for (_, letter) in records {
                    producer.send(letter).await?;
                }
                producer.flush().await?;
            }
            machine.ack();
            run.count(if stage.plan.is_global {
                Summary { processed: 0, ..summary }
            } else {
                summary
            });
            if !changes.is_empty() {
                let local = machine.local.clone();
                run.threads.run(move || local.apply(&changes)).await?;
            }
            stage
                .positions
                .lock()
                .committed
                .extend(machine.positions(false).filter(|_| task.is_some()));
        }
        if let Some(watermark) = watermark {
            match voice.take_if(|_| pause.is_last()) {
                Some((seat, claim)) => seat.leave(&claim, watermark).await?,
                None => voice.iter().for_each(|(seat, claim)| seat.post(claim, watermark)),
            }
        }
        if !stage.plan.is_global
            || matches!(pause, Pause::Dry | Pause::Ended) && machine.is_loaded()
        {
            shown.get_or_insert_with(|| {
                let shown = run.application.reader.show(&stage.plan.task_name(index));
                restoring.set(0);
                reporter.set(Status::Ready);
                shown
            });
            run.globals_loaded.cancel();
        }
        match pause {
            Pause::Full => {}
            Pause::Waiting => _ = tokio::time::timeout(TICK, wake.notified()).await,
            Pause::Dry => {
                rest(machine.next_turn(), &wake, stop, task.as_mut(), &mut confirmed).await?
            }
            Pause::Stopped => return Ok(Life::Stopped),
            Pause::Rewound(refusal) => return Ok(Life::Rewound(refusal)),
            Pause::Failed(error) => return Err(error),
            Pause::Ended => {
                stage
                    .positions
                    .lock()
                    .committed
                    .extend(machine.positions(true).filter(|_| task.is_some()));
                stage.ended.lock().insert(index, shown);
                return Ok(Life::Ended);
            }
        }
    }
}

/// Waits until there is something to do, and meanwhile confirms that the task is still held.
async fn rest(
    until: Option<Instant>,
    wake: &Notify,
    stop: &CancellationToken,
    mut task: Option<&mut Task>,
    confirmed: &mut Instant,
) -> Result<()> {
    // After a request to stop, a pipe is still read to its end.
    let awaits_stop = !stop.is_cancelled();
    let until = if awaits_stop { until } else { Some(Instant::now() + TICK) };
    loop {
        tokio::select! {
            biased;
            () = wake.notified() => return Ok(()),
            () = stop.cancelled(), if awaits_stop => return Ok(()),
            () = sleep_until(until.unwrap_or(*confirmed)), if until.is_some() => return Ok(()),
            () = sleep_until(*confirmed + CONFIRM_EVERY), if task.is_some() => {}
        }
        if let Some(task) = &mut task {
            task.begin().commit().await?;
            *confirmed = Instant::now();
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
    let (mut rest, mut used) = (Vec::new(), BTreeSet::new());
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
    let (name, state_server) = (
        stage.plan.task_name(index),
        run.layout.state_server.as_ref().filter(|_| !stage.plan.is_global),
    );
    let budget = (STAGE_BUDGET / stage.plan.tasks as usize).clamp(TASK_BUDGET.0, TASK_BUDGET.1);
    let (local, mut cx) = (run.disk.claim(&name).await, Context::new(&run.program, index, budget));
    let (mut task, mut places, mut lineage) = (None, BTreeMap::new(), None);
    if let Some((state_server, session)) = state_server.zip(run.session.as_ref()) {
        let task = task.insert(session.open_task(&name).await?);
        let _turn = run.restores.acquire().await;
        let count = |restored| run.count(Summary { restored, ..Summary::default() });
        lineage = Some(match restore(task, &local, &run.threads, count).await? {
            Some((Checkpoint { lineage, time, serial, inputs, .. }, version)) => {
                (cx.time, cx.serial, places) = (time, serial, inputs);
                lineage.with_new_epoch(version)
            }
            None => {
                check_is_new(run, stage, index, state_server, task).await?;
                Lineage::default().with_new_epoch(0)
            }
        });
        tracing::debug!("state restored");
    } else {
        let local = local.clone();
        run.threads.run(move || local.wipe()).await?;
    }

    let mut inputs = Vec::new();
    for ((origin, feed), lookups) in stage.plan.origins.iter().zip(&stage.feeds).zip(&stage.lookups)
    {
        let mut identity = String::new();
        for shard in stage.plan.shards_of(index, origin).map(|index| origin.shard(index)) {
            let place = places.remove(&checkpoint::task_name(&shard));
            if state_server.is_some() && !origin.is_pipe() && identity.is_empty() {
                identity = checkpoint::identity_of(lookups, &shard, place.is_some()).await?;
            }
            let cursor =
                start(run, origin, lookups, &shard, &identity, place.as_ref(), state_server)
                    .await?;
            let tap = feed.tap(shard.clone(), cursor, wake.clone());
            inputs.push(Input::new(
                tap,
                Arc::new(origin.clone()),
                shard,
                identity.clone(),
                cursor,
                place,
                Timing {
                    idle: run.application.idle,
                    needs_watermarks: stage.plan.needs_watermarks,
                },
            ));
        }
    }
    Ok((Machine::new(run.clone(), number, inputs, cx, stop.clone(), lineage, local), task))
}
