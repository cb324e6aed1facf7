use std::collections::BTreeMap;

use crate::{Error, Result};

const DISTINCT_CAUSES: usize = 64;

/// The failed messages that the program has not been told of through their deliveries.
#[derive(Default)]
pub(super) struct Failures {
    /// Keyed by batch number. Past the limit, an entry also counts the batches after it.
    unawaited: BTreeMap<u64, (u64, Error)>,
}

impl Failures {
    pub(super) fn record<T>(&mut self, batch: u64, results: &[Result<T>]) {
        let mut errors = results.iter().filter_map(|result| result.as_ref().err());
        let Some(cause) = errors.next() else {
            return;
        };
        let count = 1 + errors.count() as u64;
        let is_full = self.unawaited.len() >= DISTINCT_CAUSES;
        match self.unawaited.last_entry().filter(|_| is_full) {
            Some(mut last) => last.get_mut().0 += count,
            None => _ = self.unawaited.insert(batch, (count, cause.clone())),
        }
    }

    pub(super) fn awaited(&mut self, batch: u64) {
        // After `clear`, every entry is for a later batch, and an old delivery finds none.
        if let Some((&key, (count, _))) = self.unawaited.range_mut(..=batch).next_back() {
            *count -= 1;
            if *count == 0 {
                self.unawaited.remove(&key);
            }
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Some((_, cause)) = self.unawaited.values().next() else {
            return Ok(());
        };
        let count: u64 = self.unawaited.values().map(|(count, _)| count).sum();
        let cause = cause.clone().with_retryable(false);
        Err(cause.context(format_args!("{} failed", messages(count))))
    }

    pub(super) fn clear(&mut self) -> Option<Error> {
        let error = self.check().err();
        self.unawaited.clear();
        error
    }
}

pub(super) fn messages(count: u64) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn fails_until_every_failure_was_awaited(
            order in (1u64..200).prop_flat_map(|n| Just((1..=n).collect::<Vec<_>>()).prop_shuffle())
        ) {
            let mut failures = Failures::default();
            for batch in 1..=order.len() as u64 {
                failures.record(batch, &[Ok(()), Err(Error::config("refused"))]);
            }
            prop_assert!(failures.unawaited.len() <= DISTINCT_CAUSES);
            for batch in order {
                prop_assert!(failures.check().is_err());
                failures.awaited(batch);
            }
            prop_assert!(failures.check().is_ok());
        }
    }
}
