//! The two ends of a transaction, and what a failure means for the task. These calls block.

use std::time::{Duration, Instant};

use rdkafka::{
    error::{KafkaError, RDKafkaErrorCode as Code},
    producer::Producer,
};
use sea_streamer_types::{Error, ErrorKind, Result};

use crate::{
    config::Config,
    writer::{Client, WHY_LATE},
};

/// Longer than another task's abandoned transaction stays open, by default.
pub(super) const PATIENCE: Duration = Duration::from_secs(90);

/// Whether the server has said what is wrong with a message or its topic, so that trying again is
/// no use. Any other failure is of the producer or of the moment, and a new producer may succeed.
pub(super) fn is_definite(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), TooLarge | InvalidData | Unauthorized | NotFound | Config | Unsupported)
}

pub(super) struct Transaction {
    client: Client,
    /// When the broker may abort it for taking too long.
    deadline: Instant,
}

/// Why a transaction was not confirmed.
pub(super) struct Failed {
    pub(super) error: Error,
    /// Whether nothing more may be committed under this transactional ID.
    /// To recover, librdkafka may have asked for a new epoch. If the transactional ID had expired, the
    /// broker grants that even to a holder that it once fenced, whose view of the table is out of date.
    pub(super) spends_id: bool,
}

impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        Self { error, spends_id: true }
    }
}

fn unknown(config: &Config, what: impl Into<String>, cause: impl ToString) -> Error {
    config.address.error(ErrorKind::OutcomeUnknown, what).with_source(cause.to_string())
}

impl Transaction {
    pub(super) fn begin(client: Client, timeout: Duration, config: &Config) -> Result<Self> {
        let deadline = Instant::now() + timeout;
        match client.begin_transaction().map_err(|error| config.failure("begin", error)) {
            Ok(()) => Ok(Self { client, deadline }),
            Err(error) if error.kind() == ErrorKind::Fenced => Err(config.address.fenced()),
            Err(error) if is_definite(&error) => Err(error),
            Err(error) => Err(unknown(config, "the task's producer has failed", error)),
        }
    }

    /// Commits, unless there has been a `failure`.
    pub(super) fn finish(self, config: &Config, failure: Option<Error>) -> Result<(), Failed> {
        let failure = match failure {
            Some(failure) => failure,
            None => match self.commit() {
                Ok(()) => return Ok(()),
                Err(KafkaError::Transaction(error)) if error.txn_requires_abort() => {
                    config.failure("commit", KafkaError::Transaction(error))
                }
                // Even being fenced here may follow a first attempt that succeeded unseen.
                Err(error) => {
                    let error = unknown(config, "Kafka did not confirm a commit", error);
                    return Err(Failed { error, spends_id: true });
                }
            },
        };
        let cause = self.cause_of_failure(config).unwrap_or_else(|| failure.clone());
        // The broker holds an abort back while the partition cannot be written. Whoever opens the task
        // next waits for that, and the cause is logged meanwhile.
        let aborted = self.client.abort_transaction(config.timeout);
        let aborted = aborted.map_err(|error| config.failure("abort", error));
        let is_overdue = Instant::now() >= self.deadline;
        Err(Failed {
            // librdkafka goes on from the sequence numbers of a refused batch, and the broker sees a gap.
            spends_id: aborted.is_err() || !is_definite(&cause) || cause.is_bad_record(),
            error: verdict(config, failure, cause, aborted, is_overdue),
        })
    }

    fn commit(&self) -> Result<(), KafkaError> {
        // The last report is still being let go of, and committing would sleep 100 ms on it.
        let started = Instant::now();
        while self.client.in_flight_count() > 0 && started.elapsed() < Duration::from_millis(100) {
            std::thread::sleep(Duration::from_micros(50));
        }
        self.client.commit_transaction(PATIENCE)
    }

    /// Once a transaction has failed, its other messages only report that they were purged. Beginning
    /// another is refused with the cause, or with `State` if it has not failed, and changes nothing.
    fn cause_of_failure(&self, config: &Config) -> Option<Error> {
        let error = self.client.begin_transaction().err()?;
        let has_failed =
            matches!(&error, KafkaError::Transaction(why) if why.code() != Code::State);
        has_failed.then(|| config.failure("write the transaction", error))
    }
}

/// The error for a transaction that was never committed. `failure` is that of one of its messages,
/// and `cause` that of the whole.
fn verdict(
    config: &Config,
    failure: Error,
    cause: Error,
    aborted: Result<()>,
    is_overdue: bool,
) -> Error {
    let errors = [Some(&failure), Some(&cause), aborted.as_ref().err()];
    let is_fenced = errors.into_iter().flatten().any(|error| error.kind() == ErrorKind::Fenced);
    // The broker ends an overdue transaction by fencing its producer, just as a later holder does.
    if is_fenced && !is_overdue {
        return config.address.fenced();
    }
    // A message's own error names its topic, and is the better one unless it was only purged.
    let was_purged = matches!(failure.kind(), ErrorKind::Backend | ErrorKind::Unavailable);
    let reason =
        if is_definite(&failure) || !was_purged && !is_definite(&cause) { failure } else { cause };
    if is_definite(&reason) {
        return reason;
    }
    // The broker's clock may run out before librdkafka's, and then `reason` speaks only of fencing.
    let why = if reason.kind() == ErrorKind::OutcomeUnknown {
        String::new()
    } else {
        format!(", {WHY_LATE}")
    };
    let what = if is_overdue {
        format!("the transaction took longer than transaction.timeout.ms{why}, and was given up")
    } else {
        "the transaction was given up".to_owned()
    };
    config.address.error(ErrorKind::Unavailable, what).with_source(reason.to_string())
}
