//! A codec that waits for a server of its own, such as a Schema Registry. No message is to blame for that.

use std::cell::Cell;

use crate::Error;

/// The [cause](Error::cause_as) of a codec's error that is waited out in place, whatever the failure policy.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("a codec's server does not serve it")]
pub struct Outage;

impl Outage {
    /// Marks an error as one.
    pub fn of(error: Error) -> Error {
        error.with_retryable(true).with_typed_cause(Self)
    }

    /// Whether `error` is one, or was caused by one.
    pub fn is_behind(error: &(dyn std::error::Error + 'static)) -> bool {
        let chain = std::iter::successors(Some(error), |&error| error.source());
        chain.filter_map(|it| it.downcast_ref::<Error>()).any(|it| it.cause_as::<Self>().is_some())
    }
}

tokio::task_local! {
    static WAITS: Cell<bool>;
}

/// Waits for a codec's server, so that a time limit that ends the wait can tell.
pub async fn await_server<T>(answer: impl Future<Output = T>) -> T {
    _ = WAITS.try_with(|waits| waits.set(true));
    let answer = answer.await;
    _ = WAITS.try_with(|waits| waits.set(false));
    answer
}

/// Runs a call that has a time limit, and says whether it was left [waiting](await_server).
pub async fn watch_for_waits<T>(call: impl Future<Output = T>) -> (T, bool) {
    WAITS.scope(Cell::new(false), async { (call.await, WAITS.with(Cell::get)) }).await
}
