//! Runs those of a stage's tasks that its group gives to this instance.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use sea_streamer_types::{
    Error, ErrorKind, Position, Result, ShardId, Status, StreamName, Streamer,
    backend::{Change, Cursor, Membership},
    internal::{
        Backoff, Handover, HealthReporter, Limits, Mirrors, Ownership, RENEW_POSITIONS_EVERY,
        has_group_finished, renew_positions,
    },
};
use tokio::{
    task::{JoinError, JoinSet},
    time::{Instant, MissedTickBehavior},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    Run,
    layout::{Origin, OriginKind, StagePlan},
    stage::Stage,
    task,
};

const TICK: Duration = Duration::from_millis(250);

const TRIM_EVERY: Duration = Duration::from_secs(10);

struct StageOwner {
    run: Arc<Run>,
    number: usize,
    membership: Option<Box<dyn Membership>>,
    /// A task goes with its shard of the lead.
    ownership: Ownership,
    limits: Limits,
    running: HashMap<u32, CancellationToken>,
    tasks: JoinSet<(u32, Result<()>)>,
    /// Until then, the group may yet give this instance its first tasks.
    joined_at: Instant,
    mirrors: Mirrors,
    published: Instant,
    renewed: Instant,
    /// How far the repartitionings have been read, and when they were last trimmed to that.
    trimmable: (BTreeMap<ShardId, Cursor>, Instant),
}

/// `reporter` says "starting" until the group has had time to give this instance its tasks.
pub(super) async fn serve(run: Arc<Run>, number: usize, reporter: HealthReporter) -> Result<()> {
    let plan = &run.stages[number].plan;
    if !plan.is_global
        && run.stop.run_until_cancelled(run.globals_loaded.cancelled()).await.is_none()
    {
        return Ok(());
    }
    let mut backoff = Backoff::new("joining the group");
    let mut owner = loop {
        match join(&run, number).await {
            Err(error) if run.outlasts(&error) && run.stop.is_cancelled() => return Ok(()),
            Err(error) if run.outlasts(&error) => backoff.pause_after(&error).await,
            joined => break joined?,
        }
    };
    let served = tokio::select! {
        biased;
        served = owner.serve(&reporter) => served,
        never = announce(&run, &run.stages[number]) => match never {},
    };
    owner.tasks.shutdown().await;
    if let Some(membership) = &mut owner.membership {
        let late = |_| Err(Error::new(ErrorKind::Unavailable, "close_timeout= has passed"));
        let left = tokio::time::timeout(owner.limits.close_timeout, membership.leave()).await;
        if let Err(error) = left.unwrap_or_else(late) {
            tracing::warn!(
                "could not leave the group, so its other members wait for the lease: {error}"
            );
        }
    }
    served
}

async fn join(run: &Arc<Run>, number: usize) -> Result<StageOwner> {
    let plan = &run.stages[number].plan;
    let (lead, now) = (&plan.origins[plan.lead], Instant::now());
    let (limits, mut stored) = (Limits::of(&lead.subscription), Vec::new());
    for origin in plan.origins.iter().filter(|_| plan.is_shared) {
        let (backend, group) = (origin.streamer.backend(), &origin.subscription.group);
        let shards: Vec<_> = ShardId::all(&origin.stream, origin.shards).collect();
        let found = backend.positions(group, &shards).await?;
        stored.extend(shards.into_iter().zip(found));
    }
    let mut owner = StageOwner {
        run: run.clone(),
        number,
        membership: None,
        ownership: Ownership::new(limits.handover),
        limits,
        running: HashMap::new(),
        tasks: JoinSet::new(),
        joined_at: now + lead.subscription.lease_or_default(),
        mirrors: Mirrors::new(stored, &lead.subscription),
        published: now,
        renewed: now,
        trimmable: (BTreeMap::new(), now),
    };
    if plan.is_shared {
        let membership =
            owner.membership.insert(lead.streamer.backend().join(&lead.subscription).await?);
        membership.offer(&ShardId::all(&lead.stream, plan.tasks).collect::<Vec<_>>()).await?;
    } else {
        owner.ownership.assign(ShardId::all(&lead.stream, plan.tasks));
    }
    Ok(owner)
}

async fn announce(run: &Run, stage: &Stage) -> Infallible {
    let Some(session) = &run.session else { return std::future::pending().await };
    let named = |(node, shards): &(_, u32)| (run.layout.destinations[node].stream.clone(), *shards);
    let streams: Vec<_> = stage.plan.repartitions.iter().map(named).collect();
    stage.announcer.serve(session, &streams).await
}

fn of_stream(positions: &BTreeMap<ShardId, Cursor>, stream: &StreamName) -> Vec<(ShardId, Cursor)> {
    let ours = positions.iter().filter(|(shard, _)| shard.stream() == stream);
    ours.map(|(shard, cursor)| (shard.clone(), *cursor)).collect()
}

/// The server may have gone back since these were committed, and then has yet to process them again.
/// So each is trimmed to only while the group is still there, and the shard still leads up to it.
async fn trim_repartition(repartition: &Origin, read: Vec<(ShardId, Cursor)>) -> Result<()> {
    let backend = repartition.streamer.backend();
    let Some(admin) = backend.admin().filter(|_| !read.is_empty()) else { return Ok(()) };
    let shards: Vec<_> = read.iter().map(|(shard, _)| shard.clone()).collect();
    let checked = backend.check_cursors(&read).await?;
    let stored = backend.positions(&repartition.subscription.group, &shards).await?;
    let mut sound = Vec::new();
    for (((shard, cursor), (_, loss)), stored) in read.into_iter().zip(checked).zip(stored) {
        if loss.is_none() && stored.is_some_and(|stored| stored.next >= cursor.next) {
            sound.push((shard, cursor));
        }
    }
    if sound.is_empty() { Ok(()) } else { admin.trim(&sound).await }
}

async fn next_change(membership: &mut Option<Box<dyn Membership>>) -> Result<Change> {
    match membership {
        Some(membership) => membership.changed().await,
        None => std::future::pending().await,
    }
}

impl StageOwner {
    async fn serve(&mut self, reporter: &HealthReporter) -> Result<()> {
        let (run, mut ticks, mut backoff) = (
            self.run.clone(),
            tokio::time::interval(TICK),
            Backoff::new("storing positions").reporting_to(&self.run.application.health),
        );
        let stage = &run.stages[self.number];
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            for shard in self.ownership.activate() {
                self.start(shard.index());
            }
            if !self.ownership.is_empty() || Instant::now() >= self.joined_at {
                reporter.set(Status::Ready);
                *stage.running.lock() = Some(self.running.len());
            }
            tokio::select! {
                biased;
                change = next_change(&mut self.membership) => self.follow(&change?),
                Some(joined) = self.tasks.join_next() => {
                    self.reap(joined)?;
                    while let Some(joined) = self.tasks.try_join_next() {
                        self.reap(joined)?;
                    }
                }
                _ = ticks.tick() => {}
            }
            match self.keep_up(stage).await {
                Ok(true) => return Ok(()),
                Ok(false) => backoff.succeeded(),
                // The checkpoints have all that matters.
                Err(error)
                    if error.is_retryable()
                        && run.stop.is_cancelled()
                        && self.running.is_empty() =>
                {
                    return Ok(());
                }
                Err(error) if error.is_retryable() => backoff.failed(&error),
                Err(error) => return Err(error),
            }
        }
    }

    fn plan(&self) -> &StagePlan {
        &self.run.stages[self.number].plan
    }

    fn has_task(&self, index: u32) -> bool {
        self.ownership.has(&self.plan().lead_shard(index))
    }

    /// Does nothing while an earlier holding of the task is still ending.
    fn start(&mut self, index: u32) {
        let (run, shard) = (self.run.clone(), self.plan().lead_shard(index));
        let is_wanted = index < self.plan().tasks && self.ownership.keeps(&shard);
        if !is_wanted
            || run.stop.is_cancelled()
            || self.running.contains_key(&index)
            || run.stages[self.number].ended.lock().contains_key(&index)
        {
            return;
        }
        let stop = run.stop.child_token();
        self.running.insert(index, stop.clone());
        let span = tracing::info_span!("task", stream = %shard.stream(), shard = index);
        let reporter = HealthReporter::helper(&run.application.health);
        reporter.set(Status::Restoring);
        let task = task::serve(run, self.number, index, stop, reporter).instrument(span);
        self.tasks.spawn(async move { (index, task.await) });
    }

    fn reap(&mut self, joined: Result<(u32, Result<()>), JoinError>) -> Result<()> {
        let (index, ended) =
            joined.map_err(|_| Error::new(ErrorKind::Backend, "a backend panicked"))?;
        self.running.remove(&index);
        if let Err(error) = ended {
            self.run.fail(error);
        }
        // The group may have given it back meanwhile.
        self.start(index);
        Ok(())
    }

    fn follow(&mut self, change: &Change) {
        self.ownership.apply(change, Instant::now());
        if let Change::Assigned(_) = change {
            self.joined_at = Instant::now();
        }
        if let Change::Lost(shards) = change {
            let count = shards.len();
            tracing::warn!("this instance lost {count} task(s), because its lease ran out");
        }
        if let Change::Revoking(shards) | Change::Lost(shards) = change {
            let leaving = shards.iter().filter_map(|shard| self.running.get(&shard.index()));
            leaving.for_each(CancellationToken::cancel);
        }
    }

    /// Returns whether there is nothing more to do.
    async fn keep_up(&mut self, stage: &Stage) -> Result<bool> {
        let has_stopped = |shard: &ShardId| !self.running.contains_key(&shard.index());
        let Handover { shards, unsettled, .. } =
            self.ownership.handover(Instant::now(), has_stopped);
        for shard in unsettled {
            tracing::warn!(
                "the task of {shard} moves to another instance before its last commit, whose work \
                 will be done again; raise handover= to wait longer"
            );
        }
        let is_at_rest = self.running.is_empty();
        let is_due = self.published.elapsed() >= self.limits.commit_interval;
        if is_at_rest || is_due || !shards.is_empty() {
            // The checkpoints have all that matters, so the tasks move even if this fails.
            let published = self.publish(stage).await;
            if let Some(membership) = self.membership.as_mut().filter(|_| !shards.is_empty()) {
                membership.release(&shards).await?;
                self.ownership.remove(&shards);
            }
            published?;
        }
        if self.renewed.elapsed() >= RENEW_POSITIONS_EVERY {
            self.renew(stage).await?;
        }
        let is_over = is_at_rest && (self.run.stop.is_cancelled() || self.is_done(stage).await?);
        if is_over || self.trimmable.1.elapsed() >= TRIM_EVERY {
            self.trim(stage).await;
        }
        if is_over && !self.run.stop.is_cancelled() {
            stage.done.cancel();
        }
        Ok(is_over)
    }

    async fn publish(&mut self, stage: &Stage) -> Result<()> {
        self.published = Instant::now();
        for (place, origin) in stage.plan.origins.iter().enumerate() {
            let mut moved = of_stream(&stage.positions.lock().committed, &origin.stream);
            // A task that has gone must not undo the positions of its next holder.
            let mut ours = moved.clone();
            ours.retain(|(shard, _)| self.has_task(stage.plan.task_of(shard)));
            self.store(stage, place, &ours).await?;
            let mut positions = stage.positions.lock();
            for (shard, cursor) in &moved {
                if positions.committed.get(shard) == Some(cursor) {
                    positions.committed.remove(shard);
                }
                positions.published.insert(shard.clone(), *cursor);
            }
            self.trimmable.0.extend(
                moved.drain(..).filter(|_| matches!(origin.kind, OriginKind::Repartition { .. })),
            );
        }
        Ok(())
    }

    /// Only the lead's group has members, and only if the stage is shared.
    async fn renew(&mut self, stage: &Stage) -> Result<()> {
        self.renewed = Instant::now();
        for (place, origin) in stage.plan.origins.iter().enumerate() {
            if place != stage.plan.lead || self.membership.is_none() {
                let mut ours = of_stream(&stage.positions.lock().published, &origin.stream);
                ours.retain(|(shard, _)| self.has_task(stage.plan.task_of(shard)));
                renew_positions(&*origin.streamer.backend(), &origin.subscription.group, ours)
                    .await?;
            }
        }
        Ok(())
    }

    async fn store(
        &mut self,
        stage: &Stage,
        origin: usize,
        positions: &[(ShardId, Cursor)],
    ) -> Result<()> {
        let Origin { streamer, subscription, .. } = &stage.plan.origins[origin];
        match self.membership.as_mut().filter(|_| origin == stage.plan.lead) {
            _ if positions.is_empty() => Ok(()),
            Some(membership) => membership.commit(positions).await.map(drop),
            None => streamer.backend().store_positions(&subscription.group, positions).await,
        }
    }

    /// Each instance marks its own end in a repartitioning. Only such marks can follow ours, and the
    /// others wait to see them passed.
    async fn pass_later_ends(&mut self, stage: &Stage) -> Result<()> {
        for (place, origin) in stage.plan.origins.iter().enumerate() {
            let ended = (0..stage.plan.tasks)
                .filter(|&index| self.has_task(index) && stage.ended.lock().contains_key(&index));
            let shards: Vec<_> = ended.map(|index| origin.shard(index)).collect();
            if matches!(origin.kind, OriginKind::Repartition { .. }) && !shards.is_empty() {
                let ends =
                    origin.streamer.backend().locate(&shards, Position::Latest).await?.into_iter();
                self.store(
                    stage,
                    place,
                    &shards.into_iter().zip(ends.map(|end| end.mirror(true))).collect::<Vec<_>>(),
                )
                .await?;
            }
        }
        Ok(())
    }

    async fn trim(&mut self, stage: &Stage) {
        let (read, _) = std::mem::replace(&mut self.trimmable, (BTreeMap::new(), Instant::now()));
        for origin in &stage.plan.origins {
            if let Err(error) = trim_repartition(origin, of_stream(&read, &origin.stream)).await {
                tracing::warn!("a repartitioning was not trimmed: {error}");
            }
        }
    }

    /// An instance finishes only when its whole group has.
    async fn is_done(&mut self, stage: &Stage) -> Result<bool> {
        let others: Vec<_> =
            (0..stage.plan.tasks).filter(|index| !stage.ended.lock().contains_key(index)).collect();
        if others.is_empty()
            || others.iter().any(|&index| self.has_task(index))
            || Instant::now() < self.joined_at
        {
            return Ok(others.is_empty());
        }
        self.pass_later_ends(stage).await?;
        for (origin, feed) in stage.plan.origins.iter().zip(&stage.feeds) {
            let Some(untils) = feed.state.lock().untils.clone() else { return Ok(false) };
            let ends = others.iter().map(|&index| (origin.shard(index), untils[index as usize]));
            let (backend, group) = (origin.streamer.backend(), &origin.subscription.group);
            let mirrors = Some(&self.mirrors);
            if !has_group_finished(&*backend, group, ends.collect(), mirrors, |_| None).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
