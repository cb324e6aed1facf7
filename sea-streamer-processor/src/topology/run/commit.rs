//! The part of a task that waits for servers: it commits what the machine seals, and confirms its claim.

use std::time::Duration;

use sea_streamer_types::{
    Bytes, Error, Record, Result, Task,
    internal::{Session, SharedClaim},
};
use tokio::time::{Instant, timeout};

use super::{
    Run,
    announcer::Seat,
    elsewhere::send_elsewhere,
    layout::OriginKind,
    lineage::Lineage,
    machine::Machine,
    restore::{CHECKPOINT, stamp},
    stage::Stage,
    turn::Sealed,
};
use crate::{
    Summary,
    checkpoint::CONFIRM_EVERY,
    topology::{
        graph::NodeId,
        policy::Trial,
        senders::{Standing, Watermark},
        state::{Batch, Changes, Local},
    },
};

const LONGEST_LOOK: Duration = Duration::from_secs(1);

pub(super) struct Holder<'a> {
    run: &'a Run,
    stage: &'a Stage,
    /// Absent if the state is thrown away.
    task: Option<(Task, Lineage)>,
    /// Absent if the task announces its own watermarks.
    seat: Option<(Seat<'a>, SharedClaim)>,
    confirmed: Instant,
    local: Local,
}

/// Why a batch is given up, other than for an error of the task's own.
pub(super) enum Abandoned {
    /// The whole run is stopping.
    Stopped,
    /// The state's server has refused it, for one of its records.
    Refused(Box<Trial>, Error),
}

impl<'a> Holder<'a> {
    pub(super) fn new(
        run: &'a Run,
        stage: &'a Stage,
        task: Option<Task>,
        seat: Seat<'a>,
        machine: &mut Machine,
    ) -> Self {
        let seat = task.as_ref().and_then(Session::claim_of).map(|claim| (seat, claim));
        machine.announces_itself = seat.is_none();
        let (task, local) = (task.zip(machine.restored.lineage.clone()), machine.local.clone());
        Self { run, stage, task, seat, confirmed: Instant::now(), local }
    }

    pub(super) fn keeps_state(&self) -> bool {
        self.task.is_some()
    }

    pub(super) fn confirm_at(&self) -> Option<Instant> {
        self.keeps_state().then(|| self.confirmed + CONFIRM_EVERY)
    }

    /// Fails if another instance has had the task. The server is asked if that is due, or `at_once`.
    pub(super) async fn confirm(&mut self, at_once: bool) -> Result<()> {
        self.seat.iter().try_for_each(|(seat, _)| seat.check())?;
        let is_due = at_once || self.confirmed.elapsed() >= CONFIRM_EVERY;
        if let Some((task, _)) = self.task.as_mut().filter(|_| is_due) {
            task.begin().commit().await?;
            self.confirmed = Instant::now();
        }
        Ok(())
    }

    /// When it returns, the local copy has the changes too.
    pub(super) async fn commit(&mut self, sealed: Sealed) -> Result<Result<(), Abandoned>> {
        let Self { run, stage, .. } = *self;
        let Sealed { records, causes, changes, checkpoint, positions, mut summary, trial } = sealed;
        if has_missed_new_shards(run, stage).await {
            run.outdate();
            return Ok(Err(Abandoned::Stopped));
        }
        let records =
            match send_elsewhere(run, records, causes, self.keeps_state(), &mut summary).await {
                Ok(records) => records,
                // A producer's failure lasts, so starting again would not help.
                Err(error) => {
                    run.fail(error);
                    return Ok(Err(Abandoned::Stopped));
                }
            };
        let mut stamped = Changes::new();
        if let Some((task, lineage)) = &mut self.task {
            self.seat.iter().filter(|_| !records.is_empty()).for_each(|(seat, _)| seat.will_send());
            match transact(run, task, records, &changes, checkpoint).await {
                Ok(version) => stamp(&mut stamped, version, lineage),
                Err(error) if error.is_bad_record() && run.layout.can_redo() => {
                    return Ok(Err(Abandoned::Refused(trial, error)));
                }
                Err(error) => return Err(error),
            }
            self.confirmed = Instant::now();
        }
        run.count(if stage.plan.is_global { Summary { processed: 0, ..summary } } else { summary });
        if !changes.is_empty() || !stamped.is_empty() {
            let local = self.local.clone();
            let apply = move || {
                let stamped = stamped.iter().map(|(key, value)| (&key[..], value.as_ref()));
                local.write(
                    changes
                        .iter()
                        .chain(stamped)
                        .map(|(key, value)| (key, value.map(|it| &it[..]))),
                )
            };
            run.threads.run(apply).await?;
        }
        if self.keeps_state() {
            stage.positions.lock().committed.extend(positions);
        }
        Ok(Ok(()))
    }

    /// Call it when all that is sealed has been committed. The last one is waited for.
    pub(super) async fn announce(
        &mut self,
        watermark: Watermark,
        standing: Standing,
    ) -> Result<()> {
        if let Some((seat, claim)) = self.seat.take_if(|_| standing != Standing::Running) {
            return seat.leave(&claim, watermark, standing).await;
        }
        self.seat.iter().for_each(|(seat, claim)| seat.post(claim, watermark));
        Ok(())
    }
}

/// Returns the table's new version.
async fn transact(
    run: &Run,
    task: &mut Task,
    records: Vec<(NodeId, Record)>,
    changes: &Batch,
    checkpoint: String,
) -> Result<u64> {
    let mut transaction = task.begin();
    for (node, record) in records {
        transaction.send(&run.layout.destinations[&node].stream, record)?;
    }
    // One allocation for all keys.
    let mut keys = Bytes::from(changes.iter().map(|(key, _)| key).collect::<Vec<_>>().concat());
    for (key, value) in changes.iter() {
        let key = keys.split_to(key.len());
        match value {
            Some(value) => transaction.put(key, value.clone())?,
            None => transaction.delete(key)?,
        }
    }
    transaction.put(CHECKPOINT, checkpoint)?;
    Ok(transaction.commit().await?.unwrap_or(0))
}

/// Whether the batch has moved time on while shards were waiting that this run does not know of. If the
/// input's server does not say, the batch is no worse off than one without timers.
async fn has_missed_new_shards(run: &Run, stage: &Stage) -> bool {
    if !run.program.uses_time()
        || run.precedes_split
        || stage.plan.is_global
        || !run.layout.can_redo()
    {
        return false;
    }
    for (origin, lookups) in stage.plan.origins.iter().zip(&stage.lookups) {
        if origin.kind == OriginKind::Log
            && let Ok(Ok(Some(count))) =
                timeout(LONGEST_LOOK, lookups.shard_count(&origin.stream, origin.shards)).await
            && count > origin.shards
        {
            return true;
        }
    }
    false
}
