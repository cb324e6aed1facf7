//! What the parts of a running application have in common.

use std::{
    collections::BTreeMap,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use sea_streamer_types::{
    Error, Producer, Result,
    internal::{Session, Threads},
};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::{
    Application,
    catalog::Catalog,
    connections::{Connections, Counts},
    layout::Layout,
    manifest::Manifest,
    stage::Stage,
};
use crate::{
    Summary,
    meters::Meters,
    supervisor::Outcome,
    topology::{
        derivation::Derivation,
        graph::{Graph, NodeId},
        policy::Policy,
        program::Program,
        state::Disk,
    },
};

/// What lasts from an application's start to its end.
pub(super) struct Instance {
    pub(super) application: Application,
    pub(super) graph: Arc<Graph>,
    pub(super) connections: Connections,
    /// For the outputs that the state's transactions do not write, and for the dead letters of global tables.
    pub(super) producers: BTreeMap<NodeId, Producer>,
    pub(super) disk: Arc<Disk>,
    pub(super) threads: Threads,
    pub(super) summary: Mutex<Summary>,
    pub(super) meters: Meters,
    pub(super) has_run: AtomicBool,
    pub(super) outcome: Mutex<Outcome>,
}

/// What all tasks share, for as long as the inputs keep their numbers of shards.
pub(super) struct Run {
    pub(super) instance: Arc<Instance>,
    pub(super) layout: Layout,
    /// As it was when the run began.
    pub(super) manifest: Manifest,
    pub(super) catalog: Catalog,
    /// Those of the repartitioning streams, when the run began.
    pub(super) repartition_identities: Vec<String>,
    /// Absent if the state is thrown away.
    pub(super) session: Option<Session>,
    pub(super) program: Program,
    /// Each with just the operators that take part in it.
    pub(super) fills: Vec<(Derivation, Program)>,
    pub(super) policy: Arc<Policy>,
    pub(super) stages: Vec<Stage>,
    pub(super) restores: Semaphore,
    pub(super) stop: CancellationToken,
    pub(super) globals_loaded: CancellationToken,
    /// The run has stopped for another, with more tasks.
    pub(super) is_outdated: AtomicBool,
    /// It reads the old shards to their ends before a split. The new ones wait, so time stands still.
    pub(super) precedes_split: bool,
    pub(super) has_met_old_placement: AtomicBool,
    pub(super) has_met_other_placement: AtomicBool,
}

impl Deref for Run {
    type Target = Instance;

    fn deref(&self) -> &Instance {
        &self.instance
    }
}

impl Instance {
    /// Logs a loss, and keeps it for the end of the run.
    pub(super) fn report_loss(&self, error: Error) {
        self.outcome.lock().lose(error);
    }

    /// Only an instance that is starting gives up on a server, and a later run is no start.
    pub(super) fn outlasts(&self, error: &Error) -> bool {
        error.is_retryable() && self.has_run.load(Relaxed)
    }

    pub(super) fn count(&self, done: Summary) {
        *self.summary.lock() += done;
        self.meters.count(done);
    }

    pub(super) async fn layout(
        &self,
        counts: &Counts,
        recorded: &Manifest,
        may_grow: bool,
    ) -> Result<Layout> {
        Layout::make(&self.graph, &self.application, &self.connections, counts, recorded, may_grow)
            .await
    }
}

impl Run {
    /// Stops the application. The first failure is the one that is reported.
    pub(super) fn fail(&self, error: Error) {
        self.outcome.lock().fail(error);
        self.stop.cancel();
    }

    /// Stops the run, so that the next can have more tasks.
    pub(super) fn outdate(&self) {
        self.is_outdated.store(true, Relaxed);
        self.stop.cancel();
    }
}
