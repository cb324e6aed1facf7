//! All that one task's operators change: its rows, its times and timers, and what it is to write.

use std::any::Any;

use sea_streamer_types::{Bytes, Record, Result};

use super::{
    event::{Meta, NO_TIME},
    graph::NodeId,
    program::Program,
    state::{Clock, Rows, Store, ordered, read_ordered},
};
use crate::{Summary, emitter::weight};

const TIMERS_AT_ONCE: usize = 256;
const NEVER: i64 = i64::MAX;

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
    next_timers: Vec<[(i64, Vec<u8>); 2]>,
    warned: Vec<(&'static str, String)>,
}

impl Context {
    pub(super) fn new(program: &Program, shard: u32) -> Self {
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
            held: (0..program.nodes).map(|_| None).collect(),
            summary: Summary::default(),
            budget: usize::MAX,
            next_timers: vec![[(NO_TIME, Vec::new()), (NO_TIME, Vec::new())]; program.nodes],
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

    pub(super) fn set_timer(
        &mut self,
        node: NodeId,
        store: &Store,
        clock: Clock,
        due: i64,
        name: &[u8],
    ) {
        self.rows.put(&store.timer(clock, due, name), Bytes::new());
        let next = &mut self.next_timers[node][clock as usize];
        if (due, name) < (next.0, &next.1) {
            *next = (due, name.to_vec());
        }
    }

    /// Fires timers in order, moving event time along with them, up to `target`. Returns false if it
    /// has to be called again after a commit.
    #[inline]
    pub(super) fn advance(&mut self, program: &Program, target: i64) -> Result<bool> {
        let target = target.max(self.time);
        let is_done = self.fire(program, Clock::Event, target)?;
        if is_done && !self.is_finishing {
            self.time = target;
        }
        Ok(is_done)
    }

    pub(super) fn fire(&mut self, program: &Program, clock: Clock, until: i64) -> Result<bool> {
        loop {
            let waiting = program.timed.iter().map(|timed| {
                let due = self.next_timers[timed.node][clock as usize].0;
                (due.saturating_add(if clock == Clock::Event { timed.delay } else { 0 }), timed)
            });
            let next = waiting.min_by_key(|(moment, _)| *moment);
            let Some((moment, timed)) =
                next.filter(|&(moment, _)| moment <= until && moment != NEVER)
            else {
                return Ok(true);
            };
            if self.is_full() {
                return Ok(false);
            }
            let (due, name) = self.next_timers[timed.node][clock as usize].clone();
            let (start, end) =
                (timed.store.timer(clock, due, &name), timed.store.timer(clock, NEVER, b""));
            let (page_end, header) = (timed.store.timer(clock, due + 1, b""), end.len());
            let page = self.rows.scan(&start, &page_end, TIMERS_AT_ONCE)?;
            let next = match page.last() {
                Some((key, _)) => Some(key.clone()),
                None => self.rows.scan(&start, &end, 1)?.pop().map(|(key, _)| key),
            };
            let place = |key: Bytes| {
                (read_ordered(&key[header - ordered(0).len()..]), key[header..].to_vec())
            };
            self.next_timers[timed.node][clock as usize] = next.map_or((NEVER, Vec::new()), place);
            for (key, _) in page {
                if clock == Clock::Event {
                    self.time = self.time.max(moment);
                }
                self.rows.delete(&key)?;
                (timed.fire)(self, clock, due, &key[header..])?;
            }
        }
    }

    /// No timer that goes by the clock is due before this.
    pub(super) fn next_clock_timer(&self, program: &Program) -> Option<i64> {
        let dues =
            program.timed.iter().map(|timed| self.next_timers[timed.node][Clock::Wall as usize].0);
        dues.min().filter(|&due| due != NEVER)
    }

    /// Has the nodes write what they hold.
    pub(super) fn release_held(&mut self, program: &Program) -> Result<()> {
        program.before_commit.iter().try_for_each(|release| release(self))
    }
}
