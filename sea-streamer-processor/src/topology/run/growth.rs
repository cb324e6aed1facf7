//! Follows an input that has got more shards.
//!
//! One instance leads, and the others wait. It runs the old tasks to the ends of the old shards, with event
//! time held still, until producers have stopped placing keys the old way. That also empties the
//! repartitionings. Then it freezes the old tasks, and has them [divided](super::division).
//!
//! The lead only spares instances from getting in each other's way. What keeps one out that has been
//! overtaken is the generation, in the manifest and in each task's checkpoint.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::future::try_join_all;
use sea_streamer_types::{
    Error, ErrorKind, Result, ShardId, Streamer, Task, Until, internal::HealthReporter,
    shard_for_key,
};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{
    Run,
    connections::Counts,
    contents::{Pages, TASKS_AT_ONCE, cursor_in, open_all, task_names, unread},
    division::{self, overtaken},
    layout::{Layout, OriginKind, StagePlan},
    manifest::{Manifest, Manifests, store_part, tasks_of},
    placement::lower_to_oldest,
    restore::Checkpoint,
    shared::Instance,
    split::{Growth, NewStage, OldStage, Split},
};
use crate::{
    checkpoint::RESET_ADVICE,
    stop::Stop,
    topology::{
        envelope::Envelope,
        state::{key_in, split_store},
    },
    wrong,
};

/// Kafka's own producers learn of new partitions within five minutes.
const LONGEST_OLD_PLACEMENT: Duration = Duration::from_secs(6 * 60);
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// Beyond the lease, for a server on which a change of the manifest is slow.
const GRACE: Duration = Duration::from_secs(3);

fn lead_of(stage: &StagePlan) -> String {
    stage.origins[stage.lead].stream.to_string()
}

/// `None` if the layouts have the same tasks.
pub(super) fn plan(old: &Layout, new: &Layout) -> Result<Option<Split>> {
    if old.parts() == new.parts() {
        return Ok(None);
    }
    let mut split = Split::default();
    for parent in old.kept_stages() {
        let mut heirs: Vec<_> =
            new.kept_stages().filter(|it| it.nodes.is_subset(&parent.nodes)).collect();
        heirs.sort_by_key(|heir| lead_of(heir) != lead_of(parent));
        if let Some(heir) = heirs.iter().find(|heir| !heir.tasks.is_multiple_of(parent.tasks)) {
            let (had, has) = (parent.tasks, heir.tasks);
            return Err(wrong(format!(
                "the stream has {has} shards in place of {had}, and state can follow only to a multiple; to keep the \
                 state, give it {} with `sea-streamer stream alter`. Messages that were placed among {has} then \
                 fail, so set dead_letter= and redrive them",
                has.next_multiple_of(had)
            )).with_stream(&parent.origins[parent.lead].stream));
        }
        let heir = |stage: &&StagePlan| NewStage {
            lead: lead_of(stage),
            tasks: stage.tasks,
            stores: stage.stores.iter().map(|(name, _)| name.clone()).collect(),
            inputs: stage.origins.iter().map(|origin| origin.stream.to_string()).collect(),
        };
        let heirs = heirs.iter().map(heir).collect();
        split.stages.push(OldStage { lead: lead_of(parent), tasks: parent.tasks, heirs });
    }
    split.repartitions = new.repartitions().map(|it| (it.stream.to_string(), it.shards)).collect();
    Ok(Some(split))
}

/// Leads the split, or waits while another instance does. Afterwards the manifest has to be read again.
pub(super) async fn take_part(
    instance: &Arc<Instance>,
    manifests: &Manifests,
    seen: Manifest,
    reporter: &HealthReporter,
) -> Result<()> {
    let lease = instance.connections.sources[0].subscription.lease_or_default();
    if seen.growth.is_some() {
        tracing::info!("waiting while another instance splits the tasks");
        let patience = Instant::now() + lease + GRACE;
        while Instant::now() < patience {
            sleep(LOOK_EVERY.max(lease / 10)).await;
            if manifests.read().await?.is_none_or(|now| now.growth != seen.growth) {
                return Ok(());
            }
        }
    }
    let name = format!("{:016x}", uuid::Uuid::new_v4().as_u64_pair().0);
    let claim = |stored: &mut Option<Manifest>| {
        if let Some(it) = stored
            .as_mut()
            .filter(|it| (it.generation, &it.growth) == (seen.generation, &seen.growth))
        {
            it.generation += u64::from(!it.is_being_split());
            it.growth.get_or_insert_default().leader.clone_from(&name);
        }
        Ok(stored
            .clone()
            .filter(|it| it.growth.as_ref().is_some_and(|growth| growth.leader == name)))
    };
    let Some(manifest) = manifests.update(claim).await? else { return Ok(()) };
    let leader = Leader { instance, manifests, name, reporter };
    let led = tokio::select! {
        biased;
        led = Box::pin(leader.lead(manifest)) => led,
        lost = leader.beat(lease / 3) => lost.map(|never| match never {}),
    };
    if led.is_err() {
        // The next instance need not wait. Should this fail too, it does.
        _ = leader.update(|it| _ = it.growth.take_if(|growth| growth.split.is_none())).await;
    }
    led
}

struct Leader<'a> {
    instance: &'a Arc<Instance>,
    manifests: &'a Manifests,
    name: String,
    reporter: &'a HealthReporter,
}

impl Leader<'_> {
    async fn update(&self, change: impl Fn(&mut Manifest)) -> Result<Manifest> {
        let change = |stored: &mut Option<Manifest>| {
            let is_ours =
                |it: &&mut Manifest| it.growth.as_ref().is_some_and(|it| it.leader == self.name);
            let manifest =
                stored.as_mut().filter(is_ours).ok_or_else(|| Error::new(ErrorKind::Closed, ""))?;
            change(manifest);
            Ok(manifest.clone())
        };
        let updated = self.manifests.update(change).await;
        updated.map_err(|error| if error.kind() == ErrorKind::Closed { overtaken() } else { error })
    }

    async fn beat(&self, every: Duration) -> Result<Infallible> {
        loop {
            sleep(every).await;
            self.update(|it| it.growth.iter_mut().for_each(|growth| growth.beats += 1)).await?;
        }
    }

    async fn lead(&self, mut manifest: Manifest) -> Result<()> {
        if !manifest.is_being_split() {
            manifest = self.prepare(&manifest).await?;
        }
        if let Some(Growth { split: Some(split), .. }) = &manifest.growth {
            division::carry_out(self.manifests, &manifest, split).await?;
            tracing::info!("the tasks of {:?} have been split", self.manifests.group);
        }
        self.update(|it| it.growth = None).await.map(drop)
    }

    /// Returns the manifest with the split in it.
    async fn prepare(&self, manifest: &Manifest) -> Result<Manifest> {
        let Instance { application, connections, .. } = &**self.instance;
        tracing::warn!(
            "an input of {:?} has more shards, so it pauses to split its tasks",
            self.manifests.group
        );
        let (counts, began) = (connections.counts(false).await?, Instant::now());
        let old = self.instance.layout(&counts, manifest, false).await?;
        // Joined inputs are altered one after the other, so a difference between them is given time.
        if let Ok(new) = self.instance.layout(&counts, manifest, true).await {
            plan(&old, &new)?;
        }
        self.check_placement(manifest, &old).await?;
        let (new, split) = loop {
            sleep(application.settle).await;
            let counts = connections.counts(false).await?;
            // An input that has grown twice is followed step by step.
            let (mut new, mut next) =
                (self.instance.layout(&counts, manifest, true).await?, counts.clone());
            lower_to_oldest(&mut next, &new, manifest).await?;
            if next != counts {
                new = self.instance.layout(&next, manifest, true).await?;
            }
            let Some(split) = plan(&old, &new)? else { return Ok(manifest.clone()) };
            let has_met_old_placement = self.drain(manifest, &counts).await?;
            let is_settled = !has_met_old_placement
                || began.elapsed() > LONGEST_OLD_PLACEMENT + application.settle;
            if is_settled && counts == connections.counts(false).await? {
                break (new, split);
            }
        };
        self.freeze(manifest, &old).await?;
        self.update(|it| {
            // A store that is not kept up now moves with its stage, unless that falls apart.
            let mut moved = Vec::new();
            for store in manifest.stores() {
                if let Some([heir]) =
                    split.stages.iter().find(|it| it.lead == store.lead).map(|it| &it.heirs[..])
                {
                    moved.push((
                        store_part(store.name),
                        format!("{}, in {}", store.label, tasks_of(heir.tasks, &heir.lead)),
                    ));
                }
            }
            it.parts.extend(moved);
            it.add(&new);
            (it.generation, it.has_grown) = (manifest.generation + 1, true);
            it.growth.iter_mut().for_each(|growth| growth.split = Some(split.clone()));
        })
        .await
    }

    /// Processes all that the old shards have now. Returns whether some of it belongs in new ones.
    async fn drain(&self, manifest: &Manifest, counts: &Counts) -> Result<bool> {
        let mut layout = self.instance.layout(counts, manifest, false).await?;
        layout.finishes = false;
        let origins = layout
            .stages
            .iter_mut()
            .filter(|it| !it.is_global)
            .flat_map(|stage| &mut stage.origins);
        for origin in origins.filter(|origin| origin.kind == OriginKind::Log) {
            if let Some(Until::Time(_) | Until::Sequence(_)) =
                origin.subscription.until.replace(Until::End)
            {
                return Err(wrong(
                    "an input has more shards, and the split has to read the old ones to their ends; run it with until=end",
                ));
            }
            origin.grown_to = Some(counts[&origin.nodes[0]]);
        }
        let run =
            Arc::new(Run::prepare(self.instance.clone(), layout, manifest.clone(), true).await?);
        run.serve(Stop::new(Some(CancellationToken::new()))?, self.reporter).await?;
        self.instance.outcome.lock().check()?;
        if run.stop.is_cancelled() {
            return Err(overtaken());
        }
        // With another partitioner, any message may look as if it had been placed the old way.
        Ok(run.has_met_old_placement.load(Relaxed) && !run.has_met_other_placement.load(Relaxed))
    }

    /// Goes by each task's first rows, before any message can fail for its place.
    async fn check_placement(&self, manifest: &Manifest, old: &Layout) -> Result<()> {
        let (session, steps) = (self.manifests.session().read_only(), manifest.steps());
        for stage in old.kept_stages().filter(|stage| !stage.stores.is_empty()) {
            let names = task_names(&lead_of(stage), stage.tasks);
            for (index, mut task) in
                (0..).zip(open_all(&session, &names[..names.len().min(TASKS_AT_ONCE)]).await?)
            {
                for (row, _) in Pages::of(&mut task)
                    .next()
                    .await?
                    .iter()
                    .flatten()
                    .filter(|(_, value)| value.is_some())
                {
                    check_row(stage, index, row, &steps)?;
                }
            }
        }
        Ok(())
    }

    /// Takes each old task from whoever has it, for good, and makes sure that nothing is on its way to one.
    async fn freeze(&self, manifest: &Manifest, old: &Layout) -> Result<()> {
        let (session, steps) = (self.manifests.session(), manifest.steps());
        let mut cursors = BTreeMap::<_, Vec<_>>::new();
        for stage in old.kept_stages() {
            let (all, mut indexes) = (task_names(&lead_of(stage), stage.tasks), 0..);
            for names in all.chunks(TASKS_AT_ONCE) {
                let tasks = open_all(&session, names).await?.into_iter().zip(&mut indexes);
                let freezing: Vec<_> = tasks
                    .map(|(task, index)| freeze(task, stage, index, manifest.generation, &steps))
                    .collect();
                for (index, checkpoint) in try_join_all(freezing).await? {
                    for origin in
                        stage.origins.iter().filter(|origin| origin.kind != OriginKind::Log)
                    {
                        let shard = ShardId::new(&origin.stream, index);
                        let cursor = cursor_in(&checkpoint, &shard)?;
                        cursors.entry(&origin.stream).or_default().push((shard, cursor));
                    }
                }
            }
        }
        for from in cursors.into_values() {
            let mut scan = unread(&*self.manifests.server.backend(), from).await?;
            while let messages = scan.next().await?
                && !messages.is_empty()
            {
                if messages.iter().any(|it| {
                    matches!(
                        Envelope::open(it),
                        Ok((Envelope::Record(..) | Envelope::Tally(..), _))
                    )
                }) {
                    return Err(overtaken());
                }
            }
        }
        Ok(())
    }
}

fn check_row(stage: &StagePlan, index: u32, row: &[u8], steps: &BTreeSet<&str>) -> Result<()> {
    let Some((store, name)) = split_store(row).filter(|(store, _)| !store.starts_with(':')) else {
        return Ok(());
    };
    if shard_for_key(key_in(name, steps.contains(store)), stage.tasks) == index {
        return Ok(());
    }
    Err(wrong(format!(
        "{store:?} cannot be split, because its input's producers place keys in a way of their own; to keep the state, \
         export it, and import it with --new-input beside a new stream of {} shards; or {RESET_ADVICE}",
        stage.tasks
    )))
}

async fn freeze(
    mut task: Task,
    stage: &StagePlan,
    index: u32,
    generation: u64,
    steps: &BTreeSet<&str>,
) -> Result<(u32, Checkpoint)> {
    let (mut pages, mut waiting) = (Pages::of(&mut task), HashSet::new());
    let is_waiting = |row: &[u8]| {
        let buffer = split_store(row).and_then(|(store, _)| store.strip_prefix(':'));
        stage.origins.iter().any(|origin| Some(origin.stream.as_str()) == buffer)
    };
    while let Some(rows) = pages.next().await? {
        for (row, value) in rows {
            value.iter().try_for_each(|_| check_row(stage, index, &row, steps))?;
            if is_waiting(&row) {
                _ = if value.is_some() { waiting.insert(row) } else { waiting.remove(&row) };
            }
        }
    }
    let found =
        pages.checkpoint.filter(|(it, _)| it.generation <= generation + 1 && waiting.is_empty());
    let (mut checkpoint, version) = found.ok_or_else(overtaken)?;
    checkpoint.lineage = checkpoint.lineage.with_new_epoch(version);
    (checkpoint.generation, checkpoint.is_undivided) = (generation + 1, true);
    division::write(&mut task, Vec::new(), Some(&checkpoint)).await.map(|()| (index, checkpoint))
}
