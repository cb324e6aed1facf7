//! Event time that runs on with the clock while a shard is silent. It is pure.

use std::time::Duration;

use crate::topology::event::{NO_TIME, millis};

/// Each step is a commit.
const SHORTEST_STEP: Duration = Duration::from_millis(100);
const LONGEST_STEP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct Silence {
    /// How long it lasts before time moves, which is how far that then stays behind.
    margin: Duration,
    /// Where a silence that began before the task was opened had brought it.
    reached: i64,
}

impl Silence {
    pub(super) fn new(margin: Duration, reached: i64) -> Self {
        Self { margin, reached }
    }

    pub(super) fn end(&mut self) {
        self.reached = NO_TIME;
    }

    fn step(self) -> Duration {
        self.margin.clamp(SHORTEST_STEP, LONGEST_STEP)
    }

    fn run_on(self, length: Duration) -> Duration {
        let steps = length.saturating_sub(self.margin).as_nanos() / self.step().as_nanos();
        self.step().saturating_mul(steps.try_into().unwrap_or(u32::MAX))
    }

    /// The event time of a shard that was at `last`, after a silence of this `length`.
    pub(super) fn time(self, last: i64, length: Duration) -> i64 {
        match millis(self.run_on(length)) {
            run_on @ 1.. if last != NO_TIME => last.max(self.reached).saturating_add(run_on),
            _ => last,
        }
    }

    /// The length at which it next moves.
    pub(super) fn next_step(self, length: Duration) -> Duration {
        self.margin + self.run_on(length) + self.step()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn time_stays_a_margin_behind_and_moves_at_each_step(margin in 0..5000u64, length in 0..20_000u64) {
            let (silence, elapsed) = (Silence::new(Duration::from_millis(margin), NO_TIME), Duration::from_millis(length));
            let (time, next) = (silence.time(0, elapsed), silence.next_step(elapsed));
            prop_assert!((0..1000).contains(&(length.saturating_sub(margin) as i64 - time)));
            prop_assert!(next > elapsed && silence.time(0, next) > time);
            prop_assert_eq!(silence.time(0, next - Duration::from_millis(1)), time);
            prop_assert_eq!(silence.time(NO_TIME, elapsed), NO_TIME);
        }
    }
}
