//! Drives a consumer that reads whole shards: in real time, resumably, or as their owner.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use metrics::Histogram;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    ConsumerOptions,
    discovery::Discovery,
    driver::{Driver, spawn_reading},
    fetch::Fetcher,
    inbox::Item,
    lanes::Lane,
    state::Shared,
    watch,
};
use crate::{
    Error, ErrorKind, Mode, Position, Result, ShardId, Until,
    backend::{Backend, Change, Cursor, Membership, Subscription},
    runtime::admin::locate,
    runtime::shards::{
        finish::{Mirrors, has_group_finished},
        ownership::{Handover, Ownership},
        renewal::{RENEW_POSITIONS_EVERY, renew_positions},
    },
};

const WARN_IF_IDLE_FOR: Duration = Duration::from_secs(3);

pub(super) struct ShardDriver {
    backend: Arc<dyn Backend>,
    shared: Arc<Shared>,
    mode: Mode,
    group: String,
    mirror: bool,
    discovery: Discovery,
    membership: Option<Box<dyn Membership>>,
    /// How many of the discovered shards the membership has been told of.
    offered: usize,
    /// Where shards start if the group has no position in them.
    starts: HashMap<ShardId, Cursor>,
    ownership: Ownership,
    idle_since: Option<Instant>,
    /// Present if the program keeps its own checkpoints.
    mirrors: Option<Mirrors>,
    renewed: Instant,
    commit_time: Histogram,
    _reading: AbortOnDropHandle<()>,
}

impl ShardDriver {
    /// Also returns the shards whose start this or another member has yet to store.
    pub(super) async fn start(
        backend: &Arc<dyn Backend>,
        shared: &Arc<Shared>,
        subscription: &Subscription,
        options: &ConsumerOptions,
    ) -> Result<(Self, Vec<ShardId>)> {
        let discovery = Discovery::start(backend, subscription, options.shards).await?;
        let reader = backend.reader(subscription).await?;
        let stored = match subscription.mode {
            Mode::RealTime => vec![None; discovery.shards.len()],
            _ => backend.positions(&subscription.group, &discovery.shards).await?,
        };
        let starts: HashMap<_, _> = discovery.starts(&stored).await?.into_iter().collect();
        let found = discovery.shards.iter().cloned().zip(stored);
        let mirrors = options.mirror.then(|| Mirrors::new(found, subscription));
        let mut membership = None;
        if subscription.mode == Mode::Balanced {
            let (member, shared) =
                (membership.insert(backend.join(subscription).await?), shared.clone());
            member.on_loss(Box::new(move |shards| shared.lose_lanes(shards)));
        }
        let finish_at = match subscription.until {
            Some(Until::Time(time)) => Some(time),
            _ => None,
        };
        let group = membership.is_some().then(|| subscription.group.clone());
        let fetcher =
            Fetcher { shared: shared.clone(), backend: backend.clone(), finish_at, group };
        let unstored = starts.keys().filter(|_| membership.is_some()).cloned().collect();
        let mut ownership = Ownership::new(options.handover);
        if membership.is_none() {
            ownership.assign(discovery.shards.iter().cloned());
        }
        let mut driver = Self {
            backend: backend.clone(),
            shared: shared.clone(),
            mode: subscription.mode,
            group: subscription.group.clone(),
            mirror: options.mirror,
            ownership,
            discovery,
            membership,
            offered: 0,
            starts,
            idle_since: Some(Instant::now()),
            mirrors,
            renewed: Instant::now(),
            commit_time: watch::commit_time(&**backend, subscription),
            _reading: spawn_reading(shared, fetcher.run(reader)),
        };
        driver.tick().await?;
        Ok((driver, unstored))
    }

    async fn discover(&mut self) -> Result<()> {
        if self.shared.lock().lanes.ends.is_none() {
            let found = self.discovery.look().await?;
            if self.membership.is_none() {
                self.ownership.assign(found);
            }
        }
        Ok(())
    }

    async fn find_ends(&mut self) -> Result<()> {
        let unknown = self.shared.lock().lanes.ends.is_none();
        if let Some(end) = self.discovery.end_if_known().filter(|_| unknown) {
            let ends = self.discovery.locate_all(end).await?;
            self.shared.steer(|lanes, _| lanes.ends = Some(ends.into_iter().collect()));
        }
        Ok(())
    }

    /// A group's positions are deleted or restored with their stream, so only the member that was reading it can tell.
    async fn check_lost_shards(&mut self) -> Result<()> {
        let lost: Vec<_> = self.shared.lock().lanes.lost.clone().into_iter().collect();
        if lost.is_empty() {
            return Ok(());
        }
        let checked = self.backend.check_cursors(&lost).await?;
        self.shared.update(|state| {
            for ((shard, _), (_, loss)) in lost.iter().zip(checked) {
                state.lanes.lost.remove(shard);
                let Some(loss) = loss else { continue };
                let message = format!(
                    "in shard {}, {loss}; the group goes on from its position there, or else from \
                     the beginning",
                    shard.index()
                );
                let error = self.backend.address().error(ErrorKind::DataLoss, message);
                state.inbox.push(Item::Error(error.with_loss(shard, loss)));
            }
        });
        Ok(())
    }

    async fn open(&mut self) -> Result<()> {
        self.check_lost_shards().await?;
        let opening = self.ownership.opening();
        if opening.is_empty() {
            return Ok(());
        }
        let stored = match self.mode {
            Mode::RealTime => vec![None; opening.len()],
            _ => self.backend.positions(&self.group, opening).await?,
        };
        let appeared = (opening.iter().zip(&stored))
            .filter(|(shard, at)| at.is_none() && !self.starts.contains_key(shard))
            .map(|(shard, _)| shard.clone())
            .collect();
        self.starts.extend(locate(&*self.backend, appeared, Position::Earliest).await?);
        self.shared.steer(|lanes, inbox| {
            for (shard, stored) in self.ownership.activate().into_iter().zip(stored) {
                if let Some(start) = stored.or(self.starts.remove(&shard)) {
                    lanes.assign(shard, start.mirror(false), stored, inbox);
                }
            }
        });
        self.commit().await
    }

    /// Gives up each shard that is being revoked, once its messages are acknowledged or too late.
    async fn hand_over(&mut self) -> Result<()> {
        let is_settled = |shard: &ShardId| {
            let mut state = self.shared.lock();
            state.lanes.of(shard).is_none_or(|lane| lane.window.len() == 0 || lane.is_given_up)
        };
        let Handover { shards, unsettled, is_overdue } =
            self.ownership.handover(Instant::now(), is_settled);
        if shards.is_empty() {
            return Ok(());
        }
        for shard in unsettled {
            tracing::warn!(
                "{shard} moves to another member with unacknowledged messages, which will be \
                 delivered again; raise handover= to wait longer"
            );
        }
        let committed = self.commit().await;
        if let Some(membership) =
            self.membership.as_mut().filter(|_| committed.is_ok() || is_overdue)
        {
            self.shared.drop_lanes(&shards);
            membership.release(&shards).await?;
            self.ownership.remove(&shards);
        }
        committed
    }

    async fn check_the_rest(&mut self) -> Result<()> {
        let is_opening = !self.ownership.opening().is_empty();
        if !is_opening && self.shared.lock().lanes.ends.is_some() {
            // With no other member to wait for, the end need not wait for a tick.
            self.shared.update(|state| state.rest_is_done |= state.lanes.have_every_end());
        }
        let others: Vec<_> = {
            let mut state = self.shared.lock();
            if state.rest_is_done || !state.lanes.are_read_to_end() || is_opening {
                return Ok(());
            }
            let ends = state.lanes.ends.clone().unwrap_or_default();
            ends.into_iter().filter(|(shard, _)| state.lanes.of(shard).is_none()).collect()
        };
        if !others.is_empty() {
            // The others are waiting for our positions as we are for theirs.
            self.commit().await?;
            let Self { backend, group, mirrors, shared, .. } = &*self;
            let sought = |shard: &ShardId| shared.lock().lanes.early_seeks.get(shard).copied();
            if !has_group_finished(&**backend, group, others, mirrors.as_ref(), sought).await? {
                return Ok(());
            }
        }
        self.shared.update(|state| state.rest_is_done = true);
        Ok(())
    }

    /// A resumable consumer is no member, so nothing keeps others from storing its group's positions.
    async fn warn_if_moved_by_others(&mut self, ours: &[(ShardId, Cursor)]) -> Result<()> {
        let shards: Vec<_> = ours.iter().map(|(shard, _)| shard.clone()).collect();
        let found = self.backend.positions(&self.group, &shards).await?;
        let mut state = self.shared.lock();
        for ((shard, new), found) in ours.iter().zip(found) {
            if let Some((known, found)) =
                state.lanes.of(shard).and_then(|lane| lane.stored).zip(found)
                && ![known.next, new.next].contains(&found.next)
            {
                tracing::warn!(
                    "group {:?} was moved in {shard} while this resumable consumer ran, which undoes \
                     that; stop it before a reset, and run one at a time",
                    self.group
                );
            }
        }
        Ok(())
    }

    fn warn_if_idle(&mut self) {
        if self.shared.lock().lanes.iter().next().is_some() || self.discovery.shards.is_empty() {
            self.idle_since = Some(Instant::now());
        } else if self.idle_since.take_if(|since| since.elapsed() >= WARN_IF_IDLE_FOR).is_some() {
            tracing::warn!(
                "this member of group {:?} has no shard to read: the group has more members than \
                 its {} shard(s), or a dead member's lease has not run out yet. To share the work, \
                 create the stream with more shards, or use balance=messages where the backend has it",
                self.group,
                self.discovery.shards.len(),
            );
        }
    }
}

#[async_trait]
impl Driver for ShardDriver {
    async fn changed(&mut self) -> Result<Change> {
        match &mut self.membership {
            Some(membership) => membership.changed().await,
            None => std::future::pending().await,
        }
    }

    async fn apply(&mut self, change: Change) -> Result<()> {
        self.ownership.apply(&change, Instant::now());
        match change {
            Change::Assigned(shards) => {
                // The group may have noticed a shard before we did.
                let known: HashSet<_> = self.discovery.shards.iter().collect();
                if !shards.iter().all(|shard| known.contains(shard)) {
                    self.discover().await?;
                }
                self.open().await
            }
            Change::Revoking(shards) => {
                self.shared.steer(|lanes, inbox| {
                    shards.iter().for_each(|shard| lanes.begin_revoking(shard, inbox))
                });
                self.hand_over().await
            }
            Change::Lost(shards) => {
                tracing::warn!(
                    "this member of group {:?} lost {} shard(s), because its lease ran out or they \
                     were deleted; what it had not committed will be delivered again",
                    self.group,
                    shards.len(),
                );
                self.shared.lose_lanes(&shards);
                self.check_lost_shards().await
            }
        }
    }

    async fn tick(&mut self) -> Result<()> {
        self.hand_over().await?;
        if self.discovery.is_due() {
            self.discover().await?;
        }
        self.find_ends().await?;
        if let Some(membership) = &mut self.membership
            && self.offered < self.discovery.shards.len()
        {
            membership.offer(&self.discovery.shards).await?;
            self.offered = self.discovery.shards.len();
        }
        self.open().await?;
        if self.membership.is_some() {
            self.warn_if_idle();
        } else if self.shared.lock().lanes.ends.is_some() {
            self.shared.update(|state| state.rest_is_done = true);
        }
        if self.mode == Mode::Resumable && self.renewed.elapsed() >= RENEW_POSITIONS_EVERY {
            self.renewed = Instant::now();
            let stored = |lane: &Lane| Some((lane.shard.clone(), lane.stored?));
            let stored = self.shared.lock().lanes.iter().filter_map(stored).collect();
            renew_positions(&*self.backend, &self.group, stored).await?;
        }
        self.check_the_rest().await
    }

    async fn commit(&mut self) -> Result<()> {
        let position = |lane: &Lane| lane.position_to_store(self.mirror);
        let is_stored = |lane: &Lane| lane.stored.is_some_and(|at| at.is_identical(position(lane)));
        let moved: Vec<_> = (self.shared.lock().lanes.iter())
            .filter(|lane| self.mode != Mode::RealTime && !is_stored(lane))
            .map(|lane| (lane.shard.clone(), position(lane)))
            .collect();
        let started = Instant::now();
        match &mut self.membership {
            _ if moved.is_empty() => return Ok(()),
            Some(membership) => {
                if !membership.commit(&moved).await? {
                    tracing::warn!(
                        "group {:?} refused a commit for shards that this member has lost, so \
                         their messages will be delivered again",
                        self.group
                    );
                }
            }
            None => {
                self.warn_if_moved_by_others(&moved).await?;
                self.backend.store_positions(&self.group, &moved).await?;
            }
        }
        self.commit_time.record(started.elapsed());
        let mut state = self.shared.lock();
        for (shard, position) in moved {
            if let Some(lane) = state.lanes.of(&shard) {
                lane.stored = Some(position);
            }
        }
        Ok(())
    }

    async fn seek(&mut self, shard: Option<ShardId>, position: Position) -> Result<()> {
        self.discover().await?;
        self.open().await?;
        let not_ours = |shard: &ShardId| {
            let message = format!("cannot seek in {shard}, which this consumer does not read");
            Error::new(ErrorKind::NotFound, message)
        };
        let targets = match &shard {
            None => self.discovery.shards.clone(),
            Some(shard) if self.discovery.shards.contains(shard) => vec![shard.clone()],
            Some(shard) => return Err(not_ours(shard)),
        };
        let targets = locate(&*self.backend, targets, position).await?;
        let is_early = !self.shared.lock().has_received;
        if self.membership.is_some() {
            self.shared.lock().rest_is_done = false;
        }
        self.shared.steer(|lanes, inbox| {
            for (target, cursor) in targets {
                match lanes.seek(&target, cursor, inbox) {
                    true => {}
                    false if is_early => _ = lanes.early_seeks.insert(target, cursor),
                    false if shard.is_some() => return Err(not_ours(&target)),
                    false => {}
                }
            }
            Ok(())
        })
    }

    async fn leave(&mut self) -> Result<()> {
        match &mut self.membership {
            Some(membership) => membership.leave().await,
            None => Ok(()),
        }
    }
}
