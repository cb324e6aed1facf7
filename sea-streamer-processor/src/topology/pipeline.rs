//! The records that wait for asynchronous calls.
//!
//! A node's depth is the number of calls on the longest path ahead of it. Records enter a task at its greatest
//! depth. All that goes on to a lower one, with a call or without, passes through one queue for each depth, and
//! so does event time. So the operators at depth 0 see just what they would if each call had blocked.
//!
//! Nothing here is stored. The queues are emptied before each commit.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Acquire},
    },
};

use sea_streamer_types::{Bytes, Message, Result};
use tokio::sync::Notify;

use super::{
    attempt::Subject,
    context::{Context, HELD_BYTES},
    event::NO_TIME,
    program::Program,
    state::{Clock, RowKey, Store},
};
use crate::{OnFailure, emitter::LARGEST_OUTPUT};

pub(super) type Continuation = Box<dyn FnOnce(&mut Context) -> Result<()> + Send>;

/// A call that has been started.
pub(super) struct Call {
    pub(super) is_done: Arc<AtomicBool>,
    /// Its queue is full when it has so many calls.
    pub(super) limit: usize,
}

/// A [`Subject`] that outlasts its attempt.
enum Origin {
    Message(Message),
    Forwarded(Message),
    Stored { what: &'static str, store: Store, key: RowKey, row: RowKey },
}

/// What one attempt has left to the next depth.
struct Group {
    number: u64,
    origin: Origin,
    earlier: Earlier,
    /// Event time during the attempt.
    time: i64,
    calls: Vec<Arc<AtomicBool>>,
    continuations: Vec<Continuation>,
    bytes: usize,
}

/// What is known of a subject's attempts at greater depths.
#[derive(Clone, Default)]
pub(super) struct Earlier {
    /// They have changed rows or written something, which only doing the batch again can take back.
    pub(super) has_effects: bool,
    /// The row that a timer was about, which may be gone by now.
    pub(super) stake: Option<Bytes>,
}

/// How much had been left to lower depths at some moment. The default is nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    groups: u64,
    fresh: (usize, usize),
}

#[derive(Default)]
struct Queue {
    groups: VecDeque<Group>,
    calls: usize,
    limit: usize,
}

#[derive(Default)]
pub(super) struct Pipeline {
    /// That at which operators are running.
    pub(super) depth: usize,
    /// What waits to run at each depth but the greatest.
    queues: Vec<Queue>,
    /// Each depth's event time. The context has that of the current one.
    times: Vec<i64>,
    /// What the attempt that is under way has left so far.
    fresh: (Vec<Call>, Vec<Continuation>),
    groups_made: u64,
    /// Present during an attempt that goes on from a greater depth.
    pub(super) resumed: Option<Earlier>,
    /// Something has failed after its input had moved on.
    pub(super) has_failed: bool,
    /// The subject that has, if the batch is to be done again without it.
    pub(super) culprit: Option<u64>,
    /// Is notified when a call ends. Without it, calls block.
    pub(super) wake: Option<Arc<Notify>>,
}

impl Pipeline {
    /// `times` are those of the depths above 0, as far as a checkpoint has them.
    pub(super) fn new(greatest: usize, time: i64, times: &[i64], wake: Arc<Notify>) -> Self {
        let time_at = |depth: usize| {
            depth.checked_sub(1).and_then(|it| times.get(it)).map_or(time, |it| time.max(*it))
        };
        Self {
            queues: (0..greatest).map(|_| Queue::default()).collect(),
            times: (0..=greatest).map(time_at).collect(),
            wake: Some(wake),
            ..Self::default()
        }
    }

    pub(super) fn greatest_depth(&self) -> usize {
        self.queues.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queues.iter().all(|queue| queue.groups.is_empty())
    }

    pub(super) fn has_calls(&self) -> bool {
        self.queues.iter().any(|queue| queue.calls > 0)
    }

    /// Whether the current depth has to wait for calls.
    #[inline]
    pub(super) fn is_saturated(&self) -> bool {
        self.depth.checked_sub(1).is_some_and(|next| {
            self.queues[next].calls > 0 && self.queues[next].calls >= self.queues[next].limit
        })
    }

    /// For a checkpoint. They differ only if timers have filled a batch.
    pub(super) fn times_ahead_of(&self, time: i64) -> Vec<i64> {
        let upper = self.times.get(1..).unwrap_or_default();
        if upper.iter().any(|upper| *upper > time) { upper.to_vec() } else { Vec::new() }
    }

    #[inline]
    pub(super) fn mark(&self) -> Mark {
        Mark { groups: self.groups_made, fresh: (self.fresh.0.len(), self.fresh.1.len()) }
    }

    /// That cancels the calls.
    pub(super) fn forget_after(&mut self, mark: Mark) {
        self.fresh.0.truncate(mark.fresh.0);
        self.fresh.1.truncate(mark.fresh.1);
        for Queue { groups, calls, .. } in &mut self.queues {
            while let Some(group) = groups.back().filter(|group| group.number > mark.groups) {
                *calls -= group.calls.len();
                groups.pop_back();
            }
        }
    }
}

impl Context {
    pub(super) fn enter_depth(&mut self, depth: usize) {
        if depth != self.pipeline.depth {
            self.pipeline.times[self.pipeline.depth] = self.time;
            (self.time, self.pipeline.depth) = (self.pipeline.times[depth], depth);
        }
    }

    /// Leaves the rest to the next depth, when `call` has ended.
    pub(super) fn defer(&mut self, call: Option<Call>, rest: Continuation) {
        self.output_bytes += HELD_BYTES;
        self.pipeline.fresh.0.extend(call);
        self.pipeline.fresh.1.push(rest);
    }

    /// Call it when an attempt has succeeded.
    pub(super) fn enqueue(&mut self, subject: Subject<'_>, earlier: Earlier) {
        let (calls, continuations) = std::mem::take(&mut self.pipeline.fresh);
        let Some(next) = self.pipeline.depth.checked_sub(1).filter(|_| !continuations.is_empty())
        else {
            return;
        };
        let (origin, size) = match subject {
            Subject::Message(message) => (Origin::Message(message.clone()), message.size()),
            Subject::Forwarded(message) => (Origin::Forwarded(message.clone()), message.size()),
            Subject::Stored { what, store, key, row } => {
                let (key, row) = (RowKey::from_slice(key), RowKey::from_slice(row));
                (
                    Origin::Stored { what, store: store.clone(), key, row },
                    earlier.stake.as_ref().map_or(0, Bytes::len),
                )
            }
            Subject::Held(..) => unreachable!("outputs are at depth 0"),
        };
        // The value is about as large as what it was made of.
        self.output_bytes += 2 * size;
        self.pipeline.groups_made += 1;
        let queue = &mut self.pipeline.queues[next];
        queue.limit = calls.iter().fold(queue.limit, |limit, call| limit.max(call.limit));
        queue.calls += calls.len();
        queue.groups.push_back(Group {
            number: self.pipeline.groups_made,
            origin,
            earlier,
            time: self.time,
            calls: calls.into_iter().map(|call| call.is_done).collect(),
            bytes: 2 * size + HELD_BYTES * continuations.len(),
            continuations,
        });
    }

    /// Goes on with all whose calls have ended, and brings event time after it. Returns false if timers have
    /// to wait for a commit.
    #[inline]
    pub(super) fn resume(&mut self, program: &Program) -> Result<bool> {
        if self.pipeline.queues.is_empty() {
            return Ok(true);
        }
        let (depth, is_finishing) = (self.pipeline.depth, std::mem::take(&mut self.is_finishing));
        // Upwards, each queue makes room for the next. Downwards, each passes on what needs no call.
        let greatest = self.pipeline.greatest_depth();
        let resumed =
            (0..greatest - 1).chain((0..greatest).rev()).try_fold(true, |is_done, depth| {
                self.enter_depth(depth);
                self.resume_depth(program).map(|is_done_here| is_done && is_done_here)
            });
        self.pipeline.has_failed |= resumed.is_err();
        self.is_finishing = is_finishing;
        self.enter_depth(depth);
        resumed
    }

    fn resume_depth(&mut self, program: &Program) -> Result<bool> {
        let depth = self.pipeline.depth;
        loop {
            let Some(next) = self.pipeline.queues[depth].groups.front() else {
                self.settle();
                return self.advance(program, self.pipeline.times[depth + 1]);
            };
            if !next.calls.iter().all(|is_done| is_done.load(Acquire)) {
                return Ok(true);
            }
            let (time, bytes) = (next.time, next.bytes);
            // There can be no commit before this group, so its timers may fill more than a batch.
            let (budget, is_held_back) = (self.budget, std::mem::take(&mut self.is_held_back));
            self.budget = budget.max(LARGEST_OUTPUT / 4);
            self.settle();
            let advanced = self.advance(program, time);
            (self.budget, self.is_held_back) = (budget, is_held_back);
            advanced?;
            if self.pipeline.is_saturated() {
                return Ok(true);
            }
            self.output_bytes = self.output_bytes.saturating_sub(bytes);
            let queue = &mut self.pipeline.queues[depth];
            let Some(group) = queue.groups.pop_front() else { return Ok(true) };
            queue.calls -= group.calls.len();
            self.resume_group(group)?;
        }
    }

    fn resume_group(&mut self, Group { origin, earlier, continuations, .. }: Group) -> Result<()> {
        let subject = match &origin {
            Origin::Message(message) => Subject::Message(message),
            Origin::Forwarded(message) => Subject::Forwarded(message),
            Origin::Stored { what, store, key, row } => Subject::Stored { what, store, key, row },
        };
        let (savepoint, attempts) = (self.settle(), self.attempts);
        self.pipeline.resumed = Some(earlier);
        let has_passed = self.attempt(subject, savepoint, |cx| {
            continuations.into_iter().try_for_each(|rest| rest(cx))
        });
        // It has been counted at the greatest depth.
        (self.pipeline.resumed, self.attempts) = (None, attempts);
        if !matches!(has_passed, Ok(true)) && matches!(origin, Origin::Message(_)) {
            self.summary.processed = self.summary.processed.saturating_sub(1);
        }
        has_passed.map(drop)
    }

    /// Whether the attempt that has just failed is to fail again at the greatest depth, in a batch that is done anew.
    pub(super) fn must_redo(&self) -> bool {
        let stops = self.policy.on_failure == OnFailure::Stop;
        self.can_redo
            && self.pipeline.resumed.as_ref().is_some_and(|earlier| earlier.has_effects || stops)
    }

    /// Fires the clock timers of every depth. Like the rest of this kind, it returns false if it has to be
    /// called again after a commit.
    pub(super) fn fire_clock_timers(&mut self, program: &Program, until: i64) -> Result<bool> {
        // A record that waits for its call has arrived, and so comes first.
        if !self.pipeline.is_empty() {
            return Ok(true);
        }
        self.at_each_depth(|cx| cx.fire(program, Clock::Wall, until))
    }

    /// Fires all timers of event time.
    pub(super) fn finish(&mut self, program: &Program) -> Result<bool> {
        self.is_finishing = true;
        self.at_each_depth(|cx| Ok(cx.pipeline.is_empty() && cx.advance(program, i64::MAX)?))
    }

    fn at_each_depth(&mut self, work: impl Fn(&mut Self) -> Result<bool>) -> Result<bool> {
        let (current, mut is_done) = (self.pipeline.depth, Ok(true));
        for depth in (0..=self.pipeline.greatest_depth()).rev() {
            if matches!(is_done, Ok(true)) {
                self.enter_depth(depth);
                is_done = work(self);
            }
        }
        self.enter_depth(current);
        is_done
    }

    /// The event time that all depths have reached.
    pub(super) fn least_time(&self) -> i64 {
        if self.pipeline.depth == 0 {
            self.time
        } else {
            self.pipeline.times.first().copied().unwrap_or(NO_TIME)
        }
    }
}
