//! One task's life: take it over, restore it, then work on each batch while the last is committed.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::OptionFuture;
use sea_streamer_types::{
    Error, Result, Status, Task, internal::HealthReporter, telemetry::RESTORING,
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{
    Run,
    commit::{Abandoned, Holder},
    input::{Input, Settings},
    lineage::Lineage,
    machine::{Machine, Restored, TICK},
    restore::{Checkpoint, Place, restore},
    serve::RESTORES_AT_ONCE,
    silence::Silence,
    start::{check_is_new, start},
    turn::{Ahead, Pause, Turn},
};
use crate::{
    Summary, checkpoint,
    supervisor::{PAUSE_BEFORE_REOPENING, is_in_doubt, report_reopening},
    topology::{
        attempt::catching,
        context::Context,
        pipeline::Pipeline,
        policy::{Search, Trial},
    },
};

/// The bytes of decoded rows that a stage's tasks keep between them.
const CACHED_PER_STAGE: usize = 12 << 20;

/// The bytes of rows that all restores hold on their way to the disk.
const RESTORING_BYTES: usize = 32 << 20;

pub(super) async fn serve(
    run: Arc<Run>,
    stage: usize,
    index: u32,
    stop: CancellationToken,
    reporter: HealthReporter,
) -> Result<()> {
    let plan = &run.stages[stage].plan;
    let (mut search, _held) =
        (Search::default(), run.application.reader.hold(&plan.task_name(index)));
    loop {
        let error =
            match live(&run, stage, index, &stop, &reporter, std::mem::take(&mut search)).await {
                Ok(Life::Ended | Life::Stopped) => return Ok(()),
                Ok(Life::Refused(trial, error)) => {
                    search = trial.narrow(error)?;
                    continue;
                }
                Ok(Life::Rewound(refusal)) => refusal,
                Err(error) if is_in_doubt(&error, plan.is_shared) => error,
                Err(error) => return Err(error),
            };
        // Only what has a checkpoint, and can be read again, can go on from there.
        if !run.layout.can_redo() || plan.is_global {
            return Err(error);
        }
        report_reopening(format_args!("task {:?}", plan.task_name(index)), &error, &reporter);
        if stop.run_until_cancelled(tokio::time::sleep(PAUSE_BEFORE_REOPENING)).await.is_none() {
            return Ok(());
        }
    }
}

/// How one holding of a task came to an end, other than by an error.
enum Life {
    Ended,
    Stopped,
    /// With the refusal to give, unless the checkpoint still fits the input.
    Rewound(Error),
    /// A commit was refused for one of these.
    Refused(Box<Trial>, Error),
}

async fn live(
    run: &Arc<Run>,
    number: usize,
    index: u32,
    stop: &CancellationToken,
    reporter: &HealthReporter,
    search: Search,
) -> Result<Life> {
    let (stage, wake) = (&run.stages[number], Arc::new(Notify::new()));
    let restoring = RESTORING.level(&[("group", run.application.label())]);
    restoring.set(1);
    reporter.set(Status::Restoring);
    let seat = stage.announcer.seat(index, wake.clone());
    // In a box, because a task would otherwise keep room for its largest step for all its life.
    let opening = Box::pin(open(run, number, index, stop, &wake, search));
    let Some(opened) = stop.run_until_cancelled(opening).await else {
        return Ok(Life::Stopped);
    };
    let Some((mut machine, task)) = opened? else {
        run.outdate();
        return Ok(Life::Stopped);
    };
    let mut shown = None;
    let mut holder = Holder::new(run, stage, task, seat, &mut machine);
    loop {
        let turn;
        (turn, machine) = off_the_runtime(run, machine, Machine::take_turn).await?;
        let Turn { mut pause, sealed, watermark } = turn;
        let missed = machine.take_missed();
        // If another instance has had the task meanwhile, nothing was missed.
        Box::pin(holder.confirm(!missed.is_empty())).await?;
        missed.into_iter().for_each(|loss| run.report_loss(loss));
        let can_be_shown = !stage.plan.is_global
            || matches!(pause, Pause::Dry | Pause::Ended) && machine.is_loaded();

        let (standing, is_sealed, committed) =
            (pause.standing(), sealed.is_some(), CancellationToken::new());
        let commit = async {
            let _committed = committed.clone().drop_guard();
            if let Some(sealed) = sealed
                && let Err(abandoned) = Box::pin(holder.commit(sealed)).await?
            {
                return Ok(Err(abandoned));
            }
            if let Some(watermark) = watermark {
                Box::pin(holder.announce(watermark, standing)).await?;
            }
            Result::Ok(Ok(()))
        };
        let ahead = work_ahead(run, machine, &mut pause, &wake, &committed);
        let (commit, ahead) = tokio::join!(biased; commit, ahead);
        match commit? {
            Ok(()) => {}
            Err(Abandoned::Stopped) => return Ok(Life::Stopped),
            Err(Abandoned::Refused(trial, error)) => return Ok(Life::Refused(trial, error)),
        }
        machine = ahead?;
        if is_sealed {
            machine.ack();
        }

        if can_be_shown {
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
            Pause::Dry => rest(machine.next_turn(), &wake, stop, &mut holder).await?,
            Pause::Stopped => return Ok(Life::Stopped),
            Pause::Rewound(refusal) => return Ok(Life::Rewound(refusal)),
            Pause::Refused(trial, error) => return Ok(Life::Refused(trial, error)),
            Pause::Failed(error) => return Err(error),
            Pause::Ended => {
                if holder.keeps_state() {
                    stage.positions.lock().committed.extend(machine.positions(true));
                }
                stage.ended.lock().insert(index, shown);
                return Ok(Life::Ended);
            }
        }
    }
}

async fn off_the_runtime<T: Send + 'static>(
    run: &Run,
    mut machine: Machine,
    work: fn(&mut Machine) -> Result<T>,
) -> Result<(T, Machine)> {
    let span = tracing::Span::current();
    let work = move || Ok((catching(|| span.in_scope(|| work(&mut machine)))?, machine));
    run.threads.run(work).await
}

/// Works on the next batch until the last is `committed`. If it does any, `pause` says to go on at once.
async fn work_ahead(
    run: &Run,
    mut machine: Machine,
    pause: &mut Pause,
    wake: &Notify,
    committed: &CancellationToken,
) -> Result<Machine> {
    let mut next = Ahead::after(pause);
    while !committed.is_cancelled() {
        match next {
            Ahead::Work => {}
            Ahead::Wait if committed.run_until_cancelled(wake.notified()).await.is_some() => {}
            Ahead::Wait | Ahead::Stop => break,
        }
        (next, machine) = off_the_runtime(run, machine, Machine::work_ahead).await?;
        *pause = Pause::Full;
    }
    Ok(machine)
}

/// Waits until there is something to do, and meanwhile confirms that the task is still held.
async fn rest(
    until: Option<Instant>,
    wake: &Notify,
    stop: &CancellationToken,
    holder: &mut Holder<'_>,
) -> Result<()> {
    // After a request to stop, a pipe is still read to its end.
    let awaits_stop = !stop.is_cancelled();
    let until = if awaits_stop { until } else { Some(Instant::now() + TICK) };
    let sleep = |until: Option<Instant>| OptionFuture::from(until.map(sleep_until));
    loop {
        tokio::select! {
            biased;
            () = wake.notified() => return Ok(()),
            () = stop.cancelled(), if awaits_stop => return Ok(()),
            Some(()) = sleep(until) => return Ok(()),
            Some(()) = sleep(holder.confirm_at()) => Box::pin(holder.confirm(true)).await?,
        }
    }
}

/// `None` if the tasks have been divided anew since the run began.
async fn open(
    run: &Arc<Run>,
    number: usize,
    index: u32,
    stop: &CancellationToken,
    wake: &Arc<Notify>,
    search: Search,
) -> Result<Option<(Machine, Option<Task>)>> {
    let stage = &run.stages[number];
    let (name, state_server) = (
        stage.plan.task_name(index),
        run.layout.state_server.as_ref().filter(|_| !stage.plan.is_global),
    );
    let (local, mut cx) = (run.disk.claim(&name).await, Context::new(run.program.nodes, index));
    let (mut task, mut places, mut times, mut lineage) = (None, BTreeMap::new(), Vec::new(), None);
    if let Some((state_server, session)) = state_server.zip(run.session.as_ref()) {
        let task = task.insert(session.open_task(&name).await?);
        let _turn = run.restores.acquire().await;
        let count = |restored| run.count(Summary { restored, ..Summary::default() });
        let tasks = run.layout.kept_stages().map(|stage| stage.tasks as usize).sum::<usize>();
        let memory = RESTORING_BYTES / tasks.clamp(1, RESTORES_AT_ONCE);
        lineage = Some(match restore(task, &local, &run.threads, memory, count).await? {
            Some((checkpoint, _)) if checkpoint.generation > run.manifest.generation => {
                return Ok(None);
            }
            Some((
                Checkpoint { lineage, time, times_before_calls, serial, inputs, .. },
                version,
            )) => {
                (cx.time, times, cx.serial, places) = (time, times_before_calls, serial, inputs);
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

    let (mut inputs, is_new) = (Vec::new(), places.is_empty());
    for ((origin, feed), lookups) in stage.plan.origins.iter().zip(&stage.feeds).zip(&stage.lookups)
    {
        let mut identity = String::new();
        let had_shards =
            stage.plan.tasks == 1 && places.contains_key(&checkpoint::task_name(&origin.shard(0)));
        for shard in stage.plan.shards_of(index, origin).map(|index| origin.shard(index)) {
            // A shard that has been added is read from its beginning, whatever `from=` says.
            let place = places
                .remove(&checkpoint::task_name(&shard))
                .or_else(|| had_shards.then(Place::beginning));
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
                Settings {
                    idle: run.application.idle,
                    silence: run.application.silence.map(|margin| Silence::new(margin, cx.time)),
                    needs_watermarks: stage.plan.needs_watermarks,
                    has_keyed_state: stage.plan.tasks > 1 && !stage.plan.stores.is_empty(),
                },
            ));
        }
    }
    cx.rows.set_cache_size(CACHED_PER_STAGE / stage.plan.tasks as usize);
    let depth = stage.plan.nodes.iter().map(|node| run.program.depths[*node]).max().unwrap_or(0);
    cx.pipeline = Pipeline::new(depth, cx.time, &times, wake.clone());
    (cx.policy, cx.search) = (run.policy.clone(), search);
    cx.can_redo = run.layout.can_redo() && !stage.plan.is_global;
    cx.causes = (!run.producers.is_empty()).then(Vec::new);
    cx.passes_causes_on = cx.causes.is_some() || run.layout.repartitions().next().is_some();
    let restored = Restored { lineage, is_new, other_places: places };
    Ok(Some((Machine::new(run.clone(), number, inputs, cx, stop.clone(), restored, local), task)))
}
