//! One watermark out of several, each of which may be idle. It is pure: the time is an argument.
//!
//! Event time goes by the slowest that is not idle, or by the furthest if all are. But when a producer
//! pauses, all turn idle together, and the first to wake would leave the others' backlog behind. So
//! after a lull, those that are idle get as long again to wake, and until then count as being where
//! the furthest was before it.

use std::time::Duration;

use tokio::time::Instant;

use crate::topology::{
    event::NO_TIME,
    senders::{Activity, Watermark},
};

pub(super) struct Combiner {
    idle: Duration,
    furthest: i64,
    /// When `furthest` last moved.
    moved: Instant,
    were_all_idle: bool,
    /// Until when the idle ones are waited for, and at what time.
    grace: Option<(Instant, i64)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Combined {
    pub(super) watermark: Watermark,
    /// The place of the one that holds it back, unless all are idle.
    pub(super) slowest: Option<usize>,
}

impl Combiner {
    pub(super) fn new(idle: Duration, now: Instant) -> Self {
        Self { idle, furthest: NO_TIME, moved: now, were_all_idle: false, grace: None }
    }

    #[inline]
    pub(super) fn combine(
        &mut self,
        watermarks: impl IntoIterator<Item = Watermark>,
        now: Instant,
    ) -> Combined {
        let (mut furthest, mut activity) = (NO_TIME, Activity::Idle);
        let (mut slowest, mut slowest_idle) = (None, None);
        for (place, watermark) in watermarks.into_iter().enumerate() {
            (furthest, activity) = (furthest.max(watermark.time), activity.max(watermark.activity));
            let of_its_kind =
                if watermark.activity == Activity::Idle { &mut slowest_idle } else { &mut slowest };
            if of_its_kind.is_none_or(|(time, _)| watermark.time < time) {
                *of_its_kind = Some((watermark.time, place));
            }
        }
        self.follow(furthest, activity == Activity::Idle, now);
        if let (Some((_, floor)), Some((time, place))) = (self.grace, slowest_idle) {
            let waited_for = (time.max(floor), place);
            slowest = Some(slowest.map_or(waited_for, |active| active.min(waited_for)));
            activity = activity.max(Activity::CaughtUp);
        }
        let time = slowest.map_or(furthest, |(time, _)| time);
        Combined {
            watermark: Watermark { time, activity },
            slowest: slowest.map(|(_, place)| place),
        }
    }

    fn follow(&mut self, furthest: i64, are_all_idle: bool, now: Instant) {
        let has_moved = furthest > self.furthest;
        // Inputs turn idle a moment apart, so a lull counts before the last of them has.
        let ends_a_lull = has_moved && now.saturating_duration_since(self.moved) >= self.idle / 2
            || self.were_all_idle && !are_all_idle;
        if ends_a_lull {
            self.grace = Some((now + self.idle, self.furthest));
        }
        self.grace.take_if(|(until, _)| *until <= now);
        if has_moved {
            (self.furthest, self.moved) = (furthest, now);
        }
        self.were_all_idle = are_all_idle;
    }

    /// When the result changes by itself.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.grace.map(|(until, _)| until)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const IDLE: u64 = 100;

    /// Shards that turn idle by themselves, on a clock of milliseconds.
    struct Shards {
        start: Instant,
        combiner: Combiner,
        /// Each one's event time, and when it was heard.
        shards: Vec<(i64, u64)>,
        watermark: i64,
    }

    impl Shards {
        fn new(count: usize) -> Self {
            let start = Instant::now();
            let combiner = Combiner::new(Duration::from_millis(IDLE), start);
            Self { start, combiner, shards: vec![(0, 0); count], watermark: 0 }
        }

        fn look(&mut self, now: u64) -> Combined {
            let activity =
                |heard| if now - heard >= IDLE { Activity::Idle } else { Activity::CaughtUp };
            let watermarks = self
                .shards
                .iter()
                .map(|&(time, heard)| Watermark { time, activity: activity(heard) });
            let combined =
                self.combiner.combine(watermarks, self.start + Duration::from_millis(now));
            self.watermark = self.watermark.max(combined.watermark.time);
            combined
        }

        fn hear(&mut self, now: u64, shard: usize, time: i64) -> Combined {
            self.shards[shard] = (time, now);
            self.look(now)
        }
    }

    proptest! {
        /// A producer writes to all shards in order of time, and each burst arrives shard by shard.
        #[test]
        fn no_pause_makes_a_record_late(
            pauses in prop::collection::vec((0..3 * IDLE, Just(vec![0, 1, 2]).prop_shuffle()), 1..20)
        ) {
            let (mut shards, mut now) = (Shards::new(3), 0);
            for (burst, (pause, order)) in (1..).zip(pauses) {
                (now..now + pause).for_each(|tick| _ = shards.look(tick));
                now += pause;
                for shard in order {
                    prop_assert!(shards.watermark < 10 * burst, "burst {burst} at {now}");
                    shards.hear(now, shard, 10 * burst + 9);
                    now += IDLE / 10;
                }
            }
        }

        #[test]
        fn a_dead_shard_holds_nothing_for_good(gap in 1..3 * IDLE) {
            let mut shards = Shards::new(2);
            for record in 1..=3 * IDLE {
                shards.hear(record * gap, 0, record as i64);
            }
            prop_assert!(shards.watermark >= 3 * IDLE as i64 - 1);
        }
    }

    #[test]
    fn it_names_the_slowest_and_goes_to_the_furthest_when_all_are_idle() {
        let mut shards = Shards::new(3);
        shards.hear(1, 0, 30);
        shards.hear(1, 2, 20);
        assert_eq!((shards.hear(1, 1, 50).slowest, shards.watermark), (Some(2), 20));
        assert_eq!((shards.look(1 + IDLE).slowest, shards.watermark), (None, 50));
        assert_eq!((shards.hear(2 * IDLE, 1, 90).slowest, shards.watermark), (Some(2), 50));
        assert_eq!(
            shards.combiner.deadline(),
            Some(shards.start + Duration::from_millis(3 * IDLE))
        );
        assert_eq!(
            shards.look(3 * IDLE).watermark,
            Watermark { time: 90, activity: Activity::Idle }
        );
    }
}
