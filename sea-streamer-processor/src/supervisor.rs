//! When a task is opened again, when a run stops, and what it returns: the same for handlers and operators.

use std::{fmt::Display, time::Duration};

use futures::future::OptionFuture;
use sea_streamer_types::{
    BadLine, Error, ErrorKind, Result, internal::HealthReporter, telemetry::RETRIES,
};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::{
    meters::log_loss,
    settings::{OnFailure, Summary},
    stop::Stop,
};

/// Long enough for a member that has lost its shard to hear so, and not fence the new owner in turn.
pub(crate) const PAUSE_BEFORE_REOPENING: Duration = Duration::from_secs(1);
/// Even after the deadline, acknowledgements get this long to be committed.
const LEAST_TIME_TO_CLOSE: Duration = Duration::from_secs(2);

/// Whether a task that failed so should go on from its checkpoint. `is_shared` is whether a group gives
/// out the tasks.
pub(crate) fn is_in_doubt(error: &Error, is_shared: bool) -> bool {
    match error.kind() {
        // Without a group to say who is right, the later instance is.
        ErrorKind::Fenced => is_shared,
        kind => kind == ErrorKind::OutcomeUnknown || error.is_retryable(),
    }
}

pub(crate) fn report_reopening(task: impl Display, error: &Error, reporter: &HealthReporter) {
    tracing::warn!("{task} goes on from its checkpoint, after: {error:#}");
    RETRIES.count_error("committing", error);
    reporter.trouble(Some(error));
}

/// Skips a line of input that is no message, if the policy says so, or else returns the error. An input
/// goes on after such an error, and repeats any other.
pub(crate) fn skip_bad_line(error: Error, on_failure: &OnFailure) -> Result<Summary> {
    if *on_failure != OnFailure::Skip || error.cause_as::<BadLine>().is_none() {
        return Err(error);
    }
    tracing::warn!("this is skipped: {error:#}");
    Ok(Summary { skipped: 1, ..Summary::default() })
}

/// The time that a run has left to finish what it has begun.
pub(crate) struct Drain {
    requests: Stop,
    was_requested: bool,
    timeout: Duration,
    deadline: Option<Instant>,
}

impl Drain {
    pub(crate) fn new(requests: Stop, timeout: Duration) -> Self {
        Self { requests, was_requested: false, timeout, deadline: None }
    }

    pub(crate) fn begin(&mut self) {
        // A timeout too long for the clock is as good as one that never ends.
        let timeout = self.timeout.min(Duration::from_secs(u32::MAX.into()));
        self.deadline.get_or_insert(Instant::now() + timeout);
    }

    pub(crate) fn cut_short(&mut self) {
        self.deadline = Some(Instant::now());
    }

    #[cfg(feature = "topology")]
    pub(crate) fn was_requested(&self) -> bool {
        self.was_requested
    }

    #[cfg(feature = "topology")]
    pub(crate) fn into_requests(self) -> Stop {
        self.requests
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.deadline.is_some()
    }

    pub(crate) fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Waits until a request begins it, or it is overdue, which a second request makes it. Cancel-safe.
    pub(crate) async fn changed(&mut self) {
        tokio::select! {
            biased;
            () = self.requests.requested() => {}
            Some(()) = OptionFuture::from(self.deadline.map(sleep_until)) => return,
        }
        if std::mem::replace(&mut self.was_requested, true) {
            self.cut_short();
        } else {
            self.begin();
        }
    }

    /// Waits for the inputs and outputs to be closed, within what is left of the time.
    pub(crate) async fn close(&self, closing: impl Future<Output = Result<()>>) -> Result<()> {
        let Some(deadline) = self.deadline else { return closing.await };
        let late =
            || Error::new(ErrorKind::OutcomeUnknown, "the last commit was not confirmed in time");
        let deadline = deadline.max(Instant::now() + LEAST_TIME_TO_CLOSE);
        timeout_at(deadline, closing).await.unwrap_or_else(|_| Err(late()))
    }
}

/// The error of a drain that is overdue. `undone` completes "stopped before".
pub(crate) fn overdue(undone: impl Display) -> Error {
    let message =
        format!("stopped before {undone}, because draining took too long or was interrupted");
    Error::new(ErrorKind::OutcomeUnknown, message)
}

/// The first failure and the first loss of a run.
#[derive(Default)]
pub(crate) struct Outcome {
    failure: Option<Error>,
    loss: Option<Error>,
}

impl Outcome {
    pub(crate) fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    #[cfg(feature = "topology")]
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// The run goes on, so this is logged now and returned at the end.
    pub(crate) fn lose(&mut self, error: Error) {
        log_loss(&error);
        self.loss.get_or_insert(error.context("messages were lost on the way"));
    }

    /// What a run with so many `outputs` returns, once it has been `closed`.
    pub(crate) fn into_result(self, closed: Result<()>, outputs: usize) -> Result<()> {
        let is_broken_pipe = |error: &Error| error.kind() == ErrorKind::BrokenPipe;
        // A reader that has gone is the least of troubles, and must not hide a loss.
        let failure = self.failure.filter(|error| !is_broken_pipe(error) || self.loss.is_none());
        match failure.or(self.loss).map_or(closed, Err) {
            // As with `| head`, the only reader has had all that it wanted.
            Err(error) if is_broken_pipe(&error) && outputs == 1 => Ok(()),
            result => result,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio_util::sync::CancellationToken;

    use super::*;

    #[test]
    fn a_reader_that_has_gone_hides_no_loss_and_no_other_outputs_failure() {
        use ErrorKind::{Backend, BrokenPipe, DataLoss};
        for (failure, is_lossy, outputs, expected) in [
            (BrokenPipe, false, 1, None),
            (BrokenPipe, false, 2, Some(BrokenPipe)),
            (BrokenPipe, true, 1, Some(DataLoss)),
            (BrokenPipe, true, 2, Some(DataLoss)),
            (Backend, true, 1, Some(Backend)),
        ] {
            let mut outcome = Outcome::default();
            outcome.fail(Error::new(failure, "first"));
            outcome.fail(Error::new(ErrorKind::Config, "second"));
            if is_lossy {
                outcome.lose(Error::new(DataLoss, "gone"));
            }
            assert_eq!(outcome.into_result(Ok(()), outputs).err().map(|e| e.kind()), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_drain_ends_at_its_timeout_and_closing_gets_a_little_longer() {
        let (token, timeout, start) =
            (CancellationToken::new(), Duration::from_secs(9), Instant::now());
        let mut drain = Drain::new(Stop::new(Some(token.clone())).unwrap(), timeout);
        token.cancel();
        drain.changed().await;
        assert!(drain.has_begun() && !drain.is_overdue());
        drain.changed().await;
        assert!(drain.is_overdue());
        let late = drain.close(std::future::pending()).await.unwrap_err();
        assert_eq!(late.kind(), ErrorKind::OutcomeUnknown);
        assert_eq!(start.elapsed(), timeout + LEAST_TIME_TO_CLOSE);
    }
}
