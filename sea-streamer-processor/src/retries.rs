//! Whether, and after what pause, a user's call is made again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::{OnFailure, failure::Kind};

/// The failures of one call.
pub(crate) struct Retries {
    most: usize,
    backoff: (Duration, Duration),
    /// Going on would give up every message for as long as an outage lasts.
    outlasts_outages: bool,
    pauses: Option<ExponentialBackoff>,
    pub(crate) failures: usize,
}

impl Retries {
    pub(crate) fn new(most: usize, backoff: (Duration, Duration), policy: &OnFailure) -> Self {
        Self {
            most,
            backoff,
            outlasts_outages: *policy != OnFailure::Stop,
            pauses: None,
            failures: 0,
        }
    }

    /// `None` if it is time to give up.
    pub(crate) fn pause_after(&mut self, failure: Kind) -> Option<Duration> {
        self.failures += 1;
        let goes_on = match failure {
            Kind::Permanent => false,
            Kind::CodecOutage => true,
            Kind::Outage if self.outlasts_outages => true,
            Kind::Outage | Kind::Unknown => self.failures <= self.most,
        };
        let (first, longest) = self.backoff;
        let plan = || {
            ExponentialBuilder::new()
                .with_min_delay(first)
                .with_max_delay(longest)
                .without_max_times()
                .build()
        };
        self.pauses.get_or_insert_with(plan).next().filter(|_| goes_on)
    }
}
