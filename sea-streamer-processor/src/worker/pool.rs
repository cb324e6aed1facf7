//! Threads that take jobs from one queue. Each makes and polls its calls itself, so a handler's
//! future need not be `Send`, and a call that computes holds up none of the runtime's tasks.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use sea_streamer_types::{Error, ErrorKind, Message, Result};
use tokio::{
    runtime::Handle,
    sync::{Notify, oneshot},
    time::Instant,
};
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{Instrument, instrument::WithSubscriber};

use super::Worker;
use crate::{attempt::Caller, handler::Handler, window::Done};

/// Each thread has about this much work queued. With less it would sleep between jobs, and with more
/// a shutdown would wait for calls that have not begun.
const QUEUED_WORK: Duration = Duration::from_millis(20);
const MOST_QUEUED_JOBS: u64 = 512;
/// While the threads have work queued, their results go back together, this often. Waking the
/// processor for each would take the cores from the calls.
const REPLY_EVERY: Duration = Duration::from_millis(5);

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    concurrency: usize,
    threads: usize,
    _stop: DropGuard,
}

struct Shared {
    jobs: Mutex<VecDeque<Job>>,
    filled: Notify,
    replies: Mutex<Vec<(oneshot::Sender<Reply>, Reply)>>,
    has_replies: Notify,
    /// A moving average of the time that a job takes, in nanoseconds.
    job_time: AtomicU64,
}

/// How long a job took, and what came of it.
type Reply = (Duration, Result<Done>);

struct Job {
    input: usize,
    messages: Vec<Message>,
    reply: oneshot::Sender<Reply>,
}

impl Pool {
    pub(crate) fn start<H: Handler + Send + Sync + 'static>(caller: Caller<H>) -> Result<Self> {
        let concurrency = caller.settings.concurrency();
        let threads = concurrency.min(cores());
        let shared = Arc::new(Shared {
            jobs: Mutex::default(),
            filled: Notify::new(),
            replies: Mutex::default(),
            has_replies: Notify::new(),
            job_time: AtomicU64::new(2 * QUEUED_WORK.as_nanos() as u64),
        });
        let (caller, stop) = (Arc::new(caller), CancellationToken::new());
        let pool = Self { shared, concurrency, threads, _stop: stop.clone().drop_guard() };
        tokio::spawn(stop.clone().run_until_cancelled_owned(pool.shared.clone().reply_in_time()));
        for thread in 0..threads {
            let calls = concurrency / threads + usize::from(thread < concurrency % threads);
            let (shared, caller, stop) = (pool.shared.clone(), caller.clone(), stop.clone());
            let (runtime, span) = (Handle::current(), tracing::Span::current());
            let subscriber = tracing::dispatcher::get_default(Clone::clone);
            let serve = move || {
                let serving = stop.run_until_cancelled(shared.serve(&caller, calls));
                runtime.block_on(serving.instrument(span).with_subscriber(subscriber));
            };
            let spawned =
                std::thread::Builder::new().name("sea-streamer-handler".into()).spawn(serve);
            spawned.map_err(|cause| {
                Error::new(ErrorKind::Backend, "cannot start a thread")
                    .with_source(cause.to_string())
            })?;
        }
        Ok(pool)
    }
}

impl Shared {
    async fn serve<H: Handler>(&self, caller: &Caller<H>, calls: usize) {
        let mut running = FuturesUnordered::new();
        loop {
            // A job is taken only when the others wait, so that an idle thread can have it meanwhile.
            tokio::select! {
                biased;
                Some(()) = running.next() => {}
                job = self.next_job(), if running.len() < calls => running.push(self.run(caller, job)),
            }
        }
    }

    /// Cancel-safe.
    async fn next_job(&self) -> Job {
        tokio::task::consume_budget().await;
        loop {
            let mut filled = std::pin::pin!(self.filled.notified());
            filled.as_mut().enable();
            if let Some(job) = self.jobs.lock().pop_front() {
                return job;
            }
            self.reply();
            filled.await;
        }
    }

    async fn run<H: Handler>(&self, caller: &Caller<H>, job: Job) {
        let (began, result) = caller.work(job.input, job.messages, Instant::now()).await;
        let took = began.elapsed();
        let average = self.job_time.load(Ordering::Relaxed);
        self.job_time.store(average - average / 8 + took.as_nanos() as u64 / 8, Ordering::Relaxed);
        let is_failure = result.is_err();
        let mut replies = self.replies.lock();
        replies.push((job.reply, (took, result)));
        let is_first = replies.len() == 1;
        drop(replies);
        // A key's next job is queued only after this reply.
        if is_failure || self.jobs.lock().is_empty() {
            self.reply();
        } else if is_first {
            self.has_replies.notify_one();
        }
    }

    fn reply(&self) {
        let replies = std::mem::take(&mut *self.replies.lock());
        replies.into_iter().for_each(|(to, reply)| _ = to.send(reply));
    }

    async fn reply_in_time(self: Arc<Self>) {
        loop {
            self.has_replies.notified().await;
            tokio::time::sleep(REPLY_EVERY).await;
            self.reply();
        }
    }
}

impl Worker for Pool {
    fn capacity(&self) -> usize {
        let queued =
            QUEUED_WORK.as_nanos() as u64 / self.shared.job_time.load(Ordering::Relaxed).max(1);
        self.concurrency.saturating_add(self.threads * queued.min(MOST_QUEUED_JOBS) as usize)
    }

    async fn work(
        &self,
        input: usize,
        messages: Vec<Message>,
        given: Instant,
    ) -> (Instant, Result<Done>) {
        let (reply, answer) = oneshot::channel();
        self.shared.jobs.lock().push_back(Job { input, messages, reply });
        self.shared.filled.notify_one();
        match answer.await {
            Ok((took, result)) => (Instant::now() - took, result),
            Err(_) => (given, Err(Error::new(ErrorKind::Handler, "a handler's thread has ended"))),
        }
    }
}
