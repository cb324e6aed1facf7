use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::{Error, Health, Result, runtime::health::HealthReporter, telemetry::RETRIES};

const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const WARN_EVERY: u32 = 20;

fn pauses() -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(LONGEST_PAUSE)
        .with_jitter()
        .without_max_times()
        .build()
}

/// Paces the retries of one activity, and logs an outage without flooding the log.
#[derive(Debug)]
pub struct Backoff {
    activity: &'static str,
    pauses: ExponentialBackoff,
    failures: u32,
    reporter: Option<HealthReporter>,
}

impl Backoff {
    /// `activity` is for the log, as in "reading".
    pub fn new(activity: &'static str) -> Self {
        Self { activity, pauses: pauses(), failures: 0, reporter: None }
    }

    /// Shows each outage in `health` too.
    #[must_use]
    pub fn reporting_to(self, health: &Health) -> Self {
        Self { reporter: Some(HealthReporter::helper(health)), ..self }
    }

    /// Notes a failure.
    pub fn failed(&mut self, error: &Error) {
        RETRIES.count_error(self.activity, error);
        self.reporter.iter().for_each(|reporter| reporter.trouble(Some(error)));
        if self.failures.is_multiple_of(WARN_EVERY) {
            tracing::warn!("{} failed and will be retried: {error:#}", self.activity);
        }
        self.failures = self.failures.wrapping_add(1);
    }

    /// Notes a failure, and waits: longer each time, up to about a second.
    pub async fn pause_after(&mut self, error: &Error) {
        tokio::time::sleep(self.pause_for(error)).await;
    }

    /// Notes a failure, and says how long to wait.
    pub fn pause_for(&mut self, error: &Error) -> Duration {
        self.failed(error);
        self.pauses.next().unwrap_or(LONGEST_PAUSE)
    }

    /// Ends an outage, if there was one.
    pub fn succeeded(&mut self) {
        if self.failures > 0 {
            tracing::info!("{} works again", self.activity);
            (self.pauses, self.failures) = (pauses(), 0);
            self.reporter.iter().for_each(|reporter| reporter.trouble(None));
        }
    }
}

/// Repeats `attempt` while it fails in a way that a retry can help, for up to `patience`.
///
/// # Errors
/// The last attempt's.
pub async fn retry_for<T, F: Future<Output = Result<T>>>(
    activity: &'static str,
    patience: Duration,
    mut attempt: impl FnMut() -> F,
) -> Result<T> {
    let started = tokio::time::Instant::now();
    let mut backoff = Backoff::new(activity);
    loop {
        match attempt().await {
            Err(error) if error.is_retryable() && started.elapsed() < patience => {
                backoff.pause_after(&error).await;
            }
            result => return result,
        }
    }
}
