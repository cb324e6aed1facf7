//! Readiness, gathered from everything that reports to one handle.

use std::{
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, ErrorKind, Result};

/// How long an answer may be overdue, and how long a failure that does not recur is remembered.
const PATIENCE: Duration = Duration::from_secs(5);
const REMEMBERED_FAILURES: usize = 100;

/// Answers a readiness probe for all the producers, consumers and processors that are given it.
/// Cheap to clone, and asking never waits for a server.
///
/// ```
/// # use sea_streamer_types::{ConsumerOptions, Health};
/// let health = Health::new();
/// let options = ConsumerOptions::new().health(&health);
/// assert_eq!(health.status().to_string(), "starting");
/// ```
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<Board>>);

/// What a [`Health`] says. It prints as one line, without secrets.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Status {
    /// Everything works, as far as can be told.
    Ready,
    /// Nothing has connected yet, or something is still connecting or joining its group.
    Starting,
    /// A topology is loading state.
    Restoring,
    /// A server is failing, or has owed an answer for five seconds. It is being retried.
    Degraded(Error),
    /// A consumer has failed for good, or a processor's last run has ended with this error.
    Failed(Error),
    /// A processor is draining, or everything has been closed.
    Stopped,
}

#[derive(Default)]
struct Board {
    reports: Vec<Weak<Mutex<Report>>>,
    has_started: bool,
    /// Each under the identity of its processor, oldest first.
    failed_runs: Vec<(u64, Error)>,
}

struct Report {
    is_owner: bool,
    status: Status,
    trouble: Option<(Error, Instant)>,
    waiting_since: Option<Instant>,
}

impl Health {
    /// A handle that nothing reports to yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the [`status`](Self::status) is [`Status::Ready`].
    pub fn is_ready(&self) -> bool {
        matches!(self.status(), Status::Ready)
    }

    /// The worst that anything reports. What has been closed or dropped no longer counts, but a
    /// processor that has failed does, until one with the same inputs runs.
    pub fn status(&self) -> Status {
        let board = self.0.lock();
        if let Some((_, error)) = board.failed_runs.last() {
            return Status::Failed(error.clone());
        }
        let reports: Vec<_> = board.reports.iter().filter_map(Weak::upgrade).collect();
        let is_running = reports.iter().any(|report| report.lock().is_owner);
        let worst = reports.iter().map(|report| report.lock().status()).max_by_key(Status::gravity);
        match worst.filter(|_| is_running) {
            Some(worst) => worst,
            None if board.has_started => Status::Stopped,
            None => Status::Starting,
        }
    }
}

/// Awaits a processor's run, and leaves its failure on show. `identity` tells a restart from another processor.
pub async fn watch_run<T>(
    health: Health,
    identity: u64,
    run: impl Future<Output = Result<T>>,
) -> Result<T> {
    health.0.lock().failed_runs.retain(|(failed, _)| *failed != identity);
    run.await.inspect_err(|error| {
        let failed_runs = &mut health.0.lock().failed_runs;
        if failed_runs.len() == REMEMBERED_FAILURES {
            failed_runs.remove(0);
        }
        failed_runs.push((identity, error.clone()));
    })
}

impl Report {
    fn status(&self) -> Status {
        match (&self.status, &self.trouble, self.waiting_since) {
            (Status::Degraded(_) | Status::Failed(_) | Status::Stopped, ..) => self.status.clone(),
            (_, Some((error, at)), _) if at.elapsed() < PATIENCE => Status::Degraded(error.clone()),
            (_, _, Some(since)) if since.elapsed() >= PATIENCE => {
                let message =
                    format!("no answer has come for {} seconds", since.elapsed().as_secs());
                Status::Degraded(Error::new(ErrorKind::Unavailable, message))
            }
            _ => self.status.clone(),
        }
    }
}

impl Status {
    fn gravity(&self) -> u8 {
        match self {
            Self::Ready => 0,
            Self::Starting => 1,
            Self::Restoring => 2,
            Self::Degraded(_) => 3,
            Self::Stopped => 4,
            Self::Failed(_) => 5,
        }
    }
}

/// One activity's report to a [`Health`], until it is dropped.
pub struct HealthReporter(Arc<Mutex<Report>>);

impl HealthReporter {
    /// For a handle that the program holds. It is [starting](Status::Starting).
    pub fn owner(health: &Health) -> Self {
        Self::new(health, true, Status::Starting)
    }

    /// For background work, which counts only while there is an owner.
    pub fn helper(health: &Health) -> Self {
        Self::new(health, false, Status::Ready)
    }

    fn new(health: &Health, is_owner: bool, status: Status) -> Self {
        let report =
            Arc::new(Mutex::new(Report { is_owner, status, trouble: None, waiting_since: None }));
        let mut board = health.0.lock();
        board.has_started |= is_owner;
        if board.reports.len() == board.reports.capacity() {
            board.reports.retain(|report| report.strong_count() > 0);
        }
        board.reports.push(Arc::downgrade(&report));
        Self(report)
    }

    /// Holds until the next call.
    pub fn set(&self, status: Status) {
        self.0.lock().status = status;
    }

    /// Notes a failure that is being retried, or with `None` its end. It lapses unless it recurs.
    pub fn trouble(&self, error: Option<&Error>) {
        self.0.lock().trouble = error.map(|error| (error.clone(), Instant::now()));
    }

    /// When the oldest unanswered request was made.
    pub fn waiting_since(&self, since: Option<Instant>) {
        self.0.lock().waiting_since = since;
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready => f.write_str("ready"),
            Self::Starting => f.write_str("starting"),
            Self::Restoring => f.write_str("restoring"),
            Self::Degraded(error) => write!(f, "degraded: {error:#}"),
            Self::Failed(error) => write!(f, "failed: {error:#}"),
            Self::Stopped => f.write_str("stopped"),
        }
    }
}

impl fmt::Debug for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Health({})", self.status())
    }
}

impl fmt::Debug for HealthReporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Beacon({})", self.0.lock().status())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_worst_live_report_decides() {
        let health = Health::new();
        let shown = || health.status().to_string();
        let helper = HealthReporter::helper(&health);
        assert_eq!(shown(), "starting");
        let (one, other) = (HealthReporter::owner(&health), HealthReporter::owner(&health));
        one.set(Status::Ready);
        assert_eq!(shown(), "starting");
        drop(other);
        assert!(health.is_ready());

        helper.trouble(Some(&Error::new(ErrorKind::Unavailable, "refused")));
        assert_eq!(shown(), "degraded: refused");
        helper.waiting_since(Some(Instant::now()));
        tokio::time::advance(PATIENCE).await;
        assert_eq!(shown(), "degraded: no answer has come for 5 seconds");
        helper.waiting_since(None);
        assert!(health.is_ready());

        drop(one);
        assert_eq!(shown(), "stopped");
    }

    #[test]
    fn reports_that_have_ended_are_forgotten() {
        let health = Health::new();
        (0..1000).for_each(|_| _ = HealthReporter::helper(&health));
        assert!(health.0.lock().reports.len() < 10);
    }
}
