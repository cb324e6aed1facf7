//! The part of a task that blocks: it merges the inputs, moves event time and runs the operators.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use sea_streamer_types::{Error, ErrorKind, Result, ShardId, Timestamp, backend::Cursor};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    Run,
    announcer::ANNOUNCE_EVERY,
    budget::Share,
    gauges::Gauges,
    input::Input,
    layout::{GLOBAL_TASK, StagePlan},
    lineage::Lineage,
    restore::{Checkpoint, Place},
    turn::{Ahead, Pause, Sealed, Turn},
    upkeep::Upkeep,
    watermark::{Combined, Combiner},
};
use crate::{
    Summary,
    checkpoint::task_name,
    topology::{
        attempt::is_about_the_record,
        codec_call::Patience,
        context::Context,
        envelope::Envelope,
        event::NO_TIME,
        policy::Trial,
        senders::{Activity, Watermark},
        state::{Local, Rows, Snapshot},
    },
};

/// How long a task with a backlog works between commits. One without commits at once.
const COMMIT_EVERY: Duration = Duration::from_millis(500);
/// How often a task looks again at a clock timer that waits for its inputs, or at a commit that may wait.
pub(super) const TICK: Duration = Duration::from_millis(200);
/// When a commit takes longer than that, the work ahead looks this often whether it has ended.
const LEAST_TURN: Duration = Duration::from_millis(20);
const RECORDS_PER_CLOCK: u32 = 64;

/// What a task's checkpoint has said, beyond what its context and its inputs have taken.
pub(super) struct Restored {
    /// Absent if the state is thrown away.
    pub(super) lineage: Option<Lineage>,
    pub(super) is_new: bool,
    /// In streams that this topology does not read, and another may again.
    pub(super) other_places: BTreeMap<String, Place>,
}

pub(super) struct Machine {
    run: Arc<Run>,
    stage: usize,
    /// In the order of their origins.
    inputs: Vec<Input>,
    cx: Context,
    share: Share,
    stop: CancellationToken,
    pub(super) restored: Restored,
    /// Absent until the first work, and if the state is thrown away.
    upkeep: Option<Upkeep>,
    last_checkpoint: String,
    /// An input failed during the work ahead, and will not say so again.
    failure: Option<Pause>,
    /// A commit waits for the calls that are under way. Then the task goes on as this says.
    after_calls: Option<Pause>,
    sealed: Instant,
    combiner: Combiner,
    /// Otherwise the stage's announcer speaks for it.
    pub(super) announces_itself: bool,
    announced: Option<(Watermark, Instant)>,
    /// A watermark waits to be announced.
    owes_announcement: bool,
    /// When the inputs were last looked at.
    worked: Instant,
    gauges: Option<Gauges>,
    /// Last, so that the task's next life begins only when the inputs have gone.
    pub(super) local: Local,
}

impl Machine {
    pub(super) fn new(
        run: Arc<Run>,
        stage: usize,
        inputs: Vec<Input>,
        cx: Context,
        stop: CancellationToken,
        restored: Restored,
        local: Local,
    ) -> Self {
        let plan = &run.stages[stage].plan;
        let is_timed = run.program.uses_time() && plan.needs_watermarks && !plan.is_global;
        Self {
            gauges: is_timed.then(|| Gauges::new(run.application.label(), plan, cx.shard)),
            combiner: Combiner::new(run.application.idle, Instant::now()),
            share: run.stages[stage].budget.share(plan.tasks),
            owes_announcement: false,
            worked: Instant::now(),
            run,
            stage,
            inputs,
            cx,
            stop,
            restored,
            upkeep: None,
            last_checkpoint: String::new(),
            failure: None,
            after_calls: None,
            sealed: Instant::now(),
            announces_itself: true,
            announced: None,
            local,
        }
    }

    fn patience(&self) -> Patience {
        Patience::until(&self.stop, &self.run.application.health)
    }

    fn plan(&self) -> &StagePlan {
        &self.run.stages[self.stage].plan
    }

    /// Works until it has to wait or to commit. After an error the machine is of no more use.
    fn work(&mut self) -> Result<Pause> {
        let _patience = self.patience();
        self.cx.rows.committed = self.local.snapshot()?;
        self.cx.globals = Some(Rows::over(self.local.disk.snapshot(GLOBAL_TASK)?));
        self.cx.wall_clock = self.cx.wall_clock.max(Timestamp::now().as_millis());
        if self.last_checkpoint.is_empty() {
            let plan = &self.run.stages[self.stage].plan;
            let minds_order = plan.minds_order();
            if self.cx.ticks.is_empty() {
                self.cx.start_ticks(&self.run.program, |node| plan.nodes.contains(&node));
            }
            self.inputs
                .iter_mut()
                .try_for_each(|input| input.restore_order(&self.cx, minds_order))?;
        }
        if self.upkeep.is_none() && self.restored.lineage.is_some() {
            self.upkeep =
                Some(Upkeep::open(&self.run, self.plan(), &self.cx, self.restored.is_new)?);
        }
        let (began, processed) = (Instant::now(), self.cx.summary.processed);
        (self.worked, self.cx.is_held_back) = (began, false);
        self.cx.budget = self.share.limit();
        // A search for a bad record needs each to fail by itself.
        self.cx.rows.may_defer = self.cx.can_redo && self.cx.search.limit.is_none();
        self.cx.enter_depth(self.cx.pipeline.greatest_depth());
        let processed_or_failed = self.process();
        self.cx.enter_depth(0);
        let pause = match processed_or_failed {
            Ok(pause) => pause,
            // The local disk has failed, perhaps outside any attempt.
            Err(error) if error.kind() == ErrorKind::Backend => return Err(error),
            Err(error) if self.inputs.iter().any(|input| input.is_rewound) => Pause::Rewound(error),
            Err(error) if self.cx.pipeline.has_failed => self.after_failed_call(error)?,
            Err(error) => Pause::Failed(error),
        };
        self.inputs.iter_mut().for_each(Input::settle);
        self.share.set_open(self.cx.batch_bytes());
        if self.cx.summary.processed > processed {
            self.run.meters.handler_time.record(began.elapsed());
        }
        self.show_watermark();
        (self.cx.rows.committed, self.cx.globals) = (Snapshot::default(), None);
        Ok(pause)
    }

    /// The inputs have moved past the record, so the batch can be committed only if no position or
    /// acknowledgement would say that.
    fn after_failed_call(&mut self, error: Error) -> Result<Pause> {
        let is_unmarked = |input: &Input| {
            !input.takes_acks() && (input.is_pipe() || self.restored.lineage.is_none())
        };
        match self.cx.pipeline.culprit {
            Some(identity) => Ok(Pause::Refused(Box::new(Trial::blaming(identity)), error)),
            None if self.inputs.iter().all(is_unmarked) => {
                self.cx.pipeline.forget_after(Default::default());
                Ok(Pause::Failed(error))
            }
            None => Err(error),
        }
    }

    /// Works on the next batch, but seals nothing.
    pub(super) fn work_ahead(&mut self) -> Result<Ahead> {
        let pause = self.work()?;
        let next = if self.cx.is_full() { Ahead::Stop } else { Ahead::after(&pause) };
        self.failure = matches!(pause, Pause::Failed(_) | Pause::Rewound(_) | Pause::Refused(..))
            .then_some(pause);
        Ok(next)
    }

    /// Works, and seals the batch unless that can wait. Call it only when the last one is committed.
    pub(super) fn take_turn(&mut self) -> Result<Turn> {
        let mut pause = self.failure.take().map_or_else(|| self.work(), Ok)?;
        let is_early = self.sealed.elapsed() < COMMIT_EVERY && !self.last_checkpoint.is_empty();
        if let Some(earlier) = self.after_calls.take().filter(|_| !pause.is_last()) {
            pause = earlier;
        }
        if matches!(pause, Pause::Rewound(_) | Pause::Refused(..))
            || matches!(pause, Pause::Waiting) && is_early
        {
            return Ok(Turn { pause, sealed: None, watermark: None });
        }
        if !self.cx.pipeline.is_empty() {
            // More may arrive meanwhile, and its signal be taken for that of a call.
            self.after_calls = Some(if pause.is_last() { pause } else { Pause::Full });
            return Ok(Turn { pause: Pause::Waiting, sealed: None, watermark: None });
        }
        self.cx.rows.committed = self.local.snapshot()?;
        self.inputs.iter_mut().try_for_each(|input| input.save(&mut self.cx))?;
        let _patience = self.patience();
        let flushed = self.cx.checked(|cx| cx.rows.flush());
        // A result for another server has had the failure policy applied to it already.
        let may_search = self.cx.can_redo && (flushed.is_err() || self.cx.causes.is_none());
        match flushed.and_then(|()| self.run.program.release_held(&mut self.cx)) {
            Err(error) if may_search && is_about_the_record(&error) => {
                let trial = Box::new(self.cx.search.try_out(self.cx.attempts));
                return Ok(Turn {
                    pause: Pause::Refused(trial, error),
                    sealed: None,
                    watermark: None,
                });
            }
            released => released?,
        }
        self.upkeep.iter_mut().try_for_each(|upkeep| upkeep.seal(&self.run, &mut self.cx))?;
        self.cx.rows.committed = Snapshot::default();
        let watermark = self.watermark_to_send(&pause);
        if let Some(watermark) = watermark.filter(|_| self.announces_itself) {
            self.announce(watermark, pause.is_last())?;
        }
        Ok(Turn { pause, sealed: self.seal(), watermark })
    }

    fn watermark(&mut self, now: Instant) -> Combined {
        self.combiner.combine(self.inputs.iter_mut().map(|input| input.watermark(now)), now)
    }

    fn show_watermark(&mut self) {
        if self.gauges.is_some() {
            let now = self.worked;
            let slowest =
                self.watermark(now).slowest.map(|place| self.inputs[place].slowest_shard(now));
            self.gauges.iter().for_each(|gauges| gauges.show(self.cx.time, slowest.clone()));
        }
    }

    /// When there will be something to do though nothing arrives. It may be a moment too early.
    pub(super) fn next_turn(&self) -> Option<Instant> {
        let (now, clock) = (Instant::now(), Timestamp::now().as_millis());
        let timer = self.cx.next_clock_timer(&self.run.program).map(|due| {
            match due.saturating_sub(clock) {
                // The clock may be set forward meanwhile.
                left @ 1.. => now + Duration::from_millis(left.min(10_000).unsigned_abs()),
                _ => now + TICK,
            }
        });
        let announcement = self.owes_announcement.then(|| now + ANNOUNCE_EVERY);
        let idleness =
            self.inputs.iter().flat_map(Input::deadlines).chain(self.combiner.deadline());
        idleness.filter(|deadline| *deadline > self.worked).chain(timer).chain(announcement).min()
    }

    /// After an error, all that came before its cause can still be committed.
    fn process(&mut self) -> Result<Pause> {
        let (Self { run, inputs, cx, stop, sealed, combiner, upkeep, after_calls, .. }, now) =
            (self, Instant::now());
        let program = &run.program;
        if after_calls.is_some() {
            return cx.resume(program).map(|_| Pause::Waiting);
        }
        // Lines that were taken from a pipe cannot be read again, so they are finished first.
        let is_stopping = |inputs: &[Input]| {
            stop.is_cancelled() && inputs.iter().all(|input| !input.is_pipe() || input.has_ended())
        };
        cx.resume(program)?;
        if is_stopping(inputs) {
            return wind_down(run, cx);
        }
        if let Some(upkeep) = upkeep
            && !upkeep.catch_up(run, cx)?
        {
            return Ok(held_up(cx));
        }
        let latest = if run.precedes_split { NO_TIME } else { i64::MAX };
        let done_until =
            inputs.iter().map(Input::done_until).min().flatten().unwrap_or(NO_TIME).min(latest);
        cx.tick(program)?;
        if !cx.fire_clock_timers(program, done_until.min(cx.wall_clock))? || !cx.expire(program)? {
            return Ok(held_up(cx));
        }
        let due = (*sealed + COMMIT_EVERY).max(now + LEAST_TURN);
        for count in 1.. {
            cx.resume(program)?;
            inputs.iter_mut().try_for_each(|input| input.fill(run, cx))?;
            // A record that fails takes back what its time has set off, too.
            let savepoint = cx.settle();
            let time = combiner
                .combine(inputs.iter_mut().map(|input| input.watermark(now)), now)
                .watermark
                .time;
            if !cx.advance(program, time.min(latest))? || cx.is_full() {
                return Ok(held_up(cx));
            } else if count % RECORDS_PER_CLOCK == 0 && Instant::now() >= due {
                return Ok(Pause::Full);
            }
            let earliest = inputs
                .iter()
                .enumerate()
                .filter_map(|(place, input)| Some((input.next_time()?, place)))
                .min();
            let Some((time, place)) = earliest else { break };
            if inputs.iter().any(|input| input.may_precede(time)) {
                inputs.iter().filter(|input| input.may_precede(time)).for_each(Input::await_next);
                break;
            }
            inputs[place].deliver(cx, savepoint)?;
        }
        if is_stopping(inputs) {
            return wind_down(run, cx);
        }
        if !cx.resume(program)? || !cx.expire(program)? {
            return Ok(held_up(cx));
        }
        if !inputs.iter().all(Input::has_ended) {
            return Ok(if inputs.iter().any(Input::is_behind) {
                Pause::Waiting
            } else {
                Pause::Dry
            });
        }
        let has_ended = cx.fire_clock_timers(program, cx.wall_clock.min(latest))?
            && cx.pipeline.is_empty()
            && (!run.layout.finishes || cx.finish(program)?);
        Ok(if has_ended { Pause::Ended } else { held_up(cx) })
    }

    /// `None` if nothing has happened since the last commit.
    fn seal(&mut self) -> Option<Sealed> {
        (self.cx.output_bytes, self.sealed) = (0, Instant::now());
        let (records, changes) = (std::mem::take(&mut self.cx.output), self.cx.rows.seal());
        let places = self.inputs.iter().map(|input| (task_name(&input.shard), input.place()));
        let checkpoint = Checkpoint {
            version: 1,
            lineage: self.restored.lineage.clone().unwrap_or_default(),
            time: self.cx.time,
            times_before_calls: self.cx.pipeline.times_ahead_of(self.cx.time),
            serial: self.cx.serial,
            inputs: places.chain(self.restored.other_places.clone()).collect(),
            generation: self.run.manifest.generation,
            is_undivided: false,
        };
        let is_same = std::mem::replace(&mut self.last_checkpoint, checkpoint.to_row())
            == self.last_checkpoint;
        let attempts = std::mem::take(&mut self.cx.attempts);
        if is_same
            && records.is_empty()
            && changes.is_empty()
            && self.cx.summary == Summary::default()
        {
            return None;
        }
        self.inputs.iter_mut().for_each(Input::seal);
        self.share.seal();
        Some(Sealed {
            records,
            causes: self.cx.causes.as_mut().map(std::mem::take).unwrap_or_default(),
            trial: Box::new(self.cx.search.try_out(attempts)),
            changes,
            checkpoint: self.last_checkpoint.clone(),
            positions: self.positions(false).collect(),
            summary: std::mem::take(&mut self.cx.summary),
        })
    }

    /// How far event time has come, and whether the next stages should wait for more.
    fn watermark_to_send(&mut self, pause: &Pause) -> Option<Watermark> {
        if self.plan().repartitions.is_empty() {
            return None;
        }
        let activity = match pause.is_last() {
            true => Activity::Behind,
            false => self.watermark(Instant::now()).watermark.activity,
        };
        Some(Watermark { time: self.cx.time, activity })
    }

    /// Writes the watermark to every shard, in the task's own transaction.
    fn announce(&mut self, watermark: Watermark, is_last: bool) -> Result<()> {
        let now = Instant::now();
        // A record from an idle sender counts as its waking up.
        self.announced
            .take_if(|(last, _)| last.activity == Activity::Idle && !self.cx.output.is_empty());
        let is_news = self.announced.is_none_or(|(last, _)| last != watermark);
        let is_too_soon =
            !is_last && self.announced.is_some_and(|(_, at)| now - at < ANNOUNCE_EVERY);
        self.owes_announcement = is_news && is_too_soon;
        if !is_news || is_too_soon {
            return Ok(());
        }
        self.announced = Some((watermark, now));
        for (node, shards) in self.plan().repartitions.clone() {
            for shard in 0..shards {
                self.cx.write(node, Envelope::Watermark(self.cx.shard, watermark).record(shard)?);
            }
        }
        Ok(())
    }

    /// Others take a position at its `until` to mean that the task has ended, so that is held back.
    pub(super) fn positions(&self, has_ended: bool) -> impl Iterator<Item = (ShardId, Cursor)> {
        let shown = self
            .inputs
            .iter()
            .filter(move |input| !input.is_pipe() && (has_ended || !input.is_at_until()));
        shown.map(|input| {
            let mut position = input.cursor.mirror(true);
            position.has_checkpoint = true;
            (input.shard.clone(), position)
        })
    }

    /// Call it when the sealed batch is committed, and the local copy has it.
    pub(super) fn ack(&mut self) {
        self.cx.rows.forget_sealed();
        self.share.free_sealed();
        self.inputs.iter_mut().for_each(Input::ack);
    }

    /// The losses by trimming that it has passed since it was last asked.
    pub(super) fn take_missed(&mut self) -> Vec<Error> {
        self.inputs.iter_mut().flat_map(|input| input.missed.drain(..)).collect()
    }

    /// Whether it has read all that its sources had.
    pub(super) fn is_loaded(&self) -> bool {
        self.inputs
            .iter()
            .all(|input| if input.is_pipe() { input.has_ended() } else { !input.is_behind() })
    }
}

/// When only calls are in the way, there is no need for a commit, and no use in trying again at once.
fn held_up(cx: &Context) -> Pause {
    if cx.pipeline.has_calls() && !cx.needs_commit() { Pause::Waiting } else { Pause::Full }
}

fn wind_down(run: &Run, cx: &mut Context) -> Result<Pause> {
    let has_more = run.layout.finishes_at_stop && !cx.finish(&run.program)?;
    Ok(if has_more { held_up(cx) } else { Pause::Stopped })
}
