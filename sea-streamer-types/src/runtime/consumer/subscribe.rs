//! Starts a consumer, and returns only when no later message can be missed.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    Consumer, ConsumerOptions,
    claims::Claims,
    driver::{self, Driver},
    queue_driver::QueueDriver,
    shard_driver::ShardDriver,
    state::{Shared, Tracking},
    watch::Watch,
};
use crate::{
    Capability, Error, Mode, Result, ShardId, Status, StreamName,
    backend::{Backend, Subscription},
    model::url::PRODUCER_OPTIONS,
    runtime::health::HealthReporter,
    runtime::retry::retry_for,
    telemetry::Traffic,
};

/// Longer than a Kafka group takes to form, or to drop a dead member at our default lease.
const PATIENCE_FOR_START: Duration = Duration::from_secs(30);

impl Consumer {
    pub(crate) async fn open(
        backend: Arc<dyn Backend>,
        streams: Vec<StreamName>,
        options: ConsumerOptions,
    ) -> Result<Self> {
        let url = backend.address().url();
        let options = options.overridden_by(url)?;
        url.warn_of_ignored(PRODUCER_OPTIONS, "producers");
        let subscription = options.subscription(&*backend, streams)?;

        let guarantee = url.option::<String>("guarantee")?;
        if guarantee.is_some_and(|g| !g.eq_ignore_ascii_case("at-least-once")) && !options.mirror {
            let message = "a plain consumer is at-least-once; for another guarantee=, use a Processor or a relay";
            return Err(Error::config(message));
        }

        let (server, stream) = (backend.address().server(), subscription.label());
        let span = tracing::info_span!(parent: None, "consumer", server, stream, group = subscription.group);
        Self::start(backend, subscription, options).instrument(span).await
    }

    async fn start(
        backend: Arc<dyn Backend>,
        subscription: Subscription,
        options: ConsumerOptions,
    ) -> Result<Self> {
        let starting = HealthReporter::owner(&options.health);
        let can = backend.capabilities();
        let reads_shards = can.has(Capability::Replay) && !subscription.work_queue;
        let tracking = match subscription.mode {
            _ if !reads_shards && can.has(Capability::Acknowledgements) => {
                Tracking::Claims(Claims::new(true))
            }
            Mode::RealTime => Tracking::Nothing,
            _ if !reads_shards && can.has(Capability::Sessions) => {
                Tracking::Claims(Claims::new(true))
            }
            _ if reads_shards => Tracking::Positions,
            _ if can.has(Capability::WorkQueue) => Tracking::Claims(Claims::new(false)),
            _ => Tracking::Nothing,
        };
        let traffic = Traffic::received(backend.address().server(), &subscription.group);
        let shared = Arc::new(Shared::new(&options, tracking, reads_shards, traffic));
        let (mut one_way_source, mut work_queue) = (None, None);
        let (driver, unstored): (Box<dyn Driver>, _) = if reads_shards {
            let (driver, unstored) =
                ShardDriver::start(&backend, &shared, &subscription, &options).await?;
            (Box::new(driver), unstored)
        } else {
            let driver = QueueDriver::start(&backend, &shared, &subscription, &options).await?;
            one_way_source = (!can.has(Capability::Replay)).then(|| driver.queue.clone());
            work_queue = can.has(Capability::Replay).then(|| driver.queue.clone());
            (Box::new(driver), Vec::new())
        };

        let (requests, inbox) = mpsc::channel(1);
        let watch = Watch {
            backend: backend.clone(),
            shared: shared.clone(),
            subscription: subscription.clone(),
            assumed: options.shards,
        };
        let reporter = HealthReporter::owner(&options.health);
        reporter.set(shared.lock().failure.clone().map_or(Status::Ready, Status::Failed));
        *shared.reporter.lock() = Some(reporter);
        let consumer = Self {
            is_mirror: options.mirror,
            _watch: AbortOnDropHandle::new(tokio::spawn(watch.run().in_current_span())),
            closed: tokio::spawn(
                driver::run(driver, shared.clone(), options, inbox).in_current_span(),
            )
            .map(|ended| ended.unwrap_or_else(|_| Err(super::stopped())))
            .boxed()
            .shared(),
            turn: Default::default(),
            shared,
            requests,
            backend,
            subscription,
            one_way_source,
            work_queue,
        };
        consumer.await_stored_start(&unstored).await?;
        drop(starting);
        Ok(consumer)
    }

    /// Only a shard's owner stores its start, so two new members cannot overwrite each other's.
    async fn await_stored_start(&self, shards: &[ShardId]) -> Result<()> {
        let group = &self.subscription.group;
        let began = Instant::now();
        let mut pause = Duration::from_millis(2);
        while !shards.is_empty() {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(50));
            if let Some(error) = self.shared.lock().failure.clone() {
                return Err(error);
            }
            let stored = || self.backend.positions(group, shards);
            if retry_for("joining", PATIENCE_FOR_START, stored).await?.iter().all(Option::is_some) {
                break;
            }
            if began.elapsed() >= PATIENCE_FOR_START {
                tracing::warn!(
                    "group {group:?} has not stored a start for every shard, because other members \
                     own them; if all members stop before it has, from= applies again"
                );
                break;
            }
        }
        Ok(())
    }
}
