//! Runs a codec on a task's thread, and waits there for a failure that may pass.

use std::{
    cell::RefCell,
    pin::pin,
    task::{Poll, Waker},
};

use sea_streamer_types::{Health, Result, internal::Backoff};
use tokio_util::sync::CancellationToken;

thread_local! {
    /// What ends a wait of the task that this thread works for, and where to show it. A test has none.
    static TASK: RefCell<Option<(CancellationToken, Health)>> = const { RefCell::new(None) };
}

/// Has this thread's codecs wait, until it is dropped or `stop` is cancelled.
pub(super) struct Patience(Option<(CancellationToken, Health)>);

impl Patience {
    pub(super) fn until(stop: &CancellationToken, health: &Health) -> Self {
        Self(TASK.replace(Some((stop.clone(), health.clone()))))
    }
}

impl Drop for Patience {
    fn drop(&mut self) {
        TASK.set(self.0.take());
    }
}

#[inline]
pub(super) fn call_codec<T, F: Future<Output = Result<T>>>(call: impl Fn() -> F) -> Result<T> {
    let result = complete(call());
    if result.as_ref().is_err_and(|error| error.is_retryable()) {
        retry(result, call)
    } else {
        result
    }
}

#[cold]
fn retry<T, F: Future<Output = Result<T>>>(
    mut result: Result<T>,
    call: impl Fn() -> F,
) -> Result<T> {
    let Some((stop, health)) = TASK.with_borrow(Clone::clone) else { return result };
    let mut backoff = Backoff::new("a codec").reporting_to(&health);
    while let Err(error) = &result
        && error.is_retryable()
        && !stop.is_cancelled()
    {
        std::thread::sleep(backoff.pause_for(error));
        result = complete(call());
    }
    result
}

/// Few codecs ever have to wait.
#[inline]
fn complete<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    match future.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => futures::executor::block_on(future),
    }
}
