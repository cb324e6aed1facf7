//! The task behind each consumer. It serves the handle's requests and does the periodic work.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};
use tracing::Instrument;

use super::{ConsumerOptions, state::Shared};
use crate::{
    Error, ErrorKind, Position, Result, ShardId, backend::Change, runtime::retry::Backoff,
};

const TICK: Duration = Duration::from_millis(100);
/// Most ticks have nothing to ask the server, so an outage is over only when none has failed for this long.
const CALM_AFTER: Duration = Duration::from_secs(5);

pub(super) type Reply = oneshot::Sender<Result<()>>;

pub(super) enum Request {
    Commit(Reply),
    Seek(Option<ShardId>, Position, Reply),
}

/// What differs between reading shards and reading a queue.
#[async_trait]
pub(super) trait Driver: Send + 'static {
    /// Waits for the group to change this member's shards. Cancel-safe.
    async fn changed(&mut self) -> Result<Change> {
        std::future::pending().await
    }

    async fn apply(&mut self, _change: Change) -> Result<()> {
        Ok(())
    }

    /// Whatever is due. After a retryable failure it is simply called again.
    async fn tick(&mut self) -> Result<()>;

    async fn commit(&mut self) -> Result<()>;

    async fn seek(&mut self, shard: Option<ShardId>, position: Position) -> Result<()>;

    /// For a source where reading takes messages away from others.
    async fn stop_reading(&mut self) {}

    async fn leave(&mut self) -> Result<()>;

    /// Whether acknowledgements may depend on leaving, and not just the other members' patience.
    fn must_leave(&self) -> bool {
        false
    }
}

pub(super) async fn run(
    mut driver: Box<dyn Driver>,
    shared: Arc<Shared>,
    options: ConsumerOptions,
    mut requests: mpsc::Receiver<Request>,
) -> Result<()> {
    // If the runtime ends or a backend panics, a receive on another thread must not wait for ever.
    let _guard = FailOnDrop(shared.clone());
    let serving = async {
        if let Err(error) = serve(&mut *driver, &shared, &options, &mut requests).await {
            shared.fail(error);
            requests.close();
            while requests.try_recv().is_ok() {}
            while !shared.lock().is_done_failing(options.handover) {
                tokio::time::sleep(TICK).await;
            }
        }
    };
    shared.closing.run_until_cancelled(serving).await;
    let closed = tokio::time::timeout(options.close_timeout, close(&mut *driver)).await;
    let closed = closed.unwrap_or_else(|_| {
        let message = format!(
            "the server did not confirm the last commit within {:?}; messages may be delivered again",
            options.close_timeout
        );
        Err(Error::new(ErrorKind::OutcomeUnknown, message))
    });

    // A consumer that has failed has left its group by now, however long the program keeps it.
    shared.steer(|lanes, inbox| lanes.clear(inbox));
    while let Some(Some(request)) = shared.closing.run_until_cancelled(requests.recv()).await {
        if let Request::Commit(reply) = request {
            _ = reply.send(closed.clone());
        }
    }
    closed
}

/// Returns when the consumer has failed for good, here or in its reading.
async fn serve(
    driver: &mut dyn Driver,
    shared: &Shared,
    options: &ConsumerOptions,
    requests: &mut mpsc::Receiver<Request>,
) -> Result<()> {
    let mut ticks = tokio::time::interval(TICK);
    let mut upkeep = Backoff::new("consuming").reporting_to(&shared.health);
    let mut commits = Backoff::new("committing").reporting_to(&shared.health);
    let (mut committed, mut upkeep_failed) = (Instant::now(), Instant::now());
    // A commit is retried from here, because it may need a rebalance to be served first.
    let mut waiting: Option<(Reply, Instant)> = None;
    loop {
        let result = tokio::select! {
            biased;
            change = driver.changed() => driver.apply(change?).await,
            _ = ticks.tick() => {
                if shared.lock().is_done_failing(options.handover) {
                    return Ok(());
                }
                shared.lock().check_for_stall();
                let result = driver.tick().await;
                // Slow ticks must not follow each other so closely that no request gets a turn.
                ticks.reset();
                result
            }
            Some(request) = requests.recv(), if waiting.is_none() => {
                match request {
                    Request::Commit(reply) => waiting = Some((reply, Instant::now())),
                    Request::Seek(shard, to, reply) => _ = reply.send(driver.seek(shard, to).await),
                }
                Ok(())
            }
        };
        if result.is_err() || upkeep_failed.elapsed() >= CALM_AFTER {
            if result.is_err() {
                upkeep_failed = Instant::now();
            }
            tolerate(result, &mut upkeep)?;
        }

        if waiting.is_some() || committed.elapsed() >= options.commit_interval {
            let result = driver.commit().await;
            committed = Instant::now();
            let may_pass = result.as_ref().is_err_and(Error::is_retryable);
            if let Some((reply, _)) =
                waiting.take_if(|(_, since)| !may_pass || since.elapsed() >= options.close_timeout)
            {
                _ = reply.send(result.clone());
            }
            tolerate(result, &mut commits)?;
        }
    }
}

fn tolerate(result: Result<()>, backoff: &mut Backoff) -> Result<()> {
    match result {
        Ok(()) => backoff.succeeded(),
        Err(error) if error.is_retryable() => backoff.failed(&error),
        Err(error) => return Err(error),
    }
    Ok(())
}

async fn close(driver: &mut dyn Driver) -> Result<()> {
    driver.stop_reading().await;
    let mut backoff = Backoff::new("the last commit");
    let committed = loop {
        match driver.commit().await {
            Err(error) if error.is_retryable() => backoff.pause_after(&error).await,
            result => break result,
        }
    };
    if let Err(error) = driver.leave().await {
        if driver.must_leave() {
            return committed.and(Err(error));
        }
        tracing::warn!(
            "could not leave the group, so its other members wait for the lease: {error}"
        );
    }
    committed
}

pub(super) fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the consumer has stopped")
}

struct FailOnDrop(Arc<Shared>);

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        self.0.fail(stopped());
    }
}

/// Runs a consumer's reading task, and fails the consumer if that panics.
pub(super) fn spawn_reading(
    shared: &Arc<Shared>,
    reading: impl Future<Output = ()> + Send + 'static,
) -> tokio_util::task::AbortOnDropHandle<()> {
    let guard = FailOnDrop(shared.clone());
    tokio_util::task::AbortOnDropHandle::new(tokio::spawn(
        async move {
            reading.await;
            guard.0.closing.cancelled().await;
        }
        .in_current_span(),
    ))
}
