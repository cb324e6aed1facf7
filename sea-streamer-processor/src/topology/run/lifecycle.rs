//! An application from its start to its end: one run, and another whenever its inputs have grown.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sea_streamer_types::{
    ErrorKind, Position, ProducerOptions, Result, Status, Streamer,
    backend::off_runtime,
    internal::{Backoff, HealthReporter, Threads, watch_run},
};
use tokio::time::Instant;
use tracing::Instrument;

use super::{
    Application, Run,
    connections::Connections,
    division::overtaken,
    growth,
    layout::Layout,
    manifest::{Manifest, Manifests, PATIENCE, may_pass},
    placement::lower_to_oldest,
    shared::Instance,
    upgrade::purge_stages,
    value_check::check_values,
};
use crate::{
    Summary,
    meters::Meters,
    stop::Stop,
    topology::{context::DEAD_LETTERS, state::Disk},
    worker::cores,
};

/// Tasks beyond these wait their turn. A function that blocks holds a thread, so there are more than cores.
const LEAST_THREADS: usize = 8;

impl Application {
    /// Runs until all sources have ended, or a shutdown has committed what was under way.
    ///
    /// # Errors
    /// - At start-up: a mistake in the topology, a bad URL, a server that refuses, a guarantee that cannot
    ///   be kept, or stored state that this topology would misread.
    /// - A record fails and the [policy](Self::on_failure) is to stop, or a server fails for good.
    /// - [`DataLoss`](sea_streamer_types::ErrorKind::DataLoss), at the end, if unread messages were lost, or
    ///   a store has missed some.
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

    /// Tells whether this topology could take over the application's state, and changes nothing. The
    /// application may be running. It reads every stored value, and returns a line for each change that
    /// a start would make.
    ///
    /// # Errors
    /// The one that [`run`](Self::run) would be refused with, or a source does not exist.
    ///
    /// # Cancel safety
    /// Safe.
    pub async fn check(mut self) -> Result<Vec<String>> {
        let graph = self.topology.checked()?;
        let connections = Connections::make(&graph, &mut self).await?;
        let manifests = connections.state_server.as_ref().map(|server| server.manifests());
        let stored = match &manifests {
            Some(manifests) => manifests.read().await?.unwrap_or_default(),
            None => Manifest::default(),
        };
        let counts = connections.counts(false).await?;
        let layout =
            |may_grow| Layout::make(&graph, &self, &connections, &counts, &stored, may_grow);
        let (old, new) = (layout(false).await?, layout(true).await?);
        let Some(manifests) = manifests else { return Ok(Vec::new()) };
        let (_, mut changes) = stored.clone().admit(&graph, &old, &manifests.group)?;
        check_values(&manifests, &stored, &graph, &old, |_| true).await?;
        changes.extend(
            growth::plan(&old, &new)?.map(|_| "the tasks are split, for more shards".to_owned()),
        );
        Ok(changes)
    }
}

impl Instance {
    async fn start(mut application: Application) -> Result<Self> {
        let graph = Arc::new(application.topology.checked()?);
        let connections = Connections::make(&graph, &mut application).await?;
        connections.counts(true).await?;
        let has_globals = connections.sources.iter().any(|source| source.is_global());
        let mut producers = BTreeMap::new();
        for (node, streamer, is_with_state) in &connections.outputs {
            // This also finds a bad name or shard count before any input is taken.
            let producer =
                streamer.url_producer(ProducerOptions::new().health(&application.health)).await?;
            // Global tables are read outside any transaction.
            if !is_with_state || *node == DEAD_LETTERS && has_globals {
                producers.insert(*node, producer);
            }
        }
        let directory =
            connections.state_server.as_ref().map(|server| application.directory(&server.name));
        let cache = application.state_cache;
        let disk = off_runtime(move || match directory {
            Some(directory) => Disk::in_directory(&directory, cache),
            None => Disk::temporary(cache),
        });
        Ok(Self {
            disk: disk.await?,
            meters: Meters::new(application.label()),
            threads: Threads::new("sea-streamer-task", LEAST_THREADS.max(2 * cores()))?,
            application,
            graph,
            connections,
            producers,
            summary: Mutex::default(),
            outcome: Mutex::default(),
            has_run: false.into(),
        })
    }

    /// Records this topology in the manifest. Returns that, with the layout unless the tasks must first be split.
    async fn admit(&self, manifests: &Manifests) -> Result<(Manifest, Option<Layout>)> {
        let stored = manifests.read().await?.unwrap_or_default();
        if stored.is_being_split() && !stored.is_being_reset {
            return Ok((stored, None));
        }
        let counts = self.connections.counts(true).await?;
        let (mut old, mut oldest) = (self.layout(&counts, &stored, false).await?, counts.clone());
        lower_to_oldest(&mut oldest, &old, &stored).await?;
        if oldest != counts {
            old = self.layout(&oldest, &stored, false).await?;
        }
        let (mut manifest, changes) = stored.clone().admit(&self.graph, &old, &manifests.group)?;
        if manifest != stored {
            let fingerprint =
                |it: &Manifest, name: &str| it.values.get(name).map(|values| values.fingerprint);
            let is_new = |name: &str| fingerprint(&manifest, name) != fingerprint(&stored, name);
            check_values(manifests, &stored, &self.graph, &old, is_new).await?;
            let record = |now: &mut Option<Manifest>| {
                let found = now.clone().unwrap_or_default();
                if found.generation != stored.generation {
                    return Ok(None);
                }
                let is_news = found.parts != stored.parts;
                match found.admit(&self.graph, &old, &manifests.group) {
                    // An instance that has started meanwhile may have found other numbers of shards.
                    Err(_) if is_news => Ok(None),
                    admitted => Ok(Some(now.insert(admitted?.0).clone())),
                }
            };
            manifest = manifests.update(record).await?.ok_or_else(overtaken)?;
            changes.iter().for_each(|change| tracing::warn!("{change}"));
        }
        purge_stages(manifests, &manifest).await?;
        let has_grown = match self.layout(&counts, &manifest, true).await {
            Ok(new) => new.parts() != old.parts(),
            // Only some of the joined inputs have, so far.
            Err(error) if error.kind() == ErrorKind::Config => true,
            Err(error) => return Err(error),
        };
        let may_run = !has_grown && manifest.growth.is_none();
        Ok((manifest, may_run.then_some(old)))
    }

    /// Gives up on a server after `patience`.
    async fn next_run(
        self: &Arc<Self>,
        reporter: &HealthReporter,
        patience: Duration,
    ) -> Result<Run> {
        let Some(manifests) =
            self.connections.state_server.as_ref().map(|server| server.manifests())
        else {
            let (counts, manifest) = (self.connections.counts(true).await?, Manifest::default());
            return Run::prepare(
                self.clone(),
                self.layout(&counts, &manifest, true).await?,
                manifest,
                false,
            )
            .await;
        };
        let (mut since, mut backoff) = (Instant::now(), Backoff::new("preparing the tasks"));
        loop {
            let prepared = match self.admit(&manifests).await {
                Ok((manifest, Some(layout))) => {
                    layout.warn_if_idle_is_short(self.application.idle);
                    Run::prepare(self.clone(), layout, manifest, false).await.map(Some)
                }
                Ok((manifest, None)) => {
                    reporter.set(Status::Restoring);
                    let split =
                        Box::pin(growth::take_part(self, &manifests, manifest, reporter)).await;
                    since = Instant::now();
                    split.map(|()| None)
                }
                Err(error) => Err(error),
            };
            match prepared {
                Ok(Some(run)) => return Ok(run),
                Ok(None) => {}
                Err(error)
                    if may_pass(&error)
                        && since.elapsed() < patience
                        && !self.outcome.lock().has_failed() =>
                {
                    backoff.pause_after(&error).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn serve(self: &Arc<Self>, reporter: &HealthReporter) -> Result<()> {
        let (mut requests, mut patience) =
            (Stop::new(self.application.shutdown.clone())?, PATIENCE);
        loop {
            let run = tokio::select! {
                biased;
                () = requests.requested() => return Ok(()),
                run = Box::pin(self.next_run(reporter, patience)) => Arc::new(run?),
            };
            let Some(further) = run.serve(requests, reporter).await? else { return Ok(()) };
            (requests, patience) = (further, Duration::MAX);
            self.has_run.store(true, std::sync::atomic::Ordering::Relaxed);
        }
    }
}

async fn run(application: Application) -> Result<Summary> {
    let (shutdown, reporter) =
        (application.shutdown.clone(), HealthReporter::owner(&application.health));
    let Some(started) =
        shutdown.unwrap_or_default().run_until_cancelled(Instance::start(application)).await
    else {
        return Ok(Summary::default());
    };
    let instance = Arc::new(started?);
    let span = tracing::info_span!("application", group = instance.application.label());
    let served = instance.serve(&reporter).instrument(span).await;
    reporter.set(Status::Stopped);

    let (summary, outcome) =
        (*instance.summary.lock(), std::mem::take(&mut *instance.outcome.lock()));
    let (outputs, is_kept) =
        (instance.connections.outputs.len(), instance.connections.state_server.is_some());
    instance.producers.values().for_each(|producer| _ = producer.clear_failure());
    let closed = off_runtime(move || if is_kept { instance.disk.sync() } else { Ok(()) }).await;
    outcome.into_result(served.and(closed), outputs).map(|()| summary)
}
