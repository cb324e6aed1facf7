//! What the parts of a running application have in common.

use std::sync::Arc;

use parking_lot::Mutex;
use sea_streamer_types::{
    Error,
    internal::{Session, Threads},
};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{Application, layout::Layout, stage::Stage};
use crate::{
    Summary,
    meters::Meters,
    supervisor::Outcome,
    topology::{program::Program, state::Disk},
};

/// What all tasks of one run share.
pub(super) struct Run {
    pub(super) application: Application,
    pub(super) layout: Layout,
    /// Those of the repartitioning streams, when the run began.
    pub(super) repartition_identities: Vec<String>,
    /// Absent if the state is thrown away.
    pub(super) session: Option<Session>,
    pub(super) program: Program,
    pub(super) disk: Arc<Disk>,
    pub(super) stages: Vec<Stage>,
    pub(super) threads: Threads,
    pub(super) restores: Semaphore,
    pub(super) stop: CancellationToken,
    pub(super) globals_loaded: CancellationToken,
    pub(super) summary: Mutex<Summary>,
    pub(super) meters: Meters,
    pub(super) outcome: Mutex<Outcome>,
}

impl Run {
    /// Stops the application. The first failure is the one that is reported.
    pub(super) fn fail(&self, error: Error) {
        self.outcome.lock().fail(error);
        self.stop.cancel();
    }

    /// Logs a loss, and keeps it for the end of the run.
    pub(super) fn report_loss(&self, error: Error) {
        self.outcome.lock().lose(error);
    }

    pub(super) fn count(&self, done: Summary) {
        *self.summary.lock() += done;
        self.meters.count(done);
    }
}
