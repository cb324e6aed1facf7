//! The loop: receive, call the handler, write, acknowledge.

mod agenda;
mod call;
mod inputs;
mod lanes;
mod shards;

use std::{pin::Pin, sync::Arc, time::Duration};

use call::{Calls, Worked};
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use inputs::Inputs;
use lanes::Lanes;
use sea_streamer_types::{
    ConsumerOptions, Error, ErrorKind, Event, Result, Status,
    internal::{HealthReporter, watch_run},
    telemetry::{IN_FLIGHT, Level},
};
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use crate::{
    Processor, Summary,
    attempt::Caller,
    meters::Meters,
    plan::Plan,
    policy::Policy,
    settings::Settings,
    sink::Sink,
    stop::Stop,
    supervisor::{Drain, Outcome, overdue, skip_bad_line},
    window::Window,
    worker::Worker,
};

/// How long handlers that never wait may run before writes, inputs and signals get their turn.
const TIME_SLICE: Duration = Duration::from_millis(1);

struct Engine {
    settings: Settings,
    policy: Arc<Policy>,
    inputs: Inputs,
    lanes: Lanes,
    window: Window,
    summary: Summary,
    meters: Meters,
    in_flight: Level,
    reporter: HealthReporter,
    drain: Drain,
    outcome: Outcome,
}

/// `employ` decides where the handler's calls run.
pub(crate) async fn run<H, W: Worker>(
    processor: Processor,
    handler: H,
    employ: impl FnOnce(Caller<H>) -> Result<W>,
) -> Result<Summary> {
    let identity = crate::identity(&processor.inputs);
    watch_run(processor.health.clone(), identity, start_and_serve(processor, handler, employ)).await
}

async fn start_and_serve<H, W: Worker>(
    mut processor: Processor,
    handler: H,
    employ: impl FnOnce(Caller<H>) -> Result<W>,
) -> Result<Summary> {
    let reporter = HealthReporter::owner(&processor.health);
    processor.options = processor.options.health(&processor.health);
    let starting = async {
        let plan = Plan::make(&processor).await?;
        plan.check_guarantee().await?;
        plan.create_retry_streams().await?;
        Ok::<_, Error>((Sink::open(&plan, &processor.health).await?, plan))
    };
    let Some(started) =
        processor.shutdown.clone().unwrap_or_default().run_until_cancelled(starting).await
    else {
        return Ok(Summary::default());
    };
    let (sink, plan) = started?;
    // From here a shutdown waits its turn, or it could end a member that never leaves its group.
    let stop = Stop::new(processor.shutdown)?;
    let inputs = Inputs::subscribe(&plan, &processor.options, false).await?;

    let settings = processor.settings;
    let caller = Caller { handler, settings: settings.clone(), policy: plan.policy.clone() };
    let group = plan.groups();
    let span = tracing::info_span!("processor", group);
    let worker = span.in_scope(|| employ(caller))?;
    reporter.set(Status::Ready);
    let mut engine = Engine {
        meters: Meters::new(&group),
        in_flight: IN_FLIGHT.level(&[("group", &group)]),
        reporter,
        window: Window::new(&settings, matches!(sink, Sink::Transactions(_))),
        lanes: Lanes::new(Arc::new(sink)),
        drain: Drain::new(stop, settings.drain_timeout),
        settings,
        policy: plan.policy.clone(),
        inputs,
        summary: Summary::default(),
        outcome: Outcome::default(),
    };
    engine.serve(&worker).instrument(span.clone()).await;
    if let Err(error) =
        engine.finish_retries(&plan, &processor.options, &worker).instrument(span).await
    {
        engine.outcome.fail(error);
    }
    drop(worker);
    engine.reporter.set(Status::Stopped);
    engine.close(plan.outputs.len()).await
}

impl Engine {
    /// When the inputs have ended, reads the retry streams to their ends until nothing more is put off.
    async fn finish_retries(
        &mut self,
        plan: &Plan,
        options: &ConsumerOptions,
        worker: &impl Worker,
    ) -> Result<()> {
        let mut postponed = None;
        while !self.policy.delays.is_empty()
            && !self.drain.has_begun()
            && !self.outcome.has_failed()
            && postponed.replace(self.summary.postponed) != Some(self.summary.postponed)
        {
            self.inputs.close().await?;
            self.lanes.by_shard.clear();
            std::mem::take(&mut self.lanes.lanes).into_keys().for_each(|id| self.window.remove(id));
            self.inputs = Inputs::subscribe(plan, options, true).await?;
            self.serve(worker).await;
        }
        Ok(())
    }

    /// Returns when the next is due.
    fn receive_due_retries(&mut self) -> Option<Instant> {
        while !self.policy.delays.is_empty() {
            match self.inputs.take_due(self.window.room()) {
                Ok((input, messages)) => self.receive(input, messages),
                Err(wait) => return Some(Instant::now() + wait?),
            }
        }
        None
    }

    async fn serve(&mut self, worker: &impl Worker) {
        let calls = Calls { worker, meters: self.meters.clone(), ended: None.into() };
        let (mut running, mut spare) = (FuturesUnordered::new(), None);
        loop {
            let retry_due = self.receive_due_retries();
            // The clock is read once for each call, and serves both the time slice and the metric.
            let mut now = Instant::now();
            let (slice_end, mut batch_due, mut is_cut_short) = (now + TIME_SLICE, None, false);
            loop {
                if running.len() < worker.capacity() && self.may_start(running.len()) {
                    match self.window.start(self.window.room() > 0 && !self.inputs.have_ended()) {
                        Ok(job) => {
                            // Most calls never wait, and so can all run in the same box.
                            let id = job.0;
                            let call =
                                calls.make(self.lanes.input_of(id.lane), job, (now, slice_end));
                            let mut boxed = match spare.take() {
                                Some(mut boxed) => {
                                    Pin::set(&mut boxed, call);
                                    boxed
                                }
                                None => Box::pin(call),
                            };
                            let worked = boxed.as_mut().now_or_never();
                            let streak = calls.ended.lock().take();
                            if streak.is_some_and(|streak| self.window.take_back(id, streak)) {
                                self.lanes.agenda.add([id.lane]);
                            }
                            now = match worked {
                                Some(worked) => {
                                    spare = Some(boxed);
                                    self.finish_job(worked)
                                }
                                None => {
                                    running.push(boxed);
                                    Instant::now()
                                }
                            };
                            is_cut_short = now >= slice_end;
                            if is_cut_short { break } else { continue }
                        }
                        Err(due) => batch_due = due,
                    }
                }
                match (now < slice_end).then(|| running.next().now_or_never()) {
                    Some(Some(Some(worked))) => now = self.finish_job(worked),
                    _ => break,
                }
            }
            self.in_flight.set(self.window.in_flight() as u64);
            let write_due = self.write_what_is_done();
            if self.inputs.have_ended()
                && self.window.in_flight() == 0
                && self.lanes.are_idle(self.drain.has_begun())
            {
                return;
            }

            tokio::task::consume_budget().await;
            let (room, work_queue_capacity) =
                (self.window.room(), self.work_queue_capacity(worker));
            let wake_at = [batch_due, write_due, retry_due].into_iter().flatten().min();
            tokio::select! {
                biased;
                () = self.drain.changed() => self.stop_receiving(),
                Some(report) = self.lanes.next_report() => self.take_report(report),
                (input, event) = self.inputs.next_event(room, work_queue_capacity) => self.take_event(input, event),
                Some(worked) = running.next() => { self.finish_job(worked); }
                () = sleep_until(wake_at.unwrap_or(slice_end)), if wake_at.is_some() => {}
                () = tokio::task::yield_now(), if is_cut_short => {}
            }
            if self.drain.is_overdue() {
                let undone = format!("{} message(s) were done", self.window.in_flight());
                return self.outcome.fail(overdue(undone));
            }
        }
    }

    /// A backlog of output holds jobs back, unless only another job can get it moving.
    fn may_start(&self, running: usize) -> bool {
        !self.window.has_output_backlog() || running == 0 && !self.lanes.are_writing()
    }

    /// How much to take from a work queue: other workers could be doing what waits here.
    fn work_queue_capacity(&self, worker: &impl Worker) -> usize {
        let per_call = self.settings.batching.map_or(1, |(max, _)| max);
        worker.capacity().saturating_mul(per_call).saturating_sub(self.window.unfinished())
    }

    /// Returns the time.
    fn finish_job(&mut self, (job, began, result): Worked) -> Instant {
        let now = Instant::now();
        self.meters.handler_time.record(now - began);
        match result {
            Ok(done) => self.finish(job, done),
            Err(error) if self.window.fail(job) => self.fail(error),
            // Its shard has moved on, so the failure is the next owner's to meet.
            Err(_) => {}
        }
        now
    }

    fn take_event(&mut self, input: usize, event: Result<Option<Event>>) {
        match event {
            Ok(Some(Event::Messages(messages))) if self.policy.is_retry(input) => {
                self.inputs[input]
                    .not_due
                    .extend(messages.into_iter().filter(|_| !self.drain.has_begun()));
            }
            Ok(Some(Event::Messages(messages))) => self.receive(input, messages),
            Ok(Some(Event::Assigned(shard))) if !self.drain.has_begun() => {
                self.assign(input, shard)
            }
            Ok(Some(Event::Revoking(shard))) => self.begin_revoking(input, &shard),
            Ok(Some(Event::Revoked(shard))) => self.revoke(input, &shard),
            Ok(Some(_)) => {}
            Ok(None) => self.inputs[input].has_ended = true,
            Err(error) if error.kind() == ErrorKind::DataLoss => self.take_loss(input, error),
            Err(error) => match skip_bad_line(error, &self.policy.on_failure) {
                Ok(skipped) => self.count(skipped),
                Err(error) => {
                    self.inputs[input].has_ended = true;
                    self.outcome.fail(error);
                    // What came before a bad line is still good, however long it takes.
                    self.stop_receiving();
                }
            },
        }
    }

    fn count(&mut self, done: Summary) {
        self.summary += done;
        self.meters.count(done);
    }

    /// What cannot be read again is still finished, and the rest only if it has begun.
    fn stop_receiving(&mut self) {
        self.reporter.set(Status::Stopped);
        self.inputs.stop();
        self.cut_lanes(|input| input.is_resumable);
    }

    fn fail(&mut self, error: Error) {
        self.outcome.fail(error);
        self.drain.begin();
        self.stop_receiving();
        self.cut_lanes(|_| true);
        self.inputs.abandon();
    }

    async fn close(self, outputs: usize) -> Result<Summary> {
        let Self { mut inputs, lanes, summary, drain, outcome, .. } = self;
        let closing = async {
            let (outputs, inputs) = tokio::join!(lanes.close(), inputs.close());
            outputs.and(inputs)
        };
        outcome.into_result(drain.close(closing).await, outputs).map(|()| summary)
    }
}
