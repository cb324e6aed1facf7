//! How far away a server is, which decides how much has to be under way to keep it busy.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// The longest round trip that requests of the usual size and number make up for.
const NEAR: Duration = Duration::from_millis(2);

/// The quickest answer that a server has given. Slower ones may have waited for messages, or for a core.
#[derive(Debug)]
pub struct Distance(AtomicU64);

impl Default for Distance {
    fn default() -> Self {
        Self(AtomicU64::new(u64::MAX))
    }
}

impl Distance {
    /// The largest [`factor`](Self::factor).
    pub const FARTHEST: usize = 8;

    /// Takes in the time from a request to its answer.
    pub fn note(&self, round_trip: Duration) {
        self.0.fetch_min(round_trip.div_duration_f32(NEAR) as u64, Relaxed);
    }

    /// How many times the usual should be under way. It is 1 until an answer has been timed.
    pub fn factor(&self) -> usize {
        match self.0.load(Relaxed) {
            u64::MAX => 1,
            factor => factor.clamp(1, Self::FARTHEST as u64) as usize,
        }
    }

    /// How many times `usual_bytes` one read should ask for. Reads cannot overlap, because each begins where
    /// the last one ended, so they grow instead: up to twice `prefetch`.
    pub fn read_factor(&self, usual_bytes: usize, prefetch: usize) -> usize {
        self.factor().min(prefetch.saturating_mul(2) / usual_bytes).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quickest_answer_decides_within_the_limits() {
        let distance = Distance::default();
        assert_eq!(distance.factor(), 1);
        for (millis, expected) in [(5000, 8), (9, 4), (700, 4), (0, 1), (50, 1)] {
            distance.note(Duration::from_millis(millis));
            assert_eq!(distance.factor(), expected, "after {millis} ms");
        }
    }

    #[test]
    fn a_small_prefetch_keeps_reads_small() {
        let distance = Distance::default();
        distance.note(Duration::from_millis(20));
        let factors = [1, 1 << 20, 4 << 20, usize::MAX].map(|it| distance.read_factor(1 << 20, it));
        assert_eq!(factors, [1, 2, 8, 8]);
    }
}
