//! The asynchronous operator.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Release},
    },
    time::Duration,
};

use futures::FutureExt;
use parking_lot::Mutex;
use sea_streamer_types::{Error, ErrorKind, Result};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::Stream;
use crate::{
    Failure,
    attempt::panic_words,
    retries::Retries,
    settings::{LONGEST_WAIT, Settings},
    topology::{Value, event::Event, graph::Node, pipeline::Call, program::Outlet},
};

const MOST_AT_ONCE: usize = 100_000;

/// How [`Stream::map_async`] makes its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Calls {
    concurrency: usize,
    timeout: Duration,
    retries: usize,
    backoff: (Duration, Duration),
}

impl Calls {
    /// Up to so many calls at once in an instance, whatever its number of shards: from 1 to 100,000.
    pub fn at_once(concurrency: usize) -> Self {
        let Settings { retries, backoff, .. } = Settings::default();
        Self { concurrency, timeout: Duration::from_secs(30), retries, backoff }
    }

    /// How long one call may take before it is cancelled and counts as failed. Default: 30 seconds.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: limit.min(LONGEST_WAIT), ..self }
    }

    /// How often a call is repeated after a [`Failure`] that is not permanent. Default: 2.
    pub fn retries(self, retries: usize) -> Self {
        Self { retries, ..self }
    }

    /// The pause before the first retry, which doubles up to `longest`. Default: 100 ms to 10 s.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { backoff: (first.min(LONGEST_WAIT), longest.min(LONGEST_WAIT)), ..self }
    }
}

struct Caller<F> {
    function: Arc<F>,
    calls: Calls,
    turns: Semaphore,
}

impl<F> Caller<F> {
    /// A call keeps its turn while it pauses, so that an outage slows the others down.
    async fn call<V: Value, U, C>(&self, value: V, mut retries: Retries) -> Result<U>
    where
        F: Fn(V) -> C,
        C: Future<Output = Result<U, Failure>>,
    {
        let (_turn, limit) = (self.turns.acquire().await, self.calls.timeout);
        loop {
            let call =
                AssertUnwindSafe(async { (self.function)(value.clone()).await }).catch_unwind();
            let Failure { cause, kind } = match tokio::time::timeout(limit, call).await {
                Ok(Ok(Ok(result))) => return Ok(result),
                Ok(Ok(Err(failure))) => failure,
                Ok(Err(panic)) => panic_words(&*panic).into(),
                Err(_) => format!("it took longer than {limit:?}").into(),
            };
            let Some(pause) = retries.pause_after(kind) else {
                let problem = format!("a call failed after {} attempt(s)", retries.failures);
                return Err(Error::new(ErrorKind::Handler, problem).with_source(cause));
            };
            tracing::warn!("a call failed, and is retried in {pause:?}: {cause:#}");
            tokio::time::sleep(pause).await;
        }
    }
}

/// A test may or may not be within a runtime, and must not block that one's only thread on itself.
fn block_on_another_thread<T: Send>(call: impl Future<Output = Result<T>> + Send) -> Result<T> {
    let failed =
        |cause: String| Error::new(ErrorKind::Backend, "cannot make a call").with_source(cause);
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(|cause| failed(cause.to_string()))?.block_on(call)
    };
    std::thread::scope(|scope| scope.spawn(run).join())
        .map_err(|panic| failed(panic_words(&*panic)))?
}

impl<V: Value> Stream<V> {
    /// Changes each value by an asynchronous function, such as a lookup in a database.
    ///
    /// Calls overlap, even for one key, but what follows sees records and event time in their order. After its
    /// last retry a record has [failed](crate::topology::Application::on_failure). A commit waits for the calls
    /// that are under way, so each result counts once, though a call may be made again after a crash or a failure.
    pub fn map_async<U: Value, C>(
        &self,
        calls: Calls,
        function: impl Fn(V) -> C + Send + Sync + 'static,
    ) -> Stream<U>
    where
        C: Future<Output = Result<U, Failure>> + Send + 'static,
    {
        if !(1..=MOST_AT_ONCE).contains(&calls.concurrency) {
            self.topology.refuse(format!(
                "there can be 1 to 100,000 calls at once, not {}",
                calls.concurrency
            ));
        }
        let (from, function) = (self.port, Arc::new(function));
        let port = self.topology.add(Node { makes_calls: true, ..self.node("map-async") });
        self.topology.wire(port, move |wiring| {
            let caller = Arc::new(Caller {
                function: function.clone(),
                calls,
                turns: Semaphore::new(calls.concurrency),
            });
            let out = Arc::<Outlet<U>>::new(wiring.outlet(false));
            wiring.connect(from, move |cx, Event::<V> { meta, value }| {
                // Its followers are at a lower depth, so it waits in the queue like any other.
                let Some(value) = value else { return out.emit(cx, meta, None) };
                let (caller, out) = (caller.clone(), out.clone());
                let Some(wake) = cx.pipeline.wake.clone() else {
                    let retries =
                        Retries::new(calls.retries, Default::default(), &cx.policy.on_failure);
                    return out.emit(
                        cx,
                        meta,
                        Some(block_on_another_thread(caller.call(value, retries))?),
                    );
                };
                let retries = Retries::new(calls.retries, calls.backoff, &cx.policy.on_failure);
                let (slot, is_done) =
                    (Arc::new(Mutex::new(None)), Arc::new(AtomicBool::new(false)));
                let (filled, done) = (slot.clone(), is_done.clone());
                let call = async move {
                    let result = caller.call(value, retries).await;
                    *filled.lock() = Some(result);
                    done.store(true, Release);
                    wake.notify_one();
                };
                let running = AbortOnDropHandle::new(tokio::spawn(call.in_current_span()));
                let rest = move |cx: &mut _| {
                    drop(running);
                    let result = slot.lock().take();
                    result.map_or(Ok(()), |result| out.emit(cx, meta, Some(result?)))
                };
                // With twice as many waiting, one slow call does not leave the other turns unused.
                cx.defer(Some(Call { is_done, limit: 2 * calls.concurrency }), Box::new(rest));
                Ok(())
            });
        });
        Stream::at(&self.topology, port, self.is_rekeyed)
    }
}
