//! A lane for each input shard, and the tasks that work for them in the background.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use futures::future::BoxFuture;
use sea_streamer_types::{Result, Sequence, ShardId, backend::Cursor};
use tokio::{task::JoinSet, time::Instant};
use tracing::Instrument;

use super::agenda::Agenda;
use crate::{
    Summary,
    sink::{OpenTask, Sink},
    window::{LaneId, Load},
    writing::Unwritten,
};

/// Stdin can name any number of shards, so above this, those with nothing under way are forgotten.
pub(super) const MOST_IDLE_LANES: usize = 256;

pub(super) struct Lane {
    pub(super) input: usize,
    pub(super) shard: ShardId,
    /// Under exactly-once, here unless it is being opened or written through.
    pub(super) open_task: Option<OpenTask>,
    pub(super) is_writing: bool,
    /// Writes that have begun and are not confirmed.
    pub(super) unconfirmed: usize,
    pub(super) is_revoking: bool,
    pub(super) added: Instant,
    /// When its last write began.
    pub(super) wrote: Option<Instant>,
    /// Under exactly-once, the checkpoint that was last read or is being written.
    pub(super) checkpoint: Option<Cursor>,
    /// Whether the input assigned it, and so will revoke it. Stdin and work queues do neither.
    pub(super) is_assigned: bool,
}

/// What a background task has done for a lane.
pub(super) enum Report {
    Opened(LaneId, Result<(OpenTask, Option<Cursor>)>),
    /// The lane's next write may begin, while this one is confirmed and acknowledged.
    Sent {
        lane: LaneId,
        open_task: Option<OpenTask>,
        confirming: BoxFuture<'static, Report>,
    },
    Written {
        lane: LaneId,
        load: Load,
        result: Result<Summary, Unwritten>,
    },
    RetryDue(LaneId),
    Panicked,
}

pub(super) struct Lanes {
    pub(super) sink: Arc<Sink>,
    pub(super) lanes: BTreeMap<LaneId, Lane>,
    pub(super) by_shard: HashMap<(usize, ShardId), LaneId>,
    /// How far each shard's messages are handled one by one, to find whose output was refused.
    pub(super) singly: HashMap<(usize, ShardId), Sequence>,
    pub(super) last_id: LaneId,
    pub(super) writes: usize,
    pub(super) tasks: JoinSet<Report>,
    pub(super) agenda: Agenda,
    /// When all lanes were last looked at, and whether the inputs had ended at the last turn.
    pub(super) caught_up: Instant,
    pub(super) had_ended: bool,
    /// The number of lanes at which idle ones are next forgotten.
    pub(super) forget_at: usize,
}

impl Lanes {
    pub(super) fn new(sink: Arc<Sink>) -> Self {
        Self {
            sink,
            lanes: BTreeMap::new(),
            by_shard: HashMap::new(),
            singly: HashMap::new(),
            last_id: 0,
            writes: 0,
            tasks: JoinSet::new(),
            agenda: Agenda::default(),
            caught_up: Instant::now(),
            had_ended: false,
            forget_at: MOST_IDLE_LANES,
        }
    }

    pub(super) fn input_of(&self, lane: LaneId) -> usize {
        self.lanes.get(&lane).map_or(0, |lane| lane.input)
    }

    pub(super) fn are_writing(&self) -> bool {
        self.writes > 0
    }

    /// A shard that is being opened may yet have messages to give, and one that is moving leaves
    /// its messages to the group, unless the processor is stopping.
    pub(super) fn are_idle(&self, is_stopping: bool) -> bool {
        match is_stopping {
            true => !self.are_writing(),
            false => self.tasks.is_empty() && !self.lanes.values().any(|lane| lane.is_revoking),
        }
    }

    pub(super) async fn next_report(&mut self) -> Option<Report> {
        Some(self.tasks.join_next().await?.unwrap_or(Report::Panicked))
    }

    pub(super) async fn close(mut self) -> Result<()> {
        self.tasks.shutdown().await;
        match Arc::into_inner(self.sink) {
            Some(sink) => sink.close().await,
            None => Ok(()),
        }
    }

    pub(super) fn find(&self, input: usize, shard: &ShardId) -> Option<LaneId> {
        self.by_shard.get(&(input, shard.clone())).copied()
    }

    pub(super) fn add(&mut self, input: usize, shard: ShardId, is_assigned: bool) -> LaneId {
        self.last_id += 1;
        self.by_shard.insert((input, shard.clone()), self.last_id);
        self.lanes.insert(
            self.last_id,
            Lane {
                input,
                shard,
                open_task: None,
                is_writing: false,
                unconfirmed: 0,
                is_revoking: false,
                added: Instant::now(),
                wrote: None,
                checkpoint: None,
                is_assigned,
            },
        );
        self.last_id
    }

    pub(super) fn open(&mut self, id: LaneId, input: usize, shard: ShardId) {
        let sink = self.sink.clone();
        self.tasks.spawn(
            async move {
                match &*sink {
                    Sink::Transactions(sink) => {
                        Report::Opened(id, sink.take_over(input, &shard).await)
                    }
                    Sink::Producers(_) => Report::RetryDue(id),
                }
            }
            .in_current_span(),
        );
    }

    pub(super) fn are_transactional(&self) -> bool {
        matches!(*self.sink, Sink::Transactions(_))
    }
}
