//! The part of a task that waits for servers: it commits what the machine seals, and confirms its claim.

use std::collections::BTreeSet;

use sea_streamer_types::{
    Record, Result, Task,
    internal::{Session, SharedClaim},
};
use tokio::time::Instant;

use super::{
    Run,
    announcer::Seat,
    lineage::Lineage,
    machine::{Machine, Sealed},
    restore::{CHECKPOINT, stamp},
    stage::Stage,
};
use crate::{
    Summary,
    checkpoint::CONFIRM_EVERY,
    topology::{
        graph::NodeId,
        senders::{Standing, Watermark},
        state::{Changes, Local},
    },
};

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

/// An output has failed for good, which has stopped the application.
pub(super) struct OutputFailed;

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
        let (task, local) = (task.zip(machine.lineage.clone()), machine.local.clone());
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
    pub(super) async fn commit(&mut self, sealed: Sealed) -> Result<Result<(), OutputFailed>> {
        let Self { run, stage, .. } = *self;
        let Sealed { records, changes, checkpoint, positions, summary } = sealed;
        let records = match send_elsewhere(run, records).await {
            Ok(records) => records,
            // A producer's failure lasts, so starting again would not help.
            Err(error) => {
                run.fail(error);
                return Ok(Err(OutputFailed));
            }
        };
        let mut stamped = Changes::new();
        if let Some((task, lineage)) = &mut self.task {
            self.seat.iter().filter(|_| !records.is_empty()).for_each(|(seat, _)| seat.will_send());
            let mut transaction = task.begin();
            records.into_iter().try_for_each(|(node, record)| {
                transaction.send(&run.layout.destinations[&node].stream, record)
            })?;
            for (key, value) in changes.iter() {
                match value {
                    Some(value) => transaction.put(key.clone(), value.clone())?,
                    None => transaction.delete(key.clone())?,
                }
            }
            transaction.put(CHECKPOINT, checkpoint)?;
            stamp(&mut stamped, transaction.commit().await?.unwrap_or(0), lineage);
            self.confirmed = Instant::now();
        } else if let Some(producer) = &run.layout.global_dead_letters {
            for (_, letter) in records {
                producer.send(letter).await?;
            }
            producer.flush().await?;
        }
        run.count(if stage.plan.is_global { Summary { processed: 0, ..summary } } else { summary });
        if !changes.is_empty() || !stamped.is_empty() {
            let local = self.local.clone();
            run.threads.run(move || local.apply(changes.iter().chain(&stamped))).await?;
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
