//! All that one task's operators change: its rows, its times and timers, and what it is to write.

use std::any::Any;

use sea_streamer_types::{Bytes, Record};

use super::{
    event::{Meta, NO_TIME},
    port::NodeId,
    state::{Rows, Store},
};
use crate::{Summary, emitter::weight};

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
    pub(super) output_bytes: usize,
    /// What each node holds until the next commit.
    pub(super) held: Vec<Option<Box<dyn Any + Send>>>,
    pub(super) summary: Summary,
    /// The bytes at which it is time to commit.
    pub(super) budget: usize,
    /// For each node and clock, no timer has a lower time and name.
    pub(super) next_timers: Vec<[(i64, Vec<u8>); 2]>,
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
            output_bytes: 0,
            held: (0..nodes).map(|_| None).collect(),
            summary: Summary::default(),
            budget: usize::MAX,
            next_timers: vec![[(NO_TIME, Vec::new()), (NO_TIME, Vec::new())]; nodes],
            warned: Vec::new(),
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.is_held_back || self.batch_bytes() >= self.budget
    }

    pub(super) fn batch_bytes(&self) -> usize {
        self.output_bytes + self.rows.changed_bytes()
    }

    pub(super) fn write(&mut self, node: NodeId, record: Record) {
        self.output_bytes += weight(&record);
        self.output.push((node, record));
    }

    pub(super) fn next_serial(&mut self) -> [u8; 8] {
        self.serial += 1;
        self.serial.to_be_bytes()
    }

    /// The record's key. Without one, it is counted as skipped.
    pub(super) fn key_for(&mut self, store: &Store, meta: &Meta) -> Option<Bytes> {
        if meta.key.is_none() {
            self.summary.skipped += 1;
            self.warn_once(store, "skips records without a key; give them one with key_by");
        }
        meta.key.clone()
    }

    pub(super) fn count_late(&mut self, store: &Store) {
        self.summary.late += 1;
        self.warn_once(store, "gets records that are late for their window, even with its grace");
    }

    fn warn_once(&mut self, store: &Store, words: &'static str) {
        if !self.warned.iter().any(|(said, name)| *said == words && name == store.name()) {
            tracing::warn!("{:?} {words}", store.name());
            self.warned.push((words, store.name().to_owned()));
        }
    }
}
