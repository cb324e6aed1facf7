//! Tells whether a local copy of a task's rows is an earlier state of the table on the server.
//!
//! Versions alone cannot tell, because a server that is restored from a backup gives them out again. So
//! each holder of the task begins an epoch with a random name, as a Kafka leader does, and the checkpoint
//! lists the latest epochs. A holder cannot go on after a rollback, so an epoch has only one history.

use sea_streamer_types::Bytes;
use serde::{Deserialize, Serialize};

/// A copy that has missed more takeovers than this is rebuilt.
const REMEMBERED_EPOCHS: usize = 12;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Lineage {
    /// Tells this table from one that was reset, or is on another server.
    incarnation: String,
    /// Each epoch's name and the table's version before it, oldest first.
    #[serde(default)]
    epochs: Vec<(u32, u64)>,
}

/// Which state of which table a local copy has.
pub(super) struct Stamp {
    pub(super) version: u64,
    epoch: u32,
    incarnation: Vec<u8>,
}

impl Lineage {
    /// The lineage for a new holder of a table that has this lineage and `version`.
    pub(super) fn with_new_epoch(mut self, version: u64) -> Self {
        if self.incarnation.is_empty() {
            self.incarnation = uuid::Uuid::new_v4().simple().to_string();
        }
        self.epochs.push((uuid::Uuid::new_v4().as_fields().0, version));
        self.epochs.drain(..self.epochs.len().saturating_sub(REMEMBERED_EPOCHS));
        self
    }

    /// For a copy of this table at `version`, which was committed in the latest epoch.
    pub(super) fn stamp(&self, version: u64) -> Option<Bytes> {
        let (epoch, _) = self.epochs.last()?;
        Some(
            [&version.to_be_bytes()[..], &epoch.to_be_bytes(), self.incarnation.as_bytes()]
                .concat()
                .into(),
        )
    }

    /// Whether the table, which is at `version` now, has once been as the stamp says.
    pub(super) fn descends_from(&self, stamp: &Stamp, version: u64) -> bool {
        let Some(place) = self.epochs.iter().position(|(name, _)| *name == stamp.epoch) else {
            return false;
        };
        let last_of_epoch = self.epochs.get(place + 1).map_or(version, |(_, before)| *before);
        self.incarnation.as_bytes() == stamp.incarnation && stamp.version <= last_of_epoch
    }
}

impl Stamp {
    pub(super) fn parse(row: &[u8]) -> Option<Self> {
        let (version, rest) = row.split_first_chunk()?;
        let (epoch, incarnation) = rest.split_first_chunk()?;
        let (version, epoch) = (u64::from_be_bytes(*version), u32::from_be_bytes(*epoch));
        Some(Self { version, epoch, incarnation: incarnation.to_vec() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Default)]
    struct Table {
        lineage: Lineage,
        /// A number for each commit that led here. The version is their count.
        commits: Vec<usize>,
    }

    proptest! {
        /// Each step takes some earlier state of the table, opens it and commits a few times.
        #[test]
        fn accepts_just_the_copies_that_are_earlier_states(
            steps in prop::collection::vec((any::<prop::sample::Index>(), 1..4usize), 1..REMEMBERED_EPOCHS)
        ) {
            let mut states = vec![Table::default()];
            for (restored, commits) in steps {
                let mut table = restored.get(&states).clone();
                table.lineage = table.lineage.with_new_epoch(table.commits.len() as u64);
                for _ in 0..commits {
                    table.commits.push(states.len());
                    states.push(table.clone());
                }
            }
            for (copy, table) in states[1..].iter().flat_map(|copy| states.iter().map(move |table| (copy, table))) {
                let stamp = Stamp::parse(&copy.lineage.stamp(copy.commits.len() as u64).unwrap()).unwrap();
                let is_accepted = table.lineage.descends_from(&stamp, table.commits.len() as u64);
                prop_assert_eq!(is_accepted, table.commits.starts_with(&copy.commits));
            }
        }
    }
}
