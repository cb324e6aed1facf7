use std::{ops::AddAssign, time::Duration};

use sea_streamer_types::{Result, StreamUrl, backend::OptionValue};

/// What a [`Processor`](crate::Processor) promises of its output.
///
/// Under either, a handler may run more than once for a message, so its own side effects may repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Guarantee {
    /// Input is acknowledged only when its output is durable. A crash may repeat output.
    AtLeastOnce,
    /// Output and the input's position commit in one transaction, so output is written once.
    ExactlyOnce,
}

impl OptionValue for Guarantee {
    fn parse(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "at-least-once" => Ok(Self::AtLeastOnce),
            "exactly-once" => Ok(Self::ExactlyOnce),
            _ => Err(crate::wrong(format!("{text:?} is not one of at-least-once, exactly-once"))),
        }
    }
}

/// What happens to a message that has failed for good. `on_failure=stop`, `on_failure=skip` or
/// `dead_letter=URL` on an input's URL overrides it.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// Finish the messages before it, leave it unacknowledged, and return the error.
    Stop,
    /// Log it and go on.
    Skip,
    /// Send it to this URL, with headers that say where it came from and why it failed, and go on.
    DeadLetter(String),
}

impl OnFailure {
    /// The policy that these inputs' URLs set, if any does.
    pub(crate) fn of(urls: &[StreamUrl]) -> Result<Option<Self>> {
        let named = agreed::<String>(urls, "on_failure")?.map(|name| name.to_ascii_lowercase());
        match (named.as_deref(), agreed(urls, "dead_letter")?) {
            (None, url) => Ok(url.map(Self::DeadLetter)),
            (Some(_), Some(_)) => {
                Err(crate::wrong("give either on_failure= or dead_letter=, not both"))
            }
            (Some("stop"), None) => Ok(Some(Self::Stop)),
            (Some("skip"), None) => Ok(Some(Self::Skip)),
            (Some(other), None) => Err(crate::wrong(format!(
                "option on_failure: {other:?} is not one of stop, skip; for dead letters, use dead_letter=URL"
            ))),
        }
    }
}

/// The value of an option that any of the inputs' URLs may have.
pub(crate) fn agreed<T: OptionValue + PartialEq>(
    urls: &[StreamUrl],
    name: &str,
) -> Result<Option<T>> {
    let mut values =
        urls.iter().filter_map(|url| url.option(name).transpose()).collect::<Result<Vec<T>>>()?;
    values.dedup();
    match values.len() {
        ..2 => Ok(values.pop()),
        _ => Err(crate::wrong(format!(
            "the inputs' URLs differ in {name}=, and there is one for all"
        ))),
    }
}

/// Leaves the URL out, because it may hold a password.
impl std::fmt::Debug for OnFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Stop => "Stop",
            Self::Skip => "Skip",
            Self::DeadLetter(_) => "DeadLetter",
        })
    }
}

/// What a run got done. It counts only work whose output was written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Input messages that the handler succeeded on.
    pub processed: u64,
    /// Messages that it emitted.
    pub emitted: u64,
    /// Input messages that failed and were skipped; in a topology, also records that lacked a key.
    pub skipped: u64,
    /// Input messages that failed and went to the dead-letter stream.
    pub dead_lettered: u64,
    /// Times that a message was put off for a [later retry](crate::Processor::retry_later).
    pub postponed: u64,
    /// Records of a topology that came too late for a window.
    pub late: u64,
    /// Rows of a topology's state that were read from its server.
    pub restored: u64,
}

impl AddAssign for Summary {
    fn add_assign(&mut self, other: Self) {
        self.processed += other.processed;
        self.emitted += other.emitted;
        self.skipped += other.skipped;
        self.dead_lettered += other.dead_lettered;
        self.postponed += other.postponed;
        self.late += other.late;
        self.restored += other.restored;
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// If the program has set it.
    pub(crate) concurrency: Option<usize>,
    /// Whether the handler runs on threads of its own.
    pub(crate) is_parallel: bool,
    pub(crate) max_in_flight: usize,
    /// The largest micro-batch, and how long one waits to fill.
    pub(crate) batching: Option<(usize, Duration)>,
    pub(crate) retries: usize,
    pub(crate) backoff: (Duration, Duration),
    pub(crate) timeout: Option<Duration>,
    pub(crate) on_failure: OnFailure,
    pub(crate) drain_timeout: Duration,
}

impl Settings {
    pub(crate) fn concurrency(&self) -> usize {
        self.concurrency.unwrap_or(1)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            concurrency: None,
            is_parallel: false,
            max_in_flight: 32_000,
            batching: None,
            retries: 2,
            backoff: (Duration::from_millis(100), Duration::from_secs(10)),
            timeout: None,
            on_failure: OnFailure::Stop,
            drain_timeout: Duration::from_secs(30),
        }
    }
}

/// Far above any real wait, and low enough that no deadline overflows.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(365 * 86_400);
