//! Drives a consumer whose backend hands out the messages: a work queue, stdin or a source of the user's.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use metrics::Histogram;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    ConsumerOptions,
    discovery::Discovery,
    driver::{Driver, spawn_reading},
    inbox::Item,
    state::{Shared, State, Tracking},
    watch,
};
use crate::{
    Capability, Loss, Message, Position, Result, ShardId, Until,
    backend::{Backend, Cursor, Heartbeat, Queue, Subscription},
    model::ticket::Epoch,
    runtime::admin::locate,
    runtime::retry::Backoff,
};

const LARGEST_CLAIM: usize = 1000;
/// A member claims ahead only what it gets through in about this time, which keeps sharing fair.
const CLAIM_AHEAD: Duration = Duration::from_millis(50);

/// The shards to take from, each with the place to finish.
type Sources = Arc<Mutex<Vec<(ShardId, Option<Cursor>)>>>;

/// Held while acknowledgements are on their way to the server.
type Acking = Arc<tokio::sync::Mutex<()>>;

pub(super) struct QueueDriver {
    backend: Arc<dyn Backend>,
    shared: Arc<Shared>,
    pub(super) queue: Arc<dyn Queue>,
    /// Absent where there are no shards to discover.
    discovery: Option<Discovery>,
    heartbeat: Option<Heartbeat>,
    sources: Sources,
    acking: Acking,
    has_ends: bool,
    lease: Duration,
    kept: Instant,
    commit_time: Histogram,
    reading: AbortOnDropHandle<()>,
}

impl QueueDriver {
    pub(super) async fn start(
        backend: &Arc<dyn Backend>,
        shared: &Arc<Shared>,
        subscription: &Subscription,
        options: &ConsumerOptions,
    ) -> Result<Self> {
        let discovery = match backend.capabilities().has(Capability::Replay) {
            true => Some(Discovery::start(backend, subscription, options.shards).await?),
            false => None,
        };
        let heartbeat = match backend.leases() {
            Some(store) => Some(Heartbeat::begin(store, subscription).await?),
            None => None,
        };
        let queue: Arc<dyn Queue> = backend.queue(subscription).await?.into();
        if let Tracking::Claims(claims) = &mut shared.lock().tracking {
            claims.source = Some(queue.clone());
        }
        let (sources, acking) = (Sources::default(), Acking::default());
        if let Some(discovery) = &discovery {
            let stored = backend.positions(&subscription.group, &discovery.shards).await?;
            queue.start_at(&discovery.starts(&stored).await?).await?;
            *sources.lock() = discovery.shards.iter().map(|shard| (shard.clone(), None)).collect();
        }
        let mut driver = Self {
            backend: backend.clone(),
            shared: shared.clone(),
            reading: spawn_reading(
                shared,
                read(
                    shared.clone(),
                    queue.clone(),
                    sources.clone(),
                    acking.clone(),
                    subscription.until,
                ),
            ),
            queue,
            discovery,
            heartbeat,
            sources,
            acking,
            has_ends: false,
            lease: subscription.lease_or_default(),
            kept: Instant::now(),
            commit_time: watch::commit_time(&**backend, subscription),
        };
        driver.tick().await?;
        Ok(driver)
    }

    async fn update_sources(&mut self) -> Result<()> {
        let Some(discovery) = self.discovery.as_mut().filter(|_| !self.has_ends) else {
            return Ok(());
        };
        if discovery.is_due() {
            discovery.look().await?;
        }
        self.shared.lock().shared_shards.clone_from(&discovery.shards);
        let appeared = discovery.shards[self.sources.lock().len()..].to_vec();
        if !appeared.is_empty() {
            let starts = locate(&*self.backend, appeared, Position::Earliest).await?;
            self.queue.start_at(&starts).await?;
            self.sources.lock().extend(starts.into_iter().map(|(shard, _)| (shard, None)));
        }
        if let Some(end) = discovery.end_if_known() {
            let ends = discovery.locate_all(end).await?.into_iter();
            *self.sources.lock() = ends.map(|(shard, end)| (shard, Some(end))).collect();
            self.has_ends = true;
        }
        Ok(())
    }
}

#[async_trait]
impl Driver for QueueDriver {
    async fn tick(&mut self) -> Result<()> {
        if self.kept.elapsed() >= self.lease / 4 {
            // What is acknowledged is no longer kept, so the server must hear of it first.
            self.commit().await?;
            let held = match &self.shared.lock().tracking {
                Tracking::Claims(claims) => claims.held(),
                _ => Vec::new(),
            };
            self.queue.keep(&held).await?;
            if let Some(heartbeat) = &self.heartbeat {
                heartbeat.renew().await?;
            }
            self.kept = Instant::now();
        }
        if self.has_ends || self.shared.lock().room_for_unacked() < LARGEST_CLAIM {
            self.commit().await?;
        }
        self.update_sources().await
    }

    async fn commit(&mut self) -> Result<()> {
        let _acking = self.acking.lock().await;
        let acked = match &self.shared.lock().tracking {
            Tracking::Claims(claims) if !claims.acked.is_empty() => claims.acked.clone(),
            _ => return Ok(()),
        };
        let started = Instant::now();
        self.queue.ack(&acked).await?;
        self.commit_time.record(started.elapsed());
        if let Tracking::Claims(claims) = &mut self.shared.lock().tracking {
            claims.acked.drain(..acked.len());
        }
        self.shared.steering.demand.notify_one();
        Ok(())
    }

    async fn seek(&mut self, _: Option<ShardId>, _: Position) -> Result<()> {
        Err(self.backend.address().cannot(match self.discovery {
            Some(_) => "seek under balance=messages; stop the group's members and reset the group",
            None => "seek, because it keeps no messages; relay it into a log first",
        }))
    }

    async fn stop_reading(&mut self) {
        self.reading.abort();
        _ = (&mut self.reading).await;
    }

    async fn leave(&mut self) -> Result<()> {
        let shards = self.discovery.as_ref().map_or(&[][..], |discovery| &discovery.shards);
        self.queue.leave(shards).await?;
        match &self.heartbeat {
            Some(heartbeat) => heartbeat.end().await,
            None => Ok(()),
        }
    }

    fn must_leave(&self) -> bool {
        self.backend.capabilities().has(Capability::Sessions)
            || matches!(&self.shared.lock().tracking, Tracking::Claims(claims) if claims.passes_acks_on)
    }
}

async fn read(
    shared: Arc<Shared>,
    queue: Arc<dyn Queue>,
    sources: Sources,
    acking: Acking,
    until: Option<Until>,
) {
    let mut backoff = Backoff::new("reading").reporting_to(&shared.health);
    let mut has_begun = false;
    let (mut claim, mut claimed_at) = (1, Instant::now());
    loop {
        let limit = {
            let state = shared.lock();
            has_begun |= state.asked_for > 0;
            match state.tracking {
                Tracking::Claims(_) if state.paused || !state.may_claim_more() => 0,
                Tracking::Claims(_) if state.asked_for > state.inbox.messages() => {
                    let is_fast = claimed_at.elapsed() < CLAIM_AHEAD;
                    claim = if is_fast { LARGEST_CLAIM.min(claim * 2) } else { 1 };
                    claim.max(state.asked_for.min(LARGEST_CLAIM)).min(state.room_for_unacked())
                }
                Tracking::Nothing if has_begun && state.has_room() => usize::MAX,
                _ => 0,
            }
        };
        if limit == 0 {
            shared.steering.demand.notified().await;
            continue;
        }
        let shards = sources.lock().clone();
        match queue.receive(&shards, limit).await {
            Ok(Some(mut items)) => {
                backoff.succeeded();
                let is_over =
                    matches!(until, Some(Until::Time(time)) if time.remaining().is_zero());
                if is_over && shards.iter().any(|(_, end)| end.is_none()) {
                    drop_those_past_the_end(&mut items, &sources).await;
                }
                if items.len() < limit {
                    claim = items.len().max(1);
                }
                void_claims(&shared, &acking, &items).await;
                claimed_at = Instant::now();
                shared.update(|state| enqueue(state, items));
                tokio::task::consume_budget().await;
            }
            Ok(None) => return shared.update(|state| state.rest_is_done = true),
            Err(error) if error.is_retryable() => backoff.pause_after(&error).await,
            Err(error) => return shared.fail(error),
        }
    }
}

/// In a shard that has gone back, a late acknowledgement would be taken for that of a new message.
async fn void_claims(shared: &Shared, acking: &Acking, items: &[Result<Message>]) {
    let losses = items.iter().filter_map(|item| item.as_ref().err()?.loss());
    for (shard, _) in losses.filter(|(_, loss)| !matches!(loss, Loss::Trimmed(_))) {
        let _acking = acking.lock().await;
        if let Tracking::Claims(claims) = &mut shared.lock().tracking {
            claims.void(shard);
        }
    }
}

/// For a claim that was made before the ends were known. What is dropped is given back on leaving.
async fn drop_those_past_the_end(items: &mut Vec<Result<Message>>, sources: &Sources) {
    while sources.lock().iter().any(|(_, end)| end.is_none()) {
        tokio::time::sleep(CLAIM_AHEAD).await;
    }
    let sources = sources.lock();
    let is_past = |message: &Message| {
        let end =
            sources.iter().find(|(shard, _)| shard == message.shard_id()).and_then(|(_, end)| *end);
        end.is_some_and(|end| message.sequence() >= end.next)
    };
    items.retain(|item| !item.as_ref().is_ok_and(is_past));
}

fn enqueue(state: &mut State, items: Vec<Result<Message>>) {
    let mut items = items.into_iter();
    while items.len() > 0 {
        let good = items.as_slice().iter().take_while(|item| item.is_ok()).count();
        let mut run: Vec<_> = match good == items.len() {
            // This keeps the allocation.
            true => std::mem::take(&mut items).map_while(Result::ok).collect(),
            false => items.by_ref().take(good).flatten().collect(),
        };
        let error = items.next().and_then(Result::err);
        if let Tracking::Claims(claims) = &mut state.tracking {
            run.iter_mut().for_each(|message| claims.hold(message));
        }
        if !run.is_empty() {
            state.inbox.push(Item::Messages(Epoch::default(), run.into_iter()));
        }
        error.into_iter().for_each(|error| state.inbox.push(Item::Error(error)));
    }
}
