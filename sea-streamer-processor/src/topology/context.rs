//! All that one task's operators change: its rows, its times and timers, and what it is to write.

use std::{any::Any, sync::Arc};

use sea_streamer_types::Record;

use super::{
    event::{Meta, NO_TIME},
    pipeline::Pipeline,
    policy::{Attempts, Policy, Search},
    port::NodeId,
    state::{RowKey, Rows, Store},
};
use crate::{Summary, emitter::weight};

/// Stands for the dead-letter stream among the nodes.
pub(super) const DEAD_LETTERS: NodeId = NodeId::MAX;

/// What holding a record counts for, whatever its size.
pub(super) const HELD_BYTES: usize = 384;

/// What a node keeps until the next commit. Each thing has a number, from [`Context::held_count`].
pub(super) trait Held: Any + Send {
    fn forget_after(&mut self, number: u64);
}

pub(super) struct Context {
    pub(super) rows: Rows,
    /// Absent where global tables are among the task's own rows.
    pub(super) globals: Option<Rows>,
    /// Event time. It never goes back.
    pub(super) time: i64,
    pub(super) wall_clock: i64,
    /// Tells apart records with the same key and time, in the order of their arrival.
    pub(super) serial: u64,
    /// Which of its stage's tasks this is.
    pub(super) shard: u32,
    pub(super) is_finishing: bool,
    /// An input is at its `max_unacked`, so there is no more to do before a commit.
    pub(super) is_held_back: bool,
    pub(super) output: Vec<(NodeId, Record)>,
    /// In a test, the event behind each output.
    pub(super) typed_output: Option<Vec<Box<dyn Any + Send>>>,
    pub(super) output_bytes: usize,
    /// What each node holds until the next commit.
    pub(super) held: Vec<Option<Box<dyn Held>>>,
    pub(super) held_count: u64,
    /// What is held with a number up to this will not be taken back.
    pub(super) held_settled: u64,
    pub(super) pipeline: Pipeline,
    pub(super) policy: Arc<Policy>,
    pub(super) search: Search,
    /// Those since the last commit.
    pub(super) attempts: Attempts,
    /// Whether work that has not been committed can be done again, from the checkpoint.
    pub(super) can_redo: bool,
    /// The [`Cause`](super::cause::Cause) of the attempt that is under way, if it is passed on.
    pub(super) cause: Vec<u8>,
    pub(super) passes_causes_on: bool,
    /// That of each output, if a server may refuse one when it can no longer be taken back.
    pub(super) causes: Option<Vec<Box<[u8]>>>,
    pub(super) summary: Summary,
    /// The bytes at which it is time to commit.
    pub(super) budget: usize,
    /// For each node and clock, no timer has a lower time and name.
    pub(super) next_timers: Vec<[(i64, RowKey); 3]>,
    /// The program's periodic calls that this task makes, each with its next moment.
    pub(super) ticks: Vec<(usize, i64)>,
    warned: Vec<(&'static str, String)>,
}

impl Context {
    pub(super) fn new(nodes: usize, shard: u32) -> Self {
        Self {
            rows: Rows::default(),
            globals: None,
            time: NO_TIME,
            wall_clock: NO_TIME,
            serial: 0,
            shard,
            is_finishing: false,
            is_held_back: false,
            output: Vec::new(),
            typed_output: None,
            output_bytes: 0,
            held: (0..nodes).map(|_| None).collect(),
            held_count: 0,
            held_settled: 0,
            pipeline: Pipeline::default(),
            policy: Arc::default(),
            search: Search::default(),
            attempts: Attempts::default(),
            can_redo: false,
            cause: Vec::new(),
            passes_causes_on: false,
            causes: None,
            summary: Summary::default(),
            budget: usize::MAX,
            next_timers: vec![std::array::from_fn(|_| (NO_TIME, RowKey::new())); nodes],
            ticks: Vec::new(),
            warned: Vec::new(),
        }
    }

    /// Whether no more can be begun before a commit, or before some calls have ended.
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.needs_commit() || self.pipeline.is_saturated()
    }

    #[inline]
    pub(super) fn needs_commit(&self) -> bool {
        self.is_held_back
            || self.batch_bytes() >= self.budget
            || self.search.limit.is_some_and(|limit| self.attempts.count >= limit)
    }

    /// What counts against the budget. Rows get twice the room, because a longer batch merges their updates
    /// and loses those that come and go, where it gains nothing for records.
    #[inline]
    pub(super) fn batch_bytes(&self) -> usize {
        self.output_bytes + self.rows.changed_bytes() / 2
    }

    pub(super) fn write(&mut self, node: NodeId, record: Record) {
        self.output_bytes += weight(&record);
        self.causes.iter_mut().for_each(|causes| causes.push(self.cause[..].into()));
        self.output.push((node, record));
    }

    pub(super) fn next_serial(&mut self) -> [u8; 8] {
        self.serial += 1;
        self.serial.to_be_bytes()
    }

    /// The record's key. Without one, it is counted as skipped.
    #[inline]
    pub(super) fn key_for<'a>(&mut self, store: &Store, meta: &'a Meta) -> Option<&'a [u8]> {
        if meta.key.is_none() {
            self.summary.skipped += 1;
            self.warn_once(store, "skips records without a key; give them one with key_by");
        }
        meta.key()
    }

    pub(super) fn count_late(&mut self, store: &Store) {
        self.summary.late += 1;
        self.warn_once(store, "gets records that are late for their window, even with its grace");
    }

    pub(super) fn count_too_old(&mut self, store: &Store) {
        self.summary.late += 1;
        self.warn_once(store, "gets records that are older than its history");
    }

    fn warn_once(&mut self, store: &Store, words: &'static str) {
        if !self.warned.iter().any(|(said, name)| *said == words && name == store.name()) {
            tracing::warn!("{:?} {words}", store.name());
            self.warned.push((words, store.name().to_owned()));
        }
    }
}
