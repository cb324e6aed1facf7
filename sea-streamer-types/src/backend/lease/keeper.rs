//! The task that keeps one member's leases alive and its share fair.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use super::{Heartbeat, presence, quota::quotas};
use crate::{
    Health, Result, ShardId,
    backend::{Change, OnLoss},
    runtime::retry::Backoff,
};

/// Bounds how long a newcomer waits to be noticed, however long the lease.
const LONGEST_ROUND: Duration = Duration::from_secs(1);
const ROUND_WHILE_SHORT: Duration = Duration::from_millis(200);

pub(super) struct Keeper {
    me: Heartbeat,
    shards: Vec<ShardId>,
    owned: BTreeSet<ShardId>,
    revoking: BTreeSet<ShardId>,
    renewed: Instant,
    /// A loss may still be among the changes that the member has not received.
    has_unheard_loss: bool,
    changes: mpsc::Sender<Result<Change>>,
    on_loss: Arc<OnceLock<OnLoss>>,
}

impl Keeper {
    pub(super) fn new(
        me: Heartbeat,
        changes: mpsc::Sender<Result<Change>>,
        on_loss: Arc<OnceLock<OnLoss>>,
    ) -> Self {
        Self {
            me,
            shards: Vec::new(),
            owned: BTreeSet::new(),
            revoking: BTreeSet::new(),
            renewed: Instant::now(),
            has_unheard_loss: false,
            changes,
            on_loss,
        }
    }

    pub(super) async fn run(mut self, mut requests: mpsc::Receiver<Request>, health: Health) {
        let usual = LONGEST_ROUND.min(self.me.lease / 4);
        let mut pause = usual;
        let mut backoff = Backoff::new("renewing group membership").reporting_to(&health);
        loop {
            match timeout_at(self.deadline(pause), requests.recv()).await {
                Ok(Some(request)) => self.serve(request).await,
                Ok(None) => return,
                Err(_) => {}
            }
            self.give_up_if_expired().await;
            let short_of_quota = match timeout_at(self.deadline(self.me.lease), self.round()).await
            {
                Ok(Ok(short)) => {
                    backoff.succeeded();
                    short
                }
                Ok(Err(error)) if !error.is_retryable() => {
                    _ = self.changes.send(Err(error)).await;
                    tokio::time::sleep_until(self.renewed + self.me.lease).await;
                    return self.give_up_if_expired().await;
                }
                Ok(Err(error)) => {
                    backoff.failed(&error);
                    true
                }
                Err(_) => true,
            };
            self.give_up_if_expired().await;
            pause = if short_of_quota { usual.min(ROUND_WHILE_SHORT) } else { usual };
        }
    }

    /// When to stop a wait of up to `longest`, which must not hide that the leases have ended.
    fn deadline(&self, longest: Duration) -> Instant {
        let deadline = Instant::now() + longest;
        if self.owned.is_empty() { deadline } else { deadline.min(self.renewed + self.me.lease) }
    }

    async fn give_up_if_expired(&mut self) {
        if self.renewed.elapsed() >= self.me.lease {
            self.lose(self.owned.iter().cloned().collect()).await;
        }
    }

    async fn serve(&mut self, request: Request) {
        match request {
            Request::Offer(shards) => {
                let streams = self.me.presence.streams.drain(..);
                let mut counts: BTreeMap<_, _> = streams.map(|(stream, _)| (stream, 0)).collect();
                for shard in &shards {
                    *counts.entry(shard.stream().clone()).or_default() += 1;
                }
                self.me.presence.streams = counts.into_iter().collect();
                self.shards = shards;
            }
            Request::Release(mut shards) => {
                shards.retain(|shard| self.revoking.remove(shard) && self.owned.remove(shard));
                let release =
                    self.me.store.release(&self.me.group, &self.me.presence.member, &shards);
                if let Ok(Err(error)) = timeout_at(self.deadline(self.me.lease / 2), release).await
                {
                    tracing::debug!("a lease was not released and is left to expire: {error}");
                }
            }
        }
    }

    /// Returns whether the member is left short of its share.
    async fn round(&mut self) -> Result<bool> {
        let started = Instant::now();
        let owned: Vec<_> = self.owned.iter().cloned().collect();
        let (_, lost) = self.hold(owned, false).await?;
        self.renewed = started;
        self.lose(lost).await;

        self.me.renew().await?;
        let members = presence::of_all(&*self.me.store, &self.me.group).await?;
        let mut room = quotas(&members, &self.me.presence.member);
        let mut take_room = |shard: &ShardId| {
            let room = room.get_mut(shard.stream()).filter(|room| **room > 0);
            room.map(|room| *room -= 1).is_some()
        };

        let kept = self.owned.difference(&self.revoking);
        let surplus: Vec<_> = kept.filter(|shard| !take_room(shard)).cloned().collect();
        self.revoking.extend(surplus.iter().cloned());
        self.tell(Change::Revoking, surplus).await;

        let missing: usize = room.values().sum();
        if missing == 0 {
            return Ok(false);
        }
        // Holding a lost shard again would let a commit from before the loss through.
        self.has_unheard_loss &= self.changes.capacity() < self.changes.max_capacity();
        if self.has_unheard_loss {
            return Ok(true);
        }
        let mut wanted = self.shards.clone();
        wanted.retain(|shard| !self.owned.contains(shard) && room.get(shard.stream()) > Some(&0));
        let mut owners = self.me.store.owners(&self.me.group, &wanted).await?.into_iter();
        wanted.retain(|shard| {
            // A lease in our own name is one whose reply was lost.
            let free = owners.next().flatten().is_none_or(|owner| owner == self.me.presence.member);
            let room = room.get_mut(shard.stream()).filter(|room| free && **room > 0);
            room.map(|room| *room -= 1).is_some()
        });
        let (gained, _) = self.hold(wanted, true).await?;
        let still_short = gained.len() < missing;
        self.owned.extend(gained.iter().cloned());
        self.tell(Change::Assigned, gained).await;
        Ok(still_short)
    }

    /// Divides `shards` into those that are held afterwards and those that are not.
    async fn hold(
        &self,
        shards: Vec<ShardId>,
        acquire: bool,
    ) -> Result<(Vec<ShardId>, Vec<ShardId>)> {
        if shards.is_empty() {
            return Ok(Default::default());
        }
        let member = &self.me.presence.member;
        let held = self.me.store.hold(&self.me.group, member, &shards, self.me.lease, acquire);
        let mut held = held.await?.into_iter();
        Ok(shards.into_iter().partition(|_| held.next() == Some(true)))
    }

    async fn lose(&mut self, shards: Vec<ShardId>) {
        for shard in &shards {
            self.owned.remove(shard);
            self.revoking.remove(shard);
        }
        if !shards.is_empty() {
            self.has_unheard_loss = true;
            self.on_loss.get().inspect(|stop| stop(&shards));
        }
        self.tell(Change::Lost, shards).await;
    }

    async fn tell(&self, change: fn(Vec<ShardId>) -> Change, shards: Vec<ShardId>) {
        if !shards.is_empty() {
            _ = self.changes.send(Ok(change(shards))).await;
        }
    }
}

pub(super) enum Request {
    Offer(Vec<ShardId>),
    Release(Vec<ShardId>),
}
