//! A connection, and the thread that runs jobs on it. Jobs that wait together share one commit.
//!
//! The thread starts with the first job and ends when it has been idle, closing its file. So nothing
//! is ever closed on the async runtime, and an unused database costs nothing.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use sea_streamer_types::{Error, ErrorKind, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

use crate::{
    connection::Connection,
    failure::{Failure, Outcome},
    file::{self, Opened},
    location::Location,
};

const QUEUED_JOBS: usize = 256;
const IDLE_LIFE: Duration = Duration::from_secs(3);
/// How often a worker that somebody waits on looks for other processes' commits.
const LOOK_EVERY: Duration = Duration::from_millis(25);
/// It slows to this while it finds none, because waking is most of what an idle consumer costs.
const QUIET_LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    /// Outside any transaction.
    Bare,
    Read,
    /// Writes if the database exists.
    Update,
    Create,
}

trait Job: Send {
    /// May be called again, if its transaction was rolled back.
    fn run(&mut self, db: &Connection) -> Outcome<()>;
    fn is_abandoned(&self) -> bool;
    fn finish(self: Box<Self>, result: Result<()>);
}

struct Call<F, T> {
    work: F,
    value: T,
    reply: oneshot::Sender<Result<T>>,
    _slot: OwnedSemaphorePermit,
}

impl<F: Fn(&Connection) -> Outcome<T> + Send, T: Send> Job for Call<F, T> {
    fn run(&mut self, db: &Connection) -> Outcome<()> {
        (self.work)(db).map(|value| self.value = value)
    }

    fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }

    fn finish(self: Box<Self>, result: Result<()>) {
        let Self { reply, value, .. } = *self;
        _ = reply.send(result.map(|()| value));
    }
}

pub(crate) struct Worker {
    location: Location,
    server: String,
    queue: Mutex<Queue>,
    arrived: Condvar,
    slots: Arc<Semaphore>,
    /// Ticks after each commit that this worker makes or, if it watches the file, sees.
    changes: watch::Sender<()>,
    watches_file: bool,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<(Access, Box<dyn Job>)>,
    has_thread: bool,
    /// A database in memory, while no thread has it.
    parked: Option<Opened>,
}

impl Worker {
    pub(crate) fn new(
        location: Location,
        server: &str,
        changes: watch::Sender<()>,
        watches_file: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            location,
            server: server.to_owned(),
            queue: Mutex::default(),
            arrived: Condvar::new(),
            slots: Arc::new(Semaphore::new(QUEUED_JOBS)),
            changes,
            watches_file,
        })
    }

    /// Queues `work` behind all earlier jobs. If there is no database, its answer is the default.
    pub(crate) async fn submit<T, F>(
        self: &Arc<Self>,
        access: Access,
        work: F,
    ) -> Result<impl Future<Output = Result<T>> + Send + use<T, F>>
    where
        T: Default + Send + 'static,
        F: Fn(&Connection) -> Outcome<T> + Send + 'static,
    {
        let stopped = || Error::new(ErrorKind::Backend, "the database's thread has stopped");
        let slot = self.slots.clone().acquire_owned().await.map_err(|_| stopped())?;
        let (reply, answer) = oneshot::channel();
        let mut queue = self.queue.lock();
        if !queue.has_thread {
            let worker = self.clone();
            let thread = std::thread::Builder::new().name("sea-streamer-sqlite".into());
            thread
                .spawn(move || worker.serve())
                .map_err(|cause| stopped().with_source(cause.to_string()))?;
            queue.has_thread = true;
        }
        queue
            .jobs
            .push_back((access, Box::new(Call { work, value: T::default(), reply, _slot: slot })));
        self.arrived.notify_one();
        Ok(async move { answer.await.map_err(|_| stopped())? })
    }

    fn serve(&self) {
        let mut db = self.queue.lock().parked.take();
        let (mut used, mut looked, mut seen_version) = (Instant::now(), Instant::now(), None);
        let mut gap = LOOK_EVERY;
        loop {
            let mut queue = self.queue.lock();
            let is_watched = self.watches_file && self.changes.receiver_count() > 0;
            if queue.jobs.is_empty() {
                if !is_watched && used.elapsed() >= IDLE_LIFE {
                    queue.parked = db.take_if(|_| matches!(self.location, Location::Memory(_)));
                    queue.has_thread = false;
                    return;
                }
                self.arrived.wait_until(
                    &mut queue,
                    if is_watched { looked + gap } else { used + IDLE_LIFE },
                );
            }
            // Writes share a commit. A read runs alone, so that its answer need not wait for others.
            let writes =
                queue.jobs.iter().take_while(|(access, _)| *access >= Access::Update).count();
            let count = writes.max(1).min(queue.jobs.len());
            let jobs: Vec<_> = queue.jobs.drain(..count).collect();
            drop(queue);

            if !jobs.is_empty() {
                self.execute(&mut db, jobs);
                used = Instant::now();
            }
            if is_watched && looked.elapsed() >= gap {
                looked = Instant::now();
                let version = |db: &Connection| {
                    db.prepare_cached("PRAGMA data_version")?
                        .query_row([], |row| row.get::<_, i64>(0))
                };
                db = db.or_else(|| file::open(&self.location, false).ok()?);
                let version = db
                    .as_ref()
                    .filter(|db| db.check_is_in_place(&self.location).is_ok())
                    .and_then(|db| version(db).ok());
                if std::mem::replace(&mut seen_version, version) == version {
                    gap = QUIET_LOOK_EVERY.min(gap * 2);
                } else {
                    gap = LOOK_EVERY;
                    self.changes.send_replace(());
                }
            }
        }
    }

    fn execute(&self, db: &mut Option<Opened>, mut jobs: Vec<(Access, Box<dyn Job>)>) {
        let patience = match &self.location {
            Location::File(_, options) => options.busy_timeout,
            Location::Memory(_) => Duration::ZERO,
        };
        let started = Instant::now();
        let result = loop {
            jobs.retain(|(_, job)| !job.is_abandoned());
            let result = self.attempt(db, &mut jobs);
            if let Some(db) = db.as_ref().filter(|db| !db.is_autocommit()) {
                _ = db.execute_batch("ROLLBACK");
            }
            match result {
                Err(failure) if failure.is_busy() && started.elapsed() < patience => {
                    std::thread::sleep(LOOK_EVERY)
                }
                result => break result,
            }
        };
        match result.map_err(Failure::into_error) {
            // One job's failure must not be the others'.
            Err(error)
                if jobs.len() > 1
                    && error.kind() != ErrorKind::OutcomeUnknown
                    && !error.is_retryable() =>
            {
                jobs.into_iter().for_each(|job| self.execute(db, vec![job]));
            }
            result => {
                let result = result.map_err(|error| error.with_server(&self.server));
                jobs.into_iter().for_each(|(_, job)| job.finish(result.clone()));
            }
        }
    }

    fn attempt(&self, db: &mut Option<Opened>, jobs: &mut [(Access, Box<dyn Job>)]) -> Outcome<()> {
        let Some(access) = jobs.iter().map(|(access, _)| *access).max() else { return Ok(()) };
        if db.is_none() {
            *db = file::open(&self.location, access == Access::Create)?;
        }
        let Some(db) = db else { return Ok(()) };
        db.check_is_in_place(&self.location)?;
        let (control, changes_before) =
            (|sql| db.prepare_cached(sql)?.execute([]), db.total_changes());
        match access {
            Access::Bare => return jobs.iter_mut().try_for_each(|(_, job)| job.run(db)),
            Access::Read => control("BEGIN")?,
            Access::Update | Access::Create => control("BEGIN IMMEDIATE")?,
        };
        jobs.iter_mut().try_for_each(|(_, job)| job.run(db))?;
        control("COMMIT").map_err(|error| {
            match error.sqlite_error().map(|error| error.extended_code.get()) {
                // The commit has been written, and may yet prove to be on the disk.
                Some(rusqlite::ffi::SQLITE_IOERR_FSYNC) => {
                    Error::new(ErrorKind::OutcomeUnknown, "the disk did not confirm a commit")
                        .with_source(error.to_string())
                        .into()
                }
                _ => Failure::from(error),
            }
        })?;
        if db.total_changes() != changes_before {
            self.changes.send_replace(());
        }
        Ok(())
    }
}
