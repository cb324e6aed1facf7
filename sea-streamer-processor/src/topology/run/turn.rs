//! What a task's machine hands back after some work.

use std::sync::Arc;

use sea_streamer_types::{Error, Record, ShardId, backend::Cursor};

use crate::{
    Summary,
    topology::{
        graph::NodeId,
        policy::Trial,
        senders::{Standing, Watermark},
        state::Batch,
    },
};

pub(super) enum Pause {
    /// There is more to do at once.
    Full,
    /// More is on its way.
    Waiting,
    /// All that there is has been processed.
    Dry,
    Ended,
    Stopped,
    /// What came before the cause is good.
    Failed(Error),
    /// An input has been replaced or rolled back, and the work since the last commit is void.
    Rewound(Error),
    /// A row or a result that was held until the commit cannot be written, so that work is void too.
    Refused(Box<Trial>, Error),
}

impl Pause {
    /// Whether the task is given up after the commit that follows.
    pub(super) fn is_last(&self) -> bool {
        self.standing() != Standing::Running
    }

    pub(super) fn standing(&self) -> Standing {
        match self {
            Self::Ended => Standing::Ended,
            Self::Stopped | Self::Failed(_) | Self::Rewound(_) | Self::Refused(..) => {
                Standing::GivenUp
            }
            Self::Full | Self::Waiting | Self::Dry => Standing::Running,
        }
    }
}

/// What a task can do for its next batch while the last is being committed.
#[derive(Clone, Copy)]
pub(super) enum Ahead {
    Work,
    Wait,
    Stop,
}

impl Ahead {
    pub(super) fn after(pause: &Pause) -> Self {
        match pause {
            Pause::Full => Self::Work,
            Pause::Waiting | Pause::Dry => Self::Wait,
            _ => Self::Stop,
        }
    }
}

/// What a task has to do after some work.
pub(super) struct Turn {
    pub(super) pause: Pause,
    pub(super) sealed: Option<Sealed>,
    /// For the next stages, once all that is sealed has been committed.
    pub(super) watermark: Option<Watermark>,
}

/// One commit.
pub(super) struct Sealed {
    pub(super) records: Vec<(NodeId, Record)>,
    /// One for each record, or none.
    pub(super) causes: Vec<Box<[u8]>>,
    pub(super) trial: Box<Trial>,
    pub(super) changes: Arc<Batch>,
    pub(super) checkpoint: String,
    /// To be shown as the groups' positions.
    pub(super) positions: Vec<(ShardId, Cursor)>,
    pub(super) summary: Summary,
}
