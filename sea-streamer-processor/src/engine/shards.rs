//! Each input shard's life: taking it over, writing its output in order, and letting it go.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use sea_streamer_types::{Error, ErrorKind, Message, Mode, ShardId, backend::Cursor};
use tokio::time::Instant;
use tracing::Instrument;

use super::{
    Engine,
    inputs::Input,
    lanes::{Lane, Lanes, MOST_IDLE_LANES, Report},
};
use crate::{
    checkpoint::CONFIRM_EVERY,
    sink::{OpenTask, Sink},
    supervisor::{PAUSE_BEFORE_REOPENING, is_in_doubt, report_reopening},
    window::{Done, JobId, LaneId},
    writing::{Unwritten, Writing},
};

const MOST_UNCONFIRMED_WRITES: usize = 32;

const PACE_PER_LANE: Duration = Duration::from_millis(2);

/// While most of the work waits for the handler, more commits would only take the cores from it.
const PACE_BEHIND_HANDLER: Duration = Duration::from_millis(50);

const LONGEST_PACE: Duration = Duration::from_millis(200);

/// How often checkpoints catch up with positions that have moved without a message.
const CATCH_UP_EVERY: Duration = Duration::from_millis(500);

impl Engine {
    pub(super) fn receive(&mut self, input: usize, messages: Vec<Message>) {
        if self.lanes.lanes.len() > self.lanes.forget_at {
            self.forget_idle_lanes();
            self.lanes.forget_at = MOST_IDLE_LANES.max(2 * self.lanes.lanes.len());
        }
        let runs = messages.chunk_by(|a, b| a.shard_id() == b.shard_id());
        let runs = Vec::from_iter(runs.map(|run| (run[0].shard_id().clone(), run.len())));
        let (total, mut messages, is_retry) =
            (messages.len(), messages.into_iter(), self.policy.is_retry(input));
        for (shard, length) in runs {
            let run = match length == total {
                // This keeps the allocation, and copies nothing.
                true => std::mem::take(&mut messages).collect(),
                false => messages.by_ref().take(length).collect(),
            };
            let lane = self
                .lanes
                .find(input, &shard)
                .unwrap_or_else(|| self.lanes.add(input, shard.clone(), false));
            let suspects_end = self.lanes.singly.get(&(input, shard));
            self.window
                .push(lane, run, |message| is_retry || suspects_end >= Some(&message.sequence()));
        }
    }

    #[inline]
    pub(super) fn finish(&mut self, job: JobId, done: Done) {
        if self.window.finish(job, done) {
            self.lanes.agenda.add([job.lane]);
        }
    }

    fn forget_idle_lanes(&mut self) {
        let Self { lanes: Lanes { lanes, by_shard, .. }, window, .. } = self;
        lanes.retain(|&id, lane| {
            let is_idle = !lane.is_assigned && lane.unconfirmed == 0 && window.is_drained(id);
            if is_idle {
                by_shard.remove(&(lane.input, lane.shard.clone()));
                window.remove(id);
            }
            !is_idle
        });
    }

    pub(super) fn assign(&mut self, input: usize, shard: ShardId) {
        self.revoke(input, &shard);
        let id = self.lanes.add(input, shard.clone(), true);
        if self.lanes.are_transactional() {
            self.hold_back(input, &shard);
            self.lanes.open(id, input, shard);
        }
    }

    /// An end that the input reported before its shards changed no longer holds.
    fn expect_more(&mut self, input: usize) {
        self.inputs[input].has_ended &= self.outcome.has_failed();
    }

    /// Until its checkpoint is known, the shard must not be read.
    fn hold_back(&mut self, input: usize, shard: &ShardId) {
        if let Err(error) = self.inputs[input].consumer.pause_shard(shard) {
            self.fail(error);
        }
    }

    pub(super) fn begin_revoking(&mut self, input: usize, shard: &ShardId) {
        if let Some(id) = self.lanes.find(input, shard) {
            self.window.cut(id);
            self.lanes.lanes.entry(id).and_modify(|lane| lane.is_revoking = true);
            self.lanes.agenda.add([id]);
        }
    }

    pub(super) fn revoke(&mut self, input: usize, shard: &ShardId) {
        self.expect_more(input);
        self.inputs[input].not_due.retain(|message| message.shard_id() != shard);
        if let Some(id) = self.lanes.by_shard.remove(&(input, shard.clone())) {
            self.lanes.lanes.remove(&id);
            self.window.remove(id);
        }
    }

    pub(super) fn cut_lanes(&mut self, of: impl Fn(&Input) -> bool) {
        for (&id, _) in self.lanes.lanes.iter().filter(|(_, lane)| of(&self.inputs[lane.input])) {
            self.window.cut(id);
            self.lanes.agenda.add([id]);
        }
    }

    /// A lane's writes begin one after the other, and what is done meanwhile makes up the next.
    /// Returns when one that is being held back is due.
    pub(super) fn write_what_is_done(&mut self) -> Option<Instant> {
        let (now, pace, have_ended) = (Instant::now(), self.pace(), self.inputs.have_ended());
        let had_ended = std::mem::replace(&mut self.lanes.had_ended, have_ended);
        let looks_at_all = have_ended && !had_ended || now >= self.lanes.caught_up + CATCH_UP_EVERY;
        if looks_at_all {
            self.lanes.caught_up = now;
            self.lanes.agenda.add(self.lanes.lanes.keys().copied());
        }
        let (catches_up, is_rested) = (looks_at_all || have_ended, |wrote| wrote + pace <= now);
        let is_free = |lane: &Lane| !lane.is_writing && lane.unconfirmed < MOST_UNCONFIRMED_WRITES;
        while let Some(id) = self.lanes.agenda.next(is_rested) {
            // A lane that is busy is put on the agenda again by its next report.
            let Some(lane) = self.lanes.lanes.get_mut(&id).filter(|lane| is_free(lane)) else {
                continue;
            };
            if let Some(wrote) = lane.wrote.filter(|&wrote| !is_rested(wrote))
                && self.window.has_done(id)
            {
                self.lanes.agenda.postpone(id, wrote);
                continue;
            }
            let consumer = &self.inputs[lane.input].consumer;
            let is_idle = lane.unconfirmed == 0 && self.window.is_drained(id);
            let write = self.window.take_done(id).unwrap_or_default();
            let position = match write.messages.last() {
                Some(last) => Some(Cursor::after(last)),
                // A checkpoint that stayed before a gap would take the gap's trimming for a loss.
                None if is_idle && lane.open_task.is_some() && (catches_up || lane.is_revoking) => {
                    consumer
                        .position(&lane.shard)
                        .filter(|position| lane.checkpoint != Some(*position))
                }
                None => None,
            };
            if position.is_none() && lane.is_revoking && is_idle {
                consumer.hand_over(&lane.shard);
                continue;
            }
            let confirms = is_idle
                && lane.open_task.is_some()
                && now >= lane.wrote.unwrap_or(lane.added) + CONFIRM_EVERY;
            if position.is_none() && !confirms {
                continue;
            }
            lane.checkpoint = position.or(lane.checkpoint);
            (lane.is_writing, lane.unconfirmed) = (true, lane.unconfirmed + 1);
            lane.wrote = Some(now);
            self.lanes.writes += 1;
            let (input, policy, acker) = (lane.input, self.policy.clone(), consumer.acker());
            let writing = Writing { write, input, policy, acker };
            let written =
                write_out(self.lanes.sink.clone(), id, lane.open_task.take(), writing, position);
            self.lanes.tasks.spawn(written.in_current_span());
        }
        let catch_up =
            self.lanes.are_transactional().then(|| self.lanes.caught_up + CATCH_UP_EVERY);
        self.lanes.agenda.earliest().map(|wrote| wrote + pace).into_iter().chain(catch_up).min()
    }

    /// The least time between a lane's transactions. Without it, many lanes would keep the server busy
    /// with tiny ones.
    fn pace(&self) -> Duration {
        let may_grow = self.window.room() > 0 && !self.inputs.have_ended();
        let others = self.lanes.lanes.len().saturating_sub(1) as u32;
        let pace = if may_grow { LONGEST_PACE.min(PACE_PER_LANE * others) } else { Duration::ZERO };
        match self.lanes.are_transactional() {
            true if self.window.waits_for_handler() => pace.max(PACE_BEHIND_HANDLER),
            true => pace,
            false => Duration::ZERO,
        }
    }

    pub(super) fn take_report(&mut self, report: Report) {
        match report {
            Report::Sent { lane: id, open_task, confirming } => {
                self.lanes.tasks.spawn(confirming);
                self.lanes.agenda.add([id]);
                if let Some(lane) = self.lanes.lanes.get_mut(&id) {
                    (lane.open_task, lane.is_writing) = (open_task, false);
                }
            }
            Report::Written { lane: id, load, result } => {
                self.lanes.writes -= 1;
                self.window.written(load);
                self.lanes.agenda.add([id]);
                self.lanes.lanes.entry(id).and_modify(|lane| lane.unconfirmed -= 1);
                match result {
                    Ok(summary) => self.count(summary),
                    Err(Unwritten::Failed(error)) => self.recover(id, error),
                    Err(Unwritten::Batch(last, error)) => {
                        let lane = self.lanes.lanes.get(&id);
                        self.lanes
                            .singly
                            .extend(lane.map(|it| ((it.input, it.shard.clone()), last)));
                        self.recover(id, error.with_retryable(true));
                    }
                }
            }
            Report::Opened(id, Ok((open_task, checkpoint))) => {
                let Some(lane) = self.lanes.lanes.get_mut(&id) else { return };
                let (input, consumer) = (lane.input, &self.inputs[lane.input].consumer);
                if let Sink::Transactions(sink) = &*self.lanes.sink
                    && checkpoint.is_none()
                    && consumer.position(&lane.shard).is_some_and(|at| at.has_checkpoint)
                {
                    let error = sink.missing_checkpoint(input, &lane.shard);
                    return self.fail(error);
                }
                (lane.open_task, lane.checkpoint) = (Some(open_task), checkpoint);
                consumer.resume_at(&lane.shard, checkpoint);
                consumer.resume_shard(&lane.shard);
                self.lanes.agenda.add([id]);
                self.expect_more(input);
            }
            Report::Opened(id, Err(error)) => self.recover(id, error),
            Report::RetryDue(id) => {
                let Some(Lane { input, shard, is_revoking: false, .. }) = self.lanes.lanes.get(&id)
                else {
                    return;
                };
                if self.inputs[*input].consumer.position(shard).is_some() {
                    self.lanes.open(id, *input, shard.clone());
                }
            }
            Report::Panicked => {
                self.fail(Error::new(ErrorKind::Backend, "a backend panicked"));
                self.drain.cut_short();
            }
        }
    }

    /// Logs a loss, and keeps it for the end of the run. If the input starts again from its beginning,
    /// the shard's checkpoint is checked first, so that no output is repeated.
    pub(super) fn take_loss(&mut self, input: usize, error: Error) {
        self.outcome.lose(error.clone());
        if let Some((shard, loss)) = error.loss()
            && loss.rewinds()
            && self.lanes.are_transactional()
            && let Some(id) = self.lanes.find(input, shard)
        {
            let doubt = Error::new(ErrorKind::DataLoss, loss.to_string());
            self.recover(id, doubt.with_retryable(true));
        }
    }

    /// Drops the lane's work. Under exactly-once the shard then starts again from its checkpoint.
    fn recover(&mut self, id: LaneId, error: Error) {
        let Some(Lane { input, shard, is_revoking, .. }) = self.lanes.lanes.remove(&id) else {
            // The shard has moved on. Only a producer that has failed matters to the others.
            if !self.lanes.are_transactional() {
                self.fail(error);
            }
            return;
        };
        self.revoke(input, &shard);
        let is_shared = self.inputs[input].consumer.mode() == Mode::Balanced;
        if !self.lanes.are_transactional() || !is_in_doubt(&error, is_shared) {
            return self.fail(error);
        }
        tracing::info_span!("task", stream = %shard.stream(), shard = shard.index())
            .in_scope(|| report_reopening(&shard, &error, &self.reporter));
        self.hold_back(input, &shard);
        let id = self.lanes.add(input, shard.clone(), true);
        if is_revoking {
            return self.begin_revoking(input, &shard);
        }
        self.lanes.tasks.spawn(async move {
            tokio::time::sleep(PAUSE_BEFORE_REOPENING).await;
            Report::RetryDue(id)
        });
    }
}

async fn write_out(
    sink: Arc<Sink>,
    lane: LaneId,
    mut open_task: Option<OpenTask>,
    mut writing: Writing,
    position: Option<Cursor>,
) -> Report {
    let load = writing.write.load;
    let written = move |result| Report::Written { lane, load, result };
    let confirming: BoxFuture<'static, Report> = match (&*sink, &mut open_task) {
        (Sink::Transactions(_), Some(task)) => match writing.commit(task, position).await {
            Ok(summary) => Box::pin(async move { written(Ok(summary)) }),
            failed => return written(failed),
        },
        (Sink::Transactions(sink), None) => return written(Err(sink.fenced().into())),
        (Sink::Producers(producers), _) => match writing.send(producers).await {
            Ok(sent) => {
                let producers = producers.clone();
                Box::pin(async move {
                    written(writing.confirm(&producers, sent).await.map_err(Unwritten::Failed))
                })
            }
            Err(error) => return written(Err(error.into())),
        },
    };
    Report::Sent { lane, open_task, confirming }
}
