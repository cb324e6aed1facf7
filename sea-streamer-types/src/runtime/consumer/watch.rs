//! Measures a consumer from outside its reading, so that lag keeps showing while the program is stuck.

use std::{collections::HashMap, sync::Arc, time::Duration};

use metrics::Histogram;
use tokio::time::{Instant, sleep};

use super::state::Shared;
use crate::{
    Capability, Result, ShardId, Status,
    backend::{Backend, Subscription},
    runtime::admin::lags,
    runtime::health::HealthReporter,
    telemetry::{self, Level},
};

const SAMPLE_EVERY: Duration = Duration::from_secs(1);
const PROBE_EVERY: Duration = Duration::from_secs(5);
/// With very many shards, probes grow rarer.
const PAUSE_PER_SHARD: Duration = Duration::from_millis(5);

pub(super) fn commit_time(backend: &dyn Backend, subscription: &Subscription) -> Histogram {
    let (server, group) = (backend.address().server(), subscription.group.as_str());
    telemetry::COMMIT_TIME.histogram(&[("server", server), ("group", group), ("kind", "positions")])
}

pub(super) struct Watch {
    pub(super) backend: Arc<dyn Backend>,
    pub(super) shared: Arc<Shared>,
    pub(super) subscription: Subscription,
    /// The user's `shards=`.
    pub(super) assumed: Option<u32>,
}

impl Watch {
    /// Goes on until it is dropped.
    pub(super) async fn run(self) {
        tokio::join!(self.sample(), self.probe());
    }

    async fn sample(&self) {
        let (server, streams) = (self.backend.address().server(), self.subscription.label());
        let labels =
            [("server", server), ("stream", &streams), ("group", &self.subscription.group)];
        let levels =
            [telemetry::PREFETCHED, telemetry::UNACKED].map(|metric| metric.level(&labels));
        loop {
            sleep(SAMPLE_EVERY).await;
            let state = self.shared.lock();
            levels[0].set(state.inbox.bytes() as u64);
            levels[1].set(state.unacked() as u64);
        }
    }

    /// It also shows whether the server answers, which Kafka's client does not tell a reader.
    async fn probe(&self) {
        let (reporter, mut levels) = (HealthReporter::helper(&self.shared.health), HashMap::new());
        let (server, group) = (self.backend.address().server(), &self.subscription.group);
        let mut pause = SAMPLE_EVERY;
        while self.backend.capabilities().has(Capability::Replay) {
            sleep(pause).await;
            reporter.waiting_since(Some(Instant::now()));
            let found = self.lags().await;
            reporter.waiting_since(None);
            let found = match found {
                Err(error) if error.is_retryable() => {
                    reporter.set(Status::Degraded(error));
                    pause = SAMPLE_EVERY;
                    continue;
                }
                // Reading reports any other fault that matters.
                found => found.unwrap_or_default(),
            };
            reporter.set(Status::Ready);
            pause = PROBE_EVERY.max(PAUSE_PER_SHARD * found.len() as u32);
            let mut earlier = std::mem::take(&mut levels);
            for (shard, lag) in found {
                let level =
                    earlier.remove(&shard).unwrap_or_else(|| Level::of_lag(server, &shard, group));
                level.set(lag);
                levels.insert(shard, level);
            }
        }
    }

    async fn lags(&self) -> Result<Vec<(ShardId, u64)>> {
        let (mut positions, shared): (Vec<_>, _) = {
            let state = self.shared.lock();
            let own = state.lanes.iter().map(|lane| (lane.shard.clone(), lane.position()));
            (own.collect(), state.shared_shards.clone())
        };
        if !shared.is_empty() {
            let stored = self.backend.positions(&self.subscription.group, &shared).await?;
            positions.extend(
                shared.into_iter().zip(stored).filter_map(|(shard, at)| Some((shard, at?))),
            );
        } else if positions.is_empty() {
            let streams = &self.subscription.streams;
            self.backend.shard_counts(&streams[..streams.len().min(1)], self.assumed).await?;
        }
        let lags = lags(&*self.backend, &positions).await?;
        Ok(positions
            .into_iter()
            .zip(lags)
            .filter_map(|((shard, _), lag)| Some((shard, lag?)))
            .collect())
    }
}
