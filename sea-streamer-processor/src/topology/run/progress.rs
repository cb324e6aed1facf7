//! Up to what moment a shard's messages have all had their effect. A timer that goes by the clock waits
//! for this, so that it does not take a backlog for silence.

use sea_streamer_types::{Sequence, backend::Cursor};

pub(super) struct Progress {
    committed: Sequence,
    done_until: Option<i64>,
    /// The oldest end that has not been reached, and when the shard ended there. Waiting for the
    /// newest would never succeed under a steady backlog.
    awaited: Option<(Sequence, i64)>,
}

impl Progress {
    pub(super) fn new(start: Cursor) -> Self {
        Self { committed: start.next, done_until: None, awaited: None }
    }

    /// All that had arrived by `moment` is before `end`.
    pub(super) fn see_end(&mut self, end: Cursor, moment: i64) {
        if self.awaited.is_none_or(|(awaited, _)| end.next <= awaited) {
            self.awaited = Some((end.next, moment));
        }
        self.settle();
    }

    pub(super) fn commit(&mut self, cursor: Cursor) {
        self.committed = cursor.next;
        self.settle();
    }

    fn settle(&mut self) {
        if let Some((_, moment)) = self.awaited.take_if(|(end, _)| *end <= self.committed) {
            self.done_until = self.done_until.max(Some(moment));
        }
    }

    /// The effects of all that had arrived by this time, in milliseconds, are committed.
    pub(super) fn done_until(&self) -> Option<i64> {
        self.done_until
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(sequence: u64) -> Cursor {
        Cursor::new(sequence.into(), None)
    }

    proptest! {
        #[test]
        fn it_never_passes_an_arrival_that_is_not_committed(
            steps in prop::collection::vec((0u64..4, 0u64..4), 1..50)
        ) {
            let (mut progress, mut ends, mut committed) = (Progress::new(at(0)), Vec::new(), 0);
            for (moment, (arrived, done)) in (0..).zip(steps) {
                let end = ends.last().unwrap_or(&0) + arrived;
                ends.push(end);
                progress.see_end(at(end), moment);
                committed = end.min(committed + done);
                progress.commit(at(committed));
                prop_assert!(progress.done_until().is_none_or(|moment| ends[moment as usize] <= committed));
            }
        }
    }

    #[test]
    fn it_moves_under_a_steady_backlog() {
        let mut progress = Progress::new(at(0));
        for moment in 0..100 {
            progress.see_end(at(moment + 10), moment as i64);
            progress.commit(at(moment));
        }
        assert!(progress.done_until() >= Some(79));
    }
}
