//! Which shards a member has, and when it lets each go. It is pure: the time is an argument.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use tokio::time::Instant;

use crate::{ShardId, backend::Change};

/// A member's shards, each of which is opening, active or being revoked.
#[derive(Debug)]
pub struct Ownership {
    handover: Duration,
    /// Those that are opening or active.
    held: HashSet<ShardId>,
    /// In the order of their assignment.
    opening: Vec<ShardId>,
    /// Each with the time at which it goes, whether its work is done or not.
    revoking: BTreeMap<ShardId, Instant>,
}

/// Shards that can be released now.
#[derive(Debug, Default, PartialEq)]
pub struct Handover {
    /// All of them.
    pub shards: Vec<ShardId>,
    /// Those of them whose work is not done.
    pub unsettled: Vec<ShardId>,
    /// Some must go even if their positions cannot be stored first.
    pub is_overdue: bool,
}

impl Ownership {
    /// `handover` is how long a shard that is revoked waits for its work to be done.
    pub fn new(handover: Duration) -> Self {
        Self { handover, held: HashSet::new(), opening: Vec::new(), revoking: BTreeMap::new() }
    }

    /// Follows the group.
    pub fn apply(&mut self, change: &Change, now: Instant) {
        match change {
            Change::Assigned(shards) => self.assign(shards.iter().cloned()),
            Change::Revoking(shards) => self.revoke(shards, now),
            Change::Lost(shards) => self.remove(shards),
        }
    }

    /// Takes shards that no group shares out. One that it has already stays as it is.
    pub fn assign(&mut self, shards: impl IntoIterator<Item = ShardId>) {
        for shard in shards {
            self.revoking.remove(&shard);
            if self.held.insert(shard.clone()) {
                self.opening.push(shard);
            }
        }
    }

    fn revoke(&mut self, shards: &[ShardId], now: Instant) {
        let unopened: HashSet<_> = self.opening.iter().collect();
        for shard in shards {
            let is_active = self.held.remove(shard) && !unopened.contains(shard);
            // A handover too long for the clock is as good as one that never ends.
            let patience = self.handover.min(Duration::from_secs(u32::MAX.into()));
            let deadline = if is_active { now + patience } else { now };
            self.revoking.entry(shard.clone()).or_insert(deadline);
        }
        self.opening.retain(|shard| self.held.contains(shard));
    }

    /// Forgets shards that have been released or lost.
    pub fn remove(&mut self, shards: &[ShardId]) {
        for shard in shards {
            self.held.remove(shard);
            self.revoking.remove(shard);
        }
        self.opening.retain(|shard| self.held.contains(shard));
    }

    /// The shards whose reading has yet to begin.
    pub fn opening(&self) -> &[ShardId] {
        &self.opening
    }

    /// Makes those active, and returns them.
    pub fn activate(&mut self) -> Vec<ShardId> {
        std::mem::take(&mut self.opening)
    }

    /// Whether the member has the shard, and is to keep it.
    pub fn keeps(&self, shard: &ShardId) -> bool {
        self.held.contains(shard)
    }

    /// Whether the member has the shard, if only until its handover.
    pub fn has(&self, shard: &ShardId) -> bool {
        self.keeps(shard) || self.revoking.contains_key(shard)
    }

    /// Whether the member has no shard.
    pub fn is_empty(&self) -> bool {
        self.held.is_empty() && self.revoking.is_empty()
    }

    /// The shards being revoked whose work `is_settled`, or has had its time.
    pub fn handover(&self, now: Instant, mut is_settled: impl FnMut(&ShardId) -> bool) -> Handover {
        let mut handover = Handover::default();
        for (shard, deadline) in &self.revoking {
            let (is_late, is_settled) = (*deadline <= now, is_settled(shard));
            if is_late || is_settled {
                handover.shards.push(shard.clone());
                handover.unsettled.extend((!is_settled).then(|| shard.clone()));
                handover.is_overdue |= is_late;
            }
        }
        handover
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    const HANDOVER: u64 = 5;

    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Phase {
        Absent,
        Opening,
        Active,
        RevokedUntil(u64),
    }

    fn shard(index: usize) -> ShardId {
        ShardId::new("s", index as u32)
    }

    proptest! {
        #[test]
        fn each_shard_follows_the_diagram(steps in vec((0..5, vec(0..4usize, 0..4)), 0..40)) {
            let (start, mut phases) = (Instant::now(), [Phase::Absent; 4]);
            let mut ownership = Ownership::new(Duration::from_secs(HANDOVER));
            for (second, (step, named)) in (0..).zip(steps) {
                let now = start + Duration::from_secs(second);
                let shards: Vec<_> = named.iter().copied().map(shard).collect();
                let mut released = Handover::default();
                match step {
                    0 => ownership.apply(&Change::Assigned(shards), now),
                    1 => ownership.apply(&Change::Revoking(shards), now),
                    2 => ownership.apply(&Change::Lost(shards), now),
                    3 => _ = ownership.activate(),
                    _ => released = ownership.handover(now, |shard| shards.contains(shard)),
                }
                ownership.remove(&released.shards);
                for (index, phase) in phases.iter_mut().enumerate() {
                    let (is_named, shard) = (named.contains(&index), shard(index));
                    let is_late = matches!(*phase, Phase::RevokedUntil(until) if until <= second);
                    prop_assert_eq!(released.unsettled.contains(&shard), step == 4 && is_late && !is_named);
                    *phase = match (step, *phase) {
                        (0, Phase::Absent | Phase::RevokedUntil(_)) if is_named => Phase::Opening,
                        (1, Phase::Active) if is_named => Phase::RevokedUntil(second + HANDOVER),
                        (1, Phase::Absent | Phase::Opening) if is_named => Phase::RevokedUntil(second),
                        (2, _) if is_named => Phase::Absent,
                        (3, Phase::Opening) => Phase::Active,
                        (4, Phase::RevokedUntil(_)) if is_named || is_late => Phase::Absent,
                        (_, phase) => phase,
                    };
                    let opening = ownership.opening().iter().filter(|other| **other == shard).count();
                    prop_assert_eq!(opening, usize::from(*phase == Phase::Opening));
                    prop_assert_eq!(ownership.keeps(&shard), matches!(phase, Phase::Opening | Phase::Active));
                    prop_assert_eq!(ownership.has(&shard), *phase != Phase::Absent);
                }
            }
        }
    }
}
