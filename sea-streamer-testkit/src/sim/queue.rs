//! `balance=messages` on a simulated server.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use parking_lot::Mutex;
use sea_streamer_types::{
    Loss, Message, Result, Sequence, ShardId,
    backend::{Cursor, Queue, Subscription, async_trait},
};

use super::{
    connection::Connection,
    data::{Data, Group, number},
    groups::lease_of,
};

/// A claim runs out without any change to announce it.
const LOOK_FOR_EXPIRED: Duration = Duration::from_millis(250);

pub(super) struct WorkQueue {
    connection: Connection,
    group: String,
    member: String,
    lease: Duration,
    /// The shards whose deletion has been reported, until they are back.
    gone: Mutex<BTreeSet<ShardId>>,
    /// After the newest message that this member took in each shard.
    taken: Mutex<BTreeMap<ShardId, Cursor>>,
    /// The shards whose losses the last call returned. `None` before the first.
    reported: Mutex<Option<Vec<ShardId>>>,
}

impl WorkQueue {
    pub(super) fn new(connection: Connection, subscription: &Subscription) -> Self {
        let Subscription { group, member, .. } = subscription.clone();
        Self {
            connection,
            group,
            member,
            lease: subscription.lease_or_default(),
            gone: Mutex::default(),
            taken: Mutex::default(),
            reported: Mutex::default(),
        }
    }

    /// Adds what it claims or finds lost to `found`, and returns whether the shard is finished.
    fn claim(
        &self,
        data: &mut Data,
        (id, until): &(ShardId, Option<Cursor>),
        limit: usize,
        found: &mut Vec<Result<Message>>,
    ) -> bool {
        let lost = |loss| Err(self.connection.address.loss(id, loss));
        let Some(mut group) = data.group(id, &self.group).map(std::mem::take) else {
            found.extend(self.gone.lock().insert(id.clone()).then(|| lost(Loss::Replaced)));
            return until.is_some();
        };
        let checked = group.position.map(|at| data.check(id, at));
        let taken = self.taken.lock().get(id).copied();
        let has_gone_back = taken.is_some_and(|taken| data.check(id, taken).1.is_some());
        let Some(shard) = data.shard(id) else { return false };
        let (mut at, loss) = checked.unwrap_or((shard.cursor(shard.first), Some(Loss::Replaced)));
        if loss.is_some() || has_gone_back {
            if loss.is_some() {
                group.claims.clear();
            }
            for claim in group.claims.values_mut().filter(|claim| claim.text == self.member) {
                *claim = lease_of(&self.member, Duration::ZERO);
            }
            self.taken.lock().remove(id);
            let is_news = !self.gone.lock().remove(id);
            found.extend(is_news.then(|| lost(loss.unwrap_or(Loss::Truncated))));
            shard.groups.insert(self.group.clone(), Group { position: Some(at), ..group });
            return false;
        }
        let held = group.claims.len();
        group.claims.retain(|&sequence, claim| sequence >= shard.first || claim.is_live());
        let missed =
            shard.first.saturating_sub(number(at.next)) + (held - group.claims.len()) as u64;
        if missed > 0 {
            found.push(lost(Loss::Trimmed(
                Some(missed).filter(|_| !self.connection.server.0.marks),
            )));
        }
        if number(at.next) < shard.first {
            at = shard.cursor(shard.first);
        }

        let end = until.map_or(shard.end, |until| number(until.next).min(shard.end));
        let expired = group.claims.range(..end).filter(|(_, claim)| !claim.is_live());
        let expired = expired.filter_map(|(&sequence, _)| shard.from(sequence).next());
        let new =
            shard.from(number(at.next)).take_while(|message| number(message.sequence()) < end);
        let messages: Vec<_> = expired.chain(new).take(limit.saturating_sub(found.len())).collect();
        for message in messages {
            if message.sequence() >= at.next {
                at = at.past_message(message);
            }
            let (after, mut taken) = (shard.cursor(0).past_message(message), self.taken.lock());
            let newest = taken.entry(id.clone()).or_insert(after);
            if newest.next < after.next {
                *newest = after;
            }
            group.claims.insert(number(message.sequence()), lease_of(&self.member, self.lease));
            found.push(Ok(message.clone()));
        }
        let has_none_left =
            shard.from(number(at.next)).all(|message| number(message.sequence()) >= end);
        if has_none_left && number(at.next) < end {
            at = at.skip_to(shard.cursor(end));
        }
        let others_hold = group.claims.range(..end).any(|(_, claim)| claim.text != self.member);
        shard.groups.insert(self.group.clone(), Group { position: Some(at), ..group });
        until.is_some() && has_none_left && !others_hold
    }

    /// Forgets the losses that the last call returned, or at the first, returns those that nobody has had.
    fn settle(&self, shards: &[ShardId]) -> Vec<Result<Message>> {
        let (mut data, reported) = (self.connection.data(), self.reported.lock().take());
        let mut unsettled = Vec::new();
        for id in shards {
            let Some(group) = data.group(id, &self.group) else { continue };
            match &reported {
                Some(reported) => _ = group.unsettled.take_if(|_| reported.contains(id)),
                None => unsettled.extend(
                    group.unsettled.map(|loss| Err(self.connection.address.loss(id, loss))),
                ),
            }
        }
        unsettled
    }

    fn for_each(&self, messages: &[(ShardId, Sequence)], change: impl Fn(&mut Group, u64)) {
        let mut data = self.connection.data();
        for (id, sequence) in messages {
            let is_ours = |group: &&mut Group| {
                group.claims.get(&number(*sequence)).is_some_and(|claim| claim.text == self.member)
            };
            if let Some(group) = data.group(id, &self.group).filter(is_ours) {
                change(group, number(*sequence));
            }
        }
    }
}

#[async_trait]
impl Queue for WorkQueue {
    async fn receive(
        &self,
        shards: &[(ShardId, Option<Cursor>)],
        limit: usize,
    ) -> Result<Option<Vec<Result<Message>>>> {
        let changed = self.connection.server.0.changed.notified();
        let ids: Vec<_> = shards.iter().map(|(id, _)| id.clone()).collect();
        let (mut found, mut is_finished) = (self.settle(&ids), !shards.is_empty());
        for source in shards {
            is_finished &= self.claim(&mut self.connection.data(), source, limit, &mut found);
        }
        let mut reported = Vec::new();
        for (id, loss) in found.iter().filter_map(|item| item.as_ref().err()?.loss()) {
            self.connection.data().group(id, &self.group).map(|group| group.unsettled.insert(loss));
            reported.push(id.clone());
        }
        *self.reported.lock() = Some(reported);
        if found.is_empty() {
            if is_finished {
                return Ok(None);
            }
            _ = tokio::time::timeout(LOOK_FOR_EXPIRED, changed).await;
        }
        Ok(Some(found))
    }

    async fn start_at(&self, positions: &[(ShardId, Cursor)]) -> Result<()> {
        let mut data = self.connection.data();
        for (id, position) in positions {
            data.group(id, &self.group).map(|group| group.position.get_or_insert(*position));
        }
        Ok(())
    }

    async fn ack(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        self.for_each(messages, |group, sequence| _ = group.claims.remove(&sequence));
        Ok(())
    }

    async fn keep(&self, messages: &[(ShardId, Sequence)]) -> Result<()> {
        let renewed = lease_of(&self.member, self.lease);
        self.for_each(messages, |group, sequence| {
            _ = group.claims.insert(sequence, renewed.clone())
        });
        Ok(())
    }

    async fn leave(&self, shards: &[ShardId]) -> Result<()> {
        self.settle(shards);
        let mut data = self.connection.data();
        for id in shards {
            let claims =
                data.group(id, &self.group).into_iter().flat_map(|g| g.claims.values_mut());
            for claim in claims.filter(|claim| claim.text == self.member) {
                *claim = lease_of(&self.member, Duration::ZERO);
            }
        }
        Ok(())
    }
}
