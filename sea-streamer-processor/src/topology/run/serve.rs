//! Runs all stages of one layout, until they end or have to stop.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures::future::join_all;
use sea_streamer_types::{
    Error, ErrorKind, Result, Status, Streamer,
    backend::Subscription,
    internal::{Backoff, HealthReporter, Session},
    traits::{Consumer, Producer},
};
use tokio::{sync::Semaphore, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    Run,
    catalog::Catalog,
    layout::{Layout, Origin, OriginKind},
    manifest::Manifest,
    owner, reading,
    shared::Instance,
    stage::Stage,
};
use crate::{
    stop::Stop,
    supervisor::{Drain, overdue},
    topology::{
        StateReader,
        context::DEAD_LETTERS,
        location::Owners,
        policy::Policy,
        program::Destinations,
        query::{Division, Holdings},
    },
};

/// Each restore holds a page of rows.
pub(super) const RESTORES_AT_ONCE: usize = 16;

impl Run {
    pub(super) async fn prepare(
        instance: Arc<Instance>,
        layout: Layout,
        manifest: Manifest,
        precedes_split: bool,
    ) -> Result<Self> {
        let Instance { application, graph, .. } = &*instance;
        let (mut session, mut repartition_identities) = (None, Vec::new());
        if let Some(server) = &layout.state_server {
            repartition_identities = layout.create_repartitions(&server.manifests()).await?;
            let options = server.task_options().health(&application.health);
            session = Some(Session::new(server.streamer.backend(), &server.name, options));
        }
        let destinations: Destinations =
            layout.destinations.iter().map(|(node, it)| (*node, it.stream.clone())).collect();
        let fill = |derivation| {
            let nodes = graph.nodes_of(&derivation);
            (derivation, graph.wire_only(destinations.clone(), |node| nodes.contains(&node)))
        };
        Ok(Self {
            session,
            repartition_identities,
            catalog: Catalog::of(graph),
            fills: graph.derivations().into_iter().map(fill).collect(),
            program: graph.wire(destinations),
            policy: Arc::new(policy(&instance, &layout, &manifest)),
            stages: layout.stages.iter().cloned().map(Stage::new).collect(),
            layout,
            manifest,
            restores: Semaphore::new(RESTORES_AT_ONCE),
            stop: CancellationToken::new(),
            globals_loaded: CancellationToken::new(),
            is_outdated: false.into(),
            precedes_split,
            has_met_old_placement: false.into(),
            has_met_other_placement: false.into(),
            instance,
        })
    }

    fn holdings(&self) -> Holdings {
        let mut stores = HashMap::new();
        for plan in self.stages.iter().map(|stage| &stage.plan) {
            let Origin { streamer, subscription: Subscription { group, member, .. }, .. } =
                &plan.origins[plan.lead];
            let shards = (0..plan.tasks).map(|index| plan.lead_shard(index)).collect();
            let division = Arc::new(Division {
                tasks: (0..plan.tasks).map(|index| plan.task_name(index)).collect(),
                owners: plan
                    .is_shared
                    .then(|| Owners::new(streamer.backend(), group, member, shards)),
            });
            stores.extend(plan.stores.iter().map(|(name, _)| (name.clone(), division.clone())));
        }
        let (disk, graph) = (self.disk.clone(), self.graph.clone());
        Holdings { disk, graph, stores, shown: Default::default(), held: Default::default() }
    }

    /// Returns the requests, if it has stopped for a run with more tasks.
    pub(super) async fn serve(
        self: &Arc<Self>,
        mut requests: Stop,
        reporter: &HealthReporter,
    ) -> Result<Option<Stop>> {
        *self.application.reader.0.lock() = Some(self.holdings());
        let _shown = Withdraw(self.application.reader.clone());
        let (mut helpers, mut stages) = (JoinSet::new(), JoinSet::new());
        // All consumers of stdin must exist before any of them receives.
        let (mut readings, mut backoff) = (Vec::new(), Backoff::new("opening an input"));
        for stage in &self.stages {
            for (origin, feed) in stage.plan.origins.iter().zip(&stage.feeds) {
                readings.push(loop {
                    match reading::open(self.clone(), origin.clone(), feed.clone()).await {
                        Err(error) if self.outlasts(&error) => tokio::select! {
                            biased;
                            () = requests.requested() => return Err(error),
                            () = backoff.pause_after(&error) => {}
                        },
                        opened => break opened?,
                    }
                });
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

        reporter.set(if self.precedes_split { Status::Restoring } else { Status::Ready });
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
                    reporter.set(if self.is_outdated.load(Relaxed) { Status::Restoring } else { Status::Stopped });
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
        let goes_on = is_clean && (self.precedes_split || self.is_outdated.load(Relaxed));
        if goes_on && !drain.was_requested() {
            return Ok(Some(drain.into_requests()));
        }
        let closed = drain.close(self.close(is_clean)).await;
        if is_drained { closed.map(|()| None) } else { Err(overdue("the last commits")) }
    }

    /// Ends the use of the queues and the outputs. After a failure, an output would only repeat that.
    async fn close(&self, is_clean: bool) -> Result<()> {
        let feeds = self.stages.iter().flat_map(|stage| &stage.feeds);
        let queues: Vec<_> =
            feeds.filter_map(|feed| feed.queue.get()).map(Consumer::close).collect();
        let outputs: Vec<_> = self.producers.values().map(Producer::close).collect();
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

fn policy(
    Instance { application, graph, .. }: &Instance,
    layout: &Layout,
    manifest: &Manifest,
) -> Policy {
    let output =
        |node| layout.destinations.get(&node).map(|it| (it.backend.clone(), it.stream.clone()));
    let mut servers = HashMap::new();
    for origin in layout.stages.iter().flat_map(|stage| &stage.origins) {
        let server = (origin.streamer.server(), origin.kind == OriginKind::Log);
        servers.extend(origin.subscription.streams.iter().map(|it| (it.clone(), server.clone())));
    }
    let copies =
        layout.repartitions().filter(|origin| graph.nodes[origin.nodes[0]].is_unrepeatable);
    Policy {
        on_failure: application.on_failure.clone(),
        skips: manifest.skips(),
        servers,
        unrepeatable: copies.map(|origin| origin.stream.clone()).collect(),
        outputs: (0..graph.nodes.len()).map(output).collect(),
        dead_letters: output(DEAD_LETTERS).map(|(backend, _)| backend),
        state: layout.state_server.as_ref().map(|server| server.streamer.backend()),
    }
}
