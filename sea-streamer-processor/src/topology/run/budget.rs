//! How much a task may put into a batch, so that all of a stage's tasks together stay within bounds.
//!
//! Each is sure of a small share. Beyond that they draw on what the others leave, so one busy shard among
//! a thousand still gets large commits.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// For the batches that are being made and those that are being committed.
const STAGE_BYTES: usize = 24 << 20;
const LEAST_BATCH: usize = 8 << 10;
const LARGEST_BATCH: usize = 8 << 20;

/// The bytes that a stage's tasks hold.
#[derive(Clone, Default)]
pub(super) struct Budget(Arc<AtomicUsize>);

/// One task's part of a budget.
pub(super) struct Share {
    budget: Budget,
    assured: usize,
    sealed: usize,
    open: usize,
}

impl Budget {
    pub(super) fn share(&self, tasks: u32) -> Share {
        let assured = LEAST_BATCH.max(STAGE_BYTES / 2 / tasks as usize);
        Share { budget: self.clone(), assured, sealed: 0, open: 0 }
    }
}

impl Share {
    /// The size at which the open batch is full.
    pub(super) fn limit(&self) -> usize {
        let left = STAGE_BYTES.saturating_sub(self.budget.0.load(Relaxed));
        self.assured.max(self.open + left / 8).min(LARGEST_BATCH)
    }

    pub(super) fn set_open(&mut self, bytes: usize) {
        self.budget.0.fetch_add(bytes, Relaxed);
        self.budget.0.fetch_sub(std::mem::replace(&mut self.open, bytes), Relaxed);
    }

    pub(super) fn seal(&mut self) {
        self.sealed += std::mem::take(&mut self.open);
    }

    pub(super) fn free_sealed(&mut self) {
        self.budget.0.fetch_sub(std::mem::take(&mut self.sealed), Relaxed);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.sealed + self.open, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_busy_task_gets_large_batches_and_a_thousand_stay_within_bounds() {
        let budget = Budget::default();
        let mut shares: Vec<_> = (0..1000).map(|_| budget.share(1000)).collect();
        assert!(shares[0].limit() >= 1 << 20);
        for _ in ["the batch that is committed", "the next"] {
            for share in &mut shares {
                share.seal();
                share.set_open(share.limit());
            }
        }
        assert!((STAGE_BYTES..=2 * STAGE_BYTES).contains(&budget.0.load(Relaxed)));
        shares.truncate(1);
        shares[0].free_sealed();
        shares[0].set_open(0);
        assert_eq!(budget.0.load(Relaxed), 0);
    }
}
