//! Which lanes may have something to write, so that a turn of the loop does not look at them all.

use std::collections::BTreeSet;

use tokio::time::Instant;

use crate::window::LaneId;

#[derive(Default)]
pub(super) struct Agenda {
    /// In the order of their first messages, which is the order that their output is written in.
    changed: BTreeSet<LaneId>,
    /// Those with output that wait for the pace, by when their last write began.
    paced: BTreeSet<(Instant, LaneId)>,
}

impl Agenda {
    pub(super) fn add(&mut self, lanes: impl IntoIterator<Item = LaneId>) {
        self.changed.extend(lanes);
    }

    pub(super) fn postpone(&mut self, lane: LaneId, wrote: Instant) {
        self.paced.insert((wrote, lane));
    }

    /// The next lane to look at. `is_rested` says whether a write that began then is long enough ago.
    pub(super) fn next(&mut self, is_rested: impl Fn(Instant) -> bool) -> Option<LaneId> {
        if self.earliest().is_some_and(is_rested) {
            return self.paced.pop_first().map(|(_, lane)| lane);
        }
        self.changed.pop_first()
    }

    /// When the last write began of the lane that has waited longest.
    pub(super) fn earliest(&self) -> Option<Instant> {
        self.paced.first().map(|(wrote, _)| *wrote)
    }
}
