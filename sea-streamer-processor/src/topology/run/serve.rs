//! An application's run, from its start to its end.

use std::{collections::HashMap, sync::Arc};

use futures::future::join_all;
use parking_lot::Mutex;
use sea_streamer_types::{
    Error, ErrorKind, Position, Result, Status, Streamer,
    backend::off_runtime,
    internal::{HealthReporter, Session, Threads, watch_run},
    traits::{Consumer, Producer},
};
use tokio::{sync::Semaphore, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    Application, Run, connections::Connections, layout::Layout, owner, reading, stage::Stage,
    upgrade,
};
use crate::{
    Summary,
    meters::Meters,
    stop::Stop,
    supervisor::{Drain, overdue},
    topology::{StateReader, query::Holdings, state::Disk},
    worker::cores,
};

/// Tasks beyond these wait their turn. A function that blocks holds a thread, so there are more than cores.
const LEAST_THREADS: usize = 8;

/// Each restore holds a page of rows.
const RESTORES_AT_ONCE: usize = 16;

impl Application {
    /// Runs until all sources have ended, or a shutdown has committed what was under way.
    ///
    /// # Errors
    /// - At start-up: a mistake in the topology, a bad URL, a server that refuses, a guarantee that cannot
    ///   be kept, or stored state that this topology would misread.
    /// - A message does not decode, a step fails, a function panics, or a server fails for good.
    /// - [`DataLoss`](sea_streamer_types::ErrorKind::DataLoss), at the end, if unread messages were lost.
    /// - The state is missing from its server, or a source has been replaced or rolled back.
    ///
    /// # Cancel safety
    /// Dropping the future is like a crash: the guarantee holds.
    pub async fn run(self) -> Result<Summary> {
        let identity = crate::identity(&self.topology.source_urls());
        watch_run(self.health.clone(), identity, run(self)).await
    }

    /// Deletes all state, and moves the sources to `position`. Stop every instance first.
    ///
    /// # Errors
    /// As for [`Processor::reset`](crate::Processor::reset).
    ///
    /// # Cancel safety
    /// If it is cancelled or fails, call it again.
    pub async fn reset(mut self, position: Position) -> Result<()> {
        let graph = self.topology.checked()?;
        let connections = Connections::make(&graph, &mut self).await?;
        let state_server = connections
            .state_server
            .as_ref()
            .map(|state_server| (&state_server.streamer, state_server.task_options()));
        let inputs = connections.sources.iter().filter(|source| !source.is_global());
        let inputs: Vec<_> =
            inputs.map(|source| (source.streamer.clone(), source.subscription.clone())).collect();
        crate::reset::reset(&inputs, state_server, position).await
    }
}

impl Run {
    async fn prepare(mut application: Application) -> Result<Self> {
        let graph = application.topology.checked()?;
        let mut layout = Layout::make(&graph, &mut application).await?;
        layout.warn_if_idle_is_short(application.idle);
        upgrade::check_and_record(&layout).await?;
        let repartition_identities = layout.create_repartitions().await?;
        let (directory, cache) = (
            layout
                .state_server
                .as_ref()
                .map(|state_server| application.directory(&state_server.name)),
            application.state_cache,
        );
        let disk = off_runtime(move || match directory {
            Some(directory) => Disk::in_directory(&directory, cache),
            None => Disk::temporary(cache),
        });
        let destinations = layout
            .destinations
            .iter()
            .map(|(node, destination)| (*node, destination.stream.clone()));
        let session = layout.state_server.as_ref().map(|state_server| {
            let options = state_server.task_options().health(&application.health);
            Session::new(state_server.streamer.backend(), &state_server.name, options)
        });
        Ok(Self {
            session,
            meters: Meters::new(application.label()),
            program: graph.wire(destinations.collect()),
            disk: disk.await?,
            stages: std::mem::take(&mut layout.stages).into_iter().map(Stage::new).collect(),
            application,
            layout,
            repartition_identities,
            threads: Threads::new("sea-streamer-task", LEAST_THREADS.max(2 * cores()))?,
            restores: Semaphore::new(RESTORES_AT_ONCE),
            stop: CancellationToken::new(),
            globals_loaded: CancellationToken::new(),
            summary: Mutex::default(),
            outcome: Mutex::default(),
        })
    }

    fn holdings(&self) -> Holdings {
        let mut stores = HashMap::new();
        for plan in self.stages.iter().map(|stage| &stage.plan) {
            let tasks: Vec<_> = (0..plan.tasks).map(|index| plan.task_name(index)).collect();
            stores.extend(plan.stores.iter().map(|(name, _)| (name.clone(), tasks.clone())));
        }
        Holdings { disk: self.disk.clone(), stores, tasks: Default::default() }
    }

    async fn serve(self: &Arc<Self>, requests: Stop, reporter: &HealthReporter) -> Result<()> {
        let (mut helpers, mut stages) = (JoinSet::new(), JoinSet::new());
        // All consumers of stdin must exist before any of them receives.
        let mut readings = Vec::new();
        for stage in &self.stages {
            for (origin, feed) in stage.plan.origins.iter().zip(&stage.feeds) {
                readings.push(reading::open(self.clone(), origin.clone(), feed.clone()).await?);
            }
        }
        readings.into_iter().for_each(|reading| _ = helpers.spawn(reading.in_current_span()));
        for (number, stage) in self.stages.iter().enumerate() {
            let set = if stage.plan.is_global { &mut helpers } else { &mut stages };
            set.spawn(
                owner::serve(self.clone(), number, HealthReporter::owner(&self.application.health))
                    .in_current_span(),
            );
        }
        if !self.stages.iter().any(|stage| stage.plan.is_global) {
            self.globals_loaded.cancel();
        }

        reporter.set(Status::Ready);
        let mut drain = Drain::new(requests, self.application.drain_timeout);
        let is_drained = loop {
            let ended = tokio::select! {
                biased;
                Some(ended) = helpers.join_next() => ended,
                ended = stages.join_next() => match ended {
                    Some(ended) => ended,
                    None => break true,
                },
                () = drain.changed() => match drain.is_overdue() {
                    true => break false,
                    false => {
                        self.stop.cancel();
                        reporter.set(Status::Stopped);
                        continue;
                    }
                },
                () = self.stop.cancelled(), if !drain.has_begun() => {
                    drain.begin();
                    reporter.set(Status::Stopped);
                    continue;
                }
            };
            if let Err(error) =
                ended.unwrap_or_else(|_| Err(Error::new(ErrorKind::Backend, "a backend panicked")))
            {
                self.fail(error);
            }
        };
        tokio::join!(helpers.shutdown(), stages.shutdown());
        let is_clean = is_drained && !self.outcome.lock().has_failed();
        if !is_clean {
            drain.cut_short();
        }
        let closed = drain.close(self.close(is_clean)).await;
        if is_drained { closed } else { Err(overdue("the last commits")) }
    }

    /// Ends the use of the queues and the outputs. After a failure, an output would only repeat that.
    async fn close(&self, is_clean: bool) -> Result<()> {
        let feeds = self.stages.iter().flat_map(|stage| &stage.feeds);
        let queues: Vec<_> =
            feeds.filter_map(|feed| feed.queue.get()).map(Consumer::close).collect();
        let outputs: Vec<_> = self.layout.producers().map(Producer::close).collect();
        let (outputs, queues) = tokio::join!(join_all(outputs), join_all(queues));
        outputs.into_iter().filter(|_| is_clean).chain(queues).collect()
    }
}

/// Takes the state away from its readers however the run ends.
struct Withdraw(StateReader);

impl Drop for Withdraw {
    fn drop(&mut self) {
        let holdings = self.0.0.lock().take();
        drop(holdings);
    }
}

async fn run(application: Application) -> Result<Summary> {
    let (shutdown, reporter) =
        (application.shutdown.clone(), HealthReporter::owner(&application.health));
    let Some(prepared) =
        shutdown.clone().unwrap_or_default().run_until_cancelled(Run::prepare(application)).await
    else {
        return Ok(Summary::default());
    };
    let run = Arc::new(prepared?);
    *run.application.reader.0.lock() = Some(run.holdings());
    let shown = Withdraw(run.application.reader.clone());
    let span = tracing::info_span!("application", group = run.application.label());
    let served = run.serve(Stop::new(shutdown)?, &reporter).instrument(span).await;
    reporter.set(Status::Stopped);
    drop(shown);

    let (summary, outcome) = (*run.summary.lock(), std::mem::take(&mut *run.outcome.lock()));
    let outputs = run.layout.outputs;
    run.layout.producers().for_each(|producer| _ = producer.clear_failure());
    let closed =
        off_runtime(
            move || if run.layout.state_server.is_some() { run.disk.sync() } else { Ok(()) },
        )
        .await;
    outcome.into_result(served.and(closed), outputs).map(|()| summary)
}
