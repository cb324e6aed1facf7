//! Finds a subscription's shards, at first and as more appear.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    Error, ErrorKind, Mode, Position, Result, ShardId, StreamName, Until,
    backend::{Backend, Cursor, Subscription},
    model::limits::check_expected_shards,
};

const WHILE_MISSING: Duration = Duration::from_millis(200);
const WHILE_COMPLETE: Duration = Duration::from_secs(2);
/// Redis lists its streams by walking all its keys, so at most this share of the time goes into that.
const LISTING_SHARE: u32 = 20;

pub(super) struct Discovery {
    backend: Arc<dyn Backend>,
    subscription: Subscription,
    assumed: Option<u32>,
    pub(super) shards: Vec<ShardId>,
    seen: HashSet<ShardId>,
    missing: Vec<StreamName>,
    looked: Instant,
    listing_took: Duration,
}

impl Discovery {
    pub(super) async fn start(
        backend: &Arc<dyn Backend>,
        subscription: &Subscription,
        assumed: Option<u32>,
    ) -> Result<Self> {
        let mut discovery = Self {
            backend: backend.clone(),
            subscription: subscription.clone(),
            assumed,
            shards: Vec::new(),
            seen: HashSet::new(),
            missing: Vec::new(),
            looked: Instant::now(),
            listing_took: Duration::ZERO,
        };
        discovery.look().await?;
        if let Some(pattern) = subscription.pattern().filter(|_| discovery.shards.is_empty()) {
            let (address, message) =
                (backend.address(), format!("no stream matches {:?}", pattern.to_string()));
            if discovery.end_if_known().is_some() {
                return Err(address.error(ErrorKind::NotFound, message));
            }
            tracing::warn!("{message} on {}; waiting for one", address.server());
        }
        if let Some(stream) = discovery.missing.first() {
            if discovery.end_if_known().is_some() {
                return Err(backend.address().no_such_stream(stream));
            }
            let others = match discovery.missing.len() - 1 {
                0 => String::new(),
                others => format!(" and {others} more"),
            };
            let caveat = match subscription.mode != Mode::RealTime
                && subscription.from != Position::Earliest
            {
                true => {
                    ". No start can be stored until it does, so a restart before then applies from= again"
                }
                false => "",
            };
            tracing::warn!(
                "stream {stream:?}{others} does not exist on {}; waiting for it{caveat}",
                backend.address().server()
            );
        }
        Ok(discovery)
    }

    pub(super) fn is_due(&self) -> bool {
        let interval = if self.missing.is_empty() { WHILE_COMPLETE } else { WHILE_MISSING };
        self.looked.elapsed() >= interval.max(self.listing_took * LISTING_SHARE)
    }

    /// Returns the shards that are new.
    pub(super) async fn look(&mut self) -> Result<Vec<ShardId>> {
        self.looked = Instant::now();
        let (pattern, listed) = (self.subscription.pattern(), &mut Vec::new());
        if pattern.is_some() {
            *listed = crate::runtime::admin::list_streams(&*self.backend, pattern).await?;
            self.listing_took = self.looked.elapsed();
        }
        let streams = if pattern.is_some() { &*listed } else { &self.subscription.streams };
        let counts = self.backend.shard_counts(streams, self.assumed).await?;
        let (mut found, mut missing) = (Vec::new(), Vec::new());
        for (stream, count) in streams.iter().zip(counts) {
            let Some(count) = count else {
                missing.extend(pattern.is_none().then(|| stream.clone()));
                continue;
            };
            check_expected_shards(stream, count, self.assumed)?;
            let Some(chosen) = &self.subscription.assign else {
                found.extend(ShardId::all(stream, count));
                continue;
            };
            if let Some(index) = chosen.iter().find(|&&index| index >= count) {
                let message = format!("assign= names shard {index}, but the stream has {count}");
                return Err(Error::new(ErrorKind::NotFound, message).with_stream(stream));
            }
            found.extend(chosen.iter().map(|&index| ShardId::new(stream, index)));
        }
        self.missing = missing;
        found.retain(|shard| self.seen.insert(shard.clone()));
        self.shards.extend(found.iter().cloned());
        Ok(found)
    }

    /// Where the consumer finishes, unless it never does or that time is yet to come.
    pub(super) fn end_if_known(&self) -> Option<Position> {
        match self.subscription.until? {
            Until::Sequence(sequence) => Some(Position::Sequence(sequence)),
            Until::End => Some(Position::Latest),
            Until::Time(time) => time.remaining().is_zero().then_some(Position::Time(time)),
        }
    }

    pub(super) async fn locate_all(&self, position: Position) -> Result<Vec<(ShardId, Cursor)>> {
        crate::runtime::admin::locate(&*self.backend, self.shards.clone(), position).await
    }

    /// Where each shard starts, unless the group has a position in it.
    ///
    /// If the group has positions elsewhere in the stream or under the pattern, the shard was added while
    /// nobody was reading, and `from=` must not skip what it holds.
    pub(super) async fn starts(&self, stored: &[Option<Cursor>]) -> Result<Vec<(ShardId, Cursor)>> {
        let shards = || self.shards.iter().zip(stored);
        let begun: HashSet<_> =
            shards().filter(|(_, at)| at.is_some()).map(|(shard, _)| shard.stream()).collect();
        let has_begun_all = self.subscription.pattern.is_some() && !begun.is_empty();
        let (added, fresh) = (shards().filter(|(_, at)| at.is_none()))
            .map(|(shard, _)| shard.clone())
            .partition(|shard| has_begun_all || begun.contains(shard.stream()));
        let mut starts =
            crate::runtime::admin::locate(&*self.backend, fresh, self.subscription.from).await?;
        starts.extend(
            crate::runtime::admin::locate(&*self.backend, added, Position::Earliest).await?,
        );
        Ok(starts)
    }
}
